//! Compares the settings of a config file with those that are in force on a proxy. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use weir_admin::api::{LIVE_SOURCE, Quota, RuleEntry, RuleListResponse, TenantMembers, describe_setting};
use weir_quota::{Change, Entity, Mode, Tenant, Tenants};
use weir_store::{FileQuotas, SettingId, visit_settings};

/// One rule, tenant value, tenant member, capacity or window that differs.
#[derive(Serialize)]
pub(super) struct Difference {
    pub kind: DifferenceKind,
    /// The value in the file that is compared.
    pub file: Option<RuleEntry>,
    /// The value in the file that the proxy has loaded.
    pub loaded: Option<RuleEntry>,
    /// The live values for the same entity and key: first the temporary one, then the permanent one.
    pub live: Vec<RuleEntry>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum DifferenceKind {
    Add,
    Change,
    Remove,
    /// A live value hides the file's value.
    Hidden,
    /// A live value for which the file has none. It stays in force.
    Live,
}

/// Returns the differences sorted by entity and key. `file_name` names the main file of `file`.
pub(super) fn find_differences(
    file: &FileQuotas,
    file_name: &str,
    listing: &RuleListResponse,
) -> Result<Vec<Difference>> {
    let loaded_structure = list_settings(&extract_structure(listing, file.window)?, "the loaded config");
    let (mut loaded_entries, mut live_entries) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for entry in listing.quotas.iter().chain(&listing.tenant_quotas).chain(loaded_structure.values()) {
        if entry.source != LIVE_SOURCE {
            loaded_entries.insert(get_setting_id(entry), entry);
        } else if entry.conflict.is_none() {
            live_entries.entry(get_live_id(entry)).or_default().push(entry.clone());
        }
    }
    let find_live_entries = |entry: &RuleEntry| {
        // A live value does not hide a shadow rule, but all values of tenants have one mode.
        let can_be_hidden = !entry.shadow || entry.quota.tenant.is_some();
        live_entries.get(&get_live_id(entry)).filter(|_| can_be_hidden).cloned().unwrap_or_default()
    };

    let (mut differences, mut compared_live_ids) = (BTreeMap::new(), BTreeSet::new());
    for (id, entry) in list_settings(file, file_name) {
        let (loaded, live) = (loaded_entries.remove(&id), find_live_entries(&entry));
        compared_live_ids.extend(live.first().map(get_live_id));
        if let Some(kind) = classify_setting(&entry, loaded, &live) {
            differences.insert(id, Difference { kind, file: Some(entry), loaded: loaded.cloned(), live });
        }
    }
    for (id, loaded) in loaded_entries {
        let live = find_live_entries(loaded);
        if live.iter().all(|entry| entry.expires_at.is_some()) {
            compared_live_ids.extend(live.first().map(get_live_id));
            let loaded = Some(loaded.clone());
            differences.insert(id, Difference { kind: DifferenceKind::Remove, file: None, loaded, live });
        }
    }
    let unmatched_live_entries = live_entries.into_iter().filter(|(id, _)| !compared_live_ids.contains(id));
    let live_differences = unmatched_live_entries.map(|(_, live)| Difference {
        kind: DifferenceKind::Live,
        file: None,
        loaded: None,
        live,
    });
    let mut differences = Vec::from_iter(differences.into_values().chain(live_differences));
    for Difference { file, loaded, .. } in &mut differences {
        for entry in [file, loaded].into_iter().flatten().filter(|entry| entry.text.is_empty()) {
            let text = Change::try_from(&*entry).ok().and_then(|change| change.to_rule()).map(|rule| rule.to_string());
            entry.text = text.or_else(|| describe_setting(entry)).unwrap_or_default();
        }
    }
    Ok(differences)
}

/// Returns `None` if `entry` is in force, and remains so when a temporary value expires.
fn classify_setting(entry: &RuleEntry, loaded: Option<&RuleEntry>, live: &[RuleEntry]) -> Option<DifferenceKind> {
    // A live value usually inherits its scope and window, so it does not hide a change of them.
    let is_loaded = loaded.is_some_and(|loaded| has_same_value(loaded, entry));
    if live.iter().any(|live| live.quota.value != entry.quota.value || (is_loaded && !has_same_value(live, entry))) {
        return Some(DifferenceKind::Hidden);
    }
    match live.iter().find(|live| live.expires_at.is_none()).or(loaded) {
        None => Some(DifferenceKind::Add),
        Some(baseline) => (!has_same_value(baseline, entry)).then_some(DifferenceKind::Change),
    }
}

fn has_same_value(first: &RuleEntry, second: &RuleEntry) -> bool {
    let (first, second) = (&first.quota, &second.quota);
    (first.value, first.window_seconds) == (second.value, second.window_seconds)
        && (first.scope == second.scope || first.tenant.is_some())
}

/// The entries have no `text`, because few of them are printed.
fn list_settings(file: &FileQuotas, file_name: &str) -> BTreeMap<SettingId, RuleEntry> {
    let mut entries = BTreeMap::new();
    let Ok(()) = visit_settings(file, |id, value, origin| {
        entries.insert(id.clone(), RuleEntry::from_setting(id, Some(value), origin, file_name));
        Ok::<_, Infallible>(())
    });
    entries
}

/// Returns the settings that `listing` does not have as entries: the window, the capacity and the tenants' members.
/// An earlier release does not report its window, which is then taken to be `default_window`.
fn extract_structure(listing: &RuleListResponse, default_window: Duration) -> Result<FileQuotas> {
    let RuleListResponse { tenants, capacity, window_seconds, .. } = listing;
    let build_tenant = |TenantMembers { name, users, client_ids }: &TenantMembers| {
        let users = users.iter().map(|user| [Some(user.as_str()), None, None, None]);
        let names = users.chain(client_ids.iter().map(|client_id| [None, Some(client_id.as_str()), None, None]));
        let members = names.map(Entity::from_config_strings).collect::<Result<_, _>>()?;
        anyhow::Ok(Tenant { name: name.clone(), members, guarantee: [None; 2], ceiling: [None; 2], weight: None })
    };
    let tenants = Tenants {
        capacity: [capacity.producer_byte_rate, capacity.consumer_byte_rate],
        mode: if capacity.shadow { Mode::Shadow } else { Mode::Enforce },
        list: tenants.iter().map(build_tenant).collect::<Result<_>>()?,
    };
    let window = window_seconds.map_or(Ok(default_window), Duration::try_from_secs_f64)?;
    Ok(FileQuotas { tenants, window, ..FileQuotas::default() })
}

fn get_setting_id(entry: &RuleEntry) -> SettingId {
    let Quota { user, client_id, ip, topic, tenant, key, .. } = entry.quota.clone();
    SettingId([user, client_id, ip, topic], tenant, key, entry.shadow, entry.schedule.clone())
}

/// A live value applies whatever the schedule.
fn get_live_id(entry: &RuleEntry) -> SettingId {
    let SettingId(names, tenant, key, ..) = get_setting_id(entry);
    SettingId(names, tenant, key, false, None)
}
