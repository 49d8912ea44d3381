//! A flow on a shard that has subscribers: one log, in which each subscriber has a cursor.

use std::time::Duration;

use smallvec::SmallVec;

use super::context::Context;
use super::pacing::{Lag, Pace, Report};
use crate::flow::{FlowKind, Log, MOST_WINDOW_BYTES, Run, WINDOW_BYTES};
use crate::hub::lateness::Lateness;
use crate::hub::message::Attachment;
use crate::time::Time;
use crate::wire::control::FlowWarning;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;
use crate::wire::qos::MAX_KEEP_LAST;

/// No publisher that keeps to its credit gets further ahead. The hub's own flows have none.
const MOST_UNSENT_BYTES: u64 = 2 * MOST_WINDOW_BYTES;

pub struct Relay {
    /// The source's. Its channel is where the relay stands in the tables.
    pub epoch: u16,
    /// Whether it is in the list of those to update.
    pub is_listed: bool,
    /// Whether the log holds anything, and so must be given everything.
    is_logging: bool,
    has_grown: bool,
    pub log: u32,
    /// The index of the next message.
    end: u64,
    /// How much of a reliable flow has come. Until some has, there is nothing to report.
    pub position: u64,
    pub subscribers: SmallVec<[Subscriber; 1]>,
}

pub struct Subscriber {
    pub flow: FlowId,
    pub connection: ConnectionId,
    watch: Option<Box<Watch>>,
}

/// What is watched of a subscriber, which depends on the kind of flow.
enum Watch {
    Reliable(Lag),
    Commands(Lateness),
}

/// Subscribers' flows whose commands keep arriving too late.
pub type SlowPaths = Vec<(FlowId, FlowWarning)>;

impl Subscriber {
    /// It `reports` if it says when it has dropped commands.
    pub fn new(attachment: &Attachment, reports: bool) -> Subscriber {
        let Attachment { flow, subscriber, ref grant, is_observer, .. } = *attachment;
        let watch = match FlowKind::of(grant) {
            FlowKind::Command => grant.ttl.map(|ttl| Watch::Commands(Lateness::new(ttl, reports))),
            FlowKind::Reliable => Some(Watch::Reliable(Lag::new(is_observer, grant.max_rate_hz))),
            _ => None,
        };
        Subscriber { flow, connection: subscriber.id, watch: watch.map(Box::new) }
    }

    #[inline]
    pub fn lateness(&mut self) -> Option<&mut Lateness> {
        let Watch::Commands(lateness) = self.watch.as_deref_mut()? else { return None };
        Some(lateness)
    }

    /// A TTL that would do, while its commands keep expiring on the way.
    pub fn ttl_needed(&self) -> Option<Duration> {
        let Watch::Commands(lateness) = self.watch.as_deref()? else { return None };
        lateness.ttl_needed()
    }

    fn lag(&mut self) -> Option<&mut Lag> {
        let Watch::Reliable(lag) = self.watch.as_deref_mut()? else { return None };
        Some(lag)
    }
}

