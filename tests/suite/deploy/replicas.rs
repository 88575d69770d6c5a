//! The chart as a Deployment.

use serde_json::{Value, json};
use weir_tests::{Kubernetes, Valkey, wait_until};

use super::{CHART, QUOTA, get_workload, run_proxy, set_quota};

#[test]
fn deployment_replicas_share_services_and_fleet() {
    let namespace = Kubernetes::shared().create_namespace("replicas");
    let upgrade_chart = |flags: &str| {
        namespace.run_helm(&format!("upgrade --install {CHART} {QUOTA} --set kind=Deployment {flags}")).unwrap();
        get_workload(&namespace)["spec"].take()
    };
    let get_spec = |object| namespace.get_object(object).unwrap()["spec"].take();

    let deployment = upgrade_chart("");
    let (selector, pod) = (&deployment["selector"], &deployment["template"]["spec"]);
    assert_eq!((&deployment["replicas"], &pod["tolerations"]), (&json!(2), &Value::Null));
    assert_eq!(&pod["topologySpreadConstraints"][1]["labelSelector"], selector);
    let budget = get_spec("poddisruptionbudget/weir");
    assert_eq!((&budget["maxUnavailable"], &budget["selector"]), (&json!(1), selector));
    let (service, console) = (get_spec("service/weir"), get_spec("service/weir-console"));
    assert_eq!([&service["internalTrafficPolicy"], &service["sessionAffinity"]], ["Cluster", "ClientIP"]);
    assert_eq!([&service["selector"], &console["selector"]], [&selector["matchLabels"]; 2]);
    assert_eq!(console["ports"][0]["targetPort"], pod["containers"][0]["ports"][1]["name"]);

    let store = Valkey::start(&format!("--requirepass {}", namespace.read_secret("weir", "valkey-password")));
    run_proxy(&namespace, Some(&store), |first| {
        run_proxy(&namespace, Some(&store), |second| {
            set_quota(first).unwrap();
            wait_until("the live quota", || second.run_cli(&["quota", "list"]).unwrap().contains("\"live\""));
        });
    });

    let anti_affinity = json!([{ "topologyKey": "rack", "labelSelector": selector }]);
    let scheduling = json!({
        "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": anti_affinity } },
        "nodeSelector": { "pool": "kafka" },
        "tolerations": [{ "key": "dedicated", "operator": "Exists" }],
        "priorityClassName": "platform",
    });
    let flags = "--set replicaCount=5,podDisruptionBudget.minAvailable=60%,podLabels.team=platform \
                 --set topologySpreadConstraints[0].topologyKey=rack,topologySpreadConstraints[0].maxSkew=2";
    let deployment = upgrade_chart(&format!("--set-json {scheduling} {flags}"));
    let pod = &deployment["template"]["spec"];
    scheduling.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&pod[key], value));
    assert_eq!(deployment["replicas"], 5);
    assert_eq!(deployment["template"]["metadata"]["labels"]["team"], "platform");
    assert_eq!(
        pod["topologySpreadConstraints"],
        json!([{ "topologyKey": "rack", "maxSkew": 2, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": selector }])
    );
    let budget = get_spec("poddisruptionbudget/weir");
    assert_eq!((&budget["minAvailable"], &budget["maxUnavailable"]), (&json!("60%"), &Value::Null));
}
