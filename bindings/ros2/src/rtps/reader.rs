//! A reader: it puts each matched writer's samples in order, and asks for what is missing. It
//! confirms whatever arrives, read or not, so no writer ever waits for the application.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use flowhub::wire::frame::MAX_MESSAGE_BYTES;

use super::outbox::Outbox;
use super::reassembly::Reassembly;
use super::wire::{self, Body, Fragments, SET_SPAN};
use super::{CYCLONE, EntityId, FAST_DDS, FIRST_RETRY, Guid, LAST_RETRY, Profile, Remote, Sample};

/// The most that waits for the application, and that waits for each writer's missing samples.
const MAX_SAMPLES: usize = 8192;
const MAX_BYTES: usize = 64 << 20;
/// How many samples of a best-effort writer may be incomplete at once.
const MAX_INCOMPLETE: usize = 2;

/// How much a writer can make a reader hold. A small fragment reserves room for its whole sample.
#[derive(Clone, Copy)]
pub struct Room {
    sample_bytes: usize,
    ahead_bytes: usize,
}

impl Room {
    pub const TOPIC: Room = Room { sample_bytes: MAX_MESSAGE_BYTES, ahead_bytes: MAX_BYTES };
    /// Every participant has such writers, whether or not the bridge wants anything of it.
    pub const DISCOVERY: Room = Room { sample_bytes: 64 << 10, ahead_bytes: 256 << 10 };
}

pub struct Reader {
    room: Room,
    entity: EntityId,
    profile: Profile,
    writers: BTreeMap<Guid, Proxy>,
    inbox: Inbox,
    /// A writer ignores a count that it has seen, even from before this reader lost it.
    acknacks: u32,
}

#[derive(Default)]
struct Inbox {
    samples: VecDeque<Sample>,
    bytes: usize,
    waker: Option<Waker>,
}

struct Proxy {
    room: Room,
    remote: Remote,
    /// All before it has been delivered or given up.
    next: i64,
    /// The highest number that is known to exist.
    last: i64,
    ahead: BTreeMap<i64, Slot>,
    ahead_bytes: usize,
    /// `None` before the first sample.
    last_delivered: Option<i64>,
    /// What its first heartbeat named.
    held: Option<Range<i64>>,
    /// Whether it would repeat samples from before the match, which this reader did not ask for.
    has_stale_history: bool,
    /// Whether a fragment of the newest sample has come since the last request.
    is_arriving: bool,
    due: Option<Instant>,
    retry: Duration,
}

enum Slot {
    Whole(Sample),
    Incomplete(Reassembly),
    /// Nothing comes from here until that number.
    Gap(i64),
}

impl Reader {
    pub fn new(entity: EntityId, profile: Profile, room: Room) -> Reader {
        Reader {
            room,
            entity,
            profile,
            writers: BTreeMap::new(),
            inbox: Inbox::default(),
            acknacks: 0,
        }
    }

    pub fn add_writer(&mut self, now: Instant, remote: Remote, profile: Profile) {
        // Cyclone leaves it to a volatile reader to skip the history.
        let has_stale_history =
            profile.latched && !self.profile.latched && remote.guid.vendor() == CYCLONE;
        let proxy = Proxy {
            room: self.room,
            remote,
            next: 1,
            last: 0,
            ahead: BTreeMap::new(),
            ahead_bytes: 0,
            last_delivered: None,
            held: None,
            has_stale_history,
            is_arriving: false,
            due: self.profile.reliable.then_some(now),
            retry: FIRST_RETRY,
        };
        self.writers.insert(remote.guid, proxy);
    }

    /// What waited behind a missing sample is delivered, since that can no longer come.
    pub fn remove_writer(&mut self, writer: Guid) {
        if let Some(mut proxy) = self.writers.remove(&writer) {
            proxy.advance(proxy.last + 1, &mut self.inbox);
        }
    }

    pub fn writers(&self) -> impl Iterator<Item = Guid> {
        self.writers.keys().copied()
    }

