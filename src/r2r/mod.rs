//! R2R: units register with a node, which routes requests between them. See `docs/r2r.md`.
//!
//! [`client::Client`] is a ready unit. [`unit::Unit`] is the same logic without sockets or threads.

#![cfg_attr(not(feature = "hub"), allow(dead_code, unused_imports, reason = "the node uses more"))]

#[doc(hidden)]
pub mod cipher;
pub mod client;
#[doc(hidden)]
pub mod drops;
mod exchange;
#[doc(hidden)]
pub mod login;
mod names;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod node;
#[doc(hidden)]
pub mod profile;
#[cfg(feature = "hub")]
#[doc(hidden)]
pub mod roster;
mod secret;
#[doc(hidden)]
pub mod stream;
pub mod unit;
#[doc(hidden)]
pub mod wire;

pub use exchange::{Field, Protection, Reading, Refusal, Request, RequestError, Ticket, Token};
pub use login::Description;
pub use names::{Function, NameError, Serial};
pub use profile::{Cipher, Command, Id, Permission, Priority, Reason, Tag, tag};
pub use secret::{Secret, SecretError, SecretFile};
