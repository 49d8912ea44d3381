//! What the control half asks of the registry. Each query gets one result, in order.

use serde::Serialize;
use serde_json::{Value, json};

use crate::r2r::login::Description;
use crate::r2r::{Function, Id, Permission, Secret, Serial};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitRecord {
    pub serial: Serial,
    /// `None` once revoked.
    pub secret: Option<Secret>,
    /// The unit's bits of its ID, from its first registration on.
    pub number: Option<u16>,
    pub permission: Permission,
    pub allow_plain: bool,
    /// As the unit last gave it.
    pub description: Description,
    /// As the operator gave them.
    pub catalogue: Vec<Function>,
}

impl UnitRecord {
    pub fn id(&self, node: Id) -> Option<Id> {
        self.number.map(|number| node.with_unit(number))
    }

    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        let declared = self.description.functions.iter();
        self.catalogue.iter().chain(declared.filter(|name| !self.catalogue.contains(name)))
    }

    /// An entry of the `units` listing, for a unit that is offline.
    pub fn to_json(&self, node: Id) -> Value {
        let Description { name, maker, model, software_version, .. } = &self.description;
        json!({
            "serial": self.serial,
            "id": self.id(node),
            "online": false,
            "revoked": self.secret.is_none(),
            "permission": self.permission,
            "allow_plain": self.allow_plain,
            "functions": self.functions().collect::<Vec<_>>(),
            "name": name,
            "maker": maker,
            "model": model,
            "software_version": software_version,
            "address": null,
            "transport": null,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Alarm {
    pub serial: Serial,
    pub id: u32,
    pub unix_micros: i64,
    /// Tells a resend of the message that raised it from another alarm.
    #[serde(skip)]
    pub fingerprint: Option<u32>,
    /// One printable line.
    pub text: String,
}

#[derive(Debug)]
pub enum Query {
    /// All of them, or none if no operator has changed one since they were last given.
    Units,
    Unit(Serial),
    /// Stores the description and gives the unit a number, unless its secret has changed or the
    /// node is full.
    Register {
        serial: Serial,
        secret: Secret,
        description: Description,
    },
    RecordAlarm(Alarm),
    /// Newest first.
    Alarms {
        serial: Option<Serial>,
        limit: u32,
    },
}

/// A write is on disk before its result exists.
pub type StorageResult = Result<Stored, String>;

/// The rows that a query gives.
#[derive(Debug, Default)]
pub struct Stored {
    pub units: Vec<UnitRecord>,
    pub alarms: Vec<Alarm>,
}
