//! `flowhub config explain`

use std::path::PathBuf;

use anyhow::bail;

use super::{Globals, terminal};
use crate::config::ConfigFile;
use crate::flow::name::{Pattern, segments};
use crate::hub::policy::{Denial, Ground, Policy, is_hub_name};
use crate::hub::rules::Action;
use crate::hub::{Actor, IdentityPattern};
use crate::identity::{Enrollment, Role, name_matches};
use crate::registry::{HoldRow, Registry, StateDir};

#[derive(clap::Args)]
pub struct Args {
    /// A client's name
    who: String,

    #[arg(value_enum, ignore_case = true)]
    action: Action,

    /// A flow or Operation or, to subscribe, a pattern
    name: String,

    /// The hub's configuration file [default: no rules]
    #[arg(long, env = "FLOWHUB_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Suppose that WHO has this role and no scope, whether or not it is enrolled
    #[arg(long)]
    role: Option<Role>,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { who, action, name, config, role } = args;
    let file = config.as_deref().map(ConfigFile::load).transpose()?.unwrap_or_default();
    let (client, holds) = match role {
        Some(role) => (Enrollment::new(&who, role), Vec::new()),
        None => {
            let registry = StateDir::open_existing(globals.state_dir())?.registry()?;
            (find(&registry, &who)?, registry.holds().list()?)
        }
    };
    let pattern = Pattern::resolve(&name, &who)?;
    if action != Action::Subscribe {
        pattern.clone().into_name()?;
    }
    if client.revoked || client.expired {
        let fate = if client.revoked { "been revoked" } else { "expired" };
        return Ok(terminal::print(format_args!("denied: the key of {who} has {fate}"))?);
    }
    let actor = Actor { name: &who, role: client.role, scope: client.terms.scope.as_ref() };
    let policy = Policy::new(file.rules().into());
    explain(&policy, actor, action, &pattern, &holds).iter().try_for_each(terminal::print)?;
    if config.is_none() {
        terminal::note("no rules were read; if the hub has any, give its file with --config");
    }
    Ok(())
}

/// The name's own key in use, or else a pattern's, or else one that it has had.
fn find(registry: &Registry, who: &str) -> anyhow::Result<Enrollment> {
    let all = registry.list()?.into_iter().map(|entry| entry.enrollment);
    let fitting = all.filter(|it| it.name == who || name_matches(&it.name, who));
    match fitting.max_by_key(|it| (!it.revoked, it.name == who, it.name.len())) {
        Some(found) => Ok(found),
        None => bail!("{who:?} is not enrolled; check the name and --state-dir, or give --role"),
    }
}

fn explain(
    policy: &Policy,
    actor: Actor,
    mut action: Action,
    pattern: &Pattern,
    holds: &[HoldRow],
) -> Vec<String> {
    let (who, name) = (actor.name, pattern.as_str());
    let mut notes = Vec::new();
    if action == Action::Publish && policy.is_always_command(actor, name) {
        notes.push(format!("{name} always carries commands, so the action is `command`"));
        action = Action::Command;
    }
    let (mut is_allowed, mut ground) = policy.decide(actor, action, name);
    if is_allowed && action == Action::Subscribe && pattern.is_name() {
        (is_allowed, ground) = match policy.read_denial(actor, name, &[]) {
            None => (true, ground),
            Some(Denial::Rule(rule)) => (false, Ground::Rule(rule)),
            Some(Denial::Role) => (false, Ground::Role),
            Some(Denial::Scope) => (false, Ground::Scope),
        };
    }
    let scope = actor.scope.map(ToString::to_string).unwrap_or_default();
    let why = match ground {
        Ground::HubName => "that name belongs to the hub".into(),
        Ground::Scope => format!("{name} is outside the scope of {who}, which is {scope}"),
        Ground::Rule(rule) => format!("access rule {rule} decides"),
        Ground::Role => format!("no access rule matches, so the {} role decides", actor.role),
    };
    let mut lines = vec![format!("{}: {why}", if is_allowed { "allowed" } else { "denied" })];
    lines.append(&mut notes);
    if !is_allowed {
        return lines;
    }
    if !pattern.is_name() {
        lines.push(format!("the hub then gives {who} only the flows that it may read by name"));
    } else if actor.scope.is_some() {
        lines.push(format!("the scope of {who}, {scope}, allows it too"));
    }
    if matches!(action, Action::Publish | Action::Command)
        && let Some((_, rule)) = policy.rules.qos(actor.subject(), name)
    {
        lines.push(format!("QoS rule {rule} limits its grant"));
    }
    let stopping = policy.rules.stopping_calls(name).filter(|_| !is_hub_name(name));
    if action == Action::Call && !is_hub_name(name) {
        lines.push(stopping.map_or("a hold does not stop this call".into(), |rule| {
            format!("a hold stops this call, by hold rule {rule}")
        }));
    }
    let robot = segments(name).next().unwrap_or_default();
    let covers = |hold: &&HoldRow| hold.0.parse().is_ok_and(|it: IdentityPattern| it.covers(robot));
    if (action == Action::Command || (action == Action::Call && stopping.is_some()))
        && let Some((held, by, _)) = holds.iter().find(covers)
    {
        lines.push(format!("{by} holds {held} now, so it is stopped until the release"));
    }
    lines
}
