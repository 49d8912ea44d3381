//! The robots that a console knows of, from the flows of their offers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flowhub::{FlowInfo, Received};
use tokio::time::Instant;

use crate::log::{Trouble, note};
use crate::names;
use crate::offer::Offer;

/// The hub keeps the offer of a robot that has gone, and closes its flow just after giving it.
const ARRIVAL_TIME: Duration = Duration::from_millis(100);
const MAX_GONE: usize = 1024;

#[derive(Default)]
pub struct Fleet {
    robots: BTreeMap<Arc<str>, Robot>,
    trouble: Trouble,
}

#[derive(Default)]
struct Robot {
    /// It is kept when the robot goes, since a flow that resumes does not repeat its last message.
    offer: Offer,
    presence: Presence,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Presence {
    Arriving(Instant),
    Present,
    #[default]
    Gone,
}

impl Fleet {
    pub fn handle(&mut self, received: Received) {
        let is_own = |it: &FlowInfo| *it.name == format!("/{}{}", it.publisher, names::OFFER);
        match received {
            Received::Opened(flow) if is_own(&flow) => {
                let robot = self.robots.entry(flow.publisher.clone()).or_default();
                robot.presence = Presence::Arriving(Instant::now() + ARRIVAL_TIME);
            }
            Received::Message(message) if is_own(&message.flow) => {
                let offer = Offer::decode(&message.payload);
                let offer = offer.map_err(|error| self.trouble.report(&message.flow.name, error));
                let robot = self.robots.entry(message.flow.publisher.clone()).or_default();
                robot.offer = offer.unwrap_or_default();
            }
            Received::Closed(flow, why) if is_own(&flow) => {
                let robot = self.robots.entry(flow.publisher.clone()).or_default();
                if std::mem::take(&mut robot.presence) == Presence::Present {
                    note!("{} has gone: {why}", flow.publisher);
                }
                if self.robots.values().filter(|it| it.presence == Presence::Gone).count()
                    > MAX_GONE
                {
                    self.robots.remove(&flow.publisher);
                }
            }
            Received::Refused(refusal) => self.trouble.report(names::OFFER, refusal),
            _ => {}
        }
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        let arrival = |robot: &Robot| match robot.presence {
            Presence::Arriving(time) => Some(time),
            _ => None,
        };
        self.robots.values().filter_map(arrival).min()
    }

    /// The robots to show, by namespace. Of `amr-7` and `amr_7`, only the second is.
    pub fn present(&mut self) -> BTreeMap<String, (&str, &Offer)> {
        let (now, mut present) = (Instant::now(), BTreeMap::new());
        for (name, robot) in self.robots.iter_mut().rev() {
            let is_new = matches!(robot.presence, Presence::Arriving(time) if time <= now);
            if is_new || robot.presence == Presence::Present {
                robot.presence = Presence::Present;
                let namespace = names::token(name);
                let entry = present.entry(namespace.clone()).or_insert((&**name, &robot.offer));
                match entry.0 {
                    _ if !is_new => {}
                    holder if *holder == **name => note!("showing {name} as /{namespace}"),
                    holder => note!("cannot show {name}, since {holder} is /{namespace}"),
                }
            }
        }
        present
    }
}
