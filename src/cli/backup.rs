//! `flowhub backup` and `flowhub restore`

use std::path::PathBuf;

use super::{Globals, spelling, terminal};
use crate::registry::{self, Kept, StateDir};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    /// Leave out stored messages, named subscriptions and latched values
    #[arg(long)]
    without_stored: bool,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file from `flowhub backup`
    file: PathBuf,

    /// Replace the state that is in the directory, and keep its revocations and holds
    #[arg(long)]
    replace: bool,

    /// Keep the revocations and holds of a state directory that was moved away [default: the state
    /// directory's name with .old]
    #[arg(long, value_name = "DIR", conflicts_with = "replace")]
    keep_from: Option<PathBuf>,
}

pub fn back_up(globals: &Globals, args: BackupArgs) -> anyhow::Result<()> {
    let directory = globals.state_dir();
    match args.without_stored {
        true => registry::back_up_without_stored(&directory, &args.out)?,
        false => registry::back_up(&directory, &args.out)?,
    }
    terminal::print(format_args!("backed up {} to {}", directory.display(), args.out.display()))?;
    terminal::note("the file holds the hub's secret keys; guard it as you do the hub");
    Ok(())
}

pub fn restore(globals: &Globals, args: RestoreArgs) -> anyhow::Result<()> {
    let directory: PathBuf = globals.state_dir().components().collect();
    let (kept, old) = if args.replace && directory.exists() {
        registry::restore_in_place(&args.file, &directory)?
    } else {
        let mut beside = directory.clone().into_os_string();
        beside.push(".old");
        if let Some(old) = &args.keep_from {
            anyhow::ensure!(old.is_dir(), "there is no directory {old:?}; check --keep-from");
        }
        let old = args.keep_from.unwrap_or(beside.into());
        (registry::keep_from(&old, &registry::restore(&args.file, &directory)?)?, old)
    };
    let state = StateDir::open_existing(directory)?;
    let active = spelling::enrolled(&state)?.len();
    let identities = if active == 1 { "identity" } else { "identities" };
    let path = state.path().display();
    terminal::print(format_args!("restored {path}, with {active} {identities}"))?;
    let Kept { revocations, holds, left_out, problems } = kept;
    if problems.is_empty() || revocations + holds > 0 {
        terminal::note(format_args!(
            "kept from the state now in {old:?}: revocations {revocations}, holds {holds}"
        ));
    }
    if !left_out.is_empty() {
        let (count, first) = (left_out.len(), left_out[..left_out.len().min(20)].join(", "));
        terminal::note(format_args!(
            "{count} enrolled after this backup must be enrolled again: {first}"
        ));
    }
    if !problems.is_empty() {
        problems.iter().for_each(terminal::note);
        terminal::note(
            "repeat any `revoke`, `rekey`, `limit` or `hold` that came after this backup was made",
        );
    }
    Ok(())
}
