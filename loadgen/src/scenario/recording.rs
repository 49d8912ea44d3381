//! A scenario in which every robot sends what one robot was recorded sending.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use flowhub::cli::terminal;
use flowhub::identity::MAX_NAME_BYTES;
use flowhub::recording::names::{Prefix, rooted};
use flowhub::recording::{Channel, Recording};
use flowhub::{Class, Qos};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish};
use toml::Spanned;

use super::check::MAX_KINDS;
use super::values::{Rate, Size, Span};
use super::{Flow, Scenario};
use crate::load::STAMP_BYTES;
use crate::plan::Trace;

/// Each takes 16 bytes, shared by all the robots.
const MOST_MESSAGES: usize = 10_000_000;
/// A longer silence is taken for a stray log time, which would thin the load to nothing.
const LONGEST_SILENCE_NANOS: u64 = 60_000_000_000;
const SECOND_NANOS: i64 = 1_000_000_000;
/// A shorter recording is a burst, and has no rate to speak of.
const SHORTEST_NANOS: i64 = 100_000_000;

/// Several operators share out the commands, since one connection has only so many flows.
const FRAME: &str = r#"
robot = [{ name = "robot", count = 10 }]
console = [{ name = "recorder", subscribe = [{ flows = "**" }] }, { name = "operator", count = 16 }]
"#;

struct Topic<'a> {
    /// The first of its channels, or one that carries commands.
    channel: &'a Channel,
    /// Offsets from the recording's start, and sizes.
    messages: Vec<(i64, usize)>,
}

pub fn load(paths: &[PathBuf]) -> anyhow::Result<Scenario> {
    let recording = Recording::open_all(paths)?;
    let (file, (topics, length)) = (recording.name(), read_topics(&recording)?);
    ensure!(!topics.is_empty(), "{file} has no messages of a robot");
    ensure!(
        topics.len() <= MAX_KINDS,
        "{file} has {} topics, over the limit of {MAX_KINDS}; record one robot alone",
        topics.len()
    );
    // The next lap follows as the busiest topic's next message would have.
    let most = topics.values().map(|topic| topic.messages.len()).max().unwrap_or(0);
    let mut lap_nanos = length + length / (most as i64 - 1).max(1);
    if length < SHORTEST_NANOS {
        terminal::note(format_args!(
            "note: {file} is under 100ms long, so it is sent once a second"
        ));
        lap_nanos = SECOND_NANOS;
    }

    let names = flow_names(&topics)?;
    let flows = topics.values().zip(names).map(|(topic, name)| flow(topic, name, lap_nanos));
    let (commands, published): (Vec<_>, Vec<_>) =
        flows.partition(|flow| flow.class() == Class::Command);
    let traces = || commands.iter().chain(&published).flat_map(|flow| &flow.trace);
    let rate: f64 = traces().map(|trace| trace.rate_hz()).sum();
    let bytes: f64 = traces().map(|trace| trace.rate_hz() * trace.mean_bytes()).sum();
    let description = format!(
        "Each robot repeats {:.1?} of a recording: {} flows, {rate:.1} messages and {} a second",
        Duration::from_nanos(lap_nanos as u64),
        topics.len(),
        HumanBytes(bytes as u64),
    );
    terminal::note(&description);

    let name = paths[0].file_stem().unwrap_or_default().to_string_lossy().into();
    let mut scenario = Scenario { name, description, ..toml::from_str(FRAME)? };
    (scenario.robots[0].flows, scenario.consoles[1].send) = (published, commands);
    scenario.consoles.retain(|console| !console.subscribe.is_empty() || !console.send.is_empty());
    scenario.check().map_err(|mistake| anyhow!("{file}: {}", mistake.message))?;
    Ok(scenario)
}

