//! One publication. It outlives its flows: between connections it holds its messages itself.

use std::sync::Arc;

use super::handover::Handover;
use super::receipts::Receipts;
use crate::client::core::connection::{Connection, Handle};
use crate::client::core::held_back::Demand;
use crate::client::error::Error;
use crate::client::types::PublishOptions;
use crate::flow::rate::RateWindow;
use crate::flow::{
    BEST_EFFORT_BYTES, Cursor, FlowState, Latch, Logs, Outbound, Payload, Run, WINDOW_BYTES,
};
use crate::ledger::{DropReason, Ledger};
use crate::net::JUMBO_DATAGRAM_BYTES;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{
    Audience, Claim, CloseReason, Control, Empty, FlowClose, FlowOffer, PublishRequest, Refusal,
    RefusalCode,
};
use crate::wire::datagram::ConnectionId;
use crate::wire::features::Feature;
use crate::wire::frame::{Codec, FlowId, MAX_MESSAGE_BYTES};
use crate::wire::packed::{self, LENGTH_BYTES};
use crate::wire::qos::{Class, Minimum, Qos};

/// A reliable publication pushes back once it holds this much that the hub has not confirmed,
/// unless most of that is on its way.
const QUEUE_BYTES: u64 = 2 * WINDOW_BYTES;

pub struct Publication {
    pub(super) phase: Phase,
    limiter: RateWindow,
    /// The latest grant, or until there is one, what was asked for.
    terms: Qos,
    pub(super) wants_close: bool,
    sending: Sending,
    /// That of its last reliable message.
    position: u64,
    /// The last messages of a latched flow, to give a hub that has lost them.
    latched: Option<Box<Latch>>,
    pub(super) details: Box<Details>,
}

/// How much of an open flow goes to the hub.
#[derive(Clone, Copy, PartialEq)]
enum Sending {
    Everything,
    OnDemand,
    /// It closes once the hub has said whether anyone wants what is held back.
    Checking,
}

/// What a publish call does not read.
pub(super) struct Details {
    pub offer: FlowOffer,
    claim: Claim,
    minimum: Minimum,
    pub changes: Vec<String>,
    pub subscribed: bool,
    pub unconfirmed: u64,
    handover: Handover,
    pub receipts: Receipts,
    /// The application has let go, so it is forgotten once it has ended.
    pub released: bool,
}

pub(super) enum Phase {
    /// No flow yet, or no longer. `asked` says that this connection has had the request.
    Parked {
        held: Box<Outbound>,
        asked: bool,
    },
    Open(FlowId),
    /// Until the control stream is confirmed up to this position.
    Closing(u64),
    Ended(Option<Box<Error>>),
}

/// Where a publication stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PublicationStatus {
    pub state: FlowState,
    /// The hub's grant, while there is one.
    pub grant: Option<Qos>,
    /// What the hub reduced, and why.
    pub changes: Vec<String>,
    /// Whether anyone is subscribed, as far as the hub has said.
    pub subscribed: bool,
    /// How many subscribers of a reliable flow are out of reach. The hub keeps its messages for them.
    pub away: u32,
    /// Why it ended, if not by the application's own wish.
    pub error: Option<Error>,
}

impl Publication {
    /// `first` is the position of its first message.
    pub fn new(
        name: Arc<str>,
        (stream, first): (u64, u64),
        options: PublishOptions,
    ) -> Result<Publication, Error> {
        let PublishOptions { qos, codec, schema, take, originals, minimum, .. } = options;
        let schema_check = schema.iter().try_for_each(|schema| schema.check());
        qos.check().and(minimum.check()).and(schema_check).map_err(Error::invalid)?;
        let schema = schema.map(Arc::new);
        let details = Details {
            offer: FlowOffer { schema, originals, ..FlowOffer::new(name, qos, codec) },
            claim: if take { Claim::Take } else { Claim::Normal },
            minimum,
            changes: Vec::new(),
            subscribed: false,
            unconfirmed: 0,
            handover: Handover::new(stream),
            receipts: Receipts::default(),
            released: false,
        };
        let mut held = parked(&qos);
        held.cursor.start_at(first);
        Ok(Publication {
            phase: Phase::Parked { held, asked: false },
            limiter: RateWindow::new(qos.max_rate_hz, qos.burst),
            terms: qos.max_message_bytes(qos.max_message_bytes.min(MAX_MESSAGE_BYTES as u32)),
            wants_close: false,
            sending: Sending::Everything,
            position: first - 1,
            latched: Latch::new(&qos),
            details: Box::new(details),
        })
    }

