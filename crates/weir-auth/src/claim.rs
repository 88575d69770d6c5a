//! The identity that a SASL token claims. It is unverified until the broker accepts the token.

use std::collections::HashMap;
use std::fmt;

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::Value;

#[derive(Clone, PartialEq, Eq)]
pub enum ClaimedIdentity {
    /// The name that a broker with default settings uses as the principal.
    User(String),
    /// The access key id of an IAM login, which names neither the role nor the session.
    AccessKey(String),
    /// The token does not reveal an identity.
    Opaque,
    /// The broker may parse the token differently, for example because a field is repeated.
    Ambiguous,
}

impl ClaimedIdentity {
    /// `authzid NUL username NUL password`. The broker uses the username.
    pub(crate) fn from_plain(token: &[u8]) -> Self {
        match token.split(|byte| *byte == 0).collect::<Vec<_>>()[..] {
            [_, user, _] => Self::User(String::from_utf8_lossy(user).into_owned()),
            _ => Self::Ambiguous,
        }
    }

    /// `n,[a=authzid],[m=reserved,]n=username,r=nonce[,extension=value...]`
    pub(crate) fn from_scram(token: &[u8]) -> Self {
        let text = String::from_utf8_lossy(token);
        let fields = text.split(',').skip(2).filter_map(|field| field.split_once('='));
        // Extension names are case-sensitive: Kafka ignores other spellings.
        let Some(fields) = collect_unique_fields(fields.filter(|(name, _)| ["n", "tokenauth"].contains(name))) else {
            return Self::Ambiguous;
        };
        match fields.get("n") {
            // The username is a delegation token id, and the principal is the token's owner.
            _ if fields.get("tokenauth").is_some_and(|value| value.eq_ignore_ascii_case("true")) => Self::Opaque,
            Some(user) => Self::User(user.replace("=2C", ",").replace("=3D", "=")),
            None => Self::Ambiguous,
        }
    }

    pub(crate) fn from_msk_iam(token: &[u8]) -> Self {
        let fields = parse_json_pairs(token).and_then(collect_unique_fields);
        Self::from_credential_scope(fields.and_then(|fields| Some(fields.get(CREDENTIAL_FIELD)?.as_str()?.to_owned())))
    }

    /// `n,[a=authzid],^Aauth=Bearer TOKEN^A[key=value^A...]^A`
    pub(crate) fn from_oauth(token: &[u8], subject_claim: &str) -> Self {
        let text = String::from_utf8_lossy(token);
        let fields = collect_unique_fields(text.split('\x01').skip(1).filter_map(|field| field.split_once('=')));
        let Some((_, bearer)) = fields.and_then(|fields| fields.get("auth")?.rsplit_once(' ')) else {
            return Self::Ambiguous;
        };
        // MSK's token is a presigned URL, and `aHR0c` is the start of "http" in base64.
        if bearer.starts_with("aHR0c") {
            return Self::from_credential_scope(decode_base64(bearer).and_then(|url| {
                let query = url.splitn(2, |byte| *byte == b'?').nth(1)?;
                Some(collect_unique_fields(form_urlencoded::parse(query))?.remove(CREDENTIAL_FIELD)?.into_owned())
            }));
        }
        let [_, payload, _] = bearer.split('.').collect::<Vec<_>>()[..] else { return Self::Opaque };
        let Some(claims) = decode_base64(payload).and_then(|payload| parse_json_pairs(&payload)) else {
            return Self::Opaque;
        };
        let mut subjects = claims.iter().filter(|(name, _)| name == subject_claim).map(|(_, value)| value.as_str());
        match (subjects.next(), subjects.next()) {
            (None, _) => Self::Opaque,
            // MSK does not accept JWTs, so an ARN in a JWT must not match rules for that ARN.
            (Some(Some(subject)), None) if !subject.starts_with("arn:") => Self::User(subject.into()),
            _ => Self::Ambiguous,
        }
    }

    /// Parses `KEY_ID/DATE/REGION/SERVICE/aws4_request`.
    fn from_credential_scope(credential: Option<String>) -> Self {
        let key = credential.as_deref().and_then(|credential| credential.split_once('/'));
        key.map_or(Self::Ambiguous, |(key, _)| Self::AccessKey(key.into()))
    }
}

const CREDENTIAL_FIELD: &str = "x-amz-credential";

/// Decodes the AWS account id from an access key id. Keys issued before 2019 do not encode one.
pub(crate) fn decode_account_id(key: &str) -> Option<u64> {
    let bytes = BASE32_NOPAD.decode(key.get(4..20)?.as_bytes()).ok()?;
    let bits = u64::from_be_bytes(*bytes.first_chunk()?);
    (bits >> 63 == 1).then_some((bits << 1) >> 24)
}

