//! A hub and the client library's own clients: publishers at one end of a link, and one subscriber
//! at the other.

use std::time::Duration;

use anyhow::Context;
use flowhub::time::Time;
use flowhub::{Class, Client, Error, Publisher, Qos, Received, Subscriber};

use super::log::{Arrival, FlowLog, Log};
use super::rows::Direction;
use super::trial::Trial;
use crate::emulator::Emulator;
use crate::load::stamp::Stamp;
use crate::target::Target;
use crate::target::hubs::Hubs;
use crate::threads::{join, side_by_side};

const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// Time for every thread to start.
const HEAD_START: Duration = Duration::from_millis(50);
/// Beyond the link's own delay, for a message that waits at its sender or is being repaired.
const DRAIN: Duration = Duration::from_millis(750);

#[derive(Clone, Copy)]
pub struct Flow {
    pub qos: Qos,
    pub bytes: usize,
    /// `None` sends whenever there is room.
    pub hertz: Option<f64>,
}

pub struct Traffic {
    publishers: Vec<(Flow, Publisher)>,
    /// One for each class, so that no command waits in the application behind other messages.
    subscribers: Vec<Subscriber>,
    clients: Vec<Client>,
    hub: Hubs,
    drain: Duration,
    seed: u64,
}

impl Flow {
    pub const BULK: Flow = Flow { qos: Qos::reliable(), bytes: 8 << 10, hertz: None };
    pub const COMMANDS: Flow = Flow { qos: Qos::command(), bytes: 48, hertz: Some(50.0) };

    fn folder(&self) -> &'static str {
        if self.qos.class == Class::Command { "commands" } else { "data" }
    }
}

impl Traffic {
    /// Returns once every flow is open from end to end.
    pub fn connect(trial: &Trial, link: &Emulator, senders: &[Vec<Flow>]) -> anyhow::Result<Self> {
        let bench = &trial.bench;
        let hub = link.near.run(|| Hubs::start_one(&bench.hub, &bench.placement.server_cpus))?;
        let (from, to) = match trial.row.direction {
            Direction::Up => (&link.far, &link.near),
            Direction::Down => (&link.near, &link.far),
        };
        let start = |name: &str| Ok(Client::start(&hub.operator(name))?);

        let receiver = to.run(|| start("receiver"))?;
        let (mut publishers, mut clients) = (Vec::new(), vec![receiver.clone()]);
        let subscribers = [receiver.subscribe("/*/commands/*")?, receiver.subscribe("/*/data/*")?];
        for (number, flows) in senders.iter().enumerate() {
            let client = from.run(|| start(&format!("sender-{number}")))?;
            for &flow in flows {
                let name = format!("{}/{}", flow.folder(), publishers.len());
                publishers.push((flow, client.publisher(&name, flow.qos)?));
            }
            clients.push(client);
        }
        for (flow, publisher) in &publishers {
            publisher.wait_subscribed(SETUP_TIMEOUT).context("a flow found no subscriber")?;
            let subscriber = &subscribers[usize::from(flow.qos.class != Class::Command)];
            let next = || subscriber.next_timeout(SETUP_TIMEOUT).context("a flow did not open");
            while !matches!(next()?, Received::Opened(_)) {}
        }
        let (drain, seed) = (link.spec.longest_delay() + DRAIN, bench.seed);
        Ok(Traffic { publishers, subscribers: subscribers.into(), clients, hub, drain, seed })
    }

    pub fn play(&self, warm_up: Duration, duration: Duration) -> anyhow::Result<Log> {
        let start = Time::now() + HEAD_START;
        let measured = start + warm_up..start + warm_up + duration;
        let (end, drained) = (measured.end, measured.end + self.drain);
        let (sent, received) = std::thread::scope(|scope| {
            let received = scope.spawn(|| side_by_side(&self.subscribers, |it| take(it, drained)));
            let flows = 0..self.publishers.len();
            (side_by_side(flows, |index| self.publish(index, start, end)), join(received))
        });
        self.hub.check()?;
        let mut flows = Vec::new();
        for ((flow, _), due) in self.publishers.iter().zip(sent) {
            let due = due.context("cannot publish")?;
            let (bytes, measured) = (flow.bytes, measured.clone());
            flows.push(FlowLog { bytes, measured, due, arrivals: Vec::new() });
        }
        for arrivals in received {
            for (index, arrival) in arrivals.context("cannot receive")? {
                flows[index].arrivals.push(arrival);
            }
        }
        Ok(Log { start, measured, flows })
    }

    /// Returns when each message was due.
    fn publish(&self, index: usize, start: Time, end: Time) -> Result<Vec<Time>, Error> {
        let (flow, publisher) = &self.publishers[index];
        let period = flow.hertz.map(|hertz| Duration::from_secs_f64(1.0 / hertz));
        let mut random = fastrand::Rng::with_seed(self.seed.wrapping_add(index as u64));
        let (mut payload, mut sent) = (vec![0; flow.bytes], Vec::new());
        random.fill(&mut payload);
        let mut due = start + period.unwrap_or_default().mul_f64(random.f64());
        while due < end {
            std::thread::sleep(due.since(Time::now()));
            Stamp { planned: due, kind: index as u16, run: 0 }.write(&mut payload);
            match publisher.publish_timeout(&payload, end.since(Time::now())) {
                Ok(()) | Err(Error::Timeout) => sent.push(due),
                Err(error) => return Err(error),
            }
            due = period.map_or_else(Time::now, |period| due + period);
        }
        Ok(sent)
    }
}

impl Drop for Traffic {
    /// Otherwise each client would wait for its backlog to cross the link.
    fn drop(&mut self) {
        self.clients.iter().for_each(Client::abort);
    }
}

/// Returns each arrival with the index of its flow.
fn take(subscriber: &Subscriber, end: Time) -> Result<Vec<(usize, Arrival)>, Error> {
    let mut arrivals = Vec::new();
    while Time::now() < end {
        let stamp = match subscriber.recv_timeout(end.since(Time::now())) {
            Ok(message) => Stamp::read(&message.payload),
            Err(Error::Timeout) => None,
            Err(error) => return Err(error),
        };
        let at = Time::now();
        arrivals.extend(stamp.map(|it| (it.kind.into(), Arrival { due: it.planned, at })));
    }
    Ok(arrivals)
}
