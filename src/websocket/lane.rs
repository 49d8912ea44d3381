//! WebSocket frames that wait in order for room in a socket.

use std::collections::VecDeque;
use std::io;

use bytes::{Buf, BufMut, BytesMut};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use crate::time::Time;

/// Congestion control keeps an honest peer's lane far shorter.
const MAX_BYTES: usize = 2 << 20;
/// What a lane may keep of its memory while it is empty.
pub const KEPT_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct Lane {
    bytes: BytesMut,
    /// When each frame came, and its length.
    frames: VecDeque<(Time, usize)>,
    has_grown: bool,
}

impl Lane {
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Frames a datagram. False if there is no room for it.
    pub fn push(&mut self, now: Time, datagram: &[u8], mask: Option<[u8; 4]>) -> bool {
        let header = FrameHeader { opcode: OpCode::Data(Data::Binary), mask, ..Default::default() };
        self.append(now, |bytes| {
            let formatted = header.format(datagram.len() as u64, &mut bytes.writer());
            formatted.expect("the buffer grows");
            let start = bytes.len();
            bytes.extend_from_slice(datagram);
            if let Some(mask) = mask {
                apply_mask(&mut bytes[start..], mask);
            }
        })
    }

    /// As [`push`](Lane::push), for a whole frame.
    pub fn push_frame(&mut self, now: Time, frame: &[u8]) -> bool {
        self.append(now, |bytes| bytes.extend_from_slice(frame))
    }

    /// Gives `write` the oldest frames that fit in `most_bytes`, or else one, and says how long they are.
    pub fn take(
        &mut self,
        most_bytes: usize,
        write: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        let mut length = 0;
        while let Some(&(_, next)) = self.frames.front()
            && (length == 0 || length + next <= most_bytes)
        {
            length += next;
            self.frames.pop_front();
        }
        if length > 0 {
            write(&self.bytes[..length])?;
            self.advance(length);
        }
        Ok(length)
    }

    /// Drops the frames that came before `oldest`, and says how many.
    pub fn drop_before(&mut self, oldest: Time) -> usize {
        let count = self.frames.partition_point(|&(came, _)| came < oldest);
        let length = self.frames.drain(..count).map(|(_, length)| length).sum();
        self.advance(length);
        count
    }

    /// Gives back what a burst made it grow to.
    pub fn trim(&mut self) {
        if self.has_grown && self.is_empty() {
            *self = Lane::default();
        }
    }

    fn append(&mut self, now: Time, write: impl FnOnce(&mut BytesMut)) -> bool {
        let start = self.bytes.len();
        if start + self.frames.len() * size_of::<(Time, usize)>() >= MAX_BYTES {
            return false;
        }
        write(&mut self.bytes);
        self.frames.push_back((now, self.bytes.len() - start));
        self.has_grown |= self.bytes.len() > KEPT_BYTES;
        true
    }

    /// Clearing starts again at the same place, which is still cached.
    fn advance(&mut self, length: usize) {
        if self.is_empty() { self.bytes.clear() } else { self.bytes.advance(length) }
    }
}

fn apply_mask(payload: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = payload.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}
