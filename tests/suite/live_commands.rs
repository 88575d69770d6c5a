//! `weir quota`, `weir explain`, and the admin HTTP API that they call.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use weir_tests::quota_api::{alter_quotas, build_entry, describe_quotas};
use weir_tests::{Cluster, RawClient, Weir, create_temp_dir, wait_until};

use crate::{build_produce, format_client_quota};

#[track_caller]
fn run_cli(weir: &Weir, line: &str) -> String {
    weir.run_cli(&line.split(' ').collect::<Vec<_>>()).unwrap()
}

#[test]
fn admin_api_requires_token_and_serves_openapi() {
    let weir = Weir::start(Cluster::shared(), "");
    let token_file = weir.state_dir().join("admin-token");
    let token = fs::read_to_string(&token_file).unwrap();
    assert_eq!(fs::metadata(token_file).unwrap().permissions().mode() & 0o077, 0);
    let send_http_request = |request: &str, token: &str| {
        let (mut stream, mut response) = (TcpStream::connect(weir.admin_address()).unwrap(), String::new());
        write!(stream, "{request} HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", token.trim()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].to_owned(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    };

    let document: serde_json::Value = serde_json::from_str(&send_http_request("GET /openapi.json", &token).1).unwrap();
    let paths = document["paths"].as_object().unwrap();
    let names = ["explain", "forgive", "history", "quotas", "status", "suggestions", "unused", "usage"];
    assert!(names.iter().all(|name| paths.contains_key(&format!("/v1/{name}"))), "{:?}", paths.keys());
    let parameters = paths.values().filter_map(|methods| methods["get"]["parameters"].as_array()).flatten();
    let parameter_kinds: HashSet<_> =
        parameters.map(|parameter| (parameter["in"].as_str(), parameter["required"].as_bool())).collect();
    assert_eq!(parameter_kinds, [(Some("query"), Some(false))].into());
    for (path, methods) in paths {
        for request in methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())) {
            assert_eq!([send_http_request(&request, "").0, send_http_request(&request, &token[1..]).0], ["401", "401"]);
            assert!(["200", "415"].contains(&send_http_request(&request, &token).0.as_str()), "{request}");
        }
    }
    assert!(!weir.read_log().contains(token.trim()));

    let env_token_proxy =
        Weir::builder(&Cluster::shared().addresses()).env("WEIR_ADMIN_TOKEN", "0123\n").config("").start();
    let list_quotas = |token| {
        Weir::capture_output(
            Weir::build_command()
                .args(["quota", "list", "--config"])
                .arg(env_token_proxy.config_file())
                .env("WEIR_ADMIN_TOKEN", token),
        )
    };
    assert!(list_quotas("0123").is_ok() && list_quotas("123").unwrap_err().contains("admin token"));
}

