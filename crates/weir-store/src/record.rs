//! A change to a live quota, and its stored form in `quotas.db` and the fleet store.

use std::time::{Duration, TryFromFloatSecsError};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use weir_quota::{Change, Entity, Key, ValidationError};

use crate::Attribution;
use crate::layers::RuleKey;
use crate::pruning::HORIZON_ENTITY;

/// Precedes the key of a tenant's record, whose `user` is the tenant's name. Earlier releases skip unknown keys.
const TENANT_KEY_PREFIX: &str = "tenant.";

/// The author of a removal that an expiry caused.
pub(crate) const EXPIRY_AUTHOR: &str = "expiry";

/// Identifies the value that a record is a version of: entity, key, and whether it is temporary.
pub(crate) type LayerKey = (Entity, Key, bool);
/// A record's version, and whether it has a window.
pub(crate) type Rank = (i64, bool);

#[derive(Debug, Clone, PartialEq)]
pub struct ChangeRecord {
    pub change: Change,
    /// If set, the record sets or removes the temporary value. Otherwise it applies to the permanent value.
    pub expires_at: Option<Timestamp>,
    pub changed_at: Timestamp,
    pub author: Attribution,
    /// Unix microseconds. In a fleet, the record with the higher version wins.
    pub version: i64,
    pub context: Option<Box<ChangeContext>>,
}

/// What the history shows in addition to a change. It has no effect on the rules.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeContext {
    /// The value that was in force before a value was set, or the value that was removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<f64>,
    /// The scope that the value inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// The window that the value inherited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_seconds: Option<f64>,
    /// True for a removal that only accompanies another record of the same change. The history omits it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_implied: bool,
}

/// Field names are column names and JSON keys. Entity names use config file syntax, and "" means absent.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredRow {
    pub user: String,
    pub client_id: String,
    pub ip: String,
    pub topic: String,
    pub key: String,
    pub value: Option<f64>,
    pub scope: Option<String>,
    pub expires_ms: Option<i64>,
    pub at_ms: i64,
    pub by: String,
    pub version: i64,
    /// Earlier releases ignore this field, and omit it when they copy the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_seconds: Option<f64>,
    /// Like `window_seconds`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<Box<ChangeContext>>,
}

/// A stored row that is not a valid [`ChangeRecord`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) enum DecodeError {
    Sqlite(#[from] rusqlite::Error),
    Json(#[from] serde_json::Error),
    Rule(#[from] ValidationError),
    Timestamp(#[from] jiff::Error),
    Window(#[from] TryFromFloatSecsError),
}

impl ChangeRecord {
    pub(crate) fn to_rule_key(&self) -> RuleKey {
        (self.change.entity.clone(), self.change.key)
    }

    pub(crate) fn to_layer_key(&self) -> LayerKey {
        (self.change.entity.clone(), self.change.key, self.expires_at.is_some())
    }

    /// Returns a tombstone in the same layer.
    pub(crate) fn to_removal(&self, author: &str, version: i64) -> Self {
        Self {
            change: Change { value: None, window: None, ..self.change.clone() },
            author: author.into(),
            version,
            context: ChangeContext { previous: self.change.value, ..ChangeContext::default() }.into_nonempty(),
            ..*self
        }
    }

    /// Whether the record sets or removes a temporary value or a suspension, or notes a forgiveness.
    pub(crate) fn is_override(&self) -> bool {
        self.expires_at.is_some() || matches!(self.change.key, Key::Suspended | Key::Debt)
    }

    /// Whether the record removes a temporary value whose time has elapsed.
    pub fn is_expiry(&self) -> bool {
        self.change.value.is_none() && self.author.as_str() == EXPIRY_AUTHOR
    }

    /// Of two records with the same layer key, the higher rank wins. An earlier release's copy of a record has the same
    /// version and no window.
    pub(crate) fn get_rank(&self) -> Rank {
        (self.version, self.change.window.is_some())
    }

    pub(crate) fn has_history_entry(&self) -> bool {
        !self.is_prune_horizon() && !self.context.as_ref().is_some_and(|context| context.is_implied)
    }

    pub(crate) fn is_prune_horizon(&self) -> bool {
        self.change.key == Key::Suspended && self.change.entity == *HORIZON_ENTITY
    }
}

impl ChangeContext {
    pub(crate) fn into_nonempty(self) -> Option<Box<Self>> {
        (self != Self::default()).then(|| self.into())
    }
}

impl StoredRow {
    /// The stored form of [`ChangeRecord::to_layer_key`].
    pub fn to_layer_key(&self) -> (&str, &str, &str, &str, &str, bool) {
        (&self.user, &self.client_id, &self.ip, &self.topic, &self.key, self.expires_ms.is_some())
    }

    pub fn into_record(self) -> Result<ChangeRecord, DecodeError> {
        let names = [&self.user, &self.client_id, &self.ip, &self.topic]
            .map(|name| Some(name.as_str()).filter(|name| !name.is_empty()));
        let (entity, key) = match self.key.strip_prefix(TENANT_KEY_PREFIX) {
            Some(key) => (Entity::from_tenant(&self.user), key.parse()?),
            None if self.key == Key::Debt.name() => (Entity::from_config_strings(names)?, Key::Debt),
            None => (Entity::from_config_strings(names)?, self.key.parse()?),
        };
        let change = Change::new(entity, key, self.value);
        // A version outside the range of timestamps could leave no higher version for later changes.
        Timestamp::from_millisecond(self.version / 1000)?;
        let window =
            self.window_seconds.filter(|_| self.value.is_some()).map(Duration::try_from_secs_f64).transpose()?;
        Ok(ChangeRecord {
            change: Change { scope: self.scope.as_deref().map(str::parse).transpose()?, window, ..change },
            expires_at: self.expires_ms.map(Timestamp::from_millisecond).transpose()?,
            changed_at: Timestamp::from_millisecond(self.at_ms)?,
            author: self.by.as_str().into(),
            version: self.version,
            context: self.context,
        })
    }
}

impl From<&ChangeRecord> for StoredRow {
    fn from(ChangeRecord { change, expires_at, changed_at, author, version, context }: &ChangeRecord) -> Self {
        let [user, client_id, ip, topic] =
            change.entity.get_names().map(|(_, name)| name.to_config_string().unwrap_or_default());
        let (user, key) = match &change.entity.tenant {
            Some(tenant) => (tenant.to_string(), [TENANT_KEY_PREFIX, change.key.name()].concat()),
            None => (user, change.key.name().into()),
        };
        let (scope, context) = (change.scope.map(|scope| scope.name().into()), context.clone());
        let (expires_ms, at_ms) = (expires_at.map(Timestamp::as_millisecond), changed_at.as_millisecond());
        let (value, by) = (change.value, author.as_str().into());
        let window_seconds = value.and(change.window).as_ref().map(Duration::as_secs_f64);
        Self {
            user,
            client_id,
            ip,
            topic,
            key,
            value,
            scope,
            expires_ms,
            at_ms,
            by,
            version: *version,
            window_seconds,
            context,
        }
    }
}
