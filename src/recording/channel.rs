//! How an MCAP channel describes a flow, in both directions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::ros2;
use crate::wire::originals::Original;
use crate::{Codec, FlowInfo, Qos, Schema};

const QOS_KEY: &str = "flowhub.qos";
const CODEC_KEY: &str = "flowhub.codec";
const PUBLISHER_KEY: &str = "flowhub.publisher";
const ORIGINALS_KEY: &str = "flowhub.originals";
/// Where the topic is not the flow's name, since ROS would not allow that.
const NAME_KEY: &str = "flowhub.name";
const ROS1_LATCHED_KEY: &str = "latching";
const JSON: &str = "json";

/// One channel of a recording.
#[derive(Clone, Debug)]
pub struct Channel {
    /// The flow's name if the file has it, and otherwise its topic, which may be any text.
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

/// Gathers the channels of several files.
#[derive(Default)]
pub(super) struct Channels {
    all: BTreeMap<u32, Channel>,
    ids: HashMap<(String, *const Schema, BTreeMap<String, String>), u32>,
    /// A fleet's thousands of channels have few schemas between them.
    schemas: HashSet<Arc<Schema>>,
}

impl Channels {
    pub fn share(&mut self, schema: Schema) -> Arc<Schema> {
        let shared = self.schemas.get(&schema).cloned().unwrap_or_else(|| Arc::new(schema));
        self.schemas.insert(shared.clone());
        shared
    }

    /// Gives the channel's id. `schema` has been [shared](Channels::share).
    pub fn add(
        &mut self,
        record: mcap::records::Channel,
        schema: &Arc<Schema>,
        messages: u64,
    ) -> u32 {
        let key = (record.topic.clone(), Arc::as_ptr(schema), record.metadata.clone());
        let id = *self.ids.entry(key).or_insert(self.all.len() as u32);
        let channel = self.all.entry(id).or_insert_with(|| Channel::new(&record, schema.clone()));
        channel.messages = channel.messages.saturating_add(messages);
        id
    }

    pub fn finish(self) -> BTreeMap<u32, Channel> {
        self.all
    }
}

impl Channel {
    /// `schema` has the channel's message encoding, and is otherwise empty if there is none.
    fn new(record: &mcap::records::Channel, schema: Arc<Schema>) -> Self {
        let metadata = &record.metadata;
        let is_json = metadata.get(CODEC_KEY).unwrap_or(&record.message_encoding) == JSON;
        Channel {
            topic: metadata.get(NAME_KEY).unwrap_or(&record.topic).clone(),
            qos: metadata.get(QOS_KEY).map_or_else(|| ros_qos(metadata), |json| own_qos(json)),
            publisher: metadata.get(PUBLISHER_KEY).cloned(),
            originals: (metadata.get(ORIGINALS_KEY))
                .map_or(Some(Vec::new()), |json| serde_json::from_str(json).ok()),
            codec: if is_json { Codec::Json } else { Codec::Binary },
            schema: Some(schema).filter(|schema| **schema != Schema::default()),
            messages: 0,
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

fn ros_qos(metadata: &BTreeMap<String, String>) -> Qos {
    let qos = ros2::read_qos(metadata.get(ros2::QOS_KEY).map_or("", String::as_str));
    let is_latched = metadata.get(ROS1_LATCHED_KEY).is_some_and(|it| it == "1" || it == "true");
    if is_latched { qos.latched() } else { qos }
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

pub(super) fn metadata(flow: &FlowInfo, topic: &str) -> BTreeMap<String, String> {
    let qos = serde_json::to_string(&flow.qos).expect("a QoS has only string keys");
    let codec = if flow.codec == Codec::Json { JSON } else { "binary" };
    let mut metadata = BTreeMap::new();
    metadata.insert(QOS_KEY.into(), qos);
    metadata.insert(CODEC_KEY.into(), codec.into());
    metadata.insert(PUBLISHER_KEY.into(), flow.publisher.to_string());
    if !flow.originals.is_empty() {
        metadata.insert(ORIGINALS_KEY.into(), serde_json::json!(flow.originals).to_string());
    }
    if *flow.name != *topic {
        metadata.insert(NAME_KEY.into(), flow.name.to_string());
    }
    if ros2::is_message(flow.schema.as_deref()) {
        metadata.insert(ros2::QOS_KEY.into(), ros2::offered_qos(&flow.qos));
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
    fn ros_1_says_whether_a_topic_is_latched() {
        assert_eq!(qos_of(ROS1_LATCHED_KEY, "1"), Qos::reliable().latched());
        assert_eq!(qos_of(ROS1_LATCHED_KEY, "0"), Qos::reliable());
    }

    #[test]
    fn an_unreadable_qos_is_taken_for_a_command() {
        assert_eq!(own_qos(r#"{"class":"newer"}"#), Qos::command());
    }
}
