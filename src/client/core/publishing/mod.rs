//! Publications, as the application uses them. One outlives its flows: between connections it
//! holds its messages itself.

mod grants;

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Core, Handle};
use crate::client::{Error, PublishOptions};
use crate::flow::name::Pattern;
use crate::flow::rate::RateWindow;
use crate::flow::{FlowState, Latch, Outbound, Payload, WINDOW_BYTES};
use crate::ledger::DropReason;
use crate::session::Endpoint;
use crate::time::Time;
use crate::wire::control::{Claim, CloseReason, FlowClose, FlowOffer};
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::{FlowId, MAX_MESSAGE_BYTES};
use crate::wire::qos::{Minimum, Qos};

/// A reliable publication pushes back once it holds this much that the hub has not confirmed.
const QUEUE_BYTES: u64 = 2 * WINDOW_BYTES;

pub struct Publication {
    phase: Phase,
    limiter: RateWindow,
    /// The latest grant, or until there is one, what was asked for.
    terms: Qos,
    wants_close: bool,
    /// The last message of a latched flow, to give a hub that has lost it.
    latched: Option<Box<Latch>>,
    details: Box<Details>,
}

struct Details {
    offer: FlowOffer,
    claim: Claim,
    minimum: Minimum,
    changes: Vec<String>,
    subscribed: bool,
    unconfirmed: u64,
    /// The application has let go, so it is forgotten once it has ended.
    released: bool,
}

enum Phase {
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

/// Keeps a new publication from displacing our own earlier one of that name before the last
/// messages of that one have gone.
#[derive(Default)]
pub struct Succession {
    /// Those that want to close and have not ended.
    leaving: BTreeSet<(Arc<str>, Handle)>,
    waiting: BTreeSet<Handle>,
}

/// What publications that have ended leave for the client's close to report.
#[derive(Default)]
pub struct Losses {
    unconfirmed: u64,
    /// What ended the first one that still held reliable messages.
    cause: Option<Error>,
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
    /// Why it ended, if not by the application's own wish.
    pub error: Option<Error>,
}

impl Publication {
    #[inline]
    pub(super) fn outbound<'a>(&'a self, endpoint: &'a Endpoint) -> Option<&'a Outbound> {
        match &self.phase {
            Phase::Parked { held, .. } => Some(held),
            Phase::Open(flow) => endpoint.outbound.get(flow.channel.slot()),
            Phase::Closing(_) | Phase::Ended(_) => None,
        }
    }

    #[inline]
    fn backlog(&self, endpoint: &Endpoint) -> u64 {
        self.outbound(endpoint).map_or(0, Outbound::backlog)
    }

    pub(super) fn unsent(&self, endpoint: &Endpoint) -> u64 {
        self.outbound(endpoint).map_or(0, Outbound::unsent_messages)
    }

    pub(super) fn name(&self) -> &Arc<str> {
        &self.details.offer.name
    }

    fn error(&self) -> Option<Error> {
        match &self.phase {
            Phase::Ended(error) => error.as_deref().cloned(),
            _ => None,
        }
    }

    fn parked_flow(&self) -> Box<Outbound> {
        Box::new(Outbound::new(
            FlowId::CONTROL,
            ConnectionId(0),
            self.details.offer.codec,
            &self.terms,
        ))
    }
}

impl Core {
    /// Asks for a flow. Messages may be published at once, and wait for the grant.
    pub fn advertise(
        &mut self,
        now: Time,
        name: &str,
        options: PublishOptions,
    ) -> Result<Handle, Error> {
        let name = Pattern::resolve(name, self.name())
            .and_then(Pattern::into_name)
            .map_err(Error::invalid)?;
        let PublishOptions { qos, codec, schema, take, originals, minimum } = options;
        qos.check()
            .and(minimum.check())
            .and(schema.iter().try_for_each(|schema| schema.check()))
            .map_err(Error::invalid)?;
        let handle = self.new_handle()?;
        let offer = FlowOffer {
            name,
            qos,
            codec,
            schema: schema.map(Arc::new),
            publisher: None,
            generation: 0,
            may_lag: false,
            originals,
            reports_drops: true,
        };
        let claim = if take { Claim::Take } else { Claim::Normal };
        let mut publication = Publication {
            phase: Phase::Ended(None),
            limiter: RateWindow::new(qos.max_rate_hz, qos.burst),
            terms: qos.max_message_bytes(qos.max_message_bytes.min(MAX_MESSAGE_BYTES as u32)),
            wants_close: false,
            latched: qos.latched.then(Box::default),
            details: Box::new(Details {
                offer,
                claim,
                minimum,
                changes: Vec::new(),
                subscribed: false,
                unconfirmed: 0,
                released: false,
            }),
        };
        publication.phase = Phase::Parked { held: publication.parked_flow(), asked: false };
        self.publications.insert(handle, publication);
        self.ask(now, handle);
        Ok(handle)
    }

