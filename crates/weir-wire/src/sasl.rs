//! SASL messages, and the request that the proxy uses to get a connection's principal from the broker.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_delegation_token_request::CreatableRenewers;
use kafka_protocol::messages::{
    ApiKey, CreateDelegationTokenRequest, CreateDelegationTokenResponse, SaslAuthenticateRequest,
    SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Message, StrBytes};

use crate::header::{RequestHeader, RequestMeta};
use crate::versions::SupportedVersions;
use crate::{WireError, codec, frame};

/// The default of the broker's `sasl.server.max.receive.size`.
const MAX_TOKEN_BYTES: usize = 512 << 10;

/// Returns the mechanism in a SaslHandshake request.
pub fn parse_mechanism<'f>(header: &RequestHeader, frame: &'f [u8]) -> Result<&'f [u8], WireError> {
    header.body_reader(frame)?.read_string()
}

/// Returns the token in a SaslAuthenticate request.
pub fn parse_token<'f>(header: &RequestHeader, frame: &'f [u8]) -> Result<&'f [u8], WireError> {
    let mut reader = header.body_reader(frame)?;
    let length = check_token_size(reader.read_length()?)?;
    reader.read_bytes(length)
}

/// Parses a token that has a size prefix and no header, as sent after SaslHandshake version 0.
pub fn parse_raw_token(input: &[u8]) -> Result<&[u8], WireError> {
    let size = check_token_size(frame::parse_size(input, 0)?)?;
    input.get(frame::SIZE_PREFIX_LEN..frame::SIZE_PREFIX_LEN + size).ok_or(WireError::Incomplete)
}

/// Distinguishes a request from a raw token, because the final token is not recognisable in every mechanism. A request
/// starts with a zero byte, since every API key is below 256. No token after a mechanism's first does.
pub fn is_kafka_request(input: &[u8]) -> Result<bool, WireError> {
    Ok(frame::parse_size(input, 0)? > 0 && *input.get(frame::SIZE_PREFIX_LEN).ok_or(WireError::Incomplete)? == 0)
}

fn check_token_size(size: usize) -> Result<usize, WireError> {
    if size > MAX_TOKEN_BYTES {
        Err(WireError::TooLarge { subject: "a SASL token", size, limit: MAX_TOKEN_BYTES })
    } else {
        Ok(size)
    }
}

/// Whether a SaslHandshake or ApiVersions response has error code 0.
pub fn is_success(meta: RequestMeta, frame: &[u8]) -> Result<bool, WireError> {
    Ok(meta.read_response_header(frame)?.read_i16()? == 0)
}

/// Returns the mechanisms in a SaslHandshake response. The list is empty on a listener without SASL.
pub fn parse_mechanisms(meta: RequestMeta, frame: &[u8]) -> Result<Vec<String>, WireError> {
    let response: SaslHandshakeResponse = codec::decode_response(meta, frame)?;
    Ok(response.mechanisms.iter().map(ToString::to_string).collect())
}

/// A SaslAuthenticate response. It has no `Debug`, so that its token cannot reach a log.
pub struct AuthenticateResponse(SaslAuthenticateResponse);

impl AuthenticateResponse {
    pub fn parse(meta: RequestMeta, frame: &[u8]) -> Result<Self, WireError> {
        codec::decode_response(meta, frame).map(Self)
    }

    /// Returns the broker's next token, or its error message.
    pub fn as_result(&self) -> Result<&[u8], &str> {
        match self.0.error_code {
            0 => Ok(&self.0.auth_bytes),
            _ => Err(self.0.error_message.as_deref().unwrap_or_default()),
        }
    }

    /// The time until the client must re-authenticate (KIP-368).
    pub fn session_lifetime(&self) -> Option<Duration> {
        (self.0.session_lifetime_ms > 0).then(|| Duration::from_millis(self.0.session_lifetime_ms as u64))
    }

    pub fn set_session_lifetime(&mut self, lifetime: Duration) {
        self.0.session_lifetime_ms = lifetime.as_millis().max(1) as i64;
    }

