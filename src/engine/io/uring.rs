//! Receiving with io_uring: one multishot `recvmsg` a socket, on a provided-buffer ring.
//!
//! The ring defers its work (`DEFER_TASKRUN`), so the kernel takes and fills buffers only while
//! this thread is inside `io_uring_enter`. Between two calls the buffer ring is ours to reorder.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use io_uring::types::{BufRingEntry, CancelBuilder, Fd, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode};

use super::Waker;
use super::alarm::Alarm;
use super::inbox::{CONTROL, Filled, Inbox, NAME, PAYLOAD, SLOTS};
use super::sys::{self, Pages};

const BUFFER_GROUP: u16 = 0;
/// Stands for the descriptor that is watched once, where a request's index would.
const ONCE: u64 = u32::MAX as u64;

/// The kernel pauses a multishot receive every 32 datagrams, so filling every slot takes several.
const MAX_ENTERS: usize = SLOTS / 32 + 1;

pub struct Uring {
    ring: IoUring,
    buffer_ring: Pages,
    /// How many buffers the kernel has ever taken, wrapping as its own count does.
    buffers_taken: u16,
    /// Tells the kernel how much of a slot is for the address and the control messages.
    layout: Box<libc::msghdr>,
    sockets: Vec<RawFd>,
    waker: Waker,
    bypass: Option<RawFd>,
    /// The waker, the bypass if there is one, and then perhaps one of the owner's.
    watched: Vec<RawFd>,
    is_bypass_readable: bool,
    /// Requests to start: a socket's index, or a later one for what is watched.
    unarmed: VecDeque<usize>,
    alarm: Alarm,
    is_watching_once: bool,
}

/// Fails unless this kernel, under this process's limits, does all that [`Uring`] needs.
pub fn probe() -> io::Result<()> {
    let (sender, receiver) = UnixDatagram::pair()?;
    sender.send(&[0])?;
    let mut inbox = Inbox::new(SLOTS)?;
    let mut uring = Uring::new(vec![receiver.as_raw_fd()], None, Waker::new()?)?;
    uring.fill(&mut inbox, Some(Duration::from_secs(1)))?;
    if uring.buffers_taken == 1 && uring.unarmed.is_empty() {
        Ok(())
    } else {
        Err(io::Error::other("multishot receive does not work"))
    }
}

impl Uring {
    /// The sockets, and the inbox that `fill` is given, must outlive the result.
    pub fn new(sockets: Vec<RawFd>, bypass: Option<RawFd>, waker: Waker) -> io::Result<Uring> {
        let watched = Vec::from_iter([waker.descriptor()].into_iter().chain(bypass));
        let requests = sockets.len() + watched.len();
        let buffer_ring = Pages::new(SLOTS * size_of::<BufRingEntry>())?;
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            // Room for every buffer and every request's end, so completions never overflow.
            .setup_cqsize(2 * (SLOTS + requests + 3) as u32)
            .build(requests as u32 + 3)?;
        let (submitter, address) = (ring.submitter(), buffer_ring.start() as u64);
        // SAFETY: the pages hold `SLOTS` entries, and are unregistered before they are unmapped.
        unsafe { submitter.register_buf_ring_with_flags(address, SLOTS as u16, BUFFER_GROUP, 0)? };
        let mut layout = Box::new(sys::empty_header().msg_hdr);
        layout.msg_namelen = NAME.len() as _;
        layout.msg_controllen = CONTROL.len() as _;
        let unarmed = (0..requests).collect();
        Ok(Uring {
            ring,
            buffer_ring,
            buffers_taken: 0,
            layout,
            sockets,
            waker,
            bypass,
            watched,
            is_bypass_readable: false,
            unarmed,
            alarm: Alarm::new(),
            is_watching_once: false,
        })
    }

    /// The ring has room for one such descriptor.
    pub fn watch(&mut self, descriptor: RawFd) {
        self.unarmed.push_back(self.sockets.len() + self.watched.len());
        self.watched.push(descriptor);
    }

    /// Makes the next arrival at `descriptor` end a wait. It must outlive the ring.
    pub fn watch_once(&mut self, descriptor: RawFd) {
        if !std::mem::replace(&mut self.is_watching_once, true) {
            let entry = opcode::PollAdd::new(Fd(descriptor), libc::POLLIN as u32).build();
            // SAFETY: the entry points to nothing.
            let pushed = unsafe { self.ring.submission().push(&entry.user_data(ONCE)) };
            pushed.expect("the queue has an entry for it");
        }
    }

    /// Whether that arrival has yet to come.
    #[inline]
    pub fn is_watching_once(&self) -> bool {
        self.is_watching_once
    }

