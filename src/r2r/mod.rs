//! R2R: units register with a node, which routes requests between them. See `docs/r2r.md`.
//!
//! [`client::Client`] is a ready unit. [`unit::Unit`] and the two halves of `node` do no I/O.

pub mod cipher;
pub mod client;
pub mod drops;
mod exchange;
pub mod login;
mod names;
#[cfg(feature = "hub")]
pub mod node;
pub mod profile;
#[cfg(feature = "hub")]
pub mod roster;
mod secret;
pub mod stream;
pub mod unit;
pub mod wire;

pub use exchange::{Field, Protection, Reading, Refusal, Request, RequestError, Ticket, Token};
pub use names::{Function, NameError, Serial};
pub use profile::{Cipher, Command, Id, Permission, Priority, Reason, Tag, tag};
pub use secret::{Secret, SecretError, SecretFile};
