//! Divides the kernel memory that waiting connections may fill: held producers, and consumers that are not reading.

use std::fs;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::runtime::holder_table::{Holder, HolderTable};

/// The sidecar's memory limit, which also sizes the buffers of a process that has none.
const DEFAULT_MEMORY_LIMIT: usize = 128 << 20;
/// cgroup version 1 reports a value above this if there is no limit.
const MAX_MEMORY_LIMIT: u64 = 1 << 50;
/// The memory limit of the process's container, in cgroup version 2 and version 1.
const MEMORY_LIMIT_FILES: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

pub(crate) struct SocketMemory {
    holder_table: Mutex<HolderTable<()>>,
    next_id: AtomicU64,
    /// Up to this total any buffer may grow. Above it, connections with more than their fair share of it shrink.
    shared_bytes: usize,
    /// No buffer grows beyond this total.
    max_grown_bytes: usize,
    /// Above this total the process risks being killed, which would close every connection.
    eviction_threshold: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct SocketUsage {
    /// What the connection's sockets hold, or have been allowed to.
    pub bytes: usize,
    /// What it could use, if that is more.
    pub desired_bytes: usize,
    /// Whether `desired_bytes` prevents the loss of acks=0 writes, and so may exceed a fair share.
    pub is_required: bool,
    /// Whether its client has stopped reading responses.
    pub is_stalled: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Allocation {
    /// The connection should grow or shrink its buffers to this total.
    Bytes(usize),
    Evicted,
}

impl SocketMemory {
    pub fn new(memory_limit: Option<usize>) -> Self {
        let eighth = memory_limit.unwrap_or(DEFAULT_MEMORY_LIMIT) / 8;
        Self {
            holder_table: Mutex::default(),
            next_id: AtomicU64::new(0),
            shared_bytes: 3 * eighth,
            max_grown_bytes: 4 * eighth,
            eviction_threshold: if memory_limit.is_some() { 5 * eighth } else { usize::MAX },
        }
    }

    pub fn allocate_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Records a connection's usage, including any growth that the result allows.
    pub fn update_usage(&self, holder: Holder, id: u64, usage: SocketUsage) -> Allocation {
        let mut holder_table = self.holder_table.lock();
        holder_table.insert_entry(holder, id, usage.bytes, ());
        if usage.is_stalled
            && holder_table.total() > self.eviction_threshold
            && usage.bytes > holder_table.compute_fair_share(holder, self.eviction_threshold)
        {
            holder_table.remove_entry(holder, id);
            return Allocation::Evicted;
        }
        let compute_available = |limit: usize| limit.saturating_sub(holder_table.total() - usage.bytes);
        let share =
            if usage.is_required { usize::MAX } else { holder_table.compute_fair_share(holder, self.shared_bytes) };
        let limit = share
            .min(compute_available(self.max_grown_bytes).max(usage.bytes))
            .max(compute_available(self.shared_bytes));
        let allowed_bytes = usage.desired_bytes.max(usage.bytes).min(limit);
        holder_table.insert_entry(holder, id, allowed_bytes.max(usage.bytes), ());
        Allocation::Bytes(allowed_bytes)
    }

    pub fn remove_usage(&self, holder: Holder, id: u64) {
        self.holder_table.lock().remove_entry(holder, id);
    }

    /// Whether a connection that is not waiting may use larger buffers.
    pub fn allows_expansion(&self, holder: Holder) -> bool {
        let holder_table = self.holder_table.lock();
        holder_table.total() < self.shared_bytes || holder_table.get_totals(holder)[2] == 0
    }
}

/// Returns `None` if the process's cgroup has no memory limit.
pub(crate) fn read_memory_limit() -> Option<usize> {
    let limit: u64 = MEMORY_LIMIT_FILES.iter().find_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok())?;
    (limit < MAX_MEMORY_LIMIT).then_some(limit as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::holder_table::create_holder;

    const MIB: usize = 1 << 20;

    fn create_usage(bytes: usize, desired_bytes: usize) -> SocketUsage {
        SocketUsage { bytes, desired_bytes, is_required: false, is_stalled: false }
    }

    #[test]
    fn largest_holder_shrinks_for_newcomer() {
        let (memory, [largest, newcomer]) = (SocketMemory::new(None), [1, 2].map(|host| create_holder(host, "", "")));
        let mut total_bytes = 0;
        for id in 0..30 {
            let Allocation::Bytes(bytes) = memory.update_usage(largest, id, create_usage(0, 12 * MIB)) else {
                panic!()
            };
            assert_eq!(bytes == 12 * MIB, id < 4);
            total_bytes += bytes;
        }
        assert_eq!(total_bytes, 64 * MIB);
        assert!(!memory.allows_expansion(largest) && memory.allows_expansion(newcomer));

        assert_eq!(memory.update_usage(newcomer, 30, create_usage(0, 12 * MIB)), Allocation::Bytes(0));
        let share = 48 * MIB / 2 / 30;
        assert_eq!(memory.update_usage(largest, 0, create_usage(12 * MIB, 12 * MIB)), Allocation::Bytes(share));
        memory.update_usage(largest, 0, create_usage(share, 0));
        assert_eq!(memory.update_usage(newcomer, 30, create_usage(0, 8 * MIB)), Allocation::Bytes(8 * MIB));
    }

    #[test]
    fn required_growth_may_exceed_fair_share_but_not_total() {
        let (memory, holder) = (SocketMemory::new(None), create_holder(1, "", ""));
        (0..50).for_each(|id| _ = memory.update_usage(holder, id, create_usage(MIB, 0)));
        let usage = SocketUsage { is_required: true, ..create_usage(MIB, 11 * MIB) };
        assert_eq!([0, 1].map(|id| memory.update_usage(holder, id, usage)), [11 * MIB, 5 * MIB].map(Allocation::Bytes));
    }

    #[test]
    fn only_largest_holder_is_evicted_and_only_near_memory_limit() {
        let usage = SocketUsage { is_stalled: true, ..create_usage(4 * MIB, 0) };
        for (memory_limit, expected) in [(None, 0), (Some(128 * MIB), 10)] {
            let memory = SocketMemory::new(memory_limit);
            let is_evicted =
                |host, id| memory.update_usage(create_holder(host, "", ""), id, usage) == Allocation::Evicted;
            assert_eq!((0..30).filter(|id| is_evicted(1, *id)).count(), expected);
            assert!(!is_evicted(2, 30));
        }
    }
}
