//! A shard's flows as a whole: it hands what a connection says to the source or the relay concerned.

use super::batch::Downstream;
use super::context::{Context, Timer};
use super::reader::{Answer, Presence};
use super::relays::Relays;
use super::sources::{Sources, Targets};
use crate::flow::{FlowKind, FlowState, Item, Payload, cost};
use crate::hub::message::Event;
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{CloseCause, CloseReason, Control, FlowClose, FlowReport, Kind};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::hello::Farewell;

/// A shard parses only FLOW_CLOSE and reports, and a longer one would hold it up.
const MAX_PARSED_BYTES: usize = 1024;

/// Whether it tells of a running flow, and so is of no use once that has ended.
pub fn is_report(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, FlowReport | FlowWarning | ReceiptRequest | Taken | Receipt)
}

pub struct Flows {
    pub sources: Sources,
    pub relays: Relays,
    /// What clients say that they have dropped.
    pub client_drops: Drops,
}

impl Flows {
    /// The sources, with where their messages go.
    #[inline]
    pub fn split<'a>(&'a mut self, context: &'a mut Context) -> (&'a mut Sources, Targets<'a>) {
        (&mut self.sources, Targets { relays: &mut self.relays, context })
    }

    /// Takes what a publisher's hop has handed on.
    #[inline]
    pub fn handle_item(
        &mut self,
        now: Time,
        flow: FlowId,
        item: Item,
        meter: Option<super::meters::MeterId>,
        context: &mut Context,
    ) {
        let (sources, to) = &mut self.split(context);
        match item {
            Item::Run(_, run) => {
                let is_paid = meter.zip(sources.at(flow)).is_none_or(|(meter, source)| {
                    to.context.meters.charge(now, meter, source.kind, run.head.cost)
                });
                match is_paid {
                    true => sources.forward(now, flow, &run, to),
                    false => sources.drop_run(now, flow, &run, DropReason::OverQuota, to),
                }
            }
            Item::Part(part) => sources.forward_part(now, flow, part, to),
            Item::Gap { count, reason } => sources.forward_gap(now, flow, count, reason, to),
            Item::ExpiredCommand { origin } => {
                sources.forward_expired_command(now, flow, origin, to)
            }
        }
    }

    /// Takes a client's control message. Those that start or stop a flow take effect here, in order
    /// with the data around them, and the rest go to the directory.
    #[cold]
    pub fn handle_control(
        &mut self,
        now: Time,
        id: ConnectionId,
        origin: Time,
        message: &Payload,
        context: &mut Context,
    ) {
        let Some(key) = context.connections.touch(id).map(|it| it.key()) else { return };
        context.negotiations.handle_control(key, origin);
        let is_handled = match Control::peek(message) {
            Some((Kind::Defer, flow)) => {
                context.negotiations.defer(key, flow);
                true
            }
            Some((Kind::FlowWarning, _)) => false,
            Some((kind, _))
                if message.len() > MAX_PARSED_BYTES
                    && (kind == Kind::FlowClose || is_report(kind)) =>
            {
                false
            }
            Some((kind, flow)) => self.steer(now, id, (kind, flow), message, context),
            None => false,
        };
        // The directory also tells the client what is wrong with a message.
        if let Some(connection) = context.connections.get_mut(id).filter(|_| !is_handled) {
            connection.unhandled += cost(message.len());
            context.events.push(Event::Control(key, origin, message.to_bytes()));
        }
        context.return_control_credit(now, id, 0);
    }

    /// Acts on a client's or another hub's message about a flow. False if it is not for the shard.
    pub fn steer(
        &mut self,
        now: Time,
        id: ConnectionId,
        (kind, flow): (Kind, FlowId),
        message: &[u8],
        context: &mut Context,
    ) -> bool {
        use Kind::{FlowClose, FlowReport, PublishAck, SubscribeAck};
        let is_for_shard = matches!(kind, PublishAck | SubscribeAck | FlowClose) || is_report(kind);
        let Some(connection) = context.connections.get_mut(id).filter(|_| is_for_shard) else {
            return false;
        };
        // It has crossed the flow's close.
        if !connection.flows.contains(&flow) && (kind, flow) != (FlowReport, FlowId::CONTROL) {
            return true;
        }
        let (is_link, is_to_client) = (connection.is_link(), flow.channel.is_to_client());
        match kind {
            PublishAck if !is_to_client => {
                let inbound = context.endpoint.inbound.get_mut(flow.channel.slot());
                inbound.into_iter().for_each(|inbound| inbound.state = FlowState::Active);
                self.sources.review(flow, false);
            }
            SubscribeAck if is_to_client => {
                connection.session.activate(now, flow, &mut context.endpoint)
            }
            _ => match Control::parse(message).map(|(_, control)| control) {
                // Its subscribers are about to move, and will want what comes meanwhile.
                Some(Control::FlowClose(close))
                    if is_to_client && is_link && close.cause == Some(CloseCause::HubShutdown) =>
                {
                    self.relays.hops().part_with(now, id, flow, context)
                }
                Some(Control::FlowClose(_)) if is_to_client => {
                    self.relays.hops().drop_hop(now, id, flow, context)
                }
                Some(Control::FlowClose(mut close)) => {
                    // A publisher may give its reason, but only a hub knows of a cause.
                    if !is_link {
                        (close.cause, close.final_sequence) =
                            (None, close.final_sequence.or(Some(0)));
                    }
                    let (sources, to) = &mut self.split(context);
                    sources.close(now, flow, close, to);
                }
                Some(Control::FlowReport(report)) => {
                    self.handle_drop_report(now, id, flow, &report, context)
                }
                Some(Control::ReceiptRequest(request)) if !is_to_client => {
                    let (sources, to) = &mut self.split(context);
                    sources.ask(now, flow, request, to);
                }
                Some(Control::Taken(taken)) if is_to_client => {
                    self.relays.hops().handle_answer(now, flow, Answer::Client(taken), context)
                }
                Some(Control::Receipt(receipt)) if is_to_client => {
                    self.relays.hops().handle_answer(now, flow, Answer::Hub(receipt), context)
                }
                // A warning from another hub goes on in the direction in which it was going.
                Some(Control::FlowWarning(warning)) if is_to_client => {
                    context.events.push(Event::SlowPath(flow, Box::new(warning)))
                }
                Some(Control::FlowWarning(warning)) => {
                    let (sources, to) = &mut self.split(context);
                    sources.tell_relays(now, flow, to, || {
                        Downstream::Warning(Box::new(warning.clone()))
                    });
                }
                _ => return false,
            },
        }
        true
    }

    /// Ends either kind of hop at once, and tells its other end why.
    pub fn end(&mut self, now: Time, flow: FlowId, close: FlowClose, context: &mut Context) {
        if flow.channel.is_to_client() {
            return self.relays.hops().cut(now, flow, close, context);
        }
        let (sources, to) = &mut self.split(context);
        sources.evict(now, flow, close, to);
    }

    /// A connection's flows end at once. The connection itself lingers to say farewell.
    pub fn close_connection(
        &mut self,
        now: Time,
        id: ConnectionId,
        farewell: Farewell,
        context: &mut Context,
    ) {
        let Some(connection) = context.connections.touch(id) else { return };
        connection.session.close(now, farewell);
        let reason = match farewell {
            Farewell::Silence => CloseReason::FlowExpired,
            // Subscribers need not wait for it to go on.
            Farewell::Done | Farewell::Revoked if !connection.is_link() => {
                CloseReason::PublisherStopped
            }
            _ => CloseReason::SessionDegraded,
        };
        let who = if connection.is_link() { "the publisher's hub" } else { "the publisher" };
        let close = FlowClose::new(reason)
            .because(CloseCause::ConnectionLost)
            .saying(format!("{who} is gone: {farewell}"));
        for flow in std::mem::take(&mut connection.flows) {
            if flow.channel.is_to_client() {
                self.relays.hops().part_with(now, id, flow, context);
            } else {
                let (sources, to) = &mut self.split(context);
                sources.close(now, flow, close.clone(), to);
            }
        }
    }

    /// A connection has fallen silent, or is heard again.
    pub fn handle_silence(&mut self, id: ConnectionId, is_silent: bool, context: &Context) {
        let flows = context.connections.get(id).into_iter().flat_map(|it| &it.flows);
        let hops = flows.filter(|flow| flow.channel.is_to_client());
        let hops = hops.flat_map(|flow| context.endpoint.outbound.get(flow.channel.slot()));
        for hop in hops.filter(|hop| hop.kind == FlowKind::Reliable) {
            let presence = if is_silent { Presence::Silent } else { Presence::Connected };
            self.relays.hops().set_presence(hop.id, presence, id);
        }
    }

    /// Passes a flow's new drops downstream: from a source to its relays, or to a subscriber.
    pub fn send_drop_report(
        &mut self,
        now: Time,
        id: ConnectionId,
        flow: FlowId,
        context: &mut Context,
    ) {
        if !flow.channel.is_to_client() {
            let (sources, to) = &mut self.split(context);
            sources.report_drops(now, flow, to);
        } else if let Some(connection) = context.connections.touch(id) {
            connection.session.send_drop_report(now, flow, &mut context.endpoint);
        }
    }

    /// The other end says what it has dropped: of one of its flows, or in all.
    fn handle_drop_report(
        &mut self,
        now: Time,
        id: ConnectionId,
        flow: FlowId,
        report: &FlowReport,
        context: &mut Context,
    ) {
        let (drops, endpoint) = (Drops::from(report), &mut context.endpoint);
        let Some(connection) = context.connections.get_mut(id) else { return };
        if let expired @ 1.. = drops.get(DropReason::Expired)
            && flow.channel.is_to_client()
            && endpoint
                .outbound
                .get(flow.channel.slot())
                .is_some_and(|it| it.kind == FlowKind::Command)
        {
            connection.session.count_expired_commands(expired);
            self.relays.lateness_of(flow).into_iter().for_each(|it| it.handle_expiry_report(now));
        }
        if flow == FlowId::CONTROL {
            self.client_drops += &drops;
            let missed = drops.iter().filter(|(reason, _)| reason.was_wanted());
            connection.dropped += missed.map(|(_, count)| count).sum::<u64>();
        } else if let Some(drops) = endpoint.drops_of(flow) {
            drops.add_from_peer(report);
            if !flow.channel.is_to_client() {
                drops.pass_on(report);
                if let Some(due) = drops.poll_schedule() {
                    context.wheel.insert(due, Timer::Report(id, flow));
                }
            }
        }
    }
}
