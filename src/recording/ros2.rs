//! What ROS 2 expects of a bag: its topics' names and types, and the QoS that they were offered with.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::yaml;
use crate::wire::qos::MAX_KEEP_LAST;
use crate::{Class, Qos, Schema};

pub const PROFILE: &str = "ros2";
pub const ENCODING: &str = "cdr";
/// A channel's metadata has a YAML list here, with the QoS of each of the topic's publishers.
pub const QOS_KEY: &str = "offered_qos_profiles";
/// rmw's limit, less room for a suffix.
const LONGEST_TOPIC_BYTES: usize = 240;
/// ROS's own default.
const VOLATILE_DEPTH: u32 = 10;

/// Whether a flow with this schema carries ROS 2 messages.
pub fn is_message(schema: Option<&Schema>) -> bool {
    schema.is_some_and(|schema| {
        let is_described = match &*schema.definition_encoding {
            "ros2msg" | "ros2idl" => !schema.name.is_empty(),
            "" => schema.name.contains('/'),
            _ => false,
        };
        schema.encoding == ENCODING && is_described
    })
}

/// The nearest name that ROS allows: letters, digits and `_`, with no segment that starts with a digit.
pub fn legal_topic(name: &str) -> String {
    let mut topic = String::new();
    for segment in crate::flow::name::segments(name) {
        topic += if segment.starts_with(|it: char| it.is_ascii_digit()) { "/_" } else { "/" };
        topic.extend(segment.chars().map(|it| if it.is_ascii_alphanumeric() { it } else { '_' }));
    }
    topic.truncate(LONGEST_TOPIC_BYTES);
    topic.trim_end_matches('/').into()
}

/// Gives each flow a legal topic of its own, and another if it changes its type.
#[derive(Default)]
pub struct Topics {
    by_flow: HashMap<(Arc<str>, String), Arc<str>>,
    taken: HashSet<Arc<str>>,
    copies: HashMap<String, u32>,
}

impl Topics {
    pub fn of(&mut self, flow: &Arc<str>, type_name: &str) -> Arc<str> {
        let add = || {
            let base = legal_topic(flow);
            let mut topic = Arc::from(&*base);
            while !self.taken.insert(Arc::clone(&topic)) {
                let copy = self.copies.entry(base.clone()).or_insert(1);
                *copy += 1;
                topic = format!("{base}_{copy}").into();
            }
            topic
        };
        self.by_flow.entry((flow.clone(), type_name.into())).or_insert_with(add).clone()
    }
}

/// Policies are numbers, which every release reads. A time of zero is none.
pub fn offered_qos(qos: &Qos) -> String {
    // Nodes subscribe to commands as reliable, and would not match a best-effort player.
    let reliability = if qos.is_reliable() || qos.class == Class::Command { 1 } else { 2 };
    let (durability, depth) = if qos.latched { (1, qos.keep_last) } else { (2, VOLATILE_DEPTH) };
    // A best-effort flow has a TTL whether or not its topic had a lifespan.
    let lifespan = qos.ttl.filter(|_| qos.is_reliable()).unwrap_or_default();
    let (seconds, nanos) = (lifespan.as_secs(), lifespan.subsec_nanos());
    format!(
        "- history: 1\n  depth: {depth}\n  reliability: {reliability}\n  durability: {durability}\n  \
         deadline:\n    sec: 0\n    nsec: 0\n  lifespan:\n    sec: {seconds}\n    nsec: {nanos}\n  \
         liveliness: 1\n  liveliness_lease_duration:\n    sec: 0\n    nsec: 0\n  \
         avoid_ros_namespace_conventions: false"
    )
}

/// A policy counts if every publisher offers it. rosbag2 writes one as a number up to Iron, and as
/// a word since Jazzy.
pub fn read_qos(profiles: &str) -> Qos {
    let scalars = yaml::scalars(profiles).unwrap_or_default();
    let values = |key| yaml::values(&scalars, key);
    let all_offer = |policy, spellings: [&str; 2]| {
        values(policy).next().is_some() && values(policy).all(|value| spellings.contains(&value))
    };
    let is_best_effort = all_offer("reliability", ["2", "best_effort"]);
    let qos = if is_best_effort { Qos::telemetry() } else { Qos::reliable() };
    if !all_offer("durability", ["1", "transient_local"]) {
        return qos;
    }
    // Each publisher keeps its own last messages. Some middleware does not tell how many.
    let beyond_one = values("depth").filter_map(|depth| depth.parse::<u32>().ok()?.checked_sub(1));
    let kept = beyond_one.fold(values("durability").count() as u32, u32::saturating_add);
    let keeps_all = values("history").any(|history| matches!(history, "2" | "keep_all"));
    qos.keep_last(if keeps_all { MAX_KEEP_LAST } else { kept.min(MAX_KEEP_LAST) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policies_count_when_every_publisher_offers_them_and_depths_add_up() {
        let latched = "- history: 3\n  depth: 0\n  reliability: 1\n  durability: 1\n";
        let sensor = "- history: keep_last\n  reliability: best_effort\n  durability: volatile\n";
        let kept = |count| Qos::reliable().keep_last(count);
        for (profiles, expected) in [
            (latched, kept(1)),
            (&latched.repeat(3), kept(3)),
            (&format!("{latched}- {{depth: 5, durability: \"transient_local\"}}"), kept(6)),
            ("- {history: keep_all, durability: 1}", kept(MAX_KEEP_LAST)),
            ("- {depth: 4000000000, durability: 1}", kept(MAX_KEEP_LAST)),
            (sensor, Qos::telemetry()),
            (&format!("{latched}{sensor}"), Qos::reliable()),
            ("", Qos::reliable()),
            ("- [", Qos::reliable()),
        ] {
            assert_eq!(read_qos(profiles), expected, "{profiles}");
        }
    }

    #[test]
    fn what_is_offered_reads_back() {
        for qos in [Qos::reliable(), Qos::telemetry(), Qos::reliable().keep_last(7)] {
            assert_eq!(read_qos(&offered_qos(&qos)), qos);
        }
        assert_eq!(read_qos(&offered_qos(&Qos::command())), Qos::reliable());
    }

    #[test]
    fn each_flow_and_type_has_a_legal_topic_of_its_own() {
        let mut topics = Topics::default();
        let flows = [
            ("/amr-7/scan", "A"),
            ("/amr.7/scan", "A"),
            ("/amr-7/scan", "B"),
            ("/amr-7/scan", "A"),
            ("/7/größe", "A"),
        ];
        let expected =
            ["/amr_7/scan", "/amr_7/scan_2", "/amr_7/scan_3", "/amr_7/scan", "/_7/gr__e"];
        assert_eq!(flows.map(|(flow, name)| topics.of(&flow.into(), name).to_string()), expected);
    }
}
