//! Tells the meter when the broker's next response is due. A broker handles a connection's requests one at a time, so
//! only the oldest request counts, from when it became the oldest.

use std::time::{Duration, Instant};

use weir_meter::ResponseTracker;
use weir_wire::ApiKey;

pub(super) struct BrokerWait {
    tracker: ResponseTracker,
    /// The longest `max_wait_ms` of the fetches in flight.
    fetch_wait_millis: u32,
    /// Whether a due time is published.
    is_waiting: bool,
    has_new_response: bool,
}

impl BrokerWait {
    pub fn new(tracker: ResponseTracker) -> Self {
        Self { tracker, fetch_wait_millis: 0, is_waiting: false, has_new_response: false }
    }

    #[inline]
    pub fn record_fetch(&mut self, max_wait: Duration, has_requests_in_flight: bool) {
        let previous_millis = if has_requests_in_flight { self.fetch_wait_millis } else { 0 };
        self.fetch_wait_millis = previous_millis.max(max_wait.as_millis() as u32);
    }

    #[inline]
    pub fn record_response(&mut self) {
        self.has_new_response = true;
    }

    /// `awaited_api` is that of the oldest request, if only the broker can be delaying its response.
    #[inline]
    pub fn publish_wait(&mut self, awaited_api: Option<ApiKey>, now: Instant) {
        let max_wait = awaited_api.and_then(|api| self.get_max_wait(api));
        if self.has_new_response || self.is_waiting != max_wait.is_some() {
            self.tracker.publish_times(max_wait.map(|wait| now + wait), self.has_new_response.then_some(now));
            (self.is_waiting, self.has_new_response) = (max_wait.is_some(), false);
        }
    }

    /// Returns how long a healthy broker may park a request. It is `None` if that depends on other clients or on the
    /// request's own timeout, as for JoinGroup, SyncGroup and CreateTopics.
    fn get_max_wait(&self, api: ApiKey) -> Option<Duration> {
        use ApiKey::*;
        match api {
            Fetch | ShareFetch => Some(Duration::from_millis(self.fetch_wait_millis.into())),
            Produce
            | ApiVersions
            | Metadata
            | SaslHandshake
            | SaslAuthenticate
            | FindCoordinator
            | InitProducerId
            | Heartbeat
            | ConsumerGroupHeartbeat
            | ShareGroupHeartbeat
            | OffsetCommit
            | OffsetFetch => Some(Duration::ZERO),
            _ => None,
        }
    }
}
