//! Feeds: the flows that a subscription is given, from the hub's offer until they are read out.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::positions::Place;
use super::share::{Share, Shares};
use crate::client::core::connection::Handle;
use crate::client::types::FlowInfo;
use crate::flow::{FlowKind, Ttl};
use crate::ledger::DropReason;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::FlowOffer;
use crate::wire::frame::FlowId;
use crate::wire::position::Start;

pub struct Feed {
    pub info: Arc<FlowInfo>,
    pub subscription: Handle,
    pub flow: FlowId,
    pub stage: Stage,
    pub generation: u64,
    /// These three spare each message a look at `info`.
    pub ttl: Ttl,
    pub kind: FlowKind,
    has_deadline: bool,
    /// The cost of its reliable entries in the inbox.
    pub unread: u64,
    pub last_data: Time,
    pub last_origin: Time,
    /// Until one message has passed it, older ones may be repeats from an earlier connection.
    pub floor: Time,
    /// What the offer said. It becomes `place` once the flows before this one have ended.
    pub start: Option<Start>,
    pub place: Option<Box<Place>>,
    /// The last sequence that the application has taken. `None` until it has seen the flow open.
    pub taken: Option<u64>,
    /// For a reliable flow that a member of a group has.
    pub share: Option<Box<Share>>,
    /// Whether its group has finished with all before its start.
    pub was_handed_over: bool,
    /// Whether its credit needs another look.
    changed: bool,
    /// Its entry among the deadlines, if it has one.
    watched_until: Option<Time>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Offered(OfferedIn),
    Accepted,
    Ended,
}

/// The message that an offer came in, which decides how it is answered.
#[derive(Clone, Copy, PartialEq)]
pub enum OfferedIn {
    SubscribeResponse,
    PublishRequest,
}

impl Feed {
    pub fn new(
        subscription: Handle,
        flow: FlowId,
        offer: FlowOffer,
        offered_in: OfferedIn,
    ) -> Feed {
        let start = offer.start.filter(|start| start.is_valid() && offer.qos.is_reliable());
        let (generation, info) = (offer.generation, FlowInfo::from(offer));
        Feed {
            ttl: Ttl::new(info.qos.ttl),
            kind: FlowKind::of(&info.qos),
            has_deadline: info.qos.deadline.is_some(),
            info: Arc::new(info),
            subscription,
            flow,
            stage: Stage::Offered(offered_in),
            generation,
            unread: 0,
            last_data: Time::LONG_AGO,
            last_origin: Time::LONG_AGO,
            floor: Time::LONG_AGO,
            start,
            place: None,
            taken: None,
            share: None,
            was_handed_over: false,
            changed: false,
            watched_until: None,
        }
    }

    /// Once it has ended, its id may be another flow's.
    pub fn count_drop(&self, reason: DropReason, count: u64, endpoint: &mut Endpoint) {
        match self.stage {
            Stage::Ended => endpoint.ledger.drops.add(reason, count),
            _ => endpoint.count_inbound(self.flow, reason, count),
        }
    }
}

#[derive(Default)]
pub struct Feeds {
    pub all: Slab<Feed>,
    pub shares: Shares,
    /// The open feed on each inbound slot.
    by_slot: FxHashMap<u32, usize>,
    /// The open feed that was found last. Messages come in runs.
    latest: Cell<Option<(FlowId, usize)>>,
    changed: Vec<usize>,
    deadlines: BTreeSet<(Time, usize)>,
}

impl Feeds {
    pub fn insert(&mut self, feed: Feed) -> usize {
        self.latest.set(None);
        self.by_slot.insert(feed.flow.channel.slot(), self.all.vacant_key());
        self.all.insert(feed)
    }

    #[inline]
    pub fn find(&self, flow: FlowId) -> Option<usize> {
        if self.latest.get().is_none_or(|latest| latest.0 != flow) {
            let index = *self.by_slot.get(&flow.channel.slot())?;
            self.latest.set((self.all[index].flow == flow).then_some((flow, index)));
        }
        self.latest.get().map(|latest| latest.1)
    }

    /// The application has taken an entry of this cost.
    #[inline]
    pub fn consume(&mut self, index: usize, cost: u64) -> &Feed {
        let feed = &mut self.all[index];
        if feed.kind == FlowKind::Reliable {
            feed.unread = feed.unread.saturating_sub(cost);
            if !std::mem::replace(&mut feed.changed, true) {
                self.changed.push(index);
            }
        }
        feed
    }

    /// The same for messages, of which this was the last.
    #[inline]
    pub fn consume_through(&mut self, index: usize, cost: u64, sequence: u64) -> &mut Feed {
        self.consume(index, cost);
        let feed = &mut self.all[index];
        feed.taken = Some(sequence);
        if let Some(share) = feed.share.as_mut().filter(|_| feed.stage != Stage::Ended)
            && !std::mem::replace(&mut share.is_in_hand, true)
        {
            self.shares.in_hand.push(feed.flow);
        }
        feed
    }

    /// Frees its slot for another flow. Its messages may still wait in the inbox.
    pub fn close(&mut self, index: usize) {
        let feed = &mut self.all[index];
        self.latest.set(None);
        self.by_slot.remove(&feed.flow.channel.slot());
        feed.watched_until.take().map(|until| self.deadlines.remove(&(until, index)));
    }

    pub fn forget(&mut self, index: usize) -> Arc<FlowInfo> {
        self.all.remove(index).info
    }

    #[inline]
    pub fn have_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    /// The next feed of which some has been read.
    pub fn poll_changed(&mut self) -> Option<usize> {
        let index = std::iter::from_fn(|| self.changed.pop()).find(|&it| self.all.contains(it))?;
        self.all[index].changed = false;
        Some(index)
    }

    /// Starts the wait for its deadline, if it has one.
    #[inline(always)]
    pub fn watch(&mut self, index: usize) {
        let feed = &mut self.all[index];
        if feed.has_deadline
            && feed.watched_until.is_none()
            && let Some(deadline) = feed.info.qos.deadline
        {
            self.deadlines.insert((*feed.watched_until.insert(feed.last_data + deadline), index));
        }
    }

    pub fn deadline(&self) -> Time {
        let first = self.deadlines.first().map_or(Time::NEVER, |first| first.0);
        first.min(self.shares.report_at.unwrap_or(Time::NEVER))
    }

    /// The next feed that has been silent for longer than its deadline.
    pub fn poll_overdue(&mut self, now: Time) -> Option<usize> {
        while self.deadlines.first().is_some_and(|first| first.0 <= now) {
            let (_, index) = self.deadlines.pop_first()?;
            let feed = &mut self.all[index];
            feed.watched_until = None;
            if feed.info.qos.deadline.is_some_and(|deadline| now >= feed.last_data + deadline) {
                return Some(index);
            }
            self.watch(index);
        }
        None
    }
}
