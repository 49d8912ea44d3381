//! The run: consecutive messages of one flow, which are checked, looked up and forwarded together.

use super::{Payload, cost};
use crate::time::Time;
use crate::wire::frame::Header;
use crate::wire::packed::{LENGTH_BYTES, Packed};

/// One moment on the local clock and on the hub's, by which origins are made local.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    pub now: Time,
    pub hub_now: Time,
}

impl Clocks {
    /// It errs towards the past.
    #[inline]
    pub fn origin(&self, header: &Header) -> Time {
        let origin = header.origin(self.hub_now);
        self.now.plus_nanos(origin.nanos().saturating_sub(self.hub_now.nanos()))
    }
}

/// Its bytes are one message, the start of one, or several that are [`Packed`].
#[derive(Clone, Debug)]
pub struct Run<'a> {
    pub head: RunHead,
    pub bytes: Payload<'a>,
}

/// What a run is, apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub struct RunHead {
    /// That of its first message, which the others share.
    pub origin: Time,
    pub count: u32,
    /// The summed [`cost`] of its messages.
    pub cost: u32,
}

/// The messages of a run.
#[derive(Clone, Copy)]
pub struct Messages<'a> {
    pub single: Option<&'a [u8]>,
    pub packed: Packed<'a>,
}

/// The summed [`cost`] of so many packed messages.
#[inline]
pub const fn packed_cost(packed: &[u8], count: u32) -> u64 {
    packed.len() as u64 + count as u64 * (cost(0) - LENGTH_BYTES as u64)
}

impl<'a> Run<'a> {
    #[inline]
    pub fn of_packed(origin: Time, packed: &'a [u8], count: u32) -> Run<'a> {
        let head = RunHead { origin, count, cost: packed_cost(packed, count) as u32 };
        let bytes = if count == 1 { &packed[LENGTH_BYTES..] } else { packed };
        Run { head, bytes: Payload::Borrowed(bytes) }
    }

    #[inline]
    pub fn of_one(origin: Time, message: Payload<'a>) -> Run<'a> {
        Run::start_of(origin, message.len(), message)
    }

    /// The other parts follow by themselves.
    #[inline]
    pub fn start_of(origin: Time, message_bytes: usize, part: Payload<'a>) -> Run<'a> {
        Run { head: RunHead { origin, count: 1, cost: cost(message_bytes) as u32 }, bytes: part }
    }

    /// The length of its message, if it holds only the start of that.
    #[inline]
    pub fn incomplete(&self) -> Option<u32> {
        let message_bytes = self.head.cost - cost(0) as u32;
        (self.head.count == 1 && self.bytes.len() < message_bytes as usize).then_some(message_bytes)
    }

    #[inline(always)]
    pub fn messages(&self) -> Messages<'_> {
        match self.head.count {
            1 => Messages::one(&self.bytes),
            _ => Messages::packed(&self.bytes),
        }
    }

    /// As [`messages`](Run::messages), for a taker that keeps them and would not copy a large one.
    #[inline(always)]
    pub fn into_payloads(self) -> impl Iterator<Item = Payload<'a>> {
        let (mut single, mut packed) = match self.bytes {
            Payload::Borrowed(bytes) if self.head.count > 1 => (None, Packed(bytes)),
            message => (Some(message), Packed::default()),
        };
        std::iter::from_fn(move || packed.next().map(Payload::Borrowed).or_else(|| single.take()))
    }

    /// Its first `count` messages and the others. Neither part may be empty.
    #[inline]
    pub fn split_at(&self, count: u32) -> [Run<'_>; 2] {
        let (mut rest, mut lengths) = (Packed(&self.bytes), 0..count);
        let (front, _) = rest.split_while(|_| lengths.next().is_some());
        let origin = self.head.origin;
        [
            Run::of_packed(origin, front, count),
            Run::of_packed(origin, rest.0, self.head.count - count),
        ]
    }
}

impl<'a> Messages<'a> {
    #[inline(always)]
    pub fn one(message: &'a [u8]) -> Messages<'a> {
        Messages { single: Some(message), packed: Packed::default() }
    }

    #[inline(always)]
    pub fn packed(bytes: &'a [u8]) -> Messages<'a> {
        Messages { single: None, packed: Packed(bytes) }
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.single.take().or_else(|| self.packed.next())
    }
}
