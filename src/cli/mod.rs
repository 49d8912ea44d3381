//! The `flowhub` command: one file a subcommand.

mod enroll;
mod globals;
mod revoke;
pub mod terminal;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

pub use globals::Globals;

#[derive(Parser)]
#[command(name = "flowhub", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    /// Let a client in, and write its credential file
    Enroll(enroll::Args),
    /// Shut a client out
    Revoke(revoke::Args),
}

pub fn main() -> ExitCode {
    let Cli { command, globals } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_usage(&error),
    };
    let result = match command {
        Command::Enroll(args) => enroll::run(&globals, args),
        Command::Revoke(args) => revoke::run(&globals, args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if terminal::is_closed_stdout(&error) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Prints help as it is, and a mistake on one line like any other failure.
fn report_usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs: Vec<_> = text
        .split("\n\n")
        .filter(|paragraph| !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more"))
        .map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    terminal::note(format_args!("{}; see --help", paragraphs.join("; ")));
    ExitCode::from(2)
}
