//! The rules that tie one part of a scenario to another.

use std::collections::{BTreeSet, HashSet};

use flowhub::config::suggest;
use flowhub::flow::name::Pattern;
use flowhub::{Class, Qos};
use toml::Spanned;

use super::file::Mistake;
use super::values::{MAX_CLIENTS, Rate};
use super::{Flow, Robot, Scenario, Subscribe};
use crate::plan::{LINGER_NANOS, SETTLE_NANOS};

/// Leaves room in an identity's 64 bytes for a credential's prefix and a number.
const MAX_TYPE_NAME_BYTES: usize = 32;
pub(super) const MAX_KINDS: usize = 1024;
const MAX_SUBSCRIPTIONS: usize = 4096;

fn require<T>(holds: bool, at: &Spanned<T>, message: impl ToString) -> Result<(), Mistake> {
    if holds {
        Ok(())
    } else {
        Err(Mistake { span: Some(at.span()), message: message.to_string() })
    }
}

impl Scenario {
    pub(super) fn check(&self) -> Result<(), Mistake> {
        self.check_sizes().map_err(|message| Mistake { span: None, message: message.into() })?;
        let mut types = HashSet::new();
        let consoles = self.consoles.iter().map(|console| &console.name);
        for name in self.robots.iter().map(|robot| &robot.name).chain(consoles) {
            let text = name.get_ref();
            let is_name = flowhub::identity::check_name(&format!("{text}-1")).is_ok();
            let rule = "a type's name is 1 to 32 ASCII letters, digits, `_`, `-` and `.`";
            require(is_name && text.len() <= MAX_TYPE_NAME_BYTES, name, rule)?;
            require(types.insert(text), name, format!("two types are named `{text}`; rename one"))?;
        }
        for flow in self.consoles.iter().flat_map(|console| &console.send) {
            check_flow(flow)?;
            self.check_type(&flow.to)?;
            require(!flow.latched, &flow.name, "only a robot's flow can be latched here")?;
        }
        self.robots.iter().try_for_each(|robot| self.check_robot(robot))?;
        let mut subscriptions = self.consoles.iter().flat_map(|console| &console.subscribe);
        subscriptions.try_for_each(|subscribe| self.check_subscription(subscribe))
    }

