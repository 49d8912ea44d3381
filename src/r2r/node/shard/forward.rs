//! A message's way through the node: `receive` on its sender's shard, then `deliver` on its
//! receiver's. A request is noted where it leaves, which is where its reply comes in.

use super::{NodeShard, Ports, session_of};
use crate::r2r::drops::DropReason;
use crate::r2r::node::channel::{MAX_BACKLOG, ShardEvent, ToControl, UnitRoute, home_shard};
use crate::r2r::profile::{MAX_WIRE_BYTES, result, status};
use crate::r2r::wire::{self, Header, Message, RESULT_BYTES, Writer};
use crate::r2r::{Command, Id, Priority, Reason, tag};
use crate::time::Time;

enum Destination {
    Node,
    Shard(usize),
    Foreign,
}

/// Why a message was refused on arrival, and how far its sender is known.
enum Rejection {
    /// Anyone may have sent it.
    Anonymous(DropReason),
    /// It came from the unit's address or connection.
    Unproven(DropReason),
    /// The unit's key opened it.
    Proven(DropReason),
}

impl NodeShard {
    /// Checks a message from a unit whose home is this shard, and sends it on.
    pub(super) fn receive(
        &mut self,
        now: Time,
        route: UnitRoute,
        bytes: &mut [u8],
        ports: &mut Ports,
    ) {
        let header = *Header::peek(bytes).expect("callers have read the header");
        let length = match self.authenticate(now, &route, &header, bytes) {
            Ok(length) => length,
            Err(rejection) => return self.reject(route, &header, bytes.len(), rejection, ports),
        };
        if !header.is_reply() {
            let counters = &mut self.counters[usize::from(header.sender.unit_number())];
            Header::of_mut(bytes).counter = counters.for_receiver(header.counter.get()).into();
        }
        let message = Message::parse(&bytes[..length]).expect("it was checked");
        if message.is_encrypted() {
            self.offer_key(now, header.sender, ports);
        }
        if let Err(reason) = self.dispatch(now, &message, ports) {
            self.refuse(now, &message, reason, ports);
        }
    }

