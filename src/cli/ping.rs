//! `flowhub ping`

use std::time::Duration;

use anyhow::Context;

use super::connect::{HubWait, connect};
use super::{Globals, terminal};

pub fn run(globals: &Globals, hub_wait: &HubWait) -> anyhow::Result<()> {
    let client = connect(globals, hub_wait)?;
    let link = client.link().context("the hub closed the connection at once; see its log")?;
    let round_trip = Duration::from_micros(link.round_trip.as_micros() as u64);
    Ok(terminal::print(format_args!(
        "{} accepts {}; the handshake took {round_trip:?}",
        link.path.remote,
        client.name()
    ))?)
}
