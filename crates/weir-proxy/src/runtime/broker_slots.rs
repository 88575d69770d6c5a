//! The connections that each broker has accepted. A broker counts them all against one address, the proxy's, for its
//! `max.connections.per.ip`.
//!
//! No limit is stored. Each connection is attempted, so a raised limit takes effect immediately.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::close::SlotLimit;
use crate::runtime::holder_table::Holder;
use crate::runtime::slots::{ConnectionHandle, Slot, SlotTable};

/// The interval between evictions while the broker accepts no connection in return.
const UNCONFIRMED_EVICTION_INTERVAL: Duration = Duration::from_secs(1);
/// How long after an eviction an accepted connection confirms that evictions help.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_EVICTION_CREDIT: u32 = 64;

#[derive(Default)]
pub(crate) struct BrokerSlots(Mutex<HashMap<SocketAddr, Broker>>);

#[derive(Default)]
struct Broker {
    table: Arc<SlotTable>,
    last_evicted_at: Option<Instant>,
    /// The evictions that may start now. A load balancer with no backend also closes connections after accepting them.
    eviction_credit: u32,
}

pub(crate) enum Reclaim {
    /// The slot is free once the handle has been dropped.
    Evicted(Weak<ConnectionHandle>),
    /// Earlier evictions have not been confirmed yet.
    RetryLater,
    /// The newcomer is the largest holder.
    Refused(SlotLimit),
}

impl BrokerSlots {
    pub fn count_connections(&self, address: SocketAddr) -> usize {
        self.0.lock().get(&address).map_or(0, |broker| broker.table.connection_count())
    }

    pub fn insert_connection(&self, address: SocketAddr, process_slot: &Slot, now: Instant) -> Slot {
        let mut brokers = self.0.lock();
        if !brokers.contains_key(&address) {
            brokers.retain(|_, broker| Arc::strong_count(&broker.table) > 1);
        }
        let broker = brokers.entry(address).or_default();
        broker.eviction_credit = MAX_EVICTION_CREDIT.min(broker.eviction_credit + 2);
        broker.expire_credit(now);
        broker.table.insert_connection(process_slot.handle(), process_slot.holder())
    }

    /// Call when the broker at `address` closes new connections without reading from them.
    pub fn reclaim_slot(
        &self,
        address: SocketAddr,
        newcomer: Holder,
        client_id: Option<&[u8]>,
        now: Instant,
    ) -> Reclaim {
        let mut brokers = self.0.lock();
        let broker = brokers.entry(address).or_default();
        broker.expire_credit(now);
        if broker.eviction_credit == 0 && broker.has_evicted_within(UNCONFIRMED_EVICTION_INTERVAL, now) {
            return Reclaim::RetryLater;
        }
        let limit = SlotLimit::Broker(broker.table.connection_count());
        let Some(victim) = broker.table.evict_for_new_connection(newcomer, client_id, limit, now) else {
            return Reclaim::Refused(limit);
        };
        (broker.eviction_credit, broker.last_evicted_at) = (broker.eviction_credit.saturating_sub(1), Some(now));
        Reclaim::Evicted(victim)
    }
}

impl Broker {
    fn has_evicted_within(&self, interval: Duration, now: Instant) -> bool {
        self.last_evicted_at.is_some_and(|evicted_at| now < evicted_at + interval)
    }

    fn expire_credit(&mut self, now: Instant) {
        if !self.has_evicted_within(CONFIRMATION_TIMEOUT, now) {
            self.eviction_credit = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::holder_table::create_holder;

    #[test]
    fn evictions_are_limited_until_broker_accepts_a_connection() {
        let (brokers, address, start) = (BrokerSlots::default(), "10.0.0.9:9092".parse().unwrap(), crate::clock::now());
        let open_connection = |now| {
            let slot =
                Arc::<SlotTable>::default().insert_connection(&ConnectionHandle::new(now), create_holder(1, "", ""));
            brokers.insert_connection(address, &slot, now)
        };
        let count_evictions = |now| {
            let outcomes = (0..10).map(|_| brokers.reclaim_slot(address, create_holder(2, "", ""), None, now));
            outcomes.filter(|outcome| matches!(outcome, Reclaim::Evicted(_))).count()
        };
        let _slots: Vec<_> = (0..50).map(|_| open_connection(start)).collect();
        let later = start + UNCONFIRMED_EVICTION_INTERVAL;
        assert_eq!([start, start, later].map(count_evictions), [1, 0, 1]);

        let _slot = open_connection(later);
        assert_eq!(count_evictions(later), 2);
    }
}
