//! Finds the changes of a reload that a truncated file would also cause.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use weir_quota::{Key, TENANT_KEYS, Tenants};

use crate::key_layers::compare_keys;
use crate::{FileQuotas, FileRule, Origin};

/// A number that has lost its unit or its last three digits is at least this many times smaller.
const MIN_REDUCTION_FACTOR: f64 = 1000.0;

/// The limits that a reload would lower by [`MIN_REDUCTION_FACTOR`], a capacity that it would remove, and the files that
/// would lose most of their rules or tenants.
#[derive(Debug, Clone, PartialEq)]
pub struct Reduction {
    /// Describes the first of them.
    pub description: String,
    /// Covers all of them, and no other change.
    pub digest: u64,
}

/// `old_rules` are sorted by entity and key, and include the values of tenants. A rule or tenant that moves to
/// another file is not removed.
pub(crate) fn find_reduction(
    old_rules: &[FileRule],
    old_tenants: &Tenants,
    old_tenant_origins: &[Origin],
    new_file: &FileQuotas,
    main_file_name: &str,
) -> Option<Reduction> {
    let (mut first_description, mut hasher) = (None, DefaultHasher::new());
    let mut add_finding = |description: String| {
        description.hash(&mut hasher);
        first_description.get_or_insert(description);
    };
    let is_reduced = |key: Key, old: f64, new: f64| !key.is_flag() && old >= new * MIN_REDUCTION_FACTOR;

    let mut is_retained = vec![false; old_rules.len()];
    let tenant_rules = Vec::from_iter(new_file.iter_tenant_rules());
    for FileRule { rule, schedule, origin } in new_file.rules.iter().chain(&tenant_rules) {
        let start = old_rules.partition_point(|old| compare_keys(&old.rule, rule).is_lt());
        let same_key = (start..).zip(&old_rules[start..]).take_while(|(_, old)| compare_keys(&old.rule, rule).is_eq());
        let mut old_values = Vec::new();
        for (index, old) in same_key {
            is_retained[index] |= old.schedule == *schedule;
            old_values.push(((old.schedule != *schedule, old.rule.mode != rule.mode), old.rule.value));
        }
        // Truncation also removes a `schedule` or `mode` that follows the value, so the closest match is compared.
        if let Some((_, old_value)) = old_values.into_iter().min_by_key(|(mismatch, _)| *mismatch)
            && is_reduced(rule.key, old_value, rule.value)
        {
            let (file_name, old_value) = (origin.get_file_name(main_file_name), rule.key.format_value(old_value));
            add_finding(format!("{file_name} sets the {rule}, which was {old_value}"));
        }
    }
    for (key, (old, new)) in
        TENANT_KEYS.into_iter().zip(old_tenants.capacity.into_iter().zip(new_file.tenants.capacity))
    {
        match [old, new].map(|rate| rate.map(|rate| rate as f64)) {
            [Some(_), None] => add_finding(format!("capacity.{} is removed from {main_file_name}", key.name())),
            [Some(old), Some(new)] if is_reduced(key, old, new) => {
                let [old, new] = [old, new].map(|rate| key.format_value(rate));
                add_finding(format!("{main_file_name} sets capacity.{} to {new}, which was {old}", key.name()));
            }
            _ => {}
        }
    }

    let new_tenant_names: HashSet<_> = new_file.tenants.list.iter().map(|tenant| &tenant.name).collect();
    let rule_entries = old_rules.iter().zip(is_retained).map(|(old, is_retained)| ("rules", &old.origin, is_retained));
    let tenant_entries = old_tenants
        .list
        .iter()
        .zip(old_tenant_origins)
        .map(|(old, origin)| ("tenants", origin, new_tenant_names.contains(&old.name)));
    let mut counts = BTreeMap::<_, (usize, usize)>::new();
    for (kind, origin, is_retained) in rule_entries.chain(tenant_entries) {
        let (removed_count, total_count) = counts.entry((origin.get_file_name(main_file_name), kind)).or_default();
        (*removed_count, *total_count) = (*removed_count + usize::from(!is_retained), *total_count + 1);
    }
    for ((file_name, kind), (removed_count, total_count)) in counts {
        if 2 * removed_count > total_count {
            add_finding(format!("{removed_count} of the {total_count} {kind} in {file_name} are removed"));
        }
    }
    first_description.map(|description| Reduction { description, digest: hasher.finish() })
}

