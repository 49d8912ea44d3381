//! Series for each robot, up to a cap. A robot's connections count as one.

use std::collections::HashMap;
use std::sync::Arc;

use clap::ValueEnum;

use super::exposition::{Exposition, Family};
use crate::hub::ConnectionKey;
use crate::identity::Role;
use crate::server::observer::Observer;
use crate::server::observer::clients::{Link, Row, State};
use crate::wire::control::Refusal;

/// Datagrams up and down, those lost up and down, expired commands, and the robot's own drops.
type Counts = [u64; 6];

/// As of the last scrape, so that a counter does not fall when one of its connections ends.
#[derive(Default)]
pub struct Robots(Vec<Robot>);

struct Robot {
    name: Arc<str>,
    /// Of its best connection.
    state: State,
    round_trip_ms: Option<f64>,
    totals: Counts,
    connections: HashMap<Option<ConnectionKey>, Counts>,
}

impl Robots {
    pub async fn describe(
        &mut self,
        observer: &Observer,
        most: usize,
        out: &mut Exposition,
    ) -> Result<(), Refusal> {
        let (mut rows, enrolled) =
            (observer.clients(true).await?, observer.enrolled_robots().await?);
        rows.retain(|row| row.role == Role::Robot);
        // Those enrolled by name come first, so that others' coming and going displaces none.
        rows.sort_by_cached_key(|row| {
            (!enrolled.names.contains(&row.name), row.name.clone(), row.state)
        });
        let robots: Vec<&[Row]> = rows.chunk_by(|a, b| a.name == b.name).collect();

        let mut by_state = out.gauge("flowhub_robots", "Robots in each state, whatever the cap.");
        for state in State::value_variants() {
            let count = robots.iter().filter(|rows| rows[0].state == *state).count();
            by_state.add(&[("state", &state.name())], count as f64);
        }
        out.gauge("flowhub_robots_omitted", "Robots past the cap, which have no series.")
            .set(robots.len().saturating_sub(most) as f64);
        let known: HashMap<_, _> = self.0.iter().map(|robot| (&robot.name, robot)).collect();
        let robot = |rows: &&[Row]| Robot::new(rows, known.get(&rows[0].name).copied());
        self.0 = robots.iter().take(most).map(robot).collect();
        self.0.sort_unstable_by(|first, second| first.name.cmp(&second.name));
        self.write(out);
        Ok(())
    }

    fn write(&self, out: &mut Exposition) {
        let mut states = out.gauge("flowhub_robot_state", "1, with the robot's state as a label.");
        for Robot { name, state, .. } in &self.0 {
            states.add(&[("robot", name), ("state", &state.name())], 1.0);
        }
        let help = "As the robot last measured it.";
        let mut times = out.gauge("flowhub_robot_round_trip_seconds", help);
        for Robot { name, round_trip_ms, .. } in &self.0 {
            round_trip_ms.iter().for_each(|millis| times.add(&[("robot", name)], millis / 1e3));
        }
        let both_ways = |mut family: Family, first: usize| {
            for Robot { name, totals, .. } in &self.0 {
                family.add(&[("robot", name), ("direction", &"up")], totals[first] as f64);
                family.add(&[("robot", name), ("direction", &"down")], totals[first + 1] as f64);
            }
        };
        let help = "Datagrams sent on the robot's link. Up is towards the hub.";
        both_ways(out.counter("flowhub_robot_datagrams_total", help), 0);
        both_ways(out.counter("flowhub_robot_lost_datagrams_total", "Those that never came."), 2);
        let each = |mut family: Family, index: usize| {
            for Robot { name, totals, .. } in &self.0 {
                family.add(&[("robot", name)], totals[index] as f64);
            }
        };
        let help = "Commands for the robot that grew too old on the way to it.";
        each(out.counter("flowhub_robot_expired_commands_total", help), 4);
        let help = "Messages that the robot says it dropped.";
        each(out.counter("flowhub_robot_messages_dropped_total", help), 5);
    }
}

impl Robot {
    /// `rows` are its connections, the best first.
    fn new(rows: &[Row], before: Option<&Robot>) -> Robot {
        let mut robot = Robot {
            name: rows[0].name.clone(),
            state: rows[0].state,
            round_trip_ms: rows[0].link.as_ref().and_then(|link| link.round_trip_ms),
            totals: before.map(|before| before.totals).unwrap_or_default(),
            connections: HashMap::new(),
        };
        for link in rows.iter().flat_map(|row| &row.link) {
            let counted = before.and_then(|before| before.connections.get(&link.key));
            let mut counted = counted.copied().unwrap_or_default();
            // A datagram that comes late is lost no longer, but a counter may not go back.
            for (index, now) in counts(link).into_iter().enumerate() {
                robot.totals[index] += now.saturating_sub(counted[index]);
                counted[index] = now.max(counted[index]);
            }
            robot.connections.insert(link.key, counted);
        }
        robot
    }
}

fn counts(link: &Link) -> Counts {
    let Link { datagrams_up, datagrams_down, lost_up, lost_down, .. } = *link;
    let dropped = link.dropped.unwrap_or(0);
    [datagrams_up, datagrams_down, lost_up, lost_down, link.expired_commands, dropped]
}
