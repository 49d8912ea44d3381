//! A connection's outbound flows: which sends next, and when one starts and finishes.

use std::collections::VecDeque;
use std::time::Duration;

use super::endpoint::{Endpoint, Notice};
use crate::flow::{FlowKind, FlowState, Log, Outbound, Payload, Piece, Span, Table, Times};
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::control::{Control, FlowClose};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{Codec, FlowId};

/// Past this backlog, a best-effort flow drops an old message for each new one.
const CROWDED_BYTES: u64 = 32 << 20;
/// How many frames a flow sends before the next of its priority gets a turn.
const TURN_FRAMES: usize = 16;
/// One turn in this many goes round the priorities. A flow that could be starved might hold the
/// receiver's reassembly memory, and so block the very flow that starves it.
const SHARED_TURN: u8 = 16;
/// How long an empty reliable log keeps its memory.
const IDLE_LOG: Duration = Duration::from_secs(5);
/// About the most control messages that it takes to join.
const JOINING_MESSAGES: u64 = 64;

type Notices = Vec<(ConnectionId, FlowId, Notice)>;

/// Commands go in datagrams of their own, which never wait for the congestion window.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Urgent,
    Paced,
}

pub struct Scheduler {
    connection: ConnectionId,
    backlog: u64,
    ready_count: usize,
    turns: u8,
    /// Urgent flows, the control stream, then the other priorities.
    ready: [VecDeque<FlowId>; 5],
    control: Box<Outbound>,
    /// Flows that start once the control stream is confirmed up to a position.
    starting: VecDeque<(u64, FlowId)>,
    /// Reliable flows whose logs have memory to give back.
    watched: Vec<FlowId>,
    pub expired_commands: u64,
}

fn rank(flow: &Outbound) -> usize {
    match flow.kind {
        FlowKind::Command => 0,
        FlowKind::Control => 1,
        FlowKind::BestEffort | FlowKind::Reliable => flow.priority as usize + 1,
    }
}

impl Scheduler {
    pub fn new(connection: ConnectionId) -> Scheduler {
        Scheduler {
            connection,
            backlog: 0,
            ready_count: 0,
            turns: 0,
            ready: Default::default(),
            control: Box::new(Outbound::control(connection)),
            starting: VecDeque::new(),
            watched: Vec::new(),
            expired_commands: 0,
        }
    }

    #[inline]
    pub fn backlog(&self) -> u64 {
        self.backlog
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        self.ready_count > 0
    }

    #[inline]
    pub fn has_commands(&self) -> bool {
        !self.ready[0].is_empty()
    }

    pub fn control_log(&self) -> &Log {
        self.control.queue.log().expect("the control stream is reliable")
    }

    pub fn add(&mut self, flow: Outbound, endpoint: &mut Endpoint) {
        self.backlog += flow.queue.backlog();
        endpoint.outbound.insert(flow.id.channel.slot(), flow);
    }

    pub fn remove(&mut self, id: FlowId, flows: &mut Table<Outbound>) -> Option<Outbound> {
        let slot = id.channel.slot();
        flows.get(slot).filter(|flow| (flow.id, flow.connection) == (id, self.connection))?;
        let flow = flows.remove(slot)?;
        self.backlog -= flow.queue.backlog();
        Some(flow)
    }

    pub fn push_control(&mut self, now: Time, message: Vec<u8>) -> u64 {
        let payload = Payload::Shared(message.into());
        self.change(FlowId::CONTROL, &mut Table::sparse(), |control| {
            control.queue.with_log(|log| log.push(Times { origin: now, arrived: now }, &payload));
        });
        self.control_log().end_position()
    }

