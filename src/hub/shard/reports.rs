//! Drop reports and warnings, on their way between a flow's publisher and its subscribers.

use super::batch::ShardMessage;
use super::{Shard, Timer};
use crate::flow::{Fault, FlowKind, Outbound};
use crate::hub::lateness::REMINDER;
use crate::hub::message::Event;
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{Control, FlowReport, FlowWarning};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

impl Shard {
    /// The other end says what it has dropped: of one of its flows, or in all.
    pub(super) fn handle_drop_report(
        &mut self,
        now: Time,
        id: ConnectionId,
        flow: FlowId,
        report: &FlowReport,
    ) {
        let is_command = |flow: &Outbound| flow.kind == FlowKind::Command;
        if let expired @ 1.. = Drops::from(report).get(DropReason::Expired)
            && flow.channel.is_to_client()
            && self.endpoint.outbound.get(flow.channel.slot()).is_some_and(is_command)
            && let Some(connection) = self.connections.get_mut(id)
        {
            connection.session.count_expired_commands(expired);
            self.relays.lateness_of(flow).into_iter().for_each(|it| it.handle_expiry_report(now));
        }
        if flow == FlowId::CONTROL {
            let drops = Drops::from(report);
            self.client_drops += &drops;
            self.connections.get_mut(id).into_iter().for_each(|it| it.dropped += drops.messages());
        } else if let Some(drops) = self.endpoint.drops_of(flow) {
            drops.add_from_peer(report);
            if !flow.channel.is_to_client() {
                drops.pass_on(report);
                if let Some(due) = drops.poll_schedule() {
                    self.wheel.insert(due, Timer::Report(id, flow));
                }
            }
        }
    }

    /// Passes a flow's new drops downstream: from a source to its relays, or to a subscriber.
    pub(super) fn send_drop_report(&mut self, now: Time, id: ConnectionId, flow: FlowId) {
        if !flow.channel.is_to_client() {
            let report = self.endpoint.drops_of(flow).and_then(|drops| drops.take_report(now));
            self.forward_drops(now, flow, report);
        } else if let Some(connection) = self.connections.touch(id) {
            connection.session.send_drop_report(now, flow, &mut self.endpoint);
        }
    }

    pub(super) fn forward_drops(&mut self, now: Time, source: FlowId, report: Option<FlowReport>) {
        if let Some(report) = report {
            self.post_to_relays(now, source, || {
                ShardMessage::Dropped(source, Box::new(report.clone()))
            });
        }
    }

    pub(super) fn relay_drops(&mut self, source: FlowId, report: &FlowReport) {
        for (flow, _) in self.relays.hops(source) {
            let outbound = self.endpoint.outbound.get_mut(flow.channel.slot());
            let Some(outbound) = outbound.filter(|found| found.reports_drops) else { continue };
            outbound.queue.drops.pass_on(report);
            if let Some(due) = outbound.poll_report_schedule() {
                self.wheel.insert(due, Timer::Report(outbound.connection, flow));
            }
        }
    }

    /// Closes a flow whose publisher has broken a rule or, if it can go on, warns the publisher.
    pub(super) fn handle_fault(&mut self, now: Time, source: FlowId, fault: Fault) {
        if let Some(close) = fault.close() {
            self.events.push(Event::Faulted(source, fault));
            return self.evict(now, source, close);
        }
        if self.source(source).is_none() {
            return;
        }
        let last_warning = self.warned_sources.entry(source).or_insert(Time::LONG_AGO);
        if now >= *last_warning + REMINDER {
            *last_warning = now;
            self.events.push(Event::Faulted(source, fault));
            fault.warning().iter().for_each(|warning| self.warn(now, source, warning));
        }
    }

    /// Tells the subscribers whose paths have been found too slow. The directory tells the rest.
    pub(super) fn send_slow_path_warnings(&mut self, now: Time) {
        while let Some((flow, warning)) = self.relays.slow_paths.pop() {
            self.slow_path_warnings += 1;
            self.warn(now, flow, &warning);
            self.events.push(Event::SlowPath(flow, Box::new(warning)));
        }
    }

    /// A warning from another hub goes on in the direction in which it was going.
    pub(super) fn pass_on_warning(&mut self, now: Time, flow: FlowId, warning: FlowWarning) {
        if flow.channel.is_to_client() {
            self.events.push(Event::SlowPath(flow, Box::new(warning)));
        } else {
            self.post_to_relays(now, flow, || {
                ShardMessage::Warning(flow, Box::new(warning.clone()))
            });
        }
    }

    pub(super) fn relay_warning(&mut self, now: Time, source: FlowId, warning: &FlowWarning) {
        for flow in self.relays.hops(source).map(|hop| hop.0).collect::<Vec<_>>() {
            self.warn(now, flow, warning);
        }
    }

    /// Warns whoever is at the other end of a hop.
    pub(super) fn warn(&mut self, now: Time, flow: FlowId, warning: &FlowWarning) {
        let connection =
            self.endpoint.connection_of(flow).and_then(|id| self.connections.touch(id));
        if let Some(connection) = connection.filter(|found| found.takes_warnings) {
            connection.session.send_control(now, flow, &Control::FlowWarning(warning.clone()));
        }
    }
}
