//! Routing across leader changes, broker changes and proxy restarts.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use weir_tests::{Client, Cluster, DEFAULT_TIMEOUT, PortBlock, RawClient, SequenceSet, Topic, Weir, raw, wait_until};

use crate::build_produce;

#[test]
fn java_loses_no_records_on_leader_change() {
    assert_no_loss_on_leader_change(Client::Java);
}

#[test]
fn librdkafka_loses_no_records_on_leader_change() {
    assert_no_loss_on_leader_change(Client::Librdkafka);
}

fn assert_no_loss_on_leader_change(client: Client) {
    let cluster = Cluster::shared();
    let mut replicas = Cluster::SHARED_IDS;
    let topic = cluster.create_replicated_topic(&[&replicas]);
    let weir = Weir::start(cluster, "");
    let job = client.build_produce_job(weir.bootstrap(), &topic, "writer").with_property("enable.idempotence", true);
    let mut producer = job.rate(300).drain_timeout(DEFAULT_TIMEOUT).spawn_client();
    let mut consumer = client.build_consume_job(weir.bootstrap(), &topic, "reader").spawn_client();

    consumer.wait_for_records(100);
    for _ in 0..4 {
        replicas.rotate_left(1);
        cluster.reassign_partition(&topic, 0, &replicas);
        consumer.wait_for_records(producer.record_count() + 200);
    }
    let produced = producer.stop_client();
    consumer.wait_for_records(produced.sent);
    let consumed = consumer.stop_client();

    assert_eq!(produced.acked, SequenceSet::from(0..produced.sent), "{produced:?}");
    assert_eq!(cluster.open_log(&topic).read_sequences("writer"), produced.acked.to_vec());
    assert_eq!(consumed.sequences["writer"], produced.acked);
    assert_eq!((consumed.duplicates, consumed.gaps, consumed.reordered), (0, 0, 0), "{consumed:?}");
    // If a leader hint let the client bypass the proxy, some bytes would be unmetered.
    let (metrics, log_bytes) = (weir.scrape_metrics(), cluster.get_log_bytes(&topic));
    assert!(metrics.sum_bytes("produce", "writer") >= log_bytes);
    assert!(metrics.sum_bytes("fetch", "reader") >= log_bytes);
}

#[test]
fn added_and_moved_broker_needs_no_restart() {
    let mut cluster = Cluster::start(&[1]);
    let weir = Weir::start(&cluster, "");
    assert_round_trip(Client::Librdkafka, &weir, &cluster.create_topic(&[1]));

    cluster.add_broker(7);
    let topic = cluster.create_topic(&[7]);
    let mut producers = Client::ALL.map(|client| {
        let job = client.build_produce_job(weir.bootstrap(), &topic, &format!("{client:?}"));
        job.with_property("enable.idempotence", true).rate(50).drain_timeout(DEFAULT_TIMEOUT).spawn_client()
    });
    for producer in &mut producers {
        producer.wait_for_records(10);
    }
    cluster.move_broker(7);

    for (client, mut producer) in Client::ALL.into_iter().zip(producers) {
        producer.wait_for_records(producer.record_count() + 10);
        let (tag, produced) = (format!("{client:?}"), producer.stop_client());
        assert_eq!(produced.acked, SequenceSet::from(0..produced.sent), "{tag}: {produced:?}");
        assert_eq!(cluster.open_log(&topic).read_sequences(&tag), produced.acked.to_vec(), "{tag}");
    }
    let metered_bytes = weir.scrape_metrics().sum_samples("weir_bytes_total", &[("direction", "produce")]);
    assert!(metered_bytes as u64 >= cluster.get_log_bytes(&topic));
}

#[test]
fn new_broker_port_works_before_metadata_request() {
    let mut cluster = Cluster::start(&[1]);
    let weir = Weir::start(&cluster, "");
    assert_port_routes_to_broker(&cluster, &weir, 1);

    cluster.add_broker(1001);
    assert_port_routes_to_broker(&cluster, &weir, 1001);

    cluster.move_broker(1001);
    assert_port_routes_to_broker(&cluster, &weir, 1001);
}

