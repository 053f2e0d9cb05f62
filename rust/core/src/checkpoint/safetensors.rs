//! A safetensors header: an 8-byte little-endian length, then that many bytes of JSON.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{HeaderError, MAX_HEADER_BYTES, Start, Tally, Tensor, abridged, at_most};

const LENGTH_BYTES: usize = 8;

/// Adds the file's tensors to `tally`. A tensor's size is the span of its offsets, whatever its type.
///
/// # Errors
/// [`HeaderError::Incomplete`] if more of the file is needed, and any other if the file is at fault.
pub fn read(start: Start, tally: &mut Tally) -> Result<(), HeaderError> {
    start.refuse_other_formats()?;
    if start.bytes.starts_with(b"GGUF") {
        return Err(HeaderError::OtherFormat("a GGUF file: end its name in .gguf"));
    }
    let length = super::little_endian(start.up_to(LENGTH_BYTES as u64)?);
    let data_start = LENGTH_BYTES as u64 + at_most(length, MAX_HEADER_BYTES, "the bytes of its header")?;
    let json = std::str::from_utf8(&start.up_to(data_start)?[LENGTH_BYTES..])
        .map_err(|_| HeaderError::Malformed("it is not JSON text".into()))?;
    let Header(tensors) = serde_json::from_str(json)
        .map_err(|cause| HeaderError::Malformed(cause.to_string().chars().take(400).collect()))?;
    start.count(&tensors, data_start, tally)
}

struct Header<'a>(Vec<Tensor<'a>>);

/// A key, which is borrowed unless it has escapes.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
#[serde(expecting = "a mapping with data_offsets")]
struct Entry<'a> {
    #[serde(borrow, default)]
    dtype: Cow<'a, str>,
    #[serde(default, deserialize_with = "stack_and_rows")]
    shape: (u64, u64),
    data_offsets: (u64, u64),
}

impl<'de> Deserialize<'de> for Header<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Header(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Header<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a mapping of names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Name(name)) = map.next_key()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let fault =
                |cause: &dyn fmt::Display| A::Error::custom(format!("{:?}: {cause}", abridged(&name)));
            let Entry { dtype, shape, data_offsets: (offset, end) } =
                map.next_value().map_err(|cause| fault(&cause))?;
            let bytes = end
                .checked_sub(offset)
                .ok_or_else(|| fault(&format_args!("data_offsets run backwards, from {offset} to {end}")))?;
            self.0.push(Tensor { name, dtype, offset, bytes, stack: shape.0, rows: shape.1 });
        }
        Ok(self)
    }
}

/// [`Tensor::stack`] and [`Tensor::rows`] of a shape, without allocating for its dimensions.
fn stack_and_rows<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(u64, u64), D::Error> {
    struct Dimensions;

    impl<'de> Visitor<'de> for Dimensions {
        type Value = (u64, u64);

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a shape, as a list of whole numbers")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut dimensions: A) -> Result<(u64, u64), A::Error> {
            let (mut outermost, mut innermost, mut rank) = (None, 0, 0);
            while let Some(dimension) = dimensions.next_element::<u64>()? {
                outermost.get_or_insert(dimension);
                (innermost, rank) = (dimension, rank + 1);
            }
            // bitsandbytes stores a whole matrix as one column.
            let is_matrix = rank == 2 && innermost > 1;
            Ok((outermost.filter(|_| rank >= 3).unwrap_or(0), outermost.filter(|_| is_matrix).unwrap_or(0)))
        }
    }

    deserializer.deserialize_seq(Dimensions)
}
