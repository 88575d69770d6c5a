//! The admin HTTP server. `routes` lists every route with the role that it requires.

pub mod access;
pub mod api;
pub mod escape;
pub mod findings;
mod listener;
mod metrics;
pub mod overload;
mod page;
pub mod period;
mod quota_routes;
pub mod reports;
mod routes;
pub mod status;
pub mod suggestions;
pub mod token;
pub mod token_routes;
pub mod usage;
mod usage_routes;
pub mod window;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use access::Credentials;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
pub use listener::TlsSource;
pub use quota_routes::LOCAL_CHANGE_HEADER;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use weir_meter::Meter;
use weir_store::{DebtStore, RuleStore, UsageHistory};

/// `/metrics` is unauthenticated, so the number of blocking threads must not grow with the number of requests.
const MAX_BLOCKING_TASKS: usize = 4;

pub struct AdminServer {
    sources: DataSources,
    credentials: Credentials,
    /// The cluster's bootstrap addresses, which `weir quota export` needs to write a complete config.
    upstream: Vec<String>,
    is_ready: AtomicBool,
    blocking_permits: Arc<Semaphore>,
    /// Serializes reports, which use much memory and can block on the store, so that scrapes still get a permit.
    report_lock: Arc<Mutex<()>>,
}

#[derive(Clone)]
pub struct DataSources {
    pub rule_store: Arc<RuleStore>,
    pub meter: Arc<Meter>,
    pub history: Arc<UsageHistory>,
    pub debts: Arc<DebtStore>,
    pub status: Arc<status::StatusSource>,
}

type ApiError = (StatusCode, String);
type JsonResult<T> = Result<Json<T>, ApiError>;
type AdminState = State<Arc<AdminServer>>;

impl AdminServer {
    /// The server reports ready immediately, so create it after binding the listeners and loading the rules.
    /// Readiness does not depend on the brokers; otherwise a broker outage would take every proxy out of service.
    pub fn new(sources: DataSources, credentials: Credentials, upstream: Vec<String>) -> Arc<Self> {
        Arc::new(Self {
            sources,
            credentials,
            upstream,
            is_ready: AtomicBool::new(true),
            blocking_permits: Semaphore::new(MAX_BLOCKING_TASKS).into(),
            report_lock: Arc::default(),
        })
    }

    pub fn begin_shutdown(&self) {
        self.is_ready.store(false, Ordering::Relaxed);
    }

    pub async fn serve_requests(self: Arc<Self>, listener: TcpListener, tls: Option<TlsSource>) {
        listener::serve_connections(listener, tls, routes::build_router(self)).await
    }
}

async fn get_readiness(State(admin): AdminState) -> impl IntoResponse {
    match admin.is_ready.load(Ordering::Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
    }
}

/// Runs `task` on the blocking pool, so that disk I/O and long computations do not delay health checks.
async fn run_blocking<T: Send + 'static>(
    admin: Arc<AdminServer>,
    task: impl FnOnce(&AdminServer) -> T + Send + 'static,
) -> Result<T, ApiError> {
    let permit = Arc::clone(&admin.blocking_permits).acquire_owned().await.map_err(build_internal_error)?;
    tokio::task::spawn_blocking(move || (task(&admin), permit).0).await.map_err(build_internal_error)
}

fn build_bad_request(message: impl ToString) -> ApiError {
    (StatusCode::BAD_REQUEST, message.to_string())
}

fn build_internal_error(error: impl ToString) -> ApiError {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
