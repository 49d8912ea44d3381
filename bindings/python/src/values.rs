//! Values on their way to and from Python. Most are the dataclasses of `flowhub._types`.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use flowhub::{Class, FlowInfo, Gap, GapReason, Minimum, Qos, Schema, Since};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBytes;
use serde::de::{DeserializeOwned, IntoDeserializer};

use crate::errors::{Failure, word};

/// Builds one of the dataclasses.
pub fn record<'py>(
    py: Python<'py>,
    class: &str,
    fields: impl PyCallArgs<'py>,
) -> PyResult<Py<PyAny>> {
    static TYPES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let types = TYPES.get_or_try_init(py, || py.import("flowhub._types").map(Bound::unbind))?;
    types.call_method1(py, class, fields)
}

/// An enum, given by its name.
pub struct Word<T>(pub T);

impl<T: DeserializeOwned> FromPyObject<'_, '_> for Word<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        T::deserialize(object.extract::<&str>()?.into_deserializer())
            .map(Word)
            .map_err(|error: serde::de::value::Error| Failure::invalid(error).into())
    }
}

/// A time in seconds. Infinity is for ever.
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => {
                Ok(Seconds(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            other => Err(Failure::invalid(format!("{other} is not a time in seconds")).into()),
        }
    }
}

/// "start", "now", a `datetime`, or a `timedelta` before now.
pub fn since_from(given: &Bound<PyAny>) -> PyResult<Since> {
    let seconds = |method| Ok::<_, PyErr>(given.call_method0(method)?.extract::<Seconds>()?.0);
    match given.extract::<&str>() {
        Ok("start") => Ok(Since::Start),
        Ok("now") => Ok(Since::Now),
        Err(_) if given.hasattr("timestamp")? => {
            Ok(Since::Time(UNIX_EPOCH + seconds("timestamp")?))
        }
        Err(_) if given.hasattr("total_seconds")? => {
            let time = SystemTime::now().checked_sub(seconds("total_seconds")?);
            Ok(time.map_or(Since::Start, Since::Time))
        }
        _ => {
            Err(Failure::invalid(r#"since must be "start", "now", a datetime or a timedelta"#)
                .into())
        }
    }
}

/// Read field by field, since a derived conversion would turn each error into a `TypeError`.
pub fn qos_from(qos: &Bound<PyAny>) -> PyResult<Qos> {
    if !qos.hasattr("flow_class")? {
        return Err(PyTypeError::new_err("qos must be a Qos, such as flowhub.Qos.telemetry()"));
    }
    let time = |name| -> PyResult<_> {
        Ok(qos.getattr(name)?.extract::<Option<Seconds>>()?.map(|seconds| seconds.0))
    };
    let mut asked = Qos::reliable();
    asked.class = qos.getattr("flow_class")?.extract::<Word<_>>()?.0;
    asked.reliability = qos.getattr("reliability")?.extract::<Word<_>>()?.0;
    asked.priority = qos.getattr("priority")?.extract::<Word<_>>()?.0;
    (asked.ttl, asked.deadline, asked.lifetime) =
        (time("ttl")?, time("deadline")?, time("lifetime")?);
    asked.max_rate_hz = qos.getattr("max_rate")?.extract()?;
    asked.burst = qos.getattr("burst")?.extract()?;
    asked.max_message_bytes = qos.getattr("max_message_bytes")?.extract()?;
    asked.latched = qos.getattr("latched")?.extract()?;
    asked.keep_last = qos.getattr("keep_last")?.extract()?;
    asked.latched |= asked.keep_last > 1;
    Ok(asked)
}

pub fn minimum_from(given: Option<&Bound<PyAny>>) -> PyResult<Minimum> {
    let mut minimum = Minimum::new();
    let Some(given) = given else { return Ok(minimum) };
    if !given.hasattr("message_bytes")? {
        return Err(PyTypeError::new_err("minimum must be a flowhub.Minimum"));
    }
    minimum.reliable = given.getattr("reliable")?.extract()?;
    minimum.ttl = given.getattr("ttl")?.extract::<Option<Seconds>>()?.map(|seconds| seconds.0);
    minimum.rate_hz = given.getattr("rate")?.extract()?;
    minimum.message_bytes = given.getattr("message_bytes")?.extract()?;
    Ok(minimum)
}

pub fn qos_record(py: Python, qos: &Qos) -> PyResult<Py<PyAny>> {
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
    let fields = (
        word(qos.class),
        word(qos.reliability),
        seconds(qos.ttl),
        qos.max_rate_hz,
        qos.burst,
        word(qos.priority),
        seconds(qos.deadline),
        qos.max_message_bytes,
        qos.latched,
        seconds(qos.lifetime),
        qos.keep_last,
    );
    record(py, "Qos", fields)
}

#[pyfunction]
pub fn class_defaults(py: Python, flow_class: Word<Class>) -> PyResult<Py<PyAny>> {
    let qos = match flow_class.0 {
        Class::Command => Qos::command(),
        Class::Telemetry => Qos::telemetry(),
        Class::Reliable => Qos::reliable(),
        Class::Stored => Qos::stored(),
    };
    qos_record(py, &qos)
}

#[derive(FromPyObject)]
pub struct SchemaFields {
    name: String,
    encoding: String,
    definition_encoding: String,
    definition: PyBackedBytes,
}

impl From<SchemaFields> for Schema {
    fn from(fields: SchemaFields) -> Schema {
        let SchemaFields { name, encoding, definition_encoding, definition } = fields;
        Schema { name, encoding, definition_encoding, definition: definition.to_vec() }
    }
}

pub fn gap_record(py: Python, gap: &Gap) -> PyResult<Py<PyAny>> {
    let reason = match gap.reason {
        GapReason::Expired => "expired",
        GapReason::TooSlow => "too_slow",
        GapReason::Deleted => "deleted",
        _ => "interrupted",
    };
    record(py, "Gap", (Flow(gap.flow.clone()), gap.count, reason))
}

/// A flow as a subscriber was granted it.
#[pyclass(frozen, eq, hash, module = "flowhub")]
#[derive(PartialEq)]
pub struct Flow(pub Arc<FlowInfo>);

impl std::hash::Hash for Flow {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.name.hash(state);
    }
}

