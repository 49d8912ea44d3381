//! The `[[access]]`, `[[qos]]`, `[[quota]]` and `[[hold]]` tables. Of each kind, the first rule in
//! the file that matches decides alone: nothing is merged, and no later rule is looked at.

mod hidden;
mod spelling;

use std::time::Duration;

use serde::Deserialize;

pub use spelling::{Mention, Misspelling, misspellings};

use super::selector::{IdentityPattern, Names, list};
use crate::flow::WINDOW_BYTES;
use crate::identity::Role;
use crate::units;
use crate::wire::qos::{Class, Priority};

/// Of each kind. They are tried one by one for each new flow.
const MAX_RULES: usize = 1024;

/// Room for raw 720p video at 30 Hz, or six of the largest messages.
const ROBOT_BYTES_PER_SECOND: u64 = 100_000_000;

/// The longest TTL and deadline that a command of any name may have.
pub(super) const LONGEST_COMMAND_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Publish,
    /// Publish with the command class.
    Command,
    Subscribe,
    Serve,
    Call,
}

/// A client's name and role.
pub type Subject<'a> = (&'a str, Role);

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub access: Vec<AccessRule>,
    pub qos: Vec<QosRule>,
    pub quota: Vec<QuotaRule>,
    pub hold: Vec<HoldRule>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccessRule {
    #[serde(default, deserialize_with = "list")]
    who: Vec<IdentityPattern>,
    #[serde(default, deserialize_with = "list")]
    role: Vec<Role>,
    #[serde(deserialize_with = "list")]
    names: Vec<Names>,
    #[serde(default, deserialize_with = "list")]
    allow: Vec<Action>,
    #[serde(default, deserialize_with = "list")]
    deny: Vec<Action>,
}

/// Ceilings on what a publisher is granted.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QosRule {
    #[serde(default, deserialize_with = "list")]
    who: Vec<IdentityPattern>,
    #[serde(default, deserialize_with = "list")]
    role: Vec<Role>,
    #[serde(deserialize_with = "list")]
    names: Vec<Names>,
    pub class: Option<Class>,
    #[serde(default, deserialize_with = "units::duration")]
    pub max_ttl: Option<Duration>,
    #[serde(default, deserialize_with = "units::duration")]
    pub max_deadline: Option<Duration>,
    pub max_rate_hz: Option<f64>,
    pub max_burst: Option<u32>,
    pub max_priority: Option<Priority>,
    #[serde(default, deserialize_with = "units::bytes")]
    pub max_message_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaRule {
    #[serde(deserialize_with = "list")]
    who: Vec<IdentityPattern>,
    #[serde(deserialize_with = "list")]
    role: Vec<Role>,
    connections: Option<usize>,
    flows: Option<usize>,
    #[serde(deserialize_with = "units::bytes")]
    bytes_per_second: Option<u64>,
    #[serde(deserialize_with = "units::bytes")]
    queued_bytes: Option<u64>,
}

/// Whether a hold stops the calls of some Operations.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HoldRule {
    #[serde(deserialize_with = "list")]
    names: Vec<Names>,
    calls: HeldCalls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum HeldCalls {
    Allow,
    Deny,
}

/// What one identity may use, over all its connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub connections: usize,
    /// Those that it publishes and those that it receives.
    pub flows: usize,
    /// Of what it publishes, commands aside.
    pub bytes_per_second: Option<u64>,
    /// What the hub holds for it to receive.
    pub queued_bytes: u64,
}

impl Rules {
    /// Whether a rule allows it, and that rule's number in the file. `None` leaves it to the role.
    pub fn access(&self, subject: Subject, action: Action, target: &str) -> Option<(bool, usize)> {
        self.access.iter().zip(1..).find_map(|(rule, number)| {
            let verdict = rule.verdict(action)?;
            rule.reach().matches(subject, target).then_some((verdict, number))
        })
    }

    /// The first rule that lets `subject` read some of what a pattern matches.
    pub fn allowing_part_of(&self, subject: Subject, pattern: &str) -> Option<usize> {
        let allows = |rule: &AccessRule| {
            rule.verdict(Action::Subscribe) == Some(true)
                && rule.reach().is_for(subject)
                && rule.names.iter().any(|it| it.overlaps(subject.0, pattern))
        };
        self.access.iter().position(allows).map(|index| index + 1)
    }

    /// The rule by which a hold stops the calls of an Operation, if one does.
    pub fn stopping_calls(&self, operation: &str) -> Option<usize> {
        let matches = |rule: &HoldRule| rule.names.iter().any(|it| it.matches("", operation));
        let index = self.hold.iter().position(matches)?;
        (self.hold[index].calls == HeldCalls::Deny).then_some(index + 1)
    }

