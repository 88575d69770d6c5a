//! HTTP handlers that create, list and revoke named tokens. A tenant's admin manages only that tenant's tokens.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_store::{TokenClaims, TokenError, TokenEvent, TokenRecord, TokenState};

use crate::access::{ADMIN_TOKEN_NAME, Caller, Role};
use crate::quota_routes::build_change_response;
use crate::{AdminState, ApiError, JsonResult, build_bad_request, run_blocking};

const MAX_NAME_BYTES: usize = 64;
/// Keeps a tenant's admin from using up the fleet's limit.
const MAX_TENANT_TOKENS: usize = 100;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateTokenRequest {
    /// Up to 64 ASCII letters, digits and the characters `-_.@`
    pub name: String,
    /// `viewer`, `operator` or `admin`
    #[schema(value_type = String)]
    pub role: Role,
    /// Restricts the token to this tenant. Defaults to the caller's tenant
    pub tenant: Option<String>,
    /// The token's lifetime. It expires no later than the caller's token
    pub for_seconds: Option<f64>,
    /// The author's name, recorded with the caller's address and token
    pub by: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeTokenRequest {
    pub name: String,
    /// Needed only to select among tokens with the same name
    pub tenant: Option<String>,
    pub by: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TokenEntry {
    pub name: String,
    #[schema(value_type = String)]
    pub role: Role,
    pub tenant: Option<String>,
    /// `active`, `expired` or `revoked`
    pub state: String,
    pub expires_at: Option<String>,
    pub created_at: String,
    pub created_by: String,
    pub revoked_at: Option<String>,
    pub revoked_by: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CreatedToken {
    /// The secret. It is not stored, and cannot be shown again
    pub token: String,
    pub tenant: Option<String>,
    pub expires_at: Option<String>,
}

/// List named tokens, oldest first, with who created and who revoked each
#[utoipa::path(get, path = "/v1/tokens", tag = "access", responses((status = OK, body = Vec<TokenEntry>)))]
pub(crate) async fn list_tokens(State(admin): AdminState, caller: Caller) -> JsonResult<Vec<TokenEntry>> {
    let result = run_blocking(admin, |admin| admin.credentials.named_tokens.list_tokens(Timestamp::now())).await?;
    let records = result.map_err(map_token_error)?.into_iter();
    let records = records.filter(|record| caller.tenant.is_none() || record.creation.claims.tenant == caller.tenant);
    Ok(Json(records.map(|record| build_entry(record, &caller)).collect()))
}

/// Create a named token, which is valid on every proxy of the fleet within a second
#[utoipa::path(post, path = "/v1/tokens", tag = "access", request_body = CreateTokenRequest, responses(
    (status = OK, body = CreatedToken),
    (status = CONFLICT, body = String, description = "The name is in use, or the limit on tokens is reached"),
    (status = SERVICE_UNAVAILABLE, body = String, description = "The fleet store is unavailable"),
))]
pub(crate) async fn create_token(
    State(admin): AdminState,
    caller: Caller,
    Json(CreateTokenRequest { name, role, tenant, for_seconds, by }): Json<CreateTokenRequest>,
) -> JsonResult<CreatedToken> {
    let (tenant, now) = (resolve_tenant(tenant, &caller)?, Timestamp::now());
    check_name(&name)?;
    let requested_expiry = for_seconds.map(|seconds| compute_expiry(seconds, now)).transpose()?;
    let expires_at = requested_expiry.into_iter().chain(caller.expires_at).min();
    run_blocking(admin, move |admin| {
        if let Some(tenant) = &tenant
            && !admin.sources.rule_store.quotas().get_tenants().list.iter().any(|defined| defined.name == *tenant)
        {
            return Err(build_bad_request(format!("no tenant is named {tenant:?} in this proxy's config")));
        }
        let claims = TokenClaims { name: name.clone(), role, tenant: tenant.clone() };
        let author = caller.describe_author(by.as_deref());
        let creation = TokenEvent { claims, author: author.clone(), at: now.as_second() };
        let tenant_limit = caller.tenant.as_ref().map(|_| MAX_TENANT_TOKENS);
        let result = admin.credentials.named_tokens.create_token(creation, expires_at, tenant_limit, now);
        let token = result.map_err(map_token_error)?;
        tracing::info!(name, %role, tenant, author, "token created");
        Ok(Json(CreatedToken { token, tenant, expires_at: expires_at.map(format_time) }))
    })
    .await?
}

