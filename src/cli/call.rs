//! `flowhub call`

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use super::connect::{HubWait, connect};
use super::{Globals, files, terminal};
use crate::Body;
use crate::wire::frame::MAX_MESSAGE_BYTES;

#[derive(clap::Args)]
pub struct Args {
    /// Such as /amr-7/mode/set
    operation: String,

    /// The parameters
    #[arg(value_name = "JSON", default_value = "{}", allow_negative_numbers = true)]
    params: String,

    /// Send this file as the parameters, as bytes; - is stdin
    #[arg(long, value_name = "PATH", conflicts_with = "params")]
    file: Option<PathBuf>,

    /// Send the JSON in this file as the parameters; - is stdin
    #[arg(long, value_name = "PATH", conflicts_with_all = ["params", "file"])]
    json_file: Option<PathBuf>,

    /// Write the result as it is, even to a terminal: bytes unchanged, and JSON on one line
    #[arg(long)]
    raw: bool,

    /// The Operation does not start later than this, and no reply is awaited for longer
    #[arg(long, value_name = "D", default_value = "5s", value_parser = crate::units::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let params = match (&args.file, &args.json_file) {
        (Some(path), _) => read(path)?.into(),
        (_, Some(path)) => parse(&read(path)?)?,
        _ => parse(args.params.as_bytes())?,
    };
    let client = connect(globals, &args.hub_wait)?;
    let bytes = match client.call_with(&args.operation, params, args.timeout)? {
        Body::Json(result) if !args.raw => return Ok(terminal::print_json(&result)?),
        Body::Json(result) => result.to_string().into(),
        Body::Bytes(bytes) => bytes,
    };
    let mut stdout = std::io::stdout().lock();
    if stdout.is_terminal() && !args.raw {
        let size = bytes.len();
        terminal::note(format_args!("the result is {size} bytes; redirect it, or pass --raw"));
        return Ok(());
    }
    Ok(stdout.write_all(&bytes).and_then(|()| stdout.flush())?)
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    files::read(path, MAX_MESSAGE_BYTES, "send it in several calls")
}

fn parse(json: &[u8]) -> anyhow::Result<Body> {
    let hint = "the parameters must be JSON, such as '{\"mode\": \"stand\"}'";
    serde_json::from_slice(json).map(Body::Json).context(hint)
}
