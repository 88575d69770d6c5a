//! Access to the admin port: each route against each role, and the life cycle of named tokens.

mod fleet;
mod metrics;
mod tenants;
mod tls;

use std::fs;
use std::net::SocketAddr;

use serde_json::{Value, json};
use weir_tests::{Cluster, DEFAULT_TIMEOUT, Weir, wait_until};

const ROLES: [&str; 3] = ["viewer", "operator", "admin"];
const TENANTS: &str = "tenant = [{ name = 'payments', users = ['alice'] }, { name = 'search', users = ['bob'] }]\n";
/// The intended policy of each route: its least role, and whether a tenant's token may call it.
const POLICIES: &[(&str, &str, bool)] = &[
    ("GET /v1/explain", "viewer", true),
    ("GET /v1/history", "viewer", true),
    ("GET /v1/quotas", "viewer", true),
    ("GET /v1/status", "viewer", true),
    ("GET /v1/suggestions", "viewer", true),
    ("GET /v1/tokens", "admin", true),
    ("GET /v1/unused", "viewer", true),
    ("GET /v1/usage", "viewer", true),
    ("GET /v1/whoami", "viewer", true),
    ("POST /v1/effects", "operator", false),
    ("POST /v1/forgive", "operator", false),
    ("POST /v1/quotas", "operator", false),
    ("POST /v1/tokens", "admin", true),
    ("POST /v1/tokens/revoke", "admin", true),
];

/// `request` is a method and a path. An empty `token` is not sent. Returns the status and the body.
pub fn send_request(address: SocketAddr, token: &str, request: &str, body: &Value) -> (u16, String) {
    let (method, path) = request.split_once(' ').unwrap();
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let agent = ureq::Agent::from(config.timeout_global(Some(DEFAULT_TIMEOUT)).build());
    let mut builder = ureq::http::Request::builder().method(method).uri(format!("http://{address}{path}"));
    if !token.is_empty() {
        builder = builder.header("Authorization", format!("Bearer {token}"));
    }
    let mut response = match method {
        "POST" => agent.run(builder.header("Content-Type", "application/json").body(body.to_string()).unwrap()),
        _ => agent.run(builder.body(()).unwrap()),
    }
    .unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

fn send_get(weir: &Weir, token: &str, path: &str) -> (u16, String) {
    send_request(weir.admin_address(), token, &format!("GET {path}"), &Value::Null)
}

fn is_accepted(weir: &Weir, token: &str) -> bool {
    send_get(weir, token, "/v1/whoami").0 == 200
}

fn run_cli(weir: &Weir, arguments: &str) -> Result<String, String> {
    weir.run_cli(&Vec::from_iter(arguments.split(' ')))
}

fn run_cli_with_token(weir: &Weir, token: &str, arguments: &str) -> Result<String, String> {
    let mut command = Weir::build_command();
    command.args(arguments.split(' ')).env("WEIR_ADMIN", format!("http://{}", weir.admin_address()));
    Weir::capture_output(command.env("WEIR_ADMIN_TOKEN", token).env("USER", "carol"))
}

#[track_caller]
fn create_token(weir: &Weir, name: &str, role_and_flags: &str) -> String {
    run_cli(weir, &format!("token create --name {name} --role {role_and_flags}")).unwrap().trim().into()
}

/// Returns each operation of the OpenAPI document as a method and a path, with its definition.
fn list_operations(weir: &Weir, token: &str) -> Vec<(String, Value)> {
    let document: Value = serde_json::from_str(&send_get(weir, token, "/openapi.json").1).unwrap();
    let mut operations = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            operations.push((format!("{} {path}", method.to_uppercase()), operation.clone()));
        }
    }
    operations.sort_by(|left, right| left.0.cmp(&right.0));
    operations
}

