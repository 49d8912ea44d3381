//! What hubs share, and the Operations by which another hub compares its records with this one's.
//!
//! Records fall into ranges, each with a digest, so that a hub fetches only the ranges that differ.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{Context, SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::disk::Disk;
use crate::engine::mailboxes::Mailboxes;
use crate::hub::{HubCall, NodeId};
use crate::identity::PublicKey;
use crate::registry::{Placing, Registry, RegistryError, SharedIdentity, StateDir};
use crate::wire::control::{Refusal, RefusalCode};

/// For hubs alone. It takes the digest of all the caller's records, and gives a `Comparison`.
pub const COMPARE: &str = "/hub/records/compare";
/// For hubs alone. It takes ranges, and gives the records of each, or of the first few.
pub const FETCH: &str = "/hub/records/fetch";
const RANGES: usize = 1 << u8::BITS;
/// An answer takes no further range once it has this many records, which are about 150 KB.
const PAGE_RECORDS: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    Identity(SharedIdentity),
    Hold(Placing),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Comparison {
    /// The digest of each range. Empty if all are the caller's.
    pub digests: Vec<String>,
    /// The members of the fleet, as far as this hub knows.
    pub hubs: Vec<NodeId>,
    pub bucket_created: Option<String>,
}

/// A registry's shared records at one moment.
pub(super) struct Summary {
    size: u64,
    pub ranges: Vec<Vec<Record>>,
    pub digests: Vec<String>,
    pub digest: String,
}

pub(super) struct OwnRecords {
    pub disk: Disk,
    latest: Mutex<Option<Arc<Summary>>>,
}

impl Record {
    /// Tells it from every other record, and from itself in another state.
    pub fn name(&self) -> String {
        match self {
            Record::Identity(identity) => identity_name(&identity.key, identity.revoked),
            Record::Hold(placing) if placing.released => format!("released.{}", placing.token),
            Record::Hold(placing) => format!("held.{}", placing.token),
        }
    }

    /// All the keys of a name are in one range, so that a replaced key never looks like a clash.
    fn range(&self) -> usize {
        let text = match self {
            Record::Identity(identity) => &identity.name,
            Record::Hold(placing) => &placing.token,
        };
        digest(&SHA256, text.as_bytes()).as_ref()[0].into()
    }
}

pub(super) fn split(records: Vec<Record>) -> (Vec<SharedIdentity>, Vec<Placing>) {
    let (mut identities, mut placings) = (Vec::new(), Vec::new());
    for record in records {
        match record {
            Record::Identity(identity) => identities.push(identity),
            Record::Hold(placing) => placings.push(placing),
        }
    }
    (identities, placings)
}

pub(super) fn identity_name(key: &PublicKey, revoked: bool) -> String {
    format!("{}.{}", if revoked { "revoked" } else { "enrolled" }, hex::encode(key.0))
}

impl Summary {
    fn read(registry: &Registry, size: u64) -> Result<Summary, RegistryError> {
        let identities = registry.shared_identities()?.into_iter().map(Record::Identity);
        let mut ranges = vec![Vec::new(); RANGES];
        for record in identities.chain(registry.holds().placings()?.into_iter().map(Record::Hold)) {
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

    fn page(&self, ranges: &[u8]) -> Vec<&Vec<Record>> {
        let ranges = ranges.iter().take(RANGES).map(|&range| &self.ranges[usize::from(range)]);
        let mut count = 0;
        let fits = |records: &&Vec<Record>| {
            let has_room = count < PAGE_RECORDS;
            count += records.len();
            has_room
        };
        ranges.take_while(fits).collect()
    }
}

fn digest_of(lines: &[String]) -> String {
    let mut digest = Context::new(&SHA256);
    lines.iter().flat_map(|line| [line.as_bytes(), b"\n"]).for_each(|part| digest.update(part));
    hex::encode(&digest.finish().as_ref()[..16])
}

impl OwnRecords {
    pub fn new(state: StateDir) -> OwnRecords {
        OwnRecords { disk: Disk::new(state), latest: Mutex::default() }
    }

    /// The hubs that the other hubs count as members just now.
    pub async fn members_known_elsewhere(
        &self,
        mailboxes: &Arc<Mailboxes>,
        patience: Duration,
    ) -> BTreeSet<NodeId> {
        let digest = self.summary().await.map(|summary| summary.digest.clone()).ok();
        let answers = super::call_all(mailboxes, (COMPARE, json!(digest)), patience).await;
        let answers = answers.into_iter().filter_map(|it| Comparison::deserialize(it.1?).ok());
        answers.flat_map(|answer| answer.hubs).collect()
    }

    pub async fn summary(&self) -> anyhow::Result<Arc<Summary>> {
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

/// Serves [`COMPARE`] and [`FETCH`].
pub async fn answer(mailboxes: &Mailboxes, call: &HubCall) -> Result<Value, Refusal> {
    let Some(outlet) = mailboxes.fleet.as_ref().filter(|_| call.is_from_hub()) else {
        let message = format!("only hubs call {}", call.operation);
        return Err(Refusal::new(RefusalCode::Forbidden, message));
    };
    let summary = outlet.records.summary().await;
    let summary = summary.map_err(|error| Refusal::new(RefusalCode::Failed, error))?;
    if &*call.operation == FETCH {
        let ranges = Vec::deserialize(&call.params);
        let ranges = ranges.map_err(|error| Refusal::new(RefusalCode::Invalid, error))?;
        return Ok(json!(summary.page(&ranges)));
    }
    let peers = mailboxes.visit_directory(|directory, _| directory.peers()).await;
    Ok(json!(Comparison {
        digests: if call.params == summary.digest { Vec::new() } else { summary.digests.clone() },
        hubs: peers.into_iter().flatten().map(|peer| peer.node_id).collect(),
        bucket_created: outlet.shared.state().bucket_created.clone(),
    }))
}
