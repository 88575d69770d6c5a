//! Shares while the fleet's store is unavailable.

use super::*;

const FLEET_SIZE: usize = 30;

/// Starts a client "app" at `offered_rates[i] × LIMIT` on proxy `i`, and makes the store unavailable 5 s later.
fn start_outage(offered_rates: &[f64]) -> Fleet {
    let mut fleet = Fleet::with_single_limit(FLEET_SIZE);
    set_offered_rates(&mut fleet, offered_rates);
    fleet.run_for(5.0);
    fleet.totals_by_bucket = None;
    fleet
}

fn set_offered_rates(fleet: &mut Fleet, offered_rates: &[f64]) {
    for (proxy, offered_rate) in offered_rates.iter().enumerate() {
        fleet.set_client_load(proxy, "app", offered_rate * LIMIT as f64, 2000);
    }
}

fn measure_total_rate(fleet: &mut Fleet, seconds: f64) -> f64 {
    fleet.run_for(seconds).iter().map(|(.., rate)| rate).sum()
}

/// Replaces proxy 0 with a new process that has no clients, and returns the shares that the old one would have saved.
fn restart_first_proxy(fleet: &mut Fleet) -> Vec<(BucketId, f64)> {
    let quotas = Arc::new(create_per_client_quotas(LIMIT, SECOND).with_fleet(fleet.now));
    let allocator = ShareAllocator::new(Arc::clone(&quotas), fleet.now);
    let proxy = Proxy { quotas, allocator, clients: Vec::new(), reported: Vec::new() };
    std::mem::replace(&mut fleet.proxies[0], proxy).allocator.collect_restricted_shares(fleet.now)
}

#[test]
fn new_client_gets_whole_limit() {
    for (offered_rate, expected) in [(0.5, 0.5), (0.95, 0.95), (UNLIMITED_DEMAND, 1.0)] {
        for is_restarted in [false, true] {
            let mut fleet = start_outage(&[]);
            if is_restarted {
                restart_first_proxy(&mut fleet);
            }
            set_offered_rates(&mut fleet, &[offered_rate]);
            fleet.assert_rates(30.0, &[expected]);
        }
    }
}

#[test]
fn unknown_budget_is_limited_per_proxy() {
    let mut fleet = start_outage(&[]);
    set_offered_rates(&mut fleet, &[UNLIMITED_DEMAND; FLEET_SIZE]);
    fleet.assert_rates(30.0, &[1.0; FLEET_SIZE]);
}

#[test]
fn saturated_budget_keeps_shares() {
    start_outage(&[UNLIMITED_DEMAND, 0.1]).assert_rates(30.0, &[0.9, 0.1]);
    start_outage(&[0.6; FLEET_SIZE]).assert_rates(30.0, &[1.0 / FLEET_SIZE as f64; FLEET_SIZE]);
}

#[test]
fn restriction_survives_brief_stall_and_ends_with_overload() {
    let mut fleet = start_outage(&[0.6; 3]);
    for (stall_seconds, offered_rates, expected) in
        [(3.0, [0.6; 3], [1.0 / 3.0; 3]), (12.0, [0.9, 0.0, 0.0], [0.9, 0.0, 0.0])]
    {
        set_offered_rates(&mut fleet, &[0.01; 3]);
        fleet.run_for(stall_seconds);
        set_offered_rates(&mut fleet, &offered_rates);
        fleet.run_for(2.0);
        fleet.assert_rates(10.0, &expected);
    }
}

#[test]
fn restarted_proxy_keeps_saved_share() {
    for age in [Duration::ZERO, 60 * SECOND] {
        let mut fleet = start_outage(&[UNLIMITED_DEMAND; 3]);
        let shares = restart_first_proxy(&mut fleet);
        fleet.proxies[0].allocator.restore_shares(shares, age, fleet.now);
        fleet.run_for(1.0);
        set_offered_rates(&mut fleet, &[UNLIMITED_DEMAND]);
        let (.., initial_rate) = fleet.run_for(if age.is_zero() { 1.0 } else { 3.0 })[0];
        assert_eq!(initial_rate < 0.7, age.is_zero(), "a recent share must also limit the burst: {initial_rate}");
        fleet.assert_rates(10.0, &[1.0 / 3.0; 3]);
    }
}

#[test]
fn single_large_batch_causes_no_restriction() {
    let mut fleet = start_outage(&[0.01; FLEET_SIZE]);
    let budget = fleet.proxies[0].clients.remove(0).budget;
    budget.charge_bytes(5 * LIMIT, fleet.now);
    fleet.run_for(5.2);
    assert_eq!(budget.compute_throttle_time(fleet.now), Duration::ZERO);
}

#[test]
fn tenants_divide_capacity_without_totals() {
    let list = || vec![create_tenant("a", 0.2, 1.0, 1.0), create_tenant("b", 0.4, 1.0, 3.0)];
    let mut fleet = Fleet::new(FLEET_SIZE, |now| create_tenant_quotas(list(), &[]).with_fleet(now));
    fleet.totals_by_bucket = None;
    for (name, expected) in [("a", &[1.0][..]), ("b", &[0.3, 0.7])] {
        fleet.set_client_load(0, name, UNLIMITED_DEMAND, 1000);
        fleet.run_for(2.0);
        fleet.assert_rates(5.0, expected);
    }
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 24, ..create_proptest_config() })]

    /// The load is redistributed arbitrarily during the outage, and its sum stays at 90% of the limit.
    #[test]
    fn load_within_limit_is_never_slowed(weights in vec(vec(0.0..1.0_f64, FLEET_SIZE), 2), exponent in 1..40) {
        let [before, after] = [0, 1].map(|index| {
            let weights: Vec<_> = weights[index].iter().map(|weight| weight.powi(exponent)).collect();
            weights.iter().map(|weight| 0.9 * weight / weights.iter().sum::<f64>()).collect::<Vec<_>>()
        });
        let mut fleet = Fleet::with_single_limit(FLEET_SIZE);
        set_offered_rates(&mut fleet, &before);
        fleet.run_for(30.0);
        fleet.totals_by_bucket = None;
        set_offered_rates(&mut fleet, &after);
        fleet.run_for(10.0);
        let clients = fleet.proxies.iter().flat_map(|proxy| &proxy.clients);
        let backlogs: Vec<_> = clients.map(|client| client.unsent as u64 / client.batch).collect();
        prop_assert_eq!(backlogs, [0; FLEET_SIZE]);
    }

    /// Whatever the load was before the outage, every client then sends as much as it can.
    #[test]
    fn active_budget_holds_within_ten_percent(
        offered_rates in vec(prop_oneof![1 => Just(UNLIMITED_DEMAND), 20 => 0.005..0.08], 1..=FLEET_SIZE),
    ) {
        let mut fleet = start_outage(&offered_rates);
        set_offered_rates(&mut fleet, &vec![UNLIMITED_DEMAND; offered_rates.len()]);
        fleet.run_for(3.0);
        let total_rate = measure_total_rate(&mut fleet, 20.0);
        prop_assert!((0.9..=1.1).contains(&total_rate), "total rate {total_rate}");
    }
}
