//! Compares the quiet client's latency beside one greedy workload under each protection.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::{QuietClient, Topic};

use super::proxies::{GREEDY_CLIENT_ID, Proxies};
use super::testbed::{RateMeter, Testbed};
use super::workload::{FLEET_SIZE, Workload};
use super::{Protection, SETTLING_TIME, format_target};
use crate::table::{self, format_number};

const MIN_THROUGHPUT_RATIO: f64 = 0.85;
/// The broker needs several seconds to read the acks=0 writes that were forwarded before a limit started.
const SOCKET_DRAIN_TIME: Duration = Duration::from_secs(20);

struct Comparison<'a> {
    testbed: &'a Testbed,
    workload: Workload,
    topic: Topic,
}

struct Cell {
    name: String,
    /// The median and the p99 of each quiet client, in milliseconds.
    latencies: Vec<[f64; 2]>,
    requests_per_second: f64,
    bytes_per_second: f64,
    /// The fraction of their core that the brokers used.
    broker_utilization: f64,
}

pub fn run_case(testbed: &Testbed, workload: Workload, protections: &[Protection]) -> Result<()> {
    let comparison = Comparison { testbed, workload, topic: workload.prepare_topic(testbed) };
    let is_selected = |protection| protections.contains(&protection);
    let before = comparison.measure_cell("none, before", "off", "");
    // Both Kafka's and weir's quotas apply to each broker.
    let capacity = before.bytes_per_second / f64::from(comparison.topic.partitions);
    let mut cells = Vec::new();
    cells.extend(is_selected(Protection::Enforce).then(|| comparison.measure_cell("enforce", "enforce", "")));
    cells.extend(is_selected(Protection::Shadow).then(|| comparison.measure_cell("shadow", "shadow", "")));
    let after = comparison.measure_cell("none, after", "off", "");
    if is_selected(Protection::Static) {
        let candidates = [70, 85].map(|percent| comparison.measure_static_quota(capacity, percent));
        cells.extend(
            candidates.into_iter().min_by(|left, right| left.latencies[0][1].total_cmp(&right.latencies[0][1])),
        );
    }
    if is_selected(Protection::Kafka) {
        let set_quota =
            |rate| testbed.set_kafka_quota(&[("client-id", GREEDY_CLIENT_ID)], comparison.get_quota_key(), rate);
        set_quota(Some(capacity * 0.7))?;
        cells.push(comparison.measure_cell("Kafka's quota at 70%", "off", ""));
        set_quota(None)?;
    }
    comparison.print_tables([before, after], &cells);
    Ok(())
}

impl Comparison<'_> {
    fn measure_cell(&self, name: &str, mode: &str, quotas: &str) -> Cell {
        let Self { testbed, workload, topic } = self;
        let quiet_proxies: &[usize] = if *workload == Workload::Fleet { &[0, FLEET_SIZE] } else { &[0] };
        let proxy_count = quiet_proxies[quiet_proxies.len() - 1] + 1;
        let proxies = Proxies::start(testbed, testbed.cluster.bootstrap(), proxy_count, mode, quotas);
        let acks = if *workload == Workload::Replicated { -1 } else { 1 };
        let start_quiet_client = |index: &usize| {
            QuietClient::start(
                || proxies.connect_client(*index, 1, &format!("quiet-{index}")),
                &testbed.quiet_topic,
                acks,
            )
        };
        let mut quiet_clients: Vec<_> = quiet_proxies.iter().map(start_quiet_client).collect();
        let mut load = workload.start_load(testbed, &proxies, topic);
        thread::sleep(if *workload == Workload::Unacknowledged { SOCKET_DRAIN_TIME } else { SETTLING_TIME });

        let direction = if *workload == Workload::Fetch { "fetch" } else { "produce" };
        let mut bytes = RateMeter::start(|| proxies.sum_greedy_bytes(direction));
        let mut cpu_micros = RateMeter::start(|| testbed.cluster.get_cpu_time().as_micros() as u64);
        let mut requests = RateMeter::start(|| load.count_completed());
        let start = Instant::now();
        thread::sleep(testbed.cell_duration);
        let period = start..Instant::now();
        let (requests_per_second, broker_utilization) = (requests.read_rate(), cpu_micros.read_rate() / 1e6);
        let bytes_per_second = bytes.read_rate();

        // The load continues until the last measured write has completed.
        quiet_clients.iter_mut().for_each(QuietClient::stop_requests);
        drop((load, proxies));
        testbed.wait_until_drained();
        let latencies = quiet_clients.iter().map(|client| client.get_latencies(period.clone()));
        let latencies = latencies.map(|latencies| [latencies.median_ms(), latencies.p99_ms()]).collect();
        Cell { name: name.to_owned(), latencies, requests_per_second, bytes_per_second, broker_utilization }
    }

    fn measure_static_quota(&self, capacity: f64, percent: u8) -> Cell {
        let (key, rate) = (self.get_quota_key(), capacity * f64::from(percent) / 100.0);
        let quotas = format!("window = '20ms'\n[[quota]]\nclient_id = '{GREEDY_CLIENT_ID}'\n{key} = {rate:.0}");
        self.measure_cell(&format!("weir's quota at {percent}%"), "off", &quotas)
    }

    fn get_quota_key(&self) -> &'static str {
        if self.workload == Workload::Fetch { "consumer_byte_rate" } else { "producer_byte_rate" }
    }

    /// Returns the minimum factors by which enforce mode must lower the median and the p99, and the minimum
    /// throughput ratio.
    fn get_targets(&self) -> [Option<f64>; 3] {
        match self.workload {
            Workload::Small | Workload::Tiny => [Some(15.0), Some(8.0), Some(MIN_THROUGHPUT_RATIO)],
            Workload::Large => [None, Some(3.0), Some(MIN_THROUGHPUT_RATIO)],
            // Half of the gain with small writes.
            _ => [Some(7.5), Some(4.0), None],
        }
    }

    /// Prints one table for each quiet client. Ratios are relative to the mean of the `unprotected` cells.
    fn print_tables(&self, unprotected: [Cell; 2], protected: &[Cell]) {
        let compute_baseline = |get_value: &dyn Fn(&Cell) -> f64| unprotected.iter().map(get_value).sum::<f64>() / 2.0;
        for index in 0..unprotected[0].latencies.len() {
            let suffix = if index == 0 { "" } else { "; the quiet client on a ninth proxy" };
            println!("\n**{}{suffix}**", self.workload.get_description());
            table::print_header([
                "Protection",
                "Quiet median, ms",
                "Quiet p99, ms",
                "Greedy requests/s",
                "Broker CPU",
                "Median, times lower",
                "p99, times lower",
                "Throughput ratio",
            ]);
            for cell in unprotected.iter().chain(protected) {
                let [median, p99] = cell.latencies[index];
                let ratios = [
                    compute_baseline(&|cell| cell.latencies[index][0]) / median,
                    compute_baseline(&|cell| cell.latencies[index][1]) / p99,
                    cell.requests_per_second / compute_baseline(&|cell| cell.requests_per_second),
                ];
                let targets = if cell.name == "enforce" { self.get_targets() } else { [None; 3] };
                let ratios = ratios.into_iter().zip(targets).map(|(ratio, target)| match target {
                    Some(target) => format_target(format_number(ratio), &format!("≥ {target}"), ratio >= target),
                    None => format_number(ratio),
                });
                let values = [median, p99, cell.requests_per_second].map(format_number);
                let utilization = format!("{:.0}%", cell.broker_utilization * 100.0);
                table::print_row(&cell.name, values.into_iter().chain([utilization]).chain(ratios));
            }
        }
    }
}
