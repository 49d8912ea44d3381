//! The names of one thing in ROS, in DDS and at the hub.

use flowhub::flow::name::MAX_NAME_BYTES;

/// Under a robot's name: the flow with its offer, and the Operation that gives definitions.
pub const OFFER: &str = "/_flowhub/offer";
pub const DEFINITION: &str = "/_flowhub/definition";

/// What a console sends to a robot's topic goes on `/ROBOT/TOPIC/_from/CONSOLE`. A name has one
/// publisher, and the robot and several consoles may all publish the same topic.
pub const FROM: &str = "/_from/";

/// A console that serves a robot's service keeps the empty flow `/ROBOT/SERVICE/_served/CONSOLE` open.
pub const SERVED: &str = "/_served/";

/// The last segments of the services that every node has.
const NODE_SERVICES: [&str; 9] = [
    "describe_parameters",
    "get_logger_levels",
    "get_parameter_types",
    "get_parameters",
    "get_type_description",
    "list_parameters",
    "set_logger_levels",
    "set_parameters",
    "set_parameters_atomically",
];

/// A DDS topic and its type.
#[derive(Clone, Debug, PartialEq)]
pub struct Channel {
    pub topic: String,
    /// As ROS writes it: `std_msgs/msg/String`.
    pub type_name: String,
    /// If it is not given, the bridge announces the one that the nodes on the topic have.
    pub type_hash: Option<String>,
}

impl Channel {
    pub fn topic(name: &str, type_name: &str) -> Channel {
        Channel { topic: dds_topic(name), type_name: type_name.into(), type_hash: None }
    }

    pub fn requests(service: &str, type_name: &str) -> Channel {
        Channel {
            topic: dds_requests(service),
            type_name: format!("{type_name}_Request"),
            type_hash: None,
        }
    }

    pub fn replies(service: &str, type_name: &str) -> Channel {
        Channel {
            topic: format!("rr{service}Reply"),
            type_name: format!("{type_name}_Response"),
            type_hash: None,
        }
    }

    pub fn dds_type(&self) -> String {
        let (module, name) = self.type_name.rsplit_once('/').unwrap_or_default();
        format!("{}::dds_::{name}_", module.replace('/', "::"))
    }
}

pub fn dds_topic(name: &str) -> String {
    format!("rt{name}")
}

pub fn dds_requests(service: &str) -> String {
    format!("rq{service}Request")
}

pub fn topic_of(dds_topic: &str) -> Option<&str> {
    dds_topic.strip_prefix("rt").filter(|name| is_name(name))
}

/// The service whose requests go on this DDS topic.
pub fn service_of(dds_topic: &str) -> Option<&str> {
    dds_topic.strip_prefix("rq")?.strip_suffix("Request").filter(|name| is_name(name))
}

pub fn type_of(dds_type: &str) -> Option<String> {
    let (module, name) = dds_type.strip_suffix('_')?.split_once("::dds_::")?;
    Some(format!("{}/{name}", module.replace("::", "/"))).filter(|name| is_type(name))
}

/// Whether it is an absolute ROS name, other than those that the bridge keeps for itself.
pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && !name.starts_with("/_flowhub/")
        && name.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_token))
}

pub fn is_type(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES && name.split('/').count() == 3 && name.split('/').all(is_token)
}

pub fn is_type_hash(text: &str) -> bool {
    text.len() <= MAX_NAME_BYTES && is_token(text)
}

pub fn is_token(text: &str) -> bool {
    text.starts_with(|first: char| !first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// A client's name as ROS can write it.
pub fn token(client: &str) -> String {
    let token = client.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    if is_token(&token) { token } else { format!("_{token}") }
}

pub fn last_segment(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

pub fn is_node_service(name: &str) -> bool {
    NODE_SERVICES.contains(&last_segment(name))
}

/// The action that a topic or service belongs to, and which part of it that is.
pub fn action_part(name: &str) -> Option<(&str, &str)> {
    name.rsplit_once("/_action/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_go_to_dds_and_back() {
        let replies = Channel::replies("/go/_action/send_goal", "nav/action/Go_SendGoal");
        assert_eq!(replies.topic, "rr/go/_action/send_goalReply");
        assert_eq!(replies.dds_type(), "nav::action::dds_::Go_SendGoal_Response_");
        assert_eq!(type_of(&replies.dds_type()), Some(replies.type_name));
    }

    #[test]
    fn what_is_not_of_ros_has_no_name() {
        for topic in ["ros_discovery_info", "rt", "rt/", "rt/a//b", "rt/*", "rt/1a", "rt/a b"] {
            assert_eq!(topic_of(topic), None, "{topic}");
        }
        for dds_type in ["Shape", "a::dds_::B_", "..::msg::dds_::B_", "a::msg::dds_::../B_"] {
            assert_eq!(type_of(dds_type), None, "{dds_type}");
        }
        assert_eq!(service_of("rq/a/RequestRequest"), Some("/a/Request"));
    }

    #[test]
    fn every_client_has_a_token() {
        assert_eq!(["amr7", "amr-7.b", "7"].map(token), ["amr7", "amr_7_b", "_7"]);
    }
}
