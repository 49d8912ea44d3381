//! Tables and figures for people to read.

use std::io::{self, BufWriter, Write};

use unicode_width::UnicodeWidthStr;

use super::terminal;

/// A longer cell pushes the rest of its own row along, and leaves the other rows be.
const WIDEST_COLUMN: usize = 48;

/// Prints rows under their headings. A heading that starts with `>` is for a column of figures.
pub fn print<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    write(&mut out, headings, rows)?;
    out.flush()
}

fn write<const N: usize>(
    out: &mut impl Write,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_string());
    let safe = rows.into_iter().map(|row| row.map(|cell| terminal::safe(&cell).into_owned()));
    let rows: Vec<_> = [titles].into_iter().chain(safe).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].width()).max().unwrap_or(0).min(WIDEST_COLUMN)
    });
    let mut line = String::new();
    for row in rows {
        line.clear();
        for ((cell, width), heading) in row.iter().zip(widths).zip(headings) {
            let padding = width.saturating_sub(cell.width());
            let before = if heading.starts_with('>') { padding } else { 0 };
            line.extend(std::iter::repeat_n(' ', before));
            line.push_str(cell);
            line.extend(std::iter::repeat_n(' ', padding - before + 2));
        }
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// Three significant digits, or all of a whole part that is longer.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

fn scaled(mut value: f64, steps: &[(&str, f64)], last: &str) -> String {
    for &(unit, next) in steps {
        if value.abs() < next - 0.5 {
            let figure = if unit == "B" { format!("{value:.0}") } else { figure(value) };
            return format!("{figure} {unit}");
        }
        value /= next;
    }
    format!("{} {last}", figure(value))
}

pub fn time(seconds: f64) -> String {
    let steps = [("µs", 1e3), ("ms", 1e3), ("s", 60.0), ("min", 60.0), ("h", 24.0)];
    scaled(seconds * 1e6, &steps, "d")
}

pub fn bytes(count: f64) -> String {
    scaled(count, &[("B", 1e3), ("kB", 1e3), ("MB", 1e3), ("GB", 1e3)], "TB")
}

pub fn or_dash(cell: Option<String>) -> String {
    cell.filter(|cell| !cell.is_empty()).unwrap_or_else(|| "-".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_what_a_terminal_shows() {
        let mut out = Vec::new();
        let rows = [["/温度", "5"], ["/a\u{202e}", "1200"]].map(|row| row.map(String::from));
        write(&mut out, ["FLOW", ">HZ"], rows).unwrap();
        let expected = "FLOW          HZ\n/温度          5\n/a\\u{202e}  1200\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }

    #[test]
    fn figures_take_the_unit_that_suits_them() {
        let times = [0.0, 0.000_25, 0.999_9, -90.0, 864_000.0].map(time);
        assert_eq!(times, ["0 µs", "250 µs", "1.00 s", "-1.50 min", "10.0 d"]);
        assert_eq!([12.0, 12_800.0, 3e15].map(bytes), ["12 B", "12.8 kB", "3000 TB"]);
    }
}
