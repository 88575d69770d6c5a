//! Usage page ids, the interface to page storage, and the rollup and retention policy.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use weir_meter::{PageAccumulator, SLOT_SECONDS, UsageSummary};

use crate::UsageError;

const SECONDS_PER_DAY: i64 = 24 * 3600;
/// Period length, and the delay after a period ends until its pages are merged. In seconds, longest period first.
const ROLLUP_TIERS: [(i64, i64); 3] = [(SECONDS_PER_DAY, 3 * SECONDS_PER_DAY), (3600, 2 * 3600), (60, 60)];
const READ_BATCH_SIZE: usize = 4;
/// The maximum number of pages that one transaction merges into one page.
const MAX_MERGED_PAGES: usize = 20_000;

/// Stored as `start-end-nonce`, with times in Unix seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageId {
    pub start: i64,
    pub end: i64,
    nonce: u64,
}

/// Implemented by `usage.db` and by the fleet store.
pub(crate) trait PageStore {
    fn list_pages(&mut self) -> Result<Vec<PageId>, UsageError>;
    /// Returns `None` for each page that no longer exists.
    fn read_pages(&mut self, ids: &[PageId]) -> Result<Vec<Option<Vec<u8>>>, UsageError>;
    /// Deletes `removed` and inserts `added` in one transaction.
    fn replace_pages(&mut self, removed: &[PageId], added: Option<(PageId, &[u8])>) -> Result<(), UsageError>;
}

impl PageId {
    pub fn new(Range { start, end }: Range<i64>) -> Self {
        Self { start, end, nonce: getrandom::u64().expect("the OS random number generator is available") }
    }

    /// Accepts only the canonical form, so that a parsed id always addresses the entry that it came from.
    pub fn parse(text: &str) -> Option<Self> {
        let [start, end, nonce] = text.split('-').collect::<Vec<_>>()[..] else { return None };
        let parse_seconds = |text: &str| text.parse::<u32>().ok().map(i64::from);
        let id = Self { start: parse_seconds(start)?, end: parse_seconds(end)?, nonce: nonce.parse().ok()? };
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for PageId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}-{}", self.start, self.end, self.nonce)
    }
}

/// Adds the pages in `ids` to `accumulator`. Returns the ids of the readable pages, or `None` if any page has been deleted.
pub(crate) fn merge_pages(
    mut read_pages: impl FnMut(&[PageId]) -> Result<Vec<Option<Vec<u8>>>, UsageError>,
    ids: &[PageId],
    accumulator: &mut impl PageAccumulator,
) -> Result<Option<Vec<PageId>>, UsageError> {
    let mut merged = Vec::new();
    for batch in ids.chunks(READ_BATCH_SIZE) {
        for (id, page) in batch.iter().zip(read_pages(batch)?) {
            let Some(page) = page else { return Ok(None) };
            merged.extend(accumulator.add_page(id.start..id.end, &page).ok().map(|()| *id));
        }
    }
    Ok(Some(merged))
}

pub(crate) fn roll_up_pages(
    store: &mut dyn PageStore,
    ids: Vec<PageId>,
    now: i64,
    retention_days: usize,
) -> Result<(), UsageError> {
    let (expired, groups) = plan_rollup(ids, now, retention_days);
    if !expired.is_empty() {
        store.replace_pages(&expired, None)?;
    }
    for batch in groups.iter().flat_map(|group| group.chunks(MAX_MERGED_PAGES)) {
        let mut summary = UsageSummary::for_page();
        // Unreadable pages are not replaced, because a newer version of weir may have written them.
        if let Some(merged @ [first, _, ..]) = merge_pages(|ids| store.read_pages(ids), batch, &mut summary)?.as_deref()
        {
            let span = first.start..merged.iter().map(|id| id.end).max().unwrap_or(first.end);
            store.replace_pages(merged, Some((PageId::new(span), &summary.into_page())))?;
        }
    }
    Ok(())
}

/// Returns the expired pages and the groups of pages to merge. Retention counts only days that have pages, so a clock
/// that jumps forward deletes nothing.
fn plan_rollup(mut ids: Vec<PageId>, now: i64, retention_days: usize) -> (Vec<PageId>, Vec<Vec<PageId>>) {
    ids.sort_unstable();
    let get_day = |id: &PageId| id.start.div_euclid(SECONDS_PER_DAY);
    let past_days: BTreeSet<_> = ids.iter().map(get_day).filter(|day| *day < now.div_euclid(SECONDS_PER_DAY)).collect();
    let last_expired_day = past_days.into_iter().nth_back(retention_days);
    let expired = ids.extract_if(.., |id| Some(get_day(id)) <= last_expired_day).collect();

    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for id in ids {
        if let Some(length) = find_rollup_length(id.start, now) {
            groups.entry((id.start.div_euclid(length) * length, length)).or_default().push(id);
        }
    }
    (expired, groups.into_values().filter(|group| group.len() > 1).collect())
}

/// Returns the length in seconds of the page that holds the usage of the Unix second `time`, once rollups are done.
pub fn get_usage_resolution(time: i64, now: i64) -> i64 {
    find_rollup_length(time, now).unwrap_or(SLOT_SECONDS)
}

fn find_rollup_length(time: i64, now: i64) -> Option<i64> {
    let is_due = |(length, delay): &(i64, i64)| (time.div_euclid(*length) + 1) * length + delay <= now;
    ROLLUP_TIERS.into_iter().find(is_due).map(|(length, _)| length)
}

#[cfg(test)]
mod tests {
    use super::{SECONDS_PER_DAY as DAY, *};

    fn build_ids(starts: &[i64]) -> Vec<PageId> {
        starts.iter().map(|start| PageId { start: *start, end: start + 5, nonce: 0 }).collect()
    }

    #[test]
    fn rollup_groups_pages_by_longest_eligible_period() {
        let now = 10 * DAY + 5 * 3600;
        let (day, hour, minute) = ([DAY, 2 * DAY - 5], [now - 3 * 3600, now - 2 * 3600 - 5], [now - 120, now - 65]);
        let ungrouped = [2 * DAY, now - 3600, now - 3540, now - 60, now - 5, now + DAY];
        let (expired, groups) = plan_rollup(build_ids(&[&minute[..], &day, &ungrouped, &hour].concat()), now, 400);
        assert_eq!((expired, groups), (Vec::new(), vec![build_ids(&day), build_ids(&hour), build_ids(&minute)]));
    }

    #[test]
    fn retention_counts_only_days_with_pages() {
        let ids = build_ids(&[0, DAY, 5 * DAY, 9 * DAY, 50 * DAY, 51 * DAY]);
        assert_eq!(plan_rollup(ids.clone(), 9 * DAY, 2).0, build_ids(&[0]));
        assert_eq!(plan_rollup(ids, 9000 * DAY, 6).0, []);
    }
}
