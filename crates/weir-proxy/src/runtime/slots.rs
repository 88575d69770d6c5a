//! Chooses the connection to close when connection slots run out: the process's, or those that a broker allows the
//! proxy's address.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::close::SlotLimit;
use crate::runtime::holder_table::{Holder, HolderTable};

/// Longer than the default interval between a consumer's heartbeats.
const MIN_IDLE_TIME: Duration = Duration::from_secs(6);
/// The number of a holder's connections that one eviction compares.
const SAMPLE_SIZE: usize = 16;
const BUSY: u64 = u64::MAX;

/// The part of a connection that other threads can see. The connection updates it without a lock.
pub(crate) struct ConnectionHandle {
    /// Increases with the time of the accept.
    id: u64,
    accepted_at: Instant,
    /// When it became idle, in milliseconds after `accepted_at`, or [`BUSY`].
    idle_since_millis: AtomicU64,
    eviction: OnceLock<SlotLimit>,
    waker: Mutex<Option<Waker>>,
}

impl ConnectionHandle {
    pub fn new(now: Instant) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, idle_since_millis) = (NEXT_ID.fetch_add(1, Relaxed), AtomicU64::new(0));
        Arc::new(Self { id, accepted_at: now, idle_since_millis, eviction: OnceLock::new(), waker: Mutex::new(None) })
    }

    /// `waker` is woken by an eviction, and when the client may have become blocked.
    pub fn set_waker(&self, waker: Waker) {
        *self.waker.lock() = Some(waker);
    }

    pub fn wake_task(&self) {
        self.waker.lock().iter().for_each(Waker::wake_by_ref);
    }

    /// `None` while a request is in progress.
    pub fn set_idle_since(&self, time: Option<Instant>) {
        let millis = time.map_or(BUSY, |time| (time - self.accepted_at).as_millis() as u64);
        self.idle_since_millis.store(millis, Relaxed);
    }

    pub fn get_idle_time(&self, now: Instant) -> Option<Duration> {
        let millis = Some(self.idle_since_millis.load(Relaxed)).filter(|millis| *millis != BUSY)?;
        Some(now - (self.accepted_at + Duration::from_millis(millis)))
    }

    pub fn accepted_at(&self) -> Instant {
        self.accepted_at
    }

    /// The limit for which the connection must close, if it must.
    pub fn eviction(&self) -> Option<SlotLimit> {
        self.eviction.get().copied()
    }

    fn is_idle(&self, now: Instant) -> bool {
        self.get_idle_time(now) >= Some(MIN_IDLE_TIME)
    }
}

/// The connections that share one limit. A connection stops counting as soon as it is evicted.
#[derive(Default)]
pub(crate) struct SlotTable(Mutex<TableState>);

#[derive(Default)]
struct TableState {
    holder_table: HolderTable<Arc<ConnectionHandle>>,
    /// The id at which the next sample starts, so that busy connections do not hide idle ones behind them.
    cursor: u64,
}

/// A connection's entry in a [`SlotTable`], until it is dropped.
pub(crate) struct Slot {
    table: Arc<SlotTable>,
    handle: Arc<ConnectionHandle>,
    holder: Holder,
}

#[derive(Clone, Copy)]
pub(crate) struct SlotCapacity {
    pub limit: usize,
    /// How many connections over `limit` may wait to be identified.
    pub max_undecided: usize,
}

impl SlotTable {
    pub fn insert_connection(self: &Arc<Self>, handle: &Arc<ConnectionHandle>, holder: Holder) -> Slot {
        self.0.lock().holder_table.insert_entry(holder, handle.id, 1, Arc::clone(handle));
        Slot { table: Arc::clone(self), handle: Arc::clone(handle), holder }
    }

    pub fn list_handles(&self) -> Vec<Weak<ConnectionHandle>> {
        self.0.lock().holder_table.list_values().map(Arc::downgrade).collect()
    }

    pub fn connection_count(&self) -> usize {
        self.0.lock().holder_table.total()
    }

