//! Builders of SASL messages.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use crate::now_ms;

/// Builds a PLAIN message (RFC 4616). `authzid` is usually empty.
pub fn build_plain_message(authzid: &str, user: &str, password: &str) -> String {
    format!("{authzid}\0{user}\0{password}")
}

/// Builds the initial OAUTHBEARER message (RFC 7628). `authzid` is usually empty.
pub fn build_oauth_message(authzid: &str, token: &str) -> String {
    let authzid = if authzid.is_empty() { String::new() } else { format!("a={authzid}") };
    format!("n,{authzid},\x01auth=Bearer {token}\x01\x01")
}

/// Builds a JWT that Kafka's default OAUTHBEARER validator accepts for one hour.
pub fn build_unsecured_jwt(subject: &str) -> String {
    let now = now_ms() / 1000;
    let claims = serde_json::json!({ "sub": subject, "iat": now, "exp": now + 3600 }).to_string();
    format!("{}.{}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#), BASE64_URL_SAFE_NO_PAD.encode(claims))
}
