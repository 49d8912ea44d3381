//! Finds and reads a scenario, and says where a mistake is.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, anyhow};
use flowhub::config::suggest;

use super::Scenario;

const MAX_FILE_BYTES: usize = 4 << 20;

pub const PROFILES: [(&str, &str); 8] = [
    ("fleet", include_str!("../../profiles/fleet.toml")),
    ("fanout", include_str!("../../profiles/fanout.toml")),
    ("command", include_str!("../../profiles/command.toml")),
    ("stream", include_str!("../../profiles/stream.toml")),
    ("stored", include_str!("../../profiles/stored.toml")),
    ("quadruped", include_str!("../../profiles/quadruped.toml")),
    ("warehouse", include_str!("../../profiles/warehouse.toml")),
    ("r2r", include_str!("../../profiles/r2r.toml")),
];

/// Something wrong, and the bytes of the file that it concerns.
pub struct Mistake {
    pub span: Option<Range<usize>>,
    pub message: String,
}

pub fn profile(name: &str) -> anyhow::Result<&'static str> {
    let found = PROFILES.iter().find(|profile| profile.0 == name).map(|profile| profile.1);
    let names = PROFILES.map(|profile| profile.0);
    found.with_context(|| format!("there is no profile `{name}`; {}", suggest(name, names)))
}

/// Reads a profile by its name, or a file by its path.
pub fn load(name: &str) -> anyhow::Result<Scenario> {
    let text = source(name)?;
    let mut scenario = parse(&text).map_err(|Mistake { span, message }| match span {
        Some(span) => {
            let line = text.bytes().take(span.start).filter(|&byte| byte == b'\n').count() + 1;
            // Text that is pasted from a web page has these, and they look like spaces.
            let is_pasted = text.lines().nth(line - 1).is_some_and(|it| it.contains('\u{a0}'));
            let hint = if is_pasted { "; retype the no-break space on this line" } else { "" };
            anyhow!("{name}, line {line}: {message}{hint}")
        }
        None => anyhow!("{name}: {message}"),
    })?;
    scenario.name = Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into();
    Ok(scenario)
}

fn source(name: &str) -> anyhow::Result<String> {
    let profile = profile(name);
    if profile.is_ok() || !(name.contains(['/', '.']) || Path::new(name).exists()) {
        return profile.map(String::from);
    }
    let bytes = flowhub::cli::files::read(name.as_ref(), MAX_FILE_BYTES, "shorten the scenario")?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.with_context(|| format!("{name} is not UTF-8 text; save it as UTF-8"))
}

fn parse(text: &str) -> Result<Scenario, Mistake> {
    let scenario: Scenario = toml::from_str(text)
        .map_err(|error| Mistake { span: error.span(), message: reword(error.message()) })?;
    scenario.check()?;
    Ok(scenario)
}

/// Serde puts the unknown word in backticks, and then each word that it knows.
fn reword(message: &str) -> String {
    let mut words = message.split('`').skip(1).step_by(2);
    match (message.split(" `").next(), words.next()) {
        (Some("unknown field"), Some(key)) => {
            format!("unknown key `{key}`; {}", suggest(key, words))
        }
        (Some("unknown variant"), Some(value)) => {
            format!("unknown value `{value}`; {}", suggest(value, words))
        }
        (Some("missing field"), Some(key)) => format!("add the key `{key}` to this table"),
        _ if message == "invalid type: map, expected a sequence" => {
            "this is a list; write its header as [[name]], or its value as [{ ... }]".into()
        }
        _ => message.into(),
    }
}
