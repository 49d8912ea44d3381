//! Drives one of the library's client state machines for each simulated client.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flowhub::client::core::{Core, Handle};
use flowhub::engine::cpu::prefetch;
use flowhub::flow::Payload;
use flowhub::time::Time;
use flowhub::{Class, Drops, Error, FlowState, Received, Since, SubscribeOptions};

use super::hub::Remote;
use super::route::Route;
use super::shared_payloads::{self, SharedPayloads};
use super::streams::Streams;
use super::udp::Sockets;
use super::{ClientCounters, Transport, Window};
use crate::emulator::Injector;
use crate::load::{Message, Recorder};
use crate::plan::Plan;

const TIMERS_PER_TURN: usize = 64;

pub(super) struct HubClients<'a> {
    plan: &'a Plan,
    indexes: &'a [usize],
    hubs: &'a [Remote],
    clients: Vec<Option<Client>>,
    route: Route,
    /// An entry counts only while it matches its client's `armed`.
    timers: BinaryHeap<Reverse<(Time, usize)>>,
    changed: Vec<Handle>,
    /// The client that published last. Its next messages may share the datagram.
    unflushed: Option<(usize, Time)>,
    /// The client whose outbox has the buffers. They are passed on, and so stay in the cache.
    buffers_with: usize,
    shared: SharedPayloads,
    /// The subscribers of saturating flows. One is read in each turn, or it would wait behind all
    /// the publishers, and the hub would take that for a slow link.
    readers: VecDeque<usize>,
    departed_drops: Drops,
    /// For saturating flows that are read from the store.
    window: Option<Window<'a>>,
}

struct Client {
    core: Core,
    armed: Time,
    /// Handles count up, so the publications' need no list.
    first_publication: Handle,
    /// With whether each is thinned.
    subscriptions: Vec<(Handle, bool)>,
    hub: SocketAddr,
    unopened_flows: usize,
}

impl<'a> HubClients<'a> {
    pub fn new(plan: &'a Plan, indexes: &'a [usize], hubs: &'a [Remote]) -> anyhow::Result<Self> {
        let by_udp = hubs.iter().filter(|hub| hub.websocket.is_none()).count();
        let route = match by_udp {
            0 => Route::WebSocket(Streams::new(indexes.len())?),
            _ if by_udp < hubs.len() => {
                anyhow::bail!("give all the hubs by UDP, or all by WebSocket")
            }
            _ => Route::Udp(Sockets::new(indexes.len(), plan.seed ^ indexes[0] as u64)?),
        };
        let reads = |&index: &usize| {
            plan.saturates() && !plan.clients[indexes[index]].subscriptions.is_empty()
        };
        Ok(HubClients {
            plan,
            indexes,
            hubs,
            clients: indexes.iter().map(|_| None).collect(),
            route,
            timers: BinaryHeap::new(),
            changed: Vec::new(),
            unflushed: None,
            buffers_with: 0,
            shared: SharedPayloads::default(),
            readers: if by_udp > 0 {
                (0..indexes.len()).filter(reads).collect()
            } else {
                VecDeque::new()
            },
            departed_drops: Drops::default(),
            window: (plan.saturates() && plan.only_stores())
                .then(|| Window::new(&hubs[0].in_flight)),
        })
    }

    /// The last holder must have been flushed.
    #[inline]
    fn pass_buffers(&mut self, index: usize) {
        let holder = std::mem::replace(&mut self.buffers_with, index);
        if let Ok([Some(holder), Some(next)]) = self.clients.get_disjoint_mut([holder, index]) {
            std::mem::swap(holder.core.outbox(), next.core.outbox());
        }
    }

    #[inline]
    fn flush(&mut self, now: Time, index: usize) {
        let Some(client) = &mut self.clients[index] else { return };
        client.core.flush(now);
        let deadline = client.core.deadline();
        self.route.send(now, index, client.core.outbox());
        if deadline < client.armed {
            client.armed = deadline;
            self.timers.push(Reverse((deadline, index)));
        }
    }

