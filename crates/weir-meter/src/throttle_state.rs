//! Which limits throttle a client, and when they last did.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use enum_map::EnumMap;
use weir_quota::{Limit, Mode, Quotas};

/// How long a refused connection makes its client count as throttled. librdkafka's reconnection backoff is up to 10 s.
const REFUSAL_REPORT_TIME: Duration = Duration::from_secs(12);

/// The state of one client in one direction.
#[derive(Debug, Default)]
pub(crate) struct ThrottleState {
    pub causes: EnumMap<Mode, Option<ThrottleCause>>,
    refused_at: Option<Instant>,
    /// The latest period in which some connection was throttled at every moment.
    last_interval: Option<Range<Instant>>,
}

/// The limit that last throttled a client or, in shadow mode, would have.
#[derive(Debug, Clone)]
pub(crate) struct ThrottleCause {
    pub limit: Arc<dyn Limit>,
    pub ends_at: Instant,
}

impl ThrottleState {
    /// Returns true if `mode` had no cause before.
    pub fn record_cause(&mut self, mode: Mode, limit: &Arc<dyn Limit>, ends_at: Instant) -> bool {
        let previous = self.causes[mode].as_ref().filter(|cause| Arc::ptr_eq(&cause.limit, limit));
        let ends_at = previous.map_or(ends_at, |previous| previous.ends_at.max(ends_at));
        self.causes[mode].replace(ThrottleCause { limit: Arc::clone(limit), ends_at }).is_none()
    }

    pub fn record_refused_connection(&mut self, now: Instant) {
        self.refused_at = Some(now);
    }

    /// Whether limits in `mode` have recently refused a connection.
    pub fn is_refused(&self, mode: Mode, now: Instant) -> bool {
        mode == Mode::Enforce && self.refused_at.is_some_and(|refused_at| now < refused_at + REFUSAL_REPORT_TIME)
    }

    /// Returns the part of one connection's `interval` in which another was throttled too.
    pub fn add_interval(&mut self, interval: Range<Instant>) -> Duration {
        let last = self.last_interval.get_or_insert(interval.start..interval.start);
        let overlap = last.end.min(interval.end).checked_duration_since(last.start.max(interval.start));
        if overlap.is_some() {
            *last = last.start.min(interval.start)..last.end.max(interval.end);
        } else if interval.end > last.end {
            *last = interval;
        }
        overlap.unwrap_or_default()
    }

    /// Call while the client has no connection, since none then waits for a pause to end.
    pub fn cancel_pause(&mut self, now: Instant) {
        if let Some(interval) = self.last_interval.take_if(|interval| interval.end > now)
            // A later end is that of a block.
            && let Some(cause) = self.causes[Mode::Enforce].as_mut().filter(|cause| cause.ends_at <= interval.end)
        {
            cause.ends_at = now;
        }
    }

    /// Replaces the cause's limit with its current version, or removes the cause with its limit. Returns true if it
    /// did either.
    pub fn update_limit(&mut self, mode: Mode, quotas: &Quotas) -> bool {
        let Some(cause) = &mut self.causes[mode] else { return false };
        match quotas.find_current_limit(&cause.limit) {
            Some(limit) => !Arc::ptr_eq(&std::mem::replace(&mut cause.limit, limit), &cause.limit),
            None => {
                self.causes[mode] = None;
                self.refused_at.take_if(|_| mode == Mode::Enforce);
                true
            }
        }
    }
}
