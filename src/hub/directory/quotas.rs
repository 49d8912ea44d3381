//! Each identity's quotas. Counts are kept here; a shard meters bytes, and reports in coarse
//! steps what it holds for a connection.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::outbox::Outbox;
use super::peers::{Peer, Peers};
use super::refusals::Checked;
use crate::hub::message::{Allowance, Command, ConnectionKey};
use crate::hub::rules::{Quota, Rules, Subject};
use crate::wire::control::{Refusal, RefusalCode};

/// A shard reports no less often than at each such part of the quota of queued bytes.
const FEWEST_STEPS: usize = 32;

/// Other hubs have no quota, and no entry here.
#[derive(Default)]
pub struct Quotas {
    rules: Arc<Rules>,
    accounts: HashMap<Arc<str>, Account>,
    connections: FxHashMap<ConnectionKey, (Arc<str>, Usage)>,
}

/// What one connection uses, or all of an identity's together.
#[derive(Default)]
struct Usage {
    flows: usize,
    queued_bytes: u64,
}

/// An identity has one for as long as it has a connection, even half made.
#[derive(Default)]
struct Account {
    /// Where its first connection went.
    home_shard: usize,
    connections: usize,
    quota: Quota,
    usage: Usage,
    /// These two are what its connections were last told.
    bytes_per_second: Option<u64>,
    step_bytes: u64,
}

impl Quotas {
    pub fn new(rules: Arc<Rules>) -> Quotas {
        Quotas { rules, ..Quotas::default() }
    }

    pub fn set_rules(&mut self, rules: Arc<Rules>, peers: &Peers, out: &mut Outbox) {
        self.rules = rules;
        peers.established_clients().for_each(|peer| self.refresh(peer, peers, out));
    }

    /// Handshakes that have not taken effect do not count, so replayed ones lock no one out.
    pub fn check_connections(&self, who: Subject, instance: u64, peers: &Peers) -> Checked {
        // A client that reconnects takes the place of its older connection.
        let others = peers.named(who.0).len() - peers.of_instance(who.0, instance).count();
        check_quota(others, self.rules.quota(who).connections, "connections")
    }

    /// The connections of a metered identity share a shard, and with it one meter.
    pub fn home_shard(&self, subject: Subject) -> Option<usize> {
        self.rules.quota(subject).bytes_per_second?;
        self.accounts.get(subject.0).map(|account| account.home_shard)
    }

    pub fn add(&mut self, peer: &Peer) {
        let new = Account { home_shard: peer.key.id.shard(), ..Account::default() };
        self.accounts.entry(peer.name.clone()).or_insert(new).connections += 1;
        self.connections.insert(peer.key, (peer.name.clone(), Usage::default()));
    }

    /// Looks up the quota of an established client, and tells the shards what has changed.
    pub fn refresh(&mut self, peer: &Peer, peers: &Peers, out: &mut Outbox) {
        let Some(account) = self.accounts.get_mut(&peer.name) else {
            return debug_assert!(false, "every client has an account");
        };
        let quota = self.rules.quota(peer.subject());
        let keys = || peers.named(&peer.name).map(|peer| peer.key);
        // Only a reload leaves a metered identity on several shards.
        let bytes_per_second = quota.bytes_per_second.map(|rate| {
            let shards = keys().fold(0u64, |shards, key| shards | 1 << key.id.shard());
            rate / u64::from(shards.count_ones())
        });
        // What goes unreported stays under half the quota, however many connections there are.
        let steps = FEWEST_STEPS.max(2 * keys().len().next_power_of_two());
        let mut step_bytes = quota.queued_bytes / steps as u64;
        if quota == account.quota {
            step_bytes = step_bytes.min(account.step_bytes);
        }
        let terms = (bytes_per_second, step_bytes);
        let is_news = terms != (account.bytes_per_second, account.step_bytes);
        (account.quota, (account.bytes_per_second, account.step_bytes)) = (quota, terms);
        for key in if is_news { keys().collect() } else { vec![peer.key] } {
            let allowance = Allowance { identity: peer.name.clone(), bytes_per_second, step_bytes };
            out.command(key.id.shard(), Command::Allow(key, Box::new(allowance)));
        }
    }