#[pymethods]
impl Flow {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    /// The identity that publishes it.
    #[getter]
    fn publisher(&self) -> &str {
        &self.0.publisher
    }

    #[getter]
    fn qos(&self, py: Python) -> PyResult<Py<PyAny>> {
        qos_record(py, &self.0.qos)
    }

    #[getter]
    fn codec(&self) -> String {
        word(self.0.codec)
    }

    #[getter]
    fn schema(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let Some(schema) = &self.0.schema else { return Ok(None) };
        let Schema { name, encoding, definition_encoding, definition } = &**schema;
        record(py, "Schema", (name, encoding, definition_encoding, definition)).map(Some)
    }

    fn __repr__(&self) -> String {
        format!("<Flow {} from {}>", self.0.name, self.0.publisher)
    }
}

/// A message that was within its TTL when Python took it.
#[pyclass(frozen, module = "flowhub")]
pub struct Message {
    #[pyo3(get)]
    payload: Py<PyBytes>,
    /// Counts from 1 on the hop from the hub, and starts again when the flow does.
    #[pyo3(get)]
    sequence: u64,
    /// The most seconds that can have passed between the publish call and the receive call.
    #[pyo3(get)]
    age: f64,
    flow: Arc<FlowInfo>,
    gaps: Vec<Gap>,
}

impl Message {
    #[inline]
    pub fn new(py: Python, message: flowhub::Message) -> Message {
        let flowhub::Message { flow, sequence, age, payload, gaps, .. } = message;
        let payload = PyBytes::new(py, &payload).unbind();
        Message { payload, sequence, age: age.as_secs_f64(), flow, gaps }
    }

    pub fn all_of(py: Python, batch: &flowhub::Batch) -> Vec<Message> {
        let (mut messages, mut gaps) = (Vec::with_capacity(batch.len()), batch.gaps().to_vec());
        batch.iter().for_each(|flowhub::MessageView { flow, sequence, age, payload, .. }| {
            let (payload, gaps) = (PyBytes::new(py, &payload).unbind(), std::mem::take(&mut gaps));
            messages.push(Message {
                payload,
                sequence,
                age: age.as_secs_f64(),
                flow: flow.clone(),
                gaps,
            });
        });
        messages
    }
}

#[pymethods]
impl Message {
    #[getter]
    fn flow(&self) -> Flow {
        Flow(self.flow.clone())
    }

    /// For a message from the store: a number that is the same each time that it is read, and higher
    /// than that of any message stored before it.
    #[getter]
    fn position(&self) -> Option<u64> {
        (self.flow.qos.class == Class::Stored).then_some(self.sequence)
    }

    /// What reliable flows missed since the message before.
    #[getter]
    fn gaps(&self, py: Python) -> PyResult<Vec<Py<PyAny>>> {
        self.gaps.iter().map(|gap| gap_record(py, gap)).collect()
    }

    /// The payload, parsed as JSON.
    fn json<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("json")?.call_method1("loads", (&self.payload,))
    }

    fn __repr__(&self, py: Python) -> String {
        let bytes = self.payload.as_bytes(py).len();
        format!("<Message {} of {}, {bytes} bytes>", self.sequence, self.flow.name)
    }
}
