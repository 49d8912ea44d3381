//! A client's way to a hub over WebSocket, for networks that let no UDP through.
//!
//! A thread of its own runs the [`Connector`], which goes through any `proxy`, and checks the hub's
//! certificate against `trust`. From then on the tunnel is used as a UDP socket is.

mod connect;
mod proxy;
mod resolver;
mod tcp;
mod trust;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

pub use connect::Connector;
pub(super) use resolver::Resolver;

use super::embed::lock;
use crate::net::{JUMBO_DATAGRAM_BYTES, Transmit};
use crate::time::Time;
use crate::websocket::{Stream, Url};

const NO_DATA: EventData = EventData::new_u64(0);

/// Its descriptor is readable whenever [`receive`](Tunnel::receive) has something to do.
pub struct Tunnel {
    /// Holds the bell, and the socket once there is one.
    epoll: OwnedFd,
    /// Rung when the state changes.
    bell: OwnedFd,
    state: Mutex<State>,
}

enum State {
    Opening,
    Open(Box<Open>),
    Failed(String),
}

struct Open {
    stream: Stream,
    peer: SocketAddr,
    is_new: bool,
    awaits_room: bool,
}

/// What has happened to a tunnel.
#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// What was sent before this was dropped.
    Opened,
    /// It is of no more use. This is the cause, in one line.
    Failed(String),
}

impl Tunnel {
    /// Returns at once. Opening ends by itself, in one [`Change`] or the other.
    pub(super) fn open(url: Url, resolver: Arc<Resolver>) -> io::Result<Arc<Tunnel>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        epoll::add(&epoll, &bell, NO_DATA, EventFlags::IN)?;
        let tunnel = Arc::new(Tunnel { epoll, bell, state: Mutex::new(State::Opening) });
        let wanted = Arc::downgrade(&tunnel);
        std::thread::Builder::new().name("flowhub-tunnel".into()).spawn(move || {
            let connector = Connector::from_environment(url);
            let outcome = connector.and_then(|it| it.with_resolver(resolver).connect());
            if let Some(tunnel) = wanted.upgrade() {
                tunnel.change(&mut lock(&tunnel.state), outcome.and_then(|it| tunnel.watch(it)));
            }
        })?;
        Ok(tunnel)
    }

    /// Never blocks. What finds no room is written by a later [`receive`](Tunnel::receive). Says how
    /// many datagrams have been dropped for want of room since the last call.
    pub fn send<'a>(&self, runs: impl Iterator<Item = Transmit<'a>>) -> u64 {
        let (mut runs, mut state) = (runs.peekable(), lock(&self.state));
        let (State::Open(open), Some(_)) = (&mut *state, runs.peek()) else { return 0 };
        let now = Time::now();
        runs.for_each(|run| open.stream.queue(now, &run));
        // What the hub sent last may still be unread, so a failure is left for the read to find.
        _ = self.flush(now, open);
        open.stream.take_dropped()
    }

    /// Hands over what has arrived, with a time read after it had, and the address of the TCP peer.
    /// `buffer` must have room for more than a datagram.
    pub fn receive(
        &self,
        buffer: &mut [u8],
        mut handle: impl FnMut(Time, SocketAddr, &mut [u8]),
    ) -> Option<Change> {
        let mut state = lock(&self.state);
        let open = match &mut *state {
            State::Opening => return None,
            State::Failed(cause) => return Some(Change::Failed(cause.clone())),
            State::Open(open) => open,
        };
        if std::mem::take(&mut open.is_new) {
            _ = rustix::io::read(&self.bell, &mut [0; 8]);
            return Some(Change::Opened);
        }
        let (copy, buffer) = buffer.split_at_mut(JUMBO_DATAGRAM_BYTES);
        let received = open.stream.receive(buffer, |now, datagram| {
            let copy = &mut copy[..datagram.len()];
            copy.copy_from_slice(datagram);
            handle(now, open.peer, copy);
        });
        match received {
            Ok(_) => _ = self.flush(Time::now(), open),
            Err(error) => self.change(&mut state, Err(error)),
        }
        None
    }

    fn watch(&self, (stream, peer): (Stream, SocketAddr)) -> io::Result<Open> {
        epoll::add(&self.epoll, &stream, NO_DATA, EventFlags::IN)?;
        Ok(Open { stream, peer, is_new: true, awaits_room: false })
    }

    fn flush(&self, now: Time, open: &mut Open) -> io::Result<()> {
        open.stream.flush(now)?;
        let awaits_room = open.stream.has_output();
        if std::mem::replace(&mut open.awaits_room, awaits_room) != awaits_room {
            let room = if awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(&self.epoll, &open.stream, NO_DATA, EventFlags::IN | room)?;
        }
        Ok(())
    }

    fn change(&self, state: &mut State, outcome: io::Result<Open>) {
        *state = match outcome {
            Ok(open) => State::Open(Box::new(open)),
            Err(error) => State::Failed(error.to_string()),
        };
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

impl AsFd for Tunnel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// The `HOST:PORT` that this machine itself calls for a URL, and whether that is a proxy.
pub(super) fn first_hop(url: &Url) -> io::Result<(String, bool)> {
    let proxy = proxy::Proxy::from_environment(url)?;
    Ok(proxy.map_or_else(|| (url.authority(), false), |proxy| (proxy.authority, true)))
}

/// Puts the step that failed before its cause.
fn during(step: impl std::fmt::Display) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| io::Error::new(cause.kind(), format!("{step}: {cause}"))
}
