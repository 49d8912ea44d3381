//! The headline leads as a small picture that stands alone, on a light page or a dark one.

use std::fmt::Write;

use super::{Comparison, Ratio};
use crate::report::chart::Text;

const WIDTH: f64 = 800.0;
const TOP: f64 = 46.0;
const ROW_HEIGHT: f64 = 42.0;
const BAR_HEIGHT: f64 = 24.0;
/// Where the bars start, and the length of the longest.
const LEFT: f64 = 430.0;
const LONGEST: f64 = 280.0;
const TITLE: &str = "flowhub against the best peer: times better";
/// The classes are its own, since a page that holds it has styles for charts.
const STYLE: &str = "svg.leads text{font:13px system-ui,sans-serif;fill:#1c2128;text-anchor:start}\
    svg.leads text.strong{font-weight:600}svg.leads text.faint{font-size:12px;fill:#59636e}";

/// `None` if no peer ran.
pub fn svg(comparison: &Comparison) -> Option<String> {
    let headlines = comparison.headlines();
    let largest = headlines.iter().map(|(_, ratio)| ratio.lead).reduce(f64::max)?;
    let unit = LONGEST / largest.max(1.0);
    let bottom = TOP + ROW_HEIGHT * headlines.len() as f64;
    let height = bottom + 24.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' class='leads' width='{WIDTH}' \
         viewBox='0 0 {WIDTH} {height}' role='img' aria-label='{TITLE}'>\n<style>{STYLE}</style>\n\
         <rect width='{WIDTH}' height='{height}' rx='6' fill='#fff'/>\n"
    );
    svg += &text("strong", (16.0, 26.0), TITLE);
    for (row, (name, ratio)) in headlines.into_iter().enumerate() {
        let Ratio { measure, flowhub, other, lead } = *ratio;
        let (top, length) = (TOP + ROW_HEIGHT * row as f64, lead * unit);
        let [ours, theirs] = [flowhub, other].map(|score| score.write_with_loss(measure));
        let colour = if lead >= 1.0 { "#2f7ed8" } else { "#e0662b" };
        svg += &text("", (16.0, top + 11.0), &format!("{name:.20}: {}", measure.title()));
        let figures = format!("{ours}; {} {theirs}", other.server.name());
        svg += &text("faint", (16.0, top + 26.0), &figures);
        _ = writeln!(
            svg,
            "<rect x='{LEFT}' y='{top}' width='{length:.1}' height='{BAR_HEIGHT}' fill='{colour}'/>"
        );
        svg += &text("strong", (LEFT + length.max(unit) + 8.0, top + 17.0), &ratio.to_string());
    }
    let (level, from, to) = (LEFT + unit, TOP - 6.0, bottom - 8.0);
    _ = writeln!(
        svg,
        "<line x1='{level:.1}' x2='{level:.1}' y1='{from}' y2='{to}' stroke='#1c2128' \
         stroke-dasharray='4 3'/>"
    );
    Some(svg + &text("faint", (level - 8.0, bottom + 8.0), "1×: level") + "</svg>\n")
}

fn text(class: &str, (x, y): (f64, f64), text: &str) -> String {
    format!("<text class='{class}' x='{x:.1}' y='{y}'>{}</text>\n", Text(text))
}
