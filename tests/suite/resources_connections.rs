//! A client that holds every connection slot, in weir or at the broker, does not lock out another client.

use std::io::Read;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest, IncrementalAlterConfigsRequest, MetadataRequest};
use weir_tests::{Client, Cluster, Listener, Msk, RawClient, Weir, raw, wait_until, wait_until_equal};

use crate::{build_produce, connect_from_host, count_closes, format_client_quota, wait_for_no_connections};

const LEAKING_HOST: u8 = 2;
const OTHER_HOST: u8 = 3;
const BROKER_LIMIT_REASON: &str = "broker_connection_limit";

/// Its limit is about 40 connections.
fn start_small_proxy(config: &str) -> Weir {
    Weir::builder(&Cluster::shared().addresses()).config(config).with_resource_limits("--nofile=320:320").start()
}

fn try_handshake(client: &mut RawClient) -> bool {
    client.try_call(&ApiVersionsRequest::default(), 0).is_ok()
}

fn is_served(client: &mut RawClient) -> bool {
    client.try_call(&MetadataRequest::default().with_topics(Some(Vec::new())), 12).is_ok()
}

/// Returns the connections whose handshake succeeded.
fn open_connections(count: usize, connect: impl Fn() -> RawClient) -> Vec<RawClient> {
    (0..count).map(|_| connect()).filter_map(|mut client| try_handshake(&mut client).then_some(client)).collect()
}

/// Opens ten connections, and returns how many are served while all are open.
fn count_served(connect: impl Fn() -> RawClient) -> usize {
    open_connections(10, connect).iter_mut().map(is_served).filter(|is_served| *is_served).count()
}

#[test]
fn silent_sockets_do_not_lock_out_other_clients() {
    let weir = start_small_proxy("");
    for address in [Cluster::shared().address(1), weir.broker_address(1)] {
        let mut established = open_connections(5, || connect_from_host(LEAKING_HOST, address));
        let _silent: Vec<_> = (0..150).map(|_| connect_from_host(LEAKING_HOST, address)).collect();
        let served = [OTHER_HOST, LEAKING_HOST].map(|host| count_served(|| connect_from_host(host, address)));
        assert_eq!((served, established.iter_mut().all(is_served)), ([10, 10], true), "{address}");
    }
    assert!(count_closes(&weir, "connection_limit") > 100.0);
}

#[test]
fn holders_are_told_apart_behind_load_balancer_and_nat() {
    let weir = start_small_proxy("listen.proxy_protocol_from = ['127.0.0.1']");
    let connect = |host: u8, client_id| {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        client.try_write(format!("PROXY TCP4 192.0.2.{host} 198.51.100.1 5000 9092\r\n").as_bytes()).unwrap();
        client
    };
    let _leaked = open_connections(80, || connect(LEAKING_HOST, "app"));
    assert_eq!(count_served(|| connect(OTHER_HOST, "app")), 10);
    let _leaked_again = open_connections(20, || connect(LEAKING_HOST, "app"));
    assert_eq!(count_served(|| connect(LEAKING_HOST, "job")), 10);
}

