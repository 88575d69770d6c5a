//! Whether a broker responds. Each connection publishes when its next response is due, and a tick reads all of them, so
//! requests share no state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a broker without connections is listed after its last response, and how long a failure is reported.
const REPORT_TIME: Duration = Duration::from_secs(15);

/// What the proxy has observed of one broker, as of the last tick.
#[derive(Debug, Clone, Default)]
pub struct BrokerState {
    /// `None` for the connections to a bootstrap address.
    pub broker_id: Option<i32>,
    pub name: String,
    /// The higher of the recent mean latencies of Produce and Fetch.
    pub latency_seconds: Option<f64>,
    /// How long a response has been overdue. Zero if none is.
    pub overdue_time: Duration,
    /// Whether the last attempt to connect or to log in failed.
    pub is_failing: bool,
    /// The time since the last response. `None` if there has been none.
    pub response_age: Option<Duration>,
    pub connection_count: usize,
}

/// One connection's wait for its broker.
#[derive(Debug)]
pub struct ResponseTracker(Arc<Mutex<ResponseTimes>>);

#[derive(Debug, Default, Clone, Copy)]
struct ResponseTimes {
    due_at: Option<Instant>,
    received_at: Option<Instant>,
}

/// The trackers of all connections to one broker.
#[derive(Debug, Default)]
pub(crate) struct BrokerResponses {
    /// Separate from [`ResponseHistory::trackers`], so that a new connection does not wait for a tick's scan.
    new_trackers: Mutex<Vec<ResponseTracker>>,
    failed_at: Mutex<Option<Instant>>,
    history: Mutex<ResponseHistory>,
}

#[derive(Debug, Default)]
struct ResponseHistory {
    trackers: Vec<ResponseTracker>,
    received_at: Option<Instant>,
    /// It outlasts the connection, because clients time out and reconnect.
    overdue_since: Option<Instant>,
}

impl ResponseTracker {
    /// `due_at` is when the next response is expected, if one is. `received_at` is the time of a new response.
    pub fn publish_times(&self, due_at: Option<Instant>, received_at: Option<Instant>) {
        let mut times = self.0.lock();
        *times = ResponseTimes { due_at, received_at: received_at.or(times.received_at) };
    }
}

impl BrokerResponses {
    pub fn create_tracker(&self) -> ResponseTracker {
        let times = Arc::default();
        self.new_trackers.lock().push(ResponseTracker(Arc::clone(&times)));
        ResponseTracker(times)
    }

    pub fn set_failed_at(&self, failed_at: Option<Instant>) {
        *self.failed_at.lock() = failed_at;
    }

    /// Returns the fields that concern responses, or `None` if the broker has not been used recently.
    pub fn advance_tick(&self, now: Instant) -> Option<BrokerState> {
        let ResponseHistory { trackers, received_at, overdue_since } = &mut *self.history.lock();
        trackers.append(&mut std::mem::take(&mut self.new_trackers.lock()));
        let mut earliest_due_at = now;
        trackers.retain(|ResponseTracker(times)| {
            let (is_open, times) = (Arc::strong_count(times) > 1, *times.lock());
            *received_at = times.received_at.max(*received_at);
            earliest_due_at = earliest_due_at.min(times.due_at.filter(|_| is_open).unwrap_or(now));
            is_open
        });
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| now < time + REPORT_TIME);
        let is_failing = is_recent(*self.failed_at.lock());
        let is_listed = !trackers.is_empty() || is_failing || is_recent(*received_at);
        overdue_since.take_if(|since| !is_listed || *received_at >= Some(*since));
        let overdue_time = match earliest_due_at < now {
            true => now - earliest_due_at.min(*overdue_since.get_or_insert(earliest_due_at)),
            false => Duration::ZERO,
        };
        is_listed.then(|| BrokerState {
            overdue_time,
            is_failing,
            response_age: received_at.map(|received_at| now.saturating_duration_since(received_at)),
            connection_count: trackers.len(),
            ..BrokerState::default()
        })
    }
}
