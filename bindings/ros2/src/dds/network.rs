//! Where the bridge looks for nodes, by ROS's own variables.

use std::fmt;

use anyhow::{Context, bail, ensure};

const MAX_DOMAIN: u16 = 232;

#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    pub(super) domain: u16,
    pub(super) is_localhost_only: bool,
    /// Hosts, each perhaps with a port.
    pub(super) peers: Vec<String>,
}

impl Network {
    pub const HELP: &str = "It also reads ROS_DOMAIN_ID, ROS_AUTOMATIC_DISCOVERY_RANGE, \
        ROS_LOCALHOST_ONLY, ROS_STATIC_PEERS and AMENT_PREFIX_PATH.";

    pub fn from_environment() -> anyhow::Result<Network> {
        Network::from_variables(|name| std::env::var(name).unwrap_or_default())
    }

    fn from_variables(get: impl Fn(&str) -> String) -> anyhow::Result<Network> {
        let get = |name| get(name).trim().to_owned();
        let domain =
            match &*get("ROS_DOMAIN_ID") {
                "" => 0,
                text => (text.parse().ok().filter(|&domain| domain <= MAX_DOMAIN)).with_context(
                    || format!("ROS_DOMAIN_ID is {text:?}, not a number from 0 to {MAX_DOMAIN}"),
                )?,
            };
        let is_localhost_only = match &*get("ROS_AUTOMATIC_DISCOVERY_RANGE") {
            _ if get("ROS_LOCALHOST_ONLY") == "1" => true,
            "LOCALHOST" => true,
            "" | "SUBNET" | "SYSTEM_DEFAULT" => false,
            other => bail!(
                "ROS_AUTOMATIC_DISCOVERY_RANGE is {other:?}; the bridge needs LOCALHOST or SUBNET"
            ),
        };
        ensure!(
            get("ROS_DISCOVERY_SERVER").is_empty(),
            "ROS_DISCOVERY_SERVER is set, and the bridge cannot use a Discovery Server"
        );
        ensure!(
            get("ROS_SECURITY_ENABLE") != "true",
            "ROS_SECURITY_ENABLE is true, and the bridge cannot use DDS Security"
        );
        ensure!(
            !get("RMW_IMPLEMENTATION").starts_with("rmw_zenoh"),
            "RMW_IMPLEMENTATION is Zenoh's, and the bridge needs nodes that use DDS"
        );
        let peers = get("ROS_STATIC_PEERS");
        let peers = peers.split(';').map(str::trim).filter(|peer| !peer.is_empty());
        Ok(Network { domain, is_localhost_only, peers: peers.map(String::from).collect() })
    }

    /// This and the ports below are those of RTPS 2.5, section 9.6.2.3.
    pub(super) fn multicast_port(&self) -> u16 {
        7400 + 250 * self.domain
    }

    /// Where the first participants on a host listen for discovery.
    pub(super) fn ports(&self, participants: u16) -> impl Iterator<Item = u16> + use<> {
        let first = self.multicast_port() + 10;
        (0..participants).filter_map(move |index| first.checked_add(2 * index))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let range = if self.is_localhost_only { "this host" } else { "this subnet" };
        write!(formatter, "ROS domain {} on {range}", self.domain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> anyhow::Result<Network> {
        Network::from_variables(|asked| if asked == name { value } else { "" }.into())
    }

    #[test]
    fn it_follows_the_variables_of_ros() {
        assert_eq!(with("", "").unwrap().to_string(), "ROS domain 0 on this subnet");
        assert_eq!(with("ROS_DOMAIN_ID", "232").unwrap().domain, 232);
        assert!(with("ROS_LOCALHOST_ONLY", "1").unwrap().is_localhost_only);
        assert!(with("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST").unwrap().is_localhost_only);
        assert_eq!(with("ROS_STATIC_PEERS", "a; b:7410;").unwrap().peers, ["a", "b:7410"]);
    }

    #[test]
    fn it_names_a_variable_that_it_cannot_follow() {
        for (name, value) in [
            ("ROS_DOMAIN_ID", "233"),
            ("ROS_DOMAIN_ID", "one"),
            ("ROS_AUTOMATIC_DISCOVERY_RANGE", "OFF"),
            ("ROS_AUTOMATIC_DISCOVERY_RANGE", "localhost"),
            ("ROS_DISCOVERY_SERVER", "127.0.0.1:11811"),
            ("ROS_SECURITY_ENABLE", "true"),
            ("RMW_IMPLEMENTATION", "rmw_zenoh_cpp"),
        ] {
            assert!(with(name, value).unwrap_err().to_string().contains(name));
        }
    }
}
