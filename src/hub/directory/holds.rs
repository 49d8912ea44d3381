//! Holds. While a robot is held, no command flow is delivered to it, nor one under its name to
//! anyone else. Commanders keep their flows, so that a release needs nothing of them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::review::withholding;
use super::{Client, Directory, check_limit};
use crate::flow::name::segments;
use crate::hub::Who;
use crate::hub::message::{Command, ConnectionKey};
use crate::identity::{Role, check_name};
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, HoldNotice, Refusal};
use crate::wire::frame::FlowId;
use crate::wire::qos::Class;

pub const MAX_HOLDS: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub pattern: Who,
    /// The identity that placed it.
    pub by: String,
    pub unix_seconds: u64,
}

/// By pattern.
#[derive(Clone, Default)]
pub struct Holds(BTreeMap<String, Hold>);

/// How far a connection is in learning of a hold. It is told only once its command flows have
/// been closed, on the same ordered stream, so that its answer vouches for those too.
#[derive(Default)]
pub struct HoldProgress {
    notice: HoldNotice,
    is_unsent: bool,
    is_confirmed: bool,
    open_cuts: usize,
    was_cut: bool,
}

impl HoldProgress {
    pub fn note_cut(&mut self) {
        self.open_cuts += 1;
        self.was_cut = true;
    }
}

impl Holds {
    pub(super) fn on(&self, name: &str) -> Option<&Hold> {
        if self.0.is_empty() || check_name(name).is_err() {
            return None;
        }
        Who::all_matching(name).find_map(|pattern| self.0.get(&pattern))
    }

    pub(super) fn on_flow(&self, name: &str) -> Option<FlowClose> {
        self.on(segments(name).next()?).map(Hold::close)
    }

    pub(super) fn on_subscriber(&self, client: &Client) -> Option<FlowClose> {
        self.on(&client.name).map(Hold::close)
    }
}

impl Hold {
    fn close(&self) -> FlowClose {
        let Hold { pattern, by, .. } = self;
        FlowClose::new(CloseReason::Normal)
            .because(CloseCause::Held)
            .saying(format!("{by} holds {pattern}, so no command is delivered until its release"))
    }
}

impl Directory {
    pub fn holds(&self) -> Vec<Hold> {
        self.holds.0.values().cloned().collect()
    }

    /// A pattern that is held already keeps its first record.
    pub fn hold(&mut self, holds: impl IntoIterator<Item = Hold>) -> Result<(), Refusal> {
        let outcome = holds.into_iter().try_for_each(|hold| {
            if !self.holds.0.contains_key(hold.pattern.as_str()) {
                check_limit(self.holds.0.len(), MAX_HOLDS, "holds")?;
                self.holds.0.insert(hold.pattern.to_string(), hold);
            }
            Ok(())
        });
        self.cut_deliveries();
        self.announce_holds();
        outcome
    }

    /// Lifts the holds of exactly these patterns. A robot that another covers stays held.
    pub fn release(&mut self, patterns: &[Who]) {
        let before = self.holds.clone();
        patterns.iter().for_each(|pattern| drop(self.holds.0.remove(pattern.as_str())));
        self.announce_holds();
        self.offer_again(|directory, client, flow| {
            withholding((&directory.policy, &before), client, flow).is_some()
        });
    }

    /// Each connected robot that is held, and whether all its connections have confirmed it.
    pub fn held_robots(&self) -> BTreeMap<String, bool> {
        let mut robots = BTreeMap::new();
        for client in self.clients.values().filter(|client| client.hold.notice.held) {
            if client.role == Role::Robot || (client.role == Role::Operator && client.hold.was_cut)
            {
                *robots.entry(client.name.to_string()).or_insert(true) &= client.hold.is_confirmed;
            }
        }
        robots
    }

    /// Has a new command flow's messages counted as held, and says why, if its robot is.
    pub(super) fn mark_if_held(&mut self, id: FlowId, name: &str) -> Option<String> {
        let reason = self.holds.on_flow(name)?.message?;
        self.command(id.channel.shard(), Command::MarkHeld(id, true));
        Some(reason.to_string())
    }

    /// The same for a shared name, such as `/fleet/cmd_vel`, that a held robot subscribes to.
    pub(super) fn mark_if_subscriber_is_held(&mut self, key: ConnectionKey, generation: u64) {
        if let Some(flow) =
            self.flows.get(generation).filter(|it| it.terms.qos.class == Class::Command)
            && self.is_held(key)
        {
            self.command(flow.id.channel.shard(), Command::MarkHeld(flow.id, true));
        }
    }

    /// Tells a connection if it is newly held, or no longer.
    pub(super) fn announce_hold(&mut self, key: ConnectionKey) {
        let Some(client) = self.clients.get_mut(&key) else { return };
        let (held, progress) = (self.holds.on(&client.name).is_some(), &mut client.hold);
        if held != progress.notice.held {
            progress.notice = HoldNotice { held, number: progress.notice.number + 1 };
            (progress.is_unsent, progress.is_confirmed) = (true, false);
        }
        if progress.open_cuts == 0 && std::mem::take(&mut progress.is_unsent) {
            let notice = Control::Hold(progress.notice);
            self.send(key, FlowId::CONTROL, &notice);
        }
    }

    pub(super) fn handle_cut_done(&mut self, key: ConnectionKey) {
        self.clients.entry(key).and_modify(|client| client.hold.open_cuts -= 1);
        self.announce_hold(key);
    }

    pub(super) fn handle_hold_echo(&mut self, key: ConnectionKey, echo: HoldNotice) {
        let Some(Client { hold, .. }) = self.clients.get_mut(&key).map(Box::as_mut) else { return };
        hold.is_confirmed |= echo == hold.notice && !hold.is_unsent;
    }

    fn is_held(&self, key: ConnectionKey) -> bool {
        self.clients.get(&key).is_some_and(|client| self.holds.on(&client.name).is_some())
    }

    fn announce_holds(&mut self) {
        let established = self.clients.iter().filter(|(_, client)| client.ephemeral.is_none());
        let keys: Vec<_> = established.map(|(&key, _)| key).collect();
        keys.into_iter().for_each(|key| self.announce_hold(key));
        let commands = self.flows.listed().filter(|flow| flow.terms.qos.class == Class::Command);
        let is_held = |name: &str| {
            self.holds.on_flow(name).is_some()
                || self.interests.matching(name).into_iter().any(|(key, _)| self.is_held(key))
        };
        let marks = commands.map(|flow| (flow.id, is_held(&flow.name)));
        for (id, held) in marks.collect::<Vec<_>>() {
            self.command(id.channel.shard(), Command::MarkHeld(id, held));
        }
    }
}