    /// Never waits. A best-effort message over the granted rate is dropped and counted; a
    /// reliable one that cannot be taken yet gives [`Error::Full`].
    #[inline]
    pub fn publish(&mut self, now: Time, handle: Handle, bytes: &[u8]) -> Result<(), Error> {
        self.publish_since(now, handle, now, bytes)
    }

    /// For a publish call that began at `origin` and has had to wait: its TTL counts from then.
    #[inline]
    pub fn publish_since(
        &mut self,
        now: Time,
        handle: Handle,
        origin: Time,
        bytes: &[u8],
    ) -> Result<(), Error> {
        let Some(publication) = self.publications.get_mut(&handle) else {
            return Err(Error::Closed);
        };
        if publication.wants_close || matches!(publication.phase, Phase::Ended(_)) {
            return Err(publication.error().unwrap_or(Error::Closed));
        }
        let limit = publication.terms.max_message_bytes as usize;
        if bytes.len() > limit {
            return Err(Error::TooLarge { bytes: bytes.len(), limit });
        }
        let is_reliable = publication.terms.is_reliable();
        if is_reliable && publication.backlog(&self.endpoint) >= QUEUE_BYTES {
            if let Phase::Parked { held, .. } = &mut publication.phase {
                held.expire_unsent(now, &mut self.endpoint.ledger);
            }
            if publication.backlog(&self.endpoint) >= QUEUE_BYTES {
                return Err(Error::Full);
            }
        }
        let is_in_rate = publication.limiter.admit(now);
        if is_reliable && !is_in_rate {
            return Err(Error::Full);
        }
        self.endpoint.ledger.published += 1;
        if !is_in_rate {
            let count = |flow: &mut Outbound, ledger: &mut _| {
                flow.drops.count(ledger, DropReason::RateLimited, 1);
            };
            match (&mut publication.phase, &mut self.session) {
                (Phase::Open(flow), Some(session)) => {
                    session.change_outbound(*flow, &mut self.endpoint, count)
                }
                (Phase::Parked { held, .. }, _) => count(held, &mut self.endpoint.ledger),
                _ => unreachable!("a publication is parked before its session goes"),
            }
            return Ok(());
        }
        let payload = &Payload::Borrowed(bytes);
        if let Some(latched) = &mut publication.latched {
            latched.set(origin, payload);
        }
        match (&mut publication.phase, &mut self.session) {
            (Phase::Open(flow), Some(session)) => {
                session.send(now, *flow, origin, payload, &mut self.endpoint)
            }
            (Phase::Parked { held, .. }, _) => {
                held.push(now, origin, payload, false, &mut self.endpoint.ledger)
            }
            _ => unreachable!("a publication is parked before its session goes"),
        }
        Ok(())
    }

    /// After [`Error::Full`]: when to try again if the handle has not changed by then.
    pub fn retry_at(&self, now: Time, handle: Handle) -> Time {
        let Some(publication) = self.publications.get(&handle) else { return now };
        let next_expiry = publication.terms.ttl.map_or(Time::NEVER, |ttl| now + ttl / 2);
        Some(publication.limiter.next_admission()).filter(|&turn| turn > now).unwrap_or(next_expiry)
    }

