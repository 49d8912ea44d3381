//! Tells the hub what this client has dropped, of each flow and in all, and when it has stopped.

use std::collections::{BTreeSet, VecDeque};

use crate::client::types::StopReason;
use crate::flow::REPORT_INTERVAL;
use crate::ledger::{DropReason, Drops};
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::control::{Control, FlowReport, HELD_BACK_INTERVAL, HeldBackReport, StopReport};
use crate::wire::features::Feature;
use crate::wire::frame::FlowId;

/// How many stops wait for a connection. The first are kept, since they have the cause.
const MAX_UNSENT_STOPS: usize = 16;

#[derive(Default)]
pub struct Reports {
    /// Whether the hub of the present connection takes reports.
    pub is_wanted: bool,
    has_sent_last: bool,
    next_total: Time,
    /// Until then, messages that no one wanted are not worth a total of their own.
    quiet_until: Time,
    due: BTreeSet<(Time, FlowId)>,
    /// How much of the ledger has been reported, to this hub or to earlier ones.
    reported: Option<Box<Drops>>,
    /// Those that the hub is not known to have.
    stops: VecDeque<(Time, String, StopReason)>,
    /// Where each of them that has been sent ends on the control stream.
    sent_stops: VecDeque<u64>,
}

impl Reports {
    pub fn handle_connected(&mut self, is_wanted: bool) {
        (self.is_wanted, self.next_total, self.quiet_until) =
            (is_wanted, Time::LONG_AGO, Time::LONG_AGO);
    }

    pub fn handle_disconnect(&mut self) {
        self.sent_stops.clear();
        self.is_wanted = false;
        self.due.clear();
    }

    pub fn schedule(&mut self, due: Time, flow: FlowId) {
        if self.is_wanted {
            self.due.insert((due, flow));
        }
    }

    /// The total needs none, since heartbeats come often enough.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.due.first().map_or(Time::NEVER, |first| first.0)
    }

    #[inline]
    pub fn send_due(&mut self, now: Time, session: &mut Session, endpoint: &mut Endpoint) {
        while self.deadline() <= now
            && let Some((_, flow)) = self.due.pop_first()
        {
            session.send_drop_report(now, flow, endpoint);
        }
        if now >= self.next_total {
            self.next_total = now + REPORT_INTERVAL;
            let reported = |reason| self.reported.as_ref().map_or(0, |it| it.get(reason));
            let is_news = |(reason, count): (DropReason, u64)| {
                reason.ends_message() && reason.was_wanted() && count > reported(reason)
            };
            if now >= self.quiet_until || endpoint.ledger.drops.iter().any(is_news) {
                self.send_total(now, session, endpoint);
            }
        }
    }

    pub fn add_stop(&mut self, now: Time, flow: String, reason: StopReason) {
        if self.stops.len() < MAX_UNSENT_STOPS {
            self.stops.push_back((now, flow, reason));
        }
    }

    /// A stop is kept until the hub is known to have it, or a new connection would lose it.
    pub fn send_stops(&mut self, now: Time, session: &mut Session) {
        if !session.has(Feature::StopReports) {
            return self.stops.clear();
        }
        self.forget_confirmed_stops(session);
        for (time, flow, reason) in self.stops.iter().skip(self.sent_stops.len()) {
            let reason = match reason {
                StopReason::Deadline => "deadline",
                StopReason::Paused => "paused",
                StopReason::Closed => "closed",
                StopReason::TakenOver => "taken_over",
                StopReason::Held => "held",
            };
            let age_ms = now.since(*time).as_millis().try_into().unwrap_or(u32::MAX);
            let report = StopReport { flow: flow.clone(), reason: reason.into(), age_ms };
            session.send_control(now, FlowId::CONTROL, &Control::StopReport(report));
            self.sent_stops.push_back(session.control_queued());
        }
    }

    pub fn forget_confirmed_stops(&mut self, session: &Session) {
        while self.sent_stops.front().is_some_and(|&end| end <= session.control_confirmed()) {
            self.sent_stops.pop_front();
            self.stops.pop_front();
        }
    }

    /// The total goes along, so that the two share a datagram.
    pub fn send_held_back(
        &mut self,
        now: Time,
        report: HeldBackReport,
        session: &mut Session,
        endpoint: &Endpoint,
    ) {
        session.send_control(now, FlowId::CONTROL, &Control::HeldBack(report));
        self.send_total(now, session, endpoint);
    }

    /// For a client that is about to close. It sends once, or further drops could hold that up.
    pub fn send_last(&mut self, now: Time, session: &mut Session, endpoint: &Endpoint) {
        if !std::mem::replace(&mut self.has_sent_last, true) {
            self.send_total(now, session, endpoint);
        }
    }

    fn send_total(&mut self, now: Time, session: &mut Session, endpoint: &Endpoint) {
        let drops = &endpoint.ledger.drops;
        let reported = self.reported.as_deref().copied().unwrap_or_default();
        if !self.is_wanted || drops.messages() == reported.messages() {
            return;
        }
        let mut news = Drops::default();
        for &reason in DropReason::ALL {
            news.add(reason, drops.get(reason) - reported.get(reason));
        }
        self.reported = Some(Box::new(*drops));
        self.quiet_until = now + HELD_BACK_INTERVAL + REPORT_INTERVAL;
        session.send_control(now, FlowId::CONTROL, &Control::FlowReport(FlowReport::from(&news)));
    }
}
