//! `flowhub pub`

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::connect::{HubWait, close_on_signal, connect, full_name, report_events};
use super::{Globals, parse_rate, payloads, terminal};
use crate::wire::frame::MAX_MESSAGE_BYTES;
use crate::wire::qos::MAX_KEEP_LAST;
use crate::{Class, Client, Codec, Error, FlowState, Ledger, PublishOptions, Publisher, Qos};

/// The rate of `--repeat` when none is given, which keeps a command's deadline.
const REPEAT_HZ: f64 = 10.0;
/// How long the hub may be away while messages wait for it, unless `--wait` is longer.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);
/// A pace that has fallen further behind than this starts afresh, and does not catch up in a burst.
const LONGEST_CATCH_UP: Duration = Duration::from_millis(20);
/// A message with a byte order mark and a line ending. A line that is cut off here is too long.
const LONGEST_LINE_BYTES: u64 = MAX_MESSAGE_BYTES as u64 + 5;
/// Long enough for a subscriber that is starting at the same time.
const SUBSCRIBER_WAIT: Duration = Duration::from_secs(5);
/// How often a wait at the end looks at the hub and the subscribers.
const TURN: Duration = Duration::from_millis(200);
const READ_BYTES: usize = 128 << 10;
const LINES_AT_ONCE: usize = 1024;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("content").args(["message", "file"]))]
pub struct Args {
    /// The flow, such as /amr-7/odometry. With no leading slash it lies under your own name
    name: String,

    /// The message [default: each line of stdin]
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,

    /// Send this file as one message, of up to 16 MiB
    #[arg(long, value_name = "F")]
    file: Option<PathBuf>,

    /// Never wait, and drop what comes late; the TTL is then 1s unless given
    #[arg(long)]
    best_effort: bool,

    /// Have the hub keep the messages on its disk, and succeed only once it has them there
    #[arg(long, conflicts_with_all = ["best_effort", "ttl"])]
    stored: bool,

    /// Keep what the hub has not confirmed in this directory, and first send what is left there
    #[arg(long, value_name = "DIR", requires = "stored")]
    outbox: Option<PathBuf>,

    /// Deliver no message later than this
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    ttl: Option<Duration>,

    /// Messages a second [default: as fast as they are taken; 10 with --repeat]
    #[arg(long, value_name = "HZ", value_parser = parse_rate)]
    rate: Option<f64>,

    /// Send the message again and again, until stopped
    #[arg(long, requires = "content")]
    repeat: bool,

    /// Have the hub keep the last message for later subscribers
    #[arg(long)]
    latched: bool,

    /// Have it keep the last N messages; implies --latched
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_KEEP_LAST)))]
    keep_last: Option<u32>,

    /// Succeed only once every subscriber has taken everything, and there is at least one
    #[arg(long, conflicts_with_all = ["best_effort", "repeat"])]
    delivered: bool,

    /// Take the flow over from whoever publishes it now
    #[arg(long)]
    take: bool,

    #[command(flatten)]
    payloads: payloads::Args,

    #[command(flatten)]
    hub_wait: HubWait,

    #[command(flatten)]
    minimum: super::minimum::Args,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let read = |path| super::files::read(path, MAX_MESSAGE_BYTES, "send it in parts");
    let file = args.file.as_deref().map(read).transpose()?;
    let options = PublishOptions { outbox: args.outbox.clone(), ..options(&args)? };
    let content = file.or(args.message.clone().map(OsString::into_vec));
    let content = content.as_deref().map(|content| match options.codec {
        Codec::Json => payloads::without_byte_order_mark(content),
        Codec::Binary => content,
    });
    content.iter().try_for_each(|content| payloads::check(options.codec, content))?;
    // An outbox takes the messages whether or not there is a hub.
    let client = match args.outbox {
        Some(_) => Client::start(&globals.credential()?)?,
        None => connect(globals, &args.hub_wait)?,
    };
    close_on_signal(&client)?;
    report_events(&client);
    let sent = publish(&client, &args, options, content);
    let closed = client.close();
    sent.and(closed.map_err(Into::into)).and_then(|()| report_drops(&client, &args))
}

