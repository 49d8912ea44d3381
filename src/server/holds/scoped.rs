//! Holds for a caller that has a scope.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Report;
use crate::hub::IdentityPattern;
use crate::identity::Scope;
use crate::registry::Placing;
use crate::wire::control::{Refusal, RefusalCode};

/// So that no such caller takes the room that the site's own operators need for theirs.
const MAX_PATTERNS: usize = 1024;

/// What a report tells only to a caller that has a scope.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scoped {
    /// The patterns of the call, cut to the scope.
    pub patterns: Vec<IdentityPattern>,
    /// The holds that it has placed itself, and so may lift.
    pub releasable: BTreeSet<IdentityPattern>,
}

pub fn narrow(
    patterns: &[IdentityPattern],
    scope: &Scope,
    caller: &str,
) -> Result<Vec<IdentityPattern>, Refusal> {
    check_count(patterns.len())?;
    let mut narrowed = BTreeSet::new();
    for pattern in patterns {
        let parts = scope.narrow(pattern.as_str());
        if parts.is_empty() {
            let message =
                format!("{pattern} is outside the scope of {caller}, so nothing was done");
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        narrowed.extend(parts);
    }
    Ok(narrowed.into_iter().flat_map(str::parse).collect())
}

pub fn check_room(placed: &[Placing], new: &[IdentityPattern]) -> Result<(), Refusal> {
    let all = placed.iter().map(|it| &*it.pattern).chain(new.iter().map(IdentityPattern::as_str));
    check_count(BTreeSet::from_iter(all).len())
}

/// Leaves out all that concerns only other robots.
pub fn cut(
    mut report: Report,
    scope: &Scope,
    asked: &[IdentityPattern],
    own: &[Placing],
) -> Report {
    let concerns = |pattern: &str| !scope.narrow(pattern).is_empty();
    report.holds.retain(|hold| concerns(hold.pattern.as_str()));
    report.robots.retain(|name, _| scope.has_client(name));
    let own = own.iter().map(|placing| &*placing.pattern).filter(|pattern| concerns(pattern));
    let releasable = own.flat_map(str::parse).collect();
    Report { scoped: Some(Scoped { patterns: asked.into(), releasable }), ..report }
}

fn check_count(count: usize) -> Result<(), Refusal> {
    if count <= MAX_PATTERNS {
        return Ok(());
    }
    let message = format!("an operator with a scope may hold at most {MAX_PATTERNS} patterns");
    Err(Refusal::new(RefusalCode::LimitReached, message))
}
