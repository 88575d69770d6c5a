//! Holds every rule with its source. It is the only component that changes the effective rules.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use weir_quota::{Change, Entity, Key, Quotas, Rule};

use crate::change_planner::ChangePlanner;
use crate::database::QuotaDatabase;
use crate::local_records::LocalRecords;
use crate::rule_replicator::RuleReplicator;
use crate::rule_state::RuleState;
use crate::{
    Attribution, ChangeError, ChangeOptions, ChangeRecord, ChangeResult, Drift, FileHistory, FileQuotas, FleetStore,
    LocalChange, Reduction, ResolvedTenants, RuleSource, RuleValidator, SourcedRule, StoreError, reduction,
};

/// A search of the history releases the lock after this many rows, so that it does not delay a change.
const HISTORY_BATCH_SIZE: i64 = 1000;

pub struct ChangeOutcome {
    /// One result per group.
    pub results: Vec<ChangeResult>,
    pub local_change: Option<LocalChange>,
}

/// The state that some changes lead to.
pub struct ChangePreview {
    /// The layers of the changed keys, except those of tenants.
    pub rules: Vec<SourcedRule>,
    pub tenants: ResolvedTenants,
}

pub struct RuleStore {
    /// `None` outside a fleet.
    replicator: Option<RuleReplicator>,
    state: Arc<Mutex<RuleState>>,
    planner: Arc<ChangePlanner>,
    file_history: FileHistory,
    quotas: Arc<Quotas>,
}

impl RuleStore {
    pub fn open_in_directory(
        dir: &Path,
        file_name: String,
        file: &FileQuotas,
        fleet: Option<&FleetStore>,
        validator: RuleValidator,
    ) -> Result<Self, StoreError> {
        let database = QuotaDatabase::open_in_directory(dir, fleet.is_some())?;
        let state = RuleState::from_records(LocalRecords::new(database), file, fleet.is_some())?;
        tracing::info!(count = state.rules.count_live_values(), dir = dir.to_str(), "live quotas loaded");
        let quotas = Arc::clone(state.quotas());
        let (state, planner) = (Arc::new(Mutex::new(state)), Arc::new(ChangePlanner::new(file_name, validator)));
        let replicator = fleet.map(|fleet| RuleReplicator::new(fleet, Arc::clone(&state), Arc::clone(&planner)));
        let store = Self { replicator, state, planner, file_history: FileHistory::new(dir), quotas };
        store.apply_time_changes();
        Ok(store)
    }

    pub fn quotas(&self) -> &Arc<Quotas> {
        &self.quotas
    }

    /// The current time. In a fleet, it is the fleet store's time.
    pub fn read_clock(&self) -> Timestamp {
        self.state.lock().read_clock()
    }

    pub fn file_name(&self) -> &str {
        self.planner.file_name()
    }

    /// Stores and then enforces each group whose changes are all valid. Suspensions and temporary values are needed
    /// during an incident, so they are enforced even if the disk or the fleet store fails, and are stored later.
    pub fn apply_changes(&self, groups: Vec<Vec<Change>>, options: ChangeOptions) -> Result<ChangeOutcome, StoreError> {
        let result = match &self.replicator {
            Some(replicator) => replicator.apply_changes(&groups, &options),
            None => self.apply_standalone_changes(&groups, &options),
        };
        match &result {
            Ok(ChangeOutcome { local_change: Some(notice), .. }) => tracing::warn!(%notice, "quota change is local"),
            Ok(_) => {}
            Err(error) => tracing::error!(%error, "quota change failed"),
        }
        result
    }

    /// Adds a forgiveness to the history. The debts are already cleared, so a failure is only logged.
    pub fn record_forgiveness(&self, entity: Entity, author: Attribution) {
        let options = ChangeOptions { author, ttl: None, keeps_permanent: true, is_dry_run: false };
        _ = self.apply_changes(vec![vec![Change::new(entity, Key::Debt, None)]], options);
    }

