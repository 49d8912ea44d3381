//! Common refusals. Those of faulty JSON say what is wrong, in words that its author can act on.

use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::wire::calls::{CallProgress, CallStatus, CallsSettled, ResumeCall};
use crate::wire::control::{
    CallEnded, CallReceipt, FlowClose, FlowReport, HeldBackReport, HoldNotice, Kind,
    MAX_REQUEST_BYTES, OperationError, OperationRequest, OperationResponse, PublishRequest,
    PublishResponse, Refusal, RefusalCode, RequestId, ServeRequest, StopReport, SubscribeRequest,
    Withdraw,
};

/// The result of a step that may refuse a request.
pub type Checked<T = ()> = Result<T, Refusal>;

/// With every byte escaped, a refusal that holds this much is still no longer than a hello.
const MAX_MISTAKE_BYTES: usize = 180;

pub fn invalid(problem: impl ToString) -> Refusal {
    Refusal::new(RefusalCode::Invalid, problem)
}

/// Refuses one more of `what` when there are `limit` already.
pub fn check_limit(count: usize, limit: usize, what: &str) -> Checked {
    if count < limit {
        return Ok(());
    }
    Err(Refusal::new(RefusalCode::LimitReached, format!("the hub allows at most {limit} {what}")))
}

/// The field at fault and what is wrong with it. `None` if `json` is a good `T`.
pub fn mistake<T: DeserializeOwned>(json: &[u8]) -> Option<String> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let mistake = match serde_path_to_error::deserialize::<_, T>(&mut reader) {
        Ok(_) => reader.end().err()?.to_string(),
        Err(error) => error.to_string(),
    };
    // It can quote the client's text, and goes into the log.
    let plain = mistake.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' });
    Some(plain.take(MAX_MISTAKE_BYTES).collect())
}

/// Why the hub could not act on a control message.
pub fn invalid_control(kind: Kind, json: &[u8]) -> Refusal {
    let too_long = || Some("it is over 1,024 bytes long".into());
    let bad_body = || Some("its attached body has no known codec, or is over 16 MiB".into());
    let mistake = match kind {
        _ if json.len() > MAX_REQUEST_BYTES => Some("its JSON is over 1 MiB long".into()),
        Kind::SubscribeRequest => mistake::<SubscribeRequest>(json),
        Kind::PublishRequest => mistake::<PublishRequest>(json),
        Kind::PublishResponse => mistake::<PublishResponse>(json),
        Kind::Withdraw => mistake::<Withdraw>(json),
        Kind::HeldBack => mistake::<HeldBackReport>(json),
        Kind::StopReport => mistake::<StopReport>(json),
        Kind::Hold => mistake::<HoldNotice>(json),
        Kind::OperationRequest => mistake::<OperationRequest>(json).or_else(bad_body),
        Kind::OperationResponse => mistake::<OperationResponse>(json).or_else(bad_body),
        Kind::OperationError => mistake::<OperationError>(json),
        Kind::CancelCall => mistake::<CallEnded>(json),
        Kind::CallReceipt => mistake::<CallReceipt>(json),
        Kind::ResumeCall => mistake::<ResumeCall>(json),
        Kind::CallStatus => mistake::<CallStatus>(json),
        Kind::CallProgress => mistake::<CallProgress>(json),
        Kind::CallsSettled => mistake::<CallsSettled>(json),
        Kind::ServeRequest => mistake::<ServeRequest>(json),
        Kind::FlowClose => mistake::<FlowClose>(json).or_else(too_long),
        Kind::FlowReport => mistake::<FlowReport>(json).or_else(too_long),
        _ => None,
    };
    let mistake = mistake.as_deref().unwrap_or("the hub does not take it from a client");
    invalid(format!("a control message of type {:#04x} is not valid: {mistake}", kind as u8))
}

/// The `request` field, if the JSON is sound as far as that.
pub fn request_number(json: &[u8]) -> Option<RequestId> {
    let mut found = None;
    _ = serde_json::Deserializer::from_slice(json).deserialize_map(RequestField(&mut found));
    found
}

/// Keeps what it has found, though the parser goes on to fail.
struct RequestField<'a>(&'a mut Option<RequestId>);

impl<'de> Visitor<'de> for RequestField<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(name) = fields.next_key::<String>()? {
            if name == "request" {
                *self.0 = Some(fields.next_value()?);
                break;
            }
            fields.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