    /// For a connection that is no longer among `peers`.
    pub fn remove(&mut self, key: ConnectionKey, peers: &Peers, out: &mut Outbox) {
        let Some((name, usage)) = self.connections.remove(&key) else { return };
        let account = self.accounts.get_mut(&name).expect("it lasts as long as its connections");
        account.connections -= 1;
        account.usage.flows -= usage.flows;
        account.usage.queued_bytes -= usage.queued_bytes;
        if account.connections == 0 {
            self.accounts.remove(&name);
        } else if let Some(remaining) = account.bytes_per_second.and(peers.named(&name).next()) {
            self.refresh(remaining, peers, out);
        }
    }

    pub fn check_flows(&self, peer: &Peer) -> Checked {
        let Some(Account { usage, quota, .. }) = self.accounts.get(&peer.name) else {
            return Ok(());
        };
        check_quota(usage.flows, quota.flows, "flows, published and received together")
    }

    pub fn count_flows(&mut self, key: ConnectionKey, change: isize) {
        let Some((own, account)) = self.usage(key) else { return };
        debug_assert!(own.flows.checked_add_signed(change).is_some());
        for usage in [own, &mut account.usage] {
            usage.flows = usage.flows.saturating_add_signed(change);
        }
    }

    /// Past the quota, gives the identity's connection that has left the most unread, to be closed.
    pub fn handle_queued(
        &mut self,
        key: ConnectionKey,
        bytes: u64,
        peers: &Peers,
    ) -> Option<ConnectionKey> {
        let (own, Account { usage, quota, .. }) = self.usage(key)?;
        usage.queued_bytes += bytes;
        usage.queued_bytes -= std::mem::replace(&mut own.queued_bytes, bytes);
        let limit = Some(quota.queued_bytes).filter(|&limit| usage.queued_bytes > limit)?;
        let name = &peers[key].name;
        let open = || peers.named(name).filter(|peer| !peer.is_closing).map(|peer| peer.key);
        let queued = |key: ConnectionKey| self.connections[&key].1.queued_bytes;
        if open().map(queued).sum::<u64>() <= limit {
            return None;
        }
        tracing::warn!(%name, "over its quota of queued bytes");
        open().max_by_key(|&key| (queued(key), key))
    }

    pub fn entries(&self) -> usize {
        self.accounts.len() + self.connections.len()
    }

    fn usage(&mut self, key: ConnectionKey) -> Option<(&mut Usage, &mut Account)> {
        let (name, usage) = self.connections.get_mut(&key)?;
        Some((usage, self.accounts.get_mut(name)?))
    }
}

fn check_quota(count: usize, quota: usize, what: &str) -> Checked {
    if count < quota {
        return Ok(());
    }
    Err(Refusal::new(RefusalCode::LimitReached, format!("this identity's quota is {quota} {what}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::Role;

    #[test]
    fn an_identitys_connections_share_one_quota() {
        let (mut peers, mut quotas, mut out) =
            (Peers::new(2), Quotas::default(), Outbox::default());
        let [first, second] = [0; 2].map(|_| peers.add("amr", Role::Robot));
        for key in [first, second] {
            quotas.add(&peers[key]);
            quotas.refresh(&peers[key], &peers, &mut out);
        }
        assert_eq!(quotas.handle_queued(first, 200 << 20, &peers), None);
        assert_eq!(quotas.handle_queued(second, 100 << 20, &peers), Some(first));
        quotas.count_flows(first, 65_536);
        assert!(quotas.check_flows(&peers[second]).is_err());
        peers.remove(first);
        quotas.remove(first, &peers, &mut out);
        assert!(quotas.check_flows(&peers[second]).is_ok());
    }
}
