//! Producer cases, checked against the records in the broker's log.

use std::collections::HashSet;
use std::thread;

use super::fixture::{self, BROKER_ID, Fixture, Measurement, PRODUCER_RATE, RECORD_TAG};
use super::level::{RECORD_BYTES, ThrottleLevel};
use super::result::CaseResult;
use crate::{Client, Cluster, ProducerReport, RawClient, Topic};

const OVERDRAFT_BYTES: u64 = 80 << 10;

struct ProducerRun {
    report: ProducerReport,
    measurement: Option<Measurement>,
    topic: Topic,
    /// Sequence numbers, in the log's order.
    logged: Vec<u64>,
    distinct: HashSet<u64>,
}

pub fn run_case(cluster: &Cluster, level: ThrottleLevel, client: Client) -> CaseResult {
    let mut fixture = Fixture::with_proxy(cluster, level);
    let needs_baseline = level.quota().is_some() && !client.is_idempotent();
    let (producer_run, broker_duplicates) = thread::scope(|scope| {
        let baseline =
            needs_baseline.then(|| scope.spawn(|| run_producer(&mut Fixture::without_proxy(cluster, level), client)));
        let producer_run = run_producer(&mut fixture, client);
        (
            producer_run,
            baseline
                .map(|baseline| baseline.join().expect("the run under the broker's quota panicked").count_duplicates()),
        )
    });

    let duplicates = producer_run.count_duplicates();
    let ProducerRun { report, measurement, topic, logged, distinct } = producer_run;
    let (acked, failed_records) = (report.acked, report.failed.len());
    let (version, errors) = (report.version, report.errors);
    let mut result =
        CaseResult { version, errors, duplicates, broker_duplicates, failed_records, ..CaseResult::default() };
    let largest_batch = cluster.open_log(&topic).read_batch_sizes().into_iter().max().unwrap_or(0);
    result.check_rate(&fixture, measurement, largest_batch.max(OVERDRAFT_BYTES));
    result.require_zero(acked.iter().filter(|sequence| !distinct.contains(sequence)).count() as u64, "lost");
    result.require_zero(level.record_count() - acked.len() - failed_records, "neither acknowledged nor failed");
    result.check_condition(failed_records == 0 || level.quota().is_some(), "failures with no quota");
    result.check_condition(duplicates <= broker_duplicates.unwrap_or(0), "too many duplicates");
    result.check_condition(!client.is_idempotent() || logged.is_sorted(), "reordered");
    result
}

fn run_producer(fixture: &mut Fixture, client: Client) -> ProducerRun {
    let (cluster, level) = (fixture.cluster, fixture.level);
    // With one partition, each request has one batch. The debt batch uses a separate topic so that it is not counted as
    // the client's.
    let (topic, debt_topic) = (cluster.create_topic(&[BROKER_ID]), cluster.create_topic(&[BROKER_ID]));
    fixture.add_quota("", PRODUCER_RATE, 1);
    let mut job = client
        .build_produce_job(fixture.bootstrap(), &topic, RECORD_TAG)
        .client_id(&fixture.client_id)
        .record_size(RECORD_BYTES as usize);
    if let Some(rate) = level.records_per_second() {
        job = job.rate(rate);
    }
    let mut producer = fixture::start_driver(job, level);

    let measurement = thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            fixture.measure_throughput(|| cluster.get_log_bytes(&topic) + cluster.get_log_bytes(&debt_topic))
        });
        if let Some(records) = level.debt_record_count() {
            producer.wait_for_records(1);
            fixture::write_batch(
                &mut RawClient::connect(fixture.address()).with_client_id(&fixture.client_id),
                &debt_topic,
                0,
                0..records,
            );
        }
        sampler.join().expect("the sampler thread panicked")
    });
    let report = producer.wait_for_report();
    fixture.wait_for_disconnect();
    let logged: Vec<_> = fixture::run_exclusively(|| cluster.open_log(&topic).read_records())
        .iter()
        .map(|record| record.sequence)
        .collect();
    ProducerRun { report, measurement, topic, distinct: logged.iter().copied().collect(), logged }
}

impl ProducerRun {
    fn count_duplicates(&self) -> u64 {
        (self.logged.len() - self.distinct.len()) as u64
    }
}
