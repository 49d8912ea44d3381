//! One scrape's series, in Prometheus's own text format, which every scraper and `promtool` reads.

use std::fmt::{Display, Write};

use crate::engine::meter::{BUCKETS_US, Histogram};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
pub struct Exposition {
    pub text: String,
}

/// The series of one name.
pub struct Family<'a> {
    name: &'static str,
    text: &'a mut String,
}

impl Exposition {
    /// `name` ends in `_total`.
    pub fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, help, "counter")
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, help, "gauge")
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, histogram: Histogram) {
        let text = self.family(name, help, "histogram").text;
        _ = writeln!(text, "{name}_sum {}", decimal(histogram.sum_seconds));
        _ = writeln!(text, "{name}_count {}", histogram.count());
        let ends = BUCKETS_US.iter().map(|&micros| decimal(micros as f64 / 1e6));
        for (index, end) in ends.chain(["+Inf".into()]).enumerate() {
            let count: u64 = histogram.counts[..=index].iter().sum();
            _ = writeln!(text, "{name}_bucket{{le=\"{end}\"}} {count}");
        }
    }

    fn family(&mut self, name: &'static str, help: &str, kind: &str) -> Family<'_> {
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        Family { name, text: &mut self.text }
    }
}

impl Family<'_> {
    pub fn set(self, value: f64) {
        _ = writeln!(self.text, "{} {}", self.name, decimal(value));
    }

    pub fn add(&mut self, labels: &[(&str, &dyn Display)], value: f64) {
        let label = |(name, value): &(&str, &dyn Display)| {
            let value = value.to_string().replace('\\', r"\\");
            format!("{name}=\"{}\"", value.replace('"', "\\\"").replace('\n', r"\n"))
        };
        let labels = Vec::from_iter(labels.iter().map(label)).join(",");
        _ = writeln!(self.text, "{}{{{labels}}} {}", self.name, decimal(value));
    }
}

/// Always with a point, since `le="1"` and `le="1.0"` are different series.
fn decimal(value: f64) -> String {
    if value.fract() == 0.0 { format!("{value:.1}") } else { value.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_itself_or_start_a_line() {
        let mut out = Exposition::default();
        out.counter("a_total", "Help.").add(&[("name", &"x\"} 1\nb{c=\"\\")], 2.0);
        let series = r#"a_total{name="x\"} 1\nb{c=\"\\"} 2.0"#;
        let expected = format!("# HELP a_total Help.\n# TYPE a_total counter\n{series}\n");
        assert_eq!(out.text, expected);
    }

    #[test]
    fn a_bucket_counts_all_below_its_end() {
        let (mut out, mut histogram) = (Exposition::default(), Histogram::default());
        (histogram.counts[0], histogram.counts[17], histogram.sum_seconds) = (2, 1, 1.5);
        out.histogram("a", "Help.", histogram);
        let start = "# HELP a Help.\n# TYPE a histogram\na_sum 1.5\na_count 3\n";
        assert!(out.text.starts_with(start), "{}", out.text);
        for (end, count) in [("0.000005", 2), ("1.0", 2), ("2.0", 3), ("+Inf", 3)] {
            assert!(out.text.contains(&format!("a_bucket{{le=\"{end}\"}} {count}\n")), "{end}");
        }
    }
}
