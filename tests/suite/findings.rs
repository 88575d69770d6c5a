//! `weir top` names a real client that misbehaves, and its proposed command contains that client.

mod defaults;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;
use weir_tests::{
    Client, Cluster, DEFAULT_TIMEOUT, RawClient, Weir, create_temp_dir, generate_unique_name, now_ms, wait_for,
    wait_until,
};

use crate::build_produce;

fn get_findings(weir: &Weir) -> Vec<Value> {
    serde_json::from_value(weir.get_status(&[])["findings"].take()).expect("the status has no findings")
}

fn wait_for_finding(weir: &Weir, is_contained: bool) -> Value {
    wait_for(&format!("a finding with is_contained={is_contained}"), DEFAULT_TIMEOUT, || {
        thread::sleep(Duration::from_millis(200));
        get_findings(weir).into_iter().find(|finding| finding["contained_by"].is_string() == is_contained)
    })
}

/// Runs the command that `weir top` prints, with the arguments that a shell makes of it.
fn run_proposed_command(weir: &Weir) {
    let text = weir.run_cli(&["top"]).unwrap();
    eprintln!("{text}");
    let command = text.lines().find_map(|line| line.strip_prefix("  Contain it: ")).expect("top proposes no command");
    let script = format!("weir() {{ printf '%s\\n' \"$@\"; }}; {command}");
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    weir.run_cli(&Vec::from_iter(str::from_utf8(&output.stdout).unwrap().lines())).unwrap();
}

#[test]
fn metadata_storm_is_named_contained_and_cleared() {
    const CLIENT_ID: &str = "-it's $(echo a) \"storm\"\u{1b}[2J\u{202e}";
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, ""), cluster.create_topic(&[1]));
    let job = Client::Librdkafka.build_misuse_job(weir.bootstrap(), &topic, "metadata-storm", "t");
    // Each thread waits for its responses, so one alone is too slow for a storm on a starved machine.
    let mut storm = job.client_id(CLIENT_ID).thread_count(8).rate(300).spawn_client();

    let finding = wait_for_finding(&weir, false);
    assert_eq!((&finding["kind"], &finding["address"]), (&"metadata_storm".into(), &"127.0.0.1".into()));
    assert!(finding["library"].as_str().unwrap().starts_with("confluent-kafka-python"), "{finding}");
    assert!(finding["remedy"].as_str().unwrap().contains("topic.metadata.refresh.interval.ms"), "{finding}");
    assert!(!weir.run_cli(&["top"]).unwrap().contains(['\u{1b}', '\u{202e}']));
    assert_eq!(
        weir.scrape_metrics().sum_samples("weir_findings", &[("kind", "metadata_storm"), ("state", "uncontained")]),
        1.0
    );

    run_proposed_command(&weir);
    assert!(wait_for_finding(&weir, true)["contained_by"].as_str().unwrap().starts_with("metadata_request_rate"));
    storm.stop_client();
    wait_until("the finding to end", || weir.scrape_metrics().sum_samples("weir_findings", &[]) == 0.0);
}

#[test]
fn alert_rules_pass_their_unit_tests() {
    let test_file = weir_tests::toolchain::get_source_path("../deploy/alerts/weir.test.yml");
    Weir::capture_output(Command::new("promtool").args(["test", "rules"]).arg(test_file)).unwrap();
}

/// One broker that writes its request counts to a file. The long tests run one at a time, so the counts are one test's.
static METERED_CLUSTER: LazyLock<(Cluster, PathBuf, TempDir)> = LazyLock::new(|| {
    let dir = create_temp_dir();
    let file = dir.path().join("metrics");
    (Cluster::start_with_settings(&[1], &format!("weir.metrics.file={}", file.display())), file, dir)
});

/// Returns the requests per second of `api` that the broker counts in the next `seconds`.
fn measure_broker_rate(api: &str, seconds: u64) -> f64 {
    let read_count = || {
        let (text, prefix) = (fs::read_to_string(&METERED_CLUSTER.1).unwrap(), format!("Requests:{api}:"));
        let counts = text.lines().filter_map(|line| line.strip_prefix(&prefix)?.split_once(' ')?.1.parse::<f64>().ok());
        (counts.sum::<f64>(), Instant::now())
    };
    let (start_count, start) = read_count();
    thread::sleep(Duration::from_secs(seconds));
    let (end_count, end) = read_count();
    (end_count - start_count) / (end - start).as_secs_f64()
}

