//! `flowhub retire`

use std::time::Duration;

use serde_json::json;

use super::connect::{HubWait, connect};
use super::{Globals, terminal};
use crate::hub::operations::Operation;
use crate::server::federation::retire::{Report, Request};

/// Longer than the hub waits for the other hubs.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// The node id of a lost hub. Be sure that it is not running: `hold` no longer waits for it
    #[arg(value_name = "NODE", value_parser = clap::value_parser!(u16).range(1..=1023))]
    node_id: u16,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, Args { node_id, hub_wait }: Args) -> anyhow::Result<()> {
    let client = connect(globals, &hub_wait)?;
    let report = client.call(Operation::Retire.name(), json!(Request { node_id }), CALL_TIMEOUT)?;
    let Report { unreached_hubs } = serde_json::from_value(report)?;
    terminal::print(format_args!("retired hub {node_id}"))?;
    for hub in unreached_hubs {
        terminal::note(format_args!(
            "hub {hub} did not answer; repeat this if it comes back showing hub {node_id} as lost"
        ));
    }
    Ok(())
}
