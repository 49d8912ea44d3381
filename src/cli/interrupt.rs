//! Ctrl-C for commands that have work to finish before they exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use tokio::signal::unix::{SignalKind, signal};

#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// The first SIGINT or SIGTERM is a request to stop. A second ends the process at once.
    pub fn watch() -> std::io::Result<Interrupt> {
        let (runtime, requested) = (super::runtime()?, Arc::new(AtomicBool::new(false)));
        let _context = runtime.enter();
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let (flag, sleeper) = (requested.clone(), std::thread::current());
        std::thread::spawn(move || {
            loop {
                let number = runtime.block_on(async {
                    tokio::select! {
                        _ = terminate.recv() => libc::SIGTERM,
                        _ = interrupt.recv() => libc::SIGINT,
                    }
                });
                if flag.swap(true, Ordering::Relaxed) {
                    std::process::exit(128 + number);
                }
                sleeper.unpark();
                // `timeout` and some supervisors send one signal twice: to the process and its group.
                runtime.block_on(async {
                    let echoes = async {
                        loop {
                            tokio::select! {
                                _ = terminate.recv() => {}
                                _ = interrupt.recv() => {}
                            }
                        }
                    };
                    _ = tokio::time::timeout(std::time::Duration::from_secs(1), echoes).await;
                });
            }
        });
        Ok(Interrupt(requested))
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// For the thread that called [`watch`](Interrupt::watch). A request ends the sleep.
    pub fn sleep_until(&self, due: Instant) {
        while !self.is_requested()
            && let Some(left) = due.checked_duration_since(Instant::now())
        {
            std::thread::park_timeout(left);
        }
    }
}
