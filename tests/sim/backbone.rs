//! A world of three hubs whose clocks have nothing in common, on a backbone that can be cut.

use std::time::Duration;

use flowhub::hub::{PeerState, Settings};
use flowhub::time::Time;
use flowhub::{CloseCause, Credential, Error, PublishOptions, Received, RefusalCode, Role};
use serde_json::Value;

use crate::link::{Faults, Link};
use crate::ms;
use crate::world::{World, hub_address};

pub const HUBS: usize = 3;

impl World {
    pub fn federation(seed: u64) -> World {
        World::federation_with(seed, Settings::new(2))
    }

    pub fn federation_with(seed: u64, settings: Settings) -> World {
        let mut world = World::with(seed, settings, HUBS);
        world.backbone = (0..HUBS).map(|_| (0..HUBS).map(|_| Link::default()).collect()).collect();
        (0..HUBS).for_each(|hub| world.set_backbone(hub, |faults| *faults = Faults::backbone()));
        world.have_run.clear();
        (0..HUBS).for_each(|hub| world.start_hub(hub));
        world.await_links(ms(1000));
        world
    }

    pub fn await_links(&mut self, limit: Duration) {
        self.run_until(limit, "every hub linked to every other", |world| {
            let peers = world.hubs.iter().flatten().flat_map(|hub| hub.directory.peers());
            peers.filter(|peer| peer.state == PeerState::Linked).count() == HUBS * (HUBS - 1)
        });
    }

    /// Starts a client that tries `hubs` in order.
    pub fn start_on(&mut self, hubs: &[usize], credential: Credential) -> usize {
        let node = self.join_as(credential);
        self.act(node, |core, _| core.set_hubs(hubs.iter().copied().map(hub_address).collect()));
        node
    }

    /// Changes the backbone to and from a hub.
    pub fn set_backbone(&mut self, hub: usize, change: impl Fn(&mut Faults)) {
        for other in 0..HUBS {
            change(&mut self.backbone[hub][other].faults);
            change(&mut self.backbone[other][hub].faults);
        }
    }

    pub fn cut_off(&mut self, hub: usize, duration: Duration) {
        let until = self.now + duration;
        self.set_backbone(hub, |faults| faults.dark_until = until);
    }

    /// With no client left, no hub may have anything of any client's.
    pub fn assert_federation_is_idle(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.kill(node));
        self.run(ms(12_000));
        self.outlast_sessions();
        for hub in self.hubs.iter().flatten() {
            let sizes = hub.directory.sizes();
            let counts =
                [sizes.connections, sizes.flows, sizes.deliveries, sizes.services, sizes.calls];
            assert_eq!((counts, hub.ledger().queued()), ([0; 5], 0), "{sizes:?}");
            // A slot for each link, and the federation's timer.
            assert!(sizes.retained > 0 || sizes.bookkeeping == HUBS, "{sizes:?}");
        }
    }

    pub fn join_on(&mut self, hubs: &[usize], name: &str, role: Role) -> usize {
        let credential = self.enroll(name, role);
        let node = self.start_on(hubs, credential);
        self.run_until(ms(1000), "a connection", |world| world.core(node).is_connected());
        node
    }

    pub fn robot_on(&mut self, hub: usize, name: &str) -> usize {
        self.join_on(&[hub], name, Role::Robot)
    }

    pub fn desk_on(&mut self, hub: usize, name: &str) -> usize {
        self.join_on(&[hub], name, Role::Operator)
    }

    pub fn drive(&mut self, node: usize, options: impl Into<PublishOptions>) -> usize {
        self.write(node, "/amr/cmd_vel", options, (50.0, 48))
    }

    pub fn flows_out(&self, hub: usize) -> Vec<usize> {
        let peers = self.hubs[hub].as_ref().unwrap().directory.peers();
        peers.iter().map(|peer| peer.flows_out).collect()
    }

    pub fn sent_by(&self, hub: usize) -> u64 {
        self.hubs[hub].as_ref().unwrap().ledger().sent
    }

    /// Each writer that a reader has heard, in turn.
    pub fn speakers(&mut self, reader: usize) -> Vec<usize> {
        let mut writers: Vec<_> =
            self.reader(reader).messages.iter().map(|it| it.1.writer).collect();
        writers.dedup();
        writers
    }

    /// Whether a robot was online, after each change in that.
    pub fn presence(&mut self, reader: usize) -> Vec<bool> {
        let online = |(_, other): &(Time, Received)| match other {
            Received::Message(message) => {
                serde_json::from_slice::<Value>(&message.payload).unwrap()["online"].as_bool()
            }
            _ => None,
        };
        let mut states = Vec::from_iter(self.reader(reader).others.iter().filter_map(online));
        states.dedup();
        states
    }

    pub fn was_taken_over(&mut self, writer: usize) -> bool {
        matches!(&self.writer(writer).error, Some(Error::FlowClosed { close, .. }) if close.cause == Some(CloseCause::TakenOver))
    }

    pub fn was_refused(&mut self, writer: usize) -> bool {
        self.writer(writer).error.as_ref().and_then(Error::code) == Some(RefusalCode::NameHeld)
    }

    pub fn outcome(&mut self, call: usize) -> (Option<RefusalCode>, u32) {
        self.run_until(ms(15_000), "an outcome", |world| world.apps.calls[call].outcome.is_some());
        let call = &self.apps.calls[call];
        (call.outcome.as_ref().unwrap().1.as_ref().err().and_then(Error::code), call.runs)
    }
}
