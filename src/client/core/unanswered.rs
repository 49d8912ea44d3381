//! The negotiations that wait for the hub. It notices a hub that keeps the connection alive and
//! never answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::client::error::Error;
use crate::session::Session;
use crate::time::Time;
use crate::wire::control::{Control, Refusal, RefusalCode, RequestId};
use crate::wire::frame::FlowId;

/// Well over the eight seconds for which a hub may wait on another.
const TIMEOUT: Duration = Duration::from_secs(20);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    Response(RequestId),
    PublishAck(FlowId),
}

#[derive(Default)]
pub struct Unanswered {
    awaited: BTreeSet<Awaited>,
    /// Requests that the hub has put on standby. They may wait for any time.
    standby: BTreeMap<RequestId, Refusal>,
    /// What was awaited when the hub last ran out of time.
    timed_out: BTreeSet<Awaited>,
    /// The hub has all of them once it has confirmed the control stream this far.
    position: u64,
    counts_from: Time,
    next_check: Time,
}

impl Unanswered {
    pub fn handle_sent(&mut self, now: Time, flow: FlowId, message: &Control, position: u64) {
        let awaited = match message {
            Control::PublishRequest(request) => Awaited::Response(request.request),
            Control::SubscribeRequest(request) => Awaited::Response(request.request),
            Control::ServeRequest(request) => Awaited::Response(request.request),
            Control::ReadRequest(request) => Awaited::Response(request.request),
            Control::PublishResponse(_) => Awaited::PublishAck(flow),
            Control::Withdraw(it) => return self.settle(now, Awaited::Response(it.request)),
            Control::FlowClose(_) => return self.settle(now, Awaited::PublishAck(flow)),
            _ => return,
        };
        if self.awaited.is_empty() {
            (self.counts_from, self.next_check) = (now, now + CHECK_INTERVAL);
        }
        self.awaited.insert(awaited);
        self.position = position;
    }

    pub fn handle_received(&mut self, now: Time, flow: FlowId, message: &Control) {
        let answered = match message {
            Control::PublishResponse(response) => Awaited::Response(response.request),
            Control::SubscribeResponse(response) => Awaited::Response(response.request),
            Control::ServeResponse(response) => Awaited::Response(response.request),
            Control::ReadResponse(response) => Awaited::Response(response.request),
            Control::Standby(notice) => {
                if self.awaited.contains(&Awaited::Response(notice.request)) {
                    self.settle(now, Awaited::Response(notice.request));
                    self.standby.insert(notice.request, notice.refusal.clone());
                }
                return;
            }
            Control::PublishAck(_) | Control::FlowClose(_) => Awaited::PublishAck(flow),
            // On a slow link, the answer may be behind any number of these.
            Control::PublishRequest(_) => {
                self.counts_from = now;
                return;
            }
            _ => return,
        };
        self.settle(now, answered);
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        if self.awaited.is_empty() { Time::NEVER } else { self.next_check }
    }

    /// Whether the hub has had every chance to answer, for too long.
    pub fn has_timed_out(&mut self, now: Time, session: &Session) -> bool {
        if now < self.deadline() {
            return false;
        }
        // A check that is late follows a suspension, in which nothing could be read.
        let was_away = now >= self.next_check + CHECK_INTERVAL;
        self.next_check = now + CHECK_INTERVAL;
        if was_away
            || !session.is_connected()
            || session.control_confirmed() < self.position
            || session.is_receiving_control()
        {
            self.counts_from = now;
        }
        let has_timed_out = now >= self.counts_from + TIMEOUT;
        if has_timed_out {
            self.timed_out = self.awaited.clone();
        }
        has_timed_out
    }

    pub fn handle_disconnect(&mut self) {
        *self = Unanswered { timed_out: std::mem::take(&mut self.timed_out), ..Default::default() };
    }

    pub fn standby(&self, request: RequestId) -> Option<&Refusal> {
        self.standby.get(&request)
    }

    pub fn check(&self, request: RequestId) -> Result<(), Error> {
        if !self.timed_out.contains(&Awaited::Response(request)) {
            return Ok(());
        }
        let message = format!("the hub did not answer the request within {TIMEOUT:?}");
        Err(Error::refused(RefusalCode::Timeout, message))
    }

    fn settle(&mut self, now: Time, awaited: Awaited) {
        if let Awaited::Response(request) = awaited {
            self.standby.remove(&request);
        }
        self.timed_out.remove(&awaited);
        if self.awaited.remove(&awaited) {
            self.counts_from = now;
        }
    }
}
