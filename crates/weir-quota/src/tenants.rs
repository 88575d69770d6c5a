//! Tenants: named groups of clients that share a capacity.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::bucket_id::{BucketId, BucketKeyHash, CLUSTER_SCOPE_ID};
use crate::error::bail;
use crate::max_min::{AllocationRequest, allocate_capacity};
use crate::precedence::EntityIndex;
use crate::{Direction, Entity, Key, Limit, LimitName, Mode, QuotaSubject, ValidationError};

/// A proxy that serves one tenant reads the demand of all tenants five times per second.
const MAX_TENANTS: usize = 1000;
/// Shares without a guarantee together get at least this fraction of the capacity, even if guarantees use all of it.
const MIN_BEST_EFFORT_FRACTION: f64 = 0.01;

/// The order of the elements in `capacity`, `guarantee` and `ceiling`.
pub const TENANT_KEYS: [Key; 2] = [Key::ProducerByteRate, Key::ConsumerByteRate];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Tenants {
    pub capacity: [Option<u64>; 2],
    pub mode: Mode,
    pub list: Vec<Tenant>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tenant {
    pub name: String,
    pub members: Vec<Entity>,
    pub guarantee: [Option<u64>; 2],
    pub ceiling: [Option<u64>; 2],
    /// `None` if it is not configured. [`Self::get_weight`] applies the default.
    pub weight: Option<f64>,
}

/// What decides a client's share of an overloaded broker.
#[derive(Debug, Clone, PartialEq)]
pub struct Tenancy {
    pub tenant: Option<String>,
    pub weight: f64,
    pub guarantee: [Option<u64>; 2],
    pub is_exempt: bool,
}

impl Default for Tenancy {
    fn default() -> Self {
        Self { tenant: None, weight: 1.0, guarantee: [None; 2], is_exempt: false }
    }
}

impl Tenancy {
    pub fn get_guarantee(&self, direction: Direction) -> Option<u64> {
        self.guarantee[TENANT_KEYS.iter().position(|key| Some(*key) == direction.get_byte_rate_key())?]
    }
}

impl Tenants {
    /// Returns one sentence for each share.
    pub fn describe_shares(&self) -> Vec<String> {
        let pools = TenantTable::new(self.clone()).pools;
        pools.iter().flat_map(|pool| &pool.shares).map(TenantShare::to_description).collect()
    }

    /// `describe_origin` returns the text that follows, in an error, the tenant at an index of `list`.
    pub fn validate_tenants(&self, describe_origin: impl Fn(usize) -> String) -> Result<(), ValidationError> {
        if self.list.len() > MAX_TENANTS {
            bail!("the number of tenants exceeds the limit of {MAX_TENANTS}");
        }
        let describe_tenant = |index: usize| format!("tenant {:?}{}", self.list[index].name, describe_origin(index));
        let (mut index_by_name, mut index_by_member) = (HashMap::new(), HashMap::new());
        for (index, Tenant { name, members, .. }) in self.list.iter().enumerate() {
            if let Some(other) = index_by_name.insert(name, index) {
                let origins = [other, index].map(&describe_origin).into_iter().filter(|origin| !origin.is_empty());
                bail!("two tenants are named {name:?}{}", Vec::from_iter(origins).join(" and"));
            }
            for member in members {
                if let Some(other) = index_by_member.insert(member, index).filter(|other| *other != index) {
                    bail!("{member} is in both {} and {}", describe_tenant(other), describe_tenant(index));
                }
            }
        }
        (0..TENANT_KEYS.len()).try_for_each(|key_index| self.validate_guarantees(key_index, &describe_origin))
    }

    /// Checks the guarantees against the ceilings and the capacity.
    pub fn validate_values(&self) -> Result<(), ValidationError> {
        (0..TENANT_KEYS.len()).try_for_each(|key_index| self.validate_guarantees(key_index, |_| String::new()))
    }

    fn validate_guarantees(
        &self,
        key_index: usize,
        describe_origin: impl Fn(usize) -> String,
    ) -> Result<(), ValidationError> {
        let (key, guarantee_key) = (TENANT_KEYS[key_index], ["producer_guarantee", "consumer_guarantee"][key_index]);
        let mut total = 0.0;
        for (index, Tenant { name, guarantee, ceiling, .. }) in self.list.iter().enumerate() {
            if guarantee[key_index].zip(ceiling[key_index]).is_some_and(|(guarantee, ceiling)| guarantee > ceiling) {
                bail!("tenant {name:?}{}: {guarantee_key} is above its own {}", describe_origin(index), key.name());
            }
            total += guarantee[key_index].unwrap_or(0) as f64;
        }
        match self.capacity[key_index] {
            None if total > 0.0 => bail!("a {guarantee_key} needs {} under [capacity]", key.name()),
            Some(capacity) if total > capacity as f64 => {
                let [total, capacity] = [total, capacity as f64].map(|rate| key.format_value(rate));
                bail!("the tenants' {guarantee_key} values add up to {total}, which exceeds the capacity of {capacity}")
            }
            _ => Ok(()),
        }
    }
}

/// [`Tenants`], indexed for the data path and the share allocator.
#[derive(Debug, Default)]
pub(crate) struct TenantTable {
    pub tenants: Tenants,
    members: EntityIndex<(Entity, usize)>,
    pub pools: [CapacityPool; 2],
}

/// The capacity of one direction.
#[derive(Debug, Default)]
pub(crate) struct CapacityPool {
    capacity: f64,
    /// One share for each limited tenant, and one for the clients outside any tenant.
    pub shares: Vec<TenantShare>,
    by_tenant: HashMap<Option<usize>, usize>,
}

#[derive(Debug)]
pub(crate) struct TenantShare {
    pub id: BucketId,
    pub label: Arc<ShareLabel>,
    /// `request.ceiling` is finite.
    pub request: AllocationRequest,
    /// The fraction of its ceiling that the share gets when all shares are saturated.
    pub fair_fraction: f64,
}

#[derive(Debug)]
pub(crate) struct ShareLabel {
    name: LimitName,
    tenant: String,
    ceiling: f64,
}

impl Limit for ShareLabel {
    fn name(&self) -> LimitName {
        self.name.clone()
    }

    fn tenant(&self) -> Option<&str> {
        Some(&self.tenant)
    }
}

impl fmt::Display for ShareLabel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let LimitName { subject, key, mode } = &self.name;
        let shadow = if *mode == Mode::Shadow { "shadow " } else { "" };
        write!(formatter, "{shadow}share of {} (at most {}) for {subject}", key.name(), key.format_value(self.ceiling))
    }
}

