//! JSON records, one a sample. Nothing is built of them: each wanted field is read where it lies.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Kind, Rows, UNREAD, is_integers};

/// Below this many bytes, a record has too few tokens for their speed to matter.
const LONG_RECORD: usize = 256;

/// Where a column is in each record.
#[derive(Debug, Deserialize, PartialEq, Eq)]
#[serde(untagged)]
pub enum Place {
    /// The record itself.
    Whole,
    /// An item of a list.
    Position(usize),
    /// A field of an object.
    Key(String),
}

/// Reads JSON Lines that each end in a newline. A line that is not JSON is unread, and a blank one left out.
pub fn scan_lines(text: &str, columns: &[(Place, Kind)]) -> Rows {
    let mut scanner = Scanner::new(text, columns);
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', text.as_bytes()) {
        let line = text[start..end].trim_ascii();
        (start, scanner.rows.lines) = (end + 1, scanner.rows.lines + 1);
        if !line.is_empty() {
            scanner.add(line);
        }
    }
    scanner.rows
}

/// Reads the first `most` items of a list, or values of an object. `text` must be valid JSON.
pub fn scan_items(text: &str, columns: &[(Place, Kind)], most: usize) -> Rows {
    if let [(Place::Whole, Kind::Number)] = columns
        && let Ok(numbers) = serde_json::from_str::<Vec<u32>>(text)
    {
        return Rows {
            columns: vec![numbers.into_iter().take(most).map(i64::from).collect()],
            ..Rows::default()
        };
    }
    let mut scanner = Scanner::new(text, columns);
    // The only errors are a stop before the end, and a value that has no items.
    serde_json::Deserializer::from_str(text).deserialize_any(Items { scanner: &mut scanner, most }).ok();
    scanner.rows
}

struct Scanner<'a> {
    text: &'a str,
    columns: &'a [(Place, Kind)],
    /// Where the current record has each column.
    cells: Vec<Range<usize>>,
    rows: Rows,
}

impl<'a> Scanner<'a> {
    fn new(text: &'a str, columns: &'a [(Place, Kind)]) -> Self {
        Self { text, columns, cells: vec![0..0; columns.len()], rows: Rows::new(columns.len()) }
    }

    fn add(&mut self, record: &str) {
        let span = span_in(self.text, record);
        self.rows.push_span(span.start, span.end);
        let is_json = if matches!(self.columns, [] | [(Place::Whole, _)]) {
            self.cells.fill(0..record.len());
            true
        } else {
            with_lists_quoted(record).is_some_and(|quoted| self.find_cells(&quoted))
                || self.find_cells(record)
        };
        for ((values, cell), &(_, kind)) in self.rows.columns.iter_mut().zip(&self.cells).zip(self.columns) {
            let cell = &record[cell.clone()];
            let value = match (kind, kind.read(cell.as_bytes())) {
                (Kind::Tokens, size) => size.filter(|&size| has_commas(cell, size)).or_else(|| words(cell)),
                (_, value) => value,
            };
            values.push(value.filter(|_| is_json).unwrap_or(UNREAD));
        }
    }

    /// The same for an object of plain whole numbers, such as `{"id": 7, "length": 512}`, in half of serde's time.
    fn find_numbers(&mut self, record: &[u8]) -> Option<()> {
        let past_space = |at: usize| at + usize::from(record.get(at) == Some(&b' '));
        let run = |at: usize, is_part: fn(&u8) -> bool| {
            at..at + record[at..].iter().take_while(|b| is_part(b)).count()
        };
        let mut at = record.starts_with(b"{").then_some(1)?;
        while record.get(at) == Some(&b'"') {
            let key = run(at + 1, |&byte| byte >= b' ' && byte != b'"' && byte != b'\\');
            record[key.end..].starts_with(b"\":").then_some(())?;
            let cell = run(past_space(key.end + 2), u8::is_ascii_digit);
            matches!(record[cell.clone()], [b'0'] | [b'1'..=b'9', ..]).then_some(())?;
            let is_here =
                |place: &Place| matches!(place, Place::Key(name) if *name.as_bytes() == record[key.clone()]);
            if let Some(column) = self.columns.iter().position(|(place, _)| is_here(place)) {
                self.cells[column] = cell.clone();
            }
            match record[cell.end..] {
                [b'}'] => return Some(()),
                [b',', ..] => at = past_space(cell.end + 1),
                _ => break,
            }
        }
        None
    }

