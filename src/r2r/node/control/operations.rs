//! The operator's commands, as JSON in and JSON out.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::NodeControl;
use super::bridge::{self, JsonField};
use super::outputs::{OperationId, Output};
use super::requests::Purpose;
use super::rollouts::Order;
use super::storage_queue::Storing;
use super::units::UnitName;
use crate::r2r::exchange::Outcome;
use crate::r2r::node::storage::Query;
use crate::r2r::profile::TagKind;
use crate::r2r::{Command, Field, Function, Id, Reading, Request, RequestError, Serial, Tag, tag};
use crate::time::Time;

/// The names that [`NodeControl::handle_operation`] takes.
pub const OPERATIONS: [&str; 10] = [
    "/r2r/alarms",
    "/r2r/configure",
    "/r2r/delete",
    "/r2r/find",
    "/r2r/get",
    "/r2r/set",
    "/r2r/units",
    "/r2r/upgrade",
    "/r2r/upgrade_status",
    "/r2r/upload",
];

/// Operators' requests to units that have not been answered.
const MAX_OPEN_OPERATIONS: usize = 256;
pub const DEFAULT_LISTED_ALARMS: u32 = 100;
pub const MAX_LISTED_ALARMS: u32 = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tags {
    unit: UnitName,
    tags: Vec<Tag>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    unit: UnitName,
    #[serde(default)]
    fields: Vec<JsonField>,
    #[serde(default)]
    time: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Find {
    function: Function,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Page {
    after: Option<Serial>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Alarms {
    unit: Option<UnitName>,
    limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Enquiry {
    unit: UnitName,
}

impl NodeControl {
    /// Starts an operation, for a caller whom the hub has authorised. One answer follows.
    pub fn handle_operation(&mut self, now: Time, id: OperationId, name: &str, arguments: Value) {
        let arguments = if arguments.is_null() { json!({}) } else { arguments };
        if let Some(answer) = self.operate(now, id, name, arguments).transpose() {
            self.outputs.push(Output::Answer(id, answer));
        }
    }

    /// Sends no more of an operation's request, since no one waits for it. Its answer still follows.
    pub fn abandon_operation(&mut self, id: OperationId) {
        self.requests.abandon(id);
    }

    /// The ID of the registered unit that an operation's `unit` names.
    pub fn unit_named(&self, name: Value) -> Option<Id> {
        self.units.resolve(&read(name).ok()?).ok()
    }

    /// `None` if the answer comes later.
    fn operate(
        &mut self,
        now: Time,
        id: OperationId,
        name: &str,
        arguments: Value,
    ) -> Result<Option<Value>, String> {
        let request = match name {
            "/r2r/units" => return Ok(self.list_units(id, read(arguments)?)),
            "/r2r/find" => return Ok(Some(self.list_found(read(arguments)?))),
            "/r2r/alarms" => return self.list_alarms(id, read(arguments)?).map(|()| None),
            "/r2r/upload" => return self.packages.upload(now, read(arguments)?).map(Some),
            "/r2r/upgrade" => return self.upgrade(now, read(arguments)?).map(Some),
            "/r2r/upgrade_status" => {
                let unit = self.units.resolve(&read::<Enquiry>(arguments)?.unit)?;
                return self.rollouts.status(unit, &self.requests).map(Some);
            }
            "/r2r/get" | "/r2r/delete" => {
                let Tags { unit, tags } = read(arguments)?;
                let make = if name == "/r2r/get" { Request::retrieve } else { Request::delete };
                make(self.units.resolve_online(&unit)?, &tags)
            }
            "/r2r/set" | "/r2r/configure" => {
                self.transfer(now, read(arguments)?, name == "/r2r/configure")?
            }
            _ => return Err(format!("no operation {name:?}; R2R has {}", OPERATIONS.join(", "))),
        };
        if request.fields.is_empty() {
            return Err("name at least one tag".into());
        }
        let open = self.requests.open_operations();
        if open >= MAX_OPEN_OPERATIONS {
            return Err(format!("{open} R2R operations are unanswered; let some finish first"));
        }
        let is_setting = |field: &&Field| {
            request.command != Command::Retrieve && field.tag.kind() == TagKind::Parameter
        };
        let settings = request.fields.iter().filter(is_setting).cloned().collect();
        let purpose = Purpose::Operation(id, settings);
        let asked = request.check_tags().and_then(|()| self.requests.ask(now, request, purpose));
        asked.map(|_| None).map_err(|error| error.to_string())
    }

    fn transfer(&self, now: Time, settings: Settings, configures: bool) -> Result<Request, String> {
        let fields = settings.fields.into_iter().map(JsonField::into_field);
        let mut fields = fields.collect::<Result<Vec<Field>, _>>()?;
        if let Some(Field { tag, .. }) =
            fields.iter().find(|field| configures && field.tag.kind() != TagKind::Parameter)
        {
            return Err(format!("{tag} is not a parameter tag; use /r2r/set"));
        }
        fields.extend(settings.time.then(|| Field::time(self.unix_micros(now))));
        // Only a time that comes first is kept right while it waits to be sent.
        if let Some(at) = fields.iter().position(|field| field.tag == tag::TIME) {
            fields[..=at].rotate_right(1);
        }
        Ok(Request::transfer(self.units.resolve_online(&settings.unit)?, fields))
    }

    fn upgrade(&mut self, now: Time, order: Order) -> Result<Value, String> {
        let unit = self.units.resolve_online(&order.unit)?;
        self.rollouts.start(now, unit, order, &mut self.packages, &mut self.requests)?;
        self.rollouts.status(unit, &self.requests)
    }

    /// The first page waits for the registry, so that it shows an enrolment of a moment ago.
    fn list_units(&mut self, id: OperationId, Page { after }: Page) -> Option<Value> {
        if after.is_some() || self.storage.is_full() {
            return Some(self.units.page(after));
        }
        self.storage.submit(Query::Units, Storing::UnitListing(id), &mut self.outputs);
        None
    }

    fn list_found(&self, Find { function }: Find) -> Value {
        let entry = |id| json!({ "id": id, "serial": self.units.record(id).serial });
        self.units.find(&function).map(entry).collect()
    }

    fn list_alarms(&mut self, id: OperationId, asked: Alarms) -> Result<(), String> {
        let unit = asked.unit.map(|name| self.units.resolve(&name)).transpose()?;
        let limit = asked.limit.unwrap_or(DEFAULT_LISTED_ALARMS);
        if limit > MAX_LISTED_ALARMS {
            return Err(format!("limit is {limit}; ask for {MAX_LISTED_ALARMS} or fewer"));
        }
        if self.storage.is_full() {
            return Err("the registry is busy; try again".into());
        }
        let query = Query::Alarms { serial: unit.map(|it| self.units.record(it).serial), limit };
        self.storage.submit(query, Storing::AlarmListing(id), &mut self.outputs);
        Ok(())
    }
}

/// A retrieve succeeds if any of its tags has a value, and marks those that have none.
pub fn answer(unit: Id, outcome: Outcome) -> Result<Value, String> {
    let failed = |error: RequestError| format!("unit {unit}: {error}");
    let readings = Reading::all(outcome.clone()).map_err(failed)?;
    if readings.iter().all(|reading| reading.value.is_none()) {
        outcome.map_err(failed)?;
    }
    let fields: Value = readings.iter().map(bridge::reading_to_json).collect();
    Ok(json!({ "id": unit, "fields": fields }))
}

fn read<T: DeserializeOwned>(arguments: Value) -> Result<T, String> {
    serde_json::from_value(arguments).map_err(|error| format!("bad arguments: {error}"))
}
