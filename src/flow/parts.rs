//! A message in a log, which may still be coming in parts.

use std::ops::Range;

use bytes::Bytes;

use crate::wire::signal::GapReason;

/// A message that is passed on as it comes.
#[derive(Clone)]
pub struct Parts {
    message_bytes: u32,
    /// Each with the offset at which it ends.
    parts: Vec<(u32, Bytes)>,
    pub(super) abandoned: Option<GapReason>,
}

/// What stands at an index.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    Whole(&'a [u8]),
    Parts(&'a Parts),
    /// A message of this length, whose bytes were not kept for a receiver that fell behind.
    Forgotten(u32),
    Gap(u32, GapReason),
}

impl Parts {
    pub(super) fn new(message_bytes: u32, start: Bytes) -> Parts {
        Parts { message_bytes, parts: vec![(start.len() as u32, start)], abandoned: None }
    }

    pub(super) fn push(&mut self, part: Bytes) {
        self.parts.push((self.filled_bytes() + part.len() as u32, part));
    }

    /// Whether more of it is to come.
    pub(super) fn is_open(&self) -> bool {
        self.abandoned.is_none() && self.filled_bytes() < self.message_bytes
    }

    fn filled_bytes(&self) -> u32 {
        self.parts.last().map_or(0, |part| part.0)
    }
}

impl<'a> Body<'a> {
    #[inline]
    pub fn message_bytes(&self) -> u32 {
        match self {
            Body::Whole(bytes) => bytes.len() as u32,
            Body::Parts(parts) => parts.message_bytes,
            Body::Forgotten(bytes) => *bytes,
            Body::Gap(..) => 0,
        }
    }

    /// How much of it has come.
    #[inline]
    pub fn filled_bytes(&self) -> u32 {
        if let Body::Parts(parts) = self { parts.filled_bytes() } else { self.message_bytes() }
    }

    /// Why the rest will never come, if it will not.
    #[inline]
    pub fn abandoned(&self) -> Option<GapReason> {
        match self {
            Body::Parts(parts) => parts.abandoned,
            Body::Forgotten(_) => Some(GapReason::TooSlow),
            _ => None,
        }
    }

    /// Gives `write` these bytes, in one slice or more.
    #[inline]
    pub fn read(&self, range: Range<u32>, mut write: impl FnMut(&'a [u8])) {
        match *self {
            Body::Whole(bytes) => write(&bytes[range.start as usize..range.end as usize]),
            Body::Parts(Parts { parts, .. }) => {
                let mut at = range.start;
                for (end, part) in &parts[parts.partition_point(|part| part.0 <= at)..] {
                    let (start, until) = (end - part.len() as u32, range.end.min(*end));
                    write(&part[(at - start) as usize..(until - start) as usize]);
                    at = until;
                    if at == range.end {
                        break;
                    }
                }
            }
            Body::Forgotten(_) | Body::Gap(..) => {}
        }
    }
}