    /// False unless the record is a list or an object, in JSON.
    fn find_cells(&mut self, record: &str) -> bool {
        self.cells.fill(0..0);
        if self.find_numbers(record.as_bytes()).is_some() {
            return true;
        }
        self.cells.fill(0..0);
        let mut parser = serde_json::Deserializer::from_str(record);
        let finder = Finder { record, columns: self.columns, cells: &mut self.cells };
        parser.deserialize_any(finder).and_then(|()| parser.end()).is_ok()
    }
}

fn span_in(whole: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// A long record with quotes for the brackets of its lists of integers, since serde passes over text several times
/// as fast as over numbers. Where such a list was itself in text, a digit follows a string, which is not JSON.
fn with_lists_quoted(record: &str) -> Option<String> {
    if record.len() < LONG_RECORD {
        return None;
    }
    let (mut quoted, mut open) = (None, None);
    for at in memchr::memchr2_iter(b'[', b']', record.as_bytes()) {
        if let Some(start) = open
            && let list @ [_, b'0'..=b'9', .., b']'] = &record.as_bytes()[start..=at]
            && is_integers(&list[1..list.len() - 1])
        {
            let text: &mut String = quoted.get_or_insert_with(|| record.to_owned());
            text.replace_range(start..=start, "\"");
            text.replace_range(at..=at, "\"");
        }
        open = (record.as_bytes()[at] == b'[').then_some(at);
    }
    quoted
}

/// Whether a list of this size has the commas that JSON needs, and that a table's cell may lack.
fn has_commas(list: &str, size: i64) -> bool {
    i64::try_from(memchr::memchr_iter(b',', list.as_bytes()).count()) == Ok((size - 1).max(0))
}

/// The size of a list of tokens that are text, or floats.
fn words(cell: &str) -> Option<i64> {
    let items: Vec<&RawValue> = serde_json::from_str(cell).ok()?;
    let is_flat = items.iter().all(|item| !item.get().starts_with(['[', '{', 't', 'f', 'n']));
    i64::try_from(items.len()).ok().filter(|_| is_flat)
}

#[derive(Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

struct Finder<'a> {
    record: &'a str,
    columns: &'a [(Place, Kind)],
    cells: &'a mut [Range<usize>],
}

impl<'a> Visitor<'a> for Finder<'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a record")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(Key(key)) = fields.next_key()? {
            let cell = fields.next_value::<&RawValue>()?;
            let is_here = |place: &Place| matches!(place, Place::Key(name) if *name == key);
            if let Some(column) = self.columns.iter().position(|(place, _)| is_here(place)) {
                self.cells[column] = span_in(self.record, cell.get());
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        for position in 0.. {
            let Some(cell) = items.next_element::<&RawValue>()? else { break };
            if let Some(column) =
                self.columns.iter().position(|(place, _)| *place == Place::Position(position))
            {
                self.cells[column] = span_in(self.record, cell.get());
            }
        }
        Ok(())
    }
}

struct Items<'s, 'a> {
    scanner: &'s mut Scanner<'a>,
    most: usize,
}

impl<'a> Items<'_, 'a> {
    fn add<E: Error>(&mut self, item: &'a RawValue) -> Result<(), E> {
        self.scanner.add(item.get());
        if self.scanner.rows.starts.len() < self.most { Ok(()) } else { Err(E::custom("enough")) }
    }
}

impl<'a> Visitor<'a> for Items<'_, 'a> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list or an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut fields: A) -> Result<(), A::Error> {
        while let Some((IgnoredAny, item)) = fields.next_entry()? {
            self.add(item)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            self.add(item)?;
        }
        Ok(())
    }
}
