//! The calls that have come to this client. One that has started is remembered until it can no
//! longer come again, which keeps its handler from running twice. So is its answer, until the
//! caller has that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::client::core::connection::{Connection, Handle};
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{
    CallId, CallProgress, CallStatus, CallerState, DEADLINE_MARGIN, PROGRESS_BURST,
    PROGRESS_INTERVAL, ResumeCall,
};
use crate::wire::control::{
    Control, OperationError, OperationResponse, Refusal, RefusalCode, RequestId,
};

/// How many calls are remembered once their handlers have finished, and how much of their results.
const MAX_REMEMBERED: usize = 65_536;
const MAX_KEPT_BYTES: usize = 256 << 20;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Served {
    all: BTreeMap<Handle, Entry>,
    by_name: FxHashMap<CallId, Handle>,
    by_request: FxHashMap<RequestId, Handle>,
    finished: usize,
    kept_bytes: usize,
    /// A call that was made by then may have been forgotten for want of room.
    forgotten_until: Option<Time>,
    progress_due: BTreeSet<(Time, Handle)>,
    next_sweep: Option<Time>,
}

pub struct Entry {
    /// `None` if it ends with its connection.
    name: Option<CallId>,
    operation: Arc<str>,
    /// The hub's number for it, while its answer has a way to go.
    request: Option<RequestId>,
    received: Time,
    deadline: Time,
    caller: CallerState,
    /// When a caller that is away counts as gone.
    awaited_until: Time,
    /// Whether a second copy of it may be on its way.
    may_repeat: bool,
    stage: Stage,
    progress: Option<Box<Progress>>,
}

enum Stage {
    Queued,
    Running,
    /// With its answer, for as long as that is kept.
    Finished(Option<Result<RawBody, Refusal>>),
}

struct Progress {
    latest: RawBody,
    number: u64,
    next_send: Time,
}

impl Entry {
    pub fn new(now: Time, name: Option<CallId>, operation: Arc<str>, deadline: Time) -> Entry {
        Entry {
            name,
            operation,
            request: None,
            received: now,
            deadline,
            caller: CallerState::Waiting,
            awaited_until: Time::NEVER,
            may_repeat: false,
            stage: Stage::Queued,
            progress: None,
        }
    }

    fn kept_bytes(&self) -> usize {
        match &self.stage {
            Stage::Finished(Some(Ok(result))) => result.size(),
            Stage::Finished(Some(Err(error))) => error.message.len(),
            _ => 0,
        }
    }

    fn send_progress(&self, now: Time, connection: &mut Connection) {
        if let Some((request, it)) = self.request.zip(self.progress.as_ref()) {
            let report = CallProgress { request, number: it.number, progress: it.latest.clone() };
            connection.send_call(now, Control::CallProgress(report));
        }
    }

    fn set_caller(&mut self, now: Time, caller: CallerState, connection: &Connection) {
        if self.caller == CallerState::Waiting {
            self.awaited_until = now + connection.session_lifetime;
        }
        if !self.caller.has_ended() {
            self.caller = caller;
        }
    }
}

impl Served {
    pub fn insert(&mut self, handle: Handle, request: RequestId, is_repeat: bool, entry: Entry) {
        self.next_sweep.get_or_insert(entry.received + SWEEP_INTERVAL);
        self.by_name.extend(entry.name.map(|name| (name, handle)));
        self.by_request.insert(request, handle);
        self.all.insert(handle, Entry { request: Some(request), may_repeat: is_repeat, ..entry });
    }

    /// Deals with a second copy of a call. False if it is the first.
    pub fn handle_copy(
        &mut self,
        now: Time,
        name: CallId,
        (request, is_repeat): (RequestId, bool),
        connection: &mut Connection,
    ) -> bool {
        let Some(&handle) = self.by_name.get(&name) else { return false };
        // The first copy has been overtaken, so no one waits under its number.
        if is_repeat {
            self.attach(now, handle, request, CallerState::Waiting, connection);
        }
        true
    }

    pub fn may_have_forgotten(&self, made: Time) -> bool {
        self.forgotten_until.is_some_and(|until| made <= until)
    }

    pub fn handle_resume(&mut self, now: Time, word: ResumeCall, connection: &mut Connection) {
        let ResumeCall { request, operation, time_left_ms, caller, call: Some(name), .. } = word
        else {
            return;
        };
        if let Some(&handle) = self.by_name.get(&name) {
            return self.attach(now, handle, request, caller, connection);
        }
        // The call itself may still come, and must not start.
        if caller.has_ended()
            && let Ok(handle) = connection.new_handle()
        {
            let deadline = now + Duration::from_millis(time_left_ms);
            self.insert(
                handle,
                request,
                true,
                Entry::new(now, Some(name), operation.into(), deadline),
            );
            return self.attach(now, handle, request, caller, connection);
        }
        let status = CallStatus { request, server: None, again: true };
        connection.send_call(now, Control::CallStatus(status));
    }

