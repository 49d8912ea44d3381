//! The `[http]` table of the configuration file.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6472);

const MOST_ROBOT_METRICS: usize = 50_000;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// `None` is [`DEFAULT_ADDRESS`] if that is free.
    pub listen: Option<Listen>,
    /// Names that the Host header may have, besides `localhost` and addresses.
    pub hosts: Vec<String>,
    /// Asks for a token even on loopback. Elsewhere the default is one that the hub makes.
    pub token_file: Option<PathBuf>,
    /// `None` is HTTPS if the hub has a certificate and is asked off loopback.
    pub tls: Option<bool>,
    /// How many robots get series of their own.
    pub robot_metrics: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum Listen {
    On(SocketAddr),
    Off,
}

impl Settings {
    /// A problem starts with its key.
    pub fn check(&self) -> Result<(), String> {
        let is_name = |host: &str| {
            let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
            !host.is_empty() && host.chars().all(allowed)
        };
        if let Some(host) = self.hosts.iter().find(|host| !is_name(host)) {
            return Err(format!(
                "http.hosts has {host:?}; give bare names such as \"hub.example.com\", with no \
                 scheme, port or wildcard"
            ));
        }
        match self.robot_metrics {
            0..=MOST_ROBOT_METRICS => Ok(()),
            count => {
                Err(format!("http.robot_metrics is {count}; make it {MOST_ROBOT_METRICS} or fewer"))
            }
        }
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Listen, String> {
        match text.trim() {
            off if off.eq_ignore_ascii_case("off") => Ok(Listen::Off),
            address => address.parse().map(Listen::On).map_err(|_| {
                format!(
                    "{text:?} is neither an address, such as \"{DEFAULT_ADDRESS}\", nor \"off\""
                )
            }),
        }
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Listen, String> {
        text.parse()
    }
}
