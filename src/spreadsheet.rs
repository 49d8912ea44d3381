//! CSV as spreadsheets save it: with any usual delimiter, titles, blank rows and stray quotes.

pub const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down a header may be, under a title.
pub const MAX_TITLE_ROWS: usize = 20;

/// `None` unless it is UTF-8 text.
pub fn text(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    Some(text.trim_start_matches('\u{feff}'))
}

/// Without the marks that tell a spreadsheet that digits are text.
pub fn unmarked(cell: &str) -> &str {
    cell.trim_start_matches(['\'', '=']).trim_matches('"')
}

/// The rows that hold anything but a comment, each with its line number and trimmed cells.
pub fn records(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, Vec<String>)> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.has_headers(false).flexible(true).delimiter(delimiter);
    let (mut line, mut counted) = (1, 0);
    let numbered = reader.from_reader(text.as_bytes()).into_records().map(move |record| {
        let record = record.expect("text in memory, with rows of any length, always reads");
        // The reader's own count is off after blank lines and CRLF.
        let at = record.position().map_or(0, |position| position.byte() as usize);
        let at = text.len() - text[at..].trim_start_matches(['\r', '\n']).len();
        line += text[counted..at].matches('\n').count() as u64;
        counted = at;
        let cell = |cell: &str| cell.trim().trim_matches('"').trim().to_owned();
        (line, record.iter().map(cell).collect::<Vec<_>>())
    });
    numbered.filter(|(_, cells)| cells.iter().any(|c| !c.is_empty()) && !cells[0].starts_with('#'))
}
