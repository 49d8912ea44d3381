//! The names under which a replayed flow's messages were first published.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// One for each time that the messages were recorded and replayed under a new name.
pub const MAX_ORIGINALS: usize = 32;

/// The hub gives a replay only to clients that may read each of its originals.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Original {
    pub name: Arc<str>,
    /// It is a topic of another system, such as ROS, so it lies under no client's name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub foreign: bool,
}

/// Each original's name, and whether it is foreign. A flow under `/replay` that declares none is
/// taken for a replay of the rest of its name.
pub fn of<'a>(name: &'a str, declared: &'a [Original]) -> impl Iterator<Item = (&'a str, bool)> {
    let rest = |name: &&'a str| name.strip_prefix("/replay").filter(|rest| rest.starts_with('/'));
    let implied = std::iter::successors(rest(&name).filter(|_| declared.is_empty()), rest);
    declared.iter().map(|it| (&*it.name, it.foreign)).chain(implied.map(|name| (name, false)))
}
