//! Keys that clients have made for themselves. Such a key takes its predecessor's place when it is
//! first used, so its client can lose power at any moment before.

use serde::{Deserialize, Serialize};

use super::error::{RegistryError, Result};
use super::identities::Registry;
use crate::identity::{Enrollment, LOCAL_OPERATOR, PublicKey};

/// Each is kept for good, and shared with other hubs.
const MOST_IN_A_DAY: u32 = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Successor {
    pub key: PublicKey,
    pub predecessor: PublicKey,
}

impl Registry {
    pub fn announce_successor(&self, predecessor: &PublicKey, key: &PublicKey) -> Result<()> {
        let refuse = |why| Err(RegistryError::KeyStays(why));
        let recent =
            "SELECT count(*) FROM successors JOIN identities ON identities.public_key = predecessor
                      WHERE name = ? AND unix_seconds > unixepoch() - 86400";
        self.database.in_transaction(|| {
            let Some(client) = self.lookup(predecessor)?.filter(|it| !it.revoked) else {
                return refuse("it has been replaced or revoked already");
            };
            if client.name.ends_with('*') {
                return refuse("it is for a pattern, and other clients may hold it; use `flowhub rekey` on the hub");
            } else if client.name == LOCAL_OPERATOR {
                return refuse("it is the hub's local key; use `flowhub revoke operator`");
            } else if self.database.first(recent, [&client.name], |row| row.get(0))? >= Some(MOST_IN_A_DAY) {
                return refuse("a client may try that 16 times a day");
            }
            self.check_new_key(key)?;
            match self.add_successor(&Successor { key: *key, predecessor: *predecessor })? {
                true => Ok(()),
                false => Err(RegistryError::KeyInUse),
            }
        })
    }

    /// As [`lookup`](Registry::lookup), for a key whose holder is connecting. A successor takes its
    /// place now or, on a full disk, is let in and does so next time.
    pub fn admit(&self, key: &PublicKey) -> Result<Option<Enrollment>> {
        if let Some(known) = self.lookup(key)? {
            return Ok(Some(known));
        }
        let inherited = || {
            let sql = "SELECT predecessor FROM successors WHERE public_key = ?";
            let predecessor = self.database.first(sql, [key.0], |row| row.get(0).map(PublicKey))?;
            predecessor.map_or(Ok(None), |it| self.lookup(&it))
        };
        let Some(client) = inherited()? else { return Ok(None) };
        let promoted = self.database.in_transaction(|| {
            // An operator may have revoked or limited it since it was read.
            let client = inherited()?;
            if let Some(client) = client.as_ref().filter(|it| !it.revoked) {
                self.put_in_place(client, key)?;
            }
            Ok(client)
        });
        promoted
            .or_else(|error| if error.is_failed_write() { Ok(Some(client)) } else { Err(error) })
    }

    pub fn successors(&self) -> Result<Vec<Successor>> {
        self.database.all("SELECT public_key, predecessor FROM successors", |row| {
            Ok(Successor { key: PublicKey(row.get(0)?), predecessor: PublicKey(row.get(1)?) })
        })
    }

    pub fn merge_successors(&self, successors: &[Successor]) -> Result<()> {
        self.database.in_transaction(|| {
            successors.iter().try_for_each(|it| self.add_successor(it).map(drop))
        })
    }

    fn add_successor(&self, Successor { key, predecessor }: &Successor) -> Result<bool> {
        let sql =
            "INSERT INTO successors (public_key, predecessor) VALUES (?, ?) ON CONFLICT DO NOTHING";
        Ok(self.database.execute(sql, (key.0, predecessor.0))? > 0)
    }
}
