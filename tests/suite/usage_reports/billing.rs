//! Filters, grouping, prices, attribution and time series, and what a tenant's token sees of them.

use std::path::Path;

use serde_json::{Value, json};
use weir_meter::{OVERFLOW_NAME, PageAccumulator, Subject, UsageSummary, UsageTable, UsageTotals};
use weir_tests::{Cluster, RawClient, Weir, get_released_binary, get_weir_binary, raw};

use super::{DAY_SECONDS, produce_batch, query_usage};
use crate::format_user_quota;

/// Runs `binary` with `token`, and returns its standard output and standard error.
fn run_cli(binary: &Path, weir: &Weir, token: &str, args: &str) -> (String, String) {
    let mut command = Weir::build_isolated_command(binary);
    command.args(args.split(' ')).env("WEIR_ADMIN", weir.admin_address().to_string()).env("WEIR_ADMIN_TOKEN", token);
    let output = command.output().unwrap();
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn read_admin_token(weir: &Weir) -> String {
    std::fs::read_to_string(weir.state_dir().join("admin-token")).unwrap().trim().into()
}

fn get_text(weir: &Weir, token: &str, path: &str) -> (u16, String) {
    let request = ureq::get(format!("http://{}{path}", weir.admin_address()));
    let request = request.config().proxy(None).http_status_as_error(false).build();
    let mut response = request.header("Authorization", format!("Bearer {token}")).call().unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

#[track_caller]
fn get_json(weir: &Weir, token: &str, path: &str) -> Value {
    let (status, text) = get_text(weir, token, path);
    assert_eq!(status, 200, "{path}: {text}");
    serde_json::from_str(&text).unwrap()
}

/// Builds a rollup at noon of the day `age_days` ago, from rows of a user, a client.id, a tenant and produced bytes.
fn build_daily_page(age_days: i64, rows: &[(&str, &str, &str, u64)]) -> (std::ops::Range<i64>, Vec<u8>) {
    let (mut table, mut summary) = (UsageTable::default(), UsageSummary::for_page());
    for (user, client_id, tenant, produce_bytes) in rows.iter().copied() {
        let usage = UsageTotals { produce_bytes, requests: 1, ..UsageTotals::default() };
        table.add_usage(Subject::from_client(user, client_id, tenant), usage);
        table.add_usage(Subject::Topic(user), usage);
    }
    summary.add_page(0..5, &table.into_page()).unwrap();
    let age_seconds = age_days * DAY_SECONDS + jiff::Timestamp::now().as_second() % DAY_SECONDS - DAY_SECONDS / 2;
    (age_seconds..age_seconds + 5, summary.into_page())
}

#[test]
fn first_bill_uses_current_tenants_and_prices_requests() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1]));
    for client_id in ["orders-1", "orders-2", "=stray"] {
        produce_batch(&weir, client_id, &topic);
    }
    let mut poller = RawClient::connect(weir.broker_address(1)).with_client_id("poller");
    (0..4).for_each(|_| drop(poller.call_api(&raw::build_metadata_request(&topic), 12)));
    // A report saves the usage so far.
    assert_eq!(Vec::from_iter(query_usage(&weir, "tenant", &[]).into_keys()), [""]);
    weir.restart_with_config(
        "[[tenant]]\nname = 'payments'\nclient_ids = ['orders-*']\n[[tenant]]\nname = 'search'\nclient_ids = ['poller']",
    );
    produce_batch(&weir, "orders-1", &topic);

    let token = read_admin_token(&weir);
    let run_usage = |args: &str| run_cli(get_weir_binary(), &weir, &token, &format!("usage {args}"));
    let list_costs = |args: &str| {
        let (csv, notes) = run_usage(&format!("--format csv --bill 100 {args}"));
        let rows = csv.lines().skip(1).map(|line| Vec::from_iter(line.split(',')));
        (Vec::from_iter(rows.map(|cells| format!("{}={}", cells[cells.len() - 7], cells[cells.len() - 1]))), notes)
    };
    let (costs, notes) = list_costs("--by tenant --request-price 1");
    assert_eq!(costs, ["payments=37.5", "=12.5", "search=50"]);
    assert!(notes.contains("75.0% of these requests were recorded with no tenant"), "{notes}");
    let (costs, notes) = list_costs("--by tenant --request-price 1 --attribution recorded");
    assert_eq!((costs, &*notes), (vec!["=87.5".into(), "payments=12.5".into()], ""));
    let (costs, notes) = list_costs("--by tenant,client-id --request-price 1 --tenant payments");
    assert_eq!(costs, ["orders-1=25", "orders-2=12.5"]);
    assert!(notes.contains("37.50 of it is for tenant \"payments\""), "{notes}");
    let (costs, notes) = list_costs("--tenant paymnets");
    assert!(costs.is_empty() && notes.contains("No usage in this period matches tenant \"paymnets\""), "{notes}");

    let (table, _) = run_usage("--by tenant,client-id --request-price 1 --bill 100");
    let rows = table.lines().skip(3).map(|line| Vec::from_iter(line.split_whitespace()));
    assert_eq!(
        Vec::from_iter(rows.map(|cells| format!("{} {}", cells[0], cells[cells.len() - 1]))).join(", "),
        "payments 37.50, orders-1 25.00, orders-2 12.50, <none> 12.50, =stray 12.50, search 50.00, poller 50.00"
    );
    let document: Value = serde_json::from_str(&run_usage("--by tenant,user --format json").0).unwrap();
    assert_eq!(
        (&document["rows"][0]["tenant"], &document["rows"][0]["user"]),
        (&json!("payments"), &json!("ANONYMOUS"))
    );

    let (_, csv) = get_text(&weir, &token, "/v1/usage?by=tenant,client_id&bill=100&attribution=backfill&format=csv");
    assert!(
        csv.contains("\n,'=stray,") && csv == run_usage("--by tenant,client-id --bill 100 --format csv").0,
        "{csv}"
    );
    // Without `attribution`, the API reports the recorded tenants.
    assert_eq!(get_json(&weir, &token, "/v1/usage?by=tenant")["rows"][0]["name"], "");
}

