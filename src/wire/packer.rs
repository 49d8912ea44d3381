//! Lays frames out as datagrams in a buffer that is then sealed in place and sent as it is.

use zerocopy::FromBytes;

use super::datagram::{HEADER_BYTES, TAG_BYTES};
use super::frame::{self, FlowId, Header, Kind};
use super::packed::{self, LENGTH_BYTES};
use crate::net::{BASE_DATAGRAM_BYTES, Outbox, Route};

/// Datagrams of one size go to the kernel in one call, which is worth one part in this of padding.
const PADDING_PARTS: usize = 8;

pub struct Packer {
    /// Until a closed datagram is sealed, the room for its header holds its length.
    buffer: Vec<u8>,
    open_at: u32,
    closed: u32,
    /// The largest datagram to make.
    size: u16,
    /// The length of the datagram before the open one.
    previous_bytes: u16,
    /// Where in the open datagram its last frame starts, and how many messages that has.
    last_frame: (u16, u16),
}

impl Default for Packer {
    fn default() -> Packer {
        let size = BASE_DATAGRAM_BYTES as u16;
        Packer {
            buffer: Vec::new(),
            open_at: 0,
            closed: 0,
            size,
            previous_bytes: 0,
            last_frame: (0, 0),
        }
    }
}

impl Packer {
    /// Call it only while the packer is empty.
    #[inline]
    pub fn set_size(&mut self, datagram_bytes: usize) {
        debug_assert!(self.is_empty());
        self.size = datagram_bytes as u16;
    }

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

    /// The longest body that a frame can have.
    #[inline]
    pub fn largest_body(&self) -> usize {
        usize::from(self.size) - HEADER_BYTES - frame::HEADER_BYTES - TAG_BYTES
    }

    /// The same for a frame of whole messages.
    #[inline]
    pub fn largest_whole_body(&self) -> usize {
        self.largest_body().min(frame::MAX_WHOLE_BODY_BYTES)
    }

    /// The longest that the open datagram can still take, or 0.
    #[inline]
    pub fn room_for_body(&self) -> usize {
        if self.is_empty() { 0 } else { self.room().saturating_sub(frame::HEADER_BYTES) }
    }

    /// Whether the open datagram can take a frame with a body of this length.
    #[inline]
    pub fn has_room(&self, body_bytes: usize) -> bool {
        !self.is_empty() && frame::HEADER_BYTES + body_bytes <= self.room()
    }

    /// Starts a datagram with no frames, of at least this length.
    pub fn start_padded(&mut self, outbox: &mut Outbox, datagram_bytes: usize) {
        self.start_datagram(outbox);
        let end = self.open_at as usize + datagram_bytes.saturating_sub(TAG_BYTES);
        self.buffer.resize(end.max(self.buffer.len()), 0);
    }

    /// Appends a frame's header. Its body must follow, by [`extend`](Packer::extend).
    #[inline(always)]
    pub fn start_frame(&mut self, outbox: &mut Outbox, header: Header) {
        if !self.has_room(header.body_bytes()) {
            self.start_datagram(outbox);
        }
        // In place: copying a header that was just stored field by field stalls the processor.
        let start = self.buffer.len();
        self.last_frame = ((start - self.open_at as usize) as u16, 1);
        self.buffer.extend_from_slice(&[0; frame::HEADER_BYTES]);
        *Header::mut_from_bytes(&mut self.buffer[start..]).expect("it has a header's size") =
            header;
    }

    #[inline(always)]
    pub fn extend(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Adds a whole message to the last frame if it follows on from that, and there is room.
    #[inline(always)]
    pub fn try_join(&mut self, header: &Header, message: &[u8]) -> bool {
        let count = self.last_frame.1;
        let joins = count > 0
            && self.last_header().is_followed_by(count, header)
            && LENGTH_BYTES + message.len() <= self.room_in_run();
        if joins {
            self.grow_run(LENGTH_BYTES + message.len(), 1);
            packed::push(&mut self.buffer, message);
        }
        joins
    }

    /// How many bytes of packed messages the last frame can still take.
    #[inline]
    pub fn room_in_run(&self) -> usize {
        let start = self.open_at as usize + usize::from(self.last_frame.0) + frame::HEADER_BYTES;
        let in_frame = (start + frame::MAX_WHOLE_BODY_BYTES).saturating_sub(self.buffer.len());
        self.room().min(in_frame).saturating_sub(if self.last_frame.1 == 1 {
            LENGTH_BYTES
        } else {
            0
        })
    }

    /// Adds packed messages to the last frame, which must be of whole messages and have room.
    #[inline]
    pub fn extend_run(&mut self, packed: &[u8], count: u32) {
        self.grow_run(packed.len(), count);
        self.extend(packed);
    }

    /// Appends any frame but FLOW_DATA.
    pub fn signal(&mut self, outbox: &mut Outbox, kind: Kind, flow: FlowId, body: &[u8]) {
        self.start_frame(outbox, Header::signal(kind, flow, body.len()));
        self.extend(body);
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
        (self.open_at, self.closed, self.previous_bytes) = (0, 0, 0);
        let mut index = 0;
        outbox.push_sealing(route, urgent, std::mem::take(&mut self.buffer), |rest| {
            let length = usize::from(u16::from_ne_bytes([rest[0], rest[1]]));
            let is_last = length == rest.len();
            seal(index, &mut rest[..length], is_last);
            index += 1;
            length
        });
    }

    #[inline(always)]
    fn last_header(&mut self) -> &mut Header {
        let start = self.open_at as usize + usize::from(self.last_frame.0);
        Header::mut_from_prefix(&mut self.buffer[start..]).expect("a frame starts there").0
    }

    /// A FLOW_DATA becomes a FLOW_RUN, in which its message has a length too.
    #[inline]
    fn grow_run(&mut self, mut bytes: usize, count: u32) {
        if self.last_frame.1 == 1 {
            let length = self.last_header().body_bytes();
            self.buffer.extend_from_slice(&(length as u16).to_be_bytes());
            let body = self.buffer.len() - LENGTH_BYTES - length;
            self.buffer[body..].rotate_right(LENGTH_BYTES);
            bytes += LENGTH_BYTES;
        }
        self.last_header().grow_run(bytes);
        self.last_frame.1 += count as u16;
    }

    #[inline]
    fn open_bytes(&self) -> usize {
        self.buffer.len() - self.open_at as usize + TAG_BYTES
    }

    #[inline]
    fn room(&self) -> usize {
        usize::from(self.size).saturating_sub(self.open_bytes())
    }

    #[inline]
    fn start_datagram(&mut self, outbox: &mut Outbox) {
        if self.is_empty() {
            self.buffer = outbox.buffer();
        } else {
            self.close_in_run();
        }
        self.buffer.extend_from_slice(&[0; HEADER_BYTES]);
    }

    #[inline(never)]
    fn close_in_run(&mut self) {
        let previous = usize::from(self.previous_bytes);
        let padding = previous.saturating_sub(self.open_bytes());
        if padding <= previous / PADDING_PARTS {
            self.buffer.resize(self.buffer.len() + padding, 0);
        }
        self.previous_bytes = self.open_bytes() as u16;
        self.close();
        (self.open_at, self.closed) = (self.buffer.len() as u32, self.closed + 1);
    }

    #[inline]
    fn close(&mut self) {
        let (start, length) = (self.open_at as usize, self.open_bytes() as u16);
        self.last_frame = (0, 0);
        self.buffer.extend_from_slice(&[0; TAG_BYTES]);
        self.buffer[start..start + 2].copy_from_slice(&length.to_ne_bytes());
    }
}
