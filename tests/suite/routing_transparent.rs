//! Transparent routing, where clients use the brokers' own addresses. Each test runs in its own network namespace.

use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};

use kafka_protocol::messages::{ApiVersionsRequest, DescribeClusterRequest, FindCoordinatorRequest};
use weir_tests::{
    CertificateAuthority, Client, Kubernetes, Listener, LoadBalancer, Msk, NetworkNamespace, RawClient, Role,
    ScramMechanism, Weir, raw, wait_until,
};

use crate::{
    NOT_LEADER_OR_FOLLOWER, assert_throttled_round_trip, build_produce, format_user_quota, get_charged_users,
    is_rejected,
};

fn format_broker_endpoint(id: i32, port: u16) -> String {
    format!("{}:{port}", Msk::get_broker_host(id).0)
}

fn get_broker_address(id: i32, port: u16) -> SocketAddr {
    (Msk::get_broker_host(id).1, port).into()
}

fn connect_as_alice(address: SocketAddr) -> RawClient {
    let mut client = RawClient::connect(address);
    assert_eq!(client.login_plain("alice", &Msk::get_password("alice")).error_code, 0);
    client
}

/// The Java client uses AWS_MSK_IAM, which these brokers accept only if it is signed for their own hostname.
fn assert_iam_clients_are_throttled(msk: &Msk, weir: &Weir, trusted_authority: &CertificateAuthority) {
    for client in Client::ALL {
        let (topic, role, bootstrap) =
            (msk.cluster().create_topic(&[1, 2]), Role::with_unique_name("app"), format_broker_endpoint(1, 9098));
        let produce = client.build_produce_job(&bootstrap, &topic, client.name()).with_tls(trusted_authority).with_iam(
            msk.sts(),
            &role,
            "app",
        );
        let consume = client.build_consume_job(&bootstrap, &topic, client.name()).with_tls(trusted_authority).with_iam(
            msk.sts(),
            &role,
            "app",
        );
        assert_throttled_round_trip(&topic, produce, consume);
        assert_eq!(get_charged_users(weir, client.name()), [role.session_arn("app")]);
    }
    let logins = msk.read_iam_logins();
    assert!(logins.iter().all(|login| login.is_accepted()), "{logins:?}");
    assert!([1, 2].iter().all(|id| logins.iter().any(|login| login.host == Msk::get_broker_host(*id).0)), "{logins:?}");
}

#[test]
fn redirect_sidecar_passes_strict_iam_host_check() {
    NetworkNamespace::run_test(|network| {
        let (msk, private_authority) =
            (Msk::builder().with_dedicated_hosts(network, &[1, 2]).start_cluster(), CertificateAuthority::generate());
        let (namespace, server_certificate) = (
            Kubernetes::shared().create_namespace("orders"),
            private_authority.issue_server_certificate(&[Msk::HOST_PATTERN]),
        );
        let secret = format!(
            "create secret tls orders-weir-tls --cert={} --key={}",
            server_certificate.cert_file.display(),
            server_certificate.key_file.display()
        );
        let run_kubectl = |args: &str| namespace.run_kubectl(&args.split(' ').collect::<Vec<_>>(), "").unwrap();
        run_kubectl(&secret);
        run_kubectl("apply --validate=strict --filename=deploy/sidecar/redirect.yaml");
        let deployment = namespace.get_object("deployment/orders").unwrap();
        assert!(namespace.admit_pod(&deployment).unwrap_err().contains("NET_ADMIN"));
        run_kubectl("label --overwrite namespace orders pod-security.kubernetes.io/enforce=privileged");
        wait_until("the label to take effect", || namespace.admit_pod(&deployment).is_ok());

        let [redirect, sidecar] = ["redirect", "weir"].map(|name| namespace.prepare_container(&deployment, name));
        let nft = format!("setpriv --bounding-set=-all,+net_admin nft {}", redirect.args.join(" "));
        network.run_script(&format!("{nft}; {nft}"));
        let start = |wrapper| {
            let builder = Weir::builder(&[format_broker_endpoint(1, 9098)])
                .listen_at("127.0.0.1:19092")
                .with_single_port()
                .with_wrapper(wrapper);
            builder.args(&sidecar.args).env("SSL_CERT_FILE", msk.authority().ca_file().to_str().unwrap()).start()
        };
        let user = &deployment["spec"]["template"]["spec"]["initContainers"][1]["securityContext"]["runAsUser"];
        let weir = start(NetworkNamespace::build_user_wrapper(user.as_u64().unwrap()));
        weir.run_cli(&["quota", "set", "--user", "<default>", "producer_byte_rate=40000"]).unwrap();
        assert_iam_clients_are_throttled(&msk, &weir, &private_authority);

        let connect = |port| {
            RawClient::try_connect_tls(
                get_broker_address(1, port),
                &Msk::get_broker_host(1).0,
                &private_authority,
                None,
            )
        };
        let mut client = connect(9098).unwrap();
        let other_broker_payload = msk.sts().sign_iam_payload(
            &msk.sts().assume_role(&Role::with_unique_name("app"), "app"),
            &Msk::get_broker_host(2).0,
        );
        let error_message = client.perform_login("AWS_MSK_IAM", other_broker_payload).error_message.unwrap();
        assert!(
            error_message.contains("Hostname verification failed"),
            "expected a strict host check: {error_message}"
        );
        // Simulates a client configured to send the same SNI to every broker.
        let connect_with_sni =
            |name: &str| RawClient::try_connect_tls(get_broker_address(2, 9098), name, &private_authority, None);
        let token = raw::build_oauth_message(
            "",
            &msk.sts().sign_iam_token(&msk.sts().assume_role(&Role::with_unique_name("app"), "app")),
        );
        let mut client = connect_with_sni(&Msk::get_broker_host(1).0).unwrap();
        assert_eq!(client.perform_login("OAUTHBEARER", token).error_code, 0);
        assert_eq!(
            client.produce_and_get_error_code(&build_produce(&msk.cluster().create_topic(&[2]), "w", 0..1, 10)),
            0
        );
        assert!(is_rejected(connect_with_sni(&Msk::get_broker_host(3).0)), "an unknown SNI must be rejected");
        assert!(is_rejected(connect(9096)), "another broker listener must not bypass the proxy");
        weir.wait_for_close("not_a_broker");

        drop(weir);
        let redirected_proxy = start(Vec::new());
        assert!(is_rejected(connect(9098)));
        redirected_proxy.wait_for_close("loop");
        assert!(redirected_proxy.read_log().contains("exempt weir's user from the redirect"));
    });
}

