//! The connections that wait on one bucket: their order, and which of them to wake.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use crate::TrafficClass;
use crate::fair_queue::{FairQueue, QueueSequence};

/// Limits the search for a waiter that does not belong to the debtor, because it runs under the bucket's lock.
const MAX_BYPASS_CANDIDATES: usize = 16;

static NEXT_CONNECTION_KEY: AtomicU64 = AtomicU64::new(0);

/// The hashes of a principal and a client.id, which get equal shares of a bucket in that order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ClientKey([u64; 2]);

impl ClientKey {
    pub fn new(principal: &str, client_id: &[u8]) -> Self {
        Self([principal.as_bytes(), client_id].map(|name| BuildHasherDefault::<DefaultHasher>::new().hash_one(name)))
    }
}

/// One connection of a client.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FlowKey {
    pub client: ClientKey,
    pub class: TrafficClass,
    connection: u64,
}

impl FlowKey {
    /// Each call returns a different connection.
    pub fn new(client: ClientKey) -> Self {
        Self { client, class: TrafficClass::Normal, connection: NEXT_CONNECTION_KEY.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn with_class(self, class: TrafficClass) -> Self {
        Self { class, ..self }
    }

    fn to_path(self) -> [u64; 3] {
        let ClientKey([principal, client_id]) = self.client;
        [principal, client_id, self.connection]
    }
}

/// Only the first waiter sets a timer, so every change that makes another waiter first wakes that waiter.
#[derive(Debug, Default)]
pub(crate) struct WaitQueue {
    order: FairQueue,
    waiters: BTreeMap<QueueSequence, QueuedWaiter>,
    by_bypass_size: BTreeSet<(u64, QueueSequence)>,
}

#[derive(Debug)]
struct QueuedWaiter {
    flow: FlowKey,
    waker: Waker,
    /// The request's cost plus its client's excess service, when it was enqueued.
    bypass_size: u64,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// A queued waiter keeps its flow, although a rule change gives its connection a new one.
    pub fn is_first(&self, flow: FlowKey, sequence: QueueSequence) -> bool {
        let flow = self.waiters.get(&sequence).map_or(flow, |waiter| waiter.flow);
        self.order.is_first(&flow.to_path(), sequence)
    }

    pub fn find_oldest(&self) -> Option<QueueSequence> {
        self.waiters.keys().next().copied()
    }

    pub fn insert(&mut self, flow: FlowKey, sequence: QueueSequence, waker: &Waker, bypass_size: u64) {
        if let Entry::Vacant(entry) = self.waiters.entry(sequence) {
            self.order.insert(&flow.to_path(), sequence);
            self.by_bypass_size.insert((bypass_size, sequence));
            entry.insert(QueuedWaiter { flow, waker: waker.clone(), bypass_size });
        }
    }

    /// Returns true if `sequence` was in the queue.
    pub fn remove(&mut self, sequence: QueueSequence) -> bool {
        let Some(QueuedWaiter { flow, bypass_size, .. }) = self.waiters.remove(&sequence) else { return false };
        self.by_bypass_size.remove(&(bypass_size, sequence));
        self.reorder_waiters(|order| order.remove(&flow.to_path(), sequence));
        true
    }

    pub fn advance_to(&mut self, flow: FlowKey) {
        self.order.advance_to(&flow.to_path());
    }

    pub fn charge_flow(&mut self, flow: FlowKey, cost: u64) {
        self.reorder_waiters(|order| order.charge_flow(&flow.to_path(), &[cost; 3]));
    }

    /// Discards all past charges, which leaves the waiters in arrival order.
    pub fn reset_history(&mut self) {
        self.order = FairQueue::default();
        self.waiters.iter().for_each(|(sequence, waiter)| self.order.insert(&waiter.flow.to_path(), *sequence));
        self.wake_first();
    }

    /// Returns the excess service of `client` at the level where it competes with `other`.
    pub fn get_excess_service(&self, ClientKey(client): ClientKey, ClientKey(other): ClientKey) -> u64 {
        self.order.get_excess_service(if client[0] == other[0] { &client } else { &client[..1] })
    }

    pub fn wake_first(&self) {
        self.order.find_first().inspect(|sequence| self.waiters[sequence].waker.wake_by_ref());
    }

    pub fn wake_all(&self) {
        self.waiters.values().for_each(|waiter| waiter.waker.wake_by_ref());
    }

    /// Wakes the smallest waiter of a client other than `debtor`, if its bypass size is at most `max_size`.
    pub fn wake_bypass_candidate(&self, debtor: ClientKey, max_size: u64) {
        let candidates = self.by_bypass_size.range(..=(max_size, QueueSequence::MAX)).take(MAX_BYPASS_CANDIDATES);
        let candidate =
            candidates.map(|(_, sequence)| &self.waiters[sequence]).find(|waiter| waiter.flow.client != debtor);
        candidate.inspect(|waiter| waiter.waker.wake_by_ref());
    }

    fn reorder_waiters(&mut self, update: impl FnOnce(&mut FairQueue)) {
        let previous_first = self.order.find_first();
        update(&mut self.order);
        if self.order.find_first() != previous_first {
            self.wake_first();
        }
    }
}
