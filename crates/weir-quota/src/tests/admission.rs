use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::MAX_OVERDRAFT_BYTES;
use crate::bucket_table::MAX_IDLE_BUCKETS;

#[derive(Debug, Clone)]
enum Action {
    Send,
    SendOnOverdraft,
    Reconnect,
    Cancel,
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn admitted_bytes_stay_within_rate_bound(
        rate in 1000..500_000u64,
        window_ms in 10..3000u64,
        actions in vec((0..300u64, 0..8usize, 1..200_000u64, prop_oneof![
            4 => Just(Action::Send), 1 => Just(Action::SendOnOverdraft), 1 => Just(Action::Reconnect), 1 => Just(Action::Cancel),
        ]), 1..200),
    ) {
        let window = Duration::from_millis(window_ms);
        let quotas = create_per_client_quotas(rate, window);
        let mut now = get_start_time();
        let mut waiters: Vec<_> = (0..8).map(|_| create_waiter()).collect();
        let mut admitted = Vec::new();
        for (pause_ms, connection, bytes, action) in actions {
            now += Duration::from_millis(pause_ms);
            let (budget, waiter) = (resolve_client_budget(&quotas, "greedy", now), &mut waiters[connection]);
            let sent = match action {
                Action::Send => try_send(&budget, bytes, waiter, now),
                Action::SendOnOverdraft => budget.admit_on_overdraft(bytes, waiter, now).map(|reservation| reservation.settle_bytes(bytes, now)).is_some(),
                Action::Reconnect => { *waiter = self::create_waiter(); false }
                Action::Cancel => { drop(budget.admit_request(bytes, waiter, now)); false }
            };
            if sent {
                admitted.push((now, bytes));
            }
        }
        for (first, (from, _)) in admitted.iter().enumerate() {
            let mut total = 0;
            for (to, bytes) in &admitted[first..] {
                total += bytes;
                let accrued = (rate as f64 * (*to - *from + window).as_secs_f64()).ceil() as u64;
                prop_assert!(total <= accrued + MAX_OVERDRAFT_BYTES.max(*bytes));
            }
        }
    }

    #[test]
    fn saturating_connections_share_full_rate_in_order(rate in 1000..500_000u64, bytes in 100..50_000u64, count in 1..50usize) {
        let start = get_start_time();
        let budget = resolve_client_budget(&create_per_client_quotas(rate, SECOND), "greedy", start);
        assert!(try_send(&budget, rate + 1, &mut create_waiter(), start));
        let mut connections: Vec<_> = (0..count).map(|_| Arc::new(WakeFlag::default())).map(|flag| (Waiter::new(flag.clone().into()), flag)).collect();
        for (waiter, _) in &mut connections {
            prop_assert!(!try_send(&budget, bytes, waiter, start));
        }
        let mut now = start;
        for turn in 0..500 {
            let (waiter, woken) = &mut connections[turn % count];
            prop_assert!(turn == 0 || count == 1 || woken.0.swap(false, Ordering::Relaxed));
            let Admit::At(due) = budget.admit_request(bytes, waiter, now) else { panic!("expected Admit::At for the first waiter on a bucket in debt") };
            now = due;
            prop_assert!(try_send(&budget, bytes, waiter, now));
            prop_assert!(!try_send(&budget, bytes, waiter, now));
        }
        let achieved = 499.0 * bytes as f64 / (now - start).as_secs_f64();
        prop_assert!((achieved / rate as f64 - 1.0).abs() < 0.001);
    }
}

#[test]
fn bucket_caps_idle_credit_at_burst() {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1000, 3 * SECOND), "idle", start);
    assert_eq!(budget.get_snapshot(start + 3600 * SECOND).available, 3000);
}

#[test]
fn oversized_request_debt_survives_bucket_eviction() {
    let (quotas, start) = (create_per_client_quotas(1024, SECOND), get_start_time());
    assert!(try_send(&resolve_client_budget(&quotas, "debtor", start), 1 << 20, &mut create_waiter(), start));
    let later = start + 1000 * SECOND;
    for client_index in 0..20_000 {
        resolve_client_budget(&quotas, &client_index.to_string(), later);
    }
    assert!(quotas.buckets().count_buckets() < 2000);
    assert_eq!(resolve_client_budget(&quotas, "debtor", later).compute_throttle_time(later), 23 * SECOND);
}