#[test]
fn dns_routing_survives_restart_and_detects_loops() {
    NetworkNamespace::run_test(|network| {
        let msk = Msk::builder().with_dedicated_hosts(network, &[1, 2]).start_cluster();
        let format_hosts = |ip: &str| format!("{ip} {} {}", Msk::get_broker_host(1).0, Msk::get_broker_host(2).0);
        network.set_hosts(&format_hosts("10.9.0.7"));
        // weir and the brokers share a CA, so certificate verification cannot prevent a loop; weir must detect it.
        let start = |listen, hosts: &str, certificate_name| {
            let config = format!(
                "listen.transparent = true\nupstream.tls.ca_file = {:?}\n{}{}",
                msk.authority().ca_file(),
                msk.authority().issue_server_certificate(&[certificate_name]).to_listener_config(),
                format_user_quota("<default>", 40_000)
            );
            let builder = Weir::builder(&[format_broker_endpoint(1, 9098)]).listen_at(listen).with_single_port();
            builder.with_wrapper(network.build_hosts_wrapper(hosts)).config(&config).start()
        };
        // As with a Kubernetes Service, clients connect to a different port than the proxy listens on.
        let service = LoadBalancer::start("10.9.0.7:9098".parse().unwrap(), &["10.9.0.8:19092".parse().unwrap()], "");
        let mut weir = start("10.9.0.8:19092", &Msk::render_hosts_file(&[1, 2]), Msk::HOST_PATTERN);
        assert_iam_clients_are_throttled(&msk, &weir, msk.authority());
        weir.run_doctor().unwrap();

        let (topic, role) = (msk.cluster().create_topic(&[2]), Role::with_unique_name("app"));
        let job = Client::Java
            .build_produce_job(format_broker_endpoint(1, 9098), &topic, "w")
            .with_tls(msk.authority())
            .with_iam(msk.sts(), &role, "app");
        let mut writer = job.record_size(50).rate(100).max_records(400).spawn_client();
        writer.wait_for_records(20);
        weir.kill_process();
        fs::remove_dir_all(weir.state_dir()).unwrap();
        weir.restart_process();
        assert_eq!(writer.wait_for_report().acked.len(), 400);
        assert!(msk.cluster().open_log(&topic).read_sequences("w").into_iter().eq(0..400));
        assert!(
            msk.read_iam_logins().iter().all(|login| login.is_accepted()),
            "a login was routed to the wrong broker"
        );

        let connect =
            |name: &str| RawClient::try_connect_tls("10.9.0.7:9098".parse().unwrap(), name, msk.authority(), None);
        assert!(is_rejected(connect(&Msk::get_broker_host(3).0)));
        weir.wait_for_close("not_a_broker");

        drop(weir);
        let weir = start("10.9.0.8:19092", &format_hosts("10.9.0.7"), Msk::HOST_PATTERN);
        assert!(is_rejected(connect(&Msk::get_broker_host(1).0)));
        weir.wait_for_close("loop");
        assert!(weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[]) < 10.0);
        assert!(weir.run_doctor().unwrap_err().contains("may have looped back to a weir proxy"));

        drop((weir, service));
        let weir = start("10.9.0.7:9098", &format_hosts("10.9.0.7"), "other.test");
        let output_text = weir.run_doctor().unwrap_err();
        assert!(
            output_text.contains("weir's own listener") && output_text.contains("certificate for the brokers' names"),
            "{output_text}"
        );
    });
}

