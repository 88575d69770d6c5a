//! Checks requested changes against the current rules, the config file and the fleet's limit on records.

use weir_quota::{Change, Key, Rule};

use crate::layers::LayeredRules;
use crate::rule_state::RuleState;
use crate::{ChangeError, ChangeOptions, ChangeRecord, ChangeResult, live_tenants, pruning};

/// Counts the tombstones that have not been pruned too.
pub(crate) const MAX_FLEET_RECORDS: u64 = 2_000_000;

/// An additional check that each new live rule must pass.
pub type RuleValidator = Box<dyn Fn(&Rule) -> ChangeResult + Send + Sync>;

pub(crate) struct ChangePlanner {
    file_name: String,
    validator: RuleValidator,
}

impl ChangePlanner {
    pub fn new(file_name: String, validator: RuleValidator) -> Self {
        Self { file_name, validator }
    }

    pub fn file_name(&self) -> &str {
        &self.file_name
    }

    /// Returns each group's result, and the records of the groups that are valid in `state`.
    pub fn plan_changes(
        &self,
        state: &RuleState,
        fleet_record_count: u64,
        groups: &[Vec<Change>],
        options: &ChangeOptions,
    ) -> (Vec<ChangeResult>, Vec<ChangeRecord>) {
        let rules = &state.rules;
        let validate = |records: &[ChangeRecord]| {
            records.iter().try_for_each(|record| self.validate_change(&record.change, rules, fleet_record_count))?;
            if records.iter().all(|record| record.change.entity.tenant.is_none()) {
                return Ok(());
            }
            let preview = rules.preview_records(rules.iter_tenant_keys(), records);
            live_tenants::validate_layers(&state.file_tenants, rules.list_tenant_rules(), preview.list_tenant_rules())
        };
        options.plan_changes(groups, rules, state.latest_version(), validate, state.read_clock())
    }

    fn validate_change(&self, change: &Change, rules: &LayeredRules, fleet_record_count: u64) -> ChangeResult {
        let (key, rule_key) = (change.key, (change.entity.clone(), change.key));
        if fleet_record_count >= MAX_FLEET_RECORDS && key != Key::Suspended && rules.list_layers(&rule_key).is_empty() {
            return Err(ChangeError::TooManyFleetRecords { limit: MAX_FLEET_RECORDS });
        }
        match change.to_rule() {
            Some(rule) => {
                rule.validate_fields()?;
                (self.validator)(&rule)
            }
            // A suspension has no entity. The prune horizon is stored in such a layer.
            None if key == Key::Suspended && change.entity == *pruning::HORIZON_ENTITY => {
                Ok(Change { value: Some(1.0), ..change.clone() }
                    .to_rule()
                    .map_or(Ok(()), |rule| rule.validate_fields())?)
            }
            None if change.entity.tenant.is_some() && rules.list_layers(&rule_key).is_empty() => {
                Err(ChangeError::NoSuchValue { entity: rule_key.0.into(), key })
            }
            None => rules.find_file_only_origin(&rule_key).map_or(Ok(()), |origin| {
                let file_name = origin.get_file_name(&self.file_name).into();
                Err(ChangeError::DefinedInFile { entity: rule_key.0.into(), key, file_name })
            }),
        }
    }
}
