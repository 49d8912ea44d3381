//! The operator's commands, as JSON in and JSON out.

use std::ops::Bound;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::bridge::JsonField;
use super::services::Purpose;
use super::{Control, MAX_STORAGE_BACKLOG, Output, Storing};
use crate::r2r::node::channel::Link;
use crate::r2r::node::storage::{Query, UnitRecord};
use crate::r2r::profile::TagKind;
use crate::r2r::{Command, Field, Function, Id, Request, Serial, Tag, tag};
use crate::time::Time;

/// The names that [`Control::handle_operation`] takes.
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
const MAX_PAGE_BYTES: usize = 512 << 10;
pub const DEFAULT_LISTED_ALARMS: u32 = 100;
pub const MAX_LISTED_ALARMS: u32 = 1000;

/// The engine's name for one call, which comes back in [`Output::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId(pub u64);

/// An ID as a number or as text, or a serial.
#[derive(Deserialize)]
#[serde(untagged, expecting = "unit must be an ID or a serial")]
pub enum UnitName {
    Number(u32),
    Text(String),
}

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

impl Control {
    /// Starts an operation, for a caller whom the hub has authorised. One answer follows.
    pub fn handle_operation(&mut self, now: Time, id: OperationId, name: &str, arguments: Value) {
        let arguments = if arguments.is_null() { json!({}) } else { arguments };
        if let Some(answer) = self.operate(now, id, name, arguments).transpose() {
            self.outputs.push_back(Output::Answer(id, answer));
        }
    }

    /// Sends no more of an operation's request, since no one waits for it. Its answer still follows.
    pub fn abandon_operation(&mut self, id: OperationId) {
        let request = self.purposes.iter().find_map(|(&ticket, purpose)| match *purpose {
            Purpose::Operation(operation, unit, _) if operation == id => Some((unit, ticket)),
            _ => None,
        });
        if let Some((unit, ticket)) = request {
            self.requester.give_up(unit, ticket);
        }
    }

