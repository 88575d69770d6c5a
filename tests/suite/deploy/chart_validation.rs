//! The chart's schema, and its hook that runs `weir check`.

use std::{fs, thread};

use serde_json::{Value, json};
use weir_tests::{Kubernetes, Weir, create_temp_dir, toolchain};

use super::{CHART, run_proxy};

/// Renders the chart with `values`, without an API server.
fn render_chart(values: &Value) -> Result<String, String> {
    let directory = create_temp_dir();
    let file = directory.path().join("values.json");
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = toolchain::build_program_command("helm");
    helm.arg("template").args(CHART.split(' ')).args(["--set", "configCheck.enabled=true", "--values"]).arg(file);
    helm.current_dir(toolchain::get_source_path(".."));
    Weir::capture_output(&mut helm)
}

#[test]
fn schema_reports_every_unknown_key_and_invalid_value() {
    let error = render_chart(&json!({
        "replicas": 3,
        "kind": "deployment",
        "service": { "typ": "LoadBalancer" },
        "valkey": { "resources": { "limit": {} } },
        "podDisruptionBudget": { "minAvailable": "half" },
        "config": {
            "window": 10,
            "workers": 0,
            "listen": { "max_request_size": "100M", "advertised_host": "weir:9092" },
            "capacity": { "producer_byte_rate": "1Gbit/s" },
            "quota": [{ "client_id": "app", "producer_byte_rate": "10Mb", "request_rate": -1 }],
        },
        "quotaFiles": {
            "orders.json": "{}",
            "logs.yaml": { "workers": 1, "tenant": [{ "name": "logs", "producer_guarantee": "1,024" }] },
        },
    }))
    .unwrap_err();
    let expected_causes = "'replicas' /kind' 'typ' 'limit' /minAvailable' /window' /config/workers' /max_request_size' \
                           /advertised_host' '1Gbit/s' '10Mb' /request_rate' 'orders.json' 'workers' '1,024'";
    for cause in expected_causes.split(' ') {
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn schema_accepts_rate_notations_and_subchart_globals() {
    let rates = json!([10_485_760, 1.0e7, "1.0E7", "1_048_576", "10MiB/s", "12\u{a0}MB / Second", "1.5 KiB", "5MBps"]);
    let quotas: Vec<_> = (rates.as_array().unwrap().iter().enumerate())
        .map(|(index, rate)| json!({ "client_id": format!("app-{index}"), "producer_byte_rate": rate }))
        .collect();
    render_chart(&json!({ "global": { "region": "eu" }, "config": { "quota": quotas } })).unwrap();
}

#[test]
fn config_check_mounts_secrets_only_if_config_includes_files() {
    for (config, expected_count) in [(json!({}), 1), (json!({ "include": ["/etc/weir-secrets/teams/*"] }), 2)] {
        let text = render_chart(&json!({ "secrets": ["teams"], "config": config })).unwrap();
        let counts =
            ["mountPath: \"/etc/weir-secrets/teams\"", "secretName: \"teams\""].map(|part| text.matches(part).count());
        assert_eq!(counts, [expected_count; 2], "{config}");
    }
}

#[test]
fn config_check_blocks_invalid_team_file_and_valid_one_is_enforced() {
    let (namespace, directory) = (Kubernetes::shared().create_namespace("teams"), create_temp_dir());
    let team_file = directory.path().join("orders.toml");
    let upgrade_chart = |team_text: &str, extra_values: &str| {
        fs::write(&team_file, team_text).unwrap();
        let values = format!("configCheck.enabled=true,valkey.enabled=false,limitsArePerNode=true{extra_values}");
        let file_value = format!(r"quotaFiles.orders\.toml={}", team_file.display());
        let command = format!("upgrade --install {CHART} --timeout 30s --set {values} --set-file {file_value}");
        thread::scope(|scope| {
            let helm = scope.spawn(|| namespace.run_helm(&command));
            let check_result = namespace.complete_job("weir-check", |container| {
                Weir::capture_output(Weir::build_command().args(&container.args).envs(container.env.iter().cloned()))
            });
            let helm_result = helm.join().unwrap();
            assert_eq!(helm_result.is_ok(), check_result.is_ok(), "{helm_result:?} {check_result:?}");
            check_result
        })
    };
    let get_files = || namespace.get_object("configmap/weir").unwrap()["data"].clone();

    let quota = "[[quota]]\r\nclient_id = 'app'\r\nproducer_byte_rate = '100kB/s'\r\n";
    upgrade_chart(quota, "").unwrap();
    let installed_files = get_files();
    let error = upgrade_chart(&quota.replace("100kB/s", "10Mb"), "").unwrap_err();
    assert!(error.contains("quotas.orders.toml") && error.contains("bits or bytes"), "{error}");
    assert_eq!(get_files(), installed_files);

    upgrade_chart(quota, r",quotaFiles.logs\.yaml.quota[0].user=logs,quotaFiles.logs\.yaml.quota[0].request_rate=7")
        .unwrap();
    let generation = &namespace.get_object("daemonset/weir").unwrap()["metadata"]["generation"];
    assert_eq!(generation, 1, "a new team file must not restart the pods");
    run_proxy(&namespace, None, |weir| assert!(weir.run_cli(&["quota", "list"]).unwrap().contains("\"logs\"")));
}
