//! A shard's relays: what their sources tell them, and the start and end of each subscriber's hop.

use std::time::Duration;

use slab::Slab;

use super::batch::{Downstream, ShardMessage, Upstream};
use super::context::{Context, Timer};
use super::queued::Queued;
use super::relay::{Relay, SlowPaths, Subscriber};
use crate::flow::{FlowKind, Latched, Log, Outbound, Payload, Run, Table};
use crate::hub::lateness::Lateness;
use crate::hub::message::{Attachment, Event};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose, FlowReport};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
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
            Downstream::Attach { position, latched, attachment } => {
                self.attach(now, source, position, *attachment, latched, context);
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
        latched: Latched,
        context: &mut Context,
    ) {
        let (flow, mut outbound) = (attachment.flow, outbound_for(&attachment));
        let latched = attachment.share_of(latched);
        latched.runs().for_each(|run| outbound.cursor.push(now, &run));
        if offer(now, attachment, outbound, context) {
            context.endpoint.ledger.copied += latched.count();
            finish(now, flow, FlowClose::new(CloseReason::PublisherStopped), context);
        }
    }

    /// Ends a subscriber's hop at once, and tells it why.
    pub fn cut(&mut self, now: Time, flow: FlowId, close: FlowClose, context: &mut Context) {
        if let Some((connection, _)) = context.touch_hop(flow) {
            connection.session.send_control(now, flow, &Control::FlowClose(close));
            let id = connection.session.id();
            self.drop_hop(now, id, flow, context);
        }
    }

    /// Ends a subscriber's hop at once, for a subscriber that has left.
    pub fn drop_hop(&mut self, now: Time, id: ConnectionId, flow: FlowId, context: &mut Context) {
        let (connection, endpoint) = (context.connections.touch(id), &mut context.endpoint);
        // If it is gone already, a notice that it has finished is on its way.
        if let Some(outbound) =
            connection.and_then(|it| it.session.remove_outbound(now, flow, endpoint))
        {
            outbound.cursor.close(&endpoint.logs, &mut endpoint.ledger);
            self.forget_hop(id, flow, context);
        }
    }

    pub fn forget_hop(&mut self, id: ConnectionId, flow: FlowId, context: &mut Context) {
        context.connections.get_mut(id).into_iter().for_each(|it| _ = it.flows.remove(&flow));
        context.events.push(Event::DeliveryClosed(flow));
        let Some(key) = self.relay_of.remove(flow.channel.slot()) else { return };
        let relay =
            find(&mut self.by_source, &mut self.ended, key).expect("it outlives its subscribers");
        if let Some(index) = relay.subscribers.iter().position(|it| it.flow == flow) {
            relay.subscribers.swap_remove(index);
        }
        if relay.subscribers.is_empty() {
            let log = context.endpoint.logs.remove(relay.log as usize);
            self.queued.change(log.cost_from(0), 0);
            match key {
                Key::Open(source) => {
                    drop(self.by_source[source.channel.shard()].remove(source.channel.slot()))
                }
                Key::Ended(index) => drop(self.ended.remove(index as usize)),
            }
        }
        self.list(key);
        if let Key::Open(source) = key {
            context.post(source.channel.shard(), ShardMessage::Up(source, Upstream::Detach));
        }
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
        while let Some(key) = self.to_update.pop() {
            let Some(relay) = find(&mut self.by_source, &mut self.ended, key) else { continue };
            relay.is_listed = false;
            let before = context.endpoint.logs[relay.log as usize].cost_from(0);
            let report = relay.update(now, context);
            self.queued.change(before, context.endpoint.logs[relay.log as usize].cost_from(0));
            if let (Key::Open(source), 1..) = (key, relay.position) {
                context.post(
                    source.channel.shard(),
                    ShardMessage::Up(source, Upstream::Report(report)),
                );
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
        self.to_update.is_empty()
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
        let relay =
            find(&mut self.by_source, &mut self.ended, *self.relay_of.get(flow.channel.slot())?)?;
        relay.subscribers.iter_mut().find(|subscriber| subscriber.flow == flow)?.lateness()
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

    fn attach(
        &mut self,
        now: Time,
        source: FlowId,
        position: u64,
        new: Attachment,
        latched: Option<Latched>,
        context: &mut Context,
    ) {
        let Some(connection) = context.connections.touch_open(new.subscriber) else {
            context
                .endpoint
                .ledger
                .drops
                .add(DropReason::NoSubscriber, latched.map_or(0, |it| it.count()));
            context.events.push(Event::DeliveryClosed(new.flow));
            return context
                .post(source.channel.shard(), ShardMessage::Up(source, Upstream::Detach));
        };
        let subscriber = Subscriber::new(&new, connection.takes_warnings && !connection.is_link());
        if self.open_relay(source).is_none() {
            let relay = Relay::new(source.epoch, position, context);
            self.by_source[source.channel.shard()].insert(source.channel.slot(), relay);
        }
        let relay = self.open_relay(source).expect("it has one now");
        let mut outbound = outbound_for(&new);
        outbound.cursor.share(relay.log, relay.end(), new.downsample_hz);
        latched.iter().for_each(|value| outbound.cursor.prepend(now, value));
        relay.subscribers.push(subscriber);
        self.relay_of.insert(new.flow.channel.slot(), Key::Open(source));
        self.list(Key::Open(source));
        offer(now, new, outbound, context);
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

fn outbound_for(attachment: &Attachment) -> Outbound {
    let Attachment { flow, subscriber, codec, ref grant, reports_drops, .. } = *attachment;
    Outbound { reports_drops, ..Outbound::new(flow, subscriber.id, codec, grant) }
}

/// Opens a subscriber's hop and starts its negotiation. False if the subscriber has gone.
fn offer(now: Time, attachment: Attachment, outbound: Outbound, context: &mut Context) -> bool {
    let Attachment { flow, subscriber, mut offer, .. } = attachment;
    let Some(connection) = context.connections.touch_open(subscriber) else {
        context.events.push(Event::DeliveryClosed(flow));
        return false;
    };
    connection.flows.insert(flow);
    connection.session.add_outbound(now, outbound, &mut context.endpoint);
    super::links::restamp(&mut offer, &connection.session);
    connection.session.send_encoded_control(now, offer);
    context.start_negotiation(now, subscriber, flow);
    true
}

fn finish(now: Time, flow: FlowId, close: FlowClose, context: &mut Context) {
    if let Some((connection, endpoint)) = context.touch_hop(flow) {
        connection.session.finish(now, flow, close, endpoint);
    }
}
