//! The hub's log: a line an event on stderr, as text or as JSON.
//!
//! No flood of events can fill a disk, and no stuck reader can hold up the hub: each place in the
//! code has a limit, a thread of its own does the writing, and whatever is left out is counted.

mod limiter;
mod line;

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::log::{Format, Level, Settings};
use limiter::Limiter;
use line::Line;

const WAITING_LINES: usize = 1024;
/// How long an exit waits for a stderr that takes nothing.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Dropping it writes out what is waiting.
#[must_use = "dropping it ends the log"]
pub struct Log {
    lines: Sender<Option<Line>>,
    finished: Receiver<()>,
}

struct Sink {
    level: LevelFilter,
    lines: Sender<Option<Line>>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    limiter: Mutex<Limiter>,
    unwritten: AtomicU64,
}

pub fn start(settings: Settings) -> std::io::Result<Log> {
    let (lines, waiting) = channel::bounded(WAITING_LINES);
    let (finish, finished) = channel::bounded(0);
    let shared = Arc::<Shared>::default();
    let level = match settings.level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    let sink = Sink { level, lines: lines.clone(), shared: shared.clone() };
    tracing_subscriber::registry().with(sink).try_init().map_err(std::io::Error::other)?;
    std::thread::Builder::new().name("log".into()).spawn(move || {
        write_all(&waiting, &shared, settings.format);
        drop(finish);
    })?;
    Ok(Log { lines, finished })
}

impl Drop for Log {
    fn drop(&mut self) {
        if self.lines.send_timeout(None, FLUSH_TIME).is_ok() {
            _ = self.finished.recv_timeout(FLUSH_TIME);
        }
    }
}

impl Shared {
    fn limiter(&self) -> MutexGuard<'_, Limiter> {
        self.limiter.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S: Subscriber> Layer<S> for Sink {
    /// The libraries' own events are for their developers, unless they warn.
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        let is_ours = metadata.target().starts_with("flowhub");
        metadata.is_event()
            && *metadata.level() <= self.level
            && (is_ours || *metadata.level() <= LevelFilter::WARN)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn on_event(&self, event: &Event, _: Context<S>) {
        // Made before the lock is taken, since formatting a field could itself log.
        let line = Line::from_event(event);
        let admitted = self.shared.limiter().admit(Instant::now(), event.metadata().name(), line);
        if admitted.is_some_and(|line| self.lines.try_send(Some(line)).is_err()) {
            self.shared.unwritten.fetch_add(1, Ordering::Relaxed);
        }
    }
}

fn write_all(waiting: &Receiver<Option<Line>>, shared: &Shared, format: Format) {
    // If stderr fails there is nowhere left to say so.
    let write = |line: Line| _ = std::io::stderr().write_all(&line.render(format));
    loop {
        let received = waiting.recv_timeout(Duration::from_secs(1));
        let is_last = matches!(received, Ok(None) | Err(RecvTimeoutError::Disconnected));
        received.ok().flatten().into_iter().for_each(write);
        let now = Instant::now() + if is_last { limiter::PERIOD } else { Duration::ZERO };
        let summaries = shared.limiter().take_summaries(now);
        summaries.into_iter().for_each(write);
        if let count @ 1.. = shared.unwritten.swap(0, Ordering::Relaxed) {
            write(Line::warning("lines were left out, since stderr was not being read", count));
        }
        if is_last {
            return;
        }
    }
}
