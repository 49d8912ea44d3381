//! The native part of the `flowhub` Python package.
//!
//! Nothing here waits for the hub. A `poll_*` call gives its result, or gives `None` and rings its
//! waker later. Python does the waiting, on a file descriptor, and so releases the GIL and sees
//! signals by itself. A message is taken, and its TTL tested, only while the GIL is held.

mod client;
mod errors;
mod flows;
mod operations;
mod values;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        client::{Client, diagnose},
        flows::{CommandReceiver, Publisher, Subscriber},
        operations::{Call, Request, Service},
        values::{Flow, Message, class_defaults},
        waiting::{EventFd, Pending, Waker, note_fork},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
