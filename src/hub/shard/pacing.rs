//! Who sets the pace of a reliable flow: its slowest subscriber, unless that one holds others up.

use std::time::Duration;

use smallvec::SmallVec;

use super::receipts::Receipts;
use crate::flow::Progress;
use crate::time::Time;
use crate::wire::position::Start;

/// A subscriber that keeps others waiting starts to lag if it takes nothing for this long,
pub const STALL: Duration = Duration::from_secs(1);
/// or if for this long it takes under a tenth of the granted rate,
const CRAWL: Duration = Duration::from_secs(3);
/// or, where the grant has no rate, under this many bytes a second.
const CRAWL_BYTES_PER_SECOND: f64 = 65_536.0;

/// How far along a reliable flow a relay's subscribers have been sent, leaving out those that lag.
#[derive(Clone, Copy, PartialEq)]
pub struct Report {
    pub slowest: u64,
    /// `None` if they all lag.
    pub fastest: Option<u64>,
    /// False if they are all absent, so that none could set the pace.
    pub has_readers: bool,
}

/// What a source tells its relays while its slowest subscriber has so much to come.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Someone is waiting, so a subscriber that has stalled must stop holding the flow up.
    OthersWait(u64),
    /// Only the publisher is waiting, which an observer may not make it do.
    PublisherWaits(u64),
    /// Only lagging subscribers are left, so they set the pace again.
    NoOthers,
}

/// What a reliable source knows of its subscribers' progress.
#[derive(Default)]
pub struct Pacing {
    /// The cost of all that the flow has carried.
    pub position: u64,
    /// In the order of the source's routes.
    pub reports: SmallVec<[Report; 2]>,
    pub changed: bool,
    pub reminder_armed: bool,
    /// The position of its next message, if its messages have any.
    pub next: Option<Start>,
    /// While it has a spare hop: when the subscribers in reach will have had the time to return.
    pub spare: Option<Time>,
    pub receipts: Option<Box<Receipts>>,
}

impl Pacing {
    pub fn backlog(&self) -> u64 {
        self.reports.iter().map(|report| self.position - report.slowest).max().unwrap_or(0)
    }

    /// The publisher waits once the backlog is `most_backlog`. One that `cannot_wait` is the hub itself.
    pub fn pace(&self, most_backlog: u64, cannot_wait: bool) -> Option<Pace> {
        let backlog = self.backlog();
        match self.reports.iter().filter_map(|report| report.fastest).max() {
            _ if self.reminder_armed || !self.reports.iter().any(|it| it.has_readers) => None,
            None => (!cannot_wait).then_some(Pace::NoOthers),
            Some(_) if backlog < most_backlog => None,
            Some(fastest) if cannot_wait || self.position - fastest <= backlog / 4 => {
                Some(Pace::OthersWait(backlog))
            }
            Some(_) => Some(Pace::PublisherWaits(backlog)),
        }
    }
}

/// Whether a reliable subscriber keeps up.
pub struct Lag {
    /// It no longer paces the publisher, and misses what does not fit its backlog.
    pub is_lagging: bool,
    pub is_observer: bool,
    granted_hz: Option<f64>,
    holding_up_since: Time,
    /// How far it had got by then.
    progress_then: Progress,
    last_reminded: Time,
}

impl Lag {
    pub fn new(is_observer: bool, granted_hz: Option<f64>) -> Lag {
        Lag {
            is_lagging: false,
            is_observer,
            granted_hz,
            holding_up_since: Time::LONG_AGO,
            progress_then: Progress::default(),
            last_reminded: Time::LONG_AGO,
        }
    }

    /// A subscriber that `is_struggling` is another hub whose link is silent or slow.
    pub fn handle_pace(
        &mut self,
        now: Time,
        pace: Pace,
        unsent: u64,
        progress: Progress,
        is_struggling: bool,
    ) {
        match pace {
            Pace::NoOthers => self.is_lagging &= self.is_observer,
            Pace::OthersWait(most) | Pace::PublisherWaits(most) if unsent <= most / 2 => {}
            Pace::PublisherWaits(_) if self.is_observer => self.judge(now, progress),
            Pace::PublisherWaits(_) => {}
            Pace::OthersWait(_) => {
                self.judge(now, progress);
                self.is_lagging |= is_struggling;
            }
        }
    }

    fn judge(&mut self, now: Time, progress: Progress) {
        if now.since(std::mem::replace(&mut self.last_reminded, now)) > STALL {
            (self.holding_up_since, self.progress_then) = (now, progress);
        }
        self.is_lagging |= now.since(progress.at) >= STALL;
        let (since, before) = (self.holding_up_since, self.progress_then);
        if now.since(since) >= CRAWL {
            let seconds = now.since(since).as_secs_f64();
            self.is_lagging |= match self.granted_hz {
                Some(rate) => {
                    ((progress.messages - before.messages) as f64) < seconds * rate / 10.0
                }
                None => ((progress.bytes - before.bytes) as f64) < seconds * CRAWL_BYTES_PER_SECOND,
            };
            (self.holding_up_since, self.progress_then) = (now, progress);
        }
    }
}
