//! Numbers requests, starts them in order of priority, and runs their timers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::call::{Call, Outcome, Step};
use super::segments::Split;
use super::{Protection, Request, RequestError, Ticket};
use crate::r2r::drops::DropReason;
use crate::r2r::profile::{
    CONCURRENT_REQUESTS, DEFAULT_RESEND_LIMIT, MAX_OVERTAKES, REPLY, status,
};
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Field, Id, Permission, Priority};
use crate::time::Time;

/// Requests to one receiver that wait for their turn.
const MAX_WAITING: usize = 1024;

type Rank = (Reverse<Priority>, Ticket);

#[derive(Default)]
pub struct Requester {
    pub resend_limit: u8,
    over_tcp: bool,
    max_answer_bytes: usize,
    next_counter: u32,
    next_ticket: u64,
    round_trip: Option<Duration>,
    queues: FxHashMap<Id, Queue>,
    /// By counter. Each is in either `ready` or `timers`.
    calls: BTreeMap<u32, Call>,
    ready: BTreeMap<Rank, u32>,
    timers: BTreeSet<(Time, u32)>,
    outcomes: VecDeque<(Ticket, Outcome)>,
}

/// The requests to one receiver.
#[derive(Default)]
struct Queue {
    started: Vec<u32>,
    waiting: BTreeMap<Rank, Call>,
}

impl Requester {
    pub fn new(first_counter: u32, over_tcp: bool, max_answer_bytes: usize) -> Requester {
        Requester {
            resend_limit: DEFAULT_RESEND_LIMIT,
            over_tcp,
            max_answer_bytes,
            next_counter: first_counter,
            ..Requester::default()
        }
    }

    /// A time in the first field, which was right at `stamped_at`, is kept right in each copy sent.
    pub fn submit(
        &mut self,
        request: Request,
        stamped_at: Option<Time>,
    ) -> Result<Ticket, RequestError> {
        let Request { receiver, protection, .. } = request;
        let split = Split::new(request.fields, protection)?;
        let queue = self.queues.entry(receiver).or_default();
        if queue.waiting.len() >= MAX_WAITING {
            return Err(RequestError::QueueFull);
        }
        let mut header = Header::request(Id::UNREGISTERED, receiver, request.command, 0);
        header.set_priority(request.priority);
        header.set_permission(request.permission);
        header.set(status::ALARM, request.alarm);
        header.set(status::ENABLE, request.enabled);
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        let mut call = Call::new(ticket, header, split, protection != Protection::Plain);
        call.stamped_at = stamped_at;
        queue.waiting.insert(rank(&call), call);
        self.start_waiting(receiver);
        Ok(ticket)
    }

    /// The next plain or open message, most urgent first. Resends count only when polled.
    pub fn poll_transmit(&mut self, now: Time, sender: Id, level: Permission) -> Option<Vec<u8>> {
        while let Some(&(_, counter)) = self.timers.first().filter(|timer| timer.0 <= now) {
            self.make_ready(counter);
        }
        loop {
            let (&rank, &counter) = self.ready.first_key_value()?;
            let call = self.calls.get_mut(&counter).expect("a ready call exists");
            let mut header = Header { sender, ..call.header };
            header.set(status::FROM_NODE, sender.is_node());
            header.set_permission(header.permission().min(level));
            match call.step(now, header, self.resend_limit) {
                Step::Send(message) => return Some(message),
                Step::Fail(error) => self.finish(counter, Err(error)),
                Step::Sleep(until) => {
                    call.wake_at = until;
                    self.ready.remove(&rank);
                    self.timers.insert((until, counter));
                }
            }
        }
    }

    /// Whether this is a reply to a request under way, from its receiver or from the node.
    pub fn awaits(&self, reply: &Header) -> bool {
        self.calls.get(&reply.counter.get()).is_some_and(|Call { header, was_sent, .. }| {
            *was_sent
                && (reply.command, reply.sequence) == (header.command | REPLY, header.sequence)
                && (reply.sender == header.receiver || reply.sender.is_node())
        })
    }

    pub fn handle_reply(&mut self, now: Time, reply: &Message) -> Result<(), DropReason> {
        if !self.awaits(reply.header) {
            return Err(DropReason::UnaskedReply);
        }
        let counter = reply.header.counter.get();
        let call = self.calls.get_mut(&counter).expect("it is awaited");
        let outcome = call.handle_reply(now, reply, self.max_answer_bytes)?;
        self.round_trip = call.round_trip.or(self.round_trip);
        let receiver = call.header.receiver;
        match outcome {
            Some(outcome) => self.finish(counter, outcome),
            None => {
                self.make_ready(counter);
                self.start_waiting(receiver);
            }
        }
        Ok(())
    }

