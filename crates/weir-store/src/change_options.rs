//! Validates requested changes to live quotas and converts them to the records to store.

use jiff::{SignedDuration, Timestamp};
use weir_quota::{Change, Entity, Key, Mode, ValidationError};

use crate::layers::LayeredRules;
use crate::{Attribution, ChangeContext, ChangeRecord, RuleSource, SourcedRule};

/// The maximum number of (entity, key) pairs that have a value.
const MAX_RULES: usize = 1_000_000;

/// Applies to every change in one request.
pub struct ChangeOptions {
    pub author: Attribution,
    /// With a TTL, values are temporary. Without one, they are permanent.
    pub ttl: Option<SignedDuration>,
    /// If true, a removal deletes only the temporary value when there is one.
    pub keeps_permanent: bool,
    pub is_dry_run: bool,
}

/// The result for one group of changes, which is accepted or rejected as a whole.
pub type ChangeResult = Result<(), ChangeError>;

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error(transparent)]
    InvalidRule(#[from] ValidationError),
    #[error("{} for {entity} is set in {file_name}; remove it there", .key.name())]
    DefinedInFile { entity: Box<Entity>, key: Key, file_name: String },
    #[error("{entity} has no live {}", .key.name())]
    NoSuchValue { entity: Box<Entity>, key: Key },
    #[error("when the tenants' temporary values expire, {0}; make this change temporary too, or change those values")]
    ConflictAfterExpiry(ValidationError),
    #[error("the expiry time is out of range; use a shorter duration")]
    TtlOutOfRange,
    #[error("weir's limit of {MAX_RULES} rules is reached")]
    TooManyRules,
    #[error(
        "the fleet's limit of {limit} live and recently removed quotas is reached; remove quotas, whose records are \
         pruned after a week, or add this one to the config file"
    )]
    TooManyFleetRecords { limit: u64 },
    #[error("live_changes is false on this proxy; change quotas in the config file")]
    LiveChangesDisabled,
    #[error(
        "weir cannot resolve the principal of some logins, and this rule would cause them to be rejected; set \
         identity.unresolved first"
    )]
    UnresolvedLogins,
}

impl ChangeOptions {
    /// Returns each group's result and the records to store. A group is accepted only if its records pass
    /// `validate`.
    pub(crate) fn plan_changes(
        &self,
        groups: &[Vec<Change>],
        rules: &LayeredRules,
        latest_version: i64,
        validate: impl Fn(&[ChangeRecord]) -> ChangeResult,
        now: Timestamp,
    ) -> (Vec<ChangeResult>, Vec<ChangeRecord>) {
        let mut accepted = Vec::new();
        let first_version = now.as_microsecond().max(latest_version + 1);
        let results = groups.iter().map(|group| {
            if group.iter().any(|change| change.value.is_some())
                && rules.len() + accepted.len() + group.len() > MAX_RULES
            {
                return Err(ChangeError::TooManyRules);
            }
            let expiry =
                self.ttl.map(|ttl| now.checked_add(ttl)).transpose().map_err(|_| ChangeError::TtlOutOfRange)?;
            let mut records = Vec::new();
            for change in group {
                let version = first_version + (accepted.len() + records.len()) as i64;
                let versioned = self.expand_change(change, rules, expiry, now).into_iter().zip(version..);
                let first_index = records.len();
                records.extend(versioned.map(|((change, expires_at), version)| {
                    let author = self.author.clone();
                    add_context(
                        ChangeRecord { change, expires_at, changed_at: now, author, version, context: None },
                        rules,
                    )
                }));
                mark_implied_removal(&mut records[first_index..]);
            }
            validate(&records)?;
            accepted.append(&mut records);
            Ok(())
        });
        (results.collect(), if self.is_dry_run { Vec::new() } else { accepted })
    }

    /// Returns one entry for each layer that `change` modifies. An entry with an expiry targets the temporary layer.
    fn expand_change(
        &self,
        change: &Change,
        rules: &LayeredRules,
        expiry: Option<Timestamp>,
        now: Timestamp,
    ) -> Vec<(Change, Option<Timestamp>)> {
        let rule_key = (change.entity.clone(), change.key);
        let window = change.window.or_else(|| rules.get_live_window(&rule_key, expiry.is_some()));
        let change = &Change { window: change.value.and(window).filter(|window| !window.is_zero()), ..change.clone() };
        let has_temporary = rules.get_temporary_record(&rule_key).is_some();
        let is_suspension = change.key == Key::Suspended;
        let build_removal = |expires_at| (Change { value: None, window: None, ..change.clone() }, expires_at);
        match (change.value, expiry) {
            // When a temporary suspension expires, enforcement must resume, so any permanent suspension is removed.
            (Some(_), Some(_)) if is_suspension && !rules.list_layers(&(Entity::default(), change.key)).is_empty() => {
                vec![build_removal(None), (change.clone(), expiry)]
            }
            (Some(_), Some(_)) => vec![(change.clone(), expiry)],
            (None, _) if has_temporary && self.keeps_permanent && !is_suspension => vec![build_removal(Some(now))],
            _ if has_temporary => vec![build_removal(Some(now)), (change.clone(), None)],
            _ => vec![(change.clone(), None)],
        }
    }
}

