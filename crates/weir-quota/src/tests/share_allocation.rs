//! Runs the share allocator with simulated proxies, clients and demand counters.

mod imported_debts;
mod outage;

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::max_min::{AllocationRequest, allocate_capacity};
use crate::{ALLOCATION_INTERVAL, Admit, BucketId, Demand, ShareAllocator, Tenant, Tenants, Waiter};

const LIMIT: u64 = 1_000_000;
const UNLIMITED_DEMAND: f64 = f64::INFINITY;
/// Proxies run their allocations at different steps of the interval.
const STEPS_PER_INTERVAL: usize = 4;

struct Proxy {
    quotas: Arc<Quotas>,
    allocator: ShareAllocator,
    clients: Vec<Client>,
    reported: Vec<(BucketId, Demand)>,
}

struct Client {
    name: String,
    budget: Budget,
    waiter: Waiter,
    /// In bytes per second.
    offered_rate: f64,
    batch: u64,
    unsent: f64,
    sent: u64,
}

struct Fleet {
    proxies: Vec<Proxy>,
    /// `None` while the store is unavailable.
    totals_by_bucket: Option<HashMap<BucketId, Demand>>,
    now: Instant,
    step: usize,
}

impl Fleet {
    fn new(size: usize, quotas: impl Fn(Instant) -> Quotas) -> Self {
        let now = get_start_time();
        let proxy = |_| {
            let quotas = Arc::new(quotas(now));
            Proxy {
                allocator: ShareAllocator::new(Arc::clone(&quotas), now),
                quotas,
                clients: Vec::new(),
                reported: Vec::new(),
            }
        };
        Self { proxies: (0..size).map(proxy).collect(), totals_by_bucket: Some(HashMap::new()), now, step: 0 }
    }

    fn with_single_limit(size: usize) -> Self {
        Self::new(size, |now| create_per_client_quotas(LIMIT, SECOND).with_fleet(now))
    }

    fn set_client_load(&mut self, proxy: usize, name: &str, offered_rate: f64, batch: u64) {
        let Proxy { quotas, clients, .. } = &mut self.proxies[proxy];
        clients.retain(|client| client.name != name);
        let (budget, waiter) = (resolve_client_budget(quotas, name, self.now), Waiter::new(Waker::noop().clone()));
        clients.push(Client { name: name.into(), budget, waiter, offered_rate, batch, unsent: 0.0, sent: 0 });
    }

    /// Returns the proxy index, name and rate of each client during `seconds`. Rates are multiples of `LIMIT`.
    fn run_for(&mut self, seconds: f64) -> Vec<(usize, String, f64)> {
        let step = ALLOCATION_INTERVAL / STEPS_PER_INTERVAL as u32;
        for _ in 0..(seconds / step.as_secs_f64()).round() as usize {
            (self.now, self.step) = (self.now + step, self.step + 1);
            for (index, proxy) in self.proxies.iter_mut().enumerate() {
                proxy.clients.iter_mut().for_each(|client| client.send_batches(step, self.now));
                if (index + self.step).is_multiple_of(STEPS_PER_INTERVAL) {
                    proxy.run_allocation(self.totals_by_bucket.as_mut(), self.now);
                }
            }
        }
        let clients = self.proxies.iter_mut().enumerate();
        let clients = clients.flat_map(|(index, proxy)| proxy.clients.iter_mut().map(move |client| (index, client)));
        let rate = |sent: u64| sent as f64 / seconds / LIMIT as f64;
        clients.map(|(index, client)| (index, client.name.clone(), rate(std::mem::take(&mut client.sent)))).collect()
    }

    #[track_caller]
    fn assert_rates(&mut self, seconds: f64, expected: &[f64]) {
        let mut rates = self.run_for(seconds);
        rates.sort_by(|first, second| (first.0, &first.1).cmp(&(second.0, &second.1)));
        let is_within_tolerance =
            |((.., rate), expected): (&(_, _, f64), &f64)| (rate - expected).abs() <= 0.04 * expected;
        assert!(rates.len() == expected.len() && rates.iter().zip(expected).all(is_within_tolerance), "{rates:?}");
    }
}

impl Proxy {
    fn run_allocation(&mut self, totals_by_bucket: Option<&mut HashMap<BucketId, Demand>>, now: Instant) {
        let local = self.allocator.measure_demand(now);
        let Some(totals_by_bucket) = totals_by_bucket else {
            return self.allocator.allocate_without_totals(&local, now);
        };
        let withdrawn = self.reported.iter().map(|(id, demand)| (*id, Demand::default() - *demand));
        for (id, change) in withdrawn.chain(local.iter().copied()) {
            let sum = totals_by_bucket.entry(id).or_default();
            *sum = *sum + change;
        }
        self.allocator.allocate_shares(
            &local,
            &local.iter().map(|(id, _)| totals_by_bucket[id]).collect::<Vec<_>>(),
            now,
        );
        self.reported = local;
    }
}

