//! Request and response bodies of the quota endpoints. Field names and `schema(as)` names are part of the released API.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use weir_quota::{Change, Entity, Key, Mode, Scope, ValidationError};
use weir_store::{Origin, RuleSource, RuleStore, SettingId, SettingValue, SourcedRule, TenantRule};

pub use crate::quota_routes::history::describe_setting;
use crate::window::parse_window_seconds;

/// The value of one key for one entity. Names use config file syntax: `<default>` is the default
/// entity, `*` a wildcard, and `\*` a literal star.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    /// A tenant of the config file. Its keys are its byte rates, its guarantees and `weight`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// `broker` or `cluster`. In a change, defaults to the scope of the config file's rule, or else `broker`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    /// The rate's burst window, if it is not the top-level one. In a change, defaults to the window of the rule that is
    /// replaced, and 0 removes a live window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_seconds: Option<f64>,
    /// A quota key, `exempt`, or `suspended` (which takes no entity). In a change, `window` sets `window_seconds` for
    /// the entity's rates in the same request, or else for its enforced rates.
    pub key: String,
    /// Byte rates are in bytes per second, and flags are 1 or 0. Null removes the live value:
    /// the temporary one if there is one, and otherwise the permanent one.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub value: Option<f64>,
    /// In a change whose `value` is null, the value in config file syntax, such as `10MiB/s`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_text: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Entry)]
pub struct RuleEntry {
    pub quota: Quota,
    /// The rule or the change, as a phrase.
    #[serde(default)]
    pub text: String,
    /// The name of the config file or of an included file, or `live`.
    pub source: String,
    /// The rule's entry in an included file, such as `quota[3]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<String>,
    pub by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub at: Option<String>,
    pub expires_at: Option<String>,
    /// True if the rule only reports clients that it would have throttled.
    pub shadow: bool,
    pub schedule: Option<String>,
    /// False if another value for the same entity and key overrides it, or its schedule is not active.
    pub in_force: bool,
    /// Present and true if the value applies only to this proxy, because the fleet store or the disk has not accepted it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
    /// Why a tenant's live value is not applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conflict: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HistoryEntry {
    /// For `file`, the key may also be `window`, `member` or one that starts with `capacity.`, and it is empty in the
    /// totals of a large reload. For `forgive` it is `debt`.
    #[serde(flatten)]
    pub entry: RuleEntry,
    #[serde(default)]
    pub kind: HistoryKind,
    /// The value that was replaced or removed, if there was one and it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_text: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HistoryKind {
    #[default]
    Set,
    Remove,
    Expire,
    Suspend,
    Resume,
    Forgive,
    File,
}

pub const LIVE_SOURCE: &str = "live";
/// `/v1/effects` ignores the changes after these.
pub const MAX_CHECKED_CHANGES: usize = 100;
/// A reason is stored with every change of its request.
pub const MAX_REASON_CHARS: usize = 200;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Listing)]
pub struct RuleListResponse {
    /// Empty for a tenant's token.
    pub upstream: Vec<String>,
    pub quotas: Vec<RuleEntry>,
    /// The number of matching entries that `limit` omits from `quotas`.
    #[serde(default)]
    pub more: usize,
    /// The ceilings, guarantees and weights of tenants.
    #[serde(default)]
    pub tenant_quotas: Vec<RuleEntry>,
    #[serde(default)]
    pub tenants: Vec<TenantMembers>,
    #[serde(default)]
    pub capacity: Capacity,
    /// The top-level burst window.
    pub window_seconds: Option<f64>,
}

/// Names use config file syntax.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantMembers {
    pub name: String,
    pub users: Vec<String>,
    pub client_ids: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Capacity {
    pub producer_byte_rate: Option<u64>,
    pub consumer_byte_rate: Option<u64>,
    /// True if the limits of tenants only report the clients that they would throttle.
    pub shadow: bool,
}

/// A batch of changes, applied atomically.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Changes)]
pub struct ChangeRequest {
    pub changes: Vec<Quota>,
    /// The values expire after this many seconds, which restores the values that they overrode.
    pub for_seconds: Option<f64>,
    pub dry_run: bool,
    /// The author's name, recorded in the history with the caller's address.
    pub by: Option<String>,
    /// Recorded in the history. At most 200 characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// If true, `user` and `client_id` are exact names, and do not use config file syntax.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub literal: bool,
}

/// What a batch of changes does not achieve, or may not have been meant to.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct EffectsResponse {
    pub warnings: Vec<Warning>,
    /// The number of warnings that are not listed.
    pub more_warnings: usize,
    /// For each entity that gets a rate, a sentence on which clients share a budget.
    pub sharing: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Warning {
    /// `suspended`, `unseen`, `unknown`, `blocked`, `exempt`, `overridden`, `tenant`, `capacity`, `shadow`, `throttled`,
    /// `lower`, `hidden` or `fallback`.
    pub kind: String,
    pub text: String,
}

/// Names are literal. `user` defaults to `ANONYMOUS` and `client_id` to empty.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Client)]
pub struct ForgiveRequest {
    pub user: Option<String>,
    pub client_id: Option<String>,
    pub ip: Option<String>,
    pub topic: Option<String>,
    /// The author's name, recorded in the history with the caller's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// Recorded in the history. At most 200 characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// Identifies a client by literal names, not patterns. `user` defaults to `ANONYMOUS` and `client_id` to empty.
#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub struct ClientSelector {
    pub user: Option<String>,
    pub client_id: Option<String>,
    pub ip: Option<String>,
    pub topic: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Explained)]
