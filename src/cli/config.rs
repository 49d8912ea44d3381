//! `flowhub config`

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::terminal;
use crate::config::{ConfigFile, DEFAULT_TEXT};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check a configuration file, without starting a hub
    Check {
        file: Option<PathBuf>,

        /// The same as FILE
        #[arg(long, env = "FLOWHUB_CONFIG", value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print a commented file with every setting at its default
    Default,
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Check { file, config } => {
            let path = file.or(config).context("name the file: flowhub config check FILE")?;
            ConfigFile::load(&path)?;
            terminal::print(format_args!("{} is valid", path.display()))?;
        }
        Command::Default => std::io::stdout().write_all(DEFAULT_TEXT.as_bytes())?,
    }
    Ok(())
}
