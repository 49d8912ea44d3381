//! Who may do what, and which QoS each hop is granted.

use std::time::Duration;

use crate::flow::name::{Pattern, segments};
use crate::identity::Role;
use crate::wire::control::{Refusal, RefusalCode};
use crate::wire::frame::MAX_MESSAGE_BYTES;
use crate::wire::qos::{Class, Priority, Qos, Reliability, Want};

/// First segments under which only the hub publishes and serves.
const HUB_NAMESPACES: [&str; 3] = ["hub", "presence", "r2r"];
/// The hub's Operations that change nothing, and so count as reading.
const READ_ONLY_OPERATIONS: [&str; 3] = ["/hub/stats", "/hub/clients", "/hub/flows"];
/// The longest TTL and deadline that a command of any name may have.
const LONGEST_COMMAND_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Publish,
    /// Publish with the command class.
    Command,
    Subscribe,
    Serve,
    Call,
}

pub struct Policy {
    always_commands: Pattern,
    robots_read: [Pattern; 2],
}

impl Default for Policy {
    fn default() -> Policy {
        let pattern = |text| Pattern::parse(text).expect("the built-in patterns are valid");
        Policy {
            always_commands: pattern("/**/cmd_vel"),
            robots_read: [pattern("/fleet/**"), pattern("/*/shared/**")],
        }
    }
}

pub fn is_hub_name(name: &str) -> bool {
    segments(name).next().is_some_and(|first| HUB_NAMESPACES.contains(&first))
}

impl Policy {
    /// `target` is a name or, for a subscription, a pattern that must be allowed as a whole.
    pub fn authorize(
        &self,
        (identity, role): (&str, Role),
        action: Action,
        target: &str,
    ) -> Result<(), Refusal> {
        let is_own = segments(target).next() == Some(identity);
        let limit = match (role, action) {
            (_, Action::Publish | Action::Command | Action::Serve) if is_hub_name(target) => {
                "that name belongs to the hub".into()
            }
            (Role::Operator, _) | (Role::Observer, Action::Subscribe) => return Ok(()),
            (Role::Observer, Action::Call) if READ_ONLY_OPERATIONS.contains(&target) => {
                return Ok(());
            }
            (Role::Observer, _) => "an observer only reads".into(),
            (Role::Robot, Action::Command) => "only an operator sends commands".into(),
            (Role::Robot, _) if is_own => return Ok(()),
            (Role::Robot, Action::Subscribe) => {
                if self.robots_read.iter().any(|allowed| allowed.covers(target)) {
                    return Ok(());
                }
                format!("a robot reads only /{identity}/**, /fleet/** and /*/shared/**")
            }
            (Role::Robot, _) => format!("a robot keeps to the names under /{identity}/"),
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

    /// The publisher's grant, and a sentence for each way in which it differs from `asked`.
    pub fn grant_publisher(&self, name: &str, asked: &Qos) -> (Qos, Vec<String>) {
        let (mut grant, mut changes) = (*asked, Vec::new());
        grant.max_message_bytes = asked.max_message_bytes.min(MAX_MESSAGE_BYTES as u32);
        if grant.max_message_bytes < asked.max_message_bytes {
            changes.push("messages are limited to 16 MiB".into());
        }
        let is_always_command = self.always_commands.covers(name);
        if is_always_command || asked.class == Class::Command {
            let command = Qos::command();
            let longest = |usual: Option<Duration>| match is_always_command {
                true => usual,
                false => Some(LONGEST_COMMAND_TIME),
            };
            grant = Qos {
                ttl: lesser(asked.ttl.or(command.ttl), longest(command.ttl)),
                deadline: lesser(asked.deadline.or(command.deadline), longest(command.deadline)),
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
        (grant, changes)
    }
}

/// A subscriber's grant: the publisher's, less what the subscriber gives up.
pub fn grant_subscriber(published: &Qos, want: &Want) -> Result<Qos, &'static str> {
    if want.class.is_some_and(|class| class != published.class) {
        return Err("its class is not the one that was asked for");
    }
    let mut grant = Qos { ttl: lesser(published.ttl, want.ttl), lifetime: None, ..*published };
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
