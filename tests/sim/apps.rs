//! The programs that run on the simulated clients: writers, readers, callers and servers.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use flowhub::client::core::{Core, Handle, Request};
use flowhub::time::Time;
use flowhub::wire::body::RawBody;
use flowhub::{
    Credential, Drive, Error, Ledger, PublishOptions, Qos, Received, Role, ServeMode, StopReason,
    SubscribeOptions,
};
use serde_json::{Value, json};

use crate::link::Clock;
use crate::oracle::{Oracle, Stamp};
use crate::world::World;

#[derive(Default)]
pub struct Apps {
    pub writers: Vec<Writer>,
    pub readers: Vec<Reader>,
    pub calls: Vec<Call>,
    pub servers: Vec<Server>,
    by_node: HashMap<usize, Running>,
}

#[derive(Default)]
struct Running {
    writers: Vec<usize>,
    readers: Vec<usize>,
    calls: Vec<usize>,
    servers: Vec<usize>,
    published: u64,
    delivered: u64,
}

pub struct Writer {
    pub node: usize,
    pub handle: Handle,
    pub name: String,
    pub identity: String,
    pub role: Role,
    pub qos: Qos,
    pub interval: Duration,
    /// Each message is off its slot by up to this.
    pub jitter: Duration,
    pub bytes: usize,
    /// It stops once it has published this many.
    pub limit: u64,
    pub published: u64,
    pub error: Option<Error>,
    /// The next message's slot, and how far off that it is.
    due: (Time, Duration),
}

pub struct Reader {
    pub node: usize,
    pub handle: Handle,
    /// It reads nothing before this time.
    pub asleep_until: Time,
    /// How long it takes over each message.
    pub pause: Duration,
    pub messages: Vec<(Time, Stamp)>,
    /// All that is not a writer's message.
    pub others: Vec<(Time, Received)>,
    pub stops: Vec<(Time, StopReason)>,
    pub error: Option<Error>,
    takes_commands: bool,
    /// Its flows skip what other members have had.
    is_member: bool,
    oracle: Oracle,
}

pub struct Call {
    pub handle: Handle,
    /// The one that ran it.
    pub server: Option<usize>,
    pub progress: Vec<Value>,
    pub deadline: Time,
    pub runs: u32,
    pub outcome: Option<(Time, Result<Value, Error>)>,
}

pub struct Server {
    pub handle: Handle,
    /// What it has run while mute.
    pub open: Vec<Request>,
    pub asleep_until: Time,
    /// Whether it runs requests and never replies.
    pub is_mute: bool,
}

impl Reader {
    pub fn numbers(&self) -> Vec<u64> {
        self.messages.iter().map(|(_, stamp)| stamp.number).collect()
    }

    pub fn has(&self, writer: usize, published_since: Time) -> bool {
        let recent = self.messages.iter().rev().take_while(|(taken, _)| *taken >= published_since);
        recent
            .into_iter()
            .any(|(_, stamp)| stamp.writer == writer && stamp.published >= published_since)
    }

    pub fn gaps(&self) -> Vec<flowhub::Gap> {
        self.others
            .iter()
            .filter_map(
                |(_, other)| if let Received::Gap(gap) = other { Some(gap.clone()) } else { None },
            )
            .collect()
    }

    pub fn closes(&self) -> Vec<flowhub::FlowClose> {
        self.others
            .iter()
            .filter_map(|(_, other)| {
                if let Received::Closed(_, close) = other { Some(close.clone()) } else { None }
            })
            .collect()
    }

    /// What has happened to the flows of one name, but for their messages.
    pub fn story(&self, name: &str) -> Vec<String> {
        let line = |(time, event): &(Time, Received)| match event {
            Received::Opened(flow) if *flow.name == *name => Some(format!("{time:?} opened")),
            Received::Gap(gap) if *gap.flow.name == *name => Some(format!("{time:?} {gap}")),
            Received::Closed(flow, close) if *flow.name == *name => {
                Some(format!("{time:?} {close} at {:?}", close.final_sequence))
            }
            _ => None,
        };
        self.others.iter().filter_map(line).collect()
    }

    /// Sorted.
    pub fn latencies(&self) -> Vec<Duration> {
        let mut latencies: Vec<_> =
            self.messages.iter().map(|(taken, stamp)| taken.since(stamp.published)).collect();
        latencies.sort();
        latencies
    }
}

impl World {
    /// Publishes `bytes` at `hertz` from now on.
    pub fn write(
        &mut self,
        node: usize,
        name: &str,
        options: impl Into<PublishOptions>,
        (hertz, bytes): (f64, usize),
    ) -> usize {
        let options = options.into();
        let Credential { name: identity, role, .. } = self.nodes[node].credential.clone();
        let writer = Writer {
            node,
            qos: options.qos,
            handle: self.act(node, |core, now| core.advertise(now, name, options)).unwrap(),
            name: name.into(),
            identity,
            role,
            interval: Duration::from_secs_f64(1.0 / hertz),
            jitter: Duration::ZERO,
            bytes,
            limit: u64::MAX,
            published: 0,
            error: None,
            due: (self.now, Duration::ZERO),
        };
        self.apps.by_node.entry(node).or_default().writers.push(self.apps.writers.len());
        self.apps.writers.push(writer);
        self.apps.writers.len() - 1
    }

