//! `flowhub cat`

use std::collections::HashSet;
use std::io::{BufWriter, Write};
use std::time::Duration;

use super::choice::{self, Choice, log_time};
use super::printer::{Printed, Printer};
use super::{moment, terminal};
use crate::recording::names::Prefix;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// One JSON object a message, as `sub --json` prints
    #[arg(long)]
    json: bool,

    /// The payloads' bytes, with nothing between them
    #[arg(long, conflicts_with = "json")]
    raw: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (recording, root) = (args.choice.open()?, Prefix::default());
    let (channels, window) = (recording.channels(), args.choice.window(&recording)?);
    let names = root.names(channels.values().map(|channel| &*channel.topic));
    args.choice.check(&recording, &root, &names)?;
    let chosen = channels
        .iter()
        .filter(|(_, it)| args.choice.has(&root, &it.topic, &names[&*it.topic], false));
    let chosen: HashSet<u32> = chosen.map(|(id, _)| *id).collect();

    let printer = Printer::new(args.json, args.raw, true);
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    let mut timeline = recording.timeline().seek(*window.start(), HashSet::new());
    let (mut count, mut too_large) = (0, 0);
    while args.count != Some(count)
        && let Some(entry) = timeline.next_entry()?.filter(|it| it.log_time <= *window.end())
    {
        if entry.log_time < *window.start() || !chosen.contains(&entry.channel) {
            continue;
        } else if entry.bytes > entry.payload.len() as u64 {
            too_large += 1;
            continue;
        }
        let (channel, received) = (&channels[&entry.channel], log_time(entry.log_time));
        if !args.json && !args.raw {
            write!(out, "{} ", moment::format(received))?;
        }
        // Some writers leave the publish time at zero.
        let age = entry.log_time.checked_sub(entry.publish_time).filter(|_| entry.publish_time > 0);
        let message = Printed {
            flow: &channel.topic,
            publisher: channel.publisher.as_deref(),
            sequence: entry.sequence.into(),
            position: None,
            received,
            age: Duration::from_nanos(age.unwrap_or(0)),
            payload: &entry.payload,
        };
        printer.write(&mut out, message)?;
        count += 1;
    }
    out.flush()?;
    for part in recording.parts().iter().filter(|part| part.is_cut_off) {
        terminal::note(format_args!("{} was cut off", part.path.display()));
    }
    let mut failures = choice::failures(&recording, timeline.omissions());
    failures
        .extend((too_large > 0).then(|| format!("{too_large} messages over 16 MiB were skipped")));
    anyhow::ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}
