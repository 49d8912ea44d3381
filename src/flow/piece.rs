//! What a sending flow gives its connection to frame.

use crate::time::Time;
use crate::wire::frame::{FRAGMENT_BYTES, Fragment, MAX_BODY_BYTES};
use crate::wire::signal::Skip;

/// When a message was published, and when it reached this endpoint. Both are on the local clock.
#[derive(Clone, Copy)]
pub struct Times {
    pub origin: Time,
    pub arrived: Time,
}

pub struct Piece<'a> {
    pub sequence: u64,
    /// On the local clock.
    pub origin: Time,
    /// When its message reached this endpoint. Set for the one piece that counts it as sent.
    pub arrived: Option<Time>,
    pub body: Body<'a>,
    /// For reliable data, what to report back as acknowledged or lost.
    pub span: Option<Span>,
}

pub enum Body<'a> {
    Whole(&'a [u8]),
    Fragment(Fragment, &'a [u8]),
    Skip(Skip),
}

impl<'a> Body<'a> {
    /// The part of `message` that starts at `offset`, and where the next starts if there is one.
    #[inline]
    pub(super) fn part_of(message: &'a [u8], offset: u32) -> (Body<'a>, Option<u32>) {
        if message.len() <= MAX_BODY_BYTES {
            return (Body::Whole(message), None);
        }
        let end = message.len().min(offset as usize + FRAGMENT_BYTES);
        let fragment =
            Fragment { message_bytes: (message.len() as u32).into(), offset: offset.into() };
        let body = Body::Fragment(fragment, &message[offset as usize..end]);
        (body, (end < message.len()).then_some(end as u32))
    }
}

/// A run of entries in a reliable log, or one fragment of one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) position: u64,
    pub(super) count: u32,
    pub(super) offset: u32,
}

impl Span {
    /// Takes in `next` if it follows directly, so that a datagram of messages needs one record.
    #[inline]
    pub fn absorb(&mut self, next: Span) -> bool {
        let follows = self.position + u64::from(self.count) == next.position
            && self.offset == 0
            && next.offset == 0;
        if follows {
            self.count += next.count;
        }
        follows
    }
}
