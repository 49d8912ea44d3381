//! Turns what is wrong with a file into its line and a suggestion.

use std::io;
use std::path::PathBuf;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::DEFAULT_TEXT;
use crate::flow::name::MAX_NAME_BYTES;

/// How alike two words must be, by Jaro and Winkler's measure, for one to be suggested.
const SIMILAR: f64 = 0.8;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {0:?}: {1}; `flowhub config default` prints a file to start from")]
    Read(PathBuf, io::Error),
    #[error("{0:?} is not UTF-8 text; save it as UTF-8")]
    Encoding(PathBuf),
    #[error("{0:?} is larger than 4 MiB; use patterns in place of a rule for each robot")]
    TooLarge(PathBuf),
    #[error("{path}, {1}", path = .0.display())]
    In(PathBuf, Mistake),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Mistake {
    pub line: usize,
    pub problem: String,
}

impl Mistake {
    pub(super) fn from_toml(text: &str, error: &toml::de::Error) -> Mistake {
        let offset = error.span().map_or(0, |span| span.start);
        let line = line_at(text, offset);
        let written = text.lines().nth(line - 1).unwrap_or_default();
        let message = error.message().trim_end();
        // Serde quotes the word that it met, and then each that it knows.
        let mut words = message.split('`').skip(1).step_by(2);
        let problem = if message.starts_with("unknown field") {
            let key = words.next().unwrap_or_default();
            format!("unknown key `{key}`; {}", suggest_key(key, &words.collect::<Vec<_>>()))
        } else if message.starts_with("unknown variant") {
            let value = words.next().unwrap_or_default();
            format!("unknown value `{value}`; {}", suggest(value, words))
        } else if DeTable::parse(text).is_err() {
            format!("{message}; {}", syntax_advice(message, written))
        } else {
            let key = written.split_once('=').map(|(key, _)| format!("{}: ", key.trim()));
            format!("{}{}", key.unwrap_or_default(), in_plain_words(message, written))
        };
        Mistake { line, problem }
    }

    /// A key that the file leaves at its default has the line of the table around it.
    pub(super) fn from_check(text: &str, problem: String) -> Mistake {
        let (document, _) = DeTable::parse_recoverable(text);
        let root = Spanned::new(0..0, DeValue::Table(document.into_inner()));
        let key = problem.split([' ', ':']).next().unwrap_or_default();
        let mut found = &root;
        for step in key.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
            let inner = match step.parse::<usize>() {
                Ok(number) => found.get_ref().get(number.wrapping_sub(1)),
                Err(_) => found.get_ref().get(step),
            };
            let Some(inner) = inner else { break };
            found = inner;
        }
        Mistake { line: line_at(text, found.span().start), problem }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    // Each comparison takes time with the word's length, and nothing known is longer than this.
    let word = String::from_iter(word.chars().take(MAX_NAME_BYTES)).to_lowercase();
    let known = Vec::from_iter(known);
    let likeness = |known: &str| match known.ends_with(&format!("_{word}")) {
        true => SIMILAR,
        false => strsim::jaro_winkler(&word, known),
    };
    let scored = known.iter().map(|known| (likeness(known), known));
    match scored.filter(|(score, _)| *score >= SIMILAR).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((_, nearest)) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "there is none to choose from".into(),
        None => format!("use one of {}", known.join(", ")),
    }
}

/// A key that is right for another table has most likely been added in the wrong place.
fn suggest_key(key: &str, known: &[&str]) -> String {
    let (mut table, mut homes) = (None, Vec::new());
    for line in DEFAULT_TEXT.lines().map(|line| line.strip_prefix('#').unwrap_or(line)) {
        if line.starts_with('[') {
            table = Some(line);
        } else if line.split_once(" =").is_some_and(|(name, _)| name == key) {
            homes.push(table.map_or("above the first [table]".into(), |it| format!("under {it}")));
        }
    }
    homes.dedup();
    match homes.is_empty() {
        true => suggest(key, known.iter().copied()),
        false => format!("it belongs {}", homes.join(" or ")),
    }
}

fn syntax_advice(message: &str, written: &str) -> &'static str {
    if written.contains(['“', '”', '‘', '’']) {
        r#"use straight quotes, as in "500ms""#
    } else if written.contains('\u{a0}') {
        "replace the no-break space with a plain one"
    } else if written.contains('\r') {
        "save it with LF or CRLF line endings"
    } else if message.contains("duplicate") {
        "keep one of the two"
    } else if written.contains('=') {
        r#"put text, addresses, sizes and durations in quotes, as in heartbeat = "500ms""#
    } else {
        "write `key = value` or `[table]`, and start a comment with #"
    }
}

/// Serde names Rust's types.
fn in_plain_words(message: &str, written: &str) -> String {
    if message.contains("socket address") {
        return r#"write an IP address and a port, such as "0.0.0.0:6470" or "[::]:6470""#.into();
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("this table needs the key {key}; add it");
    }
    let Some((found, expected)) = message.rsplit_once(", expected ") else { return message.into() };
    let found = found.split_once(": ").map_or(found, |(_, found)| found);
    // The text may be a URL with a password, and the message goes to the log.
    let found = if found.starts_with("string ") { "text in quotes" } else { found };
    let name = written.trim().trim_matches(['[', ']']);
    let wanted = match expected {
        "a sequence" if written.trim().starts_with('[') => return format!("write [[{name}]]"),
        _ if written.trim().starts_with("[[") => return format!("write [{name}]"),
        "a sequence" => "a list in brackets",
        "usize" | "u64" | "u32" => "a whole number, with no quotes or sign",
        "u16" => "a whole number up to 65535",
        "u8" => "a whole number up to 255",
        "f64" => "a number, with no quotes or unit",
        "a boolean" => "true or false, with no quotes",
        _ if expected.starts_with("struct ") => "a [table]",
        _ => expected,
    };
    format!("{found} does not fit; write {wanted}")
}
