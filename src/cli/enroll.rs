//! `flowhub enroll` and `flowhub rekey`

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::ensure;

use super::stopped::note_if_stopped;
use super::{Globals, roster, spelling, terminal, terms};
use crate::identity::{Enrollment, PublicKey, Role};
use crate::registry::{LOCAL_OPERATOR, RegistryError, StateDir, check_terms};
use crate::websocket::Url;

#[derive(clap::Args)]
pub struct Args {
    /// The client's name, or a pattern such as 'load-*' whose holder takes any matching name
    #[arg(required_unless_present = "csv", conflicts_with = "csv")]
    name: Option<String>,

    /// Enroll every row of this file, which has a `name` column and perhaps `role` and `robots`
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// robot, observer or operator; with --csv, for the rows that give none
    #[arg(long, default_value_t = Role::Robot)]
    role: Role,

    /// The credential file to write, which must not exist yet; with --csv, the directory for them
    #[arg(long, value_name = "PATH", required_unless_present_any = ["dry_run", "public_key"])]
    out: Option<PathBuf>,

    /// Let in the holder of this key from `flowhub keygen`, and write no file
    #[arg(long, value_name = "KEY", conflicts_with_all = ["out", "csv"])]
    public_key: Option<PublicKey>,

    #[command(flatten)]
    terms: terms::Args,

    /// With --csv: say what would be done, and change nothing
    #[arg(long, requires = "csv", conflicts_with = "name")]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct RekeyArgs {
    /// The name or pattern as it was enrolled
    name: String,

    /// Change its role as well
    #[arg(long)]
    role: Option<Role>,

    /// The credential file to write, which must not exist yet
    #[arg(long, value_name = "FILE", required_unless_present = "public_key")]
    out: Option<PathBuf>,

    /// Take this key from `flowhub keygen`, and write no file
    #[arg(long, value_name = "KEY", conflicts_with = "out")]
    public_key: Option<PublicKey>,

    #[command(flatten)]
    terms: terms::Args,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { name, csv, role, out, public_key, terms, dry_run } = args;
    let mut client = Enrollment::new(name.unwrap_or_default(), role);
    terms.apply(&mut client.terms);
    if let Some(csv) = csv {
        return roster::enroll(globals, &csv, &client, out.as_deref().filter(|_| !dry_run));
    }
    let (name, out) = (&*client.name, out.unwrap_or_default());
    ensure!(!name.to_lowercase().ends_with(".csv"), "give a file of names with --csv {name}");
    check_terms(name, role, &client.terms)?;
    // A key from `keygen` is for a hub that exists.
    let (state, is_new_hub) = match public_key {
        Some(_) => (StateDir::open_existing(globals.state_dir())?, false),
        None => open_state(globals)?,
    };
    spelling::check_new_names(&state, &[name].into())?;
    let done = format!("enrolled {name} as {role}{}", client.terms);
    if let Some(key) = public_key {
        let registry = state.registry()?;
        registry.check_new_key(&key).and_then(|()| registry.enroll(&client, &key))?;
        terminal::print(done)?;
        note_if_stopped(&state);
    } else {
        let hubs = state.enroll_client(&client, addresses(globals, &state)?, &out)?.hubs;
        report(globals, &state, is_new_hub, done, &out, &hubs)?;
    }
    terms::note_unmatched(&state, terms.robots.as_ref())
}

pub fn rekey(globals: &Globals, args: RekeyArgs) -> anyhow::Result<()> {
    let RekeyArgs { name, role, out, public_key, terms } = args;
    ensure!(name != LOCAL_OPERATOR, "replace the local key with `flowhub revoke operator`");
    let state = StateDir::open_existing(globals.state_dir())?;
    // A leaked key must be replaceable at any time, so only a revoked name counts as new.
    if !spelling::enrolled(&state)?.contains(&name) {
        spelling::check_new_names(&state, &[name.as_str()].into())?;
    }
    let mut client = state.last_enrollment(&name)?;
    client.role = role.unwrap_or(client.role);
    client.terms.scope.take_if(|_| client.role == Role::Robot);
    terms.apply(&mut client.terms);
    ensure!(
        !client.terms.has_expired(SystemTime::now()),
        "{name} has expired; give its new key a time with --expires, or --expires never"
    );
    let Enrollment { role, terms, .. } = &client;
    let done = format!("revoked the old key of {name}, and put its new one as {role}{terms}");
    if let Some(key) = public_key {
        let registry = state.registry()?;
        registry.check_new_key(&key).and_then(|()| registry.replace_key(&client, &key))?;
        terminal::print(done)?;
        note_if_stopped(&state);
        return Ok(());
    }
    let out = out.unwrap_or_default();
    let new = state.rekey_to_file(&client, addresses(globals, &state)?, &out)?;
    report(globals, &state, false, done, &out, &new.hubs)
}

/// With whether this has made a new hub.
pub(super) fn open_state(globals: &Globals) -> anyhow::Result<(StateDir, bool)> {
    match StateDir::open_existing(globals.state_dir()) {
        Err(RegistryError::NoState { path }) => Ok((StateDir::open(path)?, true)),
        opened => Ok((opened?, false)),
    }
}

pub(super) fn addresses(globals: &Globals, state: &StateDir) -> anyhow::Result<Vec<String>> {
    Ok(if globals.hubs.is_empty() { state.addresses()? } else { globals.hubs.clone() })
}

pub(super) fn report(
    globals: &Globals,
    state: &StateDir,
    is_new_hub: bool,
    done: String,
    out: &Path,
    hubs: &[String],
) -> anyhow::Result<()> {
    let (out, addresses) = (out.display(), hubs.join(", "));
    terminal::print(format_args!("{done} in {out}, for the hub at {addresses}"))?;
    if is_new_hub {
        terminal::note(format_args!(
            "no hub has run in {:?}, so this made a new hub there, with a key of its own; the \
             credential works with no other hub, so if yours is elsewhere, enroll again with its \
             --state-dir",
            state.path()
        ));
    }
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
