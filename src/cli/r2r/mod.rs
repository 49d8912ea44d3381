//! `flowhub r2r`

mod enroll;
mod listings;
mod tags;
mod unit;
mod upgrade;

use std::path::PathBuf;
use std::time::Duration;

use super::Globals;
use crate::r2r::Serial;

/// For Operations that the node answers by itself.
const NODE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Let a unit in, or all those of a CSV file, and write their secret files
    Enroll(enroll::Enroll),
    /// Shut a unit out; its serial keeps its ID
    Revoke { serial: Serial },
    /// Change what an enrolled unit may do
    Permit(enroll::Permit),
    /// Replace enrolled units' functions with those of a CSV file
    Import {
        /// With the columns serial and functions
        #[arg(value_name = "FILE")]
        csv: PathBuf,
    },
    /// List the enrolled units
    Units(listings::Listing),
    /// Run a unit that serves a store of tags
    Unit(unit::Args),
    /// Read tags of a unit
    Get(tags::Get),
    /// Write a tag or a parameter of a unit
    Set(tags::Set),
    /// Delete tags of a unit
    Delete(tags::Delete),
    /// List the online units that have a function
    Find(listings::Find),
    /// List recorded alarms, newest first
    Alarms(listings::Alarms),
    /// Send units a software package, or its address
    Upgrade(upgrade::Args),
}

pub fn run(globals: &Globals, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Enroll(args) => args.run(globals),
        Command::Revoke { serial } => enroll::revoke(globals, serial),
        Command::Permit(args) => args.run(globals),
        Command::Import { csv } => enroll::import(globals, &csv),
        Command::Units(listing) => listings::units(globals, listing),
        Command::Unit(args) => args.run(),
        Command::Get(args) => args.run(globals),
        Command::Set(args) => args.run(globals),
        Command::Delete(args) => args.run(globals),
        Command::Find(args) => args.run(globals),
        Command::Alarms(args) => args.run(globals),
        Command::Upgrade(args) => args.run(globals),
    }
}
