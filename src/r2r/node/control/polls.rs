//! What the node regularly asks of each online unit: to set its clock, and to give monitored values.

use std::collections::HashMap;
use std::time::Duration;

use super::requests::{Purpose, Requests};
use super::units::Units;
use crate::r2r::exchange::Outcome;
use crate::r2r::node::config::{Config, Monitor};
use crate::r2r::node::timers::Timers;
use crate::r2r::{Field, Id, Priority, Reason, Refusal, Request, RequestError};
use crate::time::Time;

pub struct Polls {
    time_sync_every: Duration,
    monitors: Vec<Monitor>,
    /// One for each monitor.
    watches: HashMap<Id, Vec<Watch>>,
    timers: Timers<(Id, Poll)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Poll {
    TimeSync,
    Monitor(usize),
}

#[derive(Clone, Default)]
struct Watch {
    is_asking: bool,
    is_abnormal: bool,
}

/// What a monitor found.
pub struct Finding {
    /// Empty if the value could not be read.
    pub fields: Vec<Field>,
    pub is_abnormal: bool,
    /// What is wrong, if that is news.
    pub alarm: Option<String>,
}

impl Polls {
    pub fn new(config: &Config) -> Polls {
        let (time_sync_every, monitors) = (config.time_sync_every, config.monitors.clone());
        Polls { time_sync_every, monitors, watches: HashMap::new(), timers: Timers::default() }
    }

    /// For each login. A value that was abnormal in the login that this replaces still is.
    pub fn start(&mut self, now: Time, unit: Id) {
        let watches = self.watches.entry(unit).or_default();
        watches.resize(self.monitors.len(), Watch::default());
        watches.iter_mut().for_each(|watch| watch.is_asking = false);
        self.polls().for_each(|poll| self.schedule(now, unit, poll));
    }

    pub fn stop(&mut self, unit: Id) {
        self.watches.remove(&unit);
        self.polls().for_each(|poll| self.timers.remove((unit, poll)));
    }

    /// Makes the next request that is due, and gives false if none is.
    pub fn ask_next(
        &mut self,
        now: Time,
        unix_micros: i64,
        units: &Units,
        requests: &mut Requests,
    ) -> bool {
        let Some((unit, poll)) = self.timers.pop_due(now) else { return false };
        self.schedule(now, unit, poll);
        match poll {
            Poll::TimeSync => {
                let request = Request::transfer(unit, vec![Field::time(unix_micros)]);
                let request = Request { priority: Priority::High, ..request };
                // A unit too busy for it gets the next one.
                _ = requests.ask(now, request, Purpose::TimeSync);
            }
            Poll::Monitor(index) => {
                let Monitor { tag, function, .. } = &self.monitors[index];
                let has = |function| units.record(unit).functions().any(|own| own == function);
                let watch = &mut self.watches.get_mut(&unit).expect("a timer has a unit")[index];
                if !watch.is_asking && function.as_ref().is_none_or(has) {
                    let request = Request::retrieve(unit, &[*tag]);
                    watch.is_asking = requests.ask(now, request, Purpose::Monitor(index)).is_ok();
                }
            }
        }
        true
    }

    /// An abnormal or unreadable value raises one alarm, and no other until it has been normal again.
    pub fn handle_reading(&mut self, unit: Id, index: usize, outcome: Outcome) -> Option<Finding> {
        let (watch, monitor) = (&mut self.watches.get_mut(&unit)?[index], &self.monitors[index]);
        watch.is_asking = false;
        let (fault, fields) = match outcome {
            Ok(fields) => (fields.iter().find_map(|field| monitor.fault(&field.value)), fields),
            // The unit has no such value, or is between two logins.
            Err(RequestError::Restarted) => return None,
            Err(RequestError::Refused(Refusal {
                reason: Reason::UnsupportedTag | Reason::ReceiverOffline,
                ..
            })) => return None,
            Err(_) if monitor.min.or(monitor.max).is_none() => return None,
            Err(error) => (Some(format!("{} cannot be read: {error}", monitor.tag)), Vec::new()),
        };
        let is_abnormal = fault.is_some();
        let was_abnormal = std::mem::replace(&mut watch.is_abnormal, is_abnormal);
        Some(Finding { fields, is_abnormal, alarm: fault.filter(|_| !was_abnormal) })
    }

    pub fn deadline(&self) -> Time {
        self.timers.deadline()
    }

    pub fn timers(&self) -> usize {
        self.timers.len()
    }

    fn polls(&self) -> impl Iterator<Item = Poll> + use<> {
        (0..self.monitors.len()).map(Poll::Monitor).chain([Poll::TimeSync])
    }

    fn schedule(&mut self, now: Time, unit: Id, poll: Poll) {
        let every = match poll {
            Poll::TimeSync => self.time_sync_every,
            Poll::Monitor(index) => self.monitors[index].every,
        };
        self.timers.set((unit, poll), now + every);
    }
}
