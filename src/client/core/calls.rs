//! The calls that this client makes. A call is sent again only when the hub says that it did not
//! arrive. After a lost connection, the client only asks what became of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Handle, check_size};
use crate::client::error::{Error, Result};
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{
    CallProgress, CallStatus, CallerState, CallsSettled, ResumeCall, SessionId,
};
use crate::wire::control::{CallEnded, Control, MAX_TIMEOUT, OperationRequest, RefusalCode};
use crate::wire::features::Feature;

/// An application that reads no progress keeps only this many of a call's latest reports.
const MAX_UNREAD_PROGRESS: usize = 256;
/// Answers are confirmed together, once there are this many or the first has waited this long.
const SETTLE_COUNT: usize = 128;
const SETTLE_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Calls {
    all: BTreeMap<Handle, Call>,
    deadlines: BTreeSet<(Time, Handle)>,
    /// When the session ends, while there is no connection and a call depends on it.
    session_end: Option<Time>,
    unsettled: Vec<Handle>,
    settle_at: Option<Time>,
}

pub struct Call {
    operation: Arc<str>,
    params: RawBody,
    started: Time,
    timeout: Duration,
    stage: Stage,
    /// The only server that can have it, once the hub has said.
    server: Option<SessionId>,
    sent_on: Option<i64>,
    /// It stays until the hub has heard so.
    is_cancelled: bool,
    progress: VecDeque<RawBody>,
    last_progress: u64,
}

enum Stage {
    /// For a connection.
    Waiting,
    Sent,
    /// The hub has passed it to no one, and will ask for it again.
    Held,
    /// It was sent on a connection that has ended.
    Interrupted,
    Ended(Result<RawBody>),
}

impl Call {
    pub fn new(now: Time, operation: Arc<str>, params: RawBody, timeout: Duration) -> Result<Call> {
        check_size(&params)?;
        if timeout > MAX_TIMEOUT {
            return Err(Error::invalid("a timeout may be at most 24 hours"));
        }
        Ok(Call {
            operation,
            params,
            started: now,
            timeout,
            stage: Stage::Waiting,
            server: None,
            sent_on: None,
            is_cancelled: false,
            progress: VecDeque::new(),
            last_progress: 0,
        })
    }

    fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Ended(_))
    }

    fn resume(&self, now: Time, handle: Handle) -> Control {
        Control::ResumeCall(ResumeCall {
            request: handle,
            operation: self.operation.to_string(),
            time_left_ms: (self.started + self.timeout).since(now).as_millis() as u64,
            caller: if self.is_cancelled { CallerState::Cancelled } else { CallerState::Waiting },
            call: None,
            server: self.server,
            sent_on: self.sent_on.filter(|_| self.server.is_none()),
        })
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
        let can_resume = session.has(Feature::LongCalls);
        let message = match call.stage {
            Stage::Waiting if can_resume || call.server.is_none() => {
                if let Err(error) = connection.check_body(&call.params) {
                    return self.end(handle, Err(error), connection);
                }
                call.sent_on = Some(connection.welcomed_us);
                Control::OperationRequest(OperationRequest {
                    request: handle,
                    operation: call.operation.to_string(),
                    params: if can_resume { call.params.clone() } else { call.params.take() },
                    timeout_ms: call.timeout.as_millis() as u64,
                    origin_us: session.clock().earliest_hub(call.started).micros(),
                    caller: None,
                    call: None,
                    server: call.server,
                    repeated: false,
                })
            }
            Stage::Interrupted if can_resume => call.resume(now, handle),
            Stage::Waiting | Stage::Interrupted => {
                return self.end(handle, Err(lost()), connection);
            }
            _ => return,
        };
        call.stage = Stage::Sent;
        connection.send_call(now, message);
    }

    pub fn send_waiting(&mut self, now: Time, connection: &mut Connection) {
        self.session_end = None;
        for handle in self.all.keys().copied().collect::<Vec<_>>() {
            self.send(now, handle, connection);
        }
    }

    pub fn take_progress(&mut self, handle: Handle) -> Option<RawBody> {
        self.all.get_mut(&handle)?.progress.pop_front()
    }

    /// The call's one outcome, after which its handle is no more.
    pub fn take_outcome(
        &mut self,
        handle: Handle,
        connection: &mut Connection,
    ) -> Option<Result<RawBody>> {
        match self.all.get(&handle) {
            Some(call) if call.is_cancelled => return Some(Err(Error::Closed)),
            Some(call) if call.is_open() && connection.failure.is_none() => return None,
            _ => {}
        }
        Some(match self.remove(handle, connection) {
            Some(Stage::Ended(outcome)) => outcome,
            _ => connection.check().and(Err(Error::Closed)),
        })
    }

    /// Loses interest in a call. If it has been sent, it may still run, and its server is told.
    pub fn abandon(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(call) = self.all.get_mut(&handle).filter(|call| !call.is_cancelled) else {
            return;
        };
        (call.is_cancelled, call.params) = (true, RawBody::default());
        match call.stage {
            Stage::Interrupted => return,
            Stage::Sent | Stage::Held if connection.has(Feature::LongCalls) => {
                return connection.send_call(now, call.resume(now, handle));
            }
            Stage::Sent if connection.has(Feature::CallStreams) => {
                connection.send_call(now, Control::CancelCall(CallEnded { request: handle }))
            }
            Stage::Sent => connection.withdraw(now, handle),
            _ => {}
        }
        self.remove(handle, connection);
    }

    pub fn handle_answer(
        &mut self,
        now: Time,
        handle: Handle,
        outcome: Result<RawBody>,
        connection: &mut Connection,
    ) {
        if connection.has(Feature::LongCalls) {
            self.unsettled.push(handle);
            self.settle_at.get_or_insert(now + SETTLE_DELAY);
            if self.unsettled.len() >= SETTLE_COUNT || outcome.as_ref().is_ok_and(RawBody::is_large)
            {
                self.settle(now, connection);
            }
        }
        self.end(handle, outcome, connection);
    }

    pub fn handle_status(&mut self, now: Time, status: CallStatus, connection: &mut Connection) {
        let CallStatus { request: handle, server, again } = status;
        let Some(call) = self.all.get_mut(&handle).filter(|call| call.is_open()) else { return };
        call.server = server;
        if again && call.is_cancelled {
            self.remove(handle, connection);
        } else if again {
            call.stage = Stage::Waiting;
            self.send(now, handle, connection);
        } else if server.is_none() {
            call.stage = Stage::Held;
        }
    }

    pub fn handle_progress(&mut self, report: CallProgress, connection: &mut Connection) {
        let call = self.all.get_mut(&report.request);
        if let Some(call) = call.filter(|it| it.is_open() && it.last_progress < report.number) {
            if call.progress.len() == MAX_UNREAD_PROGRESS {
                call.progress.pop_front();
            }
            call.last_progress = report.number;
            call.progress.push_back(report.progress);
            connection.changes.insert(report.request);
        }
    }

    pub fn deadline(&self) -> Time {
        let first = self.deadlines.first().map(|first| first.0);
        [first, self.session_end, self.settle_at].into_iter().flatten().fold(Time::NEVER, Time::min)
    }

    /// `obstacle` says why there is no connection.
    pub fn expire(&mut self, now: Time, obstacle: impl Fn() -> Error, connection: &mut Connection) {
        while let Some(&(_, handle)) = self.deadlines.first().filter(|first| first.0 <= now) {
            let Call { operation, stage, .. } = &self.all[&handle];
            let message = match (stage, matches!(stage, Stage::Waiting).then(&obstacle)) {
                (_, Some(Error::Unreachable { .. })) => {
                    format!("{operation} did not run: no hub answered in time")
                }
                (_, Some(obstacle)) => format!("{operation} did not run: {obstacle}"),
                (Stage::Held, _) => format!("{operation} did not run: its server is away"),
                _ => format!("{operation} did not reply in time"),
            };
            self.end(handle, Err(Error::refused(RefusalCode::Timeout, message)), connection);
        }
        if self.settle_at.is_some_and(|due| due <= now) {
            self.settle(now, connection);
        }
        if self.session_end.take_if(|end| *end <= now).is_some() {
            self.end_interrupted(connection);
        }
    }

    /// `session_end` is `None` if the calls that were sent end with the connection.
    pub fn handle_disconnect(&mut self, session_end: Option<Time>, connection: &mut Connection) {
        self.all.retain(|&handle, call| {
            call.stage = match std::mem::replace(&mut call.stage, Stage::Waiting) {
                Stage::Sent => Stage::Interrupted,
                Stage::Held => Stage::Waiting,
                other => other,
            };
            let is_void = call.is_cancelled && matches!(call.stage, Stage::Waiting);
            !(is_void && self.deadlines.remove(&(call.started + call.timeout, handle)))
        });
        // The hub still has these answers, and is told on the next connection.
        self.settle_at = None;
        self.session_end = session_end;
        if session_end.is_none() {
            self.unsettled.clear();
            self.end_interrupted(connection);
        }
    }

    fn end_interrupted(&mut self, connection: &mut Connection) {
        let sent = self.all.iter().filter(|(_, call)| matches!(call.stage, Stage::Interrupted));
        for handle in sent.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.end(handle, Err(lost()), connection);
        }
    }

    fn settle(&mut self, now: Time, connection: &mut Connection) {
        self.settle_at = None;
        let requests = std::mem::take(&mut self.unsettled);
        connection.send_call(now, Control::CallsSettled(CallsSettled { requests }));
    }

    fn end(&mut self, handle: Handle, outcome: Result<RawBody>, connection: &mut Connection) {
        match self.all.get_mut(&handle).filter(|call| call.is_open()) {
            Some(call) if call.is_cancelled => _ = self.remove(handle, connection),
            Some(call) => {
                call.stage = Stage::Ended(outcome);
                call.params.take();
                self.deadlines.remove(&(call.started + call.timeout, handle));
                connection.changes.insert(handle);
            }
            None => {}
        }
    }

    fn remove(&mut self, handle: Handle, connection: &mut Connection) -> Option<Stage> {
        let call = self.all.remove(&handle)?;
        self.deadlines.remove(&(call.started + call.timeout, handle));
        connection.changes.remove(&handle);
        Some(call.stage)
    }
}

fn lost() -> Error {
    let message = "the connection was lost before the reply came; the Operation may have run";
    Error::refused(RefusalCode::TargetGone, message)
}
