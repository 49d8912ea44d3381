//! A second socket for each shard, by which commands pass the queue at its first.
//!
//! The back ends only watch it. It is read into buffers of its own, so that it can be read while
//! other datagrams gather in the kernel or wait in the inbox.

use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, RawFd};

use super::IoError;
use super::gather::Batch;
use super::inbox::Inbox;
use super::read::ReadMany;
use super::socket::{self, Bound, Socket};
use super::steering::{Mark, Switch};

const SLOTS: usize = 32;
/// Ordinary datagrams wait for at most this many full reads in a row, so that a flood of marked
/// ones cannot shut them out.
const MAX_TURNS_AHEAD: usize = 32;

pub struct Bypass {
    socket: UdpSocket,
    switch: Switch,
    /// The same program steers to it.
    pub(super) lazy: Option<UdpSocket>,
}

/// A bypass in use by a shard.
pub(super) struct Reader {
    pub socket: Socket,
    pub switch: Switch,
    pub inbox: Inbox,
    reads: ReadMany,
    /// What has been read since [`Reader::add_load`].
    load: Batch,
    turns_ahead: usize,
}

impl Bypass {
    /// One for each socket of `bound`. `shard_offset` is the one that it steers by.
    pub fn bind(bound: &Bound, shard_offset: usize, mark: Mark) -> Result<Vec<Bypass>, IoError> {
        let (first, shards) = (&bound.sockets[0], bound.sockets.len());
        let failed = |cause| IoError::Setup { action: "steer datagrams between sockets", cause };
        let sockets = socket::bind_beside(first, shards).map_err(failed)?;
        let (switches, steers) =
            Switch::install(first, shards, shard_offset, mark).map_err(failed)?;
        // Without steering any datagram could land there, and wait.
        let mut lazy = socket::bind_beside(first, if steers { shards } else { 0 })
            .map_err(failed)?
            .into_iter();
        let bypass = |(socket, switch)| Bypass { socket, switch, lazy: lazy.next() };
        Ok(sockets.into_iter().zip(switches).map(bypass).collect())
    }
}

impl Reader {
    pub fn new(Bypass { socket, switch, .. }: Bypass) -> io::Result<Reader> {
        Ok(Reader {
            socket: Socket::new(socket)?,
            switch,
            inbox: Inbox::new(SLOTS)?,
            reads: ReadMany::new(SLOTS),
            load: Batch::default(),
            turns_ahead: 0,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.udp.as_raw_fd()
    }

    /// Whether the last read may have left some in the kernel.
    pub fn has_backlog(&self) -> bool {
        self.inbox.batch().has_backlog
    }

    /// What it brings counts as the first socket's.
    pub fn read(&mut self) -> io::Result<()> {
        if !self.inbox.is_empty() {
            return Ok(());
        }
        self.inbox.reset();
        self.reads.prepare(&self.inbox);
        self.reads.read(self.socket.udp.as_raw_fd(), 0, &mut self.inbox)?;
        self.load.arrivals += self.inbox.batch().arrivals;
        self.load.bytes += self.inbox.batch().bytes;
        Ok(())
    }

    /// `batch`, with what has come this way since the last call.
    pub fn add_load(&mut self, batch: Batch) -> Batch {
        let Batch { arrivals, bytes, .. } = std::mem::take(&mut self.load);
        let has_backlog = batch.has_backlog || self.has_backlog();
        Batch {
            arrivals: batch.arrivals + arrivals,
            bytes: batch.bytes + bytes,
            has_backlog,
            ..batch
        }
    }

    /// Whether the commands from here or from other shards get a duty cycle to themselves, so that
    /// they are sent on before `ordinary` is handled. A backlog goes first too, or a flow's close
    /// could pass its commands.
    pub fn goes_alone(&mut self, ordinary: &Inbox, has_others_commands: bool) -> bool {
        let most_turns = if self.has_backlog() { MAX_TURNS_AHEAD } else { 1 };
        let has_commands = has_others_commands || !self.inbox.is_empty();
        let is_alone = has_commands && !ordinary.is_empty() && self.turns_ahead < most_turns;
        self.turns_ahead = if is_alone { self.turns_ahead + 1 } else { 0 };
        is_alone
    }
}
