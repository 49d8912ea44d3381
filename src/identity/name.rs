//! A client's own name, which is the first segment of its flows' names.

pub const MAX_NAME_BYTES: usize = 64;

/// First segments that the hub uses itself.
pub const RESERVED_NAMES: [&str; 5] = ["fleet", "r2r", "replay", "hub", "presence"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error("the name is empty; give one such as robot-1")]
    Empty,
    #[error("the name is longer than {MAX_NAME_BYTES} characters; shorten it")]
    TooLong,
    #[error("a name cannot contain {0:?}; use ASCII letters, digits, '_', '-' and '.'")]
    Character(char),
    #[error("a name cannot start with '-'; start it with a letter or a digit")]
    LeadingDash,
    #[error("'.' and '..' are not names; give one such as robot-1")]
    Dots,
    #[error("the hub uses the name '{0}' itself; choose another")]
    Reserved(&'static str),
}

/// Checks a name that a client goes by.
pub fn check_name(name: &str) -> Result<(), NameError> {
    check_prefix(name)?;
    if let Some(reserved) = RESERVED_NAMES.into_iter().find(|reserved| *reserved == name) {
        return Err(NameError::Reserved(reserved));
    }
    match name {
        "" => Err(NameError::Empty),
        "." | ".." => Err(NameError::Dots),
        _ => Ok(()),
    }
}

/// Checks a name that is enrolled, which may be a pattern with one trailing `*`.
pub fn check_enrolled_name(name: &str) -> Result<(), NameError> {
    name.strip_suffix('*').map_or_else(|| check_name(name), check_prefix)
}

/// Whether the holder of `enrolled` may go by `taken`. An invalid name never matches.
pub fn name_matches(enrolled: &str, taken: &str) -> bool {
    check_name(taken).is_ok()
        && enrolled.strip_suffix('*').map_or(enrolled == taken, |prefix| taken.starts_with(prefix))
}

fn check_prefix(prefix: &str) -> Result<(), NameError> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.');
    match prefix.chars().find(|&c| !allowed(c)) {
        Some(character) => Err(NameError::Character(character)),
        None if prefix.len() > MAX_NAME_BYTES => Err(NameError::TooLong),
        None if prefix.starts_with('-') => Err(NameError::LeadingDash),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_one_plain_segment() {
        for name in ["a", "AMR_7.left-2", "fleet2", ".x", &"x".repeat(64)] {
            assert_eq!(check_name(name), Ok(()), "{name}");
        }
        assert_eq!(check_name(&"x".repeat(65)), Err(NameError::TooLong));
        assert_eq!(check_name("load-*"), Err(NameError::Character('*')));
        assert_eq!(check_enrolled_name("load-*"), Ok(()));
        assert_eq!(check_enrolled_name("load-**"), Err(NameError::Character('*')));
    }

    #[test]
    fn a_pattern_gives_only_valid_names_that_start_with_it() {
        assert!(name_matches("load-*", "load-17"));
        assert!(name_matches("*", "amr"));
        assert!(name_matches("amr", "amr"));
        for (enrolled, taken) in [
            ("amr", "amr2"),
            ("load-*", "load"),
            ("load-*", "load-*"),
            ("load-*", "load-1/x"),
            ("f*", "fleet"),
            ("*", ""),
        ] {
            assert!(!name_matches(enrolled, taken), "{enrolled} took {taken}");
        }
    }
}
