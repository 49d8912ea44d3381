//! The `flowhub` command: one file a subcommand.

mod backup;
mod call;
mod cat;
mod choice;
mod clients;
mod completions;
mod config;
mod connect;
mod doctor;
mod enroll;
mod events;
mod explain;
pub mod files;
mod flows;
mod foxglove;
mod gaps;
mod globals;
mod hold;
mod identities;
mod info;
mod interrupt;
mod keys;
mod listing;
mod logging;
mod measure;
mod minimum;
mod moment;
mod payloads;
mod ping;
mod printer;
mod publish;
mod r2r;
mod record;
mod replay;
mod retire;
mod revoke;
mod roster;
mod serve;
mod spelling;
mod stats;
mod stopped;
mod stored;
mod subscribe;
mod supervisor;
mod table;
pub mod terminal;
mod terms;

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
    /// Run the hub
    Serve(serve::Args),
    /// Check a configuration file, explain what it allows, or print the default one
    #[command(subcommand)]
    Config(config::Command),
    /// Let a client in, and write its credential file
    Enroll(enroll::Args),
    /// List the enrolled identities
    Identities(identities::Args),
    /// Give a client a new key, and shut out its old one
    Rekey(enroll::RekeyArgs),
    /// On a client's machine: replace its key in its credential file, while it stays connected
    Rotate(connect::HubWait),
    /// On a client's machine: make a credential, and print the public key for `enroll`
    Keygen(keys::KeygenArgs),
    /// Change a client's scope or expiry, and leave it its key
    Limit(terms::LimitArgs),
    /// Shut a client out
    Revoke(revoke::Args),
    /// Stop all commands to some robots, until released (not a safety-rated stop)
    Hold(hold::HoldArgs),
    /// Let commands reach held robots again
    Release(hold::ReleaseArgs),
    /// Make a federation forget a hub that is gone for good
    Retire(retire::Args),
    /// Copy the state directory to one file, even while the hub runs
    Backup(backup::BackupArgs),
    /// Fill a state directory from a backup
    Restore(backup::RestoreArgs),
    /// Check that a hub answers and accepts the credential
    Ping(ping::Args),
    /// Publish messages on a flow
    Pub(publish::Args),
    /// Print the messages of the flows that match a pattern
    Sub(subscribe::Args),
    /// List and delete stored flows and named subscriptions
    #[command(subcommand)]
    Stored(stored::Command),
    /// Remove the latched values that departed publishers have left
    Unlatch(stored::PatternArgs),
    /// Write the flows that match some patterns to an MCAP file
    Record(record::Args),
    /// Publish the messages of a recording or a ROS 2 bag, with their original timing
    Replay(replay::Args),
    /// Summarise a recording: its length, its topics and what it lacks
    Info(info::Args),
    /// Print the messages of a recording
    Cat(cat::Args),
    /// Serve live flows to the Foxglove and Lichtblick viewers
    Foxglove(foxglove::Args),
    /// Compare this host's settings with what a busy hub needs; changes nothing
    Doctor(doctor::Args),
    /// Call an Operation and print its result
    Call(call::Args),
    /// List who is connected, and how each link is doing
    Clients(clients::Args),
    /// List the flows, with their subscribers, rates and drops
    Flows(flows::Args),
    /// Show what has happened: connections, stops, holds, calls, refusals and more
    Events(events::Args),
    /// Show what the hub has received, sent and dropped
    Stats(stats::Args),
    /// Enroll, run, list and command R2R units
    #[command(subcommand)]
    R2r(r2r::Command),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let Cli { command, globals } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return report_usage(&error),
    };
    let result = match command {
        Command::Serve(args) => serve::run(&globals, args),
        Command::Config(command) => config::run(&globals, command),
        Command::Enroll(args) => enroll::run(&globals, args),
        Command::Identities(args) => identities::run(&globals, args),
        Command::Rekey(args) => enroll::rekey(&globals, args),
        Command::Rotate(hub_wait) => keys::rotate(&globals, &hub_wait),
        Command::Keygen(args) => keys::keygen(&globals, args),
        Command::Limit(args) => terms::limit(&globals, args),
        Command::Revoke(args) => revoke::run(&globals, args),
        Command::Hold(args) => hold::hold(&globals, args),
        Command::Release(args) => hold::release(&globals, args),
        Command::Retire(args) => retire::run(&globals, args),
        Command::Backup(args) => backup::back_up(&globals, args),
        Command::Restore(args) => backup::restore(&globals, args),
        Command::Ping(args) => ping::run(&globals, args),
        Command::Pub(args) => publish::run(&globals, args),
        Command::Sub(args) => subscribe::run(&globals, args),
        Command::Stored(command) => stored::run(&globals, command),
        Command::Unlatch(args) => stored::unlatch(&globals, args),
        Command::Record(args) => record::run(&globals, args),
        Command::Replay(args) => replay::run(&globals, args),
        Command::Info(args) => info::run(args),
        Command::Cat(args) => cat::run(args),
        Command::Foxglove(args) => foxglove::run(&globals, args),
        Command::Doctor(args) => doctor::run(args),
        Command::Call(args) => call::run(&globals, args),
        Command::R2r(command) => r2r::run(&globals, command),
        Command::Clients(args) => clients::run(&globals, args),
        Command::Events(args) => events::run(&globals, args),
        Command::Flows(args) => flows::run(&globals, args),
        Command::Completions(args) => completions::run(args),
        Command::Stats(args) => stats::run(&globals, args),
    };
    terminal::exit_code(result.map(|()| ExitCode::SUCCESS))
}

/// For waiting on signals.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (1e-6..=1e9).contains(rate));
    rate.ok_or("give a number of messages a second, such as 50 or 0.5")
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
