//! A connection's outbound flows: which sends next, and when one starts and finishes.

use std::collections::VecDeque;
use std::time::Duration;

use super::endpoint::{Endpoint, Notice};
use super::slots::Slots;
use super::streams::{SendStreams, is_prompt};
use crate::flow::{
    BEST_EFFORT_BYTES, Cursor, FlowKind, FlowState, HubClock, Link, Logs, Outbound, Payload, Run,
    Span, Stop, Table, Writer,
};
use crate::ledger::Ledger;
use crate::time::Time;
use crate::wire::control::{Control, FlowClose};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::packer::Packer;

/// Past this backlog of best-effort data, a flow drops an old message for each new one.
const CROWDED_BYTES: u64 = 32 << 20;
/// How much a flow sends, at most, before the next of its priority gets a turn.
const TURN_BYTES: usize = 32 << 10;
/// One turn in this many goes round the priorities, so that none is starved.
const SHARED_TURN: u8 = 16;
/// How long an empty reliable log keeps its memory.
const IDLE_LOG: Duration = Duration::from_secs(5);
/// About the most control messages that it takes to join.
const JOINING_MESSAGES: u64 = 64;

const COMMANDS: usize = 0;
const CONTROL: usize = 1;

/// Where one kind of datagram is packed. Commands have a lane of their own, which has no limit.
pub struct Lane<'a> {
    pub is_urgent: bool,
    pub packer: &'a mut Packer,
    pub limit_bytes: usize,
    /// A little higher, so that a small call never waits for a slow pacer.
    pub control_limit_bytes: usize,
    pub clock: &'a HubClock,
    pub link: Link,
}

pub struct Scheduler {
    connection: ConnectionId,
    /// By [`FlowKind`].
    backlogs: [u64; 4],
    ready_count: usize,
    turns: u8,
    /// Commands, the prompt control streams, then the other priorities.
    ready: [VecDeque<FlowId>; 5],
    streams: SendStreams,
    slots: Slots,
    /// Flows that start, or that end, once the control stream is confirmed up to a position.
    starting: VecDeque<(u64, FlowId)>,
    /// Flows that hold messages, or memory for them.
    watched: Vec<FlowId>,
    /// When reliable data was last confirmed, or there was first some to confirm.
    pub last_progress: Time,
    pub expired_commands: u64,
}

fn rank(flow: &Outbound) -> usize {
    match flow.kind {
        FlowKind::Command => COMMANDS,
        FlowKind::Control if is_prompt(flow.id) => CONTROL,
        _ => flow.priority as usize + 1,
    }
}

impl Scheduler {
    pub fn new(connection: ConnectionId) -> Scheduler {
        Scheduler {
            connection,
            backlogs: [0; 4],
            ready_count: 0,
            turns: 0,
            ready: Default::default(),
            streams: SendStreams::new(connection),
            slots: Slots::default(),
            starting: VecDeque::new(),
            watched: Vec::new(),
            last_progress: Time::LONG_AGO,
            expired_commands: 0,
        }
    }

    #[inline]
    pub fn backlog(&self, kind: FlowKind) -> u64 {
        self.backlogs[kind as usize]
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        self.ready_count > 0
    }

    #[inline]
    pub fn has_commands(&self) -> bool {
        !self.ready[COMMANDS].is_empty()
    }

    pub fn control_cursor(&self) -> &Cursor {
        &self.streams.first().cursor
    }

    pub fn add(&mut self, now: Time, flow: Outbound, endpoint: &mut Endpoint) {
        let id = flow.id;
        endpoint.outbound.insert(id.channel.slot(), flow);
        self.change(now, id, endpoint, |_, _, _| {});
    }

    pub fn remove(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) -> Option<Outbound> {
        let (flows, slot) = (&mut endpoint.outbound, id.channel.slot());
        flows.get(slot).filter(|flow| (flow.id, flow.connection) == (id, self.connection))?;
        let mut flow = flows.remove(slot)?;
        self.backlogs[flow.kind as usize] -= flow.backlog;
        self.slots.handle_finished(&mut flow);
        self.pass_slots(now, endpoint);
        Some(flow)
    }

