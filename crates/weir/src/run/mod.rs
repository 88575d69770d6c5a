//! `weir run`: starts all components, runs until a signal arrives or a background task fails, and shuts down.

mod admin_port;
mod config_watcher;
mod control_loop;
mod disk_guard;
mod live_quotas;
mod membership;
mod overload;
mod reload_schedule;
mod share_allocation;
mod supervisor;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use config_watcher::ConfigWatcher;
use disk_guard::DiskGuard;
use membership::Membership;
use reload_schedule::ReloadSchedule;
use supervisor::{Supervisor, TaskFailure};
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use weir_admin::status::StatusSource;
use weir_admin::{AdminServer, DataSources};
use weir_meter::Meter;
use weir_proxy::{Proxy, TaskError};
use weir_quota::ALLOCATION_INTERVAL;
use weir_store::{DebtStore, UsageHistory};

use crate::check;
use crate::config::ConfigSource;

/// Bounds each shutdown step that may block on an unresponsive fleet store. The steps before and after the proxy's
/// 22 s drain must fit in the documented 25 s.
const SHUTDOWN_STEP_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long a new proxy waits for its fleet's live quotas and debts before it accepts clients. Otherwise the first
/// request through each short-lived proxy would be admitted whatever the budget's debt.
const FIRST_SYNC_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_QUEUED_QUOTA_REQUESTS: usize = 64;
const SPAWN_ERROR: &str = "cannot start a thread";

pub fn run_proxy(source: ConfigSource) -> Result<()> {
    // Client connections run on the worker threads, so a scrape on this runtime never delays a request.
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(serve_clients(source, &Supervisor::default()));
    // Dropping the runtime would wait for any blocked DNS lookup.
    runtime.shutdown_background();
    result
}

