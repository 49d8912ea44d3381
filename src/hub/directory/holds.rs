//! Holds. While a robot is held, no command flow is delivered to it, nor one under its name to
//! anyone else. Commanders keep their flows, so that a release needs nothing of them.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::outbox::Outbox;
use super::peers::{Peer, Peers};
use super::refusals::{Checked, check_limit};
use crate::flow::name::segments;
use crate::hub::message::ConnectionKey;
use crate::hub::selector::IdentityPattern;
use crate::identity::{Role, check_name};
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, HoldNotice};

const MAX_HOLDS: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub pattern: IdentityPattern,
    /// The identity that placed it.
    pub by: String,
    pub unix_seconds: u64,
}

impl Hold {
    pub(super) fn reason(&self) -> String {
        let Hold { pattern, by, .. } = self;
        format!("{by} holds {pattern}, so no command is delivered until its release")
    }

    pub(super) fn close(&self) -> FlowClose {
        FlowClose::new(CloseReason::Normal).because(CloseCause::Held).saying(self.reason())
    }
}

#[derive(Default)]
pub struct Holds {
    by_pattern: BTreeMap<String, Hold>,
    /// Only of connections that have been held, or have had a delivery cut.
    progress: FxHashMap<ConnectionKey, Progress>,
}

/// How far a connection is in learning of a hold. It is told only once its command flows have
/// been closed, on the same ordered stream, so that its answer vouches for those too.
#[derive(Default)]
struct Progress {
    notice: HoldNotice,
    is_unsent: bool,
    is_confirmed: bool,
    open_cuts: usize,
    was_cut: bool,
}

impl Holds {
    pub fn list(&self) -> Vec<Hold> {
        self.by_pattern.values().cloned().collect()
    }

    /// A pattern that is held already keeps its first record.
    pub fn add(&mut self, hold: Hold) -> Checked {
        if !self.by_pattern.contains_key(hold.pattern.as_str()) {
            check_limit(self.by_pattern.len(), MAX_HOLDS, "holds")?;
            self.by_pattern.insert(hold.pattern.to_string(), hold);
        }
        Ok(())
    }

    pub fn reattribute(&mut self, hold: Hold) {
        self.by_pattern.entry(hold.pattern.to_string()).and_modify(|held| *held = hold);
    }

    pub fn remove(&mut self, pattern: &IdentityPattern) {
        self.by_pattern.remove(pattern.as_str());
    }

    pub fn on(&self, identity: &str) -> Option<&Hold> {
        if self.by_pattern.is_empty() || check_name(identity).is_err() {
            return None;
        }
        IdentityPattern::all_matching(identity).find_map(|pattern| self.by_pattern.get(&pattern))
    }

    /// The hold on the robot under whose name a flow lies.
    pub fn on_flow(&self, name: &str) -> Option<&Hold> {
        self.on(segments(name).next()?)
    }

    /// Each connected robot that is held, and whether all its connections have confirmed it.
    pub fn held_robots(&self, peers: &Peers) -> BTreeMap<String, bool> {
        let mut robots = BTreeMap::new();
        for (&key, progress) in self.progress.iter().filter(|(_, it)| it.notice.held) {
            let Peer { name, role, .. } = &peers[key];
            if *role == Role::Robot || (*role == Role::Operator && progress.was_cut) {
                *robots.entry(name.to_string()).or_insert(true) &= progress.is_confirmed;
            }
        }
        robots
    }

    /// Tells a connection if it is newly held, or no longer.
    pub fn announce(&mut self, peer: &Peer, out: &mut Outbox) {
        let held = self.on(&peer.name).is_some();
        if !held && !self.progress.contains_key(&peer.key) {
            return;
        }
        let progress = self.progress.entry(peer.key).or_default();
        if held != progress.notice.held {
            progress.notice = HoldNotice { held, number: progress.notice.number + 1 };
            (progress.is_unsent, progress.is_confirmed) = (true, false);
        }
        if progress.open_cuts == 0 && std::mem::take(&mut progress.is_unsent) {
            out.send(peer.key, Control::Hold(progress.notice));
        }
    }

    pub fn start_cut(&mut self, key: ConnectionKey) {
        let progress = self.progress.entry(key).or_default();
        (progress.open_cuts, progress.was_cut) = (progress.open_cuts + 1, true);
    }

    pub fn finish_cut(&mut self, peer: &Peer, out: &mut Outbox) {
        self.progress.entry(peer.key).and_modify(|progress| progress.open_cuts -= 1);
        self.announce(peer, out);
    }

    pub fn handle_echo(&mut self, key: ConnectionKey, echo: HoldNotice) {
        if let Some(progress) = self.progress.get_mut(&key) {
            progress.is_confirmed |= echo == progress.notice && !progress.is_unsent;
        }
    }

    pub fn forget(&mut self, key: ConnectionKey) {
        self.progress.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_robot_can_confirm_a_hold_only_after_its_commands_are_cut() {
        let (mut peers, mut holds, mut out) = (Peers::new(1), Holds::default(), Outbox::default());
        let (key, notice) = (peers.add("amr-7", Role::Robot), HoldNotice { held: true, number: 1 });
        holds
            .add(Hold { pattern: "amr-*".parse().unwrap(), by: "desk".into(), unix_seconds: 0 })
            .unwrap();
        holds.start_cut(key);
        holds.announce(&peers[key], &mut out);
        holds.handle_echo(key, notice);
        assert_eq!((out.take_messages(), holds.held_robots(&peers)["amr-7"]), (vec![], false));
        holds.finish_cut(&peers[key], &mut out);
        assert_eq!(out.take_messages(), [(key, Control::Hold(notice))]);
        holds.handle_echo(key, notice);
        assert!(holds.held_robots(&peers)["amr-7"]);
    }
}
