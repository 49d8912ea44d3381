//! Open calls, and serving Operations. Parameters and results cross as JSON text in a `str`, or as `bytes`.

use std::sync::{Mutex, PoisonError};

use flowhub::client::embed::ProcessBound;
use flowhub::{Body, CallUpdate, CallerWatch};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::errors::{Failure, Outcome, word};
use crate::flows::with_bytes;
use crate::waiting::Waker;

pub fn read_body(body: &Bound<PyAny>) -> Outcome<Body> {
    if !body.is_instance_of::<PyString>() {
        return Ok(with_bytes(body, |bytes| bytes.into())?);
    }
    let parsed = with_bytes(body, |text| serde_json::from_slice(text).map(Body::Json))?;
    parsed.map_err(|error| Failure::invalid(format!("not valid JSON: {error}")))
}

/// A body on its way to Python.
pub struct GivenBody(pub Body);

impl<'py> IntoPyObject<'py> for GivenBody {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = std::convert::Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Self::Error> {
        Ok(match self.0 {
            Body::Json(value) => PyString::new(py, &value.to_string()).into_any(),
            Body::Bytes(bytes) => PyBytes::new(py, &bytes).into_any(),
        })
    }
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Call(pub ProcessBound<flowhub::Call>);

#[pymethods]
impl Call {
    /// Whether it is the result, and that or the report of progress.
    fn poll(&self, waker: &Waker) -> Outcome<Option<(bool, GivenBody)>> {
        Ok(waker.poll(self.0.get()?.next_async())?.map(|update| match update {
            CallUpdate::Progress(progress) => (false, GivenBody(progress.into())),
            CallUpdate::Done(result) => (true, GivenBody(result)),
        }))
    }

    fn close(&self) {
        _ = self.0.get().map(flowhub::Call::cancel);
    }
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Service(pub ProcessBound<flowhub::Service>);

#[pymethods]
impl Service {
    fn poll(&self, py: Python, waker: &Waker) -> Outcome<Option<Request>> {
        Ok(waker.poll(self.0.get()?.recv_async())?.map(|mut request| {
            let params =
                request.bytes.take().map_or(Body::Json(request.params.take()), Body::Bytes);
            let Ok(params) = GivenBody(params).into_pyobject(py);
            Request {
                operation: request.operation.to_string(),
                caller: request.caller.to_string(),
                params: params.unbind(),
                watch: ProcessBound::new(request.watch()),
                unanswered: ProcessBound::new(Mutex::new(Some(request))),
            }
        }))
    }

    fn close(&self) {
        _ = self.0.get().map(flowhub::Service::close);
    }
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Request {
    #[pyo3(get)]
    operation: String,
    #[pyo3(get)]
    caller: String,
    #[pyo3(get)]
    params: Py<PyAny>,
    watch: ProcessBound<CallerWatch>,
    unanswered: ProcessBound<Mutex<Option<flowhub::Request>>>,
}

impl Request {
    fn take(&self) -> Outcome<Option<flowhub::Request>> {
        Ok(self.unanswered.get()?.lock().unwrap_or_else(PoisonError::into_inner).take())
    }
}

#[pymethods]
impl Request {
    fn time_left(&self) -> Outcome<f64> {
        let request = self.unanswered.get()?.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(request.as_ref().map_or(0.0, |request| request.time_left().as_secs_f64()))
    }

    fn caller_state(&self) -> Outcome<String> {
        Ok(word(self.watch.get()?.state()))
    }

    fn poll_ended(&self, waker: &Waker) -> Outcome<Option<String>> {
        let watch = self.watch.get()?;
        waker.poll(async { Ok(word(watch.ended().await)) })
    }

    /// False if it has been answered already.
    fn progress(&self, progress: &Bound<PyAny>) -> Outcome<bool> {
        let Body::Json(progress) = read_body(progress)? else {
            return Err(Failure::invalid("progress is JSON, and cannot be bytes"));
        };
        let request = self.unanswered.get()?.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(request.as_ref().map(|request| request.progress(progress)).transpose()?.is_some())
    }

    /// False if it had been answered already.
    fn reply(&self, result: &Bound<PyAny>) -> Outcome<bool> {
        let result = read_body(result)?;
        Ok(self.take()?.map(|request| request.reply_with(result)).transpose()?.is_some())
    }

    fn fail(&self, why: &Bound<PyString>) -> Outcome<bool> {
        Ok(self.take()?.map(|request| request.fail(why.to_string_lossy())).is_some())
    }
}
