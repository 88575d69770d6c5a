//! `POST /v1/effects`: what a batch of changes achieves. It is a separate request, so that it never delays a change.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use tokio::time::{Instant, timeout_at};
use weir_meter::UsageSummary;
use weir_quota::Change;
use weir_store::BoundaryPolicy;

use super::changes::{ChangeBody, parse_changes};
use super::known_subjects::KnownSubjects;
use super::warnings::{LOOKBACK_DAYS, describe_effects};
use crate::access::Caller;
use crate::api::{ChangeRequest, EffectsResponse, MAX_CHECKED_CHANGES};
use crate::{AdminServer, AdminState, JsonResult, build_bad_request, run_blocking};

/// For reading current traffic and stored usage. What has not been read by then is reported as unknown.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(1500);
/// The short period is much faster to read, and usually suffices.
const LOOKBACK_SECONDS: [i64; 2] = [600, LOOKBACK_DAYS * 86_400];

/// Describe what changes do not achieve. Nothing is changed
///
/// With `dry_run`, the changes are simulated. Without it, they are assumed to have just been applied.
#[utoipa::path(post, path = "/v1/effects", operation_id = "effects", request_body = ChangeRequest, responses(
    (status = OK, body = EffectsResponse),
    (status = BAD_REQUEST, body = String, description = "The request is invalid"),
))]
pub(crate) async fn get_effects(
    State(admin): AdminState,
    caller: Caller,
    body: ChangeBody,
) -> JsonResult<EffectsResponse> {
    let build_preview = move |admin: &AdminServer| {
        let rule_store = &admin.sources.rule_store;
        let (mut changes, options) = parse_changes(body.parse_request()?, &caller, rule_store)?;
        let change_count = changes.len();
        changes.truncate(MAX_CHECKED_CHANGES);
        let preview = rule_store.preview_changes(&changes, options).map_err(build_bad_request);
        preview.map(|preview| (Arc::<[Change]>::from(changes), change_count, preview))
    };
    let (changes, change_count, preview) = run_blocking(Arc::clone(&admin), build_preview).await??;
    let known = read_known_subjects(&admin, &changes).await;
    run_blocking(admin, move |admin| {
        Json(describe_effects(&changes, change_count, preview, admin.sources.rule_store.quotas(), &known))
    })
    .await
}

async fn read_known_subjects(admin: &Arc<AdminServer>, changes: &Arc<[Change]>) -> KnownSubjects {
    let deadline = Instant::now() + LOOKUP_TIMEOUT;
    let flows = timeout_at(deadline, run_blocking(Arc::clone(admin), read_flows)).await;
    let mut known = flows.ok().and_then(Result::ok).unwrap_or_default();
    let mut summary = None;
    for lookback_seconds in LOOKBACK_SECONDS.map(Some).into_iter().chain([None]) {
        let changes = Arc::clone(changes);
        let merge_summary = move |admin: &AdminServer| {
            summary
                .iter()
                .flat_map(|summary: &UsageSummary| summary.table.iter())
                .for_each(|(subject, _)| known.add_subject(subject));
            let is_unseen = |change: &Change| {
                change.value.is_some() && known.is_unseen(&change.entity, admin.sources.rule_store.quotas())
            };
            let has_unseen = changes.iter().any(is_unseen);
            (known, has_unseen)
        };
        let has_unseen;
        (known, has_unseen) = run_blocking(Arc::clone(admin), merge_summary).await.unwrap_or_default();
        let Some(lookback_seconds) = lookback_seconds.filter(|_| has_unseen) else { break };
        match timeout_at(deadline, read_usage(Arc::clone(admin), lookback_seconds)).await {
            Ok(Some(usage)) => summary = Some(usage),
            Ok(None) => return known.with_gap("stored usage cannot be read"),
            Err(_) => return known.with_gap("stored usage could not be read in time"),
        }
    }
    known
}

fn read_flows(admin: &AdminServer) -> KnownSubjects {
    let (flows, is_complete) = admin.sources.status.read_client_flows();
    let mut known = KnownSubjects::default();
    known.has_all_flows = is_complete;
    flows.into_iter().for_each(|flow| known.add_flow(flow));
    known
}

/// Returns `None` unless every page can be read.
async fn read_usage(admin: Arc<AdminServer>, lookback_seconds: i64) -> Option<UsageSummary> {
    let report_guard = Arc::clone(&admin.report_lock).lock_owned().await;
    let read_summary = move |admin: &AdminServer| {
        let (_report_guard, now) = (report_guard, admin.sources.rule_store.read_clock().as_second());
        let period = now - lookback_seconds..i64::MAX;
        let result = admin
            .sources
            .history
            .read_usage(period, BoundaryPolicy::Included, |reader| reader.sum_pages(UsageSummary::default));
        result.ok().filter(|(_, coverage)| coverage.unreadable_page_count == 0).map(|(summary, _)| summary)
    };
    run_blocking(admin, read_summary).await.ok()?
}
