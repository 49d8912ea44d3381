//! Finds the earlier rules that match all that a later one does. Comparing rules in pairs would
//! take the square of their number, so the earlier ones are indexed by client and by name.

use std::collections::HashMap;

use super::{MAX_RULES, Reach};
use crate::flow::name::segments;
use crate::hub::selector::{IdentityPattern, Names};

/// One bit for each rule, by its index.
type RuleSet = [u128; MAX_RULES / 128];
type Node = u32;

const SHARED_ROOT: Node = 0;
/// For the patterns that start with `~`.
const OWN_ROOT: Node = 1;

#[derive(Default)]
pub struct EarlierRules<'a> {
    reaches: Vec<Reach<'a>>,
    by_who: HashMap<&'a str, RuleSet>,
    /// A tree of the patterns' segments.
    children: HashMap<(Node, &'a str), Node>,
    by_last_node: HashMap<Node, RuleSet>,
}

impl<'a> EarlierRules<'a> {
    pub fn push(&mut self, reach: Reach<'a>) {
        let index = self.reaches.len();
        let add = |rules: &mut RuleSet| rules[index / 128] |= 1 << (index % 128);
        clients(reach).for_each(|who| add(self.by_who.entry(who).or_default()));
        for names in reach.names {
            let root = if names.is_own() { OWN_ROOT } else { SHARED_ROOT };
            let last = segments(names.path()).fold(root, |node, segment| {
                let next = OWN_ROOT + 1 + self.children.len() as Node;
                *self.children.entry((node, segment)).or_insert(next)
            });
            add(self.by_last_node.entry(last).or_default());
        }
        self.reaches.push(reach);
    }

    /// The indices of those that match all that `later` does, in order.
    pub fn covering(&self, later: Reach) -> impl Iterator<Item = usize> {
        let by_who = clients(later).map(|who| {
            union(
                IdentityPattern::all_matching(who)
                    .filter_map(|pattern| self.by_who.get(pattern.as_str())),
            )
        });
        let mut left = RuleSet::default().map(|_| u128::MAX);
        for rules in by_who.chain(later.names.iter().map(|names| self.covering_names(names))) {
            left = std::array::from_fn(|word| left[word] & rules[word]);
            if left == RuleSet::default() {
                break;
            }
        }
        (0..self.reaches.len()).filter(move |&index| {
            let roles = self.reaches[index].roles;
            let has_roles =
                !later.roles.is_empty() && later.roles.iter().all(|it| roles.contains(it));
            left[index / 128] >> (index % 128) & 1 == 1 && (roles.is_empty() || has_roles)
        })
    }

    fn covering_names(&self, names: &Names) -> RuleSet {
        let path = || segments(names.path());
        // To a pattern without `~`, a client's own name is any one segment.
        let mut ends =
            self.walk(SHARED_ROOT, names.is_own().then_some("*").into_iter().chain(path()));
        if names.is_own() {
            ends.extend(self.walk(OWN_ROOT, path()));
        }
        union(ends.iter().filter_map(|(node, _)| self.by_last_node.get(node)))
    }

    /// The nodes at which patterns that cover `path` end, and whether each stands for a `**`.
    fn walk<'p>(&self, root: Node, path: impl Iterator<Item = &'p str>) -> Vec<(Node, bool)> {
        let with_empty_matches = |mut nodes: Vec<(Node, bool)>| {
            let mut index = 0;
            while let Some(&(node, _)) = nodes.get(index) {
                nodes.extend(self.children.get(&(node, "**")).map(|&child| (child, true)));
                index += 1;
            }
            nodes.sort_unstable();
            nodes.dedup();
            nodes
        };
        path.fold(with_empty_matches(vec![(root, false)]), |nodes, segment| {
            let mut next = Vec::new();
            for (node, is_any_number) in nodes {
                next.extend(is_any_number.then_some((node, true)));
                let steps = [segment, "*"].into_iter().filter(|_| segment != "**");
                next.extend(
                    steps.filter_map(|step| Some((*self.children.get(&(node, step))?, false))),
                );
            }
            with_empty_matches(next)
        })
    }
}

fn clients(reach: Reach<'_>) -> impl Iterator<Item = &str> {
    reach.who.iter().map(IdentityPattern::as_str).chain(reach.who.is_empty().then_some("*"))
}

fn union<'a>(sets: impl Iterator<Item = &'a RuleSet>) -> RuleSet {
    sets.fold(RuleSet::default(), |all, set| std::array::from_fn(|word| all[word] | set[word]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::name::Pattern;

    #[test]
    fn the_index_agrees_with_comparing_each_pair() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut pattern = || {
            let path: String = (0..random.usize(1..5))
                .map(|_| ["/a", "/b", "/*", "/**"][random.usize(..4)])
                .collect();
            [Names::try_from(format!("{}{path}", ["", "", "~"][random.usize(..3)])).unwrap()]
        };
        let all: Vec<_> = (0..300).map(|_| pattern()).collect();
        let mut earlier = EarlierRules::default();
        for (count, names) in all.iter().enumerate() {
            let (reach, later) = (Reach { who: &[], roles: &[], names }, &names[0]);
            let covers = |index: &usize| {
                let ours = &all[*index][0];
                let own = if later.is_own() && !ours.is_own() { "/*" } else { "" };
                (later.is_own() || !ours.is_own())
                    && Pattern::parse(ours.path())
                        .unwrap()
                        .covers(&format!("{own}{}", later.path()))
            };
            let expected: Vec<_> = (0..count).filter(covers).collect();
            assert_eq!(Vec::from_iter(earlier.covering(reach)), expected, "{later:?}");
            earlier.push(reach);
        }
    }
}
