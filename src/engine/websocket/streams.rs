//! One shard's streams. In each duty cycle a stream costs at most one read, and as a rule one write.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use slab::Slab;

use super::accepted::Accepted;
use super::counters::{Counters, Ending};
use crate::engine::io::Batch;
use crate::hub;
use crate::net::{Outbox, Path};
use crate::time::Time;
use crate::websocket::READ_BYTES;

/// The most streams, and about the most bytes, that one cycle reads.
const CYCLE_READS: usize = 256;
const CYCLE_BYTES: usize = 256 << 10;
/// Each stream's limits are checked this often, so many streams at a time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_STREAMS: usize = 512;

const HUNG_UP: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);

pub struct Streams {
    shard: usize,
    shards: usize,
    /// How long a stream may go unused or unread.
    patience: Duration,
    epoll: OwnedFd,
    events: Vec<Event>,
    table: Slab<Entry>,
    slots: HashMap<Path, usize>,
    to_read: VecDeque<usize>,
    /// Those with urgent datagrams are at the front.
    to_write: VecDeque<usize>,
    buffer: Box<[u8]>,
    inbox: Inbox,
    /// The last two different streams that were read.
    recent: [usize; 2],
    /// The slot at which the sweep goes on, and when.
    sweep: (usize, Time),
    counters: Counters,
}

struct Entry {
    accepted: Box<Accepted>,
    is_listed_to_read: bool,
    has_hung_up: bool,
}

/// Datagrams that have been read and not handed out, back to back.
#[derive(Default)]
struct Inbox {
    bytes: Vec<u8>,
    datagrams: VecDeque<(Path, std::ops::Range<usize>)>,
}

impl Streams {
    pub fn new(shard: usize, settings: &hub::Settings) -> io::Result<Streams> {
        Ok(Streams {
            shard,
            shards: settings.shards,
            patience: Duration::from_millis(settings.timers.closed_after_ms.into()),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(CYCLE_READS),
            table: Slab::new(),
            slots: HashMap::new(),
            to_read: VecDeque::new(),
            to_write: VecDeque::new(),
            buffer: vec![0; READ_BYTES].into(),
            inbox: Inbox::default(),
            recent: [usize::MAX; 2],
            sweep: (0, Time::LONG_AGO),
            counters: Counters::default(),
        })
    }

    /// It becomes readable when [`fill`](Streams::fill) has something new to do.
    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn add(&mut self, accepted: Box<Accepted>) {
        // An address is used again only once the connection that had it is dead.
        if let Some(&old) = self.slots.get(&accepted.path) {
            self.close(old, Ending::Gone);
        }
        let (slot, flags) = (self.table.vacant_key(), EventFlags::IN | EventFlags::OUT | HUNG_UP);
        let data = EventData::new_u64(slot as u64);
        if let Err(error) = epoll::add(&self.epoll, &accepted.stream, data, flags | EventFlags::ET)
        {
            return tracing::warn!("cannot watch a WebSocket connection: {error}");
        }
        self.slots.insert(accepted.path, slot);
        self.table.insert(Entry { accepted, is_listed_to_read: false, has_hung_up: false });
    }

    /// Reads a bounded amount, and gives `pass_on` the streams that belong on other shards.
    pub fn fill(&mut self, mut pass_on: impl FnMut(usize, Box<Accepted>)) -> Batch {
        let mut batch = Batch::default();
        self.events.clear();
        if !self.table.is_empty() {
            self.take_events();
        }
        if self.inbox.datagrams.is_empty() {
            self.inbox.bytes.clear();
            for _ in 0..self.to_read.len().min(CYCLE_READS) {
                let Some(slot) = self.to_read.pop_front() else { break };
                if let Err(ending) = self.read(slot, &mut batch, &mut pass_on) {
                    self.close(slot, ending);
                }
                if batch.bytes >= CYCLE_BYTES {
                    break;
                }
            }
        }
        Batch { has_backlog: self.has_unread(), ..batch }
    }

    /// The datagrams that [`receive_until`](Streams::receive_until) will hand out.
    pub fn waiting(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.inbox.datagrams.iter().map(|(_, range)| &self.inbox.bytes[range.clone()])
    }

    /// Hands out what has been read, until `handle` says that it has had enough.
    pub fn receive_until(&mut self, mut handle: impl FnMut(Path, &mut [u8]) -> bool) {
        while let Some((path, range)) = self.inbox.datagrams.pop_front() {
            self.counters.datagrams_received += 1;
            if handle(path, &mut self.inbox.bytes[range]) {
                break;
            }
        }
    }

