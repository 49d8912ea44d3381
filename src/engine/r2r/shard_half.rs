//! The node's part in a shard's duty cycle. The shard's thread knows no more of R2R than this.

use crate::engine::io::Io;
use crate::engine::mailboxes::{Mailboxes, NodeInput};
use crate::engine::readings::R2rStats;
use crate::hub::{self, ShardBatch};
use crate::net::{Outbox, Path};
use crate::r2r::node::{Config, NodeShard, Ports, ShardCommand};
use crate::time::Time;

/// The index of the R2R socket in a shard's [`Io`].
pub const SOCKET: usize = 1;

pub struct ShardHalf {
    /// `None` while R2R is off.
    shard: Option<Box<NodeShard>>,
    index: usize,
    ring_backlog_bytes: usize,
    outbox: Outbox,
    datagrams_received: u64,
}

/// In each method, `outgoing` is what waits for the rings to the other shards.
impl ShardHalf {
    pub fn new(index: usize, config: &Config, hub: &hub::Settings) -> ShardHalf {
        let shard =
            |_| NodeShard::new(config, index, hub.shards).expect("the settings were checked");
        ShardHalf {
            shard: config.listen.map(shard).map(Box::new),
            index,
            ring_backlog_bytes: hub.limits.ring_backlog_bytes as usize,
            outbox: Outbox::default(),
            datagrams_received: 0,
        }
    }

    #[inline]
    pub fn handle_datagram(
        &mut self,
        now: Time,
        path: Path,
        datagram: &mut [u8],
        outgoing: &mut [ShardBatch],
    ) {
        self.datagrams_received += 1;
        self.with_ports(outgoing, |shard, ports| shard.handle_datagram(now, path, datagram, ports));
    }

    pub fn handle_batch(&mut self, now: Time, batch: &mut ShardBatch, outgoing: &mut [ShardBatch]) {
        self.with_ports(outgoing, |shard, ports| {
            batch.r2r.drain(|path, entry| shard.handle_peer_entry(now, path, entry, ports));
        });
    }

    pub fn handle_command(
        &mut self,
        now: Time,
        command: ShardCommand,
        outgoing: &mut [ShardBatch],
    ) {
        debug_assert!(self.shard.is_some(), "only a running node sends commands");
        self.with_ports(outgoing, |shard, ports| shard.handle_command(now, command, ports));
    }

    /// Runs the timers, sends, reports to the node's thread, and gives the next deadline.
    pub fn flush(&mut self, now: Time, io: &mut Io, mailboxes: &Mailboxes) -> Time {
        let Some(shard) = &mut self.shard else { return Time::NEVER };
        shard.handle_timeout(now);
        if !self.outbox.is_empty() {
            io.send(SOCKET, &self.outbox);
            self.outbox.clear();
        }
        let events: Vec<_> = std::iter::from_fn(|| shard.poll_event()).collect();
        if !events.is_empty() {
            mailboxes.tell_r2r(NodeInput::Events(self.index, events));
        }
        shard.deadline()
    }

    pub fn read(&self) -> R2rStats {
        let counts = self.shard.as_ref().map(|it| R2rStats::new(it.delivered(), it.drops()));
        R2rStats { datagrams_received: self.datagrams_received, ..counts.unwrap_or_default() }
    }

    #[inline]
    fn with_ports(
        &mut self,
        outgoing: &mut [ShardBatch],
        work: impl FnOnce(&mut NodeShard, &mut Ports),
    ) {
        let Some(shard) = &mut self.shard else { return };
        let limit = self.ring_backlog_bytes;
        let peers = &mut |to: usize, path, entry: &[u8]| outgoing[to].r2r.push(path, entry, limit);
        work(shard, &mut Ports { outbox: &mut self.outbox, peers });
    }
}
