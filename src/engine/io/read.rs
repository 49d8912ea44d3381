//! Filling an inbox with `recvmmsg`.

use std::io;
use std::os::fd::RawFd;
use std::ptr;

use super::inbox::{CONTROL, Filled, Inbox, NAME, PAYLOAD};
use super::sys;

/// It serves one inbox.
pub struct ReadMany {
    headers: Vec<libc::mmsghdr>,
    vectors: Vec<libc::iovec>,
    /// Headers below this need setting up, since the kernel overwrites their lengths.
    stale_headers: usize,
}

impl ReadMany {
    pub fn new(slots: usize) -> ReadMany {
        ReadMany {
            headers: vec![sys::empty_header(); slots],
            vectors: vec![libc::iovec { iov_base: ptr::null_mut(), iov_len: PAYLOAD.len() }; slots],
            stale_headers: slots,
        }
    }

    /// Call it before the first read of each fill.
    pub fn prepare(&mut self, inbox: &Inbox) {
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

    /// Adds what waits at `descriptor`, as having come by `socket`.
    pub fn read(&mut self, descriptor: RawFd, socket: usize, inbox: &mut Inbox) -> io::Result<()> {
        let first = self.stale_headers;
        let free = &mut self.headers[first..inbox.open_slots()];
        let flags = libc::MSG_DONTWAIT as _;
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
        if self.stale_headers == inbox.open_slots() {
            inbox.mark_backlog();
        }
        Ok(())
    }
}
