//! Who is connected. Each robot has a latched flow, `/presence/NAME`, for as long as it is.
//! A robot that is connected from several machines has its names shared out by [`machines`].

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use smallvec::SmallVec;

use super::machines::{self, Connection, Names, Request, TIME_DOUBT, Waiting};
use super::subscribe::Occasion;
use super::{Client, Directory};
use crate::hub::ConnectionKey;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode, RequestId, Standby};
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;
use crate::wire::qos::{Class, Qos};

/// How long a robot's requests wait for another hub to say which machine has the robot there.
const REPORT_PATIENCE: Duration = Duration::from_secs(1);

/// A name that has at least one connection.
#[derive(Default)]
pub struct Identity {
    /// Sorted, with each connection's instance first, to find a client's older connections.
    pub(super) connections: SmallVec<[(u64, ConnectionKey); 1]>,
    pub(super) announced: bool,
    pub(super) account: super::quotas::Account,
}

impl Directory {
    pub(super) fn establish(&mut self, now: Time, key: ConnectionKey) {
        let Some(client) = self.clients.get_mut(&key) else { return };
        let Some(ephemeral) = client.ephemeral.take() else { return };
        self.gate.settle(&ephemeral);
        let (name, role, instance, public_key) =
            (client.name.clone(), client.role, client.instance, client.key);
        // Commands come and go all day, and would bury the robots.
        match role {
            Role::Robot => tracing::info!(%name, version = %client.software, "connected"),
            _ => tracing::debug!(%name, version = %client.software, "connected"),
        }

        let identity = self.identities.entry(name.clone()).or_default();
        let connections = &mut identity.connections;
        let first = connections.partition_point(|other| other.0 < instance);
        let older = connections[first..].iter().take_while(|older| older.0 == instance);
        let older: Vec<_> = older.map(|older| older.1).collect();
        let place = connections.partition_point(|&other| other < (instance, key));
        connections.insert(place, (instance, key));
        let is_first = role == Role::Robot && !std::mem::replace(&mut identity.announced, true);
        if is_first && !self.fleet.is_online_elsewhere(&name) {
            self.announce_online(&name);
        }
        self.tell_arrival(now, (&name, instance), is_first);
        self.compare_machines(now, key);
        for older in older {
            if self.clients.get(&older).is_some_and(|client| client.key == public_key) {
                self.disconnect(older, Farewell::Replaced);
            }
        }
        match self.open_account(key) {
            true => self.announce_hold(key),
            false => self.disconnect(key, Farewell::OverQuota),
        }
    }

    /// Only the end of its last connection takes a robot offline.
    pub(super) fn leave(
        &mut self,
        (instance, key): (u64, ConnectionKey),
        name: &str,
        farewell: Farewell,
    ) {
        let Some(identity) = self.identities.get_mut(name) else { return };
        match identity.announced || !matches!(farewell, Farewell::Done | Farewell::HubShutdown) {
            true => tracing::info!(name, why = %farewell, "disconnected"),
            false => tracing::debug!(name, why = %farewell, "disconnected"),
        }
        if let Ok(place) = identity.connections.binary_search(&(instance, key)) {
            identity.connections.remove(place);
        }
        if identity.connections.is_empty()
            && self.identities.remove(name).is_some_and(|gone| gone.announced)
        {
            self.tell_departure(name, farewell);
            self.announce_if_gone(name, farewell);
        }
    }

    pub(super) fn handle_silence(&mut self, now: Time, key: ConnectionKey, since: Option<Time>) {
        if let Some(machine) = self.clients.get_mut(&key).and_then(|it| it.machine.as_mut()) {
            machine.silent_since = since;
            self.review_machines_of(now, key);
        }
    }

    /// Starts to watch a robot whose new connection may not be its only machine's.
    fn compare_machines(&mut self, now: Time, key: ConnectionKey) {
        let client = &self.clients[&key];
        let (name, Some(id)) = (client.name.clone(), client.machine_id()) else { return };
        let machines = || self.clients_of(&name).filter_map(|(_, it)| it.machine.as_deref());
        let since = machines().filter(|it| it.id == id).fold(now, |since, it| since.min(it.since));
        if machines().any(|other| other.id != id) || self.fleet.is_online_elsewhere(&name) {
            self.machines.watch(now, &name);
        }
        self.set_machine_since(key, since);
    }

