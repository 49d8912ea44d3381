//! The listing of clients: a row a connection, and one for each enrolled robot that has none.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::links::{self, Datagrams, FEWEST_FOR_LOSS, Sample};
use super::{Observer, mentions, natural_order, rounded};
use crate::engine::mailboxes::ShardInput;
use crate::hub::history::{HUB, Timestamp};
use crate::hub::{ClientEntry, ConnectionKey, ConnectionReading, IdentityPattern, Input, NodeId};
use crate::identity::{Role, name_matches};
use crate::net::Carrier;
use crate::registry::Registry;
use crate::session::ConnectionState;
use crate::time::Time;
use crate::wire::control::Refusal;

/// How long a robot with a pattern's credential is missed for.
const MISSED_FOR: Duration = Duration::from_secs(24 * 3600);
const CONNECTIONS_PER_VISIT: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub name: Arc<str>,
    pub role: Role,
    pub state: State,
    /// Whether a hold keeps commands from it.
    #[serde(default)]
    pub held: bool,
    /// For one that is absent, if this hub has ever heard it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_seen: Option<Timestamp>,
    /// The hub of one that is elsewhere.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_id: Option<NodeId>,
    /// `None` for one that is absent.
    #[serde(flatten)]
    pub link: Option<Link>,
}

#[derive(Default)]
pub struct EnrolledRobots {
    pub names: HashSet<Arc<str>>,
    /// Those of credentials for many robots.
    patterns: HashSet<Arc<str>>,
}

/// From the best to the worst.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    Connected,
    /// On another hub of the federation. Only the status page lists these.
    #[value(skip)]
    Elsewhere,
    Closing,
    Recovering,
    Degraded,
    Absent,
}

/// Counts are totals since it connected. *Up* is towards the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    #[serde(skip)]
    pub key: Option<ConnectionKey>,
    pub version: Arc<str>,
    pub address: SocketAddr,
    #[serde(default)]
    pub route: Carrier,
    /// The largest IP packet that the hub sends it now. `None` on a WebSocket.
    pub mtu: Option<u32>,
    pub shard: usize,
    pub connected_seconds: f64,
    pub silent_ms: f64,
    /// `None` until its first heartbeat, as is the offset.
    pub round_trip_ms: Option<f64>,
    /// The hub's monotonic clock minus the client's.
    pub clock_offset_ms: Option<f64>,
    pub datagrams_up: u64,
    pub lost_up: u64,
    pub datagrams_down: u64,
    pub lost_down: u64,
    /// Of the last 5 to 20 seconds.
    #[serde(default)]
    pub lately: Datagrams,
    /// The share of those that was lost in the worse direction, from 0 to 1.
    pub loss: f64,
    pub expired_commands: u64,
    /// The messages that the client says it has dropped. `None` if it makes no reports.
    pub dropped: Option<u64>,
    pub queued_bytes: u64,
    pub publications: usize,
    pub subscriptions: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// A name, or the start of one followed by *
    pub name: Option<String>,

    /// Only those with this in their name, address or version
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,

    /// Only robots, observers or operators
    #[arg(long)]
    pub role: Option<Role>,

    /// Only those in this state; an absent robot is enrolled and not connected
    #[arg(long, value_enum, ignore_case = true)]
    pub state: Option<State>,

    /// Absent robots too
    #[arg(long)]
    pub all: bool,

    /// By name, or with the worst first
    #[arg(long, value_enum, default_value_t)]
    pub sort: Sort,

    /// Only the first N
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    Name,
    State,
    RoundTrip,
    Loss,
    Expired,
    Dropped,
    Queued,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            State::Connected => "connected",
            State::Elsewhere => "elsewhere",
            State::Closing => "closing",
            State::Recovering => "recovering",
            State::Degraded => "degraded",
            State::Absent => "absent",
        }
    }
}

impl Query {
    pub fn wants_absent(&self) -> bool {
        self.all || self.state == Some(State::Absent)
    }

