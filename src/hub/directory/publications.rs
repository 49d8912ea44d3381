//! What each connection publishes, and the room that is kept for its requests while they wait.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::flows::{Flow, Flows};
use super::peers::Peer;
use super::quotas::Quotas;
use super::refusals::{Checked, check_limit, invalid};
use super::tables::{ByRequest, RequestKey};
use crate::flow::name::check_originals;
use crate::hub::message::ConnectionKey;
use crate::hub::policy::Policy;
use crate::wire::control::{PublishRequest, Refusal, RefusalCode, RequestId};
use crate::wire::qos::Qos;

#[derive(Default)]
pub struct Publications {
    limit_per_connection: usize,
    by_connection: FxHashMap<ConnectionKey, Published>,
    reservations: ByRequest<Reservation>,
    /// How many of those count against the hub's limit on flows.
    reserved_flows: usize,
}

#[derive(Default)]
struct Published {
    open: usize,
    /// How many of its reservations count against its own limit.
    reserved: usize,
    /// The generation that each request was granted. Those that have ended are swept out later.
    granted: HashMap<RequestId, u64>,
}

/// The limits that a publish request counts against while it waits, so that no holder is evicted
/// for a claimant that is then refused. It needs no room where the holder will leave it some.
struct Reservation {
    of_connection: bool,
    of_identity: bool,
    of_hub: bool,
}

/// What a publish request will be given, once it has its name.
pub struct Grant {
    pub key: RequestKey,
    pub request: PublishRequest,
    pub name: Arc<str>,
    pub qos: Qos,
    /// A sentence for each way in which it differs from the request.
    pub changes: Vec<String>,
}

impl Grant {
    pub fn new(client: &Peer, request: PublishRequest, policy: &Policy) -> Checked<Grant> {
        let (asked, name) = (&request.flow, client.resolve(&request.flow.name)?);
        asked.qos.check().map_err(invalid)?;
        asked.schema.iter().try_for_each(|schema| schema.check()).map_err(invalid)?;
        check_originals(&asked.originals).map_err(invalid)?;
        let (qos, changes) = policy.grant_publisher(client.actor(), &name, &asked.qos)?;
        let admitted = request.minimum.unwrap_or_default().admit(&name, &qos);
        admitted.map_err(|why| Refusal::new(RefusalCode::QosNotAcceptable, why))?;
        Ok(Grant { key: RequestKey::new(client.key, request.request), request, name, qos, changes })
    }
}

impl Publications {
    pub fn new(limit_per_connection: usize) -> Publications {
        Publications { limit_per_connection, ..Publications::default() }
    }

    /// Checks the limits, and keeps room for the flow from then on.
    pub fn reserve(
        &mut self,
        client: &Peer,
        grant: &Grant,
        flows: &Flows,
        quotas: &mut Quotas,
    ) -> Checked {
        if self.is_reserved(grant.key) {
            return Ok(());
        }
        let flow = flows.named(&grant.name);
        let holder = flow.and_then(|flow| flow.publisher).map(|it| it.connection);
        let identity = flow.filter(|it| it.is_held_here()).and_then(|it| it.identity.as_ref());
        let reservation = Reservation {
            of_connection: holder != Some(client.key),
            of_identity: identity != Some(&client.name),
            of_hub: holder.is_none(),
        };
        let published = self.by_connection.entry(client.key).or_default();
        let count = match reservation.of_connection {
            true => published.open + published.reserved,
            false => self.reservations.count(client.key),
        };
        check_limit(count, self.limit_per_connection, "publications a connection")?;
        if reservation.of_hub {
            flows.check_room(self.reserved_flows)?;
        }
        if reservation.of_identity {
            quotas.check_flows(client)?;
            quotas.count_flows(client.key, 1);
        }
        published.reserved += usize::from(reservation.of_connection);
        self.reserved_flows += usize::from(reservation.of_hub);
        self.reservations.insert(grant.key, reservation);
        Ok(())
    }

    pub fn is_reserved(&self, key: RequestKey) -> bool {
        self.reservations.get(key).is_some()
    }

    pub fn release(&mut self, key: RequestKey, quotas: &mut Quotas) {
        let Some(reservation) = self.reservations.remove(key) else { return };
        let published = self.by_connection.entry(key.connection).or_default();
        published.reserved -= usize::from(reservation.of_connection);
        self.reserved_flows -= usize::from(reservation.of_hub);
        quotas.count_flows(key.connection, -isize::from(reservation.of_identity));
    }

    /// Counts a flow that opens or ends, against its publisher if it has one.
    pub fn count_flow(&mut self, flow: &Flow, change: isize, quotas: &mut Quotas) {
        let Some(publisher) = flow.publisher else { return };
        let open = &mut self.by_connection.entry(publisher.connection).or_default().open;
        *open = open.saturating_add_signed(change);
        quotas.count_flows(publisher.connection, change);
    }

    pub fn record_grant(&mut self, key: RequestKey, generation: u64, flows: &Flows) {
        let Published { open, granted, .. } = self.by_connection.entry(key.connection).or_default();
        if granted.len() > 2 * *open {
            granted.retain(|_, generation| flows.running(*generation).is_some());
        }
        granted.insert(key.number, generation);
    }

    /// Whether a request waits for its name, or its flow is open.
    pub fn contains(&self, key: RequestKey, flows: &Flows) -> bool {
        let granted = self.by_connection.get(&key.connection).map(|it| &it.granted);
        self.is_reserved(key)
            || granted.and_then(|it| flows.running(*it.get(&key.number)?)).is_some()
    }

    /// A client's open flows, in no order.
    pub fn of<'a>(&self, key: ConnectionKey, flows: &'a Flows) -> impl Iterator<Item = &'a Flow> {
        let granted = self.by_connection.get(&key).into_iter().flat_map(|it| it.granted.values());
        granted.filter_map(|&generation| flows.running(generation))
    }

    pub fn count(&self, key: ConnectionKey) -> usize {
        self.by_connection.get(&key).map_or(0, |published| published.open)
    }

    pub fn forget(&mut self, key: ConnectionKey, quotas: &mut Quotas) {
        self.reservations.keys_of(key).into_iter().for_each(|it| self.release(it, quotas));
        self.by_connection.remove(&key);
    }

    pub fn entries(&self) -> usize {
        self.reserved_flows + self.by_connection.values().map(|it| it.open).sum::<usize>()
    }
}
