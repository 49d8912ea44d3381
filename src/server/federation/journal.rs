//! The journal: a JetStream stream that puts the entries of all hubs' stores in one order.
//!
//! It has a thread and a connection of its own, so that a large entry holds up no command between
//! hubs. Neither the connection nor the stream is made until some hub has an entry.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_nats::Client;
use async_nats::jetstream::consumer::{DeliverPolicy, push};
use async_nats::jetstream::{ErrorCode, stream};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::connect::connect;
use super::jetstream::{self, TIMEOUT};
use super::records::Federation;
use super::sealing::Sealer;
use super::settings::Settings;
use crate::engine::thread::TaskThread;
use crate::hub::Ticket;
use crate::identity::SecretKey;
use crate::server::Config;
use crate::store::{self, Input, Journaled, Output, Place};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How often a hub checks that the stream is as it left it, and tells the others that there is one.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Entries that may wait for the store.
const INLET_ENTRIES: usize = 64;
const PART_BYTES: usize = 512 << 10;
/// Far more than an entry with the largest message.
const MAX_ENTRY_BYTES: usize = 64 << 20;
/// The stream is at least so large and so long, however little the hubs keep.
const LEAST_BYTES: i64 = 64 << 20;
const LEAST_AGE: Duration = Duration::from_secs(3600);
/// The first byte of a message. A whole entry's is followed by the count and the sequences of its
/// earlier parts, if it was too large for one message.
const EARLIER_PART: u8 = 0;
const LAST_PART: u8 = 1;

pub struct Journal {
    hub: Arc<Federation>,
    sealer: Sealer,
    nats: Settings,
    retention: store::Settings,
    outputs: UnboundedReceiver<Output>,
}

/// One spell of reading and writing, which any failure ends.
struct Spell<'a> {
    client: &'a Client,
    stream: stream::Stream,
    context: async_nats::jetstream::Context,
    subject: String,
    created: i64,
    sealer: &'a Sealer,
    hub: &'a Federation,
    /// The sequence that was read last.
    read: Cell<u64>,
    /// A copy goes with each entry, until the store has it.
    ticket: Ticket,
}

impl Journal {
    pub fn new(
        hub: &Arc<Federation>,
        secret: &SecretKey,
        config: &Config,
        outputs: UnboundedReceiver<Output>,
    ) -> Journal {
        let (hub, sealer) = (hub.clone(), Sealer::new(secret));
        Journal { hub, sealer, nats: config.nats.clone(), retention: config.store, outputs }
    }

    /// `backbone` is the hub's connection to NATS, and `prefix` starts its subjects.
    pub fn start(self, backbone: Client, prefix: String) -> std::io::Result<TaskThread> {
        TaskThread::spawn("journal", async move |stopped| {
            tokio::select! {
                () = self.run(backbone, &prefix) => {}
                _ = stopped => {}
            }
        })
    }

