//! `flowhub record` and `flowhub replay`, and the MCAP reader under them.

mod access;
mod endings;
mod files;
#[path = "../support/process.rs"]
mod process;
mod reader;
mod record;
#[path = "../support/relay.rs"]
mod relay;
mod replay;
mod round_trip;
