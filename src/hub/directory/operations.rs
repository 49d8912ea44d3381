//! Takes services and calls through the parts that have a say in them, and finds each call's way.

use std::sync::Arc;
use std::time::Duration;

use super::calls::{Route, Trace, cancelled, lost_track, name_of, send_status};
use super::federation::Request;
use super::link_message::{Question, Serving};
use super::machines::{NameRequest, Waiting};
use super::outbox::{HubCall, Output};
use super::peers::{Peer, PeerKind};
use super::refusals::Checked;
use super::services::{Candidate, Reach, choose, may_displace, served_by};
use super::tables::RequestKey;
use super::{Directory, events};
use crate::hub::history;
use crate::hub::message::ConnectionKey;
use crate::hub::policy::is_hub_name;
use crate::hub::rules::Action;
use crate::time::Time;
use crate::wire::body::RawBody;
use crate::wire::calls::{ResumeCall, ServeMode, SessionId};
use crate::wire::control::{Control, OperationRequest, Refusal, RefusalCode, ServeRequest};
use crate::wire::features::Feature;
use crate::wire::hello::Farewell;

/// Services.
impl Directory {
    pub(super) fn handle_serve(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        let Some(name) = self.check_service(key, &request) else { return };
        match self.machines.is_watched(&self.peers[key.connection]) {
            true => self.put_on_standby(now, Waiting::new(key, name, NameRequest::Serve(request))),
            false => self.request_service(now, key, request),
        }
    }

    /// Word of another server may be on its way from another hub.
    pub(super) fn request_service(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        match self.federation.can_ask() {
            true => self.federation.ask(now, key, Request::Serve(request), Question::CaughtUp),
            false => self.grant_service(now, key, request),
        }
    }

    pub(super) fn grant_service(&mut self, now: Time, key: RequestKey, request: ServeRequest) {
        let Some(name) = self.check_service(key, &request) else { return };
        let (client, mode) = (&self.peers[key.connection], request.mode);
        let rivals = self.services.of(&name).iter().filter(|it| it.terms.mode.excludes(mode));
        let present = rivals.clone().filter(|it| !it.is_away());
        let mut holders = present.map(|it| &self.peers[it.key.connection]);
        if holders.clone().any(|it| it.is_other_machine(&client.name, client.machine)) {
            return self.put_on_standby(now, Waiting::new(key, name, NameRequest::Serve(request)));
        }
        let here = holders.find(|it| !may_displace(client, request.claim, it)).map(|it| &it.name);
        let elsewhere = self.federation.links.rival_server(&name, client, &request);
        if let Some(rival) = here.or(elsewhere) {
            return self.refuse_service(key, served_by(&name, rival));
        }
        self.machines.review_soon(&client.name);
        let terms = Serving {
            operation: name.clone(),
            machine: client.machine,
            identity: client.name.clone(),
            instance: client.instance,
            age: Duration::ZERO,
            session: Some(client.session),
            mode,
            rank: self.next_rank(&name),
            reach: if client.is_silent() { Reach::Silent } else { Reach::Heard },
            others: Vec::new(),
        };
        let replaced = self.services.of(&name).iter().filter(|it| {
            it.terms.mode.excludes(mode) || (it.is_away() && it.terms.session == terms.session)
        });
        for old in Vec::from_iter(replaced.map(|it| it.key)) {
            self.replace_service(now, old, &terms);
        }
        self.services.insert(now, key, terms);
        self.outbox.answer_server(key, None);
        self.announce_servers(now, &name);
    }

    /// Gives a service's name to `successor`. It is for the caller to announce the change.
    pub(super) fn replace_service(&mut self, now: Time, key: RequestKey, successor: &Serving) {
        let Serving { operation, identity, session, .. } = successor;
        let Some(old) = self.services.remove(operation, key) else { return };
        if !old.is_away() {
            self.outbox.answer_server(key, Some(served_by(operation, identity)));
        }
        if let Some(server) = old.terms.session.filter(|_| old.terms.session != *session)
            && old.terms.identity == *identity
        {
            self.calls.displace(now, server, operation, &mut self.outbox);
        }
    }

