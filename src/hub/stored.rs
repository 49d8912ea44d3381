//! What the shards and the directory tell the store.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::message::ConnectionKey;
use super::viewer::Viewer;
use crate::flow::name::Pattern;
use crate::flow::queue::MessageQueue;
use crate::identity::PublicKey;
use crate::wire::control::FlowOffer;
use crate::wire::frame::FlowId;
use crate::wire::originals::Original;
use crate::wire::stored::{Description, ReadProgress, ReadRequest};

/// A publisher's run of a flow, within which positions tell repeats from new messages.
#[derive(Debug, PartialEq)]
pub struct Stream {
    pub id: u64,
    pub flow: Arc<Description>,
}

/// Makes a source a stored one.
pub struct NewTap {
    pub stream: Arc<Stream>,
    /// That of the flow's first message.
    pub position: u64,
    /// The publisher, unless it is too old to know of confirmations.
    pub confirm_to: Option<ConnectionKey>,
}

/// What a shard's stored flows have had in one cycle. It comes back once it is on the disk.
pub type Appends = MessageQueue<Append>;

pub struct Append {
    pub source: FlowId,
    pub stream: Arc<Stream>,
    /// The publisher's position of the first message.
    pub position: u64,
    pub count: u32,
    pub cost: u32,
    /// These messages never reached the hub, and there are no bytes.
    pub is_gap: bool,
}

/// From the directory.
pub enum StoreRequest {
    Read(Box<NewReader>),
    Progress(FlowId, ReadProgress),
    /// The feed has closed.
    Leave(FlowId),
    /// Keep a flow's latched value, or forget it.
    Latch(Arc<str>, Option<Box<SavedValue>>),
}

pub struct NewReader {
    /// The flow that takes pages to it.
    pub feed: FlowId,
    pub connection: ConnectionKey,
    pub identity: Arc<str>,
    /// Tells the reader from any other, over all its connections.
    pub token: u64,
    pub pattern: Pattern,
    pub viewer: Viewer,
    pub request: ReadRequest,
}

/// A latched value as it outlives the hub.
pub struct SavedValue {
    pub offer: FlowOffer,
    pub author: Option<PublicKey>,
    /// Oldest first, each with its age.
    pub messages: Vec<(Duration, Bytes)>,
}

/// A flow whose value an operator may want removed.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct LatchedFlow {
    pub name: Arc<str>,
    pub originals: Vec<Original>,
    /// Its publisher is still there.
    pub is_open: bool,
}
