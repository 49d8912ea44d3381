//! The control plane. It runs on one thread, sees no message data, and steers the shards by
//! [`Command`]s.

mod admission;
mod commanders;
mod failures;
mod fleet;
mod flows;
mod generations;
mod holds;
mod ids;
mod index;
mod listing;
mod machines;
mod mistakes;
mod operations;
mod presence;
mod publish;
mod quotas;
mod requests;
mod review;
mod revocations;
mod subscribe;
mod terms;
mod warnings;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use admission::Knock;
pub use commanders::Commanders;
pub use fleet::{FleetOutput, PeerState, PeerStatus};
pub use holds::Hold;
pub use listing::{ClientEntry, FlowEntry, Withheld};
pub use operations::HubCall;
pub use review::Closed;

use super::Settings;
use super::message::{Command, ConnectionKey, Event};
use super::policy::Policy;
use super::rules::Subject;
use crate::flow::{WINDOW_BYTES, cost};
use crate::identity::{PublicKey, Role, SecretKey};
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{Control, Kind, Refusal, RefusalCode, RequestId};
use crate::wire::frame::{ChannelId, FlowId};
use crate::wire::hello::Farewell;
use admission::Gate;
use flows::Flows;
use ids::{ByChannel, Slots};
use index::InterestIndex;
use operations::Operations;
use presence::Identity;
use subscribe::{Delivery, Interest};

/// How long a hub that is shutting down goes on delivering what it holds.
const DRAIN_TIME: Duration = Duration::from_secs(3);

pub struct Directory {
    settings: Settings,
    policy: Policy,
    holds: holds::Holds,
    gate: Gate,
    fleet: fleet::Fleet,
    shards: Vec<ShardSlots>,
    clients: BTreeMap<ConnectionKey, Box<Client>>,
    identities: HashMap<Arc<str>, Identity>,
    homes: HashMap<Arc<str>, quotas::Home>,
    machines: machines::Machines,
    /// How many flows are promised to publish requests that wait.
    reserved_flows: usize,
    flows: Flows,
    revocations: revocations::Revocations,
    interests: InterestIndex,
    deliveries: ByChannel<Delivery>,
    operations: Operations,
    timers: BTreeSet<(Time, Timer)>,
    outputs: Vec<Output>,
    drops: Drops,
    draining: bool,
}

/// What the directory asks of whoever runs it.
pub enum Output {
    Command(usize, Command),
    /// To be answered with [`Directory::answer`].
    Call(HubCall),
}

#[derive(Clone, Default)]
struct ShardSlots {
    connections: Slots,
    sources: Slots,
    deliveries: Slots,
}

/// One connection, from its welcome on.
struct Client {
    name: Arc<str>,
    role: Role,
    key: PublicKey,
    instance: u64,
    /// Whether its credential is for a pattern of names.
    is_by_pattern: bool,
    /// Known only of a robot, and only if it says.
    machine: Option<Box<machines::Machine>>,
    /// What it says that it runs.
    software: Arc<str>,
    connected_at: Time,
    /// Set until the handshake takes effect.
    ephemeral: Option<[u8; 32]>,
    closing: bool,
    /// When it made its latest control message.
    last_asked: Time,
    /// It is another hub, which has applied its own rules to its own clients.
    is_link: bool,
    publications: usize,
    interests: BTreeMap<RequestId, Interest>,
    /// The interests that have not been offered all the flows that were there before them.
    catching_up: BTreeSet<RequestId>,
    unanswered_offers: usize,
    services: BTreeMap<RequestId, Arc<str>>,
    /// The calls that it has made and those that it is serving.
    calls: BTreeSet<u64>,
    requests: requests::Requests,
    /// The cost of its control messages that has not been returned as credit.
    handled: u64,
    usage: quotas::Usage,
    hold: holds::HoldProgress,
}

impl Client {
    /// Whether its request may be a straggler from the run that `successor` has replaced.
    fn predates(&self, successor: &Client) -> bool {
        self.name == successor.name
            && self.connected_at.max(self.last_asked) < successor.connected_at
    }

