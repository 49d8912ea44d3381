//! Finds the messages in a TCP stream, by the length in each header.

use super::drops::DropReason;
use super::profile::{HEADER_BYTES, Header, MAX_WIRE_BYTES};

/// Holds at most one unfinished message.
#[derive(Default)]
pub struct Deframer {
    partial: Vec<u8>,
    /// What is left of a message that was too large.
    skipped_bytes: usize,
}

impl Deframer {
    /// Takes bytes off `input` until a message is whole. After an error the boundaries are lost,
    /// and the connection must be closed. A message that is too large is cut one byte past the limit.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, DropReason> {
        let skipped_now = self.skipped_bytes.min(input.len());
        (*input, self.skipped_bytes) = (&input[skipped_now..], self.skipped_bytes - skipped_now);
        if !self.fill_to(HEADER_BYTES, input) {
            return Ok(None);
        }
        let length = usize::from(Header::peek(&self.partial)?.length.get());
        if length < HEADER_BYTES {
            return Err(DropReason::Malformed);
        }
        let kept_bytes = length.min(MAX_WIRE_BYTES + 1);
        if !self.fill_to(kept_bytes, input) {
            return Ok(None);
        }
        self.skipped_bytes = length - kept_bytes;
        Ok(Some(std::mem::take(&mut self.partial)))
    }

    pub fn is_mid_message(&self) -> bool {
        !self.partial.is_empty()
    }

    fn fill_to(&mut self, length: usize, input: &mut &[u8]) -> bool {
        let missing = length.saturating_sub(self.partial.len());
        let (taken, rest) = input.split_at(missing.min(input.len()));
        self.partial.extend_from_slice(taken);
        *input = rest;
        taken.len() == missing
    }
}
