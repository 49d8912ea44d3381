//! `flowhub enroll` and `flowhub rekey`

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::stopped::note_if_stopped;
use super::{Globals, files, spelling, terminal};
use crate::identity::Role;
use crate::identity::roster::{self, Row};
use crate::registry::{LOCAL_OPERATOR, StateDir};
use crate::websocket::Url;

#[derive(clap::Args)]
pub struct Args {
    /// The client's name, or a pattern such as 'load-*' whose holder takes any matching name
    #[arg(required_unless_present = "csv", conflicts_with = "csv")]
    name: Option<String>,

    /// Enroll every row of this file, which has a `name` column and perhaps a `role` column
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// robot, observer or operator; with --csv, for the rows that give none
    #[arg(long, default_value_t = Role::Robot)]
    role: Role,

    /// The credential file to write, which must not exist yet; with --csv, the directory for them
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

#[derive(clap::Args)]
pub struct RekeyArgs {
    /// The name or pattern as it was enrolled
    name: String,

    /// Change its role as well
    #[arg(long)]
    role: Option<Role>,

    /// The credential file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { name, csv, role, out } = args;
    if let Some(csv) = csv {
        return enroll_roster(globals, &csv, role, &out);
    }
    let name = name.unwrap_or_default();
    ensure!(!name.to_lowercase().ends_with(".csv"), "give a file of names with --csv {name}");
    let state = StateDir::open(globals.state_dir())?;
    spelling::check_new_names(&state, &[name.as_str()].into())?;
    let hubs = state.enroll_to_file(&name, role, addresses(globals, &state)?, &out)?.hubs;
    report(globals, &state, format!("enrolled {name} as {role}"), &out, &hubs)
}

pub fn rekey(globals: &Globals, args: RekeyArgs) -> anyhow::Result<()> {
    let RekeyArgs { name, role, out } = args;
    ensure!(name != LOCAL_OPERATOR, "replace the local key with `flowhub revoke operator`");
    let state = StateDir::open_existing(globals.state_dir())?;
    // A leaked key must be replaceable at any time, so only a revoked name counts as new.
    if !spelling::enrolled(&state)?.contains(&name) {
        spelling::check_new_names(&state, &[name.as_str()].into())?;
    }
    let new = state.rekey_to_file(&name, role, addresses(globals, &state)?, &out)?;
    let done = format!("revoked the old key of {name}, and put its new one as {}", new.role);
    report(globals, &state, done, &out, &new.hubs)
}

/// Passes over those who are enrolled already, so that a sheet can grow and be given again.
fn enroll_roster(globals: &Globals, csv: &Path, usual: Role, out: &Path) -> anyhow::Result<()> {
    let bytes = files::read(csv, crate::spreadsheet::MAX_BYTES, "split it")?;
    let rows = roster::parse(&bytes).with_context(|| format!("cannot use {csv:?}"))?;
    let state = StateDir::open(globals.state_dir())?;
    let mut entries = state.registry()?.list()?;
    // A name's key in use comes last, and so replaces its revoked ones in the map.
    entries.sort_unstable_by_key(|entry| !entry.enrollment.revoked);
    let known: HashMap<_, _> =
        entries.iter().map(|entry| (&entry.enrollment.name, &entry.enrollment)).collect();

    let (mut new, mut revoked) = (Vec::new(), Vec::new());
    for Row { line, name, role } in &rows {
        match known.get(name) {
            _ if name == LOCAL_OPERATOR => bail!(
                "cannot use {csv:?}: line {line}: {name} is the hub's own credential; rename it"
            ),
            None => new.push((name.as_str(), role.unwrap_or(usual))),
            Some(enrolled) if enrolled.revoked => revoked.push(name),
            Some(enrolled) => ensure!(
                role.is_none_or(|role| role == enrolled.role),
                "cannot use {csv:?}: line {line}: {name} is enrolled as {}; correct the row, or \
                 change the role with `flowhub rekey`",
                enrolled.role
            ),
        }
    }
    spelling::check_new_names(&state, &new.iter().map(|client| client.0).collect())?;
    let hubs = addresses(globals, &state)?;
    files::make_private_directory(out)?;
    state.enroll_to_files(&new, &hubs, |name| out.join(format!("{name}.toml")))?;

    let counts = [Role::Robot, Role::Observer, Role::Operator].map(|role| {
        let count = new.iter().filter(|client| client.1 == role).count();
        (count > 0).then(|| format!("{count} {role}{}", if count == 1 { "" } else { "s" }))
    });
    match counts.into_iter().flatten().collect::<Vec<_>>().join(", ") {
        counts if counts.is_empty() => terminal::print("no one in the file is new")?,
        counts => report(globals, &state, format!("enrolled {counts}"), out, &hubs)?,
    }
    if let already @ 1.. = rows.len() - new.len() - revoked.len() {
        terminal::note(format_args!("already enrolled, and left as they were: {already}"));
    }
    for name in revoked {
        terminal::note(format_args!("{name} stays revoked; `flowhub rekey` lets it in again"));
    }
    Ok(())
}

fn addresses(globals: &Globals, state: &StateDir) -> anyhow::Result<Vec<String>> {
    Ok(if globals.hubs.is_empty() { state.addresses()? } else { globals.hubs.clone() })
}

fn report(
    globals: &Globals,
    state: &StateDir,
    done: String,
    out: &Path,
    hubs: &[String],
) -> anyhow::Result<()> {
    let (out, addresses) = (out.display(), hubs.join(", "));
    terminal::print(format_args!("{done} in {out}, for the hub at {addresses}"))?;
    let is_loopback = |hub: &String| {
        let authority = hub.parse().map_or_else(|_| hub.clone(), |url: Url| url.authority());
        authority.parse().is_ok_and(|hub: SocketAddr| hub.ip().is_loopback())
    };
    if globals.hubs.is_empty() && hubs.iter().all(is_loopback) {
        terminal::note(
            "that address works on this machine only; for another, edit `hubs` in the file",
        );
    }
    note_if_stopped(state);
    Ok(())
}