#[test]
fn full_table_assigns_overflow_bucket_to_new_names() {
    let named = create_rule(Name::Absent, Name::Exact("named".into()), 1000);
    let (quotas, now) = (Quotas::new([create_rule(Name::Absent, Name::Default, 1), named], SECOND), get_start_time());
    let admitted = (0..MAX_IDLE_BUCKETS * 5 / 4)
        .filter(|id| try_send(&resolve_client_budget(&quotas, &id.to_string(), now), 100, &mut create_waiter(), now));
    assert!((MAX_IDLE_BUCKETS..=MAX_IDLE_BUCKETS + 1).contains(&admitted.count()));
    assert!(try_send(&resolve_client_budget(&quotas, "named", now), 100, &mut create_waiter(), now));
    let repaid = now + 200 * SECOND;
    assert!((0..100).all(|id| try_send(
        &resolve_client_budget(&quotas, &format!("new-{id}"), repaid),
        100,
        &mut create_waiter(),
        repaid
    )));
}

#[test]
fn rotating_client_ids_do_not_push_other_users_into_overflow_bucket() {
    let (quotas, now) = (Quotas::new([create_rule(Name::Default, Name::Default, 1)], SECOND), get_start_time());
    let count_admitted = |user: &str, client_count: usize| {
        let is_admitted = |index: &usize| {
            let client_id = format!("{user}-{index}");
            let subject = QuotaSubject::Client { user, client_id: client_id.as_bytes() };
            let budget = quotas.resolve_budget(Mode::Enforce, Direction::Produce, subject, &[1], now).unwrap();
            try_send(&budget, 100, &mut create_waiter(), now)
        };
        (0..client_count).filter(is_admitted).count()
    };
    assert_eq!(count_admitted("mallory", MAX_IDLE_BUCKETS * 5 / 4), MAX_IDLE_BUCKETS + 1);
    assert!(count_admitted("second-rotator", 5000) <= 512);
    assert_eq!([count_admitted("alice", 100), count_admitted("bob", 100)], [100, 100]);
    (0..100).for_each(|index| _ = count_admitted(&index.to_string(), 600));
    assert!(quotas.buckets().count_buckets() <= 2 * MAX_IDLE_BUCKETS + 1);
}

#[test]
fn exact_rule_buckets_do_not_fill_table() {
    let names: Vec<_> = (0..MAX_IDLE_BUCKETS * 5 / 4).map(|id| format!("named-{id}")).collect();
    let rules = names.iter().map(|name| create_rule(Name::Absent, Name::Exact(name.as_str().into()), 1));
    let (quotas, now) =
        (Quotas::new(rules.chain([create_rule(Name::Absent, Name::Default, 1)]), SECOND), get_start_time());
    let is_admitted = |name: &str| try_send(&resolve_client_budget(&quotas, name, now), 100, &mut create_waiter(), now);
    assert!(names.iter().all(|name| is_admitted(name)));
    assert!((0..100).all(|id| is_admitted(&format!("new-{id}"))), "each new client.id must get a separate bucket");
}

#[test]
fn reservation_refund_wakes_queue_without_debt() {
    let now = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1000, SECOND), "shared", now);
    let unspent_reservation = budget.admit_request(100 << 20, &mut create_waiter(), now);
    let woken = Arc::new(WakeFlag::default());
    let mut queued_waiter = Waiter::new(woken.clone().into());
    assert!(!try_send(&budget, 10, &mut queued_waiter, now));
    assert_eq!(budget.compute_throttle_time(now), Duration::ZERO);
    drop(unspent_reservation);
    assert!(woken.0.load(Ordering::Relaxed) && try_send(&budget, 10, &mut queued_waiter, now));
}

#[test]
fn settlement_charges_excess_after_long_poll() {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1000, SECOND), "consumer", start);
    budget.force_admit(10, start).settle_bytes(6010, start + 60 * SECOND);
    assert_eq!(budget.compute_throttle_time(start + 60 * SECOND), Duration::from_millis(5010));
}

#[test]
fn long_poll_reservations_count_toward_burst() {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1000, SECOND), "group", start);
    let reserve_half = |second| {
        budget.force_admit(budget.get_snapshot(start + second * SECOND).available / 2, start + second * SECOND)
    };
    let polls: Vec<_> = (0..20).map(reserve_half).collect();
    assert!(budget.get_snapshot(start + 60 * SECOND).available < 10);
    polls.into_iter().for_each(|poll| poll.settle_bytes(0, start + 60 * SECOND));
    assert_eq!(budget.get_snapshot(start + 60 * SECOND).available, 1000);
}

