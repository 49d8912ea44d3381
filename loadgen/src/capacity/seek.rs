//! The order in which fleet sizes are tried.

/// The search stops when the first failure is this close above the last pass.
const PRECISION: f64 = 1.05;
const CONFIRMATIONS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Short,
    Confirming,
}

/// Doubles, bisects, and then confirms, backing off further each time that this fails.
/// Returns the size that was confirmed, or zero.
pub fn seek<E>(
    first: usize,
    most: usize,
    mut passes: impl FnMut(usize, Length) -> Result<bool, E>,
) -> Result<usize, E> {
    let (mut passed, mut failed, mut next) = (0, None, first.min(most));
    while next > passed {
        match passes(next, Length::Short)? {
            true => passed = next,
            false => failed = Some(next),
        }
        next = match failed {
            None => (passed * 2).min(most),
            Some(failed) if failed as f64 <= passed as f64 * PRECISION => passed,
            Some(failed) => (passed + failed) / 2,
        };
    }
    for attempt in 1..=CONFIRMATIONS {
        if passed == 0 || passes(passed, Length::Confirming)? {
            return Ok(passed);
        }
        passed = passed * (10 - attempt) / 10;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(first: usize, most: usize, short: usize, long: usize) -> (usize, Vec<(usize, Length)>) {
        let mut tried = Vec::new();
        let found = seek(first, most, |robots, length| {
            tried.push((robots, length));
            Ok::<_, ()>(robots <= if length == Length::Short { short } else { long })
        });
        (found.unwrap(), tried)
    }

    #[test]
    fn it_ends_just_under_the_limit_from_any_start() {
        for first in [1, 7, 1000, 50_000] {
            for limit in (0..40).chain([999, 1000, 1001, 12_345, 20_000, 30_000]) {
                let (found, tried) = find(first, 20_000, limit, limit);
                let best = limit.min(20_000);
                assert!(found <= best && found as f64 * PRECISION >= best as f64, "{tried:?}");
                assert!(tried.len() < 25 && tried.iter().all(|it| (1..=20_000).contains(&it.0)));
                assert!(found == 0 || tried.last() == Some(&(found, Length::Confirming)));
            }
        }
    }

    #[test]
    fn only_a_long_trial_decides() {
        assert_eq!(find(1000, 1000, 1000, 800).0, 720);
        assert_eq!(find(1000, 1000, 1000, 10).0, 0);
    }
}
