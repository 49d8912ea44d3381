//! Open calls of Operations. Each has exactly one outcome, and its handler runs at most once.
//!
//! A call outlives connections without the hub keeping its parameters. The caller keeps those, and
//! the server remembers each call that it has had. A call belongs to the first server that it was
//! passed to. After a lost connection the hub asks that server for it, and only if the server has
//! never had it does the caller send it again.

mod answers;
mod memory;
mod open;
mod own;
mod sessions;

use std::sync::Arc;
use std::time::Duration;

pub use answers::{cancelled, lost_track, send_status};
pub use sessions::Trace;

use super::link_message::encode_call;
use super::outbox::{Outbox, Outcome};
use super::peers::Peer;
use super::refusals::{Checked, check_limit, invalid};
use super::tables::{ByRequest, RequestKey};
use crate::flow::Ttl;
use crate::flow::name::segments;
use crate::hub::limits::Limits;
use crate::hub::link::LinkCommand;
use crate::hub::message::{Command, ConnectionKey};
use crate::hub::operations::Operation;
use crate::identity::Role;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{
    CallId, CallProgress, CallerState, MAX_PROGRESS_BYTES, PROGRESS_BURST, PROGRESS_INTERVAL,
    ResumeCall, SessionId,
};
use crate::wire::control::{
    CallEnded, Control, MAX_REQUEST_BYTES, MAX_TIMEOUT, OperationError, OperationRequest, Refusal,
    RefusalCode, RequestId,
};
use crate::wire::features::Features;
use answers::{earns_receipt, result_lost, send_outcome, send_settled, server_gone, timed_out};
use memory::{Charge, Memory};
use open::{Call, Caller, OpenCalls, Place};
use sessions::{Ended, Sessions};

/// How many of a connection's cancellations are kept for calls that may still be on their way.
const MAX_EARLY_CANCELLATIONS: usize = 256;
/// Errors are not counted among the memory that calls hold.
const MAX_ERROR_CHARS: usize = 4096;
/// How many calls may stay open only so that their servers learn that they have ended.
const MAX_ORPHANS: usize = 65_536;
/// How far a handler's load is counted, when servers share calls.
const MAX_COUNTED_LOAD: usize = 64;

pub struct Calls {
    limit_per_connection: usize,
    open: OpenCalls,
    sessions: Sessions,
    orphans: usize,
    /// Those that wait for other hubs to say whether they have a server.
    parked: ByRequest<(OperationRequest, Charge)>,
    /// A cancellation is small, and can overtake a call that is large.
    cancelled_early: ByRequest<()>,
    memory: Memory,
}

/// Where a call goes.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    Hub,
    /// To this server, which is the peer or one of that hub's clients.
    To(&'a Peer, SessionId),
    /// Only to this server, which is out of reach.
    Await(SessionId),
    /// To whichever server comes within reach first.
    Hold,
    NoServer,
}

impl Calls {
    pub fn new(limits: Limits, session_lifetime: Duration) -> Calls {
        Calls {
            limit_per_connection: limits.calls_per_connection,
            open: OpenCalls::default(),
            sessions: Sessions::new(limits, session_lifetime),
            orphans: 0,
            parked: ByRequest::default(),
            cancelled_early: ByRequest::default(),
            memory: Memory::new(limits),
        }
    }

