//! Plays a plan against any target: join, warm up, measure, and wait for stragglers.
//! It is open-loop: a message is due when the plan says so, whatever became of the last one.

pub mod meter;
pub mod placement;
mod recorder;
mod schedule;
pub mod stamp;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{bail, ensure};
use flowhub::time::Time;
use indicatif::{HumanCount, ProgressBar};

pub use placement::Placement;
pub use recorder::{Counts, Histogram, Recorder, Tally};
pub use schedule::Message;
pub use stamp::STAMP_BYTES;
pub use worker::Results;

use crate::plan::Plan;
use crate::target::{ServerSample, Target};
use meter::{Meter, Reading};
use worker::Worker;

/// Even messages that are never sent must be counted, which takes too long past this.
const MAX_RATE_HZ: f64 = 1e8;
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long deliveries may stand still before the rest is taken for lost. Repairs take longer.
const BEST_EFFORT_TIMEOUT: Duration = Duration::from_millis(500);
const RELIABLE_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_DRAIN: Duration = Duration::from_secs(30);
/// Time for every thread to hear of the start.
const HEAD_START: Duration = Duration::from_millis(30);
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
const DISPLAY_INTERVAL: Duration = Duration::from_millis(250);

/// All that one run measured.
pub struct Outcome {
    pub results: Results,
    /// The server at the start and the end of the measured time, and after the last delivery.
    /// An error says why it could not be read.
    pub server: anyhow::Result<[Sample; 3]>,
    /// Why a client that joined during the run was kept waiting.
    pub obstacle: Option<String>,
}

pub struct Sample {
    pub time: Time,
    pub server: ServerSample,
    /// Only behind a wire.
    pub meter: Option<Reading>,
}

/// The server did not take every client in, which a search for capacity treats as a result.
#[derive(Debug, thiserror::Error)]
#[error("{progress} in {JOIN_TIMEOUT:?}; {reason}")]
pub struct JoinStalled {
    progress: String,
    reason: String,
}

struct Shared {
    run: u64,
    may_spin: bool,
    placement: Placement,
    start: OnceLock<Time>,
    stop: AtomicBool,
    progress: Vec<Mutex<Progress>>,
    /// The last reason that the server gave for keeping a client waiting.
    obstacle: Mutex<Option<String>>,
}

impl Shared {
    fn obstacle(&self) -> MutexGuard<'_, Option<String>> {
        self.obstacle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, Default)]
struct Progress {
    joined: usize,
    unopened: usize,
    counts: Counts,
    has_sent_all: bool,
}

pub fn run(
    plan: &Plan,
    target: &dyn Target,
    placement: &Placement,
    display: &ProgressBar,
) -> anyhow::Result<Outcome> {
    ensure!(
        plan.planned_rate() <= MAX_RATE_HZ,
        "a run sends at most {MAX_RATE_HZ} messages a second; use fewer robots or lower rates"
    );
    placement::make_room_for(plan.clients.len())?;
    let (threads, cpus) = (placement.threads_for(plan), &placement.load_cpus);
    let shared = &Shared {
        run: fastrand::u64(..1 << 48),
        // A link's thread needs the load's CPUs too.
        may_spin: !placement.is_shared() && threads <= cpus.len() && placement.link.is_none(),
        placement: placement.clone(),
        obstacle: Mutex::default(),
        start: OnceLock::new(),
        stop: AtomicBool::new(false),
        progress: (0..threads).map(|_| Mutex::default()).collect(),
    };
    std::thread::scope(|scope| {
        let spawn = |index: usize| {
            scope.spawn(move || {
                let _stop = StopOnDrop(shared);
                flowhub::engine::cpu::confine(&[cpus[index % cpus.len()]])?;
                let clients = Vec::from_iter((index..plan.clients.len()).step_by(threads));
                Worker::new(plan, target, shared, index, &clients)?.run()
            })
        };
        let stop = StopOnDrop(shared);
        let workers = Vec::from_iter((0..threads).map(spawn));
        let server = Coordinator { plan, target, shared, display }.run();
        drop(stop);
        let results = workers.into_iter().map(crate::threads::join);
        let mut results = results.collect::<anyhow::Result<Vec<_>>>()?;
        let mut total = results.swap_remove(0);
        results.iter().for_each(|other| total.add(other));
        Ok(Outcome { results: total, server: server?, obstacle: shared.obstacle().take() })
    })
}

/// Whichever thread ends first, for whatever reason, ends the others.
struct StopOnDrop<'a>(&'a Shared);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop.store(true, Ordering::Relaxed);
    }
}

struct Coordinator<'a> {
    plan: &'a Plan,
    target: &'a dyn Target,
    shared: &'a Shared,
    display: &'a ProgressBar,
}

