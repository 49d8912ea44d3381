//! `flowhub hold` and `flowhub release`

use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;
use serde_json::json;

use super::connect::{HubWait, connect};
use super::stopped::{check_for_another_hub, note_if_stopped};
use super::{Globals, terminal};
use crate::hub::operations::Operation;
use crate::hub::{Hold, IdentityPattern};
use crate::registry::{LOCAL_OPERATOR, StateDir};
use crate::server::holds::{self, Patterns, Report, Standing, Unmatched};
use crate::{Client, RefusalCode};

/// Longer than the hub waits for a busy registry.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct HoldArgs {
    /// Robots, such as amr-7, 'amr-*' or '*'; with none, shows the holds in force
    #[arg(value_name = "PATTERN")]
    patterns: Vec<IdentityPattern>,

    /// How long to wait for the robots to confirm; the hold stands either way
    #[arg(long, value_name = "D", default_value = "2s", value_parser = crate::units::parse_duration)]
    timeout: Duration,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// As it was given to `hold`; it may be left out while there is only one hold
    #[arg(value_name = "PATTERN")]
    patterns: Vec<IdentityPattern>,

    /// Lift every hold
    #[arg(long, conflicts_with = "patterns")]
    all: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn hold(globals: &Globals, args: HoldArgs) -> anyhow::Result<()> {
    let mut hub = Target { globals, hub_wait: &args.hub_wait, client: None, stopped: None };
    let is_listing = args.patterns.is_empty();
    let operation = if is_listing { Operation::Holds } else { Operation::Hold };
    let mut report = match hub.call(operation, &args.patterns) {
        // The hold stands although a pattern matches no robot, and the other robots are waited for.
        Err(error) if is_refused_as_invalid(&error) => {
            let report = hub.call(Operation::Holds, &args.patterns)?;
            let stands =
                |who: &IdentityPattern| report.holds.iter().any(|hold| hold.pattern == *who);
            if report.meant(&args.patterns).iter().all(stands) {
                report
            } else {
                return Err(error);
            }
        }
        outcome => outcome?,
    };
    if !is_listing && let Some(state) = &hub.stopped {
        check_for_another_hub(state)?;
    }
    let started = Instant::now();
    while !is_listing
        && hub.stopped.is_none()
        && (count(&report, Standing::Unconfirmed) > 0 || !report.unreached_hubs.is_empty())
        && started.elapsed() < args.timeout
    {
        std::thread::sleep(POLL_INTERVAL);
        report = hub.call(Operation::Holds, &args.patterns)?;
    }
    if args.json {
        terminal::print_json(&report)?;
    } else {
        describe(&report, report.meant(&args.patterns)).iter().try_for_each(terminal::print)?;
    }
    hub.stopped.iter().for_each(note_if_stopped);
    if is_listing {
        return Ok(());
    }
    match (check_confirmed(&report), Unmatched::describe(&report.unmatched)) {
        (Ok(()), Some(unmatched)) => bail!(unmatched),
        (outcome, unmatched) => {
            unmatched.into_iter().for_each(terminal::note);
            outcome
        }
    }
}

fn check_confirmed(report: &Report) -> anyhow::Result<()> {
    if !report.unreached_hubs.is_empty() {
        bail!(
            "the hubs {:?} are out of reach, or cannot save the hold; they get it once they are \
             back, so check on their robots, or run `flowhub hold` there too; for one that is gone \
             for good, run `flowhub retire NODE`",
            report.unreached_hubs
        );
    }
    if report.is_cut_off {
        bail!(
            "this hub is cut off from its federation, so the hold is in force only here until it is \
             back; run `flowhub hold` on another hub too"
        );
    }
    match count(report, Standing::Unconfirmed) {
        0 => Ok(()),
        silent => bail!(
            "{silent} of the connected robots did not confirm; the hold is in force and the hub \
             sends them no commands, but check on them"
        ),
    }
}

