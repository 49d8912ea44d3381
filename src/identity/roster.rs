//! A list of clients to enroll, from a CSV file as a spreadsheet saves it.

use std::cmp::Reverse;

use super::{Role, check_name};
use crate::spreadsheet::{self, DELIMITERS, MAX_TITLE_ROWS, RosterError, entries, records};

const EMPTY: &str = "the file lists no one; give it a `name` column, and a `role` column if wanted";
const NO_HEADER: &str =
    "no column is headed `name`; put that over the names, and `role` over any roles";

/// In lower case, with only their letters and digits. Of two in one header, the earlier here wins.
const NAME_HEADINGS: [&str; 11] = [
    "name",
    "names",
    "robotname",
    "clientname",
    "identity",
    "名称",
    "hostname",
    "robot",
    "robots",
    "robotid",
    "id",
];
const ROLE_HEADINGS: [&str; 3] = ["role", "roles", "角色"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub line: u64,
    pub name: String,
    /// `None` where the file does not say.
    pub role: Option<Role>,
}

/// Reads every row, or none. Without a header, a row is a name and perhaps a role.
pub fn parse(bytes: &[u8]) -> Result<Vec<Row>, RosterError> {
    let text = spreadsheet::text(bytes)?;
    let layout = Layout::headed(text).map_or_else(|| Layout::headless(text), Ok)?;
    let above = || records(text, layout.delimiter).take(layout.skipped_rows.saturating_sub(1));
    // Under `role`, "robot" is a value and no heading.
    let is_role = |cell: &String| ROLE_HEADINGS.contains(&&*heading(cell));
    if layout.role.is_none()
        && above().any(|(_, cells)| cells.get(layout.name).is_some_and(is_role))
    {
        return Err(RosterError::Missing(NO_HEADER));
    }
    let is_entry = |cells: &[String]| cells.get(layout.name).is_some_and(|it| is_numbered_name(it));
    if let Some((line, _)) = above().find(|(_, cells)| is_entry(cells)) {
        let cause = "this row is above the header, as after sorting; move it below, or remove it";
        return Err(RosterError::Line(line, cause.into()));
    }
    spreadsheet::check_comments(text, layout.delimiter, layout.name, |it| check_name(it).is_ok())?;
    let rows = entries(text, layout.delimiter, layout.skipped_rows)
        // Pasting one sheet under another repeats the header.
        .filter(|(_, cells)| *cells != layout.header)
        .map(|(line, cells)| (line, layout.read(line, &cells)));
    let rows = spreadsheet::collect(rows, |row| &row.name)?;
    if rows.is_empty() { Err(RosterError::Missing(EMPTY)) } else { Ok(rows) }
}

struct Layout {
    delimiter: u8,
    skipped_rows: usize,
    header: Vec<String>,
    name: usize,
    role: Option<usize>,
}

impl Layout {
    /// A title such as "Robots" reads as a header too, so the likeliest candidate is taken.
    fn headed(text: &str) -> Option<Layout> {
        let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
            let rows = records(text, delimiter).take(MAX_TITLE_ROWS).enumerate();
            rows.filter_map(move |(row, (_, cells))| Layout::under(delimiter, row, cells))
        });
        let weakness = |(rank, layout): &(usize, Layout)| {
            let columns = layout.header.iter().filter(|cell| !cell.is_empty()).count();
            (layout.role.is_none(), *rank, Reverse(columns), Reverse(layout.header.len()))
        };
        candidates.min_by_key(weakness).map(|(_, layout)| layout)
    }

    /// With the rank of its name's heading.
    fn under(delimiter: u8, row: usize, header: Vec<String>) -> Option<(usize, Layout)> {
        let headings: Vec<_> = header.iter().map(|cell| heading(cell)).collect();
        let column = |wanted: &&str| headings.iter().position(|heading| heading == wanted);
        let role = ROLE_HEADINGS.iter().find_map(column);
        let mut ranked = NAME_HEADINGS.iter().enumerate();
        let (rank, name) = ranked.find_map(|(rank, wanted)| Some((rank, column(wanted)?)))?;
        // After a name, "robot" is its role.
        let is_role = name > 0 && role.is_none() && headings[name] == "robot";
        let is_role = is_role && headings[..name].iter().any(|heading| !heading.is_empty());
        (!is_role)
            .then_some((rank, Layout { delimiter, skipped_rows: row + 1, header, name, role }))
    }

    /// The first row must show that it is data, or an unknown heading would be enrolled.
    fn headless(text: &str) -> Result<Layout, RosterError> {
        entries(text, b',', 0).next().ok_or(RosterError::Missing(EMPTY))?;
        let starts_with_data = |&delimiter: &u8| {
            entries(text, delimiter, 0).next().is_some_and(|(_, cells)| {
                let has_role = cells.get(1).is_some_and(|cell| cell.parse::<Role>().is_ok());
                has_role || is_numbered_name(&cells[0])
            })
        };
        let fits = DELIMITERS.into_iter().filter(starts_with_data);
        let delimiter = fits.min_by_key(|&byte| !text.contains(char::from(byte)));
        let delimiter = delimiter.ok_or(RosterError::Missing(NO_HEADER))?;
        Ok(Layout { delimiter, skipped_rows: 0, header: Vec::new(), name: 0, role: Some(1) })
    }

    fn read(&self, line: u64, cells: &[String]) -> Result<Row, String> {
        let cell = |column: usize| cells.get(column).map_or("", |cell| spreadsheet::unmarked(cell));
        let delimiter = char::from(self.delimiter);
        let is_row = |line: &str| line.matches(delimiter).count() + 1 >= self.header.len().max(2);
        if cells.iter().any(|cell| cell.lines().skip(1).any(is_row)) {
            return Err("a quote is never closed, and takes in the rows below".into());
        }
        let name = cell(self.name);
        if name.is_empty() {
            return Err("the name is missing; fill it in or remove the row".into());
        }
        let shown: String = name.chars().take(80).collect();
        check_name(name).map_err(|error| format!("{shown:?}: {error}"))?;
        if ["total", "totals", "sum"]
            .iter()
            .chain(&NAME_HEADINGS)
            .any(|&word| word == heading(name))
        {
            return Err(format!("{name:?} reads as a heading or a sum; remove the row"));
        }
        let role = self.role.map(cell).filter(|role| !role.is_empty());
        let hint = if self.header.is_empty() { "; with other columns, add a header" } else { "" };
        let role =
            role.map(|role| role.parse().map_err(|error| format!("{role:?}: {error}{hint}")));
        Ok(Row { line, name: name.into(), role: role.transpose()? })
    }
}

/// Empty for a cell that is several, split at the wrong delimiter.
fn heading(cell: &str) -> String {
    let is_one_cell = !cell.bytes().any(|byte| DELIMITERS.contains(&byte));
    cell.to_lowercase().matches(|letter: char| is_one_cell && letter.is_alphanumeric()).collect()
}

/// A robot's name nearly always has a digit, and a heading seldom does.
fn is_numbered_name(cell: &str) -> bool {
    let name = spreadsheet::unmarked(cell);
    check_name(name).is_ok() && name.contains(|letter: char| letter.is_ascii_digit())
}
