//! TCP connections. Each carries one unit, whose messages go to its shard as datagrams do.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::{Control, Output, Timer};
use crate::r2r::drops::DropReason;
use crate::r2r::node::channel::{Link, StreamId, ToShard};
use crate::r2r::stream::Deframer;
use crate::r2r::wire::Header;
use crate::r2r::{Command, Id, Reason};
use crate::time::Time;

/// Connections on which no unit is logged in.
const MAX_STRANGERS: usize = 2048;
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;
const MAX_STRANGER_UNWRITTEN_BYTES: usize = 4096;
/// How often a connection must have a unit, and have taken some of what waits for it.
const CHECK_EVERY: Duration = Duration::from_secs(10);

pub struct Stream {
    remote: SocketAddr,
    unit: Option<Id>,
    deframer: Deframer,
    unwritten_bytes: usize,
    /// What is left to write of each message, so that a close can count them.
    unwritten: VecDeque<usize>,
    written_at: Time,
    check_at: Time,
}

impl Control {
    /// Takes an accepted connection. On `None`, close it.
    pub fn open_stream(&mut self, now: Time, remote: SocketAddr) -> Option<StreamId> {
        if self.strangers >= MAX_STRANGERS {
            self.drops.count(DropReason::TooManyStreams);
            return None;
        }
        let id = StreamId(self.next_stream);
        self.next_stream += 1;
        self.strangers += 1;
        let (deframer, check_at) = (Deframer::default(), now + CHECK_EVERY);
        let stream = Stream {
            remote,
            unit: None,
            deframer,
            unwritten_bytes: 0,
            unwritten: VecDeque::new(),
            written_at: now,
            check_at,
        };
        self.streams.insert(id, stream);
        self.timers.insert((check_at, Timer::Stream(id)));
        Some(id)
    }

    /// Takes what one read gave, cut anywhere.
    pub fn handle_stream_bytes(&mut self, now: Time, id: StreamId, mut bytes: &[u8]) {
        while let Some(stream) = self.streams.get_mut(&id) {
            let message = match stream.deframer.next(&mut bytes) {
                Ok(Some(message)) => message,
                Ok(None) => return,
                Err(_) => return self.close_stream(id, DropReason::Malformed),
            };
            let header = *Header::peek(&message).expect("the deframer read it");
            let (link, remote) = (Link::Stream(id), stream.remote);
            if header.command == Command::Create as u8 {
                self.handle_login(now, link, remote, message);
            } else if stream.unit == Some(header.sender) {
                self.pass(header.sender, ToShard::FromStream(id, message));
            } else {
                let is_forged = self.online.contains_key(&header.sender);
                self.drops.count(if is_forged {
                    DropReason::ForgedSender
                } else {
                    DropReason::NotLoggedIn
                });
                self.refuse_stranger(now, link, &header, message.len(), Reason::NotLoggedIn);
            }
        }
    }

    /// The socket has taken this many bytes of earlier [`Output::StreamWrite`]s.
    pub fn handle_stream_written(&mut self, now: Time, id: StreamId, mut bytes: usize) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.unwritten_bytes -= bytes;
            stream.written_at = now;
            while let Some(left) = stream.unwritten.pop_front() {
                if left > bytes {
                    return stream.unwritten.push_front(left - bytes);
                }
                bytes -= left;
            }
        }
    }

    /// The peer closed it, or a read or write failed.
    pub fn handle_stream_closed(&mut self, id: StreamId) {
        if self.streams.get(&id).is_some_and(|stream| stream.deframer.is_mid_message()) {
            self.drops.count(DropReason::StreamClosed);
        }
        self.remove_stream(id);
    }

    pub(super) fn write_stream(&mut self, now: Time, id: StreamId, bytes: Vec<u8>) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return self.drops.count(DropReason::StreamClosed);
        };
        let limit = stream.unit.map_or(MAX_STRANGER_UNWRITTEN_BYTES, |_| MAX_UNWRITTEN_BYTES);
        if stream.unwritten_bytes + bytes.len() > limit {
            return self.drops.count(DropReason::StreamBacklog);
        }
        if stream.unwritten_bytes == 0 {
            stream.written_at = now;
        }
        stream.unwritten_bytes += bytes.len();
        stream.unwritten.push_back(bytes.len());
        self.outputs.push_back(Output::StreamWrite(id, bytes));
    }

    /// Gives a connection to a unit that logs in on it. False if it has closed meanwhile.
    pub(super) fn bind_stream(&mut self, link: Link, unit: Id) -> bool {
        let Link::Stream(id) = link else { return true };
        let Some(stream) = self.streams.get(&id) else { return false };
        if let Some(other) = stream.unit.filter(|&other| other != unit) {
            self.evict(other, "another unit took its connection");
        }
        let stream = self.streams.get_mut(&id).expect("evicting leaves it open");
        self.strangers -= usize::from(stream.unit.replace(unit).is_none());
        true
    }

    /// It stays open until its next check, so that the last reply gets out.
    pub(super) fn unbind_stream(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id) {
            self.strangers += usize::from(stream.unit.take().is_some());
        }
    }

    pub(super) fn check_stream(&mut self, now: Time, id: StreamId) {
        let stream = self.streams.get_mut(&id).expect("a timer has a stream");
        let is_stuck = stream.unwritten_bytes > 0 && now >= stream.written_at + CHECK_EVERY;
        if stream.unit.is_none() || is_stuck {
            return self.close_stream(id, DropReason::StreamStalled);
        }
        stream.check_at = now + CHECK_EVERY;
        self.timers.insert((stream.check_at, Timer::Stream(id)));
    }

    fn close_stream(&mut self, id: StreamId, reason: DropReason) {
        self.drops.count(reason);
        self.remove_stream(id);
        self.outputs.push_back(Output::StreamClose(id));
    }

    fn remove_stream(&mut self, id: StreamId) {
        let Some(stream) = self.streams.remove(&id) else { return };
        self.timers.remove(&(stream.check_at, Timer::Stream(id)));
        stream.unwritten.iter().for_each(|_| self.drops.count(DropReason::StreamClosed));
        match stream.unit {
            Some(unit) => self.evict(unit, "connection closed"),
            None => self.strangers -= 1,
        }
    }
}
