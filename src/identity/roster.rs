//! A list of clients to enroll, from a CSV file as a spreadsheet saves it.

use std::cmp::Reverse;

use super::{Role, Scope, check_name};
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
const SCOPE_HEADINGS: [&str; 6] =
    ["scope", "scopes", "robotscope", "allowedrobots", "范围", "robots"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub line: u64,
    pub name: String,
    /// `None` where the file does not say.
    pub role: Option<Role>,
    pub scope: Option<Scope>,
}

#[derive(Debug)]
pub struct Roster {
    pub rows: Vec<Row>,
    /// Which columns were read and which were not, in a sentence.
    pub columns: String,
}

/// Reads every row, or none. Without a header, a row is a name and perhaps a role.
pub fn parse(bytes: &[u8]) -> Result<Roster, RosterError> {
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
    let mut cells = entries(text, layout.delimiter, layout.skipped_rows)
        // Pasting one sheet under another repeats the header.
        .filter(|(_, cells)| *cells != layout.header)
        .peekable();
    let rows = std::iter::from_fn(|| {
        let (line, row) = cells.next()?;
        let heads_names = cells.peek().is_some_and(|(_, next)| is_entry(next));
        Some((line, layout.read(line, &row, heads_names)))
    });
    let rows = spreadsheet::collect(rows, |row| &row.name)?;
    if rows.is_empty() {
        return Err(RosterError::Missing(EMPTY));
    }
    Ok(Roster { rows, columns: layout.describe() })
}

struct Layout {
    delimiter: u8,
    skipped_rows: usize,
    header: Vec<String>,
    name: usize,
    role: Option<usize>,
    scope: Option<usize>,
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
        let scope = SCOPE_HEADINGS.iter().filter_map(column).find(|&column| column != name);
        (!is_role).then_some((
            rank,
            Layout { delimiter, skipped_rows: row + 1, header, name, role, scope },
        ))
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
        Ok(Layout {
            delimiter,
            skipped_rows: 0,
            header: Vec::new(),
            name: 0,
            role: Some(1),
            scope: None,
        })
    }

    fn describe(&self) -> String {
        if self.header.is_empty() {
            return "the file has no header: names are from column 1, and roles from column 2"
                .into();
        }
        let used = [("names", Some(self.name)), ("roles", self.role), ("scopes", self.scope)];
        let from = |&(what, column): &(&str, Option<usize>)| {
            Some(format!("{what} from the column {:.40?}", self.header[column?]))
        };
        let is_ignored = |column| used.iter().all(|it| it.1 != Some(column));
        let others =
            self.header.iter().enumerate().filter(|it| is_ignored(it.0) && !it.1.is_empty());
        let others = Vec::from_iter(others.take(20).map(|(_, heading)| format!("{heading:.40?}")));
        let ignored = if others.is_empty() {
            String::new()
        } else {
            format!("; ignored {}", others.join(", "))
        };
        format!("took {}{ignored}", Vec::from_iter(used.iter().filter_map(from)).join(", "))
    }

    /// `heads_names` says that the next row has what is plainly a robot's name.
    fn read(&self, line: u64, cells: &[String], heads_names: bool) -> Result<Row, String> {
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
        let is_alone = cells.iter().filter(|cell| !cell.is_empty()).count() == 1;
        let is_title = name.starts_with(char::is_uppercase) || name.ends_with('s');
        let has_columns = self.header.len().max(cells.len()) > 1;
        if heads_names && is_alone && has_columns && is_title && !is_numbered_name(name) {
            return Err(format!(
                "{name:?} reads as the title of a section; remove the row or, if it is a client, \
                 fill in another of its cells"
            ));
        }
        // A scope that is passed over would leave its operator with every robot.
        let unheaded = cells.iter().skip(self.header.len().max(2));
        if unheaded
            .filter(|cell| !cell.is_empty())
            .any(|it| self.scope.is_some() || it.ends_with('*'))
        {
            return Err("a cell has no heading; head a scope with `robots`, and put a scope of \
                        several patterns in quotes"
                .into());
        }
        let scope = self.scope.map(cell).filter(|scope| !scope.is_empty());
        let scope =
            scope.map(|it| it.parse::<Scope>().map_err(|error| error.to_string())).transpose()?;
        let role = self.role.map(cell).filter(|role| !role.is_empty());
        let hint = if self.header.is_empty() { "; with other columns, add a header" } else { "" };
        let role =
            role.map(|role| role.parse().map_err(|error| format!("{role:?}: {error}{hint}")));
        Ok(Row { line, name: name.into(), role: role.transpose()?, scope })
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
