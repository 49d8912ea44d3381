//! CSV as spreadsheets save it: with any usual delimiter, titles, blank rows and stray quotes.

use std::collections::HashMap;

pub const MAX_ROWS: usize = 65_536;
pub const MAX_BYTES: usize = 32 << 20;
pub const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down a header may be, under a title.
pub const MAX_TITLE_ROWS: usize = 20;
/// As many as a spreadsheet can have.
const MAX_COLUMNS: usize = 16_384;
/// What a formula leaves in its cell when it fails.
const FORMULA_ERRORS: [&str; 7] =
    ["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"];

/// Why a list of clients or of units cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RosterError {
    #[error("the file is over 32 MiB or 65,536 rows; split it")]
    TooLarge,
    #[error("the file is not UTF-8 text; save it as \"CSV UTF-8\"")]
    Encoding,
    /// The file lacks rows, or a column.
    #[error("{0}")]
    Missing(&'static str),
    #[error("line {0}: {1}")]
    Line(u64, String),
}

/// Refuses what is not UTF-8 text, or is too large to be held in memory as rows.
pub fn text(bytes: &[u8]) -> Result<&str, RosterError> {
    if bytes.len() > MAX_BYTES {
        return Err(RosterError::TooLarge);
    }
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or(RosterError::Encoding)?.trim_start_matches('\u{feff}');
    let is_frequent =
        |delimiter: &u8| text.matches(char::from(*delimiter)).nth(MAX_COLUMNS - 1).is_some();
    for delimiter in DELIMITERS.into_iter().filter(is_frequent) {
        let mut reader = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        let (mut rest, mut cells, mut unused) = (text.as_bytes(), 0, [0; 1024]);
        while !rest.is_empty() {
            let (outcome, taken, _) = reader.read_field(rest, &mut unused);
            rest = &rest[taken..];
            if let csv_core::ReadFieldResult::Field { record_end } = outcome {
                cells = if record_end { 0 } else { cells + 1 };
            }
            if cells == MAX_COLUMNS {
                let cause = "the row is over the limit of 16,384 columns; remove the spare ones";
                return Err(RosterError::Line(reader.line(), cause.into()));
            }
        }
    }
    Ok(text)
}

/// Takes every row, each with its line number, or none. No two may have the same name.
pub fn collect<Row>(
    read: impl Iterator<Item = (u64, Result<Row, String>)>,
    name: impl Fn(&Row) -> &str,
) -> Result<Vec<Row>, RosterError> {
    let (mut rows, mut lines) = (Vec::new(), HashMap::new());
    for (line, row) in read {
        let row = row.map_err(|cause| RosterError::Line(line, cause))?;
        // Names that differ only in case would share a file on many a USB stick.
        if let Some(first) = lines.insert(name(&row).to_lowercase(), line) {
            let cause = format!("{} is also on line {first}; keep one of them", name(&row));
            return Err(RosterError::Line(line, cause));
        }
        rows.push(row);
        if rows.len() > MAX_ROWS {
            return Err(RosterError::TooLarge);
        }
    }
    Ok(rows)
}

/// Without the marks that tell a spreadsheet that digits are text.
pub fn unmarked(cell: &str) -> &str {
    cell.trim_start_matches(['\'', '=']).trim_matches('"')
}

/// The rows among which a header may be, each with its line number and trimmed cells. A `#` alone
/// may head a column of row numbers.
pub fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, Vec<String>)> {
    rows(text, delimiter).filter(|(_, cells)| !is_comment(cells) || cells[0] == "#")
}

/// The rows after the first `skipped` records, without comments.
pub fn entries(
    text: &str,
    delimiter: u8,
    skipped: usize,
) -> impl Iterator<Item = (u64, Vec<String>)> {
    records(text, delimiter).skip(skipped).filter(|(_, cells)| !is_comment(cells))
}

/// Refuses a row such as `#102,amr-2`, which may as well hold an asset tag as be commented out.
pub fn check_comments(
    text: &str,
    delimiter: u8,
    key_column: usize,
    is_key: impl Fn(&str) -> bool,
) -> Result<(), RosterError> {
    let is_doubtful = |cells: &[String]| {
        is_comment(cells)
            && cells[0].split(' ').next() != Some("#")
            && cells.get(key_column).is_some_and(|cell| is_key(unmarked(cell)))
    };
    let cause = "the first cell starts with #; remove that to have the row read, or put a space \
                 after it to make the row a comment";
    let found = rows(text, delimiter).find(|(_, cells)| is_doubtful(cells));
    found.map_or(Ok(()), |(line, _)| Err(RosterError::Line(line, cause.into())))
}

fn is_comment(cells: &[String]) -> bool {
    cells[0].starts_with('#') && !FORMULA_ERRORS.contains(&&*cells[0])
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, Vec<String>)> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.has_headers(false).flexible(true).delimiter(delimiter);
    let (mut line, mut counted) = (1, 0);
    let records = reader.from_reader(text.as_bytes()).into_records();
    let records =
        records.map(|it| it.expect("text in memory, with rows of any length, always reads"));
    let numbered = records.filter(|record| !record.as_slice().is_empty()).map(move |record| {
        // The reader's own count is off after blank lines and CRLF.
        let at = record.position().map_or(0, |position| position.byte() as usize);
        let at = text.len() - text[at..].trim_start_matches(['\r', '\n']).len();
        line += text[counted..at].matches('\n').count() as u64;
        counted = at;
        let cell = |cell: &str| cell.trim().trim_matches('"').trim().to_owned();
        (line, record.iter().map(cell).collect::<Vec<_>>())
    });
    numbered.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()))
}
