//! The listing of flows. A rate comes from reading each flow twice, so a shard keeps none.

use std::borrow::Cow;
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{Observer, mentions, natural_order, rounded};
use crate::engine::mailboxes::ShardInput;
use crate::engine::readings::{FlowReadings, FlowsToRead};
use crate::flow::FlowState;
use crate::flow::name::Pattern;
use crate::hub::{ConnectionKey, FlowEntry, HopReading, Input, SourceReading, Viewer, Withheld};
use crate::ledger::{DropReason, Drops};
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::qos::{Class, Qos};

pub const DEFAULT_WINDOW: Duration = Duration::from_secs(1);
pub const LONGEST_WINDOW: Duration = Duration::from_secs(10);
/// Of flows and subscribers together. One flow is never split, since reading its subscribers costs
/// less than sending them a message.
const READINGS_PER_VISIT: usize = 512;
/// How many of a flow's subscribers are described, where it was asked for by pattern and by name.
const SUBSCRIBERS_BY_PATTERN: usize = 8;
const SUBSCRIBERS_BY_NAME: usize = 10_000;

/// The reasons that have occurred, by name.
pub type DropCounts = BTreeMap<Cow<'static, str>, u64>;

/// Counts are totals since the flow opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub name: Arc<str>,
    pub publisher: Arc<str>,
    /// `Closed` for a latched value that outlives its publisher.
    pub state: FlowState,
    pub grant: Qos,
    /// Its class then shows as reliable, which earlier releases can read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stored: bool,
    pub schema: Option<Box<str>>,
    /// From the publisher, with those lost on the way.
    pub received: u64,
    /// With what the publisher holds back. `None` if no time was given to measure it.
    pub rate_hz: Option<f64>,
    /// Since a message was last passed on or held back, or the flow opened.
    pub idle_seconds: Option<f64>,
    /// All of them: at the publisher, in the hub, and at each present subscriber.
    pub drops: DropCounts,
    /// Those that the publisher says it dropped before sending them.
    #[serde(default)]
    pub publisher_drops: DropCounts,
    /// Datagrams from the publisher have gone missing since this best-effort flow's last message.
    #[serde(default)]
    pub tail_in_doubt: bool,
    /// While commands keep expiring on the way to a subscriber: a TTL that would do for all.
    #[serde(default)]
    pub ttl_needed_ms: Option<u64>,
    pub subscriber_count: usize,
    /// Those with the most drops first.
    pub subscribers: Vec<Subscriber>,
    /// Only where the flow was asked for by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<Withheld>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscriber {
    pub name: Arc<str>,
    pub state: FlowState,
    /// On a reliable flow, with those that it was told it missed.
    pub sent: u64,
    pub queued_bytes: u64,
    /// In the hub on the way to it, and at the subscriber itself.
    pub drops: DropCounts,
    /// Those that the subscriber says it dropped, or never got.
    #[serde(default)]
    pub subscriber_drops: DropCounts,
    #[serde(default)]
    pub ttl_needed_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// A name, which shows each subscriber, or a pattern with * and **. Quote it for the shell
    pub pattern: Option<String>,

    /// Only those with this in their name or their publisher's
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,

    /// Only those that this client publishes or receives
    #[arg(long, value_name = "NAME")]
    pub client: Option<String>,

    /// Only those of this class: command, telemetry, reliable or stored
    #[arg(long, value_parser = by_name::<Class>)]
    pub class: Option<Class>,

    /// Only those that have dropped something
    #[arg(long)]
    pub dropping: bool,

    /// Only those that have dropped something for this reason, such as expired
    #[arg(long, value_parser = by_name::<DropReason>)]
    pub reason: Option<DropReason>,

    /// By name, or with the most first
    #[arg(long, value_enum, default_value_t)]
    pub sort: Sort,

    /// Only the first N
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,

    /// How long rates are measured for.
    #[arg(skip)]
    pub window_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    Name,
    Rate,
    Drops,
    Subscribers,
}

fn by_name<T: serde::de::DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}

impl Row {
    pub fn full_grant(&self) -> Qos {
        if self.stored { Qos { class: Class::Stored, ..self.grant } } else { self.grant }
    }
}

impl Query {
    pub fn admits(&self, row: &Row) -> bool {
        let is_party = |client: &str| {
            *row.publisher == *client || row.subscribers.iter().any(|found| *found.name == *client)
        };
        self.admits_offer(&row.name, &row.publisher, row.full_grant().class)
            && self.client.as_deref().is_none_or(is_party)
            && (!self.dropping || !row.drops.is_empty())
            && self.reason.is_none_or(|reason| row.drops.contains_key(reason.name()))
    }

