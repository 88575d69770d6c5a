//! Rule precedence and bucket sharing. The first Produce is never held, and its `throttle_time_ms` reveals the rate and
//! debt of the bucket that was charged.

use std::io::Write;
use std::net::SocketAddr;

use kafka_protocol::messages::{FetchRequest, ProduceRequest};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Cluster, RawClient, Topic, Weir, raw, wait_until};

use crate::{REQUEST_TIMED_OUT, format_client_quota};

#[test]
fn eight_precedence_levels_match_kafka() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1]);
    // Each precedence level, and whether a second client.id shares its bucket.
    let levels = [
        ("user = 'ANONYMOUS'\nclient_id = 'app'", false),
        ("user = 'ANONYMOUS'\nclient_id = '<default>'", false),
        ("user = 'ANONYMOUS'", true),
        ("user = '<default>'\nclient_id = 'app'", false),
        ("user = '<default>'\nclient_id = '<default>'", false),
        ("user = '<default>'", true),
        ("client_id = 'app'", false),
        ("client_id = '<default>'", false),
    ];
    let get_rate = |level: usize| 1000 * (level + 1);
    for top_level in 0..levels.len() {
        let format_rule =
            |level: usize| format!("[[quota]]\n{}\nproducer_byte_rate = {}\n", levels[level].0, get_rate(level));
        let weir = Weir::start(cluster, &(top_level..levels.len()).rev().map(format_rule).collect::<String>());

        let (_, throttle_time_ms) = produce_with_short_timeout(weir.broker_address(1), Some(b"app"), &topic, 0);
        let implied_rate = WRITE_BYTES as f64 / (throttle_time_ms as f64 / 1000.0 + 1.0);
        assert!(
            (implied_rate - get_rate(top_level) as f64).abs() < 450.0,
            "level {}: {implied_rate} B/s",
            top_level + 1
        );
        let (error, _) = produce_with_short_timeout(weir.broker_address(1), Some(b"other"), &topic, 0);
        assert_eq!(error == REQUEST_TIMED_OUT, levels[top_level].1, "level {}", top_level + 1);
    }
}

#[test]
fn buckets_are_per_broker_including_bootstrap_port() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);
    // Bootstraps by hostname, so that the proxy cannot match the address to a broker id.
    let upstream = format!("localhost:{}", cluster.address(1).port());
    let builder = Weir::builder(&cluster.addresses()).env("WEIR__UPSTREAM__BOOTSTRAP", &upstream);
    let weir = builder.config(&format_client_quota("app", 1000)).start();

    for (partition, id) in (0..).zip(Cluster::SHARED_IDS) {
        assert_eq!(produce_with_short_timeout(weir.broker_address(id), Some(b"app"), &topic, partition).0, 0);
        assert_eq!(
            produce_with_short_timeout(weir.broker_address(id), Some(b"app"), &topic, partition).0,
            REQUEST_TIMED_OUT
        );
        assert_eq!(produce_with_short_timeout(weir.bootstrap(), Some(b"app"), &topic, 0).0, REQUEST_TIMED_OUT);
    }
}

#[test]
fn empty_and_null_client_ids_share_bucket() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("<default>", 1000)), cluster.create_topic(&[1]));
    assert_eq!(produce_with_short_timeout(weir.broker_address(1), None, &topic, 0).0, 0);
    assert_eq!(produce_with_short_timeout(weir.broker_address(1), Some(b""), &topic, 0).0, REQUEST_TIMED_OUT);
}

#[test]
fn longer_window_allows_larger_burst() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format!("window = '5m'\n{}", format_client_quota("app", 1000)));
    let topic = cluster.create_topic(&[1]);
    let outcomes = [(); 4].map(|()| produce_with_short_timeout(weir.broker_address(1), Some(b"app"), &topic, 0));
    assert_eq!(
        outcomes.map(|(error, throttle_time_ms)| (error, throttle_time_ms > 0)),
        [(0, false), (0, false), (0, true), (REQUEST_TIMED_OUT, true)]
    );
}

#[test]
fn debt_delays_only_matching_requests() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1], 1, &[100]);
    let config =
        format!("workers = 1\n{}{}", format_client_quota("debtor", 10), format_client_quota("other", 100 << 20));
    let weir = Weir::start(cluster, &config);
    let connect_indebted = || RawClient::connect(weir.broker_address(1)).with_client_id("debtor");
    produce_with_short_timeout(weir.broker_address(1), Some(b"debtor"), &topic, 0);
    connect_indebted().call_api(&raw::build_fetch_request(&topic, 0, 0), 12);
    let _held: Vec<_> = (0..20)
        .map(|_| {
            let mut client = connect_indebted();
            client.send_request(&build_produce_request(&topic, 0).with_timeout_ms(600_000), 12);
            client
        })
        .collect();

    for client_id in ["other", "unlimited"] {
        let produced =
            Client::Librdkafka.build_produce_job(weir.bootstrap(), &topic, client_id).max_records(2000).run_client();
        let consumed =
            Client::Librdkafka.build_consume_job(weir.bootstrap(), &topic, client_id).max_records(2000).run_client();
        assert_eq!((produced.acked.len(), produced.throttle_max_ms, consumed.throttle_max_ms), (2000, 0.0, 0.0));
        assert_eq!(
            weir.scrape_metrics().sum_samples("weir_throttle_wait_seconds_total", &[("client_id", client_id)]),
            0.0
        );
    }
    assert_eq!(connect_indebted().call_api(&raw::build_metadata_request(&topic), 12).body.throttle_time_ms, 0);
    let mut fetch_client = connect_indebted();
    fetch_client.send_request(&raw::build_fetch_request(&topic, 0, 0), 12);
    let fetched = fetch_client.receive_response::<FetchRequest>().body;
    assert!(fetched.responses.is_empty() && fetched.throttle_time_ms > 0, "{fetched:?}");
}

#[test]
fn unsent_frame_bytes_are_not_charged() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("shared", 1000)), cluster.create_topic(&[1]));
    let mut stalled_client = RawClient::connect(weir.broker_address(1)).with_client_id("shared");
    let mut start = stalled_client.encode_frame(&build_produce_request(&topic, 0), 12);
    start[..4].copy_from_slice(&(90_i32 << 20).to_be_bytes());
    stalled_client.stream().write_all(&start[..100]).unwrap();
    wait_until("the header to be admitted", || weir.scrape_metrics().sum_bytes("produce", "shared") == 100);

    let mut other_client = RawClient::connect(weir.broker_address(1)).with_client_id("shared");
    assert_eq!(other_client.produce_and_get_error_code(&build_produce_request(&topic, 0)), 0);
}

/// Larger than the overdraft, so a bucket in debt must reject the request.
const WRITE_BYTES: u64 = 110_000;

fn build_produce_request(topic: &Topic, partition: i32) -> ProduceRequest {
    raw::build_produce_request(topic, partition, raw::build_batch("w", 0..1, WRITE_BYTES as usize)).with_acks(1)
}

/// Produces with a 300 ms timeout. Returns the error code and `throttle_time_ms`.
fn produce_with_short_timeout(
    address: SocketAddr,
    client_id: Option<&[u8]>,
    topic: &Topic,
    partition: i32,
) -> (i16, i32) {
    let mut client = RawClient::connect(address);
    client.set_client_id(client_id);
    let reply = client.call_api(&build_produce_request(topic, partition).with_timeout_ms(300), 12).body;
    (reply.responses[0].partition_responses[0].error_code, reply.throttle_time_ms)
}
