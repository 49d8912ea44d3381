//! A shard's relays: what their sources tell them, and what they report back.

use std::time::Duration;

use super::batch::{Downstream, Joining, ShardMessage, Upstream};
use super::context::{Context, Timer};
use super::hops::Hops;
use super::loans::Loans;
use super::outbounds::finish;
use super::queued::Queued;
use super::relay::SlowPaths;
use super::relay_table::{Key, RelayTable};
use crate::flow::{FlowKind, Log, Payload, Run};
use crate::hub::lateness::Lateness;
use crate::hub::message::Event;
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::FlowReport;
use crate::wire::frame::FlowId;

/// What a visit to one subscriber counts for in a cycle's work, beside the bytes that it packs.
const VISIT_BYTES: usize = 64;
const LOG_TICK: Duration = Duration::from_secs(1);
/// For how many ticks an empty log keeps its memory.
const IDLE_TICKS: u8 = 5;

pub struct Relays {
    pub table: RelayTable,
    /// The logs that have memory: each with where it ended, and for how many ticks it has.
    warm: Vec<(u32, u64, u8)>,
    slow_paths: SlowPaths,
    pub slow_path_warnings: u64,
    pub loans: Loans,
    /// The fan-out of this cycle so far, in bytes.
    pub work: usize,
}

impl Relays {
    pub fn new(shards: usize, queued: Queued) -> Relays {
        Relays {
            table: RelayTable::new(shards, queued),
            warm: Vec::new(),
            slow_paths: Vec::new(),
            slow_path_warnings: 0,
            loans: Loans::default(),
            work: 0,
        }
    }

    pub fn hops(&mut self) -> Hops<'_> {
        Hops { table: &mut self.table }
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
                let Some(relay) = self.table.get(Key::Open(source)) else { return };
                relay.position = position;
                let index = (count > 0).then(|| relay.add_gap());
                self.append(now, source, context, |log| match index {
                    Some(index) => log.append_gap(index, now, count, reason),
                    None => log.abandon(reason),
                });
            }
            Downstream::Attach(joining) => {
                let key = self.table.open(source, joining.position, context);
                self.hops().join(now, (source, key), *joining, context)
            }
            Downstream::Rejoin(attachment) => {
                let key = self.table.add_ended(context);
                let joining =
                    Joining { attachment: *attachment, position: 0, next: None, latched: None };
                self.hops().join(now, (source, key), joining, context);
            }
            Downstream::Ask(request) => {
                self.table
                    .get(Key::Open(source))
                    .into_iter()
                    .for_each(|it| it.handle_request(request));
                self.table.list(Key::Open(source));
            }
            Downstream::ExpiredCommand(origin) => {
                if let Some(relay) = self.table.get(Key::Open(source)) {
                    relay.count_expired_command(now, origin, &mut self.slow_paths, context);
                }
            }
            Downstream::Dropped(report) => self.pass_on_drops(source, &report, context),
            Downstream::Warning(warning) => {
                self.table
                    .subscribers(source)
                    .iter()
                    .for_each(|it| context.warn(now, it.flow, &warning));
            }
            Downstream::Pace(pace) => {
                self.table
                    .get(Key::Open(source))
                    .into_iter()
                    .for_each(|it| it.handle_pace(now, pace, context));
                self.table.list(Key::Open(source));
            }
            Downstream::End(close) => {
                for flow in self.table.end(source, context) {
                    finish(now, flow, (*close).clone(), context);
                }
            }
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
        let Some(relay) = self.table.get(Key::Open(source)) else {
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

    /// Brings the relays that have changed up to date, and tells reliable sources how they stand.
    pub fn update(&mut self, now: Time, context: &mut Context) {
        if !self.loans.is_idle() {
            self.loans.serve(now, &mut self.table, context);
        }
        while let Some(key) = self.table.poll_listed() {
            let Some(relay) = self.table.get(key) else { continue };
            let before = relay.queued_bytes(&context.endpoint.logs);
            let report = relay.update(now, context);
            if let Key::Open(source) = key {
                let report = (relay.position > 0).then_some(Upstream::Report(report));
                let receipt = relay.poll_receipt(now, context).map(Upstream::Receipt);
                for message in report.into_iter().chain(receipt) {
                    context.post(source.channel.shard(), ShardMessage::Up(source, message));
                }
            }
            let after = relay.queued_bytes(&context.endpoint.logs);
            self.table.queued.change(before, after);
        }
        // The directory tells the others who are concerned.
        while let Some((flow, warning)) = self.slow_paths.pop() {
            self.slow_path_warnings += 1;
            context.warn(now, flow, &warning);
            context.events.push(Event::SlowPath(flow, Box::new(warning)));
        }
        self.table.queued.publish(context);
    }

    #[inline]
    pub fn is_up_to_date(&self) -> bool {
        !self.table.has_listed() && !self.loans.has_work()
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
        self.table.of_hop(flow)?.subscriber(flow)?.lateness()
    }

    #[inline]
    fn append(
        &mut self,
        now: Time,
        source: FlowId,
        context: &mut Context,
        append: impl FnOnce(&mut Log),
    ) {
        let Some(relay) = self.table.get(Key::Open(source)) else {
            return;
        };
        let log = &mut context.endpoint.logs[relay.log as usize];
        let (before, had_memory) = (log.cost_from(0), log.has_memory());
        append(log);
        if !had_memory && log.has_memory() {
            if self.warm.is_empty() {
                context.wheel.insert(now + LOG_TICK, Timer::Logs);
            }
            self.warm.push((relay.log, 0, 0));
        }
        relay.handle_growth();
        self.table.queued.change(before, log.cost_from(0));
        self.table.list(Key::Open(source));
    }

    fn pass_on_drops(&self, source: FlowId, report: &FlowReport, context: &mut Context) {
        for subscriber in self.table.subscribers(source) {
            let outbound = context.endpoint.outbound.get_mut(subscriber.flow.channel.slot());
            let Some(outbound) = outbound.filter(|found| found.reports_drops) else { continue };
            outbound.cursor.drops_mut().pass_on(report);
            if let Some(due) = outbound.poll_report_schedule() {
                context.wheel.insert(due, Timer::Report(outbound.connection, outbound.id));
            }
        }
    }
}
