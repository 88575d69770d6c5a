//! Overload control on a real broker that is saturated. These tests need both cores, so each runs alone.
//!
//! `cargo xtask bench overload` measures the gains, and the cases in which overload control must not act.

use std::time::{Duration, Instant};

use weir_tests::{
    Client, DEFAULT_TIMEOUT, LoadConnection, LogStorage, MultiplexedLoad, Pacing, PinnedCluster, QuietClient,
    RawClient, Topic, Weir, generate_unique_name, raw, wait_until,
};

use crate::{build_produce, receive_produce_error};

const GREEDY_CLIENT_ID: &str = "greedy";
const GREEDY_CONNECTION_COUNT: usize = 300;
/// About 3 s of greedy writes, in which overload control engages.
const SETTLING_RESPONSE_COUNT: u64 = 6000;
const MEASURED_TIME: Duration = Duration::from_secs(3);
const PIPELINE_DEPTH: u64 = 5;

#[derive(Debug)]
struct Measurement {
    quiet_median_ms: f64,
    quiet_throttled_count: usize,
    greedy_throttled_count: u64,
}

#[test]
fn enforce_mode_lowers_quiet_latency_and_preserves_records() {
    let cluster = PinnedCluster::start(&[1], LogStorage::Disk);
    let [shadow, enforce] = ["shadow", "enforce"].map(|mode| measure_mode(&cluster, mode));
    eprintln!("shadow: {shadow:?}\nenforce: {enforce:?}");

    assert!(enforce.quiet_median_ms * 3.0 < shadow.quiet_median_ms);
    assert_eq!((shadow.quiet_throttled_count, shadow.greedy_throttled_count), (0, 0));
    // A new client is not known to be light for its first 100 ms, which are 10 writes.
    assert!(enforce.quiet_throttled_count <= 20);
    assert!(enforce.greedy_throttled_count > 0);
}

#[test]
#[ignore = "saturates a broker for about a minute"]
fn queued_real_clients_see_no_duplicate_reordering_or_rebalance() {
    let cluster = PinnedCluster::start(&[1], LogStorage::Disk);
    let weir = Weir::start(&cluster, "overload.mode = 'enforce'");
    let greedy = start_greedy_load(&cluster, &weir, GREEDY_CLIENT_ID, GREEDY_CONNECTION_COUNT);
    wait_until("the greedy client to be throttled", || greedy.throttled_count() > 0);

    // The real clients share the greedy client.id, so their requests wait in its queue.
    for client in Client::ALL {
        let topic = cluster.create_topic(&[1]);
        let consume =
            client.build_consume_job(weir.bootstrap(), &topic, GREEDY_CLIENT_ID).group(&generate_unique_name("group"));
        let mut consumer = consume.with_property("session.timeout.ms", 6000).spawn_client();
        let produce = client
            .build_produce_job(weir.bootstrap(), &topic, GREEDY_CLIENT_ID)
            .with_property("enable.idempotence", true);
        let produced = produce.without_batching().duration_seconds(15).drain_timeout(DEFAULT_TIMEOUT).run_client();
        consumer.wait_for_records(produced.sent);
        let consumed = consumer.stop_client();

        assert!(produced.acked.len() == produced.sent && produced.throttle_max_ms > 0.0, "{client:?}: {produced:?}");
        assert_eq!(read_sequences_in_log_order(&cluster, &topic), produced.acked.to_vec(), "{client:?}");
        assert_eq!(consumed.sequences[GREEDY_CLIENT_ID], produced.acked, "{client:?}");
        let anomalies = [consumed.duplicates, consumed.reordered, consumed.revoked, consumed.lost];
        assert_eq!((consumed.assigned, anomalies), (1, [0; 4]), "{client:?}: {consumed:?}");
    }
}

#[test]
#[ignore = "saturates a broker for about 20 s"]
fn exemption_and_suspension_bypass_the_queue() {
    let cluster = PinnedCluster::start(&[1], LogStorage::Disk);
    let weir = Weir::start(&cluster, "overload.mode = 'enforce'\n[[quota]]\nclient_id = 'exempt'\nexempt = true");
    let greedy = start_greedy_load(&cluster, &weir, GREEDY_CLIENT_ID, GREEDY_CONNECTION_COUNT);
    wait_until("the greedy client to be throttled", || greedy.throttled_count() > 0);

    let exempt = start_greedy_load(&cluster, &weir, "exempt", 30);
    let throttled_before = greedy.throttled_count();
    wait_for_responses(&exempt, 3000);
    assert_eq!(exempt.throttled_count(), 0);
    assert!(greedy.throttled_count() > throttled_before, "overload control was not active");
    drop(exempt);

    weir.run_cli(&["quota", "suspend"]).unwrap();
    // Requests that were queued before the suspension still report their wait.
    wait_for_responses(&greedy, 3000);
    let throttled_before = greedy.throttled_count();
    wait_for_responses(&greedy, 3000);
    assert_eq!(greedy.throttled_count(), throttled_before);
}

