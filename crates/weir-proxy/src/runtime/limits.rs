//! Resources that all connections of the process share. Each is taken back from its largest holder when it runs out.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;

use crate::runtime::broker_slots::BrokerSlots;
use crate::runtime::buffer_pool::BufferPool;
use crate::runtime::holder_table::Holder;
use crate::runtime::slots::{ConnectionHandle, Slot, SlotCapacity, SlotTable};
use crate::runtime::socket_memory::{SocketMemory, read_memory_limit};

/// The most sockets that are set aside for connections that are draining or not yet identified.
const MAX_SPARE_CONNECTIONS: usize = 512;
const MAX_HELD_CONNECTIONS: usize = 4096;

pub(crate) struct ProcessLimits {
    pub slot_capacity: SlotCapacity,
    pub slots: Arc<SlotTable>,
    /// One permit for each connection that the process has file descriptors for, including those that are draining.
    pub descriptor_permits: Arc<Semaphore>,
    /// One permit for each new connection that may wait for its client's quota, or for its refusal.
    pub hold_permits: Arc<Semaphore>,
    pub broker_slots: BrokerSlots,
    pub buffer_pool: BufferPool,
    pub socket_memory: SocketMemory,
}

impl ProcessLimits {
    /// `max_open_connections` is the number that the process has file descriptors for.
    pub fn new(max_open_connections: usize) -> Self {
        let spare_count = (max_open_connections / 8).min(MAX_SPARE_CONNECTIONS);
        Self {
            slot_capacity: SlotCapacity { limit: max_open_connections - spare_count, max_undecided: spare_count / 2 },
            slots: Arc::default(),
            descriptor_permits: Arc::new(Semaphore::new(max_open_connections)),
            hold_permits: Arc::new(Semaphore::new((max_open_connections / 8).min(MAX_HELD_CONNECTIONS))),
            broker_slots: BrokerSlots::default(),
            buffer_pool: BufferPool::default(),
            socket_memory: SocketMemory::new(read_memory_limit()),
        }
    }

    /// Whether new connections are about to wait for evicted ones to close.
    pub fn is_short_of_descriptors(&self) -> bool {
        self.descriptor_permits.available_permits() <= self.slot_capacity.max_undecided
    }
}

/// One connection's slots in the process and at its broker.
pub(crate) struct ConnectionSlots<'a> {
    limits: &'a ProcessLimits,
    process: Slot,
    broker: Option<Slot>,
    /// The last result of [`Slot::enforce_limit`].
    is_decided: bool,
    is_identified: bool,
}

impl<'a> ConnectionSlots<'a> {
    pub fn new(limits: &'a ProcessLimits, process: Slot, is_decided: bool) -> Self {
        Self { limits, process, broker: None, is_decided, is_identified: false }
    }

    pub fn limits(&self) -> &'a ProcessLimits {
        self.limits
    }

    pub fn handle(&self) -> &Arc<ConnectionHandle> {
        self.process.handle()
    }

    pub fn holder(&self) -> Holder {
        self.process.holder()
    }

    pub fn is_identified(&self) -> bool {
        self.is_identified
    }

    /// Call when the client's real address, or its principal and client.id, become known.
    pub fn set_holder(&mut self, holder: Holder, now: Instant) {
        self.broker.iter_mut().chain([&mut self.process]).for_each(|slot| slot.set_holder(holder));
        self.is_identified = holder.is_identified();
        self.is_decided = self.is_decided || self.process.enforce_limit(self.limits.slot_capacity, true, now);
    }

    pub fn set_broker(&mut self, address: SocketAddr, now: Instant) {
        self.broker = Some(self.limits.broker_slots.insert_connection(address, &self.process, now));
    }
}