    /// Fills the empty `inbox`, waiting up to `timeout` for the first datagram or a wake. One at the
    /// bypass ends the wait too, as may an earlier call's timeout. False if none has come there
    /// that is older than these.
    pub fn fill(&mut self, inbox: &mut Inbox, timeout: Option<Duration>) -> io::Result<bool> {
        self.provide_buffers(inbox);
        self.arm();
        let mut waits = timeout != Some(Duration::ZERO);
        if let Some(entry) = timeout.filter(|_| waits).and_then(|length| self.alarm.set(length)) {
            // SAFETY: the alarm outlives the submission, which follows at once.
            unsafe { self.ring.submission().push(&entry) }.expect("the queue has an entry for it");
        }
        for _ in 0..MAX_ENTERS {
            let taken_before = self.buffers_taken;
            self.enter(std::mem::take(&mut waits))?;
            self.reap(inbox)?;
            if !self.unarmed.is_empty() {
                break;
            }
            // The kernel can leave the flag set with no work behind it.
            if self.buffers_taken == taken_before || !self.ring.submission().taskrun() {
                return Ok(std::mem::take(&mut self.is_bypass_readable));
            }
        }
        inbox.mark_backlog();
        Ok(true)
    }

    /// Offers the open slots, lowest first. Returning used ones at the tail would instead walk through
    /// all of them in turn, and a bulk stream would evict the whole cache on each lap.
    fn provide_buffers(&mut self, inbox: &Inbox) {
        let (head, slots) = (self.buffers_taken, inbox.open_slots());
        let entries = self.buffer_ring.start().cast::<BufRingEntry>();
        for slot in 0..slots {
            // SAFETY: the index is within the ring, which the kernel reads only during `enter`.
            let entry = unsafe { &mut *entries.add((usize::from(head) + slot) % SLOTS) };
            entry.set_addr(inbox.slot_pointer(slot) as u64);
            entry.set_len(PAYLOAD.end as u32);
            entry.set_bid(slot as u16);
        }
        // SAFETY: `entries` is the start of the registered ring.
        unsafe { BufRingEntry::publish_tail(entries, head.wrapping_add(slots as u16)) };
    }

    /// Last ended, first started: the socket that used up the buffers lets the others go ahead.
    fn arm(&mut self) {
        while let Some(request) = self.unarmed.pop_back() {
            let entry = match self.sockets.get(request) {
                Some(&socket) => {
                    opcode::RecvMsgMulti::new(Fd(socket), &*self.layout, BUFFER_GROUP).build()
                }
                None => {
                    let watched = Fd(self.watched[request - self.sockets.len()]);
                    opcode::PollAdd::new(watched, libc::POLLIN as u32).multi(true).build()
                }
            };
            // SAFETY: the layout, the descriptors and the buffers outlive the request, which
            // `drop` cancels.
            let pushed = unsafe { self.ring.submission().push(&entry.user_data(request as u64)) };
            pushed.expect("the queue has an entry for each request");
        }
    }

    fn enter(&mut self, waits: bool) -> io::Result<()> {
        let queued = self.ring.submission().len() as u32;
        let mut flags = EnterFlags::GETEVENTS;
        // Otherwise an idle shard shows as a core that waits for the disk.
        flags.set(EnterFlags::NO_IOWAIT, self.ring.params().is_feature_no_iowait());
        // SAFETY: no argument is passed.
        match unsafe { self.ring.submitter().enter::<()>(queued, waits.into(), flags.bits(), None) }
        {
            Ok(_) => Ok(()),
            Err(error) => match error.raw_os_error() {
                Some(libc::EINTR | libc::EAGAIN | libc::EBUSY) => Ok(()),
                _ => Err(error),
            },
        }
    }

    fn reap(&mut self, inbox: &mut Inbox) -> io::Result<()> {
        for completion in self.ring.completion() {
            if self.alarm.handle_completion(completion.user_data()) {
                continue;
            }
            if completion.user_data() == ONCE {
                self.is_watching_once = false;
                continue;
            }
            let (request, result) = (completion.user_data() as usize, completion.result());
            if !cqueue::more(completion.flags()) {
                self.unarmed.push_back(request);
            }
            let slot = cqueue::buffer_select(completion.flags()).map(usize::from);
            self.buffers_taken = self.buffers_taken.wrapping_add(slot.is_some().into());
            match slot {
                Some(slot) if result >= PAYLOAD.start as i32 => {
                    // The slot starts with an `io_uring_recvmsg_out`.
                    let (words, _) = inbox.slot(slot).as_chunks();
                    let filled = Filled {
                        control_bytes: u32::from_ne_bytes(words[1]) as usize,
                        payload_bytes: result as usize - PAYLOAD.start,
                        flags: i32::from_ne_bytes(words[3]),
                    };
                    inbox.accept(request, slot, filled);
                }
                _ if sys::is_fatal(-result) => return Err(io::Error::from_raw_os_error(-result)),
                _ if request == self.sockets.len() => self.waker.clear(),
                _ if request > self.sockets.len() => {
                    let watched = self.watched[request - self.sockets.len()];
                    self.is_bypass_readable |= self.bypass == Some(watched);
                }
                _ if result == -libc::ENOBUFS => {}
                _ => inbox.failures += 1,
            }
        }
        Ok(())
    }
}

impl Drop for Uring {
    /// Closing a ring ends its requests only later, and until then they would hold the port.
    fn drop(&mut self) {
        let _ = self.ring.submitter().unregister_buf_ring(BUFFER_GROUP);
        // What is still queued must be started, to be cancelled with the rest.
        let _ = self.enter(false);
        let patience = Timespec::from(Duration::from_secs(1));
        let _ = self.ring.submitter().register_sync_cancel(Some(patience), CancelBuilder::any());
        let _ = self.enter(false);
    }
}
