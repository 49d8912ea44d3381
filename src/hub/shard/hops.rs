//! The life of a subscriber's hop: it joins a relay, is offered, outlives its connection, and ends.

use super::batch::{Joining, ShardMessage, Upstream};
use super::context::Context;
use super::loans::{Borrow, Loan};
use super::outbounds::{self, outbound_for, take_hop};
use super::reader::{Answer, Presence, Stream};
use super::relay::Subscriber;
use super::relay_table::{Key, RelayTable};
use crate::flow::{FlowState, Latched, Outbound};
use crate::hub::message::{Attachment, Beginning, ConnectionKey, Event, Sharing};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::position::{Start, Taken};

pub struct Hops<'a> {
    pub table: &'a mut RelayTable,
}

impl Hops<'_> {
    /// Gives a subscriber a latched value whose flow has ended.
    pub fn replay(
        &mut self,
        now: Time,
        attachment: Attachment,
        (latched, start): (Latched, Option<Start>),
        context: &mut Context,
    ) {
        let (flow, mut hop) = (attachment.flow, outbound_for(&attachment));
        let latched = attachment.share_of(latched);
        latched.runs().for_each(|run| hop.cursor.push(now, &run));
        hop.finish = Some(FlowClose::new(CloseReason::PublisherStopped).into());
        context.endpoint.ledger.copied += latched.count();
        if outbounds::offer(now, attachment, (hop, start), context).is_none() {
            self.drop_hop(now, ConnectionId::NONE, flow, context);
        }
    }

    pub fn join(
        &mut self,
        now: Time,
        (source, key): (FlowId, Key),
        joining: Joining,
        context: &mut Context,
    ) {
        let Joining { attachment: new, next, latched, .. } = joining;
        let (flow, connection) = (new.flow, context.connections.get(new.subscriber.id));
        let mut subscriber =
            Subscriber::new(&new, connection.is_some_and(|it| it.takes_warnings && !it.is_link()));
        let relay = self.table.get(key).expect("it was just made");
        let mut hop = Outbound { lingers: new.has_positions, ..outbound_for(&new) };
        hop.cursor.share(relay.log, relay.end(), new.downsample_hz);
        if new.sharing != Sharing::None {
            hop.cursor.keep_until_confirmed();
        }
        if let Some(next) = next {
            let latched = latched.as_ref().map_or(0, Latched::count);
            hop.cursor.start_at(next.position.saturating_sub(latched).max(1));
            if !new.has_positions && latched == 0 {
                hop.cursor.skip(next.repeats());
            }
        }
        latched.iter().for_each(|value| hop.cursor.prepend(now, value));
        if let Some((reader, next)) = subscriber.reader().zip(next).filter(|_| new.has_positions) {
            reader.stream = Some(Stream {
                id: next.stream,
                fresh_from: next.fresh_from,
                first: hop.cursor.position_of(1),
                missed: 0,
            });
        }
        self.table.add_hop(key, subscriber);
        let presence = match new.beginning {
            Beginning::Offered => return self.offer(now, new, hop, context),
            Beginning::Parked => Presence::Absent,
            Beginning::Spare(_) => Presence::Spare,
            Beginning::Borrowing(lender) => {
                let borrow = Borrow { borrower: flow, lender, until: next.map(|it| it.position) };
                context.post(source.channel.shard(), ShardMessage::AskForLoan(borrow.into()));
                Presence::Borrowing(new.into())
            }
        };
        outbounds::park(hop, context);
        self.set_presence(flow, presence, ConnectionId::NONE);
    }

    /// Ends a subscriber's hop at once, and tells it why.
    pub fn cut(&mut self, now: Time, flow: FlowId, close: FlowClose, context: &mut Context) {
        let Some(id) = context.endpoint.connection_of(flow) else { return };
        if let Some(connection) = context.connections.touch(id) {
            let is_refusal = close.reason == CloseReason::QosNotAcceptable;
            connection.session.send_control(now, flow, &Control::FlowClose(close));
            if self.is_shared(flow) {
                return self.give_back(now, id, flow, is_refusal, context);
            }
        } else if close.reason != CloseReason::FlowExpired && self.is_shared(flow) {
            // It has been given back already, or will be once it has its loan.
            let reader = self.table.of_hop(flow).and_then(|relay| relay.reader(flow));
            if let Some(Presence::Borrowing(attachment)) = reader.map(|it| &mut it.presence) {
                attachment.subscriber = ConnectionKey::NONE;
            }
            return;
        } else if close.reason == CloseReason::FlowExpired
            && self.table.of_hop(flow).is_some_and(|relay| relay.awaits(flow))
        {
            self.table.tell_source(flow, Upstream::GivenUp, context);
        }
        self.drop_hop(now, id, flow, context);
    }

    /// Ends a subscriber's hop at once, for a subscriber that has left.
    pub fn drop_hop(&mut self, now: Time, id: ConnectionId, flow: FlowId, context: &mut Context) {
        if id != ConnectionId::NONE && self.is_shared(flow) {
            return self.give_back(now, id, flow, true, context);
        }
        let presence =
            self.table.of_hop(flow).and_then(|it| it.reader(flow)).map(|it| &it.presence);
        let is_spare = matches!(presence, Some(Presence::Spare));
        // If it is gone already, a notice that it has finished is on its way.
        let Some(Outbound { cursor, .. }) = take_hop(now, id, flow, context) else { return };
        let (logs, ledger) = (&context.endpoint.logs, &mut context.endpoint.ledger);
        if is_spare {
            ledger.drops.add(DropReason::Spare, cursor.unsent_messages(logs));
            self.table.tell_source(flow, Upstream::SpareEnded, context);
        } else {
            cursor.close(logs, ledger);
        }
        self.forget_hop(id, flow, context);
    }

    /// The subscriber's connection has ended. A hop that its session can go on from stays, until the
    /// directory ends it.
    pub fn part_with(&mut self, now: Time, id: ConnectionId, flow: FlowId, context: &mut Context) {
        if self.is_shared(flow) {
            return self.give_back(now, id, flow, false, context);
        } else if !context.endpoint.outbound.get(flow.channel.slot()).is_some_and(|hop| hop.lingers)
        {
            return self.drop_hop(now, id, flow, context);
        }
        take_hop(now, id, flow, context).into_iter().for_each(|hop| outbounds::park(hop, context));
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        self.set_presence(flow, Presence::Absent, ConnectionId::NONE);
    }

    /// A subscriber says how far it has read.
    pub fn handle_answer(
        &mut self,
        now: Time,
        flow: FlowId,
        answer: Answer,
        context: &mut Context,
    ) {
        let sharing = self.sharing(flow);
        if let (Sharing::Relayed, &Answer::Client(taken)) = (sharing, &answer) {
            self.table.tell_source(flow, Upstream::Taken(taken), context);
        }
        let Some((connection, endpoint)) = context.touch_hop(flow) else { return };
        match answer {
            // It is one of that hub's subscribers that leaves.
            Answer::Client(taken) if connection.is_link() && sharing == Sharing::None => {
                return self.table.tell_source(flow, Upstream::Taken(taken), context);
            }
            Answer::Hub(_) if !connection.is_link() || sharing != Sharing::None => return,
            Answer::Client(taken) if sharing != Sharing::None => {
                connection.session.confirm(now, flow, taken.through, endpoint)
            }
            _ => {}
        }
        if let Some(reader) = self.table.of_hop(flow).and_then(|relay| relay.reader(flow)) {
            reader.answer =
                match (answer, reader.stream.as_mut().filter(|_| sharing != Sharing::None)) {
                    (Answer::Client(taken), Some(group)) => {
                        group.missed = group.missed.max(taken.missed);
                        Answer::Client(Taken { from: group.first, missed: group.missed, ..taken })
                    }
                    (answer, _) => answer,
                };
        }
        self.table.list_hop(flow);
    }

    /// Offers a hop that has waited for this.
    pub fn handle_loan(
        &mut self,
        now: Time,
        flow: FlowId,
        loan: Option<Box<Loan>>,
        context: &mut Context,
    ) {
        let key = self.table.key_of(flow);
        let reader =
            self.table.of_hop(flow).and_then(|it| it.reader(flow)).filter(|it| it.is_borrowing());
        let Some((reader, mut hop)) =
            reader.and_then(|it| Some((it, outbounds::unpark(flow, context)?)))
        else {
            let messages = loan.map_or(0, |loan| loan.tail.messages);
            return context.endpoint.ledger.drops.add(DropReason::FlowClosed, messages);
        };
        let Presence::Borrowing(attachment) =
            std::mem::replace(&mut reader.presence, Presence::Absent)
        else {
            unreachable!("it was just found to be borrowing")
        };
        if let Some(loan) = loan {
            let Loan { tail, stream, at_least, close } = *loan;
            reader.at_least = at_least;
            reader.stream =
                Some(Stream { fresh_from: stream.fresh_from.max(tail.fresh_from), ..stream });
            // The others need not wait while it catches up. A group's hop never empties, and so
            // would never count as having caught up.
            reader.lag.is_lagging = reader.sharing == Sharing::None;
            hop.cursor.resume(tail);
            hop.finish = hop.finish.or(close.filter(|_| matches!(key, Some(Key::Ended(_)))));
        }
        match reader.stream {
            Some(_) => self.offer(now, *attachment, hop, context),
            None => {
                outbounds::park(hop, context);
                self.drop_hop(now, ConnectionId::NONE, flow, context);
            }
        }
    }

    /// Ends a hop that has lent all that it had. Gives how many messages it had not sent.
    pub fn spend(&mut self, now: Time, flow: FlowId, context: &mut Context) -> u64 {
        let Some(id) = context.endpoint.connection_of(flow) else { return 0 };
        if let Some(connection) = context.connections.touch(id) {
            let close = Control::FlowClose(FlowClose::new(CloseReason::Unsubscribe));
            connection.session.send_control(now, flow, &close);
        }
        let Some(hop) = take_hop(now, id, flow, context) else { return 0 };
        let unsent = hop.cursor.unsent_messages(&context.endpoint.logs);
        self.forget_hop(id, flow, context);
        unsent
    }

    pub fn forget_hop(&mut self, id: ConnectionId, flow: FlowId, context: &mut Context) {
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        context.events.push(Event::DeliveryClosed(flow));
        if let Some(&mut Answer::Client(taken)) =
            self.table.of_hop(flow).and_then(|it| it.reader(flow)).map(|it| &mut it.answer)
        {
            self.table.tell_source(flow, Upstream::Taken(taken), context);
        }
        self.table.tell_source(flow, Upstream::Detach, context);
        self.table.remove_hop(flow, context);
    }

    pub fn set_presence(&mut self, flow: FlowId, presence: Presence, connection: ConnectionId) {
        if let Some(relay) = self.table.of_hop(flow) {
            relay.set_presence(flow, presence, connection);
        }
        self.table.list_hop(flow);
    }

    fn sharing(&mut self, flow: FlowId) -> Sharing {
        self.table
            .of_hop(flow)
            .and_then(|it| it.reader(flow))
            .map_or(Sharing::None, |it| it.sharing)
    }

    fn is_shared(&mut self, flow: FlowId) -> bool {
        self.sharing(flow) != Sharing::None
    }

    /// Keeps a group's hop, with all that its subscriber has not finished with, for another.
    fn give_back(
        &mut self,
        now: Time,
        id: ConnectionId,
        flow: FlowId,
        is_refusal: bool,
        context: &mut Context,
    ) {
        let Some(hop) = take_hop(now, id, flow, context) else { return };
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        outbounds::park(Outbound { state: FlowState::Paused, ..hop }, context);
        self.set_presence(flow, Presence::Absent, ConnectionId::NONE);
        context.events.push(Event::GivenBack(flow, is_refusal));
    }

    fn offer(&mut self, now: Time, attachment: Attachment, hop: Outbound, context: &mut Context) {
        let (flow, lingers, position) = (hop.id, hop.lingers, hop.cursor.position_of(1));
        let reader = self.table.of_hop(flow).and_then(|relay| relay.reader(flow));
        let is_returning = reader.as_ref().is_some_and(|reader| reader.is_returning);
        let start = reader.and_then(|reader| reader.stream);
        let start =
            start.map(|Stream { id, fresh_from, .. }| Start { stream: id, position, fresh_from });
        match outbounds::offer(now, attachment, (hop, start), context) {
            Some(connection) if is_returning => {
                self.set_presence(flow, Presence::Connected, connection)
            }
            Some(_) => {}
            None if self.is_shared(flow) => {
                self.give_back(now, ConnectionId::NONE, flow, false, context)
            }
            None if lingers => self.set_presence(flow, Presence::Absent, ConnectionId::NONE),
            None => self.drop_hop(now, ConnectionId::NONE, flow, context),
        }
    }
}
