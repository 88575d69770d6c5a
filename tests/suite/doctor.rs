//! `weir doctor` on working clusters, and on each failure that it diagnoses.

use std::fs;
use std::net::TcpListener;

use weir_tests::quota_api::{alter_quotas, build_entry};
use weir_tests::{
    CertificateAuthority, Cluster, Listener, Msk, PortBlock, RawClient, Role, Valkey, Weir, create_temp_dir,
    generate_unique_name,
};

use crate::{format_client_quota, format_user_quota};

/// Runs `weir doctor`. Returns whether it succeeded, and its combined stdout and stderr.
fn run_doctor(upstream: impl ToString, config: &str, env: Vec<(String, String)>) -> (bool, String) {
    let (dir, ports) = (create_temp_dir(), PortBlock::reserve());
    let [bootstrap, admin, first, last] = [0, 1, 2, PortBlock::COUNT - 1].map(|index| ports.address(index));
    let text = format!(
        "upstream.bootstrap = {:?}\nlisten.bootstrap = '{bootstrap}'\nadmin.listen = '{admin}'\n\
         listen.broker_ports = '{}-{}'\n{config}",
        upstream.to_string(),
        first.port(),
        last.port()
    );
    fs::write(dir.path().join("weir.toml"), text).unwrap();
    fs::write(dir.path().join("password"), Msk::get_password(Msk::USERS[0]) + "\r\n").unwrap();
    fs::write(dir.path().join("wrong"), "not-the-password").unwrap();
    let output =
        Weir::build_command().args(["doctor", "--config", "weir.toml"]).envs(env).current_dir(&dir).output().unwrap();
    let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        !output_text.contains(&Msk::get_password(Msk::USERS[0])) && !output_text.contains("not-the-password"),
        "{output_text}"
    );
    (output.status.success(), output_text)
}

#[track_caller]
fn assert_doctor_output((has_passed, output_text): (bool, String), should_pass: bool, expected_texts: &[&str]) {
    assert!(
        has_passed == should_pass && expected_texts.iter().all(|expected_text| output_text.contains(expected_text)),
        "{expected_texts:?} in:\n{output_text}"
    );
}

fn format_upstream_ca(msk: &Msk) -> String {
    format!("upstream.tls.ca_file = {:?}\n", msk.authority().ca_file())
}

fn format_upstream_login(mechanism: &str, file: &str) -> String {
    format!(
        "upstream.login = {{ mechanism = '{mechanism}', username = '{}', password_file = '{file}' }}\n",
        Msk::USERS[0]
    )
}

#[test]
fn doctor_probes_each_advertised_address() {
    let weir = Weir::start(Cluster::shared(), "");
    let output_text = weir.run_cli(&["doctor", "--config", weir.config_file().to_str().unwrap()]).unwrap();
    let reachable_message = format!("Advertised address {} for broker 1001 is reachable", weir.broker_address(1001));
    assert_doctor_output(
        (true, output_text),
        true,
        &["Broker 2 at", "A proxy is running", &reachable_message, "does not use SASL"],
    );
    let same_admin_port = vec![("WEIR__ADMIN__LISTEN".into(), weir.admin_address().to_string())];
    assert_doctor_output(
        run_doctor(Cluster::shared().bootstrap(), "", same_admin_port),
        false,
        &["change admin.listen"],
    );
}

#[test]
fn doctor_diagnoses_upstream_failures() {
    let (msk, plain, unbound_ports) = (Msk::shared(), Cluster::shared().bootstrap(), PortBlock::reserve());
    let unresponsive_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (sasl, untrusted_authority) = (msk.bootstrap(Listener::SaslSsl), CertificateAuthority::generate());
    let by_address = msk.address(Listener::SaslSsl, 1).to_string();
    for (upstream, config, expected_texts) in [
        // A name with an empty label fails without a DNS query.
        ("no..name:9092".into(), String::new(), ["DNS failed", "Check the name in upstream.bootstrap"]),
        (unbound_ports.address(0).to_string(), String::new(), ["TCP failed", "that the broker is running"]),
        (
            unresponsive_listener.local_addr().unwrap().to_string(),
            String::new(),
            ["timed out after", "check that it is a broker's"],
        ),
        (Cluster::shared().controller_address().to_string(), String::new(), ["did not list", "not a controller's"]),
        (sasl.clone(), String::new(), ["Kafka's protocol failed", "add [upstream.tls]"]),
        (plain.to_string(), format_upstream_ca(msk), ["TLS failed", "remove [upstream.tls]"]),
        (
            sasl.clone(),
            format!("upstream.tls.ca_file = {:?}", untrusted_authority.ca_file()),
            ["TLS failed", "Set upstream.tls.ca_file"],
        ),
        (by_address, format_upstream_ca(msk), ["TLS failed", "a name in its certificate"]),
        (
            sasl.clone(),
            format_upstream_ca(msk) + &format_upstream_login("SCRAM-SHA-256", "wrong"),
            ["the login failed", "password_file"],
        ),
        (plain.to_string(), format_upstream_login("PLAIN", "password"), ["enabled mechanisms: []", "Use the port"]),
    ] {
        assert_doctor_output(run_doctor(upstream, &config, Vec::new()), false, &expected_texts);
    }
}

