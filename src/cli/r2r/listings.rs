//! `flowhub r2r units`, `find` and `alarms`

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use serde_json::{Value, json};

use super::NODE_TIMEOUT;
use crate::cli::connect::{HubWait, connect};
use crate::cli::{Globals, table, terminal};
use crate::r2r::node::storage::UnitRecord;
use crate::r2r::{Function, Serial};
use crate::registry::{Registry, StateDir};
use crate::{Client, Error, RefusalCode};

#[derive(clap::Args)]
pub struct Listing {
    /// Print one JSON list
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn units(globals: &Globals, listing: Listing) -> anyhow::Result<()> {
    let from_node = |client: &Client| {
        let (mut units, mut after) = (Vec::new(), Value::Null);
        loop {
            let mut page = client.call("/r2r/units", json!({ "after": after }), NODE_TIMEOUT)?;
            units.append(page["units"].as_array_mut().unwrap_or(&mut Vec::new()));
            after = page["next"].take();
            if after.is_null() {
                return Ok(units.into());
            }
        }
    };
    let units = listing.fetch(globals, from_node, |registry| {
        let node = registry.units().node()?;
        Ok(registry.units().list()?.iter().map(|unit| unit.to_json(node)).collect())
    })?;
    let titles = ["SERIAL", "ID", "STATE", "PERMISSION", "ADDRESS", "VERSION", "FUNCTIONS"];
    listing.print(&units, titles, |unit| {
        let state = match (unit["revoked"] == true, unit["online"] == true) {
            (true, _) => "revoked".into(),
            (_, true) => format!("online ({})", cell(&unit["transport"])),
            _ if unit["id"].is_null() => "enrolled".into(),
            _ => "offline".into(),
        };
        let keys = ["serial", "id", "permission", "address", "software_version", "functions"];
        let [serial, id, level, address, version, functions] = keys.map(|key| cell(&unit[key]));
        [serial, id, state, level, address, version, functions]
    })
}

#[derive(clap::Args)]
pub struct Find {
    /// Such as lift
    function: Function,

    #[command(flatten)]
    listing: Listing,
}

impl Find {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let client = connect(globals, &self.listing.hub_wait)?;
        let (query, mut gap) = (json!({ "function": self.function }), None);
        let found = list_all_nodes(&client, "/r2r/find", query, &mut gap)?;
        let row = |unit: &Value| ["id", "serial"].map(|key| cell(&unit[key]));
        self.listing.print(&found, ["ID", "SERIAL"], row)?;
        gap.map_or(Ok(()), Err)
    }
}

#[derive(clap::Args)]
pub struct Alarms {
    /// Only those of this ID or serial
    unit: Option<String>,

    /// How many, up to 1000
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,

    #[command(flatten)]
    listing: Listing,
}

impl Alarms {
    pub fn run(self, globals: &Globals) -> anyhow::Result<()> {
        let query = json!({ "unit": self.unit, "limit": self.limit });
        let mut gap = None;
        let from_node = |client: &Client| list_all_nodes(client, "/r2r/alarms", query, &mut gap);
        let alarms = self.listing.fetch(globals, from_node, |registry| {
            let serial = self.unit.as_ref().map(|name| serial_of(registry, name)).transpose()?;
            Ok(json!(registry.alarms().list(serial, self.limit)?))
        })?;
        self.listing.print(&alarms, ["TIME", "ID", "SERIAL", "ALARM"], |alarm| {
            let at = UNIX_EPOCH + Duration::from_micros(alarm["unix_micros"].as_u64().unwrap_or(0));
            let [id, serial, text] = ["id", "serial", "text"].map(|key| cell(&alarm[key]));
            [humantime::format_rfc3339_seconds(at).to_string(), id, serial, text]
        })?;
        gap.map_or(Ok(()), Err)
    }
}

/// What the hubs that answer have. If one does not, `gap` is the error to end with.
fn list_all_nodes(
    client: &Client,
    operation: &str,
    mut query: Value,
    gap: &mut Option<anyhow::Error>,
) -> Result<Value, Error> {
    match client.call(operation, query.clone(), NODE_TIMEOUT) {
        Err(Error::Refused(refusal)) if refusal.message.contains("\"partial\"") => {
            let cause = refusal.message.split(';').next().unwrap_or_default();
            *gap = Some(anyhow::anyhow!("{cause}"));
            query["partial"] = json!(true);
            client.call(operation, query, NODE_TIMEOUT)
        }
        outcome => outcome,
    }
}

impl Listing {
    /// Asks the node or, where it is certain that this machine's is not running, its registry.
    fn fetch(
        &self,
        globals: &Globals,
        from_node: impl FnOnce(&Client) -> Result<Value, Error>,
        from_registry: impl FnOnce(&Registry) -> anyhow::Result<Value>,
    ) -> anyhow::Result<Value> {
        let error = match connect(globals, &self.hub_wait).and_then(|c| Ok(from_node(&c)?)) {
            Ok(listing) => return Ok(listing),
            Err(error) => error,
        };
        let is_off = matches!(
            error.downcast_ref(),
            Some(Error::Refused(refusal)) if refusal.code == RefusalCode::NoSuchOperation
        );
        let is_local = globals.credential.is_none() && globals.hubs.is_empty();
        let state = is_local.then(|| StateDir::open_existing(globals.state_dir()).ok()).flatten();
        let state = state.filter(|state| is_off || state.lock().is_ok()).ok_or(error)?;
        terminal::note("the R2R node is not running, so this is read from its registry");
        from_registry(&state.registry()?)
    }

    fn print<const N: usize>(
        &self,
        list: &Value,
        titles: [&str; N],
        row: impl Fn(&Value) -> [String; N],
    ) -> anyhow::Result<()> {
        if self.json {
            return Ok(terminal::print_json(list)?);
        }
        Ok(table::print(titles, list.as_array().into_iter().flatten().map(row))?)
    }
}

fn cell(value: &Value) -> String {
    table::or_dash(match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => Some(items.iter().map(cell).collect::<Vec<_>>().join(",")),
        other => Some(other.to_string()),
    })
}

fn serial_of(registry: &Registry, name: &str) -> anyhow::Result<Serial> {
    let (node, serial, id) = (registry.units().node()?, name.parse().ok(), name.parse().ok());
    let is_named = |unit: &UnitRecord| {
        unit.number.is_some() && (Some(unit.serial) == serial || unit.id(node) == id)
    };
    let found = registry.units().list()?.into_iter().find(is_named).map(|unit| unit.serial);
    found.with_context(|| format!("no unit {name:?} has registered; see `flowhub r2r units`"))
}
