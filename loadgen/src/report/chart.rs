//! Line charts as inline SVG, which need no script and print as they look.

use std::fmt::Write;

use flowhub::cli::terminal::safe;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 270.0;
/// The plot's edges.
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 28.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 46.0;
/// The style sheet has this many colours.
const COLOURS: usize = 8;

pub struct Chart {
    pub title: &'static str,
    pub x: Axis,
    pub x_title: &'static str,
    pub y: Axis,
    pub series: Vec<Series>,
}

/// With the way that its values are written.
#[derive(Clone, Copy)]
pub enum Axis {
    /// Always includes zero.
    Linear(fn(f64) -> String),
    Log(fn(f64) -> String),
    /// Percentiles, with the same room for each further nine.
    Nines,
}

pub struct Series {
    label: String,
    mark: Mark,
    points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Line,
    DottedLine,
    Crosses,
    Dashes,
}

/// An axis fitted to its values. Its ticks are in stretched units, and the outer ones are its ends.
struct Scale {
    axis: Axis,
    ticks: Vec<f64>,
    pixels: (f64, f64),
}

/// Displays as text, in an element or a quoted attribute alike.
pub struct Text<'a>(pub &'a str);

impl std::fmt::Display for Text<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        safe(self.0).chars().try_for_each(|character| match character {
            '<' | '>' | '&' | '"' | '\'' => write!(formatter, "&#{};", u32::from(character)),
            _ => formatter.write_char(character),
        })
    }
}

impl Series {
    pub fn new(label: &str, mark: Mark, mut points: Vec<(f64, f64)>) -> Series {
        points.sort_by(|first, second| first.0.total_cmp(&second.0));
        Series { label: label.into(), mark, points }
    }
}

impl Chart {
    pub fn html(&self) -> String {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x = Scale::new(self.x, points().map(|point| point.0), (LEFT, RIGHT));
        let y = Scale::new(self.y, points().map(|point| point.1), (BOTTOM, TOP));
        let title = Text(self.title);
        let mut html = format!(
            "<figure><figcaption>{title}</figcaption>\
             <svg viewBox='0 0 {WIDTH} {HEIGHT}' role='img' aria-label='{title}'>"
        );
        for (at, label) in y.labels() {
            _ = write!(html, "<path class='grid' d='M{LEFT} {at:.1}H{RIGHT}'/>");
            _ = write!(html, "<text class='y' x='{}' y='{at:.1}'>{label}</text>", LEFT - 8.0);
        }
        for (at, label) in x.labels() {
            _ = write!(html, "<path class='grid' d='M{at:.1} {TOP}V{BOTTOM}'/>");
            _ = write!(html, "<text x='{at:.1}' y='{}'>{label}</text>", BOTTOM + 18.0);
        }
        let (middle, x_title) = ((LEFT + RIGHT) / 2.0, Text(self.x_title));
        _ = write!(html, "<text x='{middle}' y='{}'>{x_title}</text>", HEIGHT - 6.0);

        let mut legend = String::new();
        for (index, series) in self.series.iter().enumerate().filter(|it| !it.1.points.is_empty()) {
            let (class, symbol) = match series.mark {
                Mark::Dashes => ("dashes".into(), "╌"),
                Mark::Crosses => (format!("c{}", index % COLOURS), "✕"),
                Mark::Line | Mark::DottedLine => (format!("c{}", index % COLOURS), "●"),
            };
            _ = write!(html, "<g class='{class}'>{}</g>", series.svg(&x, &y));
            _ = write!(legend, "<li><b class='{class}'>{symbol}</b> {}</li>", Text(&series.label));
        }
        html + &format!("</svg><ul class='legend'>{legend}</ul></figure>\n")
    }
}

impl Series {
    fn svg(&self, x: &Scale, y: &Scale) -> String {
        let place = |point: &(f64, f64)| format!("{:.1} {:.1}", x.pixel(point.0), y.pixel(point.1));
        let mut svg = String::new();
        if self.mark != Mark::Crosses {
            _ = write!(
                svg,
                "<path d='M{}'/>",
                Vec::from_iter(self.points.iter().map(place)).join("L")
            );
        }
        let (class, shape) = match self.mark {
            Mark::Dashes => return svg,
            Mark::Crosses => ("cross", "m-4 -4l8 8m0 -8l-8 8"),
            Mark::Line if self.points.len() > 1 => ("dot hidden", "h0"),
            Mark::Line | Mark::DottedLine => ("dot", "h0"),
        };
        for point in &self.points {
            let tip =
                format!("{}: {} at {}", self.label, y.axis.write(point.1), x.axis.write(point.0));
            let (start, tip) = (place(point), Text(&tip));
            _ = write!(
                svg,
                "<path class='{class}' d='M{start}{shape}'><title>{tip}</title></path>"
            );
        }
        svg
    }
}

