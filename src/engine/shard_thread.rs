//! A shard's thread: waits, and runs the duty cycle on real sockets. It makes no protocol decision.

use std::net::UdpSocket;
use std::sync::Arc;

use super::cpu;
use super::io::{self, Backend, Bypass, Io, IoError};
use super::mailboxes::{Mailboxes, ShardInput};
use super::meter::Meter;
use super::r2r::{self, ShardHalf};
use super::readings::{FlowReadings, ShardReading, ShardStats};
use super::thread::Thread;
use super::websocket::Streams;
use crate::hub::rings::Rings;
use crate::hub::{self, Event, Lookahead, Shard, ShardBatch, duty_cycle};
use crate::store;
use crate::time::Time;

pub struct Builder {
    pub index: usize,
    pub cpu: Option<usize>,
    /// For flows, and then for R2R if it is on.
    pub sockets: Vec<UdpSocket>,
    pub bypass: Bypass,
    pub has_websocket: bool,
    pub rings: Rings,
    pub backend: Backend,
    pub io: io::Settings,
    pub settings: hub::Settings,
    pub r2r: crate::r2r::node::Config,
}

struct Driver {
    index: usize,
    io: Io,
    streams: Option<Streams>,
    r2r: ShardHalf,
    lookahead: Lookahead,
    meter: Meter,
    mailboxes: Arc<Mailboxes>,
    /// When this cycle began, and what it has received.
    woke: Time,
    received_bytes: usize,
    is_stopped: bool,
}

impl Builder {
    /// Returns once the shard is receiving, or has found that it cannot.
    pub fn spawn(self, mailboxes: Arc<Mailboxes>) -> std::io::Result<Result<Thread, IoError>> {
        let (report, outcome) = std::sync::mpsc::channel();
        let thread = Thread::spawn(&format!("shard-{}", self.index), move || {
            if let Err(error) = self.run(mailboxes, || _ = report.send(Ok(()))) {
                _ = report.send(Err(error));
            }
        })?;
        Ok(outcome.recv().expect("the thread reports before it ends").map(|()| thread))
    }

    fn run(self, mailboxes: Arc<Mailboxes>, on_ready: impl FnOnce()) -> Result<(), IoError> {
        let Builder { index, cpu, sockets, bypass, mut rings, backend, io, settings, r2r, .. } =
            self;
        // Pinning comes first, so that the shard's memory is local to its CPU.
        let pinned = cpu.map_or(Ok(()), |cpu| cpu::confine(&[cpu]));
        pinned.map_err(|cause| IoError::Setup { action: "pin a shard", cause })?;
        let (mailbox, mut shard) =
            (&mailboxes.shards[index], Shard::new(Time::now(), index, &settings));
        let streams = self.has_websocket.then(|| Streams::new(index, &settings));
        let no_streams = |cause| IoError::Setup { action: "watch WebSocket streams", cause };
        let mut driver = Driver {
            index,
            io: Io::new(backend, sockets, Some(bypass), mailbox.waker.clone(), io)?,
            streams: streams.transpose().map_err(no_streams)?,
            r2r: ShardHalf::new(index, &r2r, &settings),
            lookahead: Lookahead::default(),
            meter: Meter::new(io.busy_poll),
            mailboxes: mailboxes.clone(),
            woke: Time::LONG_AGO,
            received_bytes: 0,
            is_stopped: false,
        };
        driver.streams.iter().for_each(|streams| driver.io.watch(streams.descriptor()));
        on_ready();

        let mut timeout = None;
        while !driver.is_stopped {
            let has_input = || !mailbox.inputs.is_empty() || rings.have_incoming();
            driver.io.wait(timeout, has_input).expect("a shard cannot go on without its socket");
            if let Some(stall) = driver.io.take_stall() {
                shard.handle_stall(stall);
            }
            shard.set_socket_bytes(driver.io.receive_buffer_bytes(0));
            driver.read_streams();
            timeout = duty_cycle::run(&mut shard, &mut rings, &mut driver);
        }
        Ok(())
    }
}

impl duty_cycle::Driver for Driver {
    fn now(&self) -> Time {
        Time::now()
    }

    #[inline]
    fn prefetch(&self, address: *const u8) {
        cpu::prefetch(address);
    }

    fn receive(&mut self, now: Time, shard: &mut Shard) {
        let (mut received_bytes, ahead) = (0, &mut self.lookahead);
        ahead.start(self.io.waiting(0), shard, cpu::prefetch);
        let received = self.io.receive_until(|socket, path, datagram| {
            if socket == r2r::SOCKET {
                self.r2r.handle_datagram(now, path, datagram, shard.outgoing());
            } else {
                received_bytes += datagram.len();
                ahead.advance(shard, cpu::prefetch);
                shard.handle_datagram(now, path, datagram);
            }
            shard.has_done_enough()
        });
        received.expect("a shard cannot go on without its socket");
        if let Some(streams) = &mut self.streams {
            ahead.start(streams.waiting(), shard, cpu::prefetch);
            streams.receive_until(|path, datagram| {
                received_bytes += datagram.len();
                ahead.advance(shard, cpu::prefetch);
                shard.handle_datagram(now, path, datagram);
                shard.has_done_enough()
            });
        }
        (self.woke, self.received_bytes) = (now, received_bytes);
    }

