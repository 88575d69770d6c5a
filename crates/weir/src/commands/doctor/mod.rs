//! `weir doctor`: checks everything that the proxy and its clients depend on, and prints a fix for each failure.

mod access;
mod brokers;
mod disks;
mod drift;
mod identity;
mod listeners;
mod members;
mod quotas;
mod store;
mod topologies;

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use weir_admin::api::RuleListResponse;
use weir_overload::OverloadMode;
use weir_proxy::{ClusterProbe, LogDirError};

use super::AdminClient;
use crate::config::ConfigSource;
use crate::terminal::escape_control_chars;

pub fn run_doctor(source: &ConfigSource) -> Result<()> {
    let config = source.load_config()?;
    let admin_client = AdminClient::from_config(source.config.clone());
    let (settings, mut report) = (&config.proxy, Report::default());
    let listing =
        admin_client.check_readiness().ok().map(|()| admin_client.get_json::<RuleListResponse>("/v1/quotas", &[]));
    if let Some(Err(_)) = listing {
        report.record_failure(
            format!("A weir proxy at {} rejects this config's admin token.", config.admin_address),
            "If it is another proxy, change admin.listen. If it is this one, set WEIR_ADMIN_TOKEN to its token.",
        );
    }
    let (is_running, is_token_rejected) = (matches!(listing, Some(Ok(_))), matches!(listing, Some(Err(_))));
    if let Some(Ok(listing)) = listing.as_ref().filter(|_| source.config.is_some()) {
        drift::check_drift(&report, &config.quotas, &source.format_file_name(), listing)?;
    }
    let rules = quotas::list_active_rules(&config, listing.and_then(Result::ok));

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result: Result<_> = runtime.block_on(async {
        let probe = ClusterProbe::new(settings.clone())?;
        let cluster = brokers::check_brokers(&mut report, &probe, settings).await;
        let info = cluster.as_ref().and_then(|cluster| cluster.info.as_ref());
        if !is_token_rejected {
            listeners::check_listeners(&mut report, &config, info.map_or(&[], |info| &info.brokers), is_running).await;
        }
        let mut iam_findings = None;
        if let Some(cluster) = &cluster {
            identity::check_identity(&mut report, settings, cluster, &rules);
            if cluster.mechanisms.iter().any(|name| name == "AWS_MSK_IAM") {
                iam_findings = Some(topologies::probe_iam_cluster(&probe, cluster).await);
            } else {
                let access = if info.is_some() { Some(probe.describe_access().await) } else { None };
                access::check_access(&mut report, access, settings, &rules);
            }
            if settings.overload_mode != OverloadMode::Off {
                let log_dirs = if info.is_some() { probe.describe_log_dirs().await } else { Err(LogDirError::NoLogin) };
                disks::check_disk_guard(&report, log_dirs, settings.overload_mode);
            }
            if info.is_some() {
                quotas::check_broker_quotas(&report, probe.list_quotas().await, settings, cluster, &rules);
            }
        }
        Ok((probe.into_cluster_observer(), iam_findings))
    });
    // Dropping the runtime would wait for any blocked DNS lookup.
    runtime.shutdown_background();
    let (cluster, iam_findings) = result?;

    if let Some(fleet) = &config.fleet {
        store::check_store(&mut report, fleet);
        members::check_membership(&mut report, fleet, &cluster, &config.quotas);
    }
    if let Some(findings) = iam_findings {
        topologies::print_topologies(&report, &findings);
    }
    ensure!(report.failure_count == 0, "{} of the checks failed", report.failure_count);
    Ok(())
}

/// Prints each result immediately, because a failing check may take seconds.
#[derive(Default)]
struct Report {
    failure_count: usize,
}

impl Report {
    fn record_pass(&self, finding: impl AsRef<str>) {
        self.print_line("ok", finding.as_ref());
    }

    /// For a configuration that works, but may not behave as intended.
    fn record_warning(&self, finding: impl AsRef<str>, fix: impl AsRef<str>) {
        self.print_line("warn", finding.as_ref());
        self.print_line("", &format!("Fix: {}", fix.as_ref()));
    }

    fn record_failure(&mut self, finding: impl AsRef<str>, fix: impl AsRef<str>) {
        self.failure_count += 1;
        self.print_line("FAIL", finding.as_ref());
        self.print_line("", &format!("Fix: {}", fix.as_ref()));
    }

    fn print_line(&self, status: &str, line: &str) {
        let _ = writeln!(stdout(), "{status:4}  {}", escape_control_chars(line));
    }
}
