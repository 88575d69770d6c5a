//! `POST /v1/quotas` and `POST /v1/forgive`.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::SignedDuration;
use serde::Serialize;
use weir_quota::{ANONYMOUS, Change, Entity, Key, Name, Scope};
use weir_store::{Attribution, ChangeOptions, Forgiveness, LocalChange, RuleStore};

use super::known_subjects::suggest_name;
use super::{map_store_error, parse_subjects};
use crate::access::Caller;
use crate::api::{ChangeRequest, ClientSelector, ForgiveRequest, MAX_REASON_CHARS, Quota, RuleEntry};
use crate::{AdminState, ApiError, build_bad_request, run_blocking, window};

/// In a 202 response, explains why the change applies only to this proxy.
pub const LOCAL_CHANGE_HEADER: &str = "weir-local-change";

/// The JSON text of a [`ChangeRequest`]. A large import takes seconds to parse, so that is left to the blocking pool.
pub(crate) struct ChangeBody(Bytes);

impl<S: Send + Sync> FromRequest<S> for ChangeBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let content_type = request.headers().get("content-type").and_then(|value| value.to_str().ok());
        if !content_type.is_some_and(|content_type| content_type.to_lowercase().contains("json")) {
            return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type must be application/json".into()));
        }
        Bytes::from_request(request, state).await.map(Self).map_err(|error| (error.status(), error.body_text()))
    }
}

impl ChangeBody {
    pub(super) fn parse_request(self) -> Result<ChangeRequest, ApiError> {
        Json::from_bytes(&self.0).map(|Json(request)| request).map_err(|error| (error.status(), error.body_text()))
    }
}

/// Set or remove live quotas. Changes are stored and enforced before the response is sent
#[utoipa::path(post, path = "/v1/quotas", operation_id = "change", request_body = ChangeRequest, responses(
    (status = OK, body = usize, description = "The number of changes applied"),
    (status = ACCEPTED, body = usize, description = "The suspension or temporary values apply only to this proxy, \
        until the fleet store or the disk accepts them", headers(("weir-local-change" = String, description = "The cause"))),
    (status = BAD_REQUEST, body = String, description = "The request is invalid; nothing was changed"),
    (status = INTERNAL_SERVER_ERROR, body = String, description = "The changes could not be stored"),
    (status = SERVICE_UNAVAILABLE, body = String, description = "The fleet store is unavailable"),
))]
pub(crate) async fn change_quotas(
    State(admin): AdminState,
    caller: Caller,
    body: ChangeBody,
) -> Result<Response, ApiError> {
    run_blocking(admin, move |admin| {
        let (rule_store, request) = (&admin.sources.rule_store, body.parse_request()?);
        let change_count = request.changes.len();
        let (group, options) = parse_changes(request, &caller, rule_store)?;
        let mut outcome = rule_store.apply_changes(vec![group], options).map_err(map_store_error)?;
        outcome.results.remove(0).map_err(build_bad_request)?;
        Ok(build_change_response(change_count, outcome.local_change))
    })
    .await?
}

/// Clear the debt of every bucket that a client is charged to, on every proxy of the fleet
#[utoipa::path(post, path = "/v1/forgive", operation_id = "forgive", request_body = ForgiveRequest, responses(
    (status = OK, body = Vec<String>, description = "The rules whose buckets had debt on this proxy"),
    (status = ACCEPTED, body = Vec<String>, description = "The same, but only this proxy has cleared its debts",
        headers(("weir-local-change" = String, description = "The cause"))),
))]
pub(crate) async fn forgive_debts(
    State(admin): AdminState,
    caller: Caller,
    Json(request): Json<ForgiveRequest>,
) -> Result<Response, ApiError> {
    let ForgiveRequest { user, client_id, ip, topic, by, reason } = request;
    let author = build_attribution(&caller, by.as_deref(), reason.as_deref())?;
    run_blocking(admin, move |admin| {
        let client = ClientSelector { user, client_id, ip, topic };
        let (subjects, entity) = (parse_subjects(&client)?, to_literal_entity(&client)?);
        let Forgiveness { limits, fleet_error } = admin.sources.debts.forgive_debts(&subjects);
        admin.sources.rule_store.record_forgiveness(entity, author);
        Ok(build_change_response(limits, fleet_error.map(LocalChange::Unreplicated)))
    })
    .await?
}

