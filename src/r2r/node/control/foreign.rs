//! The answers that involve other nodes.

use zerocopy::IntoBytes;

use crate::r2r::wire::{Message, Writer};
use crate::r2r::{Field, Id, Reason, Refusal, tag};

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
