//! The client or topic to which usage is attributed.

use enum_map::Enum;
use serde::{Deserialize, Serialize};

/// Longer user, client.id and tenant names are truncated. The longest assumed-role ARN is about 180 bytes.
pub const MAX_NAME_BYTES: usize = 200;
/// Kafka's limit on topic names.
const MAX_TOPIC_NAME_BYTES: usize = 249;
/// Replaces the names that exceed a cardinality limit.
pub const OVERFLOW_NAME: &str = "<other>";
/// The user of connections that never identified themselves. Their client.id is their address.
pub const UNIDENTIFIED_USER: &str = "<unidentified>";

/// Its postcard encoding is the key in memory and in stored usage: do not reorder the variants or fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Subject<'a> {
    Client { user: &'a str, client_id: &'a str, tenant: &'a str },
    Topic(&'a str),
}

/// Clients and topics have separate cardinality limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enum)]
pub(crate) enum SubjectKind {
    Client,
    Topic,
}

pub(crate) type KeyBuffer = [u8; 3 * (MAX_NAME_BYTES + 2) + 1];

impl<'a> Subject<'a> {
    pub fn from_client(user: &'a str, client_id: &'a str, tenant: &'a str) -> Self {
        let [user, client_id, tenant] =
            [user, client_id, tenant].map(|name| &name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
        Self::Client { user, client_id, tenant }
    }

    pub fn from_topic(name: &'a [u8]) -> Self {
        let name = str::from_utf8(name).ok().filter(|name| name.len() <= MAX_TOPIC_NAME_BYTES);
        Self::Topic(name.unwrap_or(OVERFLOW_NAME))
    }

    pub(crate) fn from_key(key: &'a [u8]) -> Self {
        postcard::from_bytes(key).unwrap_or(Self::Topic(OVERFLOW_NAME))
    }

    pub(crate) fn encode_key(self, buffer: &mut KeyBuffer) -> &[u8] {
        let truncated = match self {
            Self::Client { user, client_id, tenant } => Self::from_client(user, client_id, tenant),
            Self::Topic(name) => Self::from_topic(name.as_bytes()),
        };
        postcard::to_slice(&truncated, buffer).expect("KeyBuffer fits maximum-length names")
    }

    /// Returns the next coarser subject, for use at a cardinality limit: the user, then the role, then the tenant.
    /// A client controls its client.id and session name, so this keeps its usage attributed however many it generates.
    pub(crate) fn get_fallback_subject(self) -> Option<Self> {
        match self {
            Self::Topic(OVERFLOW_NAME) | Self::Client { user: OVERFLOW_NAME, client_id: OVERFLOW_NAME, .. } => None,
            Self::Topic(_) => Some(Self::Topic(OVERFLOW_NAME)),
            Self::Client { user, client_id: OVERFLOW_NAME, tenant } => {
                let user = parse_role_prefix(user).filter(|role| *role != user).unwrap_or(OVERFLOW_NAME);
                Some(Self::Client { user, client_id: OVERFLOW_NAME, tenant })
            }
            Self::Client { user, tenant, .. } => Some(Self::Client { user, client_id: OVERFLOW_NAME, tenant }),
        }
    }

    /// Returns 0 for a full name, 1 for a user, 2 for a role and 3 for an overflow subject.
    pub(crate) fn get_fallback_level(self) -> usize {
        match self {
            _ if self.get_fallback_subject().is_none() => 3,
            Self::Client { user, client_id: OVERFLOW_NAME, .. } => {
                1 + usize::from(parse_role_prefix(user) == Some(user))
            }
            _ => 0,
        }
    }

    /// Returns the last subject of the fallback chain.
    pub(crate) fn get_overflow_subject(self) -> Self {
        self.get_fallback_subject().map_or(self, Self::get_overflow_subject)
    }

    pub(crate) fn kind(self) -> SubjectKind {
        match self {
            Self::Client { .. } => SubjectKind::Client,
            Self::Topic(_) => SubjectKind::Topic,
        }
    }
}

/// If `user` is an assumed-role ARN, returns it without the session name. The trailing slash is kept.
pub(crate) fn parse_role_prefix(user: &str) -> Option<&str> {
    let slash_index = user.rfind('/').filter(|_| user.starts_with("arn:") && user.contains(":assumed-role/"))?;
    Some(&user[..=slash_index])
}

pub(crate) const fn new_key_buffer() -> KeyBuffer {
    [0; _]
}
