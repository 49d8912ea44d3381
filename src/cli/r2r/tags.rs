//! `flowhub r2r get`, `set` and `delete`

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use crate::cli::connect::{HubWait, connect};
use crate::cli::{Globals, files, terminal};
use crate::r2r::node::bridge::{self, JsonField};
use crate::r2r::profile::MAX_BRIDGED_BYTES;
use crate::r2r::{Field, Tag};

#[derive(clap::Args)]
struct Target {
    /// The unit's ID or serial
    unit: String,

    /// How long the node keeps trying
    #[arg(long, value_name = "D", default_value = "20s", value_parser = crate::units::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    hub_wait: HubWait,
}

impl Target {
    fn call(&self, globals: &Globals, operation: &str, mut params: Value) -> anyhow::Result<Value> {
        params["unit"] = json!(self.unit);
        Ok(connect(globals, &self.hub_wait)?.call(operation, params, self.timeout)?)
    }
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    target: Target,

    /// Such as 0x1001
    #[arg(required = true, value_name = "TAG")]
    tags: Vec<Tag>,

    /// Print one JSON list of fields
    #[arg(long, conflicts_with = "raw")]
    json: bool,

    /// Write the values' bytes as they are
    #[arg(long)]
    raw: bool,
}

impl Get {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let mut answer = self.target.call(globals, "/r2r/get", json!({ "tags": self.tags }))?;
        if self.json {
            terminal::print_json(&answer["fields"])?;
        }
        let mut missing = Vec::new();
        for field in serde_json::from_value::<Vec<Value>>(answer["fields"].take())? {
            if field["missing"] == true {
                missing.push(serde_json::from_value::<String>(field["tag"].clone())?);
            } else if !self.json {
                let field = serde_json::from_value::<JsonField>(field)?;
                let field = field.into_field().map_err(anyhow::Error::msg)?;
                match self.raw {
                    true => std::io::stdout().write_all(&field.value)?,
                    false => terminal::print(bridge::fields_to_text(&[field]))?,
                }
            }
        }
        std::io::stdout().flush()?;
        let unit = &answer["id"];
        anyhow::ensure!(missing.is_empty(), "unit {unit} has no value for {}", missing.join(", "));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Set {
    #[command(flatten)]
    target: Target,

    /// Such as 0x1001, or 0x0002 for the unit's name
    tag: Tag,

    /// The value, as text
    #[arg(
        required_unless_present = "file",
        conflicts_with = "file",
        allow_negative_numbers = true
    )]
    value: Option<String>,

    /// Take the value's bytes from this file
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

impl Set {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let value = match &self.file {
            Some(path) => files::read(path, MAX_BRIDGED_BYTES, "send it as an upgrade")?,
            None => self.value.context("give a value or --file")?.into_bytes(),
        };
        let fields = bridge::fields_to_json(&[Field::new(self.tag, value)]);
        self.target.call(globals, "/r2r/set", json!({ "fields": fields })).map(drop)
    }
}

#[derive(clap::Args)]
pub struct Delete {
    #[command(flatten)]
    target: Target,

    /// Such as 0x1001
    #[arg(required = true, value_name = "TAG")]
    tags: Vec<Tag>,
}

impl Delete {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        self.target.call(globals, "/r2r/delete", json!({ "tags": self.tags })).map(drop)
    }
}
