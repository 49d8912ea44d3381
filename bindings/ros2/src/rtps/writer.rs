//! A writer: its history, and what each matched reader has of it. It never waits for a reader.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::outbox::Outbox;
use super::wire::{self, ANY_READER, Body, Fragments};
use super::{EntityId, FIRST_RETRY, Guid, LAST_RETRY, Prefix, Profile, Remote, Sample, SampleId};

const FRAGMENT_BYTES: usize = 15 << 10;
/// The most that is kept for repairs, and again for late joiners, apart from the newest sample.
const HISTORY_BYTES: usize = 16 << 20;
/// A best-effort reader never says that it has matched, so its history waits this long.
const MATCHING_TIME: Duration = Duration::from_millis(250);

/// How many samples a writer keeps.
#[derive(Clone, Copy, Debug)]
pub struct History {
    pub for_repairs: usize,
    pub for_late_joiners: usize,
}

pub struct Writer {
    guid: Guid,
    pub limits: History,
    next: i64,
    /// Each sample is in one of these or both.
    unconfirmed: Kept,
    latched: Kept,
    readers: BTreeMap<Guid, Proxy>,
    heartbeats: u32,
}

/// In order.
#[derive(Default)]
struct Kept {
    changes: VecDeque<Change>,
    bytes: usize,
}

#[derive(Clone)]
struct Change {
    sample: Sample,
    /// The only participant that gets it.
    only: Option<Prefix>,
}

struct Proxy {
    remote: Remote,
    profile: Profile,
    /// The first sample after the match.
    start: i64,
    /// It has confirmed all before this.
    confirmed: i64,
    /// Whether it knows of this writer. Until then it would discard what it is sent.
    is_ready: bool,
    due: Option<Instant>,
    retry: Duration,
}

impl Writer {
    pub fn new(guid: Guid, limits: History) -> Writer {
        let (unconfirmed, latched, readers) = Default::default();
        Writer { guid, limits, next: 1, unconfirmed, latched, readers, heartbeats: 0 }
    }

    pub fn add_reader(&mut self, now: Instant, remote: Remote, profile: Profile) {
        let is_ready = !profile.reliable && !profile.latched;
        let due = (!is_ready).then(|| if profile.reliable { now } else { now + MATCHING_TIME });
        let (start, retry) = (self.next, FIRST_RETRY);
        let confirmed = if profile.latched { 1 } else { start };
        let proxy = Proxy { remote, profile, start, confirmed, is_ready, due, retry };
        self.readers.insert(remote.guid, proxy);
    }

    pub fn remove_reader(&mut self, reader: Guid) {
        self.readers.remove(&reader);
        self.trim();
    }

    pub fn readers(&self) -> impl Iterator<Item = Guid> {
        self.readers.keys().copied()
    }

    pub fn has_confirmed(&self, reader: Guid, number: i64) -> bool {
        self.readers.get(&reader).is_some_and(|proxy| proxy.confirmed > number)
    }

    /// Gives the sample's number. A disposal is not kept for late joiners.
    pub fn write(
        &mut self,
        now: Instant,
        sample: Sample,
        only: Option<Prefix>,
        out: &mut Outbox,
    ) -> i64 {
        let number = self.next;
        self.next += 1;
        let change = Change {
            sample: Sample { id: SampleId { writer: self.guid, number }, ..sample },
            only,
        };
        let mut served = None;
        for proxy in self.readers.values_mut().filter(|proxy| proxy.is_ready) {
            let remote = proxy.remote;
            if !change.is_for(remote) {
                let pair = [remote.guid.entity, self.guid.entity];
                out.put(remote, |out| wire::put_gap(out, pair, number..number + 1));
            } else if served != Some((remote.guid.prefix, remote.address)) {
                served = Some((remote.guid.prefix, remote.address));
                send(out, remote, ANY_READER, &change.sample, 1..);
            }
            if proxy.profile.reliable {
                proxy.due = proxy.due.or(Some(now + proxy.retry));
            }
        }
        if self.limits.for_late_joiners > 0 && change.sample.disposes.is_none() {
            self.latched.push(change.clone(), self.limits.for_late_joiners);
        }
        self.unconfirmed.push(change, self.limits.for_repairs);
        self.trim();
        number
    }

    /// Keeps a sample from late joiners.
    pub fn unlatch(&mut self, number: i64) {
        if let Some(change) =
            self.latched.position(number).and_then(|it| self.latched.changes.remove(it))
        {
            self.latched.bytes -= change.sample.payload.len();
        }
    }

