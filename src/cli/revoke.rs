//! `flowhub revoke`

use super::stopped::note_if_stopped;
use super::{Globals, spelling, terminal};
use crate::identity::{LOCAL_CREDENTIAL_FILE, name_matches};
use crate::registry::{LOCAL_OPERATOR, StateDir};

#[derive(clap::Args)]
pub struct Args {
    /// The name or pattern as it was enrolled; `operator` gives the local credential a new key
    name: String,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let name = args.name;
    let state = StateDir::open_existing(globals.state_dir())?;
    terminal::print(match state.revoke(&name)? {
        true if name == LOCAL_OPERATOR => {
            let file = state.path().join(LOCAL_CREDENTIAL_FILE);
            format!("revoked {name}, and wrote its new key to {}", file.display())
        }
        true => format!("revoked {name}"),
        false => format!("{name} was already revoked"),
    })?;
    for other in spelling::enrolled(&state)? {
        if other != name && name_matches(&other, &name) {
            terminal::note(format_args!("the holder of {other} can still take this name"));
        }
    }
    note_if_stopped(&state);
    Ok(())
}
