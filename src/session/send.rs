//! A message's way out: into a datagram at once or by way of its flow's queue, then sealed.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::acks::Owed;
use super::flight::{LARGE_BYTES, SentFrame, Tail};
use super::heartbeat::{Activity, HeartbeatTimer};
use super::scheduler::Lane;
use super::{
    ConnectionState, Endpoint, MtuReading, Session, Side, faces_hub, mtu, next_sweep, receive,
};
use crate::cache::prefetch_value;
use crate::flow::{Cursor, FlowKind, FlowState, Link, Logs, Run, SentSpan, Writer};
use crate::ledger::Ledger;
use crate::net::{BASE_DATAGRAM_BYTES, MIN_DATAGRAM_BYTES, Outbox, Route};
use crate::time::Time;
use crate::wire::datagram::Ask;
use crate::wire::features::Feature;
use crate::wire::frame::{FlowId, Header, Kind};
use crate::wire::hello::ConnectionClose;
use crate::wire::signal::{AckRun, Credit, Heartbeat, HeartbeatReply};

/// From here on, a frame of a hundred fragments too often loses both copies of a repair.
const HEAVY_LOSS: f64 = 0.025;
/// How far the prompt control streams may go beyond what congestion control allows.
const CONTROL_OVERDRAFT: u32 = 2 * BASE_DATAGRAM_BYTES as u32;

/// What a connection packs at a time, so that it is still cached when it is sent, and the other end
/// can start on it. It fits four GSO runs.
const FLUSH_BYTES: usize = 240 << 10;
/// A client that has sent data within this marks no ACK as lazy. A network card could join its next
/// data to that ACK, and both would wait.
const QUIET_TIME: Duration = Duration::from_millis(500);

/// Room for a heartbeat and a short ACK.
const SIGNALS_BYTES: usize = 96;

impl Session {
    /// Sends on a flow that has a log of its own.
    #[inline]
    pub fn send(&mut self, now: Time, id: FlowId, run: &Run, endpoint: &mut Endpoint) {
        let flow = endpoint.outbound.get(id.channel.slot());
        debug_assert!(flow.is_some(), "a message for a flow that has gone would be in no count");
        let Some(index) = flow.map(|flow| flow.cursor.own_end()) else { return };
        if !self.send_run(now, id, index, run, endpoint) {
            endpoint
                .outbound
                .get_mut(id.channel.slot())
                .into_iter()
                .for_each(|it| it.cursor.push_at(index, now, run));
            self.handle_growth(now, id, endpoint);
        }
    }

    /// Packs a best-effort run before any log has it, if nothing is ahead of it. False if the flow
    /// still needs some of it, which must then be appended at `index`.
    #[inline]
    pub fn send_run(
        &mut self,
        now: Time,
        id: FlowId,
        index: u64,
        run: &Run,
        endpoint: &mut Endpoint,
    ) -> bool {
        let Endpoint { outbound, ledger, outbox, transit, spans, .. } = endpoint;
        let Some(flow) = outbound.get_mut(id.channel.slot()) else { return true };
        if flow.backlog > 0 || flow.state != FlowState::Active || !self.is_connected() {
            return false;
        }
        let (packer, limit_bytes) = match flow.kind {
            FlowKind::Command => (&mut self.urgent, usize::MAX),
            FlowKind::BestEffort if !self.held_back => {
                (&mut self.paced, self.flight.allowance(now, 0))
            }
            _ => return false,
        };
        self.needs_flush = true;
        let out = &mut Writer {
            now,
            flow: id,
            kind: flow.kind,
            codec: flow.codec,
            link: Link { takes_runs: self.features.has(Feature::Runs), ..Link::UNKNOWN },
            limit_bytes,
            clock: &self.clock,
            packer,
            outbox,
            spans,
            ledger,
            transit,
        };
        flow.cursor.send_run(index, run, out)
    }

