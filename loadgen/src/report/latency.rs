//! A histogram as percentiles, as a curve, and in HdrHistogram's text format.

use std::fmt::Write;

use serde::Serialize;

use crate::load::Histogram;

/// Microseconds. The figures are `None` when nothing was recorded.
#[derive(Clone, Debug, Serialize)]
pub struct Latency {
    pub min: Option<f64>,
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
    pub p999: Option<f64>,
    pub max: Option<f64>,
    /// Pairs of a percentile and its value, as far into the tail as the samples reach.
    pub curve: Vec<(f64, f64)>,
    #[serde(skip)]
    pub histogram: Histogram,
}

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1e3
}

impl Latency {
    pub fn new(histogram: &Histogram) -> Latency {
        let known = |value: f64| (!histogram.is_empty()).then_some(value);
        let at = |quantile| micros(histogram.value_at_quantile(quantile));
        // Eight points for each nine.
        let tails = (0..).map(|step| 10f64.powf(-f64::from(step) / 8.0));
        let tails = tails.take_while(|tail| tail * histogram.len() as f64 >= 1.0);
        Latency {
            min: known(micros(histogram.min())),
            mean: known(histogram.mean() / 1e3),
            p50: known(at(0.5)),
            p90: known(at(0.9)),
            p99: known(at(0.99)),
            p999: known(at(0.999)),
            max: known(micros(histogram.max())),
            curve: tails.map(|tail| (100.0 * (1.0 - tail), at(1.0 - tail))).collect(),
            histogram: histogram.clone(),
        }
    }

    /// A percentile distribution in milliseconds, which HdrHistogram's plotters read.
    pub fn hgrm(&self) -> String {
        let (histogram, mut count) = (&self.histogram, 0);
        let mut text = String::from("       Value     Percentile TotalCount 1/(1-Percentile)\n\n");
        for step in histogram.iter_quantiles(5) {
            count += step.count_since_last_iteration();
            let (millis, quantile) =
                (step.value_iterated_to() as f64 / 1e6, step.quantile_iterated_to());
            _ = write!(text, "{millis:12.6} {quantile:.12} {count:10}");
            _ = match quantile < 1.0 {
                true => writeln!(text, " {:14.2}", 1.0 / (1.0 - quantile)),
                false => writeln!(text),
            };
        }
        let [mean, deviation, max] =
            [histogram.mean(), histogram.stdev(), histogram.max() as f64].map(|nanos| nanos / 1e6);
        _ = writeln!(text, "#[Mean    = {mean:12.6}, StdDeviation   = {deviation:12.6}]");
        _ = writeln!(text, "#[Max     = {max:12.6}, Total count    = {count:12}]");
        text
    }
}
