//! R2R end to end: the real node, units and registry, in virtual time and on loopback.

#![cfg(feature = "hub")]

mod alarms;
mod answers;
mod bad_input;
mod clocks;
mod files;
#[path = "../support/no_uring.rs"]
mod no_uring;
mod operations;
mod parsers;
#[path = "../support/process.rs"]
mod process;
mod raw;
mod registry;
#[path = "../support/relay.rs"]
mod relay;
mod restarts;
mod rules;
mod simulation;
mod sockets;
mod world;