    /// Opens a call if it can be made, and passes it on. It gives the request if that is for the
    /// hub itself. A refused request stays as it is.
    pub fn start(
        &mut self,
        now: Time,
        peer: &Peer,
        operation: Arc<str>,
        route: Route,
        request: &mut OperationRequest,
        out: &mut Outbox,
    ) -> Checked<Option<OperationRequest>> {
        self.check_room(peer)?;
        let timeout = Duration::from_millis(request.timeout_ms);
        if timeout > MAX_TIMEOUT {
            return Err(invalid("a timeout may be at most 24 hours"));
        }
        let origin = Time::from_micros(request.origin_us);
        if Ttl::new(Some(timeout)).is_in_future(origin, now) {
            return Err(invalid("origin_us lies in the future, so the call's age is unknown"));
        }
        let origin = origin.min(now);
        if origin + timeout <= now {
            return Err(timed_out(&operation));
        }
        let charge = match route {
            Route::NoServer => {
                let message = format!("no one serves {operation}");
                return Err(Refusal::new(RefusalCode::NoSuchOperation, message));
            }
            Route::Hub => self.charge_params(&operation, &request.params, peer, None)?,
            Route::To(to, _) => self.charge_params(&operation, &request.params, peer, Some(to))?,
            Route::Await(_) | Route::Hold => None,
        };
        // Another hub names the caller when it passes on a client's call.
        let passed_on = request.caller.take().filter(|_| !peer.is_client());
        let caller = passed_on.unwrap_or(peer.name.clone());
        let name = name_of(peer, request.request, request.call);
        let call = Call {
            charge,
            parties: concerned(&operation, route, peer, &caller).map(|it| (it, caller.clone())),
            is_resumed: if peer.is_client() { request.server.is_some() } else { request.repeated },
            ..self.new_call(now, (peer, request.request), name, operation, route, origin + timeout)
        };
        let mut passed = OperationRequest {
            request: 0,
            operation: call.operation.to_string(),
            params: request.params.take(),
            timeout_ms: request.timeout_ms,
            origin_us: origin.micros(),
            caller: Some(caller),
            call: name.filter(|_| call.lasts),
            server: None,
            repeated: call.lasts && call.is_resumed,
        };
        passed.request = self.insert(call);
        match route {
            Route::Hub => return Ok(Some(passed)),
            Route::To(to, _) if to.is_client() => {
                let message = Control::OperationRequest(passed).encode_for(to.features);
                out.command(to.key.id.shard(), Command::Send(to.key, message));
            }
            Route::To(to, server) => {
                passed.server = passed.call.map(|_| server);
                let send = LinkCommand::Send(encode_call(passed, to.features));
                out.command(to.key.id.shard(), Command::Link(to.key, send));
            }
            Route::Hold => {
                send_status(RequestKey::new(peer.key, request.request), None, false, out)
            }
            Route::Await(_) | Route::NoServer => {}
        }
        Ok(None)
    }

    /// Takes a caller's word of a call. False if the call is neither open here nor answered.
    pub fn resume(&mut self, now: Time, peer: &Peer, word: &ResumeCall, out: &mut Outbox) -> bool {
        let Some(session) = self.sessions.get(peer.session) else { return false };
        let key = RequestKey::new(peer.key, word.request);
        if let Some(&id) = session.open.get(&word.request) {
            self.attach(now, id, key, word.caller, out);
        } else if let Some(outcome) = session.outcome_of(word.request) {
            let outcome = self.charge_result(peer.key, peer.features, &word.operation, outcome);
            send_outcome(key, peer.features, &word.operation, outcome, out);
        } else {
            return false;
        }
        true
    }

    /// Opens a call that only its server can know about, and asks that server.
    pub fn reopen(
        &mut self,
        now: Time,
        peer: &Peer,
        operation: Arc<str>,
        route: Route,
        word: &ResumeCall,
        out: &mut Outbox,
    ) -> Checked {
        self.check_room(peer)?;
        let name = name_of(peer, word.request, word.call);
        let deadline = now + Duration::from_millis(word.time_left_ms).min(MAX_TIMEOUT);
        let concerned = concerned(&operation, route, peer, &peer.name).filter(|_| peer.is_client());
        let call = Call {
            parties: concerned.map(|client| (client, peer.name.clone())),
            is_resumed: true,
            ..self.new_call(now, (peer, word.request), name, operation, route, deadline)
        };
        if !call.lasts {
            return Err(lost_track(&call.operation));
        }
        let id = self.insert(call);
        self.attach(now, id, RequestKey::new(peer.key, word.request), word.caller, out);
        Ok(())
    }

