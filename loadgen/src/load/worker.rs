//! One thread of the generator: it joins its clients, then publishes on time and receives.

use std::cmp::Reverse;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use flowhub::engine::cpu;
use flowhub::time::Time;

use super::recorder::{Histogram, Recorder, histogram};
use super::schedule::{Message, Schedule};
use super::{Progress, Shared};
use crate::emulator::Namespace;
use crate::plan::Plan;
use crate::target::udp::Sockets;
use crate::target::{ClientCounters, Target, Transport};

/// Handshakes in flight. More would only wait in the server's queue.
const JOINS_AT_ONCE: usize = 64;
/// How long a client may take to join before the reason is asked for.
const PATIENCE: Duration = Duration::from_secs(1);
/// Between looks at the sockets, so that receiving keeps up with a generator that is behind.
const MESSAGES_PER_TURN: usize = 64;
const SATURATING_BYTES_PER_TURN: usize = 192 << 10;
/// A timer can be this late, so the last stretch before a message is spent awake.
const SPIN: Duration = Duration::from_micros(150);
const CHECK_INTERVAL: Duration = Duration::from_millis(5);
/// A server with a share of its CPU gets its load in bursts this far apart. Its interrupts then each
/// bring as many packets as they would on a whole CPU that is full.
const BURST_NANOS: i64 = 250_000;
/// How long after the end a generator that is behind may go on sending.
const OVERTIME_NANOS: i64 = 500_000_000;

pub struct Worker<'a> {
    plan: &'a Plan,
    shared: &'a Shared,
    index: usize,
    /// Indexes into the plan.
    clients: &'a [usize],
    transport: Box<dyn Transport + 'a>,
    schedule: Schedule,
    /// The messages of this turn, with their planned times.
    batch: Vec<(i64, Message)>,
    payload: Vec<u8>,
    next_saturating: usize,
    /// How many saturating flows in a row have had no room.
    full_flows: usize,
    /// Clients that have not joined yet, last first.
    waiting: Vec<usize>,
    joining: Vec<(usize, Time)>,
    joined: usize,
    /// Times when a client comes or goes, last first, and whether it comes.
    moves: Vec<(i64, bool, usize)>,
    next_check: Time,
    /// Messages leave only at multiples of this.
    step_nanos: i64,
    /// Time spent awake with nothing to do.
    spun: Duration,
    results: Results,
}

pub struct Results {
    pub recorder: Recorder,
    pub join_times: Histogram,
    /// Since the measured time began.
    pub counters: ClientCounters,
    /// The share of the measured time that the busiest thread spent working.
    pub busy: f64,
    /// The largest share of it that a thread spent waiting for its CPU.
    pub preempted: f64,
}

