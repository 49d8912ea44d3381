//! Keeps the registry in step with the federation's key-value bucket.
//!
//! The bucket only grows: a key is enrolled and later revoked, a hold placed and later released,
//! each under a name of its own. So the order of writes settles nothing but a clash of names, and
//! any hub can refill a bucket that was lost. Each value has a MAC under the hub key, so access to
//! NATS lets no one in.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail};
use async_nats::Client;
use async_nats::connection::State as Connection;
use async_nats::jetstream::stream::{Config, DiscardPolicy};
use async_nats::jetstream::{ErrorCode, kv};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use ring::{hkdf, hmac};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::jetstream::{self, TIMEOUT};
use super::records::{Federation, Record, enrolled_key};
use super::settings::Settings;
use crate::identity::{PublicKey, SecretKey};

/// Asking costs less than a watch that may have died with its server unnoticed.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const PUTS_AT_ONCE: usize = 64;
const HUB_KEY: &str = "hub";
/// For an account that demands a limit. A record takes about 330 bytes.
const USUAL_MAX_BYTES: i64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Signed {
    record: String,
    mac: String,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the hubs of the federation {0:?} have another hub key; prepare this one with `flowhub restore` of \
     a backup of theirs, or give it a federation of its own with `fleet` under [nats]"
)]
struct OtherFederation(String);

pub struct Bucket {
    client: Client,
    settings: Settings,
    hub: Arc<Federation>,
    hub_key: PublicKey,
    mac_key: hmac::Key,
    store: Option<kv::Store>,
    seen: Seen,
}

/// What this hub has seen of the bucket. It starts afresh whenever the bucket may have lost any.
#[derive(Default)]
struct Seen {
    /// When the bucket was made, which tells it from one that has taken its place.
    created: i128,
    /// How often the client had connected at the last reading. A server that restarts may have
    /// lost its last records, and then gives their revisions to others.
    connects: u64,
    read_through: u64,
    /// The revision of each sound record that the bucket is known to have.
    known: HashMap<String, u64>,
    /// The size of the registry's shared tables when all of them were last in the bucket.
    shared_at: Option<u64>,
}

impl Bucket {
    pub fn new(client: Client, settings: Settings, key: &SecretKey, hub: Arc<Federation>) -> Self {
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(key.as_bytes());
        let mac_key = secret.expand(&[b"flowhub bucket"], hmac::HMAC_SHA256);
        let mac_key = mac_key.expect("one block is within HKDF's limit").into();
        let (hub_key, seen) = (key.public(), Seen::default());
        Bucket { client, settings, hub, hub_key, mac_key, store: None, seen }
    }

    /// For a hub that is starting. Only a bucket of another federation's is an error.
    pub async fn catch_up(&mut self) -> Result<(), String> {
        match self.pull().await {
            Err(error) if error.is::<OtherFederation>() => Err(error.to_string()),
            _ => Ok(()),
        }
    }

    pub async fn keep_in_step(mut self) {
        let mut failures = 0u32;
        loop {
            if self.client.connection_state() == Connection::Connected {
                let outcome = self.pull_and_push().await;
                failures = if outcome.is_ok() { 0 } else { failures.saturating_add(1) };
                self.store.take_if(|_| failures > 0);
                // The first may be no more than an election among the servers.
                if failures != 1 {
                    self.report(outcome.err());
                }
            }
            if failures > 0 || self.client.connection_state() != Connection::Connected {
                self.hub.status.state().bucket_created = None;
            }
            sleep(POLL_INTERVAL * (1 + failures.min(4))).await;
        }
    }

    fn report(&self, error: Option<anyhow::Error>) {
        let problem = error.as_ref().map(jetstream::describe);
        let before =
            std::mem::replace(&mut self.hub.status.state().bucket_problem, problem.clone());
        match (before, problem) {
            (None, Some(problem)) => {
                tracing::warn!(
                    "identities and holds are not being shared through the bucket: {problem}"
                )
            }
            (Some(_), None) => tracing::info!("identities and holds are being shared again"),
            _ => {}
        }
    }

    async fn open(&mut self) -> anyhow::Result<kv::Store> {
        if let Some(store) = &self.store {
            return Ok(store.clone());
        }
        self.create().await?;
        let context = jetstream::context(&self.client, &self.settings);
        let store = context.get_key_value(self.settings.name()).await?;
        let own = self.hub_key.to_string();
        match store.get(HUB_KEY).await? {
            None => _ = store.create(HUB_KEY, own.into()).await?,
            Some(theirs) if theirs == own => {}
            Some(_) => bail!(OtherFederation(self.settings.name().into())),
        }
        Ok(self.store.insert(store).clone())
    }

