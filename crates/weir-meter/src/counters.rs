//! The atomic counters that the data path increments and the aggregator drains.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use enum_map::{Enum, EnumMap};
use parking_lot::Mutex;
use weir_quota::{Direction, Limit, Mode};

use crate::activity::{Activity, ActivityCounters};
use crate::client_topics::ClientTopics;
use crate::counter_rate::ArrivalTime;
use crate::subject::Subject;
use crate::throttle_state::{ThrottleCause, ThrottleState};

/// Durations are counted in microseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enum)]
pub enum CounterKind {
    Bytes,
    Requests,
    WaitTime,
    PauseTime,
    ThrottledTime,
    Refusals,
    ShadowRequests,
    ShadowWaitTime,
    LatencySamples,
    BrokerTime,
    /// The part of `ThrottledTime` in which another connection of the client was throttled too.
    OverlapTime,
}

/// The counters whose recent rate is estimated.
pub(crate) const ESTIMATED_KINDS: [CounterKind; 5] = {
    use CounterKind::*;
    [Bytes, Requests, Refusals, ThrottledTime, ShadowWaitTime]
};

pub(crate) type CounterValues = EnumMap<CounterKind, u64>;

#[derive(Debug)]
pub(crate) struct Counters {
    /// The encoded [`Subject`].
    pub key: Arc<[u8]>,
    /// Each is allocated at its first use, since few subjects use every direction.
    flows: EnumMap<Direction, OnceLock<Box<FlowCounters>>>,
    pub activity: ActivityCounters,
}

/// The counters of one subject in one direction.
#[derive(Debug, Default)]
pub(crate) struct FlowCounters {
    values: EnumMap<CounterKind, AtomicU64>,
    /// Indexed like [`ESTIMATED_KINDS`].
    pub arrival_times: [ArrivalTime; ESTIMATED_KINDS.len()],
    /// Allocated when the flow is first throttled.
    pub throttle_state: Mutex<Option<Box<ThrottleState>>>,
    pub topics: Mutex<ClientTopics>,
}

impl CounterKind {
    /// Returns the counter of the throttle time that limits in `mode` cause.
    pub(crate) fn from_throttle_mode(mode: Mode) -> Self {
        match mode {
            Mode::Enforce => Self::ThrottledTime,
            Mode::Shadow => Self::ShadowWaitTime,
        }
    }

    /// Returns the index in [`ESTIMATED_KINDS`].
    #[inline]
    fn find_estimator_index(self) -> Option<usize> {
        ESTIMATED_KINDS.iter().position(|kind| *kind == self)
    }

    pub(crate) fn is_duration(self) -> bool {
        matches!(self, Self::WaitTime | Self::PauseTime | Self::ThrottledTime | Self::ShadowWaitTime | Self::BrokerTime)
    }
}

impl Counters {
    pub fn new(key: Arc<[u8]>) -> Self {
        Self { key, flows: EnumMap::default(), activity: ActivityCounters::default() }
    }

    pub fn decode_subject(&self) -> Subject<'_> {
        Subject::from_key(&self.key)
    }

    /// Yields the directions that have been used.
    pub fn iter_flows(&self) -> impl Iterator<Item = (Direction, &FlowCounters)> {
        self.flows.iter().filter_map(|(direction, flow)| Some((direction, &**flow.get()?)))
    }
}

impl FlowCounters {
    /// Returns the values and resets them to zero.
    pub fn take_values(&self) -> CounterValues {
        // Most counters are zero. Unlike a swap, a load does not invalidate the writing core's cache line.
        let counters = &self.values;
        EnumMap::from_fn(|kind| if counters[kind].load(Relaxed) > 0 { counters[kind].swap(0, Relaxed) } else { 0 })
    }

    pub fn get_throttle_cause(&self, mode: Mode) -> Option<ThrottleCause> {
        self.throttle_state.lock().as_ref()?.causes[mode].clone()
    }
}

/// A handle to the counters of one client or topic in one direction.
#[derive(Debug, Clone)]
pub struct UsageRecorder {
    pub(crate) counters: Arc<Counters>,
    direction: Direction,
}

