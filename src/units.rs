//! Durations and sizes as people write them, for flags and for serde's `deserialize_with`.

use std::fmt;
use std::time::Duration;

use serde::de::{Deserializer, Error, Visitor};

const SIZE_UNITS: [(&str, u64); 8] = [
    ("", 1),
    ("b", 1),
    ("kb", 1000),
    ("mb", 1_000_000),
    ("gb", 1_000_000_000),
    ("kib", 1 << 10),
    ("mib", 1 << 20),
    ("gib", 1 << 30),
];

/// Short enough to add to any clock.
const LONGEST: Duration = Duration::from_secs(1000 * 366 * 24 * 3600);

pub fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    // Term by term, since humantime panics on a sum of exactly 2^64 seconds.
    let letters: Vec<char> = text.trim().chars().collect();
    let mut terms = letters.chunk_by(|last, next| !last.is_alphabetic() || next.is_alphabetic());
    let first = terms.next().unwrap_or_default();
    [first].into_iter().chain(terms).try_fold(Duration::ZERO, |sum, term| {
        let sum = sum.saturating_add(humantime::parse_duration(&String::from_iter(term))?);
        (sum <= LONGEST).then_some(sum).ok_or(humantime::DurationError::NumberOverflow)
    })
}

/// Into a `Duration` or an `Option` of one.
pub fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    let read = |text: &str| parse_duration(text).ok();
    let wanted = r#"a duration with its unit, such as "200ms" or "10s""#;
    from.deserialize_any(Text { wanted, read, takes_numbers: false }).map(T::from)
}

/// Into any integer that can hold it, or an `Option` of a `u64`.
pub fn bytes<'de, D: Deserializer<'de>, T: TryFrom<u64>>(from: D) -> Result<T, D::Error> {
    let read = |text: &str| T::try_from(parse_bytes(text)?).ok();
    let wanted = r#"a size in bytes, such as 4096, "500kB" or "64MiB""#;
    from.deserialize_any(Text { wanted, read, takes_numbers: true })
}

pub fn parse_bytes(text: &str) -> Option<u64> {
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[number.len()..];
    // Mb and Gb are bits to a network engineer, so they are not guessed at.
    if unit.ends_with('b') && unit.starts_with(char::is_uppercase) && unit.len() == 2 {
        return None;
    }
    let (_, factor) = SIZE_UNITS.into_iter().find(|known| known.0.eq_ignore_ascii_case(unit))?;
    let bytes = number.trim().parse::<f64>().ok()? * factor as f64;
    (0.0..=1e18).contains(&bytes).then_some(bytes.round() as u64)
}

/// A value that is read from text, and whose error says what would be right.
struct Text<F> {
    wanted: &'static str,
    read: F,
    takes_numbers: bool,
}

impl<T, F: Fn(&str) -> Option<T>> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.wanted)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        (self.read)(text).ok_or_else(|| E::custom(format!("{text:?} is not {}", self.wanted)))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        let value = (self.read)(&number.to_string()).filter(|_| self.takes_numbers);
        value.ok_or_else(|| E::custom(format!("{number} is not {}", self.wanted)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_add_up_and_never_overflow() {
        for (text, micros) in [("0", 0), (" 1.5 s", 1_500_000), ("1m 2ms3µs", 60_002_003)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for text in ["", "5", "1s 5", "s", "18446744073709551615s 1000ms", "2000years"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_decimal_or_binary_and_never_bits() {
        for (text, bytes) in [("12", 12), ("2 kB", 2000), ("1.5MiB", 3 << 19), ("1gb", 1e9 as u64)]
        {
            assert_eq!(parse_bytes(text), Some(bytes), "{text}");
        }
        for text in ["", "MB", "-1", "1M", "10Mb", "10Mbit", "1,5MB", "inf", "1e30"] {
            assert_eq!(parse_bytes(text), None, "{text}");
        }
    }
}
