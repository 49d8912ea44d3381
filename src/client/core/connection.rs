//! The client's way to the hub, which lasts through the sessions that come and go on it.

use rustc_hash::FxHashSet;

use super::reports::Reports;
use super::unanswered::Unanswered;
use crate::client::error::Error;
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::control::{Control, RequestId, Withdraw};
use crate::wire::frame::FlowId;

/// Names a publication, subscription, service or call within its client.
pub type Handle = RequestId;

/// Among the changes, it stands for the connection, and so concerns every handle.
pub const CONNECTION: Handle = 0;

#[derive(Default)]
pub struct Connection {
    pub session: Option<Box<Session>>,
    pub endpoint: Endpoint,
    pub unanswered: Unanswered,
    pub reports: Reports,
    /// The handles on which a waiting call might now succeed or fail.
    pub changes: FxHashSet<Handle>,
    last_handle: Handle,
    /// Why the client will never connect again.
    pub failure: Option<Error>,
}

impl Connection {
    pub fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), Err)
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

    pub fn withdraw(&mut self, now: Time, request: Handle) {
        self.send(now, FlowId::CONTROL, &Control::Withdraw(Withdraw { request }));
    }

    /// Call it once the session's flows have been taken out.
    pub fn end_session(&mut self, now: Time) {
        self.unanswered.handle_disconnect();
        self.reports.handle_disconnect();
        if let Some(session) = self.session.take() {
            session.release(now, &mut self.endpoint);
        }
        self.endpoint.notices.clear();
    }
}
