/// An error in parsing or encoding a Kafka frame.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    /// More input is needed. This is a protocol violation only if the frame is already complete.
    #[error("malformed frame: it ends in the middle of a field")]
    Incomplete,
    #[error("malformed frame: {0}")]
    Malformed(&'static str),
    #[error("malformed frame: {0}")]
    Undecodable(String),
    #[error("malformed frame: negative size {0}")]
    NegativeSize(i32),
    #[error("oversized frame: {subject} of {size} bytes is over the limit of {limit}")]
    TooLarge { subject: &'static str, size: usize, limit: usize },
    #[error("TLS on a plaintext connection; check security.protocol and the port")]
    UnexpectedTls,
    #[error("HTTP on a Kafka port; /healthz, /readyz and /metrics are on the admin port")]
    UnexpectedHttp,
    #[error("API key {0} is not relayed; see upstream.pass_unknown_apis")]
    HiddenApi(i16),
    #[error("version {version} of API key {key} was not offered in ApiVersions")]
    UnsupportedVersion { key: i16, version: i16 },
}
