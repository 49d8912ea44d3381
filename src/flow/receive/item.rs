//! What a flow's receiving end is given, and what it gives back.

use bytes::Bytes;

use crate::flow::Run;
use crate::flow::budget::Memory;
use crate::ledger::Ledger;
use crate::time::Time;
use crate::wire::control::FlowReport;
use crate::wire::frame::{Frame, Header};
use crate::wire::packed::Packed;
use crate::wire::signal::GapReason;

/// A frame, or one message of a FLOW_RUN as if it had come in a frame of its own.
pub struct Piece<'a> {
    pub header: Header,
    pub body: &'a [u8],
    /// For a message of a FLOW_RUN: the frame's body from that message on, and what follows the
    /// message. The flow takes from `rest` those that it hands on with it.
    pub run: &'a [u8],
    pub rest: Packed<'a>,
}

impl<'a> From<Frame<'a>> for Piece<'a> {
    #[inline(always)]
    fn from(Frame { header, body }: Frame<'a>) -> Piece<'a> {
        Piece { header: *header, body, run: &[], rest: Packed::default() }
    }
}

impl<'a> Piece<'a> {
    /// The first message of `run`, or `None` if that is cut short.
    #[inline]
    pub fn of_run(header: Header, run: &'a [u8]) -> Option<Piece<'a>> {
        let mut rest = Packed(run);
        Some(Piece { header, body: rest.next()?, run, rest })
    }
}

/// What a flow hands on. Whatever follows the start of a message, other than its parts, means that
/// the rest will never come.
#[derive(Debug)]
pub enum Item<'a> {
    /// With the sequence of its first message.
    Run(u64, Run<'a>),
    /// More of the message whose start was the last run.
    Part(Bytes),
    Gap {
        count: u32,
        reason: GapReason,
    },
    /// A command that came too late. It has been counted.
    ExpiredCommand {
        origin: Time,
    },
}

pub enum Verdict<'a> {
    Ready(Item<'a>),
    /// Kept for later, or dropped and counted.
    Absorbed,
    /// Not taken: the datagram must go unacknowledged, so that the frame is sent again.
    Deferred,
}

/// What a flow needs of its connection to take a frame.
pub struct Intake<'a> {
    pub now: Time,
    pub connected: bool,
    /// Whether no later datagram has come before this frame's.
    pub is_newest: bool,
    /// The most messages that all the sender's datagrams can have held.
    pub most_messages: u64,
    /// When one of them was last found missing, or left unacknowledged.
    pub last_loss: Time,
    /// The most messages that runs can have held in those that were last found missing.
    pub most_last_lost: u64,
    pub ledger: &'a mut Ledger,
    pub memory: Memory<'a>,
}

/// How a flow stood when it was closed.
pub struct Ending {
    pub last_sequence: u64,
    /// The reliable messages that its sender said it had delivered, and that were not handed on.
    pub missing: u32,
    pub last_report: Option<FlowReport>,
    /// All that it has dropped, and that its sender has said it dropped.
    pub drops: [Option<Box<crate::ledger::Drops>>; 2],
}
