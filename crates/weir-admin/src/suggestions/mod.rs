//! Suggested limits: their response types, and their computation from a usage summary.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{
    GUARD_COUNTERS, GroupHistory, OVERFLOW_NAME, RateHistogram, SLOT_SECONDS, Subject, UNIDENTIFIED_USER, UsageSummary,
    UsageTable, get_histogram_group,
};
use weir_quota::{ANONYMOUS, Change, Entity, Key, Name, Scope, TENANT_KEYS, WINDOW_RANGE};

use crate::api::Quota;
use crate::reports::has_untruncated_names;
use crate::usage::TenantScope;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Suggestion {
    pub quota: Quota,
    /// The highest rate in any 5 s slot, in the key's unit, rounded up.
    pub peak: u64,
    /// The number of slots with traffic.
    pub slots: u64,
    /// An upper bound on the number of slots whose rate exceeded the suggested value.
    pub slots_over: u64,
    /// Whether the slots add up to less than an hour, so that they may lack the client's busy periods.
    #[serde(default)]
    pub is_thin: bool,
}

/// A limit that is not suggested, because the observed rates do not show what the client needs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Omission {
    /// Its `value` is null.
    pub quota: Quota,
    pub reason: OmissionReason,
    /// The number of slots with traffic.
    pub slots: u64,
    /// The number of those to which `reason` applies.
    pub affected_slots: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum OmissionReason {
    Throttled,
    Finding,
}

#[derive(Clone, Copy)]
pub(crate) struct SuggestionParams {
    pub percentile: f64,
    pub headroom: f64,
}

/// With a `scope`, `summary` must have its table.
pub(crate) fn compute_suggestions(
    summary: &UsageSummary,
    scope: Option<&TenantScope>,
    params: SuggestionParams,
) -> (Vec<Suggestion>, Vec<Omission>) {
    let ownership = scope.map(|scope| compute_group_ownership(&summary.table, scope));
    let mut groups: Vec<_> = summary
        .iter_groups()
        .filter(|(group, _)| ownership.as_ref().is_none_or(|ownership| ownership.get(group) == Some(&true)))
        .filter_map(|(group, history)| Some((build_group_entity(group)?, history)))
        .collect();
    groups.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
    let (mut suggestions, mut omissions) = (Vec::new(), Vec::new());
    for (entity, history) in &groups {
        for result in suggest_byte_rates(entity, history, params).chain(suggest_guard_rates(entity, history, params)) {
            match result {
                Ok(suggestion) => suggestions.push(suggestion),
                Err(omission) => omissions.push(*omission),
            }
        }
    }
    (suggestions, omissions)
}

/// Returns, for each group, whether all of its usage is in `scope`. Histograms are not stored by tenant, so those of a
/// group that tenants share cannot be attributed.
fn compute_group_ownership<'a>(table: &'a UsageTable, scope: &TenantScope) -> HashMap<Subject<'a>, bool> {
    let mut ownership = HashMap::new();
    for (group, subject) in table.iter().filter_map(|(subject, _)| Some((get_histogram_group(subject)?, subject))) {
        *ownership.entry(group).or_insert(true) &= scope.contains_subject(subject);
    }
    ownership
}

fn suggest_byte_rates(
    entity: &Entity,
    GroupHistory { byte_rates, activity }: &GroupHistory,
    params: SuggestionParams,
) -> impl Iterator<Item = Result<Suggestion, Box<Omission>>> {
    let by_key = TENANT_KEYS.into_iter().zip(byte_rates).zip(activity.throttled_byte_slots);
    by_key.filter(|((_, histogram), _)| histogram.peak() > 0).map(move |((key, histogram), throttled_slots)| {
        let slots = histogram.count_slots();
        let percentile = adjust_percentile(params.percentile, throttled_slots, slots)
            .ok_or_else(|| build_omission(entity, key, OmissionReason::Throttled, slots, throttled_slots))?;
        let value = round_up_rate(histogram.compute_percentile(percentile) as f64 * params.headroom);
        let quota = build_quota(entity, key, value, compute_byte_window(key, histogram.peak(), value));
        let slots_over = histogram.count_slots_above(value as u64);
        Ok(Suggestion { quota, peak: histogram.peak(), slots, slots_over, is_thin: slots < MIN_SLOT_COUNT })
    })
}

/// One fault inflates several counts: a producer for each message also connects and requests metadata. So any finding
/// or throttling rules out every guard key.
fn suggest_guard_rates(
    entity: &Entity,
    GroupHistory { activity, .. }: &GroupHistory,
    params: SuggestionParams,
) -> impl Iterator<Item = Result<Suggestion, Box<Omission>>> {
    let by_key = GUARD_COUNTERS.into_iter().zip(&activity.counts);
    by_key.filter(|(_, counts)| counts.peak() > 0).map(move |((key, _), counts)| {
        let slots = activity.slot_count.into();
        if activity.finding_slots > 0 {
            return Err(build_omission(entity, key, OmissionReason::Finding, slots, activity.finding_slots));
        }
        adjust_percentile(params.percentile, activity.throttled_slots, slots)
            .ok_or_else(|| build_omission(entity, key, OmissionReason::Throttled, slots, activity.throttled_slots))?;
        let value = round_up_to_two_digits((compute_guard_rate(counts, slots) * params.headroom).max(MIN_GUARD_RATE));
        Ok(Suggestion {
            quota: build_quota(entity, key, value, GUARD_WINDOW),
            peak: counts.peak().div_ceil(SLOT_SECONDS as u64),
            slots,
            slots_over: counts.count_slots_above((value * SLOT_SECONDS as f64) as u64),
            is_thin: slots < MIN_SLOT_COUNT,
        })
    })
}

