//! Shortens the names that exceed the limit of a subject.

use std::borrow::Cow;

use siphasher::sip::SipHasher13;

use crate::subject::MAX_NAME_BYTES;

/// The length of the prefix that a shortened name keeps, less any partial character.
pub const SHORTENED_PREFIX_BYTES: usize = MAX_NAME_BYTES - SHORTENED_NAME_MARK.len_utf8() - 8;
pub(crate) const SHORTENED_NAME_MARK: char = '…';

/// Returns the name under which the meter counts `name`. If it exceeds [`MAX_NAME_BYTES`], that is a prefix, `…` and 8
/// hexadecimal digits of a hash, so that names with a common prefix stay distinct. The hash is stored: it must not change.
pub fn shorten_name(name: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES + char::MAX_LEN_UTF8)]);
    if text.len() <= MAX_NAME_BYTES {
        return text;
    }
    let (prefix, hash) = (&text[..text.floor_char_boundary(SHORTENED_PREFIX_BYTES)], SipHasher13::new().hash(name));
    format!("{prefix}{SHORTENED_NAME_MARK}{:08x}", hash as u32).into()
}
