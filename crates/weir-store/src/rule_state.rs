//! This proxy's rules, and how records are saved, merged and enforced. It never calls the fleet store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use weir_quota::{Key, Quotas, RuleUpdate, Tenants};

use crate::common_records::CommonRecords;
use crate::fleet::PullResult;
use crate::key_layers::KeyedRule;
use crate::layers::{LayeredRules, RuleKey};
use crate::local_records::LocalRecords;
use crate::pruning::{self, SnapshotDifference};
use crate::record::{EXPIRY_AUTHOR, LayerKey};
use crate::{ChangeRecord, Drift, FileQuotas, Origin, ResolvedTenants, StoreError};

/// Only this many changes of a batch are logged, with the batch size. The history table has all of them.
const MAX_LOGGED_CHANGES: usize = 20;
const SUPERSEDED_AUTHOR: &str = "a later permanent change";

pub(crate) struct RuleState {
    pub records: LocalRecords,
    pub rules: LayeredRules,
    pub file_tenants: Tenants,
    /// In the order of `file_tenants`.
    pub tenant_origins: Vec<Origin>,
    /// `file_tenants` with their live values.
    pub tenants: Arc<ResolvedTenants>,
    pub window: Duration,
    quotas: Arc<Quotas>,
    latest_version: i64,
    /// The fleet store's clock minus the local clock. All proxies in a fleet use the store's clock.
    clock_skew: SignedDuration,
    horizon: Option<ChangeRecord>,
    /// The layers whose local record is newer than the fleet store's.
    unreplicated: BTreeSet<LayerKey>,
    /// Set when a record is created locally. Only a comparison with a full snapshot uploads it.
    needs_full_pull: bool,
}

impl RuleState {
    pub fn from_records(records: LocalRecords, file: &FileQuotas, is_in_fleet: bool) -> Result<Self, StoreError> {
        let (mut rules, mut latest_version, mut horizon) = (LayeredRules::new(Timestamp::now()), 0, None);
        rules.replace_file_rules(file);
        records.database().visit_live_records(|record| {
            latest_version = latest_version.max(record.version);
            if record.is_prune_horizon() {
                horizon.get_or_insert_with(|| record.clone());
            }
            rules.load_record(record);
        })?;
        let tenants = resolve_tenants(&file.tenants, &rules, &ResolvedTenants::default());
        let effective = rules.iter_effective_rules().map(RuleUpdate::Set);
        let quotas = Quotas::from_updates(effective, file.window).with_tenants(tenants.tenants.clone());
        Ok(Self {
            records,
            rules,
            file_tenants: file.tenants.clone(),
            tenant_origins: file.tenant_origins.clone(),
            tenants,
            window: file.window,
            quotas: Arc::new(if is_in_fleet { quotas.with_fleet(Instant::now()) } else { quotas }),
            latest_version,
            clock_skew: SignedDuration::ZERO,
            horizon,
            unreplicated: BTreeSet::new(),
            needs_full_pull: false,
        })
    }

    pub fn quotas(&self) -> &Arc<Quotas> {
        &self.quotas
    }

    pub fn read_clock(&self) -> Timestamp {
        Timestamp::now() + self.clock_skew
    }

    pub fn latest_version(&self) -> i64 {
        self.latest_version
    }

    pub fn horizon(&self) -> Option<&ChangeRecord> {
        self.horizon.as_ref()
    }

    pub fn needs_full_pull(&self) -> bool {
        self.needs_full_pull
    }

    pub fn is_unreplicated(&self, layer: &LayerKey) -> bool {
        self.unreplicated.contains(layer)
    }

