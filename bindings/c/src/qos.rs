//! QoS and schemas as C sees them.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use flowhub::{Class, Minimum, Priority, Qos, Reliability, Schema};

use crate::boundary::{Backing, bytes, optional_text};
use crate::status::{Failure, Outcome};

#[repr(C)]
pub enum flowhub_class {
    FLOWHUB_CLASS_COMMAND = 1,
    FLOWHUB_CLASS_TELEMETRY = 2,
    FLOWHUB_CLASS_RELIABLE = 3,
    FLOWHUB_CLASS_STORED = 4,
}

#[repr(C)]
pub enum flowhub_reliability {
    FLOWHUB_BEST_EFFORT = 1,
    FLOWHUB_RELIABLE = 2,
}

#[repr(C)]
pub enum flowhub_priority {
    /// For commands alone.
    FLOWHUB_PRIORITY_URGENT = 1,
    FLOWHUB_PRIORITY_HIGH = 2,
    FLOWHUB_PRIORITY_NORMAL = 3,
    FLOWHUB_PRIORITY_LOW = 4,
}

/// The numbers that C has for the values of an enum.
pub struct Numbering<T: 'static>(pub &'static str, pub &'static [(u32, T)]);

pub static CLASSES: Numbering<Class> = Numbering(
    "flowhub_class",
    &[
        (flowhub_class::FLOWHUB_CLASS_COMMAND as u32, Class::Command),
        (flowhub_class::FLOWHUB_CLASS_TELEMETRY as u32, Class::Telemetry),
        (flowhub_class::FLOWHUB_CLASS_RELIABLE as u32, Class::Reliable),
        (flowhub_class::FLOWHUB_CLASS_STORED as u32, Class::Stored),
    ],
);
pub static RELIABILITIES: Numbering<Reliability> = Numbering(
    "flowhub_reliability",
    &[
        (flowhub_reliability::FLOWHUB_BEST_EFFORT as u32, Reliability::BestEffort),
        (flowhub_reliability::FLOWHUB_RELIABLE as u32, Reliability::Reliable),
    ],
);
static PRIORITIES: Numbering<Priority> = Numbering(
    "flowhub_priority",
    &[
        (flowhub_priority::FLOWHUB_PRIORITY_URGENT as u32, Priority::Urgent),
        (flowhub_priority::FLOWHUB_PRIORITY_HIGH as u32, Priority::High),
        (flowhub_priority::FLOWHUB_PRIORITY_NORMAL as u32, Priority::Normal),
        (flowhub_priority::FLOWHUB_PRIORITY_LOW as u32, Priority::Low),
    ],
);

impl<T: Copy + PartialEq> Numbering<T> {
    pub fn value(&self, number: u32) -> Outcome<T> {
        let found = self.1.iter().find(|entry| entry.0 == number).map(|entry| entry.1);
        found.ok_or_else(|| Failure::invalid(format!("{number} is not a {}", self.0)))
    }

    fn number(&self, value: T) -> u32 {
        self.1.iter().find(|entry| entry.1 == value).map_or(0, |entry| entry.0)
    }
}

/// What a publisher asks for, and what the hub grants. Start from a `flowhub_qos_*` function and
/// adjust it. A time or rate of 0 means none.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct flowhub_qos {
    /// A `flowhub_class`.
    pub flow_class: u32,
    /// A `flowhub_reliability`.
    pub reliability: u32,
    /// A `flowhub_priority`.
    pub priority: u32,
    /// How many messages may go back to back in spite of the rate.
    pub burst: u32,
    pub max_rate_hz: f64,
    /// How long after its publish call a message may still be delivered.
    pub ttl_us: u64,
    /// The silence after which a subscriber is told.
    pub deadline_us: u64,
    /// How long the grant lasts.
    pub lifetime_us: u64,
    pub max_message_bytes: u32,
    /// Whether a new subscriber first gets the last message.
    pub latched: bool,
    /// How many of its last messages a latched flow keeps. More than 1 latches the flow.
    pub keep_last: u16,
}

/// The least that a publisher or a subscriber accepts as its grant. Zero accepts anything.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct flowhub_minimum {
    pub ttl_us: u64,
    pub rate_hz: f64,
    pub message_bytes: u32,
    pub reliable: bool,
}

