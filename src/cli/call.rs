//! `flowhub call`

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::connect::{HubWait, connect};
use super::interrupt::on_stop_signal;
use super::{Globals, files, terminal};
use crate::wire::frame::MAX_MESSAGE_BYTES;
use crate::{Body, CallUpdate};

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
    let call = Arc::new(client.start_call(&args.operation, params, args.timeout)?);
    let (open_call, closer) = (Arc::downgrade(&call), client.clone());
    on_stop_signal(move |number| {
        // The main thread is kept from reporting the cancellation as an error.
        let _quiet = std::io::stderr().lock();
        open_call.upgrade().inspect(|call| call.cancel());
        _ = closer.close();
        std::process::exit(128 + number);
    })?;
    let outcome = loop {
        match call.next() {
            Ok(CallUpdate::Progress(progress)) => {
                terminal::note(format_args!("progress: {progress}"))
            }
            Ok(CallUpdate::Done(result)) => break Ok(result),
            Err(error) => break Err(error),
        }
    };
    _ = client.close();
    let bytes = match outcome? {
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
