//! Keys that clients have made for themselves. Such a key takes its predecessor's place when it is
//! first used, so its client can lose power at any moment before.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::error::{RegistryError, Result};
use super::identities::Registry;
use super::limits::Limits;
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
            successors.iter().try_for_each(|it| self.add_successor(it).map(drop))?;
            self.pass_on_to_successors()
        })
    }

    /// A client must not escape a revocation or a limit by replacing its key on a hub that has not
    /// heard of it yet. Needs a transaction.
    pub(super) fn pass_on_to_successors(&self) -> Result<()> {
        let heirs = "
            WITH RECURSIVE line (key, name, is_shut_out, limits) AS (
                SELECT public_key, name, is_shut_out, limits FROM identities
                WHERE revoked_unix_seconds NOT NULL AND (is_shut_out OR limits ->> 'version' > 0)
                UNION SELECT public_key, name, is_shut_out, limits
                FROM line JOIN successors ON predecessor = key)
            SELECT key, line.is_shut_out, line.limits, heir.limits
            FROM line JOIN identities AS heir ON public_key = key AND heir.name = line.name
            WHERE revoked_unix_seconds IS NULL";
        let revoke =
            "UPDATE identities SET revoked_unix_seconds = unixepoch() WHERE public_key = ?";
        let rows: Vec<([u8; 32], bool, _, Option<Limits>)> =
            self.database.all(heirs, |row| row.try_into())?;
        let mut latest = HashMap::new();
        for (key, is_shut_out, inherited, own) in rows {
            if is_shut_out {
                self.database.execute(revoke, [key])?;
            }
            let (newest, _) = latest.entry(key).or_insert((None::<Limits>, own));
            *newest = newest.take().max(inherited);
        }
        for (key, (inherited, own)) in latest {
            let terms = own.as_ref().map(|it| it.terms.clone()).unwrap_or_default();
            if let Some(limits) = inherited.filter(|it| it.terms != terms) {
                let were_added = own.is_none_or(|it| it.were_added);
                self.merge_limits(&PublicKey(key), &Limits { were_added, ..limits })?;
            }
        }
        Ok(())
    }

    fn add_successor(&self, Successor { key, predecessor }: &Successor) -> Result<bool> {
        let sql =
            "INSERT INTO successors (public_key, predecessor) VALUES (?, ?) ON CONFLICT DO NOTHING";
        Ok(self.database.execute(sql, (key.0, predecessor.0))? > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::{Role, SecretKey};
    use crate::registry::StateDir;

    #[test]
    fn a_key_that_was_replaced_elsewhere_escapes_no_revocation_or_limit() {
        for are_successors_first in [true, false] {
            let directories = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let [mut here, there] = directories
                .each_ref()
                .map(|it| StateDir::open(it.path()).unwrap().registry().unwrap());
            let [revoked, rekeyed, limited, untouched] =
                ["revoked", "rekeyed", "limited", "untouched"].map(|name| {
                    let [first, second, third] = [(); 3].map(|()| SecretKey::generate().public());
                    for registry in [&here, &there] {
                        registry.enroll(&Enrollment::new(name, Role::Operator), &first).unwrap();
                    }
                    for (old, new) in [(first, second), (second, third)] {
                        there.announce_successor(&old, &new).unwrap();
                        there.admit(&new).unwrap();
                    }
                    third
                });
            here.revoke("revoked").unwrap();
            let new = SecretKey::generate().public();
            here.replace_key(&Enrollment::new("rekeyed", Role::Operator), &new).unwrap();
            let terms = here.limit("limited", |it| it.scope = "a-*".parse().ok()).unwrap();

            for is_of_successors in [are_successors_first, !are_successors_first] {
                match is_of_successors {
                    true => here.merge_successors(&there.successors().unwrap()).unwrap(),
                    false => _ = here.merge(&there.shared_identities().unwrap(), |_| None).unwrap(),
                }
            }
            there.merge(&here.shared_identities().unwrap(), |_| None).unwrap();
            for registry in [&here, &there] {
                let found = [revoked, rekeyed, limited, untouched]
                    .map(|key| registry.lookup(&key).unwrap().unwrap());
                assert_eq!(found.each_ref().map(|it| it.revoked), [true, true, false, false]);
                assert_eq!([&found[2].terms, &found[3].terms], [&terms, &Default::default()]);
            }
        }
    }
}
