//! Receiving without io_uring: `ppoll`, then `recvmmsg`.

use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::time::Duration;

use super::inbox::{CONTROL, Filled, Inbox, NAME, PAYLOAD, SLOTS};
use super::{Waker, sys};

pub struct Portable {
    /// The sockets, then the waker.
    watched: Vec<libc::pollfd>,
    waker: Waker,
    headers: Vec<libc::mmsghdr>,
    vectors: Vec<libc::iovec>,
    /// Headers below this need setting up, since the kernel overwrites their lengths.
    stale_headers: usize,
    /// Rotates, so that a flood on one socket does not starve another.
    first_socket: usize,
}

impl Portable {
    pub fn new(sockets: &[RawFd], waker: Waker) -> Portable {
        Portable {
            watched: sockets.iter().copied().chain([waker.descriptor()]).map(sys::watch).collect(),
            waker,
            headers: vec![sys::empty_header(); SLOTS],
            vectors: vec![libc::iovec { iov_base: ptr::null_mut(), iov_len: PAYLOAD.len() }; SLOTS],
            stale_headers: SLOTS,
            first_socket: 0,
        }
    }

    /// Fills the empty `inbox`, the same one each time, waiting up to `timeout` for the first
    /// datagram or a wake.
    pub fn fill(&mut self, inbox: &mut Inbox, timeout: Option<Duration>) -> io::Result<()> {
        self.prepare_headers(inbox);
        let sockets = self.watched.len() - 1;
        let polls = timeout != Some(Duration::ZERO);
        if polls {
            sys::poll(&mut self.watched, timeout)?;
            if self.watched[sockets].revents != 0 {
                self.waker.clear();
            }
        }
        self.first_socket = if self.first_socket + 1 < sockets { self.first_socket + 1 } else { 0 };
        for socket in (self.first_socket..sockets).chain(0..self.first_socket) {
            if !polls || self.watched[socket].revents != 0 {
                self.read(socket, inbox)?;
            }
            if self.stale_headers == inbox.open_slots() {
                inbox.mark_backlog();
                break;
            }
        }
        Ok(())
    }

    fn prepare_headers(&mut self, inbox: &Inbox) {
        for slot in 0..std::mem::take(&mut self.stale_headers) {
            let start = inbox.slot_pointer(slot);
            self.vectors[slot].iov_base = start.wrapping_add(PAYLOAD.start).cast();
            let header = &mut self.headers[slot].msg_hdr;
            header.msg_name = start.wrapping_add(NAME.start).cast();
            header.msg_namelen = NAME.len() as _;
            header.msg_control = start.wrapping_add(CONTROL.start).cast();
            header.msg_controllen = CONTROL.len() as _;
            header.msg_iov = self.vectors.as_mut_ptr().wrapping_add(slot);
            header.msg_iovlen = 1;
        }
    }

    fn read(&mut self, socket: usize, inbox: &mut Inbox) -> io::Result<()> {
        let first = self.stale_headers;
        let free = &mut self.headers[first..inbox.open_slots()];
        let (descriptor, flags) = (self.watched[socket].fd, libc::MSG_DONTWAIT as _);
        // SAFETY: each header points into its own slot of the inbox, which nothing else borrows.
        let count = unsafe {
            libc::recvmmsg(descriptor, free.as_mut_ptr(), free.len() as _, flags, ptr::null_mut())
        };
        let Ok(count) = usize::try_from(count) else {
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EINTR) => {}
                Some(errno) if sys::is_fatal(errno) => return Err(error),
                _ => inbox.failures += 1,
            }
            return Ok(());
        };
        for (slot, header) in (first..).zip(&free[..count]) {
            let filled = Filled {
                control_bytes: header.msg_hdr.msg_controllen as _,
                payload_bytes: header.msg_len as usize,
                flags: header.msg_hdr.msg_flags,
            };
            inbox.accept(socket, slot, filled);
        }
        self.stale_headers += count;
        Ok(())
    }
}