    /// Evicts a connection in favour of one that is not in the table, and has not logged in. Returns `None` if
    /// `requester` is itself the largest holder, and has no idle connection.
    pub fn evict_for_new_connection(
        &self,
        requester: Holder,
        client_id: Option<&[u8]>,
        limit: SlotLimit,
        now: Instant,
    ) -> Option<Weak<ConnectionHandle>> {
        let mut state = self.0.lock();
        let largest = state.holder_table.find_largest_holder()?;
        let requester = match client_id {
            Some(id) if largest.has_same_address(requester) && largest.is_identified() => largest.with_client_id(id),
            _ => requester,
        };
        let (holder, id) = state.select_victim(requester, None, now)?;
        state.evict_connection(holder, id, limit)
    }
}

impl TableState {
    /// `requester_id` is `None` if the requester is not in the table.
    fn select_victim(&mut self, requester: Holder, requester_id: Option<u64>, now: Instant) -> Option<(Holder, u64)> {
        let (holder_table, cursor) = (&self.holder_table, self.cursor);
        let largest = holder_table.find_largest_holder()?;
        let list_others =
            |holder, first_id| holder_table.list_entries(holder, first_id).filter(|(id, _)| Some(*id) != requester_id);
        // Until a requester is identified, it may be any of the clients at its address.
        let is_larger = (requester.is_identified() || !largest.has_same_address(requester))
            && holder_table.is_larger(largest, requester, requester_id.is_none().into());

        let unidentified = largest.to_unidentified();
        if let Some((id, oldest)) = list_others(unidentified, 0).next()
            && (oldest.is_idle(now) || (largest == unidentified && (is_larger || requester == unidentified)))
        {
            return Some((unidentified, id));
        }
        let sample = || list_others(largest, cursor).chain(list_others(largest, 0)).take(SAMPLE_SIZE);
        let (id, most_idle) = sample().max_by_key(|(_, handle)| handle.get_idle_time(now))?;
        let is_idle = most_idle.is_idle(now);
        if !is_idle {
            self.cursor = sample().last()?.0 + 1;
        }
        (is_idle || is_larger).then_some((largest, id))
    }

    fn evict_connection(&mut self, holder: Holder, id: u64, limit: SlotLimit) -> Option<Weak<ConnectionHandle>> {
        let (_, handle) = self.holder_table.remove_entry(holder, id)?;
        handle.eviction.get_or_init(|| limit);
        handle.wake_task();
        Some(Arc::downgrade(&handle))
    }
}

impl Slot {
    pub fn handle(&self) -> &Arc<ConnectionHandle> {
        &self.handle
    }

    pub fn holder(&self) -> Holder {
        self.holder
    }

    pub fn set_holder(&mut self, holder: Holder) {
        let holder_table = &mut self.table.0.lock().holder_table;
        if let Some((amount, handle)) = holder_table.remove_entry(self.holder, self.handle.id) {
            holder_table.insert_entry(holder, self.handle.id, amount, handle);
        }
        self.holder = holder;
    }

