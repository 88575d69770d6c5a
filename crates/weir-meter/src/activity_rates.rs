//! A client's activity per second, and the broker time that it costs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use enum_map::EnumMap;
use weir_quota::{Direction, Key, MovingAverage};

use crate::activity::{Activity, ActivityCounters, ActivityCounts, ClientOrigin, RequestKind};
use crate::counter_rate::{CounterRates, Tick};
use crate::rates::Presence;

/// The weight of the newest tick in an average.
const SAMPLE_WEIGHT: f32 = 0.4;
const MAX_IDLE_TICKS: u32 = 10;

/// The activity of one client, or the sum over several.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ActivityRates {
    pub rates: EnumMap<Activity, f32>,
    /// Bytes per second of Produce requests and Fetch responses.
    pub byte_rates: EnumMap<Direction, f32>,
    /// See [`ActivityCounters::open_connections`].
    pub open_connections: EnumMap<RequestKind, u32>,
    /// See [`ActivityCounters::address_bits`].
    pub(crate) address_bits: u64,
    /// See [`ActivityCounters::origins`].
    pub origins: EnumMap<RequestKind, Option<Arc<ClientOrigin>>>,
}

/// Exists while a client has recent activity.
#[derive(Debug, Default)]
pub(crate) struct RecentActivity {
    counts: ActivityCounts,
    byte_counts: EnumMap<Direction, f32>,
    /// A decayed average. It is noisy for one client, but sums correctly over short-lived ones.
    pub average: ActivityRates,
    estimates: CounterRates<Activity>,
    idle_ticks: u32,
}

impl ActivityRates {
    pub fn get_request_rate(&self, kind: RequestKind) -> f32 {
        self.rates[Activity::Requests(kind)]
    }

    pub fn sum_request_rates(&self) -> f32 {
        self.open_connections.iter().map(|(kind, _)| self.get_request_rate(kind)).sum()
    }

    /// Whether its short-lived producers are idempotent.
    pub fn has_new_producer_ids(&self) -> bool {
        self.rates[Activity::ProducerIds] > 0.5 * self.rates[Activity::ShortProducers]
    }

    /// Returns the mean size of the sampled record batches, or `None` without a recent sample.
    pub fn compute_batch_bytes(&self) -> Option<f32> {
        let batch_rate = self.rates[Activity::SampledBatches];
        (batch_rate > 0.0).then(|| self.rates[Activity::SampledBatchBytes] / batch_rate)
    }

    /// Returns the percentage of one broker thread that `request_percentage` would charge. That model knows only
    /// Produce, Fetch and other requests, so a commit, which the broker appends to a log, also costs an empty Produce.
    /// A new connection costs one request.
    pub fn estimate_broker_percentage(&self) -> f32 {
        let compute_nanos = |direction, request_rate: f32, byte_rate: f32| {
            let request_bytes = if request_rate > 0.0 { byte_rate / request_rate } else { 0.0 };
            request_rate * Key::RequestPercentage.compute_request_cost(direction, request_bytes as u64) as f32
        };
        let [produce_rate, fetch_rate, commit_rate] =
            [RequestKind::Produce, RequestKind::Fetch, RequestKind::OffsetCommit]
                .map(|kind| self.get_request_rate(kind));
        let other_rate = self.sum_request_rates() - produce_rate - fetch_rate + self.rates[Activity::Connections];
        let nanos = compute_nanos(Direction::Produce, produce_rate + commit_rate, self.byte_rates[Direction::Produce])
            + compute_nanos(Direction::Fetch, fetch_rate, self.byte_rates[Direction::Fetch])
            + compute_nanos(Direction::Other, other_rate.max(0.0), self.rates[Activity::ControlResponseBytes]);
        nanos / 1e7
    }

    /// Adds another client's activity. For each kind of request, the origin of the busier one is kept.
    pub(crate) fn add_client(&mut self, other: &Self) {
        for (kind, origin) in &other.origins {
            let activity = Activity::from_origin_kind(kind);
            if origin.is_some() && (self.origins[kind].is_none() || other.rates[activity] > self.rates[activity]) {
                self.origins[kind].clone_from(origin);
            }
            self.open_connections[kind] += other.open_connections[kind];
        }
        self.rates.iter_mut().for_each(|(activity, rate)| *rate += other.rates[activity]);
        self.byte_rates.iter_mut().for_each(|(direction, rate)| *rate += other.byte_rates[direction]);
        self.address_bits |= other.address_bits;
    }

    /// Moves the rates toward those of `sample`, and takes its connections and origins.
    pub(crate) fn add_sample(&mut self, sample: &Self) {
        let average = |old: f32, new: f32| {
            let mut average = MovingAverage::new(old);
            average.add_sample(new, SAMPLE_WEIGHT);
            average.get()
        };
        *self = Self {
            rates: self.rates.map(|activity, rate| average(rate, sample.rates[activity])),
            byte_rates: self.byte_rates.map(|direction, rate| average(rate, sample.byte_rates[direction])),
            // Only the ticks in which a family's member was active have its origin.
            origins: EnumMap::from_fn(|kind| sample.origins[kind].clone().or(self.origins[kind].take())),
            ..*sample
        };
    }
}

impl RecentActivity {
    pub fn add_counts(&mut self, counts: &ActivityCounts, counters: &ActivityCounters) {
        for (activity, &count) in counts.iter().filter(|(activity, count)| activity.is_estimated() && **count > 0) {
            self.estimates.get_or_insert(activity).add_amount(count.into(), &counters.arrival_times[activity]);
        }
        self.counts.iter_mut().for_each(|(activity, count)| *count = count.saturating_add(counts[activity]));
        self.idle_ticks = 0;
    }

    pub fn add_bytes(&mut self, direction: Direction, byte_count: u64) {
        self.byte_counts[direction] += byte_count as f32;
        self.idle_ticks = 0;
    }

    /// Returns the rates of the tick that has ended.
    pub fn advance_tick(&mut self, counters: &ActivityCounters, presence: Presence, tick: Tick) -> ActivityRates {
        self.estimates.update_all(|_, rate| presence.advance_rate(rate, tick));
        let seconds = tick.elapsed.as_secs_f32();
        let sample = ActivityRates {
            rates: std::mem::take(&mut self.counts).map(|_, count| count as f32 / seconds),
            byte_rates: std::mem::take(&mut self.byte_counts).map(|_, count| count / seconds),
            open_connections: EnumMap::from_fn(|kind| counters.open_connections[kind].load(Relaxed)),
            address_bits: counters.address_bits.swap(0, Relaxed),
            origins: counters.origins.lock().clone(),
        };
        self.average.add_sample(&sample);
        self.idle_ticks += 1;
        sample
    }

    /// Returns the client's own rates, with the `byte_rates` of its flows.
    pub fn estimate_rates(&self, byte_rates: EnumMap<Direction, f32>) -> ActivityRates {
        let get_rate = |activity: Activity, average| match activity.is_estimated() {
            true => self.estimates.get_rate(activity),
            false => average,
        };
        let rates = self.average.rates.map(get_rate);
        ActivityRates { rates, byte_rates, ..self.average.clone() }
    }

    /// Whether no later estimate depends on this value.
    pub fn is_empty(&self) -> bool {
        self.is_idle() && self.estimates.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.idle_ticks > MAX_IDLE_TICKS
    }
}