    /// Whether all that was published has been sent and, if reliable, confirmed by the hub.
    pub fn is_flushed(&mut self, handle: Handle) -> Result<bool, Error> {
        let publication = self.publications.get_mut(&handle).ok_or(Error::Closed)?;
        if let Some(error) = publication.error() {
            return Err(error);
        }
        if publication.backlog(&self.endpoint) > 0 {
            return self.standby(handle).map_or(Ok(false), |refusal| Err(refusal.clone().into()));
        }
        match std::mem::take(&mut publication.details.unconfirmed) {
            0 => Ok(true),
            messages => Err(Error::Unconfirmed { messages }),
        }
    }

    pub fn publication(&self, handle: Handle) -> Option<PublicationStatus> {
        let publication = self.publications.get(&handle)?;
        let error = publication.error();
        let state = match (&publication.phase, &error) {
            (Phase::Parked { .. } | Phase::Open(_), _) => {
                publication.outbound(&self.endpoint)?.state
            }
            (Phase::Closing(_), _) => FlowState::Closing,
            (_, Some(Error::FlowClosed { close, .. }))
                if close.reason == CloseReason::FlowExpired && !publication.wants_close =>
            {
                FlowState::Expired
            }
            (Phase::Ended(_), _) => FlowState::Closed,
        };
        Some(PublicationStatus {
            state: state.given(self.is_connected()),
            grant: matches!(publication.phase, Phase::Open(_)).then_some(publication.terms),
            changes: publication.details.changes.clone(),
            subscribed: publication.details.subscribed,
            error,
        })
    }

    /// Closes the flow after all that was published has gone.
    pub fn close_publication(&mut self, now: Time, handle: Handle) {
        let Some(publication) = self.publications.get_mut(&handle) else { return };
        let is_news = !std::mem::replace(&mut publication.wants_close, true);
        if is_news && !matches!(publication.phase, Phase::Ended(_)) {
            self.succession.leaving.insert((publication.details.offer.name.clone(), handle));
        }
        match (&publication.phase, &mut self.session) {
            (Phase::Open(flow), Some(session)) => {
                session.finish(
                    now,
                    *flow,
                    FlowClose::new(CloseReason::PublisherStopped),
                    &mut self.endpoint,
                );
                self.handle_notices(now);
            }
            (Phase::Parked { held, asked: false }, _) if held.backlog() == 0 => {
                self.end_publication(handle, None)
            }
            _ => self.close_if_on_standby(now, handle),
        }
    }

    /// Closes it, and forgets it once it has ended.
    pub fn release_publication(&mut self, now: Time, handle: Handle) {
        self.close_publication(now, handle);
        let Some(publication) = self.publications.get_mut(&handle) else { return };
        publication.details.released = true;
        if matches!(publication.phase, Phase::Ended(_)) {
            self.forget_publication(handle);
        }
    }

    fn forget_publication(&mut self, handle: Handle) {
        let forgotten = self.publications.remove(&handle);
        self.losses.unconfirmed += forgotten.map_or(0, |found| found.details.unconfirmed);
        self.changes.remove(&handle);
    }

    /// An error, once, if a reliable message may not have reached the hub.
    pub fn take_losses(&mut self) -> Result<(), Error> {
        let Losses { unconfirmed, cause } = std::mem::take(&mut self.losses);
        let live = self.publications.values_mut().map(|found| &mut found.details.unconfirmed);
        let messages = unconfirmed + live.map(std::mem::take).sum::<u64>();
        cause.or((messages > 0).then_some(Error::Unconfirmed { messages })).map_or(Ok(()), Err)
    }

    /// Whether a reliable publication has anything that the hub has not confirmed.
    pub fn holds_reliable_messages(&self) -> bool {
        let mut reliable = self.publications.values().filter(|found| found.terms.is_reliable());
        reliable.any(|publication| publication.backlog(&self.endpoint) > 0)
    }

    /// Closes them all. True once none is left to finish.
    pub fn close_publications(&mut self, now: Time) -> bool {
        self.each_publication(|core, handle| core.close_publication(now, handle));
        let have_ended = self.publications.values().all(|it| matches!(it.phase, Phase::Ended(_)));
        if let Some(session) = self.session.as_mut().filter(|_| have_ended) {
            self.reports.send_last(now, session, &self.endpoint);
        }
        have_ended
    }
}
