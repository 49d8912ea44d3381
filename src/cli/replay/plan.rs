//! Which of a recording's topics a replay publishes, under which names and on what terms.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail};

use super::{Args, note_some};
use crate::flow::name::{Pattern, is_replay_name, segments};
use crate::hub::policy::is_hub_name;
use crate::recording::names::{Prefix, flow_name, rooted};
use crate::recording::{Channel, Recording};
use crate::wire::originals::{self, Original};
use crate::wire::qos::MAX_SCHEMA_BYTES;
use crate::{Class, Codec, Qos, Schema};

/// One topic.
pub struct Flow {
    pub name: String,
    pub topic: String,
    pub qos: Qos,
    pub originals: Vec<Original>,
    /// False if the flow must be left out, should the hub treat it as a command.
    pub may_command: bool,
    /// The ids of its channels, in order, and what their payloads are.
    pub channels: Vec<(u16, Format)>,
}

#[derive(Clone, PartialEq)]
pub struct Format {
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
}

/// In the order of their topics.
pub fn flows(recording: &Recording, args: &Args) -> anyhow::Result<Vec<Flow>> {
    let mut all = Vec::from_iter(recording.channels().iter().map(|(&id, channel)| (id, channel)));
    all.sort_unstable_by_key(|&(id, channel)| (&channel.topic, id));
    let names = args.prefix.names(all.iter().map(|(_, channel)| channel.topic.as_str()));
    check_choices(args, &names)?;

    let (mut flows, mut left_out, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for channels in all.chunk_by(|(_, first), (_, second)| first.topic == second.topic) {
        let topic = channels[0].1.topic.as_str();
        let name = &names[topic];
        let matches = |pattern| is_match(pattern, &args.prefix, topic, name);
        let is_named = args.command.iter().any(|named| rooted(named) == rooted(topic))
            || args.filter.iter().any(|pattern| pattern.as_str() == rooted(topic));
        let is_chosen = args.filter.is_empty() || is_named || args.filter.iter().any(matches);
        if !is_chosen || args.exclude.iter().any(matches) {
            continue;
        }
        // Robots may read /*/shared/**, which includes /replay/shared.
        let is_hidden_from_robots =
            is_replay_name(args.prefix.as_str()) && segments(name).nth(1) != Some("shared");
        let was_command = channels.iter().any(|(_, channel)| channel.qos.class == Class::Command);
        let may_command = is_named || is_hidden_from_robots;
        if !may_command && (was_command || looks_like_command(topic) || looks_like_command(name)) {
            left_out.push(command_left_out(topic, name));
            continue;
        } else if is_hub_name(name) {
            left_out.push(format!("leaving out {topic}: the name {name} belongs to the hub"));
            continue;
        } else if *name != args.prefix.join(topic) {
            changes.push(format!("the topic {topic:?} plays as {name}"));
        }
        let drives = was_command && !is_hidden_from_robots;
        let formats = channels.iter().map(|(id, channel)| (*id, format(channel, &mut changes)));
        flows.push(Flow {
            name: name.clone(),
            topic: topic.into(),
            qos: qos(channels, drives || args.recorded_qos),
            originals: earlier_names(name, channels)
                .with_context(|| format!("cannot play {topic:?}; leave it out with --exclude"))?,
            may_command,
            channels: formats.collect(),
        });
    }
    note_some(&left_out);
    note_some(&changes);
    anyhow::ensure!(
        !flows.is_empty() || names.is_empty(),
        "no topic of {} is left to play",
        args.file.display()
    );
    Ok(flows)
}

pub fn command_left_out(topic: &str, name: &str) -> String {
    format!("leaving out {name}, which could drive a robot; to publish it, add --command {topic}")
}

/// Takes in `cmd_vel_nav` and `cmd_vel/teleop`, which a robot's own software passes on.
fn looks_like_command(name: &str) -> bool {
    name.contains("cmd_vel")
}

/// A topic that is no valid name can be matched by the name that it is given.
fn is_match(pattern: &Pattern, prefix: &Prefix, topic: &str, name: &str) -> bool {
    pattern.covers(&rooted(topic)) || pattern.covers(&name[prefix.as_str().len()..])
}

/// A choice that matches nothing is a mistake, and would play something other than what was meant.
fn check_choices(args: &Args, names: &HashMap<&str, String>) -> anyhow::Result<()> {
    let unknown_pattern = args.filter.iter().chain(&args.exclude).find(|pattern| {
        !names.iter().any(|(topic, name)| is_match(pattern, &args.prefix, topic, name))
    });
    let is_topic = |named: &str| names.keys().any(|topic| rooted(topic) == rooted(named));
    let unknown_command = args.command.iter().map(String::as_str).find(|named| !is_topic(named));
    let Some(unknown) = unknown_pattern.map(Pattern::as_str).or(unknown_command) else {
        return Ok(());
    };
    let mut nearest =
        Vec::from_iter(names.keys().map(|&it| (strsim::levenshtein(it, unknown), it)));
    nearest.sort_unstable();
    let topics = Vec::from_iter(nearest.iter().take(5).map(|(_, topic)| topic));
    let file = args.file.display();
    if unknown_pattern.is_none() && unknown.contains('*') {
        bail!("--command takes a topic's whole name, not a pattern such as {unknown}");
    }
    bail!("no topic of {file} matches {unknown}; the nearest are {topics:?}")
}

/// Every name that these messages have had, so that the hub keeps them from the same clients.
fn earlier_names(name: &str, channels: &[(u16, &Channel)]) -> anyhow::Result<Vec<Original>> {
    let mut all = Vec::new();
    for (_, channel) in channels {
        let declared = channel.originals.as_ref().context("its flowhub.originals is unreadable")?;
        let recorded = flow_name(&channel.topic);
        let names = originals::of(&recorded, declared);
        let names = names.chain([(recorded.as_str(), channel.publisher.is_none())]);
        let others = names.filter(|(earlier, _)| *earlier != name);
        all.extend(others.map(|(name, foreign)| Original { name: name.into(), foreign }));
    }
    all.sort_unstable();
    all.dedup();
    crate::flow::name::check_originals(&all).map_err(anyhow::Error::msg)?;
    Ok(all)
}

/// Rates, deadlines and lifetimes are left behind: at another speed they would cut the replay short.
fn qos(channels: &[(u16, &Channel)], is_as_recorded: bool) -> Qos {
    let recorded = channels.iter().map(|(_, channel)| channel.qos);
    let latched = recorded.clone().any(|qos| qos.latched);
    match recorded.min_by_key(|qos| qos.class != Class::Command).filter(|_| is_as_recorded) {
        Some(qos) if qos.class == Class::Command => Qos { lifetime: None, ..qos },
        Some(Qos { class, reliability, ttl, priority, .. }) => {
            Qos { class, reliability, ttl, priority, latched, ..Qos::reliable() }
        }
        None => Qos { latched, ..Qos::reliable() },
    }
}

fn format(channel: &Channel, changes: &mut Vec<String>) -> Format {
    let mut schema = channel.schema.clone();
    if let Some(whole) = schema.take_if(|schema| schema.check().is_err()) {
        let is_long = whole.definition.len() > MAX_SCHEMA_BYTES;
        let bare = Schema { definition: Vec::new(), ..(*whole).clone() };
        schema = Some(Arc::new(bare)).filter(|bare| is_long && bare.check().is_ok());
        let missing = if schema.is_some() { "schema's definition" } else { "schema" };
        let problem = whole.check().err().unwrap_or_default();
        changes.push(format!("{} plays without its {missing}: {problem}", channel.topic));
    }
    Format { codec: channel.codec, schema }
}
