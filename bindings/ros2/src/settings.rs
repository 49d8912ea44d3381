//! The TOML file: which names cross the bridge, and on what terms.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use flowhub::flow::name::Pattern;
use flowhub::units::duration;
use flowhub::{Class, Priority, Qos};
use serde::Deserialize;

use crate::names::{action_part, is_token, last_segment};

pub const MAX_DEPTH: usize = 1000;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    allow: Option<Names>,
    deny: Option<Names>,
    /// What may go from a console to a robot: messages, commands and calls.
    inbound: Option<Names>,
    #[serde(default, rename = "rule")]
    rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    names: Names,
    pub class: Option<Class>,
    pub max_rate_hz: Option<f64>,
    pub priority: Option<Priority>,
    pub depth: Option<usize>,
    #[serde(default, deserialize_with = "duration")]
    pub ttl: Option<Duration>,
    #[serde(default, deserialize_with = "duration")]
    pub deadline: Option<Duration>,
    #[serde(default, deserialize_with = "duration")]
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "OneOrMore")]
struct Names(Vec<Pattern>);

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected a pattern such as "/camera/**", or a list of them"#)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl Settings {
    pub fn load(path: &Path) -> anyhow::Result<Settings> {
        let read = || Settings::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Settings> {
        let settings: Settings = toml::from_str(text)?;
        for (number, rule) in (1..).zip(&settings.rules) {
            rule.check().with_context(|| format!("rule {number}"))?;
        }
        Ok(settings)
    }

    pub fn allows(&self, name: &str) -> bool {
        self.allow.as_ref().is_none_or(|names| names.cover(name))
            && !self.deny.as_ref().is_some_and(|names| names.cover(name))
    }

    pub fn allows_inbound(&self, name: &str) -> bool {
        self.allows(name) && self.inbound.as_ref().is_none_or(|names| names.cover(name))
    }

    /// The first that matches.
    pub fn rule(&self, name: &str) -> Rule {
        self.rules.iter().find(|rule| rule.names.cover(name)).cloned().unwrap_or_default()
    }

    /// The hub makes any `cmd_vel` a command, whatever a rule says.
    pub fn is_command(&self, name: &str) -> bool {
        last_segment(name) == "cmd_vel" || self.rule(name).class == Some(Class::Command)
    }
}

impl Rule {
    /// Replaces whatever the rule sets.
    pub fn adjust(&self, mut qos: Qos) -> Qos {
        qos.ttl = self.ttl.or(qos.ttl);
        qos.deadline = self.deadline.or(qos.deadline);
        qos.priority = self.priority.unwrap_or(qos.priority);
        self.max_rate_hz.map_or(qos, |hertz| qos.max_rate(hertz).burst(1))
    }

    fn check(&self) -> anyhow::Result<()> {
        self.adjust(Qos::reliable()).check().map_err(anyhow::Error::msg)?;
        let depth = self.depth.unwrap_or(1);
        ensure!((1..=MAX_DEPTH).contains(&depth), "the depth must be from 1 to {MAX_DEPTH}");
        ensure!(
            self.timeout.is_none_or(|timeout| !timeout.is_zero() && timeout <= MAX_TIMEOUT),
            "the timeout must be above zero and at most 24h"
        );
        ensure!(
            self.class != Some(Class::Stored),
            r#"write class = "reliable" here, and class = "stored" in a QoS rule of the hub"#
        );
        ensure!(
            self.priority != Some(Priority::Urgent),
            r#"only commands are urgent; write priority = "high" or class = "command""#
        );
        Ok(())
    }
}

impl Names {
    /// An action's name stands for its topics and services too.
    fn cover(&self, name: &str) -> bool {
        let action = action_part(name).map_or(name, |(action, _)| action);
        self.0.iter().any(|pattern| pattern.covers(name) || pattern.covers(action))
    }
}

impl TryFrom<OneOrMore> for Names {
    type Error = anyhow::Error;

    fn try_from(texts: OneOrMore) -> anyhow::Result<Names> {
        let texts = match texts {
            OneOrMore::One(text) => vec![text],
            OneOrMore::More(texts) => texts,
        };
        let parse = |text: &String| {
            let pattern = Pattern::parse(text)?;
            // A denial that can match nothing would leave its names open.
            ensure!(
                pattern.literals().all(is_token),
                "{text:?} can match no ROS name: those have only letters, digits and _"
            );
            Ok(pattern)
        };
        texts.iter().map(parse).collect::<anyhow::Result<_>>().map(Names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_beats_an_allowance_and_covers_a_whole_action() {
        let text = "\u{feff}allow = '/a/**'\r\ndeny = ['/a/go']\r\ninbound = ['/a/in', '/b']\r\n";
        let settings = Settings::parse(text).unwrap();
        let names = ["/a/out", "/a/in", "/b", "/a/go/_action/send_goal"];
        assert_eq!(names.map(|name| settings.allows(name)), [true, true, false, false]);
        assert_eq!(names.map(|name| settings.allows_inbound(name)), [false, true, false, false]);
    }

    #[test]
    fn an_empty_list_allows_nothing() {
        let settings = Settings::parse("inbound = []").unwrap();
        assert!(settings.allows("/scan") && !settings.allows_inbound("/cmd_vel"));
    }

    #[test]
    fn the_first_rule_that_matches_holds() {
        let text = "[[rule]]\nnames = '/a'\ndepth = 3\n[[rule]]\nnames = '/*'\nclass = 'command'";
        let settings = Settings::parse(text).unwrap();
        assert_eq!(settings.rule("/a").depth, Some(3));
        let names = ["/a", "/b", "/b/c", "/b/cmd_vel"];
        assert_eq!(names.map(|name| settings.is_command(name)), [false, true, false, true]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("denny = []", "denny"),
            ("deny = 'scan'", "write a path"),
            ("deny = '/cam*'", "whole segments"),
            ("deny = '/amr-7/**'", "no ROS name"),
            ("deny = 3", "a pattern"),
            ("[[rule]]\ndepth = 1", "names"),
            ("[[rule]]\nnames = '/a'\ndepth = 0", "rule 1: the depth"),
            ("[[rule]]\nnames = '/a'\nmax_rate_hz = nan", "the rate"),
            ("[[rule]]\nnames = '/a'\nttl = 5", "with its unit"),
            ("[[rule]]\nnames = '/a'\ntimeout = '2d'", "24h"),
            ("[[rule]]\nnames = '/a'\npriority = 'urgent'", "only commands"),
        ] {
            let error = format!("{:#}", Settings::parse(text).unwrap_err());
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
