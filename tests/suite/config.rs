//! `weir check` on valid and invalid config files.

use std::fs;

use weir_tests::{CertificateAuthority, Weir, create_temp_dir, toolchain};

const TOML: &str = "[upstream]\nbootstrap = ['kafka:9092']\n";
const YAML: &str = "upstream:\n  bootstrap: [kafka:9092]\n";

/// Runs `weir check` on a file called `name`. Returns the report if `content` is valid, and the error otherwise.
fn check_config(name: &str, content: impl AsRef<[u8]>) -> Result<String, String> {
    check_config_with_env(name, content, &[])
}

fn check_config_with_env(name: &str, content: impl AsRef<[u8]>, env: &[(&str, &str)]) -> Result<String, String> {
    let dir = create_temp_dir();
    fs::write(dir.path().join(name), content).unwrap();
    // The manual's samples include this directory.
    fs::create_dir(dir.path().join("quotas")).and_then(|()| fs::write(dir.path().join("quotas/a.toml"), "")).unwrap();
    let authority = CertificateAuthority::generate();
    let server_certificate = authority.issue_server_certificate(&["localhost"]);
    for (file, name) in [
        (server_certificate.cert_file, "weir.crt"),
        (server_certificate.key_file, "weir.key"),
        (authority.ca_file(), "ca.crt"),
    ] {
        fs::copy(file, dir.path().join(name)).unwrap();
    }
    let mut command = Weir::build_command();
    command.env("SSL_CERT_FILE", authority.ca_file());
    Weir::capture_output(command.args(["check", "--config", name]).envs(env.iter().copied()).current_dir(&dir))
}

#[test]
fn toml_and_yaml_parse_identically() {
    let toml =
        format!("{TOML}[[quota]]\nclient_id = '007'\nproducer_byte_rate = 1.0E7\nconsumer_byte_rate = '12 MB/sec'\n");
    let yaml = format!(
        "{YAML}listen:\nquota:\n- client_id: 007\n  producer_byte_rate: 1.0E7\n  consumer_byte_rate: 12 MB/sec\n"
    );
    let report = check_config("weir.toml", &toml).unwrap();
    assert!(report.contains("producer_byte_rate of 10 MB/s for client_id \"007\"\n  All connections"), "{report}");
    assert!(report.contains("consumer_byte_rate of 12 MB/s"), "{report}");
    for (name, text) in [("weir.toml", toml), ("weir.yaml", yaml.clone()), ("WEIR.YML", yaml)] {
        let windows_text = format!("\u{feff}{}", text.trim_end().replace('\n', " \r\n"));
        assert_eq!(check_config(name, text).as_ref(), Ok(&report));
        assert_eq!(check_config(name, windows_text).as_ref(), Ok(&report));
    }
}

