//! The HTTP handler for the status. Its operation id and tag are part of the released API.

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::search::Search;
use super::selection::Selection;
use super::{ClusterState, Status, build_status};
use crate::access::Caller;
use crate::{AdminState, ApiError, DataSources, JsonResult, build_bad_request, run_blocking};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct StatusQuery {
    /// Include only entries whose name, topic or throttling limit contains this text
    search: Option<String>,
    /// Maximum number of entries per list. Default: 50
    limit: Option<u16>,
    /// Cover only the proxy that is asked, and not its fleet
    local: Option<bool>,
    /// Cover only the proxy with this id or name
    proxy: Option<String>,
    /// Cover only the clients of this tenant, and their budgets
    tenant: Option<String>,
    /// Cover only the clients with exactly this user, and their budgets
    user: Option<String>,
    /// Cover only the clients with exactly this client.id, and their budgets
    client_id: Option<String>,
}

/// Get the fleet's rates, limits and throttled clients over the last few seconds
#[utoipa::path(get, path = "/v1/status", operation_id = "status", tag = "observing", params(StatusQuery), responses(
    (status = OK, body = Status),
    (status = NOT_FOUND, body = String, description = "No proxy has the id or name in `proxy`"),
))]
pub(crate) async fn get_status(
    State(admin): AdminState,
    caller: Caller,
    Query(mut query): Query<StatusQuery>,
) -> JsonResult<Status> {
    if query.local == Some(true) && query.proxy.is_some() {
        return Err(build_bad_request("local cannot be combined with proxy"));
    }
    if let Some(tenant) = caller.tenant
        && *query.tenant.get_or_insert_with(|| tenant.clone()) != tenant
    {
        return Err((StatusCode::FORBIDDEN, format!("this token may see only tenant {tenant:?}")));
    }
    admin.sources.meter.request_broker_probes();
    run_blocking(admin, move |admin| read_status(&admin.sources, &query)).await?.map(Json)
}

fn read_status(
    DataSources { status, rule_store, meter, .. }: &DataSources,
    query: &StatusQuery,
) -> Result<Status, ApiError> {
    let [tenant, user, client_id] = [&query.tenant, &query.user, &query.client_id].map(Option::as_deref);
    let (selection, quotas) = (Selection { tenant, user, client_id }, rule_store.quotas());
    let view = if query.local == Some(true) { status.read_local_view() } else { status.read_fleet_view() };
    let mut view = selection.restrict_view(view, quotas);
    if let Some(proxy) = &query.proxy {
        let cause = view.describe_missing_proxies().map_or_default(|cause| format!(". {cause}"));
        let error = (StatusCode::NOT_FOUND, format!("no proxy has the id or name {proxy:?}{cause}"));
        view = view.select_member(proxy).ok_or(error)?;
    }
    let mut cluster = ClusterState { tenants: quotas.get_tenants(), disks: meter.get_disk_status() };
    selection.restrict_cluster_state(&mut cluster);
    let search = Search::new(query.search.as_deref().unwrap_or_default());
    Ok(build_status(&view, &cluster, &search, query.limit.unwrap_or(50).into()))
}
