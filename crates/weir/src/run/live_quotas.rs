//! Live quotas: which changes this proxy accepts, and the handler for Kafka's client-quota APIs.

use std::sync::Arc;

use tokio::sync::mpsc;
use weir_meter::Meter;
use weir_proxy::QuotaApiRequest;
use weir_quota::{Mode, Rule};
use weir_store::{Attribution, ChangeError, ChangeOptions, ChangeResult, RuleStore, StoreError};

use super::supervisor::run_blocking;
use crate::config::{Config, ConfigSource};

pub fn open_rule_store(source: &ConfigSource, config: &Config, meter: &Arc<Meter>) -> Result<RuleStore, StoreError> {
    let (meter, has_unresolved_policy) = (Arc::clone(meter), config.proxy.identity.unresolved.is_some());
    let allows_live_changes = config.allows_live_changes;
    let validator = move |rule: &Rule| match rule.get_limited_user_kind() {
        _ if !allows_live_changes => Err(ChangeError::LiveChangesDisabled),
        Some(_) if !has_unresolved_policy && meter.health.has_unresolved_logins() => Err(ChangeError::UnresolvedLogins),
        _ => Ok(()),
    };
    let file_name = source.format_file_name();
    RuleStore::open_in_directory(
        &config.proxy.state_dir,
        file_name,
        &config.quotas,
        config.fleet.as_ref(),
        Box::new(validator),
    )
}

/// Handles one request at a time, on the blocking pool because a change waits for the disk or the fleet store.
pub async fn serve_quota_api(rule_store: Arc<RuleStore>, mut requests: mpsc::Receiver<QuotaApiRequest>) {
    while let Some(request) = requests.recv().await {
        let rule_store = Arc::clone(&rule_store);
        run_blocking(move || handle_request(&rule_store, request)).await;
    }
}

fn handle_request(rule_store: &RuleStore, request: QuotaApiRequest) {
    match request {
        QuotaApiRequest::Describe { filter, reply } => {
            let mut rules = rule_store.list_rules(|entity| filter.matches_entity(entity));
            rules.retain(|sourced| sourced.is_in_force && sourced.rule.mode == Mode::Enforce);
            _ = reply.send(rules.into_iter().map(|sourced| sourced.rule).collect());
        }
        QuotaApiRequest::Alter { groups, author, is_dry_run, reply } => {
            let options = ChangeOptions {
                author: Attribution::new(&author, None),
                ttl: None,
                keeps_permanent: false,
                is_dry_run,
            };
            let format_error = |result: ChangeResult| result.map_err(|error| error.to_string());
            let outcome = rule_store.apply_changes(groups, options).map_err(|error| error.to_string());
            _ = reply.send(outcome.map(|outcome| outcome.results.into_iter().map(format_error).collect()));
        }
    }
}
