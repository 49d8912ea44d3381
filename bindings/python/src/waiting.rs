//! How Python learns that a call is worth trying again.

use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flowhub::Error;
use flowhub::client::embed::{self, ProcessBound, poll_once};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::errors::Outcome;

#[pyclass(frozen, module = "flowhub._native")]
pub struct EventFd(Arc<embed::EventFd>);

#[pyclass(frozen, module = "flowhub._native")]
pub struct Waker(std::task::Waker);

#[pymethods]
impl EventFd {
    #[new]
    fn new() -> PyResult<EventFd> {
        Ok(EventFd(embed::EventFd::new()?))
    }

    fn fileno(&self) -> i32 {
        self.0.as_fd().as_raw_fd()
    }

    fn waker(&self, token: u64) -> Waker {
        Waker(self.0.waker(token))
    }

    fn take(&self) -> Vec<u64> {
        self.0.take().into_iter().collect()
    }
}

impl Waker {
    #[inline]
    pub fn poll<T>(&self, future: impl Future<Output = Result<T, Error>>) -> Outcome<Option<T>> {
        Ok(poll_once(&self.0, future).transpose()?)
    }
}

type Work = Pin<Box<dyn Future<Output = Outcome<Py<PyAny>>> + Send>>;

/// A call that keeps state between tries. Its result is never `None`.
#[pyclass(frozen, module = "flowhub._native")]
pub struct Pending(ProcessBound<Mutex<Option<Work>>>);

impl Pending {
    pub fn new<T: for<'py> IntoPyObject<'py>>(
        future: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Pending {
        let work = async {
            let value = future.await?;
            Ok(Python::attach(|py| value.into_py_any(py))?)
        };
        Pending(ProcessBound::new(Mutex::new(Some(Box::pin(work)))))
    }

    /// For a call with no result, which gives `True`.
    pub fn done(future: impl Future<Output = Result<(), Error>> + Send + 'static) -> Pending {
        Pending::new(async { future.await.map(|()| true) })
    }

    fn work(&self) -> Result<MutexGuard<'_, Option<Work>>, Error> {
        Ok(self.0.get()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[pymethods]
impl Pending {
    fn poll(&self, waker: &Waker) -> Outcome<Option<Py<PyAny>>> {
        // Out of its lock meanwhile, since making the result can run any Python code.
        let mut work = self.work()?.take().ok_or(Error::Closed)?;
        let result = poll_once(&waker.0, &mut work);
        if result.is_none() {
            *self.work()? = Some(work);
        }
        result.transpose()
    }

    /// Undoes the call now. A traceback may keep the object itself for long.
    fn cancel(&self) {
        drop(self.work().map(|mut work| work.take()));
    }
}

#[pyfunction]
pub fn note_fork() {
    embed::note_fork();
}