    pub fn admits(&self, row: &Row) -> bool {
        let is_found = |wanted: &String| {
            mentions(&row.name, wanted)
                || row.link.as_ref().is_some_and(|link| {
                    mentions(&link.version, wanted) || mentions(&link.address.to_string(), wanted)
                })
        };
        self.name.as_ref().is_none_or(|name| name_matches(name, &row.name))
            && self.role.is_none_or(|role| role == row.role)
            && self.state.is_none_or(|state| state == row.state)
            && self.search.as_ref().is_none_or(is_found)
    }
}

impl Sort {
    pub fn compare(self, first: &Row, second: &Row) -> Ordering {
        let badness = |row: &Row| match (self, &row.link) {
            (Sort::State, _) => f64::from(2 * row.state as u8 + u8::from(row.held)),
            (Sort::Name, _) => 0.0,
            (_, None) => -1.0,
            (Sort::RoundTrip, Some(link)) => link.round_trip_ms.unwrap_or(0.0),
            (Sort::Loss, Some(link)) => link.loss,
            (Sort::Expired, Some(link)) => link.expired_commands as f64,
            (Sort::Dropped, Some(link)) => link.dropped.unwrap_or(0) as f64,
            (Sort::Queued, Some(link)) => link.queued_bytes as f64,
        };
        let last_seen = |row: &Row| row.last_seen.filter(|_| matches!(self, Sort::State));
        (badness(second).total_cmp(&badness(first)))
            .then(last_seen(second).cmp(&last_seen(first)))
            .then_with(|| natural_order(&first.name, &second.name))
    }
}

impl Observer {
    /// In no particular order.
    pub async fn clients(&self, with_absent: bool) -> Result<Vec<Row>, Refusal> {
        let mut rows = self.clients_of_all_hubs(with_absent).await?;
        rows.retain(|row| row.state != State::Elsewhere);
        Ok(rows)
    }

    /// With `with_others`, also the robots that are absent or on other hubs.
    pub async fn clients_of_all_hubs(&self, with_others: bool) -> Result<Vec<Row>, Refusal> {
        let (mailboxes, mut rows) = (&self.0.mailboxes, Vec::new());
        self.read_connections(|now, entry, reading| {
            let lately = self.links().lately(entry, &Sample::new(now, &reading.link));
            rows.push(row(now, entry, reading, lately));
        })
        .await?;
        if with_others {
            let mut present: HashSet<_> = rows.iter().map(|row| row.name.clone()).collect();
            for (name, node) in mailboxes.ask_control(Input::RobotsElsewhere).await? {
                if present.insert(name.clone()) {
                    rows.push(Row { node_id: Some(node), ..Row::unlinked(name, State::Elsewhere) });
                }
            }
            rows.extend(self.absent_robots(&present).await?);
        }
        let holds = mailboxes.ask_control(Input::Holds).await?;
        let held: HashSet<_> = holds.iter().map(|hold| hold.pattern.as_str()).collect();
        for row in rows.iter_mut().filter(|row| row.role == Role::Robot && !held.is_empty()) {
            row.held = IdentityPattern::all_matching(&row.name).any(|it| held.contains(&*it));
        }
        Ok(rows)
    }

    /// A credential for a pattern names no one to miss, but for those who have lately used it.
    async fn absent_robots(&self, present: &HashSet<Arc<str>>) -> Result<Vec<Row>, Refusal> {
        let enrolled = self.enrolled_robots().await?;
        let seen =
            self.0.mailboxes.history.read(HUB, |file| file.sightings()).await.unwrap_or_default();
        let recent = Timestamp::from(SystemTime::now() - MISSED_FOR);
        let by_pattern = seen.iter().filter(|&(name, time)| {
            let is_enrolled =
                || IdentityPattern::all_matching(name).any(|it| enrolled.patterns.contains(&*it));
            *time > recent
                && !present.contains(name)
                && !enrolled.names.contains(name)
                && is_enrolled()
        });
        let names = enrolled.names.difference(present).chain(by_pattern.map(|(name, _)| name));
        let row = |name: &Arc<str>| Row {
            last_seen: seen.get(name).copied(),
            ..Row::unlinked(name.clone(), State::Absent)
        };
        Ok(names.map(row).collect())
    }

