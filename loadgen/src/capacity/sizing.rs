//! What a hub needs for a wanted fleet.

use serde::Serialize;

use super::Capacity;
use super::consoles::{self, ConsoleNeeds};
use crate::emulator::IP_AND_UDP_HEADER_BYTES;
use crate::report::{Run, Server};
use crate::scenario::Scenario;
use crate::scenario::values::Bandwidth;

/// A shard is planned to be this busy, which leaves room for bursts and reconnections.
pub const PLANNED_LOAD: f64 = 0.7;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Sizing {
    pub robots: usize,
    /// True when the figures are scaled up from a smaller fleet, and were not measured.
    pub extrapolated: bool,
    pub measured_robots: usize,
    pub cpu_cores: f64,
    pub cores_to_provide: u64,
    pub memory_bytes: f64,
    pub packets_in_per_second: f64,
    pub packets_out_per_second: f64,
    /// With IPv4 and UDP headers.
    pub bytes_in_per_second: f64,
    pub bytes_out_per_second: f64,
    pub consoles: Vec<ConsoleNeeds>,
}

impl Sizing {
    /// From a trial of that size if one met the goal, or else from the confirmed one.
    pub fn new(
        capacity: &Capacity,
        scenario: &Scenario,
        robots: usize,
        console_link: Bandwidth,
    ) -> Option<Sizing> {
        let passes = capacity.trials.iter().filter(|trial| trial.limit.is_none());
        let passes = passes.filter(|trial| trial.robots <= capacity.robots).filter_map(|trial| {
            let run = trial.run.as_ref()?;
            Some((trial.robots, run, run.hub?))
        });
        let passes: Vec<(usize, &Run, Server)> = passes.collect();
        let of_size = |size| passes.iter().rfind(|pass| pass.0 == size);
        let &(measured_robots, run, hub) = of_size(robots).or(of_size(capacity.measured_robots))?;
        let scale = robots as f64 / measured_robots as f64;

        // Part of the memory is fixed, and two sizes far enough apart tell how much.
        let memory = hub.resident_bytes as f64;
        let smallest = passes.iter().min_by_key(|pass| pass.0);
        let bytes_per_robot = match smallest.filter(|pass| pass.0 * 2 <= measured_robots) {
            Some((fewer, _, less)) if less.resident_bytes < hub.resident_bytes => {
                (memory - less.resident_bytes as f64) / (measured_robots - fewer) as f64
            }
            _ => memory / measured_robots as f64,
        };
        // Where the hub itself missed the goal, more robots need more shards however idle it was.
        let shards = (hub.cpu_cores / hub.hottest_thread_cores).round();
        let fleets = robots as f64 / capacity.robots as f64;
        let by_goal = if capacity.lower_bound || fleets <= 1.0 { 0.0 } else { shards * fleets };
        let (cpu_cores, network) = (hub.cpu_cores * scale, run.network);
        let packets_in = scale * network.packets_in_per_second;
        let packets_out = scale * network.packets_out_per_second;
        let on_wire = |bytes, packets| scale * bytes + packets * IP_AND_UDP_HEADER_BYTES as f64;
        Some(Sizing {
            robots,
            extrapolated: robots != measured_robots,
            measured_robots,
            cpu_cores,
            cores_to_provide: (cpu_cores / PLANNED_LOAD).max(by_goal).ceil() as u64,
            memory_bytes: memory + bytes_per_robot * (robots as f64 - measured_robots as f64),
            packets_in_per_second: packets_in,
            packets_out_per_second: packets_out,
            bytes_in_per_second: on_wire(network.bytes_in_per_second, packets_in),
            bytes_out_per_second: on_wire(network.bytes_out_per_second, packets_out),
            consoles: consoles::needs(scenario, robots, run, console_link),
        })
    }
}
