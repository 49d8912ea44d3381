//! A message's way out: into a datagram at once or by way of its flow's queue, then sealed.

use zerocopy::IntoBytes;

use super::flight::SentFrame;
use super::liveness::HeartbeatTimer;
use super::packer::Packer;
use super::scheduler::{Lane, note_drops};
use super::{
    AckRequest, ConnectionState, Endpoint, SWEEP_INTERVAL, Session, Side, faces_hub, receive,
};
use crate::cache::prefetch_value;
use crate::flow::{Body, FlowKind, FlowState, Outbound, Payload, SendQueue, Times};
use crate::net::Outbox;
use crate::time::Time;
use crate::wire::datagram::Ask;
use crate::wire::features::Feature;
use crate::wire::frame::{FlowId, Header, Kind, MAX_BODY_BYTES};
use crate::wire::hello::ConnectionClose;
use crate::wire::signal::{Ack, AckRun, Credit, Heartbeat, HeartbeatReply};

impl Session {
    /// Sends on one of this connection's flows. `origin` is on the local clock.
    #[inline]
    pub fn send(
        &mut self,
        now: Time,
        id: FlowId,
        origin: Time,
        payload: &Payload,
        endpoint: &mut Endpoint,
    ) {
        self.needs_flush = true;
        let bytes: &[u8] = payload;
        if let Some(flow) = endpoint.outbound.get_mut(id.channel.slot())
            && !flow.kind.is_reliable()
            && flow.state == FlowState::Active
            && self.can_pack(now, flow, bytes.len())
            && !flow.queue.ttl.has_expired(origin, now)
            && let Some(sequence) = flow.queue.claim_sequence()
        {
            let header = Header::data(
                id,
                flow.codec,
                sequence,
                self.clock.earliest_hub(origin),
                bytes.len(),
            );
            let lane =
                if flow.kind == FlowKind::Command { &mut self.urgent } else { &mut self.paced };
            lane.push(&mut endpoint.outbox, header, &[], bytes);
            endpoint.ledger.sent += 1;
            return;
        }
        let times = Times { origin, arrived: endpoint.transit.arrived(now) };
        self.scheduler.push(id, times, payload, endpoint);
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

    /// Changes the queue of one of this connection's flows in some other way than by a message.
    pub fn change_queue(
        &mut self,
        id: FlowId,
        endpoint: &mut Endpoint,
        change: impl FnOnce(&mut SendQueue, &mut crate::ledger::Ledger),
    ) {
        self.needs_flush = true;
        self.scheduler.change(id, &mut endpoint.outbound, |flow| {
            change(&mut flow.queue, &mut endpoint.ledger);
            note_drops(flow, &mut endpoint.notices);
        });
    }

    #[inline]
    fn can_pack(&self, now: Time, flow: &Outbound, length: usize) -> bool {
        let has_window = || {
            self.paced.has_room(length) || self.paced.packed_bytes() < self.flight.allowance(now)
        };
        self.is_connected()
            && length <= MAX_BODY_BYTES
            && (flow.kind == FlowKind::Command || (!self.held_back && has_window()))
    }

    /// Runs the timers that are due, and seals whatever may be sent into the endpoint's outbox.
    pub fn flush(&mut self, now: Time, endpoint: &mut Endpoint) {
        self.liveness.handle_timeout(now);
        if now >= self.next_sweep {
            self.sweep(now, endpoint);
        }
        let has_direct_data = !(self.urgent.is_empty() && self.paced.is_empty());
        let probe = self.is_connected() && self.pack_paced(now, endpoint);
        if self.scheduler.is_watching() && self.next_sweep == Time::NEVER {
            self.next_sweep = now + SWEEP_INTERVAL;
        }
        if has_direct_data || self.paced.datagram_index() > 0 {
            self.sealer.get_ready();
        }
        let outbox = &mut endpoint.outbox;
        let has_commands = !self.urgent.is_empty();
        self.pack_signals(now, outbox);
        // Only a hub has a bypass, and a farewell must not overtake the data before it.
        let may_overtake =
            faces_hub(&self.side, &self.route) && self.state() != ConnectionState::Closing;
        let ask = match may_overtake {
            true if has_commands && self.has(Feature::CommandMark) => Ask::Command,
            true => Ask::Bypass,
            false => Ask::Nothing,
        };
        self.urgent.finish(outbox, &self.route, true, |_, datagram, _| {
            self.sealer.seal(self.id, ask, datagram);
        });
        self.paced.finish(outbox, &self.route, false, |index, datagram, is_last| {
            self.flight.record_sent(now, index, datagram.len(), probe && is_last, |ack_wanted| {
                let ask = if ack_wanted { Ask::Ack } else { Ask::Nothing };
                self.sealer.seal(self.id, ask, datagram)
            });
        });
        self.send_challenge(now, outbox);
        self.needs_flush = false;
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
            .min(self.flight.probe_deadline())
            .min(self.credits.deadline())
    }

    fn next_release(&self) -> Time {
        let release = self.flight.congestion.next_release();
        release.filter(|_| !self.flight.is_full()).unwrap_or(Time::NEVER)
    }

    /// Packs credit and queued data. True if the last datagram must ask for an ACK.
    fn pack_paced(&mut self, now: Time, endpoint: &mut Endpoint) -> bool {
        if now >= self.flight.loss_deadline() {
            self.settle(now, endpoint, |flight, report| flight.detect_losses(now, report));
        }
        // Credit ignores the window: it is tiny, and the other direction waits for it.
        for id in self.credits.take_due(now) {
            if let Some(flow) = receive::find(self.id, &mut self.control, &mut endpoint.inbound, id)
            {
                let credit = Credit::new(flow.credit_limit());
                self.paced.signal(&mut endpoint.outbox, Kind::FlowCredit, id, credit.as_bytes());
                self.flight.record_frame(self.paced.datagram_index(), id, SentFrame::Credit);
            }
        }
        if self.scheduler.has_commands() {
            self.pack_queued(now, Lane::Urgent, endpoint);
        }
        if self.scheduler.has_ready() {
            self.pack_queued(now, Lane::Paced, endpoint);
        }
        self.held_back = self.scheduler.has_ready();
        if self.held_back {
            self.flight.congestion.handle_held_back();
        }

        let timed_out = now >= self.flight.probe_deadline();
        if timed_out {
            self.flight.count_probe();
            self.settle(now, endpoint, |flight, report| flight.detect_losses(now, report));
        }
        // The pacer lets go by itself, but only an ACK opens the window.
        let is_blocked = self.held_back && self.next_release() == Time::NEVER;
        if timed_out || (is_blocked && !self.flight.awaits_ack()) {
            self.paced.open(&mut endpoint.outbox);
        }
        timed_out || self.held_back
    }

    fn pack_queued(&mut self, now: Time, lane: Lane, endpoint: &mut Endpoint) {
        let (packer, allowance) = match lane {
            Lane::Urgent => (&mut self.urgent, usize::MAX),
            Lane::Paced => (&mut self.paced, self.flight.allowance(now)),
        };
        if packer.packed_bytes() >= allowance {
            return;
        }
        let sent = self.scheduler.emit(now, lane, endpoint, |id, codec, piece, outbox| {
            let origin = self.clock.earliest_hub(piece.origin);
            let data = |length| Header::data(id, codec, piece.sequence, origin, length);
            let body_bytes = match piece.body {
                Body::Whole(bytes) => {
                    packer.push(outbox, data(bytes.len()), &[], bytes);
                    bytes.len()
                }
                Body::Fragment(fragment, part) => {
                    let header = data(size_of_val(&fragment) + part.len()).fragmented();
                    packer.push(outbox, header, fragment.as_bytes(), part);
                    part.len()
                }
                Body::Skip(skip) => {
                    packer.signal(outbox, Kind::FlowSkip, id, skip.as_bytes());
                    size_of_val(&skip)
                }
            };
            if let Some(span) = piece.span {
                self.flight.record_frame(packer.datagram_index(), id, SentFrame::Data(span));
            }
            // The last datagram is filled, judging by the frame before, rather than sent half empty.
            packer.packed_bytes() < allowance || packer.has_room(body_bytes)
        });
        endpoint.ledger.sent += sent;
        if sent > 0 {
            self.sealer.get_ready();
        }
    }

    /// Heartbeats, ACKs and the like. They share a datagram with data only on a clear link.
    fn pack_signals(&mut self, now: Time, outbox: &mut Outbox) {
        if self.state() == ConnectionState::Closing {
            if let Some(reason) = self.liveness.poll_farewell(now) {
                let json =
                    serde_json::to_vec(&ConnectionClose { reason }).expect("it is a plain struct");
                // What the other end has sent is acknowledged first, so that it is not left in doubt.
                pack_ack(&mut self.urgent, outbox, now, &self.replay, self.last_ack_request);
                self.urgent.signal(outbox, Kind::ConnectionClose, FlowId::CONTROL, &json);
            }
            return;
        }
        // The last heartbeat may have been dropped along with the data that it shared with.
        let is_probe = |timer: &HeartbeatTimer| timer.is_probe_due(now, &self.liveness);
        let shares = self.urgent.is_empty()
            && !self.paced.is_empty()
            && self.flight.congestion.is_clear()
            && !self.side.heartbeat().is_some_and(is_probe);
        let has_company = shares || !self.urgent.is_empty();
        let lane = if shares { &mut self.paced } else { &mut self.urgent };
        let mut push = |kind, body: &[u8]| lane.signal(outbox, kind, FlowId::CONTROL, body);

        let mut has_heartbeat = false;
        if let Side::Client(timer) = &mut self.side
            && (now >= timer.deadline(&self.liveness)
                || ((has_company || self.ack_due) && timer.is_nearly_due(now)))
        {
            timer.handle_sent(now);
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
        if std::mem::take(&mut self.ack_due)
            || (has_heartbeat && self.replay.end() > self.acknowledged_end)
        {
            self.acknowledged_end = self.replay.end();
            pack_ack(lane, outbox, now, &self.replay, self.last_ack_request);
        }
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

fn pack_ack(
    lane: &mut Packer,
    outbox: &mut Outbox,
    now: Time,
    replay: &super::ReplayWindow,
    request: AckRequest,
) {
    let Some(newest) = replay.end().checked_sub(1) else { return };
    let delay_micros =
        u32::try_from(now.since(request.came).as_micros()).unwrap_or(u32::MAX).into();
    let ack = Ack { newest: newest.into(), asked_by: request.counter.into(), delay_micros };
    let runs: smallvec::SmallVec<[AckRun; 64]> = replay.ack_runs().collect();
    let header =
        Header::signal(Kind::Ack, FlowId::CONTROL, size_of_val(&ack) + runs.as_bytes().len());
    lane.push(outbox, header, ack.as_bytes(), runs.as_bytes());
}
