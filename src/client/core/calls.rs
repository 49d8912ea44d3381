//! The calls that this client makes. Each is sent once, as soon as it is connected, and never again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Handle, check_size};
use crate::client::error::{Error, Result};
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::control::{CallEnded, Control, MAX_TIMEOUT, OperationRequest, RefusalCode};
use crate::wire::features::Feature;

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
    Waiting(RawBody),
    Sent,
    Ended(Result<RawBody>),
}

impl Call {
    pub fn new(now: Time, operation: Arc<str>, params: RawBody, timeout: Duration) -> Result<Call> {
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
        if let Err(error) = connection.check_body(params) {
            return self.end(handle, Err(error), connection);
        }
        let request = OperationRequest {
            request: handle,
            operation: call.operation.to_string(),
            params: params.take(),
            timeout_ms: call.timeout.as_millis() as u64,
            origin_us: session.clock().earliest_hub(call.started).micros(),
            caller: None,
        };
        call.stage = Stage::Sent;
        connection.send_call(now, Control::OperationRequest(request));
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
    ) -> Option<Result<RawBody>> {
        let is_open = self.all.get(&call).is_some_and(|it| !matches!(it.stage, Stage::Ended(_)));
        (!is_open || connection.failure.is_some()).then(|| match self.remove(call, connection) {
            Some(Stage::Ended(outcome)) => outcome,
            _ => connection.check().and(Err(Error::Closed)),
        })
    }

    /// Loses interest in a call. If it has been sent, it may still run, and its server is told.
    pub fn abandon(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        match self.remove(handle, connection) {
            Some(Stage::Sent) if connection.has(Feature::CallStreams) => {
                connection.send_call(now, Control::CancelCall(CallEnded { request: handle }))
            }
            Some(Stage::Sent) => connection.withdraw(now, handle),
            _ => {}
        }
    }

    pub fn end(&mut self, handle: Handle, outcome: Result<RawBody>, connection: &mut Connection) {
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
