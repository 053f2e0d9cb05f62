//! A GGUF header: typed metadata, then each tensor's name, shape, type and offset (ggml's `docs/gguf.md`).
//!
//! It states no length, so it is walked to its end. The vocabulary is most of it, and is stepped over.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{HeaderError, Start, Tally, Tensor, abridged, at_most, ggml, little_endian};

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_NAME_BYTES: u64 = 1 << 16;
const MAX_DIMENSIONS: u64 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;
/// Longer text is a licence, a chat template or the like.
const LONGEST_KEPT_TEXT: usize = 256;
/// Enough for an entry for each layer.
const LONGEST_KEPT_LIST: u64 = super::tally::MAX_LAYERS + 1;
/// Bounds the memory that kept lists take. A real file has a handful.
const MAX_KEPT_LISTS: usize = 256;

/// A metadata value that can bear on sizes. Real numbers and long text cannot, and are dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// An integer or a switch.
    Whole(i128),
    /// Short text.
    Text(String),
    /// A short list of integers or switches.
    List(Vec<i128>),
    /// Any other list.
    Skipped {
        /// Its number of items.
        length: u64,
    },
}

/// Metadata by key.
pub type Metadata = BTreeMap<String, Value>;

/// Adds the file's tensors to `tally`, and returns its metadata.
///
/// # Errors
/// [`HeaderError::Incomplete`] if more of the file is needed, and any other if the file is at fault.
pub fn read(start: Start, tally: &mut Tally) -> Result<Metadata, HeaderError> {
    start.refuse_other_formats()?;
    let mut cursor = Cursor { start, at: 0, kept_lists: 0 };
    if cursor.take(4)? != b"GGUF" {
        return Err(HeaderError::OtherFormat("not a GGUF file: it does not start with 'GGUF'"));
    }
    match cursor.unsigned(4)? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => {
            return Err(HeaderError::OtherFormat("big-endian GGUF: use the little-endian file"));
        }
        version => return Err(HeaderError::Version(version)),
    }
    let tensor_count = at_most(cursor.unsigned(8)?, MAX_TENSORS, "its number of tensors")?;
    let key_count = at_most(cursor.unsigned(8)?, MAX_KEYS, "its number of metadata keys")?;
    let mut metadata = Metadata::new();
    for _ in 0..key_count {
        let key = cursor.name()?;
        if let Some(value) = cursor.value(key)? {
            metadata.insert(key.to_owned(), value);
        }
    }
    let tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>, _>>()?;
    start.count(&tensors, cursor.at.next_multiple_of(alignment(&metadata)?), tally)?;
    Ok(metadata)
}

fn alignment(metadata: &Metadata) -> Result<u64, HeaderError> {
    match metadata.get("general.alignment") {
        None => Ok(DEFAULT_ALIGNMENT),
        Some(&Value::Whole(bytes)) if u32::try_from(bytes).is_ok_and(u32::is_power_of_two) => {
            Ok(bytes as u64)
        }
        Some(_) => Err(HeaderError::Malformed("general.alignment is not a power of two".into())),
    }
}

/// The type of a metadata value.
#[derive(Clone, Copy)]
enum Kind {
    Whole { bytes: u64, signed: bool },
    Real { bytes: u64 },
    Text,
    List,
}

struct Cursor<'a> {
    start: Start<'a>,
    at: u64,
    kept_lists: usize,
}

