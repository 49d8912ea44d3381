//! `flowhub events`

use std::io::{BufWriter, Write};
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::connect::{HubWait, close_on_signal, connect, report_events};
use super::{Globals, moment, terminal};
use crate::hub::history::{Kind, Record};
use crate::hub::operations::Operation;
use crate::server::events::{Page, Query};
use crate::{Client, RefusalCode};

/// A busy hub reads its history only in the time that it can spare.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Only what concerns this client, with the holds and restarts that it has met
    #[arg(long, value_name = "NAME")]
    robot: Option<String>,

    /// Only from this time on, such as 2027-06-30T10:30Z, or from this long ago, such as 10m
    #[arg(long, value_name = "TIME|DURATION")]
    #[arg(value_parser = |text: &str| moment::parse(text, |now, span| now.checked_sub(span)))]
    since: Option<SystemTime>,

    /// Only these kinds
    #[arg(long = "kind", value_enum, value_delimiter = ',', value_name = "KIND[,KIND]")]
    kinds: Vec<Kind>,

    /// Go on printing new events, even across a restart of the hub
    #[arg(long, short)]
    follow: bool,

    /// One JSON object a line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { robot, since, kinds, follow, json, hub_wait } = args;
    let client = connect(globals, &hub_wait)?;
    if follow {
        close_on_signal(&client)?;
        report_events(&client);
        let closer = client.clone();
        terminal::on_closed_stdout(move || _ = closer.close());
    }
    let mut query = Query { robot, since: since.map(Into::into), kinds, ..Query::default() };
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    loop {
        let mut events = Vec::new();
        let outcome = fetch(&client, &mut query, &mut events);
        // A sum, or word from a robot that was out of reach, is written after its time.
        events.sort_by_key(|event| event.time);
        for event in &events {
            match json {
                true => terminal::write_json(&mut out, event)?,
                false => writeln!(out, "{}", terminal::safe(&describe(event)))?,
            }
        }
        out.flush()?;
        match outcome {
            Err(_) if terminal::has_no_reader(std::io::stdout()) => return Ok(()),
            Err(error) if !follow || !is_outage(&error) => return Err(error),
            _ if follow => std::thread::sleep(POLL_INTERVAL),
            _ => {
                if events.is_empty() && !json {
                    terminal::note("no events found");
                }
                _ = client.close();
                return Ok(());
            }
        }
    }
}

/// Adds all that the hub has, and leaves the query where the next would start.
fn fetch(client: &Client, query: &mut Query, events: &mut Vec<Record>) -> anyhow::Result<()> {
    loop {
        let answer = client.call(Operation::Events.name(), json!(query), PAGE_TIMEOUT)?;
        let page: Page = serde_json::from_value(answer)?;
        events.extend(page.events);
        query.after = page.next;
        if !page.is_full {
            return Ok(());
        }
    }
}

fn is_outage(error: &anyhow::Error) -> bool {
    use RefusalCode::*;
    error.downcast_ref::<crate::Error>().is_some_and(|error| match error.code() {
        Some(code) => matches!(code, Timeout | TargetGone | ShuttingDown | LimitReached),
        None => !matches!(error, crate::Error::Closed),
    })
}

fn describe(event: &Record) -> String {
    let Record { time, kind, client, by, name, reason, detail, count, since, received, .. } = event;
    let drops = event.drops.iter().map(|(reason, count)| format!("{reason}={count}"));
    let since = since.map(|time| format!(" since {time}")).unwrap_or_default();
    let parts = [
        name.as_deref().map(String::from),
        by.as_ref().map(|by| format!("by {by}")),
        reason.as_deref().map(String::from),
        received.map(|count| format!("received={count}")),
    ];
    let notes = [
        (*count > 1).then(|| format!("{count} times{since}")),
        detail.as_ref().map(|detail| format!("({detail})")),
    ];
    let rest =
        Vec::from_iter(parts.into_iter().flatten().chain(drops).chain(notes.into_iter().flatten()));
    format!("{time}  {:12}  {client:12}  {}", kind.to_string(), rest.join(" ")).trim_end().into()
}
