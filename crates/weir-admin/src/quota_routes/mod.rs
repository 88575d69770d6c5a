//! HTTP handlers that list, change and explain quotas.

pub(crate) mod changes;
pub(crate) mod effects;
pub(crate) mod explain;
pub(crate) mod history;
mod known_subjects;
pub(crate) mod list;
pub(crate) mod tenant_view;
#[cfg(test)]
mod tests;
mod warnings;

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
pub use changes::LOCAL_CHANGE_HEADER;
pub(crate) use changes::build_change_response;
use weir_quota::{ANONYMOUS, Name, QuotaSubject};
use weir_store::{RuleStore, StoreError};

use crate::api::ClientSelector;
use crate::{AdminServer, ApiError, JsonResult, build_bad_request, build_internal_error, run_blocking};

/// Returns the client's subject, followed by the topic's if `client.topic` is set.
fn parse_subjects(client: &ClientSelector) -> Result<Vec<QuotaSubject<'_>>, ApiError> {
    let subject = match client {
        ClientSelector { ip: None, user, client_id, .. } => QuotaSubject::Client {
            user: user.as_deref().unwrap_or(ANONYMOUS),
            client_id: client_id.as_deref().unwrap_or_default().as_bytes(),
        },
        ClientSelector { ip: Some(ip), user: None, client_id: None, .. } => ip
            .parse()
            .map(QuotaSubject::Address)
            .map_err(|_| build_bad_request(format!("{ip:?} is not an IP address")))?,
        _ => return Err(build_bad_request("ip cannot be combined with user or client_id")),
    };
    Ok([subject].into_iter().chain(client.topic.as_ref().map(|topic| QuotaSubject::Topic(topic.as_bytes()))).collect())
}

async fn with_rule_store<T: Send + 'static>(
    admin: Arc<AdminServer>,
    operation: impl FnOnce(&RuleStore) -> Result<T, ApiError> + Send + 'static,
) -> JsonResult<T> {
    run_blocking(admin, |admin| operation(&admin.sources.rule_store)).await?.map(Json)
}

pub(crate) fn map_store_error(error: StoreError) -> ApiError {
    match error {
        StoreError::Fleet(_) | StoreError::Unconfirmed(_) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        _ => build_internal_error(error),
    }
}

/// Whether `name` selects some names, and not all.
fn is_specific(name: &Name) -> bool {
    matches!(name, Name::Exact(_) | Name::Pattern(_))
}

fn matches_name(name: &Name, text: &str) -> bool {
    match name {
        Name::Absent | Name::Default => true,
        Name::Exact(name) => name == text,
        Name::Pattern(pattern) => pattern.matches(text.as_bytes()),
    }
}
