//! The nodes' endpoints at one moment, by topic.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::side_of;
use crate::bridge::Side;
use crate::names::{self, Channel};
use crate::rtps::{Endpoint, Guid, Profile};

#[derive(Debug, Default)]
pub struct Graph {
    /// By DDS topic.
    pub topics: BTreeMap<String, Users>,
    /// The DDS topics on which a console's bridge shows its robots.
    pub shown: BTreeSet<String>,
}

#[derive(Debug, Default)]
pub struct Users {
    pub writers: Vec<User>,
    pub readers: Vec<User>,
}

/// A node's endpoint.
#[derive(Debug)]
pub struct User {
    pub guid: Guid,
    pub type_name: String,
    pub type_hash: Option<String>,
    pub profile: Profile,
    pub depth: Option<usize>,
}

impl Graph {
    pub(super) fn new(endpoints: Vec<Arc<Endpoint>>) -> Graph {
        let mut graph = Graph::default();
        for endpoint in endpoints {
            let Endpoint { guid, profile, depth, ref topic, .. } = *endpoint;
            match (side_of(guid.prefix), names::type_of(&endpoint.dds_type)) {
                (Some(Side::Console), _) => _ = graph.shown.insert(topic.clone()),
                (None, Some(type_name)) => {
                    let Users { writers, readers } = graph.topics.entry(topic.clone()).or_default();
                    let type_hash = endpoint.type_hash.clone().filter(|it| names::is_type_hash(it));
                    let user = User { guid, type_name, type_hash, profile, depth };
                    if endpoint.is_writer() { writers } else { readers }.push(user);
                }
                _ => {}
            }
        }
        graph
    }

    pub fn writers(&self, topic: &str) -> &[User] {
        self.topics.get(topic).map_or(&[], |users| &users.writers)
    }

    pub fn readers(&self, topic: &str) -> &[User] {
        self.topics.get(topic).map_or(&[], |users| &users.readers)
    }

    pub fn has_writer(&self, topic: &str, guid: Guid) -> bool {
        self.writers(topic).iter().any(|writer| writer.guid == guid)
    }

    /// As the nodes here give it.
    pub fn type_hash(&self, channel: &Channel) -> Option<String> {
        let users = self.writers(&channel.topic).iter().chain(self.readers(&channel.topic));
        users.filter(|it| it.type_name == channel.type_name).find_map(|it| it.type_hash.clone())
    }
}
