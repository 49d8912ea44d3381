//! The calls that this client makes. Each is sent once, as soon as it is connected, and never again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::connection::{Connection, Handle};
use crate::client::error::{Error, Result};
use crate::time::Time;
use crate::wire::control::{
    Control, MAX_REQUEST_BYTES, MAX_TIMEOUT, OperationRequest, RefusalCode,
};
use crate::wire::frame::FlowId;

/// Room in a control message for all but the parameters or the result.
const ENVELOPE_BYTES: usize = 1024;
/// The hub reads no JSON that is nested 128 deep, and could then answer only by a timeout.
const MAX_NESTING: usize = 100;

#[derive(Default)]
pub struct Calls {
    all: BTreeMap<Handle, Call>,
    deadlines: BTreeSet<(Time, Handle)>,
}

pub struct Call {
    operation: Arc<str>,
    started: Time,
    timeout: Duration,
    stage: Stage,
}

enum Stage {
    /// For a connection, with its parameters.
    Waiting(Value),
    Sent,
    Ended(Result<Value>),
}

impl Call {
    pub fn new(now: Time, operation: Arc<str>, params: Value, timeout: Duration) -> Result<Call> {
        check_size(&params)?;
        if timeout > MAX_TIMEOUT {
            return Err(Error::invalid("a timeout may be at most 24 hours"));
        }
        Ok(Call { operation, started: now, timeout, stage: Stage::Waiting(params) })
    }
}

impl Calls {
    pub fn add(&mut self, now: Time, call: Call, connection: &mut Connection) -> Result<Handle> {
        let handle = connection.new_handle()?;
        self.deadlines.insert((call.started + call.timeout, handle));
        self.all.insert(handle, call);
        self.send(now, handle, connection);
        Ok(handle)
    }

    fn send(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let session = connection.session.as_ref().filter(|session| session.is_connected());
        let Some((session, call)) = session.zip(self.all.get_mut(&handle)) else { return };
        let Stage::Waiting(params) = &mut call.stage else { return };
        let request = OperationRequest {
            request: handle,
            operation: call.operation.to_string(),
            params: params.take(),
            timeout_ms: call.timeout.as_millis() as u64,
            origin_us: session.clock().earliest_hub(call.started).micros(),
            caller: None,
        };
        call.stage = Stage::Sent;
        connection.send(now, FlowId::CONTROL, &Control::OperationRequest(request));
    }

    pub fn send_waiting(&mut self, now: Time, connection: &mut Connection) {
        for handle in self.all.keys().copied().collect::<Vec<_>>() {
            self.send(now, handle, connection);
        }
    }

    /// The call's one outcome, after which its handle is no more.
    pub fn take_outcome(
        &mut self,
        call: Handle,
        connection: &mut Connection,
    ) -> Option<Result<Value>> {
        let is_open = self.all.get(&call).is_some_and(|it| !matches!(it.stage, Stage::Ended(_)));
        (!is_open || connection.failure.is_some()).then(|| match self.remove(call, connection) {
            Some(Stage::Ended(outcome)) => outcome,
            _ => connection.check().and(Err(Error::Closed)),
        })
    }

    /// Loses interest in a call. If it has been sent, it may still run, and its server is told.
    pub fn abandon(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        if matches!(self.remove(handle, connection), Some(Stage::Sent)) {
            connection.withdraw(now, handle);
        }
    }

    pub fn end(&mut self, handle: Handle, outcome: Result<Value>, connection: &mut Connection) {
        let call = self.all.get_mut(&handle);
        if let Some(call) = call.filter(|call| !matches!(call.stage, Stage::Ended(_))) {
            call.stage = Stage::Ended(outcome);
            self.deadlines.remove(&(call.started + call.timeout, handle));
            connection.changes.insert(handle);
        }
    }

    pub fn deadline(&self) -> Time {
        self.deadlines.first().map_or(Time::NEVER, |first| first.0)
    }

    /// `obstacle` says why there is no connection.
    pub fn expire(&mut self, now: Time, obstacle: impl Fn() -> Error, connection: &mut Connection) {
        while let Some(&(_, handle)) = self.deadlines.first().filter(|first| first.0 <= now) {
            let Call { operation, stage, .. } = &self.all[&handle];
            let message = match matches!(stage, Stage::Waiting(_)).then(&obstacle) {
                Some(Error::Unreachable { .. }) => {
                    format!("{operation} did not run: no hub answered in time")
                }
                Some(obstacle) => format!("{operation} did not run: {obstacle}"),
                None => format!("{operation} did not reply in time"),
            };
            self.end(handle, Err(Error::refused(RefusalCode::Timeout, message)), connection);
        }
    }

    pub fn handle_disconnect(&mut self, connection: &mut Connection) {
        let message = "the connection was lost before the reply came; the Operation may have run";
        let sent = self.all.iter().filter(|(_, call)| matches!(call.stage, Stage::Sent));
        for handle in sent.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.end(handle, Err(Error::refused(RefusalCode::TargetGone, message)), connection);
        }
    }

    fn remove(&mut self, handle: Handle, connection: &mut Connection) -> Option<Stage> {
        let call = self.all.remove(&handle)?;
        self.deadlines.remove(&(call.started + call.timeout, handle));
        connection.changes.remove(&handle);
        Some(call.stage)
    }
}

/// Whether parameters or a result fit a control message.
pub fn check_size(value: &Value) -> Result<()> {
    if is_nested_past(value, MAX_NESTING) {
        return Err(Error::invalid(format!("JSON may be nested at most {MAX_NESTING} deep")));
    }
    let (bytes, limit) = (value.to_string().len(), MAX_REQUEST_BYTES - ENVELOPE_BYTES);
    if bytes > limit { Err(Error::TooLarge { bytes, limit }) } else { Ok(()) }
}

fn is_nested_past(value: &Value, levels: usize) -> bool {
    let is_past = |inner| levels == 0 || is_nested_past(inner, levels - 1);
    match value {
        Value::Array(items) => items.iter().any(is_past),
        Value::Object(fields) => fields.values().any(is_past),
        _ => false,
    }
}
