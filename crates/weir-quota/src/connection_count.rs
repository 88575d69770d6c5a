//! Counts open connections, for `max_connections`.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use crate::bucket_id::{BucketId, BucketKeyHash, CLUSTER_SCOPE_ID};
use crate::{Demand, Rule};

/// A count is exchanged with the fleet for this many allocation intervals after its last local connection closes.
const MAX_IDLE_INTERVALS: u32 = 50;
const SHARD_COUNT: usize = 32;
const MAX_REMOTE_COUNTS_PER_SHARD: usize = (1 << 16) / SHARD_COUNT;

#[derive(Debug, Default, Clone)]
pub(crate) struct ConnectionCounter(Arc<[Shard; SHARD_COUNT]>);

/// Aligned, so that two shards' locks are not in one cache line.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Shard(Mutex<ConnectionCounts>);

#[derive(Debug, Default)]
struct ConnectionCounts {
    local: HashMap<BucketKeyHash, u64>,
    /// Connections on other proxies, for the keys that have a limit. Empty outside a fleet.
    remote: HashMap<BucketKeyHash, RemoteCount>,
}

#[derive(Debug, Default)]
struct RemoteCount {
    connection_count: u64,
    idle_intervals: u32,
}

/// Counts one connection under each of its keys until dropped.
#[derive(Debug)]
pub struct ConnectionPermit {
    counter: ConnectionCounter,
    key_hashes: Vec<BucketKeyHash>,
    /// The shadow rule that would have rejected the connection.
    pub exceeded_shadow_rule: Option<Arc<Rule>>,
}

impl ConnectionCounter {
    /// `limits` are the enforced and the shadow `max_connections` rule. Fails with the enforced rule if it is reached.
    /// The connection is counted under their keys and under `other_key_hashes`.
    pub fn acquire_permit(
        &self,
        other_key_hashes: &[BucketKeyHash],
        limits: [Option<(BucketKeyHash, &Arc<Rule>)>; 2],
        is_in_fleet: bool,
    ) -> Result<ConnectionPermit, Arc<Rule>> {
        let (mut key_hashes, mut exceeded_shadow_rule) = (Vec::with_capacity(other_key_hashes.len()), None);
        let [enforced, shadow] = limits;
        if let Some((key_hash, rule)) = enforced {
            // The comparison and the increment are under one lock, so that the limit is exact.
            let mut counts = self.lock_shard(key_hash);
            if counts.count_fleet_connections(key_hash, is_in_fleet) >= rule.value as u64 {
                return Err(Arc::clone(rule));
            }
            counts.add_connection(key_hash, &mut key_hashes);
        }
        if let Some((key_hash, rule)) = shadow {
            let mut counts = self.lock_shard(key_hash);
            // Both rules can have the same key, which then already includes this connection.
            let own_count = u64::from(key_hashes.contains(&key_hash));
            let open_count = counts.count_fleet_connections(key_hash, is_in_fleet) - own_count;
            exceeded_shadow_rule = (open_count >= rule.value as u64).then(|| Arc::clone(rule));
            counts.add_connection(key_hash, &mut key_hashes);
        }
        for &key_hash in other_key_hashes {
            self.lock_shard(key_hash).add_connection(key_hash, &mut key_hashes);
        }
        Ok(ConnectionPermit { counter: self.clone(), key_hashes, exceeded_shadow_rule })
    }

    pub fn collect_demand(&self) -> Vec<(BucketId, Demand)> {
        let mut demand = Vec::new();
        for Shard(counts) in &*self.0 {
            let ConnectionCounts { local, remote } = &mut *counts.lock();
            remote.retain(|key_hash, remote_count| {
                let open_count = local.get(key_hash).copied().unwrap_or(0);
                demand.push((
                    key_hash.to_bucket_id(CLUSTER_SCOPE_ID),
                    Demand { used: open_count as i64, ..Demand::default() },
                ));
                remote_count.idle_intervals = if open_count == 0 { remote_count.idle_intervals + 1 } else { 0 };
                remote_count.idle_intervals < MAX_IDLE_INTERVALS
            });
        }
        demand
    }

    pub fn set_remote_counts(&self, get_count: impl Fn(BucketId) -> Option<i64>) {
        for Shard(counts) in &*self.0 {
            for (key_hash, remote_count) in &mut counts.lock().remote {
                remote_count.connection_count =
                    get_count(key_hash.to_bucket_id(CLUSTER_SCOPE_ID)).map_or(0, |count| count.max(0) as u64);
            }
        }
    }

    pub fn count_local_connections(&self, key_hash: BucketKeyHash) -> u64 {
        self.lock_shard(key_hash).local.get(&key_hash).copied().unwrap_or(0)
    }

    fn lock_shard(&self, key_hash: BucketKeyHash) -> MutexGuard<'_, ConnectionCounts> {
        self.0[key_hash.0 as usize % SHARD_COUNT].0.lock()
    }
}

impl ConnectionCounts {
    /// Returns the number of connections on all proxies, and subscribes to the other proxies' count.
    fn count_fleet_connections(&mut self, key_hash: BucketKeyHash, is_in_fleet: bool) -> u64 {
        if is_in_fleet && self.remote.len() < MAX_REMOTE_COUNTS_PER_SHARD {
            self.remote.entry(key_hash).or_default().idle_intervals = 0;
        }
        self.local.get(&key_hash).unwrap_or(&0)
            + self.remote.get(&key_hash).map_or(0, |remote_count| remote_count.connection_count)
    }

    /// Does nothing if `counted_key_hashes`, the keys that already count the connection, contains `key_hash`.
    fn add_connection(&mut self, key_hash: BucketKeyHash, counted_key_hashes: &mut Vec<BucketKeyHash>) {
        if !counted_key_hashes.contains(&key_hash) {
            *self.local.entry(key_hash).or_default() += 1;
            counted_key_hashes.push(key_hash);
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        for &key_hash in &self.key_hashes {
            let local = &mut self.counter.lock_shard(key_hash).local;
            match local.get_mut(&key_hash) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(local.remove(&key_hash)),
            }
        }
    }
}
