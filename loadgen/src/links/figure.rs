//! One measured number, and whether it meets its target.

use serde::Serialize;

use crate::numbers::digits;

#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    measure: String,
    /// `None` if what it measures never happened, which meets no target.
    value: Option<f64>,
    unit: &'static str,
    at_least: Option<f64>,
    at_most: Option<f64>,
    /// `None` if it has no target.
    pub met: Option<bool>,
}

impl Figure {
    pub fn new(measure: &str, value: impl Into<Option<f64>>, unit: &'static str) -> Figure {
        let value = value.into().filter(|value| value.is_finite());
        Figure { measure: measure.into(), value, unit, at_least: None, at_most: None, met: None }
    }

    /// `share` is from 0 to 1, and a target is in percent.
    pub fn percent(measure: &str, share: f64) -> Figure {
        Figure::new(measure, 100.0 * share, "%")
    }

    pub fn at_least(self, least: f64) -> Figure {
        Figure { at_least: Some(least), ..self.judge(|value| value >= least) }
    }

    pub fn at_most(self, most: f64) -> Figure {
        Figure { at_most: Some(most), ..self.judge(|value| value <= most) }
    }

    /// The measure, the value, the target and the verdict.
    pub fn cells(&self) -> [String; 4] {
        let space = if self.unit.starts_with(char::is_alphabetic) { " " } else { "" };
        let unit = format!("{space}{}", self.unit);
        let value = self.value.map_or("-".into(), |value| digits(value) + &unit);
        let target = match (self.at_least, self.at_most) {
            (Some(least), Some(most)) => format!("{least} to {most}{unit}"),
            (Some(least), None) => format!("≥ {least}{unit}"),
            (None, Some(most)) => format!("≤ {most}{unit}"),
            (None, None) => String::new(),
        };
        let met = self.met.map_or("", |met| if met { "yes" } else { "NO" });
        [self.measure.clone(), value, target, met.into()]
    }

    fn judge(self, meets: impl Fn(f64) -> bool) -> Figure {
        Figure { met: Some(self.met != Some(false) && self.value.is_some_and(meets)), ..self }
    }
}

/// A p99 covers only what arrived, so a sender could improve it by dropping commands. This allows
/// for what the link loses, and for chance.
pub fn commands_kept(arrived_share: f64, loss: f64) -> Figure {
    Figure::percent("commands, of those not lost", arrived_share / (1.0 - loss)).at_least(90.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_must_exist_and_lie_within_both_bounds() {
        for (share, met) in [(0.29, false), (0.5, true), (0.71, false), (f64::NAN, false)] {
            assert_eq!(Figure::percent("", share).at_least(30.0).at_most(70.0).met, Some(met));
        }
    }
}
