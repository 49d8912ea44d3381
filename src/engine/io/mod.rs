//! A shard's UDP sockets. Its loop is [`Io::wait`], [`Io::receive`], [`Io::send`].
//!
//! A back end (`uring` or `portable`) fills the `inbox`, `gather` decides when to let datagrams
//! pile up first, `overload` how many may and when to open the `bypass`, and `send` is common to
//! both. Nothing here looks inside a datagram.

#![allow(unsafe_code)]

mod backend;
mod bypass;
mod counters;
mod gather;
mod inbox;
mod overload;
mod portable;
mod send;
mod socket;
mod sys;
mod uring;
mod waker;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

pub use backend::{Backend, Choice, choose_backend};
pub use bypass::{Bypass, Mark};
pub use counters::Counters;
pub use socket::{Bound, bind};
pub use waker::Waker;

use crate::net::{Outbox, Path};
use crate::time::Time;
use crate::udp::RETRY_PAUSE;
use bypass::Switch;
use gather::Gather;
use inbox::Inbox;
use overload::{BYPASS_LIMIT_FACTOR, Overload};
use portable::Portable;
use socket::Socket;
use uring::Uring;

/// Longer than a duty cycle takes, and a fair part of the queue that congestion control allows.
const LEAST_STALL: Duration = Duration::from_millis(5);