fn publish(
    client: &Client,
    args: &Args,
    options: PublishOptions,
    content: Option<&[u8]>,
) -> anyhow::Result<()> {
    let codec = options.codec;
    let publisher = client.publisher(&args.name, options)?;
    let mut status = publisher.status();
    status.changes.iter().for_each(terminal::note);
    if args.delivered && !status.subscribed && status.away == 0 {
        terminal::note(format_args!("waiting up to {SUBSCRIBER_WAIT:?} for a subscriber"));
        // The hub may know of one that is on its way back, so its answer decides.
        _ = publisher.wait_subscribed(SUBSCRIBER_WAIT);
        status = publisher.status();
    }
    let is_stored = args.stored || status.grant.is_some_and(|it| it.class == Class::Stored);
    if !status.subscribed && status.away == 0 && !args.delivered && !is_stored {
        let fate = match status.grant.filter(|grant| grant.latched).map(|grant| grant.keep_last) {
            Some(1) => "the hub keeps the last message".into(),
            Some(count) => format!("the hub keeps the last {count} messages"),
            None => "messages are dropped until someone is".into(),
        };
        let name = full_name(client, &args.name)?;
        terminal::note(format_args!("no one is subscribed to {name}; {fate}"));
    }
    let rate = args.rate.or(args.repeat.then_some(REPEAT_HZ));
    // Without a pace, the library would drop what is over a best-effort grant's rate.
    let granted = status.grant.and_then(|grant| grant.max_rate_hz);
    let rate = rate.into_iter().chain(granted).reduce(f64::min);
    let mut sender = Sender {
        client,
        publisher,
        codec,
        interval: rate.map(|rate| Duration::from_secs_f64(1.0 / rate)),
        due: Instant::now(),
        outage: None,
        longest_outage: LONGEST_OUTAGE.max(args.hub_wait.wait),
        is_endless: args.repeat,
        away: 0,
    };
    let sent = sender.send_all(content);
    // What came before a bad line is still owed to the hub.
    let flushed = sender.retry(|publisher| publisher.flush(TURN));
    match (flushed, &args.outbox) {
        (Err(_), Some(directory)) if sender.outage.is_some() => sent.and(Err(anyhow::anyhow!(
            "the hub is away, so the messages wait in {directory:?} for the next `pub` of this flow"
        ))),
        (flushed, _) => flushed.and(sent),
    }?;
    if args.delivered {
        sender.retry(|publisher| publisher.wait_delivered(TURN)).context("not delivered")?;
    } else {
        sender.report_absence();
    }
    Ok(())
}

/// Messages that never left are a failure, unless best-effort was asked for.
fn report_drops(client: &Client, args: &Args) -> anyhow::Result<()> {
    let Ledger { published, drops, .. } = client.ledger();
    let missed = || drops.iter().filter(|(reason, _)| reason.ends_message() && reason.was_wanted());
    let Some((reason, _)) = missed().next() else { return Ok(()) };
    let count: u64 = missed().map(|(_, count)| count).sum();
    let report = format!("{count} of {published} messages were not sent: {}", reason.meaning());
    anyhow::ensure!(args.best_effort, "{report}; give a longer --ttl or a lower --rate");
    terminal::note(report);
    Ok(())
}

fn options(args: &Args) -> anyhow::Result<PublishOptions> {
    let mut qos = match args {
        Args { stored: true, .. } => Qos::stored(),
        Args { best_effort: true, .. } => Qos::telemetry(),
        _ => Qos::reliable(),
    };
    (qos.ttl, qos.latched) = (args.ttl.or(qos.ttl), args.latched);
    qos = args.keep_last.into_iter().fold(qos, Qos::keep_last);
    let (codec, schema) = args.payloads.read()?;
    Ok(PublishOptions {
        take: args.take,
        codec,
        schema,
        ..PublishOptions::new(qos).minimum((&args.minimum).into())
    })
}

fn without_ending(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)
}

struct Sender<'a> {
    client: &'a Client,
    publisher: Publisher,
    codec: Codec,
    interval: Option<Duration>,
    due: Instant,
    /// Since when the hub has been away.
    outage: Option<Instant>,
    longest_outage: Duration,
    is_endless: bool,
    /// How many subscribers were last said to be away.
    away: u32,
}