/// These clients skip the handshake, so their connections stay open until their writes have been admitted.
#[test]
fn closed_acks_0_connections_are_evicted_without_loss() {
    let (cluster, mut weir) = (Cluster::shared(), start_small_proxy(&format_client_quota("<default>", 1000)));
    let topics = [cluster.address(1), weir.broker_address(1)].map(|address| {
        let topic = cluster.create_topic(&[1]);
        for (sequence, client_id) in (0..90).zip(b"abcdefghi".iter().cycle()) {
            let mut client = connect_from_host(LEAKING_HOST, address).with_client_id([*client_id]);
            client.send_request(&build_produce(&topic, "job", sequence..sequence + 1, 50_000).with_acks(0), 12);
            thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(count_served(|| connect_from_host(OTHER_HOST, address)), 10, "{address}");
        topic
    });
    assert!(cluster.open_log(&topics[1]).read_sequences("job").len() < 90, "no write is being held");
    assert_eq!(count_closes(&weir, "dropped_writes"), 0.0);
    weir.terminate_process();
    topics.iter().for_each(|topic| cluster.open_log(topic).wait_for_sequences("job", 0..90));
}

#[test]
fn evicted_connection_receives_due_response() {
    let (cluster, weir) = (Cluster::shared(), start_small_proxy(""));
    let fetch = raw::build_fetch_request(&cluster.create_topic(&[1]), 0, 0).with_min_bytes(1).with_max_wait_ms(500);
    let mut consumers = open_connections(36, || connect_from_host(LEAKING_HOST, weir.broker_address(1)));
    consumers.iter_mut().for_each(|consumer| _ = consumer.send_request(&fetch, 12));
    // An evicted connection discards a request that it has not read yet.
    let count_fetches = || weir.scrape_metrics().sum_samples("weir_requests_total", &[("api", "Fetch")]) as usize;
    wait_until_equal("the fetches to be forwarded", consumers.len(), count_fetches);
    assert_eq!(count_served(|| connect_from_host(OTHER_HOST, weir.broker_address(1))), 10);

    assert!(consumers.iter_mut().all(|consumer| consumer.try_receive::<FetchRequest>().is_ok()));
    assert!(!consumers.iter_mut().all(is_served), "no connection was evicted");
}

#[test]
fn admin_port_flood_does_not_close_another_hosts_connection() {
    let weir = Weir::start(Cluster::shared(), "");
    let mut health_check = connect_from_host(OTHER_HOST, weir.admin_address());
    let mut flood: Vec<_> = (0..100).map(|_| connect_from_host(LEAKING_HOST, weir.admin_address())).collect();
    assert!(flood[50].try_receive_frame().is_err());

    let mut status_line = [0; 12];
    health_check.try_write(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    health_check.stream().read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 200");
}

fn set_broker_limit(address: SocketAddr, limit: usize) {
    let config = AlterableConfig::default()
        .with_name("max.connections.per.ip".into())
        .with_value(Some(limit.to_string().into()));
    let broker = AlterConfigsResource::default().with_resource_type(4).with_configs(vec![config]);
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![broker]);
    assert_eq!(connect_from_host(9, address).call_api(&request, 1).body.responses[0].error_code, 0);
}

#[test]
fn broker_limit_per_address_is_shared_fairly() {
    let mut cluster = Cluster::start_with_settings(&[1], "max.connections.per.ip=200");
    let (weir, topic) = (Weir::start(&cluster, ""), cluster.create_topic(&[1]));
    let _leaked = [cluster.address(1), weir.broker_address(1)].map(|address| {
        let leaked = open_connections(250, || connect_from_host(LEAKING_HOST, address));
        assert!(leaked.len() >= 195, "{}", leaked.len());
        assert_eq!(count_served(|| connect_from_host(OTHER_HOST, address)), 10, "{address}");
        leaked
    });
    assert!(count_closes(&weir, BROKER_LIMIT_REASON) >= 55.0);
    wait_until("a warning", || weir.read_log().contains("max.connections.per.ip"));

    // Another application on the leaking host, a client that sends no ApiVersions, and a real client that bootstraps.
    let connect = |host| connect_from_host(host, weir.broker_address(1));
    let mut connections = open_connections(20, || connect(LEAKING_HOST));
    assert_eq!(count_served(|| connect(LEAKING_HOST).with_client_id("job")), 10);
    connections.extend(open_connections(20, || connect(LEAKING_HOST)));
    assert_eq!(connect(OTHER_HOST).produce_and_get_error_code(&build_produce(&topic, "raw", 0..1, 10)), 0);
    connections.extend(open_connections(20, || connect(LEAKING_HOST)));
    let produced = Client::Librdkafka.build_produce_job(weir.bootstrap(), &topic, "real").max_records(10).run_client();
    assert!(produced.acked.len() == 10 && produced.errors.is_empty(), "{produced:?}");

    set_broker_limit(cluster.address(1), 400);
    wait_until("the new limit", || is_served(&mut connect_from_host(LEAKING_HOST, cluster.address(1))));
    let close_count = count_closes(&weir, BROKER_LIMIT_REASON);
    connections.extend(open_connections(100, || connect(LEAKING_HOST)));
    assert!(connections.iter_mut().rev().take(100).all(is_served));

    // The broker closes connections for other reasons: an ApiVersions request with no body, and a restart.
    let mut malformed = connect(OTHER_HOST);
    malformed.try_write(&[0, 0, 0, 11, 0, 18, 0, 3, 0, 0, 0, 1, 0, 0, 0]).unwrap();
    assert!(malformed.try_receive_frame().is_err());
    thread::scope(|scope| {
        let restart = scope.spawn(|| (cluster.stop_broker(1), cluster.start_broker(1)));
        while !restart.is_finished() {
            try_handshake(&mut connect(OTHER_HOST));
            thread::sleep(Duration::from_millis(20));
        }
    });
    drop((connections, _leaked));
    wait_for_no_connections(&weir);
    assert_eq!(count_closes(&weir, BROKER_LIMIT_REASON), close_count);
}

#[test]
#[ignore = "starts a broker of its own"]
fn broker_limit_is_shared_fairly_with_tls_and_sasl() {
    let msk = Msk::builder().settings("max.connections.per.ip=40").start_cluster();
    for listener in [Listener::SaslSsl, Listener::SaslPlaintext] {
        let weir = msk.plaintext_proxy_builder(listener, "").start();
        let log_in = |client: &mut RawClient| {
            client.login_plain(Msk::USERS[0], &Msk::get_password(Msk::USERS[0])).error_code == 0
        };
        // The proxy learns the broker's address from a client that has logged in.
        let mut bootstrap = RawClient::connect(weir.bootstrap());
        assert!(log_in(&mut bootstrap) && is_served(&mut bootstrap));
        let connect = |host| connect_from_host(host, weir.broker_address(1));
        let leaked = open_connections(50, || connect(LEAKING_HOST));
        let mut others = open_connections(10, || connect(OTHER_HOST));
        assert!(others.iter_mut().all(log_in));
        assert!(leaked.len() > 30 && others.len() == 10 && others.iter_mut().all(is_served), "{listener:?}");
        assert!(count_closes(&weir, BROKER_LIMIT_REASON) >= 10.0);
    }
}
