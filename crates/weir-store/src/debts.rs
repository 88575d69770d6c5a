//! Persists debts, so that a restart does not reset any client's bucket. `debts.json` serves a proxy that restarts,
//! and the fleet store serves one that is replaced.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;
use weir_fs::{Durability, write_atomically};
use weir_quota::{BucketId, Debt, Mode, QuotaSubject, Quotas};

use crate::debt_snapshot::DebtSnapshot;
use crate::fleet::DebtHandoff;
use crate::{FleetError, FleetStore};

const FILE_NAME: &str = "debts.json";
/// Periodic saves skip smaller debts, which are repaid before a crashed proxy has restarted.
const MIN_PERIODIC_DEBT_SECONDS: f64 = 1.0;
/// A periodic save scans every bucket, so one call is skipped for each multiple of this bucket count.
const BUCKETS_PER_SKIPPED_CALL: usize = 10_000;
const MAX_SAVED_DEBTS: usize = 10_000;
/// Lower than [`MAX_SAVED_DEBTS`], because every proxy in the fleet reads published debts.
const MAX_PUBLISHED_DEBTS: usize = 1000;

pub struct DebtStore {
    quotas: Arc<Quotas>,
    /// A separate lock from `handoff`, so that an unresponsive fleet store does not delay a save.
    file: Mutex<DebtFile>,
    handoff: Option<Mutex<DebtHandoff>>,
}

struct DebtFile {
    dir: PathBuf,
    is_empty: bool,
    /// Set by the save at shutdown, which a periodic save must not overwrite.
    is_final: bool,
    calls_to_skip: usize,
}

/// The result of [`DebtStore::forgive_debts`].
pub struct Forgiveness {
    /// Descriptions of the limits that were in debt on this proxy.
    pub limits: Vec<String>,
    /// Why the fleet's other proxies have not been notified.
    pub fleet_error: Option<FleetError>,
}

impl DebtStore {
    /// Imports the debts in `dir/debts.json` into `quotas`. An unreadable file is logged and ignored.
    pub fn open_in_directory(dir: &Path, quotas: &Arc<Quotas>, fleet: Option<&FleetStore>) -> Self {
        let (path, now, mut saved_at) = (dir.join(FILE_NAME), Timestamp::now(), None);
        match fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<DebtSnapshot>(&bytes)?)) {
            Ok(snapshot) => {
                snapshot.apply_snapshot(quotas, |_, _| false, now);
                saved_at = (!snapshot.is_empty()).then(|| snapshot.get_time().min(now));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!(file = ?path, %error, "ignoring an unreadable debts file"),
        }
        let file = DebtFile { dir: dir.into(), is_empty: saved_at.is_none(), is_final: false, calls_to_skip: 0 };
        let handoff = fleet.map(|fleet| DebtHandoff::new(fleet, saved_at.unwrap_or(now)).into());
        Self { quotas: Arc::clone(quotas), file: file.into(), handoff }
    }

    /// The periodic save, for crash recovery. Writes only while there are large debts, and once more to clear the file.
    pub fn save_large_debts(&self) {
        let mut file = self.file.lock();
        if file.calls_to_skip > 0 {
            file.calls_to_skip -= 1;
        } else if !file.is_final {
            file.calls_to_skip = self.quotas.buckets().count_buckets() / BUCKETS_PER_SKIPPED_CALL;
            file.save_debts(&self.quotas);
        }
    }

    /// The save at shutdown, which also includes the balance of each bucket that is not full.
    pub fn save_all_debts(&self) {
        let mut file = self.file.lock();
        file.is_final = true;
        file.save_debts(&self.quotas);
    }

    /// Publishes debts to the other proxies in the fleet. Returns true if any were published.
    pub fn publish_debts(&self) -> bool {
        let Some(mut handoff) = self.handoff.as_ref().map(Mutex::lock) else { return false };
        let mut publish = || {
            let mut has_published = false;
            let own_debts = self.quotas.buckets().take_own_debts(MAX_PUBLISHED_DEBTS, Instant::now());
            if !own_debts.is_empty() {
                handoff.publish_own_debts(&own_debts)?;
                has_published = true;
            }
            let debts = self.quotas.buckets().collect_debts(MAX_PUBLISHED_DEBTS, |_| true, Instant::now());
            match (!debts.is_empty()).then(|| handoff.publish_snapshot(&debts)).transpose() {
                Err(error) if error.is_permission_denied() => Ok(has_published),
                result => result.map(|published| has_published || published.is_some()),
            }
        };
        let log_failure =
            |cause: &FleetError| tracing::warn!(cause = cause.to_string(), "cannot publish debts to the fleet store");
        publish().inspect_err(log_failure).unwrap_or(false)
    }

    /// Applies the debts that other proxies have published or forgiven.
    pub fn sync_from_fleet(&self) -> Result<(), FleetError> {
        self.handoff.as_ref().map_or(Ok(()), |handoff| handoff.lock().import_debts(&self.quotas))
    }

    /// Clears the debts of `subjects` on this proxy, in its state directory and in the fleet.
    pub fn forgive_debts(&self, subjects: &[QuotaSubject]) -> Forgiveness {
        let budgets: Vec<_> =
            subjects.iter().flat_map(|subject| self.quotas.list_budgets(Mode::Enforce, *subject)).collect();
        let budget_ids: Vec<_> = budgets.iter().map(|(id, _)| *id).collect();
        let forgiven = budgets.into_iter().filter(|(id, _)| self.quotas.buckets().forgive_debts(*id, Instant::now()));
        let limits = forgiven.map(|(_, description)| description).collect();
        self.file.lock().replace_or_remove_snapshot(&self.quotas);
        let fleet_error =
            self.handoff.as_ref().and_then(|handoff| handoff.lock().publish_forgiveness(&budget_ids).err());
        Forgiveness { limits, fleet_error }
    }
}