    /// What this hub knows of a call that went on the connection `sent_on`.
    pub fn trace(&self, CallId(session, number): CallId, sent_on: Option<i64>) -> Trace {
        let Some(session) = self.sessions.get(session) else { return Trace::Unknown };
        match session.open.get(&number).and_then(|&id| self.open.get(id)) {
            Some(call) => {
                call.server.filter(|_| call.lasts).map_or(Trace::Unknown, Trace::PassedTo)
            }
            None => session.trace(number, sent_on),
        }
    }

    pub fn connection_of(&self, session: SessionId) -> Option<ConnectionKey> {
        self.sessions.get(session)?.connection
    }

    /// How many of this hub's calls a server has yet to answer.
    pub fn load(&self, server: SessionId) -> usize {
        self.open.with_server(server).take(MAX_COUNTED_LOAD).count()
    }

    /// Keeps a request for later, or refuses it and gives false.
    pub fn park(&mut self, key: RequestKey, request: OperationRequest, out: &mut Outbox) -> bool {
        match self.charge(key.connection, &request.operation, &request.params) {
            Ok(charge) => self.parked.insert(key, (request, charge)),
            Err(refusal) => out.refuse_caller(key, &request.operation, refusal),
        }
        self.parked.get(key).is_some()
    }

    pub fn unpark(&mut self, key: RequestKey) -> Option<OperationRequest> {
        let (request, charge) = self.parked.remove(key)?;
        self.memory.release(charge);
        Some(request)
    }

    pub fn contains(&self, peer: &Peer, number: RequestId) -> bool {
        self.id_of(peer, number).is_some()
    }

    /// Only the peer that was asked may answer.
    pub fn reply(
        &mut self,
        now: Time,
        from: RequestKey,
        outcome: Checked<RawBody>,
        out: &mut Outbox,
    ) {
        let Some(call) = self.asked(from) else { return };
        let features = call.caller.map_or(Features::ALL, |caller| caller.features);
        let outcome = outcome.and_then(|result| {
            let fits = result.check_for("its caller", features, MAX_REQUEST_BYTES);
            fits.map(|()| result).map_err(|why| result_lost(&call.operation, why))
        });
        self.end(now, from.number, Some(from), outcome, out);
    }

    /// The Operation of a call that another server could have, now that this one has declined it.
    pub fn declined_operation(&self, from: RequestKey) -> Option<(Arc<str>, SessionId)> {
        let call = self.asked(from).filter(|call| call.name.is_some() && !call.is_resumed)?;
        call.caller.filter(|caller| caller.is_client)?;
        Some((call.operation.clone(), call.server?))
    }

    /// Every other code tells the caller something that only the hub can know, such as that the
    /// handler did not run.
    pub fn error_from_server(&self, failure: OperationError) -> Refusal {
        let OperationError { request, mut error, declined, .. } = failure;
        error.message = error.message.chars().take(MAX_ERROR_CHARS).collect();
        let stands = match error.code {
            RefusalCode::NoSuchOperation | RefusalCode::LimitReached | RefusalCode::Invalid => {
                declined
            }
            RefusalCode::TargetGone => self.open.get(request).is_some_and(|call| call.is_resumed),
            _ => false,
        };
        let code = if stands { error.code } else { RefusalCode::Failed };
        Refusal { code, ..error }
    }

    /// A server says that it never had a call, so its caller is to send it again.
    pub fn handle_status(&mut self, now: Time, from: RequestKey, again: bool, out: &mut Outbox) {
        if let Some(call) = self.asked(from).filter(|call| again && call.lasts) {
            self.send_back(now, from.number, call.server, out);
        }
    }

