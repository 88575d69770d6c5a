//! Throughput over time, and its comparison with a quota.

use std::thread;
use std::time::Duration;

use crate::{DEFAULT_TIMEOUT, ProgressEvent, now_ms};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

/// Bytes in each whole second, counted from the first byte.
#[derive(Clone, Debug)]
pub struct Timeline(pub Vec<u64>);

/// A timeline in multiples of the quota. All fields except `first_second` exclude the first second.
#[derive(Clone, Copy, Debug)]
pub struct RateProfile {
    pub first_second: f64,
    pub mean: f64,
    /// The standard deviation of the per-second rates, divided by their mean.
    pub coefficient_of_variation: f64,
    pub min_second: f64,
}

impl Timeline {
    /// Samples the counters that `totals` returns for `seconds`, starting when the first counter becomes nonzero.
    pub fn sample_totals<const N: usize>(seconds: u64, mut totals: impl FnMut() -> [u64; N]) -> [Self; N] {
        let mut events = [const { Vec::new() }; N];
        let mut before = [0; N];
        let deadline_ms = now_ms() + DEFAULT_TIMEOUT.as_millis() as u64;
        while events[0].first().is_none_or(|(start_ms, _)| now_ms() < start_ms + seconds * 1000) {
            assert!(!events[0].is_empty() || now_ms() < deadline_ms, "timed out waiting for the first byte");
            for ((total, before), events) in totals().into_iter().zip(&mut before).zip(&mut events) {
                events.extend((total > *before).then(|| (now_ms(), total - *before)));
                *before = total;
            }
            thread::sleep(SAMPLE_INTERVAL);
        }
        events.map(|events| Self::from_events(&events, seconds))
    }

    pub fn from_progress(progress: &[ProgressEvent], seconds: u64) -> Self {
        Self::from_events(&progress.iter().map(|event| (event.at_ms, event.bytes)).collect::<Vec<_>>(), seconds)
    }

    fn from_events(events: &[(u64, u64)], seconds: u64) -> Self {
        let start_ms = events.iter().map(|(at_ms, _)| *at_ms).min().unwrap_or(0);
        let filter_by_second = |second| events.iter().filter(move |(at_ms, _)| (at_ms - start_ms) / 1000 == second);
        Self((0..seconds).map(|second| filter_by_second(second).map(|(_, bytes)| bytes).sum()).collect())
    }

    pub fn compare_to_quota(&self, quota: u64) -> RateProfile {
        let ratios: Vec<_> = self.0.iter().map(|bytes| *bytes as f64 / quota as f64).collect();
        let (first_second, later) = ratios.split_first().expect("the timeline is empty");
        let compute_mean =
            |transform: &dyn Fn(f64) -> f64| later.iter().copied().map(transform).sum::<f64>() / later.len() as f64;
        let mean = compute_mean(&|ratio| ratio);
        RateProfile {
            first_second: *first_second,
            mean,
            coefficient_of_variation: compute_mean(&|ratio| (ratio - mean).powi(2)).sqrt() / mean,
            min_second: later.iter().copied().fold(f64::INFINITY, f64::min),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profile_excludes_first_second_from_mean() {
        let events = [(500, 150), (1499, 50), (1500, 50), (2600, 150), (3500, 999)];
        let RateProfile { first_second, mean, coefficient_of_variation, min_second } =
            Timeline::from_events(&events, 3).compare_to_quota(100);
        assert_eq!([first_second, mean, coefficient_of_variation, min_second], [2.0, 1.0, 0.5, 0.5]);
    }
}
