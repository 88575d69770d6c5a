//! Quota rules, rule changes and their validation.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use enum_map::Enum;
use strum::{Display, EnumString, IntoStaticStr};

use crate::error::bail;
use crate::{Entity, Key, UserKind, ValidationError};

pub const WINDOW_RANGE: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_hours(1);

#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pub entity: Entity,
    pub key: Key,
    pub value: f64,
    pub scope: Scope,
    /// How long unused quota accumulates. `None` for the top-level window.
    pub window: Option<Duration>,
    pub mode: Mode,
}

/// Sets a rule, or removes it if `value` is `None`.
#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub entity: Entity,
    pub key: Key,
    pub value: Option<f64>,
    /// `None` inherits the scope of the configuration file's rule, if there is one.
    pub scope: Option<Scope>,
    /// In a live change, `None` keeps the window of the rule that it replaces, and zero removes a live window.
    pub window: Option<Duration>,
    pub mode: Mode,
}

/// Whether a rate applies to each broker, as in Kafka, or to the sum over all brokers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[strum(parse_err_ty = ValidationError, parse_err_fn = ValidationError::from_unknown_scope)]
pub enum Scope {
    #[default]
    Broker,
    Cluster,
}

/// A shadow rule reports the requests that it would throttle, but delays none.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Display, EnumString, IntoStaticStr, Enum,
)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
#[strum(parse_err_ty = ValidationError, parse_err_fn = ValidationError::from_unknown_mode)]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
}

impl Scope {
    pub const ALL: [Self; 2] = [Self::Broker, Self::Cluster];

    /// A producer id from any broker is valid on all of them, so a limit for each broker would bound none.
    pub fn to_effective_scope(self, key: Key) -> Self {
        if key == Key::ProducerIdRate { Self::Cluster } else { self }
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Mode {
    pub const ALL: [Self; 2] = [Self::Enforce, Self::Shadow];

    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Change {
    pub fn new(entity: Entity, key: Key, value: Option<f64>) -> Self {
        Self { entity, key, value, scope: None, window: None, mode: Mode::Enforce }
    }

    pub fn to_rule(&self) -> Option<Rule> {
        let Self { entity, key, value, scope, window, mode } = self;
        Some(Rule {
            entity: entity.clone(),
            key: *key,
            value: (*value)?,
            scope: scope.unwrap_or_default().to_effective_scope(*key),
            window: window.filter(|window| !window.is_zero()),
            mode: *mode,
        })
    }
}

impl From<Rule> for Change {
    fn from(Rule { entity, key, value, scope, window, mode }: Rule) -> Self {
        Self { entity, key, value: Some(value), scope: Some(scope), window, mode }
    }
}

impl Rule {
    pub fn get_limited_user_kind(&self) -> Option<UserKind> {
        let is_limit = !self.key.is_exemption() && self.value != 0.0;
        self.entity.get_user_kind().filter(|_| is_limit && self.mode == Mode::Enforce)
    }

    /// Whether Kafka defines the rule's key for the rule's kind of entity.
    pub fn is_kafka_quota(&self) -> bool {
        self.key.is_kafka_key() && (self.key != Key::ConnectionCreationRate || self.entity.is_ip())
    }

    pub fn validate_fields(&self) -> Result<(), ValidationError> {
        let Self { entity, key, value, .. } = self;
        entity.validate_names()?;
        let name = key.name();
        match (key, entity.is_ip(), *entity == Entity::default()) {
            _ if entity.tenant.is_some() => return crate::tenant_values::validate_rule(self),
            _ if !Key::ALL.contains(key) => bail!("{name} is set on a tenant"),
            (Key::Suspended, _, true) => {}
            (Key::Suspended, _, false) => bail!("suspended applies to all clients; use exempt for a single entity"),
            (_, _, true) => bail!(
                "a quota needs user or client_id, or ip, or topic; client_id = \"<default>\" gives each client a \
                 separate budget"
            ),
            _ if entity.is_topic() && !key.counts_bytes() && *key != Key::Exempt => {
                bail!("a topic has no {name} quota; use producer_byte_rate or consumer_byte_rate");
            }
            (Key::ConnectionCreationRate | Key::MaxConnections | Key::Blocked | Key::Exempt, ..) => {}
            (_, true, _) => bail!("{name} is set on a user or a client_id, not an ip"),
            _ => {}
        }
        match self.window {
            Some(_) if !key.is_rate() => bail!("window applies to rates, not to {name}"),
            Some(window) if !WINDOW_RANGE.contains(&window) => bail!("window must be from 10ms to 1h, not {window:?}"),
            _ => {}
        }
        let is_positive = value.is_finite() && *value > 0.0;
        // Kafka stores these values in a `long`, with the same tolerance.
        let is_integer = (1.0..=i64::MAX as f64).contains(value) && value.fract() <= 1e-6;
        match key {
            _ if key.is_flag() => [0.0, 1.0].contains(value).then_some(()).ok_or("true or false"),
            _ if key.counts_bytes() || !key.is_rate() || entity.is_ip() => {
                is_integer.then_some(()).ok_or("a positive integer below 2^63")
            }
            _ => is_positive.then_some(()).ok_or("a positive number"),
        }
        .map_err(|requirement| ValidationError(format!("{name} must be {requirement}, not {value}")))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let separator = if self.key.is_flag() { "=" } else { "of" };
        let shadow = if self.mode == Mode::Shadow { "shadow " } else { "" };
        let scope = if self.scope == Scope::Cluster && self.entity.tenant.is_none() { " over the cluster" } else { "" };
        let (key, value) = (self.key.name(), self.key.format_value(self.value));
        write!(formatter, "{shadow}{key} {separator} {value}{scope} for {}", self.entity)?;
        self.window.map_or(Ok(()), |window| write!(formatter, ", with a window of {window:?}"))
    }
}