/// A throttled slot's demand is unknown, so it ranks above all others. Returns the percentile of the observed rates
/// that then bounds `percentile` of the demand, or `None` if that lies among the throttled slots.
fn adjust_percentile(percentile: f64, throttled_slots: u32, slots: u64) -> Option<f64> {
    Some(percentile + 100.0 * f64::from(throttled_slots) / slots.max(1) as f64)
        .filter(|percentile| *percentile <= 100.0)
}

/// Returns a rate that covers nine in ten slots, and at which [`GUARD_WINDOW`] absorbs the rest even if they are
/// consecutive. The two slots at the ends of any interval may each have had their events at once.
fn compute_guard_rate(counts: &RateHistogram, slots: u64) -> f64 {
    let is_sufficient = |slot_limit: &u64| {
        let burst = counts.sum_excess(*slot_limit).saturating_add(counts.peak().saturating_mul(2));
        counts.count_slots_above(*slot_limit) <= slots / 10
            && burst <= slot_limit.saturating_mul(GUARD_WINDOW.as_secs() / SLOT_SECONDS as u64)
    };
    let mut slot_limits = std::iter::successors(Some(1), |limit: &u64| limit.checked_add(limit / 32 + 1));
    slot_limits.find(is_sufficient).unwrap_or(counts.peak()) as f64 / SLOT_SECONDS as f64
}

/// Returns a window in which `limit` accumulates twice the bytes of the busiest slot, because one burst may have
/// been recorded in two adjacent slots.
fn compute_byte_window(key: Key, peak_rate: u64, limit: f64) -> Duration {
    let reserved_bytes = if key == Key::ConsumerByteRate { FETCH_RESERVATION_BYTES } else { 0.0 };
    let seconds = ((2.0 * peak_rate as f64 * SLOT_SECONDS as f64 + reserved_bytes) / limit).ceil().max(1.0);
    Duration::from_secs(seconds as u64).min(*WINDOW_RANGE.end())
}

/// Rounds `rate` up to two significant digits in KiB/s or MiB/s.
pub fn round_up_rate(rate: f64) -> f64 {
    let rate = rate.clamp(MIN_BYTE_RATE, 1e18);
    let unit = if rate < (10 << 20) as f64 { 1024.0 } else { (1 << 20) as f64 };
    round_up_to_two_digits(rate / unit) * unit
}

/// `value` is at least 1. The result has no decimal places beyond the first.
fn round_up_to_two_digits(value: f64) -> f64 {
    let step_in_tenths = 10f64.powf(value.log10().floor());
    (value * 10.0 / step_in_tenths).ceil() * step_in_tenths / 10.0
}

fn build_quota(entity: &Entity, key: Key, value: f64, window: Duration) -> Quota {
    Change { scope: Some(Scope::Cluster), window: Some(window), ..Change::new(entity.clone(), key, Some(value)) }.into()
}

fn build_omission(entity: &Entity, key: Key, reason: OmissionReason, slots: u64, affected_slots: u32) -> Box<Omission> {
    let quota = Change::new(entity.clone(), key, None).into();
    Box::new(Omission { quota, reason, slots, affected_slots: slots.min(affected_slots.into()) })
}

/// Returns the entity that matches `group`, or `None` if no rule can match it exactly.
fn build_group_entity(group: Subject) -> Option<Entity> {
    let to_exact_name = |name: &str| Name::Exact(name.into());
    let entity = match group {
        Subject::Client { user: ANONYMOUS, client_id, .. } if !["", OVERFLOW_NAME].contains(&client_id) => {
            Entity { client_id: to_exact_name(client_id), ..Entity::default() }
        }
        Subject::Client { user: ANONYMOUS | OVERFLOW_NAME | UNIDENTIFIED_USER | "", .. } | Subject::Topic(_) => {
            return None;
        }
        Subject::Client { user, .. } if user.starts_with("arn:") && user.ends_with('/') => Entity {
            user: Name::from_glob(&format!("{}*", to_exact_name(user).to_config_string()?)),
            ..Entity::default()
        },
        Subject::Client { user, .. } => Entity { user: to_exact_name(user), ..Entity::default() },
    };
    (has_untruncated_names(&entity) && entity.validate_names().is_ok()).then_some(entity)
}

/// In bytes per second. Below this rate, protocol overhead consumes much of a client's quota.
const MIN_BYTE_RATE: f64 = 10_240.0;
/// A connection's first fetch reserves at least 16 KiB of the burst until it returns, which for a long poll takes about a
/// second. Usage does not show reservations, and they would hold a low-rate consumer's fetches to its other brokers.
const FETCH_RESERVATION_BYTES: f64 = 8.0 * 16_384.0;
/// Per second. It leaves room for events that the period may lack, such as a broker's restart, and harms no broker.
const MIN_GUARD_RATE: f64 = 1.0;
/// Clients connect, join and get producer ids in a burst when they start.
const GUARD_WINDOW: Duration = Duration::from_secs(60);
/// One hour.
const MIN_SLOT_COUNT: u64 = 720;

#[cfg(test)]
mod tests;