    fn new(now: Time, name: Arc<str>, role: Role, key: PublicKey, instance: u64) -> Client {
        Client {
            name,
            role,
            key,
            instance,
            software: "".into(),
            connected_at: now,
            last_asked: now,
            ephemeral: None,
            closing: false,
            is_link: false,
            publications: 0,
            interests: Default::default(),
            catching_up: Default::default(),
            unanswered_offers: 0,
            services: Default::default(),
            calls: Default::default(),
            requests: Default::default(),
            is_by_pattern: false,
            machine: None,
            handled: 0,
            usage: Default::default(),
            hold: Default::default(),
        }
    }

    fn machine_id(&self) -> Option<u64> {
        self.machine.as_ref().map(|machine| machine.id)
    }

    fn subject(&self) -> Subject<'_> {
        (&self.name, self.role)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Call(u64),
    /// Try again to take this flow from an idle holder.
    Handover(u64),
    /// The control plane has more old flows to look through for this client.
    CatchUp(ConnectionKey),
    Fleet,
}

/// How much state the directory holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirectorySizes {
    pub connections: usize,
    pub identities: usize,
    pub flows: usize,
    /// Latched values that outlive their publishers.
    pub retained: usize,
    pub subscriptions: usize,
    pub deliveries: usize,
    pub services: usize,
    pub calls: usize,
    /// Entries in the indexes, timers and slots behind the above.
    pub bookkeeping: usize,
}

impl Directory {
    pub fn new(secret: SecretKey, settings: Settings) -> Directory {
        Directory {
            policy: Policy::new(settings.rules.clone()),
            holds: Default::default(),
            gate: Gate::new(secret),
            fleet: Default::default(),
            shards: vec![ShardSlots::default(); settings.shards],
            clients: BTreeMap::new(),
            identities: HashMap::new(),
            homes: HashMap::new(),
            machines: Default::default(),
            reserved_flows: 0,
            flows: Flows::new(settings.shards),
            revocations: Default::default(),
            interests: InterestIndex::default(),
            deliveries: ByChannel::new(settings.shards, ChannelId::to_client),
            operations: Operations::default(),
            timers: BTreeSet::new(),
            outputs: Vec::new(),
            drops: Drops::default(),
            draining: false,
            settings,
        }
    }

    /// Takes any event but a hello, which goes to [`handle_hello`](Directory::handle_hello).
    pub fn handle_event(&mut self, now: Time, event: Event) {
        self.fleet.now = now;
        match event {
            Event::Hello(..) => self.drops.add(DropReason::HandshakeOverload, 1),
            Event::Established(key) => self.establish(now, key),
            Event::Link(key, event) => self.handle_link_event(now, key, event),
            Event::Control(key, origin, message) => self.handle_control(now, key, origin, &message),
            Event::Silent(key, since) => self.handle_silence(now, key, since),
            Event::Queued(key, bytes) => self.handle_queued(key, bytes),
            Event::ConnectionClosed(key, farewell) => self.forget_client(now, key, farewell),
            Event::SourceClosed(flow, latched) => self.handle_source_closed(now, flow, latched),
            Event::SourceBusy(flow, last_data) => self.handle_source_busy(flow, last_data),
            Event::Faulted(flow, fault) => self.log_fault(flow, fault),
            Event::SlowPath(flow, warning) => self.handle_slow_path(flow, warning),
            Event::DeliveryClosed(flow) => self.handle_delivery_closed(now, flow, false),
            Event::DeliveryMissed(flow) => self.handle_delivery_closed(now, flow, true),
        }
    }

    /// The client that an event comes from. Such events must keep their order among themselves,
    /// and any other may pass them.
    pub fn identity_behind(&self, event: &Event) -> Option<Arc<str>> {
        let (Event::Established(key) | Event::Control(key, ..) | Event::ConnectionClosed(key, _)) =
            event
        else {
            return None;
        };
        // A link speaks for all the clients of another hub, so one client's share would starve it.
        self.clients.get(key).filter(|client| !client.is_link).map(|client| client.name.clone())
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.fleet.now = now;
        while let Some(&(deadline, timer)) = self.timers.first().filter(|first| first.0 <= now) {
            self.timers.remove(&(deadline, timer));
            match timer {
                Timer::Call(call) => self.time_out(call),
                Timer::Handover(generation) => self.ask_holder(now, generation),
                Timer::CatchUp(key) => self.catch_up(now, key),
                Timer::Fleet => self.fleet_tick(now),
            }
        }
        for name in self.machines.take_due(now) {
            self.review_machines(now, &name);
        }
    }

