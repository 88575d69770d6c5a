//! The proxy's SASL client, without I/O. It serves the login on a new broker connection, token replay, and
//! re-authentication on a client's connection.

use std::time::Duration;

use weir_auth::IamMechanism;
use weir_wire::WireError;
use weir_wire::header::RequestMeta;
use weir_wire::sasl::{self, AuthenticateResponse};

use crate::close::CloseReason;

/// Encodes the requests of one mechanism's exchange and checks their responses. The caller supplies the tokens.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SaslClient {
    mechanism: &'static str,
}

/// A successful SaslAuthenticate response. It has no `Debug`, so that its token cannot be logged.
pub(crate) struct SaslResponse {
    pub token: Vec<u8>,
    /// `None` if the session does not expire, or if the exchange is not complete.
    pub session_lifetime: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SaslError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("the broker does not support SASL mechanism {mechanism} on this port; enabled mechanisms: {enabled:?}")]
    UnsupportedMechanism { mechanism: &'static str, enabled: Vec<String> },
    #[error("the broker rejected the proxy's OAUTHBEARER token")]
    TokenRejected,
    #[error("the broker rejected the proxy's login: {1}")]
    Rejected(RejectionKind, String),
}

/// Brokers use one error code for every rejection, so only their error message tells these apart.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RejectionKind {
    /// A re-authentication presented this principal, which differs from the session's.
    PrincipalChanged(String),
    /// MSK's limit on the rate of new connections.
    TooManyConnects,
    /// MSK rejects credentials that are about to expire.
    SessionTooShort,
    Other,
}

impl SaslClient {
    pub const fn new(mechanism: &'static str) -> Self {
        Self { mechanism }
    }

    pub fn encode_handshake_request(self) -> (RequestMeta, Vec<u8>) {
        sasl::encode_handshake_request(self.mechanism)
    }

    pub fn check_handshake_response(self, meta: RequestMeta, frame: &[u8]) -> Result<(), SaslError> {
        if sasl::is_success(meta, frame)? {
            return Ok(());
        }
        let enabled = sasl::parse_mechanisms(meta, frame)?;
        Err(SaslError::UnsupportedMechanism { mechanism: self.mechanism, enabled })
    }

    pub fn encode_authenticate_request(self, token: &[u8]) -> (RequestMeta, Vec<u8>) {
        sasl::encode_authenticate_request(token)
    }

    pub fn parse_authenticate_response(self, meta: RequestMeta, frame: &[u8]) -> Result<SaslResponse, SaslError> {
        let response = AuthenticateResponse::parse(meta, frame)?;
        match response.as_result() {
            // OAUTHBEARER reports an invalid token in a challenge, with no error code (RFC 7628).
            Ok([_, ..]) if self.mechanism == IamMechanism::OAuthBearer.name() => Err(SaslError::TokenRejected),
            Ok(token) => Ok(SaslResponse { token: token.into(), session_lifetime: response.session_lifetime() }),
            Err(message) => Err(SaslError::Rejected(classify_rejection(message), message.into())),
        }
    }
}

/// For a failed re-authentication on a client's connection.
impl From<SaslError> for CloseReason {
    fn from(error: SaslError) -> Self {
        Self::ProxyLoginFailed(match error {
            SaslError::Wire(error) => return Self::BadResponse(error),
            SaslError::Rejected(RejectionKind::PrincipalChanged(_), message) => {
                format!("{message}; set role_arn and session_name to keep one principal")
            }
            SaslError::Rejected(_, message) => message,
            error => error.to_string(),
        })
    }
}

/// The only place in this crate that matches a broker's error text.
fn classify_rejection(message: &str) -> RejectionKind {
    match weir_auth::parse_changed_principal(message) {
        Some(principal) => RejectionKind::PrincipalChanged(principal.into()),
        None if message.contains("Too many connects") => RejectionKind::TooManyConnects,
        None if message.contains("Session too short") => RejectionKind::SessionTooShort,
        None => RejectionKind::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: SaslClient = SaslClient::new("AWS_MSK_IAM");

    #[test]
    fn failed_handshake_reports_unsupported_mechanism() {
        let (meta, _) = CLIENT.encode_handshake_request();
        let result = CLIENT.check_handshake_response(meta, &sasl::encode_error_response(meta, "").unwrap());
        assert_eq!(result, Err(SaslError::UnsupportedMechanism { mechanism: "AWS_MSK_IAM", enabled: Vec::new() }));
    }

    #[test]
    fn rejection_is_classified_by_broker_message() {
        let (meta, _) = CLIENT.encode_authenticate_request(b"token");
        for (message, expected) in [
            ("[id]: Too many connects", RejectionKind::TooManyConnects),
            ("[id]: Session too short", RejectionKind::SessionTooShort),
            ("[id]: Access denied", RejectionKind::Other),
            (
                "Cannot change principals during re-authentication from IAM.arn:a: IAM.arn:b",
                RejectionKind::PrincipalChanged("arn:b".into()),
            ),
        ] {
            let frame = sasl::encode_error_response(meta, message).unwrap();
            let error = CLIENT.parse_authenticate_response(meta, &frame).err();
            assert_eq!(error, Some(SaslError::Rejected(expected, message.into())));
        }
    }
}
