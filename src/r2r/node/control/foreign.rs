//! The node among other nodes: their messages, and queries that cover their units too.

use zerocopy::IntoBytes;

use super::{Control, Output};
use crate::r2r::drops::DropReason;
use crate::r2r::node::channel::ToShard;
use crate::r2r::profile::{MAX_WIRE_BYTES, status};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Command, Field, Function, Id, Reason, Refusal, Token, tag};
use crate::time::Time;

impl Control {
    /// Takes a plain or open message that node `from` has checked.
    ///
    /// A unit's flows and alarms belong to its own node, and every hub shows them. So a node hands
    /// a transfer from another's unit back, and that node serves it in this one's name.
    pub fn handle_foreign(&mut self, now: Time, from: u16, bytes: &[u8]) {
        let message = Message::parse(bytes).ok().filter(|_| bytes.len() <= MAX_WIRE_BYTES);
        let Some(&Message { header, .. }) = message.as_ref() else {
            return self.drops.count(DropReason::Malformed);
        };
        let Header { sender, receiver, .. } = *header;
        let is_transfer = header.command == Command::Transfer as u8 && header.has(status::ENABLE);
        let is_handed_back =
            is_transfer && Id::of_node(from) == Ok(receiver) && self.online.contains_key(&sender);
        if is_handed_back {
            self.handle_message(now, bytes);
        } else if sender.node_number() != from {
            self.drops.count(DropReason::ForgedSender);
        } else if receiver.node_number() != self.node.node_number() {
            self.drops.count(DropReason::ForeignReceiver);
        } else if receiver != self.node {
            self.pass(receiver, ToShard::FromNode(bytes.to_vec()));
        } else if header.is_reply() {
            self.drops.count(DropReason::UnaskedReply);
        } else {
            self.delivered += 1;
            match is_transfer {
                true => self.outputs.push_back(Output::Foreign(from, bytes.to_vec())),
                false => self.handle_message(now, bytes),
            }
        }
    }

    /// Takes back an [`Output::Foreign`](super::Output::Foreign) whose node is out of reach.
    /// "Unknown receiver" would end a request of which an earlier copy may have run, so the units
    /// of a node that exists are only offline.
    pub fn handle_unroutable(&mut self, message: Vec<u8>, node_exists: bool) {
        let reason =
            if node_exists { DropReason::ReceiverOffline } else { DropReason::ForeignReceiver };
        let sender = Header::peek(&message).expect("a shard checked it").sender;
        match sender.node_number() == self.node.node_number() {
            true => self.pass(sender, ToShard::Unroutable(message, reason)),
            false => self.drops.count(reason),
        }
    }

    /// Answers a function query with this node's units and `others`, in order of ID. While a
    /// node is `silent`, no one can say that there are none.
    pub fn answer_query(
        &mut self,
        now: Time,
        token: Token,
        function: &Function,
        mut others: Vec<Id>,
        silent: &[Id],
    ) {
        others.extend(self.find(function));
        others.sort_unstable();
        let mut fields = vec![Field::new(tag::FUNCTION_QUERY, others.as_bytes().to_vec())];
        let answer = match silent.first() {
            None => Ok(fields),
            Some(node) if others.is_empty() => {
                let cause =
                    format!("none was found, but node {} did not answer", node.node_number());
                Err(Refusal::new(Reason::Unable, &cause))
            }
            Some(_) => {
                fields.push(Field::new(tag::SILENT_NODES, silent.as_bytes().to_vec()));
                Ok(fields)
            }
        };
        self.responder.answer(now, token, answer);
    }
}

/// What a hub with R2R off replies to a request from another node.
pub fn refuse_foreign(request: &[u8]) -> Option<Vec<u8>> {
    let request = Message::parse(request).ok().filter(|message| !message.header.is_reply())?;
    let header = request.header.reply(request.header.receiver.with_unit(0));
    Some(Writer::new(&header).result(request.is_encrypted(), Reason::ReceiverOffline as u8))
}
