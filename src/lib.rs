//! A hub and client for high-rate robot fleets.
//!
//! ```no_run
//! use flowhub::{Client, Credential, Qos};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect(&Credential::discover()?)?;
//! let subscriber = client.subscribe("/*/odometry")?;
//! let publisher = client.publisher("odometry", Qos::telemetry())?;
//! publisher.publish("x=1.5 y=0.2")?;
//! let message = subscriber.recv()?;
//! println!("{}: {:?}", message.flow.name, message.payload);
//! # Ok(()) }
//! ```
//!
//! The names at this level are the library for applications. The modules are the parts that the
//! hub, the load generator and the simulator are built from, and may change in any release.
//! With default features off, the crate is the client alone.

#[cfg(feature = "hub")]
pub mod admin;
pub mod cache;
#[cfg(feature = "hub")]
pub mod cli;
pub mod client;
#[cfg(feature = "hub")]
pub mod config;
#[cfg(feature = "hub")]
pub mod doctor;
#[cfg(feature = "hub")]
pub mod engine;
pub mod flow;
#[cfg(feature = "hub")]
pub mod hub;
pub mod identity;
pub mod ledger;
pub mod net;
pub mod r2r;
#[cfg(feature = "hub")]
pub mod recording;
#[cfg(feature = "hub")]
pub mod registry;
#[cfg(feature = "hub")]
pub mod server;
pub mod session;
#[cfg(feature = "hub")]
mod spreadsheet;
pub mod time;
pub mod units;
pub mod wire;

pub use client::{
    Client, CommandReceiver, Drive, Error, Event, FlowInfo, Gap, Message, PublicationStatus,
    PublishOptions, Publisher, Received, Request, Service, StopReason, SubscribeOptions,
    Subscriber,
};
pub use flow::FlowState;
pub use identity::{Credential, CredentialError, Role};
pub use ledger::{DropReason, Drops, Ledger};
pub use session::{ConnectionState, LinkReport};
pub use wire::control::{
    CloseCause, CloseReason, FlowClose, FlowWarning, Refusal, RefusalCode, WarningCode,
};
pub use wire::frame::Codec;
pub use wire::hello::Farewell;
pub use wire::qos::{Class, Minimum, Priority, Qos, Reliability, Schema};
pub use wire::signal::GapReason;