    /// The hub no longer waits under this number. False if it stands for no call.
    pub fn handle_ended(
        &mut self,
        now: Time,
        request: RequestId,
        connection: &mut Connection,
    ) -> bool {
        let Some(&handle) = self.by_request.get(&request) else { return false };
        self.detach(now, handle, CallerState::Cancelled, connection);
        true
    }

    pub fn handle_settled(&mut self, requests: &[RequestId]) {
        for request in requests {
            let Some(&handle) = self.by_request.get(request) else { continue };
            match &self.all[&handle] {
                Entry { stage: Stage::Finished(_), may_repeat: false, .. } => self.remove(handle),
                Entry { stage: Stage::Finished(_), .. } => self.finish(handle, None),
                _ => {}
            }
        }
    }

    pub fn handle_disconnect(&mut self, now: Time, is_final: bool, connection: &mut Connection) {
        for handle in Vec::from_iter(self.all.keys().copied()) {
            self.detach(now, handle, CallerState::Gone, connection);
            if is_final {
                self.end(now, handle, CallerState::Gone, connection);
            }
        }
    }

    /// Whether a call that waits for the application is still worth starting.
    pub fn is_awaited(&mut self, now: Time, handle: Handle) -> bool {
        let queued = self.all.get(&handle).filter(|it| matches!(it.stage, Stage::Queued));
        let Some(is_in_time) = queued.map(|entry| now < entry.deadline) else { return false };
        if !is_in_time {
            self.remove(handle);
        }
        is_in_time
    }

    pub fn start(&mut self, handle: Handle) {
        self.all.entry(handle).and_modify(|entry| entry.stage = Stage::Running);
    }

    /// `None` once it is forgotten, which is well after its deadline.
    pub fn caller(&self, handle: Handle) -> Option<CallerState> {
        self.all.get(&handle).map(|entry| entry.caller)
    }

    /// Answers a call whose handler has not started, so that it may yet start elsewhere.
    pub fn decline(
        &mut self,
        now: Time,
        handle: Handle,
        why: Refusal,
        connection: &mut Connection,
    ) {
        let entry = self.all.get(&handle).filter(|it| !matches!(it.stage, Stage::Finished(_)));
        if let Some(Entry { request, operation, .. }) = entry {
            request.inspect(|&it| connection.send_call(now, answer(it, operation, Err(why))));
            self.remove(handle);
        }
    }

    pub fn respond(
        &mut self,
        now: Time,
        handle: Handle,
        outcome: Result<RawBody, Refusal>,
        connection: &mut Connection,
    ) {
        let Some(entry) = self.all.get(&handle) else { return };
        if entry
            .progress
            .as_ref()
            .is_some_and(|it| self.progress_due.remove(&(it.next_send, handle)))
        {
            entry.send_progress(now, connection);
        }
        let is_awaited = !entry.caller.has_ended();
        let kept = (is_awaited && entry.name.is_some()).then(|| outcome.clone());
        if let Some(request) = entry.request.filter(|_| is_awaited) {
            connection.send_call(now, answer(request, &entry.operation, outcome));
        }
        match entry.name {
            Some(_) => self.finish(handle, kept),
            None => self.remove(handle),
        }
    }

    pub fn report(
        &mut self,
        now: Time,
        handle: Handle,
        latest: RawBody,
        connection: &mut Connection,
    ) {
        let Some(entry) = self.all.get_mut(&handle).filter(|it| it.name.is_some()) else { return };
        let (number, next_send) =
            entry.progress.as_ref().map_or((1, now), |it| (it.number + 1, it.next_send));
        entry.progress = Some(Box::new(Progress { latest, number, next_send }));
        if number <= PROGRESS_BURST {
            return entry.send_progress(now, connection);
        }
        self.progress_due.insert((next_send, handle));
        self.handle_timeout(now, connection);
    }

    pub fn deadline(&self) -> Time {
        let progress = self.progress_due.first().map_or(Time::NEVER, |first| first.0);
        progress.min(self.next_sweep.unwrap_or(Time::NEVER))
    }

    pub fn handle_timeout(&mut self, now: Time, connection: &mut Connection) {
        while let Some(&(due, handle)) = self.progress_due.first().filter(|first| first.0 <= now) {
            self.progress_due.remove(&(due, handle));
            if let Some(entry) = self.all.get_mut(&handle) {
                entry.progress.iter_mut().for_each(|it| it.next_send = now + PROGRESS_INTERVAL);
                entry.send_progress(now, connection);
            }
        }
        if self.next_sweep.take_if(|due| *due <= now).is_some() {
            let due = |it: &Entry| match it.caller {
                CallerState::Away => it.awaited_until.min(it.deadline + DEADLINE_MARGIN),
                _ => it.deadline + DEADLINE_MARGIN,
            };
            let overdue = self.all.iter().filter(|(_, entry)| due(entry) <= now);
            for (handle, deadline) in Vec::from_iter(overdue.map(|(&key, it)| (key, it.deadline))) {
                match deadline + DEADLINE_MARGIN <= now {
                    true => self.remove(handle),
                    false => self.end(now, handle, CallerState::Gone, connection),
                }
            }
            self.next_sweep = (!self.all.is_empty()).then_some(now + SWEEP_INTERVAL);
        }
    }