pub fn release(globals: &Globals, args: ReleaseArgs) -> anyhow::Result<()> {
    let mut hub = Target { globals, hub_wait: &args.hub_wait, client: None, stopped: None };
    let before = hub.call(Operation::Holds, &args.patterns)?;
    let asked = before.meant(&args.patterns).to_vec();
    let mut held = Vec::from_iter(before.holds.into_iter().map(|hold| hold.pattern));
    if let Some(scoped) = before.scoped {
        let is_in_the_way = |pattern: &&IdentityPattern| {
            !scoped.releasable.contains(pattern)
                && (asked.contains(pattern) || scoped.releasable.is_empty())
        };
        if let Some(pattern) = held.iter().find(is_in_the_way) {
            bail!(
                "another operator holds '{pattern}', and one with a scope lifts only its own holds"
            );
        }
        held.retain(|pattern| scoped.releasable.contains(pattern));
    }
    let listed =
        || held.iter().take(20).map(|who| format!("'{who}'")).collect::<Vec<_>>().join(", ");
    if held.is_empty() {
        hub.stopped.iter().for_each(note_if_stopped);
        if let Some(stray) = args.patterns.first() {
            bail!("there is no hold of '{stray}', nor any other");
        }
        return Ok(terminal::print("nothing is held")?);
    }
    if let Some(stray) = asked.iter().find(|pattern| !held.contains(pattern)) {
        bail!("there is no hold of exactly '{stray}'; release one of {}, or --all", listed());
    }
    if args.patterns.is_empty() && held.len() > 1 && !args.all {
        bail!("there are {} holds; release one of {}, or --all", held.len(), listed());
    }
    let patterns = if args.patterns.is_empty() { &held } else { &asked };
    let report = hub.call(Operation::Release, patterns)?;
    patterns.iter().try_for_each(|pattern| terminal::print(format_args!("released {pattern}")))?;
    for Hold { pattern, by, .. } in &report.holds {
        terminal::note(format_args!("{by} still holds {pattern}"));
    }
    hub.stopped.iter().for_each(note_if_stopped);
    if !report.unreached_hubs.is_empty() {
        let hubs = report.unreached_hubs;
        bail!("the hubs {hubs:?} are out of reach, and hold their robots until they are back");
    }
    if report.is_cut_off {
        bail!("this hub is cut off from its federation, whose other hubs hold on until it is back");
    }
    Ok(())
}

fn is_refused_as_invalid(error: &anyhow::Error) -> bool {
    error.downcast_ref::<crate::Error>().and_then(crate::Error::code) == Some(RefusalCode::Invalid)
}

/// The hub, or the registry of this machine's hub while that is stopped.
struct Target<'a> {
    globals: &'a Globals,
    hub_wait: &'a HubWait,
    client: Option<Client>,
    stopped: Option<StateDir>,
}

impl Target<'_> {
    fn call(
        &mut self,
        operation: Operation,
        patterns: &[IdentityPattern],
    ) -> anyhow::Result<Report> {
        let Target { globals, hub_wait, client, stopped } = self;
        if client.is_none()
            && globals.credential.is_none()
            && globals.hubs.is_empty()
            // A running hub must still be reached when its disk is in trouble.
            && let Ok(state) = StateDir::open_existing(globals.state_dir())
            && let Ok(Some(outcome)) = state.while_stopped(|| {
                holds::operate_on_disk(&state.registry()?, operation, patterns, LOCAL_OPERATOR)
            })
        {
            *stopped = Some(state);
            return Ok(outcome?);
        }
        let client = match client {
            Some(client) => client,
            None => client.insert(connect(globals, hub_wait)?),
        };
        let params = json!(Patterns { patterns: patterns.to_vec() });
        Ok(serde_json::from_value(client.call(operation.name(), params, CALL_TIMEOUT)?)?)
    }
}

fn count(report: &Report, standing: Standing) -> usize {
    report.robots.values().filter(|found| **found == standing).count()
}

fn describe(report: &Report, asked: &[IdentityPattern]) -> Vec<String> {
    let holds = report.holds.iter().filter(|it| asked.is_empty() || asked.contains(&it.pattern));
    let mut lines = Vec::new();
    for Hold { pattern, by, unix_seconds } in holds {
        let since = SystemTime::UNIX_EPOCH + Duration::from_secs(*unix_seconds);
        let since = humantime::format_rfc3339_seconds(since);
        lines.push(format!("{pattern} is held, by {by} since {since}"));
    }
    if lines.is_empty() {
        return vec!["nothing is held".into()];
    }
    let (confirmed, robots) = (count(report, Standing::Confirmed), report.robots.len());
    lines.push(format!("{confirmed} of {robots} robots have confirmed"));
    for (standing, why) in [(Standing::Unconfirmed, "no answer"), (Standing::Offline, "offline")] {
        let names = report.robots.iter().filter(|(_, found)| **found == standing);
        lines.extend(names.map(|(name, _)| format!("not confirmed: {name} ({why})")));
    }
    lines
}
