//! A signing sidecar on the mock MSK cluster's Serverless profile.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::thread;

use kafka_protocol::messages::{ApiVersionsRequest, MetadataRequest};
use weir_tests::{Client, NetworkNamespace, RawClient, Role, SequenceSet, ServerlessMsk, Weir};

const BROKER_IDS: [i32; 49] = ServerlessMsk::BROKER_IDS;

/// A single test, because each network namespace needs its own broker.
#[test]
fn signing_sidecar_reaches_every_serverless_broker() {
    NetworkNamespace::run_test(|network| {
        let (cluster, role) = (ServerlessMsk::start(network), Role::with_unique_name("serverless"));
        let msk = cluster.backend();
        let config =
            format!("upstream.tls.ca_file = {:?}\nupstream.iam.role_arn = '{}'", msk.authority().ca_file(), role.arn());
        let builder = Weir::builder(&[ServerlessMsk::get_bootstrap_address()]).with_single_port();
        let mut weir = builder.envs(msk.sts().env()).config(&config).start();

        let ports = list_broker_ports(&weir);
        assert_eq!(BTreeSet::from_iter(ports.values()).len(), BROKER_IDS.len(), "{ports:?}");
        for id in BROKER_IDS {
            let has_lower_collision = BROKER_IDS.iter().any(|other| *other < id && other % 97 == id % 97);
            assert_eq!(i32::from(ports[&id]) != 19100 + id % 97, has_lower_collision, "broker {id}");
        }
        assert_produces_to_every_leader(&cluster, &weir);
        let logins = msk.read_session_logins(&role.session_arn("weir"));
        for host in BROKER_IDS.map(ServerlessMsk::get_broker_host) {
            assert!(logins.iter().any(|login| login.host == host && login.is_accepted()), "no login for {host}");
        }

        let output = weir.run_doctor().unwrap();
        assert!(output.contains("yes   Signing sidecar") && output.contains("served on a free port"), "{output}");

        weir.restart_process();
        assert_eq!(list_broker_ports(&weir), ports);
        assert_survives_connection_burst(&cluster, &ports);
    });
}

fn list_broker_ports(weir: &Weir) -> BTreeMap<i32, u16> {
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    let brokers = RawClient::connect(weir.bootstrap()).call_api(&request, 11).body.brokers;
    brokers.iter().map(|broker| (broker.node_id.0, broker.port as u16)).collect()
}

fn assert_produces_to_every_leader(cluster: &ServerlessMsk, weir: &Weir) {
    let (backend, record_count) = (cluster.backend().cluster(), 2 * BROKER_IDS.len() as u64);
    let topic = backend.create_topic(&BROKER_IDS.map(|_| 1));
    let job = Client::Java.build_produce_job(weir.bootstrap(), &topic, "app").partitions(0..topic.partitions);
    let produced = job.max_records(record_count).run_client();

    assert_eq!(produced.acked, SequenceSet::from(0..record_count), "{produced:?}");
    let mut stored_sequences = backend.open_log(&topic).read_sequences("app");
    stored_sequences.sort_unstable();
    assert_eq!(stored_sequences, produced.acked.to_vec());
    assert_eq!(cluster.take_produce_targets(), (0..).zip(BROKER_IDS).collect());
}

/// Lowers the rate, as if the cluster's other clients used most of it. The clients here do not retry.
fn assert_survives_connection_burst(cluster: &ServerlessMsk, ports: &BTreeMap<i32, u16>) {
    let rejected_count = cluster.get_rejected_count();
    cluster.set_connects_per_second(25);
    thread::scope(|scope| {
        for port in ports.values() {
            let address = SocketAddr::from(([127, 0, 0, 1], *port));
            scope.spawn(move || RawClient::connect(address).call_api(&ApiVersionsRequest::default(), 0));
        }
    });
    assert!(cluster.get_rejected_count() > rejected_count, "the cluster's connection rate limit was never reached");
}
