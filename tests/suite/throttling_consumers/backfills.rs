//! A backfill gets the part of a budget that a live consumer leaves, and does not delay that consumer's records.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use weir_tests::greedy::create_filled_topic;
use weir_tests::{
    Client, Cluster, ConsumerReport, DEFAULT_TIMEOUT, RawClient, RunningClient, Topic, Weir, generate_unique_name,
    now_ms,
};

use crate::{build_produce, format_user_quota};

const RECORD_BYTES: u64 = 1000;
const WRITES_PER_SECOND: u64 = 20;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    client: Client,
    limit: Limit,
    rate: u64,
    live_percent: u64,
    backfill_client_id: &'static str,
    backfill_count: u32,
    batch_kilobytes: u64,
    /// Whether the live records are appended to the backfill's topic.
    is_same_topic: bool,
    seconds: u64,
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    User,
    Tenant,
}

#[derive(Debug)]
struct Measurement {
    /// The median, the 99th percentile and the maximum.
    ages_ms: [u64; 3],
    /// The same for a consumer without the proxy, which shows the effect of the machine's load.
    direct_ages_ms: [u64; 3],
    /// The backfill's rate as a fraction of the rate that the live records leave.
    remainder_ratio: f64,
}

impl Measurement {
    fn get_added_age_ms(&self, percentile_index: usize) -> u64 {
        self.ages_ms[percentile_index].saturating_sub(self.direct_ages_ms[percentile_index])
    }
}

const BASE_SCENARIO: Scenario = Scenario {
    client: Client::Librdkafka,
    limit: Limit::User,
    rate: 1_000_000,
    live_percent: 20,
    backfill_client_id: "backfill",
    backfill_count: 1,
    batch_kilobytes: 1000,
    is_same_topic: false,
    seconds: 15,
};

/// Appends records to `topic` at `rate` until `is_stopped`. Returns the Unix time at which each was acknowledged.
fn write_live_records(topic: &Topic, rate: u64, is_stopped: &AtomicBool) -> Vec<u64> {
    let (mut client, start) = (RawClient::connect(Cluster::shared().address(1)), Instant::now());
    let (batch_records, mut written_ms) = (rate / RECORD_BYTES / WRITES_PER_SECOND, Vec::new());
    while !is_stopped.load(Ordering::Relaxed) && start.elapsed() < 2 * DEFAULT_TIMEOUT {
        let first = written_ms.len() as u64;
        let request = build_produce(topic, "live", first..first + batch_records, RECORD_BYTES as usize);
        assert_eq!(client.produce_and_get_error_code(&request), 0);
        written_ms.extend((0..batch_records).map(|_| now_ms()));
        let next_write = Duration::from_millis(written_ms.len() as u64 * RECORD_BYTES * 1000 / rate);
        sleep(next_write.saturating_sub(start.elapsed()));
    }
    written_ms
}

fn assert_delivered_intact(report: &ConsumerReport) {
    assert!(report.errors.is_empty() && report.duplicates + report.gaps + report.reordered == 0, "{report:?}");
}

/// Stops `consumer`, and returns the percentiles of the delivery age of the records written within `interval_ms`.
fn compute_ages(
    consumer: &mut RunningClient<ConsumerReport>,
    written_ms: &[u64],
    interval_ms: &Range<u64>,
) -> [u64; 3] {
    let report = consumer.stop_client();
    assert_delivered_intact(&report);
    // A progress event has the delivery time of its first record. Undelivered records count as delivered at the end.
    let delivered_ms = consumer.progress().into_iter().flat_map(|event| (0..event.records).map(move |_| event.at_ms));
    let first_sequence = report.sequences["live"].iter().next().unwrap() as usize;
    let records = written_ms[first_sequence..].iter().zip(delivered_ms.chain(std::iter::repeat(interval_ms.end)));
    let records = records.filter(|(written_ms, _)| interval_ms.contains(written_ms));
    let mut ages_ms =
        Vec::from_iter(records.map(|(written_ms, delivered_ms)| delivered_ms.saturating_sub(*written_ms)));
    ages_ms.sort_unstable();
    [50, 99, 100].map(|percentile| ages_ms[(ages_ms.len() - 1) * percentile / 100])
}

