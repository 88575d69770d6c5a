//! The last few seconds of one flow, from which the admin server builds the status.

use std::sync::Arc;

use weir_quota::{Direction, Limit, Mode};

use crate::counters::FlowCounters;
use crate::rates::{MIN_THROTTLED_FRACTION, RecentRates};
use crate::subject::Subject;

/// The recent traffic of one client or topic in one direction.
#[derive(Clone, Copy)]
pub struct ActiveFlow<'a> {
    pub direction: Direction,
    /// The encoded [`Subject`].
    pub(crate) key: &'a [u8],
    pub(crate) counters: &'a FlowCounters,
    pub rates: &'a RecentRates,
}

impl<'a> ActiveFlow<'a> {
    pub fn decode_subject(&self) -> Subject<'a> {
        Subject::from_key(self.key)
    }

    /// Returns the topics that a client has recently used in this direction, and whether it has used more.
    pub fn list_topics(&self) -> (Vec<String>, bool) {
        self.counters.topics.lock().list_names()
    }

    pub fn is_throttled(&self, mode: Mode) -> bool {
        self.rates.get_throttled_fraction(mode) >= MIN_THROTTLED_FRACTION
    }

    pub fn get_throttling_limit(&self, mode: Mode) -> Option<Arc<dyn Limit>> {
        Some(self.is_throttled(mode).then(|| self.counters.get_throttle_cause(mode))??.limit)
    }
}
