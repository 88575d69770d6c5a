//! A digest of the settings that must be equal across a fleet: quotas, tenants, capacity, mode and window.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use weir_quota::{Entity, Rule, Tenant, Tenants};
use weir_store::{FileQuotas, FileRule};

/// Hashes parsed values, so the file's format, order and units do not affect the result. Proxies of different releases
/// compare digests, so a new setting must be encoded only if it differs from its default.
pub fn compute_config_digest(FileQuotas { rules, tenants, window, .. }: &FileQuotas) -> String {
    let Tenants { capacity, mode, list } = tenants;
    let mut entries: Vec<_> = rules.iter().map(encode_rule).chain(list.iter().map(encode_tenant)).collect();
    if !list.is_empty() || capacity.iter().any(Option::is_some) {
        entries.push(json!(["capacity", capacity, mode.name()]).to_string());
    }
    entries.push(json!(["window", window.as_secs_f64()]).to_string());
    entries.sort_unstable();
    entries.iter().fold(Sha256::new(), Sha256::chain_update).finalize()[..6]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn encode_rule(FileRule { rule, schedule, .. }: &FileRule) -> String {
    let Rule { entity, key, value, scope, window, mode } = &**rule;
    let schedule = schedule.as_ref().map(ToString::to_string);
    let fields = json!(["quota", encode_entity(entity), key.name(), value, scope.name(), mode.name(), schedule]);
    window.map_or_else(|| fields.to_string(), |window| json!([fields, window.as_secs_f64()]).to_string())
}

fn encode_tenant(tenant @ Tenant { name, members, guarantee, ceiling, weight: _ }: &Tenant) -> String {
    let members: Vec<_> = std::collections::BTreeSet::from_iter(members).into_iter().map(encode_entity).collect();
    json!(["tenant", name, members, guarantee, ceiling, tenant.get_weight()]).to_string()
}

fn encode_entity(entity: &Entity) -> Value {
    json!(entity.get_names().map(|(_, name)| name.to_config_string()))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::config::ConfigSource;

    const CONFIG: &str = "window = '1s'
        capacity.producer_byte_rate = '10MiB/s'
        quota = [
            { client_id = 'a', producer_byte_rate = '900KiB/s', request_rate = 5 },
            { user = 'b*', consumer_byte_rate = 1000, schedule = 'Sat-Sun UTC' },
        ]
        tenant = [{ name = 'x', users = ['u', 'v'] }, { name = 'y', users = ['w'], weight = 2 }]";

    fn compute_digest(file_name: &str, text: &str) -> String {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(file_name);
        std::fs::write(&path, text).unwrap();
        let source = ConfigSource { config: Some(path), upstream: vec!["kafka:9092".into()] };
        compute_config_digest(&source.load_config().unwrap().quotas)
    }

    #[test]
    fn digest_is_stable_across_formats_and_releases() {
        let equivalent = "workers: 3
fleet: {url: 'redis://:secret@valkey:6379'}
capacity: {producer_byte_rate: 10485760, mode: enforce}
tenant: [{name: 'y', users: [w], weight: 2.0}, {name: x, users: [v, u], weight: 1}]
quota:
  - {user: 'b*', consumer_byte_rate: 1kB/s, schedule: 'sunday, sat 00:00-24:00 utc'}
  - {client_id: a, request_rate: 5/s, scope: broker}
  - {client_id: a, producer_byte_rate: 921600}";
        assert_eq!([compute_digest("a.toml", CONFIG), compute_digest("b.yaml", equivalent)], ["d127b2bc390e"; 2]);
    }

    #[test]
    fn digest_covers_every_shared_setting() {
        let mut digests = HashSet::from([compute_digest("weir.toml", CONFIG)]);
        for (original, replacement) in [
            ("900KiB", "9000KiB"),
            ("'1s'", "'2s'"),
            ("'1s'", "'1s'\nmode = 'shadow'"),
            ("'10MiB/s'", "'11MiB/s'"),
            ("'10MiB/s'", "'10MiB/s'\ncapacity.mode = 'shadow'"),
            ("client_id = 'a'", "user = 'a'"),
            ("client_id = 'a'", "client_id = 'a', scope = 'cluster'"),
            ("client_id = 'a'", "client_id = 'a', mode = 'shadow'"),
            ("client_id = 'a'", "client_id = 'a', window = '10s'"),
            ("consumer_byte_rate", "producer_byte_rate"),
            ("Sat-Sun", "Fri-Sun"),
            ("'x'", "'z'"),
            ("'u', 'v'", "'u'"),
            ("weight = 2", "weight = 3"),
            ("weight = 2", "weight = 2, producer_guarantee = 1000"),
            ("weight = 2", "weight = 2, producer_byte_rate = 1000"),
        ] {
            assert!(
                digests.insert(compute_digest("weir.toml", &CONFIG.replace(original, replacement))),
                "{replacement}"
            );
        }
    }
}