    pub fn stop_writing(&mut self, writer: usize) {
        self.writer(writer).limit = self.writer(writer).published;
    }

    pub fn close_writer(&mut self, writer: usize) {
        let Writer { node, handle, .. } = *self.writer(writer);
        self.stop_writing(writer);
        self.act(node, |core, now| core.release_publication(now, handle));
    }

    pub fn read(&mut self, node: usize, pattern: &str) -> usize {
        self.read_with(node, pattern, SubscribeOptions::new())
    }

    pub fn read_with(&mut self, node: usize, pattern: &str, options: SubscribeOptions) -> usize {
        let is_member = options.group.is_some();
        let handle = self.act(node, |core, now| core.subscribe(now, pattern, options)).unwrap();
        let reader = self.add_reader(node, handle, false);
        self.reader(reader).is_member = is_member;
        reader
    }

    pub fn read_commands(&mut self, node: usize, name: &str) -> usize {
        let handle = self.act(node, |core, now| core.subscribe_commands(now, name)).unwrap();
        self.add_reader(node, handle, true)
    }

    pub fn close_reader(&mut self, reader: usize) {
        let Reader { node, handle, .. } = *self.reader(reader);
        self.apps.by_node.entry(node).or_default().readers.retain(|&other| other != reader);
        // Only a member of a group has anything to acknowledge.
        _ = self.act(node, |core, now| core.acknowledge(now, handle, u64::MAX, true));
        self.act(node, |core, now| core.unsubscribe(now, handle));
    }

    pub fn serve(&mut self, node: usize, operation: &str) -> usize {
        self.serve_as(node, operation, ServeMode::Sole)
    }

    pub fn serve_as(&mut self, node: usize, operation: &str, mode: ServeMode) -> usize {
        let handle = self.act(node, |core, now| core.serve_as(now, operation, mode)).unwrap();
        self.apps.by_node.entry(node).or_default().servers.push(self.apps.servers.len());
        self.apps.servers.push(Server {
            handle,
            open: Vec::new(),
            asleep_until: Time::LONG_AGO,
            is_mute: false,
        });
        self.apps.servers.len() - 1
    }

    pub fn call(&mut self, node: usize, operation: &str, timeout: Duration) -> usize {
        let index = self.apps.calls.len();
        let handle =
            self.act(node, |core, now| core.call(now, operation, json!(index), timeout)).unwrap();
        self.apps.by_node.entry(node).or_default().calls.push(index);
        self.apps.calls.push(Call {
            handle,
            server: None,
            progress: Vec::new(),
            deadline: self.now + timeout,
            runs: 0,
            outcome: None,
        });
        index
    }

    pub fn writer(&mut self, writer: usize) -> &mut Writer {
        &mut self.apps.writers[writer]
    }

    pub fn reader(&mut self, reader: usize) -> &mut Reader {
        &mut self.apps.readers[reader]
    }

    /// Waits for a message that is published from now on.
    pub fn expect_fresh(&mut self, reader: usize, writer: usize, limit: Duration) -> Duration {
        let since = self.now;
        let what = format!("a fresh message on {} for reader {reader}", self.writer(writer).name);
        self.run_until(limit, &what, |world| world.reader(reader).has(writer, since))
    }

    fn add_reader(&mut self, node: usize, handle: Handle, takes_commands: bool) -> usize {
        self.apps.by_node.entry(node).or_default().readers.push(self.apps.readers.len());
        self.apps.readers.push(Reader {
            node,
            handle,
            asleep_until: Time::LONG_AGO,
            pause: Duration::ZERO,
            messages: Vec::new(),
            others: Vec::new(),
            stops: Vec::new(),
            error: None,
            takes_commands,
            is_member: false,
            oracle: Oracle::default(),
        });
        self.apps.readers.len() - 1
    }
}

impl Apps {
    /// For messages that a test publishes or takes by hand.
    pub fn count_by_hand(&mut self, node: usize, before: &Ledger, after: &Ledger) {
        let running = self.by_node.entry(node).or_default();
        running.published += after.published - before.published;
        running.delivered += after.delivered - before.delivered;
    }

    pub fn handle_death(&mut self, node: usize, ledger: &Ledger) {
        self.by_node.remove(&node).unwrap_or_default().compare(ledger);
    }