impl Client {
    fn send_batches(&mut self, step: Duration, now: Instant) {
        self.unsent += self.offered_rate * step.as_secs_f64();
        while self.unsent >= self.batch as f64
            && let Admit::Now(reservation) = self.budget.admit_request(self.batch, &mut self.waiter, now)
        {
            reservation.settle_bytes(self.batch, now);
            (self.unsent, self.sent) = (self.unsent - self.batch as f64, self.sent + self.batch);
        }
    }
}

#[test]
fn fleet_converges_within_two_seconds() {
    let mut fleet = Fleet::with_single_limit(3);
    (0..3).for_each(|proxy| fleet.set_client_load(proxy, "app", UNLIMITED_DEMAND, 2000));
    fleet.run_for(2.0);
    fleet.assert_rates(3.0, &[1.0 / 3.0; 3]);
    for offered_rates in [
        [UNLIMITED_DEMAND, 0.1, 0.0],
        [0.1, UNLIMITED_DEMAND, 0.0],
        [0.45, 0.0, UNLIMITED_DEMAND],
        [UNLIMITED_DEMAND, 0.8, 0.2],
    ] {
        (0..3).for_each(|proxy| fleet.set_client_load(proxy, "app", offered_rates[proxy] * LIMIT as f64, 2000));
        fleet.run_for(2.0);
        let unsaturated_total: f64 = offered_rates.iter().filter(|offer| **offer < 0.5).sum();
        let level = (1.0 - unsaturated_total) / offered_rates.iter().filter(|offer| **offer >= 0.5).count() as f64;
        fleet.assert_rates(2.0, &offered_rates.map(|offer| offer.min(level)));
    }
}

#[test]
fn infrequent_large_batches_count_toward_limit() {
    for (offered_rate, batch) in
        [(250_000.0, 500_000), (100_000.0, 1_000_000), (300_000.0, 100_000), (UNLIMITED_DEMAND, 1_000_000)]
    {
        let mut fleet = Fleet::with_single_limit(2);
        fleet.set_client_load(0, "app", UNLIMITED_DEMAND, 2000);
        fleet.set_client_load(1, "app", offered_rate, batch);
        fleet.run_for(5.0);
        let total: f64 = fleet.run_for(60.0).iter().map(|(.., rate)| rate).sum();
        assert!((0.96..1.04).contains(&total), "total rate {total} with batch size {batch}");
    }
}

/// Each bucket has a saturating client on one or two proxies, and a low-rate client on another.
#[test]
fn large_fleet_converges_with_local_reports() {
    let mut fleet = Fleet::with_single_limit(1000);
    fleet.run_for(0.4);
    for bucket in 0..10_000 {
        let loads = [(0, UNLIMITED_DEMAND), (333, 200_000.0), (667, UNLIMITED_DEMAND)];
        for (proxy_offset, offered_rate) in &loads[..2 + bucket % 2] {
            fleet.set_client_load((bucket + proxy_offset) % 1000, &bucket.to_string(), *offered_rate, 20_000);
        }
    }
    (0..1000).for_each(|proxy| fleet.set_client_load(proxy, "everywhere", UNLIMITED_DEMAND, 50));
    fleet.run_for(2.0);
    let mut totals = HashMap::<_, f64>::new();
    fleet.run_for(2.0).into_iter().for_each(|(_, name, rate)| *totals.entry(name).or_default() += rate);
    assert_eq!(totals.len(), 10_001);
    assert_eq!(totals.iter().find(|(_, total)| !(0.95..=1.05).contains(*total)), None);
    assert!(fleet.proxies.iter().all(|proxy| proxy.reported.len() == proxy.clients.len() + 1));
}

#[test]
fn max_connections_counts_remote_connections() {
    let limit = Rule { key: Key::MaxConnections, ..create_rule(Name::Absent, Name::from_glob("app-*"), 3) };
    let mut fleet = Fleet::new(2, |now| Quotas::new([limit.clone()], SECOND).with_fleet(now));
    let connect = |fleet: &Fleet, proxy: usize, client_id: &[u8]| {
        fleet.proxies[proxy].quotas.acquire_connection_permit(QuotaSubject::Client { user: "user", client_id }).ok()
    };
    let mut permits = vec![connect(&fleet, 0, b"app-1"), connect(&fleet, 0, b"app-2"), connect(&fleet, 1, b"app-3")];
    fleet.run_for(0.4);
    assert!(permits.iter().all(Option::is_some) && connect(&fleet, 1, b"app-4").is_none());
    permits.remove(0);
    fleet.run_for(0.4);
    permits.push(connect(&fleet, 1, b"app-4"));
    assert!(permits[2].is_some() && connect(&fleet, 1, b"app-5").is_none());

    fleet.totals_by_bucket = None;
    fleet.run_for(0.4);
    assert!(connect(&fleet, 1, b"app-5").is_some(), "a stale remote count must not reject a connection");
}

