//! The body of FLOW_RUN: messages back to back, each after its length.

use crate::time::Time;

pub const LENGTH_BYTES: usize = 2;
/// Messages that are published within one such period may travel with the first one's origin. It is
/// less than a LAN's round trip, by which a client is unsure of the hub's clock anyway.
const ORIGIN_PERIOD_MICROS: i64 = 64;

/// Whether a message of origin `later` may join a run of origin `first`. The periods are fixed, so
/// that joining the same messages again makes them look no older.
#[inline]
pub fn may_share_origin(first: Time, later: Time) -> bool {
    let period = |time: Time| time.micros().div_euclid(ORIGIN_PERIOD_MICROS);
    first <= later && period(first) == period(later)
}

/// Appends a message, which must be shorter than 64 KiB.
#[inline(always)]
pub fn push(packed: &mut Vec<u8>, message: &[u8]) {
    packed.reserve(LENGTH_BYTES + message.len());
    packed.extend_from_slice(&(message.len() as u16).to_be_bytes());
    packed.extend_from_slice(message);
}

/// Gives each message. One that is cut short stays in the bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Packed<'a>(pub &'a [u8]);

impl<'a> Packed<'a> {
    /// Takes messages off the front for as long as `takes` accepts their lengths. Gives them, and
    /// how many they are.
    #[inline(always)]
    pub fn split_while(&mut self, mut takes: impl FnMut(usize) -> bool) -> (&'a [u8], u32) {
        let (all, mut ahead, mut count) = (self.0, *self, 0);
        while ahead.next().is_some_and(|message| takes(message.len())) {
            (*self, count) = (ahead, count + 1);
        }
        (&all[..all.len() - self.0.len()], count)
    }
}

impl<'a> Iterator for Packed<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (message, rest) = rest.split_at_checked(u16::from_be_bytes(*length).into())?;
        self.0 = rest;
        Some(message)
    }
}
