//! Measures the time that the server's CPUs spend in interrupts while the server sleeps.
//!
//! The kernel receives packets in interrupts. Those that interrupt the server count in its
//! threads' time, but many kernels count the others as idle time. So a thread that runs only when
//! nothing else wants the CPU watches the clock, and each jump of it is an interrupt.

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
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    interrupt_nanos: AtomicU64,
    running_nanos: AtomicU64,
}

impl Meter {
    /// `quiet_share` is from [`Meter::quiet_share`].
    pub fn start(cpus: &[usize], quiet_share: f64) -> anyhow::Result<Meter> {
        let meter = Meter { shared: Arc::default(), quiet_share };
        for &cpu in cpus {
            let (shared, (started, start)) = (meter.shared.clone(), std::sync::mpsc::channel());
            std::thread::spawn(move || {
                let outcome = become_idle();
                let is_ready = outcome.is_ok();
                // It tells first, since a busy CPU would keep it waiting.
                if started.send(outcome).is_ok() && is_ready && cpu::confine(&[cpu]).is_ok() {
                    watch(&shared);
                }
            });
            start.recv()??;
        }
        Ok(meter)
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
        let [interrupts, unused] = [&self.shared.interrupt_nanos, &self.shared.running_nanos]
            .map(|nanos| nanos.load(Relaxed) as f64 / 1e9);
        Reading { interrupts: interrupts - self.quiet_share * unused, unused }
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

/// A jump may also be another thread's turn, so interrupts are what is left of this one's CPU time.
fn watch(shared: &Shared) {
    let mut ran = cpu::thread_time();
    while !shared.stop.load(Relaxed) {
        let (mut spun, mut last) = (Duration::ZERO, Instant::now());
        let end = last + YIELD_INTERVAL;
        while last < end {
            let now = Instant::now();
            let step = now - std::mem::replace(&mut last, now);
            spun += if step < JUMP { step } else { Duration::ZERO };
        }
        std::thread::yield_now();
        let total = cpu::thread_time();
        let running = total - std::mem::replace(&mut ran, total);
        shared.interrupt_nanos.fetch_add(running.saturating_sub(spun).as_nanos() as u64, Relaxed);
        shared.running_nanos.fetch_add(running.as_nanos() as u64, Relaxed);
    }
}
