//! How far a subscription has come in each reliable stream. From that it drops what a new flow
//! repeats, and counts what was lost between two flows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::client::types::FlowInfo;
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, FlowClose};
use crate::wire::position::{Start, Taken};

/// Past this many streams with no open flow, the one that has waited longest is forgotten.
const MOST_STREAMS: usize = 1 << 18;

/// What an open flow knows of its stream.
pub struct Place {
    stream: u64,
    /// The position of the flow's sequence 0.
    offset: u64,
    /// The position of what the hub sends next.
    arriving: u64,
    reached: Reached,
    /// The hub waits to hear that the application has taken this position.
    pub asked: Option<u64>,
    /// What the hub was last told is taken.
    pub reported: u64,
    /// What `reached.next` was when the flow opened.
    opened_at: u64,
}

#[derive(Clone, Copy)]
struct Reached {
    first: u64,
    /// All before it has been given to the application, as messages or as gaps.
    next: u64,
    last_missed: u64,
    /// The stream has gone to another member of a group, so what this one skips is not lost.
    is_shared: bool,
}

impl Place {
    /// Gives how many positions were lost before these messages, and how many of them are repeats.
    #[inline]
    pub fn handle_messages(&mut self, count: u64) -> (u64, u64) {
        let lost = self.take_lost();
        let repeats = (self.reached.next - self.arriving).min(count);
        self.arriving += count;
        self.reached.next = self.reached.next.max(self.arriving);
        (lost, repeats)
    }

    /// The same for a gap.
    pub fn handle_gap(&mut self, count: u64) -> (u64, u64) {
        let (lost, repeats) = self.handle_messages(count);
        if repeats < count {
            self.reached.last_missed = self.arriving - 1;
        }
        (lost, repeats)
    }

    /// The publisher may yet send these on its next flow, so only what follows shows them lost.
    pub fn handle_interruption(&mut self, count: u64) {
        self.arriving += count;
    }

    /// How many positions the flow has passed over since the last call.
    #[inline]
    pub fn take_lost(&mut self) -> u64 {
        let lost = self.arriving.saturating_sub(self.reached.next);
        if lost > 0 {
            (self.reached.next, self.reached.last_missed) = (self.arriving, self.arriving - 1);
        }
        lost
    }

    /// What has come so far was not meant for this subscriber.
    pub fn begin_later(&mut self) {
        self.reached.first = self.reached.next;
    }

    /// The message with this sequence has expired unread.
    pub fn handle_expiry(&mut self, sequence: u64) {
        self.reached.last_missed = self.reached.last_missed.max(self.offset + sequence);
    }

    /// How far this flow has been read, repeats and all. `sequence` is as for [`taken`](Place::taken).
    pub fn passed(&self, sequence: Option<u64>) -> u64 {
        sequence.map_or(self.arriving - 1, |it| self.offset + it)
    }

    /// The application will not be given what comes after `sequence`.
    pub fn give_back(&mut self, sequence: Option<u64>) {
        let next = (self.passed(sequence) + 1).max(self.opened_at);
        (self.reached.next, self.reached.is_shared) = (self.reached.next.min(next), true);
    }

    /// `sequence` is the last that the application has taken, or `None` if it has taken all.
    pub fn taken(&self, sequence: Option<u64>) -> Taken {
        let Reached { first, next, last_missed, .. } = self.reached;
        let through = sequence.map_or(next - 1, |it| if it > 0 { self.offset + it } else { 0 });
        Taken { from: first, through, missed: last_missed }
    }
}

type Key = (Arc<str>, u64);

struct Waiting {
    reached: Reached,
    since: Time,
    may_go_on: bool,
}

/// A flow that was cut off, until it goes on or the application has been told that it did not.
struct Cut {
    flow: Arc<FlowInfo>,
    stream: u64,
    since: Time,
}

/// The streams that have no open flow.
#[derive(Default)]
pub struct Positions {
    waiting: BTreeMap<Key, Waiting>,
    /// Those that have ended come first, and then those whose publishers may yet go on.
    by_age: BTreeSet<(bool, Time, Key)>,
    /// A name has at most one, since a later flow settles it.
    cut: BTreeMap<Arc<str>, Cut>,
    cut_by_age: BTreeSet<(Time, Arc<str>)>,
}