    /// The server is told `why`, unless it has ended the service itself.
    pub(super) fn end_service(&mut self, now: Time, key: RequestKey, why: Option<Refusal>) {
        let Some(operation) = self.services.names().get(key).cloned() else { return };
        self.services.remove(&operation, key);
        self.announce_servers(now, &operation);
        if why.is_some() {
            self.outbox.answer_server(key, why);
        }
    }

    /// Deals with the services and calls of a connection that is ending.
    pub(super) fn suspend_operations(&mut self, now: Time, key: ConnectionKey, why: Farewell) {
        use Farewell::*;
        let may_return = matches!(why, Silence | Replaced | Backlog | HubShutdown);
        let peer = &self.peers[key];
        self.calls.handle_disconnect(now, peer, may_return, &mut self.outbox);
        let is_awaited = may_return && peer.resumes_calls();
        for (request, operation) in self.services_of(key) {
            match is_awaited {
                true => self.services.mark_away(
                    &operation,
                    request,
                    now + self.calls.session_lifetime(),
                ),
                false => _ = self.services.remove(&operation, request),
            }
            self.announce_servers(now, &operation);
        }
    }

    /// A client has fallen silent, or is heard again.
    pub(super) fn review_reach(&mut self, now: Time, key: ConnectionKey) {
        let peer = &self.peers[key];
        let reach = if peer.is_silent() { Reach::Silent } else { Reach::Heard };
        self.calls.handle_silence(peer);
        if reach == Reach::Heard {
            self.calls.handle_server_seen(now, peer.session, peer, &mut self.outbox);
        }
        for (request, operation) in self.services_of(key) {
            // A standby that has been out of reach leaves the calls with the one that took over.
            let rank = self.next_rank(&operation);
            if let Some(terms) = self.services.terms_mut(&operation, request) {
                (terms.reach, terms.rank) = (reach, rank);
            }
            self.announce_servers(now, &operation);
        }
    }

    /// Calls wait for the servers of a hub that has gone, since they may come back by any other.
    pub(super) fn await_servers(
        &mut self,
        now: Time,
        link: ConnectionKey,
        operation: &Arc<str>,
        servers: Vec<Serving>,
    ) {
        let until = now + self.calls.session_lifetime();
        for (number, terms) in (0..).zip(servers) {
            let is_followed = |it: Candidate| {
                it.terms.session == terms.session || it.terms.mode.excludes(terms.mode)
            };
            if terms.session.is_some() && !self.candidates(operation).any(is_followed) {
                self.services.await_remote(now, RequestKey::new(link, number), terms, until);
            }
        }
        self.review_servers(now, operation);
    }

    /// A client has connected to another hub.
    pub(super) fn follow_session(&mut self, now: Time, session: SessionId, link: ConnectionKey) {
        self.calls.handle_caller_moved(now, session, &mut self.outbox);
        self.calls.handle_server_seen(now, session, &self.peers[link], &mut self.outbox);
    }

    pub(super) fn expire_services(&mut self, now: Time) {
        while let Some((operation, key)) = self.services.pop_expired(now) {
            self.services.remove(&operation, key);
            self.announce_servers(now, &operation);
        }
    }

    /// This hub's servers of an Operation have changed.
    pub(super) fn announce_servers(&mut self, now: Time, operation: &Arc<str>) {
        let (federation, hub) = self.federation(now);
        federation.handle_servers(operation, hub);
        self.review_servers(now, operation);
    }

    /// Moves on the calls that wait for a server of an Operation, on any hub.
    pub(super) fn review_servers(&mut self, now: Time, operation: &Arc<str>) {
        let remote = self.federation.links.candidates(operation);
        let heard = remote.filter(|it| it.reach == Reach::Heard).filter_map(|it| it.terms.session);
        for server in Vec::from_iter(heard.filter(|&server| self.calls.load(server) > 0)) {
            if let Some(via) = self.locate(server, operation, true) {
                self.calls.handle_server_seen(now, server, &self.peers[via], &mut self.outbox);
            }
        }
        if self.calls.holds_calls_of(operation)
            && self
                .candidates(operation)
                .map(|it| it.reach)
                .min()
                .is_none_or(|it| it == Reach::Heard)
        {
            self.calls.release_held(now, operation, &mut self.outbox);
        }
    }

