//! How each link has done lately. The shards keep only totals, so those are read again and again.

use std::collections::VecDeque;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Observer;
use crate::hub::history::{Kind, Record};
use crate::hub::{ClientEntry, ConnectionKey};
use crate::session::LinkReport;
use crate::time::Time;

/// A larger fleet is read less often and keeps fewer samples, so that neither cost grows with it.
const CONNECTIONS_A_SECOND: usize = 1000;
const SAMPLES_IN_ALL: usize = 30_000;
const LONGEST_INTERVAL_SECONDS: usize = 30;
const SAMPLES_A_CONNECTION: std::ops::RangeInclusive<usize> = 2..=120;

/// Loss is measured over the shortest of these times that has enough datagrams for it.
const LOSS_TIME: std::ops::Range<Duration> = Duration::from_secs(5)..Duration::from_secs(20);
const ENOUGH_DATAGRAMS: u32 = 100;
/// A share of fewer datagrams would be mostly chance.
pub const FEWEST_FOR_LOSS: u64 = 20;

#[derive(Default)]
pub struct Links {
    by_key: FxHashMap<ConnectionKey, Watched>,
    round: u64,
}

#[derive(Default)]
struct Watched {
    round: u64,
    expired_commands: u64,
    samples: VecDeque<Sample>,
}

/// How many were sent, and how many of those were lost: towards the hub, and from it.
pub type Datagrams = [(u32, u32); 2];

/// Counts are totals since the connection began, and wrap.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Time,
    pub round_trip_ms: f32,
    pub datagrams: Datagrams,
}

impl Sample {
    pub fn new(at: Time, link: &LinkReport) -> Sample {
        let up = (link.peer_datagrams as u32, link.missed_datagrams as u32);
        let down = (link.sent_datagrams as u32, link.lost_datagrams as u32);
        Sample { at, round_trip_ms: link.round_trip.as_secs_f32() * 1e3, datagrams: [up, down] }
    }

    /// A datagram that comes late is lost no longer, so that count can go back.
    pub fn since(&self, earlier: Datagrams) -> Datagrams {
        [0, 1].map(|way| {
            let ((sent, lost), (sent_before, lost_before)) = (self.datagrams[way], earlier[way]);
            let sent = sent.wrapping_sub(sent_before);
            (sent, (lost.wrapping_sub(lost_before).cast_signed().max(0).cast_unsigned()).min(sent))
        })
    }
}

/// The share lost in the worse direction, from 0 to 1.
pub fn loss(datagrams: Datagrams, fewest: u64) -> f64 {
    let [up, down] =
        datagrams.map(|(sent, lost)| f64::from(lost) / u64::from(sent).max(fewest) as f64);
    up.max(down)
}

impl Links {
    /// Oldest first.
    pub fn samples(&self, key: ConnectionKey) -> impl DoubleEndedIterator<Item = &Sample> {
        self.by_key.get(&key).into_iter().flat_map(|watched| &watched.samples)
    }

    /// The datagrams of the last few seconds.
    pub fn lately(&self, client: &ClientEntry, now: &Sample) -> Datagrams {
        let is_early_enough = |then: &&Sample| {
            let (age, [up, down]) = (now.at.since(then.at), now.since(then.datagrams));
            age >= LOSS_TIME.end || (age >= LOSS_TIME.start && up.0.max(down.0) >= ENOUGH_DATAGRAMS)
        };
        let is_young = now.at.since(client.connected_at) < 2 * LOSS_TIME.end;
        let oldest = self.samples(client.key).next().filter(|_| !is_young);
        let start = self.samples(client.key).rfind(is_early_enough).or(oldest);
        now.since(start.map(|start| start.datagrams).unwrap_or_default())
    }

    /// Gives an event if commands for it have expired since its last sample.
    fn add(
        &mut self,
        now: Time,
        client: &ClientEntry,
        link: &LinkReport,
        kept: usize,
    ) -> Option<Record> {
        let watched = self.by_key.entry(client.key).or_default();
        watched.round = self.round;
        watched.samples.drain(..(watched.samples.len() + 1).saturating_sub(kept));
        watched.samples.shrink_to(kept);
        watched.samples.push_back(Sample::new(now, link));
        let before = std::mem::replace(&mut watched.expired_commands, link.expired_commands);
        let count = link.expired_commands.checked_sub(before).filter(|&count| count > 0)?;
        let event = Record::new(Kind::Expired, client.name.clone()).because("too_old");
        Some(Record { count, ..event.saying("commands grew older than their TTL on the way") })
    }
}

impl Observer {
    pub fn links(&self) -> MutexGuard<'_, Links> {
        self.0.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn watch_links(self) {
        loop {
            let connections = self.links().by_key.len().max(1);
            let seconds = connections.div_ceil(CONNECTIONS_A_SECOND).min(LONGEST_INTERVAL_SECONDS);
            tokio::time::sleep(Duration::from_secs(seconds as u64)).await;
            let kept = (SAMPLES_IN_ALL / connections)
                .clamp(*SAMPLES_A_CONNECTION.start(), *SAMPLES_A_CONNECTION.end());
            let mut events = Vec::new();
            let read = self.read_connections(|now, client, reading| {
                events.extend(self.links().add(now, client, &reading.link, kept));
            });
            _ = read.await;
            self.0.mailboxes.history.record(events);
            let Links { by_key, round } = &mut *self.links();
            by_key.retain(|_, watched| watched.round == *round);
            *round += 1;
        }
    }
}
