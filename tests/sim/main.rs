//! The tests that run on the simulator, which `lib.rs` holds.
//!
//! `FLOWHUB_SEEDS=0..10000 cargo test --release --test sim -- --exact chaos::chaos` runs any range of seeds.

#![cfg(feature = "hub")]

mod acks;
mod call_bodies;
mod chaos;
mod classes;
mod commands;
mod demand;
mod faulty;
mod faulty_client;
mod fleet;
mod fleet_chaos;
mod fleet_gaps;
mod frames;
mod groups;
mod handshakes;
mod links;
mod load;
mod long_calls;
mod machines;
mod operations;
mod overload;
mod paths;
mod policy;
mod recovery;
mod reliable;
mod reports;
mod requests;
mod rules;
mod runs;
mod scale;
mod sessions;
mod sizes;
mod stored;

use flowhub_sim::*;
