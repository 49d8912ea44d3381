//! What the shards count of their streams.

use std::ops::Add;

use serde::{Deserialize, Serialize};

/// All but `open` are totals since the hub started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub open: u64,
    pub datagrams_received: u64,
    pub datagrams_sent: u64,
    /// Those of the sent that never left, because their stream was closed or full.
    pub dropped_packets: u64,
    pub closed: Closed,
}

/// The streams that the hub has closed, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closed {
    pub malformed: u64,
    pub stalled: u64,
    pub unused: u64,
}

/// Why a stream ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer has closed it, or the network has.
    Gone,
    Malformed,
    /// The peer does not read.
    Stalled,
    /// It carries no connection.
    Unused,
}

impl From<std::io::Error> for Ending {
    fn from(error: std::io::Error) -> Ending {
        if error.kind() == std::io::ErrorKind::InvalidData {
            Ending::Malformed
        } else {
            Ending::Gone
        }
    }
}

impl Closed {
    pub fn count(&mut self, ending: Ending) {
        match ending {
            Ending::Gone => {}
            Ending::Malformed => self.malformed += 1,
            Ending::Stalled => self.stalled += 1,
            Ending::Unused => self.unused += 1,
        }
    }

    pub fn by_reason(&self) -> [(&'static str, u64); 3] {
        [("malformed", self.malformed), ("stalled", self.stalled), ("unused", self.unused)]
    }
}

impl Add for Counters {
    type Output = Counters;

    fn add(self, other: Counters) -> Counters {
        Counters {
            open: self.open + other.open,
            datagrams_received: self.datagrams_received + other.datagrams_received,
            datagrams_sent: self.datagrams_sent + other.datagrams_sent,
            dropped_packets: self.dropped_packets + other.dropped_packets,
            closed: Closed {
                malformed: self.closed.malformed + other.closed.malformed,
                stalled: self.closed.stalled + other.closed.stalled,
                unused: self.closed.unused + other.closed.unused,
            },
        }
    }
}
