//! R2R units: their secrets, IDs, permissions and functions.
//!
//! A row is never deleted, so an ID belongs to its serial for good, through revocation too.

use std::path::PathBuf;

use rusqlite::Row;

use super::database::{Database, converted};
use super::error::{RegistryError, Result};
use super::new_files::remove_on_failure;
use super::r2r_alarms::AlarmTable;
use crate::r2r::login::Description;
use crate::r2r::node::storage::{Query, Stored, UnitRecord};
use crate::r2r::profile::{DEFAULT_NODE_NUMBER, MAX_UNIT_NUMBER};
use crate::r2r::roster::MAX_ENROLLED;
use crate::r2r::{Function, Id, Permission, Secret, SecretFile, Serial};

#[derive(Clone, Debug)]
pub struct UnitEnrollment {
    pub serial: Serial,
    pub secret: Secret,
    pub permission: Permission,
    /// Whether it may send and receive plain messages off loopback.
    pub allow_plain: bool,
    pub functions: Vec<Function>,
}

impl UnitEnrollment {
    /// With a new secret, the default permission and no functions.
    pub fn new(serial: Serial) -> UnitEnrollment {
        UnitEnrollment {
            serial,
            secret: Secret::generate(),
            permission: Permission::default(),
            allow_plain: false,
            functions: Vec::new(),
        }
    }
}

const SELECT_UNITS: &str = "
    SELECT serial, secret, number, permission, allow_plain, description,
        (SELECT group_concat(function) FROM r2r_functions WHERE serial = r2r_units.serial)
    FROM r2r_units";

pub struct UnitTable<'a>(pub(super) &'a Database);

