//! `flowhub r2r enroll`, `revoke`, `permit` and `import`, which work whether or not the hub runs.

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::cli::stopped::note_if_stopped;
use crate::cli::{Globals, files, terminal};
use crate::r2r::roster::{self, Row};
use crate::r2r::{Function, Id, Permission, Serial};
use crate::registry::{RegistryError, StateDir, UnitEnrollment};

#[derive(clap::Args)]
pub struct Enroll {
    /// 22 digits and letters
    #[arg(required_unless_present = "csv", conflicts_with = "csv", value_parser = parse_serial)]
    serial: Option<Serial>,

    /// Enroll every row of this file, which has the columns serial, functions and permission
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,

    /// The secret file to write; with --csv, the directory for each unit's SERIAL.toml
    #[arg(long, value_name = "PATH")]
    out: PathBuf,

    /// What the unit can do, such as lift,carry
    #[arg(long, alias = "function", value_name = "LIST", conflicts_with = "csv")]
    functions: Vec<String>,

    /// What it may do to other units: none, read, write, or full to delete as well
    #[arg(long, value_name = "LEVEL", default_value = "write")]
    permission: Permission,

    /// Let it send and receive unencrypted messages, which anyone on its network can forge
    #[arg(long)]
    allow_plain: bool,

    /// The node's number, for the secret file [default: the one that the hub last ran with, or 1]
    #[arg(long, env = "FLOWHUB_NODE_ID", value_name = "N")]
    node_id: Option<u16>,
}

impl Enroll {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let functions = Function::parse_list(&self.functions.join(","))?;
        let rows = match (self.serial, &self.csv) {
            (Some(serial), _) => vec![Row { serial, functions, permission: None }],
            (None, path) => read_roster(path.as_ref().expect("clap requires one of the two"))?,
        };
        let enrollment = |row: Row| UnitEnrollment {
            permission: row.permission.unwrap_or(self.permission),
            allow_plain: self.allow_plain,
            functions: row.functions,
            ..UnitEnrollment::new(row.serial)
        };
        let units: Vec<_> = rows.into_iter().map(enrollment).collect();
        let state = StateDir::open(globals.state_dir())?;
        let registry = state.registry()?;
        let node = self.node_id.map(Id::of_node).transpose()?.unwrap_or(registry.units().node()?);
        if self.csv.is_some() {
            files::make_private_directory(&self.out)?;
        }
        registry.units().enroll_to_files(node, &units, |serial| match self.csv {
            Some(_) => self.out.join(format!("{serial}.toml")),
            None => self.out.clone(),
        })?;
        let (who, out) = (named(units.iter().map(|unit| unit.serial)), self.out.display());
        terminal::print(format_args!("enrolled {who} in {out}, for node {}", node.node_number()))?;
        note_if_stopped(&state);
        Ok(())
    }
}

pub fn revoke(globals: &Globals, serial: Serial) -> anyhow::Result<()> {
    let state = StateDir::open_existing(globals.state_dir())?;
    terminal::print(match state.registry()?.units().revoke(serial)? {
        true => format!("revoked {serial}"),
        false => format!("{serial} was already revoked"),
    })?;
    note_if_stopped(&state);
    Ok(())
}

#[derive(clap::Args)]
pub struct Permit {
    serial: Serial,

    /// What it may do to other units: none, read, write, or full to delete as well
    #[arg(long, value_name = "LEVEL", required_unless_present = "allow_plain")]
    permission: Option<Permission>,

    /// Whether it may send and receive unencrypted messages
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    allow_plain: Option<bool>,
}

impl Permit {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let serial = self.serial;
        let registry = StateDir::open_existing(globals.state_dir())?.registry()?;
        let unit = registry.units().get(serial)?.filter(|unit| unit.secret.is_some());
        let unit = unit.ok_or(RegistryError::UnitNotEnrolled(serial))?;
        let permission = self.permission.unwrap_or(unit.permission);
        let allow_plain = self.allow_plain.unwrap_or(unit.allow_plain);
        registry.units().permit(serial, permission, allow_plain)?;
        let plain = if allow_plain { "may send plain messages" } else { "must encrypt" };
        let level = permission.as_str();
        Ok(terminal::print(format_args!("{serial} has the permission {level}, and {plain}"))?)
    }
}

pub fn import(globals: &Globals, csv: &Path) -> anyhow::Result<()> {
    let rows = read_roster(csv)?;
    if rows.iter().any(|row| row.permission.is_some()) {
        terminal::note("permissions are not imported; change them with `flowhub r2r permit`");
    }
    let units: Vec<_> = rows.into_iter().map(|row| (row.serial, row.functions)).collect();
    StateDir::open_existing(globals.state_dir())?.registry()?.units().import_functions(&units)?;
    let who = named(units.iter().map(|unit| unit.0));
    Ok(terminal::print(format_args!("imported the functions of {who}"))?)
}

fn read_roster(path: &Path) -> anyhow::Result<Vec<Row>> {
    let bytes = files::read(path, crate::spreadsheet::MAX_BYTES, "split it")?;
    roster::parse(&bytes).with_context(|| format!("cannot use {path:?}"))
}

fn parse_serial(text: &str) -> Result<Serial, String> {
    let hint = if text.contains(['.', '/']) { "; give a file with --csv" } else { "" };
    text.parse().map_err(|error| format!("{error}{hint}"))
}

fn named(mut serials: impl ExactSizeIterator<Item = Serial>) -> String {
    match (serials.len(), serials.next()) {
        (1, Some(serial)) => serial.to_string(),
        (count, _) => format!("{count} units"),
    }
}
