//! `flowhub-loadgen chart`

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;
use serde::Deserialize;

use crate::matrix::{Standing, show};

const MAX_FILE_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Reports of `compare matrix`. A row replaces one of its name in an earlier file
    #[arg(value_name = "REPORT.JSON", required = true)]
    files: Vec<PathBuf>,

    /// Print a Markdown table, and not the SVG
    #[arg(long)]
    markdown: bool,
}

#[derive(Deserialize)]
struct Report {
    rows: Vec<Standing>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut rows = Vec::<Standing>::new();
    for file in &args.files {
        let bytes = flowhub::cli::files::read(file, MAX_FILE_BYTES, "use fewer repeats")?;
        let report: Report = serde_json::from_slice(&bytes)
            .with_context(|| format!("{} is not the JSON of `compare matrix`", file.display()))?;
        for row in report.rows {
            match rows.iter_mut().find(|earlier| earlier.name == row.name) {
                Some(earlier) => *earlier = row,
                None => rows.push(row),
            }
        }
    }
    let svg =
        show::svg(&rows).context("no row has a peer's figure; install a peer and run again")?;
    let text = if args.markdown { show::markdown(&rows) } else { svg };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
