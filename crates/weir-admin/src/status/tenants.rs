//! Each tenant's traffic, beside its guarantee, its ceiling and its current share of the capacity.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_quota::{TENANT_KEYS, Tenant, Tenants};

use super::flows::{FlowStatus, count_clients, sum_byte_rates};
use super::limits::LimitStatus;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantStatus {
    /// Empty for the clients that are in no tenant.
    pub name: String,
    pub weight: f64,
    pub clients: usize,
    /// The number of its clients that any quota is throttling.
    pub throttled_clients: usize,
    pub produce: TenantRate,
    pub fetch: TenantRate,
}

/// In bytes per second.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantRate {
    pub rate: f32,
    /// The tenant's current share. Null if it is idle or has no limit.
    pub allowed: Option<f64>,
    pub guarantee: Option<u64>,
    pub ceiling: Option<u64>,
    /// What all tenants divide.
    pub capacity: Option<u64>,
}

/// Returns the throttled tenants first, and then the others in the order of the config file.
pub(super) fn build_tenant_statuses(
    tenants: &Tenants,
    clients: &[FlowStatus],
    limits: &[LimitStatus],
) -> Vec<TenantStatus> {
    let mut flows_by_tenant = HashMap::<&str, Vec<_>>::new();
    clients.iter().for_each(|flow| flows_by_tenant.entry(&flow.tenant).or_default().push(flow));
    let shares =
        limits.iter().filter_map(|limit| Some(((limit.target.tenant.as_deref()?, &*limit.key), limit.allowed)));
    let shares: HashMap<_, _> = shares.collect();
    let has_unassigned_clients = !tenants.list.is_empty() && flows_by_tenant.contains_key("");
    let unassigned = has_unassigned_clients.then(|| Tenant {
        name: String::new(),
        members: Vec::new(),
        guarantee: [None; 2],
        ceiling: [None; 2],
        weight: None,
    });
    let build_status = |tenant @ Tenant { name, guarantee, ceiling, .. }: &Tenant| {
        let flows = flows_by_tenant.get(name.as_str()).into_iter().flatten().copied();
        let rates = sum_byte_rates(flows.clone());
        let [produce, fetch] = [0, 1].map(|index| TenantRate {
            rate: rates[index],
            allowed: shares.get(&(name.as_str(), TENANT_KEYS[index].name())).copied(),
            guarantee: guarantee[index],
            ceiling: ceiling[index],
            capacity: tenants.capacity[index],
        });
        let throttled_clients = count_clients(flows.clone().filter(|flow| flow.is_throttled_by_quota()));
        TenantStatus {
            name: name.clone(),
            weight: tenant.get_weight(),
            clients: count_clients(flows),
            throttled_clients,
            produce,
            fetch,
        }
    };
    let mut statuses = Vec::from_iter(tenants.list.iter().chain(&unassigned).map(build_status));
    statuses.sort_by_key(|status| status.throttled_clients == 0);
    statuses
}