fn measure_scenario(scenario: Scenario) -> Measurement {
    let Scenario { client, rate, seconds, .. } = scenario;
    let (cluster, live_rate) = (Cluster::shared(), rate * scenario.live_percent / 100);
    let backlog = create_filled_topic(cluster, &[1], rate * (2 * seconds + 10), &[scenario.batch_kilobytes]);
    let live_topic = if scenario.is_same_topic { backlog.clone() } else { cluster.create_topic(&[1]) };
    let config = match scenario.limit {
        Limit::User => format_user_quota("ANONYMOUS", rate),
        Limit::Tenant => {
            format!("[capacity]\nconsumer_byte_rate = {rate}\n[[tenant]]\nname = 'team'\nusers = ['ANONYMOUS']\n")
        }
    };
    let (weir, is_stopped) = (Weir::start(cluster, &config), AtomicBool::new(false));
    let [mut live, mut direct] = [weir.bootstrap().to_string(), cluster.bootstrap().to_string()].map(|bootstrap| {
        let job = client.build_consume_job(bootstrap, &live_topic, "live").group(&generate_unique_name("live"));
        job.with_property("auto.offset.reset", "latest").spawn_client()
    });
    let backfill_job = client.build_consume_job(weir.bootstrap(), &backlog, scenario.backfill_client_id);

    let (written_ms, mut backfill, interval_ms) = thread::scope(|scope| {
        let writer = scope.spawn(|| write_live_records(&live_topic, live_rate, &is_stopped));
        live.wait_for_records(live_rate / RECORD_BYTES);
        direct.wait_for_records(1);
        let mut backfill = backfill_job.consumer_count(scenario.backfill_count).spawn_client();
        // By then the initial burst is spent.
        backfill.wait_for_records(rate / RECORD_BYTES);
        let start_ms = now_ms();
        sleep(Duration::from_secs(seconds));
        is_stopped.store(true, Ordering::Relaxed);
        (writer.join().unwrap(), backfill, start_ms..now_ms())
    });
    let backfill_events = backfill.progress().into_iter().filter(|event| interval_ms.contains(&event.at_ms));
    let backfill_bytes: u64 = backfill_events.map(|event| event.bytes).sum();
    assert_delivered_intact(&backfill.stop_client());
    let measurement = Measurement {
        ages_ms: compute_ages(&mut live, &written_ms, &interval_ms),
        direct_ages_ms: compute_ages(&mut direct, &written_ms, &interval_ms),
        remainder_ratio: backfill_bytes as f64 / ((rate - live_rate) * seconds) as f64,
    };
    eprintln!("{scenario:?}: {measurement:.2?}");
    measurement
}

/// Each batch of the backfill takes the whole rate 2 s to repay, so a live record that waited for it would have a median
/// age of 1 s.
#[test]
fn live_consumer_does_not_wait_for_backfill_with_same_client_id() {
    let scenario =
        Scenario { rate: 250_000, batch_kilobytes: 500, backfill_client_id: "live", seconds: 9, ..BASE_SCENARIO };
    let measurement = measure_scenario(scenario);
    assert!(
        measurement.get_added_age_ms(0) < 300 && (0.5..1.4).contains(&measurement.remainder_ratio),
        "{measurement:?}"
    );
}

fn assert_live_records_are_fresh(scenarios: &[Scenario]) {
    let scenarios =
        Client::ALL.into_iter().flat_map(|client| scenarios.iter().map(move |base| Scenario { client, ..*base }));
    for measurement in Vec::from_iter(scenarios.map(measure_scenario)) {
        assert!(measurement.get_added_age_ms(1) < 300, "{measurement:?}");
        assert!((0.7..1.3).contains(&measurement.remainder_ratio), "{measurement:?}");
    }
}

#[test]
#[ignore = "runs eight scenarios in turn"]
fn backfills_of_large_batches_yield() {
    assert_live_records_are_fresh(&[
        BASE_SCENARIO,
        Scenario { rate: 200_000, seconds: 25, ..BASE_SCENARIO },
        Scenario { backfill_client_id: "live", is_same_topic: true, ..BASE_SCENARIO },
        Scenario { backfill_count: 8, limit: Limit::Tenant, ..BASE_SCENARIO },
    ]);
}

#[test]
#[ignore = "runs four scenarios in turn"]
fn backfills_of_small_batches_yield() {
    let base = Scenario { batch_kilobytes: 16, ..BASE_SCENARIO };
    assert_live_records_are_fresh(&[
        Scenario { limit: Limit::Tenant, live_percent: 70, ..base },
        Scenario { backfill_client_id: "live", backfill_count: 8, ..base },
    ]);
}
