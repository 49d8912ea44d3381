//! A shard's duty cycle: take in a bounded batch, flush, send. A shard's thread and the simulator
//! both run it.

use std::time::Duration;

use super::message::Event;
use super::rings::Rings;
use super::shard::{Shard, ShardBatch};
use crate::ledger::DropReason;
use crate::time::Time;

const INPUTS_PER_CYCLE: usize = 256;
/// Nothing wakes a shard when a full ring gets room, so it looks again this soon.
const FULL_RING_PAUSE: Duration = Duration::from_micros(200);

/// The clock, the sockets and the other threads.
pub trait Driver {
    fn now(&self) -> Time;
    /// Asks for a cache line, without reading it.
    fn prefetch(&self, _address: *const u8) {}
    /// Hands the shard a bounded batch of datagrams, commands first.
    fn receive(&mut self, now: Time, shard: &mut Shard);
    /// Hands it the lazy datagrams, if their time has come or it [needs them](Shard::needs_lazy_acks).
    fn receive_lazy(&mut self, now: Time, shard: &mut Shard);
    /// Takes what the shard has left in a batch, which is R2R's.
    fn finish_batch(&mut self, now: Time, batch: &mut ShardBatch, shard: &mut Shard);
    /// Carries out one input from another thread. False if none was waiting.
    fn handle_input(&mut self, now: Time, shard: &mut Shard, rings: &Rings) -> bool;
    fn wake_shard(&mut self, index: usize);
    /// As `wake_shard`, and even if that shard is letting traffic gather.
    fn wake_shard_for_commands(&mut self, index: usize) {
        self.wake_shard(index);
    }
    /// Sends what the shard has ready, takes its times of transit, and gives a deadline of its own.
    fn send(&mut self, now: Time, shard: &mut Shard) -> Time;
    /// Passes events to the directory, and says how many hellos found no room.
    fn report(&mut self, events: std::vec::Drain<Event>) -> usize;
}

/// Gives how long the next cycle may wait for something to arrive, or `None` for no limit.
#[inline]
pub fn run(shard: &mut Shard, rings: &mut Rings, driver: &mut impl Driver) -> Option<Duration> {
    let woke = driver.now();
    let mut now = woke;
    shard.begin_batch(woke);
    driver.receive(now, shard);
    rings.receive(|from, arrived, batch| {
        // A batch can be newer than this cycle, and its origins must not seem to lie ahead.
        now = now.max(arrived);
        shard.begin_batch(arrived);
        shard.handle_batch(now, from, batch);
        driver.finish_batch(now, batch, shard);
    });
    shard.begin_batch(woke);
    (0..INPUTS_PER_CYCLE).all(|_| driver.handle_input(now, shard, rings));
    driver.receive_lazy(now, shard);

    // Clock sync needs a time that is no earlier than the heartbeats that it answers.
    let now = driver.now();
    shard.flush_prefetching(now, |address| driver.prefetch(address));
    let all_sent = rings.send(woke, shard, |to, has_commands| match has_commands {
        true => driver.wake_shard_for_commands(to),
        false => driver.wake_shard(to),
    });
    let deadline = driver.send(now, shard).min(shard.deadline());
    for _ in 0..driver.report(shard.take_events()) {
        shard.count(DropReason::HandshakeOverload);
    }
    let deadline = if all_sent { deadline } else { deadline.min(now + FULL_RING_PAUSE) };
    (deadline < Time::NEVER).then(|| deadline.since(now))
}