    /// The part that needs no word from the shards.
    fn admits_offer(&self, name: &str, publisher: &str, class: Class) -> bool {
        let is_found = |wanted: &str| mentions(name, wanted) || mentions(publisher, wanted);
        self.search.as_deref().is_none_or(is_found) && self.class.is_none_or(|only| only == class)
    }
}

impl Sort {
    pub fn compare(self, first: &Row, second: &Row) -> Ordering {
        let amount = |row: &Row| match self {
            Sort::Name => 0.0,
            Sort::Rate => row.rate_hz.unwrap_or(0.0),
            Sort::Drops => row.drops.values().map(|&count| count as f64).sum(),
            Sort::Subscribers => row.subscriber_count as f64,
        };
        // The hub has a flow for each robot's presence, and those would bury the rest.
        let is_hubs = |row: &Row| &*row.publisher == "hub";
        (amount(second).total_cmp(&amount(first)))
            .then(is_hubs(first).cmp(&is_hubs(second)))
            .then_with(|| natural_order(&first.name, &second.name))
    }
}

/// What the shards say of one flow.
#[derive(Default)]
struct Reading {
    source: Option<(Time, SourceReading)>,
    hops: Vec<HopReading>,
}

/// Makes rows out of readings.
struct Describer<'a> {
    query: &'a Query,
    names: FxHashMap<ConnectionKey, Arc<str>>,
    most_subscribers: usize,
}

impl Observer {
    /// In no particular order, and whatever the query's limit.
    pub async fn flows(&self, query: &Query, viewer: &Viewer) -> Result<Vec<Row>, Refusal> {
        let invalid = |problem: String| Refusal::new(RefusalCode::Invalid, problem);
        let pattern = Pattern::parse(query.pattern.as_deref().unwrap_or("/**"))
            .map_err(|error| invalid(error.to_string()))?;
        let window = query.window_ms.map_or(DEFAULT_WINDOW, Duration::from_millis);
        if window > LONGEST_WINDOW {
            return Err(invalid(format!("the window may be at most {LONGEST_WINDOW:?}")));
        }
        let mut entries = self.find(&pattern, query).await?;
        entries.retain_mut(|entry| {
            entry.withheld.retain(|client| viewer.sees_client(&client.name));
            viewer.sees_flow(&entry.name, &entry.originals)
        });

        let mut earlier = Vec::new();
        if !window.is_zero() && !entries.is_empty() {
            let end = tokio::time::Instant::now() + window;
            for batch in entries.chunks(READINGS_PER_VISIT) {
                let sources = self.read_flows(batch, false).await.into_iter();
                earlier.extend(sources.map(|read| read.source.map(|(at, it)| (at, it.received))));
            }
            tokio::time::sleep_until(end).await;
        }

        let connections = self.connections().await?.into_iter();
        let connections = connections.filter(|entry| viewer.sees_client(&entry.name));
        let names = connections.map(|entry| (entry.key, entry.name)).collect();
        let most = if pattern.is_name() { SUBSCRIBERS_BY_NAME } else { SUBSCRIBERS_BY_PATTERN };
        let describer = Describer { query, names, most_subscribers: most };
        let (mut rows, mut earlier, mut entries) =
            (Vec::new(), earlier.into_iter(), entries.into_iter());
        while entries.len() > 0 {
            let readings = self.read_flows(next_batch(entries.as_slice()), true).await;
            for (reading, entry) in readings.into_iter().zip(&mut entries) {
                let row = describer.row(entry, earlier.next().flatten(), reading);
                rows.extend(row.filter(|row| query.admits(row)));
            }
        }
        Ok(rows)
    }

    async fn find(&self, pattern: &Pattern, query: &Query) -> Result<Vec<FlowEntry>, Refusal> {
        let (mut entries, mut left) = (Vec::new(), None);
        while !left.as_ref().is_some_and(std::ops::Range::is_empty) {
            let slice = |reply| Input::Flows(pattern.clone(), left, reply);
            let (mut more, rest) = self.0.mailboxes.ask_control(slice).await?;
            more.retain(|it| query.admits_offer(&it.name, &it.publisher, it.grant.class));
            entries.extend(more);
            left = Some(rest);
        }
        Ok(entries)
    }

