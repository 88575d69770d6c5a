//! The request guards with real clients, measured by the broker's own request counts.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weir_tests::{Client, Cluster, RawClient, Weir, create_temp_dir, wait_until};

use super::format_rule;
use super::guards::Group;
use crate::build_produce;

/// A private broker, so that its request counts are one test's.
struct MeteredBroker {
    cluster: Cluster,
    dir: TempDir,
}

impl MeteredBroker {
    fn start() -> Self {
        let dir = create_temp_dir();
        let settings = format!("weir.metrics.file={}", dir.path().join("metrics").display());
        Self { cluster: Cluster::start_with_settings(&[1], &settings), dir }
    }

    /// Returns the requests per second to `api` during `run`.
    fn measure_rate(&self, api: &str, run: impl FnOnce()) -> f64 {
        let (path, prefix) = (self.dir.path().join("metrics"), format!("Requests:{api}:"));
        let read_count = || {
            let (time, text) = (fs::metadata(&path).unwrap().modified().unwrap(), fs::read_to_string(&path).unwrap());
            let counts =
                text.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once(' ')?.1.parse::<f64>().ok());
            (counts.sum::<f64>(), time)
        };
        let (start_count, start) = read_count();
        run();
        let (end_count, end) = read_count();
        (end_count - start_count) / end.duration_since(start).unwrap().as_secs_f64()
    }
}

#[track_caller]
fn assert_within_ten_percent(label: &str, rate: f64, limit: f64) {
    eprintln!("{label}: {rate:.2}/s under a limit of {limit}");
    assert!((0.9..=1.1).contains(&(rate / limit)), "{label}: {rate:.2}/s under a limit of {limit}");
}

/// Each consumer commits every record of a topic that receives 1000 a second.
fn assert_commit_rate_holds(key: &str, limit: f64, seconds: u64, consumers: &[(Client, &[(&str, &str)])]) {
    let broker = MeteredBroker::start();
    let weir = Weir::start(&broker.cluster, &format_rule("client_id = '<default>'", &format!("{key} = {limit}")));
    for (index, (client, properties)) in consumers.iter().enumerate() {
        let (topic, label) = (broker.cluster.create_topic(&[1]), format!("{key}, {client:?} {properties:?}"));
        let mut group = Group::create_group(&broker.cluster, &topic);
        let job = client
            .build_consume_job(weir.bootstrap(), &topic, &format!("app-{index}"))
            .group(&group.id)
            .commit_each_record();
        let mut consumer =
            properties.iter().fold(job, |job, (name, value)| job.with_property(name, value)).spawn_client();
        let (mut producer, mut sequence) = (RawClient::connect(broker.cluster.address(1)), 0);
        let mut produce_for = |seconds| {
            let start = Instant::now();
            for tick in 1..=seconds * 20 {
                assert_eq!(
                    producer.produce_and_get_error_code(&build_produce(&topic, "p", sequence..sequence + 50, 20)),
                    0
                );
                sequence += 50;
                sleep((start + Duration::from_millis(tick * 50)).saturating_duration_since(Instant::now()));
            }
        };
        produce_for(1);
        consumer.wait_for_records(1);
        produce_for(3);
        let rate = broker.measure_rate("OffsetCommit", || produce_for(seconds));
        sleep(Duration::from_secs(1));
        let report = consumer.stop_client();
        eprintln!("{label}: {} commits, errors {:?}", report.records, report.errors);
        assert_within_ten_percent(&label, rate, limit);
        assert_eq!((report.assigned, report.revoked, report.lost, report.duplicates), (1, 0, 0, 0), "{label}");
        assert_eq!(group.fetch_offset(&topic), Some(report.records as i64), "{label}");
        let is_expected = |name: &String| *client == Client::Java && name.contains("RetriableCommitFailed");
        assert!(report.errors.keys().all(is_expected), "{label}: {:?}", report.errors);
    }
}

const SHORT_SESSION: &[(&str, &str)] = &[("session.timeout.ms", "6000"), ("heartbeat.interval.ms", "2000")];
const NEW_PROTOCOL: &[(&str, &str)] = &[("group.protocol", "consumer")];

#[test]
#[ignore = "runs four clients for 20 s each"]
fn commit_rate_holds_for_java_and_librdkafka() {
    let consumers = Client::ALL.map(|client| [(client, SHORT_SESSION), (client, NEW_PROTOCOL)]);
    assert_commit_rate_holds("offset_commit_rate", 5.0, 12, consumers.as_flattened());
}

