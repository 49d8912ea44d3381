//! The receiving end of one hop of a flow.

mod checks;
mod clock_doubt;
mod credit;
mod inbound;
mod item;
mod partial;
mod pending;
mod store;
mod strays;

pub use inbound::Inbound;
pub use item::{Ending, Intake, Item, Piece, Verdict};