    async fn read_flows(&self, batch: &[FlowEntry], with_hops: bool) -> Vec<Reading> {
        let live = batch.iter().enumerate().filter_map(|(index, it)| Some((index, it.source?)));
        let asked = Arc::new(FlowsToRead { flows: live.collect(), with_hops });
        let read = |reply| ShardInput::ReadFlows(asked.clone(), reply);
        let mut readings: Vec<_> = batch.iter().map(|_| Reading::default()).collect();
        for FlowReadings { at, sources, hops } in self.0.mailboxes.ask_shards(read).await {
            sources.into_iter().for_each(|(index, it)| readings[index].source = Some((at, it)));
            hops.into_iter().for_each(|(index, hop)| readings[index].hops.push(hop));
        }
        readings
    }
}

fn next_batch(entries: &[FlowEntry]) -> &[FlowEntry] {
    let mut readings = 0;
    let last = entries.iter().position(|entry| {
        readings += 1 + entry.subscribers as usize;
        readings >= READINGS_PER_VISIT
    });
    last.map_or(entries, |last| &entries[..=last])
}

impl Describer<'_> {
    /// `None` if the flow has closed since it was found.
    fn row(&self, entry: FlowEntry, earlier: Option<(Time, u64)>, reading: Reading) -> Option<Row> {
        let Reading { source, mut hops } = reading;
        if entry.source.is_some() && source.is_none() {
            return None;
        }
        hops.retain(|hop| self.names.contains_key(&hop.subscriber));
        let at_source = source.as_ref().and_then(|(_, source)| source.drops.as_deref());
        let at_publisher = source.as_ref().and_then(|(_, it)| it.publisher_drops.as_deref());
        let held = entry.held_back;
        let held_drops = held.map(|held| held.drops());
        let at_publisher = || at_publisher.into_iter().chain(&held_drops);
        let rate_hz = source.as_ref().zip(earlier).map(|((now, source), (then, received))| {
            let seconds = now.since(then).as_secs_f64().max(1e-6);
            rounded(
                (source.received - received) as f64 / seconds
                    + held.map_or(0.0, |it| it.rate_hz(*now)),
            )
        });
        Some(Row {
            state: source.as_ref().map_or(FlowState::Closed, |(_, source)| source.state),
            received: source.as_ref().map_or(0, |(_, source)| source.received),
            rate_hz,
            idle_seconds: (source.as_ref()).map(|(now, source)| {
                let active =
                    held.map_or(source.last_data, |it| it.active_until.max(source.last_data));
                rounded(now.since(active).as_secs_f64())
            }),
            drops: counts(hops.iter().flat_map(hop_drops).chain(at_source).chain(at_publisher())),
            publisher_drops: counts(at_publisher()),
            tail_in_doubt: source.as_ref().is_some_and(|(_, source)| source.is_tail_in_doubt),
            ttl_needed_ms: hops.iter().filter_map(ttl_needed_ms).max(),
            subscriber_count: hops.len(),
            subscribers: self.subscribers(hops),
            withheld: entry.withheld,
            name: entry.name,
            publisher: entry.publisher,
            grant: entry.grant.live(),
            stored: entry.grant.class == Class::Stored,
            schema: entry.schema.map(|schema| schema.name.as_str().into()),
        })
    }

    /// The client that was asked about comes first, so that it is never left out.
    fn subscribers(&self, mut hops: Vec<HopReading>) -> Vec<Subscriber> {
        hops.sort_by_cached_key(|hop| {
            let name = &*self.names[&hop.subscriber];
            let dropped: u64 = hop_drops(hop).map(Drops::messages).sum();
            (self.query.client.as_deref() != Some(name), Reverse(dropped), name)
        });
        let described = hops.iter().take(self.most_subscribers).map(|hop| Subscriber {
            name: self.names[&hop.subscriber].clone(),
            state: hop.state,
            sent: hop.sent,
            queued_bytes: hop.queued_bytes,
            drops: counts(hop_drops(hop)),
            subscriber_drops: counts(hop.subscriber_drops.as_deref()),
            ttl_needed_ms: ttl_needed_ms(hop),
        });
        described.collect()
    }
}

fn hop_drops(hop: &HopReading) -> impl Iterator<Item = &Drops> {
    hop.drops.as_deref().into_iter().chain(hop.subscriber_drops.as_deref())
}

fn ttl_needed_ms(hop: &HopReading) -> Option<u64> {
    hop.ttl_needed.map(|ttl| ttl.as_millis() as u64)
}

fn counts<'a>(all: impl IntoIterator<Item = &'a Drops>) -> DropCounts {
    let mut counts = DropCounts::new();
    for (reason, count) in all.into_iter().flat_map(Drops::iter) {
        *counts.entry(reason.name().into()).or_default() += count;
    }
    counts
}