    /// Gives the position in `stream` that confirms it.
    pub fn push_control(&mut self, now: Time, stream: FlowId, message: Vec<u8>) -> u64 {
        self.streams.open(stream);
        let flow = self.streams.get_mut(stream).expect("it is open");
        flow.cursor.push(now, &Run::of_one(now, Payload::Shared(message.into())));
        let position = flow.cursor.own_end();
        self.count(now, stream, &mut Table::sparse(), &Logs::new());
        position
    }

    /// Tells a flow that its log has grown. It drops what a best-effort flow has no room for.
    #[inline]
    pub fn handle_growth(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        let is_crowded = self.backlog(FlowKind::BestEffort) > CROWDED_BYTES;
        let is_pressed = endpoint.budget.is_pressed();
        let expired = self.change(now, id, endpoint, |flow, logs, ledger| {
            let most_bytes = match flow.kind {
                FlowKind::Reliable | FlowKind::Control => return 0,
                FlowKind::BestEffort if is_pressed => 0,
                FlowKind::BestEffort if is_crowded => flow.backlog / 2,
                _ => BEST_EFFORT_BYTES,
            };
            let expired = flow.cursor.expire(now, logs, ledger);
            flow.cursor.shed(logs, most_bytes.min(BEST_EFFORT_BYTES), ledger);
            if flow.kind == FlowKind::Command { expired } else { 0 }
        });
        self.expired_commands += expired.unwrap_or(0);
    }

    /// Changes one of this connection's flows, and schedules it if that leaves it a backlog.
    #[inline]
    pub fn change<R>(
        &mut self,
        now: Time,
        id: FlowId,
        endpoint: &mut Endpoint,
        change: impl FnOnce(&mut Outbound, &Logs, &mut Ledger) -> R,
    ) -> Option<R> {
        let Endpoint { outbound, logs, ledger, notices, .. } = endpoint;
        let flow = find(self.connection, &mut self.streams, outbound, id)?;
        let result = change(flow, logs, ledger);
        if let Some(due) = flow.poll_report_schedule() {
            notices.push((self.connection, id, Notice::Dropped(due)));
        }
        self.count(now, id, outbound, logs);
        Some(result)
    }

    pub fn activate_at(&mut self, control_position: u64, flow: FlowId) {
        self.starting.push_back((control_position, flow));
    }

    pub fn activate(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        self.change(now, id, endpoint, |flow, _, _| {
            if flow.state == FlowState::Negotiating {
                flow.state = FlowState::Active;
            }
        });
        self.note_progress(now, id, endpoint);
    }

    pub fn finish(&mut self, now: Time, id: FlowId, close: FlowClose, endpoint: &mut Endpoint) {
        self.change(now, id, endpoint, |flow, _, _| {
            _ = flow.finish.get_or_insert_with(|| Box::new(close))
        });
        self.note_progress(now, id, endpoint);
    }

    pub fn handle_acknowledged(
        &mut self,
        now: Time,
        id: FlowId,
        span: Span,
        endpoint: &mut Endpoint,
    ) {
        let kind = self.change(now, id, endpoint, |flow, _, _| {
            flow.cursor.handle_acknowledged(now, span);
            flow.kind
        });
        if kind == Some(FlowKind::Reliable) {
            self.last_progress = now;
        }
        if !id.is_stream() {
            return self.note_progress(now, id, endpoint);
        }
        // Thousands may be joining at once, and most then leave the control stream idle.
        let first = &mut self.streams.get_mut(FlowId::CONTROL).expect("it is always open").cursor;
        if first.own_end() <= JOINING_MESSAGES {
            first.trim();
        }
        while let Some(&(position, flow)) = self.starting.front()
            && position <= self.control_cursor().needs()
        {
            self.starting.pop_front();
            let found = find(self.connection, &mut self.streams, &mut endpoint.outbound, flow);
            if found.is_some_and(|it| it.state == FlowState::Closing) {
                self.end(now, flow, endpoint);
            } else {
                self.activate(now, flow, endpoint);
            }
        }
    }