    fn services_of(&self, key: ConnectionKey) -> Vec<(RequestKey, Arc<str>)> {
        self.services.names().of(key).map(|(request, name)| (request, name.clone())).collect()
    }

    fn candidates(&self, operation: &str) -> impl Iterator<Item = Candidate<'_>> + Clone {
        self.services.candidates(operation).chain(self.federation.links.candidates(operation))
    }

    /// Standbys line up by a count, on which all hubs agree as they would not on times.
    fn next_rank(&self, operation: &str) -> u64 {
        let standbys = self.candidates(operation).filter(|it| it.terms.mode == ServeMode::Standby);
        standbys.map(|it| it.terms.rank.saturating_add(1)).max().unwrap_or(0)
    }

    /// The full name, if the peer may use the Operation so.
    fn check_operation(&self, key: RequestKey, text: &str, action: Action) -> Checked<Arc<str>> {
        let peer = &self.peers[key.connection];
        let name = peer.resolve(text)?;
        peer.authorize(&self.policy, action, &name)?;
        self.admission.check_open()?;
        self.check_number(key).map(|()| name)
    }

    /// `None` if the request has been refused.
    fn check_service(&mut self, key: RequestKey, request: &ServeRequest) -> Option<Arc<str>> {
        let waiting = self.machines.waiting_services(&self.peers[key.connection]).count();
        let name = self.check_operation(key, &request.operation, Action::Serve);
        let name =
            name.and_then(|it| self.services.check_room(key.connection, &it, waiting).and(Ok(it)));
        name.map_err(|refusal| self.refuse_service(key, refusal)).ok()
    }

    fn refuse_service(&mut self, key: RequestKey, refusal: Refusal) {
        self.outbox.record(events::refusal(&self.peers[key.connection], &refusal));
        self.outbox.answer_server(key, Some(refusal));
    }
}

/// Calls.
impl Directory {
    /// Takes a message about a call, from a client or another hub. Gives any other back.
    pub(super) fn handle_call_message(
        &mut self,
        now: Time,
        from: ConnectionKey,
        message: Control,
    ) -> Option<Control> {
        let (key, out) = (|number| RequestKey::new(from, number), &mut self.outbox);
        let peer = self.peers.get(from)?;
        match message {
            Control::OperationRequest(it) => self.request_call(now, key(it.request), it),
            Control::OperationResponse(it) => {
                self.calls.reply(now, key(it.request), Ok(it.result), out)
            }
            Control::OperationError(it) => {
                let key = key(it.request);
                let error =
                    if peer.is_client() { self.calls.error_from_server(it) } else { it.error };
                self.handle_reply(now, key, Err(error));
            }
            Control::CancelCall(it) => self.cancel_call(now, key(it.request)),
            Control::CallEnded(it) if !peer.is_client() => self.cancel_call(now, key(it.request)),
            Control::CallReceipt(it) => self.calls.handle_receipt(from, it.bytes),
            other if !peer.resumes_calls() => return Some(other),
            Control::ResumeCall(it) => self.resume_call(now, key(it.request), it, None),
            Control::CallStatus(it) => {
                self.calls.handle_status(now, key(it.request), it.again, out)
            }
            Control::CallProgress(it) => self.calls.handle_progress(now, from, it, out),
            Control::CallsSettled(it) => self.calls.settle(peer, &it.requests, out),
            other => return Some(other),
        }
        None
    }

