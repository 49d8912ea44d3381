//! Serving Operations. Parameters and results cross as JSON text in a `str`, or as `bytes`.

use std::sync::{Mutex, PoisonError};

use flowhub::Body;
use flowhub::client::embed::ProcessBound;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::errors::{Failure, Outcome};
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

    /// False if it had been answered already.
    fn reply(&self, result: &Bound<PyAny>) -> Outcome<bool> {
        let result = read_body(result)?;
        Ok(self.take()?.map(|request| request.reply_with(result)).transpose()?.is_some())
    }

    fn fail(&self, why: &Bound<PyString>) -> Outcome<bool> {
        Ok(self.take()?.map(|request| request.fail(why.to_string_lossy())).is_some())
    }
}