impl Coordinator<'_> {
    fn run(&self) -> anyhow::Result<anyhow::Result<[Sample; 3]>> {
        self.await_joins()?;
        self.shared.obstacle().take();
        let Placement { wire, server_cpus, quiet_share, ballast, .. } = &self.shared.placement;
        let meter = wire.then(|| Meter::start(server_cpus, *quiet_share)).transpose()?;
        meter.iter().try_for_each(|meter| meter.add_ballast(server_cpus, *ballast))?;
        let start = *self.shared.start.get_or_init(|| Time::now() + HEAD_START);
        let sample = || {
            let server = self.target.sample()?;
            anyhow::Ok(Sample { time: Time::now(), server, meter: meter.as_ref().map(Meter::read) })
        };
        self.watch(start.plus_nanos(self.plan.measured.start), |_| "warming up".into())?;
        let first = sample();
        self.watch(start.plus_nanos(self.plan.measured.end), |counts| {
            format!("{} sent, {} delivered", HumanCount(counts.sent), HumanCount(counts.delivered))
        })?;
        let second = sample();
        self.drain()?;
        Ok((|| Ok([first?, second?, sample()?]))())
    }

    fn await_joins(&self) -> anyhow::Result<()> {
        let wanted = self.plan.clients.iter().filter(|client| !client.joins_late()).count();
        self.display.set_length(wanted as u64);
        self.display.set_message("joining");
        let (mut last, mut changed) = ((0, 0), Time::now());
        loop {
            let Progress { joined, unopened, .. } = self.pause(WATCH_INTERVAL)?;
            self.display.set_position(joined as u64);
            if (joined, unopened) == (wanted, 0) {
                return Ok(());
            } else if std::mem::replace(&mut last, (joined, unopened)) != (joined, unopened) {
                changed = Time::now();
            } else if Time::now() > changed + JOIN_TIMEOUT {
                let progress = match joined < wanted {
                    true => format!("only {joined} of {wanted} clients joined"),
                    false => format!("{unopened} flows never reached their subscribers"),
                };
                let reason = self.shared.obstacle().take();
                let reason = reason.unwrap_or("check the server's load and limits".into());
                bail!(JoinStalled { progress, reason });
            }
        }
    }

    fn watch(&self, end: Time, describe: impl Fn(Counts) -> String) -> anyhow::Result<()> {
        let began = Time::now();
        self.display.set_length(end.since(began).as_millis() as u64);
        while Time::now() < end {
            let progress = self.pause(end.since(Time::now()).min(DISPLAY_INTERVAL))?;
            self.display.set_position(Time::now().since(began).as_millis() as u64);
            self.display.set_message(describe(progress.counts));
        }
        Ok(())
    }

    fn drain(&self) -> anyhow::Result<()> {
        self.display.set_message("waiting for the last messages");
        let has_reliable = self.plan.kinds.iter().any(|kind| kind.qos.is_reliable());
        let delays = self.plan.clients.iter().map(|it| it.link.delay.0 + it.link.jitter.0);
        let timeout = if has_reliable { RELIABLE_TIMEOUT } else { BEST_EFFORT_TIMEOUT };
        let timeout = timeout + 4 * delays.max().unwrap_or_default();
        let emulated = self.shared.placement.link.as_ref().map(|link| link.spec.longest_delay());
        let timeout = timeout + 2 * emulated.unwrap_or_default();
        let (mut last, mut changed, began) = (0, Time::now(), Time::now());
        loop {
            let Progress { counts, has_sent_all, .. } = self.pause(WATCH_INTERVAL)?;
            let now = Time::now();
            if std::mem::replace(&mut last, counts.delivered) != counts.delivered || !has_sent_all {
                changed = now;
            }
            let is_over = now > changed + timeout || now > began + timeout + LONGEST_DRAIN;
            if has_sent_all && (counts.lost() == 0 || is_over) {
                return Ok(());
            }
        }
    }

    /// Sleeps, and then sums up the threads' progress.
    fn pause(&self, time: Duration) -> anyhow::Result<Progress> {
        std::thread::sleep(time);
        ensure!(!self.shared.stop.load(Ordering::Relaxed), "a thread of the generator stopped");
        self.target.check()?;
        let mut total = Progress { has_sent_all: true, ..Progress::default() };
        for thread in &self.shared.progress {
            let progress = *thread.lock().unwrap_or_else(PoisonError::into_inner);
            total.joined += progress.joined;
            total.unopened += progress.unopened;
            total.counts.add(&progress.counts);
            total.has_sent_all &= progress.has_sent_all;
        }
        Ok(total)
    }
}
