//! Statistics per active limit: the usage of its buckets and the throttling that it caused.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_quota::{BucketId, BucketSample, Limit, LimitName, Mode, Quotas};

use crate::counters::{CounterKind, CounterValues, FlowCounters};
use crate::subject::OVERFLOW_NAME;

/// Rows assigned in order of first use. Limits that throttle may take as many again; the rest share `<other>`.
const MAX_ROWS: usize = 1000;
const MAX_IDLE_TICKS: u32 = 600;
const HISTORY_LENGTH: usize = 120;
/// Per limit. A client's headroom is looked up among them.
const MAX_LISTED_BUCKETS: usize = 5000;

/// Sums of bucket samples, keyed by the address of their limit.
type PendingRows = HashMap<*const (), (Arc<dyn Limit>, LimitRow)>;

#[derive(Debug, Default)]
pub struct LimitTable(HashMap<LimitName, LimitRow>);

/// The statistics of one limit, summed over its buckets.
#[derive(Debug, Default)]
pub struct LimitRow {
    /// The latest sample of the bucket with the highest utilization.
    pub busiest: Option<BucketSample>,
    /// The active buckets, with the highest utilization first. `budget_count` includes those beyond [`MAX_LISTED_BUCKETS`].
    pub buckets: Vec<BucketRate>,
    pub rate: f64,
    pub budget_count: usize,
    /// The rate and the allowed rate of the busiest bucket at each tick, oldest first.
    pub history: VecDeque<[f32; 2]>,
    pub(crate) used: f64,
    /// Simulated, for a shadow limit.
    pub(crate) throttled_micros: u64,
    pub(crate) refusal_count: u64,
    pub(crate) waiter_count: usize,
    /// `None` for the overflow row.
    limit: Option<Arc<dyn Limit>>,
    idle_ticks: u32,
}

/// See [`BucketSample`].
#[derive(Debug, Clone, Copy)]
pub struct BucketRate {
    pub id: BucketId,
    pub rate: f64,
    pub allowed: f64,
}

impl LimitTable {
    pub fn iter(&self) -> impl Iterator<Item = (&LimitName, &LimitRow)> {
        self.0.iter()
    }

    /// Adds the throttle time and the refusals in `values` to the limits that `counters` records as their cause.
    pub(crate) fn attribute_throttling(&mut self, counters: &FlowCounters, values: &CounterValues) {
        for mode in Mode::ALL {
            let throttled_micros = values[CounterKind::from_throttle_mode(mode)];
            let refusal_count = if mode == Mode::Enforce { values[CounterKind::Refusals] } else { 0 };
            if (throttled_micros > 0 || refusal_count > 0)
                && let Some(cause) = counters.get_throttle_cause(mode)
            {
                let row = self.get_or_create_row(cause.limit, 2 * MAX_ROWS);
                row.throttled_micros += throttled_micros;
                row.refusal_count += refusal_count;
                row.idle_ticks = 0;
            }
        }
    }

    pub(crate) fn sample_buckets(&mut self, quotas: &Quotas, elapsed: Duration, now: Instant) {
        for row in self.0.values_mut() {
            (row.rate, row.budget_count, row.waiter_count, row.buckets) = (0.0, 0, 0, Vec::new());
            row.busiest.iter_mut().for_each(|sample| sample.rate = 0.0);
        }
        // Group by address first: a rule can have many buckets, and `Limit::name` allocates.
        let mut pending_rows = PendingRows::new();
        quotas.sample_buckets(elapsed, now, |sample| {
            if pending_rows.len() == MAX_ROWS {
                self.merge_pending_rows(&mut pending_rows);
            }
            let entry = pending_rows.entry(Arc::as_ptr(&sample.limit).cast());
            let (_, row) = entry.or_insert_with(|| (Arc::clone(&sample.limit), LimitRow::default()));
            row.merge_row(LimitRow::from_sample(sample));
        });
        self.merge_pending_rows(&mut pending_rows);

        self.0.retain(|_, row| {
            row.idle_ticks = if row.budget_count > 0 { 0 } else { row.idle_ticks + 1 };
            if row.history.len() == HISTORY_LENGTH {
                row.history.pop_front();
            }
            row.history.extend(row.busiest.as_ref().map(|sample| [sample.rate as f32, sample.allowed as f32]));
            row.retain_busiest_buckets();
            row.buckets.shrink_to_fit();
            // Only current limits have samples.
            let mut is_current = true;
            if let Some(limit) = row.limit.as_ref().filter(|_| row.budget_count == 0) {
                let current = quotas.find_current_limit(limit);
                is_current = current.is_some();
                row.busiest.take_if(|sample| current.is_some_and(|current| !Arc::ptr_eq(&current, &sample.limit)));
            }
            is_current && row.idle_ticks < MAX_IDLE_TICKS
        });
    }

    fn merge_pending_rows(&mut self, pending_rows: &mut PendingRows) {
        pending_rows.drain().for_each(|(_, (limit, row))| self.get_or_create_row(limit, MAX_ROWS).merge_row(row));
    }

    fn get_or_create_row(&mut self, limit: Arc<dyn Limit>, max_rows: usize) -> &mut LimitRow {
        let mut name = limit.name();
        let is_overflow = self.0.len() >= max_rows && !self.0.contains_key(&name);
        if is_overflow {
            name.subject = OVERFLOW_NAME.into();
        }
        let row = self.0.entry(name).or_default();
        row.limit = (!is_overflow).then_some(limit);
        row
    }
}

impl LimitRow {
    fn from_sample(sample: BucketSample) -> Self {
        let BucketSample { id, used, rate, allowed, waiter_count, .. } = sample;
        let buckets = vec![BucketRate { id, rate, allowed }];
        Self { used, rate, buckets, waiter_count, budget_count: 1, busiest: Some(sample), ..Self::default() }
    }

    /// Returns the busiest bucket's rate divided by its allowed rate: from 0 to about 1.
    pub fn compute_utilization(&self) -> f64 {
        self.busiest.as_ref().map_or(0.0, |sample| sample.rate / sample.allowed)
    }

    /// The sort is stable, so that the first bucket is `busiest`.
    fn retain_busiest_buckets(&mut self) {
        self.buckets.sort_by(|left, right| (right.rate / right.allowed).total_cmp(&(left.rate / left.allowed)));
        self.buckets.truncate(MAX_LISTED_BUCKETS);
    }

    fn merge_row(&mut self, other: Self) {
        if self.budget_count == 0 || other.compute_utilization() > self.compute_utilization() {
            self.busiest = other.busiest;
        }
        self.buckets.extend(other.buckets);
        if self.buckets.len() >= MAX_LISTED_BUCKETS * 3 / 2 {
            self.retain_busiest_buckets();
        }
        self.used += other.used;
        self.rate += other.rate;
        self.budget_count += other.budget_count;
        self.waiter_count += other.waiter_count;
    }
}