    fn set_machine_since(&mut self, key: ConnectionKey, since: Time) {
        if let Some(machine) = self.clients.get_mut(&key).and_then(|it| it.machine.as_mut()) {
            machine.since = since;
        }
    }

    pub(super) fn clients_of(&self, name: &str) -> impl Iterator<Item = (ConnectionKey, &Client)> {
        let connections = self.identities.get(name).into_iter().flat_map(|it| &it.connections);
        connections.filter_map(|&(_, key)| Some((key, &**self.clients.get(&key)?)))
    }

    /// Whether another machine may come first for the names that this connection asks for.
    pub(super) fn needs_review(&self, key: ConnectionKey) -> bool {
        let client = self.clients.get(&key).filter(|client| client.machine.is_some());
        client.is_some_and(|client| self.machines.get(&client.name).is_some())
    }

    pub(super) fn review_machines_of(&mut self, now: Time, key: ConnectionKey) {
        if let Some(client) = self.clients.get(&key) {
            self.machines.review_at(now, &client.name);
        }
    }

    pub(super) fn put_on_standby(
        &mut self,
        now: Time,
        key: ConnectionKey,
        name: Arc<str>,
        request: Request,
    ) {
        if let Some(client) = self.clients.get(&key) {
            let waiting = Waiting { connection: key, name, request, is_told: false };
            self.machines.watch(now, &client.name).add_waiting(waiting);
        }
    }

    pub(super) fn waiting_services(&self, key: ConnectionKey) -> impl Iterator<Item = RequestId> {
        let robot = self.clients.get(&key).and_then(|client| self.machines.get(&client.name));
        robot.into_iter().flat_map(move |robot| robot.waiting_services(key))
    }

    pub(super) fn withdraw_waiting(&mut self, key: ConnectionKey, request: RequestId) {
        let robot = self.clients.get(&key).and_then(|client| self.machines.get_mut(&client.name));
        let is_it = |it: &mut Waiting| (it.connection, it.request.number()) == (key, request);
        if robot.is_some_and(|robot| robot.waiting.extract_if(.., is_it).count() > 0) {
            self.release_reservation(key, request);
        }
    }

    /// Settles which of a robot's machines has each name, and acts on it.
    pub(super) fn review_machines(&mut self, now: Time, name: &Arc<str>) {
        let Some(robot) = self.machines.get_mut(name) else { return };
        let mut waiting = std::mem::take(&mut robot.waiting);
        waiting.retain(|waiting| self.is_still_wanted(waiting));
        let all = self.describe_connections(name, &waiting);
        let local = || all.iter().filter_map(|connection| Some((connection.key?, connection)));
        let awaits_report = self.exchange_reports(now, name, &all);
        for (key, connection) in local() {
            self.set_machine_since(key, connection.since);
            if let Some(lost) = connection.lost_name(&all).filter(|_| !self.clients[&key].closing) {
                if connection.silent_since.is_none() {
                    self.log_other_machine(key, lost);
                }
                self.disconnect(key, Farewell::OtherMachine);
            }
        }
        let patience =
            local().map(|(key, _)| self.clients[&key].connected_at + REPORT_PATIENCE).max();
        let unsettled_until = patience.filter(|&until| awaits_report && now < until);
        let is_alone = all.iter().all(|connection| connection.machine == all[0].machine);
        let Some(robot) = self.machines.get_mut(name) else { return };
        if let Some(until) = unsettled_until {
            robot.waiting = waiting;
            return self.machines.review_at(until, name);
        }
        robot.set_barred(&all);
        let mut cleared = Vec::new();
        for mut entry in waiting {
            let Some((_, own)) = local().find(|local| local.0 == entry.connection) else {
                continue;
            };
            let Some(other) = own.obstacle(&entry, &all) else {
                cleared.push(entry);
                continue;
            };
            // Until then, the other may turn out to be this robot before its reboot.
            let silence = Duration::from_millis(self.settings.timers.degraded_after_ms.into());
            let certain_at = own.since.max(other.since) + silence + TIME_DOUBT;
            if now < certain_at {
                self.machines.review_at(certain_at, name);
            } else if other.precedes(own) && !std::mem::replace(&mut entry.is_told, true) {
                self.tell_standby(&entry);
            }
            if let Some(robot) = self.machines.get_mut(name) {
                robot.waiting.push(entry);
            }
        }
        if !self.identities.contains_key(name)
            || (is_alone && !self.fleet.is_online_elsewhere(name))
        {
            self.machines.forget(name);
        }
        cleared.into_iter().for_each(|entry| self.resume(now, entry));
    }

