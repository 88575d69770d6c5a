//! Principal mapping rules and host-specific ACLs apply through weir as they do on the broker.

use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use kafka_protocol::messages::CreateAclsRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use weir_tests::{Certificate, Listener, Msk, RawClient, Topic, Weir, raw, wait_until};

use crate::{TOPIC_AUTHORIZATION_FAILED, build_produce, format_user_quota, produce_and_get_user};

/// Covers case conversion, escapes, look-ahead, named and missing groups, and a pattern that matches twice.
const MAPPING_RULES: &str = r"RULE:^CN=(.*?),OU=Upper$/$1/U, RULE:^CN=(.*?),OU=Lower,O=(.*)$/$1@$2/L,RULE:^CN=a\/(\w+)$/\/$1$7$10/,RULE:^CN=(?!admin)(?<name>[a-z]+)(-x)?,OU=Named$/${name}$2/,RULE:(.*OU=Twice)?/<$1>/,RULE:^CN=(.*?),O=Example$/$1/,DEFAULT";

static MSK: LazyLock<Msk> = LazyLock::new(|| {
    let rules = MAPPING_RULES.replace('\\', r"\\");
    Msk::builder().settings(&format!("listener.name.ssl.ssl.principal.mapping.rules={rules}")).start_cluster()
});

fn format_certificate(certificate: &Certificate) -> String {
    format!("upstream.tls.cert_file = {:?}\n", certificate.keystore_file)
}

#[test]
fn certificate_principals_match_the_broker() {
    let (msk, authority) = (&*MSK, MSK.authority());
    let topic = msk.cluster().create_topic(&[1]);
    let client_ca = format!("listen.tls.client_ca_file = {:?}\n", authority.ca_file());
    let quotas = format_user_quota("orders", 1000) + &format_user_quota("CN=billing,O=Example", 1000);
    let reading_proxy = msk.proxy_builder(Listener::Ssl, &format!("{client_ca}{quotas}")).start();
    let configured_proxy = Weir::start(
        msk.cluster(),
        &format!(
            "{}{client_ca}identity.certificate_rules = '{MAPPING_RULES}'",
            authority.issue_server_certificate(&["localhost"]).to_listener_config()
        ),
    );
    let subjects: [&[(&str, &str)]; 9] = [
        &[("O", "Example"), ("CN", "orders")],
        &[("OU", "Upper"), ("CN", "José")],
        &[("O", "Acme, Inc."), ("OU", "Lower"), ("CN", "Orders")],
        &[("CN", "a/b")],
        &[("OU", "Named"), ("CN", "app")],
        &[("OU", "Named"), ("CN", "app-x")],
        &[("OU", "Named"), ("CN", "admin")],
        &[("OU", "Twice"), ("CN", "app")],
        &[("O", "Other"), ("CN", "orders")],
    ];
    for subject in subjects {
        let certificate = authority.issue_client_certificate_with_subject(subject);
        let connect = |address| RawClient::connect_tls(address, authority, Some(&certificate));
        let expected = connect(msk.address(Listener::Ssl, 1)).try_get_principal().unwrap();
        for weir in [&reading_proxy, &configured_proxy] {
            let user = produce_and_get_user(weir, &mut connect(weir.broker_address(1)), &topic);
            assert_eq!(format!("User:{user}"), expected);
        }
    }

    let certificate = authority.issue_client_certificate_with_subject(subjects[0]);
    let mut client = RawClient::connect_tls(reading_proxy.broker_address(1), authority, Some(&certificate));
    assert!(client.call_api(&build_produce(&topic, "p", 0..5, 1000), 12).body.throttle_time_ms > 1000);
    let report = reading_proxy.run_doctor().unwrap_or_else(|report| report);
    assert!(report.contains(r#"Write "CN=billing,O=Example" as "billing""#), "{report}");

    // The broker sees this certificate, so its answer overrides the setting.
    let config = format_certificate(&certificate) + "identity.certificate_rules = 'DEFAULT'";
    let weir = msk.plaintext_proxy_builder(Listener::Ssl, &config).start();
    assert_eq!(produce_and_get_user(&weir, &mut RawClient::connect(weir.broker_address(1)), &topic), "orders");
}

fn add_write_acl(topic: &Topic, principal: &'static str, host: &'static str, is_deny: bool) {
    let acl = AclCreation::default()
        .with_resource_type(2)
        .with_resource_name(topic.name.clone().into())
        .with_resource_pattern_type(3)
        .with_principal(principal.into())
        .with_host(host.into())
        .with_operation(4)
        .with_permission_type(if is_deny { 2 } else { 3 });
    let request = CreateAclsRequest::default().with_creations(vec![acl]);
    assert_eq!(RawClient::connect(MSK.cluster().bootstrap()).call_api(&request, 3).body.results[0].error_code, 0);
}

#[test]
fn host_specific_deny_applies_and_widened_allow_fails_doctor() {
    let msk = &*MSK;
    let topic = msk.cluster().create_topic(&[1]);
    add_write_acl(&topic, "User:*", "*", false);
    add_write_acl(&topic, "User:alice", "127.0.0.2", true);
    let write_from = |host: u8, user: &str, address: SocketAddr| {
        let mut client = RawClient::try_connect_from(Some(IpAddr::from([127, 0, 0, host])), address).unwrap();
        client.login_plain(user, &Msk::get_password(user));
        let request = raw::build_produce_request(&topic, 0, raw::build_batch(&format!("{user}{host}"), 0..1, 10));
        let response = client.try_call(&request, 12).ok()?;
        Some(response.body.responses[0].partition_responses[0].error_code)
    };
    let broker = msk.address(Listener::SaslPlaintext, 1);
    wait_until("the ACLs to apply", || write_from(2, "alice", broker) == Some(TOPIC_AUTHORIZATION_FAILED));
    let written_before = msk.cluster().open_log(&topic).read_sequences("alice2");

    let password_file = weir_tests::create_temp_dir();
    std::fs::write(password_file.path().join("password"), Msk::get_password("bob")).unwrap();
    let login = format!(
        "upstream.login = {{ mechanism = 'PLAIN', username = 'bob', password_file = {:?} }}",
        password_file.path().join("password")
    );
    let start_proxy = |config| Weir::builder(&[msk.bootstrap(Listener::SaslPlaintext)]).config(config).start();
    let weir = start_proxy(&login);
    let results =
        [(2, "alice"), (3, "alice"), (2, "bob")].map(|(host, user)| write_from(host, user, weir.broker_address(1)));
    assert_eq!(results, [None, Some(0), Some(0)]);
    assert_eq!(msk.cluster().open_log(&topic).read_sequences("alice2"), written_before);
    weir.wait_for_close("host_denied");

    assert!(weir.run_doctor().unwrap().contains("have a DENY: User:alice at 127.0.0.2"));
    assert!(start_proxy("").run_doctor().unwrap().contains("ACLs were not checked"));
    add_write_acl(&topic, "User:bob", "127.0.0.1", false);
    wait_until("doctor to fail", || {
        weir.run_doctor().is_err_and(|report| report.contains("every host that can reach weir: User:bob at 127.0.0.1"))
    });
}
