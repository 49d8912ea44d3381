//! R2R units: their secrets, IDs, permissions and functions.
//!
//! A row is never deleted, so an ID belongs to its serial for good, through revocation too.

use std::fs;
use std::path::PathBuf;

use rusqlite::Row;
use rusqlite::types::Type;

use super::{Registry, RegistryError};
use crate::r2r::login::Description;
use crate::r2r::node::storage::{Query, StorageRequest, StorageResult, Stored, UnitRecord};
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

impl Registry {
    /// Enrolls all the units, or none. A revoked serial comes back with its old ID.
    pub fn enroll_units(&mut self, units: &[UnitEnrollment]) -> Result<(), RegistryError> {
        let sql = "
            INSERT INTO r2r_units (serial, secret, permission, allow_plain) VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT DO UPDATE SET secret = ?2, permission = ?3, allow_plain = ?4
            WHERE secret IS NULL";
        self.revise(|| {
            for unit in units {
                let (serial, level) = (unit.serial.as_str(), unit.permission.as_str());
                if self.execute(sql, (serial, unit.secret.bytes(), level, unit.allow_plain))? == 0 {
                    return Err(RegistryError::UnitEnrolled(unit.serial));
                }
                self.replace_functions(unit.serial, &unit.functions)?;
            }
            let count = self.first("SELECT count(*) FROM r2r_units", [], |row| row.get(0))?;
            if count > Some(MAX_ENROLLED) { Err(RegistryError::TooManyUnits) } else { Ok(()) }
        })
    }

    /// Writes each unit's secret file and then enrolls them all. A failure leaves neither.
    pub fn enroll_units_to_files(
        &mut self,
        node: Id,
        units: &[UnitEnrollment],
        path_of: impl Fn(Serial) -> PathBuf,
    ) -> Result<(), RegistryError> {
        for &UnitEnrollment { serial, .. } in units {
            if self.unit(serial)?.is_some_and(|unit| unit.secret.is_some()) {
                return Err(RegistryError::UnitEnrolled(serial));
            }
        }
        // The files come first, so that the running hub is not locked out while they are written.
        let mut written = Vec::new();
        let files = units.iter().try_for_each(|UnitEnrollment { serial, secret, .. }| {
            let path = path_of(*serial);
            SecretFile { serial: *serial, node, secret: secret.clone() }.write_new(&path)?;
            written.push(path);
            Ok(())
        });
        files.and_then(|()| self.enroll_units(units)).inspect_err(|_| {
            written.iter().for_each(|path| drop(fs::remove_file(path)));
        })
    }

    /// Erases a unit's secret, and says whether it still had one.
    pub fn revoke_unit(&mut self, serial: Serial) -> Result<bool, RegistryError> {
        let unit = self.unit(serial)?.ok_or(RegistryError::UnitNotEnrolled(serial))?;
        let sql = "UPDATE r2r_units SET secret = NULL WHERE serial = ?";
        self.revise(|| self.execute(sql, [serial.as_str()]).map(drop))?;
        Ok(unit.secret.is_some())
    }

    /// Changes what an enrolled unit may do. If it is online, it has to log in again.
    pub fn permit_unit(
        &mut self,
        serial: Serial,
        permission: Permission,
        allow_plain: bool,
    ) -> Result<(), RegistryError> {
        let sql = "UPDATE r2r_units SET permission = ?, allow_plain = ? WHERE serial = ?";
        self.revise(|| {
            match self.execute(sql, (permission.as_str(), allow_plain, serial.as_str()))? {
                0 => Err(RegistryError::UnitNotEnrolled(serial)),
                _ => Ok(()),
            }
        })
    }

    /// Replaces the catalogue's functions for all these enrolled units, or for none.
    pub fn import_functions(
        &mut self,
        units: &[(Serial, Vec<Function>)],
    ) -> Result<(), RegistryError> {
        self.revise(|| {
            units.iter().try_for_each(|(serial, functions)| {
                self.unit(*serial)?.ok_or(RegistryError::UnitNotEnrolled(*serial))?;
                self.replace_functions(*serial, functions)
            })
        })
    }