    fn is_still_wanted(&self, waiting: &Waiting) -> bool {
        let client = self.clients.get(&waiting.connection).filter(|client| !client.closing);
        client.is_some_and(|client| match waiting.request {
            Request::Obey(request, generation) => {
                client.interests.contains_key(&request)
                    && self.flows.get(generation).is_some_and(|flow| flow.is_listed())
                    && !self.is_withheld((waiting.connection, request), generation)
            }
            _ => true,
        })
    }

    /// A robot's connections, on this hub and on others.
    fn describe_connections(&self, name: &str, waiting: &[Waiting]) -> Vec<Connection> {
        let is_lower = |link| self.fleet.is_lower_node(link);
        let mut all = self.machines.get(name).map(|it| it.elsewhere(is_lower)).unwrap_or_default();
        for (key, client) in self.clients_of(name) {
            let Some(machine) = &client.machine else { continue };
            let published = client.requests.generations().filter(|&it| self.publishes(key, it));
            let used = Names {
                published: published
                    .flat_map(|it| self.flows.get(it))
                    .map(|it| it.name.clone())
                    .collect(),
                served: client.services.values().cloned().collect(),
                obeyed: machine.obeys.iter().map(|(_, name)| name.clone()).collect(),
                all: false,
            };
            let mut wanted = if client.closing { Names::default() } else { used.clone() };
            let interests = client.interests.values();
            let obeying =
                interests.filter(|it| it.want.class.is_none_or(|it| it == Class::Command));
            wanted.obeyed.extend(obeying.map(|interest| interest.pattern.as_str().into()));
            for entry in waiting.iter().filter(|entry| entry.connection == key) {
                wanted.insert(&entry.request, entry.name.clone());
            }
            let machines::Machine { id, since, silent_since, .. } = **machine;
            // A robot that moves to this hub keeps its place.
            let same = all.iter().filter(|other| other.machine == id);
            let since = same
                .map(|other| other.since)
                .filter(|&it| it + TIME_DOUBT < since)
                .min()
                .unwrap_or(since);
            all.push(Connection {
                key: Some(key),
                machine: id,
                since,
                silent_since,
                wanted,
                used,
                came_before: Default::default(),
            });
        }
        all
    }

    fn resume(&mut self, now: Time, Waiting { connection: key, request, .. }: Waiting) {
        match request {
            _ if self.clients[&key].closing => {}
            Request::Publish(request) => self.handle_publish(now, key, request),
            Request::Serve(request) => self.handle_serve(now, key, &request),
            Request::Obey(request, generation) => {
                _ = self.offer((key, request), generation, Occasion::OldFlow)
            }
        }
    }

    fn tell_standby(&mut self, Waiting { connection: key, name, request, .. }: &Waiting) {
        self.log_other_machine(*key, name);
        let message = format!(
            "another machine with the credential of {} has {name}, and this one gets it once that \
             one has gone; give each machine its own credential with `flowhub enroll`",
            self.clients[key].name
        );
        let refusal = Refusal::new(RefusalCode::NameHeld, message);
        match *request {
            Request::Obey(request, _) => {
                self.respond((*key, request), Some(refusal), Some(name.clone()))
            }
            _ => {
                let notice = Standby { request: request.number(), refusal };
                self.send(*key, FlowId::CONTROL, &Control::Standby(notice));
            }
        }
    }

    fn log_other_machine(&self, key: ConnectionKey, refused: &str) {
        let client = &self.clients[&key];
        let from = client.machine.as_ref().map(|machine| tracing::field::display(machine.address));
        tracing::warn!(name = %client.name, refused, from, "a second machine is using this robot's credential");
    }

    pub(super) fn announce_online(&mut self, name: &str) {
        let online = json!({ "name": name, "online": true });
        self.publish(&presence_name(name), &Qos::reliable().latched(), online.to_string().into());
    }

    pub(super) fn announce_offline(&mut self, name: &str, farewell: Farewell) {
        let offline = json!({ "name": name, "online": false, "reason": farewell });
        self.publish(&presence_name(name), &Qos::reliable().latched(), offline.to_string().into());
        self.unpublish(&presence_name(name));
    }
}

fn presence_name(name: &str) -> String {
    format!("/presence/{name}")
}
