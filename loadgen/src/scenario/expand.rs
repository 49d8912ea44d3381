//! Turns a scenario's types and counts into a plan's clients.

use std::ops::Range;

use anyhow::{anyhow, ensure};
use flowhub::flow::name::{MAX_NAME_BYTES, Pattern};
use toml::Spanned;

use super::values::Rate;
use super::{Console, Flow, Robot, Scenario, Subscribe};
use crate::plan::{self, Client, Kind, LINGER_NANOS, Link, Plan, SETTLE_NANOS, Timing};

/// A hub's default limits on flows, and on pairs of a flow and a subscription.
const MAX_FLOWS: usize = 2_000_000;
const MAX_PAIRS: usize = 8_000_000;
const MAX_ABSENCES: i64 = 10_000_000;

#[derive(Default)]
struct Builder<'a> {
    plan: Plan,
    /// Each type, and its indexes among the clients.
    robots: Vec<(&'a Robot, Range<usize>)>,
    /// For each client, the flows under its name.
    flows_under: Vec<Vec<Place>>,
    /// For each kind, its name under a robot that is called `robot`.
    kind_names: Vec<String>,
    absences: i64,
    flows: usize,
    pairs: usize,
}

/// Where a flow is in the plan.
#[derive(Clone, Copy)]
struct Place {
    publisher: usize,
    index: usize,
    kind: u16,
}

impl Scenario {
    /// Every client's name starts with `prefix`.
    pub fn plan(&self, prefix: &str, seed: u64) -> anyhow::Result<Plan> {
        ensure!(self.r2r.is_empty(), "only `run` takes an R2R scenario");
        self.expand(prefix, seed)
    }

    pub(super) fn expand(&self, prefix: &str, seed: u64) -> anyhow::Result<Plan> {
        self.check().map_err(|mistake| anyhow!(mistake.message))?;
        let ramp = self.ramp.nanos();
        let start = if ramp > 0 { ramp + SETTLE_NANOS } else { 0 } + self.warm_up.nanos();
        let measured = start..start + self.duration.nanos();
        let plan = Plan { measured, seed, ..Plan::default() };
        let mut builder = Builder { plan, ..Builder::default() };

        let mut add = |name: &Spanned<String>, count, link: Option<Link>| {
            builder.add_clients(&format!("{prefix}{name}"), count, link.unwrap_or_default())
        };
        let consoles = self.consoles.iter().map(|it| (it, add(&it.name, it.count.0, it.link)));
        let consoles: Vec<_> = consoles.collect();
        let robots = self.robots.iter().map(|it| (it, add(&it.name, it.count.0, it.link)));
        builder.robots = robots.collect();

        let mut random = fastrand::Rng::with_seed(seed);
        for (robot, clients) in builder.robots.clone() {
            builder.plan.clients[clients.clone()].iter_mut().for_each(|it| it.is_far = true);
            builder.add_absences(robot, clients.clone(), ramp, &mut random)?;
            for flow in &robot.flows {
                let kind = builder.add_kind(&robot.name, flow);
                clients.clone().try_for_each(|own| builder.add_flow(own, own, kind, flow))?;
            }
        }
        for (console, clients) in &consoles {
            builder.add_sent_flows(console, clients)?;
        }
        for (console, clients) in &consoles {
            for subscribe in &console.subscribe {
                builder.add_subscriptions(subscribe, clients.clone())?;
            }
        }
        Ok(builder.plan)
    }
}

