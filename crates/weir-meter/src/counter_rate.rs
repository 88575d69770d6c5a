//! Connects an atomic counter to a [`RateEstimator`], which needs to know when in a tick the counter grew.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use weir_quota::{RateEstimator, TickSample, is_timed_arrival};

/// When a counter last grew by a significant part of its value, as returned by [`read_clock_millis`].
#[derive(Debug, Default)]
pub(crate) struct ArrivalTime(AtomicU32);

#[derive(Debug, Clone, Copy)]
pub(crate) struct Tick {
    pub now: Instant,
    pub elapsed: Duration,
    clock_millis: u32,
}

/// The rate of one counter, which may be drained several times in a tick.
#[derive(Debug, Default)]
pub(crate) struct CounterRate {
    estimator: RateEstimator,
    amount: u64,
    arrival_millis: u32,
}

/// The rates of those of a subject's counters that are in use, which are usually few.
#[derive(Debug)]
pub(crate) struct CounterRates<K>(Vec<(K, CounterRate)>);

impl ArrivalTime {
    /// Call with the counter's `previous` value. A busy counter rarely reads the clock.
    #[inline]
    pub fn record_increase(&self, previous: u64, amount: u64) {
        if is_timed_arrival(previous, previous.wrapping_add(amount)) {
            self.0.store(read_clock_millis(), Relaxed);
        }
    }
}

impl Tick {
    pub fn new(now: Instant, elapsed: Duration) -> Self {
        Self { now, elapsed, clock_millis: read_clock_millis() }
    }
}

impl CounterRate {
    pub fn add_amount(&mut self, amount: u64, arrival_time: &ArrivalTime) {
        let total = self.amount.saturating_add(amount);
        if is_timed_arrival(std::mem::replace(&mut self.amount, total), total) {
            self.arrival_millis = arrival_time.0.load(Relaxed);
        }
    }

    /// See [`RateEstimator::advance_tick`].
    pub fn advance_tick(&mut self, tick: Tick, is_open: bool) {
        // A counter is drained after the tick's time is read, so the age can be negative.
        let age_millis = tick.clock_millis.wrapping_sub(self.arrival_millis).cast_signed().max(0);
        let (amount, age) = (std::mem::take(&mut self.amount) as f32, Duration::from_millis(age_millis as u64));
        self.estimator.advance_tick(TickSample { amount, age }, tick.elapsed, is_open);
    }

    /// Forgets the earlier ticks.
    pub fn clear_history(&mut self) {
        self.estimator = RateEstimator::default();
    }

    pub fn rate(&self) -> f32 {
        self.estimator.rate()
    }
}

impl<K> Default for CounterRates<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Copy + PartialEq> CounterRates<K> {
    pub fn get_or_insert(&mut self, kind: K) -> &mut CounterRate {
        let index = self.find_index(kind).unwrap_or_else(|| {
            self.0.reserve_exact(1);
            self.0.push((kind, CounterRate::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    pub fn get_mut(&mut self, kind: K) -> Option<&mut CounterRate> {
        self.find_index(kind).map(|index| &mut self.0[index].1)
    }

    pub fn get_rate(&self, kind: K) -> f32 {
        self.find_index(kind).map_or(0.0, |index| self.0[index].1.rate())
    }

    pub fn has_rate(&self) -> bool {
        self.0.iter().any(|(_, rate)| rate.rate() > 0.0)
    }

    /// Calls `update` for each counter, and removes those that are then equivalent to new ones.
    pub fn update_all(&mut self, mut update: impl FnMut(K, &mut CounterRate)) {
        self.0.retain_mut(|(kind, rate)| {
            update(*kind, rate);
            !rate.estimator.is_empty() || rate.amount > 0
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find_index(&self, kind: K) -> Option<usize> {
        self.0.iter().position(|(other, _)| *other == kind)
    }
}

/// Returns a monotonic time that wraps. In simulated time, every arrival therefore seems to be at the end of its tick.
#[inline(never)]
#[expect(clippy::disallowed_methods, reason = "few increases need the time, so no caller has to pass it")]
fn read_clock_millis() -> u32 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed().as_millis() as u32
}
