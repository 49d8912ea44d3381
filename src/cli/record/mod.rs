//! `flowhub record`

mod budget;
mod input;
mod latches;
mod loss;
mod outage;
mod output;
mod progress;
mod topics;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use indicatif::{HumanBytes, ProgressBar};

use super::connect::{HubWait, connect};
use super::interrupt::Interrupt;
use super::{Globals, terminal};
use crate::flow::REPORT_INTERVAL;
use crate::recording::{LOSS_RECORD, Stamp};
use crate::time::Time;
use crate::{Client, Error, GapReason, Message, Received, RefusalCode};
use input::Input;
use loss::Loss;
pub use loss::headline;
use output::Output;
use progress::{HubView, Shortfall};

/// The most that `kill -9` can cost, while the disk keeps up.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(50);
/// After a stop, the hub is asked what it has sent once nothing earlier has come for this long.
const DRAIN_SILENCE: Duration = Duration::from_millis(300);
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
/// Time to finish the file after a second Ctrl-C, in which further ones do not cut it short.
const FINISHING_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: input::Args,

    #[command(flatten)]
    output: output::Args,

    /// Write a bag that ROS 2 can play: leave out other flows, and make names legal in ROS
    #[arg(long)]
    ros2: bool,

    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    duration: Option<Duration>,

    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    args.output.check()?;
    let client = connect(globals, &args.hub_wait)?;
    let recorded = record(&client, &args);
    _ = client.close();
    recorded
}

fn record(client: &Client, args: &Args) -> anyhow::Result<()> {
    let interrupt = Interrupt::watch(FINISHING_TIME)?;
    let loss = Loss::start(client);
    client.try_next_event();
    // The file comes last, so that a refusal leaves none behind and overwrites none.
    let input = Input::subscribe(client, &args.input, args.ros2)?;
    let output = Output::create(&args.output, args.ros2)?;
    let pattern = input.patterns().join(" ");
    terminal::note(format_args!("recording {pattern} to {}", args.output.out.display()));

    let (progress, clock) = (ProgressBar::new_spinner(), Clock::start()?);
    let mut recorder = Recorder {
        client,
        input,
        output,
        loss,
        stop: args.duration.map_or(Time::NEVER, |duration| clock.started + duration),
        last_kept: Time::LONG_AGO,
        last_flush: clock.started,
        clock,
        progress,
        messages: 0,
    };
    let received = recorder.receive(args, &interrupt);
    recorder.loss.count_last_drops(client);
    recorder.input.take_open_gaps().for_each(|gap| recorder.loss.note_gap(&gap));
    if received.is_ok() {
        recorder.await_drop_reports(&interrupt);
    }
    recorder.show_progress();
    recorder.progress.finish_and_clear();
    let Recorder { input, mut output, mut loss, messages, .. } = recorder;
    input.notes().chain(output.notes()).for_each(terminal::note);
    if let Err(error) = &received {
        loss.doubt(format!("the recording ended early: {error:#}"));
    }
    loss.finish(client);
    loss.lines().for_each(terminal::note);
    let mut add = |is_short| output.add_metadata(LOSS_RECORD, loss.metadata(is_short));
    let finished = add(false).or_else(|_| add(true)).and(output.finish());
    let files = match finished {
        Ok(files) => files,
        Err(error) => return loss.gaps.check_after(received.and(Err(error))),
    };
    if messages == 0 && received.is_ok() {
        terminal::note(format_args!("nothing was published on {pattern}; see `flowhub flows`"));
    }
    let line = format!("recorded {messages} messages to {files}; {}", loss.headline());
    // A recording that is itself going to stdout must end with its footer.
    match output::is_stdout(&args.output.out) {
        true => terminal::note(line),
        false => terminal::print(line)?,
    }
    loss.gaps.check_after(received)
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
        let published = received.saturating_sub(message.age);
        Stamp { published: published.as_nanos() as u64, received: received.as_nanos() as u64 }
    }
}

struct Recorder<'a> {
    client: &'a Client,
    input: Input,
    output: Output,
    loss: Loss,
    clock: Clock,
    /// What is published after this is left out.
    stop: Time,
    last_kept: Time,
    last_flush: Time,
    progress: ProgressBar,
    messages: u64,
}