/// Returns the fields by lower-case name, or `None` if a name is repeated.
fn collect_unique_fields<V>(fields: impl IntoIterator<Item = (impl AsRef<str>, V)>) -> Option<HashMap<String, V>> {
    let mut unique_fields = HashMap::new();
    fields
        .into_iter()
        .all(|(name, value)| unique_fields.insert(name.as_ref().to_lowercase(), value).is_none())
        .then_some(unique_fields)
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64URL_NOPAD.decode(text.trim_end_matches('=').as_bytes()).ok()
}

/// Returns the members of a JSON object, including the duplicates that a map would hide.
fn parse_json_pairs(json: &[u8]) -> Option<Vec<(String, Value)>> {
    struct PairsVisitor;

    impl<'de> Visitor<'de> for PairsVisitor {
        type Value = Vec<(String, Value)>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| members.next_entry().transpose()).collect()
        }
    }

    let mut document = serde_json::Deserializer::from_slice(json);
    let pairs = document.deserialize_map(PairsVisitor).ok()?;
    document.end().is_ok().then_some(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_user_claim(name: &str) -> ClaimedIdentity {
        ClaimedIdentity::User(name.into())
    }

    fn parse_bearer(token: &str) -> ClaimedIdentity {
        ClaimedIdentity::from_oauth(format!("n,a=victim,\x01auth=Bearer {token}\x01\x01").as_bytes(), "sub")
    }

    fn parse_jwt(payload: &str) -> ClaimedIdentity {
        parse_bearer(&format!("e30.{}.", BASE64URL_NOPAD.encode(payload.as_bytes())))
    }

    fn parse_presigned_url(query: &str) -> ClaimedIdentity {
        parse_bearer(&BASE64URL_NOPAD.encode(format!("https://kafka.eu-west-1.amazonaws.com/?{query}").as_bytes()))
    }

    #[test]
    fn claim_uses_authenticated_user_not_authzid() {
        assert!(ClaimedIdentity::from_plain(b"victim\0alice\0secret") == create_user_claim("alice"));
        assert!(ClaimedIdentity::from_scram(b"n,a=victim,n=a=2Cb=3D2C,r=nonce") == create_user_claim("a,b=2C"));
        assert!(ClaimedIdentity::from_scram(b"n,,n=alice,r=nonce,tokenauth=false") == create_user_claim("alice"));
        assert!(
            ClaimedIdentity::from_scram(b"n,,n=alice,r=nonce,TokenAuth=true,N=victim") == create_user_claim("alice")
        );
        assert!(parse_jwt(r#"{"sub":"alice","Sub":"victim"}"#) == create_user_claim("alice"));
    }

    #[test]
    fn iam_claim_has_access_key_for_both_mechanisms() {
        let key = ClaimedIdentity::AccessKey("ASIAKEY".into());
        assert!(
            ClaimedIdentity::from_msk_iam(br#"{"host":"b-1","x-amz-credential":"ASIAKEY/20270101/eu-west-1"}"#) == key
        );
        assert!(parse_presigned_url("X-Amz-Expires=500.122&X-Amz-Credential=ASIAKEY%2F20270101%2Feu-west-1") == key);
    }

    #[test]
    fn claim_with_duplicate_fields_is_ambiguous() {
        let claims = [
            ClaimedIdentity::from_plain(b"\0alice\0secret\0victim"),
            ClaimedIdentity::from_scram(b"n,,n=alice,r=nonce,n=victim"),
            ClaimedIdentity::from_msk_iam(br#"{"x-amz-credential":"A/1","x-amz-\u0063redential":"B/1"}"#),
            ClaimedIdentity::from_msk_iam(br#"{"x-amz-credential":"A/1","X-Amz-Credential":"B/1"}"#),
            ClaimedIdentity::from_msk_iam(br#"{"x-amz-credential":"A/1"}{"x-amz-credential":"B/1"}"#),
            ClaimedIdentity::from_oauth(b"n,,\x01auth=Bearer a\x01auth=Bearer b\x01\x01", "sub"),
            parse_presigned_url("X-Amz-Credential=A%2F1&x-amz-credential=B%2F1"),
            parse_jwt(r#"{"sub":"victim","sub":"alice"}"#),
            parse_jwt(r#"{"sub":"arn:aws:sts::111122223333:assumed-role/victim/session"}"#),
        ];
        assert_eq!(claims.map(|claim| claim == ClaimedIdentity::Ambiguous), [true; 9]);
    }

    #[test]
    fn delegation_and_opaque_tokens_claim_no_user() {
        assert!(ClaimedIdentity::from_scram(b"n,,n=token-id,r=nonce,tokenauth=TRUE") == ClaimedIdentity::Opaque);
        assert!(parse_bearer("opaque") == ClaimedIdentity::Opaque);
    }
}