pub struct ExplainResponse {
    pub rules: Vec<RuleExplanation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// The values of the client's tenant, with those that are overridden.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tenant_quotas: Vec<RuleEntry>,
    /// A text description of the client's tenant and its share.
    pub tenancy: Vec<String>,
    /// A text description of the disk guard's limit on the topic, which applies in addition to `rules`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_limit: Option<String>,
    /// For each overloaded broker, a text description of how it affects the client.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overloads: Vec<String>,
}

/// The rules for one key that match a client: the effective rule, and the rules that it overrides.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Explanation)]
pub struct RuleExplanation {
    pub winner: RuleEntry,
    pub shared_by: String,
    pub losers: Vec<RuleEntry>,
}

impl Quota {
    pub fn to_entity(&self) -> Result<Entity, ValidationError> {
        let names = [&self.user, &self.client_id, &self.ip, &self.topic].map(Option::as_deref);
        Ok(Entity { tenant: self.tenant.as_deref().map(Into::into), ..Entity::from_config_strings(names)? })
    }
}

impl From<Change> for Quota {
    fn from(Change { entity, key, value, scope, window, .. }: Change) -> Self {
        let [user, client_id, ip, topic] = entity.get_names().map(|(_, name)| name.to_config_string());
        let scope = scope.map(|scope| scope.name().into());
        let window_seconds = window.as_ref().map(Duration::as_secs_f64);
        let (tenant, key) = (entity.tenant.as_deref().map(Into::into), key.name().into());
        Self { user, client_id, ip, topic, tenant, scope, window_seconds, key, value, value_text: None }
    }
}

impl TryFrom<&Quota> for Change {
    type Error = ValidationError;

    fn try_from(quota: &Quota) -> Result<Self, ValidationError> {
        let (entity, window) = (quota.to_entity()?, quota.window_seconds.map(parse_window_seconds).transpose()?);
        let scope: Option<Scope> = quota.scope.as_deref().map(str::parse).transpose()?;
        Ok(Self { scope, window, ..Self::new(entity, quota.key.parse()?, quota.value) })
    }
}

impl TryFrom<&RuleEntry> for Change {
    type Error = ValidationError;

    fn try_from(entry: &RuleEntry) -> Result<Self, ValidationError> {
        Ok(Self { mode: if entry.shadow { Mode::Shadow } else { Mode::Enforce }, ..Self::try_from(&entry.quota)? })
    }
}

impl RuleEntry {
    pub(crate) fn from_sourced_rules(
        rules: impl IntoIterator<Item = SourcedRule>,
        store: &RuleStore,
    ) -> impl Iterator<Item = Self> {
        rules.into_iter().map(|sourced| Self {
            local: store.is_local(&sourced),
            ..Self::new(sourced.rule.into(), sourced.source, sourced.is_in_force, store.file_name())
        })
    }

    pub(crate) fn from_tenant_rule(TenantRule { sourced, conflict }: &TenantRule, store: &RuleStore) -> Self {
        let entry =
            Self::new(sourced.rule.clone().into(), sourced.source.clone(), sourced.is_in_force, store.file_name());
        Self { local: store.is_local(sourced), conflict: conflict.as_ref().map(ToString::to_string), ..entry }
    }

    /// Whether the phrase, the author or the reason contains `lowercase_text`, ignoring case.
    pub(crate) fn contains_text(&self, lowercase_text: &str) -> bool {
        let mut texts = [Some(&self.text), self.by.as_ref(), self.reason.as_ref()].into_iter().flatten();
        lowercase_text.is_empty() || texts.any(|text| text.to_lowercase().contains(lowercase_text))
    }

    pub(crate) fn new(change: Change, source: RuleSource, in_force: bool, file_name: &str) -> Self {
        let (source, author, times, schedule) = match source {
            RuleSource::Live { author, changed_at, expires_at } => (
                Self { source: LIVE_SOURCE.into(), ..Self::default() },
                Some(author),
                [Some(changed_at), expires_at],
                None,
            ),
            RuleSource::File { schedule, origin } => {
                (Self::from_origin(&origin, file_name), None, [None; 2], schedule.map(|schedule| schedule.to_string()))
            }
        };
        let [at, expires_at] = times.map(|time| time.map(|time| format!("{time:.0}")));
        let shadow = change.mode == Mode::Shadow;
        Self {
            text: describe_change(&change),
            quota: change.into(),
            by: author.as_ref().map(|author| author.get_author().into()),
            reason: author.as_ref().and_then(|author| author.get_reason()).map(Into::into),
            at,
            expires_at,
            shadow,
            schedule,
            in_force,
            ..source
        }
    }

    /// Returns an entry without `text`. `value` is `None` for a setting that has been removed.
    pub fn from_setting(id: SettingId, value: Option<SettingValue>, origin: &Origin, file_name: &str) -> Self {
        let SettingId([user, client_id, ip, topic], tenant, key, shadow, schedule) = id;
        let (value, scope, window_seconds) =
            value.map_or_default(|SettingValue(value, scope, window)| (Some(value), scope, window));
        let quota = Quota { user, client_id, ip, topic, tenant, scope, window_seconds, key, value, value_text: None };
        Self { quota, shadow, schedule, in_force: true, ..Self::from_origin(origin, file_name) }
    }

    fn from_origin(origin: &Origin, main_file_name: &str) -> Self {
        let entry = origin.included_file.is_some().then(|| origin.format_entry());
        Self { source: origin.get_file_name(main_file_name).into(), entry, ..Self::default() }
    }
}

/// Names are quoted and escaped, so that they cannot spoof other output.
pub fn describe_change(change: &Change) -> String {
    match change.to_rule() {
        Some(rule) => rule.to_string(),
        None if change.key == Key::Debt => format!("forgave the debts of {}", change.entity),
        None => format!("removed {} for {}", change.key.name(), change.entity),
    }
}
