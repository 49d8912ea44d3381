//! The receiving end of one hop of a flow.

mod checks;
mod clock_doubt;
mod credit;
mod inbound;
mod partial;
mod pending;
mod strays;

pub use inbound::{Ending, Inbound, Intake, Item, Verdict};