/// Revoke a named token, on every proxy of the fleet within a second
#[utoipa::path(post, path = "/v1/tokens/revoke", tag = "access", request_body = RevokeTokenRequest, responses(
    (status = OK, body = usize, description = "The number of tokens that were active"),
    (status = ACCEPTED, body = usize, description = "The same, but only this proxy has revoked them until the fleet \
        store returns", headers(("weir-local-change" = String, description = "The cause"))),
    (status = NOT_FOUND, body = String),
))]
pub(crate) async fn revoke_token(
    State(admin): AdminState,
    caller: Caller,
    Json(RevokeTokenRequest { name, tenant, by }): Json<RevokeTokenRequest>,
) -> Result<Response, ApiError> {
    let (tenant, author) = (resolve_tenant(tenant, &caller)?, caller.describe_author(by.as_deref()));
    run_blocking(admin, move |admin| {
        let (tokens, now) = (&admin.credentials.named_tokens, Timestamp::now());
        let records = select_records(tokens.list_tokens(now).map_err(map_token_error)?, &name, tenant.as_deref())?;
        let local_change = tokens.revoke_tokens(&records, &author, now).map_err(map_token_error)?;
        tracing::info!(name, tenant, author, "token revoked");
        let active_count = records.iter().filter(|record| record.state == TokenState::Active).count();
        Ok(build_change_response(active_count, local_change))
    })
    .await?
}

/// Returns the tokens named `name`. They include inactive ones, so that a revocation that was not stored can be
/// repeated. Without `tenant`, an active token that has no tenant is preferred.
fn select_records(
    mut records: Vec<TokenRecord>,
    name: &str,
    tenant: Option<&str>,
) -> Result<Vec<TokenRecord>, ApiError> {
    let get_tenant = |record: &TokenRecord| record.creation.claims.tenant.clone();
    records.retain(|record| record.creation.claims.name == name);
    let is_preferred = |record: &TokenRecord| record.state == TokenState::Active && get_tenant(record).is_none();
    if tenant.is_some() || records.iter().any(is_preferred) {
        records.retain(|record| get_tenant(record).as_deref() == tenant);
    }
    match records.first() {
        None => Err((StatusCode::NOT_FOUND, format!("no token is named {name:?}; see weir token list"))),
        Some(first) if records.iter().all(|record| get_tenant(record) == get_tenant(first)) => Ok(records),
        Some(_) => Err(build_bad_request(format!("tokens of several tenants are named {name:?}; specify the tenant"))),
    }
}

fn resolve_tenant(requested: Option<String>, caller: &Caller) -> Result<Option<String>, ApiError> {
    match (requested, &caller.tenant) {
        (Some(requested), Some(own)) if requested != *own => {
            Err((StatusCode::FORBIDDEN, format!("this token manages only the tokens of tenant {own:?}")))
        }
        (requested, own) => Ok(requested.or_else(|| own.clone())),
    }
}

/// A name is part of the history's author text, so it cannot contain spaces or be that of the admin token.
fn check_name(name: &str) -> Result<(), ApiError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@".contains(&byte);
    if name == ADMIN_TOKEN_NAME {
        Err(build_bad_request("the name \"admin\" is reserved for the proxy's admin token"))
    } else if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
        Err(build_bad_request(format!("name must have 1 to {MAX_NAME_BYTES} ASCII letters, digits or -_.@")))
    } else {
        Ok(())
    }
}

/// Returns Unix seconds, rounded up.
fn compute_expiry(seconds: f64, now: Timestamp) -> Result<i64, ApiError> {
    let ttl = SignedDuration::try_from_secs_f64(seconds).ok().filter(SignedDuration::is_positive);
    let expiry = ttl.and_then(|ttl| now.checked_add(ttl).ok()).map(|expiry| expiry.as_second() + 1);
    expiry
        .ok_or_else(|| build_bad_request(format!("the lifetime must be positive and end before 9999; got {seconds} s")))
}

fn build_entry(
    TokenRecord { expires_at, creation, revocation, state, .. }: TokenRecord,
    caller: &Caller,
) -> TokenEntry {
    // A tenant sees only the authors who used its own tokens.
    let own_suffix = caller.describe_tenant();
    let get_author = |event: &TokenEvent| match event.author.ends_with(&own_suffix) {
        true => event.author.clone(),
        false => "an admin".into(),
    };
    let created_by = get_author(&creation);
    let TokenClaims { name, role, tenant } = creation.claims;
    TokenEntry {
        name,
        role,
        tenant,
        state: state.to_string(),
        expires_at: expires_at.map(format_time),
        created_at: format_time(creation.at),
        created_by,
        revoked_at: revocation.as_ref().map(|event| format_time(event.at)),
        revoked_by: revocation.as_ref().map(get_author),
    }
}

fn format_time(unix_seconds: i64) -> String {
    format!("{:.0}", Timestamp::from_second(unix_seconds).unwrap_or(Timestamp::MAX))
}

fn map_token_error(error: TokenError) -> ApiError {
    let status = match error {
        TokenError::DuplicateName(_) | TokenError::LimitReached(_) => StatusCode::CONFLICT,
        TokenError::Restricted => StatusCode::FORBIDDEN,
        TokenError::Fleet(_) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, error.to_string())
}
