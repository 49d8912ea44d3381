//! What a robot tells consoles of its graph. It travels as JSON in a `std_msgs/msg/String`, so
//! that a recording of all of a robot's flows is still a ROS 2 bag.

use std::collections::BTreeMap;

use anyhow::ensure;
use bytes::Bytes;
use flowhub::Schema;
use serde::{Deserialize, Serialize};

use crate::dds::{Profile, cdr};
use crate::names::Channel;
use crate::{definitions, names};

/// The most topics, and the most services, that a console takes from one robot.
const MAX_NAMES: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// What the robot's nodes publish.
    pub outbound: BTreeMap<String, Topic>,
    /// What they subscribe to.
    pub inbound: BTreeMap<String, Topic>,
    /// With their types.
    pub services: BTreeMap<String, String>,
    /// The services that they have clients for, and do not serve themselves.
    pub needs: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topic {
    #[serde(rename = "type")]
    pub type_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub type_hash: Option<String>,
    pub profile: Profile,
    pub is_command: bool,
}

impl Topic {
    pub fn channel(&self, name: &str) -> Channel {
        Channel { type_hash: self.type_hash.clone(), ..Channel::topic(name, &self.type_name) }
    }
}

impl Offer {
    pub fn schema() -> Schema {
        definitions::schema("std_msgs/msg/String", Some("string data\n"))
    }

    pub fn encode(&self) -> Bytes {
        cdr::encode(&serde_json::to_string(self).expect("its keys are strings"))
    }

    pub fn decode(payload: &[u8]) -> anyhow::Result<Offer> {
        let offer: Offer = serde_json::from_str(&cdr::decode::<String>(payload)?)?;
        let topics = || offer.outbound.iter().chain(&offer.inbound);
        let services = || offer.services.iter().chain(&offer.needs);
        ensure!(
            topics().count().max(services().count()) <= MAX_NAMES,
            "it has more than {MAX_NAMES} topics or services"
        );
        for (name, type_name) in
            topics().map(|(name, topic)| (name, &topic.type_name)).chain(services())
        {
            ensure!(names::is_name(name) && names::is_type(type_name), "{name:.80} is not of ROS");
        }
        for (name, Topic { type_hash, .. }) in topics() {
            ensure!(type_hash.as_deref().is_none_or(names::is_type_hash), "{name} has a bad hash");
        }
        Ok(offer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn serving(name: &str) -> Offer {
        Offer { services: [(name.into(), "std_srvs/srv/Empty".into())].into(), ..Offer::default() }
    }

    #[test]
    fn an_offer_names_nothing_outside_its_robot() {
        assert_eq!(Offer::decode(&serving("/a/b").encode()).unwrap(), serving("/a/b"));
        for name in ["2/cmd_vel", "/../other/stop", "/**", ""] {
            assert!(Offer::decode(&serving(name).encode()).is_err(), "{name}");
        }
        assert!(Offer::decode(b"\0\x01\0\0\xff\xff\xff\xff{").is_err());
    }
}
