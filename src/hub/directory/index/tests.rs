use std::collections::BTreeMap;

use super::{NameIndex, PatternIndex};
use crate::flow::name::Pattern;

fn pattern(text: &str) -> Pattern {
    Pattern::parse(text).unwrap()
}

fn random_path(random: &mut fastrand::Rng, words: &[&str]) -> String {
    (0..random.usize(1..=6)).map(|_| format!("/{}", words[random.usize(..words.len())])).collect()
}

fn nodes_visited(index: &PatternIndex<u64>, name: &str) -> usize {
    let mut count = 0;
    index.walk(name, |_| count += 1);
    count
}

#[test]
fn both_indexes_find_what_a_scan_does() {
    for seed in 0..8 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let (mut name_index, mut names) = (NameIndex::default(), BTreeMap::new());
        let (mut pattern_index, mut patterns) = (PatternIndex::default(), BTreeMap::new());
        for _ in 0..400 {
            let (number, name) = (random.u64(..150), random_path(random, &["a", "b", "c"]));
            let new = pattern(&random_path(random, &["a", "b", "c", "*", "**"]));
            if let Some(old) = names.insert(number, name.clone()) {
                name_index.remove(&old, number);
            }
            if let Some(old) = patterns.insert(number, new.clone()) {
                pattern_index.remove(&old, number);
            }
            name_index.insert(&name, number);
            pattern_index.insert(&new, number);

            let range = random.u64(..75)..random.u64(75..160);
            let is_match = |number: &u64| new.covers(&names[number]);
            let found = name_index.candidates(&new, range.clone()).filter(is_match);
            let expected = names.range(range).map(|it| *it.0).filter(is_match);
            assert!(found.eq(expected), "seed {seed}: {new}");

            let mut found = pattern_index.matching(&name);
            found.sort_unstable();
            assert_eq!(pattern_index.covers(&name), !found.is_empty());
            let expected = patterns.iter().filter(|it| it.1.covers(&name)).map(|it| *it.0);
            assert!(found.into_iter().eq(expected), "seed {seed}: {name}");
        }
        names.iter().for_each(|(&number, name)| name_index.remove(name, number));
        patterns.iter().for_each(|(&number, pattern)| pattern_index.remove(pattern, number));
        assert_eq!((name_index.len(), pattern_index.len()), (0, 0));
    }
}

#[test]
fn a_flow_finds_its_patterns_among_ten_thousand_with_one_prefix() {
    for shape in ["/site/N/**", "/site/*/N", "/site/**/N", "/**/site/**/N/**", "/*/N/*"] {
        let mut index = PatternIndex::default();
        (0..10_000).for_each(|n| index.insert(&pattern(&shape.replace('N', &format!("r{n}"))), n));
        assert_eq!(index.matching("/site/r7/r7"), [7], "{shape}");
        for name in ["/site/r7/r7", "/site/other/odometry"] {
            assert!(nodes_visited(&index, name) <= 6, "{shape} for {name}");
        }
    }
}

#[test]
fn a_pattern_finds_its_flows_among_a_hundred_thousand_with_one_prefix() {
    let mut index = NameIndex::default();
    (0..100_000).for_each(|n| index.insert(&format!("/site/r{}/f{}", n % 10_000, n / 10_000), n));
    let shapes = [
        ("/site/r7/**", 10),
        ("/site/**/r7/**", 10),
        ("/*/r7/f3", 1),
        ("/site/other/**", 0),
        // Every name has these segments, but none in these places.
        ("/site/*", 0),
        ("/site/f3/**", 0),
        ("/**/site", 0),
        ("/*/site/**", 0),
        ("/*/*", 0),
        ("/*/*/*/*/**", 0),
    ];
    for (text, matches) in shapes {
        let candidates = index.candidates(&pattern(text), 0..u64::MAX).count();
        assert!((matches..=matches + 1).contains(&candidates), "{text}: {candidates}");
    }
}

#[test]
fn many_wildcards_cost_one_visit_each() {
    let (name, mut index) = ("/a".repeat(32), PatternIndex::default());
    index.insert(&pattern(&format!("{}/b", "/**/a".repeat(15))), 0);
    assert_eq!(nodes_visited(&index, &name), 31);

    let mut index = PatternIndex::default();
    for n in 0..4096 {
        let run: String = (0..12).map(|bit| ["/*", "/**"][n as usize >> bit & 1]).collect();
        index.insert(&pattern(&format!("{run}/b")), n);
    }
    assert!(nodes_visited(&index, &name) <= 25);
}
