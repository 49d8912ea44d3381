//! Who may do what, and which QoS each hop is granted.

use std::sync::Arc;
use std::time::Duration;

use super::actor::Actor;
use super::history;
use super::operations::{Operation, Permission};
use super::rules::{Action, LONGEST_COMMAND_TIME, QosRule, Rules};
use crate::flow::name::{Pattern, segments};
use crate::identity::Role;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::frame::MAX_MESSAGE_BYTES;
use crate::wire::originals::{self, Original};
use crate::wire::qos::{Class, Priority, Qos, Reliability, Want};

/// First segments under which only the hub publishes and serves.
const HUB_NAMESPACES: [&str; 3] = ["hub", "presence", "r2r"];

/// What keeps a flow from a reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    /// The access rule with this number.
    Rule(usize),
    Role,
    Scope,
}

/// What decides whether a client may do something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ground {
    /// No client publishes or serves there.
    HubName,
    Scope,
    /// The access rule with this number.
    Rule(usize),
    Role,
}

#[derive(Clone)]
pub struct Policy {
    pub rules: Arc<Rules>,
    always_commands: Pattern,
    robots_read: [Pattern; 2],
}

pub fn is_hub_name(name: &str) -> bool {
    segments(name).next().is_some_and(|first| HUB_NAMESPACES.contains(&first))
}

fn is_open_to(permission: Permission, name: &str) -> bool {
    Operation::named(name).is_some_and(|operation| operation.permission() == permission)
}

impl Policy {
    pub fn new(rules: Arc<Rules>) -> Policy {
        let pattern = |text| Pattern::parse(text).expect("the built-in patterns are valid");
        Policy {
            rules,
            always_commands: pattern("/**/cmd_vel"),
            robots_read: [pattern("/fleet/**"), pattern("/*/shared/**")],
        }
    }

    /// Whether it is allowed, and why. `target` is a name or, for a subscription, a pattern. A
    /// pattern that is allowed may still match flows that [`read_denial`](Self::read_denial) keeps
    /// from the client.
    pub fn decide(&self, actor: Actor, action: Action, target: &str) -> (bool, Ground) {
        if !matches!(action, Action::Subscribe | Action::Call) && is_hub_name(target) {
            return (false, Ground::HubName);
        }
        if !actor.scope_allows(action, target) {
            return (false, Ground::Scope);
        }
        let (is_allowed, ground) = match self.rules.access(actor.subject(), action, target) {
            Some((is_allowed, rule)) => (is_allowed, Ground::Rule(rule)),
            None => (self.role_allows(actor, action, target), Ground::Role),
        };
        if !is_allowed
            && action == Action::Subscribe
            && let Some(rule) = self.rules.allowing_part_of(actor.subject(), target)
            && !matches!(ground, Ground::Rule(denying) if denying < rule)
        {
            return (true, Ground::Rule(rule));
        }
        (is_allowed, ground)
    }

    pub fn authorize(&self, actor: Actor, action: Action, target: &str) -> Result<(), Refusal> {
        let identity = actor.name;
        let limit = match (self.decide(actor, action, target), actor.role, action) {
            ((true, _), ..) => return Ok(()),
            ((_, Ground::HubName), ..) => "that name belongs to the hub".into(),
            ((_, Ground::Scope), ..) if target == history::FLOW => {
                format!(
                    "that is outside its scope; its own events are on {}",
                    self.history_flow(actor)
                )
            }
            ((_, Ground::Scope), ..) => "that is outside its scope".into(),
            ((_, Ground::Rule(rule)), ..) => format!("the hub's access rule {rule} denies it"),
            (_, Role::Observer, _) => "an observer only reads".into(),
            (.., Action::Command) => "only an operator sends commands".into(),
            (.., Action::Subscribe) => {
                format!("a robot reads only /{identity}/**, /fleet/** and /*/shared/**")
            }
            _ => format!("a robot keeps to the names under /{identity}/"),
        };
        let verb = match action {
            Action::Publish | Action::Command => "publish",
            Action::Subscribe => "subscribe to",
            Action::Serve => "serve",
            Action::Call => "call",
        };
        Err(Refusal::new(
            RefusalCode::Forbidden,
            format!("{identity} may not {verb} {target}: {limit}"),
        ))
    }