    /// Evicts a connection, which may be this one, if the table is over its limit. Returns false if the decision must
    /// wait until more is known about this connection. `is_address_known` is false before a PROXY protocol header.
    pub fn enforce_limit(&self, capacity: SlotCapacity, is_address_known: bool, now: Instant) -> bool {
        let mut state = self.table.0.lock();
        let excess = state.holder_table.total().saturating_sub(capacity.limit);
        if excess == 0 || !state.holder_table.has_entry(self.holder, self.handle.id) {
            return true;
        }
        let must_decide = excess > capacity.max_undecided;
        if !is_address_known && !must_decide {
            return false;
        }
        let (holder, id) = match state.select_victim(self.holder, Some(self.handle.id), now) {
            Some(victim) => victim,
            None if self.holder.is_identified() => (self.holder, self.handle.id),
            None if must_decide => {
                let oldest_id =
                    state.holder_table.list_entries(self.holder, 0).next().map_or(self.handle.id, |(id, _)| id);
                // This connection takes the place of an undecided one, so it is undecided too.
                state.evict_connection(self.holder, oldest_id, SlotLimit::Process(capacity.limit));
                return false;
            }
            None => return false,
        };
        state.evict_connection(holder, id, SlotLimit::Process(capacity.limit));
        true
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.table.0.lock().holder_table.remove_entry(self.holder, self.handle.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock;
    use crate::runtime::holder_table::create_holder;

    const CAPACITY: SlotCapacity = SlotCapacity { limit: 40, max_undecided: 2 };

    /// Accepts a connection of `holder`, which stays unidentified.
    fn accept_connection(table: &Arc<SlotTable>, holder: Holder, now: Instant) -> (Slot, bool) {
        let slot = table.insert_connection(&ConnectionHandle::new(now), holder.to_unidentified());
        let is_decided = slot.enforce_limit(CAPACITY, true, now);
        (slot, is_decided)
    }

    fn open_busy_connections(table: &Arc<SlotTable>, holder: Holder, count: usize, now: Instant) -> Vec<Slot> {
        let open_connection = |_| {
            let (mut slot, is_decided) = accept_connection(table, holder, now);
            slot.set_holder(holder);
            slot.handle.set_idle_since(None);
            assert!(is_decided || slot.enforce_limit(CAPACITY, true, now));
            slot
        };
        (0..count).map(open_connection).collect()
    }

    fn list_evicted<'a>(slots: impl IntoIterator<Item = &'a Slot>) -> Vec<usize> {
        slots
            .into_iter()
            .enumerate()
            .filter(|(_, slot)| slot.handle.eviction().is_some())
            .map(|(index, _)| index)
            .collect()
    }

    #[test]
    fn largest_holder_gives_way_until_holders_are_equal() {
        let largest = create_holder(1, "alice", "app");
        for other in
            [create_holder(2, "alice", "app"), create_holder(1, "bob", "app"), create_holder(1, "alice", "job")]
        {
            let (table, now) = (Arc::default(), clock::now());
            let first = open_busy_connections(&table, largest, 45, now);
            assert_eq!(list_evicted(&first), Vec::from_iter(40..45));
            let second = open_busy_connections(&table, other, 25, now);
            assert_eq!(list_evicted(&second), Vec::from_iter(20..25));
            assert_eq!((list_evicted(&first).len(), table.connection_count()), (25, 40));
        }
    }

    #[test]
    fn idle_connection_is_found_behind_busy_ones() {
        let (table, start, holder) = (Arc::default(), clock::now(), create_holder(1, "alice", "app"));
        let slots = open_busy_connections(&table, holder, 40, start);
        slots[20].handle.set_idle_since(Some(start));
        let newcomers = open_busy_connections(&table, holder, 1, start + MIN_IDLE_TIME);
        assert_eq!((list_evicted(&slots), list_evicted(&newcomers)), (vec![20], vec![]));
    }

    #[test]
    fn silent_connections_are_evicted_before_identified_ones_at_their_address() {
        let (table, now, holder) = (Arc::default(), clock::now(), create_holder(1, "alice", "app"));
        let identified = open_busy_connections(&table, holder, 30, now);
        let silent: Vec<_> = (0..100).map(|_| accept_connection(&table, holder, now).0).collect();
        assert_eq!(list_evicted(&silent), Vec::from_iter(0..88));

        let others = open_busy_connections(&table, create_holder(2, "bob", "app"), 10, now + MIN_IDLE_TIME);
        assert_eq!((list_evicted(&silent).len(), list_evicted(identified.iter().chain(&others))), (98, vec![]));
    }

    #[test]
    fn newcomer_outside_table_is_told_apart_by_address_or_client_id() {
        let (table, now) = (Arc::default(), clock::now());
        let _slots = open_busy_connections(&table, create_holder(1, "alice", "app-1"), 10, now);
        for (host, client_id, expected) in
            [(1, None, false), (1, Some("app-2"), false), (1, Some("job"), true), (2, None, true)]
        {
            let requester = create_holder(host, "", "").to_unidentified();
            let victim =
                table.evict_for_new_connection(requester, client_id.map(str::as_bytes), SlotLimit::Broker(10), now);
            assert_eq!(victim.is_some(), expected, "host {host}, client.id {client_id:?}");
        }
    }
}
