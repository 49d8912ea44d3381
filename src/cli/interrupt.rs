//! Ctrl-C and its like, for commands that have work to finish before they exit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

/// `timeout` and some supervisors send one signal twice: to the process and to its group.
const ECHO_TIME: Duration = Duration::from_secs(1);

/// Counts the requests to stop, up to two.
#[derive(Clone, Default)]
pub struct Interrupt(Arc<AtomicU8>);

impl Interrupt {
    /// The first signal is a request to stop, and the second is one to hurry. From `grace` after
    /// the second, a signal ends the process at once. With no grace, the second does so itself.
    pub fn watch(grace: Duration) -> std::io::Result<Interrupt> {
        let requests = Arc::new(AtomicU8::new(0));
        let (count, sleeper) = (requests.clone(), std::thread::current());
        let (mut first, mut second) = (None, None);
        on_stop_signal(move |number| {
            match first {
                None => first = Some(Instant::now()),
                Some(first) if first.elapsed() < ECHO_TIME => return,
                Some(_) if second.get_or_insert_with(Instant::now).elapsed() >= grace => {
                    std::process::exit(128 + number)
                }
                Some(_) => {}
            }
            count.store(1 + u8::from(second.is_some()), Ordering::Relaxed);
            sleeper.unpark();
        })?;
        Ok(Interrupt(requests))
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 0
    }

    pub fn is_repeated(&self) -> bool {
        self.0.load(Ordering::Relaxed) > 1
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

/// Calls `handle` on a thread of its own, with the number of each signal that asks for a stop.
pub fn on_stop_signal(handle: impl FnMut(i32) + Send + 'static) -> std::io::Result<()> {
    let optional = [SIGHUP, SIGQUIT].into_iter().filter(|&number| !is_ignored(number));
    // Once caught, a limit on file sizes is a failed write and not the end of the process.
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(optional))?;
    std::thread::spawn(move || signals.forever().filter(|&it| it != SIGXFSZ).for_each(handle));
    Ok(())
}

/// Whether the process was started with this signal ignored, as `nohup` does with SIGHUP.
fn is_ignored(number: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (number - 1) & 1 == 1)
}
