//! `weir quota export`: formats the permanent quotas as a TOML config file.

use anyhow::Result;
use toml::Value;
use weir_admin::api::{LIVE_SOURCE, RuleEntry, RuleListResponse, TenantMembers};
use weir_quota::{Change, Key, Mode, Scope, TENANT_KEYS};

pub(super) fn format_config(listing: &RuleListResponse) -> Result<String> {
    let mut lines = vec!["[upstream]".to_owned(), format!("bootstrap = {}", Value::from(listing.upstream.clone()))];
    let (mut current_fields, mut live_rule_id) = (Vec::new(), None);
    // Entries are sorted by entity, key and precedence, so a live value precedes the file values that it overrides.
    for entry in listing.quotas.iter().filter(|entry| entry.expires_at.is_none()) {
        let change = Change::try_from(entry)?;
        let rule_id = Some((change.entity.clone(), change.key, change.mode));
        let Some(value) = change.value.filter(|_| change.key != Key::Suspended && rule_id != live_rule_id) else {
            continue;
        };
        live_rule_id = rule_id.filter(|_| entry.source == LIVE_SOURCE);
        let names = change.entity.get_names().map(|(field, name)| (field, name.to_config_string()));
        let attributes = [
            ("scope", entry.quota.scope.clone().filter(|_| change.scope == Some(Scope::Cluster))),
            ("window", change.window.map(|window| format!("{window:?}"))),
            ("mode", entry.shadow.then(|| change.mode.to_string())),
            ("schedule", entry.schedule.clone()),
        ];
        let fields = names
            .into_iter()
            .chain(attributes)
            .filter_map(|(field, text)| Some(format!("{field} = {}", Value::from(text?))));
        let fields: Vec<_> = fields.collect();
        if fields != current_fields {
            lines.push("\n[[quota]]".into());
            lines.extend(fields.clone());
            current_fields = fields;
        }
        lines.push(format_setting(change.key, value));
    }
    lines.extend(format_tenants(listing)?);
    Ok(lines.join("\n"))
}

/// Returns nothing unless a tenant has a live value, because the config file already has the tenants otherwise.
fn format_tenants(RuleListResponse { tenant_quotas, tenants, capacity, .. }: &RuleListResponse) -> Result<Vec<String>> {
    let permanent_entries = tenant_quotas.iter().filter(|entry| entry.expires_at.is_none() && entry.conflict.is_none());
    let mut entries = Vec::from_iter(permanent_entries);
    entries.dedup_by_key(|entry| (&entry.quota.tenant, &entry.quota.key));
    if entries.iter().all(|entry| entry.source != LIVE_SOURCE) {
        return Ok(Vec::new());
    }
    let rates = TENANT_KEYS.into_iter().zip([capacity.producer_byte_rate, capacity.consumer_byte_rate]);
    let mut lines = Vec::from_iter(rates.filter_map(|(key, rate)| Some(format_setting(key, rate? as f64))));
    lines.extend(capacity.shadow.then(|| format!("mode = {}", Value::from(Mode::Shadow.name()))));
    if !lines.is_empty() {
        lines.insert(0, "\n[capacity]".into());
    }
    for TenantMembers { name, users, client_ids } in tenants {
        let (field, members) = if users.is_empty() { ("client_ids", client_ids) } else { ("users", users) };
        lines.push(format!(
            "\n[[tenant]]\nname = {}\n{field} = {}",
            Value::from(name.as_str()),
            Value::from(members.clone())
        ));
        for RuleEntry { quota, .. } in entries.iter().filter(|entry| entry.quota.tenant.as_ref() == Some(name)) {
            lines.push(format_setting(quota.key.parse()?, quota.value.unwrap_or_default()));
        }
    }
    Ok(lines)
}

fn format_setting(key: Key, value: f64) -> String {
    let value = match key {
        _ if key.counts_bytes() => Value::from(key.format_value(value)),
        _ if key.is_flag() => Value::from(value != 0.0),
        _ => Value::from(value),
    };
    format!("{} = {value}", key.name())
}
