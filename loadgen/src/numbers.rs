//! The way that numbers are written everywhere.

use indicatif::HumanCount;

pub fn count(value: f64) -> String {
    HumanCount(value.round() as u64).to_string()
}

/// Three significant digits, or all those of a larger whole number.
pub fn digits(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize)
}

pub fn time(micros: f64) -> String {
    match micros {
        ..1.0 => format!("{:.0} ns", micros * 1e3),
        ..999.5 => format!("{} µs", digits(micros)),
        ..999_500.0 => format!("{} ms", digits(micros / 1e3)),
        _ => format!("{} s", digits(micros / 1e6)),
    }
}

pub fn maybe_time(micros: Option<f64>) -> String {
    micros.map_or("-".into(), time)
}

pub fn percent(value: f64) -> String {
    format!("{}%", digits(value))
}

pub fn megabytes(bytes: f64) -> String {
    match bytes {
        ..1e9 => format!("{} MB", digits(bytes / 1e6)),
        _ => format!("{} GB", digits(bytes / 1e9)),
    }
}

pub fn megabits(bytes_per_second: f64) -> String {
    format!("{} Mbit/s", digits(bytes_per_second * 8e-6))
}
