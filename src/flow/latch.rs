//! The last message of a latched flow.

use bytes::Bytes;

use super::{Payload, Run};
use crate::time::Time;

/// Small messages reuse one buffer, and a large one is never copied.
#[derive(Default)]
pub enum Latch {
    #[default]
    Empty,
    Small(Time, Vec<u8>),
    Large(Time, Bytes),
}

impl Latch {
    /// Keeps the last message of `run`.
    pub fn set(&mut self, run: &Run) {
        let (origin, payload) =
            (run.head.origin, run.clone().into_payloads().last().unwrap_or(Payload::EMPTY));
        *self = match std::mem::take(self) {
            _ if payload.is_large() => Latch::Large(origin, payload.to_bytes()),
            Latch::Small(_, mut buffer) => {
                payload[..].clone_into(&mut buffer);
                Latch::Small(origin, buffer)
            }
            Latch::Empty | Latch::Large(..) => Latch::Small(origin, payload.to_vec()),
        };
    }

    /// With its origin.
    pub fn get(&self) -> Option<(Time, Payload<'_>)> {
        match self {
            Latch::Empty => None,
            Latch::Small(origin, bytes) => Some((*origin, Payload::Borrowed(bytes))),
            Latch::Large(origin, bytes) => Some((*origin, Payload::Shared(bytes.clone()))),
        }
    }
}
