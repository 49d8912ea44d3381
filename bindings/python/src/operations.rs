//! Serving Operations. Parameters and results cross as JSON text.

use std::sync::{Mutex, PoisonError};

use flowhub::client::embed::ProcessBound;

use pyo3::prelude::*;
use serde_json::Value;

use crate::errors::{Failure, Outcome};
use crate::waiting::Waker;

pub fn parse_json(text: &str) -> Outcome<Value> {
    serde_json::from_str(text).map_err(|error| Failure::invalid(format!("not valid JSON: {error}")))
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Service(pub ProcessBound<flowhub::Service>);

#[pymethods]
impl Service {
    fn poll(&self, waker: &Waker) -> Outcome<Option<Request>> {
        Ok(waker.poll(self.0.get()?.recv_async())?.map(|request| Request {
            operation: request.operation.to_string(),
            caller: request.caller.to_string(),
            params: request.params.to_string(),

            unanswered: ProcessBound::new(Mutex::new(Some(request))),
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
    params: String,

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
    fn reply(&self, result: &str) -> Outcome<bool> {
        let result = parse_json(result)?;
        Ok(self.take()?.map(|request| request.reply(result)).transpose()?.is_some())
    }

    fn fail(&self, why: &Bound<pyo3::types::PyString>) -> Outcome<bool> {
        Ok(self.take()?.map(|request| request.fail(why.to_string_lossy())).is_some())
    }
}
