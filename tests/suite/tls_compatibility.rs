//! weir accepts the certificates and key stores that Kafka's clients accept, and refuses those that they refuse.

use std::fs;
use std::path::Path;
use std::process::Command;

use kafka_protocol::messages::ApiVersionsRequest;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa, NameConstraints,
    SanType,
};
use weir_tests::chains::{Chain, get_java_results};
use weir_tests::{Cluster, Listener, Msk, RawClient, Weir, create_temp_dir, wait_until};

fn set_authority(params: &mut CertificateParams) {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
}

fn set_common_name(params: &mut CertificateParams) {
    params.distinguished_name.push(DnType::CommonName, "localhost");
}

fn add_dns_name(params: &mut CertificateParams, name: &str) {
    params.subject_alt_names.push(SanType::DnsName(name.try_into().unwrap()));
}

fn set_localhost(params: &mut CertificateParams) {
    add_dns_name(params, "localhost");
}

fn set_expired(params: &mut CertificateParams) {
    set_common_name(params);
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
}

fn format_key_pair(section: &str, chain: &Chain) -> String {
    format!("{section}.tls.cert_file = {:?}\n{section}.tls.key_file = {:?}\n", chain.cert_file(), chain.key_file())
}

fn is_served(weir: &Weir) -> bool {
    RawClient::connect(weir.bootstrap()).try_call(&ApiVersionsRequest::default(), 0).is_ok()
}

/// Starts a proxy whose upstream is the TLS listener of `server`.
fn start_tls_client(server: &Weir, ca_file: &Path, config: &str) -> Weir {
    let upstream = format!("localhost:{}", server.bootstrap().port());
    Weir::builder(&[upstream]).config(&format!("upstream.tls.ca_file = {ca_file:?}\n{config}")).start()
}

#[test]
fn certificate_validation_matches_java() {
    let [root, other_root] = [(); 2].map(|()| Chain::self_sign(set_authority));
    let non_authority = |params: &mut CertificateParams| params.is_ca = IsCa::ExplicitNoCa;
    let constrained_authority = |params: &mut CertificateParams| {
        set_authority(params);
        let permitted_subtrees = vec![GeneralSubtree::DnsName("example.com".into())];
        params.name_constraints = Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() });
    };
    let localhost_authority = |params: &mut CertificateParams| {
        set_authority(params);
        set_common_name(params);
    };
    let common_name_and_ip = |params: &mut CertificateParams| {
        set_common_name(params);
        params.subject_alt_names.push(SanType::IpAddress([192, 0, 2, 1].into()));
    };
    let common_name_and_other_host = |params: &mut CertificateParams| {
        set_common_name(params);
        add_dns_name(params, "other.example");
    };
    let code_signing = |params: &mut CertificateParams| {
        set_localhost(params);
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::CodeSigning);
    };
    let (untrusted, not_ca) = (Some("the CA that issued"), Some("not allowed to be a CA"));
    // The last item is the explanation of a refusal from a server.
    let cases = [
        ("ordinary", root.issue_certificate(set_localhost), None),
        ("version 1", root.issue_version_1_certificate(set_common_name), None),
        ("CN only", root.issue_certificate(set_common_name), None),
        ("CN and an IP address", root.issue_certificate(common_name_and_ip), None),
        ("self-signed CA", Chain::self_sign(localhost_authority), None),
        ("self-signed non-CA", Chain::self_sign(set_localhost), None),
        ("issued CA", root.issue_certificate(localhost_authority), None),
        ("intermediate", root.issue_certificate(set_authority).issue_version_1_certificate(set_common_name), None),
        ("expired", root.issue_certificate(set_expired), Some("Renew the certificate")),
        ("expired version 1", root.issue_version_1_certificate(set_expired), Some("Renew the certificate")),
        ("untrusted", other_root.issue_version_1_certificate(set_common_name), untrusted),
        ("untrusted self-signed CA", Chain::self_sign(localhost_authority), untrusted),
        ("forged", root.forge_version_1_certificate(set_common_name), untrusted),
        ("wrong host", root.issue_version_1_certificate(|_| {}), Some("by a name in its certificate")),
        ("CN and another host", root.issue_certificate(common_name_and_other_host), Some("The CN counts only")),
        ("non-CA issuer", root.issue_certificate(non_authority).issue_certificate(set_localhost), not_ca),
        ("version 1 issuer", root.issue_version_1_certificate(|_| {}).issue_certificate(set_localhost), not_ca),
        ("non-CA root", Chain::self_sign(non_authority).issue_certificate(set_localhost), not_ca),
        ("wrong purpose", root.issue_certificate(code_signing), Some("serverAuth")),
        (
            "excluded host",
            root.issue_certificate(constrained_authority).issue_certificate(set_localhost),
            Some("nameConstraints"),
        ),
    ];
    let get_ca_file = |name: &str, chain: &Chain| if name.starts_with("untrusted") { &root } else { chain }.root_file();
    let servers =
        cases.each_ref().map(|(_, chain, _)| Weir::start(Cluster::shared(), &format_key_pair("listen", chain)));
    let java_results = get_java_results(
        cases
            .iter()
            .zip(&servers)
            .map(|((name, chain, _), server)| (get_ca_file(name, chain), chain, server.bootstrap().port())),
    );
    assert_eq!(java_results.len(), cases.len());

    let ordinary_listener = format_key_pair("listen", &cases[0].1);
    for (((name, chain, explanation), server), java_result) in cases.iter().zip(servers).zip(java_results) {
        let ca_file = get_ca_file(name, chain);
        let server_verifier = start_tls_client(&server, &ca_file, "");
        let client_verifier =
            Weir::start(Cluster::shared(), &format!("{ordinary_listener}listen.tls.client_ca_file = {ca_file:?}"));
        let client = start_tls_client(&client_verifier, &root.root_file(), &format_key_pair("upstream", chain));

        assert_eq!([is_served(&server_verifier), is_served(&client)], java_result, "{name}: [server, client]");
        assert_eq!(java_result[0], explanation.is_none(), "{name}");
        wait_until(&format!("the explanation for {name}"), || {
            server_verifier.read_log().contains(explanation.unwrap_or_default())
        });
    }
}