    pub fn held(&self, writer: Guid) -> Option<Range<i64>> {
        self.writers.get(&writer)?.held.clone()
    }

    #[cfg(test)]
    pub fn reserved_bytes(&self) -> usize {
        self.writers.values().map(|proxy| proxy.ahead_bytes).sum()
    }

    /// If there is none, `waker` hears of the next.
    pub fn take(&mut self, waker: Option<&Waker>) -> Option<Sample> {
        let sample = self.inbox.pop();
        if sample.is_none() {
            self.inbox.waker = waker.cloned();
        }
        sample
    }

    pub fn handle(&mut self, now: Instant, writer: Guid, body: &Body) {
        let Some(proxy) = self.writers.get_mut(&writer) else { return };
        let (mut next, mut answer_by) = (proxy.next, Some(now + FIRST_RETRY));
        let stamped = |sample: &Sample| Sample { arrived: Some(now), ..sample.clone() };
        match *body {
            Body::Data(ref sample) => proxy.insert(sample.id.number, Slot::Whole(stamped(sample))),
            Body::Fragments(ref sample, ref fragments) => {
                proxy.add_fragments(&stamped(sample), fragments)
            }
            Body::Gap(ref range, ref others) if self.profile.reliable => {
                proxy.add_gap(range.clone());
                others.iter().for_each(|&number| proxy.add_gap(number..number + 1));
            }
            Body::Heartbeat { first, last, is_final } if self.profile.reliable => {
                next = first;
                if proxy.held.is_none() && proxy.has_stale_history {
                    next = proxy.ahead.keys().next().map_or(last + 1, |&it| it.min(last + 1));
                }
                proxy.held.get_or_insert(first..last + 1);
                proxy.last = proxy.last.max(last);
                answer_by = (!is_final || proxy.next.max(next) <= last).then_some(now);
            }
            _ => return,
        }
        if self.profile.reliable {
            proxy.due = proxy.due.into_iter().chain(answer_by).min();
        } else {
            let is_done = |(_, slot): &(&i64, &Slot)| !matches!(slot, Slot::Incomplete(_));
            let newest_kept = proxy.ahead.keys().nth_back(MAX_INCOMPLETE - 1);
            let done = proxy.ahead.iter().rfind(is_done).map(|(number, _)| number);
            next = done.max(newest_kept).copied().unwrap_or(next);
        }
        proxy.advance(next, &mut self.inbox);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.writers.values().filter_map(|proxy| proxy.due).min()
    }

    /// It does not wait for a heartbeat, since Fast DDS sends one only every three seconds.
    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        for proxy in self.writers.values_mut().filter(|it| it.due.is_some_and(|due| due <= now)) {
            let (remote, pair) = (proxy.remote, [self.entity, proxy.remote.guid.entity]);
            let mut count = || {
                self.acknacks = self.acknacks.wrapping_add(1);
                self.acknacks
            };
            let is_waiting = proxy.held.is_none() || proxy.next <= proxy.last;
            proxy.due = is_waiting.then(|| now + proxy.retry);
            proxy.retry = (proxy.retry * 2).min(LAST_RETRY);
            if proxy.held.is_none() && proxy.next == 1 {
                // This asks for a heartbeat. Fast DDS answers only a zero, which Cyclone refuses.
                let next = i64::from(remote.guid.vendor() != FAST_DDS);
                out.put(remote, |out| wire::put_acknack(out, pair, (next, &[]), count(), false));
                continue;
            }
            let asked = proxy.next..(proxy.last + 1).min(proxy.next + SET_SPAN);
            let missing: Vec<_> =
                asked.clone().filter(|it| !proxy.ahead.contains_key(it)).collect();
            let (state, is_final) = ((proxy.next, &missing[..]), missing.is_empty());
            out.put(remote, |out| wire::put_acknack(out, pair, state, count(), is_final));
            let arriving = std::mem::take(&mut proxy.is_arriving).then_some(proxy.last);
            for (&number, slot) in proxy.ahead.iter().take_while(|it| *it.0 < asked.end) {
                if let (Slot::Incomplete(sample), true) = (slot, Some(number) != arriving) {
                    let missing = sample.missing();
                    out.put(remote, |out| {
                        wire::put_nack_frag(out, pair, number, &missing, count())
                    });
                }
            }
            proxy.due = proxy.due.filter(|_| proxy.next <= proxy.last);
        }
    }
}