    #[inline]
    pub fn check_length(&self, message: &[u8]) -> Result<(), Error> {
        let (bytes, limit) = (message.len(), self.terms.max_message_bytes as usize);
        if bytes > limit { Err(Error::TooLarge { bytes, limit }) } else { Ok(()) }
    }

    /// Small messages are published a run at a time, unless each needs a decision of its own.
    pub fn publish_many<'a>(
        &mut self,
        now: Time,
        origin: Time,
        messages: impl Iterator<Item = &'a [u8]>,
        connection: &mut Connection,
    ) -> Result<usize, Error> {
        let may_pack = self.limiter.is_unlimited() && self.sending == Sending::Everything;
        let run_bytes = if may_pack { JUMBO_DATAGRAM_BYTES } else { 0 };
        let longest = self.terms.max_message_bytes as usize;
        let mut packed = std::mem::take(&mut connection.packed);
        let (mut messages, mut published, mut outcome) = (messages.peekable(), 0, Ok(()));
        while let (Ok(()), Some(&first)) = (&outcome, messages.peek()) {
            let mut count = 0;
            packed.clear();
            // Copying a message twice pays only if others share the run.
            while let Some(message) = messages.next_if(|it| {
                it.len() <= longest.min(run_bytes / 4)
                    && packed.len() + LENGTH_BYTES + it.len() <= run_bytes
            }) {
                packed::push(&mut packed, message);
                count += 1;
            }
            let run = match count {
                0 => Run::of_one(origin, Payload::Borrowed(messages.next().unwrap_or(first))),
                _ => Run::of_packed(origin, &packed, count),
            };
            outcome = self.check_length(first).and_then(|()| self.publish(now, &run, connection));
            published += if outcome.is_ok() { run.head.count as usize } else { 0 };
        }
        connection.packed = packed;
        if published > 0 { Ok(published) } else { outcome.map(|()| 0) }
    }

    /// Never waits. A best-effort message over the granted rate is dropped and counted; a
    /// reliable one that cannot be taken yet gives [`Error::Full`].
    #[inline]
    pub fn publish(
        &mut self,
        now: Time,
        run: &Run,
        Connection { session, endpoint, held_back, .. }: &mut Connection,
    ) -> Result<(), Error> {
        self.check_open()?;
        let is_reliable = self.terms.is_reliable();
        if is_reliable && self.is_full(endpoint) {
            if let Phase::Parked { held, .. } = &mut self.phase {
                held.cursor.expire(now, &endpoint.logs, &mut endpoint.ledger);
                held.backlog = held.cursor.settle(&endpoint.logs);
            }
            if self.is_full(endpoint) {
                return Err(Error::Full);
            }
        }
        let is_in_rate = self.limiter.admit(now);
        if is_reliable && !is_in_rate {
            return Err(Error::Full);
        }
        endpoint.ledger.published += u64::from(run.head.count);
        self.position += u64::from(run.head.count);
        if let Some(latched) = self.latched.as_mut().filter(|_| is_in_rate) {
            latched.keep(run, |_| true);
        }
        let count_drop = |cursor: &mut Cursor, _: &Logs, ledger: &mut Ledger| {
            cursor.drops_mut().count(ledger, DropReason::RateLimited, 1);
        };
        match (&mut self.phase, session) {
            (Phase::Open(flow), Some(session)) if is_in_rate => {
                if self.sending == Sending::Everything
                    || held_back.admit(*flow, run.head.origin, &run.bytes, &mut endpoint.ledger)
                {
                    session.send(now, *flow, run, endpoint)
                }
            }
            (Phase::Open(flow), Some(session)) => {
                session.change_cursor(now, *flow, endpoint, count_drop)
            }
            (Phase::Parked { held, .. }, _) if is_in_rate => {
                let (logs, ledger) = (&endpoint.logs, &mut endpoint.ledger);
                held.cursor.push(now, run);
                if !is_reliable {
                    held.cursor.expire(now, logs, ledger);
                    held.cursor.shed(logs, BEST_EFFORT_BYTES, ledger);
                }
                held.backlog = held.cursor.settle(logs);
            }
            (Phase::Parked { held, .. }, _) => {
                count_drop(&mut held.cursor, &endpoint.logs, &mut endpoint.ledger)
            }
            _ => unreachable!("a publication is parked before its session goes"),
        }
        Ok(())
    }

    /// Accounts for messages that the application dropped in place of publishing them.
    pub fn count_dropped(
        &mut self,
        now: Time,
        reason: DropReason,
        count: u64,
        to: &mut Connection,
    ) {
        let add = |cursor: &mut Cursor, _: &Logs, ledger: &mut Ledger| {
            ledger.published += count;
            cursor.drops_mut().count(ledger, reason, count);
        };
        let Connection { session, endpoint, .. } = to;
        match (&mut self.phase, session) {
            (Phase::Open(flow), Some(session)) => session.change_cursor(now, *flow, endpoint, add),
            (Phase::Parked { held, .. }, _) => {
                add(&mut held.cursor, &endpoint.logs, &mut endpoint.ledger)
            }
            _ => {}
        }
    }

    /// After [`Error::Full`]: when to try again if the handle has not changed by then.
    pub fn retry_at(&self, now: Time) -> Time {
        let next_expiry = self.terms.ttl.map_or(Time::NEVER, |ttl| now + ttl / 2);
        Some(self.limiter.next_admission()).filter(|&turn| turn > now).unwrap_or(next_expiry)
    }

    /// Whether all that was published has been sent and, if reliable, confirmed by the hub.
    pub fn is_flushed(
        &mut self,
        now: Time,
        handle: Handle,
        connection: &mut Connection,
    ) -> Result<bool, Error> {
        self.error().map_or(Ok(()), Err)?;
        if self.backlog(&connection.endpoint) > 0 {
            connection.session.iter_mut().for_each(|session| session.hurry_acks(now));
            let standby = connection.unanswered.standby(handle);
            return standby.map_or(Ok(false), |refusal| Err(refusal.clone().into()));
        }
        match std::mem::take(&mut self.details.unconfirmed) {
            0 => Ok(true),
            messages => Err(Error::Unconfirmed { messages }),
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The first position that the hub has not confirmed.
    pub fn unconfirmed_from(&self, endpoint: &Endpoint) -> Result<u64, Error> {
        self.error().map_or(Ok(()), Err)?;
        Ok(self.queue(endpoint).map_or(self.position + 1, |flow| flow.cursor.unconfirmed_from()))
    }

    /// An error if it takes no more messages.
    #[inline]
    pub fn check_open(&self) -> Result<(), Error> {
        match self.wants_close || self.has_ended() {
            true => Err(self.error().unwrap_or(Error::Closed)),
            false => Ok(()),
        }
    }

    /// Whether every subscriber has taken all through `position`. It asks the hub if it has not yet.
    pub fn is_delivered(
        &mut self,
        now: Time,
        position: u64,
        connection: &mut Connection,
    ) -> Result<bool, Error> {
        self.error().map_or(Ok(()), Err)?;
        let receipts = &mut self.details.receipts;
        match self.phase {
            Phase::Parked { .. } => {}
            Phase::Open(_) if !self.terms.is_reliable() => {
                return Err(Error::invalid("only a reliable flow can tell what is delivered"));
            }
            Phase::Open(_) if !connection.has(Feature::Sessions) => {
                return Err(Error::invalid("the hub cannot tell what is delivered; upgrade it"));
            }
            Phase::Open(flow) if !self.wants_close => {
                let request = receipts.ask(position).map(Control::ReceiptRequest);
                request.iter().for_each(|request| connection.send(now, flow, request));
            }
            _ => return Err(Error::Closed),
        }
        receipts.check(position)
    }

    pub fn status(&self, connection: &Connection) -> Option<PublicationStatus> {
        let error = self.error();
        let state = match (&self.phase, &error) {
            (Phase::Parked { .. }, _) => FlowState::Negotiating,
            (Phase::Open(_), _) if self.sending == Sending::Checking => FlowState::Closing,
            (Phase::Open(_), _) => self.outbound(&connection.endpoint)?.state,
            (Phase::Closing(_), _) => FlowState::Closing,
            (_, Some(Error::FlowClosed { close, .. }))
                if close.reason == CloseReason::FlowExpired && !self.wants_close =>
            {
                FlowState::Expired
            }
            (Phase::Ended(_), _) => FlowState::Closed,
        };
        Some(PublicationStatus {
            state: state.given(connection.is_connected()),
            grant: matches!(self.phase, Phase::Open(_)).then_some(self.terms),
            changes: self.details.changes.clone(),
            subscribed: self.details.subscribed,
            away: self.details.receipts.away(),
            error,
        })
    }

    #[inline]
    pub fn outbound<'a>(&self, endpoint: &'a Endpoint) -> Option<&'a Outbound> {
        let Phase::Open(flow) = self.phase else { return None };
        endpoint.outbound.get(flow.channel.slot())
    }

    #[inline]
    pub(super) fn queue<'a>(&'a self, endpoint: &'a Endpoint) -> Option<&'a Outbound> {
        match &self.phase {
            Phase::Parked { held, .. } => Some(held),
            _ => self.outbound(endpoint),
        }
    }

    pub(super) fn name(&self) -> &Arc<str> {
        &self.details.offer.name
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// Whether it has had a flow, and has no flow and no message now.
    pub(super) fn is_empty_after_cut(&self) -> bool {
        self.details.claim == Claim::Restore
            && matches!(&self.phase, Phase::Parked { held, .. } if held.backlog == 0)
    }

    /// Whether it can end without another flow. Subscribers of a reliable flow that was cut off
    /// wait to hear where it ended. A latched one would replace what another has published since.
    pub(super) fn has_nothing_to_say(&self) -> bool {
        let is_awaited =
            self.terms.is_reliable() && !self.terms.latched && self.is_empty_after_cut();
        !is_awaited && matches!(&self.phase, Phase::Parked { held, .. } if held.backlog == 0)
    }

    /// The request for a flow, if this connection has not had it yet.
    pub(super) fn take_request(&mut self, now: Time, handle: Handle) -> Option<PublishRequest> {
        let Phase::Parked { asked: asked @ false, held } = &mut self.phase else { return None };
        *asked = true;
        let Details { offer, claim, minimum, handover, .. } = &mut *self.details;
        let start = handover.start(now, &held.cursor, self.latched.as_deref(), &self.terms);
        let flow = FlowOffer { start: Some(start), ..offer.clone() };
        let minimum = Some(*minimum).filter(|it| *it != Minimum::default());
        let request = PublishRequest { request: handle, flow, claim: *claim, minimum };
        // A take is meant for whoever holds the name now, so it is never repeated.
        if *claim == Claim::Take {
            *claim = Claim::Normal;
        }
        Some(request)
    }

    /// A hub of an earlier release does not check the minimum.
    pub(super) fn check_grant(&self, grant: Option<Qos>) -> Result<Qos, Refusal> {
        let unusable = || Refusal::new(RefusalCode::Invalid, "the hub's grant is not usable");
        let grant = grant.filter(|grant| grant.check().is_ok()).ok_or_else(unusable)?;
        let admitted = self.details.minimum.admit(self.name(), &grant);
        admitted.map(|()| grant).map_err(|why| Refusal::new(RefusalCode::QosNotAcceptable, why))
    }

    /// Moves what it holds into the flow that the hub has granted.
    pub(super) fn open(&mut self, now: Time, id: FlowId, grant: Qos, connection: &mut Connection) {
        let Connection { session, endpoint, reports, .. } = connection;
        let (Phase::Parked { held, .. }, Some(session)) = (&mut self.phase, session) else {
            return;
        };
        let mut flow = Outbound::new(id, session.id(), self.details.offer.codec, &grant);
        flow.reports_drops = reports.is_wanted;
        if grant.class == Class::Stored {
            flow.cursor.keep_until_confirmed();
        }
        let ledger = &mut endpoint.ledger;
        let held = std::mem::replace(&mut held.cursor, Cursor::new(&grant));
        let (new, has_positions) = ((&mut flow.cursor, &grant), session.has(Feature::Sessions));
        self.details.unconfirmed +=
            self.details.handover.open(now, held, new, has_positions, ledger);
        if !self.terms.is_reliable() {
            self.details.receipts = Receipts::default();
            self.position =
                flow.cursor.position_of(0) + flow.cursor.unsent_messages(&endpoint.logs);
        }
        if (grant.max_rate_hz, grant.burst) != (self.terms.max_rate_hz, self.terms.burst) {
            self.limiter = RateWindow::new(grant.max_rate_hz, grant.burst);
        }
        (self.phase, self.terms, self.details.claim) = (Phase::Open(id), grant, Claim::Restore);
        session.add_outbound(now, flow, endpoint);
        session.acknowledge_publish(now, id);
    }

    /// Sends as much as the audience wants from now on, and what it wants of the kept messages.
    pub(super) fn set_audience(
        &mut self,
        now: Time,
        audience: Audience,
        connection: &mut Connection,
    ) {
        self.details.subscribed = audience.subscribed;
        let Connection { session, endpoint, held_back, .. } = connection;
        let (&Phase::Open(flow), Some(session)) = (&self.phase, session) else { return };
        let demand = Demand::from(audience);
        let may_hold_back =
            session.has(Feature::Demand) && self.terms.follows_demand() && !self.wants_close;
        self.sending = match (self.sending, demand) {
            (Sending::Everything, _) if !may_hold_back => return,
            (Sending::Everything, Demand::Everything) => return,
            (Sending::Checking, _) => Sending::Checking,
            (_, Demand::Everything) => Sending::Everything,
            _ => Sending::OnDemand,
        };
        // In doubt, a message counts as published after the change.
        let latest = session.clock().latest_hub(now);
        let since = now - latest.since(audience.since_us.map_or(latest, Time::from_micros));
        let wanted =
            held_back.set_demand(flow, self.terms.ttl, demand, since, &mut endpoint.ledger);
        for (origin, bytes) in wanted {
            session.send(now, flow, &Run::of_one(origin, Payload::Shared(bytes)), endpoint);
        }
    }

    /// Closes its flow after all that is wanted has gone. Word of a subscriber may be on its way,
    /// so with messages held back it first asks the hub.
    pub(super) fn finish(&mut self, now: Time, flow: FlowId, connection: &mut Connection) {
        if connection.held_back.keeps_any(flow) {
            if std::mem::replace(&mut self.sending, Sending::Checking) != Sending::Checking {
                connection.send(now, flow, &Control::AudienceCheck(Empty {}));
            }
        } else if let Some(session) = &mut connection.session {
            connection.held_back.remove(flow, &mut connection.endpoint.ledger);
            self.sending = Sending::Everything;
            let close = FlowClose::new(CloseReason::PublisherStopped);
            session.finish(now, flow, close, &mut connection.endpoint);
        }
    }

    /// Takes back what its flow has not delivered, and is ready to ask for another.
    pub(super) fn park(
        &mut self,
        now: Time,
        received_through: Option<u64>,
        connection: &mut Connection,
    ) {
        match (&mut self.phase, &mut connection.session) {
            (Phase::Parked { asked, .. }, _) => *asked = false,
            (Phase::Closing(_), _) => {
                let mut held = parked(&self.terms);
                held.cursor.start_at(self.position + 1);
                self.phase = Phase::Parked { held, asked: false };
            }
            (Phase::Open(id), Some(session)) => {
                connection.held_back.remove(*id, &mut connection.endpoint.ledger);
                self.sending = Sending::Everything;
                let mut held = parked(&self.terms);
                let flow = session.remove_outbound(now, *id, &mut connection.endpoint);
                debug_assert!(flow.is_some(), "a publication hears at once that its flow has gone");
                let ledger = &mut connection.endpoint.ledger;
                if let Some(Outbound { cursor, .. }) = flow {
                    let flow = (cursor, received_through);
                    self.details.handover.park(now, flow, &mut held.cursor, ledger);
                }
                self.details.receipts.handle_flow_end(self.position);
                held.backlog = held.cursor.settle(&connection.endpoint.logs);
                (self.phase, self.details.subscribed) =
                    (Phase::Parked { held, asked: false }, false);
            }
            _ => {}
        }
    }

    /// True if it still held reliable messages.
    pub(super) fn end(&mut self, error: Option<Error>, endpoint: &mut Endpoint) -> bool {
        self.latched = None;
        let phase = std::mem::replace(&mut self.phase, Phase::Ended(error.map(Box::new)));
        let Phase::Parked { held, .. } = phase else { return false };
        let has_lost = self.terms.is_reliable() && held.cursor.unsent_messages(&endpoint.logs) > 0;
        held.cursor.close(&endpoint.logs, &mut endpoint.ledger);
        has_lost
    }

    #[inline]
    fn backlog(&self, endpoint: &Endpoint) -> u64 {
        self.queue(endpoint).map_or(0, |flow| flow.backlog)
    }

    #[inline]
    fn is_full(&self, endpoint: &Endpoint) -> bool {
        self.queue(endpoint).is_some_and(|flow| {
            flow.backlog >= QUEUE_BYTES && flow.cursor.unsent(&endpoint.logs) >= QUEUE_BYTES / 2
        })
    }

    fn error(&self) -> Option<Error> {
        let Phase::Ended(error) = &self.phase else { return None };
        error.as_deref().cloned()
    }
}

/// A flow that belongs to no connection.
fn parked(terms: &Qos) -> Box<Outbound> {
    Box::new(Outbound::new(FlowId::CONTROL, ConnectionId::NONE, Codec::Binary, terms))
}