    /// Takes all that a client has received, and sends what that calls for.
    fn serve(&mut self, index: usize, recorder: &mut Recorder) -> Result<(), Error> {
        let Some(client) = &mut self.clients[index] else { return Ok(()) };
        client.core.check()?;
        let now = Time::now();
        let mut changed = std::mem::take(&mut self.changed);
        changed.extend(client.core.take_changes());
        for handle in changed.drain(..) {
            let found = client.subscriptions.binary_search_by_key(&handle, |found| found.0);
            let Ok(is_thinned) = found.map(|at| client.subscriptions[at].1) else { continue };
            while let Some(received) =
                client.core.take_runs(now, handle, NonZeroU32::MAX, |view| {
                    view.run
                        .messages()
                        .for_each(|payload| recorder.deliver(now, payload, is_thinned));
                    if let Some(window) = &self.window {
                        let bytes: usize = view.run.messages().map(<[u8]>::len).sum();
                        window.in_flight.fetch_sub(bytes as i64, Relaxed);
                    }
                })?
            {
                match received {
                    Received::Opened(flow) if flow.name[1..].starts_with(&self.hubs[0].prefix) => {
                        client.unopened_flows = client.unopened_flows.saturating_sub(1);
                    }
                    _ => {}
                }
            }
        }
        self.changed = changed;
        self.flush(now, index);
        Ok(())
    }

    fn run_timers(&mut self, now: Time, recorder: &mut Recorder) -> Result<bool, Error> {
        for count in 0..TIMERS_PER_TURN {
            let Some(&Reverse((due, index))) = self.timers.peek().filter(|first| first.0.0 <= now)
            else {
                return Ok(count > 0);
            };
            self.timers.pop();
            if let Some(client) = self.clients[index].as_mut().filter(|found| found.armed == due) {
                client.armed = Time::NEVER;
                self.serve(index, recorder)?;
            }
        }
        Ok(true)
    }
}

