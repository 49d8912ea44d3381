//! The flows that a caller may read, on any hub, with all that is needed to decode them. A
//! subscription would tell the same, but would have every publisher start sending.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Semaphore;

use super::Observer;
use super::paging::read;
use crate::flow::name::Pattern;
use crate::hub::operations::Operation;
use crate::hub::{HubCall, Input, Outcome, Viewer};
use crate::server::federation::calls::call_all;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::frame::Codec;
use crate::wire::originals::Original;
use crate::wire::qos::Schema;

pub const MOST_FLOWS: usize = 10_000;
pub const MOST_PATTERNS: usize = 64;
/// Of names and schemas. As JSON they still fit one reply.
const MOST_BYTES: usize = 6 << 20;
const MOST_CALLS: usize = 64;
const OTHER_HUBS_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// With none, every flow.
    pub patterns: Vec<String>,
    /// That of the caller's last answer.
    pub digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub digest: String,
    /// `None` if the query had this digest.
    pub catalog: Option<Catalog>,
}

#[derive(Default, Hash, Serialize, Deserialize)]
pub struct Catalog {
    pub flows: BTreeMap<Arc<str>, Entry>,
    pub schemas: Vec<Arc<Schema>>,
    /// More flows match than one catalog holds.
    pub truncated: bool,
}

#[derive(Hash, Serialize, Deserialize)]
pub struct Entry {
    pub codec: Codec,
    pub latched: bool,
    /// An index into the catalog's schemas.
    pub schema: Option<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub originals: Vec<Original>,
}

/// Catalogs are open to every client, so they take no place from the listings.
pub struct Calls {
    open: Semaphore,
    scanning: Semaphore,
}

impl Default for Calls {
    fn default() -> Calls {
        Calls { open: Semaphore::new(MOST_CALLS), scanning: Semaphore::new(1) }
    }
}

struct Builder<'a> {
    viewer: &'a Viewer,
    catalog: Catalog,
    schema_indices: HashMap<Arc<Schema>, usize>,
    bytes: usize,
}

pub async fn answer(observer: &Observer, operation: Operation, call: &HubCall) -> Outcome {
    let invalid = |problem: String| Refusal::new(RefusalCode::Invalid, problem);
    let Query { mut patterns, digest: known } = read(&call.params)?;
    if patterns.len() > MOST_PATTERNS {
        return Err(invalid(format!("give at most {MOST_PATTERNS} patterns")));
    } else if patterns.is_empty() {
        patterns.push("/**".into());
    }
    let _place = observer.0.catalogs.open.try_acquire().map_err(|_| {
        let message = format!("{MOST_CALLS} catalogs are under way; try again in a moment");
        Refusal::new(RefusalCode::LimitReached, message)
    })?;
    let is_for_hub = operation == Operation::ShareCatalog;
    let mut builder = Builder::new(&call.viewer);
    for pattern in &patterns {
        let pattern = Pattern::parse(pattern).map_err(|error| invalid(error.to_string()))?;
        builder.scan(observer, &pattern, is_for_hub).await?;
    }
    if is_for_hub {
        return Ok(json!(builder.catalog));
    }
    if observer.0.federation.is_some() {
        let (share, query) = (Operation::ShareCatalog.name(), Query { patterns, digest: None });
        let mut others =
            call_all(&observer.0.mailboxes, share, json!(query), OTHER_HUBS_TIMEOUT).await;
        others.sort_unstable_by_key(|other| other.0);
        others.into_iter().flat_map(|other| other.1).for_each(|other| builder.merge(other));
    }
    let hasher = std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new();
    let digest = format!("{:016x}", hasher.hash_one(&builder.catalog));
    let catalog = (known.as_ref() != Some(&digest)).then_some(builder.catalog);
    Ok(json!(Answer { digest, catalog }))
}

impl Builder<'_> {
    fn new(viewer: &Viewer) -> Builder<'_> {
        Builder { viewer, catalog: Catalog::default(), schema_indices: HashMap::new(), bytes: 0 }
    }

    async fn scan(
        &mut self,
        observer: &Observer,
        pattern: &Pattern,
        is_for_hub: bool,
    ) -> Result<(), Refusal> {
        let mut left = None;
        while !left.as_ref().is_some_and(std::ops::Range::is_empty) && !self.catalog.truncated {
            // One slice at a time in all, however many callers there are.
            let _turn = observer.0.catalogs.scanning.acquire().await;
            let slice = |reply| Input::Flows(pattern.clone(), left, reply);
            let (flows, rest) = observer.0.mailboxes.ask_control(slice).await?;
            for flow in flows.into_iter().filter(|flow| flow.may_export || !is_for_hub) {
                let (codec, latched, originals) = (flow.codec, flow.grant.latched, flow.originals);
                self.add(flow.name, Entry { codec, latched, schema: None, originals }, flow.schema);
            }
            left = Some(rest);
        }
        Ok(())
    }

    fn merge(&mut self, Catalog { flows, schemas, truncated }: Catalog) {
        for (name, entry) in flows {
            let schema = entry.schema.and_then(|index| schemas.get(index)).cloned();
            self.add(name, entry, schema);
        }
        self.catalog.truncated |= truncated;
    }

    fn add(&mut self, name: Arc<str>, entry: Entry, schema: Option<Arc<Schema>>) {
        let Catalog { flows, schemas, truncated } = &mut self.catalog;
        if flows.contains_key(&name) || !self.viewer.sees_flow(&name, &entry.originals) {
            return;
        }
        let known = schema.as_ref().and_then(|schema| self.schema_indices.get(schema)).copied();
        let new = schema.filter(|_| known.is_none());
        let labels = |it: &Schema| it.name.len() + it.encoding.len() + it.definition_encoding.len();
        // JSON may need six bytes for one of a label.
        let bytes = name.len()
            + entry.originals.iter().map(|original| original.name.len() + 16).sum::<usize>()
            + new.as_ref().map_or(0, |schema| schema.definition.len() + 3 * labels(schema));
        if flows.len() == MOST_FLOWS || self.bytes + bytes > MOST_BYTES {
            *truncated = true;
            return;
        }
        self.bytes += bytes;
        let added = new.map(|schema| {
            self.schema_indices.insert(schema.clone(), schemas.len());
            schemas.push(schema);
            schemas.len() - 1
        });
        flows.insert(name, Entry { schema: known.or(added), ..entry });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_is_listed_once_and_the_catalog_is_bounded() {
        let viewer = Viewer::default();
        let build = |count: usize, schemas: usize| {
            let mut builder = Builder::new(&viewer);
            let schemas = Vec::from_iter((0..schemas).map(|index| {
                let definition = vec![0; if schemas > 2 { 64 << 10 } else { 10 }];
                Arc::new(Schema { name: index.to_string(), definition, ..Schema::default() })
            }));
            for (index, schema) in (0..count).zip(schemas.iter().cycle()) {
                let entry =
                    Entry { codec: Codec::Binary, latched: false, schema: None, originals: vec![] };
                builder.add(format!("/a/{index}").into(), entry, Some(schema.clone()));
            }
            let Catalog { flows, schemas, truncated } = builder.catalog;
            (flows.len(), schemas.len(), truncated)
        };
        assert_eq!(build(MOST_FLOWS, 2), (MOST_FLOWS, 2, false));
        assert_eq!(build(MOST_FLOWS + 1, 2), (MOST_FLOWS, 2, true));
        assert_eq!(build(200, 200), (95, 95, true));
    }
}
