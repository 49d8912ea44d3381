//! `flowhub replay`

mod excerpt;
mod pace;
mod plan;
mod player;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::choice::{self, Choice};
use super::connect::{HubWait, connect};
use super::interrupt::Interrupt;
use super::{Globals, terminal};
use crate::recording::names::Prefix;
use crate::recording::{Omissions, Recording};
use excerpt::Excerpt;
use pace::Pace;
use player::Player;

/// A pause that is longer than this is announced, since it looks like a hang.
const LONG_PAUSE: Duration = Duration::from_secs(10);
/// A fleet's recording could bury the result under more notes than this.
const MOST_NOTES: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,

    /// A factor on the original pace, such as 0.5 or 10, or `max`
    #[arg(long, value_name = "X", default_value = "1", value_parser = parse_speed)]
    speed: f64,

    /// Play it again and again until stopped, or N times with --loop=N
    #[arg(long = "loop", value_name = "N", require_equals = true)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    passes: Option<Option<u64>>,

    /// What goes before each topic; / keeps the recorded names
    #[arg(long, value_name = "NAME", default_value = "/replay")]
    prefix: Prefix,

    /// Publish this command flow even outside /replay, where it can drive a robot. May be repeated
    #[arg(long, value_name = "TOPIC")]
    command: Vec<String>,

    /// Shorten each longer pause in the recording to this
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    max_gap: Option<Duration>,

    /// Use each flow's recorded reliability, TTL and priority [default: reliable, with no TTL]
    #[arg(long)]
    recorded_qos: bool,

    /// Start only once someone is subscribed
    #[arg(long)]
    wait_for_subscriber: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    let speed =
        if text == "max" { Some(f64::INFINITY) } else { text.trim_end_matches('x').parse().ok() };
    speed.filter(|speed| *speed >= 0.001).ok_or("give a factor from 0.001 up, such as 2, or `max`")
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let recording = args.choice.open()?;
    let window = args.choice.window(&recording)?;
    for part in recording.parts().iter().filter(|part| part.is_cut_off) {
        terminal::note(format_args!(
            "{} was cut off; it plays as far as it goes",
            part.path.display()
        ));
    }
    let flows = plan::flows(&recording, &args)?;
    let interrupt = Interrupt::watch(Duration::ZERO)?;
    let mut player = Player::new(&interrupt);
    let opened = player.open(flows, || connect(globals, &args.hub_wait));
    let played = opened.and_then(|()| play(&recording, &window, &args, &mut player, &interrupt));
    let closed = player.close();
    let ((omissions, delay), sent) = (played?, closed?);

    if delay >= Duration::from_secs(1) {
        terminal::note(format_args!(
            "it fell {delay:.1?} behind the recording's timing, held up by a subscriber, the link or this machine"
        ));
    }
    if let out_of_order @ 1.. = omissions.out_of_order {
        terminal::note(format_args!(
            "{out_of_order} messages played late, being too far out of order to sort in memory; `mcap sort` mends that"
        ));
    }
    let ending = match (interrupt.is_requested(), recording.is_cut_off()) {
        (true, _) => ", until stopped",
        (false, true) => ", up to where the file was cut off",
        (false, false) => "",
    };
    terminal::print(format_args!(
        "replayed {} messages on {} flows under {}/{ending}",
        sent.messages,
        sent.flows,
        args.prefix.as_str()
    ))?;
    let failures = [sent.failures, choice::failures(&recording, &omissions)].concat();
    anyhow::ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

/// Returns what the file lacks, and how far the replay fell behind.
fn play(
    recording: &Recording,
    window: &RangeInclusive<u64>,
    args: &Args,
    player: &mut Player,
    interrupt: &Interrupt,
) -> anyhow::Result<(Omissions, Duration)> {
    if args.wait_for_subscriber {
        terminal::note("waiting for a subscriber");
        player.wait_for_subscriber();
    } else if !player.is_subscribed() {
        terminal::note(format_args!(
            "no one is subscribed to {}; messages are dropped until someone is (see --wait-for-subscriber)",
            args.prefix.join("**")
        ));
    }
    let counts = recording.channels().iter().filter(|(id, _)| player.carries(**id));
    let progress = ProgressBar::new(counts.map(|(_, channel)| channel.messages).sum());
    let template = match args.choice.has_window() {
        true => "{prefix}{human_pos} messages, {elapsed}",
        false => "{prefix}{wide_bar} {human_pos}/{human_len} messages, {elapsed}",
    };
    progress.set_style(ProgressStyle::with_template(template)?);
    let progress = progress.with_finish(indicatif::ProgressFinish::AndClear);

    let (mut pace, mut omissions) = (Pace::new(args.speed, args.max_gap), Omissions::default());
    let passes = args.passes.map_or(1, |passes| passes.unwrap_or(u64::MAX));
    for pass in 1..=passes {
        if passes > 1 {
            progress.set_prefix(format!("pass {pass} "));
            progress.set_position(0);
        }
        let mut excerpt = Excerpt::new(recording, window.clone(), player.latched_channels());
        while !interrupt.is_requested()
            && let Some(entry) = excerpt.next_entry()?
        {
            if !player.carries(entry.channel) {
                continue;
            }
            let now = Instant::now();
            let due = pace.due(now, entry.log_time);
            if pass == 1 && due > now + LONG_PAUSE {
                let pause = humantime::format_duration(Duration::from_secs((due - now).as_secs()));
                progress.suspend(|| {
                    terminal::note(format_args!(
                        "the next message is in {pause}; --max-gap shortens such pauses"
                    ))
                });
            }
            interrupt.sleep_until(due);
            player.publish(&entry)?;
            progress.inc(1);
        }
        if pass == 1 {
            omissions = excerpt.omissions().clone();
        }
        if interrupt.is_requested() || !pace.rewind() {
            break;
        }
    }
    Ok((omissions, pace.delay()))
}

fn note_some(notes: &[String]) {
    notes.iter().take(MOST_NOTES).for_each(terminal::note);
    if notes.len() > MOST_NOTES {
        terminal::note(format_args!("and {} more like these", notes.len() - MOST_NOTES));
    }
}
