//! Chooses `max_bytes` for each Fetch request of a connection, based on its previous responses.
//!
//! Small fetches keep the rate smooth, but each response has two kinds of overhead: its framing, and a final
//! batch that the broker truncates at `max_bytes` and the client discards. The broker always returns the first
//! batch complete, so `max_bytes = 1` requests exactly one batch.

use std::time::Duration;

use crate::{BucketSnapshot, MovingAverage};

/// A fetch targets the bytes that accrue in this time. At this size, one-second throughput varies by about 6%.
const TARGET_FETCH_DURATION: Duration = Duration::from_millis(125);
/// A fetch may grow to the bytes that accrue in this time, which reduces overhead but is less smooth.
const MAX_FETCH_DURATION: Duration = Duration::from_secs(1);
/// With a balance above the bytes that accrue in this time, smoothness and overhead do not limit the consumer.
const MIN_SURPLUS_DURATION: Duration = Duration::from_millis(250);
/// With a balance that is also at least this large, the size of a single batch is negligible.
const LARGE_SURPLUS_BYTES: u64 = 8 << 20;
/// The fraction of a response that may be overhead before the fetch size is increased.
const TARGET_OVERHEAD_RATIO: f64 = 0.03;
/// Single-batch fetches are the smoothest, so they are allowed slightly more overhead.
const MAX_SINGLE_BATCH_OVERHEAD_RATIO: f64 = 0.05;
/// The Java producer's default `batch.size`, assumed until a batch is observed.
const DEFAULT_BATCH_BYTES: u64 = 16 << 10;
const SINGLE_BATCH_MAX_BYTES: u64 = 1;
/// The weight of the latest response in the moving averages.
const SMOOTHING_FACTOR: f64 = 0.25;

#[derive(Debug, Default)]
pub struct FetchSizer {
    last_response: Option<FetchResponseStats>,
    /// Whether the last response was limited by `max_bytes` rather than by the log.
    was_size_limited: bool,
    max_batch_bytes: u64,
    mean_batch_bytes: MovingAverage,
    mean_truncated_bytes: MovingAverage,
}

/// The sizes in one Fetch response.
#[derive(Debug, Default, Clone, Copy)]
pub struct FetchResponseStats {
    pub length: u64,
    pub batch_count: u64,
    pub complete_batch_bytes: u64,
    pub max_batch_bytes: u64,
    pub truncated_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FetchPlan {
    pub max_bytes: u64,
    /// The predicted response size. Without this reservation, all waiting consumers would be admitted at once.
    pub reserved_bytes: u64,
    /// False if the reservation blocks other requests, in which case a fetch from an idle log must return quickly.
    pub may_long_poll: bool,
    /// The balance is so large that approximate batch statistics are sufficient.
    pub has_large_surplus: bool,
}

impl FetchSizer {
    /// `min_bytes` and `max_bytes` are the values in the client's request.
    pub fn plan_fetch(&self, snapshot: BucketSnapshot, min_bytes: u64, max_bytes: u64) -> FetchPlan {
        let target_bytes = snapshot.rate.compute_bytes_in(TARGET_FETCH_DURATION);
        let has_surplus = snapshot.waiter_count == 0
            && snapshot.available > snapshot.rate.compute_bytes_in(MIN_SURPLUS_DURATION).min(snapshot.burst / 2);
        let has_large_surplus = has_surplus && snapshot.available >= LARGE_SURPLUS_BYTES;
        let ceiling = if has_surplus { snapshot.available / 2 } else { self.compute_paced_size(snapshot) };
        let Some(last) = self.last_response else {
            let max_bytes = ceiling.min(max_bytes).max(SINGLE_BATCH_MAX_BYTES);
            let reserved_bytes = if has_surplus { max_bytes } else { target_bytes }.max(DEFAULT_BATCH_BYTES);
            return FetchPlan {
                max_bytes,
                reserved_bytes,
                may_long_poll: reserved_bytes <= snapshot.available,
                has_large_surplus,
            };
        };
        // Requesting a small multiple of the previous response keeps the reservations of low-rate consumers small.
        let predicted_bytes = (last.complete_batch_bytes * if self.was_size_limited { 16 } else { 2 })
            .max(snapshot.available / 64)
            .max(if has_surplus { min_bytes } else { 0 });
        let max_bytes = self.round_to_batch_multiple(predicted_bytes.min(ceiling)).min(max_bytes);
        let is_idle = last.batch_count == 0;
        let reserved_bytes = max_bytes.max(if is_idle { 0 } else { self.max_batch_bytes }) + last.get_framing_bytes();
        FetchPlan {
            max_bytes,
            reserved_bytes,
            may_long_poll: is_idle || reserved_bytes <= snapshot.available,
            has_large_surplus,
        }
    }