    /// Takes the streams' datagrams out of `outbox`, and gives their bytes.
    pub fn queue(&mut self, now: Time, outbox: &mut Outbox) -> u64 {
        let mut bytes = 0;
        outbox.drain_streams(|run| {
            let datagrams = run.datagrams().len() as u64;
            bytes += run.bytes.len() as u64;
            self.counters.datagrams_sent += datagrams;
            let Some(&slot) = self.slots.get(&run.path) else {
                return self.counters.dropped_packets += datagrams;
            };
            self.table[slot].accepted.queue(now, &run);
            if run.urgent { self.to_write.push_front(slot) } else { self.to_write.push_back(slot) }
        });
        bytes
    }

    /// Writes what waits, and says when the next cycle is due at the latest.
    pub fn flush(&mut self, now: Time) -> Time {
        while let Some(slot) = self.to_write.pop_front() {
            let Some(Entry { accepted, .. }) = self.table.get_mut(slot) else { continue };
            // What the peer sent last may still be unread, so the read is left to close it.
            _ = accepted.stream.flush(now);
            self.counters.dropped_packets += accepted.stream.take_dropped();
        }
        if now >= self.sweep.1 {
            self.sweep(now);
        }
        if self.has_unread() || !self.inbox.datagrams.is_empty() {
            Time::LONG_AGO
        } else if self.table.is_empty() {
            Time::NEVER
        } else {
            self.sweep.1
        }
    }

    pub fn counters(&self) -> Counters {
        Counters { open: self.table.len() as u64, ..self.counters }
    }

    fn has_unread(&self) -> bool {
        !self.to_read.is_empty() || self.events.len() == self.events.capacity()
    }

    /// Each event is reported once, so a stream stays listed until a read leaves nothing.
    fn take_events(&mut self) {
        let room = rustix::buffer::spare_capacity(&mut self.events);
        let taken = epoll::wait(&self.epoll, room, Some(&Timespec::default()));
        taken.expect("a wait that does not sleep cannot fail");
        for &Event { flags, data } in &self.events {
            let slot = data.u64() as usize;
            let Some(entry) = self.table.get_mut(slot) else { continue };
            entry.has_hung_up |= flags.intersects(HUNG_UP);
            if flags.intersects(EventFlags::IN | HUNG_UP)
                && !std::mem::replace(&mut entry.is_listed_to_read, true)
            {
                self.to_read.push_back(slot);
            }
            if flags.contains(EventFlags::OUT) && entry.accepted.stream.has_output() {
                self.to_write.push_back(slot);
            }
        }
    }

    fn read(
        &mut self,
        slot: usize,
        batch: &mut Batch,
        pass_on: &mut impl FnMut(usize, Box<Accepted>),
    ) -> Result<(), Ending> {
        let Some(entry) = self.table.get_mut(slot) else { return Ok(()) };
        let (path, Inbox { bytes, datagrams }) = (entry.accepted.path, &mut self.inbox);
        let reading = entry.accepted.receive(&mut self.buffer, |datagram| {
            datagrams.push_back((path, bytes.len()..bytes.len() + datagram.len()));
            bytes.extend_from_slice(datagram);
        })?;
        batch.arrivals += 1;
        batch.bytes += reading.bytes;
        if !self.recent.contains(&slot) {
            batch.crowd_arrivals += 1;
            self.recent = [slot, self.recent[0]];
        }
        if let Some(home) = reading.shard.filter(|&it| it != self.shard && it < self.shards) {
            entry.accepted.count_move()?;
            pass_on(home, self.remove(slot));
            return Ok(());
        }
        entry.is_listed_to_read =
            reading.bytes == self.buffer.len() || (entry.has_hung_up && reading.bytes > 0);
        if entry.is_listed_to_read {
            self.to_read.push_back(slot);
        }
        if entry.accepted.stream.has_output() {
            self.to_write.push_back(slot);
        }
        Ok(())
    }

    #[cold]
    fn sweep(&mut self, now: Time) {
        let (start, slots) = (self.sweep.0, self.table.capacity());
        let end = slots.min(start + SWEEP_STREAMS);
        for slot in start..end {
            let Some(Entry { accepted, .. }) = self.table.get_mut(slot) else { continue };
            match accepted.check(now, self.patience) {
                Ok(()) => accepted.stream.trim(),
                Err(ending) => self.close(slot, ending),
            }
        }
        let steps = slots.div_ceil(SWEEP_STREAMS).max(1) as u32;
        self.sweep = (if end == slots { 0 } else { end }, now + SWEEP_INTERVAL / steps);
    }

    fn close(&mut self, slot: usize, ending: Ending) {
        self.counters.closed.count(ending);
        let accepted = self.remove(slot);
        if ending == Ending::Stalled {
            accepted.stream.reset_on_close();
        }
    }

    fn remove(&mut self, slot: usize) -> Box<Accepted> {
        let Entry { accepted, .. } = self.table.remove(slot);
        self.slots.remove(&accepted.path);
        _ = epoll::delete(&self.epoll, &accepted.stream);
        accepted
    }
}
