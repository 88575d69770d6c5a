//! The entity that a rule applies to: a user, a client.id, both, an IP address, a topic or a tenant.

use std::cmp::Reverse;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use arcstr::ArcStr;

use crate::error::bail;
use crate::{ANONYMOUS, Pattern, ValidationError};

/// Far longer than any principal, and short enough that 100,000 rules fit in memory.
const MAX_NAME_BYTES: usize = 4096;
const DEFAULT_NAME: &str = "<default>";

/// How a rule matches the user, client.id, IP address or topic. It has two words, and clones share the text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Name {
    /// Matches any name. All names share one bucket.
    #[default]
    Absent,
    /// Matches any name. Each name has its own bucket.
    Default,
    Exact(ArcStr),
    /// All matching names share one bucket.
    Pattern(Pattern),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Entity {
    pub user: Name,
    pub client_id: Name,
    /// `ip` and `topic` cannot be combined with another field.
    pub ip: Name,
    pub topic: Name,
    /// Cannot be combined with another field. Such a rule sets a value of [`crate::Tenants`], and matches no subject.
    pub tenant: Option<ArcStr>,
}

/// The kind of principal that a rule names, which determines the logins that must be resolved.
#[derive(Debug, Clone, Copy, PartialEq, Eq, enum_map::Enum)]
pub enum UserKind {
    Arn,
    Other,
}

impl Name {
    /// Returns the configuration syntax, which parses to the same name, or `None` for `Absent`.
    pub fn to_config_string(&self) -> Option<String> {
        match self {
            Self::Absent => None,
            Self::Default => Some(DEFAULT_NAME.into()),
            Self::Exact(name) if is_similar_to_default_name(name) => Some(format!("\\{name}")),
            Self::Exact(name) => Some(name.replace('*', "\\*")),
            Self::Pattern(pattern) => Some(pattern.to_string()),
        }
    }

    /// Returns a pattern if `text` contains an unescaped `*`, and an exact name otherwise.
    pub fn from_glob(text: &str) -> Self {
        Pattern::parse(text).map_or_else(|| Self::Exact(text.replace("\\*", "*").into()), Self::Pattern)
    }

    fn get_precedence(&self) -> (u8, Reverse<usize>) {
        match self {
            Self::Exact(_) => (0, Reverse(0)),
            Self::Pattern(pattern) => (1, Reverse(pattern.count_literal_chars())),
            Self::Default => (2, Reverse(0)),
            Self::Absent => (3, Reverse(0)),
        }
    }
}

fn is_similar_to_default_name(text: &str) -> bool {
    text.trim_start_matches('\\').trim().eq_ignore_ascii_case(DEFAULT_NAME)
}

impl FromStr for Name {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        match text.strip_prefix('\\') {
            _ if text.is_empty() => {
                bail!("the name is empty; use \"<default>\" to match every name, including the empty name")
            }
            _ if text == DEFAULT_NAME => Ok(Self::Default),
            Some(literal) if is_similar_to_default_name(text) => Ok(Self::Exact(literal.into())),
            None if is_similar_to_default_name(text) => {
                bail!("{text:?} resembles \"<default>\"; write exactly \"<default>\"")
            }
            _ => Ok(Self::from_glob(text)),
        }
    }
}

impl Entity {
    pub fn from_tenant(name: &str) -> Self {
        Self { tenant: Some(name.into()), ..Self::default() }
    }

    pub fn is_ip(&self) -> bool {
        self.ip != Name::Absent
    }

    pub fn is_topic(&self) -> bool {
        self.topic != Name::Absent
    }

