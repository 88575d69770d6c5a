//! Consumer cases, checked against the records that the application received.

use super::fixture::{
    self, BROKER_ID, CONSUMER_RATE, Fixture, PRODUCER_RATE, RECORD_TAG, run_exclusively, start_driver,
};
use super::level::{RECORD_BYTES, ThrottleLevel};
use super::result::CaseResult;
use crate::{Client, Cluster, ConsumeJob, ConsumerReport, RawClient, SequenceSet, Topic};

/// The number of records that fit in a Java producer's default batch.
const RECORDS_PER_BATCH: u64 = 3;
const PARTITION_COUNT: usize = 2;

pub fn run_group_consumer(cluster: &Cluster, level: ThrottleLevel, client: Client) -> CaseResult {
    run_consumer(cluster, level, client, 1, |job, client_id| job.group(client_id))
}

pub fn run_share_consumer(cluster: &Cluster, level: ThrottleLevel) -> CaseResult {
    run_consumer(cluster, level, Client::Java, 0, |job, _| job.share_group(&cluster.create_share_group()))
}

/// The consumer has twice the producer's quota, so both are throttled and transactions wait for their writes.
pub fn run_streams(cluster: &Cluster, level: ThrottleLevel) -> CaseResult {
    let (input, output) = (run_exclusively(|| create_filled_topic(cluster, level)), cluster.create_topic(&[BROKER_ID]));
    let mut fixture = Fixture::with_proxy(cluster, level);
    fixture.add_quota("-StreamThread-1-consumer", CONSUMER_RATE, 2);
    fixture.add_quota("-StreamThread-1-producer", PRODUCER_RATE, 1);
    let mut streams =
        start_driver(Client::build_streams_job(fixture.bootstrap(), &input, &output, &fixture.client_id), level);
    let measurement = fixture.measure_throughput(|| cluster.get_log_bytes(&output));
    let mut result = check_report(streams.wait_for_report(), level, 1);
    result.check_rate(&fixture, measurement, RECORDS_PER_BATCH * RECORD_BYTES);

    let checker = Client::Librdkafka.build_consume_job(cluster.bootstrap(), &output, "checker");
    let committed = start_driver(checker.with_property("isolation.level", "read_committed"), level).wait_for_report();
    result
        .check_condition(has_all_records(&committed, level) && committed.duplicates == 0, "not committed exactly once");
    result
}

fn run_consumer(
    cluster: &Cluster,
    level: ThrottleLevel,
    client: Client,
    assignments: u64,
    join_group: impl Fn(ConsumeJob, &str) -> ConsumeJob,
) -> CaseResult {
    let topic = run_exclusively(|| create_filled_topic(cluster, level));
    let mut fixture = Fixture::with_proxy(cluster, level);
    fixture.add_quota("", CONSUMER_RATE, 1);
    let mut consumer = start_driver(
        join_group(client.build_consume_job(fixture.bootstrap(), &topic, &fixture.client_id), &fixture.client_id),
        level,
    );
    let measurement = fixture.measure_throughput(|| consumer.byte_count());
    let mut result = check_report(consumer.wait_for_report(), level, assignments);
    // One batch for each connection; kafka-go opens a connection for each partition.
    result.check_rate(&fixture, measurement, PARTITION_COUNT as u64 * RECORDS_PER_BATCH * RECORD_BYTES);
    result
}

fn check_report(report: ConsumerReport, level: ThrottleLevel, assignments: u64) -> CaseResult {
    let mut result = CaseResult::default();
    result.check_condition(has_all_records(&report, level), "records missing");
    result.require_zero(report.duplicates, "delivered twice");
    result.require_zero(report.reordered, "reordered");
    let rebalance_counts = (report.assigned, report.revoked, report.lost);
    result.check_condition(rebalance_counts == (assignments, 0, 0), format!("rebalanced {rebalance_counts:?}"));
    result.require_zero(report.errors.values().sum(), "errors");
    CaseResult { version: report.version, errors: report.errors, ..result }
}

fn has_all_records(report: &ConsumerReport, level: ThrottleLevel) -> bool {
    report.sequences.get(RECORD_TAG) == Some(&SequenceSet::from(0..level.record_count()))
}

/// Writes batches to the partitions round-robin. If `level` has a debt, the first batch causes it.
fn create_filled_topic(cluster: &Cluster, level: ThrottleLevel) -> Topic {
    let topic = cluster.create_topic(&[BROKER_ID; PARTITION_COUNT]);
    let mut client = RawClient::connect(cluster.address(BROKER_ID));
    let first = level.debt_record_count().unwrap_or(RECORDS_PER_BATCH);
    let rest = (first..level.record_count()).step_by(RECORDS_PER_BATCH as usize);
    let rest = rest.map(|start| start..level.record_count().min(start + RECORDS_PER_BATCH));
    for (sequences, partition) in std::iter::once(0..first).chain(rest).zip((0..topic.partitions).cycle()) {
        fixture::write_batch(&mut client, &topic, partition, sequences);
    }
    topic
}