    pub fn deadline(&self) -> Time {
        self.timers.first().map_or(Time::NEVER, |first| first.0).min(self.machines.deadline())
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Cuts off every client whose key is not among these, and drops what such keys have latched.
    pub fn retain_keys(&mut self, active: &HashSet<PublicKey>) {
        let revoked = self
            .clients
            .iter()
            .filter(|(_, client)| !client.is_link && !active.contains(&client.key));
        for key in revoked.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.disconnect(key, Farewell::Revoked);
        }
        let gone = self.revocations.update(active, &self.flows);
        self.revocations.revoke(&gone, &mut self.flows);
        self.tell_revoked(&gone);
    }

    /// For whoever runs the directory to save, and to restore.
    pub fn commanders(&mut self) -> &mut Commanders {
        &mut self.flows.commanders
    }

    /// Starts a graceful shutdown, which is over once [`is_drained`](Directory::is_drained).
    pub fn drain(&mut self, now: Time) {
        if !std::mem::replace(&mut self.draining, true) {
            (0..self.shards.len())
                .for_each(|shard| self.command(shard, Command::Drain(now + DRAIN_TIME)));
        }
    }

    pub fn is_drained(&self) -> bool {
        self.draining && self.clients.is_empty()
    }

    /// Handshakes and control messages that were dropped here.
    pub fn drops(&self) -> &Drops {
        &self.drops
    }

    pub fn sizes(&self) -> DirectorySizes {
        let slots = |shard: &ShardSlots| {
            shard.connections.in_use() + shard.sources.in_use() + shard.deliveries.in_use()
        };
        DirectorySizes {
            connections: self.clients.len() - self.gate.pending() - self.fleet.link_count(),
            identities: self.identities.len(),
            flows: self.flows.live_count(),
            retained: self.flows.retained_count(),
            subscriptions: self
                .clients
                .values()
                .filter(|client| !client.is_link)
                .map(|client| client.interests.len())
                .sum(),
            deliveries: self.deliveries.len(),
            services: self.operations.service_count(),
            calls: self.operations.call_count(),
            bookkeeping: self.shards.iter().map(slots).sum::<usize>()
                + self.flows.index_entries()
                + self.interests.len()
                + self.homes.len()
                + self.machines.len()
                + self.reserved_flows
                + self.fleet.entries()
                + self.timers.len(),
        }
    }

    /// False if the connection has gone or is going.
    fn credit_control(&mut self, key: ConnectionKey, cost: u64) -> bool {
        let Some(client) = self.clients.get_mut(&key).filter(|client| !client.closing) else {
            return false;
        };
        client.handled += cost;
        if client.handled >= WINDOW_BYTES / 8 {
            let handled = std::mem::take(&mut client.handled);
            self.command(key.id.shard(), Command::Handled(key, handled));
        }
        true
    }

    fn handle_control(&mut self, now: Time, key: ConnectionKey, origin: Time, message: &[u8]) {
        if !self.credit_control(key, cost(message.len())) {
            return;
        }
        self.clients.entry(key).and_modify(|client| client.last_asked = origin);
        self.review_machines_of(now, key);
        match Control::parse(message) {
            Some((_, Control::PublishRequest(request))) => {
                self.handle_publish_request(now, key, request)
            }
            Some((flow, Control::PublishResponse(response))) => {
                self.handle_acceptance(now, key, flow, &response);
            }
            Some((_, Control::SubscribeRequest(request))) => {
                self.handle_subscribe(now, key, request)
            }
            Some((_, Control::Withdraw(withdraw))) => {
                self.withdraw_interest(key, withdraw.request);
                self.withdraw_service(key, withdraw.request);
                self.withdraw_call(key, withdraw.request);
                self.withdraw_waiting(key, withdraw.request);
            }
            Some((_, Control::ServeRequest(request))) => {
                self.handle_serve_request(now, key, request)
            }
            Some((_, Control::OperationRequest(request))) => self.handle_call(now, key, request),
            Some((_, Control::OperationResponse(response))) => {
                self.handle_outcome(key, response.request, Ok(response.result));
            }
            Some((_, Control::OperationError(failure))) => {
                self.handle_server_error(key, failure);
            }
            Some((_, Control::Hold(echo))) => self.handle_hold_echo(key, echo),
            _ => self.handle_mistake(key, message),
        }
    }

