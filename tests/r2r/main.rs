//! R2R end to end: the real node, units and registry, in virtual time and on loopback.

#![cfg(feature = "hub")]

mod alarms;
mod answers;
mod bad_input;
mod clocks;
mod files;
mod operations;
mod parsers;
mod registry;
mod restarts;
mod rules;
mod simulation;
mod sockets;