impl<'a> Worker<'a> {
    pub fn new(
        plan: &'a Plan,
        target: &'a dyn Target,
        shared: &'a Shared,
        index: usize,
        clients: &'a [usize],
    ) -> anyhow::Result<Worker<'a>> {
        // The default slack would add 50 µs to every sleep. A refusal costs only that.
        _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
        let mut random = fastrand::Rng::with_seed(plan.seed.wrapping_add(index as u64 + 1));
        let largest = plan.publications().map(|flow| flow.timing.largest_bytes()).max();
        let mut payload = vec![0; largest.unwrap_or(0)];
        random.fill(&mut payload);
        let own = || clients.iter().map(|&client| &plan.clients[client]).enumerate();
        let mut moves = Vec::new();
        for (client, planned) in own() {
            for absence in &planned.absences {
                moves.extend([(absence.start, false, client), (absence.end, true, client)]);
            }
        }
        moves.retain(|step| (0..plan.measured.end).contains(&step.0));
        moves.sort_unstable_by_key(|&step| Reverse(step));
        let mut transport = target.transport(plan, clients)?;
        if let Some(wire) = &shared.placement.veth {
            transport.use_injector(wire.injector()?);
        }
        Ok(Worker {
            plan,
            shared,
            index,
            clients,
            transport,
            schedule: Schedule::new(plan, clients, &mut random),
            batch: Vec::new(),
            payload,
            next_saturating: 0,
            full_flows: 0,
            waiting: own().rev().filter(|own| !own.1.joins_late()).map(|own| own.0).collect(),
            joining: Vec::new(),
            joined: 0,
            moves,
            next_check: Time::LONG_AGO,
            step_nanos: if shared.placement.ballast > 0 { BURST_NANOS } else { 1 },
            spun: Duration::ZERO,
            results: Results {
                recorder: Recorder::new(plan, shared.run),
                join_times: histogram(),
                counters: ClientCounters::default(),
                busy: 0.0,
                preempted: 0.0,
            },
        })
    }

    pub fn run(mut self) -> anyhow::Result<Results> {
        let outcome = self.join_all().and_then(|start| start.map_or(Ok(()), |at| self.play(at)));
        (0..self.clients.len()).for_each(|client| self.transport.leave(client));
        outcome.map(|()| self.results)
    }

    /// Returns when the load starts, unless it was called off.
    fn join_all(&mut self) -> anyhow::Result<Option<Time>> {
        while self.shared.start.get().is_none() && !self.is_stopped() {
            while self.joining.len() < JOINS_AT_ONCE
                && let Some(client) = self.waiting.pop()
            {
                self.join(client)?;
            }
            self.check(Time::now())?;
            self.transport.poll(CHECK_INTERVAL, &mut self.results.recorder)?;
        }
        Ok(self.shared.start.get().copied())
    }

    fn play(&mut self, start: Time) -> anyhow::Result<()> {
        let measured = self.plan.measured.clone();
        self.results.recorder.begin(start);
        self.run_until(start, start.plus_nanos(measured.start))?;
        let (counters, began, work) = (self.transport.counters(), Time::now(), self.work());
        let waited = time_preempted();
        self.run_until(start, start.plus_nanos(measured.end))?;
        let share = |time: Duration| time.div_duration_f64(Time::now().since(began)).min(1.0);
        self.results.busy = share(self.work().saturating_sub(work));
        self.results.preempted = share(time_preempted().saturating_sub(waited));

        let deadline = start.plus_nanos(measured.end + OVERTIME_NANOS);
        while self.schedule.next_due().is_some() && Time::now() < deadline && !self.is_stopped() {
            self.run_until(start, Time::now() + CHECK_INTERVAL)?;
        }
        while !self.is_stopped()
            && let Some((planned, message)) = self.schedule.pop(i64::MAX)
        {
            if self.is_sending(planned, &message) {
                self.results.recorder.unsent +=
                    self.results.recorder.count_missed(planned, &message);
            }
        }
        self.run_until(start, Time::NEVER)?;
        self.results.counters = self.transport.counters().since(&counters);
        self.results.counters.socket_drops = self.socket_drops()?;
        Ok(())
    }

    fn socket_drops(&self) -> anyhow::Result<u64> {
        let here = || self.transport.udp().map_or(0, Sockets::kernel_drops);
        let Some(networks) = self.shared.placement.networks() else { return Ok(here()) };
        networks.into_iter().map(|end| end.enter().map(|()| here())).sum()
    }

    fn run_until(&mut self, start: Time, end: Time) -> anyhow::Result<()> {
        let mut now = Time::now();
        while now < end && !self.is_stopped() {
            if now >= self.next_check {
                self.check(now)?;
            }
            let published = self.publish_due(now)? | self.saturate(now)?;
            let due = self.schedule.next_due().map(|due| due + (-due).rem_euclid(self.step_nanos));
            let due = due.map_or(Time::NEVER, |due| start.plus_nanos(due));
            let awake = if self.shared.may_spin { due - SPIN } else { due };
            let timeout = match published {
                true => Duration::ZERO,
                false => awake.min(end).min(self.next_check).since(now),
            };
            let received = self.transport.poll(timeout, &mut self.results.recorder)?;
            let before = std::mem::replace(&mut now, Time::now());
            if !published && !received && timeout.is_zero() {
                self.spun += now.since(before);
            }
        }
        Ok(())
    }

    fn publish_due(&mut self, turn: Time) -> anyhow::Result<bool> {
        let elapsed = self.results.recorder.elapsed(turn);
        let elapsed = elapsed - elapsed.rem_euclid(self.step_nanos);
        self.batch.clear();
        while self.batch.len() < MESSAGES_PER_TURN
            && let Some((planned, message)) = self.schedule.pop(elapsed)
        {
            if self.is_sending(planned, &message) {
                self.batch.push((planned, message));
            }
        }
        self.transport.prefetch(&self.batch);
        for index in 0..self.batch.len() {
            let (planned, message) = self.batch[index];
            let now = if index == 0 { turn } else { Time::now() };
            let taken = self.publish(now, planned, &message, 1)?;
            let recorder = &mut self.results.recorder;
            match taken {
                0 => recorder.pushed_back += recorder.count_missed(planned, &message),
                _ => recorder.count_sent(planned, now, &message, taken),
            }
        }
        Ok(!self.batch.is_empty())
    }

    /// A saturating flow's message is due when there is room for it. False if no flow has any.
    fn saturate(&mut self, now: Time) -> anyhow::Result<bool> {
        let (elapsed, flows) = (self.results.recorder.elapsed(now), self.schedule.saturating.len());
        if flows == 0 || !(0..self.plan.measured.end).contains(&elapsed) {
            return Ok(false);
        }
        let turns = flows.min(MESSAGES_PER_TURN);
        for _ in 0..turns {
            self.next_saturating = (self.next_saturating + 1) % flows;
            self.full_flows += 1;
            let message = self.schedule.saturating[self.next_saturating];
            if self.is_sending(elapsed, &message) {
                let most = (SATURATING_BYTES_PER_TURN / turns).div_ceil(message.bytes as usize);
                let taken = self.publish(now, elapsed, &message, most as u64)?;
                if taken > 0 {
                    self.results.recorder.count_sent(elapsed, now, &message, taken);
                    self.full_flows = 0;
                }
            }
        }
        Ok(self.full_flows < flows)
    }

    /// Returns how many were taken.
    #[inline]
    fn publish(
        &mut self,
        now: Time,
        planned: i64,
        message: &Message,
        most: u64,
    ) -> anyhow::Result<u64> {
        let payload = &mut self.payload[..message.bytes as usize];
        self.results.recorder.stamp(planned, message).write(payload);
        let (client, publication) = (message.client as usize, message.publication as usize);
        self.transport.publish_many(now, (client, publication), payload, most)
    }

    #[inline]
    fn is_sending(&self, time: i64, message: &Message) -> bool {
        message.follows.is_none_or(|robot| self.plan.clients[robot as usize].is_sending(time))
    }

    /// The work that can wait: clients join and leave, and progress is reported.
    fn check(&mut self, now: Time) -> anyhow::Result<()> {
        self.next_check = now + CHECK_INTERVAL;
        let elapsed = self.results.recorder.elapsed(now);
        while let Some((_, comes, client)) = self.moves.pop_if(|step| step.0 <= elapsed) {
            if comes {
                self.join(client)?;
            } else {
                self.joining.retain(|joining| joining.0 != client);
                self.transport.leave(client);
            }
        }
        for index in (0..self.joining.len()).rev() {
            let (client, since) = self.joining[index];
            // A transport may connect again here.
            self.enter_network_of(client)?;
            if self.transport.is_ready(client).with_context(|| self.cannot_join(client))? {
                self.joining.swap_remove(index);
                self.joined += 1;
                self.results.join_times.saturating_record(now.since(since).as_nanos() as u64);
            }
        }
        let overdue = self.joining.iter().find(|(_, since)| now > *since + PATIENCE);
        if let Some(&(client, _)) = overdue
            && let Some(reason) = self.transport.obstacle(client)
        {
            *self.shared.obstacle() = Some(format!("{}: {reason}", self.cannot_join(client)));
        }
        let is_joining = self.shared.start.get().is_none();
        let unopened = match is_joining && self.waiting.is_empty() && self.joining.is_empty() {
            true => self.transport.unopened_flows(),
            false => 0,
        };
        let progress = Progress {
            joined: self.joined,
            unopened,
            counts: self.results.recorder.total(),
            has_sent_all: elapsed >= self.plan.measured.end && self.schedule.next_due().is_none(),
        };
        // The reader may have been preempted with the lock, and the next check is soon.
        if let Ok(mut shown) = self.shared.progress[self.index].try_lock() {
            *shown = progress;
        }
        Ok(())
    }

    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        self.enter_network_of(client)?;
        self.joining.push((client, Time::now()));
        self.transport.join(client).with_context(|| self.cannot_join(client))
    }

    fn enter_network_of(&self, client: usize) -> anyhow::Result<()> {
        let network = self.shared.placement.network_of(&self.plan.clients[self.clients[client]]);
        network.map_or(Ok(()), Namespace::enter)
    }

    fn cannot_join(&self, client: usize) -> String {
        format!("{} cannot join", self.plan.clients[self.clients[client]].name)
    }

    fn work(&self) -> Duration {
        cpu::thread_time().saturating_sub(self.spun) + self.transport.background_work()
    }

    fn is_stopped(&self) -> bool {
        self.shared.stop.load(Ordering::Relaxed)
    }
}

impl Results {
    pub fn add(&mut self, other: &Results) {
        self.recorder.add(&other.recorder);
        self.join_times += &other.join_times;
        self.counters.add(&other.counters);
        self.busy = self.busy.max(other.busy);
        self.preempted = self.preempted.max(other.preempted);
    }
}

/// How long this thread has been ready to run while something else had its CPU.
fn time_preempted() -> Duration {
    let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(text.split(' ').nth(1).and_then(|field| field.parse().ok()).unwrap_or(0))
}
