//! Combines the entries that several proxies report for one client, topic or broker.

use std::collections::HashMap;
use std::hash::Hash;

/// Returns one entry per key, in order of first occurrence. `merge` adds its second argument to its first.
pub(crate) fn merge_by_key<'a, T: Clone + 'a, K: Hash + Eq>(
    entries: impl Iterator<Item = &'a T>,
    get_key: impl Fn(&'a T) -> K,
    merge: impl Fn(&mut T, &T),
) -> Vec<T> {
    let (mut merged, mut indices) = (Vec::new(), HashMap::new());
    for entry in entries {
        let index = *indices.entry(get_key(entry)).or_insert(merged.len());
        match merged.get_mut(index) {
            Some(sum) => merge(sum, entry),
            None => merged.push(entry.clone()),
        }
    }
    merged
}

/// Returns the weighted mean of the values that are present.
pub(super) fn compute_weighted_mean(values: [(Option<f32>, f32); 2]) -> Option<f32> {
    match values {
        [(Some(left), left_weight), (Some(right), right_weight)] if left_weight + right_weight > 0.0 => {
            Some((left * left_weight + right * right_weight) / (left_weight + right_weight))
        }
        [(left, _), (right, _)] => left.or(right),
    }
}
