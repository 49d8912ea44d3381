//! A shard's duty cycle: wait, take in a bounded batch, flush, send. It makes no protocol decision.

use std::net::UdpSocket;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::io::{Bypass, Io};
use super::mailboxes::{ControlInput, Mailboxes, ShardInput};
use super::meter::Meter;
use super::r2r::{self, ShardHalf};
use super::rings::Rings;
use super::{Config, StartError, cpu};
use crate::hub::{Event, Shard};
use crate::ledger::DropReason;
use crate::time::Time;

const COMMANDS_PER_CYCLE: usize = 256;
/// Nothing wakes a shard when a full ring gets room, so it looks again this soon.
const FULL_RING_PAUSE: Duration = Duration::from_micros(200);

/// What a shard's thread starts from.
pub struct ShardSeed {
    pub index: usize,
    pub cpu: usize,
    /// For flows, and then for R2R if it is on.
    pub sockets: Vec<UdpSocket>,
    pub bypass: Bypass,
    pub rings: Rings,
    pub config: Config,
}

pub struct ShardThread {
    pub index: usize,
    pub cpu: usize,
    pub shard: Shard,
    pub r2r: Option<Box<ShardHalf>>,
    pub io: Io,
    pub rings: Rings,
    pub meter: Meter,
    mailboxes: Arc<Mailboxes>,
    timeout: Option<Duration>,
}

impl ShardSeed {
    pub fn run(self, mailboxes: Arc<Mailboxes>, started: &Sender<Result<(), StartError>>) {
        match self.set_up(mailboxes) {
            Err(error) => _ = started.send(Err(error)),
            Ok(mut thread) => {
                _ = started.send(Ok(()));
                while thread.cycle().expect("a shard cannot go on without its socket").is_continue()
                {
                }
            }
        }
    }

    /// Pinning comes first, so that the shard's memory is local to its CPU.
    fn set_up(self, mailboxes: Arc<Mailboxes>) -> Result<ShardThread, StartError> {
        let ShardSeed { index, cpu, sockets, bypass, rings, config } = self;
        cpu::pin_this_thread(cpu)?;
        let waker = mailboxes.shards[index].waker.clone();
        let io = Io::new(config.backend, sockets, Some(bypass), waker, config.io)?;
        let shard = Shard::new(Time::now(), index, &config.hub);
        let r2r = mailboxes.r2r.clone().map(|mailbox| ShardHalf::new(&config, index, mailbox));
        let r2r = r2r.transpose()?.map(Box::new);
        let meter = Meter::new(config.io.busy_poll);
        Ok(ShardThread { index, cpu, shard, r2r, io, rings, meter, mailboxes, timeout: None })
    }
}

impl ShardThread {
    fn cycle(&mut self) -> std::io::Result<ControlFlow<()>> {
        let inputs = &self.mailboxes.shards[self.index].inputs;
        self.io.wait(self.timeout, || !inputs.is_empty() || self.rings.have_incoming())?;

        if let Some(stall) = self.io.take_stall() {
            self.shard.handle_stall(stall);
        }
        self.shard.foresee(self.io.waiting(0), cpu::prefetch);
        let mut now = Time::now();
        let (woke, mut received_bytes) = (now, 0);
        self.shard.begin_batch(woke);
        self.io.receive(|socket, path, datagram| match &mut self.r2r {
            Some(half) if socket == r2r::SOCKET => {
                half.handle_datagram(now, path, datagram, self.shard.outgoing());
            }
            _ => {
                received_bytes += datagram.len();
                self.shard.handle_datagram(now, path, datagram);
            }
        })?;
        self.rings.receive(|from, arrived, parcel| {
            // A parcel can be newer than this cycle, and its origins must not seem to lie ahead.
            now = now.max(arrived);
            self.shard.begin_batch(arrived);
            self.shard.handle_parcel(now, from, parcel);
            if let Some(half) = &mut self.r2r {
                half.handle_parcel(now, parcel, self.shard.outgoing());
            }
        });
        self.shard.begin_batch(woke);
        let outcome = self.handle_inputs(now);

        // Clock sync needs a time that is no earlier than the heartbeats that it answers.
        let now = Time::now();
        self.shard.flush(now);
        let all_sent =
            self.rings.send(woke, &mut self.shard, |to| self.mailboxes.shards[to].waker.wake());
        if let Some(outlet) = &self.mailboxes.fleet {
            self.shard.take_packets(|packet| outlet.send(packet));
        }
        if !self.shard.outbox().is_empty() {
            self.io.send(0, self.shard.outbox());
            let sent = self.shard.outbox().transmits().map(|run| run.bytes.len() as u64);
            self.meter.bytes_sent += sent.sum::<u64>();
            self.shard.outbox().clear();
        }
        self.meter.end_cycle(woke, received_bytes, &mut self.shard);
        self.report_events();
        let r2r_deadline =
            self.r2r.as_mut().map_or(Time::NEVER, |half| half.flush(now, &mut self.io));

        let deadline = self.shard.deadline().min(r2r_deadline).min(if all_sent {
            Time::NEVER
        } else {
            now + FULL_RING_PAUSE
        });
        self.timeout = (deadline < Time::NEVER).then(|| deadline.since(now));
        Ok(outcome)
    }

    fn handle_inputs(&mut self, now: Time) -> ControlFlow<()> {
        for _ in 0..COMMANDS_PER_CYCLE {
            match self.mailboxes.shards[self.index].inputs.pop() {
                Some(ShardInput::Command(command)) => self.shard.handle_command(now, command),
                Some(ShardInput::R2r(command)) => {
                    let half = self.r2r.as_mut().expect("only a running node sends these");
                    half.handle_command(now, command, self.shard.outgoing());
                }
                Some(ShardInput::Visit(visit)) => visit(self),
                Some(ShardInput::Stop) => return ControlFlow::Break(()),
                None => break,
            }
        }
        ControlFlow::Continue(())
    }

    fn report_events(&mut self) {
        let (mut reported, mut turned_away) = (false, 0);
        for event in self.shard.take_events() {
            reported = true;
            match event {
                Event::Hello(path, hello) => {
                    turned_away +=
                        usize::from(self.mailboxes.hellos.push((self.index, path, hello)).is_err());
                }
                event => self.mailboxes.control.push(ControlInput::Event(event)),
            }
        }
        (0..turned_away).for_each(|_| self.shard.count(DropReason::HandshakeOverload));
        if reported {
            self.mailboxes.control_bell.notify_one();
        }
    }
}
