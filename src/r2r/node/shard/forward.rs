//! A message's way through the node: `receive` on its sender's shard, then `deliver` on its
//! receiver's. A request is noted where it leaves, which is where its reply comes in.

use super::{Ports, Shard, session_of};
use crate::r2r::drops::DropReason;
use crate::r2r::node::channel::{Link, MAX_BACKLOG, ShardEvent, ToControl, home_shard};
use crate::r2r::profile::{MAX_WIRE_BYTES, result, status};
use crate::r2r::wire::{Header, Message, RESULT_BYTES, Writer};
use crate::r2r::{Command, Id, Priority, Reason, tag};
use crate::time::Time;

enum Destination {
    Node,
    Shard(usize),
    Foreign,
}

impl Shard {
    /// Checks a message from a unit whose home is this shard, and sends it on.
    pub(super) fn receive(&mut self, now: Time, link: Link, bytes: &mut [u8], ports: &mut Ports) {
        let header = *Header::peek(bytes).expect("callers have read the header");
        let length = match self.authenticate(now, &link, &header, bytes) {
            Ok(length) => length,
            Err(reason) => return self.refuse_unproven(link, &header, bytes.len(), reason, ports),
        };
        let message = Message::parse(&bytes[..length]).expect("it was checked");
        if message.is_encrypted() {
            self.offer_key(now, header.sender, ports);
        }
        if let Err(reason) = self.route(now, &message, ports) {
            self.refuse(now, &message, reason, ports);
        }
    }

    /// Sends a plain or open message to a unit whose home is this shard.
    pub(super) fn deliver(&mut self, now: Time, message: &Message, ports: &mut Ports) {
        match self.try_deliver(now, message, ports) {
            Ok(()) => self.delivered += u64::from(message.header.sender != self.node),
            Err(reason) => self.refuse(now, message, reason, ports),
        }
    }

    /// The one place that tells this node's IDs from those of others.
    #[inline]
    fn locate(&self, receiver: Id) -> Destination {
        if receiver == self.node {
            Destination::Node
        } else if receiver.node_number() == self.node.node_number() {
            Destination::Shard(home_shard(receiver, self.shards))
        } else {
            Destination::Foreign
        }
    }

    /// Gives the length of the message, now plain or open. A failure changes nothing.
    #[inline]
    fn authenticate(
        &mut self,
        now: Time,
        link: &Link,
        header: &Header,
        bytes: &mut [u8],
    ) -> Result<usize, DropReason> {
        let is_ours = header.sender.node_number() == self.node.node_number();
        let session = session_of(&mut self.sessions, header.sender).filter(|_| is_ours);
        let session = session.ok_or(DropReason::NotLoggedIn)?;
        if !session.link.is_same_peer(link) {
            return Err(DropReason::ForgedSender);
        }
        if bytes.len() > MAX_WIRE_BYTES {
            return Err(DropReason::TooLarge);
        }
        let length = match Message::parse(bytes).map_err(|_| DropReason::Malformed)?.envelope_at() {
            Some(at) => session.open(now, bytes, at)?,
            None if session.plain_allowed => bytes.len(),
            None => return Err(DropReason::EncryptionRequired),
        };
        session.heard_at = now;
        Ok(length)
    }

    #[inline]
    fn route(&mut self, now: Time, message: &Message, ports: &mut Ports) -> Result<(), DropReason> {
        let header = message.header;
        let destination = self.locate(header.receiver);
        let session = session_of(&mut self.sessions, header.sender).expect("it was authenticated");
        if !header.is_reply() && header.permission() > session.permission {
            return Err(DropReason::PermissionRaised);
        }
        if matches!(destination, Destination::Node) {
            return self.route_to_node(now, message, ports);
        }
        if header.is_reply() {
            if !self.awaited.take(&mut session.share, header, message.is_encrypted()) {
                return Err(DropReason::UnaskedReply);
            }
        } else if message.command == Command::LogOut {
            return Err(DropReason::Malformed);
        } else if header.permission() < message.command.needs() {
            return Err(DropReason::PermissionDenied);
        }
        if header.has(status::ALARM) && header.segment_index == 0 {
            self.tell_control(header, ToControl::ForNode(message.bytes().to_vec()))?;
        }
        self.pass(now, destination, message, ports)
    }

