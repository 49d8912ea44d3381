//! The parts of `flowhub-loadgen`. They may change in any release.
//!
//! A [`scenario`] expands into a [`plan`]. [`load`] plays the plan against a [`target`], which
//! alone knows a protocol, and [`report`] says what came of it.

pub mod capacity;
pub mod cli;
pub mod compare;
pub mod emulator;
pub mod floor;
pub mod links;
pub mod load;
pub mod matrix;
pub mod numbers;
pub mod plan;
pub mod report;
pub mod scenario;
pub mod target;
mod threads;
pub mod thresholds;
