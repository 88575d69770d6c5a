//! Counters per client and per topic: the single source of metrics, status and stored usage.
//!
//! ```text
//!                                      ┌─▶ totals ──────▶ export    /metrics
//! data path ─▶ counters ─▶ aggregator ─┼─▶ rates ───────▶ flow      the console, weir top
//!              (in the index)          ├─▶ activity ────▶ findings  the same
//!                                      └─▶ usage_table ─▶ summary   weir usage, weir suggest
//! ```

mod activity;
mod activity_rates;
mod activity_recorder;
mod aggregator;
mod broker_state;
mod brokers;
mod client_topics;
mod counter_rate;
mod counters;
mod disk;
mod export;
mod findings;
mod flow;
mod health;
mod index;
mod key_index;
mod limits;
mod long_names;
mod overload;
mod page;
mod rate_histogram;
mod rates;
mod stored_activity;
mod subject;
mod summary;
mod throttle_state;
mod usage_series;
mod usage_table;

#[cfg(test)]
mod status_tests;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub use activity::{Activity, ActivityCounts, ClientOrigin, RequestKind};
pub use activity_rates::ActivityRates;
pub use activity_recorder::ActivityRecorder;
pub use aggregator::{ActiveClient, UsageAggregator};
pub use broker_state::{BrokerState, ResponseTracker};
pub use brokers::{BrokerMeter, LatencyTimer};
pub use client_topics::TopicReporter;
pub use counters::{CounterKind, UsageRecorder};
pub use disk::DiskStatus;
pub use findings::{ClientPattern, Finding, FindingKind, FindingTable};
pub use flow::ActiveFlow;
pub use health::{HealthMetrics, RecentHealth};
pub use limits::{BucketRate, LimitRow, LimitTable};
pub use long_names::{SHORTENED_PREFIX_BYTES, shorten_name};
pub use page::{PageAccumulator, UnreadablePageError};
use parking_lot::Mutex;
pub use rate_histogram::RateHistogram;
pub use rates::RecentRates;
pub use stored_activity::{ActivityHistory, GUARD_COUNTERS, StoredActivity};
pub use subject::{MAX_NAME_BYTES, OVERFLOW_NAME, Subject, UNIDENTIFIED_USER};
pub use summary::{GroupHistory, SLOT_SECONDS, UsageSummary, get_histogram_group};
pub use usage_series::{SeriesLayout, SeriesTarget, UsageSeries};
pub use usage_table::{UsageTable, UsageTotals};
use weir_overload::{BrokerReport, OverloadControl, OverloadMode};
use weir_quota::{Direction, Quotas};

#[derive(Debug, Default)]
pub struct Meter {
    pub health: HealthMetrics,
    index: index::CounterIndex,
    /// The data path never takes this lock.
    aggregator: Mutex<UsageAggregator>,
    brokers: brokers::BrokerMeters,
    disk_status: Mutex<DiskStatus>,
    overload: OnceLock<Arc<OverloadControl>>,
}

impl Meter {
    /// Takes the index lock, so a connection caches the recorder until its identity changes.
    pub fn get_client_recorder(
        &self,
        direction: Direction,
        user: &str,
        client_id: &[u8],
        tenant: &str,
    ) -> UsageRecorder {
        let [user, client_id, tenant] = [user.as_bytes(), client_id, tenant.as_bytes()].map(shorten_name);
        UsageRecorder::new(self.index.get_or_create(Subject::from_client(&user, &client_id, &tenant)), direction)
    }

    /// For the connections from `address` that closed before their principal and client.id were known.
    pub fn get_unidentified_recorder(&self, address: IpAddr) -> UsageRecorder {
        self.get_client_recorder(Direction::Other, UNIDENTIFIED_USER, address.to_canonical().to_string().as_bytes(), "")
    }

    pub fn get_topic_recorder(&self, direction: Direction, name: &[u8]) -> UsageRecorder {
        UsageRecorder::new(self.index.get_or_create(Subject::from_topic(name)), direction)
    }

    /// `broker_id` is `None` for bootstrap connections.
    pub fn get_broker_meter(&self, broker_id: Option<i32>) -> Arc<BrokerMeter> {
        self.brokers.get_or_create(broker_id)
    }

    /// Advances every recent rate and latency by one tick. Call it once per second.
    pub fn update_rates(&self, quotas: &Quotas, now: Instant) {
        self.aggregator.lock().update_rates(&self.index, quotas, now);
        self.brokers.update_states(now);
        self.health.update_recent_health(quotas.is_suspended());
    }

    /// Returns the usage counted since the previous call.
    pub fn take_usage_table(&self) -> UsageTable {
        self.aggregator.lock().take_usage_table(&self.index)
    }

    /// Blocks [`Self::update_rates`] and metric scrapes, but not the data path, until the result is dropped.
    pub fn lock_aggregator(&self) -> impl Deref<Target = UsageAggregator> {
        self.aggregator.lock()
    }

    /// Returns the brokers that have connections, or have recently responded or failed.
    pub fn list_broker_states(&self) -> Vec<BrokerState> {
        self.brokers.list_states()
    }

    /// Has the proxy send requests to its silent brokers during the next few seconds.
    pub fn request_broker_probes(&self) {
        self.brokers.request_probes();
    }

    /// Returns true if a requested round of probes remains, and counts it as done.
    pub fn take_probe_round(&self) -> bool {
        self.brokers.take_probe_round()
    }

    pub fn set_overload_control(&self, control: Arc<OverloadControl>) {
        self.overload.get_or_init(|| control);
    }

    pub fn build_overload_reports(&self) -> (OverloadMode, Vec<BrokerReport>) {
        self.overload.get().map_or_default(|control| (control.mode(), control.build_reports()))
    }

    pub fn set_disk_status(&self, status: DiskStatus) {
        *self.disk_status.lock() = status;
    }

    pub fn get_disk_status(&self) -> DiskStatus {
        self.disk_status.lock().clone()
    }

    /// Returns the bytes of the Produce requests of recent clients, as of the last [`Self::update_rates`].
    pub fn sum_produce_bytes(&self) -> u64 {
        let aggregator = self.aggregator.lock();
        let clients = aggregator.iter_totals().filter(|(subject, _)| matches!(subject, Subject::Client { .. }));
        clients.map(|(_, totals)| totals[Direction::Produce][CounterKind::Bytes]).sum()
    }

    /// Encodes all metrics in the Prometheus text format. `get_api_name` maps an API key to its `api` label.
    pub fn encode_metrics(&self, get_api_name: fn(i16) -> String) -> prometheus::Result<String> {
        let mut text = String::new();
        export::encode_proxy_metrics(&self.health, &self.brokers, get_api_name, &mut text)?;
        let (overload_mode, overload_reports) = self.build_overload_reports();
        overload::encode_overload_metrics(overload_mode, &overload_reports, &mut text)?;
        disk::encode_disk_metrics(&self.get_disk_status(), &mut text)?;
        let mut aggregator = self.aggregator.lock();
        aggregator.collect_counters(&self.index);
        export::encode_usage_metrics(&aggregator, &mut text)?;
        Ok(text)
    }
}
