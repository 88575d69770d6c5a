//! Frames are relayed intact and in bounded memory on the copy, splice and TLS paths.

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::messages::{FetchRequest, FetchResponse, ProduceRequest};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{CertificateAuthority, Cluster, Listener, Msk, RawClient, Topic, Weir, raw};

use crate::{build_produce, format_client_quota, start_tls_proxy};

/// Batch sizes in 50-byte records, each holding its sequence number. The sizes straddle the TLS record size, the
/// minimum splice size and the maximum read size.
const BATCH_RECORD_COUNTS: [u64; 8] = [1, 270, 290, 830, 900, 4400, 15_000, 16_000];
const UNREACHABLE_RATE: u64 = 1 << 34;

/// Pipelines 12 MB of Produce requests, then pipelines all the Fetch requests before reading any response. The broker
/// verifies the CRC of each batch.
fn assert_round_trip(client: &mut RawClient, direct: &mut RawClient, topic: &Topic) {
    let mut offsets = vec![0];
    for records in BATCH_RECORD_COUNTS.repeat(6) {
        let first = offsets[offsets.len() - 1];
        client.send_request(&build_produce(topic, "s", first..first + records, 50), 12);
        offsets.push(first + records);
    }
    offsets.pop();
    for offset in &offsets {
        let partition_response = &client.receive_response::<ProduceRequest>().body.responses[0].partition_responses[0];
        assert_eq!((partition_response.error_code, partition_response.base_offset), (0, *offset as i64));
    }
    let fetches: Vec<_> = offsets.iter().map(|offset| raw::build_fetch_request(topic, 0, *offset as i64)).collect();
    fetches.iter().for_each(|fetch| _ = client.send_request(fetch, 12));
    sleep(Duration::from_millis(500));
    let extract_records = |response: FetchResponse| response.responses[0].partitions[0].records.clone().unwrap();
    for fetch in &fetches {
        let relayed = extract_records(client.receive_response::<FetchRequest>().body);
        assert!(!relayed.is_empty() && relayed == extract_records(direct.call_api(fetch, 12).body));
    }
}

#[test]
fn plaintext_frames_are_relayed_intact() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("limited", UNREACHABLE_RATE));
    for client_id in ["limited", "free"] {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        assert_round_trip(&mut client, &mut RawClient::connect(cluster.address(1)), &cluster.create_topic(&[1]));
    }
    let metrics = weir.scrape_metrics();
    assert!(metrics.sum_bytes("produce", "free") > 12_000_000);
    assert_eq!(
        metrics.sum_bytes("produce", "limited"),
        metrics.sum_bytes("produce", "free") + 3 * 48,
        "the client id is 3 bytes longer in each of 48 requests"
    );
}

#[test]
fn tls_frames_are_relayed_intact() {
    let msk = Msk::shared();
    let weir = msk.proxy_builder(Listener::SaslSsl, &format_client_quota("raw", UNREACHABLE_RATE)).start();
    let mut client = msk.connect_to_proxy(&weir);
    assert_eq!(client.login_plain(Msk::USERS[0], &Msk::get_password(Msk::USERS[0])).error_code, 0);
    assert_round_trip(
        &mut client,
        &mut RawClient::connect(msk.cluster().address(1)),
        &msk.cluster().create_topic(&[1]),
    );
}

#[test]
fn invalid_tls_record_closes_after_earlier_requests() {
    let (cluster, authority) = (Cluster::shared(), CertificateAuthority::generate());
    let (topic, weir) =
        (cluster.create_topic(&[1]), start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), ""));
    let mut client = RawClient::connect_tls(weir.broker_address(1), &authority, None);
    client.send_request(&build_produce(&topic, "s", 0..2000, 50).with_acks(0), 12);
    client.stream().write_all(&[&[0x17, 3, 3, 0, 32][..], &[7; 32]].concat()).unwrap();
    assert!(client.try_receive_frame().is_err());

    let mut direct = RawClient::connect(cluster.address(1));
    let fetched =
        direct.call_api(&raw::build_fetch_request(&topic, 0, 0).with_min_bytes(1).with_max_wait_ms(10_000), 12).body;
    assert!(fetched.responses[0].partitions[0].records.as_ref().unwrap().len() > 100_000);
}

#[test]
fn stalled_consumer_has_bounded_socket_memory() {
    let cluster = Cluster::shared();
    let (topic, weir) = (create_filled_topic(cluster, &[2], 30 << 20, &[900]), Weir::start(cluster, ""));
    let mut fetch = raw::build_fetch_request(&topic, 0, 0).with_max_bytes(50 << 20);
    fetch.topics[0].partitions[0].partition_max_bytes = 50 << 20;
    let mut client = RawClient::connect(weir.broker_address(2));
    // Fast reads make the kernel autotune its socket buffers upward.
    (0..3).for_each(|_| drop(client.call_api(&fetch, 12)));
    (0..3).for_each(|_| _ = client.send_request(&fetch, 12));
    sleep(Duration::from_secs(2));
    let queued_bytes = weir.process().get_queued_bytes();
    assert!((1..4 << 20).contains(&queued_bytes), "{queued_bytes}");
}
