//! Keeps this proxy's live rules equal to the fleet store's, and applies urgent changes locally during an outage.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use weir_quota::{Change, Key};

use crate::change_planner::ChangePlanner;
use crate::common_records::CommonRecords;
use crate::fleet::RuleReplica;
use crate::rule_state::RuleState;
use crate::{
    ChangeOptions, ChangeOutcome, ChangeRecord, ChangeResult, FleetError, FleetStore, LocalChange, StoreError, pruning,
};

/// Attempts at a write that concurrent changes by other proxies abort.
const MAX_WRITE_ATTEMPTS: usize = 20;
/// Bounds the size of one transaction.
const MAX_PRUNED_RECORDS: usize = 50_000;
/// While a change waits for a synchronization, it checks this often whether the store has failed.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct RuleReplicator {
    /// Lock order: `replica`, then `state`. `state` is never held during a call to the fleet store.
    replica: Mutex<RuleReplica>,
    state: Arc<Mutex<RuleState>>,
    planner: Arc<ChangePlanner>,
    /// Why the last synchronization failed, if the fleet store was unavailable.
    outage_cause: Mutex<Option<String>>,
}

impl RuleReplicator {
    pub fn new(fleet: &FleetStore, state: Arc<Mutex<RuleState>>, planner: Arc<ChangePlanner>) -> Self {
        Self { replica: RuleReplica::new(fleet).into(), state, planner, outage_cause: Mutex::default() }
    }

    pub fn apply_changes(&self, groups: &[Vec<Change>], options: &ChangeOptions) -> Result<ChangeOutcome, StoreError> {
        let mut replica = loop {
            let guard = self.replica.try_lock_for(LOCK_POLL_INTERVAL);
            let outage = self.outage_cause.lock().clone().map(FleetError::Unavailable);
            if let Some(Ok(outcome)) = outage.map(|cause| self.apply_unreplicated_changes(groups, options, cause)) {
                return Ok(outcome);
            }
            if let Some(guard) = guard {
                break guard;
            }
        };
        let apply_locally = |cause| self.apply_unreplicated_changes(groups, options, cause);
        match self.replicate_changes(&mut replica, groups, options) {
            Ok(results) => Ok(ChangeOutcome { results, local_change: None }),
            Err(StoreError::Fleet(cause)) => apply_locally(cause).map_err(StoreError::Fleet),
            Err(StoreError::Unconfirmed(cause)) => apply_locally(cause).map_err(StoreError::Unconfirmed),
            Err(error) => Err(error),
        }
    }

    fn replicate_changes(
        &self,
        replica: &mut RuleReplica,
        groups: &[Vec<Change>],
        options: &ChangeOptions,
    ) -> Result<Vec<ChangeResult>, StoreError> {
        for _ in 0..MAX_WRITE_ATTEMPTS {
            self.sync_replica(replica)?;
            let (results, accepted) =
                self.planner.plan_changes(&self.state.lock(), replica.record_count(), groups, options);
            if replica.write_records(&accepted, &[]).map_err(classify_write_error)? {
                self.state.lock().save_and_enforce_records(accepted);
                return Ok(results);
            }
        }
        Err(StoreError::Fleet(FleetError::WriteContention { attempt_count: MAX_WRITE_ATTEMPTS }))
    }

    /// Applies `groups` to this proxy only, or returns `cause` if they require the fleet store.
    fn apply_unreplicated_changes(
        &self,
        groups: &[Vec<Change>],
        options: &ChangeOptions,
        cause: FleetError,
    ) -> Result<ChangeOutcome, FleetError> {
        let mut state = self.state.lock();
        let (results, accepted) = self.planner.plan_changes(&state, 0, groups, options);
        // A denial is not an outage, but a read-only proxy must be able to undo what it accepted during one.
        // Its history must also show the debts that it has forgiven locally.
        let is_undo = |record: &ChangeRecord| {
            record.change.key == Key::Debt
                || (record.change.value.is_none() && state.is_unreplicated(&record.to_layer_key()))
        };
        let is_denied = cause.is_permission_denied()
            && !(accepted.iter().any(is_undo) && accepted.iter().all(|record| record.change.value.is_none()));
        if is_denied || accepted.is_empty() || !accepted.iter().all(ChangeRecord::is_override) {
            return Err(cause);
        }
        state.apply_unreplicated_records(accepted);
        Ok(ChangeOutcome { results, local_change: Some(LocalChange::Unreplicated(cause)) })
    }

    pub fn sync_from_fleet(&self) -> Result<(), StoreError> {
        let mut replica = self.replica.lock();
        let result = self.sync_replica(&mut replica);
        *self.outage_cause.lock() = match &result {
            Err(StoreError::Fleet(cause)) if !cause.is_permission_denied() => Some(cause.to_string()),
            _ => None,
        };
        result
    }

    fn sync_replica(&self, replica: &mut RuleReplica) -> Result<(), StoreError> {
        let needs_full_pull = self.state.lock().needs_full_pull();
        let mut pull_changes = |needs_full_snapshot| {
            let mut common = CommonRecords::default();
            let filter_batch = |batch: &mut _| common.extract_records(batch, &self.state.lock().records);
            let pulled = replica.pull_changes(needs_full_snapshot, filter_batch).map_err(StoreError::Fleet);
            pulled.map(|pulled| (pulled, common))
        };
        let (mut pulled, mut common) = pull_changes(needs_full_pull)?;
        if !pulled.is_full_snapshot && pruning::find_horizon(&pulled.changes).is_some() {
            // Only a full snapshot shows which records were pruned.
            (pulled, common) = pull_changes(true)?;
        }
        let head_score = pulled.head_score;
        let missing = self.state.lock().merge_records(pulled, &common)?;
        replica.commit_pull(head_score);
        if replica.restore_records(&missing).map_err(StoreError::Fleet)? {
            self.state.lock().confirm_upload();
        }
        Ok(())
    }

    pub fn prune_tombstones(&self) -> Result<bool, StoreError> {
        let mut replica = self.replica.lock();
        if replica.record_count() == 0 {
            return Ok(false);
        }
        let (horizon, tombstones) = {
            let state = self.state.lock();
            let now = state.read_clock();
            let tombstones = state.records.read_tombstones(pruning::compute_prune_cutoff(now), MAX_PRUNED_RECORDS)?;
            // The first horizon is written early, so that each proxy knows later that it was a member of this fleet.
            if tombstones.is_empty() && state.horizon().is_some() {
                return Ok(true);
            }
            (pruning::advance_horizon(state.horizon(), &tombstones, now), tombstones)
        };
        replica.write_records(&[horizon], &tombstones).map_err(StoreError::Fleet)
    }
}

/// After an I/O error, the fleet store may have executed the transaction.
fn classify_write_error(error: FleetError) -> StoreError {
    match &error {
        FleetError::Valkey { cause, .. } if cause.is_io_error() => StoreError::Unconfirmed(error),
        _ => StoreError::Fleet(error),
    }
}
