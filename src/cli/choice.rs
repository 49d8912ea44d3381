//! Which part of a recording `replay` and `cat` take.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, ensure};

use super::{moment, terminal};
use crate::flow::name::{BadName, Pattern};
use crate::recording::names::{Prefix, rooted};
use crate::recording::{Omissions, Recording};

#[derive(clap::Args)]
pub struct Choice {
    /// An MCAP file, the files of a split recording, or a directory such as rosbag2's
    #[arg(value_name = "F", required = true)]
    files: Vec<PathBuf>,

    /// Only topics that match, as `flowhub info` names them. May be repeated
    #[arg(long, value_name = "PATTERN", value_parser = parse_pattern)]
    pub filter: Vec<Pattern>,

    /// Leave out topics that match. May be repeated
    #[arg(long, value_name = "PATTERN", value_parser = parse_pattern)]
    exclude: Vec<Pattern>,

    /// From this far into the recording, such as 90s, or from a time such as 2027-06-30T10:32Z
    #[arg(long, value_name = "D|TIME", value_parser = parse_point)]
    start: Option<Point>,

    /// Up to this far into the recording, or up to this time
    #[arg(long, value_name = "D|TIME", value_parser = parse_point)]
    end: Option<Point>,
}

#[derive(Clone, Copy)]
enum Point {
    AfterFirst(Duration),
    Since1970(Duration),
}

fn parse_pattern(text: &str) -> Result<Pattern, BadName> {
    Pattern::parse(&rooted(text))
}

/// A bare number is seconds, as it is for `ros2 bag play`.
fn parse_point(text: &str) -> Result<Point, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let offset = seconds.or(crate::units::parse_duration(text).ok()).map(Point::AfterFirst);
    let time =
        moment::time(text.trim()).and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok());
    (offset.or(time.map(Point::Since1970)))
        .ok_or("give an offset such as 90s or 1m30s, or a time such as 2027-06-30T10:32:05Z")
}

impl Choice {
    pub fn open(&self) -> anyhow::Result<Recording> {
        let recording = Recording::open_all(&self.files)?;
        if let [only] = &self.files[..]
            && let next = only.with_extension("1.mcap")
            && next.exists()
        {
            let next = next.display();
            terminal::note(format_args!(
                "{next} is not included; to take a split recording whole, give all its files"
            ));
        }
        Ok(recording)
    }

    pub fn has_window(&self) -> bool {
        self.start.or(self.end).is_some()
    }

    /// The log times that are wanted.
    pub fn window(&self, recording: &Recording) -> anyhow::Result<RangeInclusive<u64>> {
        let Some(span) = recording.span().filter(|_| self.has_window()) else {
            return Ok(0..=u64::MAX);
        };
        let nanos = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let resolve = |point| match point {
            Point::AfterFirst(offset) => span.start().saturating_add(nanos(offset)),
            Point::Since1970(time) => nanos(time),
        };
        let (start, end) = (self.start.map_or(0, resolve), self.end.map_or(u64::MAX, resolve));
        ensure!(start <= end, "--end is before --start; both count from the recording's beginning");
        ensure!(
            start <= *span.end() && *span.start() <= end,
            "{} has nothing in that time; it starts at {} and lasts {:.3?}",
            recording.name(),
            moment::format(log_time(*span.start())),
            Duration::from_nanos(span.end() - span.start()),
        );
        Ok(start..=end)
    }

    /// A pattern that matches nothing is a mistake, and would give something other than what was
    /// meant. `names` has the name that each topic is given under `prefix`.
    pub fn check(
        &self,
        recording: &Recording,
        prefix: &Prefix,
        names: &HashMap<&str, String>,
    ) -> anyhow::Result<()> {
        let is_unknown = |pattern: &&Pattern| {
            !names.iter().any(|(topic, name)| is_match(pattern, prefix, topic, name))
        };
        let unknown = self.filter.iter().chain(&self.exclude).find(is_unknown);
        unknown.map_or(Ok(()), |unknown| Err(no_such_topic(recording, unknown.as_str())))
    }

    /// A topic that `is_named` needs no filter, but can still be excluded.
    pub fn has(&self, prefix: &Prefix, topic: &str, name: &str, is_named: bool) -> bool {
        let matches = |pattern| is_match(pattern, prefix, topic, name);
        (self.filter.is_empty() || is_named || self.filter.iter().any(matches))
            && !self.exclude.iter().any(matches)
    }
}

pub fn log_time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

pub fn no_such_topic(recording: &Recording, unknown: &str) -> anyhow::Error {
    let topics = recording.channels().values().map(|channel| &*channel.topic);
    let nearest = BTreeSet::from_iter(topics.map(|it| (strsim::levenshtein(it, unknown), it)));
    let topics = Vec::from_iter(nearest.iter().take(5).map(|(_, topic)| topic));
    anyhow!("no topic of {} matches {unknown}; the nearest are {topics:?}", recording.name())
}

/// A sentence for each kind of message that could not be read.
pub fn failures(recording: &Recording, omissions: &Omissions) -> Vec<String> {
    let (file, Omissions { damaged_chunks, first_damage, undescribed, damaged_messages, .. }) =
        (recording.name(), omissions);
    let sentences = [
        first_damage.as_ref().map(|damage| {
            format!("{file} is damaged {damage}; at least {damaged_chunks} chunks were skipped")
        }),
        (*undescribed > 0).then(|| {
            format!(
                "{undescribed} messages were skipped, since {file} lacks their channel or schema"
            )
        }),
        (*damaged_messages > 0).then(|| {
            format!(
                "{damaged_messages} compressed messages of {file} are damaged, and were skipped"
            )
        }),
    ];
    sentences.into_iter().flatten().collect()
}

/// A topic that is no valid name can be matched by the name that it is given.
fn is_match(pattern: &Pattern, prefix: &Prefix, topic: &str, name: &str) -> bool {
    pattern.covers(&rooted(topic)) || pattern.covers(&name[prefix.as_str().len()..])
}