    async fn run(mut self, backbone: Client, prefix: &str) {
        let beacon = format!("{prefix}.stored.in-use");
        let is_in_use = async { backbone.subscribe(beacon.clone()).await.ok()?.next().await };
        tokio::select! {
            Some(_) = is_in_use => {}
            _ = self.outputs.recv() => {}
        }
        let (mut client, mut last_problem) = (None, String::new());
        loop {
            let Err(error) = self.spell(&mut client, prefix, &beacon).await;
            let problem = jetstream::describe(&error);
            if std::mem::replace(&mut last_problem, problem.clone()) != problem {
                tracing::warn!("stored flows are not being shared: {problem}");
            }
            self.hub.mailboxes.store.tell(Input::JournalProblem(problem));
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn spell(
        &mut self,
        client: &mut Option<Client>,
        prefix: &str,
        beacon: &str,
    ) -> anyhow::Result<Infallible> {
        let client = match client {
            Some(client) => client,
            None => {
                client.insert(connect(&self.nats, &self.hub).await.map_err(anyhow::Error::msg)?.0)
            }
        };
        let is_connected = client.connection_state() == async_nats::connection::State::Connected;
        ensure!(is_connected, "NATS is down");
        let (connects, subject) =
            (client.statistics().connects.load(Relaxed), format!("{prefix}.stored"));
        let stream = self.open(client, &subject).await?;
        self.hub.mailboxes.store.tell(Input::JournalOpened);
        let applied = loop {
            if let Output::Resume(place) =
                self.outputs.recv().await.context("the store has stopped")?
            {
                break place;
            }
        };
        let spell = Spell {
            created: micros(stream.cached_info().created.unix_timestamp_nanos()),
            context: jetstream::context(client, &self.nats),
            client,
            stream,
            subject,
            sealer: &self.sealer,
            hub: &self.hub,
            read: 0.into(),
            ticket: Ticket::default(),
        };
        spell.read.set(spell.resume_after(applied).await?);
        tokio::select! {
            failure = spell.read_entries() => failure,
            failure = spell.write_entries(&mut self.outputs) => failure,
            failure = spell.watch(connects, beacon) => failure,
        }
    }

    /// A stream's size is set aside on the server, so it takes what the server has room for.
    async fn open(&self, client: &Client, subject: &str) -> anyhow::Result<stream::Stream> {
        let config = stream::Config {
            name: format!("{}_stored", self.nats.name()),
            subjects: vec![subject.into()],
            max_bytes: (self.retention.max_bytes as i64).max(LEAST_BYTES),
            max_age: self.retention.max_age.max(LEAST_AGE),
            deny_delete: true,
            ..Default::default()
        };
        let halve = |code, bytes| {
            let too_large = [
                ErrorCode::INSUFFICIENT_RESOURCES,
                ErrorCode::STORAGE_RESOURCES_EXCEEDED,
                ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
                ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED,
                ErrorCode::CLUSTER_NO_PEERS,
            ];
            (too_large.contains(&code) && bytes > LEAST_BYTES).then_some(LEAST_BYTES.max(bytes / 2))
        };
        jetstream::open((client, &self.nats), config, "the journal", halve).await
    }
}

fn micros(nanos: i128) -> i64 {
    (nanos / 1000) as i64
}

impl Spell<'_> {
    /// A server that has lost its last messages gives their sequences to others. The stream is then
    /// read from the time of the last entry that was applied.
    async fn resume_after(&self, applied: Place) -> anyhow::Result<u64> {
        let state = &self.stream.cached_info().state;
        if applied.created != self.created {
            return Ok(0);
        }
        let (mut kept, mut lost) =
            (state.first_sequence.max(1) - 1, applied.sequence.min(state.last_sequence) + 1);
        while kept + 1 < lost {
            // Usually nothing is lost, so the newest is tried first.
            let middle = if lost > applied.sequence { lost - 1 } else { kept + (lost - kept) / 2 };
            let time = self.stream.get_raw_message(middle).await?.time.unix_timestamp_nanos();
            match micros(time) <= applied.time {
                true => kept = middle,
                false => lost = middle,
            }
        }
        Ok(kept.min(applied.sequence))
    }

    async fn read_entries(&self) -> anyhow::Result<Infallible> {
        let config = push::OrderedConfig {
            deliver_subject: self.client.new_inbox(),
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: self.read.get() + 1 },
            ..Default::default()
        };
        let mut messages = self.stream.create_consumer(config).await?.messages().await?;
        let mut follows_hole = false;
        loop {
            let message = messages.next().await.context("the journal has ended")??;
            let info = message.info().map_err(anyhow::Error::msg)?;
            let (sequence, time) =
                (info.stream_sequence, micros(info.published.unix_timestamp_nanos()));
            follows_hole |= sequence > self.read.replace(sequence) + 1;
            let Some(bytes) = self.assemble(&message.payload).await? else { continue };
            while self.is_store_busy() {
                sleep(Duration::from_millis(1)).await;
            }
            let place = Place { created: self.created, sequence, time };
            let (follows_hole, ticket) = (std::mem::take(&mut follows_hole), self.ticket.clone());
            let entry = Journaled { place, bytes, follows_hole, ticket };
            self.hub.mailboxes.store.tell(Input::Journaled(entry));
        }
    }

