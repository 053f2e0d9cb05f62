//! Delimited text, split as Python's `csv` module splits it with `skipinitialspace`.
//!
//! The `csv` crate takes a quote after a space for text, so its parser, `csv-core`, is given a cell at a time, and
//! only those in quotes: bare numbers are found sooner without it.

use std::collections::HashMap;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::{Kind, MOST_DIGITS, Rows, UNREAD, digits};

/// No way of writing a length takes more bytes.
const LONGEST_SPELLING: usize = 64;

/// A block of a table.
#[derive(Debug, Default)]
pub struct Table {
    /// A cell whose value is `UNREAD + 1 + n` holds the `n`-th of its column's `spellings`.
    pub rows: Rows,
    /// The rows that may be comments, or that are too wide.
    pub unusual: Vec<usize>,
    /// For each column, the distinct cells that may be numbers in another spelling.
    pub spellings: Vec<Vec<String>>,
    /// For each column, whether a cell was digits alone.
    pub has_digits: Vec<bool>,
    /// Where the whole rows end. Beyond it is a row with a quote that is still open.
    pub used: usize,
}

/// A quote that was opened at this offset runs over a line's end, and then into another cell's text.
#[derive(Debug, PartialEq, Eq)]
pub struct Unclosed(pub usize);

/// Reads the columns at these positions. A row should have at most `width` cells. Blank ones are left out.
///
/// # Errors
/// If a quote is never closed. `text` must end with a newline.
pub fn scan(text: &[u8], delimiter: u8, width: usize, columns: &[(usize, Kind)]) -> Result<Table, Unclosed> {
    let mut splitter = Splitter::new(text, delimiter);
    let (mut rows, mut has_digits) = (Rows::new(columns.len()), vec![false; columns.len()]);
    let mut spellings = vec![Spellings::default(); columns.len()];
    let mut unusual = Vec::new();
    let mut values = vec![UNREAD; columns.len()];
    let is_one_number = matches!(columns, [(0, Kind::Number | Kind::Either)]);
    loop {
        // The commonest file is a number a line, for which the general loop takes twice as long.
        while is_one_number && let Some((start, value)) = splitter.line_of_digits() {
            rows.push_span(start, splitter.at);
            rows.columns[0].push(value);
            has_digits[0] = true;
        }
        let (start, mut is_odd) = (splitter.at, false);
        for (value, (_, kind)) in values.iter_mut().zip(columns) {
            *value = if *kind == Kind::Mask { 0 } else { UNREAD };
        }
        let is_whole = splitter.row(|position, cell| {
            is_odd |= position >= width && !cell.is_empty();
            if let Some(column) = columns.iter().position(|&(wanted, _)| wanted == position) {
                let kind = columns[column].1;
                let takes_numbers = matches!(kind, Kind::Number | Kind::Either);
                has_digits[column] = has_digits[column] || digits(cell).is_some();
                let spelled = || takes_numbers.then(|| spellings[column].code(cell))?;
                values[column] = kind.read(cell).or_else(spelled).unwrap_or(UNREAD);
            }
        })?;
        if !is_whole {
            let spellings = spellings.into_iter().map(|column| column.texts).collect();
            rows.lines = splitter.lines;
            return Ok(Table { rows, unusual, spellings, has_digits, used: start });
        }
        let row = text[start..splitter.at].trim_ascii_start();
        if row.iter().any(|&byte| byte != delimiter && byte != b'\n') {
            if is_odd || row[0] == b'#' {
                unusual.push(rows.starts.len());
            }
            rows.push_span(start, splitter.at);
            for (column, &value) in rows.columns.iter_mut().zip(&values) {
                column.push(value);
            }
        }
    }
}

/// The cells of each row of `text`, which [`scan`] has accepted.
pub fn split(text: &[u8], delimiter: u8) -> Vec<Vec<String>> {
    let (mut splitter, mut rows, mut cells) = (Splitter::new(text, delimiter), Vec::new(), Vec::new());
    while splitter.row(|_, cell| cells.push(String::from_utf8_lossy(cell).into_owned())) == Ok(true) {
        rows.push(std::mem::take(&mut cells));
    }
    rows
}

#[derive(Clone, Default)]
struct Spellings {
    texts: Vec<String>,
    codes: HashMap<Vec<u8>, i64>,
}

impl Spellings {
    fn code(&mut self, cell: &[u8]) -> Option<i64> {
        if cell.len() > LONGEST_SPELLING || cell.starts_with(b"[") {
            return None;
        }
        if let Some(&code) = self.codes.get(cell) {
            return Some(code);
        }
        self.texts.push(String::from_utf8_lossy(cell).into_owned());
        let code = UNREAD + i64::try_from(self.texts.len()).ok()?;
        self.codes.insert(cell.to_vec(), code);
        Some(code)
    }
}

struct Splitter<'a> {
    text: &'a [u8],
    delimiter: u8,
    at: usize,
    /// Those of the whole rows so far.
    lines: usize,
    reader: Reader,
    unquoted: Vec<u8>,
}

impl<'a> Splitter<'a> {
    fn new(text: &'a [u8], delimiter: u8) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        Self { text, delimiter, at: 0, lines: 0, reader, unquoted: Vec::new() }
    }

    /// Takes the next row if it is digits alone, and gives its start and its value.
    fn line_of_digits(&mut self) -> Option<(usize, i64)> {
        let (start, mut value) = (self.at, 0);
        for (length, &byte) in self.text[start..].iter().take(MOST_DIGITS + 1).enumerate() {
            if byte == b'\n' && length > 0 {
                (self.at, self.lines) = (start + length + 1, self.lines + 1);
                return Some((start, value));
            }
            value = value * 10 + i64::from(char::from(byte).to_digit(10)?);
        }
        None
    }

    /// Shows `visit` each cell of the next row, trimmed. False if the text ends before the row does.
    fn row(&mut self, mut visit: impl FnMut(usize, &[u8])) -> Result<bool, Unclosed> {
        let (mut position, mut lines) = (0, 1);
        loop {
            while self.text.get(self.at) == Some(&b' ') {
                self.at += 1;
            }
            let rest = &self.text[self.at..];
            let (cell, read) = if rest.first() == Some(&b'"') {
                self.unquoted.resize(self.text.len(), 0);
                let line = self.reader.line();
                let (result, read, written) = self.reader.read_field(rest, &mut self.unquoted);
                let ReadFieldResult::Field { record_end } = result else { return Ok(false) };
                let inner_lines = self.reader.line() - line - u64::from(record_end);
                if inner_lines > 0 && !is_quoted_whole(&rest[..read - 1], &self.unquoted[..written]) {
                    return Err(Unclosed(self.at));
                }
                lines += inner_lines as usize;
                (&self.unquoted[..written], read)
            } else {
                let end = rest.iter().position(|&byte| byte == self.delimiter || byte == b'\n');
                let Some(end) = end else { return Ok(false) };
                (&rest[..end], end + 1)
            };
            visit(position, cell.trim_ascii());
            (position, self.at) = (position + 1, self.at + read);
            if rest[read - 1] == b'\n' {
                self.lines += lines;
                return Ok(true);
            }
        }
    }
}

/// Whether the quote that closed a cell was its last character, and not the start of a later cell.
fn is_quoted_whole(written: &[u8], cell: &[u8]) -> bool {
    let quotes = |text: &[u8]| text.iter().map(|&byte| usize::from(byte == b'"')).sum::<usize>();
    written.trim_ascii_end().ends_with(b"\"") && quotes(written) == 2 * quotes(cell) + 2
}
