//! The flags for a key's scope and expiry, and `flowhub limit`, which changes them.

use std::time::SystemTime;

use anyhow::ensure;

use super::stopped::note_if_stopped;
use super::{Globals, moment, terminal};
use crate::identity::{Scope, Terms, name_matches};
use crate::registry::{LOCAL_OPERATOR, StateDir};

#[derive(clap::Args)]
#[group(id = "terms")]
pub struct Args {
    /// Confine an operator or observer to these robots, such as 'a-*,tug-7'
    #[arg(long, value_name = "PATTERN[,PATTERN]")]
    pub robots: Option<Scope>,

    /// When the key stops working: a time such as 2027-06-30, a duration such as 90d, or never
    #[arg(long, value_name = "WHEN", value_parser = parse_expiry)]
    expires: Option<Expiry>,
}

#[derive(Clone, Copy)]
struct Expiry(Option<u64>);

#[derive(clap::Args)]
pub struct LimitArgs {
    /// The name or pattern as it was enrolled
    name: String,

    #[command(flatten)]
    terms: Args,

    /// Take its scope away
    #[arg(long, conflicts_with = "robots")]
    all_robots: bool,
}

impl Args {
    /// What the flags leave out stays as it is.
    pub fn apply(&self, terms: &mut Terms) {
        terms.scope = self.robots.clone().or(terms.scope.take());
        terms.expires_unix_seconds = self.expires.map_or(terms.expires_unix_seconds, |it| it.0);
    }
}

pub fn limit(globals: &Globals, args: LimitArgs) -> anyhow::Result<()> {
    let LimitArgs { name, terms: flags, all_robots } = args;
    let has_change = all_robots || flags.robots.is_some() || flags.expires.is_some();
    ensure!(has_change, "say what to change, with --robots, --all-robots or --expires");
    ensure!(name != LOCAL_OPERATOR, "the hub's own credential has no limits; enroll another");
    let state = StateDir::open_existing(globals.state_dir())?;
    let terms = state.registry()?.limit(&name, |terms| {
        flags.apply(terms);
        terms.scope.take_if(|_| all_robots);
    })?;
    match terms.to_string() {
        terms if terms.is_empty() => {
            terminal::print(format_args!("{name} has no scope or expiry"))?
        }
        terms => terminal::print(format_args!("{name} is now enrolled{terms}"))?,
    }
    note_unmatched(&state, flags.robots.as_ref())?;
    note_if_stopped(&state);
    Ok(())
}

/// A pattern that matches no robot is most likely misspelt.
pub fn note_unmatched(state: &StateDir, scope: Option<&Scope>) -> anyhow::Result<()> {
    let Some(scope) = scope else { return Ok(()) };
    let robots = state.registry()?.robots()?;
    for pattern in scope.patterns().filter(|pattern| !scope.has_unit(pattern)) {
        let overlaps = |robot: &String| {
            name_matches(pattern, robot.trim_end_matches('*'))
                || name_matches(robot, pattern.trim_end_matches('*'))
        };
        if !robots.iter().any(overlaps) {
            terminal::note(format_args!("no enrolled robot matches '{pattern}' yet"));
        }
    }
    Ok(())
}

fn parse_expiry(text: &str) -> Result<Expiry, String> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(Expiry(None));
    }
    let time = moment::parse(text, |now, span| now.checked_add(span))?;
    if time <= SystemTime::now() {
        return Err("that time has passed; to shut a client out now, use `flowhub revoke`".into());
    }
    let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    Ok(Expiry(Some(seconds.ceil() as u64)))
}