impl DebtFile {
    /// Ensures that the previous snapshot is not loaded again, even if the disk is full.
    fn replace_or_remove_snapshot(&mut self, quotas: &Quotas) {
        if !self.save_debts(quotas) {
            _ = fs::remove_file(self.dir.join(FILE_NAME));
        }
    }

    /// Returns false if the write failed.
    fn save_debts(&mut self, quotas: &Quotas) -> bool {
        let is_large = |debt: &Debt| debt.get_repayment_seconds() > MIN_PERIODIC_DEBT_SECONDS;
        let should_include = if self.is_final { |_: &Debt| true } else { is_large };
        self.write_snapshot(&quotas.buckets().collect_debts(MAX_SAVED_DEBTS, should_include, Instant::now()))
    }

    /// Replaces the file atomically but without `fsync`, which on a slow disk could outlast the shutdown timeout and so
    /// lose the final save. A host crash may therefore lose the debts.
    fn write_snapshot(&mut self, debts: &[(BucketId, Debt)]) -> bool {
        if self.is_empty && debts.is_empty() {
            return true;
        }
        let result = serde_json::to_vec(&DebtSnapshot::new(debts, Timestamp::now()))
            .map_err(io::Error::from)
            .and_then(|json| write_atomically(&self.dir, FILE_NAME, &json, Durability::PageCache));
        match result {
            Ok(()) => self.is_empty = debts.is_empty(),
            Err(ref error) => tracing::debug!(%error, "cannot write the debts file"),
        }
        result.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn repaid_debts_are_cleared_after_failed_write() {
        let root = tempfile::tempdir().unwrap();
        let [dir, moved_dir] = ["state", "moved"].map(|name| root.path().join(name));
        fs::create_dir(&dir).unwrap();
        let store = DebtStore::open_in_directory(&dir, &Quotas::new([], Duration::from_secs(1)).into(), None);
        store.file.lock().write_snapshot(&[("1.1".parse().unwrap(), Debt { amount: 1 << 20, rate: 1 })]);

        fs::rename(&dir, &moved_dir).unwrap();
        store.save_large_debts();
        fs::rename(&moved_dir, &dir).unwrap();
        store.save_large_debts();
        assert!(serde_json::from_slice::<DebtSnapshot>(&fs::read(dir.join(FILE_NAME)).unwrap()).unwrap().is_empty());
    }

    #[test]
    fn failed_rename_leaves_no_temporary_file() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join(FILE_NAME)).unwrap();
        let store = DebtStore::open_in_directory(dir.path(), &Quotas::new([], Duration::from_secs(1)).into(), None);
        store.file.lock().write_snapshot(&[("1.1".parse().unwrap(), Debt { amount: 1 << 20, rate: 1 })]);
        assert!(store.file.lock().is_empty, "the write must fail, because {FILE_NAME} is a directory");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }

    #[test]
    fn save_interval_grows_with_bucket_count() {
        let (dir, quotas) = (tempfile::tempdir().unwrap(), Arc::new(Quotas::new([], Duration::from_secs(1))));
        let store = DebtStore::open_in_directory(dir.path(), &quotas, None);
        for key_hash in 0..BUCKETS_PER_SKIPPED_CALL {
            let id = format!("{key_hash:x}.1").parse().unwrap();
            quotas.import_debt(id, Debt { amount: 1000, rate: 1 }, Instant::now());
        }
        let is_saved = [(); 3].map(|()| {
            store.save_large_debts();
            fs::remove_file(dir.path().join(FILE_NAME)).is_ok()
        });
        assert_eq!(is_saved, [true, false, true]);
    }
}