impl UnitTable<'_> {
    /// Enrolls all the units, or none. A revoked serial comes back with its old ID.
    pub fn enroll(&self, units: &[UnitEnrollment]) -> Result<()> {
        let sql = "
            INSERT INTO r2r_units (serial, secret, permission, allow_plain) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET secret = ?2, permission = ?3, allow_plain = ?4
            WHERE secret IS NULL";
        self.revise(|| {
            for unit in units {
                let (serial, level) = (unit.serial.as_str(), unit.permission.as_str());
                if self.0.execute(sql, (serial, unit.secret.bytes(), level, unit.allow_plain))? == 0
                {
                    return Err(RegistryError::UnitEnrolled(unit.serial));
                }
                self.replace_functions(unit.serial, &unit.functions)?;
            }
            let count = self.0.first("SELECT count(*) FROM r2r_units", [], |row| row.get(0))?;
            if count > Some(MAX_ENROLLED) { Err(RegistryError::TooManyUnits) } else { Ok(()) }
        })
    }

    /// Writes each unit's secret file and then enrolls them all. A failure leaves neither.
    pub fn enroll_to_files(
        &self,
        node: Id,
        units: &[UnitEnrollment],
        path_of: impl Fn(Serial) -> PathBuf,
    ) -> Result<()> {
        for &UnitEnrollment { serial, .. } in units {
            if self.get(serial)?.is_some_and(|unit| unit.secret.is_some()) {
                return Err(RegistryError::UnitEnrolled(serial));
            }
        }
        // The files come first, so that the running hub is not locked out while they are written.
        remove_on_failure(|made| {
            for &UnitEnrollment { serial, ref secret, .. } in units {
                let path = path_of(serial);
                SecretFile { serial, node, secret: secret.clone() }.write_new(&path)?;
                made.push(path);
            }
            self.enroll(units)
        })
    }

    /// Erases a unit's secret, and says whether it still had one.
    pub fn revoke(&self, serial: Serial) -> Result<bool> {
        let unit = self.get(serial)?.ok_or(RegistryError::UnitNotEnrolled(serial))?;
        let sql = "UPDATE r2r_units SET secret = NULL WHERE serial = ?";
        self.revise(|| self.0.execute(sql, [serial.as_str()]).map(drop))?;
        Ok(unit.secret.is_some())
    }

    /// Changes what an enrolled unit may do. If it is online, it has to log in again.
    pub fn permit(&self, serial: Serial, permission: Permission, allow_plain: bool) -> Result<()> {
        let sql = "UPDATE r2r_units SET permission = ?, allow_plain = ? WHERE serial = ?";
        self.revise(|| {
            match self.0.execute(sql, (permission.as_str(), allow_plain, serial.as_str()))? {
                0 => Err(RegistryError::UnitNotEnrolled(serial)),
                _ => Ok(()),
            }
        })
    }

    /// Replaces the catalogue's functions for all these enrolled units, or for none.
    pub fn import_functions(&self, units: &[(Serial, Vec<Function>)]) -> Result<()> {
        self.revise(|| {
            units.iter().try_for_each(|(serial, functions)| {
                self.get(*serial)?.ok_or(RegistryError::UnitNotEnrolled(*serial))?;
                self.replace_functions(*serial, functions)
            })
        })
    }

    /// Every unit ever enrolled, by serial.
    pub fn list(&self) -> Result<Vec<UnitRecord>> {
        self.0.all(&format!("{SELECT_UNITS} ORDER BY serial"), record)
    }

    pub fn get(&self, serial: Serial) -> Result<Option<UnitRecord>> {
        self.0.first(&format!("{SELECT_UNITS} WHERE serial = ?"), [serial.as_str()], record)
    }

    /// Moves whenever an operator changes a unit, but not with the node's own writes.
    pub fn revision(&self) -> Result<i64> {
        Ok(self.0.first("SELECT revision FROM r2r_node", [], |row| row.get(0))?.unwrap_or(0))
    }

    /// The ID that the node last ran with, for new secret files and offline listings.
    pub fn node(&self) -> Result<Id> {
        let sql = "SELECT coalesce(node_id, ?) FROM r2r_node";
        let read = |row: &Row| converted(0, Id::of_node(row.get(0)?));
        Ok(self.0.first(sql, [DEFAULT_NODE_NUMBER], read)?.expect("the migration adds the row"))
    }

    pub fn set_node(&self, node: Id) -> Result<()> {
        if self.node()? != node {
            self.0.execute("UPDATE r2r_node SET node_id = ?", [node.node_number()])?;
        }
        Ok(())
    }

    /// Serves one query of the node. `listed` is the revision at which it last got all the units.
    pub fn serve(&self, query: Query, listed: &mut Option<i64>) -> Result<Stored> {
        let mut stored = Stored::default();
        match query {
            Query::Units => {
                let revision = Some(self.revision()?);
                if revision != *listed {
                    (stored.units, *listed) = (self.list()?, revision);
                }
            }
            Query::Unit(serial) => stored.units.extend(self.get(serial)?),
            Query::Register { serial, secret, description } => {
                stored.units.extend(self.register(serial, &secret, &description)?);
            }
            Query::RecordAlarm(alarm) => AlarmTable(self.0).record(&alarm)?,
            Query::Alarms { serial, limit } => {
                stored.alarms = AlarmTable(self.0).list(serial, limit)?;
            }
        }
        Ok(stored)
    }

    /// For the first run of a restored registry. If that is another node of the federation, the
    /// backup's units stay with their own. Gives how many were left out.
    pub fn settle_restored(&self, is_another_node: bool) -> Result<usize> {
        if self.0.first("SELECT 1 FROM restored_units", [], |_| Ok(()))?.is_none() {
            return Ok(0);
        }
        self.0.in_transaction(|| {
            let mut left_out = 0;
            if is_another_node {
                let units = "FROM r2r_units WHERE secret IN restored_units";
                for table in ["r2r_alarms", "r2r_functions"] {
                    let sql =
                        format!("DELETE FROM {table} WHERE serial IN (SELECT serial {units})");
                    self.0.execute(&sql, [])?;
                }
                left_out = self.0.execute(&format!("DELETE {units}"), [])?;
            }
            self.0.execute("DELETE FROM restored_units", []).map(|_| left_out)
        })
    }

    /// Notes that the units here are a backup's.
    pub(super) fn mark_restored(&self) -> Result<()> {
        let units = "SELECT secret FROM r2r_units WHERE secret NOT NULL";
        self.0.execute(&format!("INSERT OR IGNORE INTO restored_units {units}"), []).map(drop)
    }

    fn register(
        &self,
        serial: Serial,
        secret: &Secret,
        description: &Description,
    ) -> Result<Option<UnitRecord>> {
        let sql = "
            UPDATE r2r_units SET description = ?3, number = coalesce(number, nullif(
                (SELECT coalesce(max(number), 0) FROM r2r_units), ?4) + 1)
            WHERE serial = ?1 AND secret = ?2";
        let description = serde_json::to_string(description).expect("it is plain data");
        // A unit that comes back as it was needs no write, so it can log in on a full disk.
        let same =
            "SELECT 1 FROM r2r_units WHERE serial = ? AND description = ? AND number NOT NULL";
        if self.0.first(same, (serial.as_str(), &description), |_| Ok(()))?.is_none() {
            self.0.execute(sql, (serial.as_str(), secret.bytes(), description, MAX_UNIT_NUMBER))?;
        }
        self.get(serial)
    }

    fn replace_functions(&self, serial: Serial, functions: &[Function]) -> Result<()> {
        self.0.execute("DELETE FROM r2r_functions WHERE serial = ?", [serial.as_str()])?;
        let sql = "INSERT OR IGNORE INTO r2r_functions VALUES (?, ?)";
        functions
            .iter()
            .try_for_each(|name| self.0.execute(sql, [serial.as_str(), name.as_str()]).map(drop))
    }

    fn revise(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.in_transaction(|| {
            work()?;
            self.0.execute("UPDATE r2r_node SET revision = revision + 1", []).map(drop)
        })
    }
}

fn record(row: &Row) -> rusqlite::Result<UnitRecord> {
    let text =
        |column| Ok::<_, rusqlite::Error>(row.get_ref(column)?.as_str_or_null()?.unwrap_or(""));
    let catalogue = text(6)?.split_terminator(',').map(|name| converted(6, name.parse()));
    Ok(UnitRecord {
        serial: converted(0, text(0)?.parse())?,
        secret: row.get::<_, Option<_>>(1)?.map(Secret::from_bytes),
        number: row.get(2)?,
        permission: converted(3, text(3)?.parse())?,
        allow_plain: row.get(4)?,
        description: converted(5, serde_json::from_str(text(5)?))?,
        catalogue: catalogue.collect::<Result<_, _>>()?,
    })
}