    pub fn poll_outcome(&mut self) -> Option<(Ticket, Outcome)> {
        self.outcomes.pop_front()
    }

    pub fn deadline(&self) -> Time {
        if !self.ready.is_empty() {
            return Time::LONG_AGO;
        }
        self.timers.first().map_or(Time::NEVER, |timer| timer.0)
    }

    /// Fails the requests that `is_at_risk` names, which a restarted receiver may have run and
    /// forgotten.
    pub fn handle_restart(&mut self, is_at_risk: impl Fn(&Header, &[Field]) -> bool) {
        let is_lost =
            |call: &Call| call.was_sent && is_at_risk(&call.header, call.request.fields());
        let lost = self.calls.iter().filter(|(_, call)| is_lost(call));
        for counter in lost.map(|(&counter, _)| counter).collect::<Vec<_>>() {
            self.finish(counter, Err(RequestError::Restarted));
        }
    }

    pub fn give_up(&mut self, receiver: Id, ticket: Ticket) {
        let Some(queue) = self.queues.get_mut(&receiver) else { return };
        if let Some(&counter) = queue.started.iter().find(|key| self.calls[key].ticket == ticket) {
            self.finish(counter, Err(RequestError::GaveUp));
        } else if let Some(&rank) = queue.waiting.keys().find(|rank| rank.1 == ticket) {
            queue.waiting.remove(&rank);
            self.outcomes.push_back((ticket, Err(RequestError::GaveUp)));
        }
    }

    pub fn fail_all(&mut self, error: &RequestError) {
        while let Some(&counter) = self.calls.keys().next() {
            self.finish(counter, Err(error.clone()));
        }
    }

    /// `None` unless the request has started.
    pub fn progress(&self, receiver: Id, ticket: Ticket) -> Option<super::Progress> {
        let mut calls = self.queues.get(&receiver)?.started.iter().map(|key| &self.calls[key]);
        calls.find(|call| call.ticket == ticket).map(Call::progress)
    }

    pub fn next_counter(&self) -> u32 {
        self.next_counter
    }

    pub fn unfinished(&self) -> usize {
        self.queues.values().map(|queue| queue.started.len() + queue.waiting.len()).sum()
    }

    fn make_ready(&mut self, counter: u32) {
        let call = &self.calls[&counter];
        self.timers.remove(&(call.wake_at, counter));
        self.ready.insert(rank(call), counter);
    }

    fn finish(&mut self, counter: u32, outcome: Outcome) {
        let call = self.calls.remove(&counter).expect("only started calls finish");
        self.timers.remove(&(call.wake_at, counter));
        self.ready.remove(&rank(&call));
        self.outcomes.push_back((call.ticket, outcome));
        let queue = self.queues.get_mut(&call.header.receiver).expect("a call has a queue");
        queue.started.retain(|&started| started != counter);
        self.start_waiting(call.header.receiver);
    }

    /// Counters are given out here, so that the receiver sees them nearly in order.
    fn start_waiting(&mut self, receiver: Id) {
        let queue = self.queues.get_mut(&receiver).expect("callers have a queue");
        while !queue.waiting.is_empty()
            && queue.started.len() < CONCURRENT_REQUESTS
            && queue.started.iter().all(|key| self.calls[key].overtakes < MAX_OVERTAKES)
        {
            for earlier in &queue.started {
                self.calls.get_mut(earlier).expect("it is started").overtakes += 1;
            }
            let (rank, mut call) = queue.waiting.pop_first().expect("one is waiting");
            let counter = self.next_counter;
            self.next_counter = counter.wrapping_add(1);
            (call.header.counter, call.header.sequence) = (counter.into(), counter as u8);
            (call.over_tcp, call.round_trip) = (self.over_tcp, self.round_trip);
            queue.started.push(counter);
            self.ready.insert(rank, counter);
            self.calls.insert(counter, call);
        }
        if queue.started.is_empty() {
            self.queues.remove(&receiver);
        }
    }
}

fn rank(call: &Call) -> Rank {
    (Reverse(call.header.priority()), call.ticket)
}
