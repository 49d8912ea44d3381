//! `flowhub config`

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::{Globals, spelling, terminal};
use crate::config::{ConfigFile, DEFAULT_TEXT};
use crate::engine::cpu;
use crate::registry::{RegistryError, StateDir};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a configuration file, without starting a hub
    Check {
        file: Option<PathBuf>,

        /// The same as FILE
        #[arg(long, env = "FLOWHUB_CONFIG", value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Say whether a client may do something, and what decides that
    Explain(super::explain::Args),
    /// Print a commented file with every setting at its default
    Default,
}

pub fn run(globals: &Globals, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Check { file, config } => {
            let path = file.or(config).context("name the file: flowhub config check FILE")?;
            let file = ConfigFile::load(&path)?;
            spelling::check_rules(&file, &enrolled(globals, &file))?;
            terminal::print(format_args!("{} is valid", path.display()))?;
            for obstacle in obstacles(&file)? {
                terminal::note(format_args!("but a hub would not start from it here: {obstacle}"));
            }
        }
        Command::Explain(args) => super::explain::run(globals, args)?,
        Command::Default => std::io::stdout().write_all(DEFAULT_TEXT.as_bytes())?,
    }
    Ok(())
}

/// A machine that has no hub has no one enrolled.
fn enrolled(globals: &Globals, file: &ConfigFile) -> Vec<String> {
    if file.rules().mentions().is_empty() {
        return Vec::new();
    }
    let names = match StateDir::open_existing(globals.state_dir()) {
        Err(RegistryError::NoState { .. }) => Ok(Vec::new()),
        state => state.map_err(Into::into).and_then(|state| spelling::enrolled(&state)),
    };
    names.unwrap_or_else(|error| {
        terminal::note(format_args!("the rules are not compared with enrolled names: {error:#}"));
        Vec::new()
    })
}

/// These fail no check, since the file may be meant for another machine.
fn obstacles(file: &ConfigFile) -> std::io::Result<Vec<String>> {
    let allowed = cpu::allowed()?;
    let mut cpus = file.cpus.iter().flat_map(|cpus| &cpus.0);
    let stray = cpus.find(|cpu| !allowed.contains(cpu));
    let stray = stray.map(|cpu| format!("cpus lists {cpu}, which this process may not use"));
    let paths = [
        ("http.token_file", &file.http.token_file),
        ("nats.credentials", &file.nats.credentials),
        ("nats.ca", &file.nats.ca),
        ("nats.certificate", &file.nats.certificate),
        ("nats.key", &file.nats.key),
    ];
    let unreadable = paths.into_iter().filter_map(|(key, path)| {
        let path = path.as_ref()?;
        File::open(path).err().map(|cause| format!("cannot read {key}, {path:?}: {cause}"))
    });
    Ok(stray.into_iter().chain(unreadable).collect())
}