    /// Has a call sent again: to `server` alone or, if no server has it, to any.
    pub fn send_back(&mut self, now: Time, id: u64, server: Option<SessionId>, out: &mut Outbox) {
        let Some(Call { caller: Some(caller), deadline, .. }) = self.remove(id) else { return };
        if server.is_some() {
            let ended = Ended { server, answered_by: None, outcome: None, deadline };
            self.sessions.remember(now, caller.session, caller.number, ended);
        }
        caller.key().inspect(|&key| send_status(key, server, true, out));
    }

    /// What comes faster than the library would send it is dropped, so it cannot swamp the caller.
    pub fn handle_progress(
        &mut self,
        now: Time,
        from: ConnectionKey,
        report: CallProgress,
        out: &mut Outbox,
    ) {
        let call = self.open.get_mut(report.request).filter(|it| it.place == Place::At(from));
        let Some(call) = call.filter(|call| call.lasts) else { return };
        let earned = now.since(call.opened).as_millis() / PROGRESS_INTERVAL.as_millis();
        if let Some(to) = call.caller.and_then(Caller::key)
            && report.progress.size() <= MAX_PROGRESS_BYTES
            && call.progress_reports < 2 * (PROGRESS_BURST + earned as u64)
        {
            call.progress_reports += 1;
            let report = CallProgress { request: to.number, ..report };
            out.send(to.connection, Control::CallProgress(report));
        }
    }

    /// A caller has these answers, and so those who keep them are told.
    pub fn settle(&mut self, peer: &Peer, numbers: &[RequestId], out: &mut Outbox) {
        let ended = numbers.iter().filter_map(|&it| self.sessions.forget_call(peer.session, it));
        send_settled(ended.filter_map(|ended| ended.answered_by).collect(), out);
    }

    /// Ends a call of one of the hub's own Operations.
    pub fn answer(&mut self, now: Time, id: u64, outcome: Outcome, out: &mut Outbox) {
        self.end(now, id, None, outcome.map(RawBody::from), out);
    }

    pub fn handle_receipt(&mut self, from: ConnectionKey, bytes: u64) {
        self.memory.handle_receipt(from, bytes);
    }

    /// Ends a call whose caller no longer waits, and tells its server. False if there is none.
    pub fn cancel(&mut self, now: Time, peer: &Peer, number: RequestId, out: &mut Outbox) -> bool {
        match self.id_of(peer, number) {
            Some(id) if peer.is_client() => self.orphan(now, id, CallerState::Cancelled, out),
            Some(id) => self.let_go(id, out),
            None => return self.unpark(RequestKey::new(peer.key, number)).is_some(),
        }
        true
    }

    /// For a cancellation that has found no call. Most have only crossed its answer.
    pub fn cancel_early(&mut self, request: RequestKey) {
        let early = &mut self.cancelled_early;
        early.insert(request, ());
        let lowest = early.of(request.connection).next().map_or(request, |(key, ())| key);
        if early.count(request.connection) > MAX_EARLY_CANCELLATIONS {
            early.remove(lowest);
        }
    }

    /// Whether a call that has just come is to be dropped unanswered.
    pub fn take_cancellation(&mut self, request: RequestKey) -> bool {
        self.cancelled_early.remove(request).is_some()
    }

    pub fn handle_connected(&mut self, now: Time, peer: &Peer, out: &mut Outbox) {
        self.sessions.attach(peer);
        self.handle_server_seen(now, peer.session, peer, out);
    }

    pub fn handle_silence(&mut self, peer: &Peer) {
        if let Some(session) = self.sessions.get_mut(peer.session) {
            session.is_silent = peer.is_silent();
        }
    }

    /// A server is now reached through `via`, so it is asked there for the calls that it has.
    pub fn handle_server_seen(
        &mut self,
        now: Time,
        server: SessionId,
        via: &Peer,
        out: &mut Outbox,
    ) {
        for id in Vec::from_iter(self.open.with_server(server)) {
            let Some(call) = self.open.get(id) else { continue };
            // A hub passes on only its own clients' calls.
            let may_pass = via.is_client() || call.caller.is_none_or(|caller| caller.is_client);
            if call.lasts && may_pass && via.resumes_calls() && call.place != Place::At(via.key) {
                if let Place::At(old) = call.place {
                    out.send(old, Control::CallEnded(CallEnded { request: id }));
                }
                self.open.move_to(id, Place::At(via.key));
                self.open.get_mut(id).into_iter().for_each(|call| call.sync(now, id, out));
            }
        }
    }

