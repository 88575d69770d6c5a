//! The state that worker threads exchange with [`crate::ShareAllocator`]: new buckets, and their initial shares.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use crate::bucket::SharedBucket;
use crate::bucket_id::BucketId;
use crate::outage_share::OutageShare;
use crate::tenants::TenantShare;

/// The fleet size that a proxy assumes until its first allocation.
const DEFAULT_FLEET_SIZE: usize = 10;

#[derive(Debug)]
pub(crate) struct ShareRegistry {
    fleet_joined_at: Option<Instant>,
    fleet_size: AtomicUsize,
    /// Buckets that the share allocator has not yet collected.
    newly_registered: Mutex<Vec<(BucketId, SharedBucket)>>,
    /// Shares from before a restart, for buckets that the share allocator has not yet collected.
    pub restored_shares: Mutex<HashMap<BucketId, OutageShare>>,
}

impl ShareRegistry {
    pub fn new(fleet_joined_at: Option<Instant>) -> Self {
        let fleet_size = fleet_joined_at.map_or(1, |_| DEFAULT_FLEET_SIZE).into();
        Self { fleet_joined_at, fleet_size, newly_registered: Mutex::default(), restored_shares: Mutex::default() }
    }

    /// `None` outside a fleet. Tokens accrue only from this time, so a restart grants no new burst.
    pub fn fleet_joined_at(&self) -> Option<Instant> {
        self.fleet_joined_at
    }

    /// Does nothing if `bucket` is already registered, or has its whole limit.
    pub fn register_bucket(&self, id: BucketId, bucket: &SharedBucket, share: Option<&TenantShare>, now: Instant) {
        if (share.is_none() && self.fleet_joined_at.is_none()) || bucket.lock().is_registered {
            return;
        }
        let restored = self.restored_shares.lock().get(&id).and_then(|share| share.get_restricted_fraction(now));
        if bucket.lock().register_share(self.get_idle_share_fraction(share).min(restored.unwrap_or(1.0)), now) {
            self.newly_registered.lock().push((id, Arc::clone(bucket)));
        }
    }

    /// Returns a bucket's share until the allocator measures its demand. Idle shares sum to the limit, so it holds
    /// even if all of them become active at once.
    pub fn get_idle_share_fraction(&self, share: Option<&TenantShare>) -> f64 {
        share.map_or(1.0, |share| share.fair_fraction) / self.fleet_size.load(Ordering::Relaxed) as f64
    }

    pub fn take_registered_buckets(&self) -> Vec<(BucketId, SharedBucket)> {
        std::mem::take(&mut self.newly_registered.lock())
    }

    pub fn set_fleet_size(&self, proxy_count: usize) {
        self.fleet_size.store(proxy_count, Ordering::Relaxed);
    }
}
