//! What the hub tells callers, and those who keep answers for them.

use crate::hub::directory::outbox::Outbox;
use crate::hub::directory::refusals::Checked;
use crate::hub::directory::tables::RequestKey;
use crate::hub::message::Command;
use crate::wire::body::RawBody;
use crate::wire::calls::{CallStatus, CallsSettled, SessionId};
use crate::wire::control::{Control, OperationResponse, Refusal, RefusalCode};
use crate::wire::features::{Feature, Features};

/// So many keep to the stream of small messages.
const MAX_SETTLED_AT_ONCE: usize = 128;

pub fn send_status(to: RequestKey, server: Option<SessionId>, again: bool, out: &mut Outbox) {
    out.send(to.connection, Control::CallStatus(CallStatus { request: to.number, server, again }));
}

pub fn send_outcome(
    to: RequestKey,
    features: Features,
    operation: &str,
    outcome: Checked<RawBody>,
    out: &mut Outbox,
) {
    match outcome {
        Ok(result) => {
            let (request, operation) = (to.number, operation.chars().take(255).collect());
            let response = OperationResponse { request, operation, result };
            let message = Control::OperationResponse(response).encode_for(features);
            out.command(to.connection.id.shard(), Command::Send(to.connection, message));
        }
        Err(error) => out.refuse_caller(to, operation, error),
    }
}

pub fn send_settled(mut keepers: Vec<RequestKey>, out: &mut Outbox) {
    keepers.sort_unstable();
    for of_one in keepers.chunk_by(|a, b| a.connection == b.connection) {
        for part in of_one.chunks(MAX_SETTLED_AT_ONCE) {
            let requests = part.iter().map(|key| key.number).collect();
            out.send(part[0].connection, Control::CallsSettled(CallsSettled { requests }));
        }
    }
}

pub fn earns_receipt(body: &RawBody, receiver: Features) -> bool {
    body.is_large() && receiver.has(Feature::CallPayloads)
}

/// Any other code would tell the caller that the handler did not run.
pub fn result_lost(operation: &str, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(RefusalCode::Failed, format!("{operation} ran, but its result was dropped: {why}"))
}

pub fn timed_out(operation: &str) -> Refusal {
    Refusal::new(RefusalCode::Timeout, format!("{operation} did not reply in time"))
}

pub fn server_gone() -> Refusal {
    let message = "the Operation's server went away before it replied; it may have run";
    Refusal::new(RefusalCode::TargetGone, message)
}

pub fn cancelled() -> Refusal {
    Refusal::new(RefusalCode::TargetGone, "the call was cancelled")
}

pub fn lost_track(operation: &str) -> Refusal {
    let message = format!("no hub knows what became of the call; {operation} may have run");
    Refusal::new(RefusalCode::TargetGone, message)
}
