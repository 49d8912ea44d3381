//! A shard's UDP sockets. Its loop is [`Io::wait`], [`Io::receive`], [`Io::send`].
//!
//! A back end (`uring` or `portable`) fills the `inbox`, `gather` decides when to let datagrams
//! pile up first, `overload` how many may, and `send` is common to both. Commands pass them all by
//! the `bypass`, and heartbeats and ACKs that can wait do so in a `lazy` socket. `steering` sends them
//! there. Nothing here looks inside a datagram.

#![allow(unsafe_code)]

#[cfg(target_pointer_width = "64")]
mod alarm;
mod backend;
mod bypass;
mod counters;
mod gather;
mod inbox;
mod lazy;
mod overload;
mod pause;
mod portable;
mod read;
mod send;
mod socket;
mod steering;
mod sys;
#[cfg_attr(target_pointer_width = "32", path = "no_uring.rs")]
mod uring;
mod waker;

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::num::NonZeroU64;
use std::ops::{ControlFlow, Range};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

pub use backend::{Backend, Choice, choose_backend};
pub use bypass::Bypass;
pub use counters::Counters;
pub use gather::Batch;
pub use socket::{Bound, bind};
pub use steering::Mark;
pub use waker::Waker;

use crate::net::{Outbox, Path};
use crate::time::Time;
use crate::udp::RETRY_PAUSE;
use gather::Gather;
use inbox::Inbox;
use lazy::Lazy;
use overload::{BYPASS_LIMIT_FACTOR, Overload};
use pause::Pause;
use portable::Portable;
use socket::Socket;
use uring::Uring;

/// Longer than a duty cycle takes, and a fair part of the queue that congestion control allows.
const LEAST_STALL: Duration = Duration::from_millis(5);

/// Half a tick of the timers. Cutting a pause short by less would cost a wake-up and gain nothing.
const MOST_OVERSLEEP: Duration = Duration::from_micros(500);

