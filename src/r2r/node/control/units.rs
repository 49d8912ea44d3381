//! Which units are enrolled, and which of them are online.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::ops::Bound;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::r2r::login::Welcome;
use crate::r2r::node::channel::UnitRoute;
use crate::r2r::node::storage::UnitRecord;
use crate::r2r::{Function, Id, Serial};
use crate::time::Time;

const MAX_PAGE_BYTES: usize = 512 << 10;

pub struct Units {
    pub node: Id,
    records: BTreeMap<Serial, UnitRecord>,
    /// Every unit that has registered, by ID.
    serials: BTreeMap<Id, Serial>,
    online: HashMap<Id, Online>,
    /// The functions of the online units, so that a query scans nothing.
    providers: BTreeSet<(Function, Id)>,
}

pub struct Online {
    pub since: Time,
    pub login: u64,
    pub route: UnitRoute,
    pub remote: SocketAddr,
    pub welcome: Welcome,
}

/// An ID as a number or as text, or a serial.
#[derive(Deserialize)]
#[serde(untagged, expecting = "unit must be an ID or a serial")]
pub enum UnitName {
    Number(u32),
    Text(String),
}

impl Units {
    pub fn new(node: Id) -> Units {
        let (records, serials, online, providers) = Default::default();
        Units { node, records, serials, online, providers }
    }

    /// Gives the unit's ID if it is online, and its secret or rights have changed.
    pub fn update(&mut self, record: UnitRecord) -> Option<Id> {
        let rights = |unit: &UnitRecord| (unit.secret.clone(), unit.permission, unit.allow_plain);
        let (id, new_rights) = (record.id(self.node), rights(&record));
        let online = id.filter(|id| self.online.contains_key(id));
        online.inspect(|&unit| self.unindex(unit));
        self.serials.extend(id.map(|id| (id, record.serial)));
        let old = self.records.insert(record.serial, record)?;
        online.inspect(|&unit| self.index(unit)).filter(|_| rights(&old) != new_rights)
    }

    /// Gives the login that this one replaces.
    pub fn put_online(&mut self, unit: Id, online: Online) -> Option<Online> {
        self.index(unit);
        self.online.insert(unit, online)
    }

    pub fn take_offline(&mut self, unit: Id) -> Option<Online> {
        self.online.remove(&unit).inspect(|_| self.unindex(unit))
    }

    pub fn enrolled(&self, serial: Serial) -> Option<&UnitRecord> {
        self.records.get(&serial)
    }

    /// The record of a unit that is known to have registered.
    pub fn record(&self, unit: Id) -> &UnitRecord {
        &self.records[&self.serials[&unit]]
    }

    pub fn is_registered(&self, unit: Id) -> bool {
        self.serials.contains_key(&unit)
    }

    pub fn online(&self, unit: Id) -> Option<&Online> {
        self.online.get(&unit)
    }

    pub fn registered_count(&self) -> usize {
        self.serials.len()
    }

    pub fn online_count(&self) -> usize {
        self.online.len()
    }

    /// The highest unit number that has been given out, or 0.
    pub fn highest_number(&self) -> u16 {
        self.serials.keys().next_back().map_or(0, |unit| unit.unit_number())
    }

    /// The online units that have a function, in order of ID.
    pub fn find(&self, function: &Function) -> impl Iterator<Item = Id> {
        let from_first = self.providers.range((function.clone(), Id::UNREGISTERED)..);
        from_first.map_while(move |(found, unit)| (found == function).then_some(*unit))
    }

    pub fn resolve(&self, name: &UnitName) -> Result<Id, String> {
        let text = match name {
            UnitName::Number(number) => number.to_string(),
            UnitName::Text(text) => text.chars().take(64).collect(),
        };
        let unit = match text.parse() {
            Ok(serial) => self.enrolled(serial).and_then(|record| record.id(self.node)),
            Err(_) => text.parse().ok().filter(|&unit| self.is_registered(unit)),
        };
        unit.ok_or_else(|| format!("no unit {text:?} has registered; see `flowhub r2r units`"))
    }

    pub fn resolve_online(&self, name: &UnitName) -> Result<Id, String> {
        let unit = self.resolve(name)?;
        let offline = || format!("unit {unit} is offline; try again once it has logged in");
        self.online(unit).map(|_| unit).ok_or_else(offline)
    }

    /// One page of the `units` listing.
    pub fn page(&self, after: Option<Serial>) -> Value {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let (mut units, mut bytes) = (Vec::new(), 0);
        for (serial, record) in self.records.range((start, Bound::Unbounded)) {
            let mut unit = record.to_json(self.node);
            if let Some(online) = record.id(self.node).and_then(|id| self.online(id)) {
                unit["online"] = json!(true);
                unit["address"] = json!(online.remote);
                unit["transport"] = json!(if online.route.is_stream() { "tcp" } else { "udp" });
            }
            bytes += unit.to_string().len();
            units.push(unit);
            if bytes >= MAX_PAGE_BYTES {
                return json!({ "units": units, "next": serial });
            }
        }
        json!({ "units": units, "next": null })
    }

    fn index(&mut self, unit: Id) {
        let functions = self.records[&self.serials[&unit]].functions();
        self.providers.extend(functions.map(|function| (function.clone(), unit)));
    }

    fn unindex(&mut self, unit: Id) {
        for function in self.records[&self.serials[&unit]].functions() {
            self.providers.remove(&(function.clone(), unit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::r2r::node::channel::StreamId;
    use crate::r2r::{Permission, Secret};

    #[test]
    fn a_query_finds_the_present_functions_of_online_units() {
        let node = Id::of_node(1).unwrap();
        let (mut units, unit) = (Units::new(node), node.with_unit(1));
        let [lift, tow] = ["lift", "tow"].map(|name| name.parse::<Function>().unwrap());
        let found = |units: &Units| [&lift, &tow].map(|function| units.find(function).count());
        let record = UnitRecord {
            serial: "ACME000000000000000001".parse().unwrap(),
            secret: Some(Secret::generate()),
            number: Some(1),
            permission: Permission::Write,
            allow_plain: false,
            description: Default::default(),
            catalogue: vec![lift.clone()],
        };
        assert_eq!((units.update(record.clone()), found(&units)), (None, [0, 0]));

        let welcome = Welcome {
            id: unit,
            unix_micros: 0,
            permission: record.permission,
            plain_allowed: false,
            keepalive: Default::default(),
            run: [0; 8],
            nonce: [0; 16],
            key: [0; 52],
        };
        let (route, remote) = (UnitRoute::Stream(StreamId(0)), ([192, 0, 2, 1], 1).into());
        units.put_online(unit, Online { since: Time::default(), login: 1, route, remote, welcome });
        assert_eq!(found(&units), [1, 0]);
        let record = UnitRecord { catalogue: vec![tow.clone()], ..record };
        assert_eq!((units.update(record.clone()), found(&units)), (None, [0, 1]));
        assert_eq!(units.update(UnitRecord { secret: None, ..record }), Some(unit));
        units.take_offline(unit);
        assert_eq!(found(&units), [0, 0]);
    }
}
