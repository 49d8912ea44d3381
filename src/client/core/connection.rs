//! The client's way to the hub, which lasts through the sessions that come and go on it.

use std::time::Duration;

use rustc_hash::FxHashSet;

use super::held_back::HeldBack;
use super::reports::Reports;
use super::unanswered::Unanswered;
use crate::client::error::Error;
use crate::client::types::StopReason;
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::body::{NotInline, RawBody};
use crate::wire::control::{Control, MAX_REQUEST_BYTES, RequestId, Withdraw};
use crate::wire::features::{Feature, Features};
use crate::wire::frame::{FlowId, MAX_MESSAGE_BYTES};
use crate::wire::hello::Welcome;

/// Names a publication, subscription, service or call within its client.
pub type Handle = RequestId;

/// Among the changes, it stands for the connection, and so concerns every handle.
pub const CONNECTION: Handle = 0;

/// The most that a hub without [`Feature::CallPayloads`] takes, less room for the other fields.
const MAX_INLINE_BYTES: usize = MAX_REQUEST_BYTES - 1024;

#[derive(Default)]
pub struct Connection {
    pub session: Option<Box<Session>>,
    pub endpoint: Endpoint,
    pub unanswered: Unanswered,
    pub reports: Reports,
    pub held_back: HeldBack,
    /// Where small messages are packed, when many are published at once.
    pub packed: Vec<u8>,
    /// The handles on which a waiting call might now succeed or fail.
    pub changes: FxHashSet<Handle>,
    /// When the latest connection was welcomed, on its hub's clock, and on what terms.
    pub welcomed_us: i64,
    pub session_lifetime: Duration,
    features: Features,
    last_handle: Handle,
    /// Why the client will never connect again.
    pub failure: Option<Error>,
}

impl Connection {
    pub fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn handle_welcome(&mut self, welcome: &Welcome) {
        self.reports.handle_connected(welcome.reports);
        self.welcomed_us = Time::from_nanos(welcome.hub_nanos).micros();
        (self.session_lifetime, self.features) = (welcome.timers.session(), welcome.features);
    }

    pub fn new_handle(&mut self) -> Result<Handle, Error> {
        self.check()?;
        self.last_handle += 1;
        Ok(self.last_handle)
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_connected())
    }

    /// Whether there is a session, and it is DEGRADED, RECOVERING or CLOSING.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.session.as_ref().is_some_and(|session| !session.is_connected())
    }

    #[inline]
    pub fn needs_flush(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.needs_flush())
            || !self.endpoint.outbox.is_empty()
            || !self.endpoint.notices.is_empty()
    }

    pub fn deadline(&self) -> Time {
        let session = self.session.as_ref().map_or(Time::NEVER, |session| session.deadline());
        session.min(self.unanswered.deadline()).min(self.reports.deadline())
    }

    /// With no session nothing is sent. The next one restores what is needed.
    pub fn send(&mut self, now: Time, flow: FlowId, message: &Control) {
        if let Some(session) = &mut self.session {
            let position = session.send_control(now, flow, message);
            self.unanswered.handle_sent(now, flow, message, position);
        }
    }

    /// Whether the present hub has agreed on a feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.session.as_ref().is_some_and(|session| session.has(feature))
    }

    /// Whether there is a hub, and it has not.
    pub fn lacks(&self, feature: Feature) -> bool {
        self.session.as_ref().is_some_and(|session| !session.has(feature))
    }

    /// Whether parameters or a result can go to the present hub, or between connections to the last.
    pub fn check_body(&self, body: &RawBody) -> Result<(), Error> {
        check_size(body)?;
        body.check_for("the hub", self.features, MAX_INLINE_BYTES).map_err(|why| match why {
            NotInline::TooLarge { bytes, limit, .. } => Error::TooLarge { bytes, limit },
            _ => Error::invalid(why),
        })
    }

    /// For a message whose body has passed [`check_body`](Connection::check_body).
    pub fn send_call(&mut self, now: Time, message: Control) {
        if let Some(session) = &mut self.session {
            session.send_encoded_control(now, message.encode_for(self.features));
        }
    }

    /// Tells the hub, now or on the next connection.
    pub fn report_stop(&mut self, now: Time, flow: String, reason: StopReason) {
        self.session.iter().for_each(|session| self.reports.forget_confirmed_stops(session));
        self.reports.add_stop(now, flow, reason);
        self.send_stops(now);
    }

    pub fn send_stops(&mut self, now: Time) {
        self.session.iter_mut().for_each(|session| self.reports.send_stops(now, session));
    }

    pub fn withdraw(&mut self, now: Time, request: Handle) {
        self.send(now, FlowId::CONTROL, &Control::Withdraw(Withdraw { request }));
    }

    /// Call it once the session's flows have been taken out.
    pub fn end_session(&mut self, now: Time) {
        self.unanswered.handle_disconnect();
        self.session.iter().for_each(|session| self.reports.forget_confirmed_stops(session));
        self.reports.handle_disconnect();
        if let Some(session) = self.session.take() {
            session.release(now, &mut self.endpoint);
        }
        self.endpoint.notices.clear();
    }
}

/// Whether any hub could take these parameters or this result.
pub fn check_size(body: &RawBody) -> Result<(), Error> {
    let (bytes, limit) = (body.size(), MAX_MESSAGE_BYTES);
    if bytes > limit { Err(Error::TooLarge { bytes, limit }) } else { Ok(()) }
}
