//! HTTP handlers for reports on stored usage. Operation ids and tags are part of the released API.

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;
use weir_meter::UsageSummary;
use weir_store::{BoundaryPolicy, ReportCoverage, RuleStore, UsageError, UsageReader};

use crate::access::Caller;
use crate::api::RuleEntry;
use crate::period::parse_timestamp;
use crate::quota_routes::tenant_view::TenantView;
use crate::reports::{self, Report, iter_visible_rows};
use crate::suggestions::{Suggestion, SuggestionParams, compute_suggestions};
use crate::usage::{
    self, Attribution, ResponseFormat, TenantResolver, TenantScope, UsageQuery, UsageReport, UsageView,
};
use crate::{AdminState, ApiError, DataSources, JsonResult, build_bad_request, build_internal_error, run_blocking};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReportQuery {
    /// Start of the period: an RFC 3339 timestamp, a date, or an age such as 30d. Default: the oldest stored usage
    since: Option<String>,
    /// End of the period, in the same format. Default: the newest stored usage
    until: Option<String>,
    /// Ignored
    #[serde(rename = "by")]
    _by: Option<String>,
    /// Ignored
    #[serde(rename = "uncovered")]
    _uncovered: Option<bool>,
    /// For /v1/suggestions: the percentile of observed rates on which byte rates are based. Default: 99.9
    percentile: Option<f64>,
    /// For /v1/suggestions: the factor by which that rate is multiplied. Default: 1.5
    headroom: Option<f64>,
}

/// What a report reads.
struct ReportSpec {
    period: Range<i64>,
    boundary_policy: BoundaryPolicy,
    create_summary: fn() -> UsageSummary,
    attribution: Attribution,
    caller: Caller,
}

/// The result of reading a [`ReportSpec`]. `summary` has all tenants' usage; `coverage` is restricted to `scope`.
struct ReportInput<'a, 'store> {
    summary: UsageSummary,
    coverage: ReportCoverage,
    resolver: &'a TenantResolver,
    scope: Option<&'a TenantScope<'a>>,
    reader: &'a UsageReader<'store>,
    rule_store: &'a RuleStore,
    now: i64,
}

/// Get usage over a period, summed over all proxies in the fleet
#[utoipa::path(get, path = "/v1/usage", operation_id = "usage", tag = "observing", params(UsageQuery),
    responses((status = OK, content((UsageReport = "application/json"), (String = "text/csv")))))]
pub(crate) async fn get_usage(
    admin: AdminState,
    caller: Caller,
    Query(mut query): Query<UsageQuery>,
) -> Result<Response, ApiError> {
    query.validate_parameters(caller.tenant.as_deref())?;
    let is_csv = query.format == Some(ResponseFormat::Csv);
    if is_csv {
        (query.limit, query.points) = (None, None);
    }
    let spec = ReportSpec {
        boundary_policy: BoundaryPolicy::Excluded,
        attribution: query.attribution.unwrap_or_default(),
        ..ReportSpec::new(&query.since, &query.until, caller)?
    };
    let period_end = spec.period.end;
    run_report(admin, spec, move |input| {
        let ReportInput { summary, coverage, resolver, scope, reader, now, .. } = &input;
        let view = UsageView { query: &query, quotas: input.rule_store.quotas(), resolver, scope: *scope };
        let (rows, mut breakdown) = match view.group_usage(&summary.table) {
            Ok(grouped) => grouped,
            Err(error) => return Ok(Err(build_bad_request(error))),
        };
        if is_csv {
            let text = usage::format_csv(query.by, &rows, breakdown.total.cost.is_some()).map_err(build_internal_error);
            return Ok(text.map(|text| ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], text).into_response()));
        }
        if let Some(span) = &coverage.span {
            // A page may start and end in the same second.
            let span = span.start..period_end.min(span.end.max(*now) + 1);
            breakdown.series = usage::read_series(reader, &view, &summary.table, span, *now)?;
        }
        let report = input.build_report(rows);
        breakdown.notes.extend(report.describe_rounding());
        if report.has_unnamed && (query.user.is_some() || query.client_id.is_some()) {
            let note = "Some usage is aggregated as <other> because of a limit on names, so the filter may miss it.";
            breakdown.notes.push(note.into());
        }
        Ok(Ok(Json(UsageReport { report, breakdown }).into_response()))
    })
    .await?
}

/// Suggest limits from the traffic in a period
#[utoipa::path(get, path = "/v1/suggestions", operation_id = "suggestions", tag = "observing",
    params(ReportQuery), responses((status = OK, body = Report<Suggestion>)))]
