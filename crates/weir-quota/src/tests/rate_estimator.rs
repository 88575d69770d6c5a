//! Feeds arrivals to an estimator as a counter does, and compares each tick's estimate with the true rate.

use std::ops::Range;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;

use super::create_proptest_config;
use crate::{RateEstimator, TickSample, is_timed_arrival};

/// A time in seconds, and an amount.
type Arrival = (f64, u64);

/// The meter's thread sleeps for a second between ticks.
const TICK_SECONDS: f64 = 1.002;
const BATCH_BYTES: u64 = 1_000_000;

/// Each arrival is delayed by the next of `jitters`, as a fraction of `period`.
fn build_arrivals(span: Range<f64>, period: f64, amount: u64, jitters: &[f64]) -> Vec<Arrival> {
    let times = (0..).map(|index| span.start + f64::from(index) * period).take_while(|time| *time < span.end);
    times.zip(jitters.iter().cycle()).map(|(time, jitter)| (time + jitter * period, amount)).collect()
}

/// Returns the time and the estimate of each tick in `span`.
fn estimate_rates(mut arrivals: Vec<Arrival>, span: Range<f64>) -> Vec<(f64, f64)> {
    arrivals.sort_by(|left, right| left.0.total_cmp(&right.0));
    let (mut arrivals, mut estimator) = (arrivals.into_iter().peekable(), RateEstimator::default());
    let ticks = (1..).map(|index| f64::from(index) * TICK_SECONDS).take_while(|now| *now < span.end);
    let estimates = ticks.map(|now| {
        let (mut total, mut arrived_at) = (0, now);
        while let Some((time, amount)) = arrivals.next_if(|(time, _)| *time <= now) {
            arrived_at = if is_timed_arrival(total, total + amount) { time } else { arrived_at };
            total += amount;
        }
        let sample = TickSample { amount: total as f32, age: Duration::from_secs_f64(now - arrived_at) };
        estimator.advance_tick(sample, Duration::from_secs_f64(TICK_SECONDS), true);
        (now, estimator.rate().into())
    });
    estimates.filter(|(now, _)| *now >= span.start).collect()
}

/// At most `outlier_fraction` of the estimates in `span` may differ from `expected` by more than 10%.
#[track_caller]
fn assert_rate(arrivals: Vec<Arrival>, span: Range<f64>, expected: f64, outlier_fraction: f64) {
    let estimates = estimate_rates(arrivals, span);
    let outliers = Vec::from_iter(estimates.iter().filter(|(_, rate)| (rate - expected).abs() > 0.1 * expected));
    let max_outliers = outlier_fraction * estimates.len() as f64;
    assert!(!estimates.is_empty() && outliers.len() as f64 <= max_outliers, "expected {expected}: {outliers:?}");
}

/// From 10 ms to 30 s, uniform in the logarithm.
fn generate_period() -> impl Strategy<Value = f64> {
    (-2.0..1.48f64).prop_map(|exponent| 10f64.powf(exponent))
}

#[test]
fn default_librdkafka_batches_have_steady_rate_from_second_batch() {
    for rate in [515.0 * 1024.0, 49.0 * 1024.0] {
        let period = BATCH_BYTES as f64 / rate;
        assert_rate(build_arrivals(0.3..200.0, period, BATCH_BYTES, &[0.0]), period + 0.3..200.0, rate, 0.0);
    }
}

#[test]
fn first_batch_has_rate_until_second_one() {
    assert!(estimate_rates(vec![(0.3, BATCH_BYTES)], 0.0..25.0).iter().all(|(_, rate)| *rate > 0.0));
}

#[test]
fn single_burst_does_not_hide_following_rate() {
    let arrivals = [vec![(0.3, 10_000)], build_arrivals(0.5..30.0, 0.2, 1, &[0.0])].concat();
    assert_rate(arrivals, 8.0..30.0, 5.0, 0.0);
}

