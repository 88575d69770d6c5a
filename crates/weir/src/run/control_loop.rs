//! The periodic background threads: fleet synchronization, metering, and saving debts and usage.
//! No client request waits for any of them.

use std::io;
use std::iter::once_with;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use weir_admin::DataSources;
use weir_admin::status::StatusSource;
use weir_meter::{Meter, SLOT_SECONDS};
use weir_quota::ALLOCATION_INTERVAL;
use weir_store::StoreError;

use super::supervisor::{StopSignal, Supervisor};

/// Longer than [`ALLOCATION_INTERVAL`], because a sync after a failure reads every record.
const SYNC_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const PRUNE_INTERVAL: Duration = Duration::from_hours(1);
const RATE_UPDATE_INTERVAL: Duration = Duration::from_secs(1);
const DEBT_SAVE_INTERVAL: Duration = Duration::from_millis(500);
const ROLLUP_INTERVAL: Duration = Duration::from_secs(10);

/// Tracks one connection to the fleet store, and logs and exports each change of its state.
pub struct ConnectionHealth<'a> {
    /// The value of the `link` label and log field.
    name: &'static str,
    meter: &'a Meter,
    is_up: Option<bool>,
}

/// Returns a token that is cancelled once the first synchronization with the fleet has succeeded or failed.
pub fn spawn_threads(supervisor: &Supervisor, sources: &DataSources, has_fleet: bool) -> io::Result<CancellationToken> {
    let spawn_thread = |name, body: fn(&DataSources, &StopSignal)| {
        let sources = sources.clone();
        supervisor.spawn_thread(name, move |stop| body(&sources, stop))
    };
    let (tick_sender, ticks) = mpsc::sync_channel(1);
    let meter_sources = sources.clone();
    supervisor.spawn_thread("weir-meter", move |stop| update_rates(&meter_sources, &tick_sender, stop))?;
    spawn_thread("weir-usage", save_usage)?;
    spawn_thread("weir-rollup", roll_up_usage)?;
    spawn_thread("weir-debts", save_debts)?;
    let first_sync = CancellationToken::new();
    if has_fleet {
        let status = Arc::clone(&sources.status);
        supervisor.spawn_thread("weir-status", move |_| publish_status(&status, ticks))?;
        let (sources, first_sync) = (sources.clone(), first_sync.clone());
        supervisor.spawn_thread("weir-fleet-sync", move |stop| sync_fleet(&sources, &first_sync, stop))?;
    } else {
        first_sync.cancel();
    }
    Ok(first_sync)
}

/// Imports the live quota changes and the debts that other proxies have written.
fn sync_fleet(
    DataSources { meter, rule_store, debts, .. }: &DataSources,
    first_sync: &CancellationToken,
    stop: &StopSignal,
) {
    let mut health = ConnectionHealth::new("quotas", meter);
    let mut next_prune_at = Instant::now();
    while !stop.is_set() {
        let result = match rule_store.sync_from_fleet() {
            Ok(()) => debts.sync_from_fleet().map_err(Into::into),
            // The outer message says that nothing was changed, which applies only to a write.
            Err(StoreError::Fleet(cause)) => Err(cause.into()),
            Err(error) => Err(error.into()),
        };
        first_sync.cancel();
        if result.is_ok() && Instant::now() >= next_prune_at {
            let prune_result = rule_store.prune_tombstones();
            if prune_result.inspect_err(|error| tracing::debug!(%error, "cannot prune tombstones")).unwrap_or(true) {
                next_prune_at = Instant::now() + PRUNE_INTERVAL;
            }
        }
        stop.wait_timeout(health.record_result(result).map_or(SYNC_RETRY_INTERVAL, |()| ALLOCATION_INTERVAL));
    }
}

fn update_rates(DataSources { meter, rule_store, .. }: &DataSources, ticks: &SyncSender<()>, stop: &StopSignal) {
    while !stop.is_set() {
        meter.update_rates(rule_store.quotas(), Instant::now());
        _ = ticks.try_send(());
        stop.wait_timeout(RATE_UPDATE_INTERVAL);
    }
}

/// Publishes after each tick of the meter, and returns when the meter has stopped.
fn publish_status(status: &StatusSource, ticks: Receiver<()>) {
    let results = ticks.into_iter().map(|()| status.publish_snapshot()).chain(once_with(|| status.announce_stop()));
    for cause in results.filter_map(Result::err) {
        tracing::debug!(cause = cause.to_string(), "cannot publish the status");
    }
}

fn save_debts(DataSources { debts, .. }: &DataSources, stop: &StopSignal) {
    while !stop.wait_timeout(DEBT_SAVE_INTERVAL) {
        debts.save_large_debts();
    }
}

fn save_usage(DataSources { history, rule_store, .. }: &DataSources, stop: &StopSignal) {
    while !stop.is_set() {
        history.flush_usage();
        // Slots end at the same time on all proxies, so that their rates can be summed.
        let (slot_ms, now_ms) = (SLOT_SECONDS * 1000, rule_store.read_clock().as_millisecond());
        stop.wait_timeout(Duration::from_millis((slot_ms - now_ms.rem_euclid(slot_ms)) as u64));
    }
}

fn roll_up_usage(DataSources { history, .. }: &DataSources, stop: &StopSignal) {
    while !stop.wait_timeout(ROLLUP_INTERVAL) {
        if let Err(cause) = history.roll_up_pages() {
            tracing::debug!(cause = cause.to_string(), "usage rollup failed");
        }
    }
}

impl<'a> ConnectionHealth<'a> {
    pub fn new(name: &'static str, meter: &'a Meter) -> Self {
        Self { name, meter, is_up: None }
    }

    pub fn record_result<T>(&mut self, result: anyhow::Result<T>) -> Option<T> {
        if self.is_up.replace(result.is_ok()) != self.is_up {
            self.meter.health.set_fleet_connection_up(self.name, result.is_ok());
            match &result {
                Ok(_) => tracing::info!(link = self.name, "connected to the fleet store"),
                Err(cause) => tracing::warn!(
                    link = self.name,
                    cause = cause.to_string(),
                    "cannot use the fleet's store; enforcing limits without it"
                ),
            }
        }
        result.ok()
    }
}