const PASSWORD: &str = "hunter 2";

/// Runs a shell script in `dir`, with the files of `chain` and the password in variables.
fn convert_files(dir: &Path, chain: &Chain, script: &str) {
    let files = [("CERT", chain.cert_file()), ("KEY", chain.key_file()), ("ROOT", chain.root_file())];
    let output = Command::new("sh").args(["-ec", script]).current_dir(dir).envs(files).env("PASS", PASSWORD).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::write(dir.join("password"), format!("{PASSWORD}\r\n")).unwrap();
}

const CREATE_JKS: &str = r#"
    openssl pkcs12 -export -in "$CERT" -inkey "$KEY" -passout env:PASS -out aes.p12
    keytool -importkeystore -srckeystore aes.p12 -srcstorepass:env PASS \
        -destkeystore key.jks -deststoretype jks -deststorepass:env PASS"#;

#[test]
fn key_stores_and_trust_stores_are_read() {
    let (root, dir) = (Chain::self_sign(set_authority), create_temp_dir());
    let chain = root.issue_certificate(set_authority).issue_certificate(set_localhost);
    let script = r#"
        openssl pkcs12 -export -legacy -in "$CERT" -inkey "$KEY" -passout env:PASS -out rc2.p12
        keytool -importkeystore -srckeystore key.jks -srcstorepass:env PASS -destkeystore java.p12 -deststorepass:env PASS
        keytool -importcert -noprompt -file "$ROOT" -storepass:env PASS -keystore trust.jks -storetype jks
        keytool -importcert -noprompt -file "$ROOT" -storepass:env PASS -keystore trust.p12
        openssl x509 -in "$ROOT" -outform der -out root.der
        openssl pkcs8 -topk8 -in "$KEY" -passout env:PASS | cat - "$CERT" > pbes2.pem
        openssl pkcs8 -topk8 -v1 PBE-SHA1-3DES -in "$KEY" -passout env:PASS | cat - "$CERT" > pbes1.pem
        openssl ec -aes256 -in "$KEY" -passout env:PASS | cat - "$CERT" > aes.pem
        openssl ec -des3 -in "$KEY" -passout env:PASS | cat - "$CERT" > des.pem
        printf '%s%s%s' "$(cat "$KEY")" "$(openssl x509 -in "$CERT")" "$(sed 1,/END/d "$CERT")" > joined.pem
        head -c -100 "$CERT" > truncated.pem
        head -c -100 key.jks > truncated.jks"#;
    convert_files(dir.path(), &chain, &format!("{CREATE_JKS}{script}"));
    let path = |name| dir.path().join(name);
    let format_listener = |file, password_file| {
        format!("listen.tls.cert_file = {:?}\nlisten.tls.password_file = {:?}", path(file), path(password_file))
    };
    let key_stores = ["aes.p12", "rc2.p12", "java.p12", "key.jks", "pbes2.pem", "pbes1.pem", "aes.pem", "des.pem"];
    let trust_stores = ["trust.jks", "trust.p12", "root.der"].into_iter().cycle();
    for (key_store, trust_store) in key_stores.into_iter().chain(["joined.pem"]).zip(trust_stores) {
        let server = Weir::start(Cluster::shared(), &format_listener(key_store, "password"));
        let password = format!("upstream.tls.ca_password_file = {:?}", path("password"));
        let client =
            start_tls_client(&server, &path(trust_store), if trust_store == "trust.p12" { &password } else { "" });
        assert!(is_served(&client), "{key_store} and {trust_store}");
    }

    fs::write(path("wrong"), "swordfish").unwrap();
    let get_check_error = |config: String| {
        fs::write(path("weir.toml"), format!("upstream.bootstrap = ['localhost:1']\n{config}")).unwrap();
        Weir::capture_output(Weir::build_command().args(["check", "--config"]).arg(path("weir.toml"))).unwrap_err()
    };
    for key_store in key_stores {
        let error = get_check_error(format_listener(key_store, "wrong"));
        assert!(error.contains("cannot be decrypted") && !error.contains("swordfish"), "{key_store}: {error}");
        let error = get_check_error(format!("listen.tls.cert_file = {:?}", path(key_store)));
        assert!(error.contains("is encrypted; set listen.tls.password_file"), "{key_store}: {error}");
    }
    for (file, expected) in [("truncated.pem", "incomplete PEM block at line"), ("truncated.jks", "incomplete JKS")] {
        let error = get_check_error(format_listener(file, "password"));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn broker_with_version_1_certificate_is_served_and_cbc_suites_are_explained() {
    let (chain, dir) =
        (Chain::self_sign(set_authority).issue_version_1_certificate(set_common_name), create_temp_dir());
    convert_files(dir.path(), &chain, CREATE_JKS);
    let key_store = dir.path().join("key.jks");
    let settings = [
        format!("ssl.ssl.keystore.location={}", key_store.display()),
        format!("ssl.ssl.keystore.password={PASSWORD}"),
        format!("ssl.ssl.truststore.location={}", chain.root_file().display()),
        "ssl.ssl.keystore.type=JKS".into(),
        "ssl.ssl.enabled.protocols=TLSv1.2".into(),
        "sasl_ssl.ssl.enabled.protocols=TLSv1.2".into(),
        "sasl_ssl.ssl.cipher.suites=TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256".into(),
    ];
    let msk =
        Msk::builder().settings(&settings.map(|setting| format!("listener.name.{setting}")).join("\n")).start_cluster();
    let config = format!(
        "upstream.tls = {{ ca_file = {:?}, cert_file = {key_store:?}, password_file = {:?} }}",
        chain.root_file(),
        dir.path().join("password")
    );
    let start_proxy = |listener| Weir::builder(&[msk.bootstrap(listener)]).config(&config).start();

    let weir = start_proxy(Listener::Ssl);
    assert_eq!(RawClient::connect(weir.broker_address(1)).try_get_principal().unwrap(), "User:CN=localhost");
    let report = start_proxy(Listener::SaslSsl).run_doctor().unwrap_err();
    assert!(report.contains("Suites with CBC or DHE") && !report.contains("plaintext"), "{report}");
}
