//! `flowhub call`

use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use super::connect::{HubWait, connect};
use super::{Globals, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Such as /amr-7/mode/set
    operation: String,

    /// The parameters
    #[arg(value_name = "JSON", default_value = "{}", allow_negative_numbers = true)]
    params: String,

    /// The Operation does not start later than this, and no reply is awaited for longer
    #[arg(long, value_name = "D", default_value = "5s", value_parser = crate::units::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let params: Value = serde_json::from_str(&args.params)
        .context("the parameters must be JSON, such as '{\"mode\": \"stand\"}'")?;
    let result = connect(globals, &args.hub_wait)?.call(&args.operation, params, args.timeout)?;
    Ok(terminal::print_json(&result)?)
}