impl Proxy {
    /// The next sample always has room, so that a full buffer can drain.
    fn has_room(&self, number: i64, bytes: usize) -> bool {
        number == self.next
            || (number > self.next
                && self.ahead.len() < MAX_SAMPLES
                && self.ahead_bytes + bytes <= self.room.ahead_bytes)
    }

    fn insert(&mut self, number: i64, slot: Slot) {
        self.last = self.last.max(number);
        if !matches!(self.ahead.get(&number), Some(Slot::Whole(_)))
            && self.has_room(number, slot.bytes())
        {
            self.ahead_bytes += slot.bytes();
            self.ahead_bytes -= self.ahead.insert(number, slot).map_or(0, |old| old.bytes());
        }
    }

    fn add_gap(&mut self, gap: Range<i64>) {
        let gap = gap.start.max(self.next)..gap.end;
        if !gap.is_empty() {
            self.insert(gap.start, Slot::Gap(gap.end));
        }
    }

    fn add_fragments(&mut self, sample: &Sample, fragments: &Fragments) {
        let (number, bytes) = (sample.id.number, fragments.sample_bytes as usize);
        if bytes > self.room.sample_bytes {
            return self
                .insert(number, Slot::Whole(Sample { is_too_large: true, ..sample.clone() }));
        }
        if !self.ahead.contains_key(&number)
            && self.has_room(number, bytes)
            && let Some(reassembly) = Reassembly::new(fragments)
        {
            self.insert(number, Slot::Incomplete(reassembly));
        }
        if let Some(slot) = self.ahead.get_mut(&number)
            && let Slot::Incomplete(reassembly) = slot
        {
            self.is_arriving |= number == self.last;
            self.retry = FIRST_RETRY;
            if let Some(whole) = reassembly.add(sample, fragments) {
                *slot = Slot::Whole(whole);
            }
        }
    }

    /// Gives up what is missing before `next`, and delivers all that is then in order.
    fn advance(&mut self, next: i64, inbox: &mut Inbox) {
        let before = self.next;
        self.next = self.next.max(next);
        while let Some(entry) = self.ahead.first_entry()
            && (*entry.key() < self.next
                || (*entry.key() == self.next && !matches!(entry.get(), Slot::Incomplete(_))))
        {
            let (number, slot) = entry.remove_entry();
            self.ahead_bytes -= slot.bytes();
            match slot {
                Slot::Whole(sample) => {
                    let missed =
                        self.last_delivered.replace(number).map_or(0, |last| number - last - 1);
                    inbox.push(Sample { missed: missed as u64, ..sample });
                    self.next = self.next.max(number + 1);
                }
                Slot::Gap(end) => self.next = self.next.max(end),
                Slot::Incomplete(_) => {}
            }
        }
        if self.next > before {
            self.retry = FIRST_RETRY;
        }
    }
}

impl Slot {
    fn bytes(&self) -> usize {
        match self {
            Slot::Whole(sample) => sample.payload.len(),
            Slot::Incomplete(reassembly) => reassembly.bytes(),
            Slot::Gap(_) => 0,
        }
    }
}

impl Inbox {
    fn push(&mut self, mut sample: Sample) {
        while (self.samples.len() == MAX_SAMPLES || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.pop()
        {
            sample.missed = sample.missed.saturating_add(oldest.missed).saturating_add(1);
        }
        self.bytes += sample.payload.len();
        self.samples.push_back(sample);
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    fn pop(&mut self) -> Option<Sample> {
        self.samples.pop_front().inspect(|sample| self.bytes -= sample.payload.len())
    }
}