    /// The log that a flow reads has grown.
    #[inline]
    pub fn handle_growth(&mut self, now: Time, id: FlowId, endpoint: &mut Endpoint) {
        self.needs_flush = true;
        self.scheduler.handle_growth(now, id, endpoint);
    }

    /// Gives `prefetch` the cache lines of the session that a send reads, which leaves out the
    /// key for opening.
    #[inline]
    pub fn prefetch_sending(&self, prefetch: impl Fn(*const u8)) {
        let start = std::ptr::from_ref(self).cast::<u8>();
        let head = (0..std::mem::offset_of!(Session, opener)).step_by(64);
        let tail = (std::mem::offset_of!(Session, replay) & !63..size_of::<Session>()).step_by(64);
        head.chain(tail).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }

    /// The same for what the session points to.
    #[inline]
    pub fn prefetch_sealing(&self, prefetch: impl Fn(*const u8) + Copy) {
        prefetch_value(self.sealer.expanded_key(), prefetch);
        prefetch_value(self.side.heartbeat(), prefetch);
        self.flight.prefetch(prefetch);
    }

    /// Changes the cursor of one of this connection's flows.
    pub fn change_cursor(
        &mut self,
        now: Time,
        id: FlowId,
        endpoint: &mut Endpoint,
        change: impl FnOnce(&mut Cursor, &Logs, &mut Ledger),
    ) {
        self.needs_flush = true;
        self.scheduler
            .change(now, id, endpoint, |flow, logs, ledger| change(&mut flow.cursor, logs, ledger));
    }

    /// Runs the timers that are due, and seals whatever may be sent into the endpoint's outbox.
    pub fn flush(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.liveness.handle_timeout(now);
        if now >= self.next_sweep {
            self.sweep(now, endpoint);
        }
        let has_direct_data = !(self.urgent.is_empty() && self.paced.is_empty());
        let sent = endpoint.ledger.sent;
        let mut tail =
            if self.is_connected() { self.pack_queued(now, endpoint) } else { Tail::Plain };
        if self.scheduler.is_watching() && self.next_sweep == Time::NEVER {
            self.next_sweep = next_sweep(now);
        }
        // An MTU probe goes only with data. On a slow link, one after another would take all the rate.
        let has_data = self.paced.packed_bytes() > SIGNALS_BYTES;
        let has_filled_one = has_data && (self.paced.datagram_index() > 0 || self.held_back);
        if has_direct_data || has_filled_one || endpoint.ledger.sent > sent {
            self.sealer.get_ready();
        }
        let has_commands = !self.urgent.is_empty();
        let is_lazy = self.pack_signals(now, endpoint);
        let (outbox, limits) = (&mut endpoint.outbox, self.size_limits());
        if (has_filled_one || self.urgent.packed_bytes() > MIN_DATAGRAM_BYTES)
            && self.is_connected()
            && let Some(bytes) = match has_filled_one {
                true => self.flight.mtu.poll_probe(now, limits),
                false => self.flight.mtu.poll_check(now),
            }
        {
            self.paced.start_padded(outbox, bytes);
            tail = Tail::MtuProbe;
        }
        endpoint.packed_bytes += self.urgent.packed_bytes() + self.paced.packed_bytes();
        // Only a hub has a bypass, and a farewell must not overtake the data before it.
        let may_overtake =
            faces_hub(&self.side, &self.route) && self.state() != ConnectionState::Closing;
        let ask = match may_overtake {
            true if has_commands && self.has(Feature::CommandMark) => Ask::Command,
            true if is_lazy && self.has(Feature::Lazy) => Ask::Lazy,
            true => Ask::Bypass,
            false => Ask::Nothing,
        };
        // GRO keeps differently marked datagrams apart, so no command follows one to the lazy socket.
        self.urgent.finish(outbox, &self.route, ask != Ask::Lazy, |_, datagram, _| {
            self.sealer.seal(self.id, ask, datagram);
        });
        self.seal_paced(now, tail, outbox);
        self.send_challenge(now, outbox);
        if self.flight.needs_lazy_ack() {
            let until = self.flight.probe_deadline(&self.route);
            endpoint.lazy_acks_until = endpoint.lazy_acks_until.max(until);
        }
        // Nothing shows the loss of an urgent datagram, so none is larger than almost any path carries.
        let size = self.flight.mtu.bytes(limits);
        self.paced.set_size(size);
        self.urgent.set_size(size.min(BASE_DATAGRAM_BYTES));
        self.needs_flush = false;
    }

