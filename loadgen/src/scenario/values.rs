//! The values in a scenario and on the command line. Each refuses what is out of its range.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use flowhub::wire::frame::MAX_MESSAGE_BYTES;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::load::stamp::STAMP_BYTES;

pub const MAX_CLIENTS: usize = 200_000;
const LONGEST_SPAN: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Span(pub Duration);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Rate {
    Max,
    #[serde(untagged)]
    Hertz(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Size(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Count(pub usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Percent(pub f64);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Bandwidth {
    pub bytes_per_second: f64,
}

impl Span {
    pub fn seconds<const N: u64>() -> Span {
        Span(Duration::from_secs(N))
    }

    pub fn nanos(self) -> i64 {
        flowhub::time::nanos(self.0)
    }

    pub fn micros(self) -> f64 {
        self.nanos() as f64 / 1e3
    }
}

impl Rate {
    pub fn hertz(self) -> Option<f64> {
        match self {
            Rate::Hertz(hertz) => Some(hertz),
            Rate::Max => None,
        }
    }
}

impl Default for Count {
    fn default() -> Count {
        Count(1)
    }
}

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Span, Self::Err> {
        let span = flowhub::units::parse_duration(text).ok().filter(|&span| span <= LONGEST_SPAN);
        span.map(Span).ok_or("give a time of up to 7 days with its unit, such as \"200ms\"")
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Rate, Self::Err> {
        let number = text.to_lowercase().trim_end_matches("hz").trim().parse();
        match number {
            Ok(hertz) if (1e-6..=1e7).contains(&hertz) => Ok(Rate::Hertz(hertz)),
            _ if text == "max" => Ok(Rate::Max),
            _ => Err("give messages a second from 0.000001 to 10000000, or \"max\""),
        }
    }
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Size, Self::Err> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let units = [("", 1), ("B", 1), ("kB", 1000), ("KiB", 1 << 10)];
        let mut units = units.into_iter().chain([("MB", 1_000_000), ("MiB", 1 << 20)]);
        let unit = units.find(|known| known.0.eq_ignore_ascii_case(unit));
        let bytes = number.trim().parse::<f64>().ok().zip(unit);
        let bytes = bytes.map(|(number, (_, unit))| number * f64::from(unit));
        bytes
            .filter(|bytes| (STAMP_BYTES as f64..=MAX_MESSAGE_BYTES as f64).contains(bytes))
            .map(|bytes| Size(bytes.round() as u32))
            .ok_or("give a size from 16 bytes, which the time stamp needs, to \"16MiB\"")
    }
}

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Count, Self::Err> {
        let count = text.parse().ok().filter(|count| (1..=MAX_CLIENTS).contains(count));
        count.map(Count).ok_or("give a whole number from 1 to 200000")
    }
}

impl FromStr for Percent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Percent, Self::Err> {
        let percent = text.trim_end_matches('%').trim().parse().ok();
        let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Percent).ok_or("give a percentage from 0 to 100, such as 0.01")
    }
}

impl FromStr for Bandwidth {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Bandwidth, Self::Err> {
        let (text, units) = (text.to_lowercase(), [("kbit", 1e3), ("mbit", 1e6), ("gbit", 1e9)]);
        let bits = units.iter().find_map(|(unit, factor)| {
            Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
        });
        bits.filter(|bits| (1e3..=1e12).contains(bits))
            .map(|bits| Bandwidth { bytes_per_second: bits / 8.0 })
            .ok_or("give a rate from 1kbit to 1000gbit, such as 100mbit")
    }
}

impl Display for Span {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

impl Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let units = [("MiB", 1 << 20), ("MB", 1_000_000), ("KiB", 1 << 10), ("kB", 1000)];
        let (unit, bytes) =
            units.into_iter().find(|unit| self.0.is_multiple_of(unit.1)).unwrap_or(("B", 1));
        write!(formatter, "{} {unit}", crate::numbers::count((self.0 / bytes).into()))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// A file may have a number or a string, and either means what it would on the command line.
macro_rules! deserialize_as_text {
    ($($value:ty),*) => {$(
        impl<'de> Deserialize<'de> for $value {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let text = match toml::Value::deserialize(from)? {
                    toml::Value::String(text) => text,
                    other => other.to_string(),
                };
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

deserialize_as_text!(Span, Rate, Size, Count, Percent);
