//! Converts demand into a rate for each bucket whose limit is shared with other tenants or proxies.
//!
//! In each interval, the caller calls [`ShareAllocator::measure_demand`], obtains the fleet's totals for the
//! returned ids, and calls [`ShareAllocator::allocate_shares`]. Without a fleet, or during an outage of
//! its store, it calls [`ShareAllocator::allocate_without_totals`] instead.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Quotas;
use crate::bucket::SharedBucket;
use crate::bucket_id::{BucketId, BucketKeyHash};
use crate::demand::{Demand, DemandMeter};
use crate::max_min::{AllocationRequest, compute_max_min_rates, limit_growth};
use crate::outage_share::{OutageShare, RESTRICTION_TIMEOUT, compute_restricted_rate};
use crate::tenants::{TenantShare, TenantTable};

pub const ALLOCATION_INTERVAL: Duration = Duration::from_millis(200);
/// The maximum number of buckets that a proxy reports, saturated buckets first. The others get the idle share.
const MAX_REPORTED_BUCKETS: usize = 20_000;
/// Every proxy reports this id, so its total is the fleet size.
const FLEET_SIZE_ID: BucketId = BucketId { key_hash: BucketKeyHash(0), broker: 0 };

pub struct ShareAllocator {
    quotas: Arc<Quotas>,
    buckets: HashMap<BucketId, RegisteredBucket>,
    measured_at: Instant,
}

struct RegisteredBucket {
    bucket: SharedBucket,
    meter: DemandMeter,
    outage_share: OutageShare,
}

impl ShareAllocator {
    pub fn new(quotas: Arc<Quotas>, now: Instant) -> Self {
        Self { quotas, buckets: HashMap::new(), measured_at: now }
    }

    /// Returns this proxy's demand on each bucket whose fleet total it needs.
    pub fn measure_demand(&mut self, now: Instant) -> Vec<(BucketId, Demand)> {
        let elapsed = (now - std::mem::replace(&mut self.measured_at, now)).max(Duration::from_millis(1));
        for (id, bucket) in self.quotas.shares.take_registered_buckets() {
            let outage_share = self.quotas.shares.restored_shares.lock().remove(&id).unwrap_or_default();
            self.buckets.insert(id, RegisteredBucket { bucket, meter: DemandMeter::default(), outage_share });
        }
        let mut active = Vec::new();
        self.buckets.retain(|id, RegisteredBucket { bucket, meter, outage_share }| {
            let mut locked = bucket.lock();
            let demand = meter.measure_demand(&mut locked, elapsed, now);
            outage_share.update_restriction(meter, now);
            active.extend(demand.map(|demand| (*id, demand)));
            // Set under the lock, because a thread that takes the bucket from the table reads this flag next.
            locked.is_registered = demand.is_some() || outage_share.is_known() || Arc::strong_count(bucket) > 2;
            locked.is_registered
        });
        active.extend(self.quotas.connection_limits.counter.collect_demand());
        if active.len() > MAX_REPORTED_BUCKETS {
            active.select_nth_unstable_by_key(MAX_REPORTED_BUCKETS, |(_, demand)| (-demand.saturated, -demand.used));
            active.truncate(MAX_REPORTED_BUCKETS);
        }

        let mut local: HashMap<_, _> = active.into_iter().collect();
        for pool in &self.quotas.get_tenant_table().pools {
            if pool.shares.iter().any(|share| local.contains_key(&share.id)) {
                pool.shares.iter().for_each(|share| _ = local.entry(share.id).or_default());
            }
        }
        local.insert(FLEET_SIZE_ID, Demand { active: 1, ..Demand::default() });
        local.into_iter().collect()
    }

    /// `totals` has the same order as `local` and includes it. Returns the fleet size.
    pub fn allocate_shares(&mut self, local: &[(BucketId, Demand)], totals: &[Demand], now: Instant) -> usize {
        let demands: HashMap<_, _> =
            local.iter().zip(totals).map(|((id, local), total)| (*id, (*local, *total))).collect();
        let proxy_count = demands.get(&FLEET_SIZE_ID).map_or(1, |(_, total)| total.active.max(1)) as usize;
        self.quotas.shares.set_fleet_size(proxy_count);
        *self.quotas.shares.restored_shares.lock() = HashMap::new();
        self.quotas
            .connection_limits
            .counter
            .set_remote_counts(|id| demands.get(&id).map(|(local, total)| (*total - *local).used));
        let tenant_table = self.quotas.get_tenant_table();
        let tenants =
            compute_tenant_rates(&tenant_table, |id| demands.get(&id).map(|(_, total)| *total).unwrap_or_default());

        for (id, RegisteredBucket { bucket, meter, outage_share }) in &mut self.buckets {
            let (mut bucket, tenant) = (bucket.lock(), tenants.get(id));
            let fraction = if let Some(&(local, total)) = demands.get(id).filter(|(local, _)| local.active > 0) {
                let limit = bucket.limit() as f64;
                let fleet_rate = tenant.map_or(limit, |(_, rate)| *rate);
                let local_rate = compute_local_rate(fleet_rate, total - local, meter.used_rate);
                outage_share.add_sample(compute_restricted_rate(fleet_rate, local_rate, local, total) / limit);
                local_rate / limit
            } else {
                *outage_share = OutageShare::default();
                self.quotas.shares.get_idle_share_fraction(tenant.map(|(share, _)| *share))
            };
            bucket.set_share_fraction(fraction, now);
        }
        proxy_count
    }

