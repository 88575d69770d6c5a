//! SNI routing: all brokers behind one TLS port.

use weir_tests::{
    CertificateAuthority, Client, Cluster, Listener, LoadBalancer, Msk, NetworkNamespace, RawClient, Weir, raw,
};

use crate::{
    NOT_LEADER_OR_FOLLOWER, assert_throttled_round_trip, format_client_quota, is_rejected, produce_and_get_user,
};

fn format_sni_config(authority: &CertificateAuthority) -> String {
    authority.issue_server_certificate(&["*.weir.test", "127.0.0.1"]).to_listener_config()
        + "listen.sni.advertised_host = 'b-{id}.weir.test'\n"
}

#[test]
fn sni_routes_to_broker_or_bootstrap() {
    let (cluster, authority) = (Cluster::shared(), CertificateAuthority::generate());
    let weir = Weir::builder(&[cluster.bootstrap()]).with_single_port().config(&format_sni_config(&authority)).start();
    let connect = |name: &str| RawClient::try_connect_tls(weir.bootstrap(), name, &authority, None);
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);

    // A client that connects to an IP address sends no SNI.
    for name in ["kafka.weir.test", "127.0.0.1"] {
        let mut brokers = connect(name).unwrap().call_api(&raw::build_metadata_request(&topic), 12).body.brokers;
        brokers.sort_by_key(|broker| broker.node_id);
        let advertised = brokers.iter().map(|broker| format!("{}:{}", broker.host, broker.port));
        assert!(advertised.eq(Cluster::SHARED_IDS.map(|id| format!("b-{id}.weir.test:{}", weir.bootstrap().port()))));
    }
    for (name, errors) in [
        ("B-2.Weir.Test", [NOT_LEADER_OR_FOLLOWER, 0, NOT_LEADER_OR_FOLLOWER]),
        ("b-1001.weir.test", [NOT_LEADER_OR_FOLLOWER, NOT_LEADER_OR_FOLLOWER, 0]),
    ] {
        let mut client = connect(name).unwrap();
        assert_eq!(
            [0, 1, 2].map(|partition| client.produce_and_get_error_code(&raw::build_produce_request(
                &topic,
                partition,
                raw::build_batch("w", 0..1, 10)
            ))),
            errors
        );
    }
    assert!(is_rejected(connect("b-7.weir.test")));
    weir.wait_for_close("unreachable");
    assert!(weir.read_log().contains("no broker in the cluster is known to have id 7"));
}

#[test]
fn sni_broker_is_discovered_over_client_connection() {
    let msk = Msk::shared();
    let builder = Weir::builder(&[msk.bootstrap(Listener::SaslPlaintext)]).with_single_port();
    let weir = builder.config(&format_sni_config(msk.authority())).start();
    let log_in = || {
        let mut client = RawClient::try_connect_tls(weir.bootstrap(), "b-1.weir.test", msk.authority(), None).unwrap();
        assert_eq!(client.login_plain("alice", &Msk::get_password("alice")).error_code, 0);
        client
    };
    assert!(is_rejected(Ok(log_in())));
    weir.wait_for_close("scouted");
    assert_eq!(produce_and_get_user(&weir, &mut log_in(), &msk.cluster().create_topic(&[1])), "alice");
}

#[test]
fn load_balanced_proxies_fail_over_without_loss() {
    NetworkNamespace::run_test(|network| {
        let (cluster, authority) = (Cluster::start(&[1, 98]), CertificateAuthority::generate());
        network.set_hosts("10.9.0.7 kafka.weir.test b-1.weir.test b-98.weir.test");
        let config = format_sni_config(&authority) + "listen.proxy_protocol_from = ['127.0.0.1']\n";
        let start = |extra_settings: &str| {
            let config = format!("{config}{extra_settings}\n{}", format_client_quota("<default>", 40_000));
            Weir::builder(&[cluster.bootstrap()]).with_single_port().config(&config).start()
        };
        // The first proxy takes its advertised port from the PROXY protocol header.
        let mut proxies = ["", "listen.sni.advertised_port = 443"].map(start);
        let sockets = network.run_script("ss --listening --tcp --processes --no-header");
        assert_eq!(
            sockets.matches(&format!("pid={},", proxies[0].process().id())).count(),
            2,
            "expected only the TLS port and the admin port"
        );
        let servers = proxies.each_ref().map(Weir::bootstrap);
        let _balancer = LoadBalancer::start("10.9.0.7:443".parse().unwrap(), &servers, "send-proxy-v2 check");
        let bootstrap = "kafka.weir.test:443";

        for client in Client::ALL {
            let topic = cluster.create_topic(&[1, 98]);
            let produce = client.build_produce_job(bootstrap, &topic, client.name()).with_tls(&authority);
            assert_throttled_round_trip(
                &topic,
                produce,
                client.build_consume_job(bootstrap, &topic, client.name()).with_tls(&authority),
            );
        }
        let output_text = proxies[1].run_doctor().unwrap();
        assert!(
            output_text.contains("Advertised address b-98.weir.test:443 for broker 98 is reachable"),
            "{output_text}"
        );

        let topic = cluster.create_topic(&[1, 98]);
        let build_job = |client: Client| {
            client.build_produce_job(bootstrap, &topic, client.name()).with_tls(&authority).partitions([0, 1])
        };
        let mut writers =
            Client::ALL.map(|client| build_job(client).record_size(50).rate(100).max_records(600).spawn_client());
        writers.iter_mut().for_each(|writer| writer.wait_for_records(50));
        proxies[0].terminate_process();
        for (client, mut writer) in Client::ALL.into_iter().zip(writers) {
            assert_eq!(writer.wait_for_report().acked.len(), 600);
            let mut logged = cluster.open_log(&topic).read_sequences(client.name());
            logged.sort_unstable();
            assert!(logged.into_iter().eq(0..600), "{client:?}");
        }
        assert!(
            proxies.iter().all(|proxy| !proxy.read_log().contains("WARN")),
            "a health check was logged as a warning"
        );

        network.set_hosts("10.9.0.7 b-1.weir.test");
        assert!(
            proxies[1].run_doctor().unwrap_err().contains("Correct listen.sni.advertised_host, or add the name to DNS")
        );
    });
}
