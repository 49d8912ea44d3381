//! One subscription: its request, and what has come for its application.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;

use super::command_slot::CommandSlot;
use super::history::History;
use super::inbox::{Entry, Inbox};
use super::positions::Positions;
use crate::client::core::connection::Connection;
use crate::client::error::Error;
use crate::client::types::{Selector, SubscribeOptions};
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode, SubscribeRequest, check_group_name};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;
use crate::wire::qos::{Class, Minimum};

/// With this much unread, or this many ended flows, a subscription accepts no further flows
/// until its application has caught up. The hub holds them meanwhile.
const CROWDED_BYTES: u64 = 256 << 20;
const CROWDED_FLOWS: usize = 1 << 18;

#[derive(Default)]
pub struct Subscription {
    pub inbox: Inbox,
    /// For a command receiver, which keeps only the newest command and uses no inbox.
    pub slot: Option<Box<CommandSlot>>,
    /// The open feeds of each name. Successive flows of one name are accepted one after another.
    pub by_name: HashMap<Arc<str>, SmallVec<[usize; 1]>>,
    /// Flows that were offered while it was crowded.
    pub put_off: VecDeque<FlowId>,
    /// Its feeds that have ended and are not read to the end.
    pub ended_feeds: usize,
    pub history: History,
    pub positions: Positions,
    pub minimum: Minimum,
    pub selector: Option<Selector>,
    pub request: SubscribeRequest,
    /// `None` until the hub has answered.
    pub outcome: Option<Result<(), Refusal>>,
}

impl Subscription {
    /// Its request gets a number when it is added.
    pub fn new(name: String, options: SubscribeOptions) -> Result<Subscription, Error> {
        let SubscribeOptions { want: qos, must_exist, group, minimum, selector, .. } = options;
        qos.check().and(minimum.check()).map_err(Error::invalid)?;
        group.as_deref().map_or(Ok(()), check_group_name).map_err(Error::invalid)?;
        let request = SubscribeRequest { name, qos, must_exist, group, ..Default::default() };
        Ok(Subscription { request, minimum, selector, ..Default::default() })
    }

    pub fn for_commands(now: Time, name: String) -> Result<Subscription, Error> {
        let subscription = Subscription::new(name, SubscribeOptions::new().class(Class::Command))?;
        Ok(Subscription { slot: Some(CommandSlot::new(now).into()), ..subscription })
    }

    pub fn announce(&mut self, now: Time, connection: &mut Connection) {
        // Such a hub would ignore the group, and give every flow to each member.
        if self.request.group.is_some() && connection.lacks(Feature::Groups) {
            let message = "this hub has no groups; upgrade it";
            self.outcome = Some(Err(Refusal::new(RefusalCode::Incompatible, message)));
            connection.changes.insert(self.request.request);
        }
        if !matches!(self.outcome, Some(Err(_))) {
            connection.send(now, FlowId::CONTROL, &Control::SubscribeRequest(self.request.clone()));
        }
    }

    pub fn is_crowded(&self) -> bool {
        self.inbox.kept_cost() >= CROWDED_BYTES || self.ended_feeds >= CROWDED_FLOWS
    }

    /// One flow does not suit, and the subscription goes on.
    pub fn handle_refused_flow(&mut self, refusal: Refusal) {
        if let Some(slot) = &mut self.slot {
            slot.refusal = Some(refusal);
        } else if !self.is_crowded() {
            self.inbox.push_event(Entry::Refused(Box::new(refusal)));
        }
    }

    pub fn unread(&self) -> u64 {
        self.inbox.messages() + self.slot.as_ref().map_or(0, |slot| slot.unread())
    }
}