    #[inline]
    pub fn push(&mut self, id: FlowId, times: Times, payload: &Payload, endpoint: &mut Endpoint) {
        let Endpoint { outbound, ledger, notices, .. } = endpoint;
        let (is_crowded, mut expired) = (self.backlog > CROWDED_BYTES, 0);
        let pushed = self.change(id, outbound, |flow| {
            let is_command = flow.kind == FlowKind::Command;
            if is_command {
                expired = flow.queue.expire(times.arrived, ledger);
            }
            flow.queue.push(times, payload, is_crowded && !is_command, ledger);
            note_drops(flow, notices);
        });
        debug_assert!(pushed.is_some(), "a message for a flow that has gone would be in no count");
        self.expired_commands += expired;
    }

    /// Changes one of this connection's flows, and schedules it if that leaves it a backlog.
    #[inline]
    pub fn change<R>(
        &mut self,
        id: FlowId,
        flows: &mut Table<Outbound>,
        change: impl FnOnce(&mut Outbound) -> R,
    ) -> Option<R> {
        let flow = find(self.connection, &mut self.control, flows, id)?;
        let before = flow.queue.backlog();
        let result = change(flow);
        let after = flow.queue.backlog();
        self.backlog = self.backlog + after - before;
        if after > 0 && !flow.scheduled && flow.state == FlowState::Active {
            flow.scheduled = true;
            self.ready[rank(flow)].push_back(id);
            self.ready_count += 1;
        }
        Some(result)
    }

    pub fn activate_at(&mut self, control_position: u64, flow: FlowId) {
        self.starting.push_back((control_position, flow));
    }

    pub fn activate(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        self.change(id, &mut endpoint.outbound, |flow| flow.state = FlowState::Active);
        self.note_progress(now, id, endpoint);
    }

