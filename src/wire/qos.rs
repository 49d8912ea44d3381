//! Quality of service and schemas, as they are asked for and granted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::frame::MAX_MESSAGE_BYTES;

/// The most definition bytes in a [`Schema`].
pub const MAX_SCHEMA_BYTES: usize = 64 << 10;
/// The most messages that a latched flow keeps.
pub const MAX_KEEP_LAST: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    /// Moves a machine: only an operator may publish it, and it changes hands with care.
    Command,
    Telemetry,
    Reliable,
    /// Reliable, and confirmed only once it is on the hub's disk, where it is kept.
    Stored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reliability {
    BestEffort,
    Reliable,
}

/// The order in which a connection sends what is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// For commands alone. It does not wait for the congestion window.
    Urgent,
    High,
    Normal,
    Low,
}

/// What a publisher asks for, and what the hub grants. Start from a class and adjust it:
///
/// ```
/// # use flowhub::Qos;
/// let qos = Qos::telemetry().ttl(std::time::Duration::from_millis(100)).max_rate(50.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Qos {
    pub class: Class,
    pub reliability: Reliability,
    /// How long after its publish call a message may still be delivered.
    #[serde(rename = "ttl_us", default, with = "micros", skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Duration>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_rate_hz: Option<f64>,
    /// How many messages may go back to back in spite of the rate.
    pub burst: u32,
    pub priority: Priority,
    /// The silence after which a subscriber is told.
    #[serde(rename = "deadline_us", default, with = "micros")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    pub max_message_bytes: u32,
    /// Whether a new subscriber first gets the last message.
    #[serde(default)]
    pub latched: bool,
    /// How many of its last messages a latched flow gives a new subscriber.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub keep_last: u32,
    /// How long the grant lasts.
    #[serde(rename = "lifetime_us", default, with = "micros")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifetime: Option<Duration>,
}

impl Qos {
    /// Best-effort and urgent, with a TTL of 200 ms and a deadline of 250 ms.
    pub const fn command() -> Qos {
        Qos {
            class: Class::Command,
            ttl: Some(Duration::from_millis(200)),
            max_rate_hz: Some(2000.0),
            priority: Priority::Urgent,
            deadline: Some(Duration::from_millis(250)),
            max_message_bytes: 64 << 10,
            ..Qos::telemetry()
        }
    }

    /// Best-effort, with a TTL of one second.
    pub const fn telemetry() -> Qos {
        Qos {
            class: Class::Telemetry,
            reliability: Reliability::BestEffort,
            ttl: Some(Duration::from_secs(1)),
            ..Qos::reliable()
        }
    }

    /// In order and exactly once, or with an explicit gap. No TTL.
    pub const fn reliable() -> Qos {
        Qos {
            class: Class::Reliable,
            reliability: Reliability::Reliable,
            ttl: None,
            max_rate_hz: None,
            burst: 256,
            priority: Priority::Normal,
            deadline: None,
            max_message_bytes: MAX_MESSAGE_BYTES as u32,
            latched: false,
            keep_last: 1,
            lifetime: None,
        }
    }

    /// Reliable, and kept on the hub's disk with or without subscribers.
    pub const fn stored() -> Qos {
        Qos { class: Class::Stored, ..Qos::reliable() }
    }

    pub const fn ttl(self, ttl: Duration) -> Qos {
        Qos { ttl: Some(ttl), ..self }
    }

    pub const fn max_rate(self, hertz: f64) -> Qos {
        Qos { max_rate_hz: Some(hertz), ..self }
    }

    pub const fn burst(self, burst: u32) -> Qos {
        Qos { burst, ..self }
    }

    pub const fn priority(self, priority: Priority) -> Qos {
        Qos { priority, ..self }
    }

    pub const fn deadline(self, deadline: Duration) -> Qos {
        Qos { deadline: Some(deadline), ..self }
    }

    pub const fn max_message_bytes(self, max_message_bytes: u32) -> Qos {
        Qos { max_message_bytes, ..self }
    }

    pub const fn latched(self) -> Qos {
        Qos { latched: true, ..self }
    }

    /// Latches the flow, and keeps up to 1,024 messages. Those before the newest may take 4 MiB.
    pub const fn keep_last(self, messages: u32) -> Qos {
        Qos { keep_last: messages, ..self.latched() }
    }

    pub const fn lifetime(self, lifetime: Duration) -> Qos {
        Qos { lifetime: Some(lifetime), ..self }
    }

    #[inline]
    pub fn is_reliable(&self) -> bool {
        self.reliability == Reliability::Reliable
    }

    /// What a stored flow is to its live subscribers, and to peers that do not know the class.
    #[cfg(feature = "hub")]
    pub(crate) fn live(self) -> Qos {
        if self.class == Class::Stored { Qos { class: Class::Reliable, ..self } } else { self }
    }

    /// Whether a publisher may leave out what no subscriber wants. The hub must have a latched
    /// flow's last message, and tells by a commander's messages whether it still drives.
    pub fn follows_demand(&self) -> bool {
        !self.is_reliable() && !self.latched && self.class != Class::Command
    }

