//! The node's part in a shard's duty cycle.

use super::{Input, Mailbox};
use crate::engine::io::Io;
use crate::engine::{Config, StartError};
use crate::hub::Parcel;
use crate::net::{Outbox, Path};
use crate::r2r::node::{Ports, Shard, ShardCommand};
use crate::time::Time;

/// The index of the R2R socket in a shard's [`Io`].
pub const SOCKET: usize = 1;

pub struct ShardHalf {
    pub shard: Shard,
    pub datagrams_received: u64,
    index: usize,
    ring_backlog_bytes: usize,
    outbox: Outbox,
    mailbox: Mailbox,
}

/// In each method, `outgoing` is what waits for the rings to the other shards.
impl ShardHalf {
    pub fn new(config: &Config, index: usize, mailbox: Mailbox) -> Result<ShardHalf, StartError> {
        Ok(ShardHalf {
            shard: Shard::new(&config.r2r, index, config.hub.shards)?,
            datagrams_received: 0,
            index,
            ring_backlog_bytes: config.hub.limits.ring_backlog_bytes as usize,
            outbox: Outbox::default(),
            mailbox,
        })
    }

    #[inline]
    pub fn handle_datagram(
        &mut self,
        now: Time,
        path: Path,
        datagram: &mut [u8],
        outgoing: &mut [Parcel],
    ) {
        self.datagrams_received += 1;
        self.with_ports(outgoing, |shard, ports| shard.handle_datagram(now, path, datagram, ports));
    }

    pub fn handle_parcel(&mut self, now: Time, parcel: &mut Parcel, outgoing: &mut [Parcel]) {
        self.with_ports(outgoing, |shard, ports| {
            parcel.r2r.drain(|entry| shard.handle_peer_entry(now, entry, ports));
        });
    }

    pub fn handle_command(&mut self, now: Time, command: ShardCommand, outgoing: &mut [Parcel]) {
        self.with_ports(outgoing, |shard, ports| shard.handle_command(now, command, ports));
    }

    /// Runs the timers, sends, reports to the node's thread, and gives the next deadline.
    pub fn flush(&mut self, now: Time, io: &mut Io) -> Time {
        self.shard.handle_timeout(now);
        if !self.outbox.is_empty() {
            io.send(SOCKET, &self.outbox);
            self.outbox.clear();
        }
        let events: Vec<_> = std::iter::from_fn(|| self.shard.poll_event()).collect();
        if !events.is_empty() {
            self.mailbox.tell(Input::Events(self.index, events));
        }
        self.shard.deadline()
    }

    #[inline]
    fn with_ports(&mut self, outgoing: &mut [Parcel], work: impl FnOnce(&mut Shard, &mut Ports)) {
        let limit = self.ring_backlog_bytes;
        let peers = &mut |to: usize, entry: &[u8]| outgoing[to].r2r.push(entry, limit);
        work(&mut self.shard, &mut Ports { outbox: &mut self.outbox, peers });
    }
}