    /// The ID of the registered unit that an operation's `unit` names.
    pub fn unit_named(&self, name: Value) -> Option<Id> {
        self.registered_unit(&serde_json::from_value(name).ok()?).ok()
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
            "/r2r/units" => return Ok(self.start_listing(id, read(arguments)?)),
            "/r2r/find" => return Ok(Some(self.list_found(read(arguments)?))),
            "/r2r/upload" => return self.upload(now, read(arguments)?).map(Some),
            "/r2r/upgrade" => return self.start_rollout(now, read(arguments)?).map(Some),
            "/r2r/upgrade_status" => return self.rollout_status(read(arguments)?).map(Some),
            "/r2r/alarms" => return self.query_alarms(id, read(arguments)?).map(|()| None),
            "/r2r/get" | "/r2r/delete" => {
                let Tags { unit, tags } = read(arguments)?;
                let make = if name == "/r2r/get" { Request::retrieve } else { Request::delete };
                make(self.online_unit(&unit)?, &tags)
            }
            "/r2r/set" | "/r2r/configure" => {
                self.transfer(now, read(arguments)?, name == "/r2r/configure")?
            }
            _ => return Err(format!("no operation {name:?}; R2R has {}", OPERATIONS.join(", "))),
        };
        if request.fields.is_empty() {
            return Err("name at least one tag".into());
        }
        let open = self.purposes.values().filter(|p| matches!(p, Purpose::Operation(..))).count();
        if open >= MAX_OPEN_OPERATIONS {
            return Err(format!("{open} R2R operations are unanswered; let some finish first"));
        }
        let is_setting = |field: &&Field| {
            request.command != Command::Retrieve && field.tag.kind() == TagKind::Parameter
        };
        let settings = request.fields.iter().filter(is_setting).cloned().collect();
        let purpose = Purpose::Operation(id, request.receiver, settings);
        let asked = request.check_tags().and_then(|()| self.ask(now, request, purpose));
        asked.map(|_| None).map_err(|error| error.to_string())
    }

    pub(super) fn registered_unit(&self, name: &UnitName) -> Result<Id, String> {
        let text = match name {
            UnitName::Number(number) => number.to_string(),
            UnitName::Text(text) => text.chars().take(64).collect(),
        };
        let unit = match text.parse::<Serial>() {
            Ok(serial) => self.units.get(&serial).and_then(|record| self.id_of(record)),
            Err(_) => text.parse().ok().filter(|unit| self.serials.contains_key(unit)),
        };
        unit.ok_or_else(|| format!("no unit {text:?} has registered; see `flowhub r2r units`"))
    }

    pub(super) fn online_unit(&self, name: &UnitName) -> Result<Id, String> {
        let unit = self.registered_unit(name)?;
        if !self.online.contains_key(&unit) {
            return Err(format!("unit {unit} is offline; try again once it has logged in"));
        }
        Ok(unit)
    }

    fn transfer(&self, now: Time, settings: Settings, configures: bool) -> Result<Request, String> {
        let fields = settings.fields.into_iter().map(JsonField::into_field);
        let mut fields = fields.collect::<Result<Vec<Field>, _>>()?;
        if let Some(Field { tag, .. }) =
            fields.iter().find(|field| configures && field.tag.kind() != TagKind::Parameter)
        {
            return Err(format!("{tag} is not a parameter tag; use /r2r/set"));
        }
        fields.extend(settings.time.then(|| self.time_field(now)));
        // Only a time that comes first is kept right while it waits to be sent.
        if let Some(at) = fields.iter().position(|field| field.tag == tag::TIME) {
            fields[..=at].rotate_right(1);
        }
        Ok(Request::transfer(self.online_unit(&settings.unit)?, fields))
    }

    /// The first page waits for the registry, so that it shows an enrolment of a moment ago.
    fn start_listing(&mut self, id: OperationId, Page { after }: Page) -> Option<Value> {
        if after.is_some() || self.storing.len() >= MAX_STORAGE_BACKLOG {
            return Some(self.list_units(after));
        }
        self.store(Query::Units { unless: self.revision }, Storing::UnitListing(id));
        None
    }

    pub(super) fn list_units(&self, after: Option<Serial>) -> Value {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let (mut units, mut bytes) = (Vec::new(), 0);
        for (serial, record) in self.units.range((start, Bound::Unbounded)) {
            let unit = self.describe(record);
            bytes += unit.to_string().len();
            units.push(unit);
            if bytes >= MAX_PAGE_BYTES {
                return json!({ "units": units, "next": serial });
            }
        }
        json!({ "units": units, "next": null })
    }

    fn describe(&self, record: &UnitRecord) -> Value {
        let id = self.id_of(record);
        let online = id.and_then(|id| self.online.get(&id));
        let transport = |link| if matches!(link, Link::Stream(_)) { "tcp" } else { "udp" };
        let mut unit = record.to_json(id);
        unit["online"] = json!(online.is_some());
        unit["address"] = json!(online.map(|online| online.remote));
        unit["transport"] = json!(online.map(|online| transport(online.link)));
        unit
    }

    fn list_found(&self, Find { function }: Find) -> Value {
        self.find(&function).map(|id| json!({ "id": id, "serial": self.serials[&id] })).collect()
    }

    fn query_alarms(
        &mut self,
        id: OperationId,
        Alarms { unit, limit }: Alarms,
    ) -> Result<(), String> {
        let unit = unit.map(|name| self.registered_unit(&name)).transpose()?;
        let limit = limit.unwrap_or(DEFAULT_LISTED_ALARMS);
        if limit > MAX_LISTED_ALARMS {
            return Err(format!("limit is {limit}; ask for {MAX_LISTED_ALARMS} or fewer"));
        }
        if self.storing.len() >= MAX_STORAGE_BACKLOG {
            return Err("the registry is busy; try again".into());
        }
        let serial = unit.map(|unit| self.serials[&unit]);
        self.store(Query::Alarms { serial, limit }, Storing::AlarmListing(id));
        Ok(())
    }

    fn id_of(&self, record: &UnitRecord) -> Option<Id> {
        record.number.map(|number| self.node.with_unit(number))
    }
}

fn read<T: DeserializeOwned>(arguments: Value) -> Result<T, String> {
    serde_json::from_value(arguments).map_err(|error| format!("bad arguments: {error}"))
}
