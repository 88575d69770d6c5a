//! One release for each Kafka cluster, with the Prometheus operator's objects.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use weir_tests::{Kubernetes, Weir, create_temp_dir};

use super::CHART;

#[test]
fn releases_coexist_and_alert_only_on_their_own_series() {
    let (namespace, directory) = (Kubernetes::shared().create_namespace("clusters"), create_temp_dir());
    namespace.install_prometheus_operator_crds();
    let monitoring = "podMonitor.enabled=true,prometheusRule.enabled=true,prometheusRule.alertLabels.team=platform,\
                      prometheusRule.disabledAlerts={WeirLimitSaturated}";
    let build_install = |name, values| format!("install {name}-{CHART} --set {monitoring},cluster={name},{values}");

    let (mut input_series, mut expected_alerts) = (Vec::new(), Vec::new());
    for (name, label) in [("orders", "cluster"), ("logs", "kafka_cluster")] {
        // Helm fails if an object belongs to the other release.
        namespace.run_helm(&build_install(name, format!("clusterLabel={label}"))).unwrap();
        let get_spec = |kind| namespace.get_object(&format!("{kind}/{name}-weir")).unwrap()["spec"].take();
        let (daemon_set, monitor, rules) = (get_spec("daemonset"), get_spec("podmonitor"), get_spec("prometheusrule"));
        assert!(!["hostPort", "hostNetwork", "hostPath"].iter().any(|key| daemon_set.to_string().contains(key)));
        assert_eq!(monitor["selector"], daemon_set["selector"]);
        assert_eq!(monitor["selector"]["matchLabels"]["app.kubernetes.io/instance"], format!("{name}-weir"));

        let scope = format!("{{namespace='clusters', service='{name}-weir'");
        for rule in rules["groups"][0]["rules"].as_array().unwrap() {
            let text = rule.to_string();
            assert!(text.contains(&scope) && rule["alert"] != "WeirLimitSaturated", "{text}");
            assert!(text.matches("weir_").count() <= text.matches(&scope).count(), "{text}");
        }
        fs::write(directory.path().join(name), rules.to_string()).unwrap();

        let relabelings = monitor["podMetricsEndpoints"][0]["relabelings"].as_array().unwrap().iter();
        let format_label = |item: &Value| format!("{}={},", item["targetLabel"].as_str().unwrap(), item["replacement"]);
        let target_labels: String = relabelings.map(format_label).collect();
        let series = format!("weir_quotas_suspended{{{target_labels} namespace=\"clusters\"}}");
        input_series.push(json!({ "series": series, "values": "1x70" }));
        let mut alerts = rules["groups"][0]["rules"].as_array().unwrap().iter();
        let rule = alerts.find(|rule| rule["alert"] == "WeirQuotasSuspended").unwrap();
        let labels = json!({
            label: name, "namespace": "clusters", "service": format!("{name}-weir"), "severity": "warning", "team": "platform",
        });
        expected_alerts.push(json!({ "exp_labels": labels, "exp_annotations": rule["annotations"] }));
    }
    let alert_test = json!({ "eval_time": "65m", "alertname": "WeirQuotasSuspended", "exp_alerts": expected_alerts });
    let test = json!({ "interval": "1m", "input_series": input_series, "alert_rule_test": [alert_test] });
    let test_file = directory.path().join("test.json");
    fs::write(&test_file, json!({ "rule_files": ["orders", "logs"], "tests": [test] }).to_string()).unwrap();
    Weir::capture_output(Command::new("promtool").args(["test", "rules"]).arg(test_file)).unwrap();

    // Only the operator's definition has a pattern for this field.
    let error = namespace.run_helm(&build_install("audit", "podMonitor.interval=often".into())).unwrap_err();
    assert!(error.contains("podMetricsEndpoints[0].interval"), "{error}");
}
