//! Live values of tenants, reasons, the history and the warnings of a change, through the CLI.

use std::fs;

use serde_json::Value;
use weir_tests::{Cluster, LoadGenerator, Valkey, Weir, get_released_binary, get_weir_binary, wait_until};

use crate::access::send_request;
use crate::fleet_membership::{
    RestrictedStore, has_client_quota, produce_and_count_bytes, query_usage, set_client_quota,
};
use crate::fleet_upgrade::wait_for_fleet;
use crate::{is_store_up, start_producer};

const TENANTS: &str = "[capacity]\nproducer_byte_rate = '10MB/s'\n\
    [[tenant]]\nname = 'orders'\nclient_ids = ['orders-*']\nproducer_byte_rate = '100kB/s'\n";
const RAISE_CEILING: &str = "quota set --tenant orders producer_byte_rate=2MB/s --reason sale";

/// Returns stdout followed by stderr.
#[track_caller]
fn run_cli(weir: &Weir, line: &str) -> String {
    let mut command = Weir::build_command();
    command.args(line.split(' ')).env("WEIR_ADMIN", weir.admin_address().to_string());
    let output = command.env("WEIR__STATE_DIR", weir.state_dir()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{line}: {text}");
    text
}

#[track_caller]
fn wait_for_output(weir: &Weir, line: &str, expected: &str) {
    wait_until(&format!("`{line}` to print {expected:?}"), || run_cli(weir, line).contains(expected));
}

#[test]
fn change_names_binding_ceiling_which_tenant_option_raises_across_fleet() {
    let (valkey, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let mut proxies = [(); 2].map(|()| Weir::start(Cluster::shared(), &(valkey.to_fleet_config() + TENANTS)));
    wait_for_fleet(&proxies);
    let [first, second] = &mut proxies;
    let load = start_producer(second, 1, "orders-api", &topic, 0);
    wait_for_output(first, "quota set --client-id orders-api request_rate=9000 --dry-run", "currently throttles");
    wait_for_output(
        first,
        "quota set --client-id ordres-api request_rate=1 --dry-run",
        "mean client_id \"orders-api\"?",
    );
    let output = run_cli(first, "quota set --client-id orders-api producer_byte_rate=5MB/s");
    assert!(output.contains("warning: The ceiling of tenant \"orders\", a producer_byte_rate of 100 kB/s"), "{output}");
    let error = first.run_cli(&["quota", "set", "--tenant", "order", "weight=2"]).unwrap_err();
    assert!(error.contains("did you mean \"orders\"?"), "{error}");

    run_cli(first, RAISE_CEILING);
    wait_until("the rate to exceed the old ceiling", || LoadGenerator::measure_rates([&load], 1.0)[0] > 600_000.0);
    drop(load);
    run_cli(first, "quota forgive --client-id orders-api --reason backlog");
    wait_for_output(second, "quota history --kind forgive", "by the admin token, reason \"backlog\"");

    // The store's copy is lost, and a temporary value is accepted during the outage.
    drop(valkey);
    second.restart_process();
    for line in ["quota list", "explain --client-id orders-api", "quota history"] {
        let output = run_cli(second, line);
        let is_expected =
            |line: &str| line.starts_with("producer_byte_rate of 2 MB/s for tenant") && line.contains("\"sale\"");
        assert!(output.lines().any(is_expected), "{line}: {output}");
    }
    let output = run_cli(second, "quota set --tenant orders producer_byte_rate=3MB/s --for 1h");
    assert!(output.contains("local to this proxy") && output.contains("warning: It is unknown"), "{output}");
    let exported = run_cli(second, "quota export");
    assert!(exported.ends_with("client_ids = [\"orders-*\"]\nproducer_byte_rate = \"2 MB/s\"\n"), "{exported}");
    fs::write(first.state_dir().join("exported.toml"), exported).unwrap();
    run_cli(first, &format!("check --config {}", first.state_dir().join("exported.toml").display()));
    assert!(run_cli(second, "quota unset --tenant orders").starts_with("now producer_byte_rate of 2 MB/s"));
}

#[test]
fn history_lists_file_changes_and_stored_usage_counts_as_seen() {
    let (mut weir, topic) = (Weir::start(Cluster::shared(), TENANTS), Cluster::shared().create_topic(&[1]));
    produce_and_count_bytes(&weir, "nightly-job", &topic);
    wait_until("the usage to be stored", || query_usage(&weir).contains_key("nightly-job"));
    fs::write(weir.config_file(), weir.render_config(&TENANTS.replace("100kB", "200kB"))).unwrap();
    wait_for_output(&weir, "quota history", "was 100 kB/s");
    weir.restart_with_config(&TENANTS.replace("100kB", "200kB").replace("orders-*", "shop-*"));
    wait_for_output(&weir, "quota history", "added client_id like \"shop-*\" as a member of tenant \"orders\"");
    assert_eq!(run_cli(&weir, "quota history").lines().count(), 3);

    // The lookup may time out on a busy machine, which the output then says.
    let preview_change =
        |client_id| run_cli(&weir, &format!("quota set --client-id {client_id} request_rate=5 --dry-run"));
    wait_until("the stored client to be known", || !preview_change("nightly-job").contains("warning"));
    wait_until("the misspelled client to be unseen", || {
        preview_change("nightly_job").contains("has been seen in the last 30 days. Did")
    });
    let error = weir.run_cli(&["quota", "suspend", "--reason", &"x".repeat(201)]).unwrap_err();
    assert!(error.contains("at most 200 characters"), "{error}");
    weir.run_cli(&["quota", "suspend", "--reason", "a\n\u{1b}[2J"]).unwrap();
    assert!(run_cli(&weir, "quota history --kind suspend").ends_with("reason \"a\\n\\u{1b}[2J\")\n"));
}

#[test]
fn tenant_token_reads_only_its_own_rules() {
    let weir =
        Weir::start(Cluster::shared(), &format!("{TENANTS}[[tenant]]\nname = 'rival'\nclient_ids = ['rival-*']"));
    for target in ["--client-id orders-api", "--client-id rival-api", "--tenant rival", "--topic rival-topic"] {
        run_cli(&weir, &format!("quota set {target} producer_byte_rate=1MB/s"));
    }
    run_cli(&weir, "quota set --client-id <default> request_rate=5 --reason rival-flood");
    let token = weir.run_cli(&["token", "create", "--name", "t", "--role", "operator", "--tenant", "orders"]).unwrap();
    let send_get = |path| send_request(weir.admin_address(), token.trim(), &format!("GET /v1/{path}"), &Value::Null);
    for path in ["quotas", "history?kind=all", "explain?client_id=orders-api"] {
        let (status, body) = send_get(path);
        assert!(status == 200 && body.contains("orders-api") && body.contains("<default>"), "{path}: {body}");
        assert!(
            !body.contains("rival") && !body.contains(&Cluster::shared().bootstrap().to_string()),
            "{path}: {body}"
        );
    }
    assert_eq!(send_get("explain?client_id=rival-api").0, 403);
}

#[test]
#[ignore = "builds the released version"]
fn released_proxy_keeps_tenant_values_and_reasons() {
    let mut store = RestrictedStore::start();
    let config = store.to_fleet_config("weir") + TENANTS;
    let released =
        Weir::builder(&Cluster::shared().addresses()).with_binary(get_released_binary()).config(&config).start();
    let mut proxies = [released, Weir::start(Cluster::shared(), &config)];
    wait_for_fleet(&proxies);
    let [released, weir] = &mut proxies;
    for line in
        [RAISE_CEILING, "quota forgive --user a", "quota set --client-id known request_rate=5 --reason ticket-7"]
    {
        run_cli(weir, line);
    }
    wait_until("the released proxy to get the known key", || has_client_quota(released, "known"));
    assert!(is_store_up(released) && released.run_cli(&["quota", "list"]).unwrap().lines().count() == 1);
    set_client_quota(released, "from-released").unwrap();
    // A new CLI works with a released proxy.
    assert!(run_cli(released, "quota set --client-id x request_rate=5 --reason r").contains("does not store --reason"));
    ["quota forgive --user a", "quota history", "quota list"]
        .into_iter()
        .for_each(|line| drop(run_cli(released, line)));

    // Only released proxies refill the emptied store, from the same state directory.
    weir.restart_with_binary(get_released_binary());
    store.server.restart_process();
    wait_until("a released proxy to accept a change", || set_client_quota(weir, "later").is_ok());
    weir.restart_with_binary(get_weir_binary());
    let newcomer = Weir::start(Cluster::shared(), &config);
    wait_for_output(&newcomer, "quota list", "producer_byte_rate of 2 MB/s for tenant");
    for expected in ["reason \"sale\"", "reason \"ticket-7\"", "forgave the debts of user \"a\""] {
        wait_for_output(&newcomer, "quota history", expected);
    }
}
