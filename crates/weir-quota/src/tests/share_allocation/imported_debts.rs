//! Debts that proxies exchange through the fleet's store.

use super::*;
use crate::Debt;

fn take_own_debt(fleet: &Fleet) -> Option<(BucketId, Debt)> {
    fleet.proxies[0].quotas.buckets().take_own_debts(9, fleet.now).pop()
}

#[test]
fn imported_debt_is_repaid_at_whole_limit_for_any_share() {
    for proxy_count in [1, 4] {
        let mut fleet = Fleet::with_single_limit(30);
        resolve_client_budget(&fleet.proxies[0].quotas, "app", fleet.now).charge_bytes(10 * LIMIT, fleet.now);
        let (id, debt) = take_own_debt(&fleet).unwrap();
        assert_eq!(debt, Debt { amount: 10 * LIMIT as i64, rate: LIMIT });
        for proxy in 0..proxy_count {
            fleet.proxies[proxy].quotas.import_debt(id, debt, fleet.now);
            fleet.set_client_load(proxy, "app", UNLIMITED_DEMAND, 2000);
        }
        fleet.assert_rates(9.9, &vec![0.0; proxy_count]);
        fleet.run_for(0.2);
        fleet.assert_rates(2.0, &vec![1.0 / proxy_count as f64; proxy_count]);
    }
}

#[test]
fn own_debt_is_taken_once_and_excludes_imports() {
    let fleet = Fleet::with_single_limit(1);
    let (quotas, now) = (&fleet.proxies[0].quotas, fleet.now);
    let budget = resolve_client_budget(quotas, "app", now);
    budget.charge_bytes(3000, now);
    let [(id, _)] = quotas.buckets().collect_debts(9, |_| true, now)[..] else { panic!("expected one debt") };
    (0..2).for_each(|_| quotas.import_debt(id, Debt { amount: 50_000, rate: LIMIT }, now));
    let get_total = || quotas.buckets().collect_debts(9, |_| true, now)[0].1.amount;
    assert_eq!(get_total(), 53_000);
    assert_eq!([(); 2].map(|()| take_own_debt(&fleet).map(|(_, debt)| debt.amount)), [Some(3000), None]);
    assert_eq!(get_total(), 53_000);

    assert!(quotas.buckets().forgive_debts(id.to_budget_id(), now));
    budget.charge_bytes(700, now);
    assert_eq!(take_own_debt(&fleet).unwrap().1.amount, 700);
}
