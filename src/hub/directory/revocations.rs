//! Keys that have been revoked or replaced. What they latched is no longer served.

use std::collections::HashSet;

use super::flows::{Flow, Flows};
use super::peers::PeerKind;
use super::tables::sorted_set;
use crate::identity::PublicKey;

/// A key that is merely not active here may be new, or another hub's own. So a key counts as
/// revoked only once this hub has seen it go, or another hub says so. The registries bound both sets.
#[derive(Default)]
pub struct Revocations {
    active: HashSet<PublicKey>,
    revoked: HashSet<PublicKey>,
}

impl Revocations {
    /// Takes the registry's active keys, and gives those that have gone since the last time.
    pub fn update(&mut self, active: &HashSet<PublicKey>, flows: &Flows) -> Vec<PublicKey> {
        // A key can be enrolled, used and revoked between two readings of the registry.
        let local = flows.listed().filter(|flow| flow.kind == PeerKind::Client);
        let known = local.filter_map(Flow::author).chain(self.active.iter().copied());
        let gone = sorted_set(known.filter(|key| !active.contains(key)).collect());
        self.revoked.retain(|key| self.active.contains(key) || !active.contains(key));
        self.active.clone_from(active);
        gone
    }

    /// Drops the values that these keys left, and hides their latched flows that are still closing.
    pub fn revoke(&mut self, keys: &[PublicKey], flows: &mut Flows) {
        if keys.is_empty() {
            return;
        }
        self.revoked.extend(keys);
        let latched = flows.listed().filter(|flow| self.covers(flow.author()));
        for generation in latched.map(|flow| flow.generation).collect::<Vec<_>>() {
            flows.unlist(generation);
        }
    }

    pub fn covers(&self, key: Option<PublicKey>) -> bool {
        key.is_some_and(|key| self.revoked.contains(&key))
    }
}
