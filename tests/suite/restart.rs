//! Graceful shutdown and restart with connected clients.

use std::io::Read;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use kafka_protocol::messages::FetchRequest;
use weir_tests::{Client, Cluster, DEFAULT_TIMEOUT, RawClient, SequenceSet, Valkey, Weir, raw, wait_until};

use crate::{
    REQUEST_TIMED_OUT, build_produce, format_client_quota, is_store_up, measure_produce_latency, receive_produce_error,
};

#[test]
fn sigterm_drains_in_flight_and_rejects_held_requests() {
    let cluster = Cluster::shared();
    let (mut weir, topic, empty_topic) =
        (Weir::start(cluster, &format_client_quota("app", 10)), cluster.create_topic(&[1]), cluster.create_topic(&[1]));
    let build_request = |sequence| build_produce(&topic, "app", sequence..sequence + 1, 1000);
    let [mut held_client, mut acks_0_client] =
        [(); 2].map(|()| RawClient::connect(weir.broker_address(1)).with_client_id("app"));
    assert_eq!(held_client.produce_and_get_error_code(&build_request(0)), 0);
    held_client.send_request(&build_request(1), 12);
    for sequence in 2..5 {
        acks_0_client.send_request(&build_request(sequence).with_acks(0), 12);
    }
    let mut polling_client = RawClient::connect(weir.broker_address(1));
    polling_client
        .send_request(&raw::build_fetch_request(&empty_topic, 0, 0).with_min_bytes(1).with_max_wait_ms(5000), 12);
    let _idle_connection = TcpStream::connect(weir.bootstrap()).unwrap();
    wait_until("the requests to be pending", || {
        let metrics = weir.scrape_metrics();
        metrics.sum_samples("weir_requests_total", &[("api", "Fetch")]) == 1.0
            && metrics.sum_samples("weir_throttle_wait_seconds_total", &[]) > 1.0
    });

    weir.terminate_process();
    assert_eq!(receive_produce_error(&mut held_client), REQUEST_TIMED_OUT);
    assert_eq!(weir.http_get("/readyz").unwrap().0, 503);
    assert!(TcpStream::connect(weir.bootstrap()).is_err());
    assert_eq!(polling_client.receive_response::<FetchRequest>().body.responses.len(), 1);
    assert!(weir.wait_for_exit(Duration::from_secs(20)).success());
    assert_eq!(cluster.open_log(&topic).read_sequences("app"), [0, 2, 3, 4]);
}

#[test]
fn shutdown_drains_brokers_sequentially() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1001]));
    let [mut first, mut second, mut last] = [1, 2, 1001].map(|id| RawClient::connect(weir.broker_address(id)));
    for client in [&mut first, &mut second, &mut last] {
        client.call_api(&raw::build_metadata_request(&topic), 12);
    }
    let is_open = |client: &mut RawClient| client.try_call(&raw::build_metadata_request(&topic), 12).is_ok();

    weir.terminate_process();
    assert_eq!(first.stream().read(&mut [0]).unwrap(), 0);
    assert!(is_open(&mut second));
    assert_eq!(second.stream().read(&mut [0]).unwrap(), 0);
    assert!(is_open(&mut last));
    assert_eq!(last.stream().read(&mut [0]).unwrap(), 0);
    assert!(weir.wait_for_exit(DEFAULT_TIMEOUT).success());
}