    /// A call that reached a server just as it stopped serving goes to another, if there is one.
    fn handle_reply(&mut self, now: Time, from: RequestKey, outcome: Checked<RawBody>) {
        if outcome.as_ref().is_err_and(|error| error.code == RefusalCode::NoSuchOperation)
            && let Some((operation, server)) = self.calls.declined_operation(from)
            && self
                .candidates(&operation)
                .any(|it| it.reach == Reach::Heard && it.terms.session != Some(server))
        {
            return self.calls.send_back(now, from.number, None, &mut self.outbox);
        }
        self.calls.reply(now, from, outcome, &mut self.outbox);
    }

    /// Word of a new service may be on its way from another hub.
    fn request_call(&mut self, now: Time, key: RequestKey, mut call: OperationRequest) {
        if self.calls.take_cancellation(key) {
            return;
        }
        let Err(refusal) = self.call(now, key, &mut call) else { return };
        let is_unserved = refusal.code == RefusalCode::NoSuchOperation;
        if !(is_unserved && self.peers[key.connection].is_client() && self.federation.can_ask()) {
            self.refuse_call(key, &call, refusal);
        } else if self.calls.park(key, call, &mut self.outbox) {
            self.federation.ask(now, key, Request::Call, Question::CaughtUp);
        }
    }

    pub(super) fn unpark_call(&mut self, now: Time, key: RequestKey) {
        if let Some(mut request) = self.calls.unpark(key)
            && let Err(refusal) = self.call(now, key, &mut request)
        {
            self.refuse_call(key, &request, refusal);
        }
    }

    /// `heard` is what other hubs know of the call, once they have been asked.
    pub(super) fn resume_call(
        &mut self,
        now: Time,
        key: RequestKey,
        word: ResumeCall,
        heard: Option<Trace>,
    ) {
        let (peer, out) = (&self.peers[key.connection], &mut self.outbox);
        let Some(name) = name_of(peer, key.number, word.call) else { return };
        if self.calls.resume(now, peer, &word, out) {
            return;
        }
        let known = word.server.map(Trace::PassedTo).or(heard);
        let error = match known.unwrap_or_else(|| self.calls.trace(name, word.sent_on)) {
            Trace::PassedTo(server) => match self.reopen_call(now, key, server, &word) {
                Ok(()) => return,
                Err(why) => {
                    let message = format!("the call could not be resumed, and may have run: {why}");
                    Refusal::new(RefusalCode::TargetGone, message)
                }
            },
            Trace::Unknown if heard.is_none() && peer.is_client() && self.federation.can_ask() => {
                let question = Question::Trace(name, word.sent_on);
                return self.federation.ask(
                    now,
                    key,
                    Request::Resume(word, Trace::Unknown),
                    question,
                );
            }
            _ if word.caller.has_ended() => {
                self.cancel_call(now, key);
                cancelled()
            }
            Trace::NeverPassed => return send_status(key, None, true, out),
            Trace::Unknown => lost_track(&word.operation),
        };
        self.outbox.refuse_caller(key, &word.operation, error);
    }

    fn reopen_call(
        &mut self,
        now: Time,
        key: RequestKey,
        server: SessionId,
        word: &ResumeCall,
    ) -> Checked {
        let peer = &self.peers[key.connection];
        let operation = peer.resolve(&word.operation)?;
        peer.authorize(&self.policy, Action::Call, &operation)?;
        let via = self.locate(server, &operation, peer.is_client());
        let route = via.map_or(Route::Await(server), |via| Route::To(&self.peers[via], server));
        self.calls.reopen(now, peer, operation, route, word, &mut self.outbox)
    }

    fn cancel_call(&mut self, now: Time, key: RequestKey) {
        let peer = &self.peers[key.connection];
        if self.calls.cancel(now, peer, key.number, &mut self.outbox) {
            self.federation.withdraw(key);
        } else if peer.features.has(Feature::CallStreams) {
            self.calls.cancel_early(key);
        }
    }