impl Builder<'_> {
    fn add_clients(&mut self, name: &str, count: usize, link: Link) -> Range<usize> {
        let client =
            |number| Client { name: format!("{name}-{number}"), link, ..Client::default() };
        let first = self.plan.clients.len();
        self.plan.clients.extend((1..=count).map(client));
        self.flows_under.resize(first + count, Vec::new());
        first..first + count
    }

    fn add_absences(
        &mut self,
        robot: &Robot,
        clients: Range<usize>,
        ramp: i64,
        random: &mut fastrand::Rng,
    ) -> anyhow::Result<()> {
        let (count, end) = (clients.len(), self.plan.measured.end);
        for (index, client) in self.plan.clients[clients].iter_mut().enumerate() {
            let mut free_from = 0;
            if ramp > 0 {
                let joins = (ramp as f64 * index as f64 / count as f64) as i64;
                client.absences.push(-1..joins);
                free_from = joins + SETTLE_NANOS;
            }
            let Some(churn) = robot.churn.as_ref().map(Spanned::get_ref) else { continue };
            let (every, away) = (churn.every.nanos(), churn.away.nanos());
            self.absences += end / every;
            ensure!(
                self.absences <= MAX_ABSENCES,
                "robots would leave over {MAX_ABSENCES} times; shorten the run or slow the churn"
            );
            let first = free_from + LINGER_NANOS + random.i64(0..every);
            client.absences.extend((first..end).step_by(every as usize).map(|at| at..at + away));
        }
        Ok(())
    }

    fn add_kind(&mut self, owner: &Spanned<String>, flow: &Flow) -> u16 {
        let name = format!("{owner}/{}", flow.name);
        let (qos, goal) = (flow.full_qos(), flow.goal.unwrap_or_default());
        self.plan.kinds.push(Kind { name, qos, bytes: flow.size.0, goal });
        self.kind_names.push(format!("/robot/{}", flow.name));
        (self.plan.kinds.len() - 1) as u16
    }

    fn add_flow(
        &mut self,
        publisher: usize,
        robot: usize,
        kind: u16,
        flow: &Flow,
    ) -> anyhow::Result<()> {
        self.flows += 1;
        ensure!(self.flows <= MAX_FLOWS, "a run has at most {MAX_FLOWS} flows; use fewer robots");
        let bytes = flow.size.0;
        let timing = match (&flow.trace, flow.rate) {
            (Some(trace), _) => Timing::Recorded(trace.clone()),
            (None, Rate::Hertz(hertz)) => {
                Timing::Periodic { period_nanos: (1e9 / hertz) as i64, bytes }
            }
            (None, Rate::Max) => Timing::Saturating { bytes },
        };
        let name = format!("/{}/{}", self.plan.clients[robot].name, flow.name);
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "`{name}` has more than {MAX_NAME_BYTES} bytes; shorten the flow's name or the type's"
        );
        if publisher != robot {
            let pattern = name.clone();
            let own = plan::Subscription { pattern, max_rate_hz: None, flows: 1 };
            self.plan.clients[robot].subscriptions.push(own);
        }
        let audience = u32::from(publisher != robot);
        let publications = &mut self.plan.clients[publisher].publications;
        self.flows_under[robot].push(Place { publisher, index: publications.len(), kind });
        publications.push(plan::Publication { name, kind, robot, timing, audience });
        Ok(())
    }

    /// The consoles share the robots out, since a name has one publisher.
    fn add_sent_flows(&mut self, console: &Console, clients: &Range<usize>) -> anyhow::Result<()> {
        for flow in &console.send {
            let kind = self.add_kind(&console.name, flow);
            let robots = self.robots_of(&flow.to);
            let each = flow.robots.map_or(robots.len().div_ceil(clients.len()), |each| each.0);
            let consoles = clients.clone().flat_map(|client| std::iter::repeat_n(client, each));
            consoles.zip(robots).try_for_each(|(from, to)| self.add_flow(from, to, kind, flow))?;
        }
        Ok(())
    }

    fn add_subscriptions(
        &mut self,
        subscribe: &Subscribe,
        consoles: Range<usize>,
    ) -> anyhow::Result<()> {
        let robots = self.robots_of(&subscribe.from);
        // A pattern is matched once for each kind, since flows times consoles has no useful bound.
        let pattern = Pattern::resolve(subscribe.flows.get_ref(), "robot")?;
        let wanted = Vec::from_iter(self.kind_names.iter().map(|name| pattern.covers(name)));
        if subscribe.from.is_none() && subscribe.robots.is_none() {
            let places = self.places(&robots, &wanted);
            return consoles
                .into_iter()
                .try_for_each(|console| self.add_subscription(console, subscribe, "*", &places));
        }
        let each = subscribe.robots.map_or(robots.len(), |each| each.0.min(robots.len()));
        for (index, console) in consoles.enumerate() {
            for turn in 0..each {
                let robot = robots[(index * each + turn) % robots.len()];
                let name = self.plan.clients[robot].name.clone();
                self.add_subscription(console, subscribe, &name, &self.places(&[robot], &wanted))?;
            }
        }
        Ok(())
    }

    fn places(&self, robots: &[usize], wanted_kinds: &[bool]) -> Vec<Place> {
        let all = robots.iter().flat_map(|&robot| &self.flows_under[robot]);
        all.filter(|place| wanted_kinds[usize::from(place.kind)]).copied().collect()
    }

    fn add_subscription(
        &mut self,
        console: usize,
        subscribe: &Subscribe,
        first_segment: &str,
        places: &[Place],
    ) -> anyhow::Result<()> {
        let pattern = Pattern::resolve(subscribe.flows.get_ref(), first_segment)?;
        let max_rate_hz = subscribe.rate.and_then(Rate::hertz);
        let mut flows = 0;
        for place in places {
            let publisher = &mut self.plan.clients[place.publisher];
            publisher.publications[place.index].audience += u32::from(max_rate_hz.is_none());
            flows += usize::from(!publisher.joins_late());
        }
        self.pairs += places.len() + 1;
        ensure!(
            self.pairs <= MAX_PAIRS,
            "a run has at most {MAX_PAIRS} pairs of a flow and a subscriber; use fewer of either"
        );
        let subscription = plan::Subscription { pattern: pattern.to_string(), max_rate_hz, flows };
        self.plan.clients[console].subscriptions.push(subscription);
        Ok(())
    }

    fn robots_of(&self, name: &Option<Spanned<String>>) -> Vec<usize> {
        let types = self.robots.iter().filter(|(robot, _)| robot.is_of(name));
        types.flat_map(|(_, clients)| clients.clone()).collect()
    }
}
