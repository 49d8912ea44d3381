//! The backlog of a best-effort flow that cannot send just now. It gives up the oldest first.

use bytes::Bytes;

use super::drops::Tally;
use super::queue::MessageQueue;
use super::{Body, Payload, Piece, Times, Ttl, cost};
use crate::ledger::DropReason;
use crate::time::Time;

/// How much may wait ahead of the newest message.
const BACKLOG_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct Backlog {
    pub waiting: MessageQueue<Times>,
    started: Option<Started>,
}

/// A large message of which some fragments have gone.
struct Started {
    sequence: u64,
    origin: Time,
    payload: Bytes,
    offset: u32,
}

impl Backlog {
    /// `crowded` says that the whole connection holds too much, so the backlog must not grow.
    pub fn push(&mut self, times: Times, payload: &Payload, crowded: bool, tally: &mut Tally) {
        let room = if crowded {
            self.waiting.cost().saturating_sub(cost(payload.len()))
        } else {
            BACKLOG_BYTES
        };
        while self.waiting.cost() > room {
            self.waiting.pop();
            tally.count(DropReason::QueueFull, 1);
        }
        self.waiting.push(times, payload);
    }

    /// A flow's turn may be long in coming, and what has expired need not take memory until then.
    pub fn expire(&mut self, now: Time, ttl: Ttl, tally: &mut Tally) {
        while self.waiting.label(0).is_some_and(|oldest| ttl.has_expired(oldest.origin, now)) {
            self.waiting.pop();
            tally.count(DropReason::Expired, 1);
        }
    }

    pub fn cost(&self) -> u64 {
        self.waiting.cost() + self.started.as_ref().map_or(0, |started| cost(started.payload.len()))
    }

    pub fn emit(
        &mut self,
        now: Time,
        ttl: Ttl,
        last_sequence: &mut u64,
        tally: &mut Tally,
        write: impl FnOnce(&Piece),
    ) -> bool {
        // The receiver counts an abandoned message as lost.
        self.started.take_if(|started| ttl.has_expired(started.origin, now));
        let mut arrived = None;
        if self.started.is_none() {
            self.shed(now, ttl, tally);
            let Some((times, payload)) = self.waiting.get(0) else { return false };
            let origin = times.origin;
            arrived = Some(times.arrived);
            *last_sequence += 1;
            let sequence = *last_sequence;
            let payload = match payload {
                Payload::Shared(payload) => payload,
                Payload::Borrowed(bytes) => {
                    let body = Body::Whole(bytes);
                    write(&Piece { sequence, origin, arrived, body, span: None });
                    self.waiting.pop();
                    return true;
                }
            };
            self.waiting.pop();
            self.started = Some(Started { sequence, origin, payload, offset: 0 });
        }
        self.started.take_if(|started| {
            let (body, next) = Body::part_of(&started.payload, started.offset);
            let Started { sequence, origin, .. } = *started;
            write(&Piece { sequence, origin, arrived, body, span: None });
            started.offset = next.unwrap_or(0);
            next.is_none()
        });
        true
    }

    /// Under overload every message would start at the very end of its TTL and expire on the
    /// way, so one that has used half of it yields to a newer one.
    fn shed(&mut self, now: Time, ttl: Ttl, tally: &mut Tally) {
        while let Some(&Times { origin, .. }) = self.waiting.label(0) {
            if ttl.has_expired(origin, now) {
                tally.count(DropReason::Expired, 1);
            } else if self.waiting.len() > 1 && ttl.halved().has_expired(origin, now) {
                tally.count(DropReason::QueueFull, 1);
            } else {
                break;
            }
            self.waiting.pop();
        }
    }
}
