//! `flowhub sub`

use std::io::{BufWriter, Write};
use std::time::SystemTime;

use anyhow::Context;

use super::connect::{HubWait, close_on_signal, connect, full_name, report_events};
use super::gaps::Gaps;
use super::printer::{Printed, Printer};
use super::{Globals, measure, parse_rate, terminal};
use crate::{Batch, Error, Minimum, Received, Since, SubscribeOptions, Subscriber};

/// A pattern over a whole fleet would bury the messages under this many more notes.
const MOST_FLOW_NOTES: usize = 40;
const LONGEST_SAVE: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A name, or a pattern in which * is one segment and ** any number. Quote it for the shell
    pattern: String,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Read stored flows as the subscription of this name, which goes on where it stopped
    #[arg(long, value_name = "NAME", conflicts_with = "rate")]
    durable: Option<String>,

    /// Read stored flows from start, now, a time or a duration ago. With --durable, it applies only
    /// if the name is new [default there: start]
    #[arg(long, value_name = "WHEN", value_parser = parse_since, conflicts_with = "rate")]
    from: Option<Since>,

    /// Share the matching flows with the other members of this group, each flow going to one
    #[arg(long, value_name = "NAME", conflicts_with_all = ["durable", "from"])]
    group: Option<String>,

    /// At most this many messages a second of each flow; the hub drops the rest
    #[arg(long, value_name = "HZ", value_parser = parse_rate)]
    rate: Option<f64>,

    /// Each flow's rate, bandwidth and age in place of its payloads
    #[arg(long, conflicts_with = "raw")]
    stats: bool,

    /// How often --stats reports
    #[arg(long, value_name = "D", default_value = "1s", requires = "stats")]
    #[arg(value_parser = measure::parse_interval)]
    every: std::time::Duration,

    /// One JSON object a message or, with --stats, a flow
    #[arg(long)]
    json: bool,

    /// The payloads' bytes, with nothing between them
    #[arg(long, conflicts_with = "json")]
    raw: bool,

    #[command(flatten)]
    hub_wait: HubWait,

    #[command(flatten)]
    minimum: super::minimum::Args,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let client = connect(globals, &args.hub_wait)?;
    close_on_signal(&client)?;
    report_events(&client);
    let closer = client.clone();
    terminal::on_closed_stdout(move || _ = closer.close());
    let mut options = SubscribeOptions::new().minimum((&args.minimum).into());
    (options.durable, options.since) = (args.durable.clone(), args.from);
    // What is still in this program's buffer has not been taken.
    options.acknowledges_manually = args.durable.is_some() && !args.stats;
    options.group = args.group.clone();
    let mut gaps = Gaps::default();
    let options =
        args.rate.into_iter().fold(options, |options, rate| options.best_effort().max_rate(rate));
    let printed =
        client.subscribe_with(&args.pattern, options).map_err(Into::into).and_then(|subscriber| {
            terminal::note(format_args!("subscribed to {}", full_name(&client, &args.pattern)?));
            let printed = match args.stats {
                true => measure::run(&subscriber, args.every, args.count, args.json, &mut gaps),
                false => print_all(&subscriber, &args, &mut gaps),
            };
            for gap in subscriber.take_open_gaps() {
                gaps.note(&gap.flow);
                terminal::note(format_args!("gap: {gap}"));
            }
            printed?;
            args.group.iter().try_for_each(|_| subscriber.acknowledge())?;
            args.durable.iter().try_for_each(|name| save_position(&subscriber, name))
        });
    _ = client.close();
    gaps.check_after(printed.or_else(|error| match error.downcast_ref() {
        Some(Error::Closed) if terminal::has_no_reader(std::io::stdout()) => Ok(()),
        _ => Err(error),
    }))
}

fn parse_since(text: &str) -> Result<Since, String> {
    match text {
        "start" => Ok(Since::Start),
        "now" => Ok(Since::Now),
        _ => super::moment::parse(text, |now, span| now.checked_sub(span))
            .map(Since::Time)
            .map_err(|forms| format!("{forms}, or start or now")),
    }
}

fn save_position(subscriber: &Subscriber, name: &str) -> anyhow::Result<()> {
    let saved = subscriber.acknowledge().and_then(|()| subscriber.flush(LONGEST_SAVE));
    saved.with_context(|| {
        format!("the hub has not saved how far {name} has got, so it may repeat messages")
    })
}

fn print_all(subscriber: &Subscriber, args: &Args, gaps: &mut Gaps) -> anyhow::Result<()> {
    let printer = Printer::new(args.json, args.raw, args.pattern.contains('*'));
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    let (mut count, mut flow_notes) = (0, 0);
    let mut batch = Batch::new(usize::MAX);
    while args.count != Some(count) {
        if args.durable.is_some() {
            out.flush()?;
            subscriber.acknowledge()?;
        }
        batch.set_limit(
            args.count.and_then(|all| (all - count).try_into().ok()).unwrap_or(usize::MAX),
        );
        let received = match subscriber.try_next_many(&mut batch)? {
            Some(received) => received,
            None => out.flush().map(|()| subscriber.next_many(&mut batch))??,
        };
        let note = match received {
            Received::Message(()) => {
                let now = SystemTime::now();
                batch.iter().try_for_each(|it| {
                    let (flow, publisher) = (&*it.flow.name, Some(&*it.flow.publisher));
                    let (sequence, age, payload) = (it.sequence, it.age, &*it.payload);
                    printer.write(
                        &mut out,
                        Printed {
                            flow,
                            publisher,
                            sequence,
                            position: it.position(),
                            received: now,
                            age,
                            payload,
                        },
                    )
                })?;
                count += batch.len() as u64;
                // Asking for more tells the group that these are finished.
                if args.group.is_some() {
                    out.flush()?;
                }
                continue;
            }
            Received::Gap(gap) => {
                gaps.note(&gap.flow);
                out.flush()?;
                terminal::note(format_args!("gap: {gap}"));
                continue;
            }
            Received::Opened(flow) => {
                format!("{} opened, published by {}", flow.name, flow.publisher)
            }
            Received::Closed(flow, close) => format!("{} closed: {close}", flow.name),
            Received::DeadlineMissed(flow) => format!("{} missed its deadline", flow.name),
            // It has been asked to refuse this flow, and has no other to wait for.
            Received::Refused(refusal)
                if !args.pattern.contains('*')
                    && Minimum::from(&args.minimum) != Minimum::new() =>
            {
                return out.flush().map_err(Into::into).and(Err(refusal.into()));
            }
            Received::Refused(refusal) => refusal.message,
        };
        out.flush()?;
        flow_notes += 1;
        match flow_notes {
            _ if flow_notes <= MOST_FLOW_NOTES || !args.pattern.contains('*') => {
                terminal::note(note)
            }
            _ if flow_notes == MOST_FLOW_NOTES + 1 => {
                terminal::note("from here on only gaps are noted")
            }
            _ => {}
        }
    }
    Ok(out.flush()?)
}
