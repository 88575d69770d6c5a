//! The fixture of one case: a dedicated proxy, or a direct connection under the broker's quota.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Instant;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::level::{RECORD_BYTES, ThrottleLevel};
use crate::{
    ClientJob, Cluster, RawClient, RunningClient, Timeline, Topic, Weir, generate_unique_name, quota_api, raw,
    wait_until,
};

pub const BROKER_ID: i32 = 1;
pub const RECORD_TAG: &str = "w";
pub const PRODUCER_RATE: &str = "producer_byte_rate";
pub const CONSUMER_RATE: &str = "consumer_byte_rate";

pub struct Fixture<'a> {
    pub cluster: &'a Cluster,
    pub level: ThrottleLevel,
    pub client_id: String,
    weir: Option<Weir>,
    active_quotas: Vec<(String, &'static str)>,
    started_at: Instant,
}

/// Measurements taken while the quota applied.
pub struct Measurement {
    pub bytes: Timeline,
    pub requests: u64,
}

impl<'a> Fixture<'a> {
    pub fn with_proxy(cluster: &'a Cluster, level: ThrottleLevel) -> Self {
        Self { weir: Some(Weir::start(cluster, quota_api::ANSWER_CONFIG)), ..Self::without_proxy(cluster, level) }
    }

    pub fn without_proxy(cluster: &'a Cluster, level: ThrottleLevel) -> Self {
        Self {
            cluster,
            level,
            client_id: generate_unique_name("case"),
            weir: None,
            active_quotas: Vec::new(),
            started_at: Instant::now(),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.weir.as_ref().map_or_else(|| self.cluster.address(BROKER_ID), |weir| weir.broker_address(BROKER_ID))
    }

    pub fn bootstrap(&self) -> SocketAddr {
        self.weir.as_ref().map_or_else(|| self.cluster.bootstrap(), Weir::bootstrap)
    }

    /// Sets `key` to `multiple` times the level's quota, if it has one, for the client.id that ends in `suffix`.
    pub fn add_quota(&mut self, suffix: &str, key: &'static str, multiple: u64) {
        if let Some(quota) = self.level.quota() {
            let client_id = format!("{}{suffix}", self.client_id);
            self.set_quota(&client_id, key, Some((quota * multiple) as f64));
            self.active_quotas.push((client_id, key));
        }
    }

    /// Samples the counter `bytes` for the level's duration, then removes the quotas so that the backlog drains.
    pub fn measure_throughput(&self, mut bytes: impl FnMut() -> u64) -> Option<Measurement> {
        self.level.quota()?;
        let [bytes] = Timeline::sample_totals(self.level.throttle_seconds(), || [bytes()]);
        let measurement = Measurement { bytes, requests: self.get_request_count() };
        for (client_id, key) in &self.active_quotas {
            self.set_quota(client_id, key, None);
        }
        Some(measurement)
    }

    /// Waits until the proxy has forwarded or discarded the requests of closed clients.
    pub fn wait_for_disconnect(&self) {
        wait_until("the connections to close", || self.read_metric("weir_connections") == 0.0);
    }

    pub fn get_request_count(&self) -> u64 {
        self.read_metric("weir_requests_total") as u64
    }

    pub fn get_throttled_seconds(&self) -> f64 {
        self.read_metric("weir_throttle_wait_seconds_total") + self.read_metric("weir_throttle_pause_seconds_total")
    }

    pub fn elapsed_seconds(&self) -> f64 {
        self.started_at.elapsed().as_secs_f64()
    }

    fn read_metric(&self, name: &str) -> f64 {
        self.weir.as_ref().map_or(0.0, |weir| weir.scrape_metrics().sum_samples(name, &[]))
    }

    fn set_quota(&self, client_id: &str, key: &str, value: Option<f64>) {
        let (code, message) = quota_api::set_quota(&mut RawClient::connect(self.bootstrap()), client_id, key, value);
        assert_eq!(code, 0, "{message}");
    }
}

/// Serializes CPU-intensive tasks, which would otherwise starve the cases that are measuring a rate.
pub fn run_exclusively<T>(task: impl FnOnce() -> T) -> T {
    static LOCK: Mutex<()> = Mutex::new(());
    let _guard = LOCK.lock();
    task()
}

/// Starts `job` with the level's record count and timeout.
pub fn start_driver<R: DeserializeOwned>(job: ClientJob<R>, level: ThrottleLevel) -> RunningClient<R> {
    run_exclusively(|| {
        let mut driver = job.max_records(level.record_count()).duration_seconds(level.timeout_seconds()).spawn_client();
        driver.wait_for_start();
        driver
    })
}

/// Writes one batch with Produce v9, which every tested Kafka version supports.
pub fn write_batch(client: &mut RawClient, topic: &Topic, partition: i32, sequences: Range<u64>) {
    let request =
        raw::build_produce_request(topic, partition, raw::build_batch(RECORD_TAG, sequences, RECORD_BYTES as usize));
    assert_eq!(client.call_api(&request, 9).body.responses[0].partition_responses[0].error_code, 0);
}