#[test]
fn series_adds_up_to_rows_at_stored_resolution() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1]));
    weir.insert_usage_history([
        build_daily_page(7, &[("alice", "a", "", 400_000), ("bob", "b", "", 500_000), ("carol", "c", "", 1)]),
        build_daily_page(5, &[("alice", "a", "", 300_000), ("dave", "d", "", 2)]),
    ]);
    let (live_bytes, token) = (produce_batch(&weir, "app", &topic), read_admin_token(&weir));

    let report = get_json(&weir, &token, "/v1/usage?since=30d&points=1000&top=2&limit=1");
    let series = &report["series"];
    let get_first_steps = |column: &Value| json!(column["produce_bytes"].as_array().unwrap()[..3]);
    assert_eq!((&series["step_seconds"], &report["omitted_rows"]), (&json!(DAY_SECONDS), &json!(4)));
    assert_eq!(
        [&series["groups"][0], &series["groups"][1], &series["rest"]].map(get_first_steps),
        [json!([400_000, 0, 300_000]), json!([500_000, 0, 0]), json!([1, 0, 2])]
    );
    let sum_steps =
        |column: &Value| -> u64 { column["produce_bytes"].as_array().unwrap().iter().flat_map(Value::as_u64).sum() };
    assert_eq!(
        (sum_steps(&series["rest"]), &report["total"]["produce_bytes"]),
        (3 + live_bytes, &json!(1_200_003 + live_bytes))
    );

    let series = &get_json(&weir, &token, "/v1/usage?since=24h&points=1000&by=topic")["series"];
    assert_eq!(
        (&series["step_seconds"], sum_steps(&series["groups"][0]), &series["rest"]),
        (&json!(5), live_bytes, &Value::Null)
    );
}