impl Recorder<'_> {
    fn receive(&mut self, args: &Args, interrupt: &Interrupt) -> anyhow::Result<()> {
        while !self.has_enough(args) && Time::now() < self.stop {
            self.take_next(interrupt)?;
        }
        // With --count, the recording is the first so many messages, and awaits no others.
        let (mut asking, mut last_answer, mut shortfalls) = (None, None, Vec::new());
        while !self.has_enough(args) {
            let is_idle = self.take_next(interrupt)?;
            let now = Time::now();
            if is_idle && self.loss.outages.is_going_on() {
                break;
            } else if interrupt.is_repeated() || now.since(self.stop) >= LONGEST_DRAIN {
                self.loss.doubt("it stopped before the hub had confirmed that all was sent".into());
                break;
            }
            let quiet_since = self.stop.max(self.last_kept).max(last_answer.unwrap_or(self.stop));
            if asking.is_none() && now.since(quiet_since) >= DRAIN_SILENCE {
                asking = Some(self.ask_hub());
            }
            // What the hub sent before its answer must have been taken, or it would look lost.
            let is_caught_up = is_idle || now.since(self.last_kept) >= DRAIN_SILENCE;
            let Some(asked) = asking.take_if(|it| it.is_finished() && is_caught_up) else {
                continue;
            };
            shortfalls = self.judge(asked.join().expect("a call does not panic"));
            let is_second = last_answer.replace(now).is_some();
            if shortfalls.iter().all(|(_, it)| is_second && !it.may_pass()) {
                break;
            }
        }
        shortfalls.iter().for_each(|(flow, shortfall)| self.loss.note_shortfall(flow, shortfall));
        Ok(())
    }

    /// A flow that is still open may have dropped messages before the stop and not yet said so.
    fn await_drop_reports(&mut self, interrupt: &Interrupt) {
        let end = self.stop.min(Time::now()) + REPORT_INTERVAL + DRAIN_SILENCE;
        while self.loss.progress.has_best_effort() && Time::now() < end {
            match self.input.next_timeout(TICK) {
                _ if interrupt.is_repeated() => {
                    return self.loss.doubt("it stopped before all drops were reported".into());
                }
                Ok(Received::Gap(gap)) if gap.reason == GapReason::Dropped => {
                    self.loss.note_gap(&gap)
                }
                Ok(Received::Closed(flow, _)) => _ = self.loss.progress.close(&flow.name),
                Ok(_) | Err(Error::Timeout) => {}
                Err(_) => return,
            }
        }
    }

    fn has_enough(&self, args: &Args) -> bool {
        args.count == Some(self.messages)
    }

    /// Waits for one message or event at most. True if none came.
    fn take_next(&mut self, interrupt: &Interrupt) -> anyhow::Result<bool> {
        let received = match self.input.next_timeout(TICK) {
            Err(Error::Timeout) => None,
            received => Some(received?),
        };
        let (now, is_idle) = (Time::now(), received.is_none());
        if interrupt.is_requested() {
            self.stop = self.stop.min(now);
        }
        match received {
            Some(Received::Message(message)) => self.take_message(&message, now)?,
            Some(Received::Opened(flow)) => {
                self.loss.note_open(&flow);
                self.output.add_flow(&flow)?;
            }
            Some(Received::Closed(flow, close)) => self.loss.note_close(&flow, &close),
            Some(Received::Gap(gap)) => self.loss.note_gap(&gap),
            Some(Received::Refused(refusal)) => self.loss.doubt(refusal.message),
            _ => {}
        }
        if now.since(self.last_flush) >= FLUSH_INTERVAL {
            self.last_flush = now;
            self.output.flush()?;
            self.show_progress();
        }
        Ok(is_idle)
    }

    /// On a thread of its own, since messages that were left waiting could outlive their TTL.
    fn ask_hub(&self) -> JoinHandle<anyhow::Result<HubView>> {
        let (client, patterns, stop) = (self.client.clone(), self.input.patterns(), self.stop);
        std::thread::spawn(move || HubView::fetch(&client, &patterns, stop, LONGEST_DRAIN))
    }

    fn judge(&mut self, answer: anyhow::Result<HubView>) -> Vec<(Arc<str>, Shortfall)> {
        match answer {
            Ok(view) => return self.loss.progress.shortfalls(&view, &self.client.name()),
            // A refusal too shows that the hub is there.
            Err(error)
                if error.downcast_ref().and_then(Error::code) == Some(RefusalCode::Forbidden)
                    && self.loss.progress.is_past_stop() => {}
            Err(error) => self.loss.doubt(format!("the hub did not say what it has sent: {error}")),
        }
        Vec::new()
    }

    fn take_message(&mut self, message: &Message, now: Time) -> anyhow::Result<()> {
        let is_past_stop = now - message.age > self.stop;
        self.loss.note_message(message, is_past_stop);
        if is_past_stop {
            return Ok(());
        }
        self.last_kept = now;
        match self.output.write(message, self.clock.stamp(message, now))? {
            true => self.messages += 1,
            false => {
                self.loss.gaps.note(&message.flow);
                self.loss.count(&message.flow.name, 1, output::NO_CHANNEL);
            }
        }
        Ok(())
    }

    fn show_progress(&mut self) {
        while let Some(event) = self.client.try_next_event() {
            let last_heard = self.client.link().map(|link| link.last_heard);
            self.loss.outages.note(&event, last_heard, Time::now());
            self.progress.suspend(|| terminal::note(event));
        }
        let (bytes, lost) = (HumanBytes(self.output.bytes()), self.loss.total());
        self.progress.set_message(format!("{} messages, {bytes}, {lost} lost", self.messages));
        self.progress.tick();
    }
}
