//! Client-side and broker-side TLS, and principals derived from certificates.

use std::fs;
use std::time::Duration;

use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{
    Certificate, CertificateAuthority, Client, Cluster, Listener, Msk, RawClient, SequenceSet, Weir, create_temp_dir,
    wait_until,
};

use crate::{
    build_produce, format_client_quota, format_user_quota, get_charged_users, produce_and_get_user,
    receive_produce_error, start_tls_proxy,
};

fn format_client_ca(authority: &CertificateAuthority) -> String {
    format!("listen.tls.client_ca_file = {:?}\n", authority.ca_file())
}

fn is_served(client: std::io::Result<RawClient>) -> bool {
    client.and_then(|mut client| client.try_call(&ApiVersionsRequest::default(), 0)).is_ok()
}

#[test]
fn certificate_principal_matches_broker_format() {
    let (msk, topic) = (Msk::shared(), Cluster::shared().create_topic(&[1]));
    let authority = msk.authority();
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), &format_client_ca(authority));
    let subjects: [&[(&str, &str)]; 4] = [
        &[
            ("C", "US"),
            ("O", "Acme, Inc."),
            ("OU", "a=b#c"),
            ("serialNumber", "42"),
            ("CN", "José"),
            ("emailAddress", "a@example.com"),
        ],
        &[
            ("DC", "com"),
            ("DC", "example"),
            ("UID", "u1"),
            ("title", "t"),
            ("STREET", "1 Way"),
            ("ST", "x"),
            ("L", "y"),
        ],
        &[("CN", "  <a>+\"b\";\\ c  ")],
        &[("CN", "#日本")],
    ];
    for subject in subjects {
        let certificate = authority.issue_client_certificate_with_subject(subject);
        let connect = |address| RawClient::connect_tls(address, authority, Some(&certificate));
        let broker_principal = connect(msk.address(Listener::Ssl, 1)).try_get_principal().unwrap();
        assert_eq!(
            format!("User:{}", produce_and_get_user(&weir, &mut connect(weir.broker_address(1)), &topic)),
            broker_principal
        );
    }
}

#[test]
fn mtls_clients_are_throttled_by_certificate_principal() {
    let (cluster, authority) = (Cluster::shared(), CertificateAuthority::generate());
    let config = format_client_ca(&authority) + &format_user_quota("<default>", 300_000);
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost", "127.0.0.1"]), &config);
    let runs = Client::ALL.map(|client| {
        let (topic, name) = (cluster.create_topic(&[2]), format!("{client:?}"));
        let certificate = authority.issue_client_certificate(&name);
        let job = client
            .build_produce_job(weir.bootstrap(), &topic, &name)
            .with_tls(&authority)
            .with_client_certificate(&certificate);
        (job.with_property("batch.size", 30_000).max_records(3000).spawn_client(), client, topic, name, certificate)
    });
    for (mut producer, client, topic, name, certificate) in runs {
        let produced = producer.wait_for_report();
        assert!(produced.throttle_max_ms > 0.0, "{produced:?}");
        assert_eq!(get_charged_users(&weir, &name), [format!("CN={name}")]);
        let consumed = client
            .build_consume_job(weir.bootstrap(), &topic, &name)
            .with_tls(&authority)
            .with_client_certificate(&certificate)
            .max_records(600)
            .run_client();
        assert!(consumed.throttle_max_ms > 0.0 && consumed.gaps == 0, "{consumed:?}");
        assert_eq!(produced.acked, SequenceSet::from(0..3000));
        assert_eq!(cluster.open_log(&topic).read_sequences(&name), produced.acked.to_vec());
    }
    assert_eq!(weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("direction", "produce")]), 0.0);
}

#[test]
fn send_time_estimate_is_accurate_under_tls() {
    let (authority, topic) = (CertificateAuthority::generate(), Cluster::shared().create_topic(&[1]));
    let weir =
        start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), &format_client_quota("raw", 200_000));
    let mut client = RawClient::connect_tls(weir.broker_address(1), &authority, None);
    let mut send_burst = |count, timeout_ms| {
        let write = build_produce(&topic, "app", 0..1, 20_000).with_timeout_ms(timeout_ms);
        for _ in 0..count {
            client.send_request(&write, 12);
        }
        let errors = (0..count).map(|_| receive_produce_error(&mut client));
        errors.filter(|error| *error == 0).count()
    };
    // The upper bound is 2 s of quota (the timeout), plus the 1 s window, plus the overdraft.
    assert!((25..=36).contains(&send_burst(60, 2000)));
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(send_burst(20, 2000), 20);
}