    /// Sends the next probe of a search for the path's MTU, and gives what is known so far.
    pub fn measure_mtu(&mut self, now: Time, endpoint: &mut Endpoint) -> Option<MtuReading> {
        let path = self.report()?.path;
        if self.is_connected()
            && !path.is_stream()
            && self.paced.is_empty()
            && let Some(bytes) = self.flight.mtu.poll_measurement(now)
        {
            self.paced.start_padded(&mut endpoint.outbox, bytes);
            self.seal_paced(now, Tail::MtuProbe, &mut endpoint.outbox);
        }
        self.flight.mtu.reading(&path)
    }

    /// When to call [`flush`](Session::flush) next, if nothing else happens.
    pub fn deadline(&self) -> Time {
        let mut deadline =
            self.liveness.deadline().min(self.next_sweep).min(self.challenge_deadline());
        if let Some(timer) = self.side.heartbeat() {
            deadline = deadline.min(timer.deadline(&self.liveness));
        }
        if !self.is_connected() {
            return deadline;
        }
        if self.held_back {
            deadline = deadline.min(self.next_release());
        }
        deadline
            .min(self.flight.loss_deadline())
            .min(self.flight.probe_deadline(&self.route))
            .min(self.credits.deadline())
    }

    #[inline]
    pub(super) fn size_limits(&self) -> mtu::Limits {
        let congestion = &self.flight.congestion;
        let is_udp = matches!(self.route, Route::Udp(path) if !path.is_stream());
        let window_bytes = if is_udp { congestion.safe_burst() } else { 0 };
        mtu::Limits { pace: congestion.pace(), link_rate: congestion.link_rate(), window_bytes }
    }

    #[inline]
    fn may_be_lossy(&self, now: Time) -> bool {
        self.flight.may_be_lossy(now) && !self.route.is_stream()
    }

    #[inline(always)]
    fn seal_paced(&mut self, now: Time, tail: Tail, outbox: &mut Outbox) {
        self.paced.finish(outbox, &self.route, false, |index, datagram, is_last| {
            let tail = if is_last { tail } else { Tail::Plain };
            self.flight.record_sent(now, index, datagram.len(), tail, |ask| {
                self.sealer.seal(self.id, ask, datagram)
            });
        });
    }

    fn next_release(&self) -> Time {
        let release = self.flight.congestion.next_release();
        release.filter(|_| !self.flight.is_full()).unwrap_or(Time::NEVER)
    }

    /// Packs credit, and what waits in the flows' logs.
    fn pack_queued(&mut self, now: Time, endpoint: &mut Endpoint) -> Tail {
        self.flight.congestion.handle_timeout(now);
        if now >= self.flight.loss_deadline() {
            self.settle(now, endpoint, |flight, report| flight.detect_losses(now, report));
        }
        self.pack_credit(now, endpoint);
        if self.scheduler.has_commands() {
            self.pack_lane(now, true, endpoint);
        }
        let is_limited = self.scheduler.has_ready() && self.pack_lane(now, false, endpoint);
        let had_waited = std::mem::replace(&mut self.held_back, self.scheduler.has_ready());
        // The rate grows by the ACKs of what had to wait, so even the last of that asks for one.
        let tests_rate = (self.held_back || had_waited) && is_limited;
        if tests_rate {
            self.flight.congestion.handle_held_back(now);
        }
        // The loss of a message's last fragments must show in time for their repair.
        let ends_in_repairable =
            endpoint.spans.last().is_some_and(|it| it.kind == FlowKind::BestEffort);
        for SentSpan { datagram, flow, kind, span } in endpoint.spans.drain(..) {
            self.flight.record_frame(datagram, flow, SentFrame::Data(kind, span));
        }
        let needs_trailer = ends_in_repairable && !self.held_back && self.may_be_lossy(now);

        let timed_out = now >= self.flight.probe_deadline(&self.route);
        if timed_out {
            self.flight.requests.count_probe();
            self.settle(now, endpoint, |flight, report| flight.detect_losses(now, report));
        }
        // The pacer lets go by itself, but only an ACK opens the window.
        let is_blocked = self.held_back && self.next_release() == Time::NEVER;
        if needs_trailer
            || timed_out
            || (is_blocked && self.paced.is_empty() && !self.flight.requests.awaits_prompt())
        {
            self.paced.start_padded(&mut endpoint.outbox, 0);
        }
        if needs_trailer || timed_out || tests_rate { Tail::AsksForAck } else { Tail::Plain }
    }

