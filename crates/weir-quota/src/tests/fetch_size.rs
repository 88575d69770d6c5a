//! Simulates consumers against a model of how a broker fills `max_bytes`.

use std::task::Waker;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Admit, FetchPlan, FetchResponseStats, FetchSizer, Reservation, Waiter};

const RATE: u64 = 1 << 20;
const SECONDS: usize = 30;
const LONG_POLL_MS: usize = 500;

struct Consumer {
    sizer: FetchSizer,
    waiter: Waiter,
    is_idle: bool,
    next_batch: usize,
    in_flight: Option<(usize, FetchPlan, Reservation)>,
}

struct SimulationResult {
    wire_per_second: [u64; SECONDS],
    records: u64,
    /// The lowest number of batches that a busy consumer received.
    min_batch_count: usize,
}

fn build_response(batches: &[u64], next: &mut usize, max_bytes: u64, framing: u64) -> FetchResponseStats {
    let mut stats = FetchResponseStats {
        length: 0,
        batch_count: 0,
        complete_batch_bytes: 0,
        max_batch_bytes: 0,
        truncated_bytes: 0,
    };
    while let Some(size) = batches.get(*next % batches.len().max(1)) {
        if stats.batch_count > 0 && stats.complete_batch_bytes + size > max_bytes {
            stats.truncated_bytes = max_bytes.saturating_sub(stats.complete_batch_bytes);
            break;
        }
        *next += 1;
        stats.batch_count += 1;
        stats.complete_batch_bytes += size;
        stats.max_batch_bytes = stats.max_batch_bytes.max(*size);
    }
    FetchResponseStats { length: framing + stats.complete_batch_bytes + stats.truncated_bytes, ..stats }
}

fn simulate_consumers(
    batches: &[u64],
    framing: u64,
    busy_count: usize,
    idle_count: usize,
    round_trip_ms: usize,
) -> SimulationResult {
    let start = get_start_time();
    let budget = resolve_client_budget(&create_per_client_quotas(RATE, SECOND), "group", start);
    let consumer = |index| Consumer {
        sizer: FetchSizer::default(),
        waiter: Waiter::new(Waker::noop().clone()),
        is_idle: index < idle_count,
        next_batch: 0,
        in_flight: None,
    };
    let mut consumers: Vec<_> = (0..idle_count + busy_count).map(consumer).collect();
    let mut run = SimulationResult { wire_per_second: [0; SECONDS], records: 0, min_batch_count: 0 };
    for ms in (0..SECONDS * 1000).step_by(2) {
        let now = start + Duration::from_millis(ms as u64);
        for consumer in &mut consumers {
            if let Some((_, plan, reservation)) = consumer.in_flight.take_if(|(due, ..)| *due <= ms) {
                let stats = build_response(
                    if consumer.is_idle { &[] } else { batches },
                    &mut consumer.next_batch,
                    plan.max_bytes,
                    framing,
                );
                reservation.settle_bytes(stats.length, now);
                consumer.sizer.record_response(plan.max_bytes, stats);
                run.wire_per_second[ms / 1000] += stats.length;
                run.records += if ms >= 2000 { stats.complete_batch_bytes } else { 0 };
            } else if consumer.in_flight.is_none() {
                let plan = consumer.sizer.plan_fetch(budget.get_snapshot(now), 1, 50 << 20);
                if let Admit::Now(reservation) = budget.admit_request(plan.reserved_bytes, &mut consumer.waiter, now) {
                    let long_poll = if consumer.is_idle && plan.may_long_poll { LONG_POLL_MS } else { 0 };
                    consumer.in_flight = Some((ms + round_trip_ms + long_poll, plan, reservation));
                }
            }
        }
    }
    run.min_batch_count = consumers[idle_count..].iter().map(|consumer| consumer.next_batch).min().unwrap();
    run
}

fn assert_smooth_and_efficient(run: &SimulationResult) {
    let shares = run.wire_per_second.map(|bytes| bytes as f64 / RATE as f64);
    let settled = &shares[2..];
    let mean = settled.iter().sum::<f64>() / settled.len() as f64;
    let variation =
        (settled.iter().map(|share| (share - mean).powi(2)).sum::<f64>() / settled.len() as f64).sqrt() / mean;
    let record_ratio = run.records as f64 / (RATE * settled.len() as u64) as f64;
    assert!(shares[0] <= 2.5 && (mean - 1.0).abs() <= 0.02 && variation <= 0.10, "{variation:.3} of {shares:.2?}");
    assert!(record_ratio >= 0.945, "{record_ratio:.3} as records");
    assert!(run.min_batch_count > 1);
}

/// Generates batches of up to 0.1 s of quota, either nearly equal in size or uniformly distributed.
fn generate_batch_sizes() -> impl Strategy<Value = Vec<u64>> {
    let largest = (0.0..9.0f64).prop_map(|exponent| (RATE as f64 / 10.0 / exponent.exp2()) as u64);
    (largest, any::<bool>())
        .prop_flat_map(|(largest, is_uniform)| vec(if is_uniform { largest - 3 } else { 100 }..=largest, 200))
}

proptest! {
    #![proptest_config(Config { cases: 48, max_shrink_iters: 0, ..create_proptest_config() })]

    #[test]
    fn single_consumer_reaches_quota_smoothly(batches in generate_batch_sizes(), framing in 70..600u64) {
        assert_smooth_and_efficient(&simulate_consumers(&batches, framing, 1, 0, 2));
    }
}

proptest! {
    #![proptest_config(Config { cases: 8, max_shrink_iters: 0, ..create_proptest_config() })]

    #[test]
    fn fifty_consumers_share_quota_smoothly(batches in generate_batch_sizes()) {
        assert_smooth_and_efficient(&simulate_consumers(&batches, 100, 50, 0, 2));
    }

    #[test]
    fn idle_long_polls_do_not_reduce_throughput(batches in generate_batch_sizes()) {
        assert_smooth_and_efficient(&simulate_consumers(&batches, 20, 1, 49, 2));
    }
}

#[test]
fn high_latency_consumer_reaches_quota() {
    let batches: Vec<_> = (0..50).map(|index| 2000 + index * 7919 % 20_000).collect();
    let run = simulate_consumers(&batches, 100, 1, 0, 80);
    assert!(run.records as f64 >= 0.9 * (RATE * (SECONDS as u64 - 2)) as f64);
}