    /// Gives a call a new way to its caller, and sends on it what the caller may have missed.
    fn attach(
        &mut self,
        now: Time,
        handle: Handle,
        request: RequestId,
        caller: CallerState,
        connection: &mut Connection,
    ) {
        let Some(entry) = self.all.get_mut(&handle) else { return };
        entry.may_repeat = true;
        // A hub that the caller has left must not take the call from the one that it is on.
        if caller == CallerState::Away
            && entry.caller == CallerState::Waiting
            && entry.request.is_some_and(|present| present != request)
        {
            return;
        }
        entry.request.replace(request).inspect(|old| _ = self.by_request.remove(old));
        self.by_request.insert(request, handle);
        entry.set_caller(now, caller, connection);
        connection.changes.insert(handle);
        let outcome = match &entry.stage {
            _ if entry.caller.has_ended() => None,
            Stage::Finished(kept) => kept.clone(),
            Stage::Queued | Stage::Running => return entry.send_progress(now, connection),
        };
        let outcome = outcome.unwrap_or_else(|| Err(not_kept(&entry.operation)));
        connection.send_call(now, answer(request, &entry.operation, outcome));
        if caller.has_ended() {
            self.end(now, handle, caller, connection);
        }
    }

    /// Takes away a call's way to its caller. One that cannot get another ends as `otherwise`.
    fn detach(
        &mut self,
        now: Time,
        handle: Handle,
        otherwise: CallerState,
        connection: &mut Connection,
    ) {
        let Some(entry) = self.all.get_mut(&handle) else { return };
        // If it comes again, the hub has checked again that it may start.
        if matches!(entry.stage, Stage::Queued) {
            return self.remove(handle);
        }
        entry.request.take().inspect(|request| _ = self.by_request.remove(request));
        entry.may_repeat = true;
        let caller = if entry.name.is_some() { CallerState::Away } else { otherwise };
        entry.set_caller(now, caller, connection);
        connection.changes.insert(handle);
    }

    fn end(&mut self, now: Time, handle: Handle, how: CallerState, connection: &mut Connection) {
        let Some(entry) = self.all.get_mut(&handle) else { return };
        entry.set_caller(now, how, connection);
        connection.changes.insert(handle);
        if !matches!(entry.stage, Stage::Running) {
            self.finish(handle, None);
        }
    }

    fn finish(&mut self, handle: Handle, kept: Option<Result<RawBody, Refusal>>) {
        let Some(entry) = self.all.get_mut(&handle) else { return };
        self.finished += usize::from(!matches!(entry.stage, Stage::Finished(_)));
        self.kept_bytes -= entry.kept_bytes();
        (entry.stage, entry.progress) = (Stage::Finished(kept), None);
        self.kept_bytes += entry.kept_bytes();
        if self.finished > MAX_REMEMBERED || self.kept_bytes > MAX_KEPT_BYTES {
            self.make_room();
        }
    }

    /// Frees a quarter of what is full, oldest first, so that the search is rare.
    #[cold]
    fn make_room(&mut self) {
        let finished = self.all.iter().filter(|(_, it)| matches!(it.stage, Stage::Finished(_)));
        let excess = if self.finished > MAX_REMEMBERED { MAX_REMEMBERED / 4 } else { 0 };
        for (place, handle) in Vec::from_iter(finished.map(|it| *it.0)).into_iter().enumerate() {
            if place < excess {
                self.forgotten_until = self.forgotten_until.max(Some(self.all[&handle].received));
                self.remove(handle);
            } else if self.kept_bytes > MAX_KEPT_BYTES / 4 * 3
                && let Some(entry) = self.all.get_mut(&handle)
            {
                self.kept_bytes -= entry.kept_bytes();
                entry.stage = Stage::Finished(None);
            }
        }
    }

    fn remove(&mut self, handle: Handle) {
        let Some(entry) = self.all.remove(&handle) else { return };
        entry.name.inspect(|name| _ = self.by_name.remove(name));
        entry.request.inspect(|request| _ = self.by_request.remove(request));
        self.finished -= usize::from(matches!(entry.stage, Stage::Finished(_)));
        self.kept_bytes -= entry.kept_bytes();
    }
}

/// Any code but `Failed` and `TargetGone` says that the handler was never started.
pub fn answer(request: RequestId, operation: &str, outcome: Result<RawBody, Refusal>) -> Control {
    let operation = operation.to_string();
    match outcome {
        Ok(result) => Control::OperationResponse(OperationResponse { request, operation, result }),
        Err(error) => {
            let declined = !matches!(error.code, RefusalCode::Failed | RefusalCode::TargetGone);
            Control::OperationError(OperationError { request, operation, error, declined })
        }
    }
}

pub fn not_kept(operation: &str) -> Refusal {
    let message = format!("{operation} may have run, but its server no longer has the call");
    Refusal::new(RefusalCode::TargetGone, message)
}
