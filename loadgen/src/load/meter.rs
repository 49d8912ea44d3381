//! Threads on the server's CPUs that time its interrupts, and can take a part of those CPUs from it.
//!
//! The kernel receives packets in interrupts. Those that interrupt the server count in its
//! threads' time, but many kernels count the others as idle time. So a thread that runs only when
//! nothing else wants the CPU watches the clock, and each jump of it is an interrupt.

use std::num::NonZeroU64;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use flowhub::engine::cpu;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// Shorter than any interrupt, and longer than reading the clock.
const JUMP: Duration = Duration::from_nanos(400);
/// The scheduler gives even this thread a rare turn, which would otherwise last until its next tick.
const YIELD_INTERVAL: Duration = Duration::from_micros(100);
/// How long a ballast thread leaves the CPU alone, and the most that it then takes at once. It gives
/// up the rest, since catching up would delay the server.
const BALLAST_PAUSE: Duration = Duration::from_micros(200);
const BALLAST_TURN: Duration = Duration::from_micros(600);
/// The quietest of these periods shows what a CPU's interrupts are with no load.
const QUIET_PERIODS: usize = 4;
const QUIET_PERIOD: Duration = Duration::from_millis(20);

/// Dropping it ends the threads.
pub struct Meter {
    shared: Arc<Shared>,
    quiet_share: f64,
}

/// Seconds so far, over all the CPUs.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// Beyond those of a CPU with no load.
    pub interrupts: f64,
    /// All the time that no other thread wanted, the interrupts included.
    pub unused: f64,
    /// What the ballast took. It is a part of `unused`.
    pub withheld: f64,
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    interrupt_nanos: AtomicU64,
    running_nanos: AtomicU64,
    withheld_nanos: AtomicU64,
}

impl Meter {
    /// `quiet_share` is from [`Meter::quiet_share`].
    pub fn start(cpus: &[usize], quiet_share: f64) -> anyhow::Result<Meter> {
        let meter = Meter { shared: Arc::default(), quiet_share };
        cpus.iter().try_for_each(|&cpu| meter.spawn(cpu, become_idle, watch))?;
        Ok(meter)
    }

    /// Starts threads that each take as much of every CPU as they leave to the server and its
    /// interrupts. The scheduler would not give fewer threads that much.
    pub fn add_ballast(&self, cpus: &[usize], threads: usize) -> anyhow::Result<()> {
        let share = 1.0 / (threads + 1) as f64;
        let prepare = || Ok(rustix::thread::set_current_timer_slack(NonZeroU64::new(1000))?);
        let mut places = cpus.iter().flat_map(|&cpu| std::iter::repeat_n(cpu, threads));
        places.try_for_each(|cpu| self.spawn(cpu, prepare, move |shared| withhold(shared, share)))
    }

    /// The share of the time that the kernel's ticks and the like take. Call it with no load.
    pub fn quiet_share(cpus: &[usize]) -> anyhow::Result<f64> {
        let meter = Meter::start(cpus, 0.0)?;
        let shares = (0..QUIET_PERIODS).map(|_| {
            let before = meter.read();
            std::thread::sleep(QUIET_PERIOD);
            let after = meter.read();
            (after.interrupts - before.interrupts) / (after.unused - before.unused)
        });
        Ok(shares.filter(|share| share.is_finite()).reduce(f64::min).unwrap_or(0.0))
    }

    pub fn read(&self) -> Reading {
        let Shared { interrupt_nanos, running_nanos, withheld_nanos, .. } = &*self.shared;
        let [interrupts, unused, withheld] = [interrupt_nanos, running_nanos, withheld_nanos]
            .map(|nanos| nanos.load(Relaxed) as f64 / 1e9);
        Reading { interrupts: interrupts - self.quiet_share * unused, unused, withheld }
    }

    fn spawn(
        &self,
        cpu: usize,
        prepare: fn() -> anyhow::Result<()>,
        work: impl FnOnce(&Shared) + Send + 'static,
    ) -> anyhow::Result<()> {
        let (shared, (started, start)) = (self.shared.clone(), std::sync::mpsc::channel());
        std::thread::spawn(move || {
            let outcome = prepare();
            let is_ready = outcome.is_ok();
            // It tells first, since a busy CPU would keep it waiting.
            if started.send(outcome).is_ok() && is_ready && cpu::confine(&[cpu]).is_ok() {
                work(&shared);
            }
        });
        start.recv()?
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}

fn become_idle() -> anyhow::Result<()> {
    // A program may not reschedule a thread that has more capabilities than it has itself.
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)?;
    let thread = rustix::thread::gettid().as_raw_nonzero().to_string();
    let output = Command::new("chrt").args(["--idle", "--pid", "0", &thread]).output();
    let output = output.context("cannot run chrt, which is part of util-linux")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

fn watch(shared: &Shared) {
    let mut ran = cpu::thread_time();
    while !shared.stop.load(Relaxed) {
        let spun = spin(YIELD_INTERVAL, |_, _| true);
        std::thread::yield_now();
        let total = cpu::thread_time();
        shared.count(total - std::mem::replace(&mut ran, total), spun);
    }
}

fn withhold(shared: &Shared, share: f64) {
    let (mut ran, mut paid_until) = (cpu::thread_time(), Instant::now());
    while !shared.stop.load(Relaxed) {
        std::thread::sleep(BALLAST_PAUSE);
        // Falling asleep and waking are its own work, and not interrupts.
        let waking = cpu::thread_time() - ran;
        let owes = |now: Instant, spun| waking + spun < (now - paid_until).mul_f64(share);
        let own = waking + spin(BALLAST_TURN, owes);
        paid_until = Instant::now();
        let total = cpu::thread_time();
        shared.withheld_nanos.fetch_add(own.as_nanos() as u64, Relaxed);
        shared.count(total - std::mem::replace(&mut ran, total), own);
    }
}

/// Spins while `goes_on`, but for no longer than `most`. That gets the time, and how long it has run
/// undisturbed, which is also the result.
fn spin(most: Duration, goes_on: impl Fn(Instant, Duration) -> bool) -> Duration {
    let (mut spun, mut last) = (Duration::ZERO, Instant::now());
    let end = last + most;
    while last < end && goes_on(last, spun) {
        let now = Instant::now();
        let step = now - std::mem::replace(&mut last, now);
        spun += if step < JUMP { step } else { Duration::ZERO };
    }
    spun
}

impl Shared {
    /// A jump may also be another thread's turn, so interrupts are what is left of the CPU time.
    fn count(&self, running: Duration, own: Duration) {
        self.interrupt_nanos.fetch_add(running.saturating_sub(own).as_nanos() as u64, Relaxed);
        self.running_nanos.fetch_add(running.as_nanos() as u64, Relaxed);
    }
}
