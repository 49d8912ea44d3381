//! Leads as a picture that stands alone, on a light page or a dark one.

use std::fmt::Write;

use super::Ratio;
use crate::report::chart::Text;

const WIDTH: f64 = 950.0;
const TOP: f64 = 62.0;
const ROW_HEIGHT: f64 = 21.0;
const BAR_HEIGHT: f64 = 15.0;
/// The edges of the plot.
const LEFT: f64 = 340.0;
const RIGHT: f64 = 580.0;
const TITLE: &str = "flowhub against the best peer: times better";
const KEY: &str = "flowhub encrypts. A bar is its lead over the best peer, and an orange one is a \
                   peer's win.";
const TLS_KEY: &str = " ◆ is its lead over the best peer with TLS.";
/// The classes are its own, since a page that holds it has styles for charts.
const STYLE: &str = "svg.leads text{font:12px system-ui,sans-serif;fill:#1c2128;text-anchor:start}\
    svg.leads text.strong{font-weight:600}svg.leads text.faint,svg.leads text.tick{fill:#59636e}\
    svg.leads text.tick,svg.leads text.mark{text-anchor:middle}";

pub struct Bar {
    /// The heading that it goes under, if not empty.
    pub group: &'static str,
    pub label: String,
    pub ratio: Ratio,
    pub with_tls: Option<Ratio>,
}

/// The scale is logarithmic, so twice as good and half as good are equally long. `None` with no bars.
pub fn svg(bars: &[Bar]) -> Option<String> {
    let ratios = bars.iter().flat_map(|bar| bar.with_tls.into_iter().chain([bar.ratio]));
    let power = |ratio: Ratio| ratio.lead.log2().clamp(-7.0, 7.0);
    let low = ratios.clone().map(power).reduce(f64::min)?.floor().min(-1.0);
    let high = ratios.map(power).fold(1.0, f64::max).ceil();
    let place = |power: f64| LEFT + (RIGHT - LEFT) * (power - low) / (high - low);

    let (mut body, mut top) = (String::new(), TOP);
    for group in bars.chunk_by(|first, next| first.group == next.group) {
        if !group[0].group.is_empty() {
            body += &text("strong", (16.0, top + 17.0), group[0].group);
            top += ROW_HEIGHT + 4.0;
        }
        for Bar { label, ratio, with_tls, .. } in group {
            let Ratio { measure, flowhub, other, lead } = *ratio;
            let (end, level, line) = (place(power(*ratio)), place(0.0), top + 12.0);
            let (start, length) = (end.min(level), (end - level).abs().max(1.0));
            let colour = if lead >= 1.0 { "#2f7ed8" } else { "#e0662b" };
            body += &text("", (16.0, line), label);
            _ = writeln!(
                body,
                "<rect x='{start:.1}' y='{top}' width='{length:.1}' height='{BAR_HEIGHT}' fill='{colour}'/>"
            );
            body.extend(with_tls.map(|ratio| text("mark", (place(power(ratio)), line), "◆")));
            body += &text("strong", (RIGHT + 12.0, line), &ratio.to_string());
            let [ours, theirs] = [flowhub, other].map(|score| measure.write(score.value));
            let figures = format!("{ours}; {} {theirs}", other.server.name());
            body += &text("faint", (RIGHT + 86.0, line), &figures);
            top += ROW_HEIGHT;
        }
    }

    let height = top + 26.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' class='leads' width='{WIDTH}' \
         viewBox='0 0 {WIDTH} {height}' role='img' aria-label='{TITLE}'>\n<style>{STYLE}</style>\n\
         <rect width='{WIDTH}' height='{height}' rx='6' fill='#fff'/>\n"
    );
    let tls_key = if bars.iter().any(|bar| bar.with_tls.is_some()) { TLS_KEY } else { "" };
    svg += &text("strong", (16.0, 26.0), TITLE);
    svg += &text("faint", (16.0, 44.0), &format!("{KEY}{tls_key}"));
    for power in low as i32..=high as i32 {
        let (at, colour) = (place(power.into()), if power == 0 { "#1c2128" } else { "#dde2e8" });
        _ = writeln!(
            svg,
            "<line x1='{at:.1}' x2='{at:.1}' y1='{TOP}' y2='{top}' stroke='{colour}'/>"
        );
        let label =
            if power < 0 { format!("1/{}", 1 << -power) } else { format!("{}×", 1 << power) };
        svg += &text("tick", (at, top + 15.0), &label);
    }
    Some(svg + &body + "</svg>\n")
}

fn text(class: &str, (x, y): (f64, f64), text: &str) -> String {
    format!("<text class='{class}' x='{x:.1}' y='{y}'>{}</text>\n", Text(text))
}