    /// A caller has connected to another hub, and resumes its calls there.
    pub fn handle_caller_moved(&mut self, now: Time, session: SessionId, out: &mut Outbox) {
        for id in self.calls_of(session) {
            let Some(call) = self.open.get(id).filter(|call| call.lasts) else { continue };
            let Some(caller) = call.caller.filter(|it| it.connection.is_none()) else { continue };
            let Call { server, deadline, .. } = *call;
            self.let_go(id, out);
            let ended = Ended { server, answered_by: None, outcome: None, deadline };
            self.sessions.remember(now, session, caller.number, ended);
        }
    }

    /// Another run of a server's identity has taken its Operation, as after a reboot.
    pub fn displace(&mut self, now: Time, server: SessionId, operation: &str, out: &mut Outbox) {
        for id in Vec::from_iter(self.open.with_server(server)) {
            let call = self.open.get_mut(id).filter(|call| &*call.operation == operation);
            let Some(call) = call else { continue };
            call.is_displaced = true;
            if matches!(call.place, Place::Awaited(_)) {
                self.end(now, id, None, Err(server_gone()), out);
            }
        }
    }

    pub fn holds_calls_of(&self, operation: &Arc<str>) -> bool {
        self.open.held_for(operation).next().is_some()
    }

    /// Has the calls that were held for want of a server sent again.
    pub fn release_held(&mut self, now: Time, operation: &Arc<str>, out: &mut Outbox) {
        for id in Vec::from_iter(self.open.held_for(operation)) {
            self.send_back(now, id, None, out);
        }
    }

    /// Deals with the calls that a connection has made, and those that it is serving.
    pub fn handle_disconnect(
        &mut self,
        now: Time,
        peer: &Peer,
        may_return: bool,
        out: &mut Outbox,
    ) {
        self.parked.keys_of(peer.key).into_iter().for_each(|request| _ = self.unpark(request));
        if self.connection_of(peer.session) != Some(peer.key) {
            return;
        }
        let served = match peer.is_client() {
            true => self.open.with_server(peer.session).collect(),
            false => self.open.at_link(peer.key),
        };
        for id in served {
            match self.open.get(id).filter(|call| call.place == Place::At(peer.key)) {
                // What a link was given may be with a client that is now on another hub.
                Some(call)
                    if call.lasts && !call.is_displaced && (may_return || !peer.is_client()) =>
                {
                    self.open.move_to(id, Place::Awaited(now + self.sessions.lifetime));
                }
                Some(_) => self.end(now, id, None, Err(server_gone()), out),
                None => {}
            }
        }
        let is_kept = may_return && peer.is_client() && peer.resumes_calls();
        for id in self.calls_of(peer.session) {
            match self.open.get_mut(id) {
                Some(call) if is_kept && call.place != Place::Held => {
                    call.caller.iter_mut().for_each(|caller| caller.connection = None);
                    call.state = CallerState::Away;
                    call.sync(now, id, out);
                }
                _ if is_kept || !peer.is_client() => self.let_go(id, out),
                _ => self.orphan(now, id, CallerState::Gone, out),
            }
        }
        if is_kept {
            self.sessions.detach(now, peer.session);
        } else {
            let keepers = self.sessions.remove(peer.session);
            // A link's callers may come back for their answers by another way.
            send_settled(if peer.is_client() { keepers } else { Vec::new() }, out);
        }
    }

    /// The connection has closed, and its queue is freed.
    pub fn forget(&mut self, key: ConnectionKey) {
        self.memory.forget(key);
        self.cancelled_early.keys_of(key).into_iter().for_each(|it| _ = self.take_cancellation(it));
    }