pub(super) fn parse_changes(
    request: ChangeRequest,
    caller: &Caller,
    rule_store: &RuleStore,
) -> Result<(Vec<Change>, ChangeOptions), ApiError> {
    let ChangeRequest { mut changes, for_seconds, dry_run, by, reason, literal } = request;
    changes.iter_mut().try_for_each(|quota| normalize_quota(quota, literal)).map_err(build_bad_request)?;
    let parse_ttl = |seconds| {
        let ttl = SignedDuration::try_from_secs_f64(seconds).ok().filter(SignedDuration::is_positive);
        ttl.ok_or_else(|| build_bad_request(format!("for_seconds must be a positive, finite number; got {seconds}")))
    };
    if for_seconds.is_some() && changes.iter().any(|quota| quota.value.is_none()) {
        return Err(build_bad_request("for_seconds cannot be combined with a removal; set exempt instead"));
    }
    let options = ChangeOptions {
        author: build_attribution(caller, by.as_deref(), reason.as_deref())?,
        ttl: for_seconds.map(parse_ttl).transpose()?,
        keeps_permanent: true,
        is_dry_run: dry_run,
    };
    let list_rules = |entity: &Entity| {
        RuleEntry::from_sourced_rules(rule_store.list_rules(|other| other == entity), rule_store).collect()
    };
    let group = window::parse_changes(&changes, options.ttl.is_some(), list_rules).map_err(build_bad_request)?;
    group.iter().try_for_each(|change| validate_tenant(change, rule_store)).map_err(build_bad_request)?;
    Ok((group, options))
}

/// Converts `value_text` to `value`, and literal names to config file syntax.
fn normalize_quota(quota: &mut Quota, has_literal_names: bool) -> Result<(), String> {
    if let Some(text) = quota.value_text.take() {
        let key = quota.key.parse::<Key>().map_err(|error| error.to_string())?;
        if quota.value.replace(key.parse_value(&text)?).is_some() {
            return Err("value must be null if value_text is set".into());
        }
    }
    for name in [&mut quota.user, &mut quota.client_id].into_iter().filter(|_| has_literal_names) {
        *name = name.take().and_then(|name| Name::Exact(name.into()).to_config_string());
    }
    Ok(())
}

/// The rule store also refuses an unknown tenant, but suggests no name.
fn validate_tenant(change: &Change, rule_store: &RuleStore) -> Result<(), String> {
    let Some(name) = change.entity.tenant.as_deref().filter(|_| change.value.is_some()) else { return Ok(()) };
    let resolved = rule_store.get_tenants();
    let names = resolved.tenants.list.iter().map(|tenant| tenant.name.as_str());
    if !names.clone().any(|other| other == name) {
        let suggestion = suggest_name(name, names).map_or_default(|other| format!("; did you mean {other:?}?"));
        return Err(format!("the config file has no tenant {name:?}{suggestion}"));
    } else if change.scope == Some(Scope::Broker) {
        return Err("a tenant's rates apply to the whole cluster, so scope cannot be broker".into());
    }
    Ok(())
}

fn build_attribution(
    caller: &Caller,
    claimed_name: Option<&str>,
    reason: Option<&str>,
) -> Result<Attribution, ApiError> {
    let reason = reason.map(str::trim).filter(|reason| !reason.is_empty());
    match reason.map_or(0, |reason| reason.chars().count()) {
        ..=MAX_REASON_CHARS => Ok(Attribution::new(&caller.describe_author(claimed_name), reason)),
        count => Err(build_bad_request(format!("reason must have at most {MAX_REASON_CHARS} characters; got {count}"))),
    }
}

/// Returns the entity under which the history lists a forgiveness. Unlike a rule's, it may have a client and a topic.
fn to_literal_entity(ClientSelector { user, client_id, ip, topic }: &ClientSelector) -> Result<Entity, ApiError> {
    let [user, client_id, ip, topic] = [user, client_id, ip, topic].map(|name| {
        name.as_deref().filter(|name| !name.is_empty()).map_or(Name::Absent, |name| Name::Exact(name.into()))
    });
    let mut entity = Entity { user, client_id, ip, topic, tenant: None };
    for (_, name) in entity.get_names() {
        Entity { client_id: name.clone(), ..Entity::default() }.validate_names().map_err(build_bad_request)?;
    }
    if entity == Entity::default() {
        entity.user = Name::Exact(ANONYMOUS.into());
    }
    Ok(entity.with_canonical_ip())
}

pub(crate) fn build_change_response(body: impl Serialize, local_change: Option<LocalChange>) -> Response {
    let Some(local_change) = local_change else { return Json(body).into_response() };
    let text = local_change.to_string().replace(|character: char| !matches!(character, ' '..='~'), "?");
    (StatusCode::ACCEPTED, [(LOCAL_CHANGE_HEADER, text)], Json(body)).into_response()
}
