//! Holds that match no robot, which are most likely misspelt.

use serde::{Deserialize, Serialize};

use crate::hub::IdentityPattern;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unmatched {
    pub pattern: IdentityPattern,
    /// A pattern like it that does match.
    pub suggestion: Option<String>,
}

/// The least likeness, from 0 to 1, of a pattern that is worth suggesting.
const LIKENESS: f64 = 0.5;
/// Each suggestion looks through all the robots.
const MAX_SUGGESTIONS: usize = 5;

impl Unmatched {
    /// `robots` are names, and the patterns of credentials for many robots. Only those that pass
    /// `may_show` are suggested.
    pub fn find<'a>(
        patterns: impl Iterator<Item = &'a IdentityPattern>,
        robots: &std::collections::BTreeSet<&str>,
        may_show: impl Fn(&str) -> bool,
    ) -> Vec<Unmatched> {
        let matches_none = |pattern: &&IdentityPattern| {
            let first = robots.range(pattern.as_str().trim_end_matches('*')..).next();
            !first.is_some_and(|name| pattern.covers(name))
        };
        let shown = || robots.iter().copied().filter(|name| may_show(name));
        let unmatched = |(index, pattern): (usize, &IdentityPattern)| Unmatched {
            pattern: pattern.clone(),
            suggestion: (index < MAX_SUGGESTIONS).then(|| suggest(pattern, shown())).flatten(),
        };
        patterns.filter(matches_none).enumerate().map(unmatched).collect()
    }

    /// One line for the caller of a hold, unless all its patterns match.
    pub fn describe(all: &[Unmatched]) -> Option<String> {
        let one = |Unmatched { pattern, suggestion }: &Unmatched| match suggestion {
            Some(suggestion) => format!("'{pattern}' (did you mean '{suggestion}'?)"),
            None => format!("'{pattern}'"),
        };
        let mut list = Vec::from_iter(all.iter().take(MAX_SUGGESTIONS).map(one));
        list.extend((all.len() > list.len()).then(|| format!("{} more", all.len() - list.len())));
        Some(format!(
            "no enrolled or connected robot matches {}; the hold stands for any that comes later, \
             so check `flowhub identities`, and lift a mistake with `flowhub release '{}'`",
            list.join(", "),
            all.first()?.pattern
        ))
    }
}

fn suggest<'a>(pattern: &IdentityPattern, robots: impl Iterator<Item = &'a str>) -> Option<String> {
    let typed = pattern.as_str().trim_end_matches('*');
    let (is_prefix, length) = (typed != pattern.as_str(), typed.chars().count());
    let typed = typed.to_lowercase();
    let candidates = robots.flat_map(|name| {
        let start = |length| name.trim_end_matches('*').chars().take(length).collect::<String>();
        match is_prefix {
            true => [length.max(2) - 1, length, length + 1].map(|it| start(it) + "*").to_vec(),
            // The `*` may have been left out.
            false if name.to_lowercase().starts_with(&typed) && name.chars().count() > length => {
                vec![start(length) + "*"]
            }
            false => vec![name.to_string()],
        }
    });
    let likeness = |candidate: &str| {
        let candidate = candidate.trim_end_matches('*').to_lowercase();
        strsim::normalized_damerau_levenshtein(&typed, &candidate)
    };
    let scored = candidates.map(|candidate| (likeness(&candidate), candidate));
    // Of two that are as near, a whole name goes before a pattern.
    let best =
        scored.min_by(|a, b| b.0.total_cmp(&a.0).then(a.1.ends_with('*').cmp(&b.1.ends_with('*'))));
    best.filter(|best| best.0 >= LIKENESS).map(|best| best.1)
}
