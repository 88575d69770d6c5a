//! Authenticates a request by its bearer token, and authorizes it by its route's policy.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Serialize;
use subtle::ConstantTimeEq;
use utoipa::ToSchema;
pub use weir_store::Role;
use weir_store::{TokenClaims, TokenState, TokenStore};

use crate::{AdminServer, ApiError, build_internal_error};

/// The name of the token in `WEIR_ADMIN_TOKEN` or the state directory.
pub(crate) const ADMIN_TOKEN_NAME: &str = "admin";
const MAX_AUTHOR_CHARS: usize = 200;
const TOKEN_SOURCES: &str = "use one from weir token create, or the admin token, which is the proxy's WEIR_ADMIN_TOKEN or \
                             the file admin-token in its state directory";
const FIRST_SYNC_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The tokens that a proxy accepts.
pub struct Credentials {
    pub admin_token: String,
    /// Valid only for `/metrics`.
    pub metrics_token: Option<String>,
    pub named_tokens: Arc<TokenStore>,
}

/// The authenticated sender of a request.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct Caller {
    /// The token's name
    pub name: String,
    /// `viewer`, `operator` or `admin`
    #[schema(value_type = String)]
    pub role: Role,
    /// If present, the token sees only this tenant, and changes no quota
    pub tenant: Option<String>,
    /// In Unix seconds.
    #[serde(skip)]
    pub(crate) expires_at: Option<i64>,
    #[serde(skip)]
    address: IpAddr,
}

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub min_role: Role,
    pub allows_tenants: bool,
}

/// A 401 response, with the reason.
pub(crate) struct Unauthenticated(String);

impl Credentials {
    pub(crate) async fn authenticate_token(&self, token: &str, address: IpAddr) -> Result<Caller, Unauthenticated> {
        if is_same_token(token, &self.admin_token) {
            let name = ADMIN_TOKEN_NAME.into();
            return Ok(Caller { name, role: Role::Admin, tenant: None, expires_at: None, address });
        }
        // Bounded by the timeouts of the store's commands.
        while self.named_tokens.is_first_sync_pending() {
            tokio::time::sleep(FIRST_SYNC_POLL_INTERVAL).await;
        }
        match self.named_tokens.verify_token(token, Timestamp::now()) {
            Some((TokenClaims { name, role, tenant }, TokenState::Active, expires_at)) => {
                Ok(Caller { name, role, tenant, expires_at, address })
            }
            Some((claims, state, _)) => Err(Unauthenticated(format!("the token {:?} is {state}", claims.name))),
            None => Err(Unauthenticated(format!("this proxy does not know the token; {TOKEN_SOURCES}"))),
        }
    }

    pub(crate) fn is_metrics_token(&self, token: &str) -> bool {
        self.metrics_token.as_ref().is_some_and(|metrics_token| is_same_token(token, metrics_token))
    }
}

impl Caller {
    /// Returns the author text for the history. `claimed_name` comes from the request and is not verified.
    pub(crate) fn describe_author(&self, claimed_name: Option<&str>) -> String {
        let name: String = claimed_name.unwrap_or("someone").chars().take(MAX_AUTHOR_CHARS).collect();
        format!("{name} from {}, by the {} token{}", self.address, self.name, self.describe_tenant())
    }

    /// Returns the suffix of the author text that names the token's tenant. It is empty if there is none.
    pub(crate) fn describe_tenant(&self) -> String {
        self.tenant.as_ref().map_or_default(|tenant| format!(" of tenant {tenant:?}"))
    }
}

/// Available on every route that requires a token.
impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        parts.extensions.get().cloned().ok_or_else(|| build_internal_error("a public route has no caller"))
    }
}

impl Policy {
    pub fn describe_requirement(self) -> String {
        let tenants = if self.allows_tenants { "covers only that tenant" } else { "is refused" };
        format!("Least role: {}. A tenant's token {tenants}.\n\n", self.min_role)
    }

    fn check_caller(self, Caller { name, role, tenant, .. }: &Caller) -> Result<(), ApiError> {
        let message = match tenant {
            Some(tenant) if !self.allows_tenants => {
                format!("the token {name:?} is limited to tenant {tenant:?}, and this request needs one with no tenant")
            }
            _ if *role < self.min_role => {
                format!("the token {name:?} has the role {role}, and this request needs {}", self.min_role)
            }
            _ => return Ok(()),
        };
        Err((StatusCode::FORBIDDEN, message))
    }
}

impl Default for Unauthenticated {
    fn default() -> Self {
        Self(format!("a token is required; {TOKEN_SOURCES}"))
    }
}

impl IntoResponse for Unauthenticated {
    fn into_response(self) -> Response {
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], self.0 + "\n").into_response()
    }
}

/// Loopback requests need a token too, because a sidecar shares its loopback interface with the tenant.
pub(crate) async fn authorize_request(
    State((admin, policy)): State<(Arc<AdminServer>, Policy)>,
    ConnectInfo(peer_address): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> axum::response::Result<Response> {
    let token = get_bearer_token(request.headers()).ok_or_else(Unauthenticated::default)?;
    let caller = admin.credentials.authenticate_token(token, peer_address.ip()).await?;
    policy.check_caller(&caller)?;
    request.extensions_mut().insert(caller);
    let mut response = next.run(request).await;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

/// Show the name, role and tenant of the request's token
#[utoipa::path(get, path = "/v1/whoami", operation_id = "whoami", tag = "access", responses((status = OK, body = Caller)))]
pub(crate) async fn get_identity(caller: Caller) -> Json<Caller> {
    Json(caller)
}

pub(crate) fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("Bearer").then_some(token)
}

fn is_same_token(token: &str, expected: &str) -> bool {
    token.as_bytes().ct_eq(expected.as_bytes()).into()
}
