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
//! What these pages show is what applications may rely on, the client of [`r2r`] included. The
//! hidden modules are the parts of the hub, and may change in any release. With default features
//! off, the crate is the two clients alone.

#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod admin;
#[doc(hidden)]
pub mod cache;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod client;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod config;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod doctor;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod flow;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod foxglove;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod hub;
#[doc(hidden)]
pub mod identity;
#[doc(hidden)]
pub mod ledger;
#[doc(hidden)]
pub mod net;
pub mod r2r;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod recording;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod registry;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod session;
#[cfg(feature = "hub")]
mod spreadsheet;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod time;
mod udp;
#[doc(hidden)]
pub mod units;
#[doc(hidden)]
pub mod websocket;
#[doc(hidden)]
pub mod wire;

pub use client::{
    Batch, Body, Call, CallUpdate, CallerWatch, Client, CommandReceiver, Diagnosis, Drive, Error,
    Event, FlowInfo, Gap, Message, MessageView, PathMeasurement, PublicationStatus, PublishOptions,
    Publisher, Received, Request, SendFailures, Service, Since, StopReason, SubscribeOptions,
    Subscriber, diagnose,
};
pub use flow::FlowState;
pub use identity::{Credential, CredentialError, Role};
pub use ledger::{DropReason, Drops, Ledger};
pub use net::{Carrier, Path};
pub use session::{ConnectionState, LinkReport, MtuReading};
pub use wire::calls::{CallerState, ServeMode};
pub use wire::control::{
    CloseCause, CloseReason, FlowClose, FlowWarning, Refusal, RefusalCode, WarningCode,
};
pub use wire::frame::Codec;
pub use wire::hello::Farewell;
pub use wire::originals::Original;
pub use wire::qos::{Class, Minimum, Priority, Qos, Reliability, Schema, Want};
pub use wire::signal::GapReason;