/// `records` are those of one change. If it modifies both layers, the history lists both only if each had its own effect.
fn mark_implied_removal(records: &mut [ChangeRecord]) {
    let [removal, other] = records else { return };
    // The second record is a removal only if it is of the permanent layer. It is stored even if that layer has no value,
    // because a proxy that cannot reach the fleet store may have set one.
    let implied = if other.change.value.is_none() { other } else { removal };
    if implied.change.key == Key::Suspended || implied.context.is_none() {
        implied.context.get_or_insert_default().is_implied = true;
    }
}

/// Notes the value that `record` replaces in `rules`, and the scope and window that it inherits.
fn add_context(record: ChangeRecord, rules: &LayeredRules) -> ChangeRecord {
    let (change, rule_key) = (&record.change, record.to_rule_key());
    let is_same_layer = |sourced: &SourcedRule| matches!(sourced.source, RuleSource::Live { expires_at, .. } if expires_at.is_some() == record.expires_at.is_some());
    let is_replaced = |sourced: &SourcedRule| match change.value {
        Some(_) => sourced.is_in_force && sourced.rule.mode == Mode::Enforce,
        None => is_same_layer(sourced),
    };
    let previous = rules.list_layers(&rule_key).into_iter().find(is_replaced).map(|sourced| sourced.rule.value);
    let mut context = ChangeContext { previous, ..ChangeContext::default() };
    if change.value.is_some() && change.key.is_rate() && change.entity.tenant.is_none() {
        let new_layers = rules.preview_records([], std::slice::from_ref(&record)).list_layers(&rule_key);
        if let Some(SourcedRule { rule, .. }) = new_layers.into_iter().find(is_same_layer) {
            context.scope = (change.scope != Some(rule.scope)).then(|| rule.scope.name().into());
            context.window_seconds = rule.window.filter(|_| change.window.is_none()).map(|window| window.as_secs_f64());
        }
    }
    ChangeRecord { context: context.into_nonempty(), ..record }
}

#[cfg(test)]
mod tests {
    use weir_quota::Name;

    use super::*;
    use crate::golden_tests::open_rule_store;

    /// Applies each value, temporarily if its flag is set. Returns the values in the history, oldest first.
    fn record_history(entity: &Entity, key: Key, values: &[(Option<f64>, bool)]) -> Vec<Option<f64>> {
        let dir = tempfile::tempdir().unwrap();
        let store = open_rule_store(dir.path(), None);
        for &(value, is_temporary) in values {
            let ttl = is_temporary.then_some(SignedDuration::from_hours(1));
            let options = ChangeOptions { author: "alice".into(), ttl, keeps_permanent: false, is_dry_run: false };
            let outcome = store.apply_changes(vec![vec![Change::new(entity.clone(), key, value)]], options).unwrap();
            assert!(outcome.results[0].is_ok(), "{:?}", outcome.results);
        }
        store.read_history(100, |record| Some(record.change.value)).unwrap().into_iter().rev().collect()
    }

    #[test]
    fn suspension_and_resumption_have_one_history_entry_each() {
        let values = [
            (Some(1.0), true),
            (None, false),
            (Some(1.0), false),
            (Some(1.0), true),
            (Some(1.0), true),
            (Some(1.0), false),
            (None, false),
        ];
        assert_eq!(record_history(&Entity::default(), Key::Suspended, &values), values.map(|(value, _)| value));
    }

    #[test]
    fn removal_has_one_history_entry_for_each_removed_value() {
        let entity = Entity { client_id: Name::Exact("new".into()), ..Entity::default() };
        let values = [(Some(1.0), true), (None, false), (Some(2.0), false), (Some(3.0), true), (None, false)];
        assert_eq!(
            record_history(&entity, Key::RequestRate, &values),
            [Some(1.0), None, Some(2.0), Some(3.0), None, None]
        );
    }
}