#[test]
fn config_error_reports_file_line_key_and_hint() {
    let rule = "[[quota]]\nclient_id = 'a'\nproducer_byte_rate = 1\n";
    let toml_cases = [
        ("[[quota]]\nclient_id = 'a'\nproducer_byte_rate = '10Mb'", "5: quota[0].producer_byte_rate", "bits or bytes"),
        ("[[quota]]\nclient_id = 'a'\nproduce_byte_rate = 1", "5: quota[0].produce_byte_rate", "`producer_byte_rate`"),
        (&format!("{rule}{rule}"), "6: quota[1]", "duplicate rule"),
        ("[[quota]]\nproducer_byte_rate = 1", "3: quota[0]", "needs user or client_id"),
        ("[[quota]]\nuser = 'a'", "3: quota[0]", "needs producer_byte_rate"),
        ("[[quota]]\nuser = 'arn:aws:iam::1:role/A*'", "4: quota[0].user", "assumed-role/ROLE/SESSION"),
        ("[[quota]]\ntopic = 't'\nuser = 'a'\nproducer_byte_rate = 1", "3: quota[0]", "cannot be combined"),
        ("[[quota]]\ntopic = 'a, b'\nproducer_byte_rate = 1", "3: quota[0]", "no topic is named"),
        ("[[quota]]\ntopic = 't'\nrequest_rate = 1", "3: quota[0]", "no request_rate"),
        ("[[quota]]\nscope = 'global'", "4: quota[0].scope", "\"cluster\""),
        ("[[quota]]\nschedule = 'Mon 22:00-06:00'", "4: quota[0].schedule", "time zone"),
        ("[[tenant]]\nname = 'a'\nusers = ['a']\nclient_ids = ['a']", "3: tenant[0]", "not both"),
        ("[[tenant]]\nweight = 0", "4: tenant[0].weight", "from 0.001"),
        ("[[quota]]\nuser = 'arn:aws:iam::111122223333:role/A'", "4: quota[0].user", "assumed-role/ROLE/SESSION"),
        ("[upstream.iam]\nsession_name = 'a b'", "4: upstream.iam.session_name", "letters"),
        ("[[quota]]\nip = '10.0.0.0/8'\nmax_connections = 5", "3: quota[0]", "not an IP address"),
        ("[[quota]]\nip = '10.0.0.1'\ngroup_join_rate = 5", "3: quota[0]", "not an ip"),
        ("[[quota]]\nuser = 'a'\noffset_commit_rate = 0", "3: quota[0]", "positive number"),
        ("[[quota]]\nuser = 'a'\nblocked = 1", "5: quota[0].blocked", "true or false"),
        ("[[quota]]\nuser = 'a'\nexempt = 'yes'", "5: quota[0].exempt", "true or false"),
        ("[quota]\nclient_id = 'a'", "3: quota", "[[quota]]"),
        ("[listen]\nbootstrap = 19092", "4: listen.bootstrap", "127.0.0.1:19092"),
        ("[listen]\nbroker_ports = '19196-19100'", "4: listen.broker_ports", "lowest first"),
        ("[listen]\nadvertised_host = '0.0.0.0'", "4: listen.advertised_host", "clients can connect to"),
        ("[admin]\nlisten = 0.0.0.0:1", "4: not valid TOML", "float"),
        ("[admin]\nlisten =\u{a0}'0.0.0.0:1'", "4: not valid TOML", "non-breaking space"),
    ];
    let yaml_cases = [
        ("window: 5", "3: window", "\"1s\""),
        ("windows: 5s", "3: windows", "`window`"),
        ("quota:\n- user: a\n  client_id:\n  producer_byte_rate: 1", "5: quota[0].client_id", "empty"),
        ("quota:\n- user: a\n  producer_byte_rate: 1\n  producer_byte_rate: 2", "6: quota[0]", "duplicate"),
    ];
    for (name, prefix, cases) in [("a.toml", TOML, &toml_cases[..]), ("a.yaml", YAML, &yaml_cases[..])] {
        for (text, location, hint) in cases {
            let error = check_config(name, format!("{prefix}{text}")).unwrap_err();
            assert!(error.starts_with(&format!("error: {name}, line {location}")) && error.contains(hint), "{error}");
        }
    }
}