pub(crate) async fn get_suggestions(
    admin: AdminState,
    caller: Caller,
    Query(query): Query<ReportQuery>,
) -> JsonResult<Report<Suggestion>> {
    let (percentile, headroom) = (query.percentile.unwrap_or(99.9), query.headroom.unwrap_or(1.5));
    if !(1.0..=100.0).contains(&percentile) || !(0.01..=1000.0).contains(&headroom) {
        let message = "percentile must be from 1 to 100, and headroom from 0.01 to 1000";
        return Err(build_bad_request(format!("{message}; got {percentile} and {headroom}")));
    }
    let create_summary = match caller.tenant {
        Some(_) => UsageSummary::with_histograms,
        None => UsageSummary::with_histograms_only,
    };
    let spec = ReportSpec { create_summary, ..ReportSpec::new(&query.since, &query.until, caller)? };
    run_report(admin, spec, move |input| {
        let (rows, omissions) =
            compute_suggestions(&input.summary, input.scope, SuggestionParams { percentile, headroom });
        Ok(Json(Report { omissions, ..input.build_report(rows) }))
    })
    .await
}

/// List the rules that matched no traffic in a period
#[utoipa::path(get, path = "/v1/unused", operation_id = "unused", tag = "observing",
    params(ReportQuery), responses((status = OK, body = Report<RuleEntry>)))]
pub(crate) async fn get_unused_rules(
    admin: AdminState,
    caller: Caller,
    Query(query): Query<ReportQuery>,
) -> JsonResult<Report<RuleEntry>> {
    run_report(admin, ReportSpec::new(&query.since, &query.until, caller)?, |input| {
        let ReportInput { summary, scope, rule_store, .. } = &input;
        let rows = iter_visible_rows(&summary.table, *scope);
        let unused_rules = reports::find_unused_rules(rows, rule_store.list_rules(|_| true));
        let view = TenantView::new(rule_store.quotas(), scope.map(|scope| scope.tenant));
        let entities: Vec<_> = unused_rules.iter().map(|sourced| sourced.rule.entity.clone()).collect();
        let entries = entities.iter().zip(RuleEntry::from_sourced_rules(unused_rules, rule_store));
        Ok(Json(input.build_report(entries.filter_map(|(entity, entry)| view.restrict_entry(entity, entry)).collect())))
    })
    .await
}

impl ReportSpec {
    fn new(since: &Option<String>, until: &Option<String>, caller: Caller) -> Result<Self, ApiError> {
        let parse_bound = |name: &str, text: &Option<String>, default_seconds| match text {
            Some(text) => parse_timestamp(text)
                .map(Timestamp::as_second)
                .map_err(|error| build_bad_request(format!("{name}: {error}; got {text:?}"))),
            None => Ok(default_seconds),
        };
        let period = parse_bound("since", since, i64::MIN)?..parse_bound("until", until, i64::MAX)?;
        if period.is_empty() {
            return Err(build_bad_request("until must be later than since"));
        }
        let (boundary_policy, attribution) = (BoundaryPolicy::Included, Attribution::Backfill);
        Ok(Self { period, boundary_policy, create_summary: UsageSummary::default, attribution, caller })
    }
}

impl ReportInput<'_, '_> {
    fn build_report<T>(&self, rows: Vec<T>) -> Report<T> {
        let subjects = iter_visible_rows(&self.summary.table, self.scope).map(|(subject, _)| subject);
        // A summary for suggestions has groups, and no table unless it is for a tenant.
        let groups = self.summary.iter_groups().filter(|_| self.scope.is_none()).map(|(group, _)| group);
        Report::new(rows, &self.coverage, subjects.chain(groups))
    }
}

/// `build_response` is called again if a rollup replaces pages while it reads them.
async fn run_report<T: Send + 'static>(
    State(admin): AdminState,
    ReportSpec { period, boundary_policy, create_summary, attribution, caller }: ReportSpec,
    build_response: impl Fn(ReportInput) -> Result<T, UsageError> + Send + 'static,
) -> Result<T, ApiError> {
    let report_guard = Arc::clone(&admin.report_lock).lock_owned().await;
    run_blocking(admin, move |admin| {
        let _report_guard = report_guard;
        let DataSources { history, rule_store, .. } = &admin.sources;
        let resolver = &TenantResolver::new(rule_store.quotas().get_tenants(), attribution);
        let scope = caller.tenant.as_deref().map(|tenant| TenantScope { resolver, tenant });
        history.read_usage(period.clone(), boundary_policy, |reader| {
            let ((summary, mut coverage), now) =
                (reader.sum_pages(create_summary)?, rule_store.read_clock().as_second());
            if let Some(scope) = &scope {
                reports::restrict_coverage(&mut coverage, &summary.table, scope, &period, now);
            }
            build_response(ReportInput { summary, coverage, resolver, scope: scope.as_ref(), reader, rule_store, now })
        })
    })
    .await?
    .map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("cannot read usage: {error}")))
}