    /// Saves and enforces what `pulled` adds. Returns the local records that the fleet store is missing.
    pub fn merge_records(
        &mut self,
        pulled: PullResult,
        common: &CommonRecords,
    ) -> Result<Vec<ChangeRecord>, StoreError> {
        let PullResult { mut changes, is_full_snapshot, time: now, .. } = pulled;
        self.clock_skew = now.duration_since(Timestamp::now());
        if changes.is_empty() && !is_full_snapshot {
            return Ok(Vec::new());
        }
        let SnapshotDifference { missing, pruned, updates } = if is_full_snapshot {
            let next_version = now.as_microsecond().max(self.latest_version + 1);
            let local = self.records.read_records(|record| !common.contains_layer(record))?;
            pruning::compare_snapshot(local, &changes, !common.is_empty(), next_version)
        } else {
            SnapshotDifference::default()
        };
        let stale_version_bound = pruning::get_stale_version_bound(self.horizon(), &changes, is_full_snapshot);
        let mut corrections = Vec::new();
        let mut local_ranks = self.records.read_ranks(&changes)?.into_iter();
        changes.retain_mut(|record| {
            let local_rank = local_ranks.next().flatten();
            if record.change.value.is_some() && record.expires_at.is_some_and(|expiry| expiry <= now) {
                *record = record.to_removal(EXPIRY_AUTHOR, record.version);
            }
            let is_stale =
                record.change.value.is_some() && local_rank.is_none() && Some(record.version) <= stale_version_bound;
            corrections.extend(is_stale.then(|| pruning::build_stale_removal(record)));
            !is_stale && local_rank < Some(record.get_rank())
        });
        drop(local_ranks);
        changes.splice(..0, updates);
        let may_have_temporary = |record: &&ChangeRecord| {
            record.expires_at.is_some() || self.rules.get_temporary_record(&record.to_rule_key()).is_some()
        };
        let updated_keys: BTreeSet<_> =
            changes.iter().filter(may_have_temporary).map(ChangeRecord::to_rule_key).collect();
        self.save_and_enforce_records(changes);
        if is_full_snapshot {
            (self.unreplicated, self.needs_full_pull) =
                (missing.iter().map(ChangeRecord::to_layer_key).collect(), false);
        }

        corrections.extend(self.build_superseded_removals(&updated_keys)?);
        self.apply_unreplicated_records(corrections);
        if !pruned.is_empty()
            && let Err(error) = self.records.delete_records(&pruned)
        {
            tracing::debug!(%error, "cannot delete pruned records");
        }
        Ok(missing)
    }

    /// A permanent change removes the temporary value. If the two were made during a partition, it has not yet done so.
    fn build_superseded_removals(&self, rule_keys: &BTreeSet<RuleKey>) -> Result<Vec<ChangeRecord>, StoreError> {
        let temporaries: Vec<_> =
            rule_keys.iter().filter_map(|rule_key| self.rules.get_temporary_record(rule_key)).collect();
        let permanent_layers: Vec<_> =
            temporaries.iter().map(|record| ChangeRecord { expires_at: None, ..record.clone() }).collect();
        let pairs = temporaries.into_iter().zip(self.records.read_ranks(&permanent_layers)?);
        let removals = pairs.filter_map(|(temporary, permanent_rank)| {
            let (version, _) = permanent_rank.filter(|(version, _)| *version > temporary.version)?;
            Some(temporary.to_removal(SUPERSEDED_AUTHOR, version))
        });
        Ok(removals.collect())
    }

    /// Records that the fleet store has accepted what [`Self::merge_records`] returned.
    pub fn confirm_upload(&mut self) {
        if !self.needs_full_pull {
            self.unreplicated.clear();
        }
    }

    /// Saves and enforces `records`, which the next synchronization uploads.
    pub fn apply_unreplicated_records(&mut self, records: Vec<ChangeRecord>) {
        let layers: Vec<_> = records.iter().map(ChangeRecord::to_layer_key).collect();
        self.needs_full_pull |= !records.is_empty();
        self.save_and_enforce_records(records);
        self.unreplicated.extend(layers);
    }

    /// Removes expired values, activates and deactivates scheduled rules, and retries a failed write.
    pub fn apply_time_changes(&mut self) {
        let now = self.read_clock();
        // Each proxy expires values locally. The lower version lets the fleet store's record override this removal,
        // in case the local clock was wrong.
        let removals = self
            .rules
            .iter_expired(now)
            .map(|record| ChangeRecord { changed_at: now, ..record.to_removal(EXPIRY_AUTHOR, record.version - 1) });
        self.save_and_enforce_records(removals.collect());
        _ = self.records.write_records(&[]);
        let changes = self.rules.advance_schedules(now);
        if !changes.is_empty() {
            tracing::info!(rules = changes.len(), "scheduled quotas changed");
            self.quotas.apply_updates(changes, Instant::now());
        }
    }

