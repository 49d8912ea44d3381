//! Times in which the recorder could not hear its hub, or its hub could not hear the others.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::hub::PeerState;
use crate::hub::operations::Operation;
use crate::server::federation::Backbone;
use crate::server::stats::Stats;
use crate::time::Time;
use crate::{Client, Event};

const FEDERATION_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Outages {
    /// The start of the one that is going on.
    since: Option<Time>,
    /// Of those that have ended, if any has.
    earlier: Option<Duration>,
    was_split: Arc<OnceLock<()>>,
    /// Dropping it ends the thread that looks at the federation.
    _watching: Option<Sender<()>>,
}

impl Outages {
    /// A hub's clients are not told when it loses another hub, so in a federation this keeps asking.
    pub fn watch(client: &Client, stats: Option<&Stats>) -> Outages {
        let mut outages = Outages::default();
        let Some(stats) = stats.filter(|stats| stats.fleet.is_some()) else { return outages };
        outages.note_federation(stats);
        let (watching, ended) = channel();
        let (client, was_split) = (client.clone(), outages.was_split.clone());
        std::thread::spawn(move || {
            while ended.recv_timeout(FEDERATION_POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if hub_stats(&client).is_some_and(|stats| is_split(&stats)) {
                    _ = was_split.set(());
                }
            }
        });
        outages._watching = Some(watching);
        outages
    }

    pub fn note_federation(&self, stats: &Stats) {
        if is_split(stats) {
            _ = self.was_split.set(());
        }
    }

    /// `last_heard` is when the hub was, if the connection is still there.
    pub fn note(&mut self, event: &Event, last_heard: Option<Time>, now: Time) {
        match event {
            Event::Connected(_) => (self.earlier, self.since) = (self.total(now), None),
            Event::Warning { .. } | Event::Standby(_) => {}
            _ => self.since = self.since.or(last_heard).or(Some(now)),
        }
    }

    pub fn is_going_on(&self) -> bool {
        self.since.is_some()
    }

    pub fn doubts(&self, now: Time) -> impl Iterator<Item = String> + use<> {
        let own = self.total(now).map(|time| format!("the hub was out of reach for {time:.1?}"));
        let split = self.was_split.get().map(|()| "the hub could not hear all other hubs");
        own.into_iter().chain(split.map(String::from))
    }

    fn total(&self, now: Time) -> Option<Duration> {
        let current = self.since.map(|since| now.since(since));
        self.earlier.into_iter().chain(current).reduce(|earlier, current| earlier + current)
    }
}

/// `None` if the hub is away, or the role may not ask.
pub fn hub_stats(client: &Client) -> Option<Stats> {
    let json = client
        .call(Operation::Stats.name(), serde_json::Value::Null, Duration::from_secs(2))
        .ok()?;
    serde_json::from_value(json).ok()
}

fn is_split(stats: &Stats) -> bool {
    stats.fleet.as_ref().is_some_and(|fleet| {
        fleet.state.backbone != Backbone::Connected
            || fleet.peers.iter().any(|it| matches!(it.state, PeerState::Silent | PeerState::Lost))
    })
}
