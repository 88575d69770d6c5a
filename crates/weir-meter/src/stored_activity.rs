//! What usage pages store for `weir suggest`, other than bytes: the events that the guard keys limit, and whether a
//! slot was throttled or had a finding.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use weir_quota::{Direction, Key};

use crate::activity::{Activity, ActivityCounts, RequestKind};
use crate::page::{UnreadablePageError, take_value};
use crate::rate_histogram::RateHistogram;

/// Each guard key, with the counter of what it charges. Pages store the counts in this order.
pub const GUARD_COUNTERS: [(Key, Activity); 5] = [
    (Key::ProducerIdRate, Activity::ProducerIds),
    (Key::MetadataRequestRate, Activity::Requests(RequestKind::Metadata)),
    (Key::OffsetCommitRate, Activity::Requests(RequestKind::OffsetCommit)),
    (Key::GroupJoinRate, Activity::Requests(RequestKind::GroupJoin)),
    (Key::ConnectionCreationRate, Activity::Connections),
];
/// A slot that was throttled for less than this, which is 1% of it, still shows its client's demand.
pub(crate) const MIN_THROTTLED_MICROS: u64 = 50_000;

/// One client's activity in one page. Stored with postcard: do not reorder the fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredActivity {
    /// In the order of [`GUARD_COUNTERS`].
    pub counts: [u32; 5],
    /// Produce, then Fetch.
    pub throttled_micros: [u32; 2],
    pub has_finding: bool,
}

/// One group's activity over many slots. Stored with postcard: do not reorder the fields.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct ActivityHistory {
    /// The slots in which the group was active, and `counts` were recorded.
    pub slot_count: u32,
    /// Events per slot, in the order of [`GUARD_COUNTERS`].
    pub counts: [RateHistogram; 5],
    /// The slots in which Produce requests were throttled, and those in which Fetch requests were.
    pub throttled_byte_slots: [u32; 2],
    /// The slots in which any request was throttled.
    pub throttled_slots: u32,
    pub finding_slots: u32,
}

impl StoredActivity {
    pub(crate) fn from_counts(counts: &ActivityCounts) -> Self {
        Self { counts: GUARD_COUNTERS.map(|(_, activity)| counts[activity]), ..Self::default() }
    }

    /// Attributes `micros` of throttled time to the directions that `is_throttled` selects.
    pub(crate) fn from_throttled_time(micros: u64, is_throttled: impl Fn(Direction) -> bool) -> Self {
        let micros = micros.try_into().unwrap_or(u32::MAX);
        let throttled_micros =
            [Direction::Produce, Direction::Fetch].map(|direction| if is_throttled(direction) { micros } else { 0 });
        Self { throttled_micros, ..Self::default() }
    }
}

impl AddAssign for StoredActivity {
    fn add_assign(&mut self, other: Self) {
        add_elements(&mut self.counts, other.counts);
        add_elements(&mut self.throttled_micros, other.throttled_micros);
        self.has_finding = self.has_finding.max(other.has_finding);
    }
}

impl ActivityHistory {
    /// `slot_count` is zero for a slot that a release without these counts wrote.
    pub(crate) fn add_slot(&mut self, activity: StoredActivity, throttled_micros: u64, slot_count: u32) {
        let count_throttled_slot = |micros: u64| u32::from(micros >= MIN_THROTTLED_MICROS);
        self.counts.iter_mut().zip(activity.counts).for_each(|(histogram, count)| histogram.add_rate(count.into()));
        let [produce, fetch] = activity.throttled_micros.map(|micros| count_throttled_slot(micros.into()));
        self.add_slot_counts(
            slot_count,
            [produce, fetch, count_throttled_slot(throttled_micros), activity.has_finding.into()],
        );
    }

    pub(crate) fn merge_history(&mut self, other: &Self) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(sum, histogram)| sum.merge_histogram(histogram));
        let [produce, fetch] = other.throttled_byte_slots;
        self.add_slot_counts(other.slot_count, [produce, fetch, other.throttled_slots, other.finding_slots]);
    }

    /// Adds the stored history at the start of `input`, and advances `input` past it.
    pub(crate) fn merge_stored(&mut self, input: &mut &[u8]) -> Result<(), UnreadablePageError> {
        let slot_count = take_value(input)?;
        self.counts.iter_mut().try_for_each(|histogram| histogram.merge_stored(input))?;
        self.add_slot_counts(slot_count, take_value(input)?);
        Ok(())
    }

    /// The array has the fields after `counts`, in their order.
    pub(crate) fn add_slot_counts(&mut self, slot_count: u32, [produce, fetch, throttled, finding]: [u32; 4]) {
        self.slot_count = self.slot_count.saturating_add(slot_count);
        add_elements(&mut self.throttled_byte_slots, [produce, fetch]);
        self.throttled_slots = self.throttled_slots.saturating_add(throttled);
        self.finding_slots = self.finding_slots.saturating_add(finding);
    }
}

fn add_elements<const N: usize>(sums: &mut [u32; N], values: [u32; N]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.saturating_add(value));
}