/// Runs `behavior` under its library's default client.id. After the proposed command, the broker must receive at most
/// `max_rate` requests of `api` per second.
fn assert_named_and_contained(client: Client, behavior: &str, expected_kind: &str, api: &str, max_rate: f64) {
    let (cluster, group) = (&METERED_CLUSTER.0, generate_unique_name("group"));
    let (weir, topic) = (Weir::start(cluster, ""), cluster.create_topic(&[1, 1]));
    let mut job = client.build_misuse_job(weir.bootstrap(), &topic, behavior, "t");
    if ["commit_per_record", "rebalance_loop"].contains(&expected_kind) {
        let mut producer = RawClient::connect(cluster.address(1));
        (0..20).for_each(|_| {
            assert_eq!(producer.produce_and_get_error_code(&build_produce(&topic, "p", 0..1000, 100)), 0)
        });
        job = job.with_property("group.id", &group);
    }
    let is_rebalance_loop = expected_kind == "rebalance_loop";
    let _healthy_member = is_rebalance_loop.then(|| {
        let mut member = client.build_consume_job(weir.bootstrap(), &topic, "healthy").group(&group).spawn_client();
        member.wait_for_records(1);
        member
    });
    // A JVM on a busy machine takes seconds to send its first request.
    let count_handshakes = || weir.scrape_metrics().sum_samples("weir_requests_total", &[("api", "ApiVersions")]);
    let (earlier_handshakes, _culprit) = (count_handshakes(), job.spawn_client());
    wait_until("the client to connect", || count_handshakes() > earlier_handshakes);
    let start_ms = now_ms();
    let finding = wait_for_finding(&weir, false);
    let detection_seconds = (now_ms() - start_ms) as f64 / 1000.0;
    assert_eq!(finding["kind"], expected_kind, "{finding}");

    let measured_seconds = if is_rebalance_loop { 15 } else { 4 };
    let rate_before = measure_broker_rate(api, measured_seconds.min(9));
    run_proposed_command(&weir);
    wait_for_finding(&weir, true);
    let rate_after = measure_broker_rate(api, measured_seconds);
    eprintln!("{}", weir.run_cli(&["top"]).unwrap());
    eprintln!(
        "| {behavior} | {} | {detection_seconds:.1} s | {api} | {rate_before:.1} | {rate_after:.1} |",
        client.name()
    );
    let findings = get_findings(&weir);
    assert!(findings.len() == 1 && findings[0]["client_id"] == finding["client_id"], "{findings:?}");
    assert!(finding["client_id"] != "healthy" && findings[0]["contained_by"].is_string(), "{findings:?}");
    assert!(rate_after <= max_rate && rate_after < rate_before, "{rate_before}/s before, {rate_after}/s after");
    // A member that stays in its group is blamed only after the rejoins that a start-up may need.
    assert!(detection_seconds <= 10.0 || behavior == "rejoin-loop", "named after {detection_seconds} s");
}

macro_rules! containment_tests {
    ($($name:ident: $client:ident, $behavior:literal, $kind:literal, $api:literal, $max_rate:literal;)*) => {$(
        #[test]
        #[ignore = "runs a client that saturates a core for 20 s"]
        fn $name() {
            assert_named_and_contained(Client::$client, $behavior, $kind, $api, $max_rate);
        }
    )*};
}

containment_tests! {
    java_producer_per_message: Java, "producer-per-message", "producer_per_message", "InitProducerId", 1.0;
    java_tiny_batches: Java, "tiny-batches", "tiny_batches", "Produce", 70.0;
    java_commit_per_record: Java, "commit-per-record", "commit_per_record", "OffsetCommit", 14.0;
    java_async_commit_per_record: Java, "async-commit-per-record", "commit_per_record", "OffsetCommit", 14.0;
    java_metadata_storm: Java, "metadata-storm", "metadata_storm", "Metadata", 7.0;
    java_hot_fetch_loop: Java, "hot-fetch-loop", "hot_fetch_loop", "Fetch", 14.0;
    java_reconnect_loop: Java, "reconnect-loop", "reconnect_loop", "ApiVersions", 3.0;
    java_rebalance_loop: Java, "rebalance-loop", "rebalance_loop", "SyncGroup", 0.5;
    java_rejoin_loop: Java, "rejoin-loop", "rebalance_loop", "SyncGroup", 0.5;
    librdkafka_producer_per_message: Librdkafka, "producer-per-message", "producer_per_message", "Produce", 2.0;
    librdkafka_tiny_batches: Librdkafka, "tiny-batches", "tiny_batches", "Produce", 70.0;
    librdkafka_commit_per_record: Librdkafka, "commit-per-record", "commit_per_record", "OffsetCommit", 14.0;
    librdkafka_metadata_storm: Librdkafka, "metadata-storm", "metadata_storm", "Metadata", 7.0;
    librdkafka_hot_fetch_loop: Librdkafka, "hot-fetch-loop", "hot_fetch_loop", "Fetch", 14.0;
    librdkafka_reconnect_loop: Librdkafka, "reconnect-loop", "reconnect_loop", "ApiVersions", 3.0;
    librdkafka_rebalance_loop: Librdkafka, "rebalance-loop", "rebalance_loop", "SyncGroup", 0.5;
}