    /// Credit ignores the window: it is tiny, and the other direction waits for it.
    #[inline]
    fn pack_credit(&mut self, now: Time, endpoint: &mut Endpoint) {
        while let Some(id) = self.credits.poll_wait() {
            if self.has(Feature::FlowWait) {
                self.paced.signal(&mut endpoint.outbox, Kind::FlowWait, id, &[]);
            }
        }
        self.resume_waiting(now, endpoint);
        for id in self.credits.take_due(now, self.acks.owed() > Owed::Nothing) {
            let flow = receive::find(self.id, &mut self.streams, &mut endpoint.inbound, id);
            if let Some(credit) = flow.and_then(|flow| flow.credit()) {
                credit.told = credit.limit;
                let limit = Credit::new(credit.limit);
                self.paced.signal(&mut endpoint.outbox, Kind::FlowCredit, id, limit.as_bytes());
                self.flight.record_frame(self.paced.datagram_index(), id, SentFrame::Credit);
            }
        }
    }

    /// True if congestion control set the limit, and not the bound on one flush.
    fn pack_lane(&mut self, now: Time, is_urgent: bool, endpoint: &mut Endpoint) -> bool {
        let limit = |overdraft| match is_urgent {
            true => usize::MAX,
            false => self.flight.allowance(now, overdraft).min(FLUSH_BYTES),
        };
        let (limit_bytes, control_limit_bytes) = (limit(0), limit(CONTROL_OVERDRAFT));
        let link = Link {
            is_any_size: self.has(Feature::AnySize),
            takes_runs: self.has(Feature::Runs),
            least_repaired_bytes: if self.may_be_lossy(now) { 0 } else { LARGE_BYTES },
            is_very_lossy: self.flight.congestion.usual_loss() > HEAVY_LOSS
                && !self.route.is_stream(),
            speed: self.flight.congestion.speed(now),
        };
        let packer = if is_urgent { &mut self.urgent } else { &mut self.paced };
        let mut lane =
            Lane { is_urgent, packer, limit_bytes, control_limit_bytes, clock: &self.clock, link };
        self.scheduler.emit(now, &mut lane, endpoint);
        limit_bytes < FLUSH_BYTES
    }

