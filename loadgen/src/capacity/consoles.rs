//! What one console's subscriptions ask of the hub. More cores do not help with that, since one
//! connection has one shard and one link.

use flowhub::flow::name::Pattern;
use serde::Serialize;

use super::sizing::PLANNED_LOAD;
use crate::emulator::IP_AND_UDP_HEADER_BYTES;
use crate::numbers::{count, digits, megabits};
use crate::report::Run;
use crate::scenario::values::{Bandwidth, Rate};
use crate::scenario::{Console, Scenario};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ConsoleNeeds {
    pub name: String,
    pub messages_per_second: f64,
    /// With all headers.
    pub bytes_per_second: f64,
    /// Of the one shard that sends to it. It is an estimate.
    pub cpu_cores: f64,
    pub exceeds_core: bool,
    pub exceeds_link: bool,
    #[serde(skip)]
    link: Bandwidth,
}

/// For one console of each type that subscribes, in a fleet of `robots`. `run` gives the costs.
pub fn needs(scenario: &Scenario, robots: usize, run: &Run, link: Bandwidth) -> Vec<ConsoleNeeds> {
    let mut scenario = scenario.clone();
    scenario.set_robot_count(robots);
    let network = run.network;
    let headers = network.packets_out_per_second * IP_AND_UDP_HEADER_BYTES as f64;
    let bytes_out = network.bytes_out_per_second + headers;
    let growth = bytes_out / run.delivered_bytes_per_second.max(1.0);
    // The hub's own time is shared out by bytes, in and out alike.
    let own_cores = run.hub.map_or(0.0, |hub| hub.cpu_cores - hub.interrupt_cores.unwrap_or(0.0));
    let cores_per_byte = own_cores / (network.bytes_in_per_second + bytes_out).max(1.0);
    let readers = scenario.consoles.iter().filter(|console| !console.subscribe.is_empty());
    let needs = readers.map(|console| {
        let (messages_per_second, payload_bytes) = intake(&scenario, console);
        let bytes_per_second = payload_bytes * growth;
        let cpu_cores = bytes_per_second * cores_per_byte;
        ConsoleNeeds {
            name: console.name.to_string(),
            messages_per_second,
            bytes_per_second,
            cpu_cores,
            exceeds_core: cpu_cores > PLANNED_LOAD,
            exceeds_link: bytes_per_second > link.bytes_per_second,
            link,
        }
    });
    needs.collect()
}

/// Messages and bytes of payload a second.
fn intake(scenario: &Scenario, console: &Console) -> (f64, f64) {
    let (mut messages, mut bytes) = (0.0, 0.0);
    for subscribe in &console.subscribe {
        let pattern = Pattern::resolve(subscribe.flows.get_ref(), "robot");
        let pattern = pattern.expect("the scenario was checked");
        let types = || scenario.robots.iter().filter(|robot| robot.is_of(&subscribe.from));
        let all = types().map(|robot| robot.count.0).sum::<usize>().max(1);
        let watched = subscribe.robots.map_or(all, |most| most.0.min(all)) as f64 / all as f64;
        for robot in types() {
            let own = robot.flows.iter().map(|flow| (flow, 1.0));
            let sent = scenario.consoles.iter().flat_map(|sender| {
                sender.send.iter().filter(|flow| robot.is_of(&flow.to)).map(|flow| {
                    let eligible = scenario.robots.iter().filter(|it| it.is_of(&flow.to));
                    let eligible = eligible.map(|it| it.count.0).sum::<usize>().max(1);
                    let reached = flow.robots.map_or(eligible, |each| each.0 * sender.count.0);
                    (flow, reached.min(eligible) as f64 / eligible as f64)
                })
            });
            for (flow, share) in own.chain(sent) {
                let hertz = [Some(flow.rate), subscribe.rate].into_iter().flatten();
                let hertz = hertz.filter_map(Rate::hertz).reduce(f64::min).unwrap_or(0.0);
                if pattern.covers(&format!("/robot/{}", flow.name)) {
                    let rate = hertz * robot.count.0 as f64 * share * watched;
                    (messages, bytes) = (messages + rate, bytes + rate * f64::from(flow.size.0));
                }
            }
        }
    }
    (messages, bytes)
}

impl ConsoleNeeds {
    pub fn describe(&self) -> String {
        let (messages, bits) = (count(self.messages_per_second), megabits(self.bytes_per_second));
        let (name, cores) = (&self.name, digits(self.cpu_cores));
        format!("each `{name}` takes {messages} messages a second, {bits}, and about {cores} cores")
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let (name, link) = (&self.name, self.link.bytes_per_second);
        let core = self.exceeds_core.then(|| {
            format!(
                "`{name}` needs more than one core can give, and a connection gets only one; \
                 split its flows over {} connections, or thin them",
                (self.cpu_cores / PLANNED_LOAD).ceil()
            )
        });
        let link = self.exceeds_link.then(|| {
            format!(
                "`{name}` needs more than its link of {} can give; split its flows over {} \
                 machines, thin them, or name a faster link with --console-link",
                megabits(link),
                (self.bytes_per_second / link).ceil()
            )
        });
        core.into_iter().chain(link)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_console_takes_what_its_plan_would_deliver() {
        let scenario = crate::scenario::load("quadruped").unwrap();
        let plan = scenario.plan("", 1).unwrap();
        let planned =
            plan.publications().map(|it| it.timing.rate_hz().unwrap() * f64::from(it.audience));
        let taken = scenario.consoles.iter().map(|it| intake(&scenario, it).0 * it.count.0 as f64);
        let commands_to_robots = 10.0 * 50.0;
        let share = taken.sum::<f64>() / (planned.sum::<f64>() - commands_to_robots);
        assert!((share - 1.0).abs() < 1e-6, "{share}");

        let scenario = crate::scenario::load("warehouse").unwrap();
        let (messages, bytes) = intake(&scenario, &scenario.consoles[1]);
        assert_eq!(
            [messages.round(), bytes.round()],
            [220.0 * 2.1, 220.0 * (2.0 * 96.0 + 40.0)].map(f64::round)
        );
    }
}
