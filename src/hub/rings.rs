//! The rings between shards: one for each ordered pair, and one back for the emptied batches.

use rtrb::{Consumer, Producer, RingBuffer};

use super::shard::{Shard, ShardBatch};
use crate::time::Time;

/// A batch holds all that one duty cycle has for a shard, and goes on filling while its ring is
/// full, so few are needed.
pub const RING_BATCHES: usize = 16;

/// A batch, and when the first of its messages reached the hub.
type Stamped = (Time, ShardBatch);

/// One shard's ends of the rings, by the other shard's index.
pub struct Rings {
    outgoing: Vec<(Producer<Stamped>, Consumer<ShardBatch>)>,
    incoming: Vec<(Consumer<Stamped>, Producer<ShardBatch>)>,
    /// When the first of what waits for each shard reached the hub.
    waiting_since: Vec<Time>,
}

/// Each ring has room for so many batches.
pub fn connect(shards: usize, batches: usize) -> Vec<Rings> {
    let mut all: Vec<_> = (0..shards)
        .map(|_| Rings {
            outgoing: Vec::new(),
            incoming: Vec::new(),
            waiting_since: vec![Time::NEVER; shards],
        })
        .collect();
    for from in 0..shards {
        for to in 0..shards {
            let (send, receive) = RingBuffer::new(batches);
            let (give_back, take_back) = RingBuffer::new(batches + 2);
            all[from].outgoing.push((send, take_back));
            all[to].incoming.push((receive, give_back));
        }
    }
    all
}

impl Rings {
    pub fn have_incoming(&self) -> bool {
        self.incoming.iter().any(|(ring, _)| !ring.is_empty())
    }

    /// Hands over what has come, at most a ringful from each shard. `empty` must empty each batch.
    pub fn receive(&mut self, mut empty: impl FnMut(usize, Time, &mut ShardBatch)) {
        for (from, (ring, emptied)) in self.incoming.iter_mut().enumerate() {
            for (arrived, mut batch) in std::iter::from_fn(|| ring.pop().ok()).take(RING_BATCHES) {
                empty(from, arrived, &mut batch);
                _ = emptied.push(batch);
            }
        }
    }

    /// How many of this shard's batches the others have yet to take.
    pub fn depth(&self) -> usize {
        self.outgoing.iter().map(|(ring, _)| ring.buffer().capacity() - ring.slots()).sum()
    }

    /// Counts the messages that wait for this shard, as a check on the ledger.
    pub fn audit_queued(&mut self) -> u64 {
        let chunks = self.incoming.iter_mut().flat_map(|(ring, _)| ring.read_chunk(ring.slots()));
        let count = |batches: &[Stamped]| batches.iter().map(|it| it.1.messages()).sum::<u64>();
        chunks.map(|chunk| count(chunk.as_slices().0) + count(chunk.as_slices().1)).sum()
    }

    /// Passes on what the shard has for others, and calls `wake` for each with whether it has been
    /// sent commands. False if a ring was full.
    pub fn send(
        &mut self,
        woke: Time,
        shard: &mut Shard,
        mut wake: impl FnMut(usize, bool),
    ) -> bool {
        let mut all_sent = true;
        for (to, (batch, (ring, emptied))) in
            shard.outgoing().iter_mut().zip(&mut self.outgoing).enumerate()
        {
            if batch.is_empty() {
                continue;
            }
            let arrived = woke.min(std::mem::replace(&mut self.waiting_since[to], Time::NEVER));
            if ring.is_full() {
                self.waiting_since[to] = arrived;
                all_sent = false;
                continue;
            }
            let has_commands = batch.has_commands();
            let full = std::mem::replace(batch, emptied.pop().unwrap_or_default());
            assert!(ring.push((arrived, full)).is_ok(), "only this thread fills the ring");
            wake(to, has_commands);
        }
        all_sent
    }
}
