//! `flowhub enroll`

use std::net::SocketAddr;
use std::path::PathBuf;

use super::{Globals, terminal};
use crate::identity::Role;
use crate::registry::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The client's name, or a pattern such as 'load-*' whose holder takes any matching name
    name: String,

    /// robot, observer or operator
    #[arg(long, default_value_t = Role::Robot)]
    role: Role,

    /// The credential file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { name, role, out } = args;
    let state = StateDir::open(globals.state_dir())?;
    let hubs = if globals.hubs.is_empty() { state.addresses()? } else { globals.hubs.clone() };
    let hubs = state.enroll_to_file(&name, role, hubs, &out)?.hubs;
    let (out, addresses) = (out.display(), hubs.join(", "));
    terminal::print(format_args!(
        "enrolled {name} as {role} in {out}, for the hub at {addresses}"
    ))?;
    let is_loopback =
        |hub: &String| hub.parse().is_ok_and(|hub: SocketAddr| hub.ip().is_loopback());
    if globals.hubs.is_empty() && hubs.iter().all(is_loopback) {
        terminal::note(
            "that address works on this machine only; for another, edit `hubs` in the file",
        );
    }
    Ok(())
}
