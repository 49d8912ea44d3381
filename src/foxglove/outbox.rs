//! The messages that wait for one viewer. Its subscriptions take turns, and the oldest messages
//! of the fullest make way, so that a camera crowds out nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use bytes::Bytes;

use crate::flow::{BEST_EFFORT_BYTES, cost};
use crate::time::Time;

const MOST_BYTES: u64 = 64 << 20;

pub struct Waiting {
    pub payload: Bytes,
    /// When it came, in nanoseconds since 1970.
    pub time_ns: u64,
    pub expiry: Time,
}

#[derive(Default)]
pub struct Outbox {
    /// By subscription. None is empty.
    queues: BTreeMap<u32, Queue>,
    bytes: u64,
    last_turn: u32,
    /// For want of room, or past their TTL.
    pub dropped: u64,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<Waiting>,
    bytes: u64,
}

impl Outbox {
    pub fn push(&mut self, subscription: u32, message: Waiting) {
        while self.queues.get(&subscription).is_some_and(|queue| queue.bytes > BEST_EFFORT_BYTES) {
            self.drop_oldest(subscription);
        }
        let (queue, cost) =
            (self.queues.entry(subscription).or_default(), cost(message.payload.len()));
        queue.messages.push_back(message);
        (queue.bytes, self.bytes) = (queue.bytes + cost, self.bytes + cost);
        while self.bytes > MOST_BYTES
            && let Some((&fullest, queue)) = self.queues.iter().max_by_key(|it| it.1.bytes)
        {
            // Halving it spares a search for each message.
            let kept_bytes = queue.bytes / 2;
            while self.queues.get(&fullest).is_some_and(|queue| queue.bytes > kept_bytes) {
                self.drop_oldest(fullest);
            }
        }
    }

    /// The next message that is within its TTL, and its subscription.
    pub fn pop(&mut self, now: Time) -> Option<(u32, Waiting)> {
        loop {
            let later = self.queues.range((Bound::Excluded(self.last_turn), Bound::Unbounded));
            self.last_turn = *later.chain(&self.queues).next()?.0;
            while let Some(message) = self.pop_from(self.last_turn) {
                if now <= message.expiry {
                    return Some((self.last_turn, message));
                }
                self.dropped += 1;
            }
        }
    }

    pub fn has(&self, subscription: u32) -> bool {
        self.queues.contains_key(&subscription)
    }

    pub fn forget(&mut self, subscription: u32) {
        self.bytes -= self.queues.remove(&subscription).map_or(0, |queue| queue.bytes);
    }

    fn drop_oldest(&mut self, subscription: u32) {
        self.dropped += u64::from(self.pop_from(subscription).is_some());
    }

    fn pop_from(&mut self, subscription: u32) -> Option<Waiting> {
        let queue = self.queues.get_mut(&subscription)?;
        let message = queue.messages.pop_front()?;
        let cost = cost(message.payload.len());
        (queue.bytes, self.bytes) = (queue.bytes - cost, self.bytes - cost);
        if queue.messages.is_empty() {
            self.queues.remove(&subscription);
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(number: u64, payload: &Bytes, expiry: Time) -> Waiting {
        Waiting { payload: payload.clone(), time_ns: number, expiry }
    }

    fn drain(outbox: &mut Outbox, now: Time) -> Vec<(u32, u64)> {
        std::iter::from_fn(|| outbox.pop(now)).map(|(id, message)| (id, message.time_ns)).collect()
    }

    #[test]
    fn subscriptions_take_turns_and_what_has_expired_is_counted() {
        let (mut outbox, now, empty) = (Outbox::default(), Time::default(), Bytes::new());
        (1..=3).for_each(|number| outbox.push(1, waiting(number, &empty, Time::NEVER)));
        outbox.push(2, waiting(1, &empty, now.plus_nanos(-1)));
        outbox.push(2, waiting(2, &empty, now));
        assert_eq!(drain(&mut outbox, now), [(1, 1), (2, 2), (1, 2), (1, 3)]);
        assert_eq!((outbox.dropped, outbox.bytes), (1, 0));
    }

    #[test]
    fn cameras_lose_their_oldest_frames_and_crowd_out_nothing_else() {
        let (mut outbox, frame) = (Outbox::default(), Bytes::from(vec![0; 1 << 20]));
        outbox.push(0, waiting(0, &Bytes::new(), Time::NEVER));
        for (number, camera) in (0..100).flat_map(|number| (1..=20).map(move |it| (number, it))) {
            outbox.push(camera, waiting(number, &frame, Time::NEVER));
            assert!(outbox.bytes <= MOST_BYTES);
        }
        let sent = drain(&mut outbox, Time::default());
        assert!((1..=20).all(|camera| sent.contains(&(camera, 99))) && sent.contains(&(0, 0)));
        assert!(sent.iter().all(|&(id, number)| id == 0 || number >= 96));
        assert_eq!(outbox.dropped + sent.len() as u64, 2001);
    }
}
