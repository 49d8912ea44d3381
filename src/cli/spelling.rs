//! Keeps rules and enrolled names from differing only by case, whichever of them comes first.

use std::collections::HashSet;
use std::io::ErrorKind;

use anyhow::{Context, bail};

use crate::config::ConfigFile;
use crate::hub::rules::{Mention, misspellings};
use crate::identity::private_file;
use crate::registry::StateDir;

/// In the state directory: the names in the rules that the hub last ran with, since `enroll` is
/// not given the configuration.
const MENTIONS_FILE: &str = "rule-names.json";

pub fn enrolled(state: &StateDir) -> anyhow::Result<Vec<String>> {
    let all = state.registry()?.list()?.into_iter().map(|entry| entry.enrollment);
    Ok(all.filter(|it| !it.revoked).map(|it| it.name).collect())
}

pub fn check_rules(file: &ConfigFile, enrolled: &[String]) -> anyhow::Result<()> {
    let mentions = file.rules().mentions();
    let first = misspellings(&mentions, enrolled.iter().map(String::as_str)).next();
    first.map_or(Ok(()), |found| {
        Err(file.mistake(format!("{found}; did you mean `{}`?", found.suggestion())).into())
    })
}

/// Checks rules that a hub is about to put in force, and leaves their names for `enroll`.
pub fn adopt_rules(file: &ConfigFile, state: &StateDir) -> anyhow::Result<()> {
    let (mentions, path) = (file.rules().mentions(), state.path().join(MENTIONS_FILE));
    if mentions.is_empty() {
        _ = std::fs::remove_file(path);
        return Ok(());
    }
    check_rules(file, &enrolled(state)?)?;
    if let Err(error) = private_file::replace(&path, serde_json::to_vec(&mentions)?) {
        tracing::warn!("cannot write {path:?}, so `enroll` may miss a misspelt rule: {error}");
    }
    Ok(())
}

/// Refuses a new name that a rule of the hub's misses only by case.
pub fn check_new_names(state: &StateDir, new: &HashSet<&str>) -> anyhow::Result<()> {
    let path = state.path().join(MENTIONS_FILE);
    let unreadable = || format!("cannot read {path:?}; reload the hub to write it again");
    let mentions: Vec<Mention> = match std::fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        read => serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?,
    };
    let old = enrolled(state)?;
    let all = old.iter().map(String::as_str).chain(new.iter().copied());
    if let Some(found) = misspellings(&mentions, all).find(|found| new.contains(found.enrolled)) {
        bail!(
            "the hub's rule {found}; enroll the name as the rule spells it, or write `{}` in the \
             rule and reload the hub",
            found.suggestion()
        );
    }
    Ok(())
}
