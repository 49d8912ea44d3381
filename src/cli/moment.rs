//! A moment as people type it: a date, a time, or a duration from now.

use std::time::{Duration, SystemTime};

/// A time with no offset is in UTC. `shift` says which way a duration counts.
pub fn parse(
    text: &str,
    shift: fn(SystemTime, Duration) -> Option<SystemTime>,
) -> Result<SystemTime, String> {
    let span = crate::units::parse_duration(text).ok();
    span.and_then(|span| shift(SystemTime::now(), span)).or_else(|| time(text.trim())).ok_or_else(
        || {
            "give a duration such as 10m, a date such as 2027-06-30, or a time such as \
         2027-06-30T10:32Z or 2027-06-30T12:32+02:00"
                .into()
        },
    )
}

pub fn time(text: &str) -> Option<SystemTime> {
    let (date, clock) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
    let (clock, zone) = clock.split_at(clock.find(['Z', '+', '-']).unwrap_or(clock.len()));
    let seconds = if clock.trim().len() == 5 { ":00" } else { "" };
    let time = humantime::parse_rfc3339(&format!("{date}T{}{seconds}Z", clock.trim())).ok()?;
    if matches!(zone, "" | "Z") {
        return Some(time);
    }
    let digits = zone[1..].replace(':', "");
    let (hours, minutes) = digits.split_at_checked(2)?;
    let minutes = if minutes.is_empty() { 0 } else { minutes.parse::<u8>().ok()? };
    let offset =
        Duration::from_secs(3600 * u64::from(hours.parse::<u8>().ok()?) + 60 * u64::from(minutes));
    if zone.starts_with('+') { time.checked_sub(offset) } else { time.checked_add(offset) }
}

/// In UTC, to the microsecond. A time past the year 9999 is shown as the end of it.
pub fn format(time: SystemTime) -> String {
    let latest = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_micros(time.clamp(SystemTime::UNIX_EPOCH, latest)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_lack_seconds_and_have_an_offset() {
        let expected = humantime::parse_rfc3339("2027-06-30T00:00:00Z").ok();
        for text in
            ["2027-06-30", "2027-06-30 00:00", "2027-06-30T02:30:00+02:30", "2027-06-29T19:00-05"]
        {
            assert_eq!(time(text), expected, "{text}");
        }
        for text in ["", "10:32", "2027-02-30", "2027-06-30T00:00+2", "2027-06-30T00:00+é"] {
            assert_eq!(time(text), None, "{text}");
        }
    }
}
