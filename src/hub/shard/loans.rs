//! A subscriber that returns borrows what another hop has kept: its own from before, or a spare.
//!
//! Its new hop joins the flow at the present position, and asks for what comes before that. The
//! request goes by way of the source's shard, so it reaches the lender behind all of those messages.

use std::collections::VecDeque;
use std::time::Duration;

use super::batch::ShardMessage;
use super::context::{Context, Timer};
use super::hops::Hops;
use super::reader::{Answer, Stream, has_room_for_loans};
use super::relay::Relay;
use super::relay_table::RelayTable;
use crate::flow::{Tail, WINDOW_BYTES};
use crate::hub::message::Lender;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::FlowClose;
use crate::wire::frame::FlowId;
use crate::wire::signal::GapReason;

/// How soon a request is looked at again, after the cycle's work was done and after it had to wait.
const NEXT_TURN: Duration = Duration::from_millis(1);
const NEXT_TRY: Duration = Duration::from_millis(50);
/// A loan of this much is made however little memory there is.
const SLIGHT_BYTES: u64 = 64 << 10;
/// A larger one waits this long for memory, and is then a gap.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub struct Borrow {
    pub borrower: FlowId,
    pub lender: Lender,
    /// Where the borrower has joined the flow. `None` if that has ended.
    pub until: Option<u64>,
}

pub struct Loan {
    pub tail: Tail,
    pub stream: Stream,
    /// As in [`Reader`](super::reader::Reader).
    pub at_least: u32,
    /// How the flow ended, if it has.
    pub close: Option<Box<FlowClose>>,
}

struct Request {
    borrow: Borrow,
    since: Time,
    /// The index of the lender's newest message when the request came, once that is known.
    newest: Option<u64>,
}

enum Outcome {
    Made(Box<Loan>),
    Later,
    Never,
}

/// The requests that wait on the lenders' shard.
pub struct Loans {
    ready: VecDeque<Request>,
    put_off: VecDeque<(Time, Request)>,
    /// What has been copied in this cycle.
    copied_bytes: u64,
    armed: Time,
}

impl Default for Loans {
    fn default() -> Loans {
        let (ready, put_off) = Default::default();
        Loans { ready, put_off, copied_bytes: 0, armed: Time::LONG_AGO }
    }
}

impl Loans {
    pub fn request(&mut self, now: Time, borrow: Borrow) {
        self.ready.push_back(Request { borrow, since: now, newest: None });
    }

    /// Answers as many requests as the cycle has time for.
    #[cold]
    pub fn serve(&mut self, now: Time, table: &mut RelayTable, context: &mut Context) {
        while let Some(mut request) = self.poll(now, context) {
            let Borrow { borrower, lender, .. } = request.borrow;
            let relay = table.of_hop(lender.hop);
            let loan = match relay.map(|relay| self.lend(now, &mut request, relay, context)) {
                Some(Outcome::Later) => {
                    self.put_off.push_back((now + NEXT_TRY, request));
                    continue;
                }
                Some(Outcome::Made(loan)) => Some(loan),
                Some(Outcome::Never) | None => None,
            };
            let lent = loan.as_ref().map_or(0, |loan| loan.tail.messages);
            let unsent =
                if lender.is_last { Hops { table }.spend(now, lender.hop, context) } else { 0 };
            // What the lender had not sent has only moved.
            context.endpoint.ledger.copied += lent.saturating_sub(unsent);
            context.endpoint.ledger.drops.add(DropReason::Spare, unsent.saturating_sub(lent));
            context.post(borrower.channel.shard(), ShardMessage::Loan(borrower, loan));
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ready.is_empty() && self.put_off.is_empty()
    }

    /// Whether a request has come that has been neither looked at nor left for the next cycle.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty() && self.copied_bytes < WINDOW_BYTES
    }

    pub fn start_cycle(&mut self) {
        self.copied_bytes = 0;
    }

    /// The next request to look at, while the cycle has time for one.
    fn poll(&mut self, now: Time, context: &mut Context) -> Option<Request> {
        while self.put_off.front().is_some_and(|first| first.0 <= now) {
            self.ready.extend(self.put_off.pop_front().map(|first| first.1));
        }
        let next = (self.copied_bytes < WINDOW_BYTES).then(|| self.ready.pop_front()).flatten();
        let later = self.put_off.front().map(|first| first.0);
        let due = if self.ready.is_empty() { later } else { Some(now + NEXT_TURN) };
        if let Some(due) =
            due.filter(|&due| next.is_none() && !(now < self.armed && self.armed <= due))
        {
            self.armed = due;
            context.wheel.insert(due, Timer::Loans);
        }
        next
    }

    /// Copies what the lender has, which is one of `relay`'s hops.
    fn lend(
        &mut self,
        now: Time,
        request: &mut Request,
        relay: &mut Relay,
        context: &Context,
    ) -> Outcome {
        let (Borrow { lender, until, .. }, endpoint) = (&request.borrow, &context.endpoint);
        let newest = *request.newest.get_or_insert(relay.end() - 1);
        let newest = endpoint.logs[relay.log as usize].get(newest).map(|it| it.1);
        let is_arriving = newest
            .is_some_and(|it| it.abandoned().is_none() && it.filled_bytes() < it.message_bytes());
        let hop = endpoint.outbound.get(lender.hop.channel.slot());
        let Some((reader, hop)) = relay.reader(lender.hop).zip(hop) else { return Outcome::Never };
        let bytes = hop.cursor.kept(&endpoint.logs);
        let has_memory = bytes <= SLIGHT_BYTES || has_room_for_loans(&endpoint.budget);
        if is_arriving || reader.is_borrowing() || (!has_memory && now < request.since + PATIENCE) {
            return Outcome::Later;
        }
        let Some(stream) = reader.stream.filter(|_| until.is_some() || hop.finish.is_some()) else {
            return Outcome::Never;
        };
        let (from, until) = (hop.cursor.unconfirmed_from(), until.unwrap_or(u64::MAX));
        let mut tail = hop.cursor.tail(now, &endpoint.logs, 0..until);
        if !has_memory {
            let (fresh_from, end) = (tail.fresh_from, tail.end());
            tail = Tail::new(from, fresh_from, 0..until);
            tail.add_gap(now, end.saturating_sub(from), GapReason::TooSlow);
        }
        if until < u64::MAX {
            tail.add_gap(now, until - tail.end(), GapReason::Interrupted);
        }
        // It was kept for another, so there is no telling what the borrower has had.
        if !lender.is_last {
            tail.fresh_from = tail.end();
        }
        self.copied_bytes += bytes;
        let at_least = if lender.is_last { reader.awaited() } else { 0 };
        // Its subscriber has not left, and will answer on its new hop.
        if lender.is_last {
            reader.answer = Answer::None;
        }
        Outcome::Made(Box::new(Loan { tail, stream, at_least, close: hop.finish.clone() }))
    }
}
