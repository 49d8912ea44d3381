//! Keeps the registry in step with each linked hub, whatever the bucket has lost and whether or not
//! the two have the same one. A hub only fetches what it lacks; the other does the same.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::calls::{self, is_heard};
use super::records::{Comparison, Federation, Record, Summary};
use super::status::{Backbone, Status};
use crate::engine::mailboxes::Mailboxes;
use crate::hub::operations::Operation;
use crate::hub::{Input, NodeId, PeerCall};
use crate::identity::PublicKey;
use crate::registry::SharedIdentity;
use crate::time::Time;
use crate::wire::control::{Refusal, RefusalCode};

const INTERVAL: Duration = Duration::from_millis(500);
const STARTING_INTERVAL: Duration = Duration::from_millis(50);
/// Every hub that runs has sent a beacon by then.
const LISTENING_TIME: Duration = Duration::from_millis(300);
const STARTING_TIME: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(2);
/// Two hubs do not notice at the same moment that their bucket has been replaced.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// A difference that lasts this long is a problem.
const GRACE: Duration = Duration::from_secs(5);
/// The bucket may lack the latest holds, so it is relied on only after no hub is heard for this long.
const ALONE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Peer {
    /// Since when each range has differed. In a busy federation some range always does, but not for long.
    differing: HashMap<u8, Instant>,
    failure: Option<(Instant, String)>,
    /// What was compared when the last fetch was merged. The same again would bring nothing.
    merged: Option<(String, Vec<String>, bool)>,
    other_bucket_since: Option<Instant>,
    has_answered: bool,
}

/// Drops `is_starting` once every known hub has been compared with.
pub async fn run(own: &Federation, is_starting: Sender<()>) -> Option<()> {
    let (status, started) = (&own.status, Instant::now());
    let (mut is_starting, mut alone_since) = (Some(is_starting), None);
    let mut peers: HashMap<NodeId, Peer> = HashMap::new();
    loop {
        let hubs = own.mailboxes.ask_control(Input::Peers).await.ok()?;
        let heard = hubs.iter().filter(|hub| is_heard(hub.state)).map(|hub| hub.node_id);
        peers = heard.map(|node| (node, peers.remove(&node).unwrap_or_default())).collect();
        let rounds = peers.iter_mut().map(|(&node, peer)| async move {
            let outcome = peer.compare(node, own).await;
            peer.note_outcome(node, outcome);
            peer.failure.is_none()
        });
        let has_compared = join_all(rounds).await.contains(&true);
        report(&peers, status);

        let has_only_bucket = peers.is_empty() && status.state().bucket_created.is_some();
        alone_since = has_only_bucket.then(|| alone_since.unwrap_or_else(Instant::now));
        if has_compared || alone_since.is_some_and(|since| since.elapsed() > ALONE_TIME) {
            _ = own.holds.catch_up().await;
        }

        let has_answered = |node| peers.get(node).is_some_and(|peer| peer.has_answered);
        let has_all = started.elapsed() >= LISTENING_TIME
            && hubs.iter().all(|hub| has_answered(&hub.node_id));
        let is_alone = status.state().backbone != Backbone::Connected;
        is_starting.take_if(|_| has_all || is_alone || started.elapsed() > STARTING_TIME);
        tokio::time::sleep(if is_starting.is_some() { STARTING_INTERVAL } else { INTERVAL }).await;
    }
}

fn report(peers: &HashMap<NodeId, Peer>, status: &Status) {
    let lasting = |(node, peer): (&NodeId, &Peer)| Some((node.to_string(), peer.problem()?));
    let now: BTreeMap<_, _> = peers.iter().filter_map(lasting).collect();
    let before = std::mem::replace(&mut status.state().differing_hubs, now.clone());
    for (node, cause) in now.iter().filter(|(node, _)| !before.contains_key(*node)) {
        tracing::warn!("hub {node} may have other identities or holds than this one: {cause}");
    }
}

