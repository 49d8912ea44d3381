//! A hub and client for high-rate robot fleets.

#[cfg(feature = "hub")]
pub mod cli;
#[cfg(feature = "hub")]
pub mod engine;
pub mod flow;
#[cfg(feature = "hub")]
pub mod hub;
pub mod identity;
pub mod ledger;
pub mod net;
#[cfg(feature = "hub")]
pub mod registry;
pub mod session;
pub mod time;
pub mod wire;
