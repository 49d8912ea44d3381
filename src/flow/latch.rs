//! The last messages of a latched flow.

use std::sync::Arc;

use bytes::Bytes;

use super::queue::MessageQueue;
use super::{BEST_EFFORT_BYTES, Payload, Run};
use crate::time::Time;
use crate::wire::qos::Qos;

/// The most that is kept ahead of the newest message. A best-effort subscriber's queue holds no more.
const EARLIER_BYTES: u64 = BEST_EFFORT_BYTES;

pub struct Latch {
    newest: Newest,
    earlier: Option<Box<Earlier>>,
}

/// Small messages reuse one buffer, and a large one is never copied.
#[derive(Default)]
enum Newest {
    #[default]
    Empty,
    Small(Time, Vec<u8>),
    Large(Time, Bytes),
}

/// The messages before the newest, on a flow that keeps several.
struct Earlier {
    messages: MessageQueue<Time>,
    most_messages: usize,
    /// It never shrinks, since the queue's buffers do not.
    reserved_bytes: u64,
}

/// What a latch held at one moment: at least one message, each with its origin, oldest first.
#[derive(Clone)]
pub struct Latched(Arc<[(Time, Bytes)]>);

impl Latch {
    /// `None` unless the flow is latched.
    pub fn new(qos: &Qos) -> Option<Box<Latch>> {
        let earlier = (qos.keep_last > 1).then(|| {
            let most_messages = qos.keep_last as usize - 1;
            Box::new(Earlier {
                messages: MessageQueue::default(),
                most_messages,
                reserved_bytes: 0,
            })
        });
        qos.latched.then(|| Box::new(Latch { newest: Newest::Empty, earlier }))
    }

    /// Keeps the last messages of `run`. `reserve` is asked for more memory for those before the
    /// newest. If it says no, the oldest make way.
    pub fn keep(&mut self, run: &Run, mut reserve: impl FnMut(u64) -> bool) {
        let depth = 1 + self.earlier.as_ref().map_or(0, |earlier| earlier.most_messages);
        for payload in
            run.clone().into_payloads().skip((run.head.count as usize).saturating_sub(depth))
        {
            if let Some((earlier, (origin, last))) = self.earlier.as_mut().zip(self.newest.get()) {
                earlier.push(origin, &last, &mut reserve);
            }
            self.newest.set(run.head.origin, &payload);
        }
    }

    /// Oldest first, with their origins.
    pub fn messages(&self) -> impl Iterator<Item = (Time, Payload<'_>)> {
        let earlier = self.earlier.iter().flat_map(|earlier| earlier.messages.iter());
        earlier.map(|(origin, payload)| (*origin, payload)).chain(self.newest.get())
    }

    /// Those of its `last` messages that come before the `newest` few.
    pub fn before(&self, last: usize, newest: usize) -> Option<Latched> {
        let count = self.messages().count();
        let older = self.messages().take(count.saturating_sub(newest));
        Latched::new(older.skip(count.saturating_sub(last)).map(|it| (it.0, it.1.to_bytes())))
    }

    pub fn snapshot(&self) -> Option<Latched> {
        self.before(usize::MAX, 0)
    }
}

impl Newest {
    fn set(&mut self, origin: Time, payload: &Payload) {
        *self = match std::mem::take(self) {
            _ if payload.is_large() => Newest::Large(origin, payload.to_bytes()),
            Newest::Small(_, mut buffer) => {
                payload[..].clone_into(&mut buffer);
                Newest::Small(origin, buffer)
            }
            Newest::Empty | Newest::Large(..) => Newest::Small(origin, payload.to_vec()),
        };
    }

    fn get(&self) -> Option<(Time, Payload<'_>)> {
        match self {
            Newest::Empty => None,
            Newest::Small(origin, bytes) => Some((*origin, Payload::Borrowed(bytes))),
            Newest::Large(origin, bytes) => Some((*origin, Payload::Shared(bytes.clone()))),
        }
    }
}

impl Earlier {
    fn push(&mut self, origin: Time, payload: &Payload, reserve: impl FnOnce(u64) -> bool) {
        if self.messages.len() == self.most_messages {
            self.messages.pop();
        }
        let cost = super::cost(payload.len());
        let wanted_bytes = (self.messages.cost() + cost).next_power_of_two().min(EARLIER_BYTES);
        if wanted_bytes > self.reserved_bytes && reserve(wanted_bytes - self.reserved_bytes) {
            self.reserved_bytes = wanted_bytes;
        }
        while self.messages.cost() + cost > self.reserved_bytes {
            if self.messages.pop().is_none() {
                return;
            }
        }
        self.messages.push(origin, payload);
    }
}

impl Latched {
    /// `None` if there are no messages.
    pub fn new(messages: impl IntoIterator<Item = (Time, Bytes)>) -> Option<Latched> {
        Some(Latched(messages.into_iter().collect())).filter(|it| !it.0.is_empty())
    }

    pub fn messages(&self) -> &[(Time, Bytes)] {
        &self.0
    }

    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn newest(&self) -> Latched {
        Latched(self.0[self.0.len() - 1..].into())
    }

    pub fn runs(&self) -> impl Iterator<Item = Run<'static>> {
        self.0.iter().map(|(origin, bytes)| Run::of_one(*origin, Payload::Shared(bytes.clone())))
    }

    /// That of the newest message.
    pub fn origin(&self) -> Time {
        self.0[self.0.len() - 1].0
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|message| size_of_val(message) + message.1.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::cost;
    use crate::wire::packed;

    #[test]
    fn it_holds_the_longest_tail_that_its_depth_and_its_memory_allow() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (depth, allowed_bytes) = (random.usize(1..12), 1 << random.u32(8..24));
            let mut latch = Latch::new(&Qos::reliable().keep_last(depth as u32)).unwrap();
            let (mut all, mut reserved_bytes) = (Vec::new(), 0);
            for _ in 0..40 {
                let (count, mut bytes) = (random.u32(1..20), Vec::new());
                for _ in 0..count {
                    all.push(vec![random.u8(..); random.usize(..300)]);
                    packed::push(&mut bytes, &all[all.len() - 1]);
                }
                latch.keep(&Run::of_packed(Time::default(), &bytes, count), |more| {
                    let has_room = reserved_bytes + more <= allowed_bytes;
                    reserved_bytes += if has_room { more } else { 0 };
                    has_room
                });
                let kept = Vec::from_iter(latch.messages().map(|(_, payload)| payload.to_vec()));
                assert!(all.ends_with(&kept) && (1..=depth).contains(&kept.len()), "seed {seed}");
                let earlier: u64 = kept.iter().rev().skip(1).map(|it| cost(it.len())).sum();
                assert!(earlier <= reserved_bytes, "seed {seed}");
                assert!(allowed_bytes < 8192 || kept.len() == depth.min(all.len()), "seed {seed}");
            }
        }
    }

    #[test]
    fn large_messages_before_the_newest_are_bounded() {
        let mut latch = Latch::new(&Qos::reliable().keep_last(100)).unwrap();
        let mut keep = |bytes| {
            let payload = Payload::Shared(vec![0; bytes].into());
            latch.keep(&Run::of_one(Time::default(), payload), |_| true);
            latch.messages().count()
        };
        assert_eq!([1_000_000; 7].map(&mut keep), [1, 2, 3, 4, 5, 5, 5]);
        assert_eq!([16 << 20, 1, 1].map(&mut keep), [5, 1, 2]);
    }
}