async fn serve_clients(source: ConfigSource, supervisor: &Supervisor) -> Result<()> {
    let (config, files, file_fingerprint) = source.load_watched_config();
    let config = config?;
    let hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut wait_for_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };

    let (state_dir, fleet) = (&config.proxy.state_dir, config.fleet.as_ref());
    let member_record = membership::build_member_record(&config);
    let membership = fleet.map(|fleet| Membership::new(fleet, member_record.clone(), &config));
    let config_digest = membership.as_ref().map(|membership| Arc::clone(&membership.config_digest));
    let meter = Arc::new(Meter::default());
    let rule_store = Arc::new(live_quotas::open_rule_store(&source, &config, &meter)?);
    let debts = Arc::new(DebtStore::open_in_directory(state_dir, rule_store.quotas(), fleet));
    let history =
        Arc::new(UsageHistory::open_in_directory(state_dir, config.usage_retention_days, &rule_store, fleet, &meter)?);
    let status = StatusSource::new(Arc::clone(&meter), Arc::clone(rule_store.quotas()), member_record, fleet).into();
    let sources = DataSources { rule_store, meter, history, debts, status };
    let first_sync = control_loop::spawn_threads(supervisor, &sources, fleet.is_some()).context(SPAWN_ERROR)?;
    let DataSources { rule_store, meter, history, debts, .. } = sources.clone();

    let credentials = admin_port::load_credentials(supervisor, &config)?;
    let (quota_api, quota_requests) = mpsc::channel(MAX_QUEUED_QUOTA_REQUESTS);
    let quotas = Arc::clone(rule_store.quotas());
    let proxy = Proxy::bind(config.proxy.clone(), config.worker_count, quotas, Arc::clone(&meter), quota_api)?;
    let overload = proxy.overload_control();
    meter.set_overload_control(Arc::clone(&overload));
    overload::spawn_thread(supervisor, Arc::clone(&overload)).context(SPAWN_ERROR)?;
    let allocator =
        share_allocation::spawn_threads(supervisor, &sources, overload, state_dir, fleet).context(SPAWN_ERROR)?;
    let (admin_listener, admin_tls) = admin_port::bind_listener(supervisor, &config, &meter).await?;
    if let Some(membership) = membership {
        let (cluster, meter) = (proxy.create_cluster_observer(), Arc::clone(&meter));
        let spawned = supervisor
            .spawn_thread("weir-membership", move |stop| membership.maintain_membership(&cluster, &meter, stop));
        spawned.context(SPAWN_ERROR)?;
    }
    let (log_dir_reader, quotas) = (proxy.create_cluster_observer().create_log_dir_reader(), rule_store.quotas());
    if let Some(guard) = DiskGuard::new(config.proxy.overload_mode, log_dir_reader, quotas, &meter, fleet) {
        supervisor.spawn_thread("weir-disk", move |stop| guard.run_until_stopped(stop)).context(SPAWN_ERROR)?;
    }

    // Tasks are spawned after the last fallible step: an early return would drop them, which reports a failure.
    let upstream = config.proxy.bootstrap_addresses.iter().map(ToString::to_string).collect();
    let admin = AdminServer::new(sources, credentials, upstream);
    supervisor.spawn_task("admin-server", Arc::clone(&admin).serve_requests(admin_listener, admin_tls));
    supervisor.spawn_task("quota-api", live_quotas::serve_quota_api(Arc::clone(&rule_store), quota_requests));
    let config_watcher = ConfigWatcher {
        source,
        rule_store,
        meter: Arc::clone(&meter),
        allocator,
        settings_fingerprint: config.fingerprint.clone(),
        config_digest,
        files,
        schedule: ReloadSchedule::new(file_fingerprint),
    };
    supervisor.spawn_task("log-reporter", crate::logging::run_reporter(Arc::clone(&meter)));

    for warning in check::collect_warnings(&config) {
        tracing::info!(warning, "weir check has a warning");
    }
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        bootstrap = %config.proxy.listen,
        admin = %config.admin_address,
        rules = config.quotas.rules.len(),
        connection_limit = proxy.connection_limit(),
        "ready"
    );
    supervisor.spawn_task("config-watcher", config_watcher.watch_config({ config }.quotas, hangup));
    let drain_signal = CancellationToken::new();
    let proxy_task = tokio::spawn({
        let (supervisor, drain_signal) = (supervisor.clone(), drain_signal.clone());
        async move {
            let _guard = supervisor.register_task("proxy");
            let report_failure = |error: &TaskError| supervisor.report_failure(TaskFailure::Exited(error.name));
            let wait_until_synced = move || timeout(FIRST_SYNC_TIMEOUT, first_sync.clone().cancelled_owned());
            proxy.run_until(wait_until_synced, drain_signal.cancelled(), report_failure).await
        }
    });

    let is_signalled = tokio::select! {
        () = wait_for_signal() => true,
        () = supervisor.wait_for_shutdown() => false,
    };
    supervisor.begin_shutdown();
    admin.begin_shutdown();
    tracing::info!(connections = meter.health.connections.get(), "shutting down");
    let drain = async {
        // Other proxies must import the debts before any indebted client reconnects to them.
        let debts = Arc::clone(&debts);
        let has_published = run_shutdown_step(supervisor, "debt-handoff", move || debts.publish_debts()).await;
        if has_published == Some(true) && meter.health.connections.get() > 0 {
            sleep(2 * ALLOCATION_INTERVAL).await;
        }
        drain_signal.cancel();
        Ok(proxy_task.await??)
    };
    let wait_for_second_signal = async {
        if !is_signalled {
            wait_for_signal().await;
        }
        wait_for_signal().await;
    };
    let result = tokio::select! {
        result = drain => result,
        () = wait_for_second_signal => Err(anyhow!("stopped by a second signal, with requests in flight")),
    };

    let save_debts = move || {
        debts.save_all_debts();
        debts.publish_debts()
    };
    _ = tokio::join!(
        timeout(SHUTDOWN_STEP_TIMEOUT, supervisor.stop_tasks()),
        run_shutdown_step(supervisor, "debt-save", save_debts),
        run_shutdown_step(supervisor, "usage-flush", move || history.flush_at_shutdown()),
    );
    supervisor.first_failure().map_or(result, |failure| Err(failure.into()))
}

/// Runs `operation` on the blocking pool. Returns `None` if it panics or exceeds [`SHUTDOWN_STEP_TIMEOUT`].
async fn run_shutdown_step<T: Send + 'static>(
    supervisor: &Supervisor,
    name: &'static str,
    operation: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let guard = supervisor.register_task(name);
    let task = spawn_blocking(move || {
        let _guard = guard;
        operation()
    });
    timeout(SHUTDOWN_STEP_TIMEOUT, task).await.ok()?.ok()
}
