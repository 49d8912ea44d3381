//! A shard's relays: what their sources tell them, and the start and end of each subscriber's hop.

use std::time::Duration;

use slab::Slab;

use super::batch::{Downstream, Joining, ShardMessage, Upstream};
use super::context::{Context, Timer};
use super::hops::{self, finish, outbound_for};
use super::loans::{Borrow, Loan, Loans, Outcome};
use super::queued::Queued;
use super::reader::{Answer, Presence, Stream};
use super::relay::{Relay, SlowPaths, Subscriber};
use crate::flow::{FlowKind, FlowState, Latched, Log, Outbound, Payload, Run, Table};
use crate::hub::lateness::Lateness;
use crate::hub::message::{Attachment, Beginning, ConnectionKey, Event, Sharing};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose, FlowReport};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::position::{Start, Taken};
use crate::wire::signal::GapReason;

/// What a visit to one subscriber counts for in a cycle's work, beside the bytes that it packs.
const VISIT_BYTES: usize = 64;
const LOG_TICK: Duration = Duration::from_secs(1);
/// For how many ticks an empty log keeps its memory.
const IDLE_TICKS: u8 = 5;

pub struct Relays {
    /// By the source's shard, then by its slot.
    by_source: Vec<Table<Relay>>,
    /// Those whose sources have ended, until their subscribers have been sent the rest.
    ended: Slab<Relay>,
    /// The relay of each subscriber's flow.
    relay_of: Table<Key>,
    to_update: Vec<Key>,
    /// The logs that have memory: each with where it ended, and for how many ticks it has.
    warm: Vec<(u32, u64, u8)>,
    slow_paths: SlowPaths,
    pub slow_path_warnings: u64,
    pub queued: Queued,
    pub loans: Loans,
    /// The fan-out of this cycle so far, in bytes.
    pub work: usize,
}

#[derive(Clone, Copy)]
enum Key {
    Open(FlowId),
    Ended(u32),
}

#[inline]
fn find<'a>(
    by_source: &'a mut [Table<Relay>],
    ended: &'a mut Slab<Relay>,
    key: Key,
) -> Option<&'a mut Relay> {
    match key {
        Key::Open(source) => by_source[source.channel.shard()]
            .get_mut(source.channel.slot())
            .filter(|found| found.epoch == source.epoch),
        Key::Ended(index) => ended.get_mut(index as usize),
    }
}

impl Relays {
    pub fn new(shards: usize, queued: Queued) -> Relays {
        Relays {
            by_source: (0..shards).map(|_| Table::dense()).collect(),
            ended: Slab::new(),
            relay_of: Table::dense(),
            to_update: Vec::new(),
            warm: Vec::new(),
            slow_paths: Vec::new(),
            slow_path_warnings: 0,
            queued,
            loans: Loans::default(),
            work: 0,
        }
    }

    /// Takes the next thing that a source has for this shard.
    #[inline]
    pub fn handle(
        &mut self,
        now: Time,
        source: FlowId,
        message: Downstream,
        payload: &Payload,
        context: &mut Context,
    ) {
        match message {
            Downstream::Run { kind, position, head } => self.deliver(
                now,
                source,
                (kind, position),
                &Run { head, bytes: payload.clone() },
                context,
            ),
            Downstream::Part => {
                self.append(now, source, context, |log| log.append_part(payload.to_bytes()))
            }
            Downstream::Gap { position, count, reason } => {
                let Some(relay) = self.open_relay(source) else { return };
                relay.position = position;
                let index = (count > 0).then(|| relay.add_gap());
                self.append(now, source, context, |log| match index {
                    Some(index) => log.append_gap(index, now, count, reason),
                    None => log.abandon(reason),
                });
            }
            Downstream::Attach(joining) => self.attach(now, source, *joining, context),
            Downstream::Rejoin(attachment) => {
                let key = Key::Ended(self.ended.insert(Relay::new(0, 0, context)) as u32);
                let joining =
                    Joining { attachment: *attachment, position: 0, next: None, latched: None };
                self.join(now, (source, key), joining, context);
            }
            Downstream::Ask(request) => {
                self.open_relay(source).into_iter().for_each(|it| it.handle_request(request));
                self.list(Key::Open(source));
            }
            Downstream::ExpiredCommand(origin) => {
                if let Some(relay) = find(&mut self.by_source, &mut self.ended, Key::Open(source)) {
                    relay.count_expired_command(now, origin, &mut self.slow_paths, context);
                }
            }
            Downstream::Dropped(report) => self.pass_on_drops(source, &report, context),
            Downstream::Warning(warning) => {
                self.subscribers(source).iter().for_each(|it| context.warn(now, it.flow, &warning));
            }
            Downstream::Pace(pace) => {
                self.open_relay(source)
                    .into_iter()
                    .for_each(|it| it.handle_pace(now, pace, context));
                self.list(Key::Open(source));
            }
            Downstream::End(close) => self.end(now, source, &close, context),
        }
    }

