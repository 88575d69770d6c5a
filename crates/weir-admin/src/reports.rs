//! What all reports on stored usage have in common, and the report of unused rules.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{OVERFLOW_NAME, SHORTENED_PREFIX_BYTES, Subject, UsageTable, UsageTotals};
use weir_quota::{Entity, Key, Mode, Name, QuotaSubject, Quotas, TENANT_KEYS};
use weir_store::{ReportCoverage, RuleSource, SourcedRule, get_usage_resolution};

use crate::suggestions::Omission;
use crate::usage::TenantScope;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Report<T> {
    /// The time of the earliest traffic in the report.
    pub from: Option<String>,
    /// The time of the latest traffic in the report.
    pub until: Option<String>,
    /// The time of the oldest stored usage, regardless of the period.
    pub known_since: Option<String>,
    /// Whether `since` or `until` falls inside an hourly or daily rollup, and was rounded.
    pub is_rounded: bool,
    /// The number of usage pages omitted because they are corrupt or were written by a newer version of weir.
    pub unreadable_pages: usize,
    /// Whether some traffic is counted as `<other>` because a cardinality limit was reached.
    pub has_unnamed: bool,
    pub rows: Vec<T>,
    /// For /v1/suggestions: the limits that are not suggested.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omissions: Vec<Omission>,
}

impl<T> Report<T> {
    /// `subjects` are those that the caller may see.
    pub(crate) fn new<'a>(
        rows: Vec<T>,
        coverage: &ReportCoverage,
        mut subjects: impl Iterator<Item = Subject<'a>>,
    ) -> Self {
        let format_timestamp =
            |unix_seconds: Option<i64>| Some(Timestamp::from_second(unix_seconds?).ok()?.to_string());
        Self {
            from: format_timestamp(coverage.span.as_ref().map(|span| span.start)),
            until: format_timestamp(coverage.span.as_ref().map(|span| span.end)),
            known_since: format_timestamp(coverage.oldest_page_start),
            is_rounded: coverage.is_rounded,
            unreadable_pages: coverage.unreadable_page_count,
            has_unnamed: subjects.any(|subject| {
                matches!(subject, Subject::Topic(OVERFLOW_NAME) | Subject::Client { client_id: OVERFLOW_NAME, .. })
            }),
            rows,
            omissions: Vec::new(),
        }
    }

    /// Returns a sentence if the period was rounded.
    pub fn describe_rounding(&self) -> Option<String> {
        let span = self.from.as_ref().zip(self.until.as_ref());
        let span = span.map_or("nothing".into(), |(from, until)| format!("{from} until {until}"));
        self.is_rounded
            .then(|| format!("Older usage is rolled up by hour and then by UTC day, so this report covers {span}."))
    }
}

/// Returns the rows of `table` that the caller may see.
pub(crate) fn iter_visible_rows<'a>(
    table: &'a UsageTable,
    scope: Option<&'a TenantScope>,
) -> impl Iterator<Item = (Subject<'a>, UsageTotals)> {
    table.iter().filter(move |(subject, _)| scope.is_none_or(|scope| scope.contains_subject(*subject)))
}

/// Replaces what `coverage` says about other tenants' traffic. The bounds of a page are those of its earliest and
/// latest traffic of any tenant, so they are rounded outwards to the stored resolution.
pub(crate) fn restrict_coverage(
    coverage: &mut ReportCoverage,
    table: &UsageTable,
    scope: &TenantScope,
    period: &Range<i64>,
    now: i64,
) {
    let spans = table.iter_spans().filter(|(subject, _)| scope.contains_subject(*subject)).map(|(_, span)| span);
    let round_down = |time: i64| time - time.rem_euclid(get_usage_resolution(time, now));
    coverage.span = spans.reduce(|sum, span| sum.start.min(span.start)..sum.end.max(span.end)).map(|span| {
        let last_second = (span.end - 1).max(span.start);
        round_down(span.start)..round_down(last_second) + get_usage_resolution(last_second, now)
    });
    coverage.oldest_page_start = coverage.span.as_ref().map(|span| span.start);
    let is_inside_rollup =
        |bound: i64| (0..now).contains(&bound) && get_usage_resolution(bound, now) > 60 && round_down(bound) != bound;
    coverage.is_rounded = is_inside_rollup(period.start) || is_inside_rollup(period.end);
}

/// Returns the rules that apply to none of `rows`. IP rules are never returned: addresses are not metered.
pub(crate) fn find_unused_rules<'a>(
    rows: impl Iterator<Item = (Subject<'a>, UsageTotals)>,
    sourced_rules: Vec<SourcedRule>,
) -> Vec<SourcedRule> {
    // If a scheduled or expiring rule overrides a permanent rule, both are in use.
    let is_permanent = |sourced: &&SourcedRule| {
        matches!(sourced.source, RuleSource::File { schedule: None, .. } | RuleSource::Live { expires_at: None, .. })
    };
    let build_rule_set = |rules: &mut dyn Iterator<Item = &SourcedRule>| {
        Quotas::new(rules.map(|sourced| sourced.rule.clone()), Duration::ZERO)
    };
    let rule_sets =
        [build_rule_set(&mut sourced_rules.iter()), build_rule_set(&mut sourced_rules.iter().filter(is_permanent))];
    let keys: HashSet<_> = sourced_rules.iter().map(|sourced| (sourced.rule.key, sourced.rule.mode)).collect();
    let mut matched_rules = HashSet::<(Entity, Key, Mode)>::new();
    for ((subject, totals), (key, mode)) in rows.flat_map(|row| keys.iter().map(move |key| (row, *key))) {
        let has_traffic =
            TENANT_KEYS.iter().zip(totals.to_byte_counts()).all(|(tenant_key, bytes)| *tenant_key != key || bytes > 0);
        let effective_rules = rule_sets.iter().filter(|_| has_traffic).filter_map(|rule_set| {
            rule_set.find_matching_rules(key, mode, to_quota_subject(subject)).into_iter().next()
        });
        matched_rules.extend(effective_rules.map(|rule| (rule.entity, key, mode)));
    }
    let is_metered = |entity: &Entity| !entity.is_ip() && entity.tenant.is_none() && has_untruncated_names(entity);
    let is_unused = |SourcedRule { rule, .. }: &SourcedRule| {
        rule.key != Key::Suspended
            && is_metered(&rule.entity)
            && !matched_rules.contains(&(rule.entity.clone(), rule.key, rule.mode))
    };
    sourced_rules.into_iter().filter(is_unused).collect()
}

/// The meter truncates long names and replaces invalid UTF-8, so such names cannot be compared with rules.
pub(crate) fn has_untruncated_names(entity: &Entity) -> bool {
    let is_untruncated = |name: String| {
        name.len() <= SHORTENED_PREFIX_BYTES - char::MAX_LEN_UTF8 && !name.contains(char::REPLACEMENT_CHARACTER)
    };
    [&entity.user, &entity.client_id].into_iter().filter_map(Name::to_config_string).all(is_untruncated)
}

pub(crate) fn to_quota_subject(subject: Subject) -> QuotaSubject {
    match subject {
        Subject::Client { user, client_id, .. } => QuotaSubject::Client { user, client_id: client_id.as_bytes() },
        Subject::Topic(name) => QuotaSubject::Topic(name.as_bytes()),
    }
}
