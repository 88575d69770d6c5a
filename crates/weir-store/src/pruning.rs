//! Deletes old tombstones from a fleet, without letting a proxy that missed them restore the removed values.
//!
//! The *horizon* is the highest version that may have been pruned. It is stored as a tombstone in a reserved layer, so it
//! is replicated, saved and restored atomically with the other records, by older proxies too. Its `changed_at` is
//! constant and identifies the fleet, because a state directory may be moved to another one.

use std::collections::HashMap;
use std::sync::LazyLock;

use jiff::Timestamp;
use weir_quota::{Change, Entity, Key, Name};

use crate::ChangeRecord;
use crate::record::LayerKey;

const MICROS_PER_DAY: i64 = 86_400_000_000;
/// A proxy that was disconnected for longer learns of a removal from the horizon. An older proxy cannot, and uploads
/// the removed value, which the other proxies then remove again.
const TOMBSTONE_RETENTION_DAYS: i64 = 7;
/// The author of a removal that is inferred from the horizon.
const PRUNING_AUTHOR: &str = "pruning";

/// No rule can use this layer, because a suspension has no entity.
pub(crate) static HORIZON_ENTITY: LazyLock<Entity> =
    LazyLock::new(|| Entity { client_id: Name::Exact("weir-prune-horizon".into()), ..Entity::default() });

/// How a proxy's records differ from a full snapshot of the store.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SnapshotDifference {
    /// Local records to write to the store.
    pub missing: Vec<ChangeRecord>,
    /// Local records whose tombstones were pruned.
    pub pruned: Vec<ChangeRecord>,
    /// Records to save and enforce locally: removals of pruned values, and missing records with new versions.
    pub updates: Vec<ChangeRecord>,
}

/// Tombstones below the returned version may be pruned. It changes once a day, because each pruning makes every proxy
/// read all records.
pub(crate) fn compute_prune_cutoff(now: Timestamp) -> i64 {
    (now.as_microsecond() / MICROS_PER_DAY - TOMBSTONE_RETENTION_DAYS) * MICROS_PER_DAY
}

/// Returns the horizon to write with the deletion of `tombstones`.
pub(crate) fn advance_horizon(
    horizon: Option<&ChangeRecord>,
    tombstones: &[ChangeRecord],
    now: Timestamp,
) -> ChangeRecord {
    let mut horizon = horizon.cloned().unwrap_or_else(|| ChangeRecord {
        change: Change::new(HORIZON_ENTITY.clone(), Key::Suspended, None),
        expires_at: None,
        changed_at: now,
        author: PRUNING_AUTHOR.into(),
        // Below the version of any change, and higher than that of a horizon which an emptied store has lost unused.
        version: now.as_second(),
        context: None,
    });
    horizon.version = tombstones.iter().map(|record| record.version).fold(horizon.version + 1, i64::max);
    horizon
}

pub(crate) fn find_horizon(records: &[ChangeRecord]) -> Option<&ChangeRecord> {
    records.iter().find(|record| record.is_prune_horizon())
}

/// `has_common_record` is true if a record was omitted from `local` and `snapshot` because it is equal in both.
/// `next_version` is higher than every local version.
pub(crate) fn compare_snapshot(
    mut local: Vec<ChangeRecord>,
    snapshot: &[ChangeRecord],
    has_common_record: bool,
    next_version: i64,
) -> SnapshotDifference {
    let mut ranks: HashMap<LayerKey, _> = local.iter().map(|record| (record.to_layer_key(), None)).collect();
    for record in snapshot {
        if let Some(rank) = ranks.get_mut(&record.to_layer_key()) {
            *rank = Some(record.get_rank());
        }
    }
    let get_rank = |record: &ChangeRecord| ranks[&record.to_layer_key()];
    let (local_horizon, horizon) = (find_horizon(&local).cloned(), find_horizon(snapshot));
    let is_member = match local_horizon.as_ref().zip(horizon) {
        Some((local_horizon, horizon)) => local_horizon.changed_at == horizon.changed_at,
        // The proxy was last connected before the horizon was created, if at all. Only a fleet keeps tombstones, but a
        // proxy that is joining may have created some for temporary values and suspensions.
        None => {
            has_common_record
                || local.iter().any(|record| {
                    get_rank(record) == Some(record.get_rank())
                        || (record.change.value.is_none() && !record.is_override())
                })
        }
    };
    let has_advanced = horizon.map(|horizon| horizon.version) > local_horizon.map(|horizon| horizon.version);

    let mut difference = SnapshotDifference::default();
    local.sort_by_key(|record| record.version);
    for (record, new_version) in local.into_iter().zip(next_version..) {
        match (get_rank(&record), horizon) {
            (Some(rank), _) if rank >= record.get_rank() => {}
            // Other proxies would take an old version for a removed value. A recent one must still lose to later changes.
            (None, Some(_)) if !is_member && record.version < next_version - MICROS_PER_DAY => {
                let record = ChangeRecord { version: new_version, ..record };
                difference.updates.push(record.clone());
                difference.missing.push(record);
            }
            // Unless the horizon has advanced since the last synchronization, the store has lost the value.
            (None, Some(horizon))
                if record.version <= horizon.version && (has_advanced || record.change.value.is_none()) =>
            {
                let removal = record.change.value.map(|_| record.to_removal(PRUNING_AUTHOR, record.version));
                difference.updates.extend(removal);
                difference.pruned.push(record);
            }
            _ => difference.missing.push(record),
        }
    }
    difference
}

