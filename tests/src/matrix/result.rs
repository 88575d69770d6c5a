//! The result of a case, and the checks that producer and consumer cases share.

use std::collections::BTreeMap;

use super::fixture::{Fixture, Measurement};
use super::level::{MAX_CLIENT_TIMEOUT_SECONDS, RECORD_BYTES, ThrottleLevel};

const TOLERANCE: f64 = 0.05;
/// The lower bound at [`ThrottleLevel::Moderate`], which runs alongside other tests that compete for CPU.
const MIN_RATE_UNDER_CONTENTION: f64 = 0.5;
/// The default of weir's `window` setting.
const WINDOW_SECONDS: f64 = 1.0;
/// Allowed in addition to one request for each record. A client in a busy loop sends over a thousand.
const MAX_EXTRA_REQUESTS_PER_SECOND: f64 = 20.0;

#[derive(Debug, Default)]
pub struct CaseResult {
    /// The client library's version.
    pub version: String,
    pub rate: Option<MeasuredRate>,
    /// Bytes in each second under the quota, for diagnosing a failure.
    pub timeline: Vec<u64>,
    pub requests_per_second: f64,
    pub duplicates: u64,
    /// Duplicates of a non-idempotent producer in the same case without a proxy.
    pub broker_duplicates: Option<u64>,
    /// Records that a producer reported to its application as failed.
    pub failed_records: u64,
    pub errors: BTreeMap<String, u64>,
    pub failures: Vec<String>,
}

/// In multiples of the quota.
#[derive(Clone, Copy, Debug)]
pub struct MeasuredRate {
    pub measured: f64,
    /// The burst that the limiter may admit: its window, plus one batch or the overdraft.
    pub allowance: f64,
}

impl MeasuredRate {
    pub fn is_near_quota(self) -> bool {
        (self.measured - 1.0).abs() <= TOLERANCE
    }

    /// The allowance applies only to the upper bound: a client with a backlog repays debt after sending, so it has no
    /// shortfall.
    fn is_allowed(self, min_rate: f64) -> bool {
        (min_rate..=1.0 + TOLERANCE + self.allowance).contains(&self.measured)
    }
}

impl CaseResult {
    /// Whether the rate also meets the lower bound for an otherwise idle machine.
    pub fn is_within_strict_bound(&self) -> bool {
        self.rate.is_none_or(|rate| rate.is_allowed(1.0 - TOLERANCE))
    }

    pub(super) fn new_unfinished() -> Self {
        Self { failures: vec!["did not finish".into()], ..Self::default() }
    }

    pub(super) fn check_condition(&mut self, condition: bool, failure: impl Into<String>) {
        if !condition {
            self.failures.push(failure.into());
        }
    }

    pub(super) fn require_zero(&mut self, count: u64, description: &str) {
        self.check_condition(count == 0, format!("{count} {description}"));
    }

    /// `max_batch_bytes` is the most that the limiter may admit at once.
    pub(super) fn check_rate(&mut self, fixture: &Fixture, measurement: Option<Measurement>, max_batch_bytes: u64) {
        let Some((Measurement { bytes, requests }, quota)) = measurement.zip(fixture.level.quota()) else {
            self.check_condition(fixture.get_throttled_seconds() == 0.0, "throttled with no quota");
            return self.check_request_rate(
                fixture.get_request_count(),
                fixture.level.record_count(),
                fixture.elapsed_seconds(),
            );
        };
        let (total, seconds) = (bytes.0.iter().sum::<u64>(), bytes.0.len() as f64);
        let expected_bytes = quota as f64 * seconds;
        let rate = MeasuredRate {
            measured: total as f64 / expected_bytes,
            allowance: max_batch_bytes as f64 / expected_bytes + WINDOW_SECONDS / seconds,
        };
        self.rate = Some(rate);
        let min_rate =
            if fixture.level == ThrottleLevel::Moderate { MIN_RATE_UNDER_CONTENTION } else { 1.0 - TOLERANCE };
        self.check_condition(rate.is_allowed(min_rate), "rate outside the bound");
        self.check_request_rate(requests, total / RECORD_BYTES, seconds);

        let stall_seconds = bytes.0.split(|&second| second > 0).map(<[u64]>::len).max().unwrap_or(0);
        let exceeds_client_timeout = stall_seconds > MAX_CLIENT_TIMEOUT_SECONDS;
        self.check_condition(
            exceeds_client_timeout || fixture.level != ThrottleLevel::DeepDebt,
            format!("in debt for only {stall_seconds} s"),
        );
        self.timeline = bytes.0;
    }

    fn check_request_rate(&mut self, requests: u64, records: u64, seconds: f64) {
        self.requests_per_second = requests as f64 / seconds;
        self.check_condition(
            requests.saturating_sub(records) as f64 <= MAX_EXTRA_REQUESTS_PER_SECOND * seconds,
            "request rate indicates a busy loop",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allowance_permits_excess_but_not_shortfall() {
        let allowed = [0.94, 0.96, 1.24, 1.26]
            .map(|measured| MeasuredRate { measured, allowance: 0.2 }.is_allowed(1.0 - TOLERANCE));
        assert_eq!(allowed, [false, true, true, false]);
    }
}
