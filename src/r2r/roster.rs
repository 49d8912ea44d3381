//! A list of units to enrol, from a CSV file as a spreadsheet saves it.

use super::{Function, NameError, Permission, Serial};
pub use crate::spreadsheet::RosterError;
use crate::spreadsheet::{self, DELIMITERS, MAX_TITLE_ROWS, entries, records};

/// Four times the units that one node can register.
pub const MAX_ENROLLED: usize = spreadsheet::MAX_ROWS;
const EMPTY: &str =
    "the file lists no unit; give it a `serial` column, and a `functions` column if wanted";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub serial: Serial,
    pub functions: Vec<Function>,
    /// `None` where the file does not say.
    pub permission: Option<Permission>,
}

/// Reads every row, or none. Without a header, a row is a serial followed by its functions.
pub fn parse(bytes: &[u8]) -> Result<Vec<Row>, RosterError> {
    let text = spreadsheet::text(bytes)?;
    let layout = DELIMITERS.into_iter().find_map(|delimiter| Layout::headed(text, delimiter));
    let layout = layout.unwrap_or_else(|| Layout::headless(text));
    let has = |column| layout.columns.contains(&column);
    if has(Column::Other) && !has(Column::Functions) {
        let cause =
            "the header has other columns but no functions column; name or add one `functions`";
        return Err(RosterError::Missing(cause));
    }
    let serials = layout.columns.iter().position(|&column| column == Column::Serial).unwrap_or(0);
    spreadsheet::check_comments(text, layout.delimiter, serials, |it| read_serial(it).is_ok())?;
    let rows = entries(text, layout.delimiter, layout.skipped_rows);
    let rows = rows.map(|(line, cells)| (line, layout.read(&cells)));
    let rows = spreadsheet::collect(rows, |row| row.serial.as_str())?;
    if rows.is_empty() { Err(RosterError::Missing(EMPTY)) } else { Ok(rows) }
}

struct Layout {
    delimiter: u8,
    skipped_rows: usize,
    /// One for each column of the header. Cells past them are functions if the last one is.
    columns: Vec<Column>,
}

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Serial,
    Functions,
    Permission,
    Other,
}

impl Layout {
    /// The layout under a header that this delimiter shows.
    fn headed(text: &str, delimiter: u8) -> Option<Layout> {
        let rows = records(text, delimiter).take(MAX_TITLE_ROWS).map(|(_, cells)| cells);
        let titles = rows.take_while(|cells| !cells.iter().any(|cell| holds_serial(cell)));
        titles.enumerate().find_map(|(row, cells)| {
            let named = cells.iter().rposition(|cell| !cell.is_empty())? + 1;
            let columns: Vec<_> = cells[..named].iter().map(|cell| Column::named(cell)).collect();
            let is_header = columns.contains(&Column::Serial);
            is_header.then_some(Layout { delimiter, skipped_rows: row + 1, columns })
        })
    }

    /// Without a header, the delimiter is whichever follows the first serial.
    fn headless(text: &str) -> Layout {
        let starts_with_serial = |&delimiter: &u8| {
            entries(text, delimiter, 0)
                .next()
                .is_some_and(|(_, cells)| read_serial(&cells[0]).is_ok())
        };
        let fits = DELIMITERS.into_iter().filter(starts_with_serial);
        let delimiter = fits.min_by_key(|&byte| !text.contains(char::from(byte))).unwrap_or(b',');
        Layout { delimiter, skipped_rows: 0, columns: vec![Column::Serial, Column::Functions] }
    }

    fn read(&self, cells: &[String]) -> Result<Row, String> {
        let (mut serial, mut functions, mut permission) = (None, Vec::new(), None);
        let message = |error: NameError| error.to_string();
        for (index, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
            match self
                .columns
                .get(index)
                .or(self.columns.last().filter(|&&c| c == Column::Functions))
            {
                Some(Column::Serial) if serial.is_some() => {
                    return Err("keep one serial column".into());
                }
                Some(Column::Serial) => serial = Some(read_serial(cell)?),
                Some(Column::Functions | Column::Other)
                    if cell.lines().skip(1).any(holds_serial) =>
                {
                    return Err("a quote is never closed, and takes in the rows below".into());
                }
                Some(Column::Functions) => functions.push(cell.as_str()),
                Some(Column::Permission) => permission = Some(cell.parse().map_err(message)?),
                Some(Column::Other) => {}
                None => return Err("a cell is past the header's columns; quote lists".into()),
            }
        }
        let serial = serial.ok_or("the serial is missing; fill it in or remove the row")?;
        let functions = Function::parse_list(&functions.join(",")).map_err(message)?;
        Ok(Row { serial, functions, permission })
    }
}

impl Column {
    fn named(header: &str) -> Column {
        let name: String = header.to_lowercase().matches(char::is_alphabetic).collect();
        let is_one_cell = !header.bytes().any(|byte| DELIMITERS.contains(&byte));
        match name.as_str() {
            "serial" | "serials" | "serialnumber" | "serialno" | "sn" | "序列号" if is_one_cell => {
                Column::Serial
            }
            "function" | "functions" | "功能" => Column::Functions,
            "permission" | "permissions" | "权限" => Column::Permission,
            _ => Column::Other,
        }
    }
}

fn holds_serial(line: &str) -> bool {
    line.as_bytes()
        .split(|byte| DELIMITERS.contains(byte))
        .any(|cell| Serial::from_bytes(cell).is_some())
}

fn read_serial(cell: &str) -> Result<Serial, String> {
    let text = spreadsheet::unmarked(cell);
    text.parse().map_err(|error: NameError| match text.replace(',', ".").parse::<f64>() {
        Ok(_) => format!("{error}; if a spreadsheet made it a number, format the column as text"),
        Err(_) => error.to_string(),
    })
}
