//! TCP connections. Each carries one unit, whose messages go to its shard as datagrams do.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use crate::r2r::Id;
use crate::r2r::drops::{DropReason, Drops};
use crate::r2r::node::channel::StreamId;
use crate::r2r::node::timers::Timers;
use crate::r2r::stream::Deframer;
use crate::time::Time;

/// Connections on which no unit is logged in.
const MAX_ANONYMOUS: usize = 2048;
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;
const MAX_ANONYMOUS_UNWRITTEN_BYTES: usize = 4096;
/// How often a connection must have a unit, and have taken some of what waits for it.
const CHECK_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Streams {
    open: HashMap<StreamId, Stream>,
    next_id: u64,
    anonymous: usize,
    checks: Timers<StreamId>,
}

pub struct Stream {
    pub remote: SocketAddr,
    pub deframer: Deframer,
    unit: Option<Id>,
    unwritten_bytes: usize,
    /// What is left to write of each message, so that a close can count them.
    unwritten: VecDeque<usize>,
    written_at: Time,
}

impl Stream {
    pub fn unit(&self) -> Option<Id> {
        self.unit
    }
}

impl Streams {
    /// `None` if too many have no unit.
    pub fn open(&mut self, now: Time, remote: SocketAddr) -> Option<StreamId> {
        if self.anonymous >= MAX_ANONYMOUS {
            return None;
        }
        let id = StreamId(self.next_id);
        self.next_id += 1;
        self.anonymous += 1;
        let (deframer, unit, unwritten) = Default::default();
        let stream =
            Stream { remote, deframer, unit, unwritten_bytes: 0, unwritten, written_at: now };
        self.open.insert(id, stream);
        self.checks.set(id, now + CHECK_EVERY);
        Some(id)
    }

    pub fn get(&mut self, id: StreamId) -> Option<&mut Stream> {
        self.open.get_mut(&id)
    }

    /// One that loses its unit stays open until its next check, so that the last reply gets out.
    pub fn set_unit(&mut self, id: StreamId, unit: Option<Id>) {
        if let Some(stream) = self.open.get_mut(&id) {
            self.anonymous += usize::from(unit.is_none());
            self.anonymous -= usize::from(std::mem::replace(&mut stream.unit, unit).is_none());
        }
    }

    /// Makes room for a message that is to be written.
    pub fn reserve(&mut self, now: Time, id: StreamId, bytes: usize) -> Result<(), DropReason> {
        let stream = self.get(id).ok_or(DropReason::StreamClosed)?;
        let limit = stream.unit.map_or(MAX_ANONYMOUS_UNWRITTEN_BYTES, |_| MAX_UNWRITTEN_BYTES);
        if stream.unwritten_bytes + bytes > limit {
            return Err(DropReason::StreamBacklog);
        }
        if stream.unwritten_bytes == 0 {
            stream.written_at = now;
        }
        stream.unwritten_bytes += bytes;
        stream.unwritten.push_back(bytes);
        Ok(())
    }

    pub fn note_written(&mut self, now: Time, id: StreamId, mut bytes: usize) {
        let Some(stream) = self.get(id) else { return };
        stream.unwritten_bytes -= bytes;
        stream.written_at = now;
        while let Some(left) = stream.unwritten.pop_front() {
            if left > bytes {
                return stream.unwritten.push_front(left - bytes);
            }
            bytes -= left;
        }
    }

    /// Counts the messages that are lost with the connection, and gives its unit.
    pub fn remove(&mut self, id: StreamId, drops: &mut Drops) -> Option<Id> {
        let stream = self.open.remove(&id)?;
        self.checks.remove(id);
        self.anonymous -= usize::from(stream.unit.is_none());
        stream.unwritten.iter().for_each(|_| drops.count(DropReason::StreamClosed));
        stream.unit
    }

    /// The next connection that has failed its check, and must be removed.
    pub fn poll_stalled(&mut self, now: Time) -> Option<StreamId> {
        loop {
            let id = self.checks.pop_due(now)?;
            let stream = &self.open[&id];
            let is_stuck = stream.unwritten_bytes > 0 && now >= stream.written_at + CHECK_EVERY;
            if stream.unit.is_none() || is_stuck {
                return Some(id);
            }
            self.checks.set(id, now + CHECK_EVERY);
        }
    }

    pub fn deadline(&self) -> Time {
        self.checks.deadline()
    }

    pub fn len(&self) -> usize {
        debug_assert_eq!(self.open.len(), self.checks.len());
        self.open.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_must_get_a_unit_and_keep_reading() {
        let (mut streams, start) = (Streams::default(), Time::default());
        let [anonymous, stuck, slow] =
            [1, 2, 3].map(|port| streams.open(start, ([192, 0, 2, 1], port).into()).unwrap());
        assert_eq!(streams.reserve(start, anonymous, 5000), Err(DropReason::StreamBacklog));
        for id in [stuck, slow] {
            streams.set_unit(id, Some(Id::UNREGISTERED));
            (0..2).for_each(|_| streams.reserve(start, id, 5000).unwrap());
        }
        streams.note_written(start + CHECK_EVERY / 2, slow, 6000);
        let stalled = [(); 3].map(|()| streams.poll_stalled(start + CHECK_EVERY));
        assert_eq!(stalled, [Some(anonymous), Some(stuck), None]);

        let mut drops = Drops::default();
        [anonymous, stuck, slow].into_iter().for_each(|id| _ = streams.remove(id, &mut drops));
        assert_eq!((drops.get(DropReason::StreamClosed), streams.anonymous), (3, 0));
    }
}
