use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weir_meter::{PageAccumulator, StoredActivity, UsageTable, UsageTotals};
use weir_quota::{Direction, Mode, QuotaSubject, Quotas};

use super::*;

const DEFAULT_PARAMS: SuggestionParams = SuggestionParams { percentile: 99.9, headroom: 1.5 };

/// Returns the suggestions for one user with `slots`, after a rollup.
fn suggest_limits(
    slots: impl IntoIterator<Item = UsageTotals>,
    params: SuggestionParams,
) -> (Vec<Suggestion>, Vec<Omission>) {
    let (mut rollup, mut summary) = (UsageSummary::for_page(), UsageSummary::with_histograms());
    for (start, usage) in (0..).step_by(5).zip(slots) {
        let mut table = UsageTable::default();
        table.add_usage(Subject::from_client("alice", "app", ""), usage);
        rollup.add_page(start..start + 5, &table.into_page()).unwrap();
    }
    summary.add_page(0..3600, &rollup.into_page()).unwrap();
    compute_suggestions(&summary, None, params)
}

/// A slot with 1 MiB/s in each direction, and `count` events of each guard key.
fn build_slot(count: u32) -> UsageTotals {
    let activity = StoredActivity { counts: [count; 5], ..StoredActivity::default() };
    UsageTotals { produce_bytes: 5 << 20, fetch_bytes: 5 << 20, requests: 1, throttled_micros: 0, activity }
}

fn build_throttled_producer_slot() -> UsageTotals {
    let activity = StoredActivity { throttled_micros: [4_000_000, 0], ..build_slot(1).activity };
    UsageTotals { throttled_micros: 4_000_000, activity, ..build_slot(1) }
}

fn list_values(suggestions: &[Suggestion]) -> Vec<(&str, f64)> {
    suggestions.iter().map(|Suggestion { quota, .. }| (&*quota.key, quota.value.unwrap())).collect()
}

#[test]
fn startup_burst_is_covered_by_window_and_not_by_rate() {
    let (suggestions, omissions) =
        suggest_limits((0..720).map(|slot| build_slot(if slot == 0 { 200 } else { 0 })), DEFAULT_PARAMS);
    let guard_values = GUARD_COUNTERS.map(|(key, _)| (key.name(), 15.0));
    assert_eq!(list_values(&suggestions[2..]), guard_values);
    assert!(omissions.is_empty() && suggestions.iter().all(|suggestion| !suggestion.is_thin));
}

#[test]
fn byte_window_admits_burst_that_spans_two_slots() {
    let (suggestions, _) = suggest_limits([build_slot(0); 2], DEFAULT_PARAMS);
    let Quota { value, window_seconds, .. } = suggestions[0].quota;
    let burst_mebibytes = value.unwrap() * window_seconds.unwrap() / f64::from(1 << 20);
    assert!((10.0..12.0).contains(&burst_mebibytes), "{burst_mebibytes}");
}

#[test]
fn short_period_is_thin_and_keeps_steady_rate() {
    let (suggestions, _) = suggest_limits([build_slot(500); 3], DEFAULT_PARAMS);
    assert!(suggestions.iter().all(|suggestion| suggestion.is_thin));
    assert!(list_values(&suggestions[2..]).iter().all(|(_, value)| (150.0..=160.0).contains(value)));
}

#[test]
fn throttled_rate_is_not_taken_for_peak() {
    let (suggestions, omissions) =
        suggest_limits([build_slot(1), build_throttled_producer_slot(), build_slot(1)], DEFAULT_PARAMS);
    assert_eq!(list_values(&suggestions), [("consumer_byte_rate", 1600.0 * 1024.0)]);
    assert_eq!((omissions.len(), &*omissions[0].quota.key), (6, "producer_byte_rate"));
    assert!(omissions.iter().all(|omission| {
        (omission.reason, omission.affected_slots, omission.slots) == (OmissionReason::Throttled, 1, 3)
    }));
}

#[test]
fn rare_throttled_slot_ranks_above_percentile() {
    // Of 100 slots, 8 are busy. With 3 throttled ones ranked above them, the 90th percentile is a busy slot.
    let busy_slot = UsageTotals { produce_bytes: 50 << 20, ..build_slot(1) };
    let slots = [vec![build_slot(1); 89], vec![busy_slot; 8], vec![build_throttled_producer_slot(); 3]].concat();
    let (suggestions, omissions) = suggest_limits(slots, SuggestionParams { percentile: 90.0, headroom: 1.0 });
    assert_eq!((list_values(&suggestions)[0], omissions.len()), (("producer_byte_rate", f64::from(10 << 20)), 0));
}

#[test]
fn finding_omits_every_guard_key() {
    let mut storm_slot = build_slot(12_000);
    storm_slot.activity.has_finding = true;
    let (suggestions, omissions) = suggest_limits([build_slot(12_000), storm_slot], DEFAULT_PARAMS);
    assert_eq!((suggestions.len(), omissions.len()), (2, 5));
    assert!(omissions.iter().all(|omission| omission.reason == OmissionReason::Finding));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(9092), failure_persistence: None, cases: 64, ..Config::default() })]

    /// Each slot's events arrive at once, at its first or last instant, and there is no headroom.
    #[test]
    fn guard_limit_throttles_no_observed_event(
        slots in vec((prop_oneof![8 => 0..4u32, 1 => 0..300u32], any::<bool>()), 1..200),
    ) {
        let params = SuggestionParams { headroom: 1.0, ..DEFAULT_PARAMS };
        let (suggestions, _) = suggest_limits(slots.iter().map(|(count, _)| build_slot(*count)), params);
        let Some(suggestion) = suggestions.get(2) else { return Ok(()) };
        let rule = Change::try_from(&suggestion.quota).unwrap().to_rule().unwrap();
        let (key, start) = (rule.key, Instant::now());
        let (quotas, subject) = (Quotas::new([rule], Duration::ZERO), QuotaSubject::Client { user: "alice", client_id: b"" });
        let budget = quotas.resolve_budget_for_keys([key].into_iter(), Mode::Enforce, Direction::Other, subject, &[1], start);
        for (index, (count, is_late)) in (0..).zip(slots) {
            let now = start + Duration::from_secs(5 * (index + u64::from(is_late)));
            prop_assert!((0..count).all(|_| budget.as_ref().unwrap().charge_shadow(0, now).is_none()));
        }
    }
}
