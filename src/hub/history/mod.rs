//! The events that a hub remembers, so that an incident can be explained afterwards.

mod repeats;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use repeats::{Repeats, WINDOW};

use super::viewer::Viewer;
use crate::identity::Role;

/// The flow of all events. A reader from whom anything is hidden has its own, under this name.
pub const FLOW: &str = "/hub/events";
/// The `client` of an event that concerns the whole hub.
pub const HUB: &str = "hub";
/// Stands for a name that a scope or an access rule hides from the caller.
pub const HIDDEN: &str = "(hidden)";

/// Of any text that a client may have chosen.
const MAX_TEXT_CHARS: usize = 300;

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Kind {
    Connected,
    Degraded,
    Recovered,
    Disconnected,
    Takeover,
    Hold,
    Release,
    Expired,
    Stop,
    Call,
    Refused,
    FlowClosed,
    /// Retention is about to overtake a named subscription.
    Behind,
    Enrolled,
    Limited,
    Revoked,
    Reload,
    HubStarted,
    HubStopped,
    Lost,
    /// One that only a newer hub knows.
    #[serde(other)]
    #[value(skip)]
    Unknown,
}

/// One event, or the sum of its repeats.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// When it happened or, for a sum, last did.
    pub time: Timestamp,
    pub kind: Kind,
    /// Whom it concerns: a name, a hold's pattern, or [`HUB`].
    pub client: Arc<str>,
    /// Who brought it about, if that is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// A flow or an Operation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Arc<str>>,
    /// One word, for programs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Box<str>>,
    /// For people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Box<str>>,
    pub count: u64,
    /// For a sum: when the first of it happened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// A closed flow's messages from its publisher, and its drops by reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub drops: BTreeMap<String, u64>,
}

/// Unix microseconds, written as RFC 3339. The directory reads no clock, so it gives the time from
/// the event to the present, which is zero or less, and [`Record::dated`] makes that a date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Record {
    pub fn new(kind: Kind, client: impl Into<Arc<str>>) -> Record {
        Record {
            time: Timestamp(0),
            kind,
            client: client.into(),
            by: None,
            role: None,
            name: None,
            reason: None,
            detail: None,
            count: 1,
            since: None,
            received: None,
            drops: BTreeMap::new(),
        }
    }

    pub fn by(self, by: impl Into<Arc<str>>) -> Record {
        Record { by: Some(by.into()).filter(|by| *by != self.client), ..self }
    }

    pub fn on(self, name: &str) -> Record {
        Record { name: Some(shortened(name).into()), ..self }
    }

    /// `reason` is a word, or a variant that is written as one.
    pub fn because(self, reason: impl Serialize) -> Record {
        let word = serde_json::json!(reason);
        Record { reason: word.as_str().map(|it| shortened(it).to_lowercase().into()), ..self }
    }

    pub fn saying(self, detail: impl ToString) -> Record {
        Record { detail: Some(shortened(&detail.to_string()).into()), ..self }
    }

    pub fn ago(self, age: Duration) -> Record {
        Record { time: Timestamp(-crate::time::nanos(age) / 1000), ..self }
    }

    pub fn dated(self, now: Timestamp) -> Record {
        Record { time: Timestamp((now.0 + self.time.0).max(0)), ..self }
    }

    /// Whose share of the history it takes up.
    pub fn owner(&self) -> &Arc<str> {
        self.by.as_ref().unwrap_or(&self.client)
    }

    /// What is left of it for a viewer, if anything.
    pub fn seen_by(mut self, viewer: &Viewer) -> Option<Record> {
        if !viewer.is_restricted() {
            return Some(self);
        }
        let is_seen = match (self.kind, viewer.scope()) {
            (Kind::HubStarted | Kind::HubStopped, _) => true,
            (Kind::Hold | Kind::Release, Some(scope)) => !scope.narrow(&self.client).is_empty(),
            _ => viewer.sees_client(&self.client),
        };
        let is_own = **self.owner() == *viewer.name();
        if self.name.take_if(|name| !is_own && !viewer.sees_flow(name, &[])).is_some() {
            (self.received, self.drops) = Default::default();
        }
        self.by.iter_mut().filter(|by| !viewer.sees_client(by)).for_each(|by| *by = HIDDEN.into());
        // The sentences of the other kinds can name any client or flow.
        use Kind::*;
        let is_plain = matches!(self.kind, Connected | Degraded | Recovered | Disconnected | Stop);
        self.detail.take_if(|_| !is_plain);
        is_seen.then_some(self)
    }
}

fn shortened(text: &str) -> &str {
    text.char_indices().nth(MAX_TEXT_CHARS).map_or(text, |(end, _)| &text[..end])
}

impl std::fmt::Display for Kind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Timestamp {
        let span = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Timestamp(span.as_micros().try_into().unwrap_or(i64::MAX))
    }
}

impl std::fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        // RFC 3339 ends with the year 9999.
        let micros = self.0.clamp(0, 253_402_300_799_000_000) as u64;
        humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_micros(micros))
            .fmt(formatter)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Timestamp, D::Error> {
        let time = humantime::parse_rfc3339(&String::deserialize(from)?);
        time.map(Timestamp::from).map_err(serde::de::Error::custom)
    }
}