/// Whether the publisher may go on with the same stream on another flow.
pub fn may_go_on(close: &FlowClose) -> bool {
    use CloseCause::*;
    match close.cause {
        Some(ConnectionLost) => close.reason != CloseReason::PublisherStopped,
        cause => matches!(cause, Some(HubShutdown | PolicyChanged | TakenOver)),
    }
}

impl Positions {
    pub fn knows(&self, name: &Arc<str>, start: Start) -> bool {
        self.waiting.contains_key(&(name.clone(), start.stream))
    }

    /// A flow has been accepted. Also gives the one of its name that it shows to have ended for good.
    pub fn open(
        &mut self,
        name: &Arc<str>,
        start: Option<Start>,
        was_handed_over: bool,
    ) -> (Option<Box<Place>>, Option<Arc<FlowInfo>>) {
        let goes_on = self.cut.get(name).map(|it| it.stream) == start.map(|it| it.stream);
        // A hub that did not hear that an earlier flow's end had arrived offers that flow again.
        let is_earlier = !goes_on && start.is_some_and(|start| self.knows(name, start));
        let ended = (!is_earlier).then(|| self.settle(name)).flatten().filter(|_| !goes_on);
        let place = start.map(|Start { stream, position, .. }| {
            let known = self.remove(&(name.clone(), stream));
            let new = Reached { first: position, next: position, last_missed: 0, is_shared: false };
            let is_skipped = |it: &Reached| (it.is_shared || was_handed_over) && it.next < position;
            let reached =
                Reached { is_shared: false, ..known.filter(|it| !is_skipped(it)).unwrap_or(new) };
            let (offset, arriving, opened_at) = (position - 1, position, reached.next);
            Box::new(Place {
                stream,
                offset,
                arriving,
                reached,
                asked: None,
                reported: 0,
                opened_at,
            })
        });
        (place, ended)
    }

    /// Its flow has ended. Gives a flow that was cut off and has had to make room.
    pub fn close(
        &mut self,
        now: Time,
        flow: &Arc<FlowInfo>,
        place: &Place,
        may_go_on: bool,
        lifetime: Duration,
    ) -> Option<Arc<FlowInfo>> {
        let key = (flow.name.clone(), place.stream);
        // A flow of the same stream may have ended while it waited for this one.
        self.remove(&key);
        if may_go_on && !self.cut.contains_key(&flow.name) {
            let cut = Cut { flow: flow.clone(), stream: place.stream, since: now };
            self.cut.insert(flow.name.clone(), cut);
            self.cut_by_age.insert((now, flow.name.clone()));
        }
        self.by_age.insert((may_go_on, now, key.clone()));
        self.waiting.insert(key, Waiting { reached: place.reached, since: now, may_go_on });
        // No hub can offer again what has ended so long ago.
        while let Some((may_go_on, since, key)) = self.by_age.first().cloned()
            && (self.waiting.len() > MOST_STREAMS || (!may_go_on && now >= since + 2 * lifetime))
        {
            let is_cut = self.cut.get(&key.0).is_some_and(|cut| cut.stream == key.1);
            let ended = is_cut.then(|| self.settle(&key.0)).flatten();
            self.remove(&key);
            if ended.is_some() {
                return ended;
            }
        }
        None
    }

    /// When the flow that has waited longest was cut off.
    pub fn oldest_cut(&self) -> Option<Time> {
        self.cut_by_age.first().map(|first| first.0)
    }

    /// Gives up on a flow that was cut off no later than `time`.
    pub fn poll_ended(&mut self, time: Time) -> Option<Arc<FlowInfo>> {
        let (_, name) = self.cut_by_age.first().filter(|first| first.0 <= time)?.clone();
        self.settle(&name)
    }

    fn settle(&mut self, name: &Arc<str>) -> Option<Arc<FlowInfo>> {
        let cut = self.cut.remove(name)?;
        self.cut_by_age.remove(&(cut.since, name.clone()));
        Some(cut.flow)
    }

    fn remove(&mut self, key: &Key) -> Option<Reached> {
        let waiting = self.waiting.remove(key)?;
        self.by_age.remove(&(waiting.may_go_on, waiting.since, key.clone()));
        Some(waiting.reached)
    }
}