#[test]
fn config_error_without_line_reports_cause() {
    for (content, cause) in [
        (b"".to_vec(), "a.toml: upstream.bootstrap is not set"),
        (b"\xff\xfe[\0".to_vec(), "a.toml is not UTF-8"),
        (b"upstream.bootstrap = 'localhost:19092'".to_vec(), "weir's own listen.bootstrap"),
        (
            format!("{TOML}[admin]\nlisten = '0.0.0.0:19100'").into(),
            "admin.listen: port 19100 is one of listen.broker_ports",
        ),
    ] {
        let error = check_config("a.toml", content).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn settings_exposing_credentials_are_rejected() {
    const PUBLIC_LISTENER: &str = "listen.bootstrap = '0.0.0.0:19092'\n";
    const IAM: &str = "upstream.iam.region = 'eu-west-1'\n";
    const UPSTREAM_CERTIFICATE: &str = "upstream.tls = { cert_file = 'weir.crt', key_file = 'weir.key' }\n";
    const TLS: &str = "listen.tls.cert_file = 'weir.crt'\nlisten.tls.key_file = 'weir.key'\n";
    const CLIENT_CA: &str = "listen.tls.client_ca_file = 'ca.crt'\n";
    const ALLOWED_SUBJECTS: &str = "listen.tls.allowed_subjects = ['CN=app']\n";
    const ALLOW_PLAINTEXT: &str = "listen.allow_plaintext_credentials = true\n";
    let cases: [(&[&str], Option<&str>); 11] = [
        (&[IAM], None),
        (&[PUBLIC_LISTENER, IAM, ALLOW_PLAINTEXT], Some("allowed_subjects")),
        (&[PUBLIC_LISTENER, IAM, TLS, CLIENT_CA], Some("allowed_subjects")),
        (&[PUBLIC_LISTENER, UPSTREAM_CERTIFICATE, TLS], Some("allowed_subjects")),
        (&[PUBLIC_LISTENER, IAM, TLS, ALLOWED_SUBJECTS], Some("client_ca_file")),
        (&[PUBLIC_LISTENER, IAM, TLS, CLIENT_CA, ALLOWED_SUBJECTS], None),
        (&[PUBLIC_LISTENER, "upstream.tls = {}\n"], Some("allow_plaintext_credentials")),
        (&[PUBLIC_LISTENER, "upstream.tls = {}\n", ALLOW_PLAINTEXT], None),
        (&["upstream.iam = {}\n"], Some("upstream.iam.region")),
        (&["identity.ask_by_reauthentication = true\n"], Some("[upstream.login]")),
        (&["listen.tls = { cert_file = 'ca.crt', key_file = 'weir.key' }\n"], Some("not a certificate and its key")),
    ];
    for (lines, hint) in cases {
        let error = check_config("a.toml", format!("upstream.bootstrap = 'kafka:9098'\n{}", lines.concat())).err();
        assert!(
            error.as_ref().zip(hint).map_or(error.is_none() == hint.is_none(), |(error, hint)| error.contains(hint)),
            "{lines:?}: {error:?}"
        );
    }
    // An empty `upstream.tls` section still enables TLS.
    let error = check_config("a.yaml", format!("{YAML}  tls:\nlisten:\n  bootstrap: 0.0.0.0:19092")).unwrap_err();
    assert!(error.contains("allow_plaintext_credentials"), "{error}");
}

#[test]
fn env_overrides_file_and_ignores_kubernetes_variables() {
    let env =
        [("WEIR__UPSTREAM__BOOTSTRAP", "a:1, [::1]:2"), ("WEIR_PORT", "tcp://10.0.0.1:1"), ("WEIR_SERVICE_HOST", "x")];
    assert!(check_config_with_env("a.toml", TOML, &env).unwrap().contains("bootstraps from a:1, [::1]:2."));
    let error = check_config_with_env("a.toml", TOML, &[("WEIR__LISTEN__BROKER_PORTS", "many")]).unwrap_err();
    assert!(error.starts_with("error: WEIR__LISTEN__BROKER_PORTS: \"many\""), "{error}");
}

#[test]
fn unreachable_rules_produce_warnings() {
    let format_rule = |entity, key| format!("[[quota]]\n{entity}\n{key}_byte_rate = 1\n");
    let rules = [
        format_rule("user = '<default>'", "producer"),
        format_rule("client_id = 'hidden'", "producer"),
        format_rule("client_id = 'visible'", "consumer"),
        format_rule("user = 'User:named'", "consumer"),
    ];
    let report = check_config("a.toml", format!("{TOML}{}", rules.concat())).unwrap();
    let warnings: Vec<_> = report.lines().filter(|line| line.starts_with("warning:")).collect();
    assert_eq!(warnings.len(), 3, "{report}");
    assert!(warnings[0].contains(r#""User:named", so it never matches; write "named""#), "{report}");
    assert!(warnings[1].contains("\"hidden\" never applies: the rule for user <default>"), "{report}");
    assert!(warnings[2].contains("clients choose their own client.id"), "{report}");
}

/// Returns the fenced code blocks of the Markdown `page` whose language is `format`.
pub fn extract_samples(page: &str, format: &str) -> Vec<String> {
    page.split(&format!("```{format}\n")).skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.into())).collect()
}

#[test]
fn documented_sample_configs_are_valid() {
    let root = toolchain::get_source_path("..");
    check_config("weir.toml", fs::read(root.join("deploy/compose/weir/weir.toml")).unwrap()).unwrap();
    let mut pages = crate::docs::list_project_files(&["md"]);
    // deploy-kubernetes.md has Helm values, which the `deploy` tests install, and tests/README.md has Rust code.
    pages.retain(|page| !page.ends_with("deploy-kubernetes.md") && !page.ends_with("tests/README.md"));
    let mut count = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let page_samples = ["toml", "yaml"]
            .map(|format| extract_samples(&text, format).into_iter().map(move |sample| (format, sample)));
        let page_samples: Vec<_> = page_samples.into_iter().flatten().collect();
        let config_blocks =
            text.split("```").skip(1).step_by(2).filter(|block| block.contains(" = ") || block.contains(":\n"));
        assert_eq!(config_blocks.count(), page_samples.len(), "{page:?} has a sample that is not marked toml or yaml");
        for (format, sample) in page_samples {
            let outcome = check_config_with_env(
                &format!("sample.{format}"),
                &sample,
                &[("WEIR__UPSTREAM__BOOTSTRAP", "kafka:9092")],
            );
            outcome.unwrap_or_else(|error| panic!("{page:?}: {error}"));
            count += 1;
        }
    }
    assert!(count >= 15);
}

#[test]
fn conflicting_routing_settings_are_rejected() {
    let tls = "tls = { cert_file = 'weir.crt', key_file = 'weir.key' }";
    let sni = format!("{tls}\nsni.advertised_host = 'b-{{id}}.example.com'");
    for (text, cause) in [
        ("sni.advertised_host = 'b-{id}.example.com'".into(), "needs [listen.tls]"),
        (format!("{tls}\n[listen.sni]"), "listen.sni.advertised_host is not set"),
        (format!("{tls}\nsni.advertised_host = 'b-{{id}}.example.com:9092'"), "one {id} and no port"),
        (format!("{sni}\ntransparent = true"), "mutually exclusive"),
        (format!("{sni}\nbroker_ports = '19100-19110'"), "listen.broker_ports conflicts with listen.sni"),
        ("transparent = true\nadvertised_host = 'weir'".into(), "listen.advertised_host conflicts with"),
        ("proxy_protocol_from = ['10.0.0.0/8', '::/0']".into(), "would let any client claim any address"),
        ("transparent = true\nbroker_ports = '9001-9003'".into(), "needs [listen.tls] to select a broker"),
        ("proxy_protocol_from = ['nlb.example.com']".into(), "is not an IP address or a network"),
    ] {
        let error = check_config("weir.toml", format!("{TOML}[listen]\n{text}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let variables =
        [("WEIR__LISTEN__TRANSPARENT", "true"), ("WEIR__LISTEN__PROXY_PROTOCOL_FROM", "10.0.0.0/8, fd00::1")];
    let report = check_config_with_env("weir.toml", TOML, &variables).unwrap();
    assert!(
        report.contains("keep the brokers' own addresses") && report.contains("10.0.0.0/8, fd00::1/128"),
        "{report}"
    );
}

#[test]
fn invalid_tenant_and_fleet_errors_redact_password() {
    let format_tenant = |name, extra_settings| {
        format!("[[tenant]]\nname = '{name}'\nusers = ['{name}']\nproducer_guarantee = 600\n{extra_settings}\n")
    };
    let capacity = "[capacity]\nproducer_byte_rate = 1000\n";
    for (text, cause) in [
        (
            capacity.to_owned() + &format_tenant("a", "") + &format_tenant("b", ""),
            "add up to 1200 B/s, which exceeds the capacity",
        ),
        (capacity.to_owned() + &format_tenant("a", "") + &format_tenant("a", ""), "two tenants are named"),
        (capacity.to_owned() + &format_tenant("a", "producer_byte_rate = 500"), "above its own"),
        (format_tenant("a", ""), "needs producer_byte_rate under [capacity]"),
        ("fleet = 'redis://:hunter2@host'".into(), "a table with the key url"),
        ("[fleet]".into(), "fleet.url must have the form"),
        ("[fleet]\nurl = 'valkey://:hunter2@host:port'".into(), "fleet.url must have the form"),
        ("[fleet]\nurl = 'redis://:hunter2@host".into(), "not valid TOML"),
    ] {
        let error = check_config("a.toml", format!("upstream.bootstrap = 'kafka:9092'\n{text}")).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    let text = format!("{TOML}[fleet]\nurl = 'redis://:hunter2@store'\n[[quota]]\nclient_id = '*'\nrequest_rate = 5");
    let report = check_config("a.toml", text).unwrap();
    assert!(report.contains("store:6379") && !report.contains("hunter2"), "{report}");
    assert!(report.contains("share one budget; client_id = \"<default>\""), "{report}");
}
