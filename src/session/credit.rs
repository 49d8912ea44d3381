//! When a reliable flow's receiver tells its sender that it may send more, or must wait.

use std::collections::VecDeque;
use std::time::Duration;

use crate::flow::{Inbound, WINDOW_BYTES};
use crate::time::Time;
use crate::wire::frame::FlowId;

/// A gain worth a frame. It goes at once if the sender has less than half its window left.
const PROMPT_GAIN: u64 = WINDOW_BYTES / 8;
/// How long other credit waits for an ACK to take it along. That includes a smaller gain while the
/// sender is blocked, or the hub would take a slow reader for a stalled one. Flows that wait for
/// memory are tried as often.
const DELAY: Duration = Duration::from_millis(50);
/// One look at the flows that wait for memory ends when so many have found none.
const MOST_FAILURES: usize = 64;

pub struct Credits {
    due: Vec<FlowId>,
    delayed: Vec<FlowId>,
    delayed_until: Time,
    waiting: Option<Box<Waiting>>,
}

/// The flows whose next message has found no memory.
#[derive(Default)]
struct Waiting {
    line: VecDeque<FlowId>,
    /// Those whose senders are to be told.
    to_tell: Vec<FlowId>,
    next_try: Time,
}

impl Default for Credits {
    fn default() -> Credits {
        Credits { due: Vec::new(), delayed: Vec::new(), delayed_until: Time::NEVER, waiting: None }
    }
}

impl Credits {
    /// Raises a flow's limit, to at most `most_ahead` beyond what has come. True if there is now
    /// something to send, or a new deadline.
    pub fn update(&mut self, now: Time, flow: &mut Inbound, most_ahead: u64) -> bool {
        let id = flow.id;
        // Credit would end its sender's wait.
        let Some(credit) = flow.credit().filter(|it| it.wanted_bytes.is_none()) else {
            return false;
        };
        let gain = credit.gain(most_ahead);
        let is_short = credit.told.saturating_sub(credit.received) < credit.window() / 2;
        if credit.limit + gain >= credit.told + PROMPT_GAIN && is_short {
            credit.told = credit.limit + gain;
            self.due.push(id);
        } else if gain >= PROMPT_GAIN || (gain > 0 && credit.is_spent()) {
            self.delayed.push(id);
            self.delayed_until = self.delayed_until.min(now + DELAY);
        } else {
            return false;
        }
        credit.limit += gain;
        true
    }

    /// For a FLOW_CREDIT that was lost, or that ends a wait.
    pub fn repeat(&mut self, flow: FlowId) {
        self.due.push(flow);
    }

    /// A frame has been turned away for lack of memory. `is_new` says that the flow did not wait before.
    pub fn handle_no_room(&mut self, now: Time, flow: FlowId, is_new: bool) {
        let new = || Box::new(Waiting { next_try: now + DELAY, ..Waiting::default() });
        let waiting = self.waiting.get_or_insert_with(new);
        waiting.line.extend(is_new.then_some(flow));
        if waiting.to_tell.last() != Some(&flow) {
            waiting.to_tell.push(flow);
        }
    }

    /// A message is whole, and its memory is free. Without this, the flows that wait would get
    /// only a pool's worth through in each [`DELAY`].
    #[inline]
    pub fn handle_freed(&mut self, now: Time) -> bool {
        self.waiting.as_mut().map(|waiting| waiting.next_try = now).is_some()
    }

    /// The flows that should try again for memory now. Put back those that find none.
    #[inline]
    pub fn take_waiting(&mut self, now: Time) -> Option<Retry> {
        let waiting = self.waiting.as_mut().filter(|it| now >= it.next_try)?;
        waiting.next_try = now + DELAY;
        Some(Retry { left: waiting.line.len(), failures: 0 })
    }

    pub fn next_waiting(&mut self, retry: &mut Retry) -> Option<FlowId> {
        self.waiting.take_if(|it| it.line.is_empty());
        retry.left = retry.left.checked_sub(1).filter(|_| retry.failures < MOST_FAILURES)?;
        self.waiting.as_mut()?.line.pop_front()
    }

    pub fn put_back(&mut self, flow: FlowId, retry: &mut Retry) {
        retry.failures += 1;
        self.waiting.iter_mut().for_each(|waiting| waiting.line.push_back(flow));
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.delayed_until.min(self.waiting.as_ref().map_or(Time::NEVER, |it| it.next_try))
    }

    /// The next flow whose sender should be told to wait.
    #[inline]
    pub fn poll_wait(&mut self) -> Option<FlowId> {
        self.waiting.as_mut()?.to_tell.pop()
    }

    /// The flows whose credit should be sent now.
    #[inline]
    pub fn take_due(&mut self, now: Time, is_ack_due: bool) -> impl Iterator<Item = FlowId> + '_ {
        if now >= self.delayed_until || (is_ack_due && !self.delayed.is_empty()) {
            self.due.append(&mut self.delayed);
            self.due.sort_unstable();
            self.due.dedup();
            self.delayed_until = Time::NEVER;
        }
        self.due.drain(..)
    }
}

/// How far one look at the waiting flows has got.
pub struct Retry {
    left: usize,
    failures: usize,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::datagram::ConnectionId;

    #[test]
    fn credit_that_waits_for_an_ack_goes_by_itself_before_its_sender_runs_out() {
        let (now, mut credits) = (Time::default(), Credits::default());
        let mut flow = Inbound::control(FlowId::CONTROL, ConnectionId::NONE, 100);
        let mut known = WINDOW_BYTES;
        for _ in 0..200 {
            let credit = flow.credit().unwrap();
            credit.received += WINDOW_BYTES / 20;
            assert!(credit.received + WINDOW_BYTES / 4 < known);
            credits.update(now, &mut flow, u64::MAX);
            if credits.take_due(now, false).count() > 0 {
                known = flow.credit().unwrap().limit;
            }
        }
    }
}
