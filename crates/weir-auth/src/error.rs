/// A failure to build or verify the proxy's login. No variant holds a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    /// Holds the error chain of the AWS SDK, or a timeout.
    #[error("cannot get AWS credentials: {0}")]
    Credentials(String),
    #[error("cannot sign a login for {host:?}: {cause}")]
    Signing { host: String, cause: String },
    #[error("the broker's SCRAM challenge is not valid")]
    InvalidChallenge,
    #[error("the broker's SCRAM server signature does not match the password")]
    InvalidServerSignature,
}
