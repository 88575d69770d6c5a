//! A malformed frame closes only its own connection and logs the cause. Unusual valid input passes in bounded memory.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, ProduceRequest};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Cluster, RawClient, Weir, raw, wait_until};

use crate::{REQUEST_TIMED_OUT, build_produce, format_client_quota, receive_produce_error};

#[test]
fn malformed_frame_closes_connection_and_logs_cause() {
    let cases: [(&[u8], &str); 9] = [
        (b"\xff\xff\xff\xff", "negative size -1"),
        (b"\x7f\xff\xff\xff", "2147483647 bytes is over the limit of 104857600"),
        (b"\0\0\0\0", "no room for a header"),
        (b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03", "TLS on a plaintext"),
        (b"GET /metrics HTTP/1.1\r\nHost: weir\r\n\r\n", "HTTP on a Kafka port"),
        (b"\0\0\0\x0a\0\x03\0\x01\0\0\0\x01\x7f\xff", "ends in the middle of a field"),
        (b"\0\0\0\x0b\0\0\0\x08\0\0\0\x01\0\0\0", "ends in the middle of a field"),
        (b"\0\0\0\x0a\x03\x84\0\0\0\0\0\x01\0\0", "API key 900"),
        (b"\0\0\0\x0a\0\0\0\x63\0\0\0\x01\0\0", "version 99 of API key 0"),
    ];
    let weir = Weir::start(Cluster::shared(), &format_client_quota("<default>", 1 << 20));
    let mut unaffected_client = RawClient::connect(weir.bootstrap());
    for (bytes, cause) in cases {
        for is_first_request in [true, false] {
            let mut client = RawClient::connect(weir.broker_address(1));
            if !is_first_request {
                client.call_api(&ApiVersionsRequest::default(), 0);
            }
            let stream = client.stream();
            let peer = format!("client={} ", stream.local_addr().unwrap());
            stream.write_all(bytes).unwrap();

            assert_closed(stream);
            wait_until("the log line", || weir.read_log().contains(&peer));
            let log = weir.read_log();
            let lines: Vec<_> = log.lines().filter(|line| line.contains(&peer)).collect();
            assert!(matches!(lines[..], [line] if line.contains(cause)), "{cause}: {lines:?}");
        }
    }
    assert_eq!(unaffected_client.call_api(&ApiVersionsRequest::default(), 0).body.error_code, 0);
    let get_close_count =
        || weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "bad_request")]);
    wait_until("each close to be counted", || get_close_count() == 18.0);
}

#[track_caller]
fn assert_closed(stream: &mut TcpStream) {
    stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    let outcome = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

#[test]
fn any_valid_client_id_is_accepted() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("<default>", 1 << 20)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1));
    let ids: [Option<&[u8]>; 6] =
        [None, Some(b""), Some(b"\xff\xfe\0"), Some(b"a\"} 1\n\\"), Some("日本語".as_bytes()), Some(&[b'x'; 32_767])];
    for id in ids {
        client.set_client_id(id);
        assert_eq!(client.produce_and_get_error_code(&build_produce(&topic, "odd", 0..1, 100)), 0, "{id:?}");
    }
    assert!(weir.scrape_metrics().sum_bytes("produce", "a\"} 1\n\\") > 100);
    assert!(weir.scrape_metrics().sum_bytes("produce", "日本語") > 100);
}

/// Far smaller than any frame that the test sends.
const MAX_MEMORY_GROWTH: u64 = 10 << 20;

#[test]
fn memory_does_not_grow_with_frame_size() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[2], 45 << 20, &[900]);
    let weir = Weir::start(cluster, &format!("window = '10s'\n{}", format_client_quota("raw", 1 << 30)));
    let initial_resident_bytes = weir.process().get_resident_bytes();

    let mut client = RawClient::connect(weir.broker_address(2));
    const MESSAGE_TOO_LARGE: i16 = 10;
    assert_eq!(client.produce_and_get_error_code(&build_produce(&topic, "big", 0..80, 1 << 20)), MESSAGE_TOO_LARGE);
    let mut fetch = raw::build_fetch_request(&topic, 0, 0).with_max_bytes(52 << 20);
    fetch.topics[0].partitions[0].partition_max_bytes = 50 << 20;
    client.send_request(&fetch, 12);
    // The proxy must not buffer the response while the client is not reading.
    wait_until("the response to begin", || weir.scrape_metrics().sum_bytes("fetch", "raw") > 0);
    std::thread::sleep(Duration::from_millis(500));
    assert!(client.receive_response::<FetchRequest>().bytes.len() > 40 << 20);

    assert!(
        weir.process().get_peak_resident_bytes() < initial_resident_bytes + MAX_MEMORY_GROWTH,
        "{initial_resident_bytes} to {}",
        weir.process().get_peak_resident_bytes()
    );
}

