//! Starting threads, and async runtimes on them.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::io::Backend;

#[cfg(target_pointer_width = "64")]
const RING_ENTRIES: u32 = 1024;
/// How long a thread that is ending waits for work on the disk.
const SHUTDOWN_TIME: Duration = Duration::from_millis(500);

/// Dropping it waits for the thread to end.
pub struct Thread(Option<JoinHandle<()>>);

/// A thread that runs tasks. Dropping it tells the thread to stop, and then waits for it.
pub struct TaskThread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
    _thread: Thread,
}

impl Thread {
    /// A hub with a thread missing would be deaf to some clients, so a panic ends the process.
    pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
        let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
                std::process::abort();
            }
        });
        Ok(Thread(Some(thread?)))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl TaskThread {
    /// `body` gets a future that completes when it is to return. The other tasks end with it.
    pub fn spawn(
        name: &str,
        body: impl AsyncFnOnce(oneshot::Receiver<()>) + Send + 'static,
    ) -> io::Result<TaskThread> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let ((_stop, stopped), handle) = (oneshot::channel(), runtime.handle().clone());
        let _thread = Thread::spawn(name, move || {
            runtime.block_on(body(stopped));
            runtime.shutdown_timeout(SHUTDOWN_TIME);
        })?;
        Ok(TaskThread { runtime: handle, _stop, _thread })
    }
}

/// Runs `task` on this thread's runtime. It is boxed, so that all tasks share one copy of tokio's
/// code for them.
pub fn spawn_task(task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(futures_lite::FutureExt::boxed(task));
}

/// Blocks until other threads have completed `future`. The caller may be inside a tokio task, whose
/// budget of polls would not be renewed meanwhile.
pub fn wait_for<T>(future: impl Future<Output = T>) -> T {
    futures_lite::future::block_on(tokio::task::unconstrained(future))
}

/// Runs `body` on tokio-uring or, without io_uring, on plain tokio, and tells it which.
pub(super) fn block_on(backend: Backend, body: impl AsyncFnOnce(Backend)) {
    if backend == Backend::Uring {
        // `tokio_uring::start` would panic where io_uring is refused.
        #[cfg(target_pointer_width = "64")]
        if let Ok(runtime) = tokio_uring::Runtime::new(tokio_uring::builder().entries(RING_ENTRIES))
        {
            return runtime.block_on(body(Backend::Uring));
        }
    }
    let runtime = Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("a thread of the hub needs a runtime");
    tokio::task::LocalSet::new().block_on(&runtime, body(Backend::Portable));
}