    /// The server needs no word of a timeout, since its own deadline is never later.
    pub fn handle_timeout(&mut self, now: Time, out: &mut Outbox) {
        while let Some(id) = self.open.pop_due(now) {
            let Some(call) = self.open.get(id) else { continue };
            let error = match call.place {
                _ if now < call.deadline => server_gone(),
                Place::Held => {
                    let message = format!("{} did not run: its server is away", call.operation);
                    Refusal::new(RefusalCode::Timeout, message)
                }
                _ => timed_out(&call.operation),
            };
            self.end(now, id, None, Err(error), out);
        }
        while let Some(id) = self.open.pop_status(now) {
            if let Some(Call { caller: Some(caller), server, .. }) = self.open.get(id) {
                caller.key().inspect(|&key| send_status(key, *server, false, out));
            }
        }
        while let Some(session) = self.sessions.pop_expired(now) {
            for id in self.calls_of(session) {
                let event = self.open.get(id).and_then(Call::event);
                event.into_iter().for_each(|event| out.record(event.because("cancelled")));
                self.let_go(id, out);
            }
            self.sessions.remove(session);
        }
    }

    pub fn deadline(&self) -> Time {
        self.open.deadline().min(self.sessions.deadline())
    }

    pub fn session_lifetime(&self) -> Duration {
        self.sessions.lifetime
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn entries(&self) -> usize {
        self.memory.entries()
    }

    fn check_room(&self, peer: &Peer) -> Checked {
        let session = self.sessions.get(peer.session).filter(|_| peer.is_client());
        let open = session.map_or(0, |session| session.open.len());
        check_limit(open, self.limit_per_connection, "open calls a connection")
    }

    fn id_of(&self, peer: &Peer, number: RequestId) -> Option<u64> {
        self.sessions.get(peer.session)?.open.get(&number).copied()
    }

    fn calls_of(&self, session: SessionId) -> Vec<u64> {
        let open = self.sessions.get(session).into_iter().flat_map(|it| it.open.values());
        super::tables::sorted_set(open.copied().collect())
    }

    fn asked(&self, from: RequestKey) -> Option<&Call> {
        self.open.get(from.number).filter(|call| call.place == Place::At(from.connection))
    }

    fn new_call(
        &self,
        now: Time,
        (peer, number): (&Peer, RequestId),
        name: Option<CallId>,
        operation: Arc<str>,
        route: Route,
        deadline: Time,
    ) -> Call {
        let (place, server, lasts) = match route {
            Route::To(to, server) => (Place::At(to.key), Some(server), to.resumes_calls()),
            Route::Await(server) => {
                (Place::Awaited(now + self.sessions.lifetime), Some(server), true)
            }
            Route::Hold => (Place::Held, None, false),
            Route::Hub | Route::NoServer => (Place::Hub, None, false),
        };
        let (session, features, is_client) = (peer.session, peer.features, peer.is_client());
        Call {
            caller: Some(Caller {
                session,
                number,
                connection: Some(peer.key),
                features,
                is_client,
            }),
            state: CallerState::Waiting,
            name,
            server,
            place,
            lasts: lasts && name.is_some(),
            is_displaced: false,
            is_resumed: false,
            operation,
            opened: now,
            deadline,
            progress_reports: 0,
            charge: None,
            parties: None,
        }
    }

    fn insert(&mut self, call: Call) -> u64 {
        let Some(Caller { session, number, .. }) = call.caller else {
            return self.open.insert(call);
        };
        // Word of the call from another hub can overtake the call itself.
        if let Some(&earlier) = self.sessions.get(session).and_then(|it| it.open.get(&number)) {
            self.remove(earlier);
        }
        self.sessions.forget_call(session, number);
        let id = self.open.insert(call);
        self.sessions.get_mut(session).map(|session| session.open.insert(number, id));
        id
    }

    /// A word that the call has ended is answered at once, so that the caller need not repeat it.
    fn attach(
        &mut self,
        now: Time,
        id: u64,
        key: RequestKey,
        state: CallerState,
        out: &mut Outbox,
    ) {
        let Some(call) = self.open.get_mut(id) else { return };
        if state.has_ended() {
            out.refuse_caller(key, &call.operation, cancelled());
            return self.orphan(now, id, state, out);
        }
        call.caller.iter_mut().for_each(|caller| caller.connection = Some(key.connection));
        call.state = state;
        call.sync(now, id, out);
        if call.lasts && call.caller.is_some_and(|caller| caller.is_client) {
            send_status(key, call.server, false, out);
        }
    }

    /// No one waits for the call. It stays until its server has heard so, however long that is away.
    fn orphan(&mut self, now: Time, id: u64, state: CallerState, out: &mut Outbox) {
        let Some(call) = self.open.get_mut(id) else { return };
        call.event().into_iter().for_each(|event| out.record(event.because("cancelled")));
        (call.state, call.parties) = (state, None);
        call.sync(now, id, out);
        if !call.lasts || self.orphans >= MAX_ORPHANS {
            return self.let_go(id, out);
        }
        if let Some(Caller { session, number, .. }) = call.caller.take() {
            self.sessions.get_mut(session).map(|session| session.open.remove(&number));
            self.orphans += 1;
        }
    }

    /// Closes a call with no outcome. To a server that can resume it, its caller is then away.
    fn let_go(&mut self, id: u64, out: &mut Outbox) {
        if let Some(Call { place: Place::At(server), .. }) = self.remove(id) {
            out.send(server, Control::CallEnded(CallEnded { request: id }));
        }
    }

    fn charge(&mut self, key: ConnectionKey, operation: &str, params: &RawBody) -> Checked<Charge> {
        self.memory.charge(key, params.size()).map_err(|full| {
            Refusal::new(RefusalCode::LimitReached, format!("{operation} did not run: {full}"))
        })
    }

    /// They count against the server, in whose queue they wait, or for the hub against the caller.
    fn charge_params(
        &mut self,
        operation: &str,
        params: &RawBody,
        caller: &Peer,
        server: Option<&Peer>,
    ) -> Checked<Option<Charge>> {
        if let Some(server) = server {
            let peer = if server.is_client() { "its server" } else { "its server's hub" };
            let fits = params.check_for(peer, server.features, MAX_REQUEST_BYTES);
            fits.map_err(|why| invalid(format!("{operation} did not run: {why}")))?;
        }
        let charge = self.charge(server.unwrap_or(caller).key, operation, params)?;
        if server.is_some_and(|server| earns_receipt(params, server.features)) {
            self.memory.await_receipt(charge);
            return Ok(None);
        }
        Ok(Some(charge))
    }

    fn charge_result(
        &mut self,
        to: ConnectionKey,
        features: Features,
        operation: &str,
        outcome: Checked<RawBody>,
    ) -> Checked<RawBody> {
        let result = outcome?;
        if earns_receipt(&result, features) {
            let charge = self.memory.charge(to, result.size());
            self.memory.await_receipt(charge.map_err(|full| result_lost(operation, full))?);
        }
        Ok(result)
    }

    /// Whatever comes for the call later is ignored.
    fn end(
        &mut self,
        now: Time,
        id: u64,
        answered_by: Option<RequestKey>,
        mut outcome: Checked<RawBody>,
        out: &mut Outbox,
    ) {
        let Some(call) = self.remove(id) else { return };
        let answered_by = answered_by.filter(|_| call.lasts);
        let Some(caller) = call.caller else {
            return send_settled(Vec::from_iter(answered_by), out);
        };
        if let Some(to) = caller.connection {
            outcome = self.charge_result(to, caller.features, &call.operation, outcome);
        }
        if let Some(event) = call.event() {
            out.record(match &outcome {
                Ok(_) => event.because("ok"),
                Err(error) => event.because(error.code).saying(error),
            });
        }
        if call.name.is_some() {
            // A large result that is kept here too cannot be passed on where it lies.
            let is_in_doubt = caller.connection.is_none()
                || self.sessions.get(caller.session).is_some_and(|session| session.is_silent);
            let is_kept = is_in_doubt || !outcome.as_ref().is_ok_and(RawBody::is_large);
            let (server, deadline) = (call.server.filter(|_| call.lasts), call.deadline);
            let outcome = is_kept.then(|| outcome.clone());
            let ended = Ended { server, answered_by, outcome, deadline };
            self.sessions.remember(now, caller.session, caller.number, ended);
        }
        if let Some(key) = caller.key() {
            send_outcome(key, caller.features, &call.operation, outcome, out);
        }
    }

    fn remove(&mut self, id: u64) -> Option<Call> {
        let mut call = self.open.remove(id)?;
        call.charge.take().into_iter().for_each(|charge| self.memory.release(charge));
        match call.caller {
            Some(it) => {
                _ = self.sessions.get_mut(it.session).map(|own| own.open.remove(&it.number))
            }
            None => self.orphans -= 1,
        }
        Some(call)
    }
}

impl Caller {
    fn key(self) -> Option<RequestKey> {
        Some(RequestKey::new(self.connection?, self.number))
    }
}

/// Only a hub may say whose call it is.
pub fn name_of(peer: &Peer, number: RequestId, passed_on: Option<CallId>) -> Option<CallId> {
    let name = if peer.is_client() { Some(CallId(peer.session, number)) } else { passed_on };
    name.filter(|_| peer.resumes_calls())
}

/// The client in whose history a call belongs.
fn concerned(operation: &str, route: Route, peer: &Peer, caller: &Arc<str>) -> Option<Arc<str>> {
    match route {
        Route::To(server, _) if server.role == Role::Robot => Some(server.name.clone()),
        Route::Hub => {
            let is_listing = Operation::named(operation).is_some_and(Operation::is_listing);
            (peer.is_client() && !is_listing).then(|| caller.clone())
        }
        _ => segments(operation).next().map(Arc::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::directory::peers::Peers;

    #[test]
    fn a_call_has_one_outcome_and_only_its_server_can_give_it() {
        let (mut peers, out) = (Peers::new(1), &mut Outbox::default());
        let mut calls = Calls::new(Limits::default(), Duration::ZERO);
        let [desk, robot] = ["desk", "amr"].map(|name| peers.add(name, Role::Operator));
        let (now, deadline) = (Time::default(), Time::default() + Duration::from_secs(1));
        [desk, robot].into_iter().for_each(|key| calls.handle_connected(now, &peers[key], out));
        let request = &mut OperationRequest {
            request: 7,
            timeout_ms: 1000,
            origin_us: now.micros(),
            caller: Some("someone-else".into()),
            ..OperationRequest::default()
        };
        let route = Route::To(&peers[robot], peers[robot].session);
        calls.start(now, &peers[desk], "/amr/dock".into(), route, request, out).unwrap();
        let [(_, Control::OperationRequest(sent))] = &out.take_messages()[..] else { panic!() };
        assert_eq!(sent.caller.as_deref(), Some("desk"));
        calls.reply(now, RequestKey::new(desk, sent.request), Ok(RawBody::default()), out);
        calls.handle_timeout(deadline, out);
        calls.reply(now, RequestKey::new(robot, sent.request), Ok(RawBody::default()), out);
        calls.handle_disconnect(now, &peers[robot], false, out);
        let [(to, Control::OperationError(failure))] = &out.take_messages()[..] else { panic!() };
        assert_eq!((*to, failure.request, failure.error.code), (desk, 7, RefusalCode::Timeout));
        assert_eq!((calls.len(), calls.deadline()), (0, Time::NEVER));
    }
}