/// The members are the client.ids that start with `name`.
fn create_tenant(name: &str, guarantee: f64, ceiling: f64, weight: f64) -> Tenant {
    let members = vec![Entity { client_id: Name::from_glob(&format!("{name}*")), ..Entity::default() }];
    let [guarantee, ceiling] = [guarantee, ceiling].map(|fraction| [Some((fraction * LIMIT as f64) as u64), None]);
    Tenant { name: name.into(), members, guarantee, ceiling, weight: Some(weight) }
}

fn create_tenant_quotas(list: Vec<Tenant>, rules: &[Rule]) -> Quotas {
    let tenants = Tenants { capacity: [Some(LIMIT), None], mode: Mode::Enforce, list };
    tenants.validate_tenants(|_| String::new()).unwrap();
    Quotas::new(rules.to_vec(), SECOND).with_tenants(tenants)
}

#[test]
fn tenants_get_guarantee_plus_weighted_surplus() {
    let list = || {
        vec![create_tenant("a", 0.2, 1.0, 1.0), create_tenant("b", 0.4, 1.0, 3.0), create_tenant("c", 0.0, 0.05, 4.0)]
    };
    let single_proxy = Fleet { totals_by_bucket: None, ..Fleet::new(1, |_| create_tenant_quotas(list(), &[])) };
    for mut fleet in [single_proxy, Fleet::new(3, |now| create_tenant_quotas(list(), &[]).with_fleet(now))] {
        let size = fleet.proxies.len();
        for (index, (name, expected)) in
            [("a", &[1.0][..]), ("b", &[0.3, 0.7]), ("c", &[0.2875, 0.6625, 0.05])].into_iter().enumerate()
        {
            fleet.set_client_load(index % size, name, UNLIMITED_DEMAND, 1000);
            fleet.run_for(2.0);
            fleet.assert_rates(2.0, expected);
        }
    }
}

#[test]
fn member_quota_and_minimum_share_prevent_starvation() {
    let replay = create_rule(Name::Absent, Name::Exact("a-replay".into()), LIMIT / 10);
    let mut fleet = Fleet::new(1, |_| {
        create_tenant_quotas(
            vec![create_tenant("a", 1.0, 1.0, 1.0), create_tenant("b", 0.0, 1.0, 1.0)],
            std::slice::from_ref(&replay),
        )
    });
    fleet.set_client_load(0, "a-live", 500_000.0, 1000);
    fleet.set_client_load(0, "a-replay", UNLIMITED_DEMAND, 1000);
    fleet.set_client_load(0, "stranger", UNLIMITED_DEMAND, 1000);
    fleet.run_for(3.0);
    fleet.assert_rates(3.0, &[0.5, 0.1, 0.4]);
    fleet.set_client_load(0, "a-live", UNLIMITED_DEMAND, 1000);
    fleet.set_client_load(0, "b", UNLIMITED_DEMAND, 1000);
    fleet.run_for(3.0);
    let rates = fleet.run_for(10.0);
    assert_eq!(rates.iter().filter(|(.., rate)| (0.0045..0.0055).contains(rate)).count(), 2, "{rates:?}");
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn allocation_is_work_conserving(
        requests in vec((0.0..10.0, 10.0..200.0, 0.1..5.0, prop_oneof![Just(UNLIMITED_DEMAND), 0.0..60.0]), 1..10),
    ) {
        let requests: Vec<_> = requests.into_iter().map(|(floor, ceiling, weight, demand)| AllocationRequest { floor, ceiling, weight, demand }).collect();
        let rates = allocate_capacity(100.0, &requests);
        let total_used: f64 = requests.iter().zip(&rates).map(|(request, rate)| rate.min(request.demand)).sum();
        let total_demand: f64 = requests.iter().map(|request| request.demand.min(request.ceiling)).sum();
        prop_assert!((total_used - total_demand.min(100.0)).abs() < 1e-6, "{total_used} of {total_demand}");
        prop_assert!(requests.iter().zip(&rates).all(|(request, rate)| (request.floor..=request.ceiling).contains(rate)));
    }
}
