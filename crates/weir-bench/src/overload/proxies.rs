//! The proxies of one cell.

use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use weir_tests::{RawClient, Valkey, Weir};

use super::testbed::Testbed;

pub const GREEDY_CLIENT_ID: &str = "greedy";

const STATE_METRIC: &str = "weir_overload_state";
const STATE_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// One proxy, or a fleet with its store.
pub struct Proxies {
    pub members: Vec<Weir>,
    prints_logs: bool,
    _store: Option<Valkey>,
}

impl Proxies {
    /// `mode` is the value of `overload.mode`. `quotas` is appended to each config file.
    pub fn start(testbed: &Testbed, upstream: SocketAddr, count: usize, mode: &str, quotas: &str) -> Self {
        let store = (count > 1).then(|| Valkey::start(""));
        let fleet = store.as_ref().map(Valkey::to_fleet_config).unwrap_or_default();
        let config = format!("{fleet}overload.mode = '{mode}'\n{quotas}");
        let members = (0..count).map(|_| Weir::builder(&[upstream]).config(&config).start()).collect();
        Self { members, prints_logs: testbed.prints_logs, _store: store }
    }

    /// Connects to `broker_id` through the proxy with `proxy_index`.
    pub fn connect_client(&self, proxy_index: usize, broker_id: i32, client_id: &str) -> RawClient {
        RawClient::connect_and_negotiate(self.members[proxy_index].broker_address(broker_id), client_id)
    }

    /// Returns the bytes that the greedy client has transferred in `direction`, as quotas count them.
    pub fn sum_greedy_bytes(&self, direction: &str) -> u64 {
        self.members.iter().map(|weir| weir.scrape_metrics().sum_bytes(direction, GREEDY_CLIENT_ID)).sum()
    }

    /// Returns whether the first proxy reports an overloaded broker with `labels`, or `None` without the metric.
    pub fn read_overload_state(&self, labels: &[(&str, &str)]) -> Option<bool> {
        let metrics = self.members[0].scrape_metrics();
        (metrics.count_series(STATE_METRIC) > 0).then(|| metrics.sum_samples(STATE_METRIC, labels) > 0.0)
    }

    /// Polls [`Self::read_overload_state`] while `operation` runs.
    pub fn record_states<T>(
        &self,
        labels: &[(&str, &str)],
        operation: impl FnOnce() -> T,
    ) -> (T, Vec<(Instant, bool)>) {
        thread::scope(|scope| {
            let (stop_sender, stop_receiver) = mpsc::channel::<()>();
            let poller = scope.spawn(move || {
                let mut states = Vec::new();
                while stop_receiver.recv_timeout(STATE_POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    states.extend(self.read_overload_state(labels).map(|state| (Instant::now(), state)));
                }
                states
            });
            let result = operation();
            drop(stop_sender);
            (result, poller.join().expect("failed to poll /metrics"))
        })
    }
}

impl Drop for Proxies {
    fn drop(&mut self) {
        if self.prints_logs {
            self.members.iter().for_each(|weir| eprintln!("{}", weir.read_log()));
        }
    }
}