#[test]
fn temporary_override_expires_across_restart() {
    let mut weir = Weir::start(Cluster::shared(), &format_client_quota("app", 1024));
    run_cli(&weir, "quota set --client-id app producer_byte_rate=2KiB/s request_rate=0.5 max_connections=3");
    run_cli(&weir, "quota set --client-id app producer_byte_rate=3KiB/s --for 6s");
    let get_effective_rule = |weir: &Weir| run_cli(weir, "explain --client-id app").lines().next().unwrap().to_owned();
    weir.restart_process();
    assert!(
        get_effective_rule(&weir).contains("3 KiB/s") && get_effective_rule(&weir).contains("until"),
        "{}",
        get_effective_rule(&weir)
    );

    wait_until("the override to expire", || get_effective_rule(&weir).contains("2 KiB/s"));
    weir.restart_process();
    assert!(
        get_effective_rule(&weir).contains("2 KiB/s")
            && get_effective_rule(&weir).contains("by operator from 127.0.0.1")
    );
    run_cli(&weir, "quota set --client-id app producer_byte_rate=4KiB/s,request_rate=9 --for 1d");
    assert!(
        run_cli(&weir, "quota remove --client-id app producer_byte_rate request_rate")
            .starts_with("now producer_byte_rate of 2 KiB/s")
    );
    assert_eq!(run_cli(&weir, "quota remove --client-id app").lines().count(), 3);
    assert!(get_effective_rule(&weir).contains("1 KiB/s") && get_effective_rule(&weir).contains("weir.toml"));
    assert_eq!(run_cli(&weir, "quota history").lines().count(), 3 + 1 + 1 + 2 + 2 + 3);

    for (line, cause) in [
        ("quota remove --client-id app", "weir.toml"),
        ("quota remove --client-id ap", "no such quota"),
        ("quota set --client-id app producer_byte_rate=10Mb", "bits or bytes"),
        ("quota set --ip 10.0.0.1 producer_byte_rate=1", "not an ip"),
        ("quota set --ip 10.0.0.0/8 max_connections=1", "not an IP address"),
        ("quota set producer_byte_rate=1", "needs user or client_id"),
        ("quota set --user a request_rate=1 --for=-5s", "for_seconds must be a positive"),
    ] {
        let error = weir.run_cli(&line.split(' ').collect::<Vec<_>>()).unwrap_err();
        assert!(error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn exempt_forgive_and_suspend_release_throttled_client() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("<default>", 10)), cluster.create_topic(&[1]));
    let (mut client, write) =
        (RawClient::connect(weir.broker_address(1)), build_produce(&topic, "d", 0..100, 1000).with_timeout_ms(200));
    let mut run_then_produce = |weir: &Weir, command: &str| {
        run_cli(weir, command);
        // After a rejection, the ordering barrier also rejects requests that follow immediately.
        std::thread::sleep(std::time::Duration::from_millis(500));
        [(); 2].map(|()| client.produce_and_get_error_code(&write) == 0)
    };
    assert_eq!(run_then_produce(&weir, "quota list"), [true, false]);
    assert_eq!(run_then_produce(&weir, "quota forgive --client-id raw"), [true, false]);
    assert_eq!(run_then_produce(&weir, "quota set --client-id raw exempt=true"), [true, true]);
    assert_eq!(run_then_produce(&weir, "quota remove --client-id raw exempt"), [false, false]);
    assert_eq!(run_then_produce(&weir, "quota suspend"), [true, true]);
    assert!(run_cli(&weir, "explain --client-id raw").contains("No limit is enforced for this client"));
    assert_eq!(run_then_produce(&weir, "quota resume"), [false, false]);
    run_cli(&weir, "quota suspend");
    run_cli(&weir, "quota suspend --for 1s");
    wait_until("the suspension to end", || !run_cli(&weir, "quota list").contains("suspended"));
}

#[test]
fn explain_lists_effective_and_overridden_rules() {
    let weir =
        Weir::start(Cluster::shared(), &(format_client_quota("<default>", 1024) + &format_client_quota("app", 2048)));
    run_cli(&weir, "quota set --user alice producer_byte_rate=3KiB/s");
    let explain_output = run_cli(&weir, "explain --user alice --client-id app");
    let expected = [
        "producer_byte_rate of 3 KiB/s for user \"alice\" (live, set at ",
        "  All clients of this user share one budget",
        "  Overrides the producer_byte_rate of 2 KiB/s for client_id \"app\" (/",
        "  Overrides the producer_byte_rate of 1 KiB/s for client_id <default> (/",
        "consumer_byte_rate of 2 KiB/s for client_id \"app\" (/",
        "  All connections with this client.id share one budget",
        "  Overrides the consumer_byte_rate of 1 KiB/s for client_id <default> (/",
    ];
    assert!(
        explain_output.lines().count() == 7
            && explain_output.lines().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{explain_output}"
    );
}

#[test]
fn ip_entities_are_normalized() {
    let weir = Weir::start(Cluster::shared(), "[[quota]]\nip = '::0001'\nmax_connections = 9");
    let saved = weir.state_dir().join("saved.txt");
    fs::write(&saved, "Quota configs for ip '0:0:0:0:0:0:0:1' are connection_creation_rate=7.0\n").unwrap();
    weir.run_cli(&["quota", "import", saved.to_str().unwrap()]).unwrap();
    assert_eq!(weir.run_cli(&["quota", "list"]).unwrap().matches("for ip \"::1\"").count(), 2);
    let removed = weir.run_cli(&["quota", "remove", "--ip", "0::1"]).unwrap();
    assert_eq!(removed, "removed connection_creation_rate for ip \"::1\"\n");
    let error = weir.run_cli(&["quota", "set", "--ip", "::1", "max_connections=1,024"]).unwrap_err();
    assert!(error.contains("1,024"), "{error}");
    weir.run_cli(&["quota", "set", "--ip", "::1", "max_connections=5,connection_creation_rate=6"]).unwrap();
}