impl TenantTable {
    pub fn new(tenants: Tenants) -> Self {
        let mut members = EntityIndex::default();
        for (index, tenant) in tenants.list.iter().enumerate() {
            tenant.members.iter().for_each(|member| drop(members.replace_entry(member, Some((member.clone(), index)))));
        }
        Self { pools: [0, 1].map(|key_index| CapacityPool::new(&tenants, key_index)), tenants, members }
    }

    /// Returns the member entity that matches `subject`, and the index of its tenant.
    fn find_membership(&self, subject: QuotaSubject) -> Option<&(Entity, usize)> {
        self.members.find_matches(subject, |(member, _)| member).first().copied()
    }

    pub fn find_tenant(&self, subject: QuotaSubject) -> Option<&str> {
        self.find_membership(subject).map(|(_, index)| self.tenants.list[*index].name.as_str())
    }

    pub fn find_tenancy(&self, subject: QuotaSubject) -> Tenancy {
        self.find_membership(subject).map_or_default(|(_, index)| {
            let tenant @ Tenant { name, guarantee, .. } = &self.tenants.list[*index];
            Tenancy { tenant: Some(name.clone()), weight: tenant.get_weight(), guarantee: *guarantee, is_exempt: false }
        })
    }

    pub fn describe_tenancy(&self, subject: QuotaSubject) -> Vec<String> {
        let tenant = self.find_membership(subject).map(|(member, index)| (member, &self.tenants.list[*index].name));
        let tenant =
            tenant.map(|(member, name)| format!("The client is in tenant {name:?}, because it matches {member}."));
        let shares = TENANT_KEYS.into_iter().filter_map(|key| Some(self.find_share(key, subject)?.to_description()));
        tenant.into_iter().chain(shares).collect()
    }

