//! Converts between complete frames and `kafka-protocol` messages, for the APIs that are fully decoded.

use std::time::Duration;

use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use crate::header::RequestMeta;
use crate::{WireError, frame};

pub(crate) fn decode_response<M: Decodable>(meta: RequestMeta, frame: &[u8]) -> Result<M, WireError> {
    let body_offset = meta.read_response_header(frame)?.position();
    M::decode(&mut &frame[body_offset..], meta.version).map_err(to_wire_error)
}

pub(crate) fn encode_response<M: Encodable + HeaderVersion>(meta: RequestMeta, body: &M) -> Result<Vec<u8>, WireError> {
    let header = ResponseHeader::default().with_correlation_id(meta.correlation_id);
    encode_frame(&header, M::header_version(meta.version), body, meta.version)
}

/// Encodes a request that the proxy originates, with correlation id 0 and client.id `weir`.
pub(crate) fn encode_request<M: Request>(body: &M, version: i16) -> Result<(RequestMeta, Vec<u8>), WireError> {
    let meta = RequestMeta { api_key: M::KEY, version, correlation_id: 0 };
    let header = RequestHeader::default()
        .with_request_api_key(meta.api_key)
        .with_request_api_version(version)
        .with_correlation_id(meta.correlation_id)
        .with_client_id(Some(StrBytes::from_static_str("weir")));
    Ok((meta, encode_frame(&header, M::header_version(version), body, version)?))
}

fn encode_frame(
    header: &impl Encodable,
    header_version: i16,
    body: &impl Encodable,
    version: i16,
) -> Result<Vec<u8>, WireError> {
    let mut buffer = vec![0; frame::SIZE_PREFIX_LEN];
    header.encode(&mut buffer, header_version).map_err(to_wire_error)?;
    body.encode(&mut buffer, version).map_err(to_wire_error)?;
    frame::write_size_prefix(&mut buffer, 0)?;
    Ok(buffer)
}

pub(crate) fn to_wire_error(error: impl ToString) -> WireError {
    WireError::Undecodable(error.to_string())
}

/// Rounds up to whole milliseconds, so that a client's debt is repaid when its throttle time ends.
pub(crate) fn to_throttle_time_ms(duration: Duration) -> i32 {
    i32::try_from(duration.as_micros().div_ceil(1000)).unwrap_or(i32::MAX)
}

pub(crate) fn to_str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}
