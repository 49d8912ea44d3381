//! One address of the hub, and what has come back from it.

use std::time::Duration;

use super::names::Name;
use super::{Rank, Target};
use crate::client::error::Error;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

/// A hub that has answered none of the hellos in this time is no longer said to refuse them.
const REFUSAL_MEMORY: Duration = Duration::from_secs(10);

pub struct Candidate {
    pub rank: Rank,
    pub target: Target,
    /// When its hello of this round is to go.
    pub due: Time,
    /// Whether it leads to a hub other than the connection's.
    pub is_elsewhere: bool,
    /// Why this machine cannot reach it, where that is known.
    pub failure: Option<String>,
    obstacle: Option<(Time, Obstacle)>,
    is_awaited: bool,
    /// Since when the connection's hub has answered every hello here.
    answers_since: Option<Time>,
}

#[derive(Clone, PartialEq)]
pub enum Obstacle {
    /// This cannot be authenticated.
    WrongHub,
    Refused(Refusal),
}

impl Obstacle {
    /// Whether it lasts until someone changes the hub or the credential.
    pub fn is_lasting(&self) -> bool {
        use RefusalCode::*;
        match self {
            Obstacle::WrongHub => true,
            Obstacle::Refused(refusal) => {
                matches!(refusal.code, UnknownIdentity | Forbidden | Incompatible | Invalid)
            }
        }
    }
}

impl Candidate {
    pub fn new(rank: Rank, target: Target) -> Candidate {
        Candidate {
            rank,
            target,
            due: Time::NEVER,
            is_elsewhere: false,
            failure: None,
            obstacle: None,
            is_awaited: false,
            answers_since: None,
        }
    }

    pub fn handle_hello_sent(&mut self, now: Time) {
        self.due = Time::NEVER;
        self.obstacle.take_if(|(at, _)| now >= *at + REFUSAL_MEMORY);
        if std::mem::replace(&mut self.is_awaited, true) {
            self.answers_since = None;
        }
        // A UDP send fails at once, but a tunnel's last failure is news until the next.
        self.failure.take_if(|_| !self.target.is_tunnel());
    }

    /// The connection's hub has answered. Gives for how long it has done so without fail.
    pub fn handle_answer(&mut self, now: Time) -> Duration {
        (self.is_awaited, self.obstacle, self.failure) = (false, None, None);
        now.since(*self.answers_since.get_or_insert(now))
    }

    /// True if it is a lasting one that this address has not given before.
    pub fn handle_obstacle(&mut self, now: Time, obstacle: Obstacle) -> bool {
        let is_news = obstacle.is_lasting() && self.obstacle() != Some(&obstacle);
        (self.obstacle, self.failure) = (Some((now, obstacle)), None);
        is_news
    }

    /// What it said during one search says nothing of the next.
    pub fn forget_answers(&mut self) {
        (self.obstacle, self.answers_since) = (None, None);
    }

    fn obstacle(&self) -> Option<&Obstacle> {
        self.obstacle.as_ref().map(|(_, obstacle)| obstacle)
    }

    fn describe(&self) -> String {
        match &self.failure {
            Some(failure) => format!("{} ({failure})", self.target),
            None => self.target.to_string(),
        }
    }
}

/// The best account of why there is no connection, and whether every address has refused for good.
pub fn explain(candidates: &[Candidate], names: &[Name]) -> (Error, bool) {
    let obstacles = candidates.iter().filter_map(Candidate::obstacle);
    let error = match obstacles.min_by_key(|it| (**it == Obstacle::WrongHub, it.is_lasting())) {
        Some(Obstacle::Refused(refusal)) => refusal.clone().into(),
        Some(Obstacle::WrongHub) => {
            let refusing = candidates.iter().filter(|it| it.obstacle().is_some());
            Error::WrongHub { hubs: Vec::from_iter(refusing.map(Candidate::describe)).join(", ") }
        }
        None => return (Error::Unreachable { hubs: describe_all(candidates, names) }, false),
    };
    let refuses = |it: &Candidate| it.obstacle().is_some_and(Obstacle::is_lasting);
    (error, candidates.iter().all(refuses) && names.iter().all(|name| name.outcome.is_some()))
}

fn describe_all(candidates: &[Candidate], names: &[Name]) -> String {
    let unresolved = names.iter().filter_map(|name| {
        let cause = match &name.outcome {
            None => "the resolver has not answered",
            Some(outcome) => outcome.as_ref().err()?,
        };
        Some((name.rank, format!("{} (cannot resolve it: {cause})", name.text)))
    });
    let mut all: Vec<_> =
        unresolved.chain(candidates.iter().map(|it| (it.rank, it.describe()))).collect();
    all.sort_by_key(|(rank, _)| *rank);
    Vec::from_iter(all.into_iter().map(|(_, text)| text)).join(", ")
}
