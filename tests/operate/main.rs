//! What an operator does: configuring, reloading, enrolling, holding, backing up and deploying.
#![cfg(feature = "hub")]

mod config;
mod deploy;
mod events;
mod fairness;
mod fleet;
mod hold;
mod keys;
mod limits;
mod listings;
mod manual;
mod released;
mod reload;
mod rules;
mod scopes;
mod spelling;
mod stored;
mod watchdog;

use std::path::{Path, PathBuf};

use flowhub_test_support::process::{self, HubProcess, Outcome, Process};
use tempfile::TempDir;

/// A directory for a test's files, and a state directory within it.
struct Site(TempDir);

impl Site {
    fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name).to_str().unwrap().into()
    }

    fn command(&self, state: &Path, words: &str) -> std::process::Command {
        let mut command = process::flowhub(state, &words.split(' ').collect::<Vec<_>>());
        command.current_dir(self.0.path());
        command
    }

    fn run(&self, words: &str) -> Outcome {
        self.run_on(&self.path("state"), words)
    }

    fn run_on(&self, state: &Path, words: &str) -> Outcome {
        Process::start(self.command(state, words)).finish()
    }

    /// A hub whose settings are in `flowhub.toml`.
    fn hub(&self, settings: &str) -> HubProcess {
        HubProcess::start(&["--shards", "2", "--config", &self.write("flowhub.toml", settings)])
    }
}