    /// Why a client may neither receive a flow nor learn that it exists, if it may not.
    pub fn read_denial(&self, actor: Actor, name: &str, declared: &[Original]) -> Option<Denial> {
        let access = |name| self.rules.access(actor.subject(), Action::Subscribe, name);
        let mut names = std::iter::once((name, false)).chain(originals::of(name, declared));
        names.find_map(|(name, is_foreign)| match access(name) {
            _ if !is_foreign && !actor.scope_allows(Action::Subscribe, name) => Some(Denial::Scope),
            // Roles and a closing rule for `/**` are about this fleet's names alone.
            ruled if is_foreign && (ruled.is_none() || ruled == access("/**")) => None,
            Some((false, rule)) => Some(Denial::Rule(rule)),
            _ if !is_foreign && self.is_others_history(actor, name) => Some(Denial::Role),
            None if !self.role_allows(actor, Action::Subscribe, name) => Some(Denial::Role),
            _ => self.hiding(actor, name.strip_prefix("/presence/")?),
        })
    }

    /// Why a client may not learn of another, if it may not.
    pub fn hiding(&self, actor: Actor, client: &str) -> Option<Denial> {
        match actor.scope_has_client(client) {
            true => self.rules.hiding(actor.subject(), client).map(Denial::Rule),
            false => Some(Denial::Scope),
        }
    }

    /// The flow that has the events which this reader may see.
    pub fn history_flow(&self, actor: Actor) -> String {
        match self.restricts(actor) {
            true => format!("{}/{}", history::FLOW, actor.name),
            false => history::FLOW.into(),
        }
    }

    /// Whether a scope or a rule keeps anything from this reader.
    pub fn restricts(&self, actor: Actor) -> bool {
        actor.scope.is_some() || self.rules.restricts(actor.subject())
    }

    /// Each reader has one flow of events, and none if it may not call for them.
    fn is_others_history(&self, actor: Actor, name: &str) -> bool {
        name.starts_with(history::FLOW)
            && (name != self.history_flow(actor)
                || !self.decide(actor, Action::Call, history::FLOW).0
                || matches!(
                    self.rules.access(actor.subject(), Action::Subscribe, history::FLOW),
                    Some((false, _))
                ))
    }

    fn role_allows(&self, actor: Actor, action: Action, target: &str) -> bool {
        match (actor.role, action) {
            (Role::Operator, _) | (Role::Observer, Action::Subscribe) => true,
            (_, Action::Call) if is_open_to(Permission::Clients, target) => true,
            (Role::Observer, _) => {
                action == Action::Call && is_open_to(Permission::Readers, target)
            }
            (Role::Robot, Action::Command) => false,
            (Role::Robot, _) if segments(target).next() == Some(actor.name) => true,
            (Role::Robot, _) => {
                action == Action::Subscribe && self.robots_read.iter().any(|it| it.covers(target))
            }
        }
    }

    /// Whether a flow carries commands, whatever its publisher asks for.
    pub fn is_always_command(&self, actor: Actor, name: &str) -> bool {
        let rule = self.rules.qos(actor.subject(), name);
        rule.is_some_and(|it| it.0.class == Some(Class::Command))
            || self.always_commands.covers(name)
    }

    /// The publisher's grant, and a sentence for each way in which it differs from `asked`.
    /// Asking for a grant gives that grant again, for as long as the rules allow it.
    pub fn grant_publisher(
        &self,
        actor: Actor,
        name: &str,
        asked: &Qos,
    ) -> Result<(Qos, Vec<String>), Refusal> {
        let (mut grant, mut changes) = (*asked, Vec::new());
        grant.max_message_bytes = asked.max_message_bytes.min(MAX_MESSAGE_BYTES as u32);
        if grant.max_message_bytes < asked.max_message_bytes {
            changes.push("messages are limited to 16 MiB".into());
        }
        let rule = self.rules.qos(actor.subject(), name);
        let command_rule = rule.map(|it| it.0).filter(|it| it.class == Some(Class::Command));
        let is_always_command = self.is_always_command(actor, name);
        if is_always_command || asked.class == Class::Command {
            let command = Qos::command();
            let longest = |ruled: Option<Duration>, usual| match is_always_command {
                true => ruled.or(usual),
                false => Some(LONGEST_COMMAND_TIME),
            };
            let longest_ttl = longest(command_rule.and_then(|it| it.max_ttl), command.ttl);
            let longest_deadline =
                longest(command_rule.and_then(|it| it.max_deadline), command.deadline);
            grant = Qos {
                ttl: lesser(asked.ttl.or(command.ttl), longest_ttl),
                deadline: lesser(asked.deadline.or(command.deadline), longest_deadline),
                max_rate_hz: lesser(asked.max_rate_hz, command.max_rate_hz),
                burst: asked.burst.min(command.burst),
                max_message_bytes: asked.max_message_bytes.min(command.max_message_bytes),
                lifetime: asked.lifetime,
                ..command
            };
            if grant != *asked {
                changes.push(format!(
                    "{name} carries commands, so it is best-effort and not latched, with a TTL of {:?}, \
                     a deadline of {:?}, at most {} Hz and {} bytes a message",
                    grant.ttl.unwrap_or_default(),
                    grant.deadline.unwrap_or_default(),
                    grant.max_rate_hz.unwrap_or_default(),
                    grant.max_message_bytes,
                ));
            }
        } else if asked.priority == Priority::Urgent {
            grant.priority = Priority::High;
            changes.push("the priority is high, since urgent is for commands".into());
        }
        if let Some((rule, number)) = rule {
            let reductions = apply(rule, &mut grant).join(", ");
            if !reductions.is_empty() {
                changes.push(format!("QoS rule {number} gives {name} {reductions}"));
            }
        }
        let action = if grant.class == Class::Command { Action::Command } else { Action::Publish };
        self.authorize(actor, action, name)?;
        // To be told that it is confirmed, a publisher would take its message to be on the disk.
        if asked.class == Class::Stored && grant.class != Class::Stored {
            let why = match rule.filter(|_| grant.class != Class::Command) {
                Some((_, number)) => format!("QoS rule {number} gives it another class"),
                None => "it carries commands".into(),
            };
            let message = format!("{name} cannot be stored, since {why}");
            return Err(Refusal::new(RefusalCode::QosNotAcceptable, message));
        }
        Ok((grant, changes))
    }
}

