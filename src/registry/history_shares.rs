//! Who loses events when the history is full.
//!
//! Names share it equally. But a pattern's credential can take any number of names, so first the
//! names that are enrolled by themselves get up to half, and the patterns share the rest equally.

use std::collections::{BTreeMap, HashSet};

use crate::hub::IdentityPattern;

/// No name is cut below this for the sake of others in its pool, since there can be any number.
const LEAST_SHARE: u64 = 16;
/// A name with more than this is noisy, and the excess earns its pool no room.
const AMPLE_SHARE: u64 = 1000;

/// The names of one pattern's credential, or all those of none.
#[derive(Default)]
pub struct Pool {
    /// With their numbers of events.
    pub owners: Vec<(String, u64)>,
    /// What each of them may keep, and what all may together.
    pub share: u64,
    pub room: u64,
}

/// `enrolled` has every name and pattern of the registry.
pub fn divide(owners: Vec<(String, u64)>, enrolled: &HashSet<String>, room: u64) -> Vec<Pool> {
    let most = fair_share(owners.iter().map(|owner| owner.1), room).max(AMPLE_SHARE);
    let mut pools = BTreeMap::from([(None, Pool::default())]);
    for (owner, count) in owners {
        let credential = IdentityPattern::all_matching(&owner).find(|it| enrolled.contains(it));
        let pattern = credential.filter(|it| it.ends_with('*'));
        pools.entry(pattern).or_default().owners.push((owner, count));
    }
    let counts = |pool: &Pool| Vec::from_iter(pool.owners.iter().map(|owner| owner.1.min(most)));
    let wanted = Vec::from_iter(pools.values().map(|pool| counts(pool).iter().sum::<u64>()));
    let (of_names, of_patterns) = (wanted[0], &wanted[1..]);
    let for_names = of_names.min(fair_share([of_names, of_patterns.iter().sum()], room));
    let for_a_pattern = fair_share(of_patterns.iter().copied(), room - for_names);
    let divided = pools.into_iter().zip(wanted).map(|((pattern, pool), wanted)| {
        let room = wanted.min(if pattern.is_some() { for_a_pattern } else { for_names });
        Pool { share: fair_share(counts(&pool), room).clamp(LEAST_SHARE, most), room, ..pool }
    });
    divided.collect()
}

/// The most that each may keep, so that all together keep no more than `room`.
fn fair_share(counts: impl IntoIterator<Item = u64>, mut room: u64) -> u64 {
    let mut counts = Vec::from_iter(counts);
    counts.sort_unstable();
    for (index, &count) in counts.iter().enumerate() {
        let share = room / (counts.len() - index) as u64;
        if count > share {
            return share;
        }
        room -= count;
    }
    u64::MAX
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each group is a prefix, its number of names, and the events of each. Gives each pool's share and room.
    fn divided(groups: &[(&str, u64, u64)]) -> Vec<(u64, u64)> {
        let owners = groups.iter().flat_map(|&(prefix, names, events)| {
            (0..names).map(move |number| (format!("{prefix}{number}"), events))
        });
        let enrolled = ["cart-*", "tug-*", "tug-own0"].map(String::from).into();
        divide(owners.collect(), &enrolled, 200_000).iter().map(|it| (it.share, it.room)).collect()
    }

    #[test]
    fn neither_a_pattern_of_many_names_nor_a_noisy_client_crowds_others_out() {
        let flood = ("tug-", 250_000, 1);
        let quiet = [("tug-own", 1, 900), ("cart-", 100, 50), flood];
        assert_eq!(divided(&quiet), [(1000, 900), (1000, 5000), (16, 194_100)]);
        assert_eq!(divided(&[("amr-", 5000, 40), flood]), [(20, 100_000), (16, 100_000)]);
        let console = ("desk", 1, 200_000);
        assert_eq!(divided(&[console, ("cart-", 10_000, 30)]), [(1000, 1000), (19, 199_000)]);
        assert_eq!(divided(&[console, ("cart-", 10, 30)]), [(199_700, 199_700), (199_700, 300)]);
    }
}