impl Axis {
    fn stretch(self, value: f64) -> f64 {
        match self {
            Axis::Linear(_) => value,
            Axis::Log(_) => value.max(0.001).log10(),
            Axis::Nines => -(1.0 - value / 100.0).log10(),
        }
    }

    fn unstretch(self, stretched: f64) -> f64 {
        match self {
            Axis::Linear(_) => stretched,
            Axis::Log(_) => 10f64.powf(stretched),
            Axis::Nines => 100.0 * (1.0 - 10f64.powf(-stretched)),
        }
    }

    fn write(self, value: f64) -> String {
        let text = match self {
            Axis::Linear(write) | Axis::Log(write) => write(value),
            Axis::Nines => {
                format!("{value:.*}%", self.stretch(value).round().max(2.0) as usize - 1)
            }
        };
        // A round value needs no trailing zeros.
        let (number, unit) = text.split_at(text.find([' ', '%']).unwrap_or(text.len()));
        match number.contains('.') {
            true => format!("{}{unit}", number.trim_end_matches('0').trim_end_matches('.')),
            false => text,
        }
    }
}

impl Scale {
    fn new(axis: Axis, values: impl Iterator<Item = f64>, pixels: (f64, f64)) -> Scale {
        let stretched = values.map(|value| (axis.stretch(value), axis.stretch(value)));
        let (mut low, mut high) =
            stretched.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let mut step = 1.0;
        if let Axis::Linear(write) = axis {
            (low, high) =
                (low.min(0.0), if low == 0.0 && high == 0.0 { 1.0 } else { high.max(0.0) });
            let rough = (high - low) / 5.0;
            let power = 10f64.powf(rough.log10().floor());
            let steps = [1.0, 2.0, 5.0, 10.0].map(|step| step * power);
            step = steps.into_iter().find(|&step| step >= rough).unwrap_or(rough);
            // Whole things, such as robots, have no ticks between them.
            if step < 1.0 && write(0.1) == write(0.0) {
                step = 1.0;
            }
        }
        let first = (low / step).floor() as i64;
        let last = ((high / step - 1e-6).ceil() as i64).max(first + 1);
        Scale { axis, ticks: (first..=last).map(|tick| tick as f64 * step).collect(), pixels }
    }

    fn pixel(&self, value: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let share = (self.axis.stretch(value) - low) / (high - low);
        self.pixels.0 + share * (self.pixels.1 - self.pixels.0)
    }

    fn labels(&self) -> impl Iterator<Item = (f64, String)> {
        let values = self.ticks.iter().map(|&tick| self.axis.unstretch(tick));
        values.map(|value| (self.pixel(value), Text(&self.axis.write(value)).to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numbers::{count, percent, time};

    fn labels(axis: Axis, values: &[f64]) -> String {
        let scale = Scale::new(axis, values.iter().copied(), (0.0, 100.0));
        assert!(values.iter().all(|&value| (-0.01..100.01).contains(&scale.pixel(value))));
        Vec::from_iter(scale.labels().map(|label| label.1)).join(" | ")
    }

    #[test]
    fn ticks_are_round_and_enclose_the_values() {
        assert_eq!(labels(Axis::Linear(count), &[300.0, 5200.0]), "0 | 2,000 | 4,000 | 6,000");
        assert_eq!(labels(Axis::Linear(count), &[2.0]), "0 | 1 | 2");
        assert_eq!(labels(Axis::Linear(percent), &[0.0]), "0% | 0.2% | 0.4% | 0.6% | 0.8% | 1%");
        assert_eq!(labels(Axis::Log(time), &[45.0, 1200.0]), "10 µs | 100 µs | 1 ms | 10 ms");
        assert_eq!(labels(Axis::Nines, &[0.0, 99.99]), "0% | 90% | 99% | 99.9% | 99.99%");
        assert_eq!(labels(Axis::Log(time), &[]), "1 µs | 10 µs");
    }
}