impl Sender<'_> {
    fn send_all(&mut self, content: Option<&[u8]>) -> anyhow::Result<()> {
        match content {
            Some(content) if self.is_endless => loop {
                self.send(content)?;
            },
            Some(content) => self.send(content),
            None => self.send_lines(),
        }
    }

    fn send_lines(&mut self) -> anyhow::Result<()> {
        let mut stdin = BufReader::with_capacity(READ_BYTES, std::io::stdin().lock());
        let (mut line, mut number) = (Vec::new(), 0);
        loop {
            number += self.send_buffered(&mut stdin) + 1;
            line.clear();
            let read = stdin.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut line);
            if read.context("cannot read stdin")? == 0 {
                break;
            }
            let message = without_ending(&line);
            let message =
                if number == 1 { payloads::without_byte_order_mark(message) } else { message };
            anyhow::ensure!(
                message.len() <= MAX_MESSAGE_BYTES,
                "line {number} is over the limit of 16 MiB a message; send it in parts"
            );
            if self.codec == Codec::Json && message.trim_ascii().is_empty() {
                continue;
            }
            let sent = payloads::check(self.codec, message).and_then(|()| self.send(message));
            sent.with_context(|| format!("at line {number}"))?;
        }
        Ok(())
    }

    /// Publishes the whole lines that have been read, as far as that needs no wait, and says how many.
    /// A line that fails is left for [`send`](Sender::send), which gives the reason.
    fn send_buffered(&mut self, stdin: &mut BufReader<impl Read>) -> usize {
        if self.interval.is_some() || self.outage.is_some() {
            return 0;
        }
        let (buffer, mut start) = (stdin.buffer(), 0);
        let ends = Vec::from_iter(memchr::memchr_iter(b'\n', buffer).take(LINES_AT_ONCE));
        let line =
            |&end: &usize| without_ending(&buffer[std::mem::replace(&mut start, end + 1)..=end]);
        let lines = ends.iter().map(line).take_while(|it| payloads::check(self.codec, it).is_ok());
        let count = self.publisher.try_publish_many(&Vec::from_iter(lines)).unwrap_or(0);
        stdin.consume(ends[..count].last().map_or(0, |end| end + 1));
        count
    }

    fn send(&mut self, message: &[u8]) -> anyhow::Result<()> {
        if let Some(interval) = self.interval {
            std::thread::sleep(self.due.saturating_duration_since(Instant::now()));
            self.due =
                if self.due.elapsed() > LONGEST_CATCH_UP { Instant::now() } else { self.due }
                    + interval;
        }
        self.retry(|publisher| publisher.publish_timeout(message, Duration::from_secs(1)))
    }

    /// A slow subscriber may rightly hold a call up for long, so only the hub's absence ends it.
    fn retry(&mut self, call: impl Fn(&Publisher) -> Result<(), Error>) -> anyhow::Result<()> {
        loop {
            match call(&self.publisher) {
                Err(Error::Timeout) => {
                    self.report_absence();
                    self.check_outage()?
                }
                // An outage that has ended must not count towards the next.
                Ok(()) if self.outage.is_some() => return self.check_outage(),
                result => return Ok(result?),
            }
        }
    }

    fn report_absence(&mut self) {
        let away = self.publisher.status().away;
        if away > std::mem::replace(&mut self.away, away) {
            let who = if away == 1 {
                "a subscriber is".into()
            } else {
                format!("{away} subscribers are")
            };
            terminal::note(format_args!("{who} away; the hub keeps the messages for a while"));
        }
    }

    fn check_outage(&mut self) -> anyhow::Result<()> {
        let is_up =
            self.client.link().is_some() && self.publisher.status().state == FlowState::Active;
        self.outage =
            (!is_up && !self.is_endless).then(|| self.outage.unwrap_or_else(Instant::now));
        anyhow::ensure!(
            self.outage.is_none_or(|since| since.elapsed() < self.longest_outage),
            "the hub has been away for {:?}, and has not confirmed every message; start it and send them again",
            self.longest_outage
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Credential;
    use crate::registry::StateDir;
    use crate::server::{Config, Hub};

    #[test]
    fn an_outage_is_forgotten_once_the_hub_takes_messages_again() {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir::open(directory.path().join("state")).unwrap();
        let _hub = Hub::start(&state, &Config::new(([127, 0, 0, 1], 0).into())).unwrap();
        let client = &Client::connect(&Credential::local(state.path()).unwrap()).unwrap();
        let publisher = client.publisher("/a/b", Qos::reliable()).unwrap();
        let due = Instant::now();
        let mut sender = Sender {
            client,
            publisher,
            codec: Codec::Binary,
            interval: None,
            due,
            outage: Some(due),
            longest_outage: LONGEST_OUTAGE,
            is_endless: false,
            away: 0,
        };
        sender.send(b"back").unwrap();
        assert_eq!(sender.outage, None);
    }
}