    /// Heartbeats, ACKs and the like. They share a datagram with data only on a clear link. True if
    /// the hub may be late to read all that leaves.
    fn pack_signals(&mut self, now: Time, endpoint: &mut Endpoint) -> bool {
        if self.state() == ConnectionState::Closing {
            if let Some(reason) = self.liveness.poll_farewell(now) {
                let json =
                    serde_json::to_vec(&ConnectionClose { reason }).expect("it is a plain struct");
                // What the other end has sent is acknowledged first, so that it is not left in doubt.
                self.pack_ack(now, false, endpoint);
                self.urgent.signal(
                    &mut endpoint.outbox,
                    Kind::ConnectionClose,
                    FlowId::CONTROL,
                    &json,
                );
            }
            return false;
        }
        // The last heartbeat may have been dropped along with the data that it shared with.
        let is_probe = |timer: &HeartbeatTimer| timer.is_probe_due(now, &self.liveness);
        let shares = self.urgent.is_empty()
            && self.paced.has_room(SIGNALS_BYTES)
            && !self.held_back
            && self.flight.congestion.is_clear()
            && !self.side.heartbeat().is_some_and(is_probe);
        let has_company = shares || !self.urgent.is_empty();
        let has_ack = self.acks.owed() > Owed::Nothing;
        let is_quiet = || now >= self.flight.congestion.last_sent() + QUIET_TIME;
        let mut is_lazy = self.urgent.is_empty()
            && self.paced.is_empty()
            && (!has_ack || (self.acks.owed() == Owed::Lazy && is_quiet()))
            && self.challenge_to_answer.is_none()
            && self.is_connected()
            && matches!(self.route, Route::Udp(_));
        let lane = if shares { &mut self.paced } else { &mut self.urgent };
        let mut push =
            |kind, body: &[u8]| lane.signal(&mut endpoint.outbox, kind, FlowId::CONTROL, body);

        let mut has_heartbeat = false;
        if let Side::Client(timer) = &mut self.side
            && (now >= timer.deadline(&self.liveness)
                || ((has_company || has_ack) && timer.is_nearly_due(now)))
        {
            let activity = Activity {
                datagrams_sent: self.sealer.next_counter(),
                datagrams_received: self.replay.end(),
                last_loss: self.last_loss,
                has_company,
            };
            is_lazy &= timer.handle_sent(now, activity);
            let heartbeat = Heartbeat {
                client_nanos: now.nanos().into(),
                round_trip_micros: (timer.round_trip.as_micros() as u32).into(),
                clock_offset_micros: (self.clock.offset_nanos() / 1000).into(),
            };
            push(Kind::Heartbeat, heartbeat.as_bytes());
            has_heartbeat = true;
        }
        if let Some(client_nanos) = self.heartbeat_to_answer.take() {
            let reply =
                HeartbeatReply { client_nanos: client_nanos.into(), hub_nanos: now.nanos().into() };
            push(Kind::HeartbeatReply, reply.as_bytes());
            has_heartbeat = true;
        }
        if let Some(token) = self.challenge_to_answer.take() {
            push(Kind::PathResponse, &token);
        }
        if has_ack || (has_heartbeat && self.acks.has_news(self.replay.end())) {
            self.pack_ack(now, shares, endpoint);
        }
        is_lazy
    }

    fn pack_ack(&mut self, now: Time, is_with_data: bool, endpoint: &mut Endpoint) {
        let Some(ack) = self.acks.take(now, self.replay.end()) else { return };
        let runs: smallvec::SmallVec<[AckRun; 64]> = self.replay.ack_runs().collect();
        let room = match self.route {
            _ if !self.has(Feature::SocketRoom) => 0,
            Route::Udp(path) if !path.is_stream() => endpoint.socket.room_for(now, &mut self.usage),
            _ => u32::MAX,
        };
        let length = size_of_val(&ack) + runs.as_bytes().len();
        let packer = if is_with_data { &mut self.paced } else { &mut self.urgent };
        packer.start_frame(
            &mut endpoint.outbox,
            Header::signal(Kind::Ack, FlowId::CONTROL, length).with_room(room),
        );
        packer.extend(ack.as_bytes());
        packer.extend(runs.as_bytes());
    }

    fn challenge_deadline(&self) -> Time {
        self.challenge.as_ref().map_or(Time::NEVER, |challenge| challenge.deadline())
    }

    #[inline]
    fn send_challenge(&mut self, now: Time, outbox: &mut Outbox) {
        if now >= self.challenge_deadline()
            && let Some(challenge) = &mut self.challenge
        {
            challenge.handle_sent(now);
            self.urgent.signal(outbox, Kind::PathChallenge, FlowId::CONTROL, &challenge.token);
            self.urgent.finish(outbox, &challenge.route, true, |_, datagram, _| {
                self.sealer.seal(self.id, Ask::Nothing, datagram);
            });
        }
    }
}