#[test]
fn only_allowed_subjects_from_trusted_ca_connect() {
    let (authority, untrusted_authority) = (CertificateAuthority::generate(), CertificateAuthority::generate());
    let config = format_client_ca(&authority) + "listen.tls.allowed_subjects = ['CN=carol']";
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), &config);
    let certificates = [
        Some(authority.issue_client_certificate("carol")),
        Some(authority.issue_client_certificate("erin")),
        Some(untrusted_authority.issue_client_certificate("carol")),
        None,
    ];
    let served = certificates.map(|client_certificate| {
        is_served(RawClient::try_connect_tls(weir.bootstrap(), "localhost", &authority, client_certificate.as_ref()))
    });

    assert_eq!(served, [true, false, false, false]);
    assert!(!is_served(RawClient::try_connect(weir.bootstrap())));
    for cause in ["CN=erin is not in listen.tls.allowed_subjects", "plaintext on a TLS port"] {
        wait_until(cause, || weir.read_log().contains(cause));
    }
}

#[test]
fn broker_hostname_and_ca_are_verified() {
    let (msk, untrusted_authority) = (Msk::shared(), CertificateAuthority::generate());
    let (name, address) = (msk.bootstrap(Listener::Ssl), msk.address(Listener::Ssl, 1).to_string());
    let format_upstream_ca =
        |authority: &CertificateAuthority| format!("upstream.tls.ca_file = {:?}", authority.ca_file());
    for (upstream, config, system_roots, expected_error) in [
        (&name, format_upstream_ca(msk.authority()), &untrusted_authority, None),
        (&name, "upstream.tls = {}".into(), msk.authority(), None),
        (&name, format_upstream_ca(&untrusted_authority), msk.authority(), Some("invalid peer certificate")),
        (&address, format_upstream_ca(msk.authority()), &untrusted_authority, Some("not valid for name")),
        (&name, String::new(), &untrusted_authority, Some("add [upstream.tls]")),
    ] {
        let builder = Weir::builder(&[upstream]).env("SSL_CERT_FILE", system_roots.ca_file().to_str().unwrap());
        let weir = builder.env("SSL_CERT_DIR", "").config(&config).start();
        assert_eq!(is_served(RawClient::try_connect(weir.bootstrap())), expected_error.is_none(), "{config}");
        wait_until("the cause to be logged", || {
            expected_error.is_none_or(|expected_error| weir.read_log().contains(expected_error))
        });
    }
}

#[test]
fn upstream_certificate_sets_principal() {
    let msk = Msk::shared();
    let proxy_certificate = msk.authority().issue_client_certificate("proxy");
    let config =
        format!("upstream.tls.cert_file = {0:?}\nupstream.tls.key_file = {0:?}", proxy_certificate.keystore_file);
    let weir = msk.plaintext_proxy_builder(Listener::Ssl, &config).start();
    let mut client = RawClient::connect(weir.bootstrap());
    assert_eq!(client.try_get_principal().unwrap(), "User:CN=proxy");
    assert_eq!(produce_and_get_user(&weir, &mut client, &msk.cluster().create_topic(&[1])), "CN=proxy");
}

#[test]
fn certificate_reload_rejects_mismatched_key() {
    let (authority, dir) = (CertificateAuthority::generate(), create_temp_dir());
    let [old, new] = [(); 2].map(|()| authority.issue_server_certificate(&["localhost"]));
    let installed =
        Certificate { cert_file: dir.path().join("tls.crt"), key_file: dir.path().join("tls.key"), ..old.clone() };
    fs::copy(&old.cert_file, &installed.cert_file).and(fs::copy(&old.key_file, &installed.key_file)).unwrap();
    let weir = start_tls_proxy(&installed, "");
    let connect = || {
        let mut client = RawClient::connect_tls(weir.bootstrap(), &authority, None);
        client.call_api(&ApiVersionsRequest::default(), 0);
        client
    };
    let get_reload_count =
        |outcome| weir.scrape_metrics().sum_samples("weir_certificate_reloads_total", &[("outcome", outcome)]);
    let mut established = connect();

    fs::copy(&new.cert_file, &installed.cert_file).unwrap();
    wait_until("the mismatched key to be rejected", || get_reload_count("refused") > 0.0);
    assert!(connect().peer_certificate() == Some(&old.der));

    fs::copy(&new.key_file, &installed.key_file).unwrap();
    wait_until("the new key pair to load", || get_reload_count("loaded") > 0.0);
    assert!(connect().peer_certificate() == Some(&new.der));
    established.call_api(&ApiVersionsRequest::default(), 0);
}
