//! `weir quota diff`, and the reports of drift.

use std::fs;

use serde_json::Value;
use weir_tests::{Cluster, Weir, create_temp_dir, wait_until_equal};

use super::{assert_contains, format_quota, write_file};
use crate::live_reload::apply_and_wait_for_reload;

const CONFIG: &str = "window = '2s'
capacity.producer_byte_rate = 9000
quota = [
  { client_id = 'a', producer_byte_rate = 1000, scope = 'cluster', window = '10s' },
  { client_id = 'a', producer_byte_rate = 500, mode = 'shadow' },
  { user = 'b*', request_rate = 0.5, schedule = 'Sat-Sun UTC' },
  { ip = '192.0.2.1', blocked = true },
]
tenant = [{ name = 't', users = ['u', 'v*'], producer_guarantee = 2000, weight = 2 }]";
const SECRETS: &str = "listen.tls.cert_file = 'absent'\nfleet.password_file = 'absent'\n";

fn run_command(weir: &Weir, command_line: &str) -> String {
    weir.run_cli(&Vec::from_iter(command_line.split(' '))).unwrap()
}

/// Runs the command as a CI job would: with only a token, the admin address and a file whose secrets are absent.
/// Returns the exit status and both output streams.
fn run_diff(weir: &Weir, token: &str, config: &str, options: &[&str]) -> (i32, String) {
    let (directory, mut command) = (create_temp_dir(), Weir::build_command());
    write_file(directory.path().join("weir.toml"), weir.render_config(&format!("{SECRETS}{config}")));
    command.args(["quota", "diff", "--config", "weir.toml"]).args(options).current_dir(&directory);
    command.env("WEIR_ADMIN", weir.admin_address().to_string()).env("WEIR_ADMIN_TOKEN", token.trim());
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Returns the kind and the key of each difference.
fn list_differences(weir: &Weir, token: &str, config: &str) -> Vec<String> {
    let (status, json) = run_diff(weir, token, config, &["--json"]);
    let differences: Vec<Value> = serde_json::from_str(&json).expect(&json);
    assert_eq!(status, i32::from(!differences.is_empty()));
    let describe_difference = |difference: &Value| {
        let entries = [&difference["file"], &difference["loaded"], &difference["live"][0]];
        let key = entries.into_iter().find_map(|entry| entry["quota"]["key"].as_str());
        format!("{} {}", difference["kind"].as_str().unwrap(), key.unwrap())
    };
    differences.iter().map(describe_difference).collect()
}

#[test]
fn diff_reports_every_kind_of_setting() {
    let weir = Weir::start(Cluster::shared(), CONFIG);
    let token = run_command(&weir, "token create --name ci --role viewer");
    assert_eq!(run_diff(&weir, &token, CONFIG, &[]), (0, "No differences.\n".into()));
    for (original, replacement, expected) in [
        ("1000", "'1kB/s'", &[][..]),
        ("1000", "1001", &["change producer_byte_rate"]),
        ("'cluster'", "'broker'", &["change producer_byte_rate"]),
        ("'10s'", "'11s'", &["change producer_byte_rate"]),
        ("'2s'", "'3s'", &["change window"]),
        ("9000", "9001", &["change capacity.producer_byte_rate"]),
        ("Sat-Sun", "Fri-Sun", &["add request_rate", "remove request_rate"]),
        ("blocked = true", "max_connections = 1", &["remove blocked", "add max_connections"]),
        ("'u', ", "", &["remove member"]),
        (", weight = 2", "", &["remove weight"]),
        ("2000", "3000", &["change producer_guarantee"]),
    ] {
        assert_eq!(list_differences(&weir, &token, &CONFIG.replace(original, replacement)), expected, "{replacement}");
    }
    let (_, text) = run_diff(&weir, &token, &CONFIG.replace("0.5", "7").replace("'u'", "'w'"), &[]);
    assert_contains(&text, "~ request_rate of 7 for user");
    assert_contains(&text, "\n    loaded: request_rate of 0.5 for user");
    assert_contains(&text, "+ user \"w\" as a member of tenant \"t\" (weir.toml)");
    assert_contains(&text, "1 to add (+), 1 to change (~), 1 to remove (-)");

    let tenant_token = run_command(&weir, "token create --name team --role viewer --tenant t");
    for (token, config, expected) in [
        (&*token, "quota = 1", "weir.toml, line"),
        ("invalid", CONFIG, "does not know the token"),
        (&tenant_token, CONFIG, "a token without a tenant"),
    ] {
        let (status, text) = run_diff(&weir, token, config, &[]);
        assert!(status == 2 && text.contains(expected), "{status}: {text}");
    }
}

#[test]
fn diff_compares_with_live_values() {
    let weir = Weir::start(Cluster::shared(), CONFIG);
    let token = run_command(&weir, "token create --name ci --role viewer");
    let compare_rate = |rate| list_differences(&weir, &token, &CONFIG.replace("1000", rate));

    run_command(&weir, "quota set --client-id a producer_byte_rate=4000 --for 1h");
    assert_eq!(
        [compare_rate("1000"), compare_rate("4000")],
        [["hidden producer_byte_rate"], ["change producer_byte_rate"]]
    );
    run_command(&weir, "quota set --client-id a producer_byte_rate=4000");
    assert_eq!(compare_rate("4000"), [""; 0]);
    let (_, text) = run_diff(&weir, &token, &CONFIG.replace("1000", "3000"), &[]);
    assert_contains(&text, "! producer_byte_rate of 3 kB/s");
    assert_contains(&text, "hidden by the producer_byte_rate of 4 kB/s");

    run_command(&weir, "quota set --tenant t weight=3");
    run_command(&weir, "quota set --client-id other request_rate=1");
    let without_rule = CONFIG.replace("{ client_id = 'a', producer_byte_rate = 1000", "#");
    let expected = ["hidden weight", "live producer_byte_rate", "live request_rate"];
    assert_eq!(list_differences(&weir, &token, &without_rule), expected);
}

#[test]
fn drift_is_reported_in_log_metric_and_doctor() {
    let format_config = |rate| {
        let tenant =
            format!("[[tenant]]\nname = 't'\nusers = ['u']\nproducer_byte_rate = {rate}\nproducer_guarantee = 100\n");
        ["capacity.producer_byte_rate = 9000\n".into(), format_quota("a", rate), format_quota("b", "1000"), tenant]
            .concat()
    };
    let weir = Weir::start(Cluster::shared(), &format_config("2000"));
    let count_drifts = || {
        let metrics = weir.scrape_metrics();
        ["permanent", "temporary"]
            .map(|lifetime| metrics.sum_samples("weir_config_drift_values", &[("lifetime", lifetime)]))
    };
    let reload_with_rate = |rate| {
        let text = weir.render_config(&format_config(rate));
        apply_and_wait_for_reload(&weir, "loaded", || fs::write(weir.config_file(), text).unwrap());
    };
    run_command(&weir, "quota set --client-id a producer_byte_rate=2000");
    run_command(&weir, "quota set --client-id live-only producer_byte_rate=2000");
    run_command(&weir, "quota set --client-id b producer_byte_rate=2000 --for 1h");
    wait_until_equal("the drift metric", [0.0, 1.0], count_drifts);
    run_command(&weir, "quota set --tenant t producer_guarantee=1500");
    wait_until_equal("the drift metric", [1.0, 1.0], count_drifts);

    // The live guarantee exceeds the new ceiling, so it is no longer applied and hides nothing.
    reload_with_rate("1000");
    assert_eq!(count_drifts(), [1.0, 1.0]);
    let log = weir.read_log();
    let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("config drift")));
    assert!(matches!(warnings[..], [line] if line.contains("quota[0] in ") && line.contains("2 kB/s")), "{log}");
    let report = weir.run_doctor().unwrap();
    assert_contains(&report, "warn  Config drift: the producer_byte_rate of 2 kB/s for client_id \"a\"");
    assert_contains(&report, "ok    The temporary producer_byte_rate of 2 kB/s for client_id \"b\"");
    assert_eq!(report.matches("Config drift").count(), 1, "{report}");

    run_command(&weir, "quota remove --client-id a");
    run_command(&weir, "quota remove --client-id b");
    wait_until_equal("the drift metric", [0.0, 0.0], count_drifts);
}

/// Client `z` sorts after as many temporary values as `doctor` lists. The file's weight equals the default.
#[test]
fn doctor_lists_permanent_drift_before_temporary_values() {
    let client_ids = Vec::from_iter((0..20).map(|index| format!("c{index}")));
    let quotas = String::from_iter(client_ids.iter().map(|client_id| format_quota(client_id, "1000")));
    let tenant = "[[tenant]]\nname = 't'\nusers = ['u']\nweight = 1\n";
    let weir = Weir::start(Cluster::shared(), &(quotas + tenant + &format_quota("z", "1000")));
    for client_id in client_ids {
        run_command(&weir, &format!("quota set --client-id {client_id} producer_byte_rate=2000 --for 1h"));
    }
    run_command(&weir, "quota set --client-id z producer_byte_rate=2000");
    run_command(&weir, "quota set --tenant t weight=5");
    let report = weir.run_doctor().unwrap();
    assert_contains(&report, "Config drift: the producer_byte_rate of 2 kB/s for client_id \"z\"");
    assert_contains(&report, "Config drift: the weight of 5");
    assert_contains(&report, "In total, 22 values are hidden");
}
