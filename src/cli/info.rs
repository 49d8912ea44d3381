//! `flowhub info`

use std::path::PathBuf;

use serde::Serialize;

use super::choice::log_time;
use super::table::{self, or_dash};
use super::{flows, moment, terminal};
use crate::Qos;
use crate::recording::{Channel, Recording};

/// `--json` has them all.
const MOST_LOSS_LINES: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// An MCAP file, the files of a split recording, or a directory such as rosbag2's
    #[arg(value_name = "F", required = true)]
    files: Vec<PathBuf>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary<'a> {
    files: usize,
    bytes: u64,
    start: Option<String>,
    end: Option<String>,
    seconds: f64,
    messages: u64,
    ros2: bool,
    cut_off: bool,
    damaged: bool,
    /// `None` if no recorder of flowhub's has said.
    loss: Option<Loss<'a>>,
    topics: Vec<Topic<'a>>,
}

#[derive(Serialize)]
struct Loss<'a> {
    lost: u64,
    certain: bool,
    details: Vec<&'a str>,
}

#[derive(Serialize)]
struct Topic<'a> {
    name: &'a str,
    publisher: Option<&'a str>,
    messages: u64,
    schema: Option<&'a str>,
    encoding: Option<&'a str>,
    qos: Qos,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let recording = Recording::open_all(&args.files)?;
    let summary = Summary::of(&recording);
    if args.json {
        terminal::print_json(&summary)?
    } else {
        summary.print()?
    }
    anyhow::ensure!(
        !summary.damaged,
        "{} is damaged, and has more than can be read",
        recording.name()
    );
    Ok(())
}

impl<'a> Summary<'a> {
    fn of(recording: &'a Recording) -> Summary<'a> {
        let (parts, span) = (recording.parts(), recording.span());
        let mut topics = Vec::from_iter(recording.channels().values().map(Topic::of));
        topics.sort_by_key(|topic| topic.name);
        let records = || parts.iter().filter_map(|part| part.loss.as_ref());
        let values = |key| records().filter_map(move |record| record.get(key));
        Summary {
            files: parts.len(),
            bytes: parts.iter().map(|part| part.bytes).sum(),
            start: span.as_ref().map(|span| moment::format(log_time(*span.start()))),
            end: span.as_ref().map(|span| moment::format(log_time(*span.end()))),
            seconds: span.map_or(0.0, |span| (span.end() - span.start()) as f64 / 1e9),
            messages: topics.iter().map(|topic| topic.messages).fold(0, u64::saturating_add),
            ros2: parts.iter().all(|part| part.is_ros2),
            cut_off: recording.is_cut_off(),
            damaged: parts.iter().any(|part| part.broken_at.is_some()),
            loss: records().next().map(|_| Loss {
                lost: values("lost").filter_map(|it| it.parse().ok()).fold(0, u64::saturating_add),
                certain: values("certain").all(|certain| certain == "true"),
                details: values("details").flat_map(|details| details.lines()).collect(),
            }),
            topics,
        }
    }

    fn print(&self) -> std::io::Result<()> {
        let line = |label: &str, text: String| terminal::print(format_args!("{label:10}{text}"));
        let kind = if self.ros2 { ", a ROS 2 bag" } else { "" };
        let ending = if self.cut_off { ", cut off" } else { "" };
        line(
            "files",
            format!("{}, {}{kind}{ending}", self.files, table::bytes(self.bytes as f64)),
        )?;
        if let (Some(start), Some(end)) = (&self.start, &self.end) {
            line("time", format!("{start} to {end}, {}", table::time(self.seconds)))?;
        }
        line("messages", self.messages.to_string())?;
        if let Some(Loss { lost, certain, details }) = &self.loss {
            line("loss", super::record::headline(*lost, *certain))?;
            details.iter().take(MOST_LOSS_LINES).try_for_each(|it| line("", it.to_string()))?;
            if details.len() > MOST_LOSS_LINES {
                line(
                    "",
                    format!("and {} more, which --json lists", details.len() - MOST_LOSS_LINES),
                )?;
            }
        }
        terminal::print("")?;
        let rows = self.topics.iter().map(|topic| {
            let rate = topic.messages as f64 / self.seconds;
            [
                topic.name.into(),
                topic.messages.to_string(),
                or_dash((topic.messages > 1 && rate.is_finite()).then(|| table::figure(rate))),
                or_dash(topic.schema.map(Into::into)),
                or_dash(topic.encoding.map(Into::into)),
                flows::grant(&topic.qos),
            ]
        });
        table::print(["TOPIC", ">MESSAGES", ">HZ", "SCHEMA", "ENCODING", "QOS"], rows)
    }
}

impl Topic<'_> {
    fn of(channel: &Channel) -> Topic<'_> {
        let schema = channel.schema.as_deref();
        Topic {
            name: &channel.topic,
            publisher: channel.publisher.as_deref(),
            messages: channel.messages,
            schema: schema.map(|schema| &*schema.name).filter(|name| !name.is_empty()),
            encoding: schema.map(|schema| &*schema.encoding).filter(|name| !name.is_empty()),
            qos: channel.qos,
        }
    }
}
