//! The records that hubs share, and the Operations by which another hub compares its own with them.
//!
//! Records fall into ranges, each with a digest, so that a hub fetches only the ranges that differ.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{Context, SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::calls::call_all;
use super::status::Status;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::operations::Operation;
use crate::hub::{Input, NodeId, Outcome};
use crate::identity::PublicKey;
use crate::registry::{Placing, Registry, RegistryError, SharedIdentity, StateDir, Successor};
use crate::server::disk::Disk;
use crate::server::hold_store::HoldStore;
use crate::wire::control::Refusal;

const RANGES: usize = 1 << u8::BITS;
/// An answer takes no further range once it has this many records, which are about 150 KB.
const PAGE_RECORDS: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    /// A key without limits. With limits, it is a key that gained them later: a hub that cannot
    /// enforce them reads it as a revocation, and any other as a live key.
    Identity(SharedIdentity),
    /// A key with limits. A hub that cannot enforce them cannot read this, and so never admits it.
    Limited(SharedIdentity),
    Hold(Placing),
    Successor(Successor),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Comparison {
    /// The digest of each range. Empty if all are the caller's.
    pub digests: Vec<String>,
    /// The members of the federation, as far as this hub knows.
    pub hubs: Vec<NodeId>,
    pub bucket_created: Option<String>,
}

/// A registry's shared records at one moment.
pub(super) struct Summary {
    pub size: u64,
    pub ranges: Vec<Vec<Record>>,
    pub digests: Vec<String>,
    pub digest: String,
}

/// This hub's part in its federation, which the backbone's thread shares with the hub's Operations.
pub struct Federation {
    pub status: Status,
    pub mailboxes: Arc<Mailboxes>,
    pub holds: Arc<HoldStore>,
    pub(super) disk: Disk,
    latest: Mutex<Option<Arc<Summary>>>,
}

impl Record {
    fn of_identity(identity: SharedIdentity) -> Vec<Record> {
        let Some(limits) = &identity.limits else { return vec![Record::Identity(identity)] };
        let withdrawal = Record::Identity(SharedIdentity { revoked: true, ..identity.clone() });
        limits
            .were_added
            .then_some(withdrawal)
            .into_iter()
            .chain([Record::Limited(identity)])
            .collect()
    }

    /// What it says of a key, to this hub.
    pub fn identity(&self) -> Option<SharedIdentity> {
        match self {
            Record::Identity(it) => {
                Some(SharedIdentity { revoked: it.revoked && it.limits.is_none(), ..it.clone() })
            }
            Record::Limited(identity) => Some(identity.clone()),
            Record::Hold(_) | Record::Successor(_) => None,
        }
    }

    /// Tells it from every other record, and from itself in another state.
    pub fn name(&self) -> String {
        match self {
            Record::Identity(it) if it.revoked => format!("revoked.{}", hex::encode(it.key.0)),
            Record::Identity(it) => format!("enrolled.{}", hex::encode(it.key.0)),
            Record::Limited(it) => {
                format!("limited.{}.{}", hex::encode(it.key.0), digest_of(&[json!(it).to_string()]))
            }
            Record::Successor(it) => format!("successor.{}", hex::encode(it.key.0)),
            Record::Hold(placing) if placing.released => format!("released.{}", placing.token),
            Record::Hold(placing) => format!("held.{}", placing.token),
        }
    }

    /// All the keys of a name are in one range, so that a replaced key never looks like a clash.
    fn range(&self) -> usize {
        let text = match self {
            Record::Identity(identity) | Record::Limited(identity) => &identity.name,
            Record::Hold(placing) => &placing.token,
            Record::Successor(_) => &self.name(),
        };
        digest(&SHA256, text.as_bytes()).as_ref()[0].into()
    }
}

/// The key, in hexadecimal, that a record of this name may have enrolled.
pub(super) fn enrolled_key(name: &str) -> Option<&str> {
    name.strip_prefix("enrolled.").or(name.strip_prefix("limited."))?.split('.').next()
}

impl Summary {
    fn read(registry: &Registry, size: u64) -> Result<Summary, RegistryError> {
        let identities = registry.shared_identities()?.into_iter().flat_map(Record::of_identity);
        let mut ranges = vec![Vec::new(); RANGES];
        let successors = registry.successors()?.into_iter().map(Record::Successor);
        for record in identities
            .chain(successors)
            .chain(registry.holds().placings()?.into_iter().map(Record::Hold))
        {
            ranges[record.range()].push(record);
        }
        let of_range = |records: &Vec<Record>| {
            let mut names = Vec::from_iter(records.iter().map(Record::name));
            names.sort_unstable();
            digest_of(&names)
        };
        let digests = Vec::from_iter(ranges.iter().map(of_range));
        Ok(Summary { size, ranges, digest: digest_of(&digests), digests })
    }
}

