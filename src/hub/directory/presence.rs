//! Who is connected. Each robot has a latched flow, `/presence/NAME`, for as long as it is.

use serde_json::json;
use smallvec::SmallVec;

use super::Directory;
use crate::hub::ConnectionKey;
use crate::identity::Role;
use crate::wire::hello::Farewell;
use crate::wire::qos::Qos;

/// A name that has at least one connection.
#[derive(Default)]
pub struct Identity {
    /// Sorted, with each connection's instance first, to find a client's older connections.
    pub(super) connections: SmallVec<[(u64, ConnectionKey); 1]>,
    pub(super) announced: bool,
    pub(super) account: super::quotas::Account,
}

impl Directory {
    pub(super) fn establish(&mut self, now: crate::time::Time, key: ConnectionKey) {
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
