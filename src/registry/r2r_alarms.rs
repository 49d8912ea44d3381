//! The newest alarms of R2R units.

use rusqlite::Row;

use super::database::{Database, converted};
use super::error::Result;
use crate::r2r::Serial;
use crate::r2r::node::storage::Alarm;
use crate::r2r::profile::REMEMBER_FOR;

pub const MAX_ALARMS: u32 = 100_000;
/// Keeps a noisy unit to its own share.
pub const MAX_ALARMS_PER_UNIT: u32 = 1000;

pub struct AlarmTable<'a>(pub(super) &'a Database);

impl AlarmTable<'_> {
    /// Newest first.
    pub fn list(&self, serial: Option<Serial>, limit: u32) -> Result<Vec<Alarm>> {
        // A serial is only digits and letters.
        let filter = serial.map(|serial| format!("WHERE serial = '{serial}'")).unwrap_or_default();
        let select = "SELECT serial, unit_id, unix_micros, counter, text FROM r2r_alarms";
        self.0.all(&format!("{select} {filter} ORDER BY id DESC LIMIT {limit}"), alarm)
    }

    /// An alarm that is resent after the node restarted is recorded once. The `counter` column
    /// holds its fingerprint.
    pub(super) fn record(&self, alarm: &Alarm) -> Result<()> {
        let insert = "
            INSERT INTO r2r_alarms (serial, unit_id, unix_micros, counter, text)
            SELECT ?1, ?2, ?3, ?4, ?5 WHERE NOT EXISTS (
                SELECT 1 FROM r2r_alarms WHERE serial = ?1 AND counter = ?4 AND unix_micros > ?6)";
        let trim_unit = "
            DELETE FROM r2r_alarms WHERE serial = ?1 AND id <= (
                SELECT id FROM r2r_alarms WHERE serial = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)";
        let trim_all = "
            DELETE FROM r2r_alarms WHERE id <= (
                SELECT min(id) FROM r2r_alarms) AND (SELECT count(*) FROM r2r_alarms) > ?";
        let Alarm { serial, id, unix_micros, fingerprint, text } = alarm;
        let since = unix_micros.saturating_sub(REMEMBER_FOR.as_micros() as i64);
        self.0.in_transaction(|| {
            self.0.execute(insert, (serial.as_str(), id, unix_micros, fingerprint, text, since))?;
            self.0.execute(trim_unit, (serial.as_str(), MAX_ALARMS_PER_UNIT))?;
            self.0.execute(trim_all, [MAX_ALARMS]).map(drop)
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
