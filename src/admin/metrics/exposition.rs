//! One scrape's series, and their text.

use std::fmt::{self, Display, Write};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabelValue, LabelValueEncoder, NoLabelSet,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::engine::meter::{BUCKETS_US, Histogram};

/// Prometheus's own text format, which every scraper and `promtool` reads.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Debug, Default)]
pub struct Exposition(Vec<Family>);

#[derive(Debug)]
pub struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Vec<(&'static str, Escaped)>, f64)>,
    histogram: Option<Box<Histogram>>,
}

/// A label's value. The library writes them as they are.
#[derive(Debug)]
struct Escaped(String);

impl Exposition {
    /// `name` ends in `_total`.
    pub fn counter(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        self.family(name, help, MetricType::Counter)
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Family {
        self.family(name, help, MetricType::Gauge)
    }

    pub fn histogram(&mut self, name: &'static str, help: &'static str, histogram: Histogram) {
        self.family(name, help, MetricType::Histogram).histogram = Some(Box::new(histogram));
    }

    pub fn into_text(self) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        encode_registry(&mut text, &registry).expect("a string takes any text");
        text
    }

    fn family(&mut self, name: &'static str, help: &'static str, kind: MetricType) -> &mut Family {
        self.0.push(Family { name, help, kind, series: Vec::new(), histogram: None });
        self.0.last_mut().expect("it was just added")
    }
}

impl Family {
    pub fn set(&mut self, value: f64) {
        self.add(&[], value);
    }

    pub fn add(&mut self, labels: &[(&'static str, &dyn Display)], value: f64) -> &mut Family {
        let labels = labels.iter().map(|&(name, value)| (name, Escaped(value.to_string())));
        self.series.push((labels.collect(), value));
        self
    }
}

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for family in &self.0 {
            let mut metric =
                encoder.encode_descriptor(family.name, family.help, None, family.kind)?;
            // Counters are written as gauges are: OpenMetrics would add a second `_total`.
            for (labels, value) in &family.series {
                match labels.is_empty() {
                    true => metric.encode_gauge(value)?,
                    false => metric.encode_family(labels)?.encode_gauge(value)?,
                }
            }
            if let Some(histogram) = &family.histogram {
                let ends = BUCKETS_US.iter().map(|&micros| micros as f64 / 1e6).chain([f64::MAX]);
                let buckets: Vec<_> = ends.zip(histogram.counts).collect();
                let (sum, count) = (histogram.sum_seconds, histogram.count());
                metric.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
            }
        }
        Ok(())
    }
}

impl EncodeLabelValue for Escaped {
    fn encode(&self, encoder: &mut LabelValueEncoder) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '\\' | '"' | '\n' => write!(encoder, "{}", letter.escape_default()),
            _ => encoder.write_char(letter),
        })
    }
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
        assert_eq!(out.into_text(), expected);
    }
}
