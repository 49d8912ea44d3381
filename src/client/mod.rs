//! The client library. Each call that waits has a blocking form, and an `_async` form that works
//! on any executor. A thread of the client's own keeps the connection up and restores it.

mod alarm;
mod batch;
mod body;
mod call;
mod connection;
pub mod core;
mod diagnosis;
mod driver;
pub mod embed;
mod error;
mod lookup;
mod new_key;
mod operations;
mod outbox;
mod owner;
mod publisher;
pub mod socket;
mod sockets;
mod subscriber;
pub mod tunnel;
mod types;

pub use self::core::PublicationStatus;
pub use batch::{Batch, RunView};
pub use body::Body;
pub use call::{Call, CallUpdate};
pub use connection::Client;
pub use diagnosis::{Diagnosis, PathMeasurement, diagnose};
pub use error::Error;
pub use operations::{CallerWatch, Request, Service};
pub use publisher::Publisher;
pub use socket::SendFailures;
pub use subscriber::{CommandReceiver, Subscriber};
pub use types::{
    Drive, Event, FlowInfo, Gap, Message, MessageView, PublishOptions, Received, Selector, Since,
    StopReason, SubscribeOptions,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/clients.md")]
#[doc = include_str!("../../docs/stored.md")]
struct Guide;