#[test]
fn doctor_diagnoses_listener_failures() {
    let (authority, unbound_ports) = (CertificateAuthority::generate(), PortBlock::reserve());
    let server = authority.issue_server_certificate(&["kafka.example"]);
    let tls = format!("listen.tls = {{ cert_file = {:?}, key_file = {:?} }}", server.cert_file, server.key_file);
    let occupied_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let single_port_env = vec![("WEIR__LISTEN__BROKER_PORTS".into(), unbound_ports.address(5).port().to_string())];
    let occupied_port_env =
        vec![("WEIR__LISTEN__BOOTSTRAP".into(), occupied_listener.local_addr().unwrap().to_string())];
    for (config, env, expected_texts) in [
        (
            "listen.advertised_host = 'no..name'",
            Vec::new(),
            ["Advertised address no..name", "Correct listen.advertised_host"],
        ),
        (&tls, Vec::new(), ["not a name in listen.tls.cert_file", "add this one"]),
        ("", single_port_env, ["both map to port", "broker_port_overrides"]),
        ("", occupied_port_env, ["cannot listen", "Free the port"]),
        (&format_user_quota("alice", 1000), Vec::new(), ["does not use SASL", "SASL listener"]),
        (
            &format!("fleet.url = 'redis://{}'", unbound_ports.address(0)),
            Vec::new(),
            ["store cannot be used", "fleet.url"],
        ),
    ] {
        assert_doctor_output(run_doctor(Cluster::shared().bootstrap(), config, env), false, &expected_texts);
    }
}

#[test]
fn doctor_detects_missing_store_key_permission() {
    let store = Valkey::start("--user default on nopass ~weir:* +@all");
    let run_with_fleet_name = |name: &str| {
        run_doctor(
            Cluster::shared().bootstrap(),
            &format!("fleet = {{ url = 'redis://{}', name = '{name}' }}", store.address()),
            Vec::new(),
        )
    };
    assert_doctor_output(run_with_fleet_name("weir"), true, &["store at"]);
    assert_doctor_output(run_with_fleet_name("prod"), false, &["store cannot be used", "fleet.name"]);
}

#[test]
fn doctor_reports_principal_resolution_per_mechanism() {
    let msk = Msk::shared();
    let named = format!("weir's principal is {}", Msk::USERS[0]);
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let config = format_upstream_ca(msk) + &format_upstream_login(mechanism, "password");
        assert_doctor_output(
            run_doctor(msk.bootstrap(Listener::SaslSsl), &config, Vec::new()),
            true,
            &[mechanism, &named],
        );
    }
    assert_doctor_output(
        run_doctor(msk.bootstrap(Listener::Iam), &format_upstream_ca(msk), Vec::new()),
        true,
        &["AWS_MSK_IAM", "[upstream.login]"],
    );

    let role = Role::with_unique_name("doctor");
    let run_with_iam = |msk: &Msk, extra_settings: &str| {
        let rule = format_user_quota(&role.session_arn("app"), 1000);
        let config = format!("{}upstream.login = {{}}\n{extra_settings}\n{rule}", format_upstream_ca(msk));
        run_doctor(
            msk.bootstrap(Listener::Iam),
            &config,
            msk.sts().env_with_credentials(&msk.sts().assume_role(&role, "own")),
        )
    };
    assert_doctor_output(run_with_iam(msk, ""), true, &[&format!("weir's principal is {}", role.session_arn("own"))]);
    let msk_without_tokens = Msk::shared_without_delegation_tokens();
    assert_doctor_output(
        run_with_iam(msk_without_tokens, ""),
        false,
        &["IAM logins will be refused", "ask_by_reauthentication = true"],
    );
    assert_doctor_output(
        run_with_iam(msk_without_tokens, "identity.ask_by_reauthentication = true"),
        true,
        &["re-authentication will be tried"],
    );
}

#[test]
fn doctor_ends_with_topologies_on_iam_cluster() {
    let (lax_msk, strict_msk) = (Msk::shared(), Msk::shared_without_delegation_tokens());
    let login = format!("upstream.login.role_arn = '{}'", Role::with_unique_name("doctor").arn());
    for (msk, listener, login, expected_statuses, expected_text) in [
        (lax_msk, Listener::Iam, &*login, ["yes"; 5], "CreateDelegationToken"),
        (strict_msk, Listener::StrictIam, &login, ["yes", "yes", "no", "yes", "?"], "Hostname verification failed"),
        (strict_msk, Listener::StrictIam, "", ["?"; 5], "not checked: weir has no IAM login"),
    ] {
        msk.warm_up_iam();
        let result = run_doctor(msk.bootstrap(listener), &(format_upstream_ca(msk) + login), msk.sts().env());
        let lines = result.1.lines().skip_while(|line| !line.contains("Topologies on this IAM cluster")).skip(1);
        assert_eq!(Vec::from_iter(lines.map(|line| line[..4].trim())), expected_statuses, "{}", result.1);
        assert_doctor_output(result, true, &[expected_text]);
    }
}

#[test]
fn doctor_reports_only_stricter_broker_quotas() {
    let cluster = Cluster::shared();
    let [lower, higher, broker_only] = ["lower", "higher", "alone\u{1b}[2J"].map(generate_unique_name);
    let set = |value| {
        let entries = [&lower, &higher, &broker_only]
            .map(|id| build_entry(&[("client-id", Some(id))], &[("producer_byte_rate", value)]));
        alter_quotas(&mut RawClient::connect(cluster.bootstrap()), entries.into(), false);
    };
    set(Some(2000.0));
    let config = format_client_quota(&lower, 3000) + &format_client_quota(&higher, 1000);
    let output_text = weir_tests::wait_for("the broker to list the quotas", weir_tests::DEFAULT_TIMEOUT, || {
        Some(run_doctor(cluster.bootstrap(), &config, Vec::new()).1).filter(|output_text| output_text.contains(&lower))
    });
    set(None);
    assert!(!output_text.contains(&higher) && !output_text.contains('\u{1b}'), "{output_text}");
    assert_doctor_output(
        (true, output_text),
        true,
        &["no higher than weir's producer_byte_rate of 3 kB/s", "weir has no such limit"],
    );
}
