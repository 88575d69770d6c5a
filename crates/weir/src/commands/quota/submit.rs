//! Sends changes to the proxy, and then asks it what they do not achieve.

use std::time::Duration;

use anyhow::Result;
use jiff::SignedDuration;
use weir_admin::api::{ChangeRequest, ClientSelector, EffectsResponse, ForgiveRequest, MAX_CHECKED_CHANGES};
use weir_quota::Change;

use super::args::{ReasonArgs, SubmitArgs};
use crate::commands::AdminClient;

/// The proxy stops looking for clients after half of this time.
const EFFECTS_TIMEOUT: Duration = Duration::from_secs(3);

/// Changes that the proxy has applied or, in a dry run, validated.
pub(super) struct Submission {
    request: ChangeRequest,
    /// The proxy's notice, if the changes apply only to it.
    pub notice: Option<String>,
}

impl Submission {
    pub fn send_changes(
        admin_client: &AdminClient,
        changes: &[Change],
        ttl: Option<SignedDuration>,
        args: SubmitArgs,
    ) -> Result<Self> {
        let mut request = ChangeRequest {
            changes: changes.iter().cloned().map(Into::into).collect(),
            for_seconds: ttl.map(|duration| duration.as_secs_f64()),
            dry_run: args.dry_run,
            by: read_user_name(),
            reason: args.reason.reason,
            literal: false,
        };
        let post_request = |request: &ChangeRequest| admin_client.post_json::<usize>("/v1/quotas", request);
        let (_, notice) = match post_request(&request) {
            Err(error) if is_unknown_field(&error, "reason") => {
                warn_of_lost_reason(request.reason.take());
                post_request(&request)?
            }
            result => result?,
        };
        Ok(Self { request, notice })
    }

    /// Call it after the changes are printed. It does not fail, because they are already in effect.
    pub fn print_warnings(mut self, admin_client: &AdminClient) {
        let change_count = self.request.changes.len();
        self.request.changes.truncate(MAX_CHECKED_CHANGES);
        match admin_client.post_json_with_timeout("/v1/effects", &self.request, EFFECTS_TIMEOUT) {
            Ok((EffectsResponse { warnings, more_warnings, .. }, _)) => {
                for warning in warnings {
                    let label =
                        if ["hidden", "fallback"].contains(&warning.kind.as_str()) { "note" } else { "warning" };
                    eprintln!("{label}: {}", warning.text.replace("\\'", "'"));
                }
                if more_warnings > 0 {
                    eprintln!("warning: {more_warnings} more warnings are not listed");
                }
                if change_count > MAX_CHECKED_CHANGES {
                    eprintln!(
                        "note: only the first {MAX_CHECKED_CHANGES} of {change_count} changes were checked for other limits and unseen names"
                    );
                }
            }
            Err(error) => eprintln!("warning: it is unknown whether another limit still applies: {error:#}"),
        }
    }
}

/// Returns the limits that were in debt, and the proxy's notice if only it has forgiven them.
pub(super) fn send_forgiveness(
    admin_client: &AdminClient,
    client: ClientSelector,
    ReasonArgs { reason }: ReasonArgs,
) -> Result<(Vec<String>, Option<String>)> {
    let ClientSelector { user, client_id, ip, topic } = client;
    let request = ForgiveRequest { user, client_id, ip, topic, by: read_user_name(), reason };
    match admin_client.post_json("/v1/forgive", &request) {
        Err(error) if is_unknown_field(&error, "by") || is_unknown_field(&error, "reason") => {
            warn_of_lost_reason(request.reason);
            admin_client.post_json("/v1/forgive", &ForgiveRequest { by: None, reason: None, ..request })
        }
        result => result,
    }
}

fn read_user_name() -> Option<String> {
    std::env::var("USER").ok()
}

/// An earlier release rejects a request with a field that it does not know, and changes nothing.
fn is_unknown_field(error: &anyhow::Error, field: &str) -> bool {
    error.to_string().contains(&format!("unknown field `{field}`"))
}

fn warn_of_lost_reason(reason: Option<String>) {
    if reason.is_some() {
        eprintln!("warning: this proxy's version of weir does not store --reason");
    }
}
