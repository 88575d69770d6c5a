//! The route table and the OpenAPI document. An error response is a status code and one line of text.

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{self, MethodRouter};
use axum::{Json, Router, middleware};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use crate::access::Role::{Admin, Operator, Viewer};
use crate::access::{self, Policy, Role};
// utoipa tags an operation with the module path that it is listed under, and the released ones have no tag.
use crate::quota_routes::{changes::*, effects::*, explain::*, history::*, list::*};
use crate::{AdminServer, page, status, token_routes, usage_routes};

/// Allows for an import of about 300,000 rules.
const MAX_BODY_BYTES: usize = 64 << 20;

/// Every route. A route refuses tenants' tokens unless it has `allow_tenants`.
fn list_routes() -> Vec<Route> {
    vec![
        Route::new_public("/", page::get_index),
        Route::new_public("/console/{*path}", page::get_file),
        Route::new_public("/healthz", async || "ok\n"),
        Route::new_public("/readyz", crate::get_readiness),
        Route::new_public("/metrics", crate::metrics::get_metrics),
        Route::new_get("/openapi.json", Viewer, get_openapi_document).allow_tenants(),
        Route::new_get("/v1/whoami", Viewer, access::get_identity).allow_tenants(),
        // Tokens
        Route::new_get("/v1/tokens", Admin, token_routes::list_tokens).allow_tenants(),
        Route::new_post("/v1/tokens", Admin, token_routes::create_token).allow_tenants(),
        Route::new_post("/v1/tokens/revoke", Admin, token_routes::revoke_token).allow_tenants(),
        // Status
        Route::new_get("/v1/status", Viewer, status::route::get_status).allow_tenants(),
        // Usage
        Route::new_get("/v1/usage", Viewer, usage_routes::get_usage).allow_tenants(),
        Route::new_get("/v1/suggestions", Viewer, usage_routes::get_suggestions).allow_tenants(),
        Route::new_get("/v1/unused", Viewer, usage_routes::get_unused_rules).allow_tenants(),
        // Quotas
        Route::new_get("/v1/quotas", Viewer, list_quotas).allow_tenants(),
        Route::new_get("/v1/history", Viewer, get_history).allow_tenants(),
        Route::new_get("/v1/explain", Viewer, explain_quotas).allow_tenants(),
        Route::new_post("/v1/quotas", Operator, change_quotas),
        Route::new_post("/v1/effects", Operator, get_effects),
        Route::new_post("/v1/forgive", Operator, forgive_debts),
    ]
}

#[derive(OpenApi)]
#[openapi(info(title = "weir"), security(("token" = [])), paths(
    access::get_identity,
    token_routes::list_tokens,
    token_routes::create_token,
    token_routes::revoke_token,
    list_quotas,
    change_quotas,
    get_history,
    explain_quotas,
    get_effects,
    forgive_debts,
    status::route::get_status,
    usage_routes::get_usage,
    usage_routes::get_suggestions,
    usage_routes::get_unused_rules,
))]
pub(crate) struct ApiDocument;

struct Route {
    method: Method,
    path: &'static str,
    handler: MethodRouter<Arc<AdminServer>>,
    /// None if the route needs no token.
    policy: Option<Policy>,
}

impl Route {
    fn new_public<T: 'static>(path: &'static str, handler: impl Handler<T, Arc<AdminServer>>) -> Self {
        Self { method: Method::GET, path, handler: routing::get(handler), policy: None }
    }

    fn new_get<T: 'static>(path: &'static str, min_role: Role, handler: impl Handler<T, Arc<AdminServer>>) -> Self {
        Self { policy: Some(Policy { min_role, allows_tenants: false }), ..Self::new_public(path, handler) }
    }

    fn new_post<T: 'static>(path: &'static str, min_role: Role, handler: impl Handler<T, Arc<AdminServer>>) -> Self {
        Self {
            method: Method::POST,
            path,
            handler: routing::post(handler),
            policy: Some(Policy { min_role, allows_tenants: false }),
        }
    }

    /// Only for a handler that restricts its response, errors included, to `Caller::tenant`.
    fn allow_tenants(self) -> Self {
        Self { policy: self.policy.map(|policy| Policy { allows_tenants: true, ..policy }), ..self }
    }
}

pub(crate) fn build_router(admin: Arc<AdminServer>) -> Router {
    let router = list_routes().into_iter().fold(Router::new(), |router, Route { path, handler, policy, .. }| {
        let Some(policy) = policy else { return router.route(path, handler) };
        let authorization = middleware::from_fn_with_state((Arc::clone(&admin), policy), access::authorize_request);
        router.route(path, handler.route_layer(authorization))
    });
    router.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(admin)
}

async fn get_openapi_document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = ApiDocument::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for Route { method, path, policy, .. } in list_routes() {
        let Some((policy, item)) = policy.zip(document.paths.paths.get_mut(path)) else { continue };
        if let Some(operation) = if method == Method::GET { &mut item.get } else { &mut item.post } {
            let extensions = operation.extensions.get_or_insert_default();
            extensions.insert("x-weir-role".into(), policy.min_role.to_string().into());
            extensions.insert("x-weir-allows-tenants".into(), policy.allows_tenants.into());
            operation.description =
                Some(policy.describe_requirement() + operation.description.as_deref().unwrap_or_default());
        }
    }
    Json(document)
}