    /// Replaces [`Self::allocate_shares`]. Each bucket gets its share on a standalone proxy, unless earlier totals
    /// have left it with an [`OutageShare`] that restricts it.
    pub fn allocate_without_totals(&mut self, local: &[(BucketId, Demand)], now: Instant) {
        self.quotas.shares.set_fleet_size(1);
        // Remote counts may be stale, and must not cause rejections for the whole outage.
        self.quotas.connection_limits.counter.set_remote_counts(|_| None);
        let (demands, tenant_table) =
            (HashMap::<_, _>::from_iter(local.iter().copied()), self.quotas.get_tenant_table());
        let get_demand = |id| demands.get(&id).copied().unwrap_or_default();
        let tenants = compute_tenant_rates(&tenant_table, get_demand);
        for (id, RegisteredBucket { bucket, outage_share, .. }) in &mut self.buckets {
            // Release unreferenced idle buckets, so that they can be evicted during a long outage.
            if get_demand(*id).active == 0 && Arc::strong_count(bucket) == 2 {
                *outage_share = OutageShare::default();
            }
            let mut bucket = bucket.lock();
            let standalone_fraction = tenants.get(id).map_or(1.0, |(_, rate)| rate / bucket.limit() as f64);
            let restricted_fraction = outage_share.get_restricted_fraction(now).unwrap_or(1.0);
            bucket.set_share_fraction(standalone_fraction.min(restricted_fraction), now);
        }
    }

    /// Returns the fraction of its limit that each bucket would be restricted to in an outage, if it is below 1.
    pub fn collect_restricted_shares(&self, now: Instant) -> Vec<(BucketId, f64)> {
        let shares = self.buckets.iter().map(|(id, registered)| (id, &registered.outage_share));
        let restored_shares = self.quotas.shares.restored_shares.lock();
        let shares = shares.chain(restored_shares.iter());
        let fractions = shares.filter_map(|(id, share)| Some((*id, share.get_restricted_fraction(now)?)));
        fractions.filter(|(_, fraction)| *fraction < 1.0).take(MAX_REPORTED_BUCKETS).collect()
    }

    /// Restores what [`Self::collect_restricted_shares`] returned in a previous process, `age` ago.
    pub fn restore_shares(&self, shares: Vec<(BucketId, f64)>, age: Duration, now: Instant) {
        let restricted_until = now + RESTRICTION_TIMEOUT.saturating_sub(age);
        let shares = shares.into_iter().filter(|(_, fraction)| *fraction > 0.0);
        *self.quotas.shares.restored_shares.lock() =
            shares.map(|(id, fraction)| (id, OutageShare::new(fraction, restricted_until))).collect();
    }
}

/// Returns each tenant's rate, summed over all proxies.
fn compute_tenant_rates(
    tenant_table: &TenantTable,
    get_total: impl Fn(BucketId) -> Demand,
) -> HashMap<BucketId, (&TenantShare, f64)> {
    let mut rates = HashMap::new();
    for pool in &tenant_table.pools {
        let build_request = |share: &TenantShare| match get_total(share.id) {
            Demand { saturated: ..=0, used, .. } => AllocationRequest { demand: used.max(0) as f64, ..share.request },
            _ => share.request,
        };
        let fleet_rate = pool.allocate_rates(build_request);
        rates.extend(pool.shares.iter().zip(fleet_rate).map(|(share, rate)| (share.id, (share, rate))));
    }
    rates
}

/// Returns this proxy's portion of `limit`. Only sums are known for the other proxies, so they are modelled as
/// two requests: the saturated proxies and the unsaturated ones.
fn compute_local_rate(limit: f64, remote: Demand, used_rate: f64) -> f64 {
    let [saturated, unsaturated] =
        [remote.saturated, remote.active.saturating_sub(remote.saturated)].map(|count| count.max(0) as f64);
    let requests = [(1.0, f64::INFINITY), (saturated, f64::INFINITY), (unsaturated, remote.used.max(0) as f64)]
        .map(|(weight, demand)| AllocationRequest { floor: 0.0, ceiling: f64::INFINITY, weight, demand });
    let offered_rate = compute_max_min_rates(limit, &requests)[0];
    limit_growth(offered_rate, limit / (1.0 + saturated + unsaturated), used_rate)
}
