//! The connections and publishers of a replay.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use futures_lite::future::{block_on, poll_once};

use super::note_some;
use super::plan::{Flow, Format, command_left_out};
use crate::cli::connect::report_events;
use crate::cli::interrupt::Interrupt;
use crate::recording::Entry;
use crate::wire::frame::MAX_MESSAGE_BYTES;
use crate::{Class, Client, DropReason, Error, FlowState, PublishOptions, Publisher, RefusalCode};

/// How long the hub may be away while messages wait for it.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);
const OPENED_AT_ONCE: usize = 128;
const TICK: Duration = Duration::from_millis(100);
/// A subscriber to a pattern is given its flows one after another, and all within this.
const SUBSCRIBING_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Player {
    interrupt: Interrupt,
    /// A fleet's recording has more flows than the hub lets one connection publish.
    clients: Vec<Client>,
    topics: Vec<Topic>,
    /// For each channel that is played: its topic, and what its payloads are.
    routes: HashMap<u32, (usize, Format)>,
    messages: u64,
    too_large: Option<(u64, String)>,
}

struct Topic {
    flow: Flow,
    client: Client,
    publisher: Publisher,
    format: Format,
    /// The least time between messages that its grant allows, and when the next may go.
    interval: Duration,
    next_turn: Instant,
}

pub struct Sent {
    pub messages: u64,
    pub flows: usize,
    pub failures: Vec<String>,
}

impl Player {
    pub fn new(interrupt: &Interrupt) -> Player {
        Player { interrupt: interrupt.clone(), ..Player::default() }
    }

    /// Opens every flow, so that a refusal comes before any message has gone.
    pub fn open(
        &mut self,
        flows: Vec<Flow>,
        connect: impl Fn() -> anyhow::Result<Client>,
    ) -> anyhow::Result<()> {
        let (mut client, mut notes) = (connect()?, Vec::new());
        self.clients.push(client.clone());
        report_events(&client);
        let (mut waiting, mut opened_here) = (VecDeque::from(flows), 0);
        while !waiting.is_empty() && !self.interrupt.is_requested() {
            let batch: Vec<_> = waiting.drain(..waiting.len().min(OPENED_AT_ONCE)).collect();
            let mut limit = None;
            for (outcome, flow) in open_together(&client, &batch).into_iter().zip(batch) {
                match outcome {
                    Err(error) if error.code() == Some(RefusalCode::LimitReached) => {
                        limit = Some(error);
                        waiting.push_back(flow);
                    }
                    publisher => {
                        notes.extend(self.add(flow, &client, publisher?));
                        opened_here += 1;
                    }
                }
            }
            match limit {
                Some(error) if opened_here == 0 => return Err(error.into()),
                Some(_) => {
                    (client, opened_here) = (connect()?, 0);
                    self.clients.push(client.clone());
                }
                None => {}
            }
        }
        note_some(&notes);
        Ok(())
    }

    pub fn carries(&self, channel: u32) -> bool {
        self.routes.contains_key(&channel)
    }

    /// Each channel of a latched flow, with a number for that flow and how many messages it keeps.
    pub fn latched_channels(&self) -> HashMap<u32, (usize, usize)> {
        let latched = self.routes.iter().filter_map(|(channel, &(topic, _))| {
            let qos = self.topics[topic].flow.qos;
            qos.latched.then_some((*channel, (topic, qos.keep_last as usize)))
        });
        latched.collect()
    }

    pub fn is_subscribed(&self) -> bool {
        self.topics.is_empty()
            || self.topics.iter().any(|topic| topic.publisher.status().subscribed)
    }

    pub fn wait_for_subscriber(&self) {
        while !self.is_subscribed() && !self.interrupt.is_requested() {
            self.interrupt.sleep_until(Instant::now() + TICK);
        }
        let mut give_up = Instant::now() + SUBSCRIBING_TIME;
        for Topic { publisher, .. } in &self.topics {
            let left = give_up.saturating_duration_since(Instant::now());
            if publisher.wait_subscribed(left).is_ok() && !left.is_zero() {
                give_up = Instant::now() + SUBSCRIBING_TIME;
            }
        }
    }

    /// Does nothing once a stop has been requested.
    pub fn publish(&mut self, entry: &Entry) -> anyhow::Result<()> {
        let (index, format) = &self.routes[&entry.channel];
        let topic = &mut self.topics[*index];
        // A flow has one schema, so channels that share a topic but not a schema take turns.
        if topic.format != *format {
            topic.flush(&self.interrupt)?;
            topic.publisher.close();
            topic.publisher =
                topic.client.publisher(&topic.flow.name, options(&topic.flow, format))?;
            topic.format = format.clone();
        }
        // Left to itself, a best-effort flow would drop what is over its rate.
        self.interrupt.sleep_until(topic.next_turn);
        topic.next_turn = (topic.next_turn + topic.interval).max(Instant::now());
        // A message that waited for a grant would go out even if that grant were a command's.
        if !topic.flow.may_command {
            topic.retry(&self.interrupt, await_grant)?;
        }
        anyhow::ensure!(
            !is_forbidden_command(&topic.flow, &topic.publisher),
            "the hub now treats {} as a command flow; to publish it, add --command {}",
            topic.flow.name,
            topic.flow.topic
        );
        let send = |publisher: &Publisher| match entry.bytes as usize {
            bytes if bytes > MAX_MESSAGE_BYTES => {
                Err(Error::TooLarge { bytes, limit: MAX_MESSAGE_BYTES })
            }
            _ => publisher.publish_timeout(&entry.payload, TICK),
        };
        match topic.retry(&self.interrupt, send)? {
            Some(Ok(())) => self.messages += 1,
            Some(Err(error @ Error::TooLarge { .. })) => {
                self.too_large
                    .get_or_insert_with(|| (0, format!("on {}, {error}", topic.flow.name)))
                    .0 += 1;
            }
            Some(Err(error)) => return Err(error.into()),
            None => {}
        }
        Ok(())
    }

