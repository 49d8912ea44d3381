//! The history of events, in a file of its own so that its writes never hold up a handshake.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::database::converted;
use super::error::{RegistryError, Result};
use super::history_shares::{Pool, divide};
use super::state_dir::StateDir;
use crate::hub::history::{HUB, Kind, Record, Timestamp};
use crate::hub::{IdentityPattern, Viewer};
use crate::identity::Role;

const FILE: &str = "events.db";
const MAX_EVENTS: u64 = 250_000;
const MAX_AGE_MICROS: i64 = 30 * 24 * 3600 * 1_000_000;
const TRIM_INTERVAL_MICROS: u64 = 60 * 1_000_000;
const MAX_SIGHTINGS: u64 = 100_000;
/// How many events one read may look at.
const SCANNED_EVENTS: usize = 4096;

/// An id is the time of writing in Unix microseconds, made to rise.
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_size_limit = 8388608;
    CREATE TABLE IF NOT EXISTS events (
        id INTEGER PRIMARY KEY,
        kind TEXT NOT NULL,
        client TEXT NOT NULL,
        owner TEXT NOT NULL,
        json TEXT NOT NULL
    ) STRICT;
    CREATE INDEX IF NOT EXISTS events_by_client ON events (client);
    CREATE INDEX IF NOT EXISTS events_by_owner ON events (owner);
    CREATE TABLE IF NOT EXISTS sightings (
        robot TEXT PRIMARY KEY,
        unix_micros INTEGER NOT NULL,
        is_present INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID;";

/// The hub's own row among the sightings says when it last ran, which is when it last saw the robots
/// that were present.
const SIGHT: &str = "INSERT INTO sightings VALUES (?1, ?2, ?3)
                     ON CONFLICT DO UPDATE SET unix_micros = max(unix_micros, ?2), is_present = ?3";

pub struct HistoryFile {
    connection: Connection,
    state: StateDir,
    path: PathBuf,
    last_id: i64,
    count: u64,
    trimmed: Timestamp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// Its own events, those that it has brought about, and the holds and restarts that it has met.
    pub robot: Option<String>,
    pub kinds: Vec<Kind>,
    pub since: Option<Timestamp>,
    /// The `next` of the page before.
    pub after: Option<i64>,
    pub newest_first: bool,
}

/// What one read has found, with the id of each.
pub struct Found {
    pub events: Vec<(i64, Record)>,
    /// Where to go on, unless it has looked at all.
    pub rest: Option<i64>,
}

impl HistoryFile {
    /// A damaged file is set aside, since no hub should stay down for its history.
    pub fn open(state: &StateDir) -> Result<HistoryFile> {
        let path = state.path().join(FILE);
        match HistoryFile::connect(state) {
            Err(RegistryError::LostRegistry { .. }) => {
                let aside = path.with_extension("damaged");
                tracing::error!(
                    "the history of events is damaged, and has been moved to {aside:?}"
                );
                std::fs::rename(&path, aside).map_err(RegistryError::io(&path))?;
                HistoryFile::connect(state)
            }
            opened => opened,
        }
    }

    /// Only a hub makes it, so this tells whether one has run here.
    pub fn exists(state: &StateDir) -> bool {
        state.path().join(FILE).exists()
    }

    fn connect(state: &StateDir) -> Result<HistoryFile> {
        let path = state.path().join(FILE);
        state.ensure_file(FILE)?;
        let open = || {
            let connection = Connection::open(&path)?;
            connection.execute_batch(SCHEMA)?;
            let sizes = "SELECT coalesce(max(id), 0), count(*) FROM events";
            let (last_id, count) = connection.query_row(sizes, [], |row| row.try_into())?;
            Ok(HistoryFile {
                connection,
                state: state.clone(),
                path: path.clone(),
                last_id,
                count,
                trimmed: Timestamp(0),
            })
        };
        open().map_err(RegistryError::database(&path))
    }

    /// For a hub that is starting. Gives when the last one is known to have run.
    pub fn end_last_run(&self) -> Result<Timestamp> {
        let last = "SELECT coalesce(max(unix_micros), 0) FROM sightings WHERE robot = ?";
        let end = "UPDATE sightings SET unix_micros = max(unix_micros, ?), is_present = 0 WHERE is_present";
        let last = self.connection.query_row(last, [HUB], |row| row.get(0));
        last.and_then(|last| self.connection.execute(end, [last]).map(|_| Timestamp(last)))
            .map_err(RegistryError::database(&self.path))
    }

    /// Writes all or none.
    pub fn append(&mut self, now: Timestamp, events: &[Record]) -> Result<()> {
        let mut id = self.last_id.max(now.0 - 1);
        let mut write = || {
            let transaction = self.connection.transaction()?;
            let mut insert =
                transaction.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?)")?;
            let mut sight = transaction.prepare_cached(SIGHT)?;
            for event in events {
                id += 1;
                let json = serde_json::to_string(event).expect("its keys are strings");
                insert.execute(params![
                    id,
                    event.kind.to_string(),
                    &*event.client,
                    &**event.owner(),
                    json
                ])?;
                if event.role == Some(Role::Robot) {
                    let is_present = matches!(event.kind, Kind::Connected | Kind::Recovered);
                    // One that is given up for its silence was last heard when it became degraded.
                    let time =
                        if event.reason.as_deref() == Some("silence") { 0 } else { event.time.0 };
                    sight.execute(params![&*event.client, time, is_present])?;
                }
            }
            sight.execute(params![HUB, now.0, false])?;
            drop((insert, sight));
            transaction.commit()
        };
        write().map_err(RegistryError::database(&self.path))?;
        (self.last_id, self.count) = (id, self.count + events.len() as u64);
        if self.count > MAX_EVENTS || now.0.abs_diff(self.trimmed.0) >= TRIM_INTERVAL_MICROS {
            // The events are written, so a failure here must not have them written again.
            _ = self.trim(now, MAX_EVENTS, MAX_SIGHTINGS);
        }
        Ok(())
    }

    /// Past `limit`, the clients with the most events lose their oldest, until a tenth is free.
    fn trim(&mut self, now: Timestamp, limit: u64, most_sightings: u64) -> rusqlite::Result<()> {
        // If the registry cannot be read, each name counts by itself.
        let enrolled = LazyCell::new(|| {
            let entries = self.state.registry().and_then(|it| it.list()).unwrap_or_default();
            HashSet::from_iter(entries.into_iter().map(|entry| entry.enrollment.name))
        });
        let (transaction, oldest) = (self.connection.transaction()?, now.0 - MAX_AGE_MICROS);
        let mut count =
            self.count - transaction.execute("DELETE FROM events WHERE id < ?", [oldest])? as u64;
        if count > limit {
            let mut owners =
                transaction.prepare("SELECT owner, count(*) FROM events GROUP BY owner")?;
            let owners = owners.query_map([], |row| row.try_into())?;
            let owners = owners.collect::<rusqlite::Result<_>>()?;
            for Pool { owners, share, room } in divide(owners, &enrolled, limit / 10 * 9) {
                let cut = "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE owner = ? ORDER BY id LIMIT ?)";
                for (owner, own) in owners.iter().filter(|owner| owner.1 > share) {
                    count -= transaction
                        .prepare_cached(cut)?
                        .execute(params![owner, own - share])? as u64;
                }
                let kept: u64 = owners.iter().map(|owner| owner.1.min(share)).sum();
                if kept > room {
                    let names =
                        serde_json::json!(Vec::from_iter(owners.iter().map(|owner| &owner.0)));
                    let cut = "DELETE FROM events WHERE id IN (SELECT id FROM events
                               WHERE owner IN (SELECT value FROM json_each(?)) ORDER BY id LIMIT ?)";
                    count -=
                        transaction.execute(cut, params![names.to_string(), kept - room])? as u64;
                }
            }
        }
        let sightings: u64 =
            transaction.query_row("SELECT count(*) FROM sightings", [], |row| row.get(0))?;
        if sightings > most_sightings {
            // The names of patterns go first, since there can be any number of them.
            let names =
                serde_json::json!(Vec::from_iter(enrolled.iter().map(|it| &**it).chain([HUB])));
            let forget = "DELETE FROM sightings WHERE robot IN (SELECT robot FROM sightings
                          ORDER BY robot IN (SELECT value FROM json_each(?)), unix_micros LIMIT ?)";
            transaction.execute(forget, params![names.to_string(), sightings - most_sightings])?;
        }
        transaction.commit()?;
        (self.count, self.trimmed) = (count, now);
        Ok(())
    }

    /// Looks at a bounded number of events, and stops once it has `limit` for this viewer.
    pub fn read(&self, query: &Query, viewer: &Viewer, limit: usize) -> Result<Found> {
        let Query { robot, kinds, since, after, newest_first } = query;
        let since = since.unwrap_or_default();
        let (low, high, order) = match newest_first {
            true => (since.0 - 1, after.unwrap_or(i64::MAX), "DESC"),
            false => (after.unwrap_or(0).max(since.0 - 1), i64::MAX, "ASC"),
        };
        let of_robot = match robot {
            Some(_) => "AND id IN (
                SELECT id FROM events WHERE client IN (SELECT value FROM json_each(?3)) AND id > ?1 AND id < ?2
                UNION ALL SELECT id FROM events WHERE owner = ?3 ->> 0 AND id > ?1 AND id < ?2)",
            None => "AND ?3 NOT NULL",
        };
        let sql = format!(
            "SELECT id, json FROM events WHERE id > ?1 AND id < ?2 {of_robot}
             AND (?4 = '[]' OR kind IN (SELECT value FROM json_each(?4))) ORDER BY id {order}"
        );
        let names =
            robot.iter().flat_map(|it| IdentityPattern::all_matching(it).chain([HUB.into()]));
        let [names, kinds] = [serde_json::json!(Vec::from_iter(names)), serde_json::json!(kinds)]
            .map(|it| it.to_string());
        let read = || {
            let mut statement = self.connection.prepare_cached(&sql)?;
            let mut rows = statement.query(params![low, high, names, kinds])?;
            let mut found = Found { events: Vec::new(), rest: None };
            for _ in 0..SCANNED_EVENTS {
                let Some(row) = rows.next()? else { return Ok(Found { rest: None, ..found }) };
                let id = *found.rest.insert(row.get(0)?);
                let event: Record = converted(1, serde_json::from_str(row.get_ref(1)?.as_str()?))?;
                let event =
                    event.seen_by(viewer).filter(|event| event.time.0 >= since.0 / 1000 * 1000);
                // A name that has just been hidden must not be what has found it.
                let is_about = |event: &Record, robot: &String| {
                    [event.owner(), &event.client].iter().any(|it| ***it == **robot)
                        || matches!(event.kind, Kind::Hold | Kind::Release)
                            && event.client.ends_with('*')
                            && robot.starts_with(event.client.trim_end_matches('*'))
                        || &*event.client == HUB
                };
                found.events.extend(
                    event
                        .filter(|it| robot.iter().all(|robot| is_about(it, robot)))
                        .map(|it| (id, it)),
                );
                if found.events.len() == limit {
                    break;
                }
            }
            Ok(found)
        };
        read().map_err(RegistryError::database(&self.path))
    }

    /// When each robot was last heard.
    pub fn sightings(&self) -> Result<HashMap<Arc<str>, Timestamp>> {
        let sql = "SELECT robot, unix_micros FROM sightings WHERE unix_micros > 0 AND robot != ?";
        let read =
            |row: &rusqlite::Row| Ok((row.get_ref(0)?.as_str()?.into(), Timestamp(row.get(1)?)));
        (self.connection.prepare_cached(sql))
            .and_then(|mut statement| statement.query_map([HUB], read)?.collect())
            .map_err(RegistryError::database(&self.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clients(file: &HistoryFile) -> Vec<String> {
        let found = file.read(&Query::default(), &Viewer::default(), 1000).unwrap();
        found.events.into_iter().map(|(_, event)| event.client.to_string()).collect()
    }

    #[test]
    fn a_full_history_takes_from_whoever_has_most_and_an_old_event_goes() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = HistoryFile::open(&StateDir::open(directory.path()).unwrap()).unwrap();
        let events = |client: &str, count| vec![Record::new(Kind::Stop, client); count];
        file.append(Timestamp(1000), &events("quiet", 30)).unwrap();
        file.append(Timestamp(5000), &events("noisy", 500)).unwrap();
        file.trim(Timestamp(6000), 100, 100).unwrap();
        assert_eq!(clients(&file), [vec!["quiet"; 30], vec!["noisy"; 60]].concat());

        let crowd = Vec::from_iter((0..200).map(|it| Record::new(Kind::Stop, format!("r{it}"))));
        file.append(Timestamp(9000), &crowd).unwrap();
        file.trim(Timestamp(9000), 100, 100).unwrap();
        assert_eq!((clients(&file).len(), file.count), (90, 90));
        file.append(Timestamp(2 * MAX_AGE_MICROS), &events("busy", 1)).unwrap();
        assert_eq!(clients(&file), ["busy"]);
        file.append(Timestamp(4 * MAX_AGE_MICROS), &[]).unwrap();
        assert!(clients(&file).is_empty());
    }

    #[test]
    fn the_names_of_one_pattern_push_out_only_each_other() {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir::open(directory.path()).unwrap();
        ["amr", "tug-*"].iter().for_each(|name| _ = state.enroll(name, Role::Robot).unwrap());
        let mut file = HistoryFile::open(&state).unwrap();
        let seen = |name: String, time| {
            Record { role: Some(Role::Robot), ..Record::new(Kind::Connected, name) }
                .dated(Timestamp(time))
        };
        file.append(Timestamp(1000), &vec![seen("amr".into(), 1000); 30]).unwrap();
        let crowd = Vec::from_iter((0..500).map(|it| seen(format!("tug-{it}"), 2000 + it)));
        file.append(Timestamp(5000), &crowd).unwrap();
        file.trim(Timestamp(6000), 100, 10).unwrap();
        let tugs = (440..500).map(|number| format!("tug-{number}"));
        assert_eq!(clients(&file), Vec::from_iter(vec!["amr".into(); 30].into_iter().chain(tugs)));
        let sightings = file.sightings().unwrap();
        assert!(
            sightings.len() == 9
                && sightings.contains_key("amr")
                && sightings.contains_key("tug-499")
        );
    }

    #[test]
    fn a_damaged_file_is_set_aside() {
        let directory = tempfile::tempdir().unwrap();
        let state = StateDir::open(directory.path()).unwrap();
        std::fs::write(state.path().join(FILE), [7; 8192]).unwrap();
        assert!(clients(&HistoryFile::open(&state).unwrap()).is_empty());
        assert!(state.path().join("events.damaged").exists());
    }
}
