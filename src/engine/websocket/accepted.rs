//! A stream at the hub, and the limits that it must keep to.
//!
//! Anyone can open a stream. The hub sends sealed datagrams only where authentic ones have come
//! from, and answers each heartbeat. So what the hub sends shows whether a stream is a client's.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::counters::Ending;
use crate::net::{Path, Transmit};
use crate::time::Time;
use crate::websocket::Stream;
use crate::wire::datagram::{Header, Kind};

/// What a stream may bring before the hub has answered a client on it.
const MAX_UNPROVEN_BYTES: usize = 1 << 20;
/// A client's stream moves once for each connection that it carries.
const MAX_MOVES: u8 = 64;

pub struct Accepted {
    pub stream: Stream,
    pub path: Path,
    /// When the hub last sent a sealed datagram on it, or else when it was opened.
    last_used: Time,
    unproven_bytes: Option<usize>,
    moves: u8,
    _place: OwnedSemaphorePermit,
}

/// What one read brought.
pub struct Reading {
    pub bytes: usize,
    /// The shard that its last sealed datagram named.
    pub shard: Option<usize>,
}

impl Accepted {
    pub fn new(now: Time, stream: Stream, path: Path, place: OwnedSemaphorePermit) -> Accepted {
        Accepted { stream, path, last_used: now, unproven_bytes: Some(0), moves: 0, _place: place }
    }

    pub fn receive(
        &mut self,
        buffer: &mut [u8],
        mut handle: impl FnMut(&[u8]),
    ) -> Result<Reading, Ending> {
        let (mut shard, mut is_malformed) = (None, false);
        let bytes = self.stream.receive(buffer, |_, datagram| {
            match Header::parse(datagram).filter(|_| !is_malformed) {
                Some((Kind::Sealed, header)) => shard = Some(header.connection().shard()),
                Some(_) => {}
                None => return is_malformed = true,
            }
            handle(datagram);
        })?;
        self.unproven_bytes = self.unproven_bytes.map(|so_far| so_far + bytes);
        match self.unproven_bytes {
            _ if is_malformed => Err(Ending::Malformed),
            Some(MAX_UNPROVEN_BYTES..) => Err(Ending::Unused),
            _ => Ok(Reading { bytes, shard }),
        }
    }

    pub fn queue(&mut self, now: Time, run: &Transmit) {
        if Header::connection_of(run.bytes).is_some() {
            (self.last_used, self.unproven_bytes) = (now, None);
        }
        self.stream.queue(now, run);
    }

    pub fn count_move(&mut self) -> Result<(), Ending> {
        self.moves += 1;
        if self.moves <= MAX_MOVES { Ok(()) } else { Err(Ending::Malformed) }
    }

    /// Whether it has been of use, and has been read, within `patience`.
    pub fn check(&self, now: Time, patience: Duration) -> Result<(), Ending> {
        match self.stream.blocked_since() {
            Some(since) if now >= since + patience => Err(Ending::Stalled),
            _ if now >= self.last_used + patience => Err(Ending::Unused),
            _ => Ok(()),
        }
    }
}
