//! Reliable latched values on the disk, so that they outlive a restart of the hub.

use std::time::Duration;

use bytes::Bytes;
use rusqlite::{Connection, Result};
use serde::{Deserialize, Serialize};

use super::file::{all, run};
use crate::hub::stored::SavedValue;
use crate::identity::PublicKey;
use crate::wire::control::FlowOffer;
use crate::wire::stored::{join, split};

#[derive(Serialize, Deserialize)]
struct Head {
    offer: FlowOffer,
    author: Option<PublicKey>,
    /// The age of each when it was saved, and its length.
    messages: Vec<(Duration, usize)>,
}

pub fn save(sql: &Connection, time: i64, name: &str, value: Option<&SavedValue>) -> Result<()> {
    let Some(SavedValue { offer, author, messages }) = value else {
        return run(sql, "DELETE FROM latched WHERE name = ?", [name]).map(drop);
    };
    let lengths = messages.iter().map(|(age, bytes)| (*age, bytes.len())).collect();
    let head = Head { offer: offer.clone(), author: *author, messages: lengths };
    let value = join(&head, messages.iter().map(|(_, bytes)| &bytes[..]));
    run(sql, "INSERT OR REPLACE INTO latched VALUES (?, ?, ?)", (name, time, value)).map(drop)
}

/// Oldest first. If the clock has been set back, the age of a value with a TTL is not known.
pub fn load(sql: &Connection, now: i64) -> Result<Vec<SavedValue>> {
    let mut values = all(sql, "SELECT time, value FROM latched", [], |row| {
        let (time, value): (i64, Vec<u8>) = row.try_into()?;
        let read = |(Head { offer, author, messages }, mut rest): (Head, Bytes)| {
            let since = u64::try_from(now - time).ok().or(offer.qos.ttl.is_none().then_some(0));
            let since = Duration::from_micros(since?);
            let message = |(age, length): (Duration, usize)| {
                (length <= rest.len()).then(|| (age.saturating_add(since), rest.split_to(length)))
            };
            let messages = messages.into_iter().map(message).collect::<Option<_>>()?;
            Some(SavedValue { offer, author, messages })
        };
        Ok((time, split(&value.into()).and_then(read)))
    })?;
    values.sort_by_key(|(time, _)| *time);
    Ok(values.into_iter().filter_map(|(_, value)| value).collect())
}