impl Transport for HubClients<'_> {
    fn join(&mut self, index: usize) -> anyhow::Result<()> {
        let (now, planned) = (Time::now(), &self.plan.clients[self.indexes[index]]);
        let remote = &self.hubs[self.indexes[index] % self.hubs.len()];
        let (credential, hub) = (remote.home(self.plan, self.indexes[index]), remote.address);
        let called = remote.websocket.as_ref().map_or(hub.to_string(), |(url, _)| url.to_string());
        let mut core = Core::new(now, &credential, vec![called], fastrand::u64(..));
        let (mut handles, mut sends_commands) = (Vec::new(), false);
        for publication in &planned.publications {
            let qos = self.plan.kinds[usize::from(publication.kind)].qos;
            sends_commands |= qos.class == Class::Command;
            handles.push(core.advertise(now, &publication.name, qos.into())?);
        }
        assert!(handles.windows(2).all(|pair| pair[1] == pair[0] + 1));
        let mut subscriptions = Vec::new();
        let from_store = self.plan.only_stores();
        for (subscription, number) in planned.subscriptions.iter().zip(1..) {
            let (mut options, rate) = (SubscribeOptions::new(), subscription.max_rate_hz);
            if from_store && rate.is_none() {
                // A name would outlast the run on another's hub.
                options.durable = remote.is_own().then(|| format!("load-{number}"));
                options.since = Some(Since::Now);
            }
            let options =
                rate.into_iter().fold(options, |it, rate| it.best_effort().max_rate(rate));
            subscriptions
                .push((core.subscribe(now, &subscription.pattern, options)?, rate.is_some()));
        }
        match &mut self.route {
            Route::Udp(sockets) => {
                core.set_socket_bytes(sockets.open(index, hub, planned.link, sends_commands)?)
            }
            Route::WebSocket(streams) => {
                let (_, connector) = remote.websocket.as_ref().expect("all hubs have one");
                streams.open(index, connector.clone(), planned.link)?
            }
        }
        self.clients[index] = Some(Client {
            core,
            armed: Time::NEVER,
            first_publication: handles.first().copied().unwrap_or_default(),
            subscriptions,
            hub,
            unopened_flows: planned
                .subscriptions
                .iter()
                .filter(|_| !from_store)
                .map(|it| it.flows)
                .sum(),
        });
        self.flush(now, index);
        Ok(())
    }

    fn is_ready(&mut self, index: usize) -> anyhow::Result<bool> {
        let Some(client) = &self.clients[index] else { return Ok(false) };
        client.core.check()?;
        if !client.core.is_connected()
            && let (refusal, true) = client.core.obstacle()
        {
            return Err(refusal.into());
        }
        let mut is_ready = client.core.is_connected();
        let publications = self.plan.clients[self.indexes[index]].publications.len();
        for handle in (client.first_publication..).take(publications) {
            let status = client.core.publication(handle).ok_or(Error::Closed)?;
            status.error.map_or(Ok(()), Err)?;
            is_ready &= status.state == FlowState::Active;
        }
        for &(handle, _) in &client.subscriptions {
            is_ready &= client.core.is_subscribed(handle)?;
        }
        Ok(is_ready)
    }

    fn obstacle(&self, index: usize) -> Option<String> {
        let core = &self.clients[index].as_ref()?.core;
        (!core.is_connected()).then(|| core.obstacle().0.to_string())
    }

    fn unopened_flows(&self) -> usize {
        let unopened = |client: &Client| {
            client.unopened_flows + usize::from(!client.core.is_control_confirmed())
        };
        self.clients.iter().flatten().map(unopened).sum()
    }

    fn leave(&mut self, index: usize) {
        let Some(Client { mut core, .. }) = self.clients[index].take() else { return };
        let now = Time::now();
        core.close(now);
        core.flush(now);
        self.route.close(index, core.outbox());
        self.departed_drops += &core.ledger().drops;
    }

    #[inline]
    fn prefetch(&self, batch: &[(i64, Message)]) {
        let slots =
            batch.iter().map(|(_, message)| (&self.clients[message.client as usize], message));
        slots.clone().for_each(|(slot, _)| flowhub::cache::prefetch_value(Some(slot), prefetch));
        let publications = slots.filter_map(|(slot, message)| {
            let Client { core, first_publication, .. } = slot.as_ref()?;
            Some((core, first_publication + Handle::from(message.publication)))
        });
        publications.clone().for_each(|(core, handle)| core.prefetch_connection(handle, prefetch));
        publications.for_each(|(core, handle)| core.prefetch_flow(handle, prefetch));
    }

    #[inline]
    fn publish(
        &mut self,
        now: Time,
        index: usize,
        publication: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        Ok(self.publish_many(now, (index, publication), payload, 1)? == 1)
    }

    #[inline]
    fn publish_many(
        &mut self,
        now: Time,
        (index, publication): (usize, usize),
        payload: &[u8],
        most: u64,
    ) -> anyhow::Result<u64> {
        let mut audience = 0;
        if let Some(window) = &mut self.window {
            let planned = &self.plan.clients[self.indexes[index]].publications[publication];
            if planned.timing.rate_hz().is_none() && !window.has_room(now, payload.len(), 0) {
                return Ok(0);
            }
            audience = planned.audience as usize;
        }
        if let Some((other, _)) = self.unflushed.replace((index, now)).filter(|it| it.0 != index) {
            self.flush(now, other);
        }
        self.pass_buffers(index);
        let Some(Client { core, first_publication, .. }) = &mut self.clients[index] else {
            return Ok(0);
        };
        let handle = *first_publication + publication as Handle;
        let taken = match most {
            _ if payload.len() >= shared_payloads::LEAST_BYTES => {
                let shared = Payload::Shared(self.shared.share(payload));
                let mut publish = || core.publish_since(now, handle, now, shared.clone());
                publish().map(|()| 1 + (1..most).take_while(|_| publish().is_ok()).count())
            }
            1 => core.publish(now, handle, payload).map(|()| 1),
            _ => core.publish_many(now, handle, now, std::iter::repeat_n(payload, most as usize)),
        };
        match taken {
            Ok(taken) => {
                if let Some(window) = &self.window {
                    window.in_flight.fetch_add((taken * payload.len() * audience) as i64, Relaxed);
                }
                Ok(taken as u64)
            }
            Err(Error::Full) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }

    fn poll(&mut self, mut timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        if let Some((index, now)) = self.unflushed.take() {
            self.flush(now, index);
        }
        if let Some(first) = self.timers.peek().filter(|_| !timeout.is_zero()) {
            timeout = timeout.min(first.0.0.since(Time::now()));
        }
        let has_worked = self.route.wait(timeout)?;
        let mut reader = self.readers.pop_front().inspect(|&it| self.readers.push_back(it));
        while let Some(index) = self.route.next_ready().or_else(|| reader.take()) {
            reader.take_if(|it| *it == index);
            if let Some(Client { core, hub, .. }) = &mut self.clients[index] {
                self.route.receive(index, *hub, core)?;
                self.serve(index, recorder)?;
            }
        }
        Ok(self.run_timers(Time::now(), recorder)? || has_worked)
    }

    fn counters(&self) -> ClientCounters {
        let mut drops = self.departed_drops;
        self.clients.iter().flatten().for_each(|client| drops += &client.core.ledger().drops);
        ClientCounters { drops: super::hub::losses(&drops), ..self.route.counters().clone() }
    }

    fn use_injector(&mut self, injector: Injector) {
        if let Route::Udp(sockets) = &mut self.route {
            sockets.injector = Some(injector);
        }
    }

    fn udp(&self) -> Option<&Sockets> {
        if let Route::Udp(sockets) = &self.route { Some(sockets) } else { None }
    }
}
