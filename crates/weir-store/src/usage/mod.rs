//! Usage history. In each slot the meter's usage table is written to disk as a page, and in a fleet it is then uploaded
//! to the fleet store. Older pages are rolled up into minutes, hours and days.

mod disk;
mod reader;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use disk::DiskPageStore;
use parking_lot::Mutex;
pub use reader::{BoundaryPolicy, ReportCoverage, UsageReader};
use weir_meter::{Meter, PageAccumulator, UsageSummary};

use crate::fleet::FleetPageStore;
use crate::pages::{self, PageId, PageStore};
use crate::{FleetStore, RuleStore, StoreError, UsageError};

/// After an outage, the rest of the backlog waits for the next slot, so that uploads never delay a save.
const MAX_UPLOAD_DURATION: Duration = Duration::from_secs(2);
/// Attempts at a read whose pages a concurrent rollup replaces.
const MAX_READ_ATTEMPTS: usize = 5;

pub struct UsageHistory {
    meter: Arc<Meter>,
    rule_store: Arc<RuleStore>,
    retention_days: usize,
    disk: DiskPageStore,
    unsaved: Mutex<UnsavedUsage>,
    fleet: Option<FleetConnections>,
}

struct UnsavedUsage {
    /// The Unix second of the last successful save.
    since: i64,
    /// Usage from a failed write, which the next save includes.
    unwritten: UsageSummary,
}

/// Uploads, rollups and each read use separate connections, so that none waits for another.
struct FleetConnections {
    store: FleetStore,
    upload: Mutex<FleetPageStore>,
    rollup: Mutex<FleetPageStore>,
}

impl UsageHistory {
    pub fn open_in_directory(
        dir: &Path,
        retention_days: usize,
        rule_store: &Arc<RuleStore>,
        fleet: Option<&FleetStore>,
        meter: &Arc<Meter>,
    ) -> Result<Self, StoreError> {
        let disk = DiskPageStore::open_in_directory(dir)?;
        let fleet = fleet.map(|store| {
            let [upload, rollup] = [(); 2].map(|()| FleetPageStore::new(store, &disk.writer_id).into());
            FleetConnections { store: store.clone(), upload, rollup }
        });
        let unsaved =
            UnsavedUsage { since: rule_store.read_clock().as_second(), unwritten: UsageSummary::default() }.into();
        Ok(Self { meter: Arc::clone(meter), rule_store: Arc::clone(rule_store), retention_days, disk, unsaved, fleet })
    }

    /// Calls [`Self::flush_usage`], and warns if any page has not been uploaded to the fleet store.
    pub fn flush_at_shutdown(&self) {
        self.flush_usage();
        if let Some(ids @ [_, ..]) = self.fleet.as_ref().and_then(|_| (&self.disk).list_pages().ok()).as_deref() {
            tracing::warn!(
                pages = ids.len(),
                "usage pages were not uploaded to the fleet store and remain in state_dir"
            );
        }
    }

    /// Saves all usage so far and, in a fleet, uploads it. Call it at the end of each slot.
    pub fn flush_usage(&self) {
        let result = self.save_page().and_then(|()| self.upload_pages());
        let success_gauge = &self.meter.health.last_usage_save_successful;
        if let (Err(cause), 1) = (&result, success_gauge.get()) {
            tracing::warn!(
                cause = cause.to_string(),
                "cannot store usage; buffering it on this proxy until a write succeeds"
            );
        }
        success_gauge.set(result.is_ok().into());
    }

    /// Calls `read` with the pages in `period` (Unix seconds), and again if a rollup replaces any of them meanwhile.
    pub fn read_usage<T>(
        &self,
        period: Range<i64>,
        boundary_policy: BoundaryPolicy,
        read: impl Fn(&UsageReader) -> Result<T, UsageError>,
    ) -> Result<T, UsageError> {
        self.flush_usage();
        let store: &mut (dyn PageStore + Send) = match &self.fleet {
            Some(fleet) => &mut FleetPageStore::new(&fleet.store, &self.disk.writer_id),
            None => &mut &self.disk,
        };
        for _ in 0..MAX_READ_ATTEMPTS {
            match read(&UsageReader::new(store, &period, boundary_policy)?) {
                Err(UsageError::ConcurrentRollup) => {}
                result => return result,
            }
        }
        Err(UsageError::ConcurrentRollup)
    }

    /// Merges old pages and deletes expired ones: on disk, and in the fleet store if the rollup lock is free.
    pub fn roll_up_pages(&self) -> Result<(), UsageError> {
        let (now, mut disk) = (self.rule_store.read_clock().as_second(), &self.disk);
        {
            let upload_guard = self.fleet.as_ref().map(|fleet| fleet.upload.lock());
            // In a fleet, the first page may have been uploaded without confirmation, so it must keep its id.
            let ids = disk.list_pages()?.into_iter().skip(upload_guard.is_some().into()).collect();
            pages::roll_up_pages(&mut disk, ids, now, self.retention_days)?;
        }
        if let Some(mut fleet_pages) = self.fleet.as_ref().map(|fleet| fleet.rollup.lock())
            && fleet_pages.try_lock_rollup()
        {
            let ids = fleet_pages.list_pages()?;
            pages::roll_up_pages(&mut *fleet_pages, ids, now, self.retention_days)?;
        }
        Ok(())
    }

    fn save_page(&self) -> Result<(), UsageError> {
        let UnsavedUsage { since, unwritten } = &mut *self.unsaved.lock();
        let (now, mut table) = (self.rule_store.read_clock().as_second(), self.meter.take_usage_table());
        std::mem::take(unwritten).table.iter().for_each(|(subject, usage)| table.add_usage(subject, usage));
        if !table.is_empty() {
            let (span, page) = (now.min(*since)..now, table.into_page());
            let result = (&self.disk).replace_pages(&[], Some((PageId::new(span.clone()), &page)));
            result.inspect_err(|_| _ = unwritten.add_page(span, &page))?;
        }
        *since = now;
        Ok(())
    }

    fn upload_pages(&self) -> Result<(), UsageError> {
        let Some(mut fleet_pages) = self.fleet.as_ref().map(|fleet| fleet.upload.lock()) else { return Ok(()) };
        fleet_pages.restore_lost_pages()?;
        let (mut disk, started_at) = (&self.disk, Instant::now());
        for id in disk.list_pages()?.into_iter().take_while(|_| started_at.elapsed() < MAX_UPLOAD_DURATION) {
            disk.read_pages(&[id])?.into_iter().flatten().try_for_each(|page| fleet_pages.upload_page(id, &page))?;
            disk.replace_pages(&[id], None)?;
        }
        Ok(())
    }
}
