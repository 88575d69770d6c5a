//! `GET /v1/explain`: the rules that apply to one client.

use axum::extract::{Query, State};
use axum::http::StatusCode;
use weir_quota::{ANONYMOUS, Key, Mode, QuotaSubject, Rule};
use weir_store::RuleStore;

use super::tenant_view::TenantView;
use super::{parse_subjects, with_rule_store};
use crate::access::Caller;
use crate::api::{ClientSelector, ExplainResponse, RuleEntry, RuleExplanation};
use crate::overload::describe_client;
use crate::{AdminState, ApiError, JsonResult};

/// Show a client's tenant and, for each key, the effective and overridden rules for the client or its topic
#[utoipa::path(get, path = "/v1/explain", operation_id = "explain", params(ClientSelector), responses(
    (status = OK, body = ExplainResponse),
    (status = FORBIDDEN, body = String, description = "A tenant's token asked about anything but one of its members"),
))]
pub(crate) async fn explain_quotas(
    State(admin): AdminState,
    caller: Caller,
    Query(client): Query<ClientSelector>,
) -> JsonResult<ExplainResponse> {
    let (mode, mut reports) = admin.sources.meter.build_overload_reports();
    reports.retain(|report| report.is_overloaded);
    for (report, tenant) in reports.iter_mut().zip(caller.tenant.iter().cycle()) {
        report.clients.retain(|client| client.tenant == *tenant);
        report.slowed_client_count = report.clients.iter().filter(|client| client.is_slowed).count();
    }
    let (user, client_id) = (client.user.as_deref().unwrap_or(ANONYMOUS), client.client_id.as_deref());
    let overloads = reports.iter().map(|report| describe_client(report, mode, user, client_id)).collect();
    with_rule_store(admin, move |rule_store| {
        Ok(ExplainResponse { overloads, ..explain_client(rule_store, &client, caller.tenant.as_deref())? })
    })
    .await
}

pub(super) fn explain_client(
    rule_store: &RuleStore,
    client: &ClientSelector,
    token_tenant: Option<&str>,
) -> Result<ExplainResponse, ApiError> {
    let (quotas, subjects) = (rule_store.quotas(), parse_subjects(client)?);
    let (view, tenant) = (TenantView::new(quotas, token_tenant), quotas.find_tenant(subjects[0]));
    if view.is_restricted() && (tenant.as_deref() != token_tenant || client.topic.is_some()) {
        let message = "a tenant's token may explain only a user and client_id of that tenant, without a topic or an ip";
        return Err((StatusCode::FORBIDDEN, message.into()));
    }
    let (mut rules, mut tenancy) = (Vec::new(), quotas.describe_tenancy(subjects[0]));
    let list_entries = |rule: Rule| {
        let entries = RuleEntry::from_sourced_rules(rule_store.list_rule_layers(rule.clone()), rule_store);
        Vec::from_iter(entries.filter_map(|entry| view.restrict_matching_entry(&rule.entity, entry)))
    };
    for (index, subject) in subjects.iter().copied().enumerate() {
        let keys = Key::ALL.into_iter().filter(|key| index == 0 || *key != Key::Suspended);
        for (key, mode) in keys.flat_map(|key| Mode::ALL.map(|mode| (key, mode))) {
            let mut matching_rules = quotas.find_matching_rules(key, mode, subject).into_iter();
            let Some(rule) = matching_rules.next() else { continue };
            let shared_by = match key {
                Key::Blocked => describe_block(&rule, subject, rule_store).into(),
                _ => rule.entity.describe_sharing(),
            };
            let mut entries = list_entries(rule).into_iter();
            if let Some(winner) = entries.next() {
                let losers = entries.chain(matching_rules.flat_map(list_entries)).collect();
                rules.push(RuleExplanation { winner, shared_by, losers });
            } else if view.is_restricted() && mode == Mode::Enforce {
                tenancy.push(format!("A rule that this token may not see sets {} for this client.", key.name()));
            }
        }
    }
    let resolved = rule_store.get_tenants();
    let tenant_rules =
        resolved.rules.iter().filter(|rule| rule.sourced.rule.entity.tenant.as_deref() == tenant.as_deref());
    let tenant_quotas = tenant_rules.map(|rule| RuleEntry::from_tenant_rule(rule, rule_store)).collect();
    let disk_limit = subjects.last().and_then(|topic| quotas.find_disk_limit(*topic)).map(|limit| limit.to_string());
    Ok(ExplainResponse { rules, tenant, tenant_quotas, tenancy, disk_limit, overloads: Vec::new() })
}

/// A block has no budget, so its explanation states its effect instead.
fn describe_block(rule: &Rule, subject: QuotaSubject, rule_store: &RuleStore) -> &'static str {
    match (rule_store.quotas().find_blocking_rule(rule.mode, subject), rule.mode) {
        (Some(_), Mode::Enforce) => "This client's connections are closed and refused.",
        (Some(_), Mode::Shadow) => "This client's connections would be closed and refused.",
        (None, _) if rule.value == 0.0 => "This client is not blocked.",
        (None, _) => "This client is not blocked, because of a more specific exemption or a suspension.",
    }
}
