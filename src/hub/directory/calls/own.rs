//! Calls of the hub's own Operations, the only ones whose parameters it reads.

use std::time::Duration;

use serde_json::Value;

use crate::hub::directory::outbox::HubCall;
use crate::hub::directory::peers::Peer;
use crate::hub::directory::refusals::{Checked, invalid};
use crate::hub::operations::Operation;
use crate::hub::policy::Policy;
use crate::hub::viewer::Viewer;
use crate::time::Time;
use crate::wire::control::{MAX_REQUEST_BYTES, OperationRequest};
use crate::wire::frame::{Codec, MAX_MESSAGE_BYTES};

/// Parsing holds up every other client.
const MAX_PARAMS_BYTES: usize = 64 << 10;

impl HubCall {
    /// `request` is as [`Calls::start`](super::Calls::start) gives it.
    pub(in crate::hub::directory) fn new(
        request: OperationRequest,
        peer: &Peer,
        is_from_hub: bool,
        policy: &Policy,
    ) -> Checked<HubCall> {
        let viewer = peer.is_client().then(|| Viewer::new(policy, peer.actor()));
        let timeout = Duration::from_millis(request.timeout_ms);
        Ok(HubCall {
            id: request.request,
            params: parse_params(&request, is_from_hub)?,
            operation: request.operation.into(),
            caller: request.caller.unwrap_or_default(),
            key: peer.public_key,
            is_from_hub,
            viewer: viewer.unwrap_or_default(),
            deadline: Time::from_micros(request.origin_us) + timeout,
        })
    }
}

fn parse_params(request: &OperationRequest, is_from_hub: bool) -> Checked<Value> {
    let OperationRequest { operation, params, .. } = request;
    let limit = match Operation::named(operation) {
        _ if is_from_hub => MAX_MESSAGE_BYTES,
        // An operator sends these a fleet's names, or a piece of a package.
        Some(Operation::Hold | Operation::Release | Operation::R2r) => MAX_REQUEST_BYTES,
        _ => MAX_PARAMS_BYTES,
    };
    if params.codec() != Codec::Json || params.size() > limit {
        return Err(invalid(format!("{operation} takes JSON of up to {} KiB", limit >> 10)));
    }
    serde_json::from_slice(params.as_bytes())
        .map_err(|error| invalid(format!("the parameters are not valid JSON: {error}")))
}
