//! The robots that an operator or observer is confined to.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{NameError, check_enrolled_name, name_matches};

/// They are tried one by one for each new flow.
const MAX_PATTERNS: usize = 1024;

/// Names, starts of names followed by `*`, and the IDs of R2R units. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Scope(Arc<[String]>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScopeError {
    #[error("a scope lists 1 to {MAX_PATTERNS} robots or patterns, such as 'a-*,tug-7'")]
    Length,
    #[error("{0:?} names no robots: {1}")]
    Pattern(String, NameError),
}

impl Scope {
    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// No pattern takes in a name that the hub reserves, as `f*` would `fleet`.
    pub fn has_client(&self, name: &str) -> bool {
        self.patterns().any(|pattern| name_matches(pattern, name))
    }

    /// Only a whole ID counts. Every unit has the ID 0 until it registers.
    pub fn has_unit(&self, id: &str) -> bool {
        id.parse::<u32>().is_ok_and(|id| id > 0) && self.patterns().any(|own| own == id)
    }

    /// The part of a name or pattern that lies within the scope.
    pub fn narrow<'a>(&'a self, pattern: &'a str) -> Vec<&'a str> {
        let covers = |wide: &str, narrow: &str| {
            wide.strip_suffix('*').map_or(wide == narrow, |start| narrow.starts_with(start))
        };
        if self.patterns().any(|own| covers(own, pattern)) {
            return vec![pattern];
        }
        self.patterns().filter(|own| covers(pattern, own)).collect()
    }
}

impl FromStr for Scope {
    type Err = ScopeError;

    /// A spreadsheet's cell may separate them by anything but its own delimiter.
    fn from_str(text: &str) -> Result<Scope, ScopeError> {
        let parts = text.split(|it: char| it.is_whitespace() || matches!(it, ',' | ';' | '|'));
        let parts = parts.filter(|part| !part.is_empty()).take(MAX_PATTERNS + 1);
        let mut patterns = Vec::from_iter(parts.map(String::from));
        if !(1..=MAX_PATTERNS).contains(&patterns.len()) {
            return Err(ScopeError::Length);
        }
        for pattern in &patterns {
            check_enrolled_name(pattern)
                .map_err(|cause| ScopeError::Pattern(pattern.chars().take(80).collect(), cause))?;
        }
        patterns.sort_unstable();
        patterns.dedup();
        Ok(Scope(patterns.into()))
    }
}

impl TryFrom<String> for Scope {
    type Error = ScopeError;

    fn try_from(text: String) -> Result<Scope, ScopeError> {
        text.parse()
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> String {
        scope.0.join(",")
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scope_is_never_empty_and_has_no_reserved_name() {
        for text in ["", " , ", "a-**", "/a", "fleet"] {
            assert!(text.parse::<Scope>().is_err(), "{text}");
        }
        let scope: Scope = "f*; a-1 ,16385,0".parse().unwrap();
        assert_eq!(scope.to_string(), "0,16385,a-1,f*");
        let names = ["fork", "fleet", "a-1", "a-10"];
        assert_eq!(names.map(|it| scope.has_client(it)), [true, false, true, false]);
        assert_eq!(["16385", "0", "a-1"].map(|it| scope.has_unit(it)), [true, false, false]);
    }

    #[test]
    fn a_pattern_narrows_to_what_both_match() {
        let scope: Scope = "a-*,b-1".parse().unwrap();
        assert_eq!(scope.narrow("*"), ["a-*", "b-1"]);
        assert_eq!(scope.narrow("a*"), ["a-*"]);
        assert_eq!(scope.narrow("a-1*"), ["a-1*"]);
        assert_eq!(scope.narrow("b-1*"), ["b-1"]);
        assert!(scope.narrow("b-10").is_empty());
    }
}
