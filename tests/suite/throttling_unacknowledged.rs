//! Short-lived acks=0 producers lose no write that the broker's quota would have kept, and their rate holds.

use std::net::SocketAddr;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{Client, Cluster, RawClient, Topic, Weir, generate_unique_name, quota_api};

use crate::{build_produce, format_client_quota, wait_for_no_connections};

/// Clients that each connect, send ApiVersions, write one record and close.
#[derive(Clone, Copy)]
struct ShortLivedClients {
    count: u64,
    record_bytes: usize,
    concurrency: u64,
}

impl ShortLivedClients {
    fn write_records(self, address: SocketAddr, topic: &Topic, client_id: &str) {
        let write_record = |sequence| {
            let mut client = RawClient::connect(address).with_client_id(client_id);
            client.call_api(&ApiVersionsRequest::default(), 0);
            client
                .send_request(&build_produce(topic, "job", sequence..sequence + 1, self.record_bytes).with_acks(0), 12);
        };
        thread::scope(|scope| {
            for first in 0..self.concurrency {
                scope.spawn(move || (first..self.count).step_by(self.concurrency as usize).for_each(write_record));
            }
        });
    }

    /// Writes through a proxy and, at the same time, under the broker's own quota. Asserts that the proxy held the rate.
    fn compare_with_broker_quota(self, cluster: &Cluster, rate: u64, extra_config: &str) -> (Weir, [Topic; 2]) {
        let weir = Weir::start(cluster, &(format_client_quota("job", rate) + extra_config));
        let (topics, direct_id) = ([(); 2].map(|()| cluster.create_topic(&[1])), generate_unique_name("direct"));
        let mut admin = RawClient::connect(cluster.address(1));
        assert_eq!(quota_api::set_quota(&mut admin, &direct_id, "producer_byte_rate", Some(rate as f64)).0, 0);
        let start = Instant::now();
        thread::scope(|scope| {
            scope.spawn(|| self.write_records(cluster.address(1), &topics[1], &direct_id));
            self.write_records(weir.broker_address(1), &topics[0], "job");
            // A client can start its handshake before the proxy has seen the previous one close.
            let unpaced_count = 2 * self.concurrency + 4;
            let min_seconds = ((self.count - unpaced_count) * self.record_bytes as u64) as f64 / rate as f64 - 1.0;
            let seconds = start.elapsed().as_secs_f64();
            assert!(seconds > 0.9 * min_seconds, "the writes took {seconds:.1} s; expected {min_seconds:.1} s or more");
        });
        (weir, topics)
    }
}

fn count_dropped_writes(weir: &Weir) -> f64 {
    weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "dropped_writes")])
}

#[track_caller]
fn assert_all_written(cluster: &Cluster, topic: &Topic, sequences: Range<u64>) {
    assert_eq!(cluster.open_log(topic).read_sequences("job"), Vec::from_iter(sequences));
}

/// Waits for the writes that are in transit, which takes milliseconds unless a proxy is holding them.
#[track_caller]
fn assert_all_arrive(cluster: &Cluster, topics: &[Topic], count: u64) {
    let start = Instant::now();
    topics.iter().for_each(|topic| cluster.open_log(topic).wait_for_sequences("job", 0..count));
    assert!(start.elapsed() < Duration::from_secs(3), "the writes were held for {:?}", start.elapsed());
}

#[test]
fn writes_survive_a_broker_restart() {
    let mut cluster = Cluster::start(&[1]);
    let clients = ShortLivedClients { count: 100, record_bytes: 5000, concurrency: 1 };
    let (weir, topics) = clients.compare_with_broker_quota(&cluster, 20_000, "");
    thread::sleep(Duration::from_secs(3));
    cluster.stop_broker(1);
    cluster.start_broker(1);
    topics.iter().for_each(|topic| assert_all_written(&cluster, topic, 0..100));
    assert_eq!(count_dropped_writes(&weir), 0.0);
}

#[test]
fn closed_connections_do_not_count_towards_max_connections() {
    let clients = ShortLivedClients { count: 120, record_bytes: 1000, concurrency: 1 };
    let (_weir, topics) = clients.compare_with_broker_quota(Cluster::shared(), 20_000, "max_connections = 10");
    assert_all_arrive(Cluster::shared(), &topics, 120);
}

#[test]
#[ignore = "takes 45 s"]
fn two_thousand_concurrent_writes_are_kept() {
    let clients = ShortLivedClients { count: 2000, record_bytes: 1000, concurrency: 8 };
    let (weir, topics) = clients.compare_with_broker_quota(Cluster::shared(), 50_000, "");
    assert_all_arrive(Cluster::shared(), &topics, 2000);
    assert_eq!(count_dropped_writes(&weir), 0.0);
}

#[test]
fn large_writes_do_not_hide_a_close() {
    let clients = ShortLivedClients { count: 20, record_bytes: 500_000, concurrency: 1 };
    let (_weir, topics) = clients.compare_with_broker_quota(Cluster::shared(), 1_000_000, "");
    assert_all_arrive(Cluster::shared(), &topics, 20);
}

#[test]
fn real_clients_wait_for_their_debt_and_lose_nothing() {
    assert_clients_wait_and_lose_nothing(&Client::ALL);
}

#[test]
#[ignore = "starts eight clients four times each"]
fn all_clients_wait_for_their_debt_and_lose_nothing() {
    assert_clients_wait_and_lose_nothing(&Client::MATRIX);
}

/// Each client writes 40 kB and exits, four times. Each run costs 4 s of quota, and the last two need not wait for it.
fn assert_clients_wait_and_lose_nothing(clients: &[Client]) {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("<default>", 10_000));
    let run_client = |client: Client| {
        let (client_id, start) = (format!("{client:?}"), Instant::now());
        for _ in 0..4 {
            let topic = cluster.create_topic(&[2]);
            let job = client.build_produce_job(weir.bootstrap(), &topic, "job").client_id(&client_id).rate(200);
            assert_eq!(job.write_and_close(40).run_client().acked.len(), 40, "{client_id}");
            assert_all_arrive(cluster, &[topic], 40);
        }
        assert!(start.elapsed().as_secs() >= 7, "{client_id} waited only {:?}", start.elapsed());
    };
    thread::scope(|scope| clients.iter().for_each(|client| drop(scope.spawn(|| run_client(*client)))));
    assert_eq!(count_dropped_writes(&weir), 0.0);
}

#[test]
fn writes_that_the_broker_no_longer_accepts_are_counted() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("job", 10_000)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(2)).with_client_id("job");
    // Broker 2 is not the leader, so it closes the connection while the second write is held.
    for sequence in 0..2 {
        client.send_request(&build_produce(&topic, "job", sequence..sequence + 1, 50_000).with_acks(0), 12);
    }
    weir.wait_for_close("dropped_writes");
    wait_for_no_connections(&weir);
    assert!(weir.read_log().contains("acks=0 writes were dropped: the broker closed"), "{}", weir.read_log());
}