    fn receive_lazy(&mut self, now: Time, shard: &mut Shard) {
        if self.io.is_lazy_due(now) || shard.needs_lazy_acks(now) {
            let waiting = self.io.read_lazy(now).expect("a shard cannot go on without its socket");
            self.lookahead.start(waiting, shard, cpu::prefetch);
            // Some may have come since the cycle began.
            let now = Time::now();
            self.io.receive_lazy(now, |path, waited, datagram| {
                self.received_bytes += datagram.len();
                self.lookahead.advance(shard, cpu::prefetch);
                shard.handle_lazy_datagram(now, path, waited, datagram)
            });
        }
    }

    fn finish_batch(&mut self, now: Time, batch: &mut ShardBatch, shard: &mut Shard) {
        self.r2r.handle_batch(now, batch, shard.outgoing());
    }

    fn handle_input(&mut self, now: Time, shard: &mut Shard, rings: &Rings) -> bool {
        let Some(input) = self.mailboxes.shards[self.index].inputs.pop() else { return false };
        match input {
            ShardInput::Command(command) => shard.handle_command(now, command),
            ShardInput::R2r(command) => self.r2r.handle_command(now, command, shard.outgoing()),
            // It may have arrived since the cycle began.
            ShardInput::Packet(packet, _) => shard.handle_packet(Time::now(), &packet),
            ShardInput::Stream(stream) => {
                self.streams.as_mut().expect("all shards take streams, or none").add(stream)
            }
            ShardInput::Read(reply) => _ = reply.send(self.read(shard, rings)),
            ShardInput::ReadConnections(keys, reply) => {
                let read = |(index, &key)| Some((index, shard.readings().connection(key)?));
                let own = keys.iter().enumerate().filter(|(_, key)| key.id.shard() == self.index);
                _ = reply.send(own.filter_map(read).collect());
            }
            ShardInput::ReadFlows(asked, reply) => {
                let (mut sources, mut hops) = (Vec::new(), Vec::new());
                for &(index, id) in &asked.flows {
                    if id.channel.shard() == self.index {
                        sources.extend(shard.readings().source(id).map(|source| (index, source)));
                    }
                    if asked.with_hops {
                        hops.extend(shard.readings().hops(id).map(|hop| (index, hop)));
                    }
                }
                _ = reply.send(FlowReadings { at: Time::now(), sources, hops });
            }
            ShardInput::Stop => self.is_stopped = true,
            #[cfg(test)]
            ShardInput::Panic => panic!("a broken invariant"),
        }
        true
    }

    fn wake_shard(&mut self, index: usize) {
        self.mailboxes.shards[index].waker.wake();
    }

    fn wake_shard_for_commands(&mut self, index: usize) {
        self.mailboxes.shards[index].waker.wake_for_command();
    }

    fn send(&mut self, now: Time, shard: &mut Shard) -> Time {
        if let Some(outlet) = &self.mailboxes.backbone {
            shard.take_packets(|packet| outlet.send(packet));
        }
        let outbox = shard.outbox();
        if let Some(streams) = &mut self.streams {
            self.meter.bytes_sent += streams.queue(now, outbox);
        }
        if !outbox.is_empty() {
            self.io.send(0, outbox);
            let sent = outbox.transmits().map(|run| run.bytes.len() as u64);
            self.meter.bytes_sent += sent.sum::<u64>();
            outbox.clear();
        }
        let deadline = self.streams.as_mut().map_or(Time::NEVER, |streams| streams.flush(now));
        let needs_flush = self.io.report_too_large(0, outbox);
        self.meter.end_cycle(self.woke, self.received_bytes, shard);
        let deadline = deadline.min(self.r2r.flush(now, &mut self.io, &self.mailboxes));
        let deadline =
            if shard.has_connections() { deadline.min(self.io.lazy_deadline()) } else { deadline };
        if needs_flush { now } else { deadline }
    }

    fn report(&mut self, events: std::vec::Drain<Event>) -> usize {
        if events.len() == 0 {
            return 0;
        }
        let mut wakes_control = false;
        let taken = events.map(|event| match event {
            Event::Appended(batch) => {
                self.mailboxes.store.tell(store::Input::Appended(self.index, batch));
                true
            }
            event => {
                wakes_control = true;
                self.mailboxes.control.push_event(self.index, event)
            }
        });
        let turned_away = taken.filter(|is_taken| !is_taken).count();
        if wakes_control {
            self.mailboxes.control_bell.notify_one();
        }
        turned_away
    }
}

impl Driver {
    #[inline]
    fn read_streams(&mut self) {
        let Some(streams) = &mut self.streams else { return };
        let pass_on = |to, stream| self.mailboxes.tell_shards([(to, ShardInput::Stream(stream))]);
        self.io.count_beside(streams.fill(pass_on));
    }

    fn read(&self, shard: &Shard, rings: &Rings) -> ShardReading {
        let (cpu_ns, ledger) = (cpu::thread_time().as_nanos() as u64, *shard.ledger());
        let stats = ShardStats {
            cpu: rustix::thread::sched_getcpu(),
            cpu_ns,
            busy_ns: self.meter.working_ns.unwrap_or(cpu_ns),
            received: ledger.received,
            sent: ledger.sent,
            bytes_received: self.meter.bytes_received,
            bytes_sent: self.meter.bytes_sent,
            ring_depth: rings.depth(),
            ring_backlog_bytes: shard.readings().ring_backlog_bytes(),
            sockets: self.io.counters(),
            websocket: self.streams.as_ref().map(Streams::counters),
            sizes: shard.readings().sizes(),
        };
        ShardReading {
            stats,
            ledger,
            time_in_hub: self.meter.time_in_hub,
            client_drops: shard.readings().client_drops(),
            slow_path_warnings: shard.readings().slow_path_warnings(),
            r2r: self.r2r.read(),
        }
    }
}
