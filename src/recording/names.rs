//! Flow names for a recording's topics, which may be any text.

use std::collections::{HashMap, HashSet};

use crate::flow::name::{MAX_NAME_BYTES, MAX_SEGMENTS, Pattern, segments};

/// Leaves room for topics.
const MAX_PREFIX_BYTES: usize = 128;
const MAX_PREFIX_SEGMENTS: usize = 16;

/// What goes before each topic: nothing, or a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prefix(String);

impl std::str::FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Prefix, String> {
        let path = text.trim_matches('/');
        if text.is_empty() {
            // An unset shell variable must not send a replay to the live names.
            return Err("it is empty; write / to publish under the recorded names".into());
        } else if path.is_empty() {
            return Ok(Prefix(String::new()));
        }
        let name = Pattern::parse(&format!("/{path}")).and_then(Pattern::into_name);
        let name = name.map_err(|error| error.to_string())?;
        if name.len() > MAX_PREFIX_BYTES || segments(&name).count() > MAX_PREFIX_SEGMENTS {
            return Err(format!(
                "a prefix has at most {MAX_PREFIX_BYTES} bytes and {MAX_PREFIX_SEGMENTS} segments"
            ));
        }
        Ok(Prefix(name.to_string()))
    }
}

impl Prefix {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name that a topic has if nothing in it needs changing.
    pub fn join(&self, topic: &str) -> String {
        format!("{}{}", self.0, rooted(topic))
    }

    /// Gives each topic a valid name of its own. Topics that are valid as they stand go first.
    pub fn names<'a>(&self, topics: impl Iterator<Item = &'a str>) -> HashMap<&'a str, String> {
        let mut mended = Vec::from_iter(topics.map(|topic| (topic, self.mend(topic))));
        mended.sort_unstable_by_key(|(topic, name)| (name[self.0.len()..] != **topic, *topic));
        mended.dedup();
        let (mut taken, mut copies) = (HashSet::new(), HashMap::new());
        let named = mended.into_iter().map(|(topic, base)| {
            let mut name = base.clone();
            while !taken.insert(name.clone()) {
                let copy = copies.entry(base.clone()).or_insert(1);
                *copy += 1;
                name = fit(&base, &format!("~{copy}"));
            }
            (topic, name)
        });
        named.collect()
    }

    fn mend(&self, topic: &str) -> String {
        let room = MAX_SEGMENTS - segments(&self.0).count();
        let mut name = self.0.clone();
        for (index, segment) in topic.split('/').filter(|segment| !segment.is_empty()).enumerate() {
            let is_dots = matches!(segment, "." | "..");
            let is_banned = |c: char| is_dots || c == '*' || c.is_control() || c.is_whitespace();
            name.push(if index < room { '/' } else { '_' });
            name.push_str(&segment.replace(is_banned, "_"));
        }
        if name == self.0 {
            name.push_str("/_");
        }
        fit(&name, "")
    }
}

/// The valid name that is nearest to a topic.
pub fn flow_name(topic: &str) -> String {
    Prefix::default().mend(topic)
}

/// The topic with a leading slash, which ROS topics may lack.
pub fn rooted(topic: &str) -> String {
    format!("/{}", topic.strip_prefix('/').unwrap_or(topic))
}

/// A cut ends in `~`, so that it cannot leave an empty segment, or spell another flow's name.
fn fit(name: &str, suffix: &str) -> String {
    if name.len() + suffix.len() <= MAX_NAME_BYTES {
        return format!("{name}{suffix}");
    }
    let end = (0..MAX_NAME_BYTES - suffix.len()).rfind(|&end| name.is_char_boundary(end));
    format!("{}~{suffix}", &name[..end.unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn valid_topics_keep_their_names_and_others_come_close() {
        let prefix: Prefix = "replay/".parse().unwrap();
        let topics = ["/a b", "/a_b", "a_b", "AAA", "//x/../*/", "", "/s/_event", "/größe"];
        let names = prefix.names(topics.into_iter());
        let expected = ["a_b~2", "a_b", "a_b~3", "AAA", "x/__/_", "_", "s/_event", "größe"];
        assert_eq!(topics.map(|topic| &names[topic]["/replay/".len()..]), expected);
    }

    #[test]
    fn a_prefix_is_a_name_or_the_root() {
        assert_eq!("/".parse::<Prefix>().unwrap().join("a"), "/a");
        for bad in ["", "/replay/../amr-7", "/*", "/a b", &"/a".repeat(17)] {
            assert!(bad.parse::<Prefix>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), cases: 64, ..Default::default() })]

        #[test]
        fn any_topics_get_distinct_valid_names(
            stem in "[a/.é]{0,400}",
            tails in prop::collection::btree_set("[ab/.* _~2\n温]{0,4}", 1..30),
            prefix in "/|/replay|/a/b/c",
        ) {
            let topics: Vec<_> = tails.iter().map(|tail| format!("{stem}{tail}")).collect();
            let prefix: Prefix = prefix.parse().unwrap();
            let names = prefix.names(topics.iter().map(String::as_str));
            prop_assert_eq!(names.values().collect::<HashSet<_>>().len(), topics.len());
            for name in names.values() {
                prop_assert!(Pattern::parse(name).is_ok_and(|name| name.is_name()), "{}", name);
                prop_assert!(name.starts_with(&prefix.join("")));
            }
        }
    }
}
