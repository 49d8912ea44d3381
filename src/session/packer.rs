//! Lays frames out as datagrams in a buffer that is then sealed in place and sent as it is.

use zerocopy::FromBytes;

use crate::net::{BASE_DATAGRAM_BYTES, Outbox, Route};
use crate::wire::datagram::{HEADER_BYTES, TAG_BYTES};
use crate::wire::frame::{self, FlowId, Header, Kind};

/// Datagrams of one size go to the kernel in one call, which is worth this much padding.
const MAX_PADDING_BYTES: usize = 200;

#[derive(Default)]
pub struct Packer {
    /// Until a closed datagram is sealed, the room for its header holds its length.
    buffer: Vec<u8>,
    open_at: u32,
    closed: u32,
}

impl Packer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    #[inline]
    pub fn packed_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The number of the datagram that took the last frame.
    #[inline]
    pub fn datagram_index(&self) -> u32 {
        self.closed
    }

    /// Whether the open datagram can take a frame with a body of this length.
    #[inline]
    pub fn has_room(&self, body_bytes: usize) -> bool {
        !self.is_empty() && frame::HEADER_BYTES + body_bytes <= self.room()
    }

    /// Makes sure that there is a datagram to seal, if only an empty one.
    #[inline]
    pub fn open(&mut self, outbox: &mut Outbox) {
        if self.is_empty() {
            self.buffer = outbox.buffer();
            self.buffer.extend_from_slice(&[0; HEADER_BYTES]);
        }
    }

    /// Appends a frame whose body is `prefix` and then `body`.
    #[inline(always)]
    pub fn push(&mut self, outbox: &mut Outbox, header: Header, prefix: &[u8], body: &[u8]) {
        self.open(outbox);
        if !self.has_room(prefix.len() + body.len()) {
            self.start_next();
        }
        // In place: copying a header that was just stored field by field stalls the processor.
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&[0; frame::HEADER_BYTES]);
        *Header::mut_from_bytes(&mut self.buffer[start..]).expect("it has a header's size") =
            header;
        if !prefix.is_empty() {
            self.buffer.extend_from_slice(prefix);
        }
        self.buffer.extend_from_slice(body);
    }

    /// Appends any frame but FLOW_DATA.
    pub fn signal(&mut self, outbox: &mut Outbox, kind: Kind, flow: FlowId, body: &[u8]) {
        self.push(outbox, Header::signal(kind, flow, body.len()), &[], body);
    }

    /// Calls `seal` with each datagram's number and bytes, and whether it is the last.
    #[inline]
    pub fn finish(
        &mut self,
        outbox: &mut Outbox,
        route: &Route,
        urgent: bool,
        mut seal: impl FnMut(u32, &mut [u8], bool),
    ) {
        if self.is_empty() {
            return;
        }
        self.close();
        let mut index = 0;
        outbox.push_sealing(route, urgent, std::mem::take(self).buffer, |rest| {
            let length = usize::from(u16::from_ne_bytes([rest[0], rest[1]]));
            let is_last = length == rest.len();
            seal(index, &mut rest[..length], is_last);
            index += 1;
            length
        });
    }

    #[inline]
    fn room(&self) -> usize {
        BASE_DATAGRAM_BYTES - TAG_BYTES - (self.buffer.len() - self.open_at as usize)
    }

    #[inline(never)]
    fn start_next(&mut self) {
        if self.room() <= MAX_PADDING_BYTES {
            self.buffer.resize(self.buffer.len() + self.room(), 0);
        }
        self.close();
        self.closed += 1;
        self.open_at = self.buffer.len() as u32;
        self.buffer.extend_from_slice(&[0; HEADER_BYTES]);
    }

    #[inline]
    fn close(&mut self) {
        self.buffer.extend_from_slice(&[0; TAG_BYTES]);
        let start = self.open_at as usize;
        let length = (self.buffer.len() - start) as u16;
        self.buffer[start..start + 2].copy_from_slice(&length.to_ne_bytes());
    }
}