    fn check_sizes(&self) -> Result<(), &'static str> {
        let consoles: usize = self.consoles.iter().map(|console| console.count.0).sum();
        let sent: usize = self.consoles.iter().map(|console| console.send.len()).sum();
        let published: usize = self.robots.iter().map(|robot| robot.flows.len()).sum();
        let subscriptions: usize = self.consoles.iter().map(|it| it.subscribe.len()).sum();
        if self.robots.is_empty() {
            Err("there are no robots; `flowhub-loadgen show fleet` prints a file to start from")
        } else if !self.r2r.is_empty() && published == 0 {
            Err("nothing would be sent; give a [[robot]] a `flow`")
        } else if self.r2r.is_empty() && sent + subscriptions == 0 {
            Err("nothing would be delivered; add a [[console]] with `subscribe` or `send`")
        } else if self.duration.0.as_millis() < 100 {
            Err("the duration must be at least 100ms")
        } else if self.robot_count() + consoles > MAX_CLIENTS {
            Err("a run has at most 200000 robots and consoles")
        } else if (sent + published).max(self.robots.len() + self.consoles.len()) > MAX_KINDS {
            Err("a scenario describes at most 1024 flows and 1024 types")
        } else if subscriptions > MAX_SUBSCRIPTIONS {
            Err("a scenario describes at most 4096 subscriptions; use patterns and counts")
        } else {
            Ok(())
        }
    }

    fn check_robot(&self, robot: &Robot) -> Result<(), Mistake> {
        for flow in &robot.flows {
            check_flow(flow)?;
            let is_addressed = flow.to.is_some() || flow.robots.is_some();
            require(!is_addressed, &flow.name, "`to` and `robots` belong in a console's `send`")?;
            let rule = "robots send no commands; move this flow to a console's `send`";
            require(flow.class() != Class::Command, &flow.name, rule)?;
        }
        let mut names = HashSet::new();
        for Flow { name, .. } in self.flows_under(robot) {
            let rule =
                format_args!("`{name}` has two publishers on each {}; rename one", robot.name);
            require(names.insert(name.get_ref()), name, rule)?;
        }
        robot.churn.iter().try_for_each(|churn| {
            let present = churn.get_ref().every.nanos() - churn.get_ref().away.nanos();
            let rule = "make `every` over 1.5s longer than `away`, to leave time for rejoining";
            require(present > SETTLE_NANOS + LINGER_NANOS, churn, rule)
        })
    }

    fn check_subscription(&self, subscribe: &Subscribe) -> Result<(), Mistake> {
        let Subscribe { flows, from, rate, .. } = subscribe;
        self.check_type(from)?;
        require(*rate != Some(Rate::Max), flows, "leave out `rate` to get every message")?;
        let pattern = under_robot(flows)?;
        let robots = self.robots.iter().filter(|robot| robot.is_of(from));
        let sent = self.consoles.iter().flat_map(|console| &console.send);
        let sent = sent.filter(|flow| from.is_none() || flow.to.is_none() || flow.to == *from);
        let names = robots.flat_map(|robot| &robot.flows).chain(sent);
        let names = names.map(|flow| flow.name.get_ref().as_str());
        if names.clone().any(|name| pattern.covers(&format!("/robot/{name}"))) {
            return Ok(());
        }
        let advice = suggest(flows.get_ref(), BTreeSet::from_iter(names));
        require(false, flows, format!("no flow matches `{flows}`; {advice}"))
    }

    fn check_type(&self, name: &Option<Spanned<String>>) -> Result<(), Mistake> {
        let is_known = self.robots.iter().any(|robot| robot.is_of(name));
        let Some(wanted) = name.as_ref().filter(|_| !is_known) else { return Ok(()) };
        let known = self.robots.iter().map(|robot| robot.name.get_ref().as_str());
        let advice = suggest(wanted.get_ref(), known);
        require(false, wanted, format!("no robot is named `{wanted}`; {advice}"))
    }

    /// The flows from and to one type of robot.
    fn flows_under<'a>(&'a self, robot: &'a Robot) -> impl Iterator<Item = &'a Flow> {
        let sent = self.consoles.iter().flat_map(|console| &console.send);
        robot.flows.iter().chain(sent.filter(|flow| robot.is_of(&flow.to)))
    }
}

impl Robot {
    /// No name means any type.
    pub fn is_of(&self, name: &Option<Spanned<String>>) -> bool {
        name.as_ref().is_none_or(|name| name.get_ref() == self.name.get_ref())
    }
}

fn check_flow(flow: &Flow) -> Result<(), Mistake> {
    let (name, qos, command) = (&flow.name, flow.full_qos(), Qos::command());
    require(under_robot(name)?.is_name(), name, "only a subscription may have wildcards")?;
    qos.check().or_else(|problem| require(false, name, problem))?;
    let is_command = Flow { qos: None, ..flow.clone() }.class() == Class::Command;
    let rule = "the hub makes any cmd_vel a command; leave out `qos`";
    require(!is_command || qos.class == Class::Command, name, rule)?;
    let Rate::Hertz(hertz) = flow.rate else {
        let rule = format!("`{name}` has no back-pressure for \"max\"; make it reliable");
        return require(qos.is_reliable(), name, rule);
    };
    let fits = Some(hertz) <= command.max_rate_hz && flow.size.0 <= command.max_message_bytes;
    let rule = format!("`{name}` is a command, so it has at most 2000 Hz and 64 KiB");
    require(qos.class != Class::Command || fits, name, rule)
}

fn under_robot(name: &Spanned<String>) -> Result<Pattern, Mistake> {
    let rule = format!("leave the robot's name and the first slash out of `{name}`");
    require(!name.get_ref().starts_with('/'), name, rule)?;
    Pattern::resolve(name.get_ref(), "robot")
        .map_err(|error| Mistake { span: Some(name.span()), message: error.to_string() })
}