    /// Returns the sizes in a response of `length` bytes, if its batches are like those of the last one. Returns `None`
    /// unless most of it must be records.
    pub fn estimate_response(&self, length: u64) -> Option<FetchResponseStats> {
        let framing_bytes = self.last_response.filter(|last| last.batch_count > 0)?.get_framing_bytes();
        let complete_batch_bytes = length.checked_sub(framing_bytes).filter(|bytes| *bytes > framing_bytes)?;
        let max_batch_bytes = self.max_batch_bytes.min(complete_batch_bytes);
        let batch_count = (complete_batch_bytes as f64 / self.mean_batch_bytes.get()).ceil() as u64;
        Some(FetchResponseStats { length, batch_count, complete_batch_bytes, max_batch_bytes, truncated_bytes: 0 })
    }

    /// `max_bytes` is the value that was sent to the broker.
    pub fn record_response(&mut self, max_bytes: u64, stats: FetchResponseStats) {
        self.last_response = Some(stats);
        self.was_size_limited = stats.complete_batch_bytes + stats.truncated_bytes + stats.max_batch_bytes > max_bytes;
        if stats.batch_count == 0 {
            return;
        }
        let mean_batch_bytes = stats.complete_batch_bytes as f64 / stats.batch_count as f64;
        self.mean_batch_bytes
            .add_sample(mean_batch_bytes, if self.max_batch_bytes == 0 { 1.0 } else { SMOOTHING_FACTOR });
        self.max_batch_bytes = stats.max_batch_bytes;
        // A single-batch fetch is never truncated, so its samples only decay the estimate, slowly.
        let weight = if max_bytes == SINGLE_BATCH_MAX_BYTES { 1.0 / 128.0 } else { SMOOTHING_FACTOR };
        self.mean_truncated_bytes.add_sample(stats.truncated_bytes as f64, weight);
    }

    /// Returns the smoothest fetch size with acceptable overhead.
    fn compute_paced_size(&self, snapshot: BucketSnapshot) -> u64 {
        let Some(last) = self.last_response.filter(|_| self.max_batch_bytes > 0) else { return SINGLE_BATCH_MAX_BYTES };
        let target_bytes = snapshot.rate.compute_bytes_in(TARGET_FETCH_DURATION);
        let framing_bytes = last.get_framing_bytes() as f64;
        let min_efficient_bytes = ((framing_bytes + self.mean_truncated_bytes.get()) / TARGET_OVERHEAD_RATIO) as u64;
        if min_efficient_bytes <= target_bytes {
            // Dividing the target among the waiters keeps the queueing delay short.
            min_efficient_bytes.max(target_bytes / (1 + snapshot.waiter_count as u64))
        } else if framing_bytes <= MAX_SINGLE_BATCH_OVERHEAD_RATIO * (framing_bytes + self.mean_batch_bytes.get()) {
            SINGLE_BATCH_MAX_BYTES
        } else {
            min_efficient_bytes.min(snapshot.rate.compute_bytes_in(MAX_FETCH_DURATION))
        }
    }

    /// Batches from one producer usually have similar sizes, so a multiple of that size avoids truncation.
    fn round_to_batch_multiple(&self, bytes: u64) -> u64 {
        match bytes.checked_div(self.max_batch_bytes) {
            Some(0 | 1) => SINGLE_BATCH_MAX_BYTES,
            Some(count) => count * self.max_batch_bytes,
            None => bytes.max(SINGLE_BATCH_MAX_BYTES),
        }
    }
}

impl FetchResponseStats {
    fn get_framing_bytes(self) -> u64 {
        self.length - self.complete_batch_bytes - self.truncated_bytes
    }
}
