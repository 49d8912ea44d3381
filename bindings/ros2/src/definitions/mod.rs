//! Finds the full definition of a message type: in the installed packages, or else from a node
//! that uses it.

mod description;
mod text;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flowhub::Schema;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::dds::{Caller, Domain, Graph, Guid, cdr};
use crate::log::note;
use crate::names::{self, Channel};

const SERVICE_TYPE: &str = "type_description_interfaces/srv/GetTypeDescription";
/// A node's topics can be discovered just before its services.
const DISCOVERY_TIME: Duration = Duration::from_millis(500);
/// A node answers only while it spins.
const ANSWER_TIME: Duration = Duration::from_millis(1500);
/// A node keeps only ten requests.
const MAX_ASKING: usize = 8;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);

pub struct Definitions {
    /// By name and hash, since a type can change when its nodes restart.
    searches: Mutex<HashMap<(String, Option<String>), SharedSearch>>,
    asking: Semaphore,
    domain: Arc<Domain>,
}

type SharedSearch = Arc<tokio::sync::Mutex<Search>>;

#[derive(Default)]
struct Search {
    found: Option<Arc<str>>,
    failures: u32,
    failed_at: Option<Instant>,
}

/// As rosbag2 writes it in MCAP.
pub fn schema(type_name: &str, definition: Option<&str>) -> Schema {
    Schema {
        name: type_name.into(),
        encoding: "cdr".into(),
        definition_encoding: "ros2msg".into(),
        definition: definition.unwrap_or_default().into(),
    }
}

impl Definitions {
    pub fn new(domain: Arc<Domain>) -> Definitions {
        Definitions { searches: Mutex::default(), asking: Semaphore::new(MAX_ASKING), domain }
    }

    /// After a failure it waits ever longer before it looks again.
    pub async fn find(&self, channel: &Channel) -> Option<Arc<str>> {
        let (type_name, hash) = (&*channel.type_name, self.domain.graph().type_hash(channel));
        let key = (type_name.to_owned(), hash.clone());
        let search = self.searches.lock().unwrap().entry(key).or_default().clone();
        let mut search = search.lock().await;
        let pause = (FIRST_RETRY * (1 << search.failures.min(10)) / 2).min(LAST_RETRY);
        if search.found.is_some() || search.failed_at.is_some_and(|at| at.elapsed() < pause) {
            return search.found.clone();
        }
        let prefixes = std::env::var_os("AMENT_PREFIX_PATH").unwrap_or_default();
        let prefixes: Vec<_> = std::env::split_paths(&prefixes).collect();
        let mut found = text::assemble(type_name, |name| text::installed(&prefixes, name));
        if let (None, Some(hash)) = (&found, hash) {
            found = self.ask(type_name, hash, search.failures as usize).await;
        }
        search.found = found.map(Arc::from);
        if search.found.is_none() {
            (search.failures, search.failed_at) = (search.failures + 1, Some(Instant::now()));
            if search.failures == 1 {
                note!(
                    "found no definition of {type_name}, so viewers cannot decode it; \
                     source the workspace's setup.bash before starting the bridge"
                );
            }
        }
        search.found.clone()
    }

    /// Waits until [`find`](Definitions::find) succeeds.
    pub async fn find_eventually(&self, channel: &Channel) {
        while self.find(channel).await.is_none() {
            tokio::time::sleep(FIRST_RETRY).await;
        }
    }

    /// Each attempt asks another of the nodes that use the type.
    async fn ask(&self, type_name: &str, hash: String, attempt: usize) -> Option<String> {
        let mut services = Vec::new();
        let is_known = self.domain.until(|graph| {
            services = describers(graph, &hash);
            !services.is_empty()
        });
        timeout(DISCOVERY_TIME, is_known).await.ok()?;
        let service = &services[attempt % services.len()];
        let _turn = self.asking.acquire().await;
        let mut caller = Caller::open(&self.domain, service, SERVICE_TYPE);
        caller.introduced().await;
        caller.send(&cdr::encode(&(type_name, hash, true))).ok()?;
        let (_, reply) = timeout(ANSWER_TIME, caller.next()).await.ok()?;
        let reply: description::Reply = cdr::decode(&reply).ok()?;
        text::assemble(type_name, |name| reply.text_of(name))
    }
}

/// The services of the processes that have an endpoint of this type.
fn describers(graph: &Graph, hash: &str) -> Vec<String> {
    let endpoints = graph.topics.values().flat_map(|it| it.writers.iter().chain(&it.readers));
    let users: Vec<_> = endpoints.filter(|it| it.type_hash.as_deref() == Some(hash)).collect();
    let is_user = |guid: Guid| users.iter().any(|user| user.guid.prefix == guid.prefix);
    let services = graph.topics.iter().filter(|(topic, endpoints)| {
        topic.ends_with("/get_type_descriptionRequest")
            && endpoints.readers.iter().any(|server| is_user(server.guid))
    });
    services.filter_map(|(topic, _)| names::service_of(topic)).map(String::from).collect()
}