#[test]
fn special_characters_survive_import_and_export() {
    let (cluster, dir) = (Cluster::start(&[1]), create_temp_dir());
    let mut direct = RawClient::connect(cluster.bootstrap());
    let rates =
        [("producer_byte_rate", Some(1e7)), ("request_percentage", Some(12.5)), ("consumer_byte_rate", Some(9e18))];
    let entries = vec![
        build_entry(&[("user", Some("CN=O'Neil, \"Jo\",O=x are y"))], &rates),
        build_entry(&[("user", Some("*")), ("client-id", Some("a\\*b, c"))], &rates),
        build_entry(
            &[("user", None), ("client-id", Some("it's"))],
            &[rates[0], ("controller_mutation_rate", Some(5.0))],
        ),
        build_entry(&[("user", Some("bob")), ("client-id", None)], &rates[1..]),
        build_entry(&[("ip", Some("10.0.0.1"))], &[("connection_creation_rate", Some(7.0))]),
    ];
    assert!(alter_quotas(&mut direct, entries, false).values().all(|(code, _)| *code == 0));
    wait_until("the broker to store the quotas", || describe_quotas(&mut direct, &[], false).unwrap().len() == 5);
    // The broker treats `*` as a literal, so weir escapes it with a backslash on import.
    let escape_wildcards = |(mut entity, values): (BTreeMap<_, Option<String>>, _)| {
        entity.values_mut().flatten().for_each(|name| *name = name.replace('*', "\\*"));
        (entity, values)
    };
    let expected =
        describe_quotas(&mut direct, &[], false).map(|listing| listing.into_iter().map(escape_wildcards).collect());
    let describe_quotas = |weir: &Weir| describe_quotas(&mut RawClient::connect(weir.bootstrap()), &[], false);

    let from_cluster = Weir::start(&cluster, "");
    let import = format!("quota import --upstream {}", cluster.bootstrap());
    assert!(run_cli(&from_cluster, &format!("{import} --dry-run")).ends_with("10 would be set; nothing was changed\n"));
    assert_eq!(run_cli(&from_cluster, "quota list"), "");
    run_cli(&from_cluster, &import);
    assert_eq!(describe_quotas(&from_cluster), expected);

    let saved = ["--entity-type users", "--entity-type users --entity-type clients", "--entity-type ips"]
        .map(|types| Cluster::run_tool("ConfigCommand", cluster.bootstrap(), &format!("--describe {types}")));
    for text in [
        saved.concat(),
        saved.concat().replace('\n', "\r"),
        format!("\u{feff}{}", saved.concat().replace('\n', "  \r\n\r\n ")),
    ] {
        let (from_file, file) = (Weir::start(&cluster, ""), dir.path().join("described.txt"));
        fs::write(&file, text).unwrap();
        from_file.run_cli(&["quota", "import", file.to_str().unwrap()]).unwrap();
        assert_eq!(describe_quotas(&from_file), expected);
    }

    let (exported, file) = (run_cli(&from_cluster, "quota export"), dir.path().join("exported.toml"));
    fs::write(&file, &exported).unwrap();
    Weir::capture_output(Weir::build_command().args(["check", "--config"]).arg(file)).unwrap();
    assert_eq!(describe_quotas(&Weir::start(&cluster, &exported[exported.find("[[quota]]").unwrap()..])), expected);
}

#[test]
fn ambiguous_import_is_rejected_with_line_number() {
    let (weir, dir) = (Weir::start(Cluster::shared(), ""), create_temp_dir());
    let valid_line = "Quota configs for client-id 'a' are producer_byte_rate=1.0\n";
    for (line, cause) in [
        ("Quota configs for user-principal 'a', client-id 'b', client-id 'c' are producer_byte_rate=1.0", "ambiguous"),
        ("Quota configs for client-id 'a' are producer_byte_rate=2.0", "an earlier line"),
        ("Quota configs for client-id 'b' are producer_byte_rate=1,5", "not KEY=NUMBER"),
        ("Error while executing config command", "expected \"Quota configs for"),
    ] {
        let file = dir.path().join("described.txt");
        fs::write(&file, format!("{valid_line}{line}")).unwrap();
        let error = weir.run_cli(&["quota", "import", file.to_str().unwrap()]).unwrap_err();
        assert!(error.contains("line 2") && error.contains(cause), "{error}");
    }
    assert_eq!(run_cli(&weir, "quota list"), "");

    let file = dir.path().join("described.txt");
    fs::write(&file, format!("{valid_line}Quota configs for ip 'localhost' are connection_creation_rate=5.0")).unwrap();
    let args = ["quota", "import", file.to_str().unwrap(), "--skip-invalid"];
    assert!(weir.run_cli(&args[..3]).unwrap_err().contains("line 2: ip \"localhost\""));
    assert!(weir.run_cli(&args).unwrap().ends_with("1 set\n"));
}
