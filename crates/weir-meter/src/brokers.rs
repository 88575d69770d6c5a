//! The meter of each broker. Its response latency is measured on a sample of requests, and excludes throttle delays.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::{Histogram, HistogramOpts, HistogramVec};
use weir_quota::Direction;

use crate::broker_state::{BrokerResponses, BrokerState, ResponseTracker};
use crate::rates::RecentMean;

const LATENCY_BUCKETS: [f64; 11] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0];
/// The rounds of probes that follow one request for them.
const PROBE_ROUND_COUNT: u8 = 3;

#[derive(Debug)]
pub(crate) struct BrokerMeters {
    pub latency: HistogramVec,
    by_id: Mutex<BTreeMap<Option<i32>, Arc<BrokerMeter>>>,
    states: Mutex<Vec<BrokerState>>,
    remaining_probe_rounds: AtomicU8,
}

#[derive(Debug)]
pub struct BrokerMeter {
    name: String,
    responses: BrokerResponses,
    latency_family: HistogramVec,
    /// Produce, then Fetch. Other requests are not timed, so a broker that has only those has no series.
    latency: OnceLock<[Histogram; 2]>,
    recent_latency: Mutex<[RecentMean; 2]>,
}

/// Times one in-flight request. Dropping it records no sample.
#[derive(Debug)]
pub struct LatencyTimer {
    meter: Arc<BrokerMeter>,
    direction: Direction,
    started_at: Instant,
}

impl Default for BrokerMeters {
    fn default() -> Self {
        let help = "Broker response latency of sampled requests. For Fetch, the latency in excess of max_wait_ms.";
        let options = HistogramOpts::new("weir_broker_latency_seconds", help).buckets(LATENCY_BUCKETS.into());
        let latency = HistogramVec::new(options, &["broker", "direction"]).expect("metric and label names are valid");
        Self { latency, by_id: Mutex::default(), states: Mutex::default(), remaining_probe_rounds: AtomicU8::new(0) }
    }
}

impl BrokerMeters {
    pub fn get_or_create(&self, broker_id: Option<i32>) -> Arc<BrokerMeter> {
        Arc::clone(self.by_id.lock().entry(broker_id).or_insert_with(|| {
            let (name, latency_family) =
                (broker_id.map_or("bootstrap".into(), |id| id.to_string()), self.latency.clone());
            let (responses, latency, recent_latency) = Default::default();
            Arc::new(BrokerMeter { name, responses, latency_family, latency, recent_latency })
        }))
    }

    pub fn update_states(&self, now: Instant) {
        let meters = self.by_id.lock().clone();
        let states = meters.into_iter().filter_map(|(broker_id, meter)| {
            let latency_seconds = meter.update_latency();
            Some(BrokerState {
                broker_id,
                name: meter.name.clone(),
                latency_seconds,
                ..meter.responses.advance_tick(now)?
            })
        });
        *self.states.lock() = states.collect();
    }

    pub fn list_states(&self) -> Vec<BrokerState> {
        self.states.lock().clone()
    }

    pub fn request_probes(&self) {
        self.remaining_probe_rounds.store(PROBE_ROUND_COUNT, Relaxed);
    }

    pub fn take_probe_round(&self) -> bool {
        self.remaining_probe_rounds.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
    }
}

impl BrokerMeter {
    /// `started_at` is the earliest time at which a response is expected.
    pub fn start_timer(self: &Arc<Self>, direction: Direction, started_at: Instant) -> LatencyTimer {
        LatencyTimer { meter: Arc::clone(self), direction, started_at }
    }

    /// Counts a connection to the broker until the result is dropped.
    pub fn create_tracker(&self) -> ResponseTracker {
        self.responses.create_tracker()
    }

    /// Records the result of an attempt to connect or to log in: the time of a failure, or `None` for a success.
    pub fn set_failed_at(&self, failed_at: Option<Instant>) {
        self.responses.set_failed_at(failed_at);
    }

    /// Advances the means by one tick, and returns the higher one.
    fn update_latency(&self) -> Option<f64> {
        let mut means = self.recent_latency.lock();
        means.iter_mut().zip(self.latency.get()?).for_each(|(mean, histogram)| mean.update_from_histogram(histogram));
        means.iter().filter_map(RecentMean::compute_mean).reduce(f64::max)
    }
}

impl LatencyTimer {
    pub fn record_latency(self, now: Instant) -> Duration {
        let (meter, latency) = (&self.meter, now.saturating_duration_since(self.started_at));
        let create_series =
            |direction: Direction| meter.latency_family.with_label_values(&[&meter.name, direction.name()]);
        let series = meter.latency.get_or_init(|| [Direction::Produce, Direction::Fetch].map(create_series));
        series[self.direction as usize].observe(latency.as_secs_f64());
        latency
    }
}
