//! Reloads the config files when they change or on SIGHUP, applies rule expiries and schedules, and reports drift.

use std::sync::Arc;
use std::thread::Thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::signal::unix::Signal;
use tokio::time::timeout;
use weir_meter::Meter;
use weir_store::{Drift, FileQuotas, RuleStore};

use super::reload_schedule::{CONFIRMATION_DELAY, ReloadDecision, ReloadSchedule};
use super::supervisor::run_blocking;
use crate::config::{Config, ConfigSource, FileSet, FileSetFingerprint, read_text};
use crate::config_digest::compute_config_digest;

/// A modified file is reloaded after it is unchanged for one interval, so that a partial write is not read.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_LOGGED_DRIFTS: usize = 20;

pub struct ConfigWatcher {
    pub source: ConfigSource,
    pub rule_store: Arc<RuleStore>,
    pub meter: Arc<Meter>,
    /// Unparked after each poll, because it parks until a reload or a live change gives a tenant a limit.
    pub allocator: Thread,
    /// The startup value of the settings that a reload cannot change.
    pub settings_fingerprint: String,
    /// The digest that this proxy publishes to its fleet, if it has one.
    pub config_digest: Option<Arc<Mutex<String>>>,
    /// The files of the last read, even if it failed.
    pub files: FileSet,
    pub schedule: ReloadSchedule<FileSetFingerprint>,
}

impl ConfigWatcher {
    /// `initial_file` is the file that the proxy started with.
    pub async fn watch_config(mut self, initial_file: FileQuotas, mut hangup: Signal) {
        self = run_blocking(move || {
            self.report_drift(MAX_LOGGED_DRIFTS);
            self.record_file_changes(&initial_file);
            self
        })
        .await;
        loop {
            let is_reload_requested = timeout(POLL_INTERVAL, hangup.recv()).await.is_ok();
            self = run_blocking(move || self.poll_changes(is_reload_requested)).await;
        }
    }

    fn poll_changes(mut self, is_reload_requested: bool) -> Self {
        self.rule_store.apply_time_changes();
        if self.schedule.poll_fingerprint(self.files.read_fingerprint(), Instant::now()) || is_reload_requested {
            self.reload_config();
        }
        self.report_drift(0);
        self.allocator.unpark();
        self
    }

    fn reload_config(&mut self) {
        let (result, fingerprint);
        (result, self.files, fingerprint) = self.source.load_watched_config();
        let result = self.check_files(&fingerprint).and(result);
        let reduction = result.as_ref().ok().and_then(|config| self.rule_store.find_reduction(&config.quotas));
        let digest = reduction.as_ref().map(|reduction| reduction.digest);
        match (self.schedule.handle_read(fingerprint, digest, Instant::now()), result) {
            (_, Err(error)) => {
                tracing::warn!(cause = format!("{error:#}"), "config reload failed; keeping the previous config");
                self.meter.health.count_config_reload(false);
            }
            (ReloadDecision::Defer, Ok(_)) => {
                tracing::warn!(
                    cause = reduction.map(|reduction| reduction.description),
                    delay = ?CONFIRMATION_DELAY,
                    "config reload deferred, because a file may be truncated; it applies if a second read agrees"
                );
                self.meter.health.count_deferred_reload();
            }
            (ReloadDecision::Apply, Ok(config)) => self.apply_config(&config),
        }
    }

    /// `fingerprint` was taken before the files were read.
    fn check_files(&self, fingerprint: &FileSetFingerprint) -> Result<()> {
        if let Some(path) = &self.source.config {
            let is_blank_or_comment = |line: &str| {
                line.trim_start_matches('\u{feff}')
                    .trim_start_matches("---")
                    .trim_start()
                    .chars()
                    .next()
                    .is_none_or(|first| first == '#')
            };
            ensure!(!read_text(path)?.lines().all(is_blank_or_comment), "the config file has no settings");
        }
        ensure!(self.files.read_fingerprint() == *fingerprint, "the config file changed while it was being read");
        Ok(())
    }

    fn apply_config(&self, config: &Config) {
        if let Some(digest) = &self.config_digest {
            *digest.lock() = compute_config_digest(&config.quotas);
        }
        self.rule_store.replace_file_rules(&config.quotas);
        let (rules, included_files) = (config.quotas.rules.len(), config.included_files.paths.len());
        tracing::info!(rules, included_files, "the config file was reloaded");
        if config.fingerprint != self.settings_fingerprint {
            tracing::warn!("settings other than quotas, tenants, mode and window have changed, and need a restart");
        }
        self.report_drift(MAX_LOGGED_DRIFTS);
        self.meter.health.count_config_reload(true);
        self.record_file_changes(&config.quotas);
    }

    /// Updates the metric, and logs at most `max_logged` permanent and as many temporary live values.
    fn report_drift(&self, max_logged: usize) {
        for is_temporary in [false, true] {
            let (count, drifts) = self.rule_store.list_drifts(is_temporary, max_logged);
            self.meter.health.set_config_drift(is_temporary, count);
            for Drift { live_rule, file_rule } in drifts {
                let (rule, live) = (file_rule.rule.to_string(), live_rule.key.format_value(live_rule.value));
                let origin = file_rule.origin.describe_location(self.rule_store.file_name());
                if is_temporary {
                    tracing::info!(rule, origin, live, of = count, "a temporary live value hides a file's value");
                } else {
                    tracing::warn!(rule, origin, live, of = count, "config drift: a live value hides a file's value");
                }
            }
        }
    }

    fn record_file_changes(&self, file: &FileQuotas) {
        if let Err(error) = self.rule_store.file_history().record_changes(file, self.rule_store.read_clock()) {
            tracing::info!(%error, "cannot add the config file's changes to the history; the next reload or start will");
        }
    }
}