impl Relay {
    pub fn new(epoch: u16, position: u64, context: &mut Context) -> Relay {
        Relay {
            epoch,
            is_listed: false,
            is_logging: false,
            has_grown: false,
            log: context.endpoint.logs.insert(Log::default()) as u32,
            // The first indices are for latched messages.
            end: MAX_KEEP_LAST.into(),
            position,
            subscribers: SmallVec::new(),
        }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Packs the run for the subscribers that can take it at once, if it `may_pack`. Gives its index
    /// if the log must have it.
    #[inline]
    pub fn deliver(
        &mut self,
        now: Time,
        run: &Run,
        may_pack: bool,
        slow_paths: &mut SlowPaths,
        Context { endpoint, connections, .. }: &mut Context,
    ) -> Option<u64> {
        let (index, count) = (self.end, u64::from(run.head.count));
        self.end += count;
        endpoint.ledger.copied += (self.subscribers.len() as u64 - 1) * count;
        let mut is_needed = self.is_logging || !may_pack;
        for subscriber in self.subscribers.iter_mut().filter(|_| may_pack) {
            let (flow, id) = (subscriber.flow, subscriber.connection);
            let lateness = subscriber.lateness();
            let connection = if lateness.is_some() {
                connections.touch_urgently(id)
            } else {
                connections.touch(id)
            };
            debug_assert!(connection.is_some(), "a connection's hops end before it does");
            let Some(session) = connection.map(|it| &mut it.session) else { continue };
            if let Some(lateness) = lateness {
                let observe = |_| lateness.observe(now, run.head.origin, session.round_trip());
                slow_paths.extend((0..count).filter_map(observe).map(|warning| (flow, warning)));
            }
            is_needed |= !session.send_run(now, flow, index, run, endpoint);
        }
        is_needed.then_some(index)
    }

    /// Gives the index for a gap.
    pub fn add_gap(&mut self) -> u64 {
        self.end += 1;
        self.end - 1
    }

    #[inline]
    pub fn handle_growth(&mut self) {
        (self.is_logging, self.has_grown) = (true, true);
    }

    pub fn count_expired_command(
        &mut self,
        now: Time,
        origin: Time,
        slow_paths: &mut SlowPaths,
        context: &mut Context,
    ) {
        for subscriber in &mut self.subscribers {
            let Some(connection) = context.connections.get_mut(subscriber.connection) else {
                continue;
            };
            connection.session.count_expired_commands(1);
            let (flow, round_trip) = (subscriber.flow, connection.session.round_trip());
            let warning = subscriber.lateness().and_then(|it| it.observe(now, origin, round_trip));
            slow_paths.extend(warning.map(|warning| (flow, warning)));
        }
    }

    pub fn handle_pace(&mut self, now: Time, pace: Pace, context: &Context) {
        // One that starts to lag must shed at the next update.
        self.has_grown = true;
        for subscriber in &mut self.subscribers {
            let flow = context.endpoint.outbound.get(subscriber.flow.channel.slot());
            let connection = context.connections.get(subscriber.connection);
            if let (Some(lag), Some(flow), Some(connection)) = (subscriber.lag(), flow, connection)
                && let Some(progress) = flow.cursor.progress()
            {
                let unsent = flow.cursor.unsent(&context.endpoint.logs);
                lag.handle_pace(now, pace, unsent, progress, connection.is_struggling());
            }
        }
    }

    /// Tells the cursors of what has come, and frees what all are done with. It is done once a
    /// cycle, however many runs have come, so that a flow with many subscribers costs little for each.
    pub fn update(
        &mut self,
        now: Time,
        Context { endpoint, connections, .. }: &mut Context,
    ) -> Report {
        let has_grown = std::mem::take(&mut self.has_grown);
        let lagging_bytes = if endpoint.budget.is_pressed() { 0 } else { WINDOW_BYTES };
        let (mut report, mut needed) = (Report { slowest: self.position, fastest: None }, self.end);
        for subscriber in &mut self.subscribers {
            let (id, connection) = (subscriber.flow, subscriber.connection);
            let is_lagging = subscriber.lag().is_some_and(|lag| lag.is_lagging);
            if has_grown && let Some(connection) = connections.touch(connection) {
                connection.session.handle_growth(now, id, endpoint);
                if is_lagging {
                    connection.session.change_cursor(now, id, endpoint, |cursor, logs, ledger| {
                        cursor.shed(logs, lagging_bytes, ledger)
                    });
                }
            }
            let Some(flow) = endpoint.outbound.get(id.channel.slot()) else { continue };
            needed = needed.min(flow.cursor.needs_shared());
            let mut reached = self.position;
            if let Some(lag) = subscriber.lag() {
                let unsent = flow.cursor.unsent(&endpoint.logs);
                lag.is_lagging = (is_lagging && flow.backlog > 0) || unsent > MOST_UNSENT_BYTES;
                if lag.is_lagging {
                    continue;
                }
                reached = reached.saturating_sub(unsent);
            }
            report.slowest = report.slowest.min(reached);
            report.fastest = report.fastest.max(Some(reached));
        }
        let log = &mut endpoint.logs[self.log as usize];
        log.release(needed);
        self.is_logging = !log.is_empty();
        report
    }
}
