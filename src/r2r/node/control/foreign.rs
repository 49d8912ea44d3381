//! The node among other nodes: their messages, and queries that cover their units too.

use zerocopy::IntoBytes;

use super::units::Units;
use crate::r2r::drops::DropReason;
use crate::r2r::profile::{MAX_WIRE_BYTES, status};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Command, Field, Id, Reason, Refusal, tag};

/// What to do with a message from another node.
///
/// A unit's flows and alarms belong to its own node, and every hub shows them. So a node hands a
/// transfer from another's unit back, and that node serves it in this one's name.
pub enum Disposal {
    Deliver(Id),
    Serve,
    HandBack,
    ServeHandedBack,
}

pub fn dispose(node: Id, from: u16, bytes: &[u8], units: &Units) -> Result<Disposal, DropReason> {
    let message = Message::parse(bytes).ok().filter(|_| bytes.len() <= MAX_WIRE_BYTES);
    let header = message.ok_or(DropReason::Malformed)?.header;
    let Header { sender, receiver, .. } = *header;
    let is_transfer = header.command == Command::Transfer as u8 && header.has(status::ENABLE);
    if is_transfer && Id::of_node(from) == Ok(receiver) && units.online(sender).is_some() {
        Ok(Disposal::ServeHandedBack)
    } else if sender.node_number() != from {
        Err(DropReason::ForgedSender)
    } else if receiver.node_number() != node.node_number() {
        Err(DropReason::ForeignReceiver)
    } else if receiver != node {
        Ok(Disposal::Deliver(receiver))
    } else if header.is_reply() {
        Err(DropReason::UnaskedReply)
    } else {
        Ok(if is_transfer { Disposal::HandBack } else { Disposal::Serve })
    }
}

/// The answer to a function query. While a node is `silent`, no one can say that there are none.
pub fn query_answer(mut found: Vec<Id>, silent: &[Id]) -> Result<Vec<Field>, Refusal> {
    if let Some(node) = silent.first().filter(|_| found.is_empty()) {
        let cause = format!("none was found, but node {} did not answer", node.node_number());
        return Err(Refusal::new(Reason::Unable, &cause));
    }
    found.sort_unstable();
    let mut fields = vec![Field::new(tag::FUNCTION_QUERY, found.as_bytes().to_vec())];
    if !silent.is_empty() {
        fields.push(Field::new(tag::SILENT_NODES, silent.as_bytes().to_vec()));
    }
    Ok(fields)
}

/// What a hub with R2R off replies to a request from another node.
pub fn refuse_foreign(request: &[u8]) -> Option<Vec<u8>> {
    let request = Message::parse(request).ok().filter(|message| !message.header.is_reply())?;
    let header = request.header.reply(request.header.receiver.with_unit(0));
    Some(Writer::new(&header).result(request.is_encrypted(), Reason::ReceiverOffline as u8))
}