/// Runs the quiet and the greedy client through a new proxy, and checks the log of one greedy connection.
fn measure_mode(cluster: &PinnedCluster, mode: &str) -> Measurement {
    let weir = Weir::start(cluster, &format!("overload.mode = '{mode}'"));
    let connect = |client_id| RawClient::connect_and_negotiate(weir.broker_address(1), client_id);
    let (numbered_topic, mut numbered_client) = (cluster.create_topic(&[1]), connect(GREEDY_CLIENT_ID));
    let quiet_topic = cluster.create_topic(&[1]);
    let greedy = start_greedy_load(cluster, &weir, GREEDY_CLIENT_ID, GREEDY_CONNECTION_COUNT);
    wait_for_responses(&greedy, SETTLING_RESPONSE_COUNT);

    let mut quiet = QuietClient::start(|| connect("quiet"), &quiet_topic, 1);
    let start = Instant::now();
    let period = start..start + MEASURED_TIME;
    let acked_count = produce_numbered_records(&mut numbered_client, &numbered_topic, period.end);
    quiet.stop_requests();
    let greedy_throttled_count = greedy.throttled_count();
    let metrics = weir.scrape_metrics().text;
    let [top, explanation] =
        [&["top"][..], &["explain", "--client-id", GREEDY_CLIENT_ID]].map(|args| weir.run_cli(args).unwrap());
    drop(greedy);

    eprintln!("{top}\n{explanation}");
    assert!(metrics.contains("weir_overload_state{broker=\"1\"} 1"), "{mode}");
    assert!(
        metrics.contains("client_slowed{broker=\"1\",client_id=\"greedy\",tenant=\"\",user=\"ANONYMOUS\"} 1"),
        "{mode}"
    );
    assert!(top.contains("Broker 1 is overloaded") && top.contains("client.id \"greedy\" causes"), "{top}");
    assert!(explanation.contains(if mode == "enforce" { "per request" } else { "would be slowed" }), "{explanation}");

    assert_eq!(read_sequences_in_log_order(cluster, &numbered_topic), Vec::from_iter(0..acked_count), "{mode}");
    let quiet_median_ms = quiet.get_latencies(period).median_ms();
    Measurement { quiet_median_ms, quiet_throttled_count: quiet.throttled_count(), greedy_throttled_count }
}

pub fn start_greedy_load(
    cluster: &PinnedCluster,
    weir: &Weir,
    client_id: &str,
    connection_count: usize,
) -> MultiplexedLoad {
    let request = raw::build_produce_request(&cluster.create_gzip_topic(), 0, raw::build_random_batch(8000));
    let connect = |_| RawClient::connect_and_negotiate(weir.broker_address(1), client_id);
    let connections = (0..connection_count).map(connect).map(|client| LoadConnection::for_produce(client, &request));
    MultiplexedLoad::start(connections.collect(), Pacing::Unlimited)
}

/// Sends pipelined requests with consecutive sequence numbers until `deadline`. Returns how many were acknowledged.
fn produce_numbered_records(client: &mut RawClient, topic: &Topic, deadline: Instant) -> u64 {
    let mut acked_count = 0;
    while Instant::now() < deadline {
        for sequence in acked_count..acked_count + PIPELINE_DEPTH {
            client.send_request(&build_produce(topic, "numbered", sequence..sequence + 1, 1000), 12);
        }
        (0..PIPELINE_DEPTH).for_each(|_| assert_eq!(receive_produce_error(client), 0));
        acked_count += PIPELINE_DEPTH;
    }
    acked_count
}

fn read_sequences_in_log_order(cluster: &PinnedCluster, topic: &Topic) -> Vec<u64> {
    cluster.open_log(topic).read_records().iter().map(|record| record.sequence).collect()
}

#[track_caller]
fn wait_for_responses(load: &MultiplexedLoad, count: u64) {
    let expected_count = load.response_count() + count;
    wait_until(&format!("{count} more responses"), || load.response_count() >= expected_count);
}