#[test]
fn each_route_enforces_its_policy_for_each_token() {
    let builder = Weir::builder(&Cluster::shared().addresses()).env("WEIR_METRICS_TOKEN", "scrape-only");
    let weir = builder.config(TENANTS).start();
    let (mut invalid_tokens, mut valid_tokens) = (["", "wrong", "scrape-only"].map(String::from).to_vec(), Vec::new());
    for flags in ["", " --tenant payments"] {
        invalid_tokens.push(create_token(&weir, "expired", &format!("admin --for 1ms{flags}")));
        invalid_tokens.push(create_token(&weir, "revoked", &format!("admin{flags}")));
        run_cli(&weir, &format!("token revoke revoked{flags}")).unwrap();
        for (rank, role) in ROLES.iter().enumerate() {
            valid_tokens.push((create_token(&weir, &format!("a-{role}"), &format!("{role}{flags}")), rank, flags));
        }
    }
    valid_tokens.push((fs::read_to_string(weir.state_dir().join("admin-token")).unwrap().trim().into(), 2, ""));
    wait_until("the tokens to expire", || !run_cli(&weir, "token list").unwrap().contains("expired"));

    let operations = list_operations(&weir, &valid_tokens[0].0);
    let documented_policies = operations.iter().map(|(request, operation)| {
        (&**request, operation["x-weir-role"].as_str().unwrap(), operation["x-weir-allows-tenants"] == true)
    });
    assert_eq!(Vec::from_iter(documented_policies), POLICIES);
    for (request, min_role, allows_tenants) in POLICIES.iter().chain([&("GET /openapi.json", "viewer", true)]) {
        // An empty body changes nothing. A tenant's token may explain only a member.
        let request = &request.replace("explain", "explain?user=alice");
        let send_as = |token| send_request(weir.admin_address(), token, request, &json!({}));
        for token in &invalid_tokens {
            assert_eq!(send_as(token).0, 401, "{request} with {token:?}");
        }
        for (token, rank, flags) in &valid_tokens {
            let (status, body) = send_as(token);
            let is_allowed = ROLES[..=*rank].contains(min_role) && (*allows_tenants || flags.is_empty());
            let expected_statuses: &[u16] = if is_allowed { &[200, 422] } else { &[403] };
            assert!(expected_statuses.contains(&status), "{request} as {}{flags}: {status} {body}", ROLES[*rank]);
        }
    }
    assert_eq!(["/", "/healthz", "/readyz"].map(|path| send_get(&weir, "", path).0), [200; 3]);
}

#[test]
fn tokens_are_named_in_history_stored_hashed_and_survive_restart() {
    let mut weir = Weir::start(Cluster::shared(), TENANTS);
    let [deployer, leaver] = ["deploy-bot", "leaver"].map(|name| create_token(&weir, name, "operator --for 90d"));
    for (arguments, cause) in [
        ("create --name deploy-bot --role viewer", "already named"),
        ("create --name admin --role viewer", "reserved"),
        ("create --name a\u{1b}b --role viewer", "ASCII letters"),
        ("create --name a --role viewer --tenant paymnets", "no tenant is named"),
        ("create --name a --role viewer --for 0s", "must be positive"),
        ("create --name a --role viewer --for 7000000d", "before 9999"),
        ("revoke nobody", "no token is named"),
    ] {
        let error = run_cli(&weir, &format!("token {arguments}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    run_cli(&weir, "token revoke --name leaver").unwrap();
    weir.restart_process();

    let set_quota = |token| run_cli_with_token(&weir, token, "quota set --client-id app producer_byte_rate=1MB/s");
    assert!(set_quota(&leaver).unwrap_err().contains("\"leaver\" is revoked"));
    set_quota(&deployer).unwrap();
    assert!(run_cli(&weir, "quota history").unwrap().contains("carol from 127.0.0.1, by the deploy-bot token"));
    let listing = run_cli(&weir, "token list --all").unwrap();
    assert_eq!(listing.matches("by operator from 127.0.0.1, by the admin token").count(), 3, "{listing}");
    assert!(!run_cli(&weir, "token list").unwrap().contains("leaver"));

    let files = fs::read_dir(weir.state_dir()).unwrap().filter_map(|entry| fs::read(entry.unwrap().path()).ok());
    let stored_text = String::from_utf8_lossy(&Vec::from_iter(files.flatten())).into_owned() + &weir.read_log();
    assert!(stored_text.contains("leaver") && !(stored_text + &listing).contains(deployer.rsplit('.').next().unwrap()));
}

#[test]
fn tenant_admin_cannot_widen_its_access_or_manage_other_tokens() {
    let weir = Weir::start(Cluster::shared(), TENANTS);
    let tenant_admin = create_token(&weir, "lead", "admin --tenant payments --for 1h");
    let other_tokens = [create_token(&weir, "ci", "viewer"), create_token(&weir, "ci", "viewer --tenant search")];
    let run_as_tenant = |arguments: &str| run_cli_with_token(&weir, &tenant_admin, &format!("token {arguments}"));
    for arguments in ["create --name x --role viewer --tenant search", "revoke ci --tenant search", "revoke ci"] {
        assert!(!run_as_tenant(arguments).unwrap_err().contains("search"));
    }

    let minted_token = run_as_tenant("create --name ci --role admin --for 90d").unwrap();
    let identity: Value = serde_json::from_str(&send_get(&weir, minted_token.trim(), "/v1/whoami").1).unwrap();
    assert_eq!(identity, json!({ "name": "ci", "role": "admin", "tenant": "payments" }));
    let entries: Vec<Value> = serde_json::from_str(&run_as_tenant("list --json").unwrap()).unwrap();
    assert_eq!((entries.len(), &entries[0]["expires_at"]), (2, &entries[1]["expires_at"]));

    run_as_tenant("revoke ci").unwrap();
    assert!(!is_accepted(&weir, minted_token.trim()) && other_tokens.iter().all(|token| is_accepted(&weir, token)));
    run_cli(&weir, "token revoke ci").unwrap();
    assert_eq!(other_tokens.map(|token| is_accepted(&weir, &token)), [false, true]);
    assert!(run_cli(&weir, "token revoke ci").unwrap_err().contains("specify the tenant"));
}