    /// Sends a plain or open message to a unit whose home is this shard.
    pub(super) fn deliver(&mut self, now: Time, message: &Message, ports: &mut Ports) {
        match self.try_deliver(now, message, ports) {
            Ok(()) => self.delivered += u64::from(!message.header.sender.is_node()),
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

    /// Gives the length of the message, now plain or open.
    #[inline]
    fn authenticate(
        &mut self,
        now: Time,
        route: &UnitRoute,
        header: &Header,
        bytes: &mut [u8],
    ) -> Result<usize, Rejection> {
        use Rejection::{Anonymous, Proven, Unproven};
        let is_ours = header.sender.node_number() == self.node.node_number();
        let session = session_of(&mut self.sessions, header.sender).filter(|_| is_ours);
        let session = session.ok_or(Anonymous(DropReason::NotLoggedIn))?;
        if !session.route.is_same_peer(route) {
            return Err(Anonymous(DropReason::ForgedSender));
        }
        let envelope_at = match bytes.len() {
            ..=MAX_WIRE_BYTES => Message::parse(bytes).map(|message| message.envelope_at()),
            _ => Err(DropReason::TooLarge),
        };
        let length = match envelope_at {
            Ok(Some(at)) => session.open(now, bytes, at).map_err(|reason| match reason {
                DropReason::Malformed => Proven(reason),
                _ => Unproven(reason),
            })?,
            Ok(None) if session.plain_allowed => bytes.len(),
            Ok(None) => return Err(Unproven(DropReason::EncryptionRequired)),
            // The unit believes only a sealed refusal, which a forgery must not draw.
            Err(reason) => {
                let at = wire::find_envelope(bytes).filter(|_| bytes.len() <= u16::MAX.into());
                return Err(match at.map(|at| session.open(now, bytes, at)) {
                    Some(Ok(_) | Err(DropReason::Malformed)) => Proven(reason),
                    _ => Unproven(reason),
                });
            }
        };
        session.heard_at = now;
        Ok(length)
    }

    #[inline]
    fn dispatch(
        &mut self,
        now: Time,
        message: &Message,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        let header = message.header;
        let destination = self.locate(header.receiver);
        let session = session_of(&mut self.sessions, header.sender).expect("it was authenticated");
        let is_raised = !header.is_reply() && header.permission() > session.permission;
        if header.has(status::ALARM) && (is_raised || !self.is_served_by_control(message)) {
            self.copy_alarm(message)?;
        }
        if is_raised {
            return Err(DropReason::PermissionRaised);
        }
        if matches!(destination, Destination::Node) {
            return self.dispatch_to_node(now, message, ports);
        }
        if header.is_reply() {
            let session = session_of(&mut self.sessions, header.sender).expect("found above");
            if !self.awaited.take(&mut session.share, header, message.is_encrypted()) {
                return Err(DropReason::UnaskedReply);
            }
        } else if message.command == Command::LogOut {
            return Err(DropReason::Malformed);
        } else if header.permission() < message.command.needs() {
            return Err(DropReason::PermissionDenied);
        }
        self.pass(now, destination, message, ports)
    }

    fn is_served_by_control(&self, message: &Message) -> bool {
        let header = message.header;
        header.receiver == self.node
            && !header.is_reply()
            && header.has(status::ENABLE)
            && message.command != Command::LogOut
    }

    /// An alarm is raised whatever becomes of its message. A fetch only repeats its request's bit.
    #[cold]
    fn copy_alarm(&mut self, message: &Message) -> Result<(), DropReason> {
        let header = message.header;
        if header.segment_index != 0 || (!header.is_reply() && header.has(status::ACKNOWLEDGEMENT))
        {
            return Ok(());
        }
        self.tell_control(header, ToControl::Alarm(message.bytes().to_vec()))
    }

    fn dispatch_to_node(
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
            Destination::Shard(home) if (ports.peers)(home, None, message.bytes()) => Ok(()),
            Destination::Shard(_) => Err(DropReason::RingFull),
            Destination::Node => {
                self.tell_control(message.header, ToControl::ForNode(message.bytes().to_vec()))
            }
            Destination::Foreign if self.config.is_federated => {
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
        let (route, mut counter) = (session.route, header.counter.get());
        if header.is_reply() {
            let counters = &self.counters[usize::from(header.receiver.unit_number())];
            counter = counters.for_unit(counter).ok_or(DropReason::UnaskedReply)?;
        }
        let mut bytes = self.buffer_for(&route, message.bytes(), ports);
        Header::of_mut(&mut bytes).counter = counter.into();
        if let Some(at) = message.envelope_at() {
            self.offer_key(now, header.receiver, ports);
            let session = session_of(&mut self.sessions, header.receiver).expect("found above");
            session.keys.current.seal(&mut bytes, at)?;
        }
        self.transmit(route, header, bytes, ports)
    }

    /// A copy of a message, in the buffer that it will be sent from.
    #[inline]
    fn buffer_for(&self, route: &UnitRoute, message: &[u8], ports: &mut Ports) -> Vec<u8> {
        let mut bytes = if route.is_stream() { Vec::new() } else { ports.outbox.buffer() };
        bytes.extend_from_slice(message);
        let header = Header::of_mut(&mut bytes);
        if header.sender == self.node {
            header.set_over_tcp(route.is_stream());
        }
        bytes
    }

    #[inline]
    fn transmit(
        &mut self,
        route: UnitRoute,
        header: &Header,
        bytes: Vec<u8>,
        ports: &mut Ports,
    ) -> Result<(), DropReason> {
        match route {
            UnitRoute::Datagram(path) => {
                ports.outbox.push_one(path, header.is_urgent(), bytes);
                Ok(())
            }
            UnitRoute::Stream(stream) => {
                self.tell_control(header, ToControl::ToStream(stream, bytes))
            }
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
        if let Some(offer) = session.poll_offer(now, unit, self.config.key_lifetime) {
            let route = session.route;
            self.transmit_own(route, &offer, ports);
        }
    }

    /// Sends a message of the node's by this route, sealed if it has an envelope.
    pub(super) fn transmit_own(&mut self, route: UnitRoute, message: &[u8], ports: &mut Ports) {
        let mut bytes = self.buffer_for(&route, message, ports);
        let header = Header::peek(message).expect("the node wrote it");
        let sealed = wire::find_envelope(message).map_or(Ok(()), |at| {
            let session = session_of(&mut self.sessions, header.receiver).expect("it was proven");
            session.keys.current.seal(&mut bytes, at)
        });
        if let Err(reason) = sealed.and_then(|()| self.transmit(route, header, bytes, ports)) {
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
        if let Some(failure) = Reason::for_drop(reason).filter(|_| !message.header.is_reply()) {
            self.reply(now, message, failure as u8, ports);
        }
    }

    /// Counts a message that was refused on arrival, and tells its sender why if it was a request.
    #[cold]
    fn reject(
        &mut self,
        route: UnitRoute,
        header: &Header,
        received_bytes: usize,
        rejection: Rejection,
        ports: &mut Ports,
    ) {
        let (reason, may_reply, is_sealed) = match rejection {
            // A forged address must draw no more bytes than were sent.
            Rejection::Anonymous(reason) => {
                (reason, header.is_known_request() && received_bytes >= RESULT_BYTES, false)
            }
            Rejection::Unproven(reason) => (reason, !header.is_reply(), false),
            Rejection::Proven(reason) => (reason, !header.is_reply(), true),
        };
        self.drops.count(reason);
        let Some(failure) = Reason::for_drop(reason).filter(|_| may_reply) else { return };
        let writer = Writer::reusing(std::mem::take(&mut self.scratch), &header.reply(self.node));
        let reply = writer.result(is_sealed, failure as u8);
        self.transmit_own(route, &reply, ports);
        self.scratch = reply;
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
