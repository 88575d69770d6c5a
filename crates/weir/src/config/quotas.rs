//! Converts the config file's `[[quota]]` entries to rules.

use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
use indexmap::IndexSet;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Deserializer, de};
use weir_quota::{Entity, Key, Mode, Name, Rule, Scope};
use weir_store::{FileRule, Origin, Schedule};

use super::list::EntryCollector;
use super::text::{Text, deserialize_present};
use super::value_schema::{ValueSchema, build_quota_value_schema};
use super::values::Window;

#[derive(Default)]
pub(super) struct QuotaList {
    rules: IndexSet<ListedRule>,
    /// The number of entries of the file that is being parsed.
    entry_count: u32,
}

/// Two are equal if they are duplicates, whatever their values.
struct ListedRule {
    file_rule: FileRule,
    has_explicit_mode: bool,
}

impl ListedRule {
    fn get_id(&self) -> (&Entity, Key, Option<Mode>, Option<String>) {
        let FileRule { rule, schedule, .. } = &self.file_rule;
        let mode = self.has_explicit_mode.then_some(rule.mode);
        (&rule.entity, rule.key, mode, schedule.as_ref().map(ToString::to_string))
    }
}

impl PartialEq for ListedRule {
    fn eq(&self, other: &Self) -> bool {
        self.get_id() == other.get_id()
    }
}

impl Eq for ListedRule {}

impl Hash for ListedRule {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.get_id().hash(hasher);
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct QuotaEntry {
    /// A principal, a pattern with *, or <default> for one budget per user.
    #[serde(deserialize_with = "deserialize_user")]
    #[schemars(with = "Text<Name>")]
    user: Name,
    #[serde(deserialize_with = "deserialize_name")]
    #[schemars(with = "Text<Name>")]
    client_id: Name,
    #[serde(deserialize_with = "deserialize_name")]
    #[schemars(with = "Text<Name>")]
    ip: Name,
    #[serde(deserialize_with = "deserialize_name")]
    #[schemars(with = "Text<Name>")]
    topic: Name,
    #[serde(deserialize_with = "deserialize_present")]
    #[schemars(extend("enum" = Scope::ALL.map(Scope::name)))]
    scope: Option<Text<Scope>>,
    #[serde(deserialize_with = "deserialize_present")]
    #[schemars(extend("enum" = Mode::ALL.map(Mode::name)))]
    mode: Option<Text<Mode>>,
    /// When the rule is active, such as "Mon-Fri 22:00-06:00 Europe/Berlin".
    #[serde(deserialize_with = "deserialize_present")]
    schedule: Option<Text<Schedule>>,
    /// Burst window of this entry's rates, such as "10s". Defaults to the top-level window.
    #[serde(deserialize_with = "deserialize_present")]
    window: Option<Text<Window>>,
    /// Bytes per second, such as 1048576 or "10MiB/s".
    producer_byte_rate: QuotaValue<{ Key::ProducerByteRate as usize }>,
    consumer_byte_rate: QuotaValue<{ Key::ConsumerByteRate as usize }>,
    request_percentage: QuotaValue<{ Key::RequestPercentage as usize }>,
    request_rate: QuotaValue<{ Key::RequestRate as usize }>,
    /// New producer ids per second.
    producer_id_rate: QuotaValue<{ Key::ProducerIdRate as usize }>,
    /// Metadata requests per second.
    metadata_request_rate: QuotaValue<{ Key::MetadataRequestRate as usize }>,
    /// Offset commit requests per second.
    offset_commit_rate: QuotaValue<{ Key::OffsetCommitRate as usize }>,
    /// Members that join a group, per second.
    group_join_rate: QuotaValue<{ Key::GroupJoinRate as usize }>,
    /// New connections per second.
    connection_creation_rate: QuotaValue<{ Key::ConnectionCreationRate as usize }>,
    max_connections: QuotaValue<{ Key::MaxConnections as usize }>,
    /// If true, refuses the entity's requests and connections. If false, overrides a broader block.
    #[schemars(with = "bool")]
    blocked: QuotaValue<{ Key::Blocked as usize }>,
    /// If true, disables all limits for the entity.
    #[schemars(with = "bool")]
    exempt: QuotaValue<{ Key::Exempt as usize }>,
}

// `None` only if the key is absent. A key with a null value is an error.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(with = "Text<Self>")]
#[serde(from = "Text<Self>")]
struct QuotaValue<const KEY: usize>(Option<(Key, f64)>);

impl<const KEY: usize> FromStr for QuotaValue<KEY> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(Some((Key::ALL[KEY], Key::ALL[KEY].parse_value(text)?))))
    }
}

impl<const KEY: usize> ValueSchema for QuotaValue<KEY> {
    fn build_schema() -> Schema {
        build_quota_value_schema(Key::ALL[KEY])
    }
}

impl<const KEY: usize> From<Text<Self>> for QuotaValue<KEY> {
    fn from(text: Text<Self>) -> Self {
        text.0
    }
}

