//! Checks that the fleet store accepts every kind of command that the proxy sends, with the configured login.

use weir_store::{FleetError, FleetStore, probe_store};

use super::Report;

pub(super) fn check_store(report: &mut Report, fleet: &FleetStore) {
    let probe = match probe_store(fleet) {
        Ok(probe) => probe,
        Err(cause) => {
            return report.record_failure(format!("The fleet's store cannot be used: {cause}"), suggest_fix(&cause));
        }
    };
    for (operation, cause) in &probe.failures {
        report
            .record_failure(format!("The proxy cannot {operation} in the fleet's store: {cause}"), suggest_fix(cause));
    }
    if probe.failures.is_empty() {
        let mode = if probe.is_cluster { ", in cluster mode," } else { "" };
        let scope = match probe.is_quota_read_only {
            true => "a sidecar's commands. This login cannot change live quotas",
            false => "every kind of command that the proxy sends",
        };
        report.record_pass(format!("The fleet's store at {}{mode} accepts {scope}.", fleet.address()));
    }
    if probe.is_status_denied {
        report.record_warning(
            "The fleet store's login may not publish this proxy's status, so the fleet view lists it as not reporting.",
            "Add the selector for status keys in docs/how-to/fleet.md to the login's permissions.",
        );
    }
    if probe.is_asking_denied {
        report.record_warning(
            "The fleet store's login may not send ASKING, so resharding interrupts share allocation.",
            "Add +asking to the login's permissions.",
        );
    }
}

fn suggest_fix(error: &FleetError) -> &'static str {
    const DEFAULT_FIX: &str = "Check fleet.url and its login, and that the fleet store is running.";
    let cause = match error {
        FleetError::Valkey { cause, .. } => cause,
        FleetError::Credentials(_) => return "Give weir AWS credentials that allow elasticache:Connect.",
        _ => return DEFAULT_FIX,
    };
    match cause.code() {
        Some("NOPERM") => "Give the login the permissions in docs/how-to/fleet.md, for the keys under fleet.name.",
        Some("OOM") => "Raise the fleet store's maxmemory, or lower usage.keep_days.",
        Some("READONLY") => "Set fleet.url to the primary, or to Sentinels together with fleet.sentinel_primary.",
        Some("ERR") => "If fleet.url names Sentinels, set fleet.sentinel_primary; otherwise leave it unset.",
        _ => DEFAULT_FIX,
    }
}