/// Two proxies have the same usage of one tenant, and only one of them has any other usage.
#[test]
fn tenant_reports_are_independent_of_other_usage() {
    let rules = ["alice", "bob", "carol"].map(|user| format_user_quota(user, 1 << 20)).concat();
    let tenants =
        "[[tenant]]\nname = 'payments'\nusers = ['alice', 'bob']\n[[tenant]]\nname = 'search'\nusers = ['carol']";
    let own_rows = [("alice", "app", "", 1 << 20), ("erin", "orders-1", "payments", 2 << 20)];
    let other_rows = [
        ("carol", "app", "search", 9 << 20),
        // bob has since moved to payments.
        ("bob", "app", "search", 8 << 20),
        (OVERFLOW_NAME, OVERFLOW_NAME, "search", 7 << 20),
        ("stray", "app", "", 6 << 20),
    ];
    let histories = [
        vec![build_daily_page(6, &own_rows)],
        vec![
            build_daily_page(9, &other_rows),
            build_daily_page(6, &[&own_rows[..], &other_rows].concat()),
            build_daily_page(5, &other_rows),
        ],
    ];
    let proxies = histories.map(|history| {
        let mut weir = Weir::start(Cluster::shared(), &(rules.clone() + tenants));
        weir.insert_usage_history(history);
        let token = weir.run_cli(&["token", "create", "--name", "team", "--role", "viewer", "--tenant", "payments"]);
        (weir, token.unwrap().trim().to_owned())
    });
    let get_report = |path: &str| {
        let [expected, report] = proxies.each_ref().map(|(weir, token)| {
            get_json(weir, token, path).to_string().replace(weir.config_file().to_str().unwrap(), "weir.toml")
        });
        assert_eq!(report, expected, "{path}");
        serde_json::from_str(&report).unwrap()
    };
    let list_users = |report: Value, pointer: &str| {
        let rows = report["rows"].as_array().unwrap().iter();
        Vec::from_iter(rows.map(|row| row.pointer(pointer).unwrap().as_str().unwrap())).join(" ")
    };
    let until = jiff::Timestamp::now();
    let usage = get_report(&format!("/v1/usage?attribution=backfill&produce_price=1&points=30&top=1&until={until}"));
    assert_eq!(list_users(usage, "/name"), "erin alice");
    assert_eq!(list_users(get_report("/v1/usage?by=tenant,user&limit=1"), "/subgroup"), "erin");
    assert_eq!(list_users(get_report("/v1/usage?user=carol"), "/name"), "");
    assert_eq!(list_users(get_report("/v1/suggestions"), "/quota/user"), "alice erin");
    assert_eq!(list_users(get_report("/v1/unused"), "/quota/user"), "alice bob bob");

    let (weir, token) = &proxies[1];
    for query in ["by=topic", "bill=1", "attribution=current", "tenant=search"] {
        assert_eq!(get_text(weir, token, &format!("/v1/usage?{query}")).0, 403, "{query}");
    }
    let (suggestions, errors) = run_cli(get_weir_binary(), weir, token, "suggest --since 30d");
    assert!(suggestions.contains("user = \"alice\"") && !suggestions.contains("[upstream]"), "{suggestions}{errors}");
}

#[test]
#[ignore = "builds the released version"]
fn cost_reports_are_equal_across_versions() {
    let mut weir = Weir::without_config(Cluster::shared());
    weir.insert_usage_history([build_daily_page(5, &[("a", "x", "t", 7), ("b", "x", "", 7), ("=c", "y", "t", 7)])]);
    let token = read_admin_token(&weir);
    let run_reports = |binary, weir: &Weir| {
        ["--by user --bill 100", "--by tenant --produce-price 9e6", "--by client-id"].map(|args| {
            ["table", "csv", "json"]
                .map(|format| run_cli(binary, weir, &token, &format!("usage --since 9d --format {format} {args}")))
        })
    };
    let outputs = [get_weir_binary(), get_released_binary()].map(|binary| run_reports(binary, &weir));
    weir.restart_with_binary(get_released_binary());
    let expected = run_reports(get_released_binary(), &weir);
    assert!(expected[0][1].0.contains(",33.34\n"), "{expected:?}");
    assert_eq!(outputs, [expected.clone(), expected.clone()]);
    assert_eq!(run_reports(get_weir_binary(), &weir), expected);
    assert!(run_cli(get_weir_binary(), &weir, &token, "usage --tenant t").1.contains("too old"));
}
