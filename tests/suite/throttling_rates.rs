//! Saturating clients get their quota at a smooth rate, and no bypass strategy exceeds the rate bound.
//!
//! Other tests share the machine, so the margins are wide. `cargo xtask bench rates` measures the accuracy.

use std::time::{Duration, Instant};

use weir_tests::greedy::{BypassStrategy, LoadResult, LoadTarget, create_filled_topic};
use weir_tests::{Client, Cluster, Weir, raw};

use crate::{WINDOW_SECONDS, assert_rate_limited, build_produce, format_client_quota};

const RATE: u64 = 1 << 20;
const DURATION_SECONDS: u64 = 12;

#[test]
fn saturating_producers_are_limited_without_errors() {
    let cluster = Cluster::shared();
    for (client, batch_bytes) in [(Client::Java, 16_384), (Client::Librdkafka, 100_000)] {
        let (weir, topic) = (Weir::start(cluster, &format_client_quota("greedy", RATE)), cluster.create_topic(&[2]));
        let outcome = build_target(&weir).run_producer(client, &topic, batch_bytes, DURATION_SECONDS);

        assert_smooth(&outcome);
        let report = &outcome.report;
        assert!(report.errors.is_empty() && report.throttle_avg_ms > 0.0, "{client:?}: {report:?}");
        assert_eq!(weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[]), 0.0, "{client:?}");
    }
}

#[test]
fn saturating_consumer_reads_all_partitions_at_quota() {
    assert_consumers_share_quota(1, &[3, 100, 16, 1, 60, 35, 8]);
}

#[test]
fn fifty_consumers_share_one_quota() {
    assert_consumers_share_quota(50, &[16]);
}

fn assert_consumers_share_quota(consumer_count: u32, records_per_batch: &[u64]) {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1001; 5], RATE * DURATION_SECONDS / 2, records_per_batch);
    for client in Client::ALL {
        let weir = Weir::start(cluster, &format_client_quota("greedy", RATE));
        let outcome = build_target(&weir).run_consumer(client, &topic, consumer_count, DURATION_SECONDS);

        assert_smooth(&outcome);
        let even_share = outcome.by_partition.iter().sum::<u64>() / 5;
        assert!(outcome.by_partition.iter().all(|bytes| *bytes > even_share / 2), "{client:?}: {outcome:?}");
        let report = &outcome.report;
        assert_eq!((report.duplicates, report.gaps, report.reordered), (0, 0, 0), "{client:?}");
        assert!(report.errors.is_empty() && report.throttle_avg_ms > 0.0, "{client:?}: {report:?}");
    }
}

#[track_caller]
fn assert_smooth<R: std::fmt::Debug>(outcome: &LoadResult<R>) {
    let (delivered, wire) = (outcome.delivered.compare_to_quota(RATE), outcome.wire.compare_to_quota(RATE));
    eprintln!("delivered {delivered:?}, on the wire {wire:?}, in {outcome:?}");
    // A late sample moves bytes into the span, so up to 0.5 s is added for sampling jitter.
    let seconds = (DURATION_SECONDS - 1) as f64;
    assert_rate_limited(wire.mean * RATE as f64 * seconds / (seconds + 0.5), RATE, seconds + 0.5);
    assert!(delivered.mean >= 0.8 * wire.mean, "too many of the charged bytes were not delivered");
    // The rate bound allows two seconds of quota in the first second, plus one batch for each of 50 connections.
    assert!(delivered.first_second <= 3.0, "the initial burst is too large");
    // A busy machine can stall a client for a second or two. A limiter that works in bursts stalls it for most of the run.
    let stall_count = outcome.delivered.0.iter().filter(|bytes| **bytes < RATE * 4 / 10).count();
    assert!(stall_count <= 2 && delivered.coefficient_of_variation <= 0.6, "the rate is not smooth");
}

#[test]
fn produce_bypass_strategies_stay_within_rate_bound() {
    const BATCH_BYTES: u64 = 50_000;
    let cluster = Cluster::shared();
    for strategy in BypassStrategy::ALL {
        let topic = cluster.create_topic(&[1]);
        let request = build_produce(&topic, "t", 0..BATCH_BYTES / 1000, 1000);
        assert_within_rate_bound(strategy, BATCH_BYTES + 1000, |target| {
            target.send_repeatedly(strategy, 1, &request, BYPASS_DURATION);
            cluster.get_log_bytes(&topic)
        });
    }
}

#[test]
fn fetch_bypass_strategies_stay_within_rate_bound() {
    let topic = create_filled_topic(Cluster::shared(), &[1], 2 << 20, &[16]);
    for strategy in BypassStrategy::ALL {
        let request = raw::build_fetch_request(&topic, 0, 0);
        assert_within_rate_bound(strategy, strategy.connection_count() * 17_000, |target| {
            target.send_repeatedly(strategy, 1, &request, BYPASS_DURATION)
        });
    }
}

const BYPASS_RATE: u64 = 100 << 10;
const BYPASS_DURATION: Duration = Duration::from_secs(4);

/// Asserts that `run` transfers at most rate × (span + window) bytes, plus `allowance` for the last request or batches.
#[track_caller]
fn assert_within_rate_bound(strategy: BypassStrategy, allowance: u64, run: impl FnOnce(LoadTarget) -> u64) {
    let weir = Weir::start(Cluster::shared(), &format_client_quota("greedy", BYPASS_RATE));
    let start = Instant::now();
    let bytes = run(build_target(&weir));
    let max_bytes = (BYPASS_RATE as f64 * (start.elapsed().as_secs_f64() + WINDOW_SECONDS)) as u64 + allowance;
    assert!(
        (BYPASS_RATE * BYPASS_DURATION.as_secs() / 2..=max_bytes).contains(&bytes),
        "{strategy:?}: {bytes} of at most {max_bytes}"
    );
}

fn build_target(weir: &Weir) -> LoadTarget<'_> {
    LoadTarget { cluster: Cluster::shared(), weir: Some(weir), client_id: "greedy" }
}
