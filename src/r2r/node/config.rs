//! The node's settings: the `[r2r]` table of the hub's configuration.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

use crate::r2r::profile::{DEFAULT_NODE_NUMBER, DEFAULT_RESEND_LIMIT};
use crate::r2r::unit::TagStore;
use crate::r2r::{Description, Function, Id, Serial, Tag, tag};
use crate::units::duration;

const MAX_MONITORS: usize = 64;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// For UDP and TCP. `None` leaves R2R off.
    pub listen: Option<SocketAddr>,
    pub node_id: u16,
    /// By default `FLOWHUB` and the node id.
    pub serial: Option<Serial>,
    #[serde(deserialize_with = "duration")]
    pub offline_after: Duration,
    #[serde(deserialize_with = "duration")]
    pub key_lifetime: Duration,
    #[serde(deserialize_with = "duration")]
    pub time_sync_every: Duration,
    pub resend_limit: u8,
    #[serde(rename = "monitor")]
    pub monitors: Vec<Monitor>,
    /// Whether there are other nodes to route to and to ask.
    #[serde(skip)]
    pub is_federated: bool,
}

/// A tag that the node retrieves from logged-in units. Limits read its value as decimal text.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Monitor {
    pub tag: Tag,
    #[serde(deserialize_with = "duration")]
    pub every: Duration,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// Only from units that have this function.
    pub function: Option<Function>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("r2r.{0}")]
pub struct ConfigError(String);

impl Default for Config {
    fn default() -> Config {
        Config {
            listen: None,
            node_id: DEFAULT_NODE_NUMBER,
            serial: None,
            offline_after: Duration::from_secs(10),
            key_lifetime: Duration::from_secs(3600),
            time_sync_every: Duration::from_secs(600),
            resend_limit: DEFAULT_RESEND_LIMIT,
            monitors: Vec::new(),
            is_federated: false,
        }
    }
}

impl Config {
    /// Checks every setting, and gives the node's ID.
    pub fn check(&self) -> Result<Id, ConfigError> {
        let periods = [
            ("offline_after", self.offline_after),
            ("key_lifetime", self.key_lifetime),
            ("time_sync_every", self.time_sync_every),
        ];
        let polls = self.monitors.iter().map(|monitor| ("monitor.every", monitor.every));
        for (name, period) in periods.into_iter().chain(polls) {
            if period < Duration::from_millis(100) {
                return Err(ConfigError(format!("{name} is {period:?}; make it 100ms or more")));
            }
        }
        if self.monitors.len() > MAX_MONITORS {
            return Err(ConfigError(format!("monitor has too many entries; keep {MAX_MONITORS}")));
        }
        for Monitor { tag, min, max, .. } in &self.monitors {
            let (min, max) = (min.unwrap_or(f64::MIN), max.unwrap_or(f64::MAX));
            if min.partial_cmp(&max).is_none_or(|order| order.is_gt()) {
                return Err(ConfigError(format!(
                    "monitor of {tag} needs a min no more than its max"
                )));
            }
        }
        Id::of_node(self.node_id).map_err(|error| ConfigError(format!("node_id: {error}")))
    }

    /// The node's own tags. It has every parameter, and no function.
    pub(super) fn parameters(&self, node: Id) -> TagStore {
        let made = || format!("FLOWHUB{:015}", self.node_id).parse().expect("22 characters");
        let description = Description {
            name: format!("node {}", self.node_id),
            maker: "flowhub".into(),
            model: "hub".into(),
            software_version: env!("CARGO_PKG_VERSION").into(),
            functions: Vec::new(),
        };
        let store = TagStore::with_parameters(self.serial.unwrap_or_else(made), &description);
        let mut store = store.expect("the texts are short");
        store.insert(tag::ID, node.0.to_vec().into());
        store.insert(tag::RESEND_LIMIT, self.resend_limit.to_string().into());
        store
    }
}

impl Monitor {
    /// What is wrong with a value, if anything.
    pub(super) fn fault(&self, value: &[u8]) -> Option<String> {
        self.min.or(self.max)?;
        let number = str::from_utf8(value).ok().and_then(|text| text.trim().parse::<f64>().ok());
        match (number.filter(|number| number.is_finite()), self.min, self.max) {
            (None, ..) => Some(format!("{} is not a number", self.tag)),
            (Some(n), Some(min), _) if n < min => Some(format!("{} is {n}, below {min}", self.tag)),
            (Some(n), _, Some(max)) if n > max => Some(format!("{} is {n}, above {max}", self.tag)),
            _ => None,
        }
    }
}
