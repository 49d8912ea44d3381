//! Which of a recording's topics a replay publishes, under which names and on what terms.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail};

use super::{Args, note_some};
use crate::cli::choice;
use crate::flow::name::{is_replay_name, segments};
use crate::hub::policy::is_hub_name;
use crate::recording::names::{flow_name, rooted};
use crate::recording::{Channel, Recording};
use crate::wire::originals::{self, Original};
use crate::wire::qos::{MAX_KEEP_LAST, MAX_SCHEMA_BYTES};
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
    pub channels: Vec<(u32, Format)>,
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
    args.choice.check(recording, &args.prefix, &names)?;
    check_commands(args, &names, recording)?;

    let (mut flows, mut left_out, mut changes) = (Vec::new(), Vec::new(), Vec::new());
    for channels in all.chunk_by(|(_, first), (_, second)| first.topic == second.topic) {
        let topic = channels[0].1.topic.as_str();
        let name = &names[topic];
        let is_named = args.command.iter().any(|named| rooted(named) == rooted(topic))
            || args.choice.filter.iter().any(|pattern| pattern.as_str() == rooted(topic));
        if !args.choice.has(&args.prefix, topic, name, is_named) {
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
        recording.name()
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

fn check_commands(
    args: &Args,
    names: &HashMap<&str, String>,
    recording: &Recording,
) -> anyhow::Result<()> {
    let is_topic = |named: &str| names.keys().any(|topic| rooted(topic) == rooted(named));
    match args.command.iter().find(|named| !is_topic(named)) {
        Some(unknown) if unknown.contains('*') => {
            bail!("--command takes a topic's whole name, not a pattern such as {unknown}")
        }
        Some(unknown) => Err(choice::no_such_topic(recording, unknown)),
        None => Ok(()),
    }
}

/// Every name that these messages have had, so that the hub keeps them from the same clients.
fn earlier_names(name: &str, channels: &[(u32, &Channel)]) -> anyhow::Result<Vec<Original>> {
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
fn qos(channels: &[(u32, &Channel)], is_as_recorded: bool) -> Qos {
    let recorded = channels.iter().map(|(_, channel)| channel.qos);
    let kept = kept_messages(channels);
    let latched = if kept > 0 { Qos::reliable().keep_last(kept) } else { Qos::reliable() };
    match recorded.min_by_key(|qos| qos.class != Class::Command).filter(|_| is_as_recorded) {
        Some(qos) if qos.class == Class::Command => Qos { lifetime: None, ..qos },
        Some(Qos { class, reliability, ttl, priority, .. }) => {
            Qos { class, reliability, ttl, priority, ..latched }
        }
        None => latched,
    }
}

/// Zero unless the topic is latched.
fn kept_messages(channels: &[(u32, &Channel)]) -> u32 {
    let channels = channels.iter().map(|(_, channel)| *channel);
    let is_own = channels.clone().all(|channel| channel.publisher.is_some());
    let depths = channels.clone().filter(|it| it.qos.latched).map(|it| it.qos.keep_last.into());
    // flowhub's channels follow each other, and ROS 1 has one for each publisher.
    let depth: u64 = if is_own { depths.max().unwrap_or(0) } else { depths.sum() };
    // Static transforms add up, and a bag may list only the publishers that it saw first.
    let is_static = |it: &&Channel| it.topic.rsplit('/').next() == Some("tf_static");
    let transforms = channels.filter(is_static).filter(|_| depth > 0 || !is_own);
    transforms
        .map(|it| it.messages)
        .fold(0, u64::saturating_add)
        .max(depth)
        .min(MAX_KEEP_LAST.into()) as u32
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
