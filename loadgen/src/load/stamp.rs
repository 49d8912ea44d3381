//! The start of every payload: when it was due, what kind it is, and whose run it belongs to.

use flowhub::time::Time;

pub const STAMP_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    pub planned: Time,
    pub kind: u16,
    /// Only the low 48 bits. It tells our messages from others on a shared hub.
    pub run: u64,
}

impl Stamp {
    #[inline]
    pub fn write(self, payload: &mut [u8]) {
        payload[..8].copy_from_slice(&self.planned.nanos().to_le_bytes());
        let word = self.run << 16 | u64::from(self.kind);
        payload[8..STAMP_BYTES].copy_from_slice(&word.to_le_bytes());
    }

    #[inline]
    pub fn read(payload: &[u8]) -> Option<Stamp> {
        let (planned, rest) = payload.split_first_chunk()?;
        let word = u64::from_le_bytes(*rest.first_chunk()?);
        let planned = Time::from_nanos(i64::from_le_bytes(*planned));
        Some(Stamp { planned, kind: word as u16, run: word >> 16 })
    }
}
