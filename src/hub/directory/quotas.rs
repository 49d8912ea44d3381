//! Each identity's quotas. Counts are kept here; a shard meters bytes, and reports in coarse
//! steps what it holds for a connection.

use std::sync::Arc;

use super::{Client, Directory};
use crate::hub::message::{Allowance, Command, ConnectionKey};
use crate::hub::rules::{Quota, Subject};
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::hello::Farewell;

/// A shard reports no less often than at each such part of the quota of queued bytes.
const FEWEST_STEPS: usize = 32;

/// What one connection uses, or all of an identity's together.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    flows: usize,
    queued_bytes: u64,
}

#[derive(Default)]
pub struct Account {
    quota: Quota,
    usage: Usage,
    /// What its connections were last told: the bytes a second on each shard, and the step.
    terms: (Option<u64>, u64),
}

/// Where an identity's first connection went, for as long as it has any, even half made.
pub struct Home {
    shard: usize,
    connections: usize,
}

impl Directory {
    /// Handshakes that have not taken effect do not count, so replayed ones lock no one out.
    pub(super) fn check_connection_quota(
        &self,
        subject: Subject,
        instance: u64,
    ) -> Result<(), Refusal> {
        let Some(identity) = self.identities.get(subject.0) else { return Ok(()) };
        let quota = identity.account.quota.connections;
        // A client that reconnects takes the place of its older connection.
        let others = identity.connections.iter().filter(|other| other.0 != instance);
        match identity.connections.len() >= quota && others.count() >= quota {
            true => Err(over_quota(quota, "connections")),
            false => Ok(()),
        }
    }

    /// The connections of a metered identity share a shard, and with it one meter.
    pub(super) fn home_shard(&self, subject: Subject) -> Option<usize> {
        self.policy.rules.quota(subject).bytes_per_second?;
        self.homes.get(subject.0).map(|home| home.shard)
    }

    pub(super) fn join_home(&mut self, name: Arc<str>, shard: usize) {
        self.homes.entry(name).or_insert(Home { shard, connections: 0 }).connections += 1;
    }

    pub(super) fn leave_home(&mut self, client: &Client) {
        let Some(home) = self.homes.get_mut(&client.name).filter(|_| !client.is_link) else {
            return;
        };
        home.connections -= 1;
        if home.connections == 0 {
            self.homes.remove(&client.name);
        }
    }

    /// For a connection that has just joined its identity. False if it is one too many, which
    /// happens when handshakes overlap.
    pub(super) fn open_account(&mut self, key: ConnectionKey) -> bool {
        self.refresh_account(key);
        let client = &self.clients[&key];
        self.check_connection_quota(client.subject(), client.instance).is_ok()
    }

    /// Looks up the quota of a connection's identity, and tells the shards what has changed.
    pub(super) fn refresh_account(&mut self, key: ConnectionKey) {
        let client = &self.clients[&key];
        let Some(identity) = self.identities.get_mut(&client.name) else { return };
        let quota = self.policy.rules.quota(client.subject());
        let keys = || identity.connections.iter().map(|connection| connection.1);
        // Only a reload leaves a metered identity on several shards.
        let share = quota.bytes_per_second.map(|rate| {
            let shards = keys().fold(0u64, |shards, key| shards | 1 << key.id.shard());
            rate / u64::from(shards.count_ones())
        });
        // What goes unreported stays under half the quota, however many connections there are.
        let steps = FEWEST_STEPS.max(2 * identity.connections.len().next_power_of_two());
        let mut step = quota.queued_bytes / steps as u64;
        if quota == identity.account.quota {
            step = step.min(identity.account.terms.1);
        }
        let is_news = identity.account.terms != (share, step);
        let told: Vec<_> = if is_news { keys().collect() } else { vec![key] };
        (identity.account.quota, identity.account.terms) = (quota, (share, step));
        let identity = client.name.clone();
        for key in told {
            let allowance =
                Allowance { identity: identity.clone(), bytes_per_second: share, step_bytes: step };
            self.command(key.id.shard(), Command::Allow(key, Box::new(allowance)));
        }
    }

    /// For a connection that has left its identity.
    pub(super) fn close_account(&mut self, client: &Client) {
        let Some(identity) = self.identities.get_mut(&client.name) else { return };
        identity.account.usage.flows -= client.usage.flows;
        identity.account.usage.queued_bytes -= client.usage.queued_bytes;
        let remaining = identity.connections.first().map(|connection| connection.1);
        if let Some(key) = remaining.filter(|_| identity.account.terms.0.is_some()) {
            self.refresh_account(key);
        }
    }

    pub(super) fn check_flow_quota(&self, key: ConnectionKey) -> Result<(), Refusal> {
        let identity = self.clients.get(&key).and_then(|client| self.identities.get(&client.name));
        match identity.map(|identity| &identity.account) {
            Some(account) if account.usage.flows >= account.quota.flows => {
                Err(over_quota(account.quota.flows, "flows, published and received together"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn count_flow(&mut self, key: ConnectionKey, change: isize) {
        let Some(client) = self.clients.get_mut(&key) else { return };
        let Some(identity) = self.identities.get_mut(&client.name) else { return };
        for usage in [&mut client.usage, &mut identity.account.usage] {
            usage.flows = usage.flows.saturating_add_signed(change);
        }
    }

    /// Past the quota, the identity's connection that has left the most unread is closed.
    pub(super) fn handle_queued(&mut self, key: ConnectionKey, bytes: u64) {
        let Some(client) = self.clients.get_mut(&key) else { return };
        let Some(identity) = self.identities.get_mut(&client.name) else { return };
        let Account { usage, quota, .. } = &mut identity.account;
        usage.queued_bytes += bytes;
        usage.queued_bytes -= std::mem::replace(&mut client.usage.queued_bytes, bytes);
        if usage.queued_bytes <= quota.queued_bytes {
            return;
        }
        let open = identity.connections.iter().map(|&(_, key)| (&self.clients[&key], key));
        let open = open.filter(|(client, _)| !client.closing);
        let open: Vec<_> = open.map(|(client, key)| (client.usage.queued_bytes, key)).collect();
        if open.iter().map(|connection| connection.0).sum::<u64>() > quota.queued_bytes
            && let Some(&(_, fullest)) = open.iter().max()
        {
            tracing::warn!(name = %self.clients[&fullest].name, "over its quota of queued bytes");
            self.disconnect(fullest, Farewell::Backlog);
        }
    }
}

fn over_quota(quota: usize, what: &str) -> Refusal {
    Refusal::new(RefusalCode::LimitReached, format!("this identity's quota is {quota} {what}"))
}