    pub fn find_share(&self, key: Key, subject: QuotaSubject) -> Option<&TenantShare> {
        let pool = &self.pools[TENANT_KEYS.iter().position(|tenant_key| *tenant_key == key)?];
        if pool.shares.is_empty() || !matches!(subject, QuotaSubject::Client { .. }) {
            return None;
        }
        Some(&pool.shares[*pool.by_tenant.get(&self.find_membership(subject).map(|(_, index)| *index))?])
    }
}

impl TenantShare {
    fn to_description(&self) -> String {
        let contended_rate = self.label.name.key.format_value((self.fair_fraction * self.request.ceiling).round());
        format!("The {} is {contended_rate} when all tenants are saturated.", self.label)
    }
}

impl CapacityPool {
    /// Returns the rate of each share.
    pub fn allocate_rates(&self, build_request: impl Fn(&TenantShare) -> AllocationRequest) -> Vec<f64> {
        let requests: Vec<_> = self.shares.iter().map(build_request).collect();
        let min_rate = self.capacity * MIN_BEST_EFFORT_FRACTION
            / requests.iter().filter(|request| request.floor == 0.0).count() as f64;
        let apply_minimum = |(rate, request): (f64, &AllocationRequest)| {
            if request.floor == 0.0 { rate.max(min_rate).min(request.ceiling) } else { rate }
        };
        allocate_capacity(self.capacity, &requests).into_iter().zip(&requests).map(apply_minimum).collect()
    }

    fn new(Tenants { capacity, mode, list }: &Tenants, key_index: usize) -> Self {
        let to_rate_limit = |rate: Option<u64>| rate.map_or(f64::INFINITY, |rate| rate as f64);
        let (key, capacity) = (TENANT_KEYS[key_index], to_rate_limit(capacity[key_index]));
        let mut pool = Self { capacity, ..Self::default() };
        for index in (0..list.len()).map(Some).chain([None]) {
            let tenant = index.map(|index| &list[index]);
            let request = AllocationRequest {
                floor: tenant.and_then(|tenant| tenant.guarantee[key_index]).unwrap_or(0) as f64,
                ceiling: to_rate_limit(tenant.and_then(|tenant| tenant.ceiling[key_index])).min(capacity),
                weight: tenant.map_or(1.0, Tenant::get_weight),
                demand: f64::INFINITY,
            };
            if request.ceiling.is_finite() {
                // This text is hashed into the bucket id, and is a metric label value. It must not change.
                let subject =
                    tenant.map_or("clients of no tenant".into(), |tenant| format!("tenant {:?}", tenant.name));
                let parts = ["tenant", key.name(), mode.name(), &subject].map(str::as_bytes);
                let id = BucketKeyHash::from_parts(&parts).to_bucket_id(CLUSTER_SCOPE_ID);
                let (name, tenant) =
                    (LimitName { subject, key, mode: *mode }, tenant.map_or_default(|tenant| tenant.name.clone()));
                let label = ShareLabel { name, tenant, ceiling: request.ceiling };
                pool.by_tenant.insert(index, pool.shares.len());
                pool.shares.push(TenantShare { id, label: label.into(), request, fair_fraction: 1.0 });
            }
        }
        let fair_rates = pool.allocate_rates(|share| share.request);
        for (share, fair_rate) in pool.shares.iter_mut().zip(fair_rates) {
            share.fair_fraction = fair_rate / share.request.ceiling;
        }
        pool
    }
}
