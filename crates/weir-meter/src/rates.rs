//! The recent rates of a flow, and recent means of latencies.

use std::time::Duration;

use enum_map::EnumMap;
use prometheus::Histogram;
use weir_quota::{Mode, MovingAverage, Quotas};

use crate::counter_rate::{CounterRate, CounterRates, Tick};
use crate::counters::{CounterKind, CounterValues, ESTIMATED_KINDS, FlowCounters};

/// The weight that earlier samples of a mean keep at each tick.
const DECAY_FACTOR: f32 = 0.6;
/// A flow whose rates are zero is listed until it has been idle for this many ticks.
const MAX_IDLE_TICKS: u32 = 10;
/// The fraction of time from which a flow is reported as throttled.
pub(crate) const MIN_THROTTLED_FRACTION: f32 = 0.02;
/// How long a client that was throttled only once or briefly is expected to be throttled again.
const ISOLATED_THROTTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// The counter rates of one client or topic in one direction.
#[derive(Debug, Default)]
pub struct RecentRates {
    rates: CounterRates<CounterKind>,
    throttled_fractions: EnumMap<Mode, f32>,
    /// Decayed sums of the sampled broker latency, in microseconds, and of the number of samples.
    latency_sums: [MovingAverage<f32>; 2],
    /// `None` before the first tick.
    idle_ticks: Option<u32>,
    has_new_values: bool,
}

/// Whether more of a flow's traffic can be expected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Presence {
    Connected,
    /// The client may have short-lived connections.
    Disconnected,
    /// The client has just closed its last connection, after having been connected for some time.
    Stopped,
}

/// The mean of a histogram's recent observations.
#[derive(Debug, Default)]
pub(crate) struct RecentMean {
    /// The histogram's cumulative sum and count at the previous tick.
    last_totals: (f64, u64),
    sum: MovingAverage,
    count: MovingAverage,
}

impl Presence {
    pub fn advance_rate(self, rate: &mut CounterRate, tick: Tick) {
        if self == Self::Stopped {
            rate.clear_history();
        }
        rate.advance_tick(tick, self == Self::Connected);
    }
}

impl RecentRates {
    /// `values` were taken from `counters`.
    pub(crate) fn add_values(&mut self, mut values: CounterValues, counters: &FlowCounters) {
        use CounterKind::*;
        values[ThrottledTime] = values[ThrottledTime].saturating_sub(values[OverlapTime]);
        for (kind, time) in
            ESTIMATED_KINDS.into_iter().zip(&counters.arrival_times).filter(|(kind, _)| values[*kind] > 0)
        {
            self.rates.get_or_insert(kind).add_amount(values[kind], time);
        }
        for (sum, kind) in self.latency_sums.iter_mut().zip([BrokerTime, LatencySamples]) {
            sum.add_with_decay(values[kind] as f32, 1.0);
        }
        self.has_new_values = true;
    }

    pub(crate) fn advance_tick(&mut self, counters: &FlowCounters, presence: Presence, quotas: &Quotas, tick: Tick) {
        for mode in Mode::ALL {
            self.throttled_fractions[mode] = self.advance_throttling(counters, mode, presence, quotas, tick);
        }
        self.rates.update_all(|kind, rate| {
            if !kind.is_duration() {
                presence.advance_rate(rate, tick);
            }
        });
        self.latency_sums.iter_mut().for_each(|sum| sum.add_with_decay(0.0, DECAY_FACTOR));
        let has_new_values = std::mem::take(&mut self.has_new_values);
        self.idle_ticks = Some(self.idle_ticks.filter(|_| !has_new_values).map_or(0, |ticks| ticks.saturating_add(1)));
    }

    /// Returns the throttled fraction.
    fn advance_throttling(
        &mut self,
        counters: &FlowCounters,
        mode: Mode,
        presence: Presence,
        quotas: &Quotas,
        tick: Tick,
    ) -> f32 {
        let (kind, mut throttle_state) = (CounterKind::from_throttle_mode(mode), counters.throttle_state.lock());
        if throttle_state.as_ref().is_some_and(|state| state.causes[mode].is_some()) {
            self.rates.get_or_insert(kind);
        }
        let Some(rate) = self.rates.get_mut(kind) else { return 0.0 };
        // A topic has throttled time, but no state.
        let (mut is_open, mut is_refused, mut remaining_pause) = (true, false, Duration::ZERO);
        if let Some(state) = throttle_state.as_mut() {
            if state.update_limit(mode, quotas) {
                rate.clear_history();
            }
            if presence != Presence::Connected {
                state.cancel_pause(tick.now);
            }
            if presence == Presence::Stopped {
                *rate = CounterRate::default();
            }
            let Some(cause) = &state.causes[mode] else {
                *rate = CounterRate::default();
                return 0.0;
            };
            is_open = tick.now < cause.ends_at + ISOLATED_THROTTLE_TIMEOUT;
            (is_refused, remaining_pause) = (state.is_refused(mode, tick.now), cause.ends_at - tick.now);
        }
        drop(throttle_state);
        rate.advance_tick(tick, is_open);
        match rate.rate() / 1e6 {
            _ if is_refused => 1.0,
            // A pause is counted in full when it is sent, and can outlast that estimate.
            fraction @ ..MIN_THROTTLED_FRACTION => fraction.max(remaining_pause.div_duration_f32(tick.elapsed)),
            fraction => fraction,
        }
        .min(1.0)
    }

    /// Whether the flow has had a tick, and has rates or recent traffic.
    pub(crate) fn is_active(&self) -> bool {
        self.idle_ticks.is_some_and(|ticks| ticks < MAX_IDLE_TICKS)
            || self.rates.has_rate()
            || self.throttled_fractions.values().any(|fraction| *fraction > 0.0)
    }

    /// Whether no later estimate depends on this value.
    pub(crate) fn is_empty(&self) -> bool {
        !self.is_active() && self.rates.is_empty()
    }

    /// Returns the increase per second of `Bytes`, `Requests` or `Refusals`.
    pub fn get_rate(&self, kind: CounterKind) -> f32 {
        self.rates.get_rate(kind)
    }

    /// Returns the mean broker latency in seconds, or `None` if there has been no sample for about 40 s.
    pub fn get_broker_latency(&self) -> Option<f32> {
        let [micros, sample_count] = self.latency_sums.map(MovingAverage::get);
        (sample_count > 1e-9).then(|| micros / sample_count / 1e6)
    }

    /// Returns the fraction of time, from 0 to 1, in which limits in `mode` throttled any of the flow's connections.
    pub fn get_throttled_fraction(&self, mode: Mode) -> f32 {
        self.throttled_fractions[mode]
    }
}

impl RecentMean {
    /// Advances the mean by one tick.
    pub fn update_from_histogram(&mut self, histogram: &Histogram) {
        let (sum, count) = (histogram.get_sample_sum(), histogram.get_sample_count());
        let (last_sum, last_count) = std::mem::replace(&mut self.last_totals, (sum, count));
        self.sum.add_with_decay(sum - last_sum, DECAY_FACTOR.into());
        self.count.add_with_decay(count as f64 - last_count as f64, DECAY_FACTOR.into());
    }

    /// Returns `None` if no observation is recent.
    pub fn compute_mean(&self) -> Option<f64> {
        (self.count.get() > 0.01).then(|| self.sum.get() / self.count.get())
    }
}
