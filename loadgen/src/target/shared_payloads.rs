//! Large payloads that a client can send without a copy, as with `Publisher::publish_shared`.

use bytes::{Bytes, BytesMut};

use crate::load::STAMP_BYTES;

/// A shorter one is cheaper to copy than to look after.
pub const LEAST_BYTES: usize = 16 << 10;

/// Those that have been handed out. The newest is last, and the likeliest to be cached still.
#[derive(Default)]
pub struct SharedPayloads(Vec<Bytes>);

impl SharedPayloads {
    /// Payloads differ only in their stamps and lengths, so one that has been sent is used again.
    pub fn share(&mut self, payload: &[u8]) -> Bytes {
        let spare = self.0.iter().rposition(Bytes::is_unique).map(|index| self.0.remove(index));
        let mut buffer = spare.map(BytesMut::from).unwrap_or_default();
        buffer.extend_from_slice(payload.get(buffer.len()..).unwrap_or_default());
        buffer[..STAMP_BYTES].copy_from_slice(&payload[..STAMP_BYTES]);
        let buffer = buffer.freeze();
        self.0.push(buffer.clone());
        buffer.slice(..payload.len())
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
        assert_eq!((&held[..], payloads.0.len()), (&payload(1, 50)[..], 2));
    }
}