fn digest_of(lines: &[String]) -> String {
    let mut digest = Context::new(&SHA256);
    lines.iter().flat_map(|line| [line.as_bytes(), b"\n"]).for_each(|part| digest.update(part));
    hex::encode(&digest.finish().as_ref()[..16])
}

impl Federation {
    pub fn new(node_id: NodeId, state: &StateDir, holds: &Arc<HoldStore>) -> Arc<Federation> {
        let (status, disk) = (Status::new(node_id), Disk::new(state));
        let (mailboxes, holds) = (holds.mailboxes.clone(), holds.clone());
        Arc::new(Federation { status, mailboxes, holds, disk, latest: Mutex::default() })
    }

    /// Answers a hub that gives the digest of all its records.
    pub async fn compare(&self, digest: &Value) -> Outcome {
        let summary = self.summary().await?;
        let peers = self.mailboxes.ask_control(Input::Peers).await?;
        Ok(json!(Comparison {
            digests: if *digest == summary.digest { Vec::new() } else { summary.digests.clone() },
            hubs: peers.iter().map(|peer| peer.node_id).collect(),
            bucket_created: self.status.state().bucket_created.clone(),
        }))
    }

    /// Gives another hub the records of each range, or of the first few.
    pub async fn fetch(&self, ranges: Vec<u8>) -> Outcome {
        let (summary, mut count) = (self.summary().await?, 0);
        let ranges = ranges.iter().take(RANGES).map(|&range| &summary.ranges[usize::from(range)]);
        let fits = |records: &&Vec<Record>| {
            let has_room = count < PAGE_RECORDS;
            count += records.len();
            has_room
        };
        Ok(json!(Vec::from_iter(ranges.take_while(fits))))
    }

    /// The hubs that the other hubs count as members just now.
    pub async fn members_known_elsewhere(&self, timeout: Duration) -> BTreeSet<NodeId> {
        let digest = json!(self.summary().await.map(|summary| summary.digest.clone()).ok());
        let compare = Operation::CompareRecords.name();
        let answers = call_all::<Comparison>(&self.mailboxes, compare, digest, timeout).await;
        answers.into_iter().filter_map(|(_, answer)| answer).flat_map(|it| it.hubs).collect()
    }

    /// Takes in records from other hubs. Holds and revocations apply even if the disk refuses them.
    /// Of two live keys for one name, the one with the lower `rank` stays.
    pub(super) async fn merge(
        &self,
        records: Vec<Record>,
        rank: impl Fn(&PublicKey) -> Option<u64> + Send + 'static,
    ) -> Result<(), Refusal> {
        let (mut identities, mut placings, mut successors) = (Vec::new(), Vec::new(), Vec::new());
        for record in records {
            match record {
                Record::Hold(placing) => placings.push(placing),
                Record::Successor(successor) => successors.push(successor),
                record => identities.extend(record.identity()),
            }
        }
        let revoked = identities.iter().filter(|identity| identity.revoked);
        revoked.for_each(|identity| self.mailboxes.revoked_keys.push(identity.key));
        let (held, state) = (self.holds.merge(placings).await, self.disk.state.clone());
        if !successors.is_empty() {
            self.disk.run(move |registry| registry.merge_successors(&successors)).await?;
        }
        if !identities.is_empty() {
            let merged = self.disk.run(move |it| state.merge_identities(it, &identities, rank));
            for name in merged.await? {
                tracing::warn!(
                    "{name} was enrolled on two hubs, so one of its two keys is revoked"
                );
            }
        }
        held
    }

    pub(super) async fn summary(&self) -> Result<Arc<Summary>, Refusal> {
        let mut latest = self.latest.lock().await;
        let known = latest.clone();
        let read = self.disk.run(|registry| {
            // Read before the records, so that a change between the two shows next time.
            let size = registry.shared_size()?;
            let current = known.filter(|summary| summary.size == size);
            current.map_or_else(|| Summary::read(registry, size).map(Arc::new), Ok)
        });
        Ok(latest.insert(read.await?).clone())
    }
}
