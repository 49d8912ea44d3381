//! A hub and client for high-rate robot fleets.

#[cfg(feature = "hub")]
pub mod engine;
pub mod net;
pub mod time;