    /// A call that its caller may not make is no part of the robot's history.
    fn refuse_call(&mut self, key: RequestKey, call: &OperationRequest, refusal: Refusal) {
        let peer = &self.peers[key.connection];
        let caller = call.caller.as_ref().filter(|_| !peer.is_client()).unwrap_or(&peer.name);
        let name = peer.resolve(&call.operation).unwrap_or_default();
        let event = match peer.authorize(&self.policy, Action::Call, &name) {
            Ok(()) => events::on_name(history::Kind::Call, &name, caller, |_| true),
            Err(_) => events::refusal(peer, &refusal).on(&name),
        };
        self.outbox.record(event.because(refusal.code).saying(&refusal));
        self.outbox.refuse_caller(key, &call.operation, refusal);
    }

    fn call(&mut self, now: Time, key: RequestKey, request: &mut OperationRequest) -> Checked {
        let operation = self.check_operation(key, &request.operation, Action::Call)?;
        self.calls_routed = self.calls_routed.wrapping_add(1);
        let peer = &self.peers[key.connection];
        let route = match self.way_for(peer, &operation, request) {
            Way::To(via, server) => Route::To(&self.peers[via], server),
            Way::Other(route) => route,
        };
        let server = if let Route::To(server, _) = route { Some(server) } else { None };
        if self.policy.rules.stopping_calls(&operation).is_some()
            && !is_hub_name(&operation)
            && let Some(hold) =
                self.holds.on_flow(&operation).or_else(|| self.holds.on(&server?.name))
        {
            let message = format!("{operation} did not run: {} holds {}", hold.by, hold.pattern);
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        let (is_from_hub, out) =
            (peer.kind == PeerKind::Hub && request.caller.is_none(), &mut self.outbox);
        if let Some(call) = self.calls.start(now, peer, operation, route, request, out)? {
            let id = call.request;
            match HubCall::new(call, peer, is_from_hub, &self.policy) {
                Ok(call) => out.outputs.push(Output::Call(call)),
                Err(refusal) => self.calls.answer(now, id, Err(refusal), out),
            }
        }
        Ok(())
    }

    /// A hub passes on only its own clients' calls, and picks their servers.
    fn way_for(&self, peer: &Peer, operation: &str, request: &OperationRequest) -> Way {
        if is_hub_name(operation) {
            return Way::Other(Route::Hub);
        }
        let can_wait = name_of(peer, request.request, request.call).is_some();
        if let Some(server) = request.server.filter(|_| can_wait) {
            let is_known = peer.is_client()
                || request.repeated
                || self.services.of(operation).iter().any(|it| it.terms.session == Some(server));
            return match self.locate(server, operation, peer.is_client()) {
                _ if !is_known => Way::Other(Route::NoServer),
                Some(via) => Way::To(via, server),
                None => Way::Other(Route::Await(server)),
            };
        }
        let all = self.candidates(operation).filter(|it| it.is_local || peer.is_client());
        match choose(all, self.calls_routed, |server| self.calls.load(server)) {
            Some(it) if it.reach != Reach::Heard && can_wait => Way::Other(Route::Hold),
            Some(it) if it.reach != Reach::Away => {
                Way::To(it.via, it.terms.session.unwrap_or(self.peers[it.via].session))
            }
            _ => Way::Other(Route::NoServer),
        }
    }

    /// The connection that leads to a server. One that has calls open need no longer have the name.
    fn locate(&self, server: SessionId, operation: &str, anywhere: bool) -> Option<ConnectionKey> {
        let here = self.calls.connection_of(server).map(|key| &self.peers[key]).filter(|peer| {
            peer.is_client() && peer.authorize(&self.policy, Action::Serve, operation).is_ok()
        });
        let remote = self.federation.links.candidates(operation);
        let remote = remote.filter(|it| anywhere && it.terms.session == Some(server));
        match (here, remote.min_by_key(|it| (it.reach, std::cmp::Reverse(it.since)))) {
            (Some(peer), Some(there)) if peer.is_silent() && there.reach == Reach::Heard => {
                Some(there.via)
            }
            (Some(peer), _) => Some(peer.key),
            (None, there) => there.map(|it| it.via),
        }
    }
}

/// A [`Route`] that borrows no peer.
enum Way {
    To(ConnectionKey, SessionId),
    Other(Route<'static>),
}