/// Returns the bytes that each of two saturating connections sends in 20 s at 100 kB/s. The first connection uses
/// the overdraft after waiting for `timeout_ms`.
fn simulate_two_connections(sizes: [u64; 2], timeout_ms: u64) -> [u64; 2] {
    let start = get_start_time();
    let quotas = create_per_client_quotas(100_000, Duration::from_millis(10));
    let budgets = [0, 1].map(|_| resolve_client_budget(&quotas, "shared", start));
    let (mut waiters, mut totals, mut first_sent_ms) = ([create_waiter(), create_waiter()], [0; 2], 0);
    for (ms, index) in (0..20_000).flat_map(|ms| [(ms, 0), (ms, 1)]) {
        let (now, bytes, waiter) = (start + Duration::from_millis(ms), sizes[index], &mut waiters[index]);
        let budget = &budgets[index];
        let is_due = index == 0 && ms >= first_sent_ms + timeout_ms;
        if try_send(budget, bytes, waiter, now)
            || is_due
                && budget
                    .admit_on_overdraft(bytes, waiter, now)
                    .map(|reservation| reservation.settle_bytes(bytes, now))
                    .is_some()
        {
            totals[index] += bytes;
            first_sent_ms = if index == 0 { ms } else { first_sent_ms };
        }
    }
    totals
}

#[test]
fn connections_share_bucket_by_bytes() {
    let [small, large] = simulate_two_connections([2000, 50_000], 60_000);
    assert!(small.abs_diff(large) < 150_000, "{small} and {large}");
}

#[test]
fn overdraft_does_not_starve_queued_waiter() {
    let [overdraft_bytes, queued_bytes] = simulate_two_connections([10_000, 70_000], 100);
    assert!(queued_bytes > overdraft_bytes / 4, "{overdraft_bytes} and {queued_bytes}");
}

#[test]
fn leave_queue_keeps_queue_position() {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1000, SECOND), "shared", start);
    let (mut first_waiter, mut second_waiter) = (create_waiter(), create_waiter());
    assert!(try_send(&budget, 2000, &mut create_waiter(), start));
    assert!(!try_send(&budget, 1000, &mut first_waiter, start));
    first_waiter.leave_queue();
    assert!(try_send(&budget, 1000, &mut second_waiter, start + SECOND));
    assert!(!try_send(&budget, 1000, &mut second_waiter, start + SECOND));
    assert!(try_send(&budget, 1000, &mut first_waiter, start + 2 * SECOND));
}

#[test]
fn exhausted_overdraft_stays_closed_until_repayment() {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(1024, SECOND), "java", start);
    let try_overdraft = |bytes, now| {
        budget
            .admit_on_overdraft(bytes, &mut create_waiter(), now)
            .map(|reservation| reservation.settle_bytes(bytes, now))
            .is_some()
    };
    assert_eq!([16 << 10; 6].map(|bytes| try_overdraft(bytes, start)), [true, true, true, true, true, false]);
    assert!(!try_overdraft(1, start + 70 * SECOND));
    assert!(try_overdraft(2000, start + 79 * SECOND) && try_overdraft(2000, start + 79 * SECOND));
}

#[test]
fn multi_bucket_budget_queues_on_indebted_bucket() {
    let (quotas, now) = (create_per_client_quotas(1000, SECOND), get_start_time());
    let resolve_budget = |brokers: &[i32]| {
        quotas
            .resolve_budget(
                Mode::Enforce,
                Direction::Produce,
                QuotaSubject::Client { user: "user", client_id: b"app" },
                brokers,
                now,
            )
            .unwrap()
    };
    assert!(try_send(&resolve_budget(&[2]), 500, &mut create_waiter(), now));
    let mut multi_broker_waiter = create_waiter();
    assert!(try_send(&resolve_budget(&[1, 2]), 700, &mut multi_broker_waiter, now));
    assert!(!try_send(&resolve_budget(&[1, 2]), 700, &mut multi_broker_waiter, now));
    assert_eq!(resolve_budget(&[1]).get_snapshot(now).available, 300);
    assert!(try_send(&resolve_budget(&[1]), 100, &mut create_waiter(), now));
}