    /// `position` is how much a reliable flow has carried, this run included.
    #[inline]
    pub fn deliver(
        &mut self,
        now: Time,
        source: FlowId,
        (kind, position): (FlowKind, u64),
        run: &Run,
        context: &mut Context,
    ) {
        let Some(relay) = find(&mut self.by_source, &mut self.ended, Key::Open(source)) else {
            return context
                .endpoint
                .ledger
                .drops
                .add(DropReason::NoSubscriber, run.head.count.into());
        };
        relay.position = position;
        let may_pack =
            kind == FlowKind::Command || (kind == FlowKind::BestEffort && !run.bytes.is_large());
        let each_bytes = if may_pack {
            VISIT_BYTES + run.head.cost as usize
        } else {
            usize::from(!relay.is_listed) * VISIT_BYTES
        };
        self.work += relay.subscribers.len() * each_bytes;
        if let Some(index) = relay.deliver(now, run, may_pack, &mut self.slow_paths, context) {
            let arrived = context.endpoint.transit.arrived(now);
            self.append(now, source, context, |log| log.append(index, arrived, run));
        }
    }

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
        if hops::offer(now, attachment, (hop, start), context).is_none() {
            self.drop_hop(now, ConnectionId::NONE, flow, context);
        }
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
            let reader = self.relay(flow).and_then(|relay| relay.reader(flow));
            if let Some(Presence::Borrowing(attachment)) = reader.map(|it| &mut it.presence) {
                attachment.subscriber = ConnectionKey::NONE;
            }
            return;
        } else if close.reason == CloseReason::FlowExpired
            && self.relay(flow).is_some_and(|relay| relay.awaits(flow))
        {
            self.tell_source(flow, Upstream::GivenUp, context);
        }
        self.drop_hop(now, id, flow, context);
    }

    /// Ends a subscriber's hop at once, for a subscriber that has left.
    pub fn drop_hop(&mut self, now: Time, id: ConnectionId, flow: FlowId, context: &mut Context) {
        if id != ConnectionId::NONE && self.is_shared(flow) {
            return self.give_back(now, id, flow, true, context);
        }
        let presence = self.relay(flow).and_then(|it| it.reader(flow)).map(|it| &it.presence);
        let is_spare = matches!(presence, Some(Presence::Spare));
        // If it is gone already, a notice that it has finished is on its way.
        let Some(Outbound { cursor, .. }) = take_hop(now, id, flow, context) else { return };
        let (logs, ledger) = (&context.endpoint.logs, &mut context.endpoint.ledger);
        if is_spare {
            ledger.drops.add(DropReason::Spare, cursor.unsent_messages(logs));
            self.tell_source(flow, Upstream::SpareEnded, context);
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
        take_hop(now, id, flow, context).into_iter().for_each(|hop| hops::park(hop, context));
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        self.set_presence(flow, Presence::Absent, ConnectionId::NONE);
    }

    fn sharing(&mut self, flow: FlowId) -> Sharing {
        self.relay(flow).and_then(|it| it.reader(flow)).map_or(Sharing::None, |it| it.sharing)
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
        hops::park(Outbound { state: FlowState::Paused, ..hop }, context);
        self.set_presence(flow, Presence::Absent, ConnectionId::NONE);
        context.events.push(Event::GivenBack(flow, is_refusal));
    }

    pub fn set_presence(&mut self, flow: FlowId, presence: Presence, connection: ConnectionId) {
        if let Some(relay) = self.relay(flow) {
            relay.set_presence(flow, presence, connection);
        }
        self.note_progress(flow);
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
            self.tell_source(flow, Upstream::Taken(taken), context);
        }
        let Some((connection, endpoint)) = context.touch_hop(flow) else { return };
        match answer {
            // It is one of that hub's subscribers that leaves.
            Answer::Client(taken) if connection.is_link() && sharing == Sharing::None => {
                return self.tell_source(flow, Upstream::Taken(taken), context);
            }
            Answer::Hub(_) if !connection.is_link() || sharing != Sharing::None => return,
            Answer::Client(taken) if sharing != Sharing::None => {
                connection.session.confirm(now, flow, taken.through, endpoint)
            }
            _ => {}
        }
        if let Some(reader) = self.relay(flow).and_then(|relay| relay.reader(flow)) {
            reader.answer =
                match (answer, reader.stream.as_mut().filter(|_| sharing != Sharing::None)) {
                    (Answer::Client(taken), Some(group)) => {
                        group.missed = group.missed.max(taken.missed);
                        Answer::Client(Taken { from: group.first, missed: group.missed, ..taken })
                    }
                    (answer, _) => answer,
                };
        }
        self.note_progress(flow);
    }

    /// Offers a hop that has waited for this.
    pub fn handle_loan(
        &mut self,
        now: Time,
        flow: FlowId,
        loan: Option<Box<Loan>>,
        context: &mut Context,
    ) {
        let key = self.relay_of.get(flow.channel.slot()).copied();
        let reader = self.relay(flow).and_then(|it| it.reader(flow)).filter(|it| it.is_borrowing());
        let Some((reader, mut hop)) =
            reader.and_then(|it| Some((it, hops::unpark(flow, context)?)))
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
                hops::park(hop, context);
                self.drop_hop(now, ConnectionId::NONE, flow, context);
            }
        }
    }

    pub fn forget_hop(&mut self, id: ConnectionId, flow: FlowId, context: &mut Context) {
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        context.events.push(Event::DeliveryClosed(flow));
        if let Some(&mut Answer::Client(taken)) =
            self.relay(flow).and_then(|it| it.reader(flow)).map(|it| &mut it.answer)
        {
            self.tell_source(flow, Upstream::Taken(taken), context);
        }
        self.tell_source(flow, Upstream::Detach, context);
        let Some(key) = self.relay_of.remove(flow.channel.slot()) else { return };
        let relay =
            find(&mut self.by_source, &mut self.ended, key).expect("it outlives its subscribers");
        if let Some(index) = relay.subscribers.iter().position(|it| it.flow == flow) {
            relay.subscribers.swap_remove(index);
        }
        if relay.subscribers.is_empty() {
            self.queued.change(relay.queued_bytes(&context.endpoint.logs), 0);
            context.endpoint.logs.remove(relay.log as usize);
            match key {
                Key::Open(source) => {
                    drop(self.by_source[source.channel.shard()].remove(source.channel.slot()))
                }
                Key::Ended(index) => drop(self.ended.remove(index as usize)),
            }
        }
        self.list(key);
    }

    /// A subscriber's cursor has moved.
    #[inline]
    pub fn note_progress(&mut self, flow: FlowId) {
        if let Some(&key) = self.relay_of.get(flow.channel.slot()) {
            self.list(key);
        }
    }

    /// Brings the relays that have changed up to date, and tells reliable sources how they stand.
    pub fn update(&mut self, now: Time, context: &mut Context) {
        if !self.loans.is_idle() {
            self.lend(now, context);
        }
        while let Some(key) = self.to_update.pop() {
            let Some(relay) = find(&mut self.by_source, &mut self.ended, key) else { continue };
            relay.is_listed = false;
            let before = relay.queued_bytes(&context.endpoint.logs);
            let report = relay.update(now, context);
            self.queued.change(before, relay.queued_bytes(&context.endpoint.logs));
            let Key::Open(source) = key else { continue };
            let report = (relay.position > 0).then_some(Upstream::Report(report));
            for message in
                report.into_iter().chain(relay.poll_receipt(now, context).map(Upstream::Receipt))
            {
                context.post(source.channel.shard(), ShardMessage::Up(source, message));
            }
        }
        // The directory tells the others who are concerned.
        while let Some((flow, warning)) = self.slow_paths.pop() {
            self.slow_path_warnings += 1;
            context.warn(now, flow, &warning);
            context.events.push(Event::SlowPath(flow, Box::new(warning)));
        }
        self.queued.publish(context);
    }

    #[inline]
    pub fn is_up_to_date(&self) -> bool {
        self.to_update.is_empty() && !self.loans.has_work()
    }

    /// Gives back the memory that a burst left in the logs.
    pub fn trim_logs(&mut self, now: Time, context: &mut Context) {
        self.warm.sort_unstable();
        self.warm.dedup_by_key(|it| it.0);
        self.warm.retain_mut(|(log, end, ticks)| {
            let Some(log) = context.endpoint.logs.get_mut(*log as usize) else { return false };
            *ticks = if std::mem::replace(end, log.end()) == log.end() && log.is_empty() {
                *ticks + 1
            } else {
                0
            };
            if *ticks < IDLE_TICKS {
                log.shrink()
            } else {
                log.trim()
            }
            log.has_memory()
        });
        self.warm.shrink_to(2 * self.warm.len());
        if !self.warm.is_empty() {
            context.wheel.insert(now + LOG_TICK, Timer::Logs);
        }
    }

    /// `None` unless this subscriber's flow carries commands.
    pub fn lateness_of(&mut self, flow: FlowId) -> Option<&mut Lateness> {
        self.relay(flow)?.subscriber(flow)?.lateness()
    }

    #[inline]
    pub fn subscribers(&self, source: FlowId) -> &[Subscriber] {
        let relay = self.by_source[source.channel.shard()].get(source.channel.slot());
        relay.filter(|found| found.epoch == source.epoch).map_or(&[], |relay| &relay.subscribers)
    }

    #[inline]
    pub fn place(&self, source: FlowId) -> Option<&Option<Relay>> {
        self.by_source[source.channel.shard()].place(source.channel.slot())
    }

    pub fn count(&self) -> usize {
        self.by_source.iter().map(Table::count).sum::<usize>() + self.ended.len()
    }

    /// The one that a subscriber's hop reads.
    fn relay(&mut self, flow: FlowId) -> Option<&mut Relay> {
        find(&mut self.by_source, &mut self.ended, *self.relay_of.get(flow.channel.slot())?)
    }

    fn tell_source(&self, flow: FlowId, message: Upstream, context: &mut Context) {
        if let Some(&Key::Open(source)) = self.relay_of.get(flow.channel.slot()) {
            context.post(source.channel.shard(), ShardMessage::Up(source, message));
        }
    }

    /// Answers as many requests for loans as the cycle has time for.
    #[cold]
    fn lend(&mut self, now: Time, context: &mut Context) {
        while let Some(mut request) = self.loans.poll(now, context) {
            let Borrow { borrower, lender, .. } = request.borrow;
            let key = self.relay_of.get(lender.hop.channel.slot());
            let relay = key.and_then(|&key| find(&mut self.by_source, &mut self.ended, key));
            let outcome = relay.map(|relay| self.loans.lend(now, &mut request, relay, context));
            let loan = match outcome {
                Some(Outcome::Later) => {
                    self.loans.put_off(now, request);
                    continue;
                }
                Some(Outcome::Made(loan)) => Some(loan),
                Some(Outcome::Never) | None => None,
            };
            let mut copied = loan.as_ref().map_or(0, |loan| loan.tail.messages);
            if lender.is_last
                && let Some(id) = context.endpoint.connection_of(lender.hop)
            {
                let close = Control::FlowClose(FlowClose::new(CloseReason::Unsubscribe));
                context
                    .connections
                    .touch(id)
                    .map(|it| it.session.send_control(now, lender.hop, &close));
                if let Some(hop) = take_hop(now, id, lender.hop, context) {
                    // What the lender had not sent has only moved.
                    let unsent = hop.cursor.unsent_messages(&context.endpoint.logs);
                    context
                        .endpoint
                        .ledger
                        .drops
                        .add(DropReason::Spare, unsent.saturating_sub(copied));
                    copied = copied.saturating_sub(unsent);
                    self.forget_hop(id, lender.hop, context);
                }
            }
            context.endpoint.ledger.copied += copied;
            context.post(borrower.channel.shard(), ShardMessage::Loan(borrower, loan));
        }
    }

    fn open_relay(&mut self, source: FlowId) -> Option<&mut Relay> {
        find(&mut self.by_source, &mut self.ended, Key::Open(source))
    }

    #[inline]
    fn list(&mut self, key: Key) {
        let relay = find(&mut self.by_source, &mut self.ended, key);
        if relay.is_some_and(|relay| !std::mem::replace(&mut relay.is_listed, true)) {
            self.to_update.push(key);
        }
    }

    #[inline]
    fn append(
        &mut self,
        now: Time,
        source: FlowId,
        context: &mut Context,
        append: impl FnOnce(&mut Log),
    ) {
        let Some(relay) = find(&mut self.by_source, &mut self.ended, Key::Open(source)) else {
            return;
        };
        let log = &mut context.endpoint.logs[relay.log as usize];
        let (before, had_memory) = (log.cost_from(0), log.has_memory());
        append(log);
        self.queued.change(before, log.cost_from(0));
        if !had_memory && log.has_memory() {
            if self.warm.is_empty() {
                context.wheel.insert(now + LOG_TICK, Timer::Logs);
            }
            self.warm.push((relay.log, 0, 0));
        }
        relay.handle_growth();
        self.list(Key::Open(source));
    }

    fn attach(&mut self, now: Time, source: FlowId, joining: Joining, context: &mut Context) {
        if self.open_relay(source).is_none() {
            let relay = Relay::new(source.epoch, joining.position, context);
            self.by_source[source.channel.shard()].insert(source.channel.slot(), relay);
        }
        self.join(now, (source, Key::Open(source)), joining, context);
    }

    fn join(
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
        let relay = find(&mut self.by_source, &mut self.ended, key).expect("it was just made");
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
        relay.subscribers.push(subscriber);
        self.relay_of.insert(flow.channel.slot(), key);
        self.list(key);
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
        hops::park(hop, context);
        self.set_presence(flow, presence, ConnectionId::NONE);
    }

    fn offer(&mut self, now: Time, attachment: Attachment, hop: Outbound, context: &mut Context) {
        let (flow, lingers, position) = (hop.id, hop.lingers, hop.cursor.position_of(1));
        let reader = self.relay(flow).and_then(|relay| relay.reader(flow));
        let is_returning = reader.as_ref().is_some_and(|reader| reader.is_returning);
        let start = reader.and_then(|reader| reader.stream);
        let start =
            start.map(|Stream { id, fresh_from, .. }| Start { stream: id, position, fresh_from });
        match hops::offer(now, attachment, (hop, start), context) {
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

    fn end(&mut self, now: Time, source: FlowId, close: &FlowClose, context: &mut Context) {
        let Some(log) = self.open_relay(source).map(|relay| relay.log) else { return };
        context.endpoint.logs[log as usize].abandon(GapReason::Interrupted);
        let relays = &mut self.by_source[source.channel.shard()];
        let mut relay = relays.remove(source.channel.slot()).expect("it was just found");
        let key = Key::Ended(self.ended.vacant_key() as u32);
        for subscriber in &relay.subscribers {
            self.relay_of.insert(subscriber.flow.channel.slot(), key);
            finish(now, subscriber.flow, close.clone(), context);
        }
        relay.is_listed = false;
        self.ended.insert(relay);
        self.list(key);
    }

    fn pass_on_drops(&self, source: FlowId, report: &FlowReport, context: &mut Context) {
        for subscriber in self.subscribers(source) {
            let outbound = context.endpoint.outbound.get_mut(subscriber.flow.channel.slot());
            let Some(outbound) = outbound.filter(|found| found.reports_drops) else { continue };
            outbound.cursor.drops_mut().pass_on(report);
            if let Some(due) = outbound.poll_report_schedule() {
                context.wheel.insert(due, Timer::Report(outbound.connection, outbound.id));
            }
        }
    }
}

/// Takes a hop from its connection, or from among those that have none.
fn take_hop(now: Time, id: ConnectionId, flow: FlowId, context: &mut Context) -> Option<Outbound> {
    match context.connections.touch(id) {
        Some(connection) => connection.session.remove_outbound(now, flow, &mut context.endpoint),
        None => hops::unpark(flow, context),
    }
}
