//! Datagrams over WebSocket, for the hub and the client alike. Each is one binary message.
//!
//! A [`Stream`] is a connection whose HTTP upgrade is done. What its socket has no room for waits
//! in a `lane`, and `layers` takes TLS off what it reads.

mod lane;
mod layers;
mod stream;
mod url;

pub use stream::{READ_BYTES, Stream};
pub use tungstenite::protocol::Role;
pub use url::{Url, UrlError};

/// For TLS at both ends.
#[allow(
    deprecated,
    reason = "rustls prefers aws-lc, which would be a second library of C to build"
)]
pub fn crypto() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// The longest head of an HTTP request or response that either end reads before the upgrade.
pub const MAX_HEAD_BYTES: usize = 16 << 10;
/// For TCP, a proxy, TLS and the upgrade together.
pub const OPENING_TIME: std::time::Duration = std::time::Duration::from_secs(10);
