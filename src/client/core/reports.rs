//! Tells the hub what this client has dropped, of each flow and in all.

use std::collections::BTreeSet;

use crate::flow::REPORT_INTERVAL;
use crate::ledger::{DropReason, Drops};
use crate::session::{Endpoint, Session};
use crate::time::Time;
use crate::wire::control::{Control, FlowReport, HELD_BACK_INTERVAL, HeldBackReport};
use crate::wire::frame::FlowId;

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
}

impl Reports {
    pub fn handle_connected(&mut self, is_wanted: bool) {
        (self.is_wanted, self.next_total, self.quiet_until) =
            (is_wanted, Time::LONG_AGO, Time::LONG_AGO);
    }

    pub fn handle_disconnect(&mut self) {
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
