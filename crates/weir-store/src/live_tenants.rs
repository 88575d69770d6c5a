//! Combines the config file's tenants with their live values.
//!
//! A change that would make the tenants invalid is refused, but a reload, an expiry or concurrent changes during a store
//! outage can also do so. The file's tenants are always valid, so live values that conflict with them are not applied.

use std::collections::{HashMap, HashSet};

use weir_quota::{Rule, Tenants, ValidationError};

use crate::{ChangeError, ChangeResult, RuleSource, SourcedRule};

/// The effective tenants, and the layers of their values.
#[derive(Debug, Clone, Default)]
pub struct ResolvedTenants {
    pub tenants: Tenants,
    /// Sorted by tenant, key and precedence.
    pub rules: Vec<TenantRule>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TenantRule {
    pub sourced: SourcedRule,
    /// Why a live value is not applied.
    pub conflict: Option<ValidationError>,
}

impl ResolvedTenants {
    /// `layers` are the values of all tenants, sorted like [`Self::rules`].
    pub(crate) fn new(file: &Tenants, layers: Vec<SourcedRule>) -> Self {
        let mut rules: Vec<_> = layers.into_iter().map(|sourced| TenantRule { sourced, conflict: None }).collect();
        let tenants = apply_all_values(file, &mut rules).unwrap_or_else(|_| apply_valid_values(file, &mut rules));
        for layers in rules.chunk_by_mut(|first, second| has_same_key(&first.sourced.rule, &second.sourced.rule)) {
            let winner_index = layers.iter().position(|layer| layer.conflict.is_none());
            for (index, TenantRule { sourced, .. }) in layers.iter_mut().enumerate() {
                (sourced.is_in_force, sourced.rule.mode) = (Some(index) == winner_index, file.mode);
            }
        }
        Self { tenants, rules }
    }

    /// Returns the conflicts that `earlier` does not have.
    pub(crate) fn iter_new_conflicts(&self, earlier: &Self) -> impl Iterator<Item = (&Rule, &ValidationError)> {
        let earlier: Vec<_> = earlier.rules.iter().filter(|rule| rule.conflict.is_some()).collect();
        let is_new = move |rule: &&TenantRule| earlier.iter().all(|other| other.sourced != rule.sourced);
        self.rules.iter().filter(is_new).filter_map(|rule| Some((&rule.sourced.rule, rule.conflict.as_ref()?)))
    }
}

/// Refuses to go from the layers `before` to `after` if that adds a conflict, now or when temporary values expire.
pub(crate) fn validate_layers(file: &Tenants, before: Vec<SourcedRule>, after: Vec<SourcedRule>) -> ChangeResult {
    let find_new_conflict = |layers: [Vec<SourcedRule>; 2]| {
        let [before, after] = layers.map(|layers| ResolvedTenants::new(file, layers));
        after.iter_new_conflicts(&before).next().map(|(_, cause)| cause.clone())
    };
    let permanent_layers =
        [&before, &after].map(|layers| layers.iter().filter(|layer| !layer.is_temporary()).cloned().collect());
    find_new_conflict([before, after]).map_or(Ok(()), Err)?;
    find_new_conflict(permanent_layers).map(ChangeError::ConflictAfterExpiry).map_or(Ok(()), Err)
}

fn apply_all_values(file: &Tenants, rules: &mut [TenantRule]) -> Result<Tenants, ValidationError> {
    let (mut tenants, indexes) = (file.clone(), index_tenants(file));
    for TenantRule { sourced: SourcedRule { rule, .. }, conflict } in rules.iter_mut().rev() {
        match find_tenant_index(&indexes, rule) {
            Ok(index) => tenants.list[index].set_value(rule.key, Some(rule.value)),
            Err(cause) => *conflict = Some(cause),
        }
    }
    tenants.validate_values().map(|()| tenants)
}

/// Applies live values oldest first, so that all proxies select the same ones. One value can make another valid, so
/// the rejected ones are tried again until none is accepted.
fn apply_valid_values(file: &Tenants, rules: &mut [TenantRule]) -> Tenants {
    let (mut tenants, indexes) = (file.clone(), index_tenants(file));
    let get_change_time = |rule: &TenantRule| match rule.sourced.source {
        RuleSource::Live { changed_at, .. } => Some(changed_at.as_millisecond()),
        RuleSource::File { .. } => None,
    };
    let mut pending: Vec<_> = rules.iter_mut().filter(|rule| get_change_time(rule).is_some()).collect();
    pending.sort_by_key(|rule| get_change_time(rule));
    let mut temporary_keys = HashSet::new();
    loop {
        let pending_count = pending.len();
        pending.retain_mut(|TenantRule { sourced, conflict }| {
            let Ok(index) = find_tenant_index(&indexes, &sourced.rule) else { return false };
            let Rule { key, value, .. } = sourced.rule;
            if temporary_keys.contains(&(index, key)) {
                *conflict = None;
                return false;
            }
            let previous = tenants.list[index].get_value(key);
            tenants.list[index].set_value(key, Some(value));
            *conflict = tenants.validate_values().err();
            if conflict.is_some() {
                tenants.list[index].set_value(key, previous);
            } else if sourced.is_temporary() {
                temporary_keys.insert((index, key));
            }
            conflict.is_some()
        });
        if pending.len() == pending_count {
            return tenants;
        }
    }
}

fn index_tenants(file: &Tenants) -> HashMap<&str, usize> {
    file.list.iter().map(|tenant| tenant.name.as_str()).zip(0..).collect()
}

fn find_tenant_index(indexes: &HashMap<&str, usize>, rule: &Rule) -> Result<usize, ValidationError> {
    let name = rule.entity.tenant.as_deref().unwrap_or_default();
    indexes.get(name).copied().ok_or_else(|| ValidationError::new(format!("the config file has no tenant {name:?}")))
}

fn has_same_key(first: &Rule, second: &Rule) -> bool {
    (&first.entity, first.key) == (&second.entity, second.key)
}
