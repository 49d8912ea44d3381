//! Large payloads that a client can send without a copy, as with `Publisher::publish_shared`.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use crate::load::STAMP_BYTES;

/// A shorter one is cheaper to copy than to look after.
pub const LEAST_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct SharedPayloads {
    /// About in the order in which they will be let go.
    lent: VecDeque<Bytes>,
    /// The last is the likeliest to be cached still.
    spare: Vec<Bytes>,
}

impl SharedPayloads {
    /// Payloads differ only in their stamps and lengths, so one that has been sent is used again.
    pub fn share(&mut self, payload: &[u8]) -> Bytes {
        self.take_back();
        let mut buffer = self.spare.pop().map(BytesMut::from).unwrap_or_default();
        buffer.extend_from_slice(payload.get(buffer.len()..).unwrap_or_default());
        buffer[..STAMP_BYTES].copy_from_slice(&payload[..STAMP_BYTES]);
        let buffer = buffer.freeze();
        self.lent.push_back(buffer.clone());
        buffer.slice(..payload.len())
    }

    /// Many publishers hold tens of thousands, so it looks only at the two ends.
    fn take_back(&mut self) {
        while self.lent.front().is_some_and(Bytes::is_unique) {
            self.spare.extend(self.lent.pop_front());
        }
        // One that its flow had no room for is free at once.
        if self.lent.back().is_some_and(Bytes::is_unique) {
            self.spare.extend(self.lent.pop_back());
        }
        // A stalled flow's payload must not hide those behind it.
        if self.spare.is_empty() && !self.lent.is_empty() {
            self.lent.rotate_left(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_stamped_again_only_once_it_has_been_let_go() {
        let payload = |stamp, length| [vec![stamp; STAMP_BYTES], vec![7; length]].concat();
        let mut payloads = SharedPayloads::default();
        let held = payloads.share(&payload(1, 50));
        for (stamp, length) in [(2, 50), (3, 90), (4, 10)] {
            assert_eq!(payloads.share(&payload(stamp, length)), payload(stamp, length));
        }
        assert_eq!(&held[..], &payload(1, 50)[..]);
        assert_eq!(payloads.lent.len() + payloads.spare.len(), 2);
    }

    #[test]
    fn a_payload_that_stays_held_keeps_no_others_from_being_used_again() {
        let (mut payloads, payload) = (SharedPayloads::default(), [0; STAMP_BYTES]);
        let _held = payloads.share(&payload);
        let mut in_flight = VecDeque::from_iter((0..50).map(|_| payloads.share(&payload)));
        for _ in 0..5000 {
            in_flight.pop_front();
            in_flight.push_back(payloads.share(&payload));
        }
        assert!(payloads.lent.len() + payloads.spare.len() < 200);
    }
}
