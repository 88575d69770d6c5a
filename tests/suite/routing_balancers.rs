//! Client addresses behind a PROXY protocol load balancer and over IPv6.

use std::io::Write;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use weir_tests::{Client, Cluster, LoadBalancer, NetworkNamespace, PortBlock, RawClient, Weir, raw, wait_until};

use crate::{format_client_quota, is_rejected};

const SINGLE_CONNECTION_QUOTA: &str = "[[quota]]\nip = '<default>'\nmax_connections = 1\n";

/// Connects and sends `header` one byte at a time.
fn connect_with_proxy_header(weir: &Weir, header: &str) -> RawClient {
    let mut client = RawClient::connect(weir.bootstrap());
    for byte in header.bytes() {
        let _ = client.stream().write_all(&[byte]);
        sleep(Duration::from_micros(200));
    }
    client
}

#[test]
fn trusted_proxy_header_sets_client_address() {
    let weir = Weir::start(
        Cluster::shared(),
        &format!("listen.proxy_protocol_from = '127.0.0.0/8'\n{SINGLE_CONNECTION_QUOTA}"),
    );
    let topic = Cluster::shared().create_topic(&[1]);
    let mut first = connect_with_proxy_header(&weir, "PROXY TCP4 192.0.2.7 198.51.100.1 5000 9092\r\n");
    assert_eq!(first.call_api(&raw::build_metadata_request(&topic), 12).body.brokers[0].host.as_str(), "198.51.100.1");

    // Sends the header and a request in one segment.
    let mut second = RawClient::connect(weir.bootstrap());
    let request = second.encode_frame(&raw::build_metadata_request(&topic), 12);
    second.try_write(&[b"PROXY TCP6 2001:db8::7 2001:db8::1 5000 9092\r\n", &request[..]].concat()).unwrap();
    assert_eq!(
        second.receive_response::<kafka_protocol::messages::MetadataRequest>().body.brokers[0].host.as_str(),
        "2001:db8::1"
    );

    assert!(is_rejected(Ok(connect_with_proxy_header(&weir, "PROXY TCP6 ::ffff:192.0.2.7 ::1 5001 9092\r\n"))));
    weir.wait_for_close("connection_quota");
    assert!(weir.read_log().contains("client=192.0.2.7:5001"), "{}", weir.read_log());
    assert!(!is_rejected(Ok(connect_with_proxy_header(&weir, "PROXY UNKNOWN\r\n"))));
}

#[test]
fn proxy_header_is_required_only_from_trusted_sources() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "listen.proxy_protocol_from = ['127.0.0.1']");
    for (header, cause) in [("", "did not start with a PROXY protocol header"), ("PROXY TCP4 a b 1 2\r\n", "malformed")]
    {
        assert!(is_rejected(Ok(connect_with_proxy_header(&weir, header))));
        wait_until(cause, || weir.read_log().contains(cause));
    }

    // With this `max_request_size`, the first four bytes of a v2 header are a valid frame size.
    let config = "listen.proxy_protocol_from = ['10.0.0.0/8']\nlisten.max_request_size = '256MiB'";
    for version in ["send-proxy", "send-proxy-v2"] {
        let (weir, ports) = (Weir::start(cluster, config), PortBlock::reserve());
        let _balancer = LoadBalancer::start(ports.address(0), &[weir.bootstrap()], version);
        assert!(is_rejected(RawClient::try_connect(ports.address(0))));
        weir.wait_for_close("proxy_protocol");
        assert!(weir.read_log().contains("not in listen.proxy_protocol_from"));
        assert!(!is_rejected(RawClient::try_connect(weir.bootstrap())));
    }
}

#[test]
fn ipv6_clients_work_and_ip_quota_spans_routes() {
    NetworkNamespace::run_test(|network| {
        let cluster = Cluster::start(&[1]);
        let create_builder = || Weir::builder(&cluster.addresses());
        let weir = create_builder().listen_at("[::]:9092").config(&format_client_quota("<default>", 1_000_000)).start();
        // kafkajs cannot parse an IPv6 literal in its bootstrap list.
        network.set_hosts("::1 weir.test");
        for client in Client::MATRIX {
            let topic = cluster.create_topic(&[1]);
            let produced =
                client.build_produce_job("weir.test:9092", &topic, client.name()).max_records(20).run_client();
            assert_eq!(
                cluster.open_log(&topic).read_sequences(client.name()),
                (0..20).collect::<Vec<_>>(),
                "{produced:?}"
            );
        }
        let topic = cluster.create_topic(&[1]);
        for host in ["::1", "127.0.0.1"] {
            let mut client = RawClient::connect(SocketAddr::new(host.parse().unwrap(), 9092));
            assert_eq!(client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers[0].host.as_str(), host);
        }

        network.add_client_host();
        let rules = ["10.8.0.2", "FD00:8:0::2"].map(|ip| SINGLE_CONNECTION_QUOTA.replace("<default>", ip)).concat();
        let config = format!("listen.proxy_protocol_from = ['10.9.0.0/16']\n{rules}");
        let weir = (drop(weir), create_builder().listen_at("[::]:9093").config(&config).start()).1;
        let server = ["10.9.0.1:9093".parse().unwrap()];
        let frontends =
            [("10.8.0.1", 9001), ("fd00:8::1", 9002)].map(|(ip, port)| SocketAddr::new(ip.parse().unwrap(), port));
        let _balancers = [
            LoadBalancer::start(frontends[0], &server, "send-proxy"),
            LoadBalancer::start(frontends[1], &server, "send-proxy-v2"),
        ];
        network.run_on_client_host(|| {
            for frontend in frontends {
                let mut first = RawClient::connect(frontend);
                first.call_api(&raw::build_metadata_request(&topic), 12);
                assert!(is_rejected(RawClient::try_connect(frontend)));
                assert!(is_rejected(RawClient::try_connect(SocketAddr::new(frontend.ip(), 9093))));
            }
        });
        let get_rejection_count =
            || weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "connection_quota")]);
        wait_until("four rejections to be counted", || get_rejection_count() == 4.0);
    });
}