impl QuotaList {
    /// Adds the rules of the included file `file_name`.
    pub fn append_included(&mut self, included: Self, file_name: &Arc<String>, main_file_name: &str) -> Result<()> {
        for mut listed in included.rules {
            listed.file_rule.origin.included_file = Some(Arc::clone(file_name));
            self.check_duplicate(&listed, main_file_name)?;
            self.rules.insert(listed);
        }
        Ok(())
    }

    /// Returns the rules, with `default_mode` applied to those that have no explicit mode.
    pub fn into_rules(self, default_mode: Mode, main_file_name: &str) -> Result<Vec<FileRule>> {
        let set_mode = |mut file_rule: FileRule, mode| {
            if file_rule.rule.mode != mode {
                Arc::make_mut(&mut file_rule.rule).mode = mode;
            }
            file_rule
        };
        let implicit_rules = self.rules.iter().filter(|listed| !listed.has_explicit_mode);
        for ListedRule { file_rule, .. } in implicit_rules {
            let file_rule = set_mode(file_rule.clone(), default_mode);
            self.check_duplicate(&ListedRule { file_rule, has_explicit_mode: true }, main_file_name)?;
        }
        let apply_mode = |ListedRule { file_rule, has_explicit_mode }| {
            if has_explicit_mode || file_rule.rule.key.is_exemption() {
                file_rule
            } else {
                set_mode(file_rule, default_mode)
            }
        };
        Ok(self.rules.into_iter().map(apply_mode).collect())
    }

    fn check_duplicate(&self, listed: &ListedRule, main_file_name: &str) -> Result<()> {
        let Some(ListedRule { file_rule: other, .. }) = self.rules.get(listed) else { return Ok(()) };
        let error = build_duplicate_error(&other.rule, other.origin.describe_location(main_file_name));
        Err(error.context(listed.file_rule.origin.describe_location(main_file_name)))
    }
}

fn build_duplicate_error(rule: &Rule, other_entry: String) -> Error {
    anyhow!("duplicate rule: {} is already set for {} by {other_entry}; remove one", rule.key.name(), rule.entity)
}

impl EntryCollector for QuotaList {
    type Entry = QuotaEntry;
    const EXPECTED_LIST: &str = "a list of quotas: each under [[quota]] in TOML, or after a dash in YAML";
    const EXPECTED_ENTRY: &str = "a quota, with keys such as client_id and producer_byte_rate";

    fn add_entry(&mut self, entry: QuotaEntry) -> Result<()> {
        let entity =
            Entity { user: entry.user, client_id: entry.client_id, ip: entry.ip, topic: entry.topic, tenant: None }
                .with_canonical_ip();
        let (scope, mode) = (entry.scope.map(|text| text.0), entry.mode.map(|text| text.0));
        let schedule = entry.schedule.map(|text| Arc::new(text.0));
        let values = [
            entry.producer_byte_rate.0,
            entry.consumer_byte_rate.0,
            entry.request_percentage.0,
            entry.request_rate.0,
            entry.producer_id_rate.0,
            entry.metadata_request_rate.0,
            entry.offset_commit_rate.0,
            entry.group_join_rate.0,
            entry.connection_creation_rate.0,
            entry.max_connections.0,
            entry.blocked.0,
            entry.exempt.0,
        ];
        ensure!(
            values.iter().any(Option::is_some),
            "the quota for {entity} needs producer_byte_rate, consumer_byte_rate or another limit"
        );
        let window = entry.window.map(|text| text.0.0);
        ensure!(
            window.is_none() || values.iter().flatten().any(|(key, _)| key.is_rate()),
            "window applies to rates, and the quota for {entity} has none"
        );
        let origin = Origin { index: self.entry_count, ..Origin::default() };
        for (key, value) in values.into_iter().flatten() {
            let (scope, window) = if key.is_rate() {
                (scope.unwrap_or_default().to_effective_scope(key), window)
            } else {
                Default::default()
            };
            let rule = Rule { entity: entity.clone(), key, value, scope, window, mode: Mode::Enforce };
            rule.validate_fields()?;
            ensure!(!key.is_exemption() || mode != Some(Mode::Shadow), "exempt does not support mode = \"shadow\"");
            let rule = Rule { mode: mode.unwrap_or_default(), ..rule };
            let file_rule = FileRule { rule: rule.into(), schedule: schedule.clone(), origin: origin.clone() };
            let (index, is_new) = self.rules.insert_full(ListedRule { file_rule, has_explicit_mode: mode.is_some() });
            let stored = &self.rules[index].file_rule;
            ensure!(is_new, build_duplicate_error(&stored.rule, stored.origin.format_entry()));
        }
        self.entry_count += 1;
        Ok(())
    }
}

fn deserialize_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    Option::<String>::deserialize(deserializer)?.unwrap_or_default().parse().map_err(de::Error::custom)
}

fn deserialize_user<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Name, D::Error> {
    let entity = Entity { user: deserialize_name(deserializer)?, ..Entity::default() };
    entity.validate_names().map(|()| entity.user).map_err(de::Error::custom)
}
