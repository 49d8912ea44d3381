//! R2R end to end: the real node, units and registry, in virtual time and on loopback.

#![cfg(feature = "hub")]

mod bad_input;
mod client;
mod files;
mod operations;
mod parsers;
mod raw;
mod registry;
mod rules;
mod simulation;
mod world;
