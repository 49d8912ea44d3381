//! The two ends of a flow.

use std::sync::Arc;

use flowhub::client::embed::ProcessBound;
use flowhub::{Batch, Drive, Error, Received, StopReason};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMemoryView, PyString};

use crate::errors::{Failure, Outcome, word};
use crate::values::{Flow, Message, Seconds, gap_record, qos_record, record};
use crate::waiting::{Pending, Waker};

#[pyclass(frozen, module = "flowhub._native")]
pub struct Publisher(pub ProcessBound<Arc<flowhub::Publisher>>);

/// Text goes as UTF-8. Any other buffer is copied first, since its owner could change it.
pub fn with_bytes<T>(payload: &Bound<PyAny>, read: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    if let Ok(bytes) = payload.cast::<PyBytes>() {
        Ok(read(bytes.as_bytes()))
    } else if let Ok(text) = payload.cast::<PyString>() {
        Ok(read(text.to_str()?.as_bytes()))
    } else {
        Ok(read(PyMemoryView::from(payload)?.call_method0("tobytes")?.extract()?))
    }
}

/// For a call that may have to wait. It copies no `bytes`.
fn hold(payload: &Bound<PyAny>) -> PyResult<PyBackedBytes> {
    match payload.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.clone().into()),
        Err(_) => with_bytes(payload, |bytes| PyBytes::new(payload.py(), bytes).into()),
    }
}

fn hold_all(payloads: &Bound<PyAny>) -> PyResult<Vec<PyBackedBytes>> {
    if payloads.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err("expected a list of payloads, not one text"));
    }
    payloads.try_iter()?.map(|payload| hold(&payload?)).collect()
}

#[pymethods]
impl Publisher {
    fn try_publish(&self, payload: &Bound<PyAny>) -> Outcome<bool> {
        let publisher = self.0.get()?;
        match with_bytes(payload, |bytes| publisher.try_publish(bytes))? {
            Err(Error::Full) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }

    fn publish(&self, payload: &Bound<PyAny>) -> Outcome<Pending> {
        let (publisher, bytes) = (self.0.get()?.clone(), hold(payload)?);
        Ok(Pending::done(async move { publisher.publish_async(bytes).await }))
    }

    fn try_publish_many(&self, payloads: &Bound<PyAny>) -> Outcome<usize> {
        Ok(self.0.get()?.try_publish_many(&hold_all(payloads)?)?)
    }

    fn publish_many(&self, payloads: &Bound<PyAny>) -> Outcome<Pending> {
        let (publisher, payloads) = (self.0.get()?.clone(), hold_all(payloads)?);
        Ok(Pending::done(async move { publisher.publish_many_async(&payloads).await }))
    }

    fn flush(&self, timeout: Seconds) -> Outcome<Pending> {
        let publisher = self.0.get()?.clone();
        Ok(Pending::done(async move { publisher.flush_async(timeout.0).await }))
    }

    fn wait_subscribed(&self, timeout: Seconds) -> Outcome<Pending> {
        let publisher = self.0.get()?.clone();
        Ok(Pending::done(async move { publisher.wait_subscribed_async(timeout.0).await }))
    }

    fn wait_delivered(&self, timeout: Seconds) -> Outcome<Pending> {
        let publisher = self.0.get()?.clone();
        Ok(Pending::done(async move { publisher.wait_delivered_async(timeout.0).await }))
    }

    fn status(&self, py: Python) -> Outcome<Py<PyAny>> {
        let status = self.0.get()?.status();
        let grant = status.grant.map(|grant| qos_record(py, &grant)).transpose()?;
        let error = status.error.map(|error| PyErr::from(Failure::from(error)));
        let fields =
            (word(status.state), grant, status.changes, status.subscribed, error, status.away);
        Ok(record(py, "PublisherStatus", fields)?)
    }

    fn close(&self) {
        _ = self.0.get().map(|publisher| publisher.close());
    }
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Subscriber(pub ProcessBound<Arc<flowhub::Subscriber>>);

#[pymethods]
impl Subscriber {
    fn poll_message(&self, py: Python, waker: &Waker) -> Outcome<Option<Message>> {
        Ok(waker.poll(self.0.get()?.recv_async())?.map(|message| Message::new(py, message)))
    }

    fn poll_many(&self, py: Python, most: usize, waker: &Waker) -> Outcome<Option<Vec<Message>>> {
        let mut batch = Batch::new(most);
        let taken = waker.poll(self.0.get()?.recv_many_async(&mut batch))?;
        Ok(taken.map(|()| Message::all_of(py, &batch)))
    }

    fn poll_event(&self, py: Python, waker: &Waker) -> Outcome<Option<Py<PyAny>>> {
        let Some(received) = waker.poll(self.0.get()?.next_async())? else { return Ok(None) };
        Ok(Some(match received {
            Received::Message(message) => Message::new(py, message).into_py_any(py),
            Received::Gap(gap) => gap_record(py, &gap),
            Received::Opened(flow) => record(py, "FlowOpened", (Flow(flow),)),
            Received::Closed(flow, close) => {
                let (reason, cause) = (word(close.reason), close.cause.map(word));
                record(py, "FlowClosed", (Flow(flow), reason, cause, close.message.as_deref()))
            }
            Received::DeadlineMissed(flow) => record(py, "DeadlineMissed", (Flow(flow),)),
            Received::Refused(refusal) => {
                record(py, "FlowRefused", (word(refusal.code), refusal.message))
            }
            _ => return self.poll_event(py, waker),
        }?))
    }

    fn acknowledge(&self, position: Option<u64>) -> Outcome<()> {
        Ok(self.0.get()?.acknowledge_through(position.unwrap_or(u64::MAX))?)
    }

    fn flush(&self, timeout: Seconds) -> Outcome<Pending> {
        let subscriber = self.0.get()?.clone();
        Ok(Pending::done(async move { subscriber.flush_async(timeout.0).await }))
    }

    fn close(&self) {
        _ = self.0.get().map(|subscriber| subscriber.close());
    }
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct CommandReceiver(pub ProcessBound<flowhub::CommandReceiver>);

#[pymethods]
impl CommandReceiver {
    fn poll(&self, py: Python, waker: &Waker) -> Outcome<Option<Py<PyAny>>> {
        let receiver = self.0.get()?;
        let reason = match waker.poll(async { Ok(receiver.recv_async().await) })? {
            None => return Ok(None),
            Some(Drive::Command(message)) => {
                return Ok(Some(Message::new(py, message).into_py_any(py)?));
            }
            Some(Drive::Stop(StopReason::Deadline)) => "deadline",
            Some(Drive::Stop(StopReason::Paused)) => "paused",
            Some(Drive::Stop(StopReason::Closed)) => "closed",
            Some(Drive::Stop(StopReason::TakenOver)) => "taken_over",
            Some(Drive::Stop(StopReason::Held)) => "held",
        };
        Ok(Some(record(py, "Stop", (reason,))?))
    }

    fn check(&self) -> Outcome<()> {
        Ok(self.0.get()?.check()?)
    }

    fn passing_refusal(&self) -> Outcome<Option<String>> {
        Ok(self.0.get()?.passing_refusal().map(|refusal| refusal.message))
    }

    fn close(&self) {
        _ = self.0.get().map(flowhub::CommandReceiver::close);
    }
}