#[test]
fn unreachable_bootstrap_broker_is_skipped() {
    let cluster = Cluster::shared();
    let unbound_ports = PortBlock::reserve();
    // The kernel completes the TCP handshake but nothing responds, as with a hung broker.
    let _unresponsive_listener = TcpListener::bind(unbound_ports.address(1)).unwrap();
    let weir =
        Weir::builder(&[unbound_ports.address(0), unbound_ports.address(1), cluster.bootstrap()]).config("").start();
    let topic = cluster.create_topic(&[2]);

    // Uses raw clients, because the retries of real clients would hide intermittent failures.
    for _ in 0..6 {
        let mut client = RawClient::connect(weir.bootstrap());
        client.stream().set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        assert_eq!(client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers.len(), 3);
    }
    assert_round_trip(Client::Librdkafka, &weir, &topic);
}

#[test]
fn broker_ports_work_immediately_after_restart() {
    let cluster = Cluster::shared();
    let mut weir = Weir::without_config(cluster);
    assert_round_trip(Client::Librdkafka, &weir, &cluster.create_topic(&[1001]));

    weir.restart_process();

    for id in [1001, 2, 1] {
        assert_port_routes_to_broker(cluster, &weir, id);
    }
}

#[test]
fn broker_ports_work_after_state_directory_loss() {
    let cluster = Cluster::shared();
    let mut weir = Weir::without_config(cluster);
    assert_round_trip(Client::Librdkafka, &weir, &cluster.create_topic(&[1001]));

    weir.kill_process();
    if weir.state_dir().exists() {
        fs::remove_dir_all(weir.state_dir()).unwrap();
    }
    weir.restart_process();

    for id in [1001, 2, 1] {
        assert_port_routes_to_broker(cluster, &weir, id);
    }
}

#[test]
fn saved_brokers_replace_unreachable_bootstrap() {
    let mut cluster = Cluster::start(&[1, 2]);
    let mut weir = Weir::builder(&[cluster.address(2)]).start();
    wait_until("the brokers to be saved", || {
        fs::read_to_string(weir.state_dir().join("brokers.json")).is_ok_and(|saved| saved.matches("host").count() == 2)
    });

    cluster.stop_broker(2);
    weir.restart_process();

    assert_port_routes_to_broker(&cluster, &weir, 1);
    assert_round_trip(Client::Librdkafka, &weir, &cluster.create_topic(&[1]));
}

#[test]
fn port_collision_is_detected_and_resolved_by_override() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1001]);
    let spare_ports = PortBlock::reserve();
    // With a range of two ports, brokers 1 and 1001 both map to the second.
    let two_ports = format!("{}-{}", spare_ports.address(0).port(), spare_ports.address(1).port());
    let start = |config: &str| {
        Weir::builder(&cluster.addresses()).env("WEIR__LISTEN__BROKER_PORTS", &two_ports).config(config).start()
    };

    let weir = start("");
    let brokers = RawClient::connect(weir.bootstrap()).call_api(&raw::build_metadata_request(&topic), 12).body.brokers;
    let unreachable = brokers.iter().filter(|broker| broker.host.ends_with(".invalid"));
    assert_eq!(unreachable.map(|broker| broker.node_id.0).collect::<Vec<_>>(), [1001]);
    assert!(weir.read_log().contains("listen.broker_port_overrides"));
    drop(weir);

    let weir = start(&format!("listen.broker_port_overrides = {{ 1001 = {} }}", spare_ports.address(2).port()));
    assert_round_trip(Client::Librdkafka, &weir, &topic);
}

#[track_caller]
fn assert_round_trip(client: Client, weir: &Weir, topic: &Topic) {
    client.build_produce_job(weir.bootstrap(), topic, "writer").max_records(20).run_client();
    let consumed = client.build_consume_job(weir.bootstrap(), topic, "reader").max_records(20).run_client();
    assert_eq!(consumed.sequences["writer"], SequenceSet::from(0..20));
}

/// Produces once, without retry, to a partition that only broker `id` leads.
#[track_caller]
fn assert_port_routes_to_broker(cluster: &Cluster, weir: &Weir, id: i32) {
    let topic = cluster.create_topic(&[id]);
    let request = build_produce(&topic, "probe", 0..1, 100);
    assert_eq!(RawClient::connect(weir.broker_address(id)).produce_and_get_error_code(&request), 0, "broker {id}");
    assert_eq!(cluster.open_log(&topic).read_sequences("probe"), [0]);
}