    /// Makes the bucket if there is none. What the settings leave open is fitted to the server.
    async fn create(&self) -> anyhow::Result<()> {
        // A bucket's layout, since `create_key_value` cannot read the replies of servers before 2.10.
        let config = Config {
            name: format!("KV_{}", self.settings.name()),
            subjects: vec![format!("$KV.{}.>", self.settings.name())],
            max_bytes: self.settings.max_bytes.map_or(-1, |bytes| bytes as i64),
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            allow_rollup: true,
            deny_delete: true,
            ..Default::default()
        };
        let limit = |code, bytes| {
            (code == ErrorCode::STREAM_MAX_BYTES_REQUIRED && bytes < 0).then_some(USUAL_MAX_BYTES)
        };
        jetstream::open((&self.client, &self.settings), config, "the bucket", limit).await.map(drop)
    }

    /// Takes in all that is new at once, so that a replaced key never looks like a clash.
    async fn pull(&mut self) -> anyhow::Result<()> {
        let store = self.open().await?;
        let connects = self.client.statistics().connects.load(Relaxed);
        let stream = store.stream.get_info().await.context("the bucket does not answer")?;
        let (created, last) = (stream.created.unix_timestamp_nanos(), stream.state.last_sequence);
        // Besides the records, it has the hub key.
        let was_purged = stream.state.messages <= self.seen.known.len() as u64;
        let is_same = (created, connects) == (self.seen.created, self.seen.connects);
        self.hub.status.state().bucket_created = Some(created.to_string());
        if !is_same || last < self.seen.read_through || was_purged {
            self.seen = Seen { created, connects, ..Seen::default() };
            self.store.take_if(|_| was_purged);
        }
        if last == self.seen.read_through || stream.state.messages == 0 {
            return Ok(());
        }
        let mut watch = store.watch_all_from_revision(self.seen.read_through + 1).await?;
        let (mut records, mut through, mut is_current) = (Vec::new(), last, false);
        while !is_current {
            let entry = timeout(TIMEOUT, watch.next()).await.ok().flatten();
            let entry = entry.context("the bucket stopped in mid-reading")??;
            (through, is_current) = (entry.revision, entry.seen_current);
            if let Some(record) = self.verify(&entry) {
                self.seen.known.insert(entry.key, entry.revision);
                records.push(record);
            } else if self.seen.known.remove(&entry.key).is_some() {
                // Deleted or spoilt, so it is put again if this hub has it.
                self.seen.shared_at = None;
            }
        }
        let mut enrolled = HashMap::<String, u64>::new();
        for (name, &revision) in &self.seen.known {
            if let Some(key) = enrolled_key(name) {
                let first = enrolled.entry(key.into()).or_insert(revision);
                *first = revision.min(*first);
            }
        }
        let revision = move |key: &PublicKey| enrolled.get(&hex::encode(key.0)).copied();
        self.hub.merge(records, revision).await?;
        self.seen.read_through = through;
        Ok(())
    }

    async fn pull_and_push(&mut self) -> anyhow::Result<()> {
        self.pull().await?;
        let summary = self.hub.summary().await?;
        if Some(summary.size) == self.seen.shared_at {
            return Ok(());
        }
        let store = self.open().await?;
        let is_enrolment = |record: &&Record| record.identity().is_some_and(|it| !it.revoked);
        let (enrolments, urgent): (Vec<_>, _) =
            summary.ranges.iter().flatten().partition(is_enrolment);
        // A key's successor must not be seen before its revocation.
        for mut records in [urgent, enrolments] {
            records.retain(|record| !self.seen.known.contains_key(&record.name()));
            let puts = records.into_iter().map(|record| {
                let put = store.put(record.name(), self.sign(record).into());
                put.map_ok(|revision| (record.name(), revision))
            });
            let put: Vec<_> =
                stream::iter(puts).buffer_unordered(PUTS_AT_ONCE).try_collect().await?;
            self.seen.known.extend(put);
        }
        self.seen.shared_at = Some(summary.size);
        Ok(())
    }

    fn sign(&self, record: &Record) -> Vec<u8> {
        let record = serde_json::to_string(record).expect("a record has only string keys");
        let mac = BASE64_STANDARD.encode(hmac::sign(&self.mac_key, record.as_bytes()));
        serde_json::to_vec(&Signed { record, mac }).expect("it is a plain struct")
    }

    fn verify(&self, entry: &kv::Entry) -> Option<Record> {
        let Signed { record, mac } = serde_json::from_slice(&entry.value).ok()?;
        hmac::verify(&self.mac_key, record.as_bytes(), &BASE64_STANDARD.decode(mac).ok()?).ok()?;
        serde_json::from_str(&record).ok().filter(|record: &Record| record.name() == entry.key)
    }
}