impl<'a> Cursor<'a> {
    fn peek(&self, bytes: u64) -> Result<&'a [u8], HeaderError> {
        Ok(&self.start.up_to(self.at.saturating_add(bytes))?[self.at as usize..])
    }

    fn take(&mut self, bytes: u64) -> Result<&'a [u8], HeaderError> {
        let taken = self.peek(bytes)?;
        self.at += bytes;
        Ok(taken)
    }

    fn unsigned(&mut self, bytes: u64) -> Result<u64, HeaderError> {
        self.take(bytes).map(little_endian)
    }

    fn whole(&mut self, bytes: u64, signed: bool) -> Result<i128, HeaderError> {
        let (number, range) = (i128::from(self.unsigned(bytes)?), 1 << (8 * bytes));
        Ok(if signed && number >= range / 2 { number - range } else { number })
    }

    fn text(&mut self) -> Result<&'a [u8], HeaderError> {
        let length = self.unsigned(8)?;
        self.take(length)
    }

    fn name(&mut self) -> Result<&'a str, HeaderError> {
        let length = at_most(self.unsigned(8)?, MAX_NAME_BYTES, "the length of a name")?;
        let at = self.at;
        let name = std::str::from_utf8(self.take(length)?).ok().filter(|name| !name.is_empty());
        name.ok_or_else(|| HeaderError::Malformed(format!("the name at byte {at} is empty or is not text")))
    }

    fn kind(&mut self, key: &str) -> Result<Kind, HeaderError> {
        Ok(match self.unsigned(4)? {
            id @ 0..=5 => Kind::Whole { bytes: 1 << (id / 2), signed: id % 2 == 1 },
            6 => Kind::Real { bytes: 4 },
            7 => Kind::Whole { bytes: 1, signed: false },
            8 => Kind::Text,
            9 => Kind::List,
            id @ (10 | 11) => Kind::Whole { bytes: 8, signed: id == 11 },
            12 => Kind::Real { bytes: 8 },
            id => return Err(malformed(key, &format!("has value type {id}, and types go from 0 to 12"))),
        })
    }

    fn value(&mut self, key: &str) -> Result<Option<Value>, HeaderError> {
        Ok(match self.kind(key)? {
            Kind::Whole { bytes, signed } => Some(Value::Whole(self.whole(bytes, signed)?)),
            Kind::Real { bytes } => self.take(bytes).map(|_| None)?,
            Kind::Text => Some(self.text()?)
                .filter(|text| text.len() <= LONGEST_KEPT_TEXT)
                .map(|text| Value::Text(String::from_utf8_lossy(text).into_owned())),
            Kind::List => Some(self.list(key)?),
        })
    }

    fn list(&mut self, key: &str) -> Result<Value, HeaderError> {
        let (kind, length) = (self.kind(key)?, self.unsigned(8)?);
        match kind {
            Kind::Whole { bytes, signed }
                if length <= LONGEST_KEPT_LIST && self.kept_lists < MAX_KEPT_LISTS =>
            {
                self.kept_lists += 1;
                return (0..length)
                    .map(|_| self.whole(bytes, signed))
                    .collect::<Result<_, _>>()
                    .map(Value::List);
            }
            Kind::Whole { bytes, .. } | Kind::Real { bytes } => {
                self.take(length.saturating_mul(bytes))?;
            }
            Kind::Text => {
                // Each item has a length, so an absurd count is refused before any is read.
                self.peek(length.saturating_mul(8))?;
                for _ in 0..length {
                    self.text()?;
                }
            }
            Kind::List => return Err(malformed(key, "is a list of lists, which llama.cpp does not read")),
        }
        Ok(Value::Skipped { length })
    }

    fn tensor(&mut self) -> Result<Tensor<'a>, HeaderError> {
        let name = self.name()?;
        let rank = at_most(self.unsigned(4)?, MAX_DIMENSIONS, "the dimensions of a tensor")? as usize;
        let mut shape = [1; MAX_DIMENSIONS as usize];
        for dimension in &mut shape[..rank] {
            *dimension = self.unsigned(8)?;
        }
        let (id, offset) = (self.unsigned(4)?, self.unsigned(8)?);
        let dtype = (ggml::TYPES.iter().find(|known| known.id == id))
            .ok_or_else(|| HeaderError::UnknownType { tensor: abridged(name), id })?;
        let [row, outer @ ..] = shape;
        if !row.is_multiple_of(dtype.block_elements) {
            let ggml::Type { name: dtype, block_elements, .. } = dtype;
            return Err(malformed(
                name,
                &format!("has rows of {row}, and {dtype} needs a multiple of {block_elements}"),
            ));
        }
        let bytes = (outer.into_iter().chain([dtype.block_bytes]))
            .try_fold(row / dtype.block_elements, u64::checked_mul)
            .ok_or_else(|| malformed(name, &format!("has the absurd shape {:?}", &shape[..rank])))?;
        let stack = if rank >= 3 { shape[rank - 1] } else { 0 };
        Ok(Tensor { name: name.into(), dtype: dtype.name.into(), offset, bytes, stack, rows: 0 })
    }
}

fn malformed(name: &str, fault: &str) -> HeaderError {
    HeaderError::Malformed(format!("{:?} {fault}", abridged(name)))
}
