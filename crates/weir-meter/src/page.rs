//! The storage format of usage.
//!
//! A page is a format version and three sections: usage totals, rate histograms and activity. Each is encoded with
//! postcard and compressed with LZ4. The first two are lists of `(subject key, value)` rows, and the second may be empty.
//!
//! The activity section has one value for each row of the histogram section or, if that is empty, of the usage section.
//! It was added later, so it may be absent. Earlier releases ignore the bytes after the second section.

use std::ops::Range;

use lz4_flex::block;
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u8 = 1;
/// Clients and topics, combined, that a page is guaranteed to keep by name.
pub(crate) const MAX_PAGE_SUBJECTS: usize = 14_000;
/// Limit on a decompressed section. It exceeds the size of a full page of maximum-length names.
const MAX_SECTION_BYTES: usize = 32 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the usage page is corrupt, or was written by a newer version of weir")]
pub struct UnreadablePageError;

/// A sum of pages.
pub trait PageAccumulator {
    /// Adds `page`, which covers the Unix seconds in `span`. Pages must be added in ascending or descending time
    /// order. On error the sum is unchanged.
    fn add_page(&mut self, span: Range<i64>, page: &[u8]) -> Result<(), UnreadablePageError>;

    /// Adds the pages of `other`, which must have no slot in common with `self`.
    fn merge_accumulator(&mut self, other: Self);
}

/// The sections of a page, compressed.
pub(crate) struct Sections<'a> {
    pub usage: &'a [u8],
    pub histograms: &'a [u8],
    pub activity: &'a [u8],
}

impl<'a> Sections<'a> {
    pub fn decode_page(page: &'a [u8]) -> Result<Self, UnreadablePageError> {
        let Ok(((FORMAT_VERSION, usage, histograms), rest)) = postcard::take_from_bytes(page) else {
            return Err(UnreadablePageError);
        };
        let activity =
            if rest.is_empty() { rest } else { postcard::from_bytes(rest).map_err(|_| UnreadablePageError)? };
        Ok(Self { usage, histograms, activity })
    }

    pub fn encode_page(self) -> Vec<u8> {
        postcard::to_vec(&(FORMAT_VERSION, self.usage, self.histograms, self.activity))
            .expect("byte slices are serializable")
    }
}

/// Returns the section of the keys and values of `rows`, and the section of their activity, both uncompressed. It sorts
/// the rows by key, which improves compression.
pub(crate) fn encode_sections<'r, T: Serialize + 'r, A: Serialize + 'r>(
    rows: impl Iterator<Item = ((&'r [u8], &'r T), &'r A)>,
) -> [Vec<u8>; 2] {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_unstable_by_key(|((key, _), _)| *key);
    let (rows, activity): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    [postcard::to_vec(&rows), postcard::to_vec(&activity)]
        .map(|result| result.expect("keys and integers are serializable"))
}

pub(crate) fn compress_section(section: Vec<u8>) -> Vec<u8> {
    block::compress_prepend_size(&section)
}

/// Returns the items of `section`, which may borrow from `buffer`.
pub(crate) fn decode_section<'b, T: Deserialize<'b>>(
    section: &[u8],
    buffer: &'b mut Vec<u8>,
) -> Result<Vec<T>, UnreadablePageError> {
    take_value(&mut decompress_section(section, buffer)?)
}

/// Reusing `buffer` for many pages avoids allocating and zeroing it.
pub(crate) fn decompress_section<'b>(section: &[u8], buffer: &'b mut Vec<u8>) -> Result<&'b [u8], UnreadablePageError> {
    let Ok((size @ ..=MAX_SECTION_BYTES, compressed)) = block::uncompressed_size(section) else {
        return Err(UnreadablePageError);
    };
    buffer.resize(size.max(buffer.len()), 0);
    let length = block::decompress_into(compressed, &mut buffer[..size]).map_err(|_| UnreadablePageError)?;
    Ok(&buffer[..length])
}

/// Decodes the value at the start of `input`, and advances `input` past it.
#[inline]
pub(crate) fn take_value<'b, T: Deserialize<'b>>(input: &mut &'b [u8]) -> Result<T, UnreadablePageError> {
    let (value, rest) = postcard::take_from_bytes(input).map_err(|_| UnreadablePageError)?;
    *input = rest;
    Ok(value)
}

/// Returns one value for each of `row_count` rows, or `None` if the page has no activity section.
pub(crate) fn decode_activity<T: for<'b> Deserialize<'b>>(
    section: &[u8],
    row_count: usize,
) -> Result<Option<Vec<T>>, UnreadablePageError> {
    if section.is_empty() {
        return Ok(None);
    }
    let values = decode_section(section, &mut Vec::new())?;
    if values.len() == row_count { Ok(Some(values)) } else { Err(UnreadablePageError) }
}