    fn route_to_node(
        &mut self,
        now: Time,
        message: &Message,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        let header = message.header;
        if header.is_reply() {
            // Opening the reply to a new key has already put that key to use.
            if message.field(tag::MESSAGE_KEY).is_none() {
                self.tell_control(header, ToControl::ForNode(message.bytes().to_vec()))?;
            }
        } else if !header.has(status::ENABLE) {
            self.reply(now, message, result::DONE, ports);
        } else if message.command == Command::LogOut {
            self.reply(now, message, result::DONE, ports);
            self.end_session(header.sender, "logged out");
        } else {
            self.tell_control(header, ToControl::ForNode(message.bytes().to_vec()))?;
        }
        self.delivered += 1;
        Ok(())
    }

    #[inline]
    fn pass(
        &mut self,
        now: Time,
        destination: Destination,
        message: &Message,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        match destination {
            Destination::Shard(home) if home == self.index => {
                self.deliver(now, message, ports);
                Ok(())
            }
            Destination::Shard(home) if (ports.peers)(home, message.bytes()) => Ok(()),
            Destination::Shard(_) => Err(DropReason::RingFull),
            Destination::Node => {
                self.tell_control(message.header, ToControl::ForNode(message.bytes().to_vec()))
            }
            Destination::Foreign
                if self.is_in_fleet && message.header.receiver.unit_number() != 0 =>
            {
                self.tell_control(message.header, ToControl::Foreign(message.bytes().to_vec()))
            }
            Destination::Foreign => Err(DropReason::ForeignReceiver),
        }
    }

    #[inline]
    fn try_deliver(
        &mut self,
        now: Time,
        message: &Message,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        let header = message.header;
        let Some(session) = session_of(&mut self.sessions, header.receiver) else {
            let is_known = header.receiver.unit_number() <= self.registered;
            return Err(if is_known {
                DropReason::ReceiverOffline
            } else {
                DropReason::UnknownReceiver
            });
        };
        let encrypted = message.is_encrypted();
        if !encrypted && !session.plain_allowed {
            return Err(DropReason::EncryptionRequired);
        }
        let is_forwarded_request = !header.is_reply() && header.sender != self.node;
        if is_forwarded_request && !self.awaited.add(now, &mut session.share, header, encrypted) {
            return Err(DropReason::ReceiverBusy);
        }
        let link = session.link;
        let mut bytes = self.buffer_for(&link, message.bytes(), ports);
        if let Some(at) = message.envelope_at() {
            self.offer_key(now, header.receiver, ports);
            let session = session_of(&mut self.sessions, header.receiver).expect("found above");
            session.keys.current.seal(&mut bytes, at)?;
        }
        self.transmit(link, header, bytes, ports)
    }

    /// A copy of a message, in the buffer that it will be sent from.
    #[inline]
    fn buffer_for(&self, link: &Link, message: &[u8], ports: &mut Ports) -> Vec<u8> {
        let over_tcp = matches!(link, Link::Stream(_));
        let mut bytes = if over_tcp { Vec::new() } else { ports.outbox.buffer() };
        bytes.extend_from_slice(message);
        let header = Header::of_mut(&mut bytes);
        if header.sender == self.node {
            header.set_over_tcp(over_tcp);
        }
        bytes
    }

    #[inline]
    fn transmit(
        &mut self,
        link: Link,
        header: &Header,
        bytes: Vec<u8>,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        match link {
            Link::Datagram(path) => {
                let length = bytes.len();
                ports.outbox.push(path, header.is_urgent(), bytes, [length]);
                Ok(())
            }
            Link::Stream(stream) => self.tell_control(header, ToControl::ToStream(stream, bytes)),
        }
    }