#[test]
fn non_idempotent_producers_write_once_across_restarts() {
    let cluster = Cluster::shared();
    let (mut weir, topic) =
        (Weir::start(cluster, &format_client_quota("<default>", 300_000)), cluster.create_topic(&[1, 2, 1001]));
    // Without idempotence, an acknowledgement lost during shutdown would cause a duplicate.
    let clients = [(Client::Java, "java"), (Client::Librdkafka, "librdkafka")];
    let mut producers = clients.map(|(client, tag)| {
        let job = client
            .build_produce_job(weir.bootstrap(), &topic, tag)
            .partitions(0..3)
            .with_property("batch.size", 20_000);
        job.with_property("enable.idempotence", false).max_records(12_000).spawn_client()
    });
    let mut consumer =
        Client::Java.build_consume_job(weir.bootstrap(), &topic, "reader").max_records(3000).spawn_client();
    for _ in 0..3 {
        // After a slow restart, fewer than 1000 records may remain.
        producers
            .iter_mut()
            .for_each(|producer| producer.wait_for_records((producer.record_count() + 1000).min(12_000)));
        weir.terminate_process();
        assert!(weir.wait_for_exit(Duration::from_secs(25)).success());
        weir.restart_process();
    }

    for (mut producer, (_, tag)) in producers.into_iter().zip(clients) {
        assert_eq!(producer.wait_for_report().acked, SequenceSet::from(0..12_000));
        let mut logged = cluster.open_log(&topic).read_sequences(tag);
        logged.sort_unstable();
        assert_eq!(logged, Vec::from_iter(0..12_000));
    }
    consumer.wait_for_report();
}

#[test]
fn restart_does_not_refill_bucket() {
    let cluster = Cluster::shared();
    let config = format!("window = '60s'\n{}", format_client_quota("<default>", 10_000));
    let (mut weir, topic) = (Weir::start(cluster, &config), cluster.create_topic(&[1]));
    measure_produce_latency(&weir, "spent", &topic, 580);
    weir.terminate_process();
    assert!(weir.wait_for_exit(DEFAULT_TIMEOUT).success());
    weir.restart_process();

    let get_throttle_time = |client_id| {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        client.call_api(&build_produce(&topic, "w", 0..500, 1000), 12).body.throttle_time_ms
    };
    assert!(get_throttle_time("spent") > 30_000);
    assert_eq!(get_throttle_time("fresh"), 0);
}

#[test]
fn fleet_hands_off_debt_to_new_proxy() {
    let (cluster, store) = (Cluster::shared(), Valkey::start(""));
    let start = || {
        let weir = Weir::start(cluster, &(store.to_fleet_config() + &format_client_quota("<default>", 10_000)));
        wait_until("the store connection", || is_store_up(&weir));
        weir
    };
    let (mut old, replacement, topic) = (start(), start(), cluster.create_topic(&[1]));
    let produce_to = |weir: &Weir, client_id| {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        (client.produce_and_get_error_code(&build_produce(&topic, "w", 0..900, 1000).with_timeout_ms(1000)), client)
    };
    let (error, mut indebted_client) = produce_to(&old, "debtor");
    assert_eq!(error, 0);

    old.terminate_process();
    assert_eq!(indebted_client.stream().read(&mut [0]).unwrap(), 0);
    assert_eq!([produce_to(&replacement, "debtor").0, produce_to(&replacement, "other").0], [REQUEST_TIMED_OUT, 0]);
    assert!(old.wait_for_exit(DEFAULT_TIMEOUT).success());
    assert_eq!(produce_to(&start(), "debtor").0, REQUEST_TIMED_OUT);

    replacement.run_cli(&["quota", "forgive", "--client-id", "debtor"]).unwrap();
    thread::sleep(Duration::from_millis(500));
    assert_eq!(produce_to(&replacement, "debtor").0, 0);
}

#[test]
fn unresponsive_store_does_not_block_shutdown() {
    let (cluster, mut store) = (Cluster::shared(), Valkey::start(""));
    let mut weir = Weir::start(cluster, &(store.to_fleet_config() + &format_client_quota("app", 10_000)));
    measure_produce_latency(&weir, "app", &cluster.create_topic(&[1]), 100);
    store.set_suspended(true);
    weir.terminate_process();
    assert!(weir.wait_for_exit(Duration::from_secs(10)).success());
    assert!(std::fs::read_to_string(weir.state_dir().join("debts.json")).unwrap().contains("[[\""));
}