impl UsageRecorder {
    pub(crate) fn new(counters: Arc<Counters>, direction: Direction) -> Self {
        Self { counters, direction }
    }

    pub fn direction(&self) -> Direction {
        self.direction
    }

    pub fn add_bytes(&self, byte_count: usize) {
        self.add_count(CounterKind::Bytes, byte_count as u64);
    }

    pub fn add_requests(&self, request_count: u64) {
        self.add_count(CounterKind::Requests, request_count);
    }

    /// Records one new producer id of the client.
    pub fn add_producer_id(&self) {
        self.counters.activity.add_count(Activity::ProducerIds, 1);
    }

    /// Records time for which the proxy delayed a request.
    pub fn add_wait(&self, wait_time: Duration) {
        self.add_duration(CounterKind::WaitTime, wait_time);
    }

    /// Records a pause sent in `throttle_time_ms`. A client that honors it is rarely delayed by the proxy.
    pub fn add_pause(&self, pause_time: Duration) {
        self.add_duration(CounterKind::PauseTime, pause_time);
    }

    /// Records time for which a connection was delayed, paused or both.
    pub fn add_throttled_time(&self, throttled_time: Duration) {
        self.add_duration(CounterKind::ThrottledTime, throttled_time);
    }

    /// Like [`Self::add_throttled_time`]. The throttled fraction counts once what several connections record.
    pub fn add_throttled_interval(&self, interval: Range<Instant>) {
        if !interval.is_empty() {
            self.add_throttled_time(interval.end - interval.start);
            self.add_duration(
                CounterKind::OverlapTime,
                self.update_throttle_state(|state| state.add_interval(interval)),
            );
        }
    }

    /// Records one request that a shadow rule would have delayed by `wait_time`.
    pub fn add_shadow_wait(&self, wait_time: Duration) {
        self.add_duration(CounterKind::ShadowWaitTime, wait_time);
        self.add_count(CounterKind::ShadowRequests, 1);
    }

    pub fn add_refusal(&self) {
        self.add_count(CounterKind::Refusals, 1);
    }

    /// Records that `limit` has refused or closed a connection. The client then counts as fully throttled for longer
    /// than its backoff. `ends_at` is as in [`Self::record_throttle_cause`].
    pub fn add_refused_connection(&self, limit: &Arc<dyn Limit>, ends_at: Instant, now: Instant) {
        self.record_throttle_cause(Mode::Enforce, limit, ends_at);
        self.update_throttle_state(|state| state.record_refused_connection(now));
        self.add_refusal();
    }

    pub fn add_broker_time(&self, latency: Duration) {
        self.add_duration(CounterKind::BrokerTime, latency);
        self.add_count(CounterKind::LatencySamples, 1);
    }

    /// Attributes subsequent throttle time and refusals to `limit`. Returns true if `mode` had no cause before.
    pub fn record_throttle_cause(&self, mode: Mode, limit: &Arc<dyn Limit>, ends_at: Instant) -> bool {
        self.update_throttle_state(|state| state.record_cause(mode, limit, ends_at))
    }

    fn update_throttle_state<T>(&self, update: impl FnOnce(&mut ThrottleState) -> T) -> T {
        update(self.get_flow().throttle_state.lock().get_or_insert_default())
    }

    #[inline]
    pub(crate) fn get_flow(&self) -> &FlowCounters {
        self.counters.flows[self.direction].get_or_init(Box::default)
    }

    fn add_duration(&self, kind: CounterKind, duration: Duration) {
        if !duration.is_zero() {
            self.add_count(kind, duration.as_micros() as u64);
        }
    }

    #[inline]
    fn add_count(&self, kind: CounterKind, amount: u64) {
        let flow = self.get_flow();
        let previous = flow.values[kind].fetch_add(amount, Relaxed);
        if let Some(index) = kind.find_estimator_index() {
            flow.arrival_times[index].record_increase(previous, amount);
        }
    }
}