    /// The access rule that hides a client from `subject`: one that denies it the client's presence
    /// or all the names under the client's, before any rule allows it some of those.
    pub fn hiding(&self, subject: Subject, client: &str) -> Option<usize> {
        if self.access.is_empty() || subject.0 == client {
            return None;
        }
        let (presence, all) = (format!("/presence/{client}"), format!("/{client}/**"));
        let decision = self.access.iter().zip(1..).find_map(|(rule, number)| {
            let (allows, reach) = (rule.verdict(Action::Subscribe)?, rule.reach());
            let is_about = match allows {
                true => reach.is_for(subject) && rule.names.iter().any(|it| it.reaches(client)),
                false => reach.matches(subject, &all),
            };
            (is_about || reach.matches(subject, &presence)).then_some((!allows).then_some(number))
        });
        decision.flatten()
    }

    /// Whether any rule keeps anything from this reader.
    pub fn restricts(&self, subject: Subject) -> bool {
        let denies = |rule: &AccessRule| rule.verdict(Action::Subscribe) == Some(false);
        self.access.iter().any(|rule| denies(rule) && rule.reach().is_for(subject))
    }

    /// With its number in the file.
    pub fn qos(&self, subject: Subject, name: &str) -> Option<(&QosRule, usize)> {
        self.qos.iter().zip(1..).find(|(rule, _)| rule.reach().matches(subject, name))
    }

    pub fn quota(&self, subject: Subject) -> Quota {
        let (connections, flows, bytes_per_second, queued_bytes) = match subject.1 {
            Role::Robot => (256, 65_536, Some(ROBOT_BYTES_PER_SECOND), 256 << 20),
            Role::Observer | Role::Operator => (1024, 2_000_000, None, 1 << 30),
        };
        let rule = self.quota.iter().find(|rule| rule.reach().matches(subject, ""));
        Quota {
            connections: rule.and_then(|rule| rule.connections).unwrap_or(connections),
            flows: rule.and_then(|rule| rule.flows).unwrap_or(flows),
            bytes_per_second: rule.and_then(|rule| rule.bytes_per_second).or(bytes_per_second),
            queued_bytes: rule.and_then(|rule| rule.queued_bytes).unwrap_or(queued_bytes),
        }
    }

    /// A problem starts with its key, such as `qos[2].max_ttl`.
    pub fn check(&self) -> Result<(), String> {
        let shares_an_action = |earlier: &AccessRule, later: &AccessRule| {
            let mut actions = later.allow.iter().chain(later.deny.iter());
            actions.any(|&action| earlier.verdict(action).is_some())
        };
        check_each("access", &self.access, AccessRule::check, AccessRule::reach, shares_an_action)?;
        check_each("qos", &self.qos, QosRule::check, QosRule::reach, |_, _| true)?;
        check_each("hold", &self.hold, HoldRule::check, HoldRule::reach, |_, _| true)?;
        check_each("quota", &self.quota, QuotaRule::check, QuotaRule::reach, |_, _| true)
    }

    /// The clients that the rules name, for [`misspellings`].
    pub fn mentions(&self) -> Vec<Mention> {
        let tables: [(_, Vec<_>); 4] = [
            ("access", self.access.iter().map(AccessRule::reach).collect()),
            ("qos", self.qos.iter().map(QosRule::reach).collect()),
            ("quota", self.quota.iter().map(QuotaRule::reach).collect()),
            ("hold", self.hold.iter().map(HoldRule::reach).collect()),
        ];
        let mut all = Vec::new();
        for (table, reaches) in tables {
            for (reach, number) in reaches.into_iter().zip(1..) {
                all.extend(spelling::mentions(format!("{table}[{number}]"), reach));
            }
        }
        all
    }
}

/// A rule that an earlier one hides is refused, since whoever wrote it expects it to hold.
fn check_each<R>(
    table: &str,
    rules: &[R],
    check: impl Fn(&R) -> Result<(), String>,
    reach: impl Fn(&R) -> Reach,
    competes: impl Fn(&R, &R) -> bool,
) -> Result<(), String> {
    let mut earlier_rules = hidden::EarlierRules::default();
    for (rule, number) in rules.iter().zip(1..) {
        if number > MAX_RULES {
            return Err(format!(
                "{table}[{number}] is past the limit of {MAX_RULES}; use patterns"
            ));
        }
        check(rule).map_err(|problem| format!("{table}[{number}]{problem}"))?;
        let hiding = earlier_rules.covering(reach(rule)).find(|&it| competes(&rules[it], rule));
        if let Some(index) = hiding {
            let earlier = index + 1;
            return Err(format!(
                "{table}[{number}] is hidden by {table}[{earlier}], since the first rule that \
                 matches wins; move it above that one"
            ));
        }
        earlier_rules.push(reach(rule));
    }
    Ok(())
}