#[test]
fn closed_source_reports_its_amount_once_and_frees_memory() {
    let mut estimator = RateEstimator::default();
    let rates = (0..70).map(|tick| {
        let sample = TickSample { amount: if tick < 2 { 500.0 } else { 0.0 }, age: Duration::ZERO };
        estimator.advance_tick(sample, Duration::from_secs(1), false);
        estimator.rate()
    });
    assert_eq!((rates.sum::<f32>(), estimator.is_empty()), (1000.0, true));
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn steady_rate_is_accurate_for_any_size_and_period(
        period in generate_period(), amount in 1..BATCH_BYTES, phase in 0.0..1.0, jitters in vec(0.0..0.2, 1..50),
    ) {
        let arrivals = build_arrivals(phase..200.0, period, amount, &jitters);
        assert_rate(arrivals, 6.0 + 4.0 * period..200.0, amount as f64 / period, 0.0);
    }

    #[test]
    fn clumps_of_partitions_are_accurate(
        period in generate_period(), partition_count in 2..12, phase in 0.0..1.0, jitters in vec(0.0..0.02, 1..50),
    ) {
        let starts = (0..partition_count).map(|index| phase + 0.005 * f64::from(index));
        let arrivals = starts.flat_map(|start| build_arrivals(start..200.0, period, BATCH_BYTES, &jitters)).collect();
        let expected = f64::from(partition_count) * BATCH_BYTES as f64 / period;
        assert_rate(arrivals, 6.0 + 4.0 * period..200.0, expected, 0.02);
    }

    #[test]
    fn connections_with_any_phases_are_accurate(period in generate_period(), phases in vec(0.0..1.0, 2..5)) {
        let arrivals = phases.iter().flat_map(|phase| build_arrivals(phase * period..250.0, period, BATCH_BYTES, &[0.0]));
        let expected = phases.len() as f64 * BATCH_BYTES as f64 / period;
        assert_rate(arrivals.collect(), 6.0 + 5.0 * period..250.0, expected, 0.02);
    }

    #[test]
    fn empty_responses_do_not_hide_batches(period in 0.5..30.0, phase in 0.0..1.0) {
        let arrivals = [(phase, period, BATCH_BYTES), (0.0, 0.5, 80)]
            .map(|(start, period, amount)| build_arrivals(start..200.0, period, amount, &[0.0]));
        assert_rate(arrivals.concat(), 6.0 + 2.0 * period..200.0, BATCH_BYTES as f64 / period, 0.0);
    }

    #[test]
    fn bursts_between_pauses_are_averaged(period in 6.0..30.0, burst_seconds in 0.01..2.0, phase in 0.0..1.0) {
        let starts = (0..100).map(|index| phase + burst_seconds * f64::from(index) / 100.0);
        let arrivals = starts.flat_map(|start| build_arrivals(start..300.0, period, 1000, &[0.0])).collect();
        assert_rate(arrivals, 5.0 * period..290.0, 100_000.0 / period, 0.02);
    }

    #[test]
    fn frequent_requests_follow_step_within_8_seconds(
        old_period in 0.001..0.3, new_period in 0.001..0.3, step_at in 3.0..40.0, jitters in vec(0.0..0.2, 1..50),
    ) {
        let arrivals = [(0.0..step_at, old_period), (step_at..70.0, new_period)]
            .map(|(span, period)| build_arrivals(span, period, 1, &jitters));
        assert_rate(arrivals.concat(), step_at + 8.0..70.0, 1.0 / new_period, 0.0);
    }

    #[test]
    fn any_step_is_followed_within_few_periods(
        old_period in generate_period(), new_period in generate_period(), step_at in 100.0..130.0,
    ) {
        let arrivals = [(0.0..step_at, old_period), (step_at..300.0, new_period)]
            .map(|(span, period)| build_arrivals(span, period, BATCH_BYTES, &[0.0]));
        assert_rate(arrivals.concat(), step_at + 8.0 + 4.0 * new_period..300.0, BATCH_BYTES as f64 / new_period, 0.0);
    }

    #[test]
    fn stopped_flow_is_zero_once_next_arrival_is_overdue(period in generate_period(), stop_at in 100.0..130.0) {
        let arrivals = build_arrivals(0.0..stop_at, period, BATCH_BYTES, &[0.0]);
        assert_rate(arrivals, stop_at + 3.0 + 1.5 * period..300.0, 0.0, 0.0);
    }
}
