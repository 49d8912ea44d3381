//! What a link does to packets, and its text form: `rtt=100ms,loss=2%,rate=20mbit`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use flowhub::config::suggest;

use crate::scenario::values::{Bandwidth, Percent, Span};

const KEYS: [&str; 6] = ["rtt", "jitter", "loss", "rate", "swing", "queue"];
/// With the highest rate, this bounds the memory that packets in flight take.
const LONGEST: Duration = Duration::from_secs(10);

/// Each direction has all of this to itself, and half of the round trip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spec {
    pub rtt: Duration,
    /// Up to this much more delay. Packets stay in order.
    pub jitter: Duration,
    /// From 0 to 1.
    pub loss: f64,
    /// Of whole IP packets. The link has each in turn, for `swing` at a time.
    bytes_per_second: [f64; 2],
    swing: Duration,
    /// A packet that would wait longer than this for its turn is dropped.
    pub queue: Duration,
}

impl Spec {
    pub(super) fn bytes_per_second_at(&self, time: Duration) -> f64 {
        self.bytes_per_second[(time.as_nanos() / self.swing.as_nanos() % 2) as usize]
    }

    /// What a link that is never idle has sent by this time.
    pub(super) fn bytes_by(&self, time: Duration) -> f64 {
        let ([first, second], swing) = (self.bytes_per_second, self.swing.as_secs_f64());
        let cycles = (time.as_secs_f64() / (2.0 * swing)).floor();
        let rest = time.as_secs_f64() - cycles * 2.0 * swing;
        first * (cycles * swing + rest.min(swing))
            + second * (cycles * swing + (rest - swing).max(0.0))
    }

    /// The longest that a packet takes one way.
    pub fn longest_delay(&self) -> Duration {
        self.queue + self.rtt / 2 + self.jitter
    }

    fn set(&mut self, key: &str, value: &str) -> anyhow::Result<()> {
        match key {
            "rtt" => self.rtt = time(value)?,
            "jitter" => self.jitter = time(value)?,
            "queue" => self.queue = time(value)?,
            "loss" => self.loss = Percent::from_str(value).map_err(|why| anyhow!(why))?.0 / 100.0,
            "rate" => {
                let (first, second) = value.split_once("..").unwrap_or((value, value));
                self.bytes_per_second = [rate(first)?, rate(second)?];
            }
            "swing" => {
                self.swing = time(value)?;
                ensure!(!self.swing.is_zero(), "give a time above zero");
            }
            _ => bail!("unknown key; {}", suggest(key, KEYS)),
        }
        Ok(())
    }
}

impl FromStr for Spec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Spec> {
        let mut spec = Spec {
            rtt: Duration::ZERO,
            jitter: Duration::ZERO,
            loss: 0.0,
            bytes_per_second: [1e9 / 8.0; 2],
            swing: Duration::from_secs(2),
            queue: Duration::from_millis(500),
        };
        for term in text.split(',') {
            let (key, value) = term.split_once('=').with_context(|| {
                format!("`{term}` is not KEY=VALUE; write a link as rtt=100ms,loss=2%,rate=20mbit")
            })?;
            spec.set(key.trim(), value.trim()).map_err(|why| anyhow!("`{term}`: {why}"))?;
        }
        Ok(spec)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [rtt, jitter, swing, queue] = [self.rtt, self.jitter, self.swing, self.queue].map(Span);
        let [first, second] = self.bytes_per_second.map(|bytes| format!("{}mbit", bytes / 125e3));
        let rate = if first == second { first } else { format!("{first}..{second},swing={swing}") };
        // As an `f32`, which hides what the division by 100 rounded.
        let loss = (self.loss * 100.0) as f32;
        write!(formatter, "rtt={rtt},jitter={jitter},loss={loss}%,rate={rate},queue={queue}")
    }
}

fn time(text: &str) -> anyhow::Result<Duration> {
    let time = Span::from_str(text).ok().map(|span| span.0).filter(|&time| time <= LONGEST);
    time.with_context(|| format!("give a time of up to {LONGEST:?} with its unit, such as 100ms"))
}

/// In bytes a second.
fn rate(text: &str) -> anyhow::Result<f64> {
    let bytes = text.parse().ok().map(|rate: Bandwidth| rate.bytes_per_second);
    let bytes = bytes.filter(|&bytes| bytes <= 1e9 / 8.0);
    bytes.context("give a rate from 1kbit to 1gbit, such as 20mbit or 20mbit..1mbit")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_read() {
        let text = "rtt=100ms, loss=2%,rate=8Mbit..800kbit,swing=1s,jitter=30ms,queue=200ms";
        let [rtt, jitter, swing, queue] = [100, 30, 1000, 200].map(Duration::from_millis);
        let spec = Spec { rtt, jitter, loss: 0.02, bytes_per_second: [1e6, 1e5], swing, queue };
        assert_eq!(text.parse::<Spec>().unwrap(), spec);
        assert_eq!(spec.to_string().parse::<Spec>().unwrap(), spec);
        assert_eq!(spec.bytes_by(Duration::from_millis(3500)), 2.15e6);
    }

    #[test]
    fn a_mistake_is_named_with_its_remedy() {
        for (text, remedy) in [
            ("", "KEY=VALUE"),
            ("rtt=100", "with its unit"),
            ("rtt=1h", "up to 10s"),
            ("loss=101%", "from 0 to 100"),
            ("rate=20", "such as 20mbit"),
            ("rate=1mbit..nanmbit", "such as 20mbit"),
            ("swing=0s", "above zero"),
            ("jiter=1ms", "jitter"),
        ] {
            let error = text.parse::<Spec>().unwrap_err().to_string();
            assert!(error.contains(remedy), "{text}: {error}");
        }
    }
}
