//! Sums a fixed list of usage pages, on two threads.

use std::ops::Range;
use std::thread;

use parking_lot::Mutex;
use weir_meter::{PageAccumulator, SLOT_SECONDS};

use crate::UsageError;
use crate::pages::{self, PageId, PageStore};

/// Reads the pages of one report. Every call of [`Self::sum_pages`] sees the same pages.
pub struct UsageReader<'a> {
    store: Mutex<&'a mut (dyn PageStore + Send)>,
    /// Newest first, because a concurrent rollup is most likely to replace the newest pages.
    ids: Vec<PageId>,
    is_rounded: bool,
    oldest_page_start: Option<i64>,
}

/// Whether a report includes a page that starts before the requested period and ends inside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BoundaryPolicy {
    /// Reports of adjacent periods count each page exactly once.
    Excluded,
    /// The report includes all usage in the period.
    Included,
}

/// Describes the pages that a report was computed from. Times are Unix seconds.
#[derive(Debug)]
pub struct ReportCoverage {
    /// From the start of the first page to the end of the last. `None` if there are no pages.
    pub span: Option<Range<i64>>,
    /// True if a page extends more than a minute past either bound of the requested period.
    pub is_rounded: bool,
    pub unreadable_page_count: usize,
    /// The start of the oldest stored page, whether or not it is in the period.
    pub oldest_page_start: Option<i64>,
}

impl<'a> UsageReader<'a> {
    pub(super) fn new(
        store: &'a mut (dyn PageStore + Send),
        period: &Range<i64>,
        boundary_policy: BoundaryPolicy,
    ) -> Result<Self, UsageError> {
        let mut ids = store.list_pages()?;
        let oldest_page_start = ids.iter().map(|id| id.start).min();
        let crosses_bound = |id: &PageId, bound: i64| id.start < bound && id.end > bound.saturating_add(60);
        let is_rounded = ids.iter().any(|id| crosses_bound(id, period.start) || crosses_bound(id, period.end));
        ids.retain(|id| match boundary_policy {
            BoundaryPolicy::Excluded => period.contains(&id.start),
            BoundaryPolicy::Included => id.start < period.end && id.end >= period.start,
        });
        ids.sort_unstable_by(|left, right| right.cmp(left));
        Ok(Self { store: store.into(), ids, is_rounded, oldest_page_start })
    }

    /// Decompression dominates a report's time, so a second thread takes every other slot. More threads would compete
    /// with the data path. The assignment is fixed, so that every proxy aggregates the same subjects as `<other>`.
    pub fn sum_pages<A: PageAccumulator + Send>(
        &self,
        create_accumulator: impl Fn() -> A + Sync,
    ) -> Result<(A, ReportCoverage), UsageError> {
        let sum_half = |parity: usize| {
            let slots = self.ids.chunk_by(|left, right| left.start / SLOT_SECONDS == right.start / SLOT_SECONDS);
            let ids: Vec<_> = slots.skip(parity).step_by(2).flatten().copied().collect();
            let mut accumulator = create_accumulator();
            let merged_ids = pages::merge_pages(|ids| self.store.lock().read_pages(ids), &ids, &mut accumulator)?;
            Ok::<_, UsageError>((accumulator, merged_ids.ok_or(UsageError::ConcurrentRollup)?))
        };
        let (even_half, odd_half) = thread::scope(|scope| {
            let worker = thread::Builder::new().name("usage-report".into()).spawn_scoped(scope, || sum_half(1));
            let even_half = sum_half(0);
            // A process at its thread limit reads both halves on this thread.
            let odd_half = worker.map_or_else(
                |_| sum_half(1),
                |worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            );
            (even_half, odd_half)
        });
        let ((mut accumulator, mut merged_ids), (odd_accumulator, odd_ids)) = (even_half?, odd_half?);
        accumulator.merge_accumulator(odd_accumulator);
        merged_ids.extend(odd_ids);
        let bounds = merged_ids.iter().map(|id| id.start).min().zip(merged_ids.iter().map(|id| id.end).max());
        let coverage = ReportCoverage {
            span: bounds.map(|(start, end)| start..end),
            is_rounded: self.is_rounded,
            unreadable_page_count: self.ids.len() - merged_ids.len(),
            oldest_page_start: self.oldest_page_start,
        };
        Ok((accumulator, coverage))
    }
}