    /// Packs a lane, highest priority first, for as long as it has room.
    #[inline]
    pub fn emit(&mut self, now: Time, lane: &mut Lane, endpoint: &mut Endpoint) {
        while let Some(rank) = self.next_rank(lane) {
            let id = self.ready[rank].pop_front().expect("that rank has a flow");
            let before = lane.packer.packed_bytes();
            let stop = self.take_turn(now, id, lane, endpoint);
            let has_written = lane.packer.packed_bytes() > before;
            self.turns = self.turns.wrapping_add(has_written.into());
            match stop {
                Some(Stop::Full) if !has_written => self.ready[rank].push_front(id),
                Some(Stop::Full | Stop::Finished) => self.ready[rank].push_back(id),
                _ => self.ready_count -= 1,
            }
            if !id.is_stream() {
                self.note_progress(now, id, endpoint);
                self.pass_slots(now, endpoint);
            }
            if stop == Some(Stop::Full) && !has_written {
                break;
            }
        }
    }

    /// Drops what has expired, frees idle memory, and tries again the flows that wait for their
    /// rate or their receiver. True while some are left to watch.
    pub fn sweep(&mut self, now: Time, endpoint: &mut Endpoint) -> bool {
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&id| {
            let kept = self.change(now, id, endpoint, |flow, logs, ledger| {
                let expired = flow.cursor.expire(now, logs, ledger);
                let is_lively = flow.kind == FlowKind::Reliable
                    && flow.cursor.progress().is_some_and(|it| now.since(it.at) < IDLE_LOG);
                if !is_lively {
                    flow.cursor.trim();
                }
                flow.watched = flow.backlog > 0 || is_lively;
                (
                    flow.watched,
                    flow.backlog > 0,
                    if flow.kind == FlowKind::Command { expired } else { 0 },
                )
            });
            let (is_watched, had_backlog, expired) = kept.unwrap_or_default();
            self.expired_commands += expired;
            if had_backlog && !id.is_stream() {
                self.note_progress(now, id, endpoint);
            }
            is_watched
        });
        watched.append(&mut self.watched);
        watched.shrink_to(watched.len() * 4);
        self.watched = watched;
        if self.is_watching() {
            self.ready.iter_mut().for_each(|ready| ready.shrink_to(ready.len().max(8) * 2));
        } else {
            self.ready.iter_mut().for_each(VecDeque::shrink_to_fit);
            self.starting.shrink_to_fit();
            self.slots.trim();
        }
        self.is_watching()
    }

    #[inline]
    pub fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    #[inline]
    fn next_rank(&self, lane: &Lane) -> Option<usize> {
        let is_ready = |&rank: &usize| !self.ready[rank].is_empty();
        if lane.is_urgent {
            return Some(COMMANDS).filter(is_ready);
        }
        let ranks = self.ready.len() - CONTROL;
        let is_shared =
            self.turns.is_multiple_of(SHARED_TURN) && lane.packer.packed_bytes() < lane.limit_bytes;
        let first = if is_shared { usize::from(self.turns / SHARED_TURN) } else { 0 };
        (first..first + ranks).map(|rank| CONTROL + rank % ranks).find(is_ready)
    }

    /// `None` if the flow has gone. It stays scheduled if it stops for room, or has finished a message.
    #[inline]
    fn take_turn(
        &mut self,
        now: Time,
        id: FlowId,
        lane: &mut Lane,
        endpoint: &mut Endpoint,
    ) -> Option<Stop> {
        let Endpoint { outbound, logs, ledger, outbox, transit, spans, notices, .. } = endpoint;
        let flow = find(self.connection, &mut self.streams, outbound, id)?;
        if flow.kind == FlowKind::Command {
            self.expired_commands += flow.cursor.expire(now, logs, ledger);
        }
        let before = lane.packer.packed_bytes();
        let limit_bytes =
            if rank(flow) == CONTROL { lane.control_limit_bytes } else { lane.limit_bytes };
        let out = &mut Writer {
            now,
            flow: id,
            kind: flow.kind,
            codec: flow.codec,
            link: lane.link,
            limit_bytes: limit_bytes.min(before + TURN_BYTES),
            clock: lane.clock,
            packer: lane.packer,
            outbox,
            spans,
            ledger,
            transit,
        };
        let mut stop = flow.cursor.emit(logs, out);
        if let Stop::Large { bytes, is_complete } = stop {
            let is_open = self.slots.claim(flow, bytes, is_complete) && flow.cursor.open(logs, out);
            if is_open && !is_complete {
                self.slots.handle_opened_incomplete(id, bytes);
            }
            stop = if is_open { flow.cursor.emit(logs, out) } else { Stop::Idle };
        }
        let has_written = out.packer.packed_bytes() > before;
        match stop {
            Stop::Finished => self.slots.handle_finished(flow),
            Stop::Full if flow.cursor.is_open() || !has_written => {}
            _ => self.slots.release(flow),
        }
        flow.scheduled = stop != Stop::Idle;
        let backlog = flow.cursor.settle(logs);
        let total = &mut self.backlogs[flow.kind as usize];
        *total = *total + backlog - std::mem::replace(&mut flow.backlog, backlog);
        if let Some(due) = flow.poll_report_schedule() {
            notices.push((self.connection, id, Notice::Dropped(due)));
        }
        Some(stop)
    }

    /// Brings the sums up to date after a change to a flow, and schedules it if it has a backlog.
    #[inline]
    fn count(&mut self, now: Time, id: FlowId, flows: &mut Table<Outbound>, logs: &Logs) {
        let Some(flow) = find(self.connection, &mut self.streams, flows, id) else { return };
        let (backlog, total) = (flow.cursor.settle(logs), &mut self.backlogs[flow.kind as usize]);
        if flow.backlog == 0 && backlog > 0 {
            flow.cursor.start_progress(now);
            if flow.kind == FlowKind::Reliable && *total == 0 {
                self.last_progress = now;
            }
        }
        *total = *total + backlog - std::mem::replace(&mut flow.backlog, backlog);
        if backlog > 0 && !std::mem::replace(&mut flow.watched, true) {
            self.watched.push(id);
        }
        let has_work = backlog > 0 || flow.slot.is_some();
        if has_work
            && flow.state == FlowState::Active
            && !std::mem::replace(&mut flow.scheduled, true)
        {
            self.ready[rank(flow)].push_back(id);
            self.ready_count += 1;
        }
    }

    #[inline]
    fn pass_slots(&mut self, now: Time, endpoint: &mut Endpoint) {
        while let Some((id, key)) = self.slots.poll_line() {
            if let Some(flow) = find(self.connection, &mut self.streams, &mut endpoint.outbound, id)
            {
                self.slots.grant(flow, key);
                self.count(now, id, &mut endpoint.outbound, &endpoint.logs);
            }
        }
    }

    /// Tells the owner, and sends the FLOW_CLOSE of a finishing flow that has nothing left.
    pub fn note_progress(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        let flows = &mut endpoint.outbound;
        let Some(flow) = find(self.connection, &mut self.streams, flows, id) else { return };
        // Even with no message, a hop that lingers tells its receiver where a stream has ended.
        let is_done = flow.backlog == 0 && (!flow.lingers || flow.state == FlowState::Active);
        if let Some(close) = flow.finish.as_deref().filter(|_| is_done) {
            let final_sequence = Some(flow.cursor.last_sequence());
            let close = Control::FlowClose(FlowClose { final_sequence, ..close.clone() });
            let report = flow.cursor.drops_mut().take_report(now).filter(|_| flow.reports_drops);
            let lingers = flow.lingers;
            flow.state = FlowState::Closing;
            let messages = report.map(Control::FlowReport).into_iter().chain([close]);
            let positions =
                messages.map(|it| self.push_control(now, FlowId::CONTROL, it.encode(id)));
            match positions.max().filter(|_| lingers) {
                Some(position) => self.starting.push_back((position, id)),
                None => return self.end(now, id, endpoint),
            }
        }
        let notice = (self.connection, id, Notice::Progressed);
        if endpoint.notices.last() != Some(&notice) {
            endpoint.notices.push(notice);
        }
    }

    fn end(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        self.remove(now, id, endpoint);
        endpoint.notices.push((self.connection, id, Notice::Finished));
    }
}

#[inline]
fn find<'a>(
    connection: ConnectionId,
    streams: &'a mut SendStreams,
    flows: &'a mut Table<Outbound>,
    id: FlowId,
) -> Option<&'a mut Outbound> {
    if id.is_stream() {
        return streams.get_mut(id);
    }
    flows.get_mut(id.channel.slot()).filter(|flow| (flow.id, flow.connection) == (id, connection))
}