    /// Changes nothing. In a dry run, returns the state that `changes` would lead to, and otherwise the current state.
    pub fn preview_changes(&self, changes: &[Change], options: ChangeOptions) -> Result<ChangePreview, ChangeError> {
        let (state, mut records) = (self.state.lock(), Vec::new());
        if options.is_dry_run {
            let results;
            (results, records) = self.planner.plan_changes(
                &state,
                0,
                &[changes.into()],
                &ChangeOptions { is_dry_run: false, ..options },
            );
            results.into_iter().collect::<ChangeResult>()?;
        }
        let changed_keys = changes.iter().map(|change| (change.entity.clone(), change.key));
        let rules = state.rules.preview_records(changed_keys.chain(state.rules.iter_tenant_keys()), &records);
        let tenants = ResolvedTenants::new(&state.file_tenants, rules.list_tenant_rules());
        Ok(ChangePreview { rules: rules.list_rules(|_| true), tenants })
    }

    fn apply_standalone_changes(
        &self,
        groups: &[Vec<Change>],
        options: &ChangeOptions,
    ) -> Result<ChangeOutcome, StoreError> {
        let mut state = self.state.lock();
        let (results, accepted) = self.planner.plan_changes(&state, 0, groups, options);
        let local_change = if accepted.is_empty() {
            None
        } else if accepted.iter().all(ChangeRecord::is_override) {
            match state.records.write_or_retain_records(&accepted) {
                Err(StoreError::Sqlite(path, cause)) => Some(LocalChange::Unsaved(path, cause)),
                result => result.map(|()| None)?,
            }
        } else {
            state.records.write_records(&accepted).map(|()| None)?
        };
        state.enforce_records(accepted);
        Ok(ChangeOutcome { results, local_change })
    }

    /// Applies other proxies' changes, and writes back any local records that the fleet store is missing.
    pub fn sync_from_fleet(&self) -> Result<(), StoreError> {
        self.replicator.as_ref().map_or(Ok(()), RuleReplicator::sync_from_fleet)
    }

    /// Deletes old tombstones from the fleet store. Returns false if it should be called again soon.
    pub fn prune_tombstones(&self) -> Result<bool, StoreError> {
        self.replicator.as_ref().map_or(Ok(true), RuleReplicator::prune_tombstones)
    }

    /// Removes expired values, and activates and deactivates scheduled rules.
    pub fn apply_time_changes(&self) {
        self.state.lock().apply_time_changes();
    }

    pub fn replace_file_rules(&self, file: &FileQuotas) {
        self.state.lock().replace_file_rules(file);
    }

    /// Compares `file` with the config file that is loaded.
    pub fn find_reduction(&self, file: &FileQuotas) -> Option<Reduction> {
        let state = self.state.lock();
        let (rules, file_name) = (state.rules.file_rules(), self.planner.file_name());
        reduction::find_reduction(rules, &state.file_tenants, &state.tenant_origins, file, file_name)
    }

    /// Returns the number of temporary or permanent live values that hide a file's value, and the first `limit`.
    pub fn list_drifts(&self, is_temporary: bool, limit: usize) -> (usize, Vec<Drift>) {
        self.state.lock().list_drifts(is_temporary, limit)
    }

    /// Returns the top-level burst window.
    pub fn get_window(&self) -> Duration {
        self.state.lock().window
    }

    pub fn get_tenants(&self) -> Arc<ResolvedTenants> {
        Arc::clone(&self.state.lock().tenants)
    }

    /// Omits the values of tenants.
    pub fn list_rules(&self, filter: impl Fn(&Entity) -> bool) -> Vec<SourcedRule> {
        self.state.lock().rules.list_rules(filter)
    }

    /// Returns the rules with the same entity, key and mode as `rule`, with the effective one first.
    pub fn list_rule_layers(&self, rule: Rule) -> Vec<SourcedRule> {
        let mut layers = self.state.lock().rules.list_layers(&(rule.entity, rule.key));
        layers.retain(|layer| layer.rule.mode == rule.mode);
        layers.sort_by_key(|layer| !layer.is_in_force);
        layers
    }

    /// Whether `sourced` is a live value that the fleet store lacks, or without a fleet, that `quotas.db` lacks.
    pub fn is_local(&self, SourcedRule { rule, source, .. }: &SourcedRule) -> bool {
        let RuleSource::Live { expires_at, .. } = source else { return false };
        let (state, layer) = (self.state.lock(), (rule.entity.clone(), rule.key, expires_at.is_some()));
        if self.replicator.is_some() { state.is_unreplicated(&layer) } else { state.records.is_unsaved(&layer) }
    }

