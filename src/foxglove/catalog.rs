//! Keeps the list of flows up to date, for as long as a viewer is connected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use tokio::sync::{Notify, watch};

use crate::hub::operations::Operation;
use crate::server::observer::catalog::{Answer, Catalog, MOST_FLOWS, Query};
use crate::{Client, Codec, FlowInfo, RefusalCode, Schema};

const INTERVAL: Duration = Duration::from_millis(500);
/// A large hub is asked less often: the pause is this many times as long as its answer took.
const PAUSE_FACTOR: u32 = 10;
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Listing {
    pub flows: Arc<BTreeMap<Arc<str>, Description>>,
    /// Why it is incomplete or out of date.
    pub warning: Option<String>,
}

/// A flow that returns with another of these becomes another channel.
#[derive(Clone, PartialEq)]
pub struct Description {
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
    pub is_latched: bool,
}

impl Description {
    pub fn decodes(&self, flow: &FlowInfo) -> bool {
        self.codec == flow.codec && self.schema == flow.schema
    }
}

impl From<Catalog> for Listing {
    fn from(Catalog { flows, schemas, truncated }: Catalog) -> Listing {
        let flows = flows.into_iter().map(|(name, entry)| {
            let schema = entry.schema.and_then(|index| schemas.get(index)).cloned();
            (name, Description { codec: entry.codec, schema, is_latched: entry.latched })
        });
        let warning = truncated.then(|| {
            format!(
                "Not all flows are listed, since the limit is {MOST_FLOWS}, or 6 MiB of schemas. \
                 Give `flowhub foxglove` a narrower pattern."
            )
        });
        Listing { flows: Arc::new(flows.collect()), warning }
    }
}

pub async fn check(client: &Client, patterns: &[String]) -> anyhow::Result<()> {
    let Err(error) = fetch(client, patterns, None).await else { return Ok(()) };
    match error.downcast_ref().and_then(crate::Error::code) {
        Some(RefusalCode::NoSuchOperation) => {
            anyhow::bail!("the hub is too old to list its flows' schemas; upgrade it")
        }
        Some(RefusalCode::Forbidden | RefusalCode::Invalid) => {
            Err(error.context("cannot list the flows"))
        }
        _ => Ok(()),
    }
}

pub async fn follow(
    client: &Client,
    patterns: &[String],
    listing: &watch::Sender<Listing>,
    wanted: &Notify,
) {
    let mut digest = None;
    loop {
        if listing.is_closed() {
            (digest, _) = (None, listing.send_replace(Listing::default()));
            wanted.notified().await;
        }
        let started = Instant::now();
        match fetch(client, patterns, digest.take()).await {
            Ok(answer) => {
                digest = Some(answer.digest);
                answer.catalog.map(|catalog| listing.send_replace(catalog.into()));
            }
            Err(error) => {
                let warning = format!("The list of flows may be out of date: {error}");
                listing.send_modify(|listing| listing.warning = Some(warning));
            }
        }
        let pause = if digest.is_some() { started.elapsed() * PAUSE_FACTOR } else { INTERVAL };
        tokio::time::sleep(pause.clamp(INTERVAL, LONGEST_INTERVAL)).await;
    }
}

async fn fetch(
    client: &Client,
    patterns: &[String],
    digest: Option<String>,
) -> anyhow::Result<Answer> {
    client.wait_connected_async(Duration::ZERO).await?;
    let query = json!(Query { patterns: patterns.into(), digest });
    Ok(serde_json::from_value(client.call_async(Operation::Catalog.name(), query, TIMEOUT).await?)?)
}