#[test]
fn memory_is_bounded_for_many_long_client_ids() {
    let cluster = Cluster::shared();
    let (weir, topic) =
        (Weir::start(cluster, &format_client_quota("<default>", 1 << 20)), cluster.create_topic(&[1001]));
    let initial_resident_bytes = weir.process().get_resident_bytes();

    let mut clients = [(); 20].map(|()| RawClient::connect(weir.broker_address(1001)));
    let request = build_produce(&topic, "id", 0..1, 10).with_acks(1);
    // The first ids total 60 MB. The others would take over 150 MB if each were metered; their bound allows for a usage
    // rollup, which starts if the test takes over a minute.
    for (count, length, max_mebibytes) in [(2000, 30_000, 40), (60_000, 200, 64)] {
        for iteration in 0..count / 100 {
            produce_with_unique_ids(&mut clients, &format!("{iteration}-{}", "x".repeat(length)), &request);
        }
        let growth_mebibytes = (weir.process().get_peak_resident_bytes() - initial_resident_bytes) >> 20;
        eprintln!("{count} ids of {length} bytes: {growth_mebibytes} MiB");
        assert!(growth_mebibytes < max_mebibytes, "{count} ids of {length} bytes took {growth_mebibytes} MiB");
    }
    assert!(weir.scrape_metrics().count_series("weir_bytes_total") <= 1001);
    assert!(weir.scrape_metrics().sum_bytes("produce", "<other>") > 0);
}

#[test]
fn full_bucket_table_keeps_debts_and_admits_named_clients() {
    let cluster = Cluster::shared();
    let tenant = "[[tenant]]\nname = 'team'\nclient_ids = ['team-*']\nproducer_byte_rate = '1MB/s'\n";
    let rules = [
        format_client_quota("<default>", 10),
        format_client_quota("named", 1 << 20),
        format_client_quota("team-*", 1 << 20),
        tenant.into(),
    ];
    let (weir, topic) =
        (Weir::start(cluster, &format!("window = '1h'\n{}", rules.concat())), cluster.create_topic(&[2]));
    let build_request = |kilobytes| build_produce(&topic, "w", 0..kilobytes, 1000).with_acks(1).with_timeout_ms(200);
    let produce_as = |client_id: &str| {
        RawClient::connect(weir.broker_address(2))
            .with_client_id(client_id)
            .produce_and_get_error_code(&build_request(200))
    };
    assert_eq!([produce_as("debtor"), produce_as("debtor")], [0, REQUEST_TIMED_OUT]);

    let (mut clients, small_request) =
        ([(); 20].map(|()| RawClient::connect(weir.broker_address(2))), build_request(1));
    let is_iteration_rejected = |iteration: u32| {
        produce_with_unique_ids(&mut clients, &iteration.to_string(), &small_request) == REQUEST_TIMED_OUT
    };
    // New client ids are rejected only after the bucket table is full and they share the overflow bucket.
    assert!((0..600).position(is_iteration_rejected).is_some_and(|iteration| iteration > 250));
    assert_eq!([produce_as("debtor"), produce_as("named"), produce_as("team-1")], [REQUEST_TIMED_OUT, 0, 0]);
}

/// Sends `request` with 100 client ids that end with `suffix`, and returns the highest error code. A broker handles
/// one request per connection at a time, so several `clients` are much faster than one.
fn produce_with_unique_ids(clients: &mut [RawClient], suffix: &str, request: &ProduceRequest) -> i16 {
    let client_count = clients.len();
    for id in 0..100 {
        clients[id % client_count].set_client_id(Some(format!("{id}-{suffix}").as_bytes()));
        clients[id % client_count].send_request(request, 12);
    }
    (0..100).map(|id| receive_produce_error(&mut clients[id % client_count])).max().unwrap()
}