    pub fn handle(&mut self, now: Instant, reader: Guid, body: &Body, out: &mut Outbox) {
        let Some(proxy) = self.readers.get_mut(&reader).filter(|it| it.profile.reliable) else {
            return;
        };
        match *body {
            Body::AckNack { next, ref missing, is_final } => {
                // It goes back if the reader has lost this participant and found it again.
                proxy.confirmed = next.clamp(1, self.next);
                let is_behind = proxy.confirmed < self.next;
                let wants_heartbeat = !is_final && missing.is_empty() && next <= 1;
                proxy.retry = FIRST_RETRY;
                proxy.due = (is_behind || wants_heartbeat).then(|| now + FIRST_RETRY);
                if proxy.is_ready {
                    let numbers = missing.iter().copied().filter(|&number| number < self.next);
                    self.resend(reader, numbers, out);
                } else {
                    self.send_heartbeat(reader, out);
                    self.catch_up(reader, out);
                }
                self.trim();
            }
            Body::NackFrag { number, ref missing } => {
                let proxy = &self.readers[&reader];
                match self.change_for(proxy, number) {
                    Some(Change { sample, .. }) => {
                        send(out, proxy.remote, reader.entity, sample, missing.iter().copied())
                    }
                    None => self.resend(reader, (number < self.next).then_some(number), out),
                }
            }
            _ => {}
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.readers.values().filter_map(|proxy| proxy.due).min()
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        let due = self.readers.iter().filter(|(_, proxy)| proxy.due.is_some_and(|due| due <= now));
        for reader in due.map(|(&reader, _)| reader).collect::<Vec<_>>() {
            let proxy = self.readers.get_mut(&reader).expect("it was just found");
            proxy.retry = (proxy.retry * 2).min(LAST_RETRY);
            let is_waiting = !proxy.is_ready || proxy.confirmed < self.next;
            proxy.due = (proxy.profile.reliable && is_waiting).then(|| now + proxy.retry);
            match proxy.profile.reliable {
                true => self.send_heartbeat(reader, out),
                false => self.catch_up(reader, out),
            }
        }
    }

    /// Sends a reader that has become ready all that is for it.
    fn catch_up(&mut self, reader: Guid, out: &mut Outbox) {
        let proxy = self.readers.get_mut(&reader).expect("only a matched reader becomes ready");
        proxy.is_ready = true;
        let (proxy, mut numbers) = (&self.readers[&reader], Vec::new());
        let mut number = proxy.confirmed;
        while number < self.next {
            numbers.push(number);
            number = self.first_for(proxy, number).max(number + 1);
        }
        self.resend(reader, numbers, out);
    }

    /// Each of these samples, or a gap from it up to the next that the reader can have.
    fn resend(&self, reader: Guid, numbers: impl IntoIterator<Item = i64>, out: &mut Outbox) {
        let (proxy, mut gap_end) = (&self.readers[&reader], 1);
        for number in numbers {
            match self.change_for(proxy, number) {
                Some(change) => send(out, proxy.remote, reader.entity, &change.sample, 1..),
                None if number < gap_end => {}
                None => {
                    gap_end = self.first_for(proxy, number);
                    let pair = [reader.entity, self.guid.entity];
                    out.put(proxy.remote, |out| wire::put_gap(out, pair, number..gap_end));
                }
            }
        }
    }

    fn send_heartbeat(&mut self, reader: Guid, out: &mut Outbox) {
        self.heartbeats = self.heartbeats.wrapping_add(1);
        let proxy = &self.readers[&reader];
        // Cyclone's volatile readers skip all that their first heartbeat names.
        let held = match proxy.is_ready || proxy.profile.latched {
            true => self.first_for(proxy, 1)..self.next,
            false => proxy.start..proxy.start,
        };
        let pair = [reader.entity, self.guid.entity];
        out.put(proxy.remote, |out| wire::put_heartbeat(out, pair, held, self.heartbeats));
    }

    fn change_for(&self, proxy: &Proxy, number: i64) -> Option<&Change> {
        self.next_for(proxy, number).filter(|change| change.number() == number)
    }

    fn first_for(&self, proxy: &Proxy, from: i64) -> i64 {
        self.next_for(proxy, from).map_or(self.next, Change::number)
    }

    /// The first sample from this number on that the reader can have.
    fn next_for(&self, proxy: &Proxy, from: i64) -> Option<&Change> {
        let fresh = self.unconfirmed.from(from.max(proxy.start)).find(|it| it.is_for(proxy.remote));
        let latched = self.latched.from(from).next().filter(|_| proxy.profile.latched);
        fresh.into_iter().chain(latched).min_by_key(|change| change.number())
    }

    fn trim(&mut self) {
        let waiting = self.readers.values().filter(|it| it.profile.reliable || !it.is_ready);
        let needed =
            waiting.map(|proxy| proxy.confirmed.max(proxy.start)).min().unwrap_or(self.next);
        while self.unconfirmed.changes.front().is_some_and(|change| change.number() < needed) {
            self.unconfirmed.pop();
        }
    }
}

impl Kept {
    fn push(&mut self, change: Change, most: usize) {
        while !self.changes.is_empty() && (self.changes.len() >= most || self.bytes > HISTORY_BYTES)
        {
            self.pop();
        }
        self.bytes += change.sample.payload.len();
        self.changes.push_back(change);
    }

    fn pop(&mut self) {
        self.bytes -= self.changes.pop_front().map_or(0, |change| change.sample.payload.len());
    }

    fn position(&self, number: i64) -> Option<usize> {
        self.changes.binary_search_by_key(&number, Change::number).ok()
    }

    fn from(&self, number: i64) -> impl Iterator<Item = &Change> {
        self.changes.range(self.changes.partition_point(|change| change.number() < number)..)
    }
}

impl Change {
    fn number(&self) -> i64 {
        self.sample.id.number
    }

    fn is_for(&self, reader: Remote) -> bool {
        self.only.is_none_or(|prefix| prefix == reader.guid.prefix)
    }
}

/// A small sample whole, or these fragments of a large one.
fn send(
    out: &mut Outbox,
    to: Remote,
    reader: EntityId,
    sample: &Sample,
    fragments: impl Iterator<Item = i64>,
) {
    if sample.payload.len() <= FRAGMENT_BYTES {
        return out.put(to, |out| wire::put_data(out, reader, sample, None));
    }
    let (fragment_bytes, sample_bytes) = (FRAGMENT_BYTES as u16, sample.payload.len() as u32);
    for first in fragments.filter(|&number| number > 0).map_while(|it| u32::try_from(it).ok()) {
        let Some(bytes) = sample.payload.chunks(FRAGMENT_BYTES).nth(first as usize - 1) else {
            break;
        };
        let fragment = Fragments { first, count: 1, fragment_bytes, sample_bytes, bytes };
        out.put(to, |out| wire::put_data(out, reader, sample, Some(fragment)));
    }
}