/// Also gives the offset of the last message. The hub's own flows are no robot's load.
fn read_topics(recording: &Recording) -> anyhow::Result<(BTreeMap<&str, Topic<'_>>, i64)> {
    let note = |text: &str| terminal::note(format_args!("note: {} {text}", recording.name()));
    let total = recording.channels().values().map(|channel| channel.messages).sum::<u64>();
    let progress =
        ProgressBar::new(total.min(MOST_MESSAGES as u64)).with_finish(ProgressFinish::AndClear);
    let (mut timeline, mut topics) = (recording.timeline(), BTreeMap::new());
    let (mut count, mut offset, mut latest, mut has_silence) = (0, 0, None, false);
    while count < MOST_MESSAGES
        && let Some(entry) = timeline.next_entry()?
    {
        let channel = &recording.channels()[&entry.channel];
        if channel.publisher.as_deref() == Some("hub") {
            continue;
        }
        let gap = latest.map_or(0, |latest| entry.log_time.saturating_sub(latest));
        has_silence |= gap > LONGEST_SILENCE_NANOS;
        offset += if gap > LONGEST_SILENCE_NANOS { SECOND_NANOS } else { gap as i64 };
        latest = latest.max(Some(entry.log_time));
        let topic =
            topics.entry(&*channel.topic).or_insert(Topic { channel, messages: Vec::new() });
        if channel.qos.class == Class::Command {
            topic.channel = channel;
        }
        topic.messages.push((offset, entry.bytes as usize));
        count += 1;
        progress.inc(1);
    }
    drop(progress);
    let omissions = timeline.omissions();
    ensure!(
        omissions.damaged_chunks + omissions.undescribed + omissions.damaged_messages == 0,
        "{} is damaged, so its load would be too light; mend it with `mcap recover`",
        recording.name()
    );
    if count == MOST_MESSAGES {
        note(&format!("is used only as far as its first {MOST_MESSAGES} messages"));
    } else if recording.is_cut_off() {
        note("was cut off; it is used as far as it goes");
    }
    if has_silence {
        note("has silences of over a minute, which are shortened to a second");
    }
    Ok((topics, offset))
}

/// Names that are valid under any robot's, without the name of the robot that was recorded.
fn flow_names(topics: &BTreeMap<&str, Topic>) -> anyhow::Result<Vec<String>> {
    let paths: Vec<_> = topics.keys().map(|topic| rooted(topic)).collect();
    let first = paths[0][1..].split_once('/').map(|(first, _)| format!("/{first}/"));
    let shared = first.filter(|first| paths.iter().all(|path| path.starts_with(first)));
    // Each keeps its own spelling, so that no two become one.
    let own = topics.keys().map(|topic| match &shared {
        Some(shared) if topic.starts_with('/') => &topic[shared.len() - 1..],
        _ => topic,
    });
    let longest_robot: Prefix = "r".repeat(MAX_NAME_BYTES).parse().map_err(anyhow::Error::msg)?;
    let names = longest_robot.names(own.clone());
    Ok(own.map(|topic| names[topic][longest_robot.as_str().len() + 1..].into()).collect())
}

fn flow(topic: &Topic, name: String, lap_nanos: i64) -> Flow {
    let recorded = topic.channel.qos;
    let is_velocity = name.rsplit('/').next() == Some("cmd_vel");
    let qos =
        if is_velocity && recorded.class != Class::Command { Qos::command() } else { recorded };
    let largest = if qos.class == Class::Command { Qos::command() } else { Qos::reliable() }
        .max_message_bytes;
    let sized = topic
        .messages
        .iter()
        .map(|&(offset, bytes)| (offset, bytes.clamp(STAMP_BYTES, largest as usize) as u32));
    let trace = Trace::new(lap_nanos, sized.collect());
    Flow {
        name: Spanned::new(0..0, name),
        rate: Rate::Hertz(trace.rate_hz()),
        size: Size(trace.mean_bytes().round() as u32),
        qos: Some(qos.class),
        ttl: qos.ttl.map(Span),
        priority: Some(qos.priority),
        latched: qos.latched && qos.class != Class::Command,
        to: None,
        robots: None,
        goal: None,
        trace: Some(Arc::new(trace)),
    }
}