    pub fn finish(&mut self, now: Time, id: FlowId, close: FlowClose, endpoint: &mut Endpoint) {
        self.change(id, &mut endpoint.outbound, |flow| {
            flow.finish.get_or_insert_with(|| Box::new(close));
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
        let flows = &mut endpoint.outbound;
        let Some(flow) = find(self.connection, &mut self.control, flows, id) else { return };
        let before = flow.queue.backlog();
        flow.queue.with_log(|log| log.handle_acknowledged(now, span));
        self.backlog -= before - flow.queue.backlog();
        if !std::mem::replace(&mut flow.watched, true) {
            self.watched.push(id);
        }
        if flow.kind != FlowKind::Control {
            return self.note_progress(now, id, endpoint);
        }
        // Thousands may be joining at once, and most then leave the control stream idle.
        if self.control_log().end_position() <= JOINING_MESSAGES {
            self.control.queue.with_log(Log::trim);
        }
        while let Some(&(position, flow)) = self.starting.front()
            && position <= self.control_log().confirmed_position()
        {
            self.starting.pop_front();
            self.activate(now, flow, endpoint);
        }
    }

    /// Hands the pieces for a lane to `write`, highest priority first, while it says there is room.
    /// Returns how many of the application's messages it started.
    #[inline]
    pub fn emit(
        &mut self,
        now: Time,
        lane: Lane,
        endpoint: &mut Endpoint,
        mut write: impl FnMut(FlowId, Codec, &Piece, &mut Outbox) -> bool,
    ) -> u64 {
        let (mut has_room, mut sent) = (true, 0);
        while has_room && let Some(id) = self.next_turn(lane) {
            let Endpoint { outbound, ledger, outbox, transit, .. } = endpoint;
            let Some(flow) = find(self.connection, &mut self.control, outbound, id) else {
                continue;
            };
            let (before, codec, kind) = (flow.queue.backlog(), flow.codec, flow.kind);
            if kind == FlowKind::Command {
                self.expired_commands += flow.queue.expire(now, ledger);
            }
            flow.scheduled = (0..TURN_FRAMES).all(|_| {
                !has_room
                    || flow.queue.emit(now, ledger, |piece| {
                        if let Some(arrived) = piece.arrived.filter(|_| kind != FlowKind::Control) {
                            transit.note_sent(arrived, 1);
                            sent += 1;
                        }
                        has_room = write(id, codec, piece, outbox);
                    })
            }) && flow.queue.backlog() > 0;
            if flow.scheduled {
                self.ready[rank(flow)].push_back(id);
                self.ready_count += 1;
            }
            let after = flow.queue.backlog();
            self.backlog -= before - after;
            if after < before && kind != FlowKind::Control {
                self.note_progress(now, id, endpoint);
            }
        }
        sent
    }

    #[inline]
    fn next_turn(&mut self, lane: Lane) -> Option<FlowId> {
        let [urgent, others @ ..] = &mut self.ready;
        if lane == Lane::Urgent {
            return urgent.pop_front().inspect(|_| self.ready_count -= 1);
        }
        self.turns = self.turns.wrapping_add(1);
        let is_shared = self.turns.is_multiple_of(SHARED_TURN);
        let first =
            if is_shared { usize::from(self.turns / SHARED_TURN) % others.len() } else { 0 };
        let (above, rest) = others.split_at_mut(first);
        let id = rest.iter_mut().chain(above).find_map(VecDeque::pop_front)?;
        self.ready_count -= 1;
        Some(id)
    }

    /// Frees idle logs, and tries again those that wait for their rate. True while some are left.
    pub fn sweep(&mut self, now: Time, flows: &mut Table<Outbound>) -> bool {
        for index in 0..self.watched.len() {
            self.change(self.watched[index], flows, |_| {});
        }
        self.watched.retain(|&id| {
            let Some(flow) = find(self.connection, &mut self.control, flows, id) else {
                return false;
            };
            let is_recent = |log: &Log| now.since(log.progress.at) < IDLE_LOG;
            let is_lively =
                flow.kind != FlowKind::Control && flow.queue.log().is_some_and(is_recent);
            flow.watched = flow.queue.backlog() > 0 || is_lively;
            if !is_lively {
                flow.queue.with_log(Log::trim);
            }
            flow.watched
        });
        if self.is_watching() {
            self.ready.iter_mut().for_each(|ready| ready.shrink_to(ready.len().max(8) * 2));
        } else {
            self.ready.iter_mut().for_each(VecDeque::shrink_to_fit);
            self.starting.shrink_to_fit();
            self.watched.shrink_to_fit();
        }
        self.is_watching()
    }

    #[inline]
    pub fn is_watching(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Tells the owner, and sends the FLOW_CLOSE of a finishing flow that has nothing left.
    fn note_progress(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        let Endpoint { outbound: flows, notices, .. } = endpoint;
        let Some(flow) = find(self.connection, &mut self.control, flows, id) else { return };
        note_drops(flow, notices);
        let drained = flow.queue.backlog() == 0;
        let mut notice = (self.connection, id, Notice::Progressed);
        if let Some(mut close) = flow.finish.take_if(|_| drained) {
            close.final_sequence = Some(flow.queue.last_sequence());
            if let Some(report) = flow.queue.drops.take_report(now).filter(|_| flow.reports_drops) {
                self.push_control(now, Control::FlowReport(report).encode(id));
            }
            self.remove(id, flows);
            self.push_control(now, Control::FlowClose(*close).encode(id));
            notice.2 = Notice::Finished;
        }
        if notices.last() != Some(&notice) {
            notices.push(notice);
        }
    }
}

#[inline]
pub fn note_drops(flow: &mut Outbound, notices: &mut Notices) {
    if let Some(due) = flow.poll_report_schedule() {
        notices.push((flow.connection, flow.id, Notice::Dropped(due)));
    }
}

#[inline]
fn find<'a>(
    connection: ConnectionId,
    control: &'a mut Outbound,
    flows: &'a mut Table<Outbound>,
    id: FlowId,
) -> Option<&'a mut Outbound> {
    if id == FlowId::CONTROL {
        return Some(control);
    }
    flows.get_mut(id.channel.slot()).filter(|flow| (flow.id, flow.connection) == (id, connection))
}
