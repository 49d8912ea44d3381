//! How an MCAP channel describes a flow, in both directions.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::wire::originals::Original;
use crate::{Codec, FlowInfo, Qos, Schema};

const QOS_KEY: &str = "flowhub.qos";
const CODEC_KEY: &str = "flowhub.codec";
const PUBLISHER_KEY: &str = "flowhub.publisher";
const ORIGINALS_KEY: &str = "flowhub.originals";
/// rosbag2 keeps a YAML list here, with the QoS of each of the topic's publishers.
const ROS2_QOS_KEY: &str = "offered_qos_profiles";
const ROS1_LATCHED_KEY: &str = "latching";
const JSON: &str = "json";

/// One channel of a recording.
#[derive(Clone, Debug)]
pub struct Channel {
    /// As in the file, where it may be any text.
    pub topic: String,
    /// As recorded by flowhub or ROS. Reliable if the file does not say.
    pub qos: Qos,
    /// Known only in flowhub's own recordings.
    pub publisher: Option<String>,
    /// The earlier names of a replay that was recorded. `None` if the file's list is unreadable.
    pub originals: Option<Vec<Original>>,
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
    pub messages: u64,
}

impl Channel {
    /// `schema` has the channel's message encoding, and is otherwise empty if there is none.
    pub(super) fn new(record: &mcap::records::Channel, schema: Arc<Schema>, messages: u64) -> Self {
        let metadata = &record.metadata;
        let is_json = metadata.get(CODEC_KEY).unwrap_or(&record.message_encoding) == JSON;
        Channel {
            topic: record.topic.clone(),
            qos: metadata.get(QOS_KEY).map_or_else(|| ros_qos(metadata), |json| own_qos(json)),
            publisher: metadata.get(PUBLISHER_KEY).cloned(),
            originals: (metadata.get(ORIGINALS_KEY))
                .map_or(Some(Vec::new()), |json| serde_json::from_str(json).ok()),
            codec: if is_json { Codec::Json } else { Codec::Binary },
            schema: Some(schema).filter(|schema| **schema != Schema::default()),
            messages,
        }
    }
}

/// A QoS that cannot be read may be a command's, so it is given the care that commands get.
fn own_qos(json: &str) -> Qos {
    serde_json::from_str(json)
        .ok()
        .filter(|qos: &Qos| qos.check().is_ok())
        .unwrap_or(Qos::command())
}

/// rosbag2 writes a policy as a number up to Iron, and as a word since Jazzy.
fn ros_qos(metadata: &BTreeMap<String, String>) -> Qos {
    let profiles = metadata.get(ROS2_QOS_KEY).map_or("", String::as_str);
    let all_offer = |policy: &str, spellings: [&str; 2]| {
        let mut values = profiles
            .lines()
            .filter_map(|line| line.trim_start_matches([' ', '-']).split_once(':'))
            .filter(|(key, _)| *key == policy)
            .peekable();
        values.peek().is_some() && values.all(|(_, value)| spellings.contains(&value.trim()))
    };
    let is_latched = all_offer("durability", ["1", "transient_local"])
        || metadata.get(ROS1_LATCHED_KEY).is_some_and(|value| value == "1" || value == "true");
    let is_best_effort = all_offer("reliability", ["2", "best_effort"]);
    Qos { latched: is_latched, ..if is_best_effort { Qos::telemetry() } else { Qos::reliable() } }
}

pub(super) fn message_encoding(flow: &FlowInfo) -> &str {
    match flow.schema.as_ref().map_or("", |schema| &schema.encoding) {
        "" if flow.codec == Codec::Json => JSON,
        encoding => encoding,
    }
}

/// Leaves out a schema that only names the message encoding, which MCAP keeps in the channel.
pub(super) fn schema(flow: &FlowInfo) -> Option<&Schema> {
    flow.schema.as_deref().filter(|schema| {
        !(schema.name.is_empty()
            && schema.definition_encoding.is_empty()
            && schema.definition.is_empty())
    })
}

pub(super) fn metadata(flow: &FlowInfo) -> BTreeMap<String, String> {
    let qos = serde_json::to_string(&flow.qos).expect("a QoS has only string keys");
    let codec = if flow.codec == Codec::Json { JSON } else { "binary" };
    let mut metadata = BTreeMap::new();
    metadata.insert(QOS_KEY.into(), qos);
    metadata.insert(CODEC_KEY.into(), codec.into());
    metadata.insert(PUBLISHER_KEY.into(), flow.publisher.to_string());
    if !flow.originals.is_empty() {
        metadata.insert(ORIGINALS_KEY.into(), serde_json::json!(flow.originals).to_string());
    }
    metadata
}

#[cfg(test)]
mod tests {
    use super::*;

    fn qos_of(key: &str, value: &str) -> Qos {
        ros_qos(&[(key.to_owned(), value.to_owned())].into())
    }

    #[test]
    fn ros_policies_count_when_every_publisher_offers_them() {
        let latched = "- history: 3\n  reliability: 1\n  durability: 1\n";
        let sensor = "- history: keep_last\n  reliability: best_effort\n  durability: volatile\n";
        assert_eq!(qos_of(ROS2_QOS_KEY, latched), Qos::reliable().latched());
        assert_eq!(
            qos_of(ROS2_QOS_KEY, "- durability: transient_local"),
            Qos::reliable().latched()
        );
        assert_eq!(qos_of(ROS2_QOS_KEY, sensor), Qos::telemetry());
        assert_eq!(qos_of(ROS2_QOS_KEY, &format!("{latched}{sensor}")), Qos::reliable());
        assert_eq!(qos_of(ROS2_QOS_KEY, ""), Qos::reliable());
        assert_eq!(qos_of(ROS1_LATCHED_KEY, "1"), Qos::reliable().latched());
        assert_eq!(qos_of(ROS1_LATCHED_KEY, "0"), Qos::reliable());
    }

    #[test]
    fn an_unreadable_qos_is_taken_for_a_command() {
        assert_eq!(own_qos(r#"{"class":"newer"}"#), Qos::command());
    }
}
