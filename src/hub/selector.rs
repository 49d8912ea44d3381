//! How a rule or a hold names clients and flows.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::flow::name::{Pattern, segments};
use crate::identity::check_enrolled_name;

const MAX_LIST_ITEMS: usize = 1024;

/// A client's name, or the start of names and then `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct IdentityPattern(String);

impl IdentityPattern {
    /// Whether this matches `other`: a name, or a pattern with all that it could match.
    pub fn covers(&self, other: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == other, |prefix| other.starts_with(prefix))
    }

    /// Every pattern that matches `name`, the narrowest first, for looking among thousands.
    pub fn all_matching(name: &str) -> impl Iterator<Item = String> {
        let prefixes = (0..=name.len()).rev().filter_map(|length| name.get(..length));
        std::iter::once(name.to_owned()).chain(prefixes.map(|prefix| format!("{prefix}*")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for IdentityPattern {
    type Error = String;

    fn try_from(text: String) -> Result<IdentityPattern, String> {
        match check_enrolled_name(&text) {
            Ok(()) => Ok(IdentityPattern(text)),
            Err(_) => Err(format!(
                "{text:?} does not name clients; write a name such as amr-7, or the start of \
                 names and then *, such as amr-*"
            )),
        }
    }
}

impl std::str::FromStr for IdentityPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<IdentityPattern, String> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for IdentityPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// A pattern of flow or Operation names. A leading `~` stands for the client's own name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Names {
    is_own: bool,
    pattern: Pattern,
}

impl Names {
    pub fn matches(&self, identity: &str, target: &str) -> bool {
        if !self.is_own {
            return self.pattern.covers(target);
        }
        let rest = target.strip_prefix('/').and_then(|rest| rest.strip_prefix(identity));
        rest.is_some_and(|rest| {
            (rest.is_empty() || rest.starts_with('/')) && self.pattern.covers(rest)
        })
    }

    /// Whether some name matches both this and `pattern`.
    pub fn overlaps(&self, identity: &str, pattern: &str) -> bool {
        let own = self.is_own.then_some(identity).into_iter();
        let ours = Vec::from_iter(own.chain(segments(self.pattern.as_str())));
        let theirs = Vec::from_iter(segments(pattern));
        // Whether one path can match both the first i of ours and the first j of theirs.
        let mut reached = vec![vec![false; theirs.len() + 2]; ours.len() + 2];
        reached[0][0] = true;
        for (i, j) in (0..=ours.len()).flat_map(|i| (0..=theirs.len()).map(move |j| (i, j))) {
            match (ours.get(i).copied(), theirs.get(j).copied()) {
                _ if !reached[i][j] => {}
                (Some("**"), _) | (_, Some("**")) => {
                    (reached[i + 1][j], reached[i][j + 1]) = (true, true);
                }
                (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {
                    reached[i + 1][j + 1] = true
                }
                _ => {}
            }
        }
        reached[ours.len()][theirs.len()]
    }

    /// Whether this can match a name under that of `client`, for any other client.
    pub fn reaches(&self, client: &str) -> bool {
        let first = segments(self.pattern.as_str()).next().filter(|_| !self.is_own);
        first.is_some_and(|first| first == client || first.starts_with('*'))
    }

    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// Without its `~`.
    pub fn path(&self) -> &str {
        self.pattern.as_str()
    }
}

impl TryFrom<String> for Names {
    type Error = String;

    fn try_from(text: String) -> Result<Names, String> {
        let path = text.strip_prefix('~').unwrap_or(&text);
        if !path.starts_with('/') {
            return Err(format!(
                "{text:?} must start with /, as in \"/**/cmd_vel\", or with ~/ for the names \
                 under the client's own"
            ));
        }
        let pattern = Pattern::parse(path).map_err(|error| error.to_string())?;
        Ok(Names { is_own: text.starts_with('~'), pattern })
    }
}

/// Reads one value or an array of them. The result is never empty.
pub fn list<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    from.deserialize_any(OneOrMany(PhantomData))
}

struct OneOrMany<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("text in quotes, or a list of such")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(StrDeserializer::<E>::new(text))?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, array: A) -> Result<Vec<T>, A::Error> {
        let items = Vec::deserialize(SeqAccessDeserializer::new(array))?;
        match items.len() {
            1..=MAX_LIST_ITEMS => Ok(items),
            // An empty list could mean nobody as well as everybody.
            _ => Err(Error::custom(format!("list 1 to {MAX_LIST_ITEMS} values"))),
        }
    }
}
