//! What a caller is told of the holds, and of the robots that they cover.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::scoped::Scoped;
use super::unmatched::Unmatched;
use crate::hub::history::HIDDEN;
use crate::hub::operations::Operation;
use crate::hub::{Hold, IdentityPattern, NodeId, Viewer};
use crate::registry::{Registry, RegistryError};

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// All that are in force.
    pub holds: Vec<Hold>,
    /// The held robots that the patterns match; with no patterns, all of them.
    pub robots: BTreeMap<String, Standing>,
    /// The hubs of the federation that did not answer. They get the holds once they are back.
    #[serde(default)]
    pub unreached_hubs: Vec<NodeId>,
    /// This hub is out of touch with its federation, which may have hubs that it has never heard of.
    #[serde(default)]
    pub is_cut_off: bool,
    /// The patterns that are held, and match no enrolled or connected robot.
    #[serde(default)]
    pub unmatched: Vec<Unmatched>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scoped: Option<Scoped>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Its library has closed its command flows, and gives `Stop`.
    Confirmed,
    /// Enrolled and not connected. It is held when it connects.
    Offline,
    /// Connected as far as the hub knows, but it has not answered.
    Unconfirmed,
}

impl Report {
    pub(super) fn new(
        registry: &Registry,
        holds: Vec<Hold>,
        connected: BTreeMap<String, bool>,
        patterns: &[IdentityPattern],
        may_suggest: impl Fn(&str) -> bool,
    ) -> Result<Report, RegistryError> {
        let held: BTreeSet<_> = holds.iter().map(|hold| hold.pattern.as_str()).collect();
        let enrolled = registry.robots()?;
        let names = enrolled.iter().chain(connected.keys()).map(String::as_str).collect();
        let standing = patterns.iter().filter(|pattern| held.contains(pattern.as_str()));
        let unmatched = Unmatched::find(standing, &names, may_suggest);
        let offline = enrolled.into_iter().filter(|it| !it.ends_with('*') && is_among(&held, it));
        let mut robots: BTreeMap<_, _> = offline.map(|name| (name, Standing::Offline)).collect();
        robots.extend(connected.into_iter().map(|(name, is_confirmed)| {
            (name, if is_confirmed { Standing::Confirmed } else { Standing::Unconfirmed })
        }));
        let asked: BTreeSet<_> = patterns.iter().map(IdentityPattern::as_str).collect();
        robots.retain(|name, _| asked.is_empty() || is_among(&asked, name));
        Ok(Report {
            holds,
            robots,
            unreached_hubs: Vec::new(),
            is_cut_off: false,
            unmatched,
            scoped: None,
        })
    }

    /// The patterns that the hub took the caller to mean by `asked`.
    pub fn meant<'a>(&'a self, asked: &'a [IdentityPattern]) -> &'a [IdentityPattern] {
        self.scoped.as_ref().map_or(asked, |scoped| &scoped.patterns)
    }

    /// Whoever may place holds must learn that one is not confirmed, and must be able to lift it.
    /// So it sees every hold's pattern, and as one entry the hidden robots that it has not named.
    pub(super) fn seen_by(mut self, viewer: &Viewer, asked: &[IdentityPattern]) -> Report {
        let may_hold = viewer.may_call(Operation::Hold.name());
        let is_named = |name: &str| may_hold && asked.iter().any(|who| who.as_str() == name);
        let is_seen = |name: &str| viewer.sees_client(name) || is_named(name);
        let hidden = self.robots.iter().filter(|(name, _)| may_hold && !is_seen(name));
        let worst = hidden.map(|(_, standing)| *standing).max();
        self.robots.retain(|name, _| is_seen(name));
        self.unmatched.retain(|_| may_hold);
        self.holds.retain(|Hold { pattern, .. }| {
            may_hold
                || viewer.sees_client(pattern.as_str())
                || viewer.scope().is_some()
                || (pattern.as_str().ends_with('*')
                    && self.robots.keys().any(|it| pattern.covers(it)))
        });
        for hold in self.holds.iter_mut().filter(|hold| !viewer.sees_client(&hold.by)) {
            hold.by = HIDDEN.into();
        }
        self.robots.extend(worst.map(|standing| (HIDDEN.into(), standing)));
        self
    }
}

fn is_among(patterns: &BTreeSet<&str>, name: &str) -> bool {
    IdentityPattern::all_matching(name).any(|pattern| patterns.contains(pattern.as_str()))
}
