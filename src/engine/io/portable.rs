//! Receiving without io_uring: `ppoll`, then `recvmmsg`.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use super::inbox::{Inbox, SLOTS};
use super::read::ReadMany;
use super::{Waker, sys};

pub struct Portable {
    /// The sockets, then the waker, then whatever else ends a wait.
    watched: Vec<libc::pollfd>,
    sockets: usize,
    waker: Waker,
    reads: ReadMany,
    /// Rotates, so that a flood on one socket does not starve another.
    first_socket: usize,
}

impl Portable {
    pub fn new(sockets: &[RawFd], bypass: Option<RawFd>, waker: Waker) -> Portable {
        let watched = sockets.iter().copied().chain([waker.descriptor()]).chain(bypass);
        Portable {
            watched: watched.map(sys::watch).collect(),
            sockets: sockets.len(),
            waker,
            reads: ReadMany::new(SLOTS),
            first_socket: 0,
        }
    }

    pub fn watch(&mut self, descriptor: RawFd) {
        self.watched.push(sys::watch(descriptor));
    }

    /// Fills the empty `inbox`, the same one each time, waiting up to `timeout` for the first
    /// datagram or a wake. One at the bypass ends the wait too.
    pub fn fill(&mut self, inbox: &mut Inbox, timeout: Option<Duration>) -> io::Result<()> {
        self.reads.prepare(inbox);
        let (sockets, polls) = (self.sockets, timeout != Some(Duration::ZERO));
        if polls {
            sys::poll(&mut self.watched, timeout)?;
            if self.watched[sockets].revents != 0 {
                self.waker.clear();
            }
        }
        self.first_socket = if self.first_socket + 1 < sockets { self.first_socket + 1 } else { 0 };
        for socket in (self.first_socket..sockets).chain(0..self.first_socket) {
            if (!polls || self.watched[socket].revents != 0) && !inbox.batch().has_backlog {
                self.reads.read(self.watched[socket].fd, socket, inbox)?;
            }
        }
        Ok(())
    }
}