    /// Runs a node's programs, and returns when they next want to run.
    pub fn run(
        &mut self,
        node: usize,
        (now, clock): (Time, &Clock),
        core: &mut Core,
        credential: &Credential,
        random: &mut Rng,
    ) -> Time {
        let Some(running) = self.by_node.get_mut(&node) else { return Time::NEVER };
        let (local, mut next) = (clock.read(now), Time::NEVER);
        for &index in &running.writers {
            let writer = &mut self.writers[index];
            let before = writer.published;
            next = next.min(writer.run(index, (now, clock), core, random));
            running.published += writer.published - before;
        }
        for &index in &running.readers {
            let reader = &mut self.readers[index];
            next = next.min(reader.run(
                (now, clock),
                core,
                (credential, &self.writers),
                &mut running.delivered,
            ));
        }
        for &number in &running.servers {
            let server = &mut self.servers[number];
            next =
                next.min(if now < server.asleep_until { server.asleep_until } else { Time::NEVER });
            while now >= server.asleep_until
                && let Ok(Some(request)) = core.take_request(local, server.handle)
            {
                let index: usize = serde_json::from_slice(request.params.as_bytes()).unwrap();
                let call = &mut self.calls[index];
                (call.runs, call.server) = (call.runs + 1, Some(number));
                assert!(
                    call.runs == 1 && now <= call.deadline,
                    "an Operation ran twice, or after its timeout"
                );
                if server.is_mute {
                    server.open.push(request);
                } else {
                    core.respond(local, request.ticket, Ok(request.params)).unwrap();
                }
            }
        }
        running.calls.retain(|&index| {
            let call = &mut self.calls[index];
            let parse = |result: RawBody| serde_json::from_slice(result.as_bytes()).unwrap();
            call.progress.extend(std::iter::from_fn(|| core.take_progress(call.handle)).map(parse));
            call.outcome = core.take_outcome(call.handle).map(|outcome| (now, outcome.map(parse)));
            match &call.outcome {
                Some((_, Ok(result))) => assert_eq!(
                    (result, call.runs),
                    (&json!(index), 1),
                    "a call got another's reply"
                ),
                Some(_) => {}
                None => assert!(now < call.deadline + crate::ms(10), "a call outlived its timeout"),
            }
            call.outcome.is_none()
        });
        running.compare(core.ledger());
        next
    }
}

impl Running {
    fn compare(&self, ledger: &Ledger) {
        assert_eq!(
            (ledger.published, ledger.delivered),
            (self.published, self.delivered),
            "the ledger disagrees with the application"
        );
    }
}

impl Writer {
    fn run(
        &mut self,
        index: usize,
        (now, clock): (Time, &Clock),
        core: &mut Core,
        random: &mut Rng,
    ) -> Time {
        let local = clock.read(now);
        while self.published < self.limit && self.error.is_none() {
            if now < self.due.0 + self.due.1 {
                return self.due.0 + self.due.1;
            }
            let stamp = Stamp { writer: index, number: self.published + 1, published: now };
            match core.publish(local, self.handle, &stamp.payload(self.bytes)) {
                Ok(()) => self.published += 1,
                Err(Error::Full) => return clock.when(core.retry_at(local, self.handle), now),
                Err(error) => self.error = Some(error),
            }
            // Time lost to back-pressure is not made up.
            self.due = (
                self.due.0.max(now - self.interval.max(crate::ms(5))) + self.interval,
                self.jitter.mul_f64(random.f64()),
            );
        }
        Time::NEVER
    }
}

impl Reader {
    fn run(
        &mut self,
        (now, clock): (Time, &Clock),
        core: &mut Core,
        (credential, writers): (&Credential, &[Writer]),
        delivered: &mut u64,
    ) -> Time {
        let local = clock.read(now);
        while now >= self.asleep_until {
            let taken = match self.takes_commands.then(|| core.take_drive(local, self.handle)) {
                None => core.take(local, self.handle),
                Some(Err(next_stop)) => return clock.when(next_stop, now),
                Some(Ok(Drive::Command(message))) => Ok(Some(Received::Message(message))),
                Some(Ok(Drive::Stop(reason))) => {
                    self.stops.push((now, reason));
                    continue;
                }
            };
            *delivered += u64::from(matches!(taken, Ok(Some(Received::Message(_)))));
            match taken {
                Ok(Some(Received::Message(message)))
                    if &*message.flow.publisher != "hub"
                        && message.payload.len() >= crate::oracle::SMALLEST_PAYLOAD =>
                {
                    self.messages
                        .push((now, self.oracle.judge(now, &message, credential, writers)));
                    self.asleep_until = now + self.pause;
                }
                Ok(Some(other)) => {
                    match &other {
                        Received::Opened(flow) if self.is_member => self.oracle.excuse(flow),
                        Received::Gap(gap) => self.oracle.handle_gap(gap),
                        Received::Closed(flow, close) => self.oracle.handle_close(flow, close),
                        _ => {}
                    }
                    self.others.push((now, other));
                }
                Ok(None) => return Time::NEVER,
                Err(error) => {
                    self.error = Some(error);
                    return Time::NEVER;
                }
            }
        }
        self.asleep_until
    }
}
