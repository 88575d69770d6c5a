//! Metrics about the proxy itself. No label value here is client-controlled.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::Metric;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

use crate::rates::RecentMean;

/// Kafka's API keys are below 100. Out-of-range keys share the last counter.
pub(crate) const API_KEY_COUNT: usize = 128;
/// Request counters are striped by thread, so that cores do not contend on one cache line.
const STRIPE_COUNT: usize = 16;
/// `by` and `reason` labels whose series start at zero; otherwise an `increase()` alert would miss the first event.
const ALERTED_CLOSE_LABELS: [[&str; 2]; 5] = [
    ["proxy", "connection_limit"],
    ["broker", "unreachable"],
    ["broker", "own_login"],
    ["proxy", "dropped_writes"],
    ["proxy", "broker_connection_limit"],
];
/// Number of ticks for which [`RecentHealth`] reports a rejection at the connection limit.
const FAILURE_REPORT_TICKS: u32 = 15;

static NEXT_STRIPE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static STRIPE: usize = NEXT_STRIPE.fetch_add(1, Relaxed) % STRIPE_COUNT;
}

#[derive(Debug)]
pub struct HealthMetrics {
    pub connections: IntGauge,
    pub connection_limit: IntGauge,
    pub shadow_connections: IntCounter,
    pub dropped_log_lines: IntCounter,
    pub worker_lag: Histogram,
    pub last_usage_save_successful: IntGauge,
    pub(crate) registry: Registry,
    quotas_suspended: IntGauge,
    request_counts: Box<[[AtomicU64; API_KEY_COUNT]; STRIPE_COUNT]>,
    closed_connections: IntCounterVec,
    logins: IntCounterVec,
    certificate_reloads: IntCounterVec,
    certificate_expiry: IntGaugeVec,
    config_reloads: IntCounterVec,
    last_config_reload_successful: IntGauge,
    config_drift: IntGaugeVec,
    /// The fleet's metrics are vectors so that they have no series outside a fleet.
    fleet_store_up: IntGaugeVec,
    fleet_size: IntGaugeVec,
    fleet_differing_proxies: IntGaugeVec,
    fleet_difference_age: IntGaugeVec,
    tracker: Mutex<HealthTracker>,
}

/// The proxy's condition over the last few seconds.
#[derive(Debug, Clone, Copy, Default)]
pub struct RecentHealth {
    pub are_quotas_suspended: bool,
    /// Whether a connection was rejected at the connection limit.
    pub is_at_connection_limit: bool,
    /// Whether the last request on any connection to the fleet store failed.
    pub is_store_unavailable: bool,
    pub is_config_refused: bool,
    pub is_usage_unsaved: bool,
    /// `None` if no sample is recent.
    pub worker_lag_seconds: Option<f64>,
    /// `None` outside a fleet.
    pub fleet_size: Option<usize>,
}

#[derive(Debug, Default)]
struct HealthTracker {
    worker_lag: RecentMean,
    /// The number of connections closed at the connection limit, as of the last tick.
    rejection_count: u64,
    remaining_report_ticks: u32,
    fleet_size: Option<usize>,
}

