//! The recorder's subscriptions. Each flow comes through one of them at most, and one that is not
//! wanted is declined, so it costs the robot's link nothing.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use crate::cli::parse_rate;
use crate::client::Selector;
use crate::client::embed::{block_for, lock, poll_once};
use crate::flow::name::Pattern;
use crate::recording::ros2;
use crate::wire::control::FlowOffer;
use crate::{Client, Error, Gap, Received, SubscribeOptions, Subscriber};

/// How many of the flows that `--ros2` leaves out are named.
const MOST_NAMED: usize = 10;

#[derive(clap::Args)]
#[group(id = "input")]
pub struct Args {
    /// Names, or patterns in which * is one segment and ** any number. Quote them for the shell
    #[arg(value_name = "PATTERN", required = true)]
    patterns: Vec<String>,

    /// Leave out flows that match. May be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,

    /// At most this many messages a second of each flow that is not latched
    #[arg(long, value_name = "HZ", value_parser = parse_rate)]
    rate: Option<f64>,
}

pub struct Input {
    subscribers: Vec<Subscriber>,
    turn: usize,
    selection: Arc<Selection>,
}

struct Selection {
    patterns: Vec<Pattern>,
    excluded: Vec<Pattern>,
    is_ros2: bool,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Indices of the exclusions that have matched a flow.
    exclusions: BTreeSet<usize>,
    not_ros2: BTreeSet<Arc<str>>,
}

impl Input {
    pub fn subscribe(client: &Client, args: &Args, is_ros2: bool) -> anyhow::Result<Input> {
        let own = client.name();
        let resolve = |texts: &[String]| -> Result<Vec<_>, _> {
            texts.iter().map(|text| Pattern::resolve(text, &own)).collect()
        };
        let (patterns, excluded) = (resolve(&args.patterns)?, resolve(&args.exclude)?);
        let selection = Arc::new(Selection { patterns, excluded, is_ros2, seen: Mutex::default() });
        let mut subscribers = Vec::new();
        // Thinning could cost a latched flow its last value, so those have subscriptions of their own.
        let kinds = match args.rate {
            None => vec![(None, SubscribeOptions::new())],
            Some(rate) => vec![
                (Some(true), SubscribeOptions::new()),
                (Some(false), SubscribeOptions::new().best_effort().max_rate(rate)),
            ],
        };
        for (index, pattern) in selection.patterns.iter().enumerate() {
            for (latched, mut options) in kinds.clone() {
                let selection = selection.clone();
                options.want.report_drops = true;
                options.selector = Some(Selector(Arc::new(move |offer| {
                    latched.is_none_or(|it| it == offer.qos.latched)
                        && selection.takes(index, offer)
                })));
                subscribers.push(client.subscribe_with(pattern.as_str(), options)?);
            }
        }
        Ok(Input { subscribers, turn: 0, selection })
    }

    pub fn take_open_gaps(&self) -> impl Iterator<Item = Gap> {
        self.subscribers.iter().flat_map(Subscriber::take_open_gaps)
    }

    pub fn patterns(&self) -> Vec<String> {
        self.selection.patterns.iter().map(Pattern::to_string).collect()
    }

    /// The subscriptions take turns.
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Received, Error> {
        let count = self.subscribers.len();
        let next = std::future::poll_fn(|context| {
            let try_next = |_| {
                self.turn = (self.turn + 1) % count;
                poll_once(context.waker(), self.subscribers[self.turn].next_async())
            };
            (0..count).find_map(try_next).map_or(Poll::Pending, Poll::Ready)
        });
        block_for(timeout, next).unwrap_or(Err(Error::Timeout))
    }

    /// What was left out, and what may have been meant to be.
    pub fn notes(&self) -> impl Iterator<Item = String> + use<> {
        let seen = lock(&self.selection.seen);
        let idle = self
            .selection
            .excluded
            .iter()
            .enumerate()
            .filter(|it| !seen.exclusions.contains(&it.0));
        let mut notes =
            Vec::from_iter(idle.map(|(_, it)| format!("--exclude {it} matched no flow")));
        if !seen.not_ros2.is_empty() {
            let names = Vec::from_iter(seen.not_ros2.iter().take(MOST_NAMED).map(|it| &**it));
            let more = if seen.not_ros2.len() > MOST_NAMED { " and more" } else { "" };
            notes.push(format!(
                "left out, since they are not ROS 2 messages: {}{more}",
                names.join(" ")
            ));
        }
        notes.into_iter()
    }
}

impl Selection {
    /// Whether the subscription to the pattern at `index` is the one for this flow.
    fn takes(&self, index: usize, flow: &FlowOffer) -> bool {
        if self.patterns[..index].iter().any(|earlier| earlier.covers(&flow.name)) {
            return false;
        }
        let mut seen = lock(&self.seen);
        let exclusions = self.excluded.iter().enumerate().filter(|it| it.1.covers(&flow.name));
        if exclusions.map(|(index, _)| seen.exclusions.insert(index)).count() > 0 {
            return false;
        }
        let is_suited = !self.is_ros2 || ros2::is_message(flow.schema.as_deref());
        if !is_suited && seen.not_ros2.len() <= MOST_NAMED {
            seen.not_ros2.insert(flow.name.clone());
        }
        is_suited
    }
}
