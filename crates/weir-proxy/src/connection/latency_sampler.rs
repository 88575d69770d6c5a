//! Samples the broker's latency on one connection, one request at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_meter::{BrokerMeter, LatencyTimer};
use weir_quota::Direction;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct LatencySampler {
    broker: Arc<BrokerMeter>,
    timer: Option<LatencyTimer>,
    next_sample_at: Instant,
}

impl LatencySampler {
    pub fn new(broker: Arc<BrokerMeter>, now: Instant) -> Self {
        Self { broker, timer: None, next_sample_at: now }
    }

    /// Returns false if another request is being timed or was timed recently. The broker may hold this one for `max_wait`.
    pub fn try_start_timer(&mut self, direction: Direction, max_wait: Duration, now: Instant) -> bool {
        let is_due = self.timer.is_none() && now >= self.next_sample_at;
        if is_due {
            self.timer = Some(self.broker.start_timer(direction, now + max_wait));
            self.next_sample_at = now + SAMPLE_INTERVAL;
        }
        is_due
    }

    /// Records and returns the latency of the request that is being timed.
    pub fn stop_timer(&mut self, now: Instant) -> Option<Duration> {
        self.timer.take().map(|timer| timer.record_latency(now))
    }
}