/// The most ordinary datagrams in a batch, so that timers and sends get their turn.
const BATCH_DATAGRAMS: usize = 256;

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
    /// About how long heavy traffic is left to pile up between wake-ups. Zero turns it off.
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
    pause: Pause,
    /// What the owner has read by itself since the last fill.
    beside: Batch,
    overload: Overload,
    bypass: Option<bypass::Reader>,
    lazy: Option<Lazy>,
    /// Whether this duty cycle has any, and whether the last lazy read gave way to some.
    had_commands: bool,
    has_put_off_lazy: bool,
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
        mut bypass: Option<Bypass>,
        waker: Waker,
        settings: Settings,
    ) -> Result<Io, IoError> {
        let setup = |action| move |cause| IoError::Setup { action, cause };
        let inbox = Inbox::new(inbox::SLOTS).map_err(setup("reserve receive buffers"))?;
        let lazy = bypass.as_mut().and_then(|bypass| bypass.lazy.take()).map(Lazy::new);
        let lazy = lazy.transpose().map_err(setup("open the lazy socket"))?;
        let bypass = bypass.map(bypass::Reader::new).transpose().map_err(setup("open a bypass"))?;
        let watched = bypass.as_ref().map(bypass::Reader::descriptor);
        let sockets: io::Result<Vec<_>> = sockets.into_iter().map(Socket::new).collect();
        let sockets = sockets.map_err(setup("inspect a socket"))?;
        let descriptors: Vec<_> = sockets.iter().map(|socket| socket.udp.as_raw_fd()).collect();
        let backend = match backend {
            Backend::Auto => choose_backend(backend)?.backend,
            chosen => chosen,
        };
        let receiver = if backend == Backend::Uring {
            let uring =
                Uring::new(descriptors, watched, waker.clone()).map_err(backend::refusal)?;
            Receiver::Uring(Box::new(uring))
        } else {
            Receiver::Portable(Portable::new(&descriptors, watched, waker.clone()))
        };
        // The default slack would add 50 µs to every timeout. A refusal costs only that.
        let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let queue_bytes = sockets.iter().map(|socket| socket.receive_buffer_bytes).min();
        Ok(Io {
            receiver,
            inbox,
            sockets,
            waker,
            gather: Gather::new(settings.gather_window, queue_bytes.unwrap_or(0), Time::now()),
            pause: Pause::new().map_err(setup("make a timer"))?,
            beside: Batch::default(),
            overload: Overload::new(Time::now()),
            bypass,
            lazy,
            had_commands: false,
            has_put_off_lazy: false,
            busy_poll: settings.busy_poll,
            just_filled: false,
            last_fill: Time::now(),
            stall: None,
            counters: Counters::default(),
        })
    }

    /// Makes one more descriptor end a wait, but not a gathering pause. The owner reads it after
    /// every wait, and says what came with [`count_beside`](Io::count_beside).
    pub fn watch(&mut self, descriptor: RawFd) {
        match &mut self.receiver {
            Receiver::Uring(uring) => uring.watch(descriptor),
            Receiver::Portable(portable) => portable.watch(descriptor),
        }
    }

    pub fn count_beside(&mut self, batch: Batch) {
        self.beside += batch;
    }

    /// Blocks until there are datagrams, a wake or the timeout, unless `has_work` is true. A
    /// gathering window comes first, whatever waits but a command. It may return early, and does so
    /// without calling `has_work` when it would not have slept anyway.
    pub fn wait(
        &mut self,
        timeout: Option<Duration>,
        has_work: impl FnOnce() -> bool,
    ) -> io::Result<()> {
        let timeout = self.send_backlogs(timeout);
        self.just_filled = true;
        let has_more =
            !self.inbox.is_empty() || self.bypass.as_ref().is_some_and(bypass::Reader::has_backlog);
        if has_more || self.busy_poll || timeout == Some(Duration::ZERO) {
            return self.fill(Some(Duration::ZERO));
        }
        let pause = self.gather.pause();
        let is_gathering = pause.is_some();
        if let Some(length) = pause
            && self.let_gather(length, timeout)?.is_break()
        {
            self.waker.announce_awake();
            self.counters.wake_ups += 1;
            return self.read_bypass();
        }
        self.counters.gathers += u64::from(is_gathering);
        // After a pause there is nearly always something, and no timeout need be set.
        let may_sleep = !is_gathering && self.waker.announce_sleep() && !has_work();
        self.counters.wake_ups += u64::from(is_gathering || may_sleep);
        let result = if may_sleep { self.fill(timeout) } else { self.fill(Some(Duration::ZERO)) };
        self.waker.announce_awake();
        result
    }

    /// A look at what [`wait`](Io::wait) has brought on a socket: one datagram of each GRO run. While
    /// there are commands, it shows only those.
    #[inline]
    pub fn waiting(&self, socket: usize) -> impl Iterator<Item = &[u8]> + Clone {
        let bypassed = self.bypass.as_ref().map(|bypass| &bypass.inbox);
        bypassed.filter(|inbox| !inbox.is_empty()).unwrap_or(&self.inbox).waiting(socket)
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
    pub fn receive(&mut self, mut handle: impl FnMut(usize, Path, &mut [u8])) -> io::Result<usize> {
        self.receive_until(|socket, path, datagram| {
            handle(socket, path, datagram);
            false
        })
    }

    /// As [`receive`](Io::receive), but once `handle` says that it has had enough, the other
    /// ordinary datagrams stay for the next call. What has come by the bypass always goes first.
    #[inline]
    pub fn receive_until(
        &mut self,
        mut handle: impl FnMut(usize, Path, &mut [u8]) -> bool,
    ) -> io::Result<usize> {
        if !std::mem::take(&mut self.just_filled) {
            self.fill(Some(Duration::ZERO))?;
        }
        let has_commands = self.waker.take_command();
        self.had_commands =
            has_commands || self.bypass.as_ref().is_some_and(|bypass| !bypass.inbox.is_empty());
        let is_alone =
            self.bypass.as_mut().is_some_and(|bypass| bypass.goes_alone(&self.inbox, has_commands));
        let bypassed = self.bypass.as_mut().map(|bypass| (&mut bypass.inbox, false));
        let ordinary = (!is_alone).then_some((&mut self.inbox, true));
        let mut count = 0;
        for (inbox, may_wait) in bypassed.into_iter().chain(ordinary) {
            let most = count + BATCH_DATAGRAMS;
            inbox.hand_out(|socket, path, datagram| {
                count += 1;
                let has_had_enough = handle(socket, path, datagram) || count == most;
                if has_had_enough && may_wait {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            });
        }
        self.counters.datagrams_received += count as u64;
        Ok(count)
    }

    /// When to call [`read_lazy`](Io::read_lazy) next, while there are peers that may send that way.
    #[inline]
    pub fn lazy_deadline(&self) -> Time {
        let is_watched = matches!(&self.receiver, Receiver::Uring(it) if it.is_watching_once());
        self.lazy.as_ref().map_or(Time::NEVER, |lazy| lazy.deadline(is_watched))
    }

    /// Whether to call it in this duty cycle. Commands go first, as they do for other datagrams,
    /// but they shut none of these out.
    #[inline]
    pub fn is_lazy_due(&mut self, now: Time) -> bool {
        let is_due = now >= self.lazy_deadline();
        self.has_put_off_lazy = is_due && self.had_commands && !self.has_put_off_lazy;
        is_due && !self.has_put_off_lazy
    }

    /// Reads the datagrams that were marked as lazy, and shows them.
    pub fn read_lazy(&mut self, now: Time) -> io::Result<impl Iterator<Item = &[u8]>> {
        if let Some(lazy) = &mut self.lazy
            && lazy.read(now)?
            && let Receiver::Uring(uring) = &mut self.receiver
        {
            uring.watch_once(lazy.socket.udp.as_raw_fd());
        }
        Ok(self.lazy.iter().flat_map(|lazy| lazy.inbox.waiting(0)))
    }

    /// Hands those to `handle` until it returns true, each with the least time that it has waited
    /// by `now`.
    pub fn receive_lazy(
        &mut self,
        now: Time,
        handle: impl FnMut(Path, Duration, &mut [u8]) -> bool,
    ) {
        if let Some(lazy) = &mut self.lazy {
            self.counters.datagrams_received += lazy.hand_out(now, handle);
        }
    }

    /// Sends `outbox` without blocking. What finds the send buffer full goes during a later
    /// [`wait`](Io::wait), and what the kernel refuses is counted.
    pub fn send(&mut self, socket: usize, outbox: &Outbox) {
        self.gather.count_sends(outbox.transmits().len());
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
        let bypass = self.bypass.iter().map(|bypass| (&bypass.inbox, &bypass.socket));
        for (inbox, socket) in bypass.chain(self.lazy.iter().map(|it| (&it.inbox, &it.socket))) {
            counters.receive_failures += inbox.failures;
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

    /// Pauses for little longer than `timeout`, and breaks for a command. No one waits on the other
    /// sockets meanwhile, so neither ordinary datagrams nor ordinary batches cost a wake-up.
    fn let_gather(
        &mut self,
        length: Duration,
        timeout: Option<Duration>,
    ) -> io::Result<ControlFlow<()>> {
        let left = self.pause.left(Time::now(), length)?;
        if left.is_zero() {
            return Ok(ControlFlow::Continue(()));
        }
        if !self.waker.announce_pause() {
            return Ok(ControlFlow::Break(()));
        }
        // `poll` skips a negative descriptor.
        let bypass = self.bypass.as_ref().map_or(-1, bypass::Reader::descriptor);
        let mut watched =
            [self.waker.descriptor(), bypass, self.pause.descriptor()].map(sys::watch);
        sys::poll(&mut watched, timeout.filter(|&timeout| timeout + MOST_OVERSLEEP < left))?;
        let [is_woken, has_bypassed, _] = watched.map(|it| it.revents != 0);
        if is_woken {
            self.waker.clear();
        }
        Ok(if is_woken || has_bypassed {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    }

    fn read_bypass(&mut self) -> io::Result<()> {
        self.bypass.as_mut().map_or(Ok(()), bypass::Reader::read)
    }

    /// Reads the sockets if the inbox is empty, and the bypass after them. So a command that was
    /// sent before its flow's close is here whenever that close is.
    fn fill(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        if !self.inbox.is_empty() {
            return self.read_bypass();
        }
        let started = Time::now();
        self.inbox.reset();
        let may_have_commands = match &mut self.receiver {
            Receiver::Uring(uring) => uring.fill(&mut self.inbox, timeout)?,
            Receiver::Portable(portable) => {
                portable.fill(&mut self.inbox, timeout).map(|()| true)?
            }
        };
        if let Some(bypass) =
            self.bypass.as_mut().filter(|it| may_have_commands || it.has_backlog())
        {
            bypass.read()?;
        }
        self.record_fill(started)
    }

    /// Tells the policies what has come, and does as they say.
    fn record_fill(&mut self, started: Time) -> io::Result<()> {
        let (now, batch) = (Time::now(), self.inbox.batch());
        self.counters.buffer_exhaustions += u64::from(batch.arrivals == inbox::SLOTS);
        self.beside += batch;
        self.pause.finish();
        self.gather.record(now, std::mem::take(&mut self.beside));
        let load = self.bypass.as_mut().map_or(batch, |bypass| bypass.add_load(batch));
        if self.overload.record(now, load) {
            let limit_bytes = self.overload.limit_bytes();
            self.sockets.iter_mut().try_for_each(|socket| socket.limit_queue(limit_bytes))?;
            let limit_bytes = limit_bytes.map(|bytes| bytes * BYPASS_LIMIT_FACTOR);
            self.bypass.iter_mut().try_for_each(|it| it.socket.limit_queue(limit_bytes))?;
        }
        if let Some(bypass) = &mut self.bypass {
            bypass.switch.set(self.overload.needs_bypass(now), &self.sockets[0].udp);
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
