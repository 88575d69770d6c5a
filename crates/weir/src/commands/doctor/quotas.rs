//! Finds broker quotas that would throttle a client before weir's quotas do.

use std::collections::BTreeMap;
use std::time::Duration;

use weir_admin::api;
use weir_proxy::{Settings, UpstreamError};
use weir_quota::{Change, Mode, Name, QuotaSubject, Quotas, Rule};
use weir_wire::client_quotas::QuotaEntries;

use super::Report;
use super::brokers::ClusterReport;
use crate::commands::import::Import;
use crate::config::Config;

pub(super) const MAX_LISTED_RULES: usize = 20;

/// Returns the rules of the running proxy, which include live changes, or otherwise the rules in the config file.
pub(super) fn list_active_rules(config: &Config, running: Option<api::RuleListResponse>) -> Vec<Rule> {
    match running {
        Some(listing) => {
            let entries = listing.quotas.iter().filter(|entry| entry.in_force);
            entries.filter_map(|entry| Change::try_from(entry).ok()?.to_rule()).collect()
        }
        None => config.quotas.rules.iter().map(|file_rule| Rule::clone(&file_rule.rule)).collect(),
    }
}

pub(super) fn check_broker_quotas(
    report: &Report,
    listing: Result<QuotaEntries, UpstreamError>,
    settings: &Settings,
    cluster: &ClusterReport,
    proxy_rules: &[Rule],
) {
    let broker_rules: Vec<_> = match listing {
        Ok(listing) => Import::from_cluster(listing).into_changes().filter_map(|change| change.to_rule()).collect(),
        Err(cause) => {
            return report.record_warning(
                format!("The broker quotas cannot be read: {cause}"),
                "Allow weir's login DescribeConfigs on the cluster; in IAM, DescribeClusterDynamicConfiguration.",
            );
        }
    };
    let principal = cluster.info.as_ref().and_then(|info| info.principal.as_deref());
    let stricter_rules = find_stricter_rules(
        &broker_rules,
        proxy_rules,
        principal.filter(|_| settings.shares_proxy_identity()),
        QuotaSubject::Address(cluster.local_ip),
    );
    for (rule, reason) in stricter_rules.iter().take(MAX_LISTED_RULES) {
        report.record_warning(
            format!("The brokers' {rule} throttles before weir does: {reason}."),
            "To keep it, copy it with weir quota import. Then raise or delete it on the broker with kafka-configs.sh.",
        );
    }
    match stricter_rules.len() {
        0 => report.record_pass(format!(
            "The brokers have {} quotas, and none throttles before weir does.",
            broker_rules.len()
        )),
        count @ MAX_LISTED_RULES.. => {
            report.print_line("warn", &format!("In total, {count} broker quotas throttle before weir does."))
        }
        _ => {}
    }
}

/// Evaluates one representative client for each rule in either set. Returns the broker rules that apply first, each
/// with the reason. `shared_principal` is set if the brokers see that one user for all clients.
fn find_stricter_rules(
    broker_rules: &[Rule],
    proxy_rules: &[Rule],
    shared_principal: Option<&str>,
    proxy: QuotaSubject,
) -> BTreeMap<String, String> {
    let [brokers, weir] = [broker_rules, proxy_rules].map(|rules| Quotas::new(rules.iter().cloned(), Duration::ZERO));
    let mut stricter_rules = BTreeMap::new();
    for Rule { entity, key, .. } in broker_rules.iter().chain(proxy_rules).filter(|rule| !rule.entity.is_topic()) {
        let find_rule =
            |quotas: &Quotas, subject| quotas.find_matching_rules(*key, Mode::Enforce, subject).into_iter().next();
        if entity.is_ip() {
            let reason = "the brokers see every connection as coming from weir's address";
            stricter_rules.extend(find_rule(&brokers, proxy).map(|rule| (rule.to_string(), reason.into())));
            continue;
        }
        let [user, client_id] = [&entity.user, &entity.client_id].map(|name| match name {
            Name::Exact(name) => name.to_string(),
            _ => name.to_config_string().unwrap_or_default().replace('*', "\0"),
        });
        let client = |user| QuotaSubject::Client { user, client_id: client_id.as_bytes() };
        let Some(rule) = find_rule(&brokers, client(shared_principal.unwrap_or(&user))) else { continue };
        let reason = match find_rule(&weir, client(&user)) {
            None => "weir has no such limit for some of those clients".into(),
            Some(proxy_rule) if proxy_rule.value >= rule.value => format!("it is no higher than weir's {proxy_rule}"),
            Some(_) => continue,
        };
        stricter_rules.entry(rule.to_string()).or_insert(reason);
    }
    stricter_rules
}
