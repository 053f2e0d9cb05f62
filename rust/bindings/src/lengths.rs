//! Reading lengths from blocks of text. Python does the I/O, and reads the cells that are out of the ordinary.

use loadmaster_core::lengths::table::Unclosed;
use loadmaster_core::lengths::{Kind, Rows, json, table};
use numpy::PyArray1;
use pyo3::prelude::*;

use crate::call::{Array, decode, input_error, signed};

/// The start and the end of each row, each column's values, and the lines read.
type Arrays<'py> = (Array<'py, i32>, Array<'py, i32>, Vec<Array<'py, i64>>, usize);

/// A block's rows, or where a quote is opened and never closed.
#[derive(IntoPyObject)]
pub enum Scanned<'py> {
    Table(Arrays<'py>, Vec<usize>, Vec<Vec<String>>, Vec<bool>, usize),
    Unclosed(usize),
}

fn arrays(py: Python<'_>, rows: Rows) -> Arrays<'_> {
    let columns = rows.columns.into_iter().map(|values| PyArray1::from_vec(py, values)).collect();
    (signed(py, rows.starts), signed(py, rows.ends), columns, rows.lines)
}

/// The fields of a `Table`, in order.
#[pyfunction]
pub fn scan_table<'py>(
    py: Python<'py>,
    text: &[u8],
    delimiter: u8,
    width: usize,
    columns: &[u8],
) -> PyResult<Scanned<'py>> {
    let columns: Vec<(usize, Kind)> = decode(columns)?;
    Ok(match py.detach(|| table::scan(text, delimiter, width, &columns)) {
        Ok(read) => {
            Scanned::Table(arrays(py, read.rows), read.unusual, read.spellings, read.has_digits, read.used)
        }
        Err(Unclosed(offset)) => Scanned::Unclosed(offset),
    })
}

/// The cells of each row.
#[pyfunction]
pub fn split_rows(text: &[u8], delimiter: u8) -> Vec<Vec<String>> {
    table::split(text, delimiter)
}

/// The first `items` of a list or an object, or else the lines of JSON Lines.
#[pyfunction]
pub fn scan_json<'py>(
    py: Python<'py>,
    text: &[u8],
    columns: &[u8],
    items: Option<usize>,
) -> PyResult<Arrays<'py>> {
    let (text, columns) =
        (simdutf8::basic::from_utf8(text).map_err(input_error)?, decode::<Vec<_>>(columns)?);
    let rows = py.detach(|| match items {
        Some(most) => json::scan_items(text, &columns, most),
        None => json::scan_lines(text, &columns),
    });
    Ok(arrays(py, rows))
}
