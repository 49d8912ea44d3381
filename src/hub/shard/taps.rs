//! Stored flows on their publishers' shard: a copy goes to the store, and what the disk does not
//! have yet counts against the publisher's credit.

use rustc_hash::FxHashMap;

use super::connections::Connections;
use crate::flow::{Payload, Run, cost};
use crate::hub::message::Event;
use crate::hub::stored::{Append, Appends, NewTap};
use crate::time::Time;
use crate::wire::control::Control;
use crate::wire::frame::FlowId;
use crate::wire::stored::Synced;

/// So many batches are kept for reuse, each of at most so many bytes.
const SPARE_BATCHES: usize = 16;
const SPARE_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Taps {
    all: FxHashMap<FlowId, Tap>,
    filling: Option<Box<Appends>>,
    #[expect(clippy::vec_box, reason = "each crosses to the store and back in its box")]
    spare: Vec<Box<Appends>>,
    /// Those whose publishers have a confirmation coming.
    synced: Vec<FlowId>,
    /// Of all flows, closed ones included.
    unsynced_bytes: u64,
}

struct Tap {
    /// Its position is that of the next message.
    terms: NewTap,
    unsynced_bytes: u64,
    /// The position to confirm.
    synced: Option<u64>,
}

impl Taps {
    pub fn open(&mut self, source: FlowId, terms: NewTap) {
        self.all.insert(source, Tap { terms, unsynced_bytes: 0, synced: None });
    }

    pub fn close(&mut self, source: FlowId) {
        self.all.remove(&source);
    }

    /// The run must be whole.
    pub fn push_run(&mut self, source: FlowId, run: &Run) {
        debug_assert!(run.incomplete().is_none());
        self.push(source, run.head.count, run.head.cost, Some(&run.bytes));
    }

    pub fn push_gap(&mut self, source: FlowId, count: u32) {
        self.push(source, count, cost(0) as u32, None);
    }

    pub fn unsynced_bytes(&self, source: FlowId) -> u64 {
        self.all.get(&source).map_or(0, |tap| tap.unsynced_bytes)
    }

    /// Takes back a batch that is on the disk. `review` gets each flow that may have more credit.
    pub fn handle_synced(&mut self, mut batch: Box<Appends>, mut review: impl FnMut(FlowId)) {
        let is_small = batch.cost() <= SPARE_BYTES;
        batch.drain(|append, _| {
            self.unsynced_bytes -= u64::from(append.cost);
            let tap = self.all.get_mut(&append.source);
            // On a full disk a batch can wait until its flow's id has come round again.
            let is_same =
                |tap: &&mut Tap| std::sync::Arc::ptr_eq(&tap.terms.stream, &append.stream);
            let Some(tap) = tap.filter(is_same) else { return };
            tap.unsynced_bytes -= u64::from(append.cost);
            if tap.synced.replace(append.position + u64::from(append.count) - 1).is_none() {
                self.synced.push(append.source);
                review(append.source);
            }
        });
        if is_small && self.spare.len() < SPARE_BATCHES {
            self.spare.push(batch);
        }
    }

    /// Sends the cycle's batch and confirmations, and says how much the disk has yet to take.
    #[inline]
    pub fn flush(
        &mut self,
        now: Time,
        connections: &mut Connections,
        events: &mut Vec<Event>,
    ) -> u64 {
        events.extend(self.filling.take().map(Event::Appended));
        while let Some(source) = self.synced.pop() {
            if let Some(tap) = self.all.get_mut(&source)
                && let Some((position, key)) = tap.synced.take().zip(tap.terms.confirm_to)
                && let Some(connection) = connections.touch_open(key)
            {
                connection.session.send_control(now, source, &Control::Synced(Synced { position }));
            }
        }
        self.unsynced_bytes
    }

    fn push(&mut self, source: FlowId, count: u32, cost: u32, bytes: Option<&Payload>) {
        let Some(tap) = self.all.get_mut(&source).filter(|_| count > 0) else { return };
        let (stream, position) = (tap.terms.stream.clone(), tap.terms.position);
        tap.terms.position += u64::from(count);
        tap.unsynced_bytes += u64::from(cost);
        self.unsynced_bytes += u64::from(cost);
        let append = Append { source, stream, position, count, cost, is_gap: bytes.is_none() };
        let batch = self.filling.get_or_insert_with(|| self.spare.pop().unwrap_or_default());
        batch.push(append, bytes.unwrap_or(&Payload::EMPTY));
    }
}
