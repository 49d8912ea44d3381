//! When each of the hub's names is looked up. No lookup waits for another.

use std::sync::Arc;
use std::time::Duration;

use super::Rank;
use crate::time::Time;

/// While there is no path that answers.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);
/// For a name that has failed, or that is preferred to the connection's.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// For a spare name. When it is needed, the resolver may have gone with the path that failed.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);

pub struct Name {
    pub rank: Rank,
    pub text: Arc<str>,
    /// How the last lookup ended. `None` until the first has.
    pub outcome: Option<Result<(), String>>,
    stage: Stage,
}

#[derive(PartialEq)]
enum Stage {
    Idle { since: Time },
    Wanted,
    Running,
}

impl Name {
    pub fn new(rank: Rank, text: Arc<str>) -> Name {
        Name { rank, text, outcome: None, stage: Stage::Wanted }
    }

    /// `settled_on` is the rank of the connection's path, while that answers.
    pub fn deadline(&self, settled_on: Option<Rank>) -> Time {
        let Stage::Idle { since } = self.stage else { return Time::NEVER };
        match settled_on {
            None => since + SEARCH_INTERVAL,
            Some(rank) if rank == self.rank => Time::NEVER,
            Some(rank) if rank < self.rank && self.outcome == Some(Ok(())) => {
                since + REFRESH_INTERVAL
            }
            Some(_) => since + RETRY_INTERVAL,
        }
    }

    pub fn handle_timeout(&mut self, now: Time, settled_on: Option<Rank>) {
        if now >= self.deadline(settled_on) {
            self.stage = Stage::Wanted;
        }
    }

    pub fn poll_lookup(&mut self) -> Option<Arc<str>> {
        (self.stage == Stage::Wanted).then(|| {
            self.stage = Stage::Running;
            self.text.clone()
        })
    }

    pub fn handle_outcome(&mut self, now: Time, outcome: Result<(), String>) {
        (self.outcome, self.stage) = (Some(outcome), Stage::Idle { since: now });
    }
}
