//! The newest alarms of R2R units.

use rusqlite::Row;

use super::r2r_units::converted;
use super::{Registry, RegistryError};
use crate::r2r::Serial;
use crate::r2r::node::storage::Alarm;
use crate::r2r::profile::REMEMBER_FOR;

pub const MAX_ALARMS: u32 = 100_000;
/// Keeps a noisy unit to its own share.
pub const MAX_ALARMS_PER_UNIT: u32 = 1000;

impl Registry {
    /// Newest first.
    pub fn alarms(&self, serial: Option<Serial>, limit: u32) -> Result<Vec<Alarm>, RegistryError> {
        // A serial is only digits and letters.
        let filter = serial.map(|serial| format!("WHERE serial = '{serial}'")).unwrap_or_default();
        let columns = "serial, unit_id, unix_micros, counter, text";
        self.all(
            &format!("SELECT {columns} FROM r2r_alarms {filter} ORDER BY id DESC LIMIT {limit}"),
            alarm,
        )
    }

    /// An alarm that is resent after the node restarted is recorded once. The `counter` column
    /// holds its fingerprint.
    pub(super) fn record_alarm(&self, alarm: &Alarm) -> Result<(), RegistryError> {
        let insert = "
            INSERT INTO r2r_alarms (serial, unit_id, unix_micros, counter, text)
            SELECT ?1, ?2, ?3, ?4, ?5 WHERE NOT EXISTS (
                SELECT 1 FROM r2r_alarms WHERE serial = ?1 AND counter = ?4 AND text = ?5
                    AND unix_micros > ?6)";
        let trim_unit = "
            DELETE FROM r2r_alarms WHERE serial = ?1 AND id <= (
                SELECT id FROM r2r_alarms WHERE serial = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        let trim_all = "
            DELETE FROM r2r_alarms WHERE id <= (
                SELECT min(id) FROM r2r_alarms) AND (SELECT count(*) FROM r2r_alarms) > ?";
        let Alarm { serial, id, unix_micros, fingerprint, text } = alarm;
        let since = unix_micros.saturating_sub(REMEMBER_FOR.as_micros() as i64);
        self.in_transaction(|| {
            self.execute(insert, (serial.as_str(), id, unix_micros, fingerprint, text, since))?;
            self.execute(trim_unit, (serial.as_str(), MAX_ALARMS_PER_UNIT))?;
            self.execute(trim_all, [MAX_ALARMS]).map(drop)
        })
    }
}

fn alarm(row: &Row) -> rusqlite::Result<Alarm> {
    Ok(Alarm {
        serial: converted(0, row.get::<_, String>(0)?.parse())?,
        id: row.get(1)?,
        unix_micros: row.get(2)?,
        fingerprint: row.get(3)?,
        text: row.get(4)?,
    })
}
