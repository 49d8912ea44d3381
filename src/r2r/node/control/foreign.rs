//! The node among other nodes: their messages, and queries that cover their units too.

use zerocopy::IntoBytes;

use super::Control;
use crate::r2r::drops::DropReason;
use crate::r2r::node::channel::ToShard;
use crate::r2r::profile::MAX_WIRE_BYTES;
use crate::r2r::wire::{Header, Message};
use crate::r2r::{Field, Function, Id, Token, tag};
use crate::time::Time;

impl Control {
    /// Takes a plain or open message that node `from` has checked. A node speaks only for its own.
    pub fn handle_foreign(&mut self, from: u16, bytes: &[u8]) {
        let message = Message::parse(bytes).ok().filter(|_| bytes.len() <= MAX_WIRE_BYTES);
        let Some(&Header { sender, receiver, .. }) = message.map(|message| message.header) else {
            return self.drops.count(DropReason::Malformed);
        };
        if sender.node_number() != from {
            self.drops.count(DropReason::ForgedSender);
        } else if receiver.node_number() != self.node.node_number() || receiver == self.node {
            self.drops.count(DropReason::ForeignReceiver);
        } else {
            self.pass(receiver, ToShard::FromNode(bytes.to_vec()));
        }
    }

    /// Takes back an [`Output::Foreign`](super::Output::Foreign) whose node is out of reach.
    /// "Unknown receiver" would end a request of which an earlier copy may have run, so the units
    /// of a node that exists are only offline.
    pub fn handle_unroutable(&mut self, message: Vec<u8>, node_exists: bool) {
        let reason =
            if node_exists { DropReason::ReceiverOffline } else { DropReason::ForeignReceiver };
        let sender = Header::peek(&message).expect("a shard checked it").sender;
        self.pass(sender, ToShard::Unroutable(message, reason));
    }

    /// Answers a function query with this node's units and `others`, in order of ID.
    pub fn answer_query(
        &mut self,
        now: Time,
        token: Token,
        function: &Function,
        mut others: Vec<Id>,
    ) {
        others.extend(self.find(function));
        others.sort_unstable();
        let units = Field::new(tag::FUNCTION_QUERY, others.as_bytes().to_vec());
        self.responder.answer(now, token, Ok(vec![units]));
    }
}
