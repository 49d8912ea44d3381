//! Positions: numbers that a publisher gives its reliable messages, and that no reconnect changes.

use serde::{Deserialize, Serialize};

/// With the highest sequence added, a position still fits its type.
const MAX_POSITION: u64 = 1 << 62;

/// Where one hop of a flow starts. Each sequence of the hop takes one position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// Tells the publication from any other of its name.
    pub stream: u64,
    /// That of the hop's sequence 1.
    pub position: u64,
    /// A subscriber may have had the messages before this position on an earlier flow.
    #[serde(default)]
    pub fresh_from: u64,
}

impl Start {
    pub fn is_valid(&self) -> bool {
        (1..=MAX_POSITION).contains(&self.position) && self.fresh_from <= MAX_POSITION
    }

    /// How many of the hop's first positions may be repeats.
    pub fn repeats(&self) -> u64 {
        self.fresh_from.saturating_sub(self.position)
    }
}

/// Asks whether subscribers have taken these positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReceiptRequest {
    pub from: u64,
    pub through: u64,
    /// To a hub: how many subscribers an earlier flow was waiting for. Any that it lacks have missed.
    #[serde(default)]
    pub at_least: u32,
}

/// How far one subscriber's application has read a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taken {
    /// The first position that it was given.
    pub from: u64,
    pub through: u64,
    /// The last position that it has missed, or 0.
    #[serde(default)]
    pub missed: u64,
}

/// How many of a flow's subscribers stand where, on the request that ended at `through`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Receipt {
    pub through: u64,
    pub taken: u32,
    pub waiting: u32,
    /// Those of them all whose connections are silent or have ended.
    pub away: u32,
    pub missed: u32,
}

impl Receipt {
    /// How many subscribers it speaks for.
    pub fn subscribers(&self) -> u32 {
        self.taken.saturating_add(self.waiting).saturating_add(self.missed).max(self.away)
    }

    pub fn add(&mut self, other: Receipt) {
        self.taken = self.taken.saturating_add(other.taken);
        self.waiting = self.waiting.saturating_add(other.waiting);
        self.away = self.away.saturating_add(other.away);
        self.missed = self.missed.saturating_add(other.missed);
    }
}

impl Taken {
    /// `None` while it has more to take. One that joined too late to have it all counts for nothing.
    pub fn answer(&self, request: ReceiptRequest) -> Option<Receipt> {
        let has_missed = self.missed >= request.from.max(1);
        let taken = u32::from(!has_missed && self.from <= request.from);
        (self.through >= request.through).then(|| Receipt {
            taken,
            missed: has_missed.into(),
            ..Receipt::default()
        })
    }
}