impl Default for HealthMetrics {
    fn default() -> Self {
        let registry = Registry::new();
        let register_gauge = |name, help| register_collector(&registry, IntGauge::new(name, help));
        let register_gauge_vec =
            |name, help, labels| register_collector(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let register_counter_vec =
            |name, help, labels| register_collector(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let lag_options =
            HistogramOpts::new("weir_worker_lag_seconds", "Scheduling delay of data-path worker threads.")
                .buckets(vec![0.001, 0.005, 0.025, 0.1, 0.5]);
        let shadow_connections = IntCounter::new(
            "weir_shadow_connections_total",
            "Connections that a shadow rule would have delayed or closed.",
        );
        let dropped_log_lines =
            IntCounter::new("weir_log_lines_dropped_total", "Log lines lost because standard error was not read.");
        let build_info =
            register_gauge_vec("weir_build_info", "Always 1, labelled with the version.", &["version"][..]);
        build_info.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let health = Self {
            connections: register_gauge("weir_connections", "Open client connections."),
            connection_limit: register_gauge("weir_connection_limit", "Maximum number of open client connections."),
            shadow_connections: register_collector(&registry, shadow_connections),
            dropped_log_lines: register_collector(&registry, dropped_log_lines),
            worker_lag: register_collector(&registry, Histogram::with_opts(lag_options)),
            last_usage_save_successful: register_gauge(
                "weir_usage_last_save_successful",
                "0 if the last write of usage to disk or to the fleet store failed.",
            ),
            quotas_suspended: register_gauge("weir_quotas_suspended", "1 while quota enforcement is suspended."),
            request_counts: Box::new([const { [const { AtomicU64::new(0) }; API_KEY_COUNT] }; STRIPE_COUNT]),
            closed_connections: register_counter_vec(
                "weir_connections_closed_total",
                "Closed client connections, by initiator and reason.",
                &["by", "reason"][..],
            ),
            logins: register_counter_vec("weir_logins_total", "Logins, by principal resolution outcome.", &["outcome"]),
            certificate_reloads: register_counter_vec(
                "weir_certificate_reloads_total",
                "Reloads of TLS files.",
                &["outcome"],
            ),
            certificate_expiry: register_gauge_vec(
                "weir_certificate_expiry_timestamp_seconds",
                "Expiry time of the active certificate.",
                &["setting"],
            ),
            config_reloads: register_counter_vec("weir_config_reloads_total", "Config file reloads.", &["outcome"]),
            last_config_reload_successful: register_gauge(
                "weir_config_last_reload_successful",
                "0 if the last config file reload was rejected.",
            ),
            config_drift: register_gauge_vec(
                "weir_config_drift_values",
                "Live values that hide a different value in a config file.",
                &["lifetime"],
            ),
            fleet_store_up: register_gauge_vec(
                "weir_fleet_store_up",
                "1 if the last request to the fleet store succeeded.",
                &["link"],
            ),
            fleet_size: register_gauge_vec("weir_fleet_proxies", "Last known number of proxies in the fleet.", &[]),
            fleet_differing_proxies: register_gauge_vec(
                "weir_fleet_differing_proxies",
                "Proxies in the fleet whose config or version differs from this proxy's.",
                &["attribute"],
            ),
            fleet_difference_age: register_gauge_vec(
                "weir_fleet_difference_age_seconds",
                "Time since that difference arose, or since a rollout last made progress.",
                &["attribute"],
            ),
            tracker: Mutex::default(),
            registry,
        };
        health.last_config_reload_successful.set(1);
        health.last_usage_save_successful.set(1);
        ALERTED_CLOSE_LABELS.iter().for_each(|labels| drop(health.closed_connections.with_label_values(labels)));
        ["unresolved", "refused"].into_iter().for_each(|outcome| drop(health.logins.with_label_values(&[outcome])));
        for reloads in [&health.config_reloads, &health.certificate_reloads] {
            ["loaded", "refused"].into_iter().for_each(|outcome| drop(reloads.with_label_values(&[outcome])));
        }
        health.config_reloads.with_label_values(&["deferred"]);
        health
    }
}

impl HealthMetrics {
    pub fn count_request(&self, api_key: i16) {
        let stripe = &self.request_counts[STRIPE.with(|index| *index)];
        stripe[(api_key as usize).min(API_KEY_COUNT - 1)].fetch_add(1, Relaxed);
    }

    pub(crate) fn sum_requests(&self, api_key: usize) -> u64 {
        self.request_counts.iter().map(|stripe| stripe[api_key].load(Relaxed)).sum()
    }

    pub fn count_login(&self, outcome: &'static str) {
        self.logins.with_label_values(&[outcome]).inc();
    }

    pub fn has_unresolved_logins(&self) -> bool {
        self.logins.with_label_values(&["unresolved"]).get() > 0
    }

    pub fn count_certificate_reload(&self, outcome: &'static str) {
        self.certificate_reloads.with_label_values(&[outcome]).inc();
    }

    pub fn set_certificate_expiry(&self, setting: &'static str, unix_seconds: i64) {
        self.certificate_expiry.with_label_values(&[setting]).set(unix_seconds);
    }

    pub fn count_config_reload(&self, is_loaded: bool) {
        self.config_reloads.with_label_values(&[if is_loaded { "loaded" } else { "refused" }]).inc();
        self.last_config_reload_successful.set(is_loaded.into());
    }

    pub fn count_deferred_reload(&self) {
        self.config_reloads.with_label_values(&["deferred"]).inc();
    }

    pub fn set_config_drift(&self, is_temporary: bool, value_count: usize) {
        let lifetime = if is_temporary { "temporary" } else { "permanent" };
        self.config_drift.with_label_values(&[lifetime]).set(value_count as i64);
    }

    pub fn set_fleet_connection_up(&self, link: &'static str, is_up: bool) {
        self.fleet_store_up.with_label_values(&[link]).set(is_up.into());
    }

    pub fn set_fleet_size(&self, proxy_count: usize) {
        self.fleet_size.with_label_values::<&str>(&[]).set(proxy_count as i64);
        self.tracker.lock().fleet_size = Some(proxy_count);
    }

    pub fn set_fleet_disagreement(&self, attribute: &'static str, proxy_count: u64, age: Duration) {
        self.fleet_differing_proxies.with_label_values(&[attribute]).set(proxy_count as i64);
        self.fleet_difference_age.with_label_values(&[attribute]).set(age.as_secs() as i64);
    }

    pub fn count_close(&self, initiator: &'static str, reason: &'static str) {
        self.closed_connections.with_label_values(&[initiator, reason]).inc();
    }

    pub fn get_recent_health(&self) -> RecentHealth {
        let tracker = self.tracker.lock();
        let (store_links, is_down) =
            (self.fleet_store_up.collect(), |link: &Metric| link.get_gauge().get_value() == 0.0);
        RecentHealth {
            are_quotas_suspended: self.quotas_suspended.get() > 0,
            is_at_connection_limit: tracker.remaining_report_ticks > 0,
            is_store_unavailable: store_links.iter().flat_map(|family| family.get_metric()).any(is_down),
            is_config_refused: self.last_config_reload_successful.get() == 0,
            is_usage_unsaved: self.last_usage_save_successful.get() == 0,
            worker_lag_seconds: tracker.worker_lag.compute_mean(),
            fleet_size: tracker.fleet_size,
        }
    }

    pub(crate) fn update_recent_health(&self, are_quotas_suspended: bool) {
        self.quotas_suspended.set(are_quotas_suspended.into());
        let mut tracker = self.tracker.lock();
        tracker.worker_lag.update_from_histogram(&self.worker_lag);
        let count = self.closed_connections.with_label_values(&ALERTED_CLOSE_LABELS[0]).get();
        let has_increased = std::mem::replace(&mut tracker.rejection_count, count) < count;
        tracker.remaining_report_ticks =
            if has_increased { FAILURE_REPORT_TICKS } else { tracker.remaining_report_ticks.saturating_sub(1) };
    }
}

fn register_collector<C: Collector + Clone + 'static>(registry: &Registry, collector: prometheus::Result<C>) -> C {
    let collector = collector.expect("metric and label names are valid");
    registry.register(Box::new(collector.clone())).expect("metric names are unique");
    collector
}