#[test]
#[ignore = "runs six clients for 20 s each"]
fn commit_rate_holds_for_other_libraries() {
    let others = Client::MATRIX.into_iter().filter(|client| !Client::ALL.contains(client));
    assert_commit_rate_holds("offset_commit_rate", 5.0, 12, &Vec::from_iter(others.map(|client| (client, &[][..]))));
}

#[test]
#[ignore = "runs eight clients beside a storm"]
fn clients_start_beside_a_metadata_storm() {
    let broker = MeteredBroker::start();
    let weir = Weir::start(&broker.cluster, &format_rule("client_id = 'app'", "metadata_request_rate = 5"));
    let topic = broker.cluster.create_topic(&[1]);
    let _storms = Client::ALL.map(|client| {
        let job = client.build_misuse_job(weir.bootstrap(), &topic, "metadata-storm", "storm").client_id("app");
        let mut storm = job.thread_count(4).duration_seconds(600).spawn_client();
        storm.wait_for_records(10);
        storm
    });
    assert_within_ten_percent("Metadata", broker.measure_rate("Metadata", || sleep(Duration::from_secs(15))), 5.0);
    for client in Client::MATRIX {
        let report = client
            .build_produce_job(weir.bootstrap(), &topic, client.name())
            .client_id("app")
            .max_records(100)
            .run_client();
        assert!(report.acked.len() == 100 && report.errors.is_empty(), "{client:?}: {report:?}");
    }
}

/// Runs a member that repeats `behavior` beside a healthy `client` that shares its budget. Returns the rate of
/// JoinGroup requests, the looper's iterations per second, and the healthy member's longest pause between records.
fn measure_rebalance_loop(
    broker: &MeteredBroker,
    client: Client,
    behavior: &str,
    properties: &[(&str, &str)],
) -> [f64; 3] {
    const SECONDS: u64 = 36;
    let weir = Weir::start(&broker.cluster, &format_rule("client_id = 'app'", "group_join_rate = 0.5"));
    let topic = broker.cluster.create_topic(&[1; 4]);
    let group = Group::create_group(&broker.cluster, &topic);
    let producer = Client::Librdkafka.build_produce_job(broker.cluster.bootstrap(), &topic, "p").partitions(0..4);
    let _producer = producer.record_size(20).rate(40).duration_seconds(600).spawn_client();
    let mut healthy = client.build_consume_job(weir.bootstrap(), &topic, "app").group(&group.id).duration_seconds(600);
    let mut looper = Client::Java.build_misuse_job(weir.bootstrap(), &topic, behavior, "l").client_id("app");
    for (name, value) in properties {
        (healthy, looper) = (healthy.with_property(name, value), looper.with_property(name, value));
    }
    let mut healthy = healthy.spawn_client();
    healthy.wait_for_records(1);
    let looper = looper.with_property("group.id", &**group.id).duration_seconds(600).spawn_client();
    wait_until("the loop to start", || looper.record_count() >= 2);
    let (first_event, first_iteration) = (healthy.progress().len(), looper.record_count());
    let join_rate = broker.measure_rate("JoinGroup", || sleep(Duration::from_secs(SECONDS)));
    let loop_rate = (looper.record_count() - first_iteration) as f64 / SECONDS as f64;
    let mut times = Vec::from_iter(healthy.progress()[first_event - 1..].iter().map(|event| event.at_ms));
    times.push(weir_tests::now_ms());
    let max_pause = times.array_windows().map(|[earlier, later]| later.saturating_sub(*earlier)).max().unwrap();
    let report = healthy.stop_client();
    let results = [join_rate, loop_rate, max_pause as f64 / 1000.0];
    eprintln!("{client:?}, {behavior}: {results:.2?}, {} assignments, errors {:?}", report.assigned, report.errors);
    assert!(report.lost == 0 && report.gaps == 0, "{report:?}");
    results
}

#[test]
#[ignore = "measures three loops for 36 s each"]
fn rebalance_loop_is_contained_without_holding_a_healthy_member() {
    let broker = MeteredBroker::start();
    let properties = [("heartbeat.interval.ms", "200"), ("session.timeout.ms", "6000")];
    for (client, behavior) in [(Client::Librdkafka, "rebalance-loop"), (Client::Java, "rejoin-loop")] {
        let [join_rate, _, max_pause] = measure_rebalance_loop(&broker, client, behavior, &properties);
        // One rebalance more or less in the measurement is up to four joins.
        assert!((0.35..=0.65).contains(&join_rate) && max_pause < 3.0, "{join_rate}/s, paused for {max_pause} s");
    }
    let [_, loop_rate, _] = measure_rebalance_loop(&broker, Client::Java, "rebalance-loop", NEW_PROTOCOL);
    assert_within_ten_percent("joins by heartbeat", loop_rate, 0.5);
}
