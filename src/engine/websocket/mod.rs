//! The hub's side of the WebSocket route.
//!
//! The `listener` does TLS and the upgrade on a thread of its own, and passes each stream to a
//! shard. A stream then moves to the shard of the connection that it carries, so that a message
//! crosses no more threads than it does by UDP. Each shard keeps its own in [`Streams`].

mod accepted;
mod counters;
mod listener;
mod streams;

use std::net::SocketAddr;

pub use accepted::Accepted;
pub use counters::Counters;
pub use listener::Listener;
pub use streams::Streams;

use crate::websocket::Url;

const MOST_CONNECTIONS: usize = 1_000_000;

/// The `[websocket]` table of the configuration file.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// `None` is off.
    pub listen: Option<SocketAddr>,
    /// What `enroll` writes, where clients call another address than the hub listens on.
    pub url: Option<Url>,
    pub connections: usize,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings { listen: None, url: None, connections: 65_536 }
    }
}

impl Settings {
    /// A problem starts with its key.
    pub fn check(&self) -> Result<(), String> {
        match &self.url {
            Some(_) if self.listen.is_none() => {
                Err("websocket.url leads nowhere; give --websocket or websocket.listen too".into())
            }
            Some(url) if url.is_wildcard() || url.path.contains(',') => {
                Err(format!("websocket.url is {url}; give one address that clients can call"))
            }
            _ if !(1..=MOST_CONNECTIONS).contains(&self.connections) => Err(format!(
                "websocket.connections is {}; make it 1 to {MOST_CONNECTIONS}",
                self.connections
            )),
            _ => Ok(()),
        }
    }
}
