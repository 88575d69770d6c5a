//! `GET /v1/quotas`: the rules and the tenants.

use axum::extract::{Query, State};
use serde::Deserialize;
use utoipa::IntoParams;
use weir_quota::{Entity, Mode, Tenant};
use weir_store::RuleStore;

use super::tenant_view::TenantView;
use super::with_rule_store;
use crate::access::Caller;
use crate::api::{Capacity, LIVE_SOURCE, RuleEntry, RuleListResponse, TenantMembers};
use crate::{AdminState, JsonResult};

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct ListQuery {
    /// Include only rules whose phrase, author or reason contains this text, ignoring case
    pub search: Option<String>,
    /// The maximum number of entries in `quotas`, which then lists live values first. Default: all
    pub limit: Option<usize>,
}

/// List all rules, from the config file and live
#[utoipa::path(get, path = "/v1/quotas", operation_id = "list", params(ListQuery), responses((status = OK, body = RuleListResponse)))]
pub(crate) async fn list_quotas(
    State(admin): AdminState,
    caller: Caller,
    Query(query): Query<ListQuery>,
) -> JsonResult<RuleListResponse> {
    // A tenant that knows the brokers' addresses could try to bypass the proxy.
    let upstream = if caller.tenant.is_some() { Vec::new() } else { admin.upstream.clone() };
    with_rule_store(admin, move |rule_store| {
        let view = TenantView::from_caller(rule_store.quotas(), &caller);
        Ok(RuleListResponse { upstream, ..build_listing(rule_store, &view, query) })
    })
    .await
}

pub(super) fn build_listing(rule_store: &RuleStore, view: &TenantView, query: ListQuery) -> RuleListResponse {
    let search = query.search.unwrap_or_default().trim().to_lowercase();
    let select_entry = |entry: RuleEntry| {
        let entry =
            if view.is_restricted() { view.restrict_entry(&entry.quota.to_entity().ok()?, entry)? } else { entry };
        entry.contains_text(&search).then_some(entry)
    };
    let rules = rule_store.list_rules(|entity| view.is_visible(entity));
    let mut quotas = Vec::from_iter(RuleEntry::from_sourced_rules(rules, rule_store).filter_map(select_entry));
    let more = query.limit.map_or(0, |limit| {
        quotas.sort_by_key(|entry| entry.source != LIVE_SOURCE);
        quotas.drain(limit.min(quotas.len())..).count()
    });

    let resolved = rule_store.get_tenants();
    let tenant_entries = resolved.rules.iter().map(|rule| RuleEntry::from_tenant_rule(rule, rule_store));
    let tenants = resolved.tenants.list.iter().filter(|tenant| view.is_visible(&Entity::from_tenant(&tenant.name)));
    let [producer_byte_rate, consumer_byte_rate] =
        resolved.tenants.capacity.map(|rate| rate.filter(|_| !view.is_restricted()));
    RuleListResponse {
        upstream: Vec::new(),
        quotas,
        more,
        tenant_quotas: tenant_entries.filter_map(select_entry).collect(),
        tenants: tenants.map(list_members).collect(),
        window_seconds: Some(rule_store.get_window().as_secs_f64()),
        capacity: Capacity { producer_byte_rate, consumer_byte_rate, shadow: resolved.tenants.mode == Mode::Shadow },
    }
}

fn list_members(Tenant { name, members, .. }: &Tenant) -> TenantMembers {
    TenantMembers {
        name: name.clone(),
        users: members.iter().filter_map(|member| member.user.to_config_string()).collect(),
        client_ids: members.iter().filter_map(|member| member.client_id.to_config_string()).collect(),
    }
}