    /// Every unit ever enrolled, by serial.
    pub fn units(&self) -> Result<Vec<UnitRecord>, RegistryError> {
        self.all(&format!("{SELECT_UNITS} ORDER BY serial"), record)
    }

    pub fn unit(&self, serial: Serial) -> Result<Option<UnitRecord>, RegistryError> {
        self.first(&format!("{SELECT_UNITS} WHERE serial = ?"), [serial.as_str()], record)
    }

    /// Moves whenever an operator changes a unit, but not with the node's own writes.
    pub fn units_revision(&self) -> Result<i64, RegistryError> {
        Ok(self.first("SELECT revision FROM r2r_node", [], |row| row.get(0))?.unwrap_or(0))
    }

    /// The ID that the node last ran with, for new secret files and offline listings.
    pub fn r2r_node(&self) -> Result<Id, RegistryError> {
        let sql = "SELECT coalesce(node_id, ?) FROM r2r_node";
        let read = |row: &Row| converted(0, Id::of_node(row.get(0)?));
        Ok(self.first(sql, [DEFAULT_NODE_NUMBER], read)?.expect("the migration adds the row"))
    }

    pub fn set_r2r_node(&mut self, node: Id) -> Result<(), RegistryError> {
        if self.r2r_node()? != node {
            self.execute("UPDATE r2r_node SET node_id = ?", [node.node_number()])?;
        }
        Ok(())
    }

    /// Serves one request of the node's control half.
    pub fn serve_r2r(&mut self, StorageRequest { id, query }: StorageRequest) -> StorageResult {
        let outcome = match query {
            Query::Units { unless } => self.units_revision().and_then(|revision| {
                let units = if unless == Some(revision) { Vec::new() } else { self.units()? };
                Ok(Stored::Units(revision, units))
            }),
            Query::Unit(serial) => self.unit(serial).map(Stored::Unit),
            Query::Register { serial, secret, description } => {
                self.register(serial, &secret, &description).map(Stored::Unit)
            }
            Query::RecordAlarm(alarm) => self.record_alarm(&alarm).map(|()| Stored::Recorded),
            Query::Alarms { serial, limit } => self.alarms(serial, limit).map(Stored::Alarms),
        };
        StorageResult { id, outcome: outcome.map_err(|error| error.to_string()) }
    }

    fn register(
        &self,
        serial: Serial,
        secret: &Secret,
        description: &Description,
    ) -> Result<Option<UnitRecord>, RegistryError> {
        let sql = "
            UPDATE r2r_units SET description = ?3, number = coalesce(number, nullif(
                (SELECT coalesce(max(number), 0) FROM r2r_units), ?4) + 1)
            WHERE serial = ?1 AND secret = ?2";
        let description = serde_json::to_string(description).expect("it is plain data");
        // A unit that comes back as it was needs no write, so it can log in on a full disk.
        let same =
            "SELECT 1 FROM r2r_units WHERE serial = ? AND description = ? AND number NOT NULL";
        if self.first(same, (serial.as_str(), &description), |_| Ok(()))?.is_none() {
            self.execute(sql, (serial.as_str(), secret.bytes(), description, MAX_UNIT_NUMBER))?;
        }
        self.unit(serial)
    }

    fn replace_functions(
        &self,
        serial: Serial,
        functions: &[Function],
    ) -> Result<(), RegistryError> {
        self.execute("DELETE FROM r2r_functions WHERE serial = ?", [serial.as_str()])?;
        let sql = "INSERT OR IGNORE INTO r2r_functions VALUES (?, ?)";
        functions
            .iter()
            .try_for_each(|name| self.execute(sql, [serial.as_str(), name.as_str()]).map(drop))
    }

    fn revise(
        &self,
        work: impl FnOnce() -> Result<(), RegistryError>,
    ) -> Result<(), RegistryError> {
        self.in_transaction(|| {
            work()?;
            self.execute("UPDATE r2r_node SET revision = revision + 1", []).map(drop)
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

pub(super) fn converted<T>(
    column: usize,
    value: Result<T, impl std::error::Error + Send + Sync + 'static>,
) -> rusqlite::Result<T> {
    value.map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}