    /// The lower a message's priority, the sooner a backlog sheds it.
    fn tell_control(&mut self, header: &Header, event: ToControl) -> Result<(), DropReason> {
        let eighths_spared = Priority::Urgent as usize - header.priority() as usize;
        if self.backlog >= MAX_BACKLOG - MAX_BACKLOG / 8 * eighths_spared {
            return Err(DropReason::ControlBacklog);
        }
        self.backlog += 1;
        self.events.push_back(ShardEvent(event));
        Ok(())
    }

    fn offer_key(&mut self, now: Time, unit: Id, ports: &mut Ports) {
        let session = session_of(&mut self.sessions, unit).expect("callers have its session");
        if let Some(offer) = session.poll_offer(now, unit, self.key_lifetime) {
            let link = session.link;
            self.transmit_own(link, &offer, ports);
        }
    }

    fn transmit_own(&mut self, link: Link, message: &[u8], ports: &mut Ports) {
        let bytes = self.buffer_for(&link, message, ports);
        let header = Header::peek(message).expect("the node wrote it");
        if let Err(reason) = self.transmit(link, header, bytes, ports) {
            self.drops.count(reason);
        }
    }

    /// Counts a message from a proven sender, and tells that sender why if it was a request.
    #[cold]
    pub(super) fn refuse(
        &mut self,
        now: Time,
        message: &Message,
        reason: DropReason,
        ports: &mut Ports,
    ) {
        self.drops.count(reason);
        if let Some(failure) = failure_for(reason).filter(|_| !message.header.is_reply()) {
            self.reply(now, message, failure as u8, ports);
        }
    }

    /// Anyone may have sent this, so the reply is plain and no longer than what was received.
    #[cold]
    fn refuse_unproven(
        &mut self,
        link: Link,
        header: &Header,
        received_bytes: usize,
        reason: DropReason,
        ports: &mut Ports,
    ) {
        self.drops.count(reason);
        let may_reply = header.is_known_request() && received_bytes >= RESULT_BYTES;
        if let Some(failure) = failure_for(reason).filter(|_| may_reply) {
            let writer =
                Writer::reusing(std::mem::take(&mut self.scratch), &header.reply(self.node));
            let reply = writer.result(false, failure as u8);
            self.transmit_own(link, &reply, ports);
            self.scratch = reply;
        }
    }

    fn reply(&mut self, now: Time, request: &Message, code: u8, ports: &mut Ports) {
        let header = request.header.reply(self.node);
        let writer = Writer::reusing(std::mem::take(&mut self.scratch), &header);
        let bytes = writer.result(request.is_encrypted(), code);
        let reply = Message::parse(&bytes).expect("the node wrote it");
        if let Err(reason) = self.pass(now, self.locate(header.receiver), &reply, ports) {
            self.drops.count(reason);
        }
        self.scratch = bytes;
    }
}

/// What a requester is told. For the rest it hears nothing, and resends.
fn failure_for(reason: DropReason) -> Option<Reason> {
    use DropReason as Drop;
    Some(match reason {
        Drop::Malformed => Reason::Malformed,
        Drop::TooLarge => Reason::TooLarge,
        Drop::NotLoggedIn | Drop::ForgedSender => Reason::NotLoggedIn,
        Drop::PermissionDenied | Drop::PermissionRaised => Reason::PermissionDenied,
        Drop::EncryptionRequired => Reason::EncryptionRequired,
        Drop::DecryptionError => Reason::DecryptionError,
        Drop::UnknownReceiver | Drop::ForeignReceiver => Reason::UnknownReceiver,
        Drop::ReceiverOffline => Reason::ReceiverOffline,
        Drop::ReceiverBusy => Reason::Busy,
        _ => return None,
    })
}
