//! The size prefix that starts every frame.

use crate::WireError;

pub const SIZE_PREFIX_LEN: usize = 4;

/// The maximum number of bytes of one frame that are buffered for decoding. The largest real case is a batched
/// FindCoordinator at about 150 bytes per group, so this allows about 25,000 groups.
pub const MAX_DECODE_BYTES: usize = 4 << 20;

/// API key, version, correlation id and the length of client.id.
const MIN_REQUEST_SIZE: usize = 10;
/// A correlation id.
const MIN_RESPONSE_SIZE: usize = 4;

/// Returns the length, including the size prefix, of the request at the start of `input`. `limit` bounds the value of
/// the size prefix, like the broker's `socket.request.max.bytes`.
pub fn parse_request_length(input: &[u8], limit: usize) -> Result<usize, WireError> {
    match parse_size(input, MIN_REQUEST_SIZE)? {
        size if size <= limit => Ok(SIZE_PREFIX_LEN + size),
        size => Err(detect_other_protocol(input).unwrap_or(WireError::TooLarge { subject: "a request", size, limit })),
    }
}

/// Returns the length, including the size prefix, of the response at the start of `input`. Fails if the response does
/// not have `correlation_id`.
pub fn parse_response_length(input: &[u8], correlation_id: i32) -> Result<usize, WireError> {
    let size = parse_size(input, MIN_RESPONSE_SIZE)?;
    match input.get(SIZE_PREFIX_LEN..SIZE_PREFIX_LEN + 4) {
        None => Err(detect_other_protocol(input).unwrap_or(WireError::Incomplete)),
        Some(actual) if actual == correlation_id.to_be_bytes() => Ok(SIZE_PREFIX_LEN + size),
        Some(_) => Err(detect_other_protocol(input)
            .unwrap_or(WireError::Malformed("the correlation id matches no pending request"))),
    }
}

pub(crate) fn parse_size(input: &[u8], min_size: usize) -> Result<usize, WireError> {
    let size = i32::from_be_bytes(*input.first_chunk().ok_or(WireError::Incomplete)?);
    match usize::try_from(size) {
        Ok(size) if size >= min_size => Ok(size),
        Ok(_) => Err(WireError::Malformed("the size prefix leaves no room for a header")),
        Err(_) => Err(WireError::NegativeSize(size)),
    }
}

/// Detects TLS and HTTP, whose first four bytes parse as a size of hundreds of megabytes.
fn detect_other_protocol(input: &[u8]) -> Option<WireError> {
    const HTTP_PREFIXES: [&[u8]; 11] =
        [b"GET ", b"POST", b"PUT ", b"HEAD", b"DELE", b"OPTI", b"PATC", b"CONN", b"TRAC", b"PRI ", b"HTTP"];
    match input {
        [0x15 | 0x16, 0x03, ..] => Some(WireError::UnexpectedTls),
        _ => HTTP_PREFIXES.iter().any(|prefix| input.starts_with(prefix)).then_some(WireError::UnexpectedHttp),
    }
}

/// Returns the first `length` bytes of `input`, or [`WireError::Incomplete`] if it is shorter.
pub fn get_complete_prefix(input: &[u8], length: usize) -> Result<&[u8], WireError> {
    if length > MAX_DECODE_BYTES {
        return Err(build_decode_limit_error(length));
    }
    input.get(..length).ok_or(WireError::Incomplete)
}

/// Maps [`WireError::Incomplete`] to `Ok(None)` if more of the frame can be buffered. `available` is the number of
/// bytes received, and `length` is the length of the frame.
pub fn allow_incomplete<T>(
    parsed: Result<T, WireError>,
    available: usize,
    length: usize,
) -> Result<Option<T>, WireError> {
    match parsed {
        Err(WireError::Incomplete) if available < length.min(MAX_DECODE_BYTES) => Ok(None),
        Err(WireError::Incomplete) if available < length => Err(build_decode_limit_error(length)),
        parsed => parsed.map(Some),
    }
}

fn build_decode_limit_error(size: usize) -> WireError {
    WireError::TooLarge { subject: "a message that must be decoded", size, limit: MAX_DECODE_BYTES }
}

/// Writes the size prefix of a frame that consists of `buffer` and `trailing_bytes` more bytes.
pub(crate) fn write_size_prefix(buffer: &mut [u8], trailing_bytes: usize) -> Result<(), WireError> {
    let size = i32::try_from(buffer.len() + trailing_bytes - SIZE_PREFIX_LEN)
        .map_err(|_| WireError::Malformed("the size exceeds i32::MAX"))?;
    buffer[..SIZE_PREFIX_LEN].copy_from_slice(&size.to_be_bytes());
    Ok(())
}
