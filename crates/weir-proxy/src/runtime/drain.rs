//! Schedules the close of each connection during shutdown. A connection is served normally until its close time.
//!
//! Brokers are drained one at a time, so that no client loses all its connections at once. Closes are spaced out, so
//! that the reconnections stay within a broker's connection rate limit.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Time for a client to reconnect and log in before its connection to the next broker is closed.
const MIN_SLOT_DURATION: Duration = Duration::from_millis(500);
/// MSK accepts 100 new connections per second on each broker.
const CLOSE_INTERVAL: Duration = Duration::from_millis(12);
/// A longer schedule is scaled down to this, which leaves the last connection time to receive its responses.
const MAX_DRAIN_DURATION: Duration = Duration::from_secs(10);

/// A broker id. `None` is for bootstrap connections, and for connections that have no broker yet.
type BrokerKey = Option<i32>;

#[derive(Default)]
pub(crate) struct DrainScheduler {
    connection_counts: Mutex<BTreeMap<BrokerKey, u32>>,
    plan: OnceLock<DrainPlan>,
}

/// Counts a connection toward its broker until it is dropped.
pub(crate) struct DrainGuard<'a> {
    scheduler: &'a DrainScheduler,
    broker: BrokerKey,
}

impl DrainScheduler {
    pub fn register_connection(&self, broker: BrokerKey) -> DrainGuard<'_> {
        *self.connection_counts.lock().entry(broker).or_default() += 1;
        DrainGuard { scheduler: self, broker }
    }

    pub fn begin_drain(&self, now: Instant) {
        self.plan.get_or_init(|| DrainPlan::new(self.connection_counts.lock().clone().into_iter(), now));
    }
}

impl DrainGuard<'_> {
    /// Returns `None` if the drain has not started.
    pub fn reserve_close_time(&self) -> Option<Instant> {
        self.scheduler.plan.get().map(|plan| plan.reserve_close_time(self.broker))
    }
}

impl Drop for DrainGuard<'_> {
    fn drop(&mut self) {
        let mut connection_counts = self.scheduler.connection_counts.lock();
        if let Some(count @ 2..) = connection_counts.remove(&self.broker) {
            connection_counts.insert(self.broker, count - 1);
        }
    }
}

struct DrainPlan {
    slots: BTreeMap<BrokerKey, DrainSlot>,
    close_interval: Duration,
    starts_at: Instant,
}

struct DrainSlot {
    start_offset: Duration,
    reserved_count: AtomicU32,
}

impl DrainPlan {
    /// `connection_counts` has the number of open connections to each broker.
    fn new(connection_counts: impl Iterator<Item = (BrokerKey, u32)>, starts_at: Instant) -> Self {
        let durations: Vec<_> = connection_counts
            .filter(|(_, count)| *count > 0)
            .map(|(broker, count)| (broker, MIN_SLOT_DURATION.max(CLOSE_INTERVAL * count)))
            .collect();
        let total_duration: Duration = durations.iter().map(|(_, duration)| *duration).sum();
        let scale = MAX_DRAIN_DURATION.div_duration_f64(total_duration).min(1.0);
        let slots = durations.into_iter().scan(Duration::ZERO, |start_offset, (broker, duration)| {
            let slot = DrainSlot { start_offset: *start_offset, reserved_count: AtomicU32::new(0) };
            *start_offset += duration.mul_f64(scale);
            Some((broker, slot))
        });
        Self { slots: slots.collect(), close_interval: CLOSE_INTERVAL.mul_f64(scale), starts_at }
    }

    /// Each call reserves the next time in the broker's slot, so a connection must call it only once.
    fn reserve_close_time(&self, broker: BrokerKey) -> Instant {
        let delay = self
            .slots
            .get(&broker)
            .map(|slot| slot.start_offset + self.close_interval * slot.reserved_count.fetch_add(1, Relaxed));
        self.starts_at + delay.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the first and last close time of each broker, in milliseconds.
    fn compute_close_ranges(counts: &[u32]) -> Vec<(u128, u128)> {
        let (start, brokers) = (crate::clock::now(), (1..).map(Some).zip(counts.iter().copied()));
        let plan = DrainPlan::new(brokers.clone(), start);
        let close_range = |(broker, count)| {
            let times: Vec<_> = (0..count).map(|_| (plan.reserve_close_time(broker) - start).as_millis()).collect();
            Some((*times.first()?, *times.last()?))
        };
        brokers.filter_map(close_range).collect()
    }

    #[test]
    fn drain_closes_brokers_sequentially_and_skips_unused() {
        assert_eq!(compute_close_ranges(&[1, 0, 101, 2]), [(0, 0), (500, 1700), (1712, 1724)]);
    }

    #[test]
    fn large_drain_stays_sequential_within_max_duration() {
        let ranges = compute_close_ranges(&[20_000; 40]);
        assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0));
        assert!((9_900..=10_000).contains(&ranges[39].1), "{ranges:?}");
    }
}
