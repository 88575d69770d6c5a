use std::task::Waker;

use proptest::prelude::*;

use super::*;
use crate::{Admit, Change, Waiter};

fn create_client_entity(name: &str) -> Entity {
    Entity { client_id: name.parse().unwrap(), ..Entity::default() }
}

fn set_rule(quotas: &Quotas, entity: Entity, key: Key, value: Option<f64>, now: Instant) {
    quotas.apply_changes([Change::new(entity, key, value)], now);
}

#[test]
fn debt_survives_rule_change_and_override() {
    let (quotas, now) = (create_per_client_quotas(1000, SECOND), get_start_time());
    resolve_client_budget(&quotas, "app", now).charge_bytes(9000, now);
    set_rule(&quotas, create_client_entity("<default>"), Key::ProducerByteRate, Some(2000.0), now);
    assert_eq!(resolve_client_budget(&quotas, "app", now).compute_throttle_time(now), 4 * SECOND);
    set_rule(&quotas, create_client_entity("app"), Key::ProducerByteRate, Some(500.0), now);
    assert_eq!(resolve_client_budget(&quotas, "app", now).compute_throttle_time(now), 16 * SECOND);

    let budgets = quotas.list_budgets(Mode::Enforce, QuotaSubject::Client { user: "user", client_id: b"app" });
    assert_eq!(budgets.iter().filter(|(id, _)| quotas.buckets().forgive_debts(*id, now)).count(), 1);
    assert_eq!(resolve_client_budget(&quotas, "app", now).get_snapshot(now).available, 0);
    assert_eq!(resolve_client_budget(&quotas, "app", now).compute_throttle_time(now), Duration::ZERO);
}

#[test]
fn new_rule_starts_with_empty_bucket() {
    let (quotas, now) = (Quotas::new([], SECOND), get_start_time());
    set_rule(&quotas, create_client_entity("<default>"), Key::ProducerByteRate, Some(1000.0), now);
    let available = |client_id, now| resolve_client_budget(&quotas, client_id, now).get_snapshot(now).available;
    assert_eq!(
        [available("a", now), available("b", now + SECOND / 4), available("c", now + 9 * SECOND)],
        [0, 250, 1000]
    );
}

#[test]
fn rule_window_overrides_top_level_window_and_starts_full() {
    let (quotas, now) = (create_per_client_quotas(1000, SECOND), get_start_time());
    let rule = Rule { window: Some(10 * SECOND), ..create_rule(Name::Absent, Name::Exact("batch".into()), 1000) };
    quotas.apply_changes([rule.into()], now);
    let get_balance = |client_id, now| resolve_client_budget(&quotas, client_id, now).get_snapshot(now).available;
    assert_eq!([get_balance("batch", now), get_balance("other", now)], [10_000, 1000]);

    resolve_client_budget(&quotas, "batch", now).charge_bytes(12_000, now);
    let restarted = Quotas::new(quotas.find_matching_rules(Key::ProducerByteRate, Mode::Enforce, BATCH_CLIENT), SECOND);
    quotas
        .buckets()
        .collect_debts(9, |_| true, now)
        .into_iter()
        .for_each(|(id, debt)| restarted.import_debt(id, debt, now));
    for quotas in [&quotas, &restarted] {
        let later = now + 9 * SECOND;
        assert_eq!(resolve_client_budget(quotas, "batch", later).get_snapshot(later).available, 7000);
    }
}

const BATCH_CLIENT: QuotaSubject = QuotaSubject::Client { user: "user", client_id: b"batch" };

#[test]
fn exemption_follows_precedence_unless_suspended() {
    let (quotas, now) = (create_per_client_quotas(1000, SECOND), get_start_time());
    let check_limited = || {
        ["app", "other"].map(|id| {
            quotas
                .resolve_budget(
                    Mode::Enforce,
                    Direction::Produce,
                    QuotaSubject::Client { user: "user", client_id: id.as_bytes() },
                    &[1],
                    now,
                )
                .is_some()
        })
    };
    set_rule(&quotas, create_client_entity("<default>"), Key::Exempt, Some(1.0), now);
    set_rule(&quotas, create_client_entity("app"), Key::Exempt, Some(0.0), now);
    assert_eq!(check_limited(), [true, false]);
    set_rule(&quotas, Entity::default(), Key::Suspended, Some(1.0), now);
    assert_eq!(check_limited(), [false, false]);
}