    /// Tells whoever waits on a message that the hub could not use it, and why.
    fn handle_mistake(&mut self, key: ConnectionKey, message: &[u8]) {
        self.drops.add(DropReason::MalformedFrame, 1);
        let Some((kind, flow)) = Control::peek(message) else { return };
        let json = Control::body(message);
        let refusal = invalid(mistakes::in_control(kind, json));
        tracing::info!(name = %self.clients[&key].name, why = %refusal, "refused a message");
        match (kind, mistakes::request_number(json)) {
            (Kind::SubscribeRequest, Some(id)) => self.respond((key, id), Some(refusal), None),
            (Kind::PublishRequest, Some(id)) => self.send_publish_refusal(key, id, refusal),
            (Kind::ServeRequest, Some(id)) => self.respond_to_server(key, id, Some(refusal)),
            (Kind::OperationRequest, Some(id)) => self.refuse_call(key, (id, ""), refusal),
            (Kind::PublishResponse, _) => self.reject_acceptance(key, flow, refusal.message),
            (Kind::OperationResponse | Kind::OperationError, Some(id)) => {
                let message = format!("the server's answer could not be read: {refusal}");
                self.handle_outcome(key, id, Err(Refusal::new(RefusalCode::Failed, message)));
                self.send(key, flow, &Control::Mistake(refusal));
            }
            _ => self.send(key, flow, &Control::Mistake(refusal)),
        }
    }

    /// Two requests with one number could not be told apart in what follows.
    fn check_request_number(&self, key: ConnectionKey, request: RequestId) -> Result<(), Refusal> {
        // A link's interests are numbered by this hub, and its calls by the other.
        let Some(client) = self.clients.get(&key).filter(|it| !it.is_link) else { return Ok(()) };
        let is_used = client.interests.contains_key(&request)
            || client.services.contains_key(&request)
            || client.requests.calls.contains_key(&request)
            || client.requests.is_reserved(request)
            || client.requests.generation(request).is_some_and(|it| self.publishes(key, it))
            || self.waiting_services(key).any(|waiting| waiting == request);
        match is_used {
            true => Err(invalid(format!("the request number {request} is in use"))),
            false => Ok(()),
        }
    }

    fn disconnect(&mut self, key: ConnectionKey, farewell: Farewell) {
        if self
            .clients
            .get_mut(&key)
            .is_some_and(|client| !std::mem::replace(&mut client.closing, true))
        {
            self.command(key.id.shard(), Command::Close(key, farewell));
            self.withdraw_all(key);
        }
    }

    fn withdraw_all(&mut self, key: ConnectionKey) {
        self.review_machines_of(self.fleet.now, key);
        let interests =
            self.clients.get(&key).into_iter().flat_map(|client| client.interests.keys());
        for request in interests.copied().collect::<Vec<_>>() {
            self.withdraw_interest(key, request);
        }
        self.abandon_operations(key);
    }

    fn forget_client(&mut self, now: Time, key: ConnectionKey, farewell: Farewell) {
        self.withdraw_all(key);
        self.release_reservations(key);
        let Some(client) = self.clients.remove(&key) else { return };
        self.shards[key.id.shard()].connections.release(key.id.slot());
        self.leave_home(&client);
        match client.ephemeral {
            None if client.is_link => self.forget_link(now, key, farewell),
            Some(ephemeral) => self.gate.settle(&ephemeral),
            None => {
                self.leave((client.instance, key), &client.name, farewell);
                self.close_account(&client);
            }
        }
    }

    fn command(&mut self, shard: usize, command: Command) {
        self.outputs.push(Output::Command(shard, command));
    }

    fn send(&mut self, key: ConnectionKey, flow: FlowId, message: &Control) {
        self.command(key.id.shard(), Command::Send(key, message.encode(flow)));
    }

    fn refuse_if_draining(&self) -> Result<(), Refusal> {
        match self.draining {
            true => Err(Refusal::new(RefusalCode::ShuttingDown, "the hub is shutting down")),
            false => Ok(()),
        }
    }
}

fn invalid(problem: impl ToString) -> Refusal {
    Refusal::new(RefusalCode::Invalid, problem)
}

/// Refuses one more of `what` when there are `limit` already.
fn check_limit(count: usize, limit: usize, what: &str) -> Result<(), Refusal> {
    match count < limit {
        true => Ok(()),
        false => Err(Refusal::new(
            RefusalCode::LimitReached,
            format!("the hub allows at most {limit} {what}"),
        )),
    }
}