impl Peer {
    async fn compare(&mut self, node: NodeId, hub: &Federation) -> anyhow::Result<()> {
        let (remote, own) = (Remote { node, mailboxes: &hub.mailboxes }, hub.summary().await?);
        let theirs: Comparison = remote.call(Operation::CompareRecords, json!(own.digest)).await?;
        hub.mailboxes.tell_control(Input::LearnOfHubs(theirs.hubs));

        let pairs = (0..=u8::MAX).zip(own.digests.iter().zip(&theirs.digests));
        let ranges = Vec::from_iter(pairs.filter(|(_, (a, b))| a != b).map(|(range, _)| range));
        let since = |range| self.differing.get(&range).copied().unwrap_or_else(Instant::now);
        self.differing = ranges.iter().map(|&range| (range, since(range))).collect();
        let buckets = hub.status.state().bucket_created.clone().zip(theirs.bucket_created);
        let since = self.other_bucket_since.unwrap_or_else(Instant::now);
        self.other_bucket_since = buckets.filter(|(own, theirs)| own != theirs).map(|_| since);
        let has_other_bucket = self.other_bucket_since.is_some() && since.elapsed() > SETTLING_TIME;
        let compared = Some((own.digest.clone(), theirs.digests, has_other_bucket));
        if ranges.is_empty() || compared == self.merged {
            return Ok(());
        }

        let fetched = remote.fetch(&ranges).await?;
        let news = news(&*hub.summary().await?, &ranges, fetched, has_other_bucket);
        // Any order will do, if all hubs have the same.
        let rank = |key: &PublicKey| key.0.first_chunk().copied().map(u64::from_be_bytes);
        hub.merge(news, rank).await?;
        self.merged = compared;
        Ok(())
    }

    fn note_outcome(&mut self, node: NodeId, outcome: anyhow::Result<()>) {
        let refusal = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref::<Refusal>);
        let is_older = refusal.is_some_and(|refusal| refusal.code == RefusalCode::NoSuchOperation);
        match outcome {
            Err(error) if !is_older => {
                let since = self.failure.take().map_or_else(Instant::now, |failure| failure.0);
                self.failure = Some((since, error.to_string()));
                return;
            }
            Err(_) if !self.has_answered => {
                tracing::warn!("hub {node} shares only through the bucket until it is upgraded");
            }
            _ => {}
        }
        (self.failure, self.has_answered) = (None, true);
    }

    fn problem(&self) -> Option<String> {
        if let Some((since, cause)) = &self.failure {
            let oldest = self.differing.values().fold(since, Ord::min);
            return (oldest.elapsed() > GRACE).then(|| cause.clone());
        }
        let is_lasting = self.differing.values().any(|since| since.elapsed() > GRACE);
        is_lasting.then(|| "the two have not come to agree; see the problems of both".into())
    }
}

#[derive(Clone, Copy)]
struct Remote<'a> {
    node: NodeId,
    mailboxes: &'a Mailboxes,
}

impl Remote<'_> {
    async fn call<T: DeserializeOwned>(self, name: Operation, params: Value) -> anyhow::Result<T> {
        let (operation, deadline) = (name.name().into(), Time::now() + TIMEOUT);
        let call = PeerCall { node: self.node, operation, params, deadline };
        let answer = calls::call(self.mailboxes, call).await?;
        serde_json::from_value(answer).context("its answer cannot be read")
    }

    async fn fetch(self, mut ranges: &[u8]) -> anyhow::Result<Vec<Record>> {
        let mut records = Vec::new();
        while !ranges.is_empty() {
            let page: Vec<Vec<Record>> = self.call(Operation::FetchRecords, json!(ranges)).await?;
            ensure!((1..=ranges.len()).contains(&page.len()), "it answered for other ranges");
            ranges = &ranges[page.len()..];
            records.extend(page.into_iter().flatten());
        }
        Ok(records)
    }
}

/// The fetched records that this hub lacks. A second live key for a name is left to the bucket if
/// the hubs may have the same one, since two rules at once could revoke both keys.
fn news(own: &Summary, ranges: &[u8], fetched: Vec<Record>, takes_clashes: bool) -> Vec<Record> {
    let own = || ranges.iter().flat_map(|&range| &own.ranges[usize::from(range)]);
    let all: Vec<SharedIdentity> = own().chain(&fetched).filter_map(Record::identity).collect();
    let revoked: HashSet<_> = all.iter().filter(|it| it.revoked).map(|it| it.key).collect();
    let mut live: HashMap<&str, HashSet<PublicKey>> = HashMap::new();
    for identity in all.iter().filter(|it| !revoked.contains(&it.key)) {
        live.entry(&identity.name).or_default().insert(identity.key);
    }
    let known: HashSet<_> = own().map(Record::name).collect();
    let is_news = |record: &Record| match record.identity() {
        _ if known.contains(&record.name()) => false,
        // The limits of a revoked key are taken too, or the two hubs' records would never agree.
        Some(it) if it.limits.is_some() && revoked.contains(&it.key) => true,
        Some(it) if !it.revoked => {
            !revoked.contains(&it.key) && (takes_clashes || live[&*it.name].len() == 1)
        }
        _ => true,
    };
    fetched.into_iter().filter(is_news).collect()
}