/// Returns the version up to which a pulled value that has no local record must be one that was removed and pruned.
///
/// That requires a complete local copy. At startup it may lack records that a previous version of weir could not
/// decode, so a full snapshot is checked only if the store has regressed to an earlier horizon.
pub(crate) fn get_stale_version_bound(
    local_horizon: Option<&ChangeRecord>,
    pulled: &[ChangeRecord],
    is_full_snapshot: bool,
) -> Option<i64> {
    let local_horizon = local_horizon?;
    let has_regressed = find_horizon(pulled).is_some_and(|horizon| {
        horizon.changed_at == local_horizon.changed_at && horizon.version < local_horizon.version
    });
    (!is_full_snapshot || has_regressed).then_some(local_horizon.version)
}

/// Returns a tombstone that overrides `stale_record` and no later change.
pub(crate) fn build_stale_removal(stale_record: &ChangeRecord) -> ChangeRecord {
    stale_record.to_removal(PRUNING_AUTHOR, stale_record.version + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 100 * MICROS_PER_DAY;

    fn build_record(client_id: &str, value: Option<f64>, version: i64) -> ChangeRecord {
        let entity = Entity { client_id: Name::Exact(client_id.into()), ..Entity::default() };
        let (change, changed_at) = (Change::new(entity, Key::RequestRate, value), Timestamp::UNIX_EPOCH);
        ChangeRecord { change, expires_at: None, changed_at, author: "alice".into(), version, context: None }
    }

    fn build_horizon(fleet_id: i64, version: i64) -> ChangeRecord {
        ChangeRecord { version, ..advance_horizon(None, &[], Timestamp::from_second(fleet_id).unwrap()) }
    }

    /// Returns the versions of the missing, the pruned and the updated records.
    fn compare_versions(local: &[ChangeRecord], snapshot: &[ChangeRecord]) -> [Vec<i64>; 3] {
        let SnapshotDifference { missing, pruned, updates } = compare_snapshot(local.to_vec(), snapshot, false, NOW);
        [missing, pruned, updates].map(|records| records.iter().map(|record| record.version).collect())
    }

    #[test]
    fn absent_value_is_removed_only_if_own_fleet_has_pruned_since_last_sync() {
        let [old, recent, shared] =
            [("old", 10), ("recent", 90), ("shared", 20)].map(|(name, version)| build_record(name, Some(1.0), version));
        let snapshot = [shared.clone(), build_horizon(1, 50)];
        let compare =
            |extra: &[ChangeRecord]| compare_versions(&[&[old.clone(), recent.clone()], extra].concat(), &snapshot);
        for evidence_of_membership in [build_horizon(1, 5), shared] {
            assert_eq!(compare(&[evidence_of_membership]), [vec![90], vec![10], vec![10]]);
        }
        assert_eq!(compare(&[build_record("removed", None, 30)]), [vec![90], vec![10, 30], vec![10]]);
        assert_eq!(compare(&[build_horizon(1, 50)]), [vec![10, 90], vec![], vec![]], "the store has lost data");
        assert_eq!(compare(&[]), [vec![NOW, NOW + 1], vec![], vec![NOW, NOW + 1]], "a standalone proxy joins");
        assert_eq!(
            compare(&[build_horizon(2, 5)]),
            [vec![NOW + 1, NOW + 2], vec![], vec![NOW + 1, NOW + 2]],
            "another fleet"
        );
    }

    #[test]
    fn emptied_store_is_restored_with_horizon() {
        let local = [build_record("old", Some(1.0), 10), build_horizon(1, 50), build_record("removed", None, 60)];
        assert_eq!(compare_versions(&local, &[]), [vec![10, 50, 60], vec![], vec![]]);
    }

    #[test]
    fn snapshot_of_another_fleet_has_no_stale_values() {
        let get_bound = |pulled: &[ChangeRecord]| get_stale_version_bound(Some(&build_horizon(1, 50)), pulled, true);
        let bounds =
            [(1, 5), (1, 50), (2, 5)].map(|(fleet_id, version)| get_bound(&[build_horizon(fleet_id, version)]));
        assert_eq!((bounds, get_bound(&[])), ([Some(50), None, None], None));
    }
}
