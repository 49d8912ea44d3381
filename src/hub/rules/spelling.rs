//! Rules that miss an enrolled client only by upper or lower case, and so would never apply.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::Reach;
use crate::flow::name::segments;
use crate::hub::selector::IdentityPattern;
use crate::identity::RESERVED_NAMES;

/// A client's name, or the start of names and then `*`, as a rule spells it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mention {
    /// Such as `access[2].who`.
    pub key: String,
    pub name: String,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{key} has `{name}`, which differs from `{enrolled}` only by case, and so does not match it",
    key = .mention.key,
    name = .mention.name
)]
pub struct Misspelling<'a> {
    pub mention: &'a Mention,
    /// The enrolled name or pattern that it misses.
    pub enrolled: &'a str,
}

impl Misspelling<'_> {
    pub fn suggestion(&self) -> String {
        let name = &self.mention.name;
        let common =
            name.trim_end_matches('*').len().min(self.enrolled.trim_end_matches('*').len());
        format!("{}{}", &self.enrolled[..common], &name[common..])
    }
}

/// `rule` is such as `access[2]`.
pub(super) fn mentions<'a>(rule: String, reach: Reach<'a>) -> impl Iterator<Item = Mention> + 'a {
    let who = reach.who.iter().map(|who| ("who", who.as_str()));
    let paths = reach.names.iter().filter(|names| !names.is_own());
    let owners = paths.flat_map(|names| {
        // Under these two, the next segment is a client's name too.
        let mut goes_on = true;
        segments(names.path()).take_while(move |segment| {
            std::mem::replace(&mut goes_on, matches!(*segment, "presence" | "replay"))
        })
    });
    let owners = owners.filter(|segment| !segment.starts_with('*')).map(|name| ("names", name));
    let distinct = BTreeSet::from_iter(who.chain(owners)).into_iter();
    distinct.map(move |(key, name)| Mention { key: format!("{rule}.{key}"), name: name.into() })
}

/// A name that is like no enrolled one passes, since its client may be enrolled later.
pub fn misspellings<'a>(
    mentions: &'a [Mention],
    enrolled: impl Iterator<Item = &'a str> + Clone,
) -> impl Iterator<Item = Misspelling<'a>> {
    let exact = Spellings(enrolled.clone().map(|name| (name.into(), name)).collect());
    let folded = Spellings(enrolled.map(|name| (name.to_ascii_lowercase(), name)).collect());
    mentions.iter().filter_map(move |mention| {
        let (name, lower) = (mention.name.as_str(), mention.name.to_ascii_lowercase());
        if exact.within(name).is_some() || RESERVED_NAMES.contains(&name) {
            return None;
        }
        let reserved = RESERVED_NAMES.into_iter().find(|reserved| *reserved == lower);
        let enrolled = (folded.within(&lower))
            .or(reserved.filter(|_| mention.key.ends_with("names") && exact.around(name).is_none()))
            .or_else(|| folded.around(&lower).filter(|_| exact.around(name).is_none()))?;
        Some(Misspelling { mention, enrolled })
    })
}

/// Enrolled names and patterns, by one way of spelling them.
struct Spellings<'a>(BTreeMap<String, &'a str>);

impl<'a> Spellings<'a> {
    /// One that `name` covers.
    fn within(&self, name: &str) -> Option<&'a str> {
        let Some(prefix) = name.strip_suffix('*') else { return self.0.get(name).copied() };
        let next = self.0.range::<str, _>((Bound::Included(prefix), Bound::Unbounded)).next();
        next.filter(|(spelt, _)| spelt.starts_with(prefix)).map(|(_, enrolled)| *enrolled)
    }

    /// A pattern that covers `name`.
    fn around(&self, name: &str) -> Option<&'a str> {
        IdentityPattern::all_matching(name).find_map(|pattern| self.0.get(&pattern).copied())
    }
}
