//! Adds one connection's activity to the counters of its client.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use enum_map::EnumMap;

use crate::activity::{Activity, ActivityCounters, ClientOrigin, RequestKind};
use crate::counters::{Counters, UsageRecorder};

/// One request in this many of each kind is sampled, starting with a connection's first. It divides 256.
const SAMPLE_INTERVAL: u8 = 16;
/// A Java producer that sends one message is closed within about 0.2 s. The limit leaves time for a TLS handshake, a
/// login and a hold.
pub(crate) const MAX_SHORT_CONNECTION_TICKS: u32 = 5;
/// One message may be retried, or be followed by a few others.
const MAX_SHORT_PRODUCER_REQUESTS: u8 = 3;
/// A rebalance takes up to one heartbeat interval, 3 s by default, and a crashing consumer takes seconds to start.
const MAX_SHORT_MEMBERSHIP_TICKS: u32 = 30;
const MAX_LIBRARY_FIELD_BYTES: usize = 48;

/// Counts a connection from [`Self::set_client`] until it is dropped.
#[derive(Debug)]
pub struct ActivityRecorder {
    origin: Arc<ClientOrigin>,
    /// `None` until the client's names are known.
    counters: Option<Arc<Counters>>,
    opened_tick: u32,
    /// Before the client is known, `Other` counts every request. The counts wrap.
    request_counts: EnumMap<RequestKind, u8>,
    /// Bit `kind as u8` is set if the connection is counted in `open_connections[kind]`.
    carried_kinds: u8,
    has_produced_often: bool,
}

impl ActivityRecorder {
    pub fn new(address: IpAddr) -> Self {
        Self {
            origin: Arc::new(ClientOrigin { address: address.to_canonical(), library: Box::default() }),
            counters: None,
            opened_tick: 0,
            request_counts: EnumMap::default(),
            carried_kinds: 0,
            has_produced_often: false,
        }
    }

    /// Keeps only the characters that Kafka allows in `name` and `version`.
    pub fn set_library(&mut self, name: &[u8], version: &[u8]) {
        let [name, version] = [name, version].map(|field| {
            let bytes = field.iter().take(MAX_LIBRARY_FIELD_BYTES);
            String::from_iter(
                bytes.filter(|byte| byte.is_ascii_alphanumeric() || b".-".contains(byte)).map(|byte| *byte as char),
            )
        });
        self.origin =
            Arc::new(ClientOrigin { address: self.origin.address, library: format!("{name} {version}").trim().into() });
    }

    pub fn has_client(&self) -> bool {
        self.counters.is_some()
    }

    /// Counts later activity under the client of `usage`. Only the first call counts a new connection.
    pub fn set_client(&mut self, usage: &UsageRecorder) {
        if self.counters.as_ref().is_some_and(|counters| Arc::ptr_eq(counters, &usage.counters)) {
            return;
        }
        let (activity, age_ticks) = (&usage.counters.activity, self.count_ticks_since(self.opened_tick));
        if !self.has_client() {
            activity.add_count(Activity::Connections, 1);
            activity.add_count(Activity::Requests(RequestKind::Other), self.request_counts[RequestKind::Other].into());
            let address_hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.origin.address);
            activity.address_bits.fetch_or(1 << (address_hash % u64::from(u64::BITS)), Relaxed);
        }
        self.release_open_connections();
        activity.open_connections[RequestKind::Other].fetch_add(1, Relaxed);
        activity.origins.lock()[RequestKind::Other].get_or_insert_with(|| Arc::clone(&self.origin));
        self.carried_kinds = 1 << RequestKind::Other as u8;
        self.opened_tick = activity.tick.load(Relaxed).wrapping_sub(age_ticks);
        self.counters = Some(Arc::clone(&usage.counters));
    }

    /// Returns true if the caller should sample the request's contents.
    #[inline]
    pub fn count_request(&mut self, kind: RequestKind) -> bool {
        let Some(counters) = &self.counters else {
            self.request_counts[RequestKind::Other] = self.request_counts[RequestKind::Other].saturating_add(1);
            return false;
        };
        counters.activity.add_count(Activity::Requests(kind), 1);
        if self.carried_kinds & (1 << kind as u8) == 0 {
            self.carried_kinds |= 1 << kind as u8;
            counters.activity.open_connections[kind].fetch_add(1, Relaxed);
        }
        let index = self.request_counts[kind];
        self.request_counts[kind] = index.wrapping_add(1);
        self.has_produced_often |= kind == RequestKind::Produce && index == MAX_SHORT_PRODUCER_REQUESTS;
        let is_sampled = index.is_multiple_of(SAMPLE_INTERVAL);
        // The members that are forced to rejoin send as many joins as the one that loops.
        if is_sampled && !matches!(kind, RequestKind::GroupJoin | RequestKind::Other) {
            self.record_origin(kind);
        }
        is_sampled
    }

    #[inline]
    pub fn add_count(&self, activity: Activity, amount: usize) {
        self.get_activity().inspect(|counters| counters.add_count(activity, amount));
    }

    /// Returns the current time for [`Self::record_membership_end`].
    pub fn get_age_ticks(&self) -> u32 {
        self.count_ticks_since(self.opened_tick)
    }

    /// Call when a group member ends a membership that began when the connection had the age `start_age_ticks`.
    pub fn record_membership_end(&self, start_age_ticks: u32) {
        if self.get_age_ticks().saturating_sub(start_age_ticks) <= MAX_SHORT_MEMBERSHIP_TICKS {
            self.add_count(Activity::ShortMemberships, 1);
            self.record_origin(RequestKind::GroupJoin);
        }
    }

    fn get_activity(&self) -> Option<&ActivityCounters> {
        Some(&self.counters.as_ref()?.activity)
    }

    fn count_ticks_since(&self, tick: u32) -> u32 {
        self.get_activity().map_or(0, |activity| activity.tick.load(Relaxed).wrapping_sub(tick))
    }

    /// Skips the sample if another connection of the client is recording one.
    fn record_origin(&self, kind: RequestKind) {
        if let Some(mut origins) = self.get_activity().and_then(|activity| activity.origins.try_lock()) {
            origins[kind] = Some(Arc::clone(&self.origin));
        }
    }

    fn release_open_connections(&self) {
        for (kind, count) in self.get_activity().into_iter().flat_map(|activity| &activity.open_connections) {
            if self.carried_kinds & (1 << kind as u8) != 0 {
                count.fetch_sub(1, Relaxed);
            }
        }
    }
}

impl Drop for ActivityRecorder {
    fn drop(&mut self) {
        self.release_open_connections();
        if self.get_age_ticks() <= MAX_SHORT_CONNECTION_TICKS {
            self.add_count(Activity::ShortConnections, 1);
            self.record_origin(RequestKind::Other);
            if self.request_counts[RequestKind::Produce] > 0 && !self.has_produced_often {
                self.add_count(Activity::ShortProducers, 1);
            }
        }
    }
}
