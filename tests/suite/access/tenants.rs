//! No route gives a tenant's token any name or total of another tenant. The requests are derived from the OpenAPI
//! document, so they cover every route and every query parameter.

use std::sync::Arc;

use serde_json::Value;
use weir_tests::{CertificateAuthority, Cluster, LoadGenerator, RawClient, raw, wait_until};

use super::{create_token, list_operations, run_cli, send_get};
use crate::start_tls_proxy;

/// Every name of the other tenant contains this text, except its topic's.
const MARKER: &str = "secret";
/// The other tenant's rates, totals and limits are above this number, and the viewing tenant's are below it.
const THRESHOLD: f64 = 300_000.0;
const RULES: &str = "
tenant = [
    { name = 'payments', users = ['CN=alice'], producer_byte_rate = 20000 },
    { name = 'secret-team', users = ['CN=secret-user'], producer_byte_rate = 3000000 },
]
quota = [
    { user = 'CN=alice', producer_byte_rate = 10000 },
    { user = 'CN=secret-user', producer_byte_rate = 2000000 },
    { client_id = 'secret-idle', consumer_byte_rate = 2000000 },
    { user = '<default>', request_rate = 10000 },
]";

/// Appends each number in `value` that is above [`THRESHOLD`], with the name of its field.
fn find_large_numbers(field: &str, value: &Value, found: &mut Vec<String>) {
    match value {
        // The brokers' disks belong to no tenant.
        Value::Object(fields) if fields.contains_key("usable_bytes") => {}
        Value::Object(fields) => fields.iter().for_each(|(field, value)| find_large_numbers(field, value, found)),
        Value::Array(items) => items.iter().for_each(|item| find_large_numbers(field, item, found)),
        _ => {
            found.extend(value.as_f64().filter(|number| *number > THRESHOLD).map(|number| format!("{field}={number}")))
        }
    }
}

/// Returns the path of `operation` without a query, and with each parameter set to each value that it accepts.
fn list_paths(path: &str, operation: &Value, names: &[&str]) -> Vec<String> {
    let mut paths = vec![path.to_owned()];
    for parameter in operation["parameters"].as_array().into_iter().flatten() {
        let name = parameter["name"].as_str().unwrap();
        let values = match name {
            "by" => &["user", "client_id", "topic", "tenant", "tenant,user", "user,topic"][..],
            _ if parameter["schema"].to_string().contains("boolean") => &["true", "false"],
            _ => names,
        };
        paths.extend(values.iter().map(|value| format!("{path}?{name}={value}")));
    }
    paths
}

#[test]
fn no_route_reveals_another_tenant() {
    let (cluster, authority) = (Cluster::shared(), Arc::new(CertificateAuthority::generate()));
    let config = format!("listen.tls.client_ca_file = {:?}\n{RULES}", authority.ca_file());
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), &config);
    let [own_topic, other_topic] = [(); 2].map(|()| cluster.create_topic(&[1]));
    let start_load = |user: &str, client_id: &'static str, topic, record_count| {
        let (address, authority) = (weir.broker_address(1), Arc::clone(&authority));
        let certificate = authority.issue_client_certificate(user);
        let connect = move || {
            Ok(RawClient::try_connect_tls(address, "localhost", &authority, Some(&certificate))?
                .with_client_id(client_id))
        };
        let request = raw::build_produce_request(topic, 0, raw::build_batch("load", 0..record_count, 500));
        LoadGenerator::start_producer(connect, request, 12)
    };
    let own_load = start_load("alice", "orders", &own_topic, 1);
    own_load.set_target_rate(Some(1000));
    let _other_load = start_load("secret-user", "secret-app", &other_topic, 500);

    let (token, admin_token) =
        (create_token(&weir, "lead", "admin --tenant payments"), create_token(&weir, "secret-admin", "admin"));
    create_token(&weir, "secret-viewer", "viewer --tenant secret-team");
    for target in ["--user CN=secret-user", "--tenant secret-team", &format!("--topic {}", other_topic.name)] {
        let arguments = format!("quota set {target} consumer_byte_rate=4000000 --reason secret-reason");
        super::run_cli_with_token(&weir, &admin_token, &arguments).unwrap();
    }
    run_cli(&weir, "quota set --user CN=alice consumer_byte_rate=30000").unwrap();
    // The unrestricted responses have the numbers that this test looks for, and the tenant's have its own names.
    for path in ["/v1/status", "/v1/usage"] {
        wait_until(path, || {
            let mut numbers = Vec::new();
            find_large_numbers(
                "",
                &serde_json::from_str(&send_get(&weir, &admin_token, path).1).unwrap(),
                &mut numbers,
            );
            numbers.iter().any(|text| text.starts_with("produce_"))
                && send_get(&weir, &token, path).1.contains("CN=alice")
        });
    }
    for path in ["/metrics", "/v1/quotas", "/v1/history", "/v1/explain?user=CN=alice"] {
        assert!(send_get(&weir, &token, path).1.contains("CN=alice"), "{path}");
    }

    let names =
        ["secret-team", "CN=secret-user", "secret-app", &other_topic.name, "payments", "CN=alice", "*", "e", ""];
    let mut paths = vec!["/metrics".to_owned()];
    for (request, operation) in list_operations(&weir, &token) {
        paths.extend(request.strip_prefix("GET ").into_iter().flat_map(|path| list_paths(path, &operation, &names)));
    }
    paths.push(format!("/v1/explain?user=CN=alice&topic={}", other_topic.name));
    let mut leaks = Vec::new();
    for path in paths {
        let (status, body) = send_get(&weir, &token, &path);
        // An error may repeat the request, and a note may quote it.
        let text = match path.split_once('=') {
            Some((_, value)) if status == 200 => body.replace(&format!("\\\"{value}\\\""), ""),
            Some((_, value)) if value.len() > 1 => body.replace(value, ""),
            _ => body.clone(),
        };
        let mut found = Vec::from_iter(
            [MARKER, &other_topic.name].into_iter().filter(|name| text.contains(name)).map(String::from),
        );
        find_large_numbers("", &serde_json::from_str(&body).unwrap_or_default(), &mut found);
        leaks.extend((!found.is_empty()).then(|| format!("{path} has {found:?}: {body:.600}")));
    }
    assert!(leaks.is_empty(), "{}", leaks.join("\n"));
}
