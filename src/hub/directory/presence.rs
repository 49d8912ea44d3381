//! The flows `/presence/NAME`. Each hub makes them for the robots of all hubs, so that a robot which
//! moves stays online and one whose hub dies goes offline.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Directory;
use crate::time::Time;
use crate::wire::hello::Farewell;
use crate::wire::qos::Qos;

/// The robots that have been announced as degraded.
#[derive(Default)]
pub struct Presence {
    to_subscribers: HashSet<Arc<str>>,
    /// By their connections to this hub alone.
    to_hubs: HashSet<Arc<str>>,
}

impl Presence {
    pub fn entries(&self) -> usize {
        self.to_subscribers.len() + self.to_hubs.len()
    }
}

impl Directory {
    /// For whenever a robot that is online may have changed. It is degraded while no hub hears it.
    pub(super) fn announce_online(&mut self, now: Time, name: &Arc<str>) {
        let is_heard_here = self.peers.robots_named(name).any(|robot| !robot.is_silent());
        let is_silent_here = !is_heard_here && self.peers.robots_named(name).next().is_some();
        if set(&mut self.presence.to_hubs, name, is_silent_here) {
            self.federation.handle_degraded(name, is_silent_here, &self.peers);
        }
        let is_degraded = !is_heard_here && !self.federation.links.hears_robot(name);
        let has_changed = set(&mut self.presence.to_subscribers, name, is_degraded);
        if has_changed || self.flows.named(&flow_of(name)).is_none() {
            let online = match is_degraded {
                true => json!({ "name": name, "online": true, "degraded": true }),
                false => json!({ "name": name, "online": true }),
            };
            self.publish_presence(now, name, online);
        }
    }

    /// One of a robot's connections has ended, here or on another hub.
    pub(super) fn announce_departure(&mut self, now: Time, name: &Arc<str>, farewell: Farewell) {
        let is_here = self.peers.robots_named(name).next().is_some();
        // Other hubs are told that it has left, and so need no other word.
        if !is_here {
            self.presence.to_hubs.remove(name);
        }
        if is_here || self.federation.links.has_robot(name) {
            return self.announce_online(now, name);
        }
        self.presence.to_subscribers.remove(name);
        let offline = json!({ "name": name, "online": false, "reason": farewell });
        self.publish_presence(now, name, offline);
        self.close_own_flow(&flow_of(name));
    }

    fn publish_presence(&mut self, now: Time, name: &str, value: Value) {
        self.publish(now, &flow_of(name), &Qos::reliable().latched(), value.to_string().into());
    }
}

fn flow_of(name: &str) -> String {
    format!("/presence/{name}")
}

/// Whether that changed the set.
fn set(names: &mut HashSet<Arc<str>>, name: &Arc<str>, is_in: bool) -> bool {
    if is_in { names.insert(name.clone()) } else { names.remove(name) }
}