    /// `None` unless the message ends an entry that a hub of this federation has sealed.
    async fn assemble(&self, message: &[u8]) -> anyhow::Result<Option<Bytes>> {
        let Some(([LAST_PART, count @ ..], rest)) = message.split_first_chunk::<3>() else {
            return Ok(None);
        };
        let Some((sequences, last)) =
            rest.split_at_checked(8 * usize::from(u16::from_be_bytes(*count)))
        else {
            return Ok(None);
        };
        let mut sealed = Vec::new();
        for sequence in sequences.as_chunks().0 {
            match self.stream.get_raw_message(u64::from_be_bytes(*sequence)).await {
                Ok(part) if sealed.len() < MAX_ENTRY_BYTES => {
                    sealed.extend(part.payload.get(1..).unwrap_or_default())
                }
                Err(error) if error.kind() != stream::RawMessageErrorKind::NoMessageFound => {
                    bail!(error)
                }
                _ => return Ok(None),
            }
        }
        sealed.extend_from_slice(last);
        Ok(self.sealer.open(sealed))
    }

    /// One at a time, so that none can overtake one that has failed.
    async fn write_entries(
        &self,
        outputs: &mut UnboundedReceiver<Output>,
    ) -> anyhow::Result<Infallible> {
        let part_bytes = PART_BYTES.min(self.client.server_info().max_payload / 2).max(1);
        loop {
            let Output::Entry(entry) = outputs.recv().await.context("the store has stopped")?
            else {
                continue;
            };
            let sealed = self.sealer.seal(&entry);
            let (mut parts, mut sequences) = (sealed.chunks(part_bytes), Vec::new());
            let last = parts.next_back().unwrap_or_default();
            let count = u16::try_from(parts.len()).context("NATS's max_payload is too small")?;
            for part in parts {
                sequences
                    .extend(self.publish([&[EARLIER_PART], part].concat()).await?.to_be_bytes());
            }
            self.publish([&[LAST_PART][..], &count.to_be_bytes(), &sequences, last].concat())
                .await?;
        }
    }

    async fn publish(&self, message: Vec<u8>) -> anyhow::Result<u64> {
        let acknowledgement = self.context.publish(self.subject.clone(), message.into()).await?;
        Ok(acknowledgement.await.context("JetStream did not take an entry")?.sequence)
    }

    /// A consumer can die with its server unnoticed.
    async fn watch(&self, connects: u64, beacon: &str) -> anyhow::Result<Infallible> {
        let (mut last_read, mut known_end) = (None, 0);
        loop {
            self.client.publish(beacon.to_owned(), Bytes::new()).await?;
            sleep(WATCH_INTERVAL).await;
            let is_same = self.client.statistics().connects.load(Relaxed) == connects;
            ensure!(is_same, "the connection to NATS was lost");
            let read = self.read.get();
            let info = timeout(TIMEOUT, self.stream.get_info()).await;
            let info = info.ok().and_then(Result::ok).context("the journal does not answer")?;
            let created = micros(info.created.unix_timestamp_nanos());
            ensure!(
                created == self.created && info.state.last_sequence >= read,
                "JetStream has lost entries"
            );
            let is_stuck = last_read.replace(read) == Some(read) && read < known_end;
            ensure!(!is_stuck || self.is_store_busy(), "the journal's entries have stopped coming");
            known_end = if info.state.messages > 0 { info.state.last_sequence } else { 0 };
        }
    }

    fn is_store_busy(&self) -> bool {
        self.ticket.copies() >= INLET_ENTRIES
    }
}
