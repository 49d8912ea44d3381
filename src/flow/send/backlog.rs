//! Where a cursor finds its messages: in a log that it shares, or in logs of its own.

use std::collections::VecDeque;
use std::ops::Range;

use crate::flow::{Body, Entry, Log, Logs};

#[derive(Default)]
pub struct Backlog {
    /// In order, and all before what it needs of the shared log. A publisher has only these. A
    /// subscriber has its latched value here, and what it had begun when it fell too far behind.
    own: VecDeque<Log>,
    shared: Option<u32>,
    shared_from: u64,
}

impl Backlog {
    pub fn sharing(log: u32, from: u64) -> Backlog {
        Backlog { own: VecDeque::new(), shared: Some(log), shared_from: from }
    }

    /// The log to append to.
    #[inline]
    pub fn own(&mut self) -> &mut Log {
        if self.own.is_empty() {
            self.own.reserve_exact(1);
            self.own.push_back(Log::default());
        }
        self.own.back_mut().expect("it has one now")
    }

    /// Puts a log ahead of all that it has.
    pub fn prepend(&mut self, log: Log) {
        self.own.push_front(log);
    }

    /// The index after its last own entry, or 0.
    #[inline]
    pub fn own_end(&self) -> u64 {
        self.own.back().map_or(0, Log::end)
    }

    #[inline]
    pub fn log_of<'a>(&'a self, logs: &'a Logs, index: u64) -> Option<&'a Log> {
        let own = self.own.get(self.own.partition_point(|log| log.end() <= index));
        own.or_else(|| self.shared(logs))
    }

    #[inline]
    pub fn get<'a>(&'a self, logs: &'a Logs, index: u64) -> Option<(&'a Entry, Body<'a>)> {
        self.log_of(logs, index)?.get(index)
    }

    /// The index after the newest entry, if that is beyond `index`.
    #[inline]
    pub fn end(&self, logs: &Logs, index: u64) -> u64 {
        self.shared(logs).map_or(0, Log::end).max(self.own_end()).max(index)
    }

    #[inline]
    pub fn cost_from(&self, logs: &Logs, index: u64) -> u64 {
        let own: u64 = self.own.iter().map(|log| log.cost_from(index)).sum();
        own + self.shared_cost_from(logs, index)
    }

    pub fn own_small_cost(&self) -> u64 {
        self.own.iter().map(Log::small_cost).sum()
    }

    /// What it keeps in the shared log, if it needs all from `index` on.
    #[inline]
    pub fn shared_cost_from(&self, logs: &Logs, index: u64) -> u64 {
        self.shared(logs).map_or(0, |log| log.cost_from(self.shared_start(index)))
    }

    #[inline]
    pub fn shared_start(&self, index: u64) -> u64 {
        self.shared_from.max(index)
    }

    /// Lets go of the shared log before `next`. What it still needs of that is `begun`.
    pub fn detach(&mut self, logs: &Logs, begun: Range<u64>, next: u64) {
        let begun = self.shared_start(begun.start)..begun.end;
        if let Some(log) = self.shared(logs).filter(|_| !begun.is_empty()) {
            self.own.push_back(log.excerpt(begun));
        }
        self.shared_from = self.shared_from.max(next);
    }

    /// Frees its own entries before `index`.
    #[inline]
    pub fn release(&mut self, index: u64) {
        while let Some(log) = self.own.front_mut() {
            log.release(index);
            // A publisher will need the memory again.
            if !log.is_empty() || self.shared.is_none() {
                break;
            }
            self.own.pop_front();
            self.own.shrink_to(self.own.len() * 2);
        }
    }

    /// Gives back the memory of logs that are empty.
    pub fn trim(&mut self) {
        if self.own.iter().all(Log::is_empty) {
            self.own = VecDeque::new();
        }
    }

    #[inline]
    fn shared<'a>(&self, logs: &'a Logs) -> Option<&'a Log> {
        self.shared.map(|log| &logs[log as usize])
    }
}
