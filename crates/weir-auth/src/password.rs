//! The client side of PLAIN and SCRAM (RFC 5802), for the proxy's login. Like Kafka, it uses the password's UTF-8 bytes
//! without SASLprep.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2, rand};
use data_encoding::BASE64;

use crate::AuthError;

/// The maximum that Kafka allows.
const MAX_ITERATIONS: u32 = 16_384;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PasswordMechanism {
    Plain,
    ScramSha256,
    ScramSha512,
}

#[derive(Clone)]
pub struct PasswordCredentials {
    pub mechanism: PasswordMechanism,
    pub username: String,
    pub password: String,
}

pub struct PasswordExchange<'p> {
    credentials: &'p PasswordCredentials,
    nonce: String,
    /// Set once the client proof has been sent.
    expected_server_final: Option<String>,
}

impl PasswordMechanism {
    pub const ALL: [Self; 3] = [Self::Plain, Self::ScramSha256, Self::ScramSha512];

    pub fn name(self) -> &'static str {
        ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"][self as usize]
    }
}

impl PasswordCredentials {
    pub fn begin_exchange(&self) -> PasswordExchange<'_> {
        let mut random = [0; 24];
        rand::fill(&mut random).expect("the system random number generator is available");
        PasswordExchange { credentials: self, nonce: BASE64.encode(&random), expected_server_final: None }
    }
}

impl PasswordExchange<'_> {
    pub fn build_first_token(&self) -> Vec<u8> {
        let PasswordCredentials { mechanism, username, password } = self.credentials;
        match mechanism {
            PasswordMechanism::Plain => format!("\0{username}\0{password}").into(),
            _ => format!("n,,{}", self.format_client_first_bare()).into(),
        }
    }

    /// Returns the response to the broker's `token`, or `None` if the login is complete.
    pub fn build_next_token(&mut self, token: &[u8]) -> Result<Option<Vec<u8>>, AuthError> {
        let (pbkdf2_algorithm, hmac_algorithm) = match self.credentials.mechanism {
            PasswordMechanism::Plain => return Ok(None),
            PasswordMechanism::ScramSha256 => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            PasswordMechanism::ScramSha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        };
        if let Some(expected_server_final) = &self.expected_server_final {
            return if token == expected_server_final.as_bytes() {
                Ok(None)
            } else {
                Err(AuthError::InvalidServerSignature)
            };
        }
        let challenge = String::from_utf8_lossy(token);
        let (nonce, salt, iterations) = self.parse_challenge(&challenge).ok_or(AuthError::InvalidChallenge)?;
        let hash = hmac_algorithm.digest_algorithm();
        let mut salted_password = vec![0; hash.output_len()];
        pbkdf2::derive(pbkdf2_algorithm, iterations, &salt, self.credentials.password.as_bytes(), &mut salted_password);

        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac_algorithm, key), text.as_bytes());
        let auth_message = format!("{},{challenge},c=biws,r={nonce}", self.format_client_first_bare());
        let client_key = sign(&salted_password, "Client Key");
        let signature = sign(digest::digest(hash, client_key.as_ref()).as_ref(), &auth_message);
        let proof: Vec<_> = client_key
            .as_ref()
            .iter()
            .zip(signature.as_ref())
            .map(|(key_byte, signature_byte)| key_byte ^ signature_byte)
            .collect();
        let server_signature = sign(sign(&salted_password, "Server Key").as_ref(), &auth_message);
        self.expected_server_final = Some(format!("v={}", BASE64.encode(server_signature.as_ref())));
        Ok(Some(format!("c=biws,r={nonce},p={}", BASE64.encode(&proof)).into()))
    }

    fn format_client_first_bare(&self) -> String {
        format!("n={},r={}", self.credentials.username.replace('=', "=3D").replace(',', "=2C"), self.nonce)
    }

    fn parse_challenge<'c>(&self, challenge: &'c str) -> Option<(&'c str, Vec<u8>, NonZeroU32)> {
        let field = |name| challenge.split(',').find_map(|field| field.strip_prefix(name));
        Some((
            field("r=").filter(|nonce| nonce.starts_with(&self.nonce))?,
            BASE64.decode(field("s=")?.as_bytes()).ok()?,
            field("i=")?.parse().ok().filter(|iterations: &NonZeroU32| iterations.get() <= MAX_ITERATIONS)?,
        ))
    }
}
