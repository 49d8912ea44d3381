//! The thread that moves packets between two TUN devices, through a [`Queue`] each way.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use flowhub::time::Time;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tun_rs::SyncDevice;

use super::Spec;
use super::device::MTU;
use super::queue::Queue;

/// So that a flood one way does not hold up what is due.
const READS_PER_TURN: usize = 64;
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const LATE: Duration = Duration::from_millis(5);

/// Dropping it ends the thread.
#[derive(Debug)]
pub struct Forwarder(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    stop: AtomicBool,
    packets: AtomicU64,
    late_packets: AtomicU64,
}

impl Forwarder {
    pub fn start(devices: [SyncDevice; 2], spec: Spec, seed: u64, started: Time) -> Forwarder {
        let mut random = fastrand::Rng::with_seed(seed);
        let queues = [(); 2].map(|()| Queue::new(spec, random.fork()));
        let shared = Arc::new(Shared::default());
        let forwarder = Forwarder(shared.clone());
        std::thread::spawn(move || forward(&devices, queues, started, &shared));
        forwarder
    }

    pub fn late_share(&self) -> f64 {
        self.0.late_packets.load(Relaxed) as f64 / self.0.packets.load(Relaxed).max(1) as f64
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        self.0.stop.store(true, Relaxed);
    }
}

/// Each queue holds what came from the device of its index.
fn forward(devices: &[SyncDevice; 2], mut queues: [Queue; 2], started: Time, shared: &Shared) {
    let now = || Time::now().since(started);
    let mut waits = devices.each_ref().map(|device| PollFd::new(device, PollFlags::IN));
    let mut buffer = [0; MTU as usize];
    while !shared.stop.load(Relaxed) {
        let due = queues.iter().flat_map(Queue::next_arrival).min().unwrap_or(Duration::MAX);
        let timeout = Timespec::try_from(due.saturating_sub(now()).min(LONGEST_SLEEP));
        // An interrupted wait only makes the turn early.
        _ = poll(&mut waits, timeout.ok().as_ref());
        for (from, queue) in queues.iter_mut().enumerate() {
            let reads = if waits[from].revents().is_empty() { 0 } else { READS_PER_TURN };
            for _ in 0..reads {
                let Ok(length) = devices[from].recv(&mut buffer) else { break };
                queue.push(now(), &buffer[..length]);
            }
            let turn = now();
            while let Some((arrival, packet)) = queue.pop(turn) {
                // What the kernel refuses is lost, as it would be behind a network card.
                _ = devices[1 - from].send(&packet);
                shared.packets.fetch_add(1, Relaxed);
                shared.late_packets.fetch_add((turn - arrival > LATE).into(), Relaxed);
            }
        }
    }
}