    pub fn get_names(&self) -> [(&'static str, &Name); 4] {
        [("user", &self.user), ("client_id", &self.client_id), ("ip", &self.ip), ("topic", &self.topic)]
    }

    /// `names` are in the order of [`Self::get_names`].
    pub fn from_config_strings(names: [Option<&str>; 4]) -> Result<Self, ValidationError> {
        let [user, client_id, ip, topic] = names.map(|name| name.map_or(Ok(Name::Absent), str::parse));
        Ok(Self { user: user?, client_id: client_id?, ip: ip?, topic: topic?, tenant: None }.with_canonical_ip())
    }

    /// Normalizes `ip`. An IPv6 address has many text forms, and Java does not use the canonical one.
    pub fn with_canonical_ip(self) -> Self {
        let address = if let Name::Exact(ip) = &self.ip { ip.parse().ok() } else { None };
        Self { ip: address.map_or(self.ip, |ip| Name::Exact(format_canonical_ip(ip).into())), ..self }
    }

    /// Among matching entities, the lowest value has precedence. Without patterns, this is Kafka's order. Ties between
    /// patterns are broken by their text, so all proxies select the same rule.
    pub fn get_precedence(&self) -> impl Ord {
        (self.get_names().map(|(_, name)| name.get_precedence()), self)
    }

    /// Returns `None` unless the entity names specific authenticated users.
    pub fn get_user_kind(&self) -> Option<UserKind> {
        let is_arn = match &self.user {
            Name::Exact(user) if user != ANONYMOUS => user.starts_with("arn:"),
            Name::Pattern(users) if users.count_literal_chars() > 0 => {
                users.prefix().is_empty() || users.prefix().starts_with("arn:")
            }
            _ => return None,
        };
        Some(if is_arn { UserKind::Arn } else { UserKind::Other })
    }

    /// Rejects an entity that can never match, because its rule would silently have no effect.
    pub fn validate_names(&self) -> Result<(), ValidationError> {
        let config_names = self.get_names().map(|(_, name)| name.to_config_string());
        if config_names.iter().flatten().any(|name| name.replace("\\*", "*").len() > MAX_NAME_BYTES) {
            bail!("a name exceeds the limit of {MAX_NAME_BYTES} bytes");
        }
        if (self.is_ip() || self.is_topic()) && config_names.iter().flatten().count() > 1 {
            let [field, other_fields] =
                if self.is_topic() { ["topic", "user, client_id or ip"] } else { ["ip", "user or client_id"] };
            bail!("{field} cannot be combined with {other_fields}");
        }
        let [user, _, _, topic] = config_names.map(Option::unwrap_or_default);
        match (&self.user, &self.ip, &self.topic) {
            (_, Name::Exact(ip), _) => match ip.parse().map(format_canonical_ip) {
                Ok(canonical) if canonical == ip.as_str() => Ok(()),
                // Two text forms would allow two rules for one address.
                Ok(canonical) => bail!("write the address {ip:?} as {canonical:?}"),
                Err(_) => bail!("{ip:?} is not an IP address"),
            },
            (_, Name::Pattern(_), _) => bail!("ip cannot be a pattern; use \"<default>\" to match every address"),
            (_, _, Name::Exact(_) | Name::Pattern(_))
                if !topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-*".contains(&byte)) =>
            {
                bail!("no topic is named like {topic:?}; topic names contain only letters, digits, '.', '_' and '-'")
            }
            (name, ..) if is_invalid_principal_arn(&user, matches!(name, Name::Pattern(_))) => {
                bail!(
                    "no login has the principal {user:?}; the principal of a role is \
                     \"arn:aws:sts::ACCOUNT:assumed-role/ROLE/SESSION\", without a role path or a prefix"
                )
            }
            _ => Ok(()),
        }
    }

    /// Returns a sentence that states which clients share a bucket under a rule for this entity.
    pub fn describe_sharing(&self) -> String {
        use Name::{Absent, Default, Exact, Pattern};
        let users = if matches!(self.user, Pattern(_)) { "the matching users" } else { "this user" };
        let client_ids = if matches!(self.client_id, Pattern(_)) { "a matching client.id" } else { "this client.id" };
        let sharing = match (&self.user, &self.client_id, &self.ip, &self.topic) {
            (.., Exact(_)) => return "All clients of this topic share one budget.".into(),
            (.., Pattern(_)) => "All clients of all matching topics share one budget",
            (.., Default) => "Each topic has one budget, shared by its clients",
            (_, _, Exact(_) | Pattern(_), _) => return "All connections from this address share one budget.".into(),
            (_, _, Default, _) => "Each address has a separate budget",
            (Absent, Absent, ..) => return "This applies to all clients.".into(),
            (Absent, Default, ..) => "Each client.id, including the empty one, has a separate budget",
            (Absent, ..) => &format!("All connections with {client_ids} share one budget"),
            (Default, Absent, ..) => "Each user has one budget, shared by its clients",
            (Default, Default, ..) => "Each pair of user and client.id has a separate budget",
            (Default, ..) => &format!("Each user has a separate budget for {client_ids}"),
            (_, Absent, ..) => &format!("All clients of {users} share one budget"),
            (_, Default, ..) => &format!("Each client.id of {users} has a separate budget"),
            _ => return format!("All connections of {users} with {client_ids} share one budget."),
        };
        format!("{sharing}, unless a more specific rule applies.")
    }
}

pub(crate) fn format_canonical_ip(ip: IpAddr) -> String {
    ip.to_canonical().to_string()
}

/// In a pattern, `*` can match slashes, so the number of path segments is not checked.
fn is_invalid_principal_arn(text: &str, is_pattern: bool) -> bool {
    match text.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["IAM" | "User", "arn", ..] => true,
        ["arn", _, "iam", _, _, resource] => resource.starts_with("role/") || resource.starts_with("assumed-role/"),
        ["arn", _, "sts", _, _, resource] if !is_pattern && !resource.starts_with("federated-user/") => {
            !matches!(resource.split('/').collect::<Vec<_>>()[..], ["assumed-role", _, session] if !session.is_empty())
        }
        _ => false,
    }
}

/// This text is hashed into the ids of overflow buckets, and is a metric label value. It must not change.
impl fmt::Display for Entity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut separator = "";
        if let Some(tenant) = &self.tenant {
            write!(formatter, "tenant {tenant:?}")?;
            separator = ", ";
        }
        for (key, name) in self.get_names() {
            match name {
                Name::Exact(name) => write!(formatter, "{separator}{key} {name:?}")?,
                Name::Pattern(pattern) => write!(formatter, "{separator}{key} like {:?}", pattern.to_string())?,
                Name::Default => write!(formatter, "{separator}{key} <default>")?,
                Name::Absent => continue,
            }
            separator = ", ";
        }
        if separator.is_empty() { formatter.write_str("everyone") } else { Ok(()) }
    }
}