/// Holds a grant to a rule, and names what that changed. A command stays an urgent command.
fn apply(rule: &QosRule, grant: &mut Qos) -> Vec<String> {
    let before = *grant;
    if grant.class != Class::Command {
        match rule.class {
            Some(Class::Telemetry) if grant.is_reliable() => {
                (grant.class, grant.reliability) = (Class::Telemetry, Reliability::BestEffort);
                grant.ttl = grant.ttl.or(Qos::telemetry().ttl);
            }
            Some(Class::Reliable) => {
                (grant.class, grant.reliability) = (Class::Reliable, Reliability::Reliable);
            }
            Some(Class::Stored) => {
                (grant.class, grant.reliability) = (Class::Stored, Reliability::Reliable);
            }
            _ => {}
        }
        grant.priority = grant.priority.max(rule.max_priority.unwrap_or(grant.priority));
    }
    grant.ttl = lesser(grant.ttl, rule.max_ttl).filter(|_| grant.class != Class::Stored);
    grant.deadline = lesser(grant.deadline, rule.max_deadline);
    grant.max_rate_hz = lesser(grant.max_rate_hz, rule.max_rate_hz);
    grant.burst = grant.burst.min(rule.max_burst.unwrap_or(u32::MAX));
    let longest = rule.max_message_bytes.and_then(|bytes| u32::try_from(bytes).ok());
    grant.max_message_bytes = grant.max_message_bytes.min(longest.unwrap_or(u32::MAX));

    let describe = |qos: &Qos| {
        [
            match qos.class {
                Class::Stored => "the stored class".into(),
                _ if qos.is_reliable() => "reliable delivery".into(),
                _ => "best-effort delivery".into(),
            },
            qos.ttl.map_or("no TTL".into(), |ttl| format!("a TTL of {ttl:?}")),
            format!("a deadline of {:?}", qos.deadline.unwrap_or_default()),
            format!("at most {} Hz", qos.max_rate_hz.unwrap_or_default()),
            format!("bursts of {}", qos.burst),
            format!("{:?} priority", qos.priority).to_lowercase(),
            format!("at most {} bytes a message", qos.max_message_bytes),
        ]
    };
    let terms = describe(grant).into_iter().zip(describe(&before));
    terms.filter(|(now, before)| now != before).map(|(now, _)| now).collect()
}

/// A subscriber's grant: the publisher's, less what the subscriber gives up.
pub fn grant_subscriber(published: &Qos, want: &Want) -> Result<Qos, &'static str> {
    if want.class.is_some_and(|class| class != published.class && class != published.live().class) {
        return Err("its class is not the one that was asked for");
    }
    let mut grant =
        Qos { ttl: lesser(published.ttl, want.ttl), lifetime: None, ..published.live() };
    match (want.reliability, published.reliability) {
        (Some(Reliability::Reliable), Reliability::BestEffort) => {
            return Err("it is published best-effort, so it cannot be delivered reliably");
        }
        (Some(Reliability::BestEffort), Reliability::Reliable) => {
            (grant.class, grant.reliability) = (Class::Telemetry, Reliability::BestEffort);
        }
        _ => {}
    }
    if !grant.is_reliable() {
        grant.max_rate_hz = lesser(published.max_rate_hz, want.max_rate_hz);
    }
    Ok(grant)
}

/// The tighter of two limits, where `None` is no limit.
fn lesser<T: PartialOrd>(first: Option<T>, second: Option<T>) -> Option<T> {
    match (first, second) {
        (Some(first), Some(second)) => Some(if second < first { second } else { first }),
        (first, second) => first.or(second),
    }
}