/// Why the I/O layer could not start. Each reads as one line, with the remedy where there is one.
#[derive(Debug, thiserror::Error)]
pub enum IoError {
    #[error("cannot listen on {address}: {cause}; {remedy}")]
    Bind { address: SocketAddr, cause: io::Error, remedy: &'static str },
    #[error("io_uring is unavailable: {cause}; {remedy}, or use --io portable")]
    Uring { cause: io::Error, remedy: &'static str },
    #[error("cannot {action}: {cause}")]
    Setup { action: &'static str, cause: io::Error },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The longest that heavy traffic is left to pile up between wake-ups. Zero turns it off.
    pub gather_window: Duration,
    /// Never sleep: [`Io::wait`] looks once and returns.
    pub busy_poll: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { gather_window: Duration::from_micros(250), busy_poll: false }
    }
}

/// One thread's sockets, addressed by their index.
pub struct Io {
    // Dropped first, since the kernel holds pointers into the inbox until then.
    receiver: Receiver,
    inbox: Inbox,
    sockets: Vec<Socket>,
    waker: Waker,
    gather: Gather,
    overload: Overload,
    bypass: Option<Switch>,
    busy_poll: bool,
    /// Whether `wait` has just asked the kernel, so that `receive` need not.
    just_filled: bool,
    last_fill: Time,
    stall: Option<Range<Time>>,
    counters: Counters,
}

enum Receiver {
    Uring(Box<Uring>),
    Portable(Portable),
}

impl Io {
    /// Call this on the thread that will use it. A waker serves one `Io`. What comes by the bypass
    /// counts as the first socket's.
    pub fn new(
        backend: Backend,
        sockets: Vec<UdpSocket>,
        bypass: Option<Bypass>,
        waker: Waker,
        settings: Settings,
    ) -> Result<Io, IoError> {
        let setup = |action| move |cause| IoError::Setup { action, cause };
        let inbox = Inbox::new(sockets.len()).map_err(setup("reserve receive buffers"))?;
        let (last, bypass) = bypass.map(|bypass| (bypass.socket, bypass.switch)).unzip();
        let sockets: io::Result<Vec<_>> =
            sockets.into_iter().chain(last).map(Socket::new).collect();
        let sockets = sockets.map_err(setup("inspect a socket"))?;
        let descriptors: Vec<_> = sockets.iter().map(|socket| socket.udp.as_raw_fd()).collect();
        let backend = match backend {
            Backend::Auto => choose_backend(backend)?.backend,
            chosen => chosen,
        };
        let receiver = if backend == Backend::Uring {
            let uring = Uring::new(descriptors, waker.clone()).map_err(backend::refusal)?;
            Receiver::Uring(Box::new(uring))
        } else {
            Receiver::Portable(Portable::new(&descriptors, waker.clone()))
        };
        // The default slack would add 50 µs to every window. A refusal costs only that.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let queue_bytes = sockets.iter().map(|socket| socket.receive_buffer_bytes).min();
        Ok(Io {
            receiver,
            inbox,
            sockets,
            waker,
            gather: Gather::new(settings.gather_window, queue_bytes.unwrap_or(0), Time::now()),
            overload: Overload::new(Time::now()),
            bypass,
            busy_poll: settings.busy_poll,
            just_filled: false,
            last_fill: Time::now(),
            stall: None,
            counters: Counters::default(),
        })
    }

    /// Blocks until there are datagrams, a wake or the timeout, unless `has_work` is true. A
    /// gathering window comes first, whatever waits. It may return early, and does so without
    /// calling `has_work` when it would not have slept anyway.
    pub fn wait(
        &mut self,
        timeout: Option<Duration>,
        has_work: impl FnOnce() -> bool,
    ) -> io::Result<()> {
        let timeout = self.send_backlogs(timeout);
        if !self.inbox.is_empty() {
            return Ok(());
        }
        self.just_filled = true;
        if self.busy_poll || timeout == Some(Duration::ZERO) {
            return self.fill(Some(Duration::ZERO));
        }
        let is_gathering = self.gather.pause().is_some();
        let timeout = self.let_gather(timeout);
        let may_sleep = self.waker.announce_sleep() && !has_work();
        self.counters.wake_ups += u64::from(is_gathering || may_sleep);
        let result = if may_sleep { self.fill(timeout) } else { self.fill(Some(Duration::ZERO)) };
        self.waker.announce_awake();
        result
    }

    /// A look at what [`wait`](Io::wait) has brought on a socket: one datagram of each GRO run.
    #[inline]
    pub fn waiting(&self, socket: usize) -> impl Iterator<Item = &[u8]> + Clone {
        self.inbox.waiting(socket)
    }

    /// When this thread was last kept from its sockets for long, if it has been since the last call.
    #[inline]
    pub fn take_stall(&mut self) -> Option<Range<Time>> {
        self.stall.take()
    }

    /// Hands a bounded batch to `handle`, one datagram at a time with the index of its socket,
    /// and returns how many. It never blocks. Oversized and empty datagrams arrive as they are.
    /// An IPv4 peer of a dual-stack socket has an IPv4 address.
    #[inline]
    pub fn receive(&mut self, handle: impl FnMut(usize, Path, &mut [u8])) -> io::Result<usize> {
        if !std::mem::take(&mut self.just_filled) && self.inbox.is_empty() {
            self.fill(Some(Duration::ZERO))?;
        }
        let count = self.inbox.hand_out(handle);
        self.counters.datagrams_received += count as u64;
        Ok(count)
    }

    /// Sends `outbox` without blocking. What finds the send buffer full goes during a later
    /// [`wait`](Io::wait), and what the kernel refuses is counted.
    pub fn send(&mut self, socket: usize, outbox: &Outbox) {
        self.sockets[socket].send(outbox);
    }

    /// Passes on what was too large for its path. True if there was any, and so a flush is due.
    #[inline]
    pub fn report_too_large(&mut self, socket: usize, outbox: &mut Outbox) -> bool {
        self.sockets[socket].sender.report_too_large(outbox)
    }

    /// As the kernel reports it. Overload cuts it for a while.
    #[inline]
    pub fn receive_buffer_bytes(&self, socket: usize) -> usize {
        self.sockets[socket].receive_buffer_bytes
    }

    /// Totals since the start. It costs a system call a socket.
    pub fn counters(&self) -> Counters {
        let mut counters = Counters { receive_failures: self.inbox.failures, ..self.counters };
        for socket in &self.sockets {
            let tally = socket.sender.tally();
            counters.datagrams_sent += tally.sent;
            counters.send_failures += tally.failures;
            counters.gso_fallbacks += tally.gso_fallbacks;
            counters.kernel_drops += socket.kernel_drops();
        }
        counters
    }

    /// Shortens `timeout` if some must be tried again.
    fn send_backlogs(&mut self, mut timeout: Option<Duration>) -> Option<Duration> {
        for socket in self.sockets.iter_mut().filter(|socket| socket.sender.has_backlog()) {
            socket.send(&Outbox::default());
            timeout = Some(timeout.map_or(RETRY_PAUSE, |timeout| timeout.min(RETRY_PAUSE)));
        }
        timeout
    }

    /// Returns what is left of `timeout`. No one waits on the sockets or the waker meanwhile, so
    /// neither a datagram nor another shard's batch costs a wake-up.
    fn let_gather(&mut self, timeout: Option<Duration>) -> Option<Duration> {
        let Some(pause) = self.gather.pause() else { return timeout };
        let pause = timeout.map_or(pause, |timeout| timeout.min(pause));
        self.counters.gathers += 1;
        std::thread::sleep(pause);
        timeout.map(|timeout| timeout - pause)
    }

    fn fill(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let started = Time::now();
        self.inbox.reset();
        match &mut self.receiver {
            Receiver::Uring(uring) => uring.fill(&mut self.inbox, timeout)?,
            Receiver::Portable(portable) => portable.fill(&mut self.inbox, timeout)?,
        }
        let batch = self.inbox.batch();
        self.counters.buffer_exhaustions += u64::from(batch.arrivals == inbox::SLOTS);
        let now = Time::now();
        self.gather.record(now, batch);
        if self.overload.record(now, batch) {
            let limit_bytes = self.overload.limit_bytes();
            let (own, bypass) = self.sockets.split_at_mut(self.inbox.bypass_socket());
            own.iter_mut().try_for_each(|socket| socket.limit_queue(limit_bytes))?;
            let limit_bytes = limit_bytes.map(|bytes| bytes * BYPASS_LIMIT_FACTOR);
            bypass.iter_mut().try_for_each(|socket| socket.limit_queue(limit_bytes))?;
        }
        if let Some(bypass) = &mut self.bypass {
            bypass.set(self.overload.needs_bypass(now), &self.sockets[0].udp);
        }
        // A long fill is a wait for traffic, unless there has been too much of that.
        let is_busy = self.overload.is_behind() || self.overload.needs_bypass(now);
        let back = if is_busy { now } else { started };
        let left = std::mem::replace(&mut self.last_fill, now);
        if back.since(left) >= LEAST_STALL {
            self.stall = Some(left..back);
        }
        Ok(())
    }
}