    pub fn encode_frame(&self, meta: RequestMeta) -> Result<Vec<u8>, WireError> {
        codec::encode_response(meta, &self.0)
    }
}

/// Encodes a SaslAuthenticate failure with `message`. For a SaslHandshake request, encodes ILLEGAL_SASL_STATE, as a
/// plaintext broker does.
pub fn encode_error_response(meta: RequestMeta, message: &str) -> Result<Vec<u8>, WireError> {
    if meta.api() == Some(ApiKey::SaslHandshake) {
        let code = ResponseError::IllegalSaslState.code();
        return codec::encode_response(meta, &SaslHandshakeResponse::default().with_error_code(code));
    }
    encode_authenticate_error(meta, ResponseError::SaslAuthenticationFailed, message)
}

/// Whether the client logs a retriable error in the response to this request, and connects again. The Java client does,
/// and is recognized by the correlation ids that it reserves for SASL. Others treat any error as a failed login.
pub fn accepts_retriable_error(meta: RequestMeta) -> bool {
    meta.api() == Some(ApiKey::SaslAuthenticate) && meta.correlation_id >= i32::MAX - 7
}

/// Encodes a SaslAuthenticate response with an error that is not about authentication.
pub fn encode_retriable_error_response(meta: RequestMeta, message: &str) -> Result<Vec<u8>, WireError> {
    encode_authenticate_error(meta, ResponseError::BrokerNotAvailable, message)
}

fn encode_authenticate_error(meta: RequestMeta, error: ResponseError, message: &str) -> Result<Vec<u8>, WireError> {
    let response = SaslAuthenticateResponse::default().with_error_code(error.code());
    codec::encode_response(meta, &response.with_error_message(Some(codec::to_str_bytes(message))))
}

/// Uses version 1, like [`encode_authenticate_request`]: the first version that supports re-authentication.
pub fn encode_handshake_request(mechanism: &'static str) -> (RequestMeta, Vec<u8>) {
    let request = SaslHandshakeRequest::default().with_mechanism(StrBytes::from_static_str(mechanism));
    codec::encode_request(&request, 1).expect("mechanism names are shorter than 32768 bytes")
}

pub fn encode_authenticate_request(token: &[u8]) -> (RequestMeta, Vec<u8>) {
    let request = SaslAuthenticateRequest::default().with_auth_bytes(Bytes::copy_from_slice(token));
    codec::encode_request(&request, 1).expect("tokens are smaller than 2 GiB")
}

/// Encodes a CreateDelegationToken request that the broker must reject, because the renewer's type is not `User`. The
/// error response contains the caller's principal and needs no ACL. With a valid renewer, the broker would create a
/// token.
///
/// Returns `None` if the broker does not support the API, since the request would make it close the connection.
pub fn encode_principal_request(supported: &SupportedVersions) -> Option<(RequestMeta, Vec<u8>)> {
    let version = supported.select_version(ApiKey::CreateDelegationToken, CreateDelegationTokenRequest::VERSIONS)?;
    let renewer =
        CreatableRenewers::default().with_principal_type("NotAUser".into()).with_principal_name("weir".into());
    // Versions before 3 have no owner, and can be encoded only with the default, which is empty.
    let request = CreateDelegationTokenRequest::default().with_renewers(vec![renewer]).with_max_lifetime_ms(1);
    codec::encode_request(&request, version).ok()
}

/// Returns the principal's name as quota entities use it. Returns `None` for a generic error response, which contains
/// `ANONYMOUS`.
pub fn parse_principal(meta: RequestMeta, frame: &[u8]) -> Option<String> {
    let response: CreateDelegationTokenResponse = codec::decode_response(meta, frame).ok()?;
    let expected_errors = [ResponseError::InvalidPrincipalType, ResponseError::DelegationTokenRequestNotAllowed];
    let has_principal = !["", "ANONYMOUS"].contains(&response.principal_name.as_str());
    (has_principal && expected_errors.map(|error| error.code()).contains(&response.error_code))
        .then(|| response.principal_name.to_string())
}