impl From<flowhub_minimum> for Minimum {
    fn from(given: flowhub_minimum) -> Minimum {
        let mut minimum = Minimum::new();
        minimum.ttl = optional_time(given.ttl_us);
        minimum.rate_hz = optional_rate(given.rate_hz);
        minimum.message_bytes = Some(given.message_bytes).filter(|&bytes| bytes != 0);
        minimum.reliable = given.reliable;
        minimum
    }
}

pub fn optional_time(micros: u64) -> Option<Duration> {
    (micros != 0).then(|| Duration::from_micros(micros))
}

pub fn optional_rate(hertz: f64) -> Option<f64> {
    (hertz != 0.0).then_some(hertz)
}

impl From<Qos> for flowhub_qos {
    fn from(qos: Qos) -> flowhub_qos {
        let micros = |time: Option<Duration>| time.map_or(0, |time| time.as_micros() as u64);
        flowhub_qos {
            flow_class: CLASSES.number(qos.class),
            reliability: RELIABILITIES.number(qos.reliability),
            priority: PRIORITIES.number(qos.priority),
            burst: qos.burst,
            max_rate_hz: qos.max_rate_hz.unwrap_or(0.0),
            ttl_us: micros(qos.ttl),
            deadline_us: micros(qos.deadline),
            lifetime_us: micros(qos.lifetime),
            max_message_bytes: qos.max_message_bytes,
            latched: qos.latched,
            keep_last: qos.keep_last as u16,
        }
    }
}

impl flowhub_qos {
    pub fn read(self) -> Outcome<Qos> {
        let mut qos = Qos::reliable().burst(self.burst).max_message_bytes(self.max_message_bytes);
        qos.class = CLASSES.value(self.flow_class)?;
        qos.reliability = RELIABILITIES.value(self.reliability)?;
        qos.priority = PRIORITIES.value(self.priority)?;
        qos.max_rate_hz = optional_rate(self.max_rate_hz);
        qos.ttl = optional_time(self.ttl_us);
        qos.deadline = optional_time(self.deadline_us);
        qos.lifetime = optional_time(self.lifetime_us);
        qos.keep_last = self.keep_last.max(1).into();
        qos.latched = self.latched || self.keep_last > 1;
        Ok(qos)
    }
}

/// Best-effort and urgent, with a TTL of 200 ms and a deadline of 250 ms.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_qos_command() -> flowhub_qos {
    Qos::command().into()
}

/// Best-effort, with a TTL of one second.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_qos_telemetry() -> flowhub_qos {
    Qos::telemetry().into()
}

/// In order and exactly once, or with an explicit gap. No TTL.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_qos_reliable() -> flowhub_qos {
    Qos::reliable().into()
}

/// Reliable, and kept on the hub's disk with or without subscribers.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_qos_stored() -> flowhub_qos {
    Qos::stored().into()
}

/// Describes a flow's payloads. The hub never interprets it. A publisher may leave fields NULL.
#[repr(C)]
pub struct flowhub_schema {
    /// Such as "geometry_msgs/msg/Twist".
    pub name: *const c_char,
    /// How payloads are encoded, such as "cdr".
    pub encoding: *const c_char,
    /// The language of the definition, such as "ros2msg".
    pub definition_encoding: *const c_char,
    pub definition: *const c_void,
    pub definition_size: usize,
}

impl flowhub_schema {
    /// The definition stays in `schema`, which must outlive the result.
    pub fn show(schema: &Schema, backing: &mut Backing) -> flowhub_schema {
        flowhub_schema {
            name: backing.text(&schema.name),
            encoding: backing.text(&schema.encoding),
            definition_encoding: backing.text(&schema.definition_encoding),
            definition: schema.definition.as_ptr().cast(),
            definition_size: schema.definition.len(),
        }
    }

    /// # Safety
    /// Each pointer is null or valid.
    pub unsafe fn read(&self) -> Outcome<Schema> {
        let label = |pointer| {
            // SAFETY: the caller's promise.
            unsafe { optional_text(pointer, "a schema's label") }
                .map(|text| text.unwrap_or("").into())
        };
        // SAFETY: the caller's promise.
        let definition = unsafe { bytes(self.definition, self.definition_size, "the definition") }?;
        Ok(Schema {
            name: label(self.name)?,
            encoding: label(self.encoding)?,
            definition_encoding: label(self.definition_encoding)?,
            definition: definition.to_vec(),
        })
    }
}
