//! Scenarios: a fleet as a TOML file describes it. The standard profiles are such files.

mod check;
mod expand;
mod file;
mod r2r;
pub mod recording;
pub mod values;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use flowhub::{Class, Priority, Qos};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::plan::{Link, Trace};
pub use file::{PROFILES, load, profile};
use values::{Count, Percent, Rate, Size, Span};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// The profile's name, or the file's.
    #[serde(skip_deserializing)]
    pub name: String,
    #[serde(default)]
    pub description: String,
    #[serde(default = "Span::seconds::<5>")]
    pub duration: Span,
    #[serde(default = "Span::seconds::<1>")]
    pub warm_up: Span,
    #[serde(default)]
    pub ramp: Span,
    /// What `capacity` looks for. The generator's own lag must be within its p99 too.
    #[serde(default)]
    pub goal: Goal,
    /// Makes the robots R2R units, with a run for each of these.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub r2r: BTreeSet<crate::target::r2r::Encryption>,
    #[serde(default, rename = "robot")]
    pub robots: Vec<Robot>,
    #[serde(default, rename = "console")]
    pub consoles: Vec<Console>,
}

/// What a run must achieve.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Goal {
    pub loss_percent: Percent,
    pub p99: Span,
}

/// What one flow is held to, in place of the run's limits.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FlowGoal {
    pub loss_percent: Option<Percent>,
    pub p99: Option<Span>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Robot {
    pub name: Spanned<String>,
    #[serde(default)]
    pub count: Count,
    pub link: Option<Link>,
    pub churn: Option<Spanned<Churn>>,
    #[serde(default, rename = "flow")]
    pub flows: Vec<Flow>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Console {
    pub name: Spanned<String>,
    #[serde(default)]
    pub count: Count,
    pub link: Option<Link>,
    #[serde(default)]
    pub subscribe: Vec<Subscribe>,
    #[serde(default)]
    pub send: Vec<Flow>,
}

/// What a robot publishes, or a console sends to a robot.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Flow {
    pub name: Spanned<String>,
    pub rate: Rate,
    pub size: Size,
    pub qos: Option<Class>,
    pub ttl: Option<Span>,
    pub priority: Option<Priority>,
    #[serde(default)]
    pub latched: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goal: Option<FlowGoal>,
    /// The type of robot that a console sends it to.
    pub to: Option<Spanned<String>>,
    /// How many robots each console sends it to.
    pub robots: Option<Count>,
    /// From a recording, in which case `rate` and `size` are its means.
    #[serde(skip)]
    pub trace: Option<Arc<Trace>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Subscribe {
    /// A name or pattern under each robot's name.
    pub flows: Spanned<String>,
    pub from: Option<Spanned<String>>,
    /// How many robots each console watches.
    pub robots: Option<Count>,
    pub rate: Option<Rate>,
}

/// Each robot leaves once in `every`, at a random phase.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Churn {
    pub every: Span,
    pub away: Span,
}

impl Default for Goal {
    fn default() -> Goal {
        Goal { loss_percent: Percent(0.01), p99: Span(Duration::from_millis(5)) }
    }
}

impl std::fmt::Display for Goal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let p99 = crate::numbers::time(self.p99.micros());
        write!(formatter, "loss ≤ {}% and p99 ≤ {p99}", self.loss_percent.0)
    }
}

impl Scenario {
    pub fn robot_count(&self) -> usize {
        self.robots.iter().map(|robot| robot.count.0).sum()
    }

    /// Keeps the mix of types as nearly as whole robots allow. The consoles stay as they are.
    pub fn set_robot_count(&mut self, total: usize) {
        let before = self.robot_count();
        let (mut counted, mut given) = (0, 0);
        for robot in &mut self.robots {
            counted += robot.count.0;
            robot.count.0 = (counted * total).div_ceil(before) - given;
            given += robot.count.0;
        }
    }

    pub fn flows_mut(&mut self) -> impl Iterator<Item = &mut Flow> {
        let sent = self.consoles.iter_mut().flat_map(|console| &mut console.send);
        self.robots.iter_mut().flat_map(|robot| &mut robot.flows).chain(sent)
    }
}

impl Flow {
    /// The hub makes any `cmd_vel` a command, so that is its default here.
    pub fn class(&self) -> Class {
        let is_velocity = self.name.get_ref().rsplit('/').next() == Some("cmd_vel");
        self.qos.unwrap_or(if is_velocity { Class::Command } else { Class::Telemetry })
    }

    pub fn full_qos(&self) -> Qos {
        let mut qos = match self.class() {
            Class::Command => Qos::command(),
            Class::Telemetry => Qos::telemetry(),
            Class::Reliable => Qos::reliable(),
            Class::Stored => Qos::stored(),
        };
        qos.ttl = self.ttl.map(|ttl| ttl.0).or(qos.ttl);
        qos.priority = self.priority.unwrap_or(qos.priority);
        qos.latched = self.latched;
        qos
    }
}
