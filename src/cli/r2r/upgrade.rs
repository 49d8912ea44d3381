//! `flowhub r2r upgrade`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::NODE_TIMEOUT;
use crate::Client;
use crate::cli::connect::{HubWait, connect};
use crate::cli::{Globals, files, terminal};
use crate::r2r::profile::MAX_PACKAGE_BYTES;

/// In base64, this fits one Operation.
const PIECE_BYTES: usize = 512 << 10;
/// Polls are a tenth of the time so far apart, within these.
const LEAST_POLL_GAP: Duration = Duration::from_millis(5);
const MOST_POLL_GAP: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// IDs or serials, separated by commas
    #[arg(value_name = "UNIT[,UNIT]")]
    units: String,

    /// The package, of up to 64 MiB
    #[arg(required_unless_present = "address", conflicts_with = "address")]
    package: Option<PathBuf>,

    /// Send only this address, from which each unit fetches the package itself
    #[arg(long, value_name = "URL", requires = "sha256")]
    address: Option<String>,

    /// The checksum that the package must have
    #[arg(long, value_name = "HEX")]
    sha256: Option<String>,

    #[command(flatten)]
    hub_wait: HubWait,
}

#[derive(Deserialize)]
struct Status {
    id: u32,
    state: String,
    sha256: String,
    sent_bytes: u64,
    total_bytes: u64,
    error: Option<String>,
}

impl Args {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let mut units: Vec<_> = self.units.split(',').map(str::trim).collect();
        units.retain(|unit| !unit.is_empty());
        anyhow::ensure!(!units.is_empty(), "name a unit; `flowhub r2r units` lists them");
        let mut sha256 = self.sha256.as_deref().unwrap_or_default().trim().to_ascii_lowercase();
        let mut package = Vec::new();
        if let Some(path) = &self.package {
            package = files::read(path, MAX_PACKAGE_BYTES, "send its --address")?;
            anyhow::ensure!(!package.is_empty(), "{path:?} is empty");
            let found = hex::encode(digest(&SHA256, &package));
            anyhow::ensure!(
                self.sha256.is_none() || sha256 == found,
                "the SHA-256 of {path:?} is {found}, not {sha256}; nothing was sent"
            );
            sha256 = found;
        }
        let client = connect(globals, &self.hub_wait)?;
        upload(&client, &package, &sha256)?;

        let (mut under_way, mut failures) = (Vec::new(), Vec::new());
        for unit in &units {
            let order = json!({ "unit": unit, "sha256": sha256, "address": self.address });
            match ask(&client, "/r2r/upgrade", order) {
                Ok(status) => under_way.push(status),
                Err(error) => failures.push(error.to_string()),
            }
        }
        failures.extend(follow(&client, under_way, &sha256)?);
        if let ([failure], 1) = (&failures[..], units.len()) {
            anyhow::bail!("{failure}");
        }
        failures.iter().for_each(terminal::note);
        let (failed, all) = (failures.len(), units.len());
        anyhow::ensure!(failed == 0, "{failed} of {all} units were not upgraded");
        Ok(())
    }
}

/// Sends what the node does not have yet.
fn upload(client: &Client, package: &[u8], sha256: &str) -> anyhow::Result<()> {
    let (bar, mut offset) = (progress_bar("to the hub", package.len() as u64), 0);
    while let Some(piece) = package.get(offset..).and_then(|rest| rest.chunks(PIECE_BYTES).next()) {
        let piece = json!({
            "sha256": sha256,
            "total_bytes": package.len(),
            "offset": offset,
            "data_base64": STANDARD.encode(piece),
        });
        let answer = client.call("/r2r/upload", piece, NODE_TIMEOUT)?;
        offset = serde_json::from_value(answer["received_bytes"].clone())?;
        bar.set_position(offset as u64);
    }
    Ok(())
}

/// Waits for each upgrade to end, and gives the failures.
fn follow(
    client: &Client,
    mut under_way: Vec<Status>,
    sha256: &str,
) -> anyhow::Result<Vec<String>> {
    let total_bytes = under_way.iter().map(|status| status.total_bytes).sum();
    let (bar, mut failures) = (progress_bar("to units", total_bytes), Vec::new());
    let started = Instant::now();
    while !under_way.is_empty() {
        std::thread::sleep((started.elapsed() / 10).clamp(LEAST_POLL_GAP, MOST_POLL_GAP));
        for Status { id, .. } in std::mem::take(&mut under_way) {
            let status = ask(client, "/r2r/upgrade_status", json!({ "unit": id }))
                .context("lost track of the upgrade, which may still be under way")?;
            if status.sha256 != sha256 {
                failures.push(format!("unit {id} has since been sent another package"));
            } else if let Some(error) = status.error {
                failures.push(format!("unit {id}: {error}"));
            } else if status.state == "done" {
                bar.suspend(|| terminal::print(format_args!("upgraded {id} to sha256 {sha256}")))?;
            } else {
                under_way.push(status);
            }
        }
        let unsent = under_way.iter().map(|status| status.total_bytes - status.sent_bytes);
        bar.set_position(total_bytes.saturating_sub(unsent.sum()));
        if under_way.iter().all(|status| status.state == "installing") {
            bar.set_message("installing");
        }
    }
    Ok(failures)
}

fn ask(client: &Client, operation: &str, params: Value) -> anyhow::Result<Status> {
    Ok(serde_json::from_value(client.call(operation, params, NODE_TIMEOUT)?)?)
}

/// Drawn on stderr, if that is a terminal.
fn progress_bar(stage: &'static str, total_bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:10} {wide_bar} {bytes}/{total_bytes} {eta}");
    ProgressBar::new(total_bytes)
        .with_style(style.expect("the template is valid"))
        .with_message(stage)
        .with_finish(ProgressFinish::AndClear)
}
