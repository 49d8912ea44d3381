//! `flowhub record`

mod loss;
mod output;

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use indicatif::{HumanBytes, ProgressBar};
use mcap::Compression;

use super::connect::{Patience, connect, full_name};
use super::interrupt::Interrupt;
use super::{Globals, terminal};
use crate::recording::Stamp;
use crate::time::Time;
use crate::{Client, Error, Event, Message, Received, Subscriber};
use loss::Loss;
use output::Output;

/// The most that `kill -9` can cost, while the disk keeps up.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(50);
/// After a stop, what was published before it is awaited until none has come for this long.
const DRAIN_SILENCE: Duration = Duration::from_millis(300);
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// A name, or a pattern in which * is one segment and ** any number. Quote it for the shell
    pattern: String,

    /// The MCAP file to write
    #[arg(long, short, value_name = "F")]
    out: PathBuf,

    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,

    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    duration: Option<Duration>,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Go on in a new file, NAME.1.mcap and so on, after this many MiB
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    split: Option<u32>,

    /// How chunks are compressed
    #[arg(long, value_enum, default_value_t = Packing::Zstd)]
    compression: Packing,

    #[command(flatten)]
    patience: Patience,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Packing {
    Zstd,
    Lz4,
    None,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    output::check_free(&args.out, args.force)?;
    let client = connect(globals, &args.patience)?;
    let recorded = record(&client, &args);
    _ = client.close();
    recorded
}

fn record(client: &Client, args: &Args) -> anyhow::Result<()> {
    let (interrupt, pattern) = (Interrupt::watch()?, full_name(client, &args.pattern)?);
    let loss = Loss::start(client);
    client.try_next_event();
    // The file comes last, so that a refusal leaves none behind and overwrites none.
    let subscriber = client.subscribe(&pattern)?;
    let compression = match args.compression {
        Packing::Zstd => Some(Compression::Zstd),
        Packing::Lz4 => Some(Compression::Lz4),
        Packing::None => None,
    };
    let split_bytes = args.split.map(|mebibytes| u64::from(mebibytes) << 20);
    let output = Output::create(&args.out, args.force, compression, split_bytes)?;
    terminal::note(format_args!("recording {pattern} to {}", args.out.display()));

    let progress = ProgressBar::new_spinner();
    let mut recorder = Recorder {
        client,
        subscriber,
        output,
        loss,
        clock: Clock::start()?,
        progress,
        messages: 0,
    };
    let received = recorder.receive(args, &interrupt);
    recorder.progress.finish_and_clear();
    let Recorder { mut output, loss, messages, .. } = recorder;
    let report = loss.report(client);
    report.lines().for_each(terminal::note);
    let finished = output.add_metadata(loss::METADATA_NAME, report.metadata());
    let finished = finished.and(output.finish());
    received?;
    if messages == 0 {
        terminal::note(format_args!("nothing was published on {pattern}; see `flowhub flows`"));
    }
    let line = format!("recorded {messages} messages to {}; {}", finished?, report.headline());
    // A recording that is itself going to stdout must end with its footer.
    match output::is_stdout(&args.out) {
        true => terminal::note(line),
        false => terminal::print(line)?,
    }
    Ok(())
}

/// Wall time that never steps, so that log times keep the order and spacing of arrival.
struct Clock {
    started: Time,
    started_since_1970: Duration,
}

impl Clock {
    fn start() -> anyhow::Result<Clock> {
        let started_since_1970 = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH)?;
        Ok(Clock { started: Time::now(), started_since_1970 })
    }

    fn stamp(&self, message: &Message, now: Time) -> Stamp {
        let received = self.started_since_1970 + now.since(self.started);
        Stamp {
            sequence: message.sequence,
            published: received.saturating_sub(message.age).as_nanos() as u64,
            received: received.as_nanos() as u64,
        }
    }
}

struct Recorder<'a> {
    client: &'a Client,
    subscriber: Subscriber,
    output: Output,
    loss: Loss,
    clock: Clock,
    progress: ProgressBar,
    messages: u64,
}

impl Recorder<'_> {
    fn receive(&mut self, args: &Args, interrupt: &Interrupt) -> anyhow::Result<()> {
        let mut stop = args.duration.map_or(Time::NEVER, |duration| self.clock.started + duration);
        let (mut last_kept, mut last_flush) = (Time::LONG_AGO, Instant::now());
        while args.count != Some(self.messages) {
            let received = match self.subscriber.next_timeout(TICK) {
                Err(Error::Timeout) => None,
                received => Some(received?),
            };
            let now = Time::now();
            if interrupt.is_requested() {
                stop = stop.min(now);
            }
            match received {
                Some(Received::Message(message)) => {
                    self.loss.note_message(&message);
                    if now - message.age <= stop {
                        self.write(&message, now)?;
                        last_kept = now;
                    }
                }
                Some(event) => self.handle(event)?,
                None => {}
            }
            if now.since(stop.max(last_kept)) >= DRAIN_SILENCE {
                break;
            } else if now.since(stop) >= LONGEST_DRAIN {
                self.loss.doubt("it stopped while earlier messages were still coming".into());
                break;
            } else if last_flush.elapsed() >= FLUSH_INTERVAL {
                last_flush = Instant::now();
                self.output.flush()?;
                self.show_progress();
            }
        }
        self.show_progress();
        Ok(())
    }

    fn write(&mut self, message: &Message, now: Time) -> anyhow::Result<()> {
        match self.output.write(message, self.clock.stamp(message, now))? {
            true => self.messages += 1,
            false => self.loss.count(&message.flow.name, 1, output::NO_CHANNEL),
        }
        Ok(())
    }

    fn handle(&mut self, event: Received) -> anyhow::Result<()> {
        match event {
            Received::Opened(flow) => {
                self.loss.note_open(&flow);
                self.output.add_flow(&flow)?;
            }
            Received::Closed(flow, close) => self.loss.note_close(&flow, &close),
            Received::Gap(gap) => self.loss.note_gap(&gap),
            Received::Refused(refusal) => self.loss.doubt(refusal.message),
            _ => {}
        }
        Ok(())
    }

    fn show_progress(&mut self) {
        while let Some(event) = self.client.try_next_event() {
            if matches!(event, Event::Degraded | Event::Disconnected(_)) {
                self.loss.doubt("the hub was out of reach for a time".into());
            }
            self.progress.suspend(|| terminal::note(event));
        }
        let (bytes, lost) = (HumanBytes(self.output.bytes()), self.loss.total());
        self.progress.set_message(format!("{} messages, {bytes}, {lost} lost", self.messages));
        self.progress.tick();
    }
}