#[test]
fn request_rate_covers_all_directions() {
    let (quotas, start) = (Quotas::new([], SECOND), get_start_time());
    set_rule(&quotas, create_client_entity("app"), Key::RequestRate, Some(2.5), start);
    let (mut waiter, mut admitted) = (Waiter::new(Waker::noop().clone()), 0);
    for (ms, direction) in (1..=100_000).zip([Direction::Produce, Direction::Fetch, Direction::Other].iter().cycle()) {
        let now = start + Duration::from_millis(ms);
        let budget = quotas
            .resolve_budget(
                Mode::Enforce,
                *direction,
                QuotaSubject::Client { user: "user", client_id: b"app" },
                &[1],
                now,
            )
            .unwrap();
        if let Admit::Now(reservation) = budget.admit_request(1 << 20, &mut waiter, now) {
            reservation.settle_bytes(1 << 20, now);
            admitted += 1;
        }
    }
    assert_eq!(admitted, 251);
}

#[test]
fn max_connections_counts_existing_connections() {
    let (quotas, subject) = (Quotas::new([], SECOND), QuotaSubject::Client { user: "user", client_id: b"app" });
    let mut permits =
        vec![quotas.acquire_connection_permit(subject).unwrap(), quotas.acquire_connection_permit(subject).unwrap()];
    set_rule(&quotas, create_client_entity("app"), Key::MaxConnections, Some(2.0), get_start_time());
    assert!(quotas.acquire_connection_permit(subject).is_err());
    permits.pop();
    assert!(quotas.acquire_connection_permit(subject).is_ok());
}

#[test]
fn rule_change_preserves_idle_client_balance() {
    let (quotas, now) = (create_per_client_quotas(1_000_000, SECOND), get_start_time());
    resolve_client_budget(&quotas, "app", now).charge_bytes(4_000_000, now);
    set_rule(&quotas, create_client_entity("app"), Key::ProducerByteRate, Some(1000.0), now);
    assert_eq!(
        resolve_client_budget(&quotas, "app", now + 10 * SECOND).compute_throttle_time(now + 10 * SECOND),
        2990 * SECOND
    );

    let pair = Entity { user: Name::Default, ..create_client_entity("other") };
    set_rule(&quotas, pair.clone(), Key::ProducerByteRate, Some(1.0), now);
    set_rule(&quotas, pair, Key::ProducerByteRate, None, now + 10 * SECOND);
    assert_eq!(resolve_client_budget(&quotas, "other", now + 10 * SECOND).get_snapshot(now + 10 * SECOND).available, 0);
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn name_round_trips_through_config_string(name in r"(\\|\*|<default>|<Default>| |a){1,4}") {
        for name in [Name::from_glob(&name), Name::Exact(name.into())] {
            prop_assert_eq!(name.to_config_string().unwrap().parse(), Ok(name));
        }
    }
}

#[test]
fn readers_see_previous_rules_during_update() {
    let (quotas, now) = (Quotas::new([], SECOND), get_start_time());
    let count_covered = || {
        let subjects = [b"a", b"b"].map(|client_id| QuotaSubject::Client { user: "user", client_id });
        subjects.into_iter().filter(|subject| quotas.is_covered(Key::RequestRate, *subject)).count()
    };
    for (value, previous_count) in [(Some(1.0), 0), (None, 2)] {
        let changes = ["a", "b", "c"].map(|name| Change::new(create_client_entity(name), Key::RequestRate, value));
        quotas.apply_changes(changes.into_iter().inspect(|_| assert_eq!(count_covered(), previous_count)), now);
        assert_eq!(count_covered(), 2 - previous_count);
    }
}

#[test]
fn concurrent_permits_reach_limit_exactly() {
    let build_rule =
        |mode, value| Rule { key: Key::MaxConnections, mode, ..create_rule(Name::Default, Name::Absent, value) };
    let quotas = Quotas::new([build_rule(Mode::Enforce, 1000), build_rule(Mode::Shadow, 600)], SECOND);
    let acquire_permits = |client_id: u8| -> Vec<_> {
        let subject = QuotaSubject::Client { user: "user", client_id: &[client_id] };
        (0..1000).filter_map(|_| quotas.acquire_connection_permit(subject).ok()).collect()
    };
    for _ in 0..2 {
        let permits = std::thread::scope(|scope| {
            [0, 1, 2].map(|index| scope.spawn(move || acquire_permits(index))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(permits.iter().flatten().count(), 1000);
        assert!(permits.iter().flatten().any(|permit| permit.exceeded_shadow_rule.is_some()));
    }
    let permits = acquire_permits(0);
    assert_eq!(permits.iter().position(|permit| permit.exceeded_shadow_rule.is_some()), Some(600));
}
