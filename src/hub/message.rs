//! What the directory and the shards tell each other. Each queue keeps its order.

use std::sync::Arc;

use bytes::Bytes;

use super::link::{LinkCommand, LinkEvent};
use super::stored::{Appends, NewTap};
use crate::flow::Fault;
use crate::flow::Latched;
use crate::ledger::Drops;
use crate::net::Path;
use crate::session::keys::Secrets;
use crate::time::Time;
use crate::wire::control::{FlowClose, FlowWarning};
use crate::wire::datagram::ConnectionId;
use crate::wire::features::Features;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::hello::Farewell;
use crate::wire::position::Start;
use crate::wire::qos::Qos;

/// One use of a connection id, so that nothing meant for a closed connection reaches its successor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionKey {
    pub id: ConnectionId,
    pub epoch: u16,
}

impl ConnectionKey {
    /// For a hop that is no one's.
    pub const NONE: ConnectionKey = ConnectionKey { id: ConnectionId::NONE, epoch: 0 };
}

/// From the directory to a shard.
pub enum Command {
    /// Send a handshake datagram that starts no connection.
    Transmit(Path, Vec<u8>),
    Accept(Box<Acceptance>),
    /// Send an encoded control message.
    Send(ConnectionKey, Vec<u8>),
    /// This much of a connection's control messages has been dealt with, which earns it credit.
    Handled(ConnectionKey, u64),
    Close(ConnectionKey, Farewell),
    OpenSource(Box<NewSource>),
    /// Close a flow, unless it has had data after the given time.
    Evict(FlowId, Box<FlowClose>, Time),
    /// Publish on a flow of the hub's own.
    Publish(FlowId, Bytes),
    /// To the source's shard, which passes it on in order with the flow's data.
    Attach(FlowId, Box<Attachment>),
    /// Give a subscriber a latched value whose flow has ended, which starts at this position.
    Replay(Box<Attachment>, Latched, Option<Start>),
    /// A subscriber has accepted the flow that it was offered.
    Activate(FlowId),
    /// End a subscriber's hop now. It goes the way that its attachment went, so never ahead of it.
    Cut(FlowId, Box<FlowClose>),
    /// Pass a warning to a flow's publisher.
    Warn(FlowId, Box<FlowWarning>),
    /// Whether a hold is why this command flow has no subscribers.
    MarkHeld(FlowId, bool),
    Allow(ConnectionKey, Box<Allowance>),
    Link(ConnectionKey, LinkCommand),
    /// Copy a source that has just opened to the store.
    Tap(FlowId, Box<NewTap>),
    /// From the store: this is on the disk.
    Synced(Box<Appends>),
    /// Open a reader's feed, and send it this control message.
    OpenFeed(FlowId, ConnectionKey, Vec<u8>),
    /// From the store: a feed's next message.
    Feed(FlowId, Bytes),
    /// Take nothing more in, deliver what is held, and say farewell by this time.
    Drain(Time),
}

pub struct Acceptance {
    pub connection: ConnectionKey,
    pub path: Path,
    pub secrets: Secrets,
    /// `None` if another shard sends it.
    pub welcome: Option<Vec<u8>>,
    pub takes_warnings: bool,
    pub features: Features,
}

/// A connection's part in its identity's quota.
pub struct Allowance {
    pub identity: Arc<str>,
    /// For all of the identity's connections on this shard together.
    pub bytes_per_second: Option<u64>,
    /// How far its queued bytes may move before they are reported.
    pub step_bytes: u64,
}

/// The publisher's hop of a flow.
pub struct NewSource {
    pub flow: FlowId,
    /// `None` for a flow that the hub publishes itself.
    pub publisher: Option<ConnectionKey>,
    pub codec: Codec,
    pub grant: Qos,
    pub start: Option<Start>,
}

/// One subscriber's hop of a flow.
pub struct Attachment {
    pub flow: FlowId,
    pub subscriber: ConnectionKey,
    pub codec: Codec,
    pub grant: Qos,
    pub downsample_hz: Option<f64>,
    /// An observer that stalls gets a gap even when it is the only subscriber.
    pub is_observer: bool,
    /// Whether the subscriber wants to hear of the best-effort messages that it is not sent.
    pub reports_drops: bool,
    /// The control message that starts the negotiation.
    pub offer: Vec<u8>,
    /// Whether that has a blank [`Start`], which the shard fills in.
    pub has_positions: bool,
    pub beginning: Beginning,
    pub sharing: Sharing,
}

/// A group's hop keeps each message until its subscriber has finished with it. It is given back
/// when its subscriber goes, and ends only when the directory says that it has expired.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    None,
    Group,
    /// The same for another hub's flow, whose hub is told how far the subscriber has got.
    Relayed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Beginning {
    /// It is offered at once.
    Offered,
    /// It is never offered, and only keeps the flow for a session.
    Parked,
    /// The same for any subscriber that is on its way. Those in reach are back by this time.
    Spare(Time),
    /// It starts with what another hop has not had confirmed.
    Borrowing(Lender),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Lender {
    pub hop: FlowId,
    /// Whether it ends with this loan.
    pub is_last: bool,
}

impl Attachment {
    /// What its subscriber starts with. Thinning would give it the oldest and drop the newest.
    pub fn share_of(&self, latched: Latched) -> Latched {
        if self.downsample_hz.is_some() { latched.newest() } else { latched }
    }
}

/// How a publisher's flow ended.
pub struct LastCounts {
    pub close: FlowClose,
    pub received: u64,
    /// The position that its next message would have had.
    pub next: Option<Start>,
    pub drops: [Option<Box<Drops>>; 2],
}

/// From a shard to the directory.
pub enum Event {
    Hello(Path, Vec<u8>),
    /// The first sealed datagram has come, so the handshake takes effect.
    Established(ConnectionKey),
    /// With the time at which the client made it.
    Control(ConnectionKey, Time, Bytes),
    Link(ConnectionKey, LinkEvent),
    /// A connection has become DEGRADED, and was last heard at this time; or it is heard again.
    Silent(ConnectionKey, Option<Time>),
    /// About how many bytes the hub holds for a connection.
    Queued(ConnectionKey, u64),
    /// Comes after the closing of each of its flows.
    ConnectionClosed(ConnectionKey, Farewell),
    /// With the value to keep for later subscribers, if there is one.
    SourceClosed(FlowId, Option<Latched>, Option<Box<LastCounts>>),
    /// A reliable latched flow has a new value to save.
    Latched(FlowId, Latched),
    /// For the store, and not for the directory.
    Appended(Box<Appends>),
    /// An eviction did not happen, because the flow last had data at this time.
    SourceBusy(FlowId, Time),
    /// A source's publisher has broken a rule.
    Faulted(FlowId, Fault),
    /// Commands keep expiring on the way to this subscriber's hop, or beyond it.
    SlowPath(FlowId, Box<FlowWarning>),
    DeliveryClosed(FlowId),
    /// A group's hop has lost its subscriber, and whether that would not have it.
    GivenBack(FlowId, bool),
    /// An attachment came too late: its source had closed.
    DeliveryMissed(FlowId),
}