    pub async fn enrolled_robots(&self) -> Result<Arc<EnrolledRobots>, Refusal> {
        let mut robots = self.0.enrolled_robots.lock().await;
        let known = robots.take();
        let read = |registry: &mut Registry| {
            if let (false, Some(known)) = (registry.has_changed()?, known) {
                return Ok(known);
            }
            let all = registry.robots()?.into_iter().map(Arc::<str>::from);
            let (patterns, names) = all.partition(|name| name.ends_with('*'));
            Ok(Arc::new(EnrolledRobots { names, patterns }))
        };
        Ok(robots.insert(self.0.disk.run(read).await?).clone())
    }

    pub(super) async fn read_connections(
        &self,
        mut visit: impl FnMut(Time, &ClientEntry, ConnectionReading),
    ) -> Result<(), Refusal> {
        for entries in self.connections().await?.chunks(CONNECTIONS_PER_VISIT) {
            let keys: Arc<[_]> = entries.iter().map(|entry| entry.key).collect();
            let shards =
                self.0.mailboxes.ask_shards(|it| ShardInput::ReadConnections(keys.clone(), it));
            let (readings, now) = (shards.await.into_iter().flatten(), Time::now());
            readings.for_each(|(index, reading)| visit(now, &entries[index], reading));
        }
        Ok(())
    }

    pub(super) async fn connections(&self) -> Result<Vec<ClientEntry>, Refusal> {
        let (mut entries, mut after) = (Vec::new(), None);
        loop {
            let more;
            (more, after) = self.0.mailboxes.ask_control(|it| Input::Clients(after, it)).await?;
            entries.extend(more);
            if after.is_none() {
                return Ok(entries);
            }
        }
    }
}

impl Row {
    fn unlinked(name: Arc<str>, state: State) -> Row {
        Row {
            name,
            role: Role::Robot,
            state,
            held: false,
            last_seen: None,
            node_id: None,
            link: None,
        }
    }
}

fn row(now: Time, entry: &ClientEntry, reading: ConnectionReading, lately: Datagrams) -> Row {
    let ConnectionReading { link: report, queued_bytes, dropped } = reading;
    let has_reported = !report.round_trip.is_zero();
    let link = Link {
        key: Some(entry.key),
        version: entry.software.clone(),
        address: report.path.remote,
        route: report.path.carrier,
        mtu: (!report.path.is_stream()).then_some(report.mtu),
        shard: entry.key.id.shard(),
        connected_seconds: rounded(now.since(entry.connected_at).as_secs_f64()),
        silent_ms: now.since(report.last_heard).as_micros() as f64 / 1e3,
        round_trip_ms: has_reported.then(|| report.round_trip.as_micros() as f64 / 1e3),
        clock_offset_ms: has_reported.then(|| report.clock_offset_micros as f64 / 1e3),
        datagrams_up: report.peer_datagrams,
        lost_up: report.missed_datagrams,
        datagrams_down: report.sent_datagrams,
        lost_down: report.lost_datagrams,
        lately,
        loss: links::loss(lately, FEWEST_FOR_LOSS),
        expired_commands: report.expired_commands,
        dropped,
        queued_bytes,
        publications: entry.publications,
        subscriptions: entry.subscriptions,
    };
    let state = match report.state {
        ConnectionState::Connected => State::Connected,
        ConnectionState::Degraded => State::Degraded,
        ConnectionState::Recovering => State::Recovering,
        ConnectionState::Closing => State::Closing,
    };
    Row { role: entry.role, link: Some(link), ..Row::unlinked(entry.name.clone(), state) }
}