#[test]
fn gateway_forwards_only_to_cluster_addresses() {
    NetworkNamespace::run_test(|network| {
        let msk = Msk::builder().with_dedicated_hosts(network, &[1, 6]).start_cluster();
        let [first, second] = [1, 6].map(|id| get_broker_address(id, 9092));
        let dual_hosts =
            format!("{}{} all.test\n{} all.test", Msk::render_hosts_file(&[1, 6]), first.ip(), second.ip());
        network.set_hosts(&dual_hosts);
        network.add_client_host();
        for tables in ["iptables", "ip6tables"] {
            network
                .run_script(&format!("{tables} -t nat -A PREROUTING -i gateway -p tcp -j REDIRECT --to-ports 19092"));
        }
        let config = format!("listen.transparent = true\n{}", format_user_quota("alice", 40_000));
        let weir = Weir::builder(&["all.test:9092"]).listen_at("[::]:19092").with_single_port().config(&config).start();
        let topic = msk.cluster().create_topic(&[1, 6]);
        let build_request = |partition| raw::build_produce_request(&topic, partition, raw::build_batch("w", 0..1, 10));

        // No broker has been discovered yet, and the bootstrap hostname resolves to both.
        let mut clients = network.run_on_client_host(|| [first, second].map(connect_as_alice));
        let errors = clients
            .each_mut()
            .map(|client| [0, 1].map(|partition| client.produce_and_get_error_code(&build_request(partition))));
        assert_eq!(errors, [[0, NOT_LEADER_OR_FOLLOWER], [NOT_LEADER_OR_FOLLOWER, 0]]);
        assert_eq!(
            weir.read_log().matches("serving a broker").count(),
            2,
            "both brokers must be discovered without a client's Metadata request"
        );

        let collect_responses = |client: &mut RawClient| {
            let coordinator = FindCoordinatorRequest::default().with_key("group".into());
            wait_until("a coordinator", || client.call_api(&coordinator, 3).body.error_code == 0);
            let mut metadata_brokers = client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers;
            let mut cluster_brokers = client.call_api(&DescribeClusterRequest::default(), 1).body.brokers;
            metadata_brokers.sort_by_key(|broker| broker.node_id);
            cluster_brokers.sort_by_key(|broker| broker.broker_id);
            (
                metadata_brokers,
                cluster_brokers,
                client.call_api(&coordinator, 3).body.host,
                client.call_api(&build_request(1), 12).body.node_endpoints,
                client.call_api(&raw::build_fetch_request(&topic, 1, 0), 18).body.node_endpoints,
                client
                    .call_api(&ApiVersionsRequest::default(), 0)
                    .body
                    .api_keys
                    .into_iter()
                    .find(|api| api.api_key == 1),
            )
        };
        let direct = collect_responses(&mut connect_as_alice(first));
        assert_eq!((direct.3.len(), direct.4.len()), (1, 1), "Produce and Fetch must each have a leader hint");
        assert_eq!(collect_responses(&mut clients[0]), direct);

        for client in Client::ALL {
            let (topic, bootstrap, password) =
                (msk.cluster().create_topic(&[1, 6]), format_broker_endpoint(6, 9092), Msk::get_password("alice"));
            let produce = client.build_produce_job(&bootstrap, &topic, client.name()).with_sasl_scram(
                ScramMechanism::Sha512,
                "alice",
                &password,
            );
            let consume = client.build_consume_job(&bootstrap, &topic, client.name()).with_sasl_scram(
                ScramMechanism::Sha512,
                "alice",
                &password,
            );
            let (produce, consume) = (
                produce.with_property("broker.address.family", "any"),
                consume.with_property("broker.address.family", "any"),
            );
            network.run_on_client_host(|| assert_throttled_round_trip(&topic, produce, consume));
            assert_eq!(get_charged_users(&weir, client.name()), ["alice"]);
        }

        let other_listeners = ["10.9.2.1:9092", "10.9.1.1:8080", "[fd00:9:2::1]:9092"]
            .map(|endpoint| TcpListener::bind(endpoint).unwrap());
        let local_addresses = ["10.8.0.1:19092".parse().unwrap(), msk.address(Listener::Ssl, 1)];
        for address in other_listeners.iter().map(|listener| listener.local_addr().unwrap()).chain(local_addresses) {
            assert!(network.run_on_client_host(|| is_rejected(RawClient::try_connect(address))), "{address}");
            wait_until("the rejection to be logged", || {
                weir.read_log().contains(&format!("{address} is not known to be a broker"))
            });
        }
        for other_listener in other_listeners {
            other_listener.set_nonblocking(true).unwrap();
            assert_eq!(other_listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        }

        // An address is rejected once no broker hostname resolves to it.
        network.set_hosts(&Msk::render_hosts_file(&[1]));
        assert!(network.run_on_client_host(|| is_rejected(RawClient::try_connect(second))));

        network.set_hosts(&dual_hosts);
        network.run_script("iptables -t nat -A OUTPUT -p tcp --dport 9092 -j REDIRECT --to-ports 19092");
        assert!(is_rejected(RawClient::try_connect(first)));
        weir.wait_for_close("loop");
        assert!(weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "loop")]) < 5.0);
    });
}