    /// Says what makes this impossible to honour, if anything does.
    pub fn check(&self) -> Result<(), &'static str> {
        check_rate_and_ttl(self.max_rate_hz, self.ttl)?;
        if self.burst == 0 {
            Err("the burst must be at least 1")
        } else if self.class == Class::Stored && (self.ttl.is_some() || !self.is_reliable()) {
            Err("a stored flow is reliable, and has no TTL")
        } else if !(1..=MAX_KEEP_LAST).contains(&self.keep_last) {
            Err("a latched flow keeps from 1 to 1,024 messages")
        } else if self.keep_last > 1 && !self.latched {
            Err("only a latched flow keeps its last messages")
        } else if [self.deadline, self.lifetime].into_iter().flatten().any(is_too_short) {
            Err("a deadline or lifetime must be at least 1 ms")
        } else {
            Ok(())
        }
    }
}

/// What a subscriber asks of each flow. Whatever is left out is inherited from the publisher.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Want {
    /// Accept only flows of this class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reliability: Option<Reliability>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rate_hz: Option<f64>,
    #[serde(rename = "ttl_us", with = "micros", skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Duration>,
    /// Accept only flows whose schema has this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    /// Report the best-effort messages that are dropped before they are sent to this subscriber.
    #[doc(hidden)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub report_drops: bool,
}

/// The least that a publisher or a subscriber accepts as its grant.
///
/// ```
/// let minimum = flowhub::Minimum::new().reliable().rate(10.0);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Minimum {
    pub reliable: bool,
    #[serde(rename = "ttl_us", with = "micros")]
    pub ttl: Option<Duration>,
    pub rate_hz: Option<f64>,
    pub message_bytes: Option<u32>,
}

impl Minimum {
    pub fn new() -> Minimum {
        Minimum::default()
    }

    /// Refuses best-effort delivery.
    pub fn reliable(self) -> Minimum {
        Minimum { reliable: true, ..self }
    }

    /// Refuses a shorter TTL.
    pub fn ttl(self, ttl: Duration) -> Minimum {
        Minimum { ttl: Some(ttl), ..self }
    }

    /// Refuses a lower limit on messages a second.
    pub fn rate(self, hertz: f64) -> Minimum {
        Minimum { rate_hz: Some(hertz), ..self }
    }

    /// Refuses a lower limit on a message's size.
    pub fn message_bytes(self, bytes: u32) -> Minimum {
        Minimum { message_bytes: Some(bytes), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        check_rate_and_ttl(self.rate_hz, self.ttl)
    }

    /// Says how the grant for `flow` falls short, if it does.
    pub(crate) fn admit(&self, flow: &str, grant: &Qos) -> Result<(), String> {
        let shortfall = if self.reliable && !grant.is_reliable() {
            "it is best-effort".into()
        } else if let Some((ttl, least)) = grant.ttl.zip(self.ttl).filter(|(it, least)| it < least)
        {
            format!("its TTL is {ttl:?}, not {least:?}")
        } else if let Some((rate, least)) =
            grant.max_rate_hz.zip(self.rate_hz).filter(|(it, least)| it < least)
        {
            format!("its rate is {rate} Hz, not {least}")
        } else if let Some(least) = self.message_bytes.filter(|&it| grant.max_message_bytes < it) {
            format!("its messages have at most {} bytes, not {least}", grant.max_message_bytes)
        } else {
            return Ok(());
        };
        Err(format!("the grant for {flow} is below the minimum: {shortfall}"))
    }
}

impl Want {
    pub fn check(&self) -> Result<(), &'static str> {
        check_rate_and_ttl(self.max_rate_hz, self.ttl)
    }
}

fn check_rate_and_ttl(rate_hz: Option<f64>, ttl: Option<Duration>) -> Result<(), &'static str> {
    if rate_hz.is_some_and(|rate| !(1e-6..=1e9).contains(&rate)) {
        Err("the rate must be between 0.000001 and 1,000,000,000 Hz")
    } else if ttl.is_some_and(is_too_short) {
        Err("the TTL must be at least 1 ms")
    } else {
        Ok(())
    }
}

fn one() -> u32 {
    1
}

fn is_one(count: &u32) -> bool {
    *count == 1
}

fn is_too_short(duration: Duration) -> bool {
    duration < Duration::from_millis(1)
}

/// Describes a flow's payloads. It travels in negotiation only, and the hub never interprets it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Schema {
    /// Such as `geometry_msgs/msg/Twist`.
    pub name: String,
    /// How payloads are encoded, such as `cdr` or `json`.
    pub encoding: String,
    /// The language of `definition`, such as `ros2msg` or `jsonschema`.
    pub definition_encoding: String,
    #[serde(with = "base64_text")]
    pub definition: Vec<u8>,
}

impl Schema {
    pub fn check(&self) -> Result<(), &'static str> {
        let labels = [&self.name, &self.encoding, &self.definition_encoding];
        if self.definition.len() > MAX_SCHEMA_BYTES {
            Err("a schema's definition may have at most 64 KiB")
        } else if labels.iter().any(|label| label.len() > 255) {
            Err("a schema's name and encodings may have at most 255 bytes each")
        } else {
            Ok(())
        }
    }
}

pub(super) mod micros {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(value: &Option<Duration>, to: S) -> Result<S::Ok, S::Error> {
        value.map(|duration| u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
        Ok(Option::deserialize(from)?.map(Duration::from_micros))
    }
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}
