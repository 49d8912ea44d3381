//! A state directory with no hub on it. It may be the wrong one, as under sudo, and a change to it
//! must not pass for one that the running hub has taken.

use std::io::ErrorKind;

use anyhow::bail;

use super::terminal;
use crate::engine::io::{self, IoError};
use crate::registry::StateDir;

pub fn note_if_stopped(state: &StateDir) {
    if let Ok(Some(())) = state.while_stopped(|| ()) {
        let path = state.path();
        terminal::note(format_args!("no hub is running on {path:?}; this applies once one is"));
    }
}

/// For a hold that has been written to a stopped hub's registry.
pub fn check_for_another_hub(state: &StateDir) -> anyhow::Result<()> {
    let (path, address) = (state.path(), state.registry()?.listen_address()?);
    match io::bind(address, 1, None) {
        Err(IoError::Bind { cause, .. }) if cause.kind() == ErrorKind::AddrInUse => bail!(
            "no running hub has this hold: none runs on {path:?}, yet something listens on its \
             address, {address}; if that is your hub, give its directory with --state-dir"
        ),
        _ => Ok(()),
    }
}
