//! The simulator: the real hub and real clients on virtual time, from one seed.
//!
//! `FLOWHUB_SEEDS=0..10000 cargo test --release --test sim -- --exact chaos::chaos` runs any range of seeds.

#![cfg(feature = "hub")]

mod apps;
mod chaos;
mod classes;
mod commands;
mod faulty;
mod faulty_client;
mod fleet;
mod fleet_chaos;
mod fleet_gaps;
mod frames;
mod handshakes;
mod hub;
mod link;
mod machines;
mod operations;
mod oracle;
mod overload;
mod policy;
mod raw;
mod recovery;
mod reliable;
mod reports;
mod requests;
mod rules;
mod scale;
mod world;

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
