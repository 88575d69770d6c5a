//! The memory for large requests that must be buffered whole. A request that does not fit waits in its socket, and takes
//! memory back only from requests that their clients have stopped sending.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::runtime::holder_table::{Holder, HolderTable};
use crate::settings::MAX_BUFFERED_BYTES;

/// The rest of the pool is for clients that have no other request waiting.
const MAX_SHARED_BYTES: usize = MAX_BUFFERED_BYTES / 4 * 3;
/// How long a request may stay incomplete before it can be evicted.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// The lock is taken only while a request is waiting or stalled.
#[derive(Default)]
pub(crate) struct BufferPool {
    used_bytes: AtomicUsize,
    has_waiters: AtomicBool,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    next_id: u64,
    queue: BTreeMap<(Instant, u64), Waker>,
    waiting: HolderTable<()>,
    stalled: HolderTable<Waker>,
    /// The size of the requests that have been evicted, and have not released their memory yet.
    evicted_bytes: usize,
}

pub(crate) struct QueuePosition {
    holder: Holder,
    key: (Instant, u64),
    max_used_bytes: usize,
}

pub(crate) struct StalledRequest {
    holder: Holder,
    id: u64,
    bytes: usize,
}

impl BufferPool {
    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(SeqCst)
    }

    /// Fails if the caller must [join the queue](Self::join_queue).
    pub fn try_acquire(&self, bytes: usize) -> bool {
        !self.has_waiters.load(SeqCst) && self.try_add_bytes(bytes, MAX_SHARED_BYTES)
    }

    fn try_add_bytes(&self, bytes: usize, max_used_bytes: usize) -> bool {
        let add_bytes = |used_bytes| Some(used_bytes + bytes).filter(|sum| *sum <= max_used_bytes);
        self.used_bytes.try_update(SeqCst, SeqCst, add_bytes).is_ok()
    }

    pub fn release_bytes(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, SeqCst);
        if self.has_waiters.load(SeqCst) {
            self.state.lock().wake_first_waiter();
        }
    }

    /// Requests are served in order of arrival, each delayed by the time that its holder's earlier ones could stall for.
    pub fn join_queue(&self, holder: Holder, bytes: usize, waker: Waker, now: Instant) -> QueuePosition {
        let mut state = self.state.lock();
        let [address_bytes, _, client_bytes] = state.waiting.get_totals(holder);
        let delay = STALL_TIMEOUT.mul_f64((address_bytes + 2 * client_bytes) as f64 / MAX_SHARED_BYTES as f64);
        let key = (now + delay, state.allocate_id());
        state.queue.insert(key, waker);
        state.waiting.insert_entry(holder, key.1, bytes, ());
        self.has_waiters.store(true, SeqCst);
        let max_used_bytes = if client_bytes == 0 { MAX_BUFFERED_BYTES } else { MAX_SHARED_BYTES };
        QueuePosition { holder, key, max_used_bytes }
    }

    /// Acquires `bytes` if `position` is first in the queue and they fit. Otherwise its waker will be woken.
    pub fn poll_acquire(&self, position: &QueuePosition, bytes: usize) -> bool {
        let mut state = self.state.lock();
        if state.queue.keys().next() != Some(&position.key) {
            return false;
        }
        let is_acquired = self.try_add_bytes(bytes, position.max_used_bytes);
        while !is_acquired
            && self.used_bytes() + bytes > position.max_used_bytes + state.evicted_bytes
            && state.evict_stalled_request().is_some()
        {}
        is_acquired
    }

    pub fn leave_queue(&self, position: QueuePosition) {
        let mut state = self.state.lock();
        state.queue.remove(&position.key);
        state.waiting.remove_entry(position.holder, position.key.1);
        self.has_waiters.store(!state.queue.is_empty(), SeqCst);
        state.wake_first_waiter();
    }

    /// Makes a request of `bytes` eligible for eviction, which wakes `waker`.
    pub fn insert_stalled(&self, holder: Holder, bytes: usize, waker: Waker) -> StalledRequest {
        let mut state = self.state.lock();
        let id = state.allocate_id();
        state.stalled.insert_entry(holder, id, bytes, waker);
        state.wake_first_waiter();
        StalledRequest { holder, id, bytes }
    }

    pub fn is_evicted(&self, request: &StalledRequest) -> bool {
        !self.state.lock().stalled.has_entry(request.holder, request.id)
    }

    pub fn remove_stalled(&self, request: StalledRequest) {
        let mut state = self.state.lock();
        if state.stalled.remove_entry(request.holder, request.id).is_none() {
            state.evicted_bytes -= request.bytes;
            state.wake_first_waiter();
        }
    }
}

impl PoolState {
    fn allocate_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn wake_first_waiter(&self) {
        self.queue.values().take(1).for_each(Waker::wake_by_ref);
    }

    /// Evicts the oldest stalled request of the largest holder.
    fn evict_stalled_request(&mut self) -> Option<()> {
        let holder = self.stalled.find_largest_holder()?;
        let (id, _) = self.stalled.list_entries(holder, 0).next()?;
        let (bytes, waker) = self.stalled.remove_entry(holder, id)?;
        self.evicted_bytes += bytes;
        waker.wake();
        Some(())
    }
}