    /// Enforces `records` even if the write fails.
    pub fn save_and_enforce_records(&mut self, records: Vec<ChangeRecord>) {
        if !records.is_empty()
            && let Err(error) = self.records.write_or_retain_records(&records)
        {
            tracing::error!(%error, "quota change is in effect but was not written to quotas.db");
        }
        self.enforce_records(records);
    }

    pub fn enforce_records(&mut self, mut records: Vec<ChangeRecord>) {
        self.horizon = records.extract_if(.., |record| record.is_prune_horizon()).last().or(self.horizon.take());
        for ChangeRecord { change, author, expires_at, .. } in records.iter().take(MAX_LOGGED_CHANGES) {
            tracing::info!(
                entity = change.entity.to_string(),
                key = change.key.name(),
                value = change.value.map_or("removed".into(), |value| change.key.format_value(value)),
                by = author.get_author(),
                reason = author.get_reason(),
                until = expires_at.map(|expiry| expiry.to_string()),
                of = records.len(),
                "quota changed"
            );
        }
        let Some(version) = records.iter().map(|record| record.version).max() else { return };
        self.latest_version = self.latest_version.max(version);
        records.iter().for_each(|record| _ = self.unreplicated.remove(&record.to_layer_key()));
        let effective: Vec<_> = drain_and_shrink(records).flat_map(|record| self.rules.apply_record(record)).collect();
        if effective.iter().any(|update| update.rule().entity.tenant.is_some()) {
            self.enforce_with_tenants(effective);
        } else {
            self.quotas.apply_updates(effective.into_iter().filter(is_rule_change), Instant::now());
        }
    }

    pub fn replace_file_rules(&mut self, file: &FileQuotas) {
        (self.file_tenants, self.window) = (file.tenants.clone(), file.window);
        self.tenant_origins.clone_from(&file.tenant_origins);
        let changes = self.rules.replace_file_rules(file);
        self.enforce_with_tenants(changes);
    }

    /// Returns the number of drifts, and the first `limit`. A tenant's live value that is not applied hides nothing.
    pub fn list_drifts(&self, is_temporary: bool, limit: usize) -> (usize, Vec<Drift>) {
        let keys = self.rules.drifted_keys(is_temporary);
        let conflicts = self.tenants.rules.iter().filter(|rule| rule.conflict.is_some()).map(|rule| &rule.sourced);
        let unapplied_keys: BTreeSet<_> = conflicts
            .filter(|sourced| sourced.is_temporary() == is_temporary)
            .map(|sourced| KeyedRule(sourced.rule.clone().into()))
            .filter(|key| keys.contains(key))
            .collect();
        let drifts = keys.difference(&unapplied_keys).filter_map(|key| self.rules.find_drift(key, is_temporary));
        (keys.len() - unapplied_keys.len(), drifts.take(limit).collect())
    }

    fn enforce_with_tenants(&mut self, mut changes: Vec<RuleUpdate>) {
        changes.retain(is_rule_change);
        self.tenants = resolve_tenants(&self.file_tenants, &self.rules, &self.tenants);
        self.quotas.reload_config(changes, self.window, self.tenants.tenants.clone(), Instant::now());
    }
}

/// False for a tenant's value and for a forgiveness.
fn is_rule_change(update: &RuleUpdate) -> bool {
    update.rule().entity.tenant.is_none() && update.rule().key != Key::Debt
}

/// Like `into_iter`, but frees the buffer in steps, while the caller allocates the rules.
fn drain_and_shrink(mut records: Vec<ChangeRecord>) -> impl Iterator<Item = ChangeRecord> {
    records.reverse();
    std::iter::from_fn(move || {
        if records.len() < records.capacity() / 8 * 7 {
            records.shrink_to_fit();
        }
        records.pop()
    })
}

/// Logs the conflicts that `earlier` does not have.
fn resolve_tenants(file: &Tenants, rules: &LayeredRules, earlier: &ResolvedTenants) -> Arc<ResolvedTenants> {
    let tenants = ResolvedTenants::new(file, rules.list_tenant_rules());
    for (rule, cause) in tenants.iter_new_conflicts(earlier).take(MAX_LOGGED_CHANGES) {
        tracing::warn!(rule = rule.to_string(), cause = cause.to_string(), "a tenant's live value is not applied");
    }
    tenants.into()
}
