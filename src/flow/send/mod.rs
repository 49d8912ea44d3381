//! The sending end of one hop of a flow.

mod backlog;
mod cursor;
mod outbound;
mod sequencer;
mod tail;
mod unconfirmed;
mod writer;

pub use cursor::{BEST_EFFORT_BYTES, Cursor, Stop};
pub use outbound::Outbound;
pub use sequencer::Progress;
pub use tail::Tail;
pub use unconfirmed::Span;
pub use writer::{Link, SentSpan, Writer};
