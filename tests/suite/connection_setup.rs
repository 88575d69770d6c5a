//! A client that skips the handshake can send an acks=0 write before weir has accepted it, or has connected to the
//! broker. A shutdown or an eviction at that time delivers the write, and a setup that fails counts it as dropped.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{
    CertificateAuthority, Cluster, DEFAULT_TIMEOUT, PortBlock, RawClient, Topic, Weir, wait_until, wait_until_equal,
};

use crate::{build_produce, count_closes, is_rejected, start_tls_proxy, wait_for_no_connections};

/// Returns a proxy with about ten connection slots, and their number.
fn start_small_proxy(upstream: SocketAddr, config: &str) -> (Weir, u64) {
    let builder = Weir::builder(&[upstream]).config(&format!("workers = 1\n{config}"));
    let weir = builder.with_resource_limits("--nofile=240:240").start();
    let slot_count = weir.scrape_metrics().sum_samples("weir_connection_limit", &[]) as u64;
    (weir, slot_count)
}

/// Each of `count` clients connects, writes one record and closes.
fn write_and_close(address: SocketAddr, topic: &Topic, count: u64) {
    for sequence in 0..count {
        RawClient::connect(address)
            .send_request(&build_produce(topic, "job", sequence..sequence + 1, 100).with_acks(0), 12);
    }
}

/// Opens one connection more than the proxy has slots for, while the broker's TLS handshakes are stalled. They resume
/// `stall_time` after `interrupt` has run.
fn assert_stalled_setups_deliver_writes(stall_time: Duration, interrupt: impl FnOnce(&mut Weir)) -> Weir {
    let (cluster, authority) = (Cluster::shared(), CertificateAuthority::generate());
    let topic = cluster.create_topic(&[1]);
    let mut tls_broker = start_tls_proxy(&authority.issue_server_certificate(&["127.0.0.1"]), "");
    let config = format!("upstream.tls.ca_file = {:?}", authority.ca_file());
    let (mut weir, slot_count) = start_small_proxy(tls_broker.bootstrap(), &config);
    RawClient::connect(weir.broker_address(1)).call_api(&ApiVersionsRequest::default(), 0);
    wait_for_no_connections(&weir);

    tls_broker.set_suspended(true);
    write_and_close(weir.broker_address(1), &topic, slot_count + 1);
    interrupt(&mut weir);
    sleep(stall_time);
    tls_broker.set_suspended(false);
    cluster.open_log(&topic).wait_for_sequences("job", 0..slot_count + 1);
    weir
}

#[test]
fn shutdown_during_setup_delivers_writes() {
    assert_stalled_setups_deliver_writes(Duration::from_millis(500), Weir::terminate_process);
}

/// The stall outlasts the 2 s for which an evicted connection without a write waits for its broker.
#[test]
fn eviction_during_setup_delivers_writes() {
    assert_stalled_setups_deliver_writes(Duration::from_millis(2200), |_| ()).wait_for_close("connection_limit");
}

/// At the connection limit the proxy cannot accept every connection at once, so some are in the backlog at the signal.
#[test]
fn shutdown_delivers_writes_in_listen_backlog() {
    let (cluster, count) = (Cluster::shared(), 50);
    let topic = cluster.create_topic(&[1]);
    let (mut weir, _) = start_small_proxy(cluster.bootstrap(), "");
    weir.set_suspended(true);
    write_and_close(weir.broker_address(1), &topic, count);
    weir.terminate_process();
    weir.set_suspended(false);
    assert!(weir.wait_for_exit(DEFAULT_TIMEOUT).success());
    cluster.open_log(&topic).wait_for_sequences("job", 0..count);
}

#[test]
fn failed_setup_counts_only_acks_0_writes_as_dropped() {
    let (cluster, unbound_ports) = (Cluster::shared(), PortBlock::reserve());
    let request = build_produce(&cluster.create_topic(&[1]), "job", 0..1, 100_000);
    let without_broker = Weir::builder(&[unbound_ports.address(0)]).start();
    let full = Weir::start(cluster, "[[quota]]\nip = '<default>'\nmax_connections = 1");
    let mut holder = RawClient::connect(full.bootstrap());
    holder.call_api(&ApiVersionsRequest::default(), 0);

    for (mut weir, reason, cause) in [(without_broker, "unreachable", "no broker"), (full, "connection_quota", "over")]
    {
        assert!(is_rejected(RawClient::try_connect(weir.bootstrap())));
        // The requests arrive before the proxy accepts their connections.
        weir.set_suspended(true);
        for acks in [0, 1] {
            let mut client = RawClient::connect(weir.bootstrap());
            let frame = client.encode_frame(&request.clone().with_acks(acks), 12);
            client.try_write(&frame[..10_000]).unwrap();
        }
        weir.set_suspended(false);
        wait_until_equal(reason, [2.0, 1.0], || [reason, "dropped_writes"].map(|reason| count_closes(&weir, reason)));
        wait_until("the cause", || weir.read_log().contains(&format!("acks=0 writes were dropped: {cause}")));
    }
}
