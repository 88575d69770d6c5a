//! What a client does other than transfer bytes: its requests by kind, producer ids, connections and group joins.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use enum_map::{Enum, EnumMap};
use parking_lot::Mutex;

use crate::counter_rate::ArrivalTime;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enum)]
pub enum RequestKind {
    Produce,
    Fetch,
    Metadata,
    OffsetCommit,
    GroupJoin,
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enum)]
pub enum Activity {
    Requests(RequestKind),
    /// Bytes of the responses to requests other than Produce and Fetch.
    ControlResponseBytes,
    ProducerIds,
    Connections,
    /// Connections that closed within seconds.
    ShortConnections,
    /// The short connections that carried one or a few Produce requests.
    ShortProducers,
    /// Fetch requests that do not let the broker wait for records.
    ShortPolls,
    SampledBatches,
    SampledBatchBytes,
    /// Group joins that the coordinator did not ask for.
    UnpromptedJoins,
    /// Group memberships that the member itself ended within seconds.
    ShortMemberships,
}

/// Fewer ticks than start a finding, so that the clients which connect when the proxy starts cannot add up to one.
const MAX_NEW_NAME_TICKS: u32 = 3;

pub type ActivityCounts = EnumMap<Activity, u32>;

/// Where one connection comes from.
#[derive(Debug, PartialEq, Eq)]
pub struct ClientOrigin {
    pub address: IpAddr,
    /// The name and version from ApiVersions, separated by a space. Empty if the client sent none.
    pub library: Box<str>,
}

#[derive(Debug, Default)]
pub(crate) struct ActivityCounters {
    counts: EnumMap<Activity, AtomicU32>,
    pub arrival_times: EnumMap<Activity, ArrivalTime>,
    /// The open connections that have carried each kind of request. `Other` counts all open connections.
    pub open_connections: EnumMap<RequestKind, AtomicU32>,
    /// One bit for the hash of each new connection's address.
    pub address_bits: AtomicU64,
    /// The ticks since these counters were created. Connections use it as their clock.
    pub tick: AtomicU32,
    /// A connection that recently did each kind of work, selected in proportion to its share of that work. `Other`
    /// stands for connecting.
    pub origins: Mutex<EnumMap<RequestKind, Option<Arc<ClientOrigin>>>>,
}

impl Activity {
    /// Whether its rate is shown for each client. Only findings, which examine single ticks, use the others' rates.
    #[inline]
    pub(crate) fn is_estimated(self) -> bool {
        matches!(self, Self::Requests(_) | Self::ControlResponseBytes | Self::ProducerIds | Self::Connections)
    }

    /// Returns the work that [`ActivityCounters::origins`] samples under `kind`.
    pub(crate) fn from_origin_kind(kind: RequestKind) -> Self {
        match kind {
            RequestKind::GroupJoin => Self::ShortMemberships,
            RequestKind::Other => Self::Connections,
            _ => Self::Requests(kind),
        }
    }
}

impl ActivityCounters {
    #[inline]
    pub fn add_count(&self, activity: Activity, amount: usize) {
        let previous = self.counts[activity].fetch_add(amount as u32, Relaxed);
        if activity.is_estimated() {
            self.arrival_times[activity].record_increase(previous.into(), amount as u64);
        }
    }

    pub fn is_new(&self) -> bool {
        self.tick.load(Relaxed) <= MAX_NEW_NAME_TICKS
    }

    /// Returns the counts and resets them to zero.
    pub fn take_counts(&self) -> ActivityCounts {
        let counts = &self.counts;
        EnumMap::from_fn(
            |activity| if counts[activity].load(Relaxed) > 0 { counts[activity].swap(0, Relaxed) } else { 0 },
        )
    }
}
