//! Flow and Operation names, and the patterns that match them.

use std::sync::Arc;

use crate::wire::originals::{MAX_ORIGINALS, Original};

pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_SEGMENTS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid name: {problem}")]
pub struct BadName {
    text: String,
    problem: &'static str,
}

/// A path such as `/amr-7/odometry`, where `*` stands for one segment and `**` for any number.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pattern(Arc<str>);

impl Pattern {
    /// Text with no leading slash is relative to the client named `own_name`.
    pub fn resolve(text: &str, own_name: &str) -> Result<Pattern, BadName> {
        if text.starts_with('/') || text.is_empty() {
            Pattern::parse(text)
        } else {
            Pattern::parse(&format!("/{own_name}/{text}"))
        }
    }

    pub fn parse(text: &str) -> Result<Pattern, BadName> {
        let problem = if text.len() > MAX_NAME_BYTES {
            "it has more than 255 bytes"
        } else if !text.starts_with('/') {
            "write a path such as /amr-7/odometry"
        } else if text.chars().any(|letter| letter.is_control() || letter.is_whitespace()) {
            "it has a space or a control character"
        } else if segments(text).count() > MAX_SEGMENTS {
            "it has more than 32 segments"
        } else if segments(text).any(|segment| matches!(segment, "" | "." | "..")) {
            "a segment is empty, `.` or `..`"
        } else if segments(text).any(|segment| segment.contains('*') && !is_wildcard(segment)) {
            "`*` and `**` must be whole segments, as in /*/odometry"
        } else {
            return Ok(Pattern(text.into()));
        };
        Err(BadName { text: text.chars().take(MAX_NAME_BYTES).collect(), problem })
    }

    /// The name that this is, unless it has a wildcard.
    pub fn into_name(self) -> Result<Arc<str>, BadName> {
        if self.is_name() {
            return Ok(self.0);
        }
        Err(BadName { text: self.0.to_string(), problem: "only a subscription may have wildcards" })
    }

    pub fn is_name(&self) -> bool {
        !self.0.contains('*')
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The segments that every matching name has.
    pub fn literals(&self) -> impl Iterator<Item = &str> {
        segments(&self.0).filter(|segment| !is_wildcard(segment))
    }

    /// Whether this matches `other`: a name, or a pattern with all that it could match.
    pub fn covers(&self, other: &str) -> bool {
        // Bit i is set while our segments so far can account for the first i of the other's.
        let (mut reached, mut count) = (1u64, 0);
        for ours in segments(&self.0) {
            let mut accepted = 0u64;
            count = 0;
            for theirs in segments(other).take(MAX_SEGMENTS + 1) {
                accepted |= u64::from(ours == theirs || (ours == "*" && theirs != "**")) << count;
                count += 1;
            }
            reached = match ours {
                "**" => u64::MAX << reached.trailing_zeros(),
                _ => (reached & accepted) << 1,
            };
            if reached == 0 {
                return false;
            }
        }
        reached >> count & 1 == 1
    }
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&self.0)
    }
}

pub fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').skip(1)
}

/// Whether it lies under `/replay`, a name that no robot can have.
pub fn is_replay_name(name: &str) -> bool {
    segments(name).next() == Some("replay")
}

fn is_wildcard(segment: &str) -> bool {
    matches!(segment, "*" | "**")
}

pub fn check_originals(originals: &[Original]) -> Result<(), String> {
    if originals.len() > MAX_ORIGINALS {
        return Err(format!("a flow may have at most {MAX_ORIGINALS} originals"));
    }
    let parse = |it: &Original| Pattern::parse(&it.name).and_then(Pattern::into_name).map(drop);
    originals.iter().try_for_each(parse).map_err(|error| error.to_string())
}
