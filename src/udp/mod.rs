//! Sending on a UDP socket, for the hub and the client alike. Each brings its own system call.
//!
//! A [`Sender`] puts urgent datagrams first, and keeps in a `backlog` what finds the send buffer
//! full. Its `port` deals with every other refusal. `message` puts a run in the kernel's terms.

mod backlog;
mod message;
mod port;

use std::io;
use std::net::UdpSocket;
use std::time::Duration;

use rustix::io::Errno;

pub use message::Message;
#[cfg(feature = "hub")]
pub use message::{CONTROL_HEADER_BYTES, WORD_BYTES};

use crate::net::{Outbox, TooLarge, Transmit};
use backlog::Backlog;
use port::Port;

/// How soon to send again while [`Sender::has_backlog`]. `poll` would report room only once the
/// buffer is half empty.
pub const RETRY_PAUSE: Duration = Duration::from_micros(250);

/// The most runs that one [`SystemCall::send`] is given.
pub const RUNS_PER_CALL: usize = 64;

/// Reports past this are left out. The next datagram on the same path brings another.
const MAX_TOO_LARGE: usize = 1024;

/// `sendmsg` or `sendmmsg`, without blocking.
pub trait SystemCall {
    /// Sends one or more of `runs` from the front and says how many, or why the first was refused.
    fn send(
        &mut self,
        socket: &UdpSocket,
        is_ipv6: bool,
        runs: &[Transmit],
    ) -> Result<usize, Errno>;
}

/// What has become of the datagrams that a [`Sender`] was given.
#[derive(Debug, Default)]
pub struct Tally {
    pub sent: u64,
    /// Datagrams that never left, but for those that only probed their path's size.
    pub failures: u64,
    pub last_failure: Option<Errno>,
    /// Runs that the kernel refused whole and took one datagram at a time.
    pub gso_fallbacks: u64,
    too_large: Vec<TooLarge>,
}

/// The sending side of one socket.
pub struct Sender<Call> {
    port: Port<Call>,
    urgent: Backlog,
    ordinary: Backlog,
}

impl<Call: SystemCall> Sender<Call> {
    /// Sets don't-fragment, and keeps a part of the send buffer for urgent datagrams. A kernel
    /// without GSO would send a run as one datagram, so the caller must have asked.
    pub fn new(socket: &UdpSocket, call: Call, has_gso: bool) -> io::Result<Self> {
        let port = Port::new(socket, call, has_gso)?;
        Ok(Sender { port, urgent: Backlog::default(), ordinary: Backlog::default() })
    }

    /// Sends the backlog and then `outbox`, the urgent datagrams of both ahead of the others.
    #[cfg(feature = "hub")]
    pub fn send(&mut self, socket: &UdpSocket, outbox: &Outbox) {
        self.send_runs(socket, outbox.transmits());
    }

    /// The same for a part of an outbox.
    pub fn send_runs<'a>(
        &mut self,
        socket: &UdpSocket,
        all: impl Iterator<Item = Transmit<'a>> + Clone,
    ) {
        for (urgent, backlog) in [(true, &mut self.urgent), (false, &mut self.ordinary)] {
            let mut runs = all.clone().filter(|run| run.urgent == urgent);
            backlog.send(socket, &mut self.port);
            let mut batch = smallvec::SmallVec::<[Transmit; RUNS_PER_CALL]>::new();
            while backlog.is_empty() {
                batch.clear();
                batch.extend(runs.by_ref().take(RUNS_PER_CALL));
                let unsent = self.port.send(socket, &mut batch);
                unsent.iter().for_each(|&run| backlog.push(run, &mut self.port.tally));
                if batch.len() < RUNS_PER_CALL {
                    break;
                }
            }
            runs.for_each(|run| backlog.push(run, &mut self.port.tally));
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !(self.urgent.is_empty() && self.ordinary.is_empty())
    }

    /// Passes on what was too large for its path. True if there was any, and so a flush is due.
    #[inline]
    pub fn report_too_large(&mut self, outbox: &mut Outbox) -> bool {
        let found = &mut self.port.tally.too_large;
        let has_news = !found.is_empty();
        outbox.too_large.append(found);
        outbox.too_large.truncate(MAX_TOO_LARGE);
        has_news
    }

    pub fn tally(&self) -> &Tally {
        &self.port.tally
    }
}

impl Tally {
    fn count_failure(&mut self, run: &Transmit, cause: Errno) {
        self.failures += run.datagrams().len() as u64;
        self.last_failure = Some(cause);
    }

    fn note_too_large(&mut self, datagram: &[u8]) {
        if self.too_large.len() < MAX_TOO_LARGE {
            self.too_large.push(TooLarge::new(datagram));
        }
    }
}
