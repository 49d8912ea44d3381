//! What a relay knows of a reliable subscriber, whose hop may outlive its connection.

use super::pacing::Lag;
use crate::flow::budget::Budget;
use crate::flow::{Cursor, MOST_WINDOW_BYTES, WINDOW_BYTES};
use crate::hub::message::{Attachment, Sharing};
use crate::wire::position::{Receipt, ReceiptRequest, Taken};

/// The hub's memory for queues is pressed at half, and sessions must not bring that about. In
/// sixteenths: absent subscribers keep more while under 4 are in use, and a window each while under
/// 6 are. Those that return borrow while under 7 are.
const PARTS: u64 = 16;
const ABSENT_PARTS: u64 = 4;
const LAST_ABSENT_PARTS: u64 = 6;
const LOAN_PARTS: u64 = 7;

pub fn has_room_for_loans(budget: &Budget) -> bool {
    budget.queued_bytes() <= budget.queued_limit() / PARTS * LOAN_PARTS
}

pub struct Reader {
    pub lag: Lag,
    pub presence: Presence,
    /// `None` unless both it and the publisher know positions. Only then does its hop outlive its
    /// connection.
    pub stream: Option<Stream>,
    /// It has been out of reach and has not caught up, so it may lag as far as an absent one.
    pub is_returning: bool,
    /// The last request that it was sent, and the last that it has said.
    pub asked: ReceiptRequest,
    pub answer: Answer,
    /// For another hub: how many of its subscribers were being waited for on its last link.
    pub at_least: u32,
    pub sharing: Sharing,
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub id: u64,
    /// As in [`Start`](crate::wire::position::Start).
    pub fresh_from: u64,
    /// For a group, through all its members: the first position that it was given, and the last
    /// that it has missed.
    pub first: u64,
    pub missed: u64,
}

pub enum Presence {
    Connected,
    Silent,
    /// Its connection has ended.
    Absent,
    /// It is no subscriber's. It keeps the flow for those that may be on their way back.
    Spare,
    /// It is offered once it has what another hop has kept.
    Borrowing(Box<Attachment>),
}

pub enum Answer {
    None,
    Client(Taken),
    /// Another hub's, for all of its subscribers.
    Hub(Receipt),
}

impl Reader {
    pub fn new(attachment: &Attachment) -> Reader {
        Reader {
            lag: Lag::new(attachment.is_observer, attachment.grant.max_rate_hz),
            presence: Presence::Connected,
            stream: None,
            is_returning: false,
            asked: ReceiptRequest::default(),
            answer: Answer::None,
            at_least: 0,
            sharing: attachment.sharing,
        }
    }

    pub fn has_connection(&self) -> bool {
        matches!(self.presence, Presence::Connected | Presence::Silent)
    }

    pub fn is_borrowing(&self) -> bool {
        matches!(self.presence, Presence::Borrowing(_))
    }

    /// How much of the flow it may keep while it lags, given that it keeps `bytes` now.
    pub fn most_bytes(&self, bytes: u64, budget: &Budget) -> u64 {
        let (queued, part) = (budget.queued_bytes(), budget.queued_limit() / PARTS);
        let (shared, is_short) = match self.has_connection() {
            true => (LOAN_PARTS * part, budget.is_pressed()),
            false => (ABSENT_PARTS * part, queued > LAST_ABSENT_PARTS * part),
        };
        let least = if is_short { 0 } else { WINDOW_BYTES };
        match self.is_returning {
            true => (bytes + shared).saturating_sub(queued).clamp(least, MOST_WINDOW_BYTES),
            false => least,
        }
    }

    /// How many subscribers behind it were still to be accounted for.
    pub fn awaited(&self) -> u32 {
        match self.answer {
            Answer::Hub(receipt) if receipt.waiting > 0 => receipt.subscribers(),
            Answer::Hub(receipt) => receipt.away,
            _ => self.at_least,
        }
    }

    pub fn has_taken(&self, request: ReceiptRequest) -> bool {
        matches!(self.answer, Answer::Client(taken) if taken.through >= request.through)
    }

    /// Where it stands on a request. One that knows no positions counts by what it has acknowledged.
    pub fn receipt(&self, request: ReceiptRequest, cursor: &Cursor) -> Receipt {
        let none = Receipt::default();
        let answer = match &self.answer {
            _ if matches!(self.presence, Presence::Spare) => return none,
            // A recorder or a dashboard that has crashed must not hold up every mission.
            _ if matches!(self.presence, Presence::Absent) && self.lag.is_observer => return none,
            Answer::Hub(receipt) => Some(*receipt).filter(|it| it.through == request.through),
            _ if request.through == 0 => Some(none),
            Answer::Client(taken) => taken.answer(request),
            Answer::None if self.stream.is_some() => None,
            Answer::None => {
                let (from, through) = (cursor.position_of(1), cursor.unconfirmed_from() - 1);
                let has_missed = cursor.drops().own().is_some_and(|it| it.messages() > 0);
                Taken { from, through, missed: if has_missed { through } else { 0 } }
                    .answer(request)
            }
        };
        let receipt = answer.unwrap_or(Receipt { waiting: 1, ..none });
        let is_away = matches!(self.presence, Presence::Silent | Presence::Absent);
        Receipt { away: receipt.away.max(is_away.into()), ..receipt }
    }
}