impl AccessRule {
    fn reach(&self) -> Reach<'_> {
        Reach { who: &self.who, roles: &self.role, names: &self.names }
    }

    /// Sending commands is publishing too, so it is denied with it, but never allowed with it.
    fn verdict(&self, action: Action) -> Option<bool> {
        if self.allow.contains(&action) {
            return Some(true);
        }
        let is_implied = action == Action::Command && self.deny.contains(&Action::Publish);
        (is_implied || self.deny.contains(&action)).then_some(false)
    }

    fn check(&self) -> Result<(), String> {
        if self.allow.is_empty() && self.deny.is_empty() {
            return Err(r#" does nothing; add a line such as allow = ["subscribe"]"#.into());
        }
        match self.deny.iter().any(|action| self.allow.contains(action)) {
            true => Err(".deny has an action that is also in allow; keep one of them".into()),
            false => Ok(()),
        }
    }
}

impl QosRule {
    fn reach(&self) -> Reach<'_> {
        Reach { who: &self.who, roles: &self.role, names: &self.names }
    }

    fn check(&self) -> Result<(), String> {
        for (key, time) in [("max_ttl", self.max_ttl), ("max_deadline", self.max_deadline)] {
            let Some(time) = time else { continue };
            if time < Duration::from_millis(1) || time.subsec_nanos() % 1000 != 0 {
                return Err(format!(".{key} is {time:?}; make it whole microseconds, 1ms or more"));
            }
            if self.class == Some(Class::Command) && time > LONGEST_COMMAND_TIME {
                return Err(format!(
                    ".{key} is {time:?}; for commands, make it {LONGEST_COMMAND_TIME:?} or less"
                ));
            }
        }
        if self.class == Some(Class::Stored) && self.max_ttl.is_some() {
            return Err(".max_ttl is set, but a stored flow has no TTL; see [store] instead".into());
        }
        if let Some(rate) = self.max_rate_hz.filter(|rate| !(1e-6..=1e9).contains(rate)) {
            return Err(format!(".max_rate_hz is {rate}; make it 0.000001 to 1000000000"));
        }
        at_least("max_burst", self.max_burst.map(u64::from), 1)?;
        at_least("max_message_bytes", self.max_message_bytes, 1)
    }
}

impl QuotaRule {
    fn reach(&self) -> Reach<'_> {
        Reach { who: &self.who, roles: &self.role, names: &[] }
    }

    fn check(&self) -> Result<(), String> {
        at_least("connections", self.connections.map(|count| count as u64), 1)?;
        at_least("flows", self.flows.map(|count| count as u64), 1)?;
        at_least("bytes_per_second", self.bytes_per_second, 1000)?;
        // A healthy reliable flow may have a whole window queued.
        at_least("queued_bytes", self.queued_bytes, 2 * WINDOW_BYTES)
    }
}

impl HoldRule {
    fn reach(&self) -> Reach<'_> {
        Reach { who: &[], roles: &[], names: &self.names }
    }

    fn check(&self) -> Result<(), String> {
        match self.names.iter().any(Names::is_own) {
            true => {
                Err(".names cannot start with ~, since a hold stops every caller; use /*/".into())
            }
            false => Ok(()),
        }
    }
}

fn at_least(key: &str, value: Option<u64>, floor: u64) -> Result<(), String> {
    match value.filter(|&value| value < floor) {
        Some(value) => Err(format!(".{key} is {value}; make it {floor} or more, or leave it out")),
        None => Ok(()),
    }
}

/// Whom and what a rule is about. An empty list stands for all.
#[derive(Clone, Copy)]
struct Reach<'a> {
    who: &'a [IdentityPattern],
    roles: &'a [Role],
    names: &'a [Names],
}

impl Reach<'_> {
    fn is_for(&self, (identity, role): Subject) -> bool {
        (self.roles.is_empty() || self.roles.contains(&role))
            && (self.who.is_empty() || self.who.iter().any(|who| who.covers(identity)))
    }

    fn matches(&self, subject: Subject, target: &str) -> bool {
        self.is_for(subject)
            && (self.names.is_empty() || self.names.iter().any(|it| it.matches(subject.0, target)))
    }
}
