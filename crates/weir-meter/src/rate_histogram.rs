//! A logarithmic histogram of rates, with one sample per time slot.

use std::sync::LazyLock;

use serde::{Serialize, Serializer};

use crate::page::{UnreadablePageError, take_value};

/// Makes each bin about 9% wide.
const BINS_PER_DOUBLING: f64 = 8.0;
/// The bin of `u64::MAX`.
const MAX_BIN: usize = 64 * BINS_PER_DOUBLING as usize;
static UPPER_BOUNDS: LazyLock<Vec<u64>> =
    LazyLock::new(|| (0..=MAX_BIN).map(|bin| (bin as f64 / BINS_PER_DOUBLING).exp2().ceil() as u64).collect());

/// Stored with postcard as the peak and a list of `(bin: u16, slot count: u32)`, sorted by bin.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RateHistogram {
    peak: u64,
    first_bin: usize,
    /// The slot count of `first_bin` and of each bin after it. A report adds millions of counts, so they are indexed.
    counts: Vec<u32>,
}

impl Serialize for RateHistogram {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bins: Vec<_> = self.iter_bins().map(|(bin, count)| (bin as u16, count)).collect();
        (self.peak, bins).serialize(serializer)
    }
}

impl RateHistogram {
    /// Adds one slot, unless `rate` is zero.
    pub(crate) fn add_rate(&mut self, rate: u64) {
        if rate > 0 {
            self.peak = self.peak.max(rate);
            self.add_to_bin(((rate as f64).log2() * BINS_PER_DOUBLING).ceil() as usize, 1);
        }
    }

    pub(crate) fn merge_histogram(&mut self, other: &Self) {
        self.peak = self.peak.max(other.peak);
        other.iter_bins().for_each(|(bin, count)| self.add_to_bin(bin, count));
    }

    /// Adds the stored histogram at the start of `input`, and advances `input` past it.
    #[inline]
    pub(crate) fn merge_stored(&mut self, input: &mut &[u8]) -> Result<(), UnreadablePageError> {
        let (peak, bin_count): (u64, usize) = take_value(input)?;
        self.peak = self.peak.max(peak);
        for _ in 0..bin_count {
            let (bin, count): (u16, u32) = take_value(input)?;
            self.add_to_bin(bin.into(), count);
        }
        Ok(())
    }

    #[inline]
    fn add_to_bin(&mut self, bin: usize, count: u32) {
        match self.counts.get_mut(bin.wrapping_sub(self.first_bin)) {
            Some(sum) => *sum = sum.saturating_add(count),
            None => self.extend_to_bin(bin.min(MAX_BIN), count),
        }
    }

    #[cold]
    fn extend_to_bin(&mut self, bin: usize, count: u32) {
        if self.counts.is_empty() {
            self.first_bin = bin;
        }
        self.counts.splice(..0, std::iter::repeat_n(0, self.first_bin.saturating_sub(bin)));
        self.first_bin = self.first_bin.min(bin);
        self.counts.resize(self.counts.len().max(bin - self.first_bin + 1), 0);
        self.add_to_bin(bin, count);
    }

    fn iter_bins(&self) -> impl Iterator<Item = (usize, u32)> {
        (self.first_bin..).zip(self.counts.iter().copied()).filter(|(_, count)| *count > 0)
    }

    pub fn peak(&self) -> u64 {
        self.peak
    }

    /// Counts the slots that had traffic.
    pub fn count_slots(&self) -> u64 {
        self.count_slots_above(0)
    }

    /// May overcount, because every slot in a bin is assumed to be at the bin's upper bound.
    pub fn count_slots_above(&self, rate: u64) -> u64 {
        self.iter_upper_bounds().filter(|(upper_bound, _)| *upper_bound > rate).map(|(_, count)| count).sum()
    }

    /// Returns an upper bound on the sum, over all slots, of the amount by which each exceeded `rate`.
    pub fn sum_excess(&self, rate: u64) -> u64 {
        let excesses = self.iter_upper_bounds().map(|(bound, count)| bound.saturating_sub(rate).saturating_mul(count));
        excesses.fold(0, u64::saturating_add)
    }

    /// Returns a rate that `percent` percent of the slots did not exceed.
    pub fn compute_percentile(&self, percent: f64) -> u64 {
        let mut remaining_slots = (self.count_slots() as f64 * percent / 100.0).ceil() as i64;
        let matching_bin = self.iter_upper_bounds().find(|(_, count)| {
            remaining_slots -= *count as i64;
            remaining_slots <= 0
        });
        matching_bin.map_or(self.peak, |(upper_bound, _)| upper_bound)
    }

    /// Yields each bin's upper bound, capped at the peak, and its slot count.
    fn iter_upper_bounds(&self) -> impl Iterator<Item = (u64, u64)> {
        self.iter_bins().map(|(bin, count)| {
            let upper_bound = UPPER_BOUNDS[bin];
            (upper_bound.min(self.peak), u64::from(count))
        })
    }
}
