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

/// Counts are totals since the connection began, and wrap.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Time,
    pub round_trip_ms: f32,
    /// Datagrams, and those of them that were lost: towards the hub, and from it.
    pub datagrams: [(u32, u32); 2],
}

impl Sample {
    pub fn new(at: Time, link: &LinkReport) -> Sample {
        let up = (link.peer_datagrams as u32, link.missed_datagrams as u32);
        let down = (link.sent_datagrams as u32, link.lost_datagrams as u32);
        Sample { at, round_trip_ms: link.round_trip.as_secs_f32() * 1e3, datagrams: [up, down] }
    }
}

impl Links {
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
    pub(super) fn links(&self) -> MutexGuard<'_, Links> {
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