#[cfg(test)]
mod tests {
    use weir_quota::{Change, Entity, Mode, Name, Rule, Tenant};

    use super::*;

    fn build_rule(file_name: &str, client_id: &str, value: f64) -> FileRule {
        let entity = Entity { client_id: Name::Exact(client_id.into()), ..Entity::default() };
        let origin = Origin { included_file: Some(file_name.to_owned().into()), ..Origin::default() };
        FileRule { origin, ..FileRule::new(Change::new(entity, Key::RequestRate, Some(value)).to_rule().unwrap()) }
    }

    /// The previous rules are `a` to `d` in `x.toml`, and `e` in `y.toml`.
    fn compare_with(rules: Vec<FileRule>, capacity: u64) -> Option<Reduction> {
        let old_rules = ["a", "b", "c", "d"].map(|name| build_rule("x.toml", name, 5000.0));
        let old_rules = [&old_rules[..], &[build_rule("y.toml", "e", 5000.0)]].concat();
        let new_file = FileQuotas { rules, tenants: build_tenants("", Some(capacity)), ..FileQuotas::default() };
        find_reduction(&old_rules, &build_tenants("", Some(1_000_000)), &[], &new_file, "weir.toml")
    }

    fn build_tenants(names: &str, capacity: Option<u64>) -> Tenants {
        let build_tenant = |name: &str| Tenant {
            name: name.into(),
            members: Vec::new(),
            guarantee: [None; 2],
            ceiling: [None; 2],
            weight: None,
        };
        Tenants {
            capacity: [capacity, None],
            list: names.split_whitespace().map(build_tenant).collect(),
            ..Tenants::default()
        }
    }

    fn build_rules(names: &str, value: f64) -> Vec<FileRule> {
        names.split_whitespace().map(|name| build_rule("x.toml", name, value)).collect()
    }

    #[test]
    fn reduction_starts_at_thresholds() {
        for (names, value, capacity, expected) in [
            ("a b c d e", 5.1, 1001, None),
            ("a b e", 5000.0, 1_000_000, None),
            ("a e f g h", 5000.0, 1_000_000, Some("3 of the 4 rules in x.toml are removed")),
            ("a b c d", 5000.0, 1_000_000, Some("1 of the 1 rules in y.toml are removed")),
            ("a b e", 5.0, 1_000_000, Some("x.toml sets the request_rate of 5 for client_id \"a\", which was 5000")),
            ("a b e", 5000.0, 1000, Some("weir.toml sets capacity.producer_byte_rate to 1 kB/s, which was 1 MB/s")),
        ] {
            let description = compare_with(build_rules(names, value), capacity).map(|found| found.description);
            assert_eq!(description.as_deref(), expected, "{names}");
        }
    }

    #[test]
    fn removal_of_tenants_without_values_or_of_capacity_is_a_reduction() {
        let origins = ["x.toml", "x.toml", "y.toml"].map(|file_name| build_rule(file_name, "a", 1.0).origin);
        for (names, capacity, expected) in [
            ("c a", Some(9), None),
            ("a b", Some(9), Some("1 of the 1 tenants in y.toml are removed")),
            ("c", Some(9), Some("2 of the 2 tenants in x.toml are removed")),
            ("a b c", None, Some("capacity.producer_byte_rate is removed from weir.toml")),
        ] {
            let new_file = FileQuotas { tenants: build_tenants(names, capacity), ..FileQuotas::default() };
            let reduction = find_reduction(&[], &build_tenants("a b c", Some(9)), &origins, &new_file, "weir.toml");
            assert_eq!(reduction.map(|found| found.description).as_deref(), expected, "{names}");
        }
    }

    #[test]
    fn mode_change_is_not_a_removal() {
        let to_shadow = |old: FileRule| FileRule::new(Rule { mode: Mode::Shadow, ..Rule::clone(&old.rule) });
        let rules = build_rules("a b c d e", 5000.0).into_iter().map(to_shadow).collect();
        assert_eq!(compare_with(rules, 1_000_000), None);
    }

    #[test]
    fn digest_covers_only_reductions() {
        let compute_digest = |names| compare_with(build_rules(names, 5.0), 1_000_000).unwrap().digest;
        assert_eq!(compute_digest("a b e"), compute_digest("a b e z"));
        assert_ne!(compute_digest("a b e"), compute_digest("a b c e"));
    }
}
