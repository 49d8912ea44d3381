//! One thread's units. Each is the library's own, so it resends, keeps alive and changes keys.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail};
use flowhub::net::Outbox;
use flowhub::r2r::unit::{Config, Event, Unit};
use flowhub::r2r::{Cipher, Field, Protection, Request, RequestError, SecretFile, Ticket};
use flowhub::time::Time;

use super::{Encryption, NodeTarget, PAYLOAD, neighbour, serial};
use crate::load::{Recorder, STAMP_BYTES};
use crate::plan::Plan;
use crate::target::Transport;
use crate::target::udp::Sockets;

/// How late a resend or a keepalive may be.
const TIMER_TICK: Duration = Duration::from_millis(5);

pub struct Units<'a> {
    target: &'a NodeTarget,
    plan: &'a Plan,
    indexes: &'a [usize],
    members: Vec<Option<Member>>,
    /// Apart from the units, so that looking through them is quick.
    deadlines: Vec<Time>,
    next_tick: Time,
    sockets: Sockets,
    outbox: Outbox,
}

struct Member {
    unit: Unit,
    /// Of its open requests, since a reply carries no payload.
    stamps: BTreeMap<Ticket, [u8; STAMP_BYTES]>,
}

impl<'a> Units<'a> {
    pub fn new(
        target: &'a NodeTarget,
        plan: &'a Plan,
        indexes: &'a [usize],
    ) -> anyhow::Result<Self> {
        Ok(Units {
            target,
            plan,
            indexes,
            members: indexes.iter().map(|_| None).collect(),
            deadlines: vec![Time::NEVER; indexes.len()],
            next_tick: Time::LONG_AGO,
            sockets: Sockets::new(indexes.len(), plan.seed)?,
            outbox: Outbox::default(),
        })
    }

    fn transmit(&mut self, now: Time, client: usize) {
        let Some(Member { unit, .. }) = &mut self.members[client] else { return };
        while let Some(message) = unit.poll_transmit(now) {
            self.outbox.push_copy(self.target.address.into(), false, &message);
        }
        self.deadlines[client] = unit.deadline();
        self.sockets.send(now, client, &mut self.outbox);
    }

    fn serve(&mut self, now: Time, client: usize, recorder: &mut Recorder) -> anyhow::Result<()> {
        let Some(Member { unit, stamps }) = &mut self.members[client] else { return Ok(()) };
        while let Some(event) = unit.poll_event() {
            match event {
                Event::Job(job) => unit.finish(now, job, Ok(())),
                Event::Outcome(ticket, outcome) => match (stamps.remove(&ticket), outcome) {
                    (Some(stamp), Ok(_)) => recorder.deliver(now, &stamp, false),
                    (_, outcome) => {
                        let is_refused = matches!(outcome, Err(RequestError::Refused(_)));
                        let reason = if is_refused { "refused" } else { "gave_up" };
                        *self.sockets.counters.drops.entry(reason).or_default() += 1;
                    }
                },
                Event::LoggedIn(id) => _ = self.target.ids[self.indexes[client]].set(id),
                Event::LoginRefused(reason) => bail!("the node refused a unit: {reason}"),
                Event::Disconnected | Event::LoggedOut => {}
            }
        }
        self.transmit(now, client);
        Ok(())
    }
}

impl Transport for Units<'_> {
    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        let (index, now) = (self.indexes[client], Time::now());
        self.sockets.open(client, self.target.address, self.plan.clients[index].link, false)?;
        let mut config =
            Config::new(SecretFile { serial: serial(index), ..self.target.secret.clone() });
        if self.target.encryption == Encryption::AesGcm {
            config.cipher = Cipher::AesGcm;
        }
        self.members[client] =
            Some(Member { unit: Unit::new(now, config)?, stamps: BTreeMap::new() });
        self.transmit(now, client);
        Ok(())
    }

    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool> {
        Ok(self.target.ids[self.indexes[client]].get().is_some())
    }

    fn leave(&mut self, client: usize) {
        (self.members[client], self.deadlines[client]) = (None, Time::NEVER);
        self.sockets.close(client, &mut self.outbox);
    }

    fn publish(
        &mut self,
        now: Time,
        client: usize,
        _: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        let receiver = self.target.ids[neighbour(self.plan, self.indexes[client])].get();
        let (Some(member), Some(&receiver)) = (&mut self.members[client], receiver) else {
            return Ok(false);
        };
        let mut request = Request::transfer(receiver, vec![Field::new(PAYLOAD, payload.to_vec())]);
        if self.target.encryption == Encryption::Plain {
            request.protection = Protection::Plain;
        }
        let ticket = match member.unit.request(request) {
            Err(RequestError::QueueFull) => return Ok(false),
            ticket => ticket?,
        };
        member.stamps.insert(ticket, *payload.first_chunk().context("a payload has a stamp")?);
        self.transmit(now, client);
        Ok(true)
    }

    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        let has_worked = self.sockets.wait(timeout)?;
        while let Some(client) = self.sockets.next_ready() {
            let Some(Member { unit, .. }) = &mut self.members[client] else { continue };
            self.sockets.receive(client, |now, datagram| unit.handle_message(now, datagram));
            self.serve(Time::now(), client, recorder)?;
        }
        let now = Time::now();
        if now >= self.next_tick {
            self.next_tick = now + TIMER_TICK;
            for client in 0..self.deadlines.len() {
                if self.deadlines[client] <= now {
                    // Timers run as it transmits, and may end a request.
                    self.transmit(now, client);
                    self.serve(now, client, recorder)?;
                }
            }
        }
        Ok(has_worked)
    }

    fn udp(&self) -> Option<&Sockets> {
        Some(&self.sockets)
    }
}
