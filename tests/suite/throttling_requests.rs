//! Request-rate, request-time and connection quotas.

mod guards;
mod guards_clients;

use std::time::{Duration, Instant};

use kafka_protocol::messages::{ApiVersionsRequest, BrokerId};
use weir_tests::greedy::{BypassStrategy, LoadTarget, create_filled_topic};
use weir_tests::{Client, Cluster, RawClient, Weir, generate_unique_name, raw, wait_until};

use crate::{WINDOW_SECONDS, build_produce, format_client_quota};

const LOAD_DURATION: Duration = Duration::from_secs(4);

fn format_rule(entity: &str, limit: &str) -> String {
    format!("[[quota]]\n{entity}\n{limit}\n")
}

fn is_served(client: &mut RawClient) -> bool {
    client.try_call(&ApiVersionsRequest::default(), 0).is_ok()
}

#[test]
fn request_quotas_resist_bypass_strategies() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1]);
    let (write, metadata) = (build_produce(&topic, "r", 0..1, 10), raw::build_metadata_request(&topic));
    // The estimated broker time is 50 µs for a small Produce, and at least 35 µs for a small Metadata.
    for (strategy, limit, api, rate) in [
        (BypassStrategy::FiftyConnections, "request_rate = 40", "Metadata", 40.0),
        (BypassStrategy::Reconnect, "request_rate = 40", "Produce", 40.0),
        (BypassStrategy::Pipeline, "request_percentage = '0.2%'", "Produce", 40.0),
    ] {
        let (weir, start) = (Weir::start(cluster, &format_rule("client_id = 'app'", limit)), Instant::now());
        let target = LoadTarget { cluster, weir: Some(&weir), client_id: "app" };
        if api == "Produce" {
            target.send_repeatedly(strategy, 1, &write, LOAD_DURATION)
        } else {
            target.send_repeatedly(strategy, 1, &metadata, LOAD_DURATION)
        };
        // The count includes each connection's last requests, which are discarded when it closes.
        let served = weir.scrape_metrics().sum_samples("weir_requests_total", &[("api", api)]);
        let max_requests = rate * (start.elapsed().as_secs_f64() + WINDOW_SECONDS) + 51.0;
        assert!(
            (rate * 2.0..=max_requests).contains(&served),
            "{limit}, {strategy:?}: {served} of at most {max_requests}"
        );
    }
}

#[test]
fn low_request_quota_keeps_group_membership() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1], 500_000, &[1]);
    let config = format_rule("client_id = 'Java'", "request_rate = 1")
        + &format_rule("client_id = 'Librdkafka'", "request_percentage = 0.005");
    let weir = Weir::start(cluster, &config);
    let runs = Client::ALL.map(|client| {
        let job = client
            .build_consume_job(weir.bootstrap(), &topic, &format!("{client:?}"))
            .group(&generate_unique_name("tight"));
        let job = job
            .with_property("session.timeout.ms", 6000)
            .with_property("heartbeat.interval.ms", 500)
            .with_property("auto.commit.interval.ms", 1000);
        job.with_property("max.partition.fetch.bytes", 1000).spawn_client()
    });
    let runs = runs.map(|mut consumer| {
        consumer.wait_for_records(1);
        consumer
    });
    std::thread::sleep(Duration::from_secs(25));
    for mut consumer in runs {
        let consumed = consumer.stop_client();
        consumed.assert_no_rebalance();
        assert!((2..100).contains(&consumed.records) && consumed.throttle_max_ms > 0.0, "{consumed:?}");
    }
}

#[test]
fn connection_creation_rate_delays_then_rejects() {
    let weir = Weir::start(Cluster::shared(), &format_rule("ip = '127.0.0.1'", "connection_creation_rate = 5"));
    let start = Instant::now();
    assert!((0..16).all(|_| is_served(&mut RawClient::connect(weir.broker_address(1)))));
    assert!(start.elapsed() >= Duration::from_millis(1900));

    let start = Instant::now();
    let mut connections: Vec<_> = (0..60).map(|_| RawClient::connect(weir.broker_address(2))).collect();
    let served = connections.iter_mut().map(is_served).filter(|served| *served).count();
    assert!((6..=12 + 5 * start.elapsed().as_secs() as usize).contains(&served), "{served}");
    wait_until("the log line", || weir.read_log().contains("connection_creation_rate of 5"));
}

#[test]
fn max_connections_rejects_only_new_matching_connections() {
    let cluster = Cluster::shared();
    let config = format_rule("ip = '<default>'", "max_connections = 4")
        + &format_rule("client_id = 'app'", "max_connections = 2");
    let (weir, metadata) = (Weir::start(cluster, &config), raw::build_metadata_request(&cluster.create_topic(&[1])));
    let get_connection_count = || weir.scrape_metrics().sum_samples("weir_connections", &[]) as usize;
    let mut open_clients = Vec::new();
    for (client_id, broker, is_expected) in
        [("app", 1, true), ("app", 2, true), ("app", 1, false), ("b", 1, true), ("b", 1, true), ("b", 1, false)]
    {
        let mut client = RawClient::connect(weir.broker_address(broker)).with_client_id(client_id);
        assert_eq!(client.try_call(&metadata, 12).is_ok(), is_expected, "{client_id} after {}", open_clients.len());
        open_clients.extend(is_expected.then_some(client));
        wait_until("the connection count to match", || get_connection_count() == open_clients.len());
    }
    weir.run_cli(&["quota", "set", "--client-id", "b", "max_connections=1"]).unwrap();
    assert!(open_clients.iter_mut().all(|client| client.try_call(&metadata, 12).is_ok()));
    open_clients.remove(0);
    wait_until("the connection count to match", || get_connection_count() == open_clients.len());
    assert!(RawClient::connect(weir.broker_address(1)).with_client_id("app").try_call(&metadata, 12).is_ok());
}

#[test]
fn replica_id_does_not_bypass_fetch_quota() {
    let cluster = Cluster::shared();
    let (weir, topic) =
        (Weir::start(cluster, &format_client_quota("raw", 1000)), create_filled_topic(cluster, &[1], 1 << 20, &[16]));
    // The broker treats replica id -2 (the debugging replica) as a consumer.
    let fetch = raw::build_fetch_request(&topic, 0, 0).with_replica_id(BrokerId(-2));
    let mut client = RawClient::connect(weir.broker_address(1));
    let sizes = [(); 2].map(|()| client.call_api(&fetch, 12).bytes.len());
    assert!((16_000..20_000).contains(&sizes[0]) && sizes[1] < 100, "{sizes:?}");
}
