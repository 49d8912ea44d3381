//! `flowhub backup` and `flowhub restore`

use std::path::PathBuf;

use super::{Globals, spelling, terminal};
use crate::registry;

#[derive(clap::Args)]
pub struct BackupArgs {
    /// The file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// A file from `flowhub backup`
    file: PathBuf,
}

pub fn back_up(globals: &Globals, args: BackupArgs) -> anyhow::Result<()> {
    let directory = globals.state_dir();
    registry::back_up(&directory, &args.out)?;
    terminal::print(format_args!("backed up {} to {}", directory.display(), args.out.display()))?;
    terminal::note("the file holds the hub's secret keys; guard it as you do the hub");
    Ok(())
}

pub fn restore(globals: &Globals, args: RestoreArgs) -> anyhow::Result<()> {
    let state = registry::restore(&args.file, &globals.state_dir())?;
    let active = spelling::enrolled(&state)?.len();
    let identities = if active == 1 { "identity" } else { "identities" };
    let path = state.path().display();
    terminal::print(format_args!("restored {path}, with {active} {identities}"))?;
    terminal::note("repeat any `revoke`, `rekey` or `hold` that came after this backup was made");
    Ok(())
}