    /// Returns the latest `limit` changes for which `select` returns a value, newest first.
    pub fn read_history<T>(
        &self,
        limit: usize,
        select: impl Fn(ChangeRecord) -> Option<T>,
    ) -> Result<Vec<T>, StoreError> {
        let (mut records, mut last_id) = (Vec::new(), self.state.lock().records.database().read_last_history_id()?);
        while records.len() < limit && last_id > 0 {
            let ids = last_id - HISTORY_BATCH_SIZE + 1..=last_id;
            let batch = self.state.lock().records.database().read_history(ids)?;
            last_id = if batch.is_empty() { 0 } else { last_id - HISTORY_BATCH_SIZE };
            records.extend(batch.into_iter().filter_map(&select).take(limit - records.len()));
        }
        Ok(records)
    }

    pub fn file_history(&self) -> &FileHistory {
        &self.file_history
    }
}

#[cfg(test)]
mod tests {
    use weir_quota::Name;

    use super::*;
    use crate::change_planner::MAX_FLEET_RECORDS;
    use crate::fake_valkey::FakeValkey;
    use crate::golden_tests::{VALKEY_QUOTAS, open_rule_store};
    use crate::pruning;

    #[test]
    fn first_start_leaves_no_temporary_files() {
        let dir = tempfile::tempdir().unwrap();
        let _store = open_rule_store(dir.path(), None);
        let names: Vec<_> = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert!(names.iter().all(|name| !name.as_encoded_bytes().starts_with(b".")), "{names:?}");
    }

    #[test]
    fn full_fleet_store_rejects_only_new_quotas() {
        let dir = tempfile::tempdir().unwrap();
        let store = open_rule_store(dir.path(), None);
        let build_options =
            || ChangeOptions { author: "alice".into(), ttl: None, keeps_permanent: false, is_dry_run: false };
        let build_group = |client_id: &str, value| {
            let entity = Entity { client_id: Name::Exact(client_id.into()), ..Entity::default() };
            vec![Change::new(entity, Key::RequestRate, value)]
        };
        store.apply_changes(vec![build_group("old", Some(5.0))], build_options()).unwrap();
        let groups = [
            build_group("old", Some(6.0)),
            build_group("old", None),
            vec![Change::new(Entity::default(), Key::Suspended, Some(1.0))],
            build_group("new", Some(5.0)),
            build_group("new", None),
        ];
        let (results, _) =
            store.planner.plan_changes(&store.state.lock(), MAX_FLEET_RECORDS, &groups, &build_options());
        assert!(results.iter().map(Result::is_ok).eq([true, true, true, false, false]), "{results:?}");
    }

    #[test]
    fn prune_horizon_cannot_be_changed() {
        let dir = tempfile::tempdir().unwrap();
        let options = ChangeOptions { author: "alice".into(), ttl: None, keeps_permanent: false, is_dry_run: false };
        let groups =
            [None, Some(1.0)].map(|value| vec![Change::new(pruning::HORIZON_ENTITY.clone(), Key::Suspended, value)]);
        let outcome = open_rule_store(dir.path(), None).apply_changes(groups.into(), options).unwrap();
        assert!(outcome.results.iter().all(Result::is_err), "{:?}", outcome.results);
    }

    #[test]
    fn sync_retries_after_local_read_failure() {
        let (dir, valkey) = (tempfile::tempdir().unwrap(), FakeValkey::start(VALKEY_QUOTAS));
        let store = open_rule_store(dir.path(), Some(&valkey.fleet));

        let other_connection = rusqlite::Connection::open(dir.path().join("quotas.db")).unwrap();
        other_connection.execute_batch("ALTER TABLE quota RENAME TO renamed").unwrap();
        let error = store.sync_from_fleet().unwrap_err();
        assert!(error.to_string().contains("no such table"), "{error}");
        other_connection.execute_batch("ALTER TABLE renamed RENAME TO quota").unwrap();
        store.sync_from_fleet().unwrap();
        assert_eq!(store.list_rules(|_| true).len(), 3);
    }
}