    /// Waits for the hub to have every message, and says what it did not get.
    pub fn close(self) -> anyhow::Result<Sent> {
        let flushed = self.topics.iter().try_for_each(|topic| topic.flush(&self.interrupt));
        let closed = self.clients.iter().map(Client::close).fold(Ok(()), Result::and);
        flushed?;
        if !self.interrupt.is_requested() {
            closed?;
        }
        let skipped =
            self.too_large.map(|(count, first)| format!("{count} messages were skipped: {first}"));
        let (mut failures, mut messages) = (Vec::from_iter(skipped), self.messages);
        for reason in DropReason::ALL.iter().filter(|it| it.ends_message() && it.was_wanted()) {
            let count: u64 =
                self.clients.iter().map(|client| client.ledger().drops.get(*reason)).sum();
            messages = messages.saturating_sub(count);
            if count > 0 && !self.interrupt.is_requested() {
                failures.push(format!("{count} messages were never sent: {}", reason.meaning()));
            }
        }
        Ok(Sent { messages, flows: self.topics.len(), failures })
    }

    /// Returns what the user should know of the grant.
    fn add(&mut self, flow: Flow, client: &Client, publisher: Publisher) -> Vec<String> {
        if is_forbidden_command(&flow, &publisher) {
            return vec![command_left_out(&flow.topic, &flow.name)];
        }
        let (status, format) = (publisher.status(), flow.channels[0].1.clone());
        let rate =
            status.grant.filter(|grant| !grant.is_reliable()).and_then(|grant| grant.max_rate_hz);
        let interval = rate.map_or(Duration::ZERO, |hertz| Duration::from_secs_f64(1.0 / hertz));
        let index = self.topics.len();
        self.routes.extend(flow.channels.iter().map(|(id, format)| (*id, (index, format.clone()))));
        let (client, next_turn) = (client.clone(), Instant::now());
        self.topics.push(Topic { flow, client, publisher, format, interval, next_turn });
        status.changes
    }
}

impl Topic {
    fn flush(&self, interrupt: &Interrupt) -> anyhow::Result<()> {
        Ok(self.retry(interrupt, |publisher| publisher.flush(TICK))?.unwrap_or(Ok(()))?)
    }

    /// Repeats a call that times out, until a stop is requested. A slow subscriber may rightly
    /// hold it up for long, so only the hub's absence is a failure.
    fn retry(
        &self,
        interrupt: &Interrupt,
        call: impl Fn(&Publisher) -> Result<(), Error>,
    ) -> anyhow::Result<Option<Result<(), Error>>> {
        let mut away_since = None;
        while !interrupt.is_requested() {
            match call(&self.publisher) {
                Err(Error::Timeout) if self.publisher.status().state == FlowState::Active => {
                    away_since = None
                }
                Err(Error::Timeout) => anyhow::ensure!(
                    away_since.get_or_insert_with(Instant::now).elapsed() < LONGEST_OUTAGE,
                    "the hub has been away for {LONGEST_OUTAGE:?}; start it and replay again"
                ),
                outcome => return Ok(Some(outcome)),
            }
        }
        Ok(None)
    }
}

/// Sends every request before it waits for any answer, which saves a round trip for each.
fn open_together(client: &Client, flows: &[Flow]) -> Vec<Result<Publisher, Error>> {
    let asked = flows.iter().map(|flow| {
        let options = options(flow, &flow.channels[0].1);
        let mut opening = Box::pin(client.publisher_async(&flow.name, options));
        (block_on(poll_once(&mut opening)), opening)
    });
    let asked: Vec<_> = asked.collect();
    asked.into_iter().map(|(early, opening)| early.unwrap_or_else(|| block_on(opening))).collect()
}

fn options(flow: &Flow, format: &Format) -> PublishOptions {
    let mut options = PublishOptions::new(flow.qos);
    (options.codec, options.schema) = (format.codec, format.schema.as_deref().cloned());
    options.originals = flow.originals.clone();
    options
}

fn await_grant(publisher: &Publisher) -> Result<(), Error> {
    let status = publisher.status();
    if status.grant.is_some() || status.error.is_some() {
        return Ok(());
    }
    std::thread::sleep(TICK);
    Err(Error::Timeout)
}

fn is_forbidden_command(flow: &Flow, publisher: &Publisher) -> bool {
    !flow.may_command && publisher.status().grant.is_some_and(|grant| grant.class == Class::Command)
}
