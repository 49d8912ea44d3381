//! Where results go, and the exit code.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use flowhub::cli::terminal;
use serde::Serialize;

use crate::report::html::Page;
use crate::report::{Document, Run};

/// Apart from 1 for a failure and 2 for a usage mistake.
const MISSED: u8 = 3;

#[derive(Clone, Debug, clap::Args)]
pub struct Output {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,

    /// Also write report.html, report.json and .hgrm files into this directory
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Output {
    /// Finds out before a long run whether its files could be written.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let Some(directory) = &self.out else { return Ok(()) };
        std::fs::create_dir_all(directory)
            .and_then(|()| tempfile::tempfile_in(directory).map(drop))
            .with_context(|| format!("cannot write to --out {}", directory.display()))
    }

    /// Writes one more file, if files are wanted.
    pub fn add_file(&self, name: &str, text: &str) -> anyhow::Result<()> {
        let Some(path) = self.out.as_ref().map(|it| it.join(name)) else { return Ok(()) };
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Prints and writes, and does each even if the other fails. `runs` get `.hgrm` files.
    pub fn deliver<T: Serialize>(
        &self,
        document: &Document<T>,
        lines: &[String],
        page: Page,
        runs: &[&Run],
    ) -> anyhow::Result<()> {
        let printed = match self.json {
            true => terminal::print_json(document),
            false => lines.iter().try_for_each(terminal::print),
        };
        if let Some(directory) = &self.out {
            self.add_file("report.json", &(serde_json::to_string_pretty(document)? + "\n"))?;
            self.add_file("report.html", &page.finish(document)?)?;
            runs.iter().try_for_each(|run| self.add_histograms(run))?;
            terminal::note(format_args!("wrote {}", directory.join("report.html").display()));
        }
        Ok(printed?)
    }

    fn add_histograms(&self, run: &Run) -> anyhow::Result<()> {
        let classes = run.classes.iter().map(|class| (class.name.clone(), &class.figures));
        let flows = (1..).zip(&run.flows);
        let flows = flows.map(|(number, flow)| (format!("{number}-{}", flow.name), &flow.figures));
        for (name, figures) in [("all".into(), &run.total)].into_iter().chain(classes).chain(flows)
        {
            let name = format!("{}-{name}", run.target);
            let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '-' };
            let name: String = name.chars().take(100).map(plain).collect();
            let loss = format!(
                "#[Lost    = {:12}, Expected       = {:12}]\n",
                figures.lost, figures.expected
            );
            self.add_file(&format!("{name}.hgrm"), &(figures.latency_us.hgrm() + &loss))?;
        }
        Ok(())
    }
}

pub fn verdict(missed: &[String]) -> ExitCode {
    missed.iter().for_each(|reason| terminal::note(format_args!("missed: {reason}")));
    if missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(MISSED) }
}
