//! Applies the manifests in `deploy/` to a real API server, and runs weir from the resulting objects.

mod chart_validation;
mod clusters;
mod ecs;
mod replicas;
mod systemd;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};
use weir_tests::{
    CertificateAuthority, Client, Cluster, Kubernetes, Listener, Msk, Namespace, PortBlock, RawClient, Role, Sts,
    Valkey, Weir, WeirBuilder, create_temp_dir, raw, toolchain, wait_until,
};

use crate::msk_signing::{configure_pod_identity, remove_static_credentials};
use crate::{build_produce, is_store_up, measure_produce_latency, produce_and_get_user};

/// The config check is disabled, because Helm would wait for its Job, and no node runs it.
const CHART: &str = "weir deploy/helm/weir --set config.upstream.bootstrap={kafka:9092},configCheck.enabled=false";
const QUOTA: &str = "--set config.quota[0].client_id=app,config.quota[0].producer_byte_rate=100000";
const PROBES: [&str; 3] = ["startupProbe", "readinessProbe", "livenessProbe"];

fn read_project_file(path: &str) -> String {
    fs::read_to_string(toolchain::get_source_path("..").join(path)).unwrap()
}

fn get_workload(namespace: &Namespace) -> Value {
    namespace.get_object("daemonset/weir").or_else(|_| namespace.get_object("deployment/weir")).unwrap()
}

/// Runs the release's container against the shared cluster and `store`, checks its probes and quota, then calls
/// `test`.
fn run_proxy(namespace: &Namespace, store: Option<&Valkey>, test: impl FnOnce(&Weir)) {
    let workload = get_workload(namespace);
    namespace.admit_pod(&workload).unwrap();
    let container = namespace.prepare_container(&workload, "weir");
    let url = store.map(|store| ("WEIR__FLEET__URL".into(), format!("redis://{}", store.address())));
    let weir =
        Weir::builder(&Cluster::shared().addresses()).args(&container.args).envs(container.env).envs(url).start();
    for probe in PROBES {
        let path = &workload["spec"]["template"]["spec"]["containers"][0][probe]["httpGet"]["path"];
        assert_eq!(weir.http_get(path.as_str().unwrap()).unwrap().0, 200);
    }
    if store.is_some() {
        wait_until("the store connection", || is_store_up(&weir));
    }
    let topic = Cluster::shared().create_topic(&[1]);
    let start = Instant::now();
    measure_produce_latency(&weir, "app", &topic, 250);
    measure_produce_latency(&weir, "app", &topic, 1);
    assert!(start.elapsed().as_secs_f64() > 1.0, "the chart's quota was not enforced");
    test(&weir);
}

#[track_caller]
fn assert_scrape_only_token(weir: &Weir, token: &str) {
    let get_status = |request| crate::access::send_request(weir.admin_address(), token, request, &Value::Null).0;
    assert!(!token.is_empty());
    assert_eq!(["GET /metrics", "GET /v1/quotas"].map(get_status), [200, 401]);
}

fn set_quota(weir: &Weir) -> Result<String, String> {
    weir.run_cli(&["quota", "set", "--client-id", "live", "producer_byte_rate=1MiB/s"])
}

#[test]
fn chart_bundles_store_and_upgrade_keeps_secrets() {
    let namespace = Kubernetes::shared().create_namespace("bundled");
    namespace.run_helm(&format!("lint --strict {}", &CHART[5..])).unwrap();
    let notes = namespace.run_helm(&format!("install {CHART}")).unwrap();
    assert!(notes.contains("weir.bundled.svc.cluster.local:19092"), "{notes}");
    let get_generation = || namespace.get_object("daemonset/weir").unwrap()["metadata"]["generation"].clone();
    let token = namespace.read_secret("weir", "admin-token");

    // Simulates `--reuse-values` from a release that lacked these keys.
    let absent_keys = "service routingDelaySeconds quotaFiles configCheck kind cluster clusterLabel consoleService \
                       prometheusRule affinity topologySpreadConstraints podDisruptionBudget valkey.affinity";
    let null_values = absent_keys.replace(' ', "=null,") + "=null";
    namespace.run_helm(&format!("upgrade {CHART} {QUOTA} --set {null_values}")).unwrap();
    assert_eq!(get_generation(), 1, "a quota change must not restart the pods");
    namespace.run_helm(&format!("upgrade {CHART} {QUOTA} --set config.listen.broker_port_overrides.98=19200")).unwrap();
    assert_eq!((get_generation(), namespace.read_secret("weir", "admin-token")), (2.into(), token));

    let service = namespace.get_object("service/weir").unwrap();
    let ports = service["spec"]["ports"].as_array().unwrap().iter().map(|port| port["targetPort"].as_u64().unwrap());
    assert!(ports.eq([19092].into_iter().chain(19100..=19196).chain([19200])));
    assert_eq!(service["spec"]["internalTrafficPolicy"], "Local");

    let stateful_set = namespace.get_object("statefulset/weir-valkey").unwrap();
    namespace.admit_pod(&stateful_set).unwrap();
    let container = namespace.prepare_container(&stateful_set, "valkey");
    let mut store = Valkey::start(&container.args.join(" "));
    run_proxy(&namespace, Some(&store), |weir| {
        let mut client = RawClient::connect(weir.bootstrap());
        let broker = client
            .call_api(&raw::build_metadata_request(&Cluster::shared().create_topic(&[1])), 12)
            .body
            .brokers
            .remove(0);
        assert_eq!(broker.host.as_str(), "weir.bundled.svc.cluster.local");
        set_quota(weir).unwrap();
        assert_scrape_only_token(weir, &namespace.read_secret("weir", "metrics-token"));
    });
    store.restart_process();
    run_proxy(&namespace, Some(&store), |weir| assert!(weir.run_cli(&["quota", "list"]).unwrap().contains("\"live\"")));
}

#[test]
fn chart_accepts_external_store_and_secrets() {
    let namespace = Kubernetes::shared().create_namespace("external");
    namespace.install_prometheus_operator_crds();
    let secret = "create secret generic own --from-literal=admin-token=sesame --from-literal=store=hunter2";
    namespace.run_kubectl(&secret.split(' ').collect::<Vec<_>>(), "").unwrap();
    let values = "existingSecret=own,secrets={own},podMonitor.enabled=true,podMonitor.labels.release=metrics";
    let fleet = "config.fleet.url=redis://store:6379,config.fleet.password_file=/etc/weir-secrets/own/store";
    let install_chart = || namespace.run_helm(&format!("install {CHART} {QUOTA} --set {values},{fleet}"));
    assert!(install_chart().unwrap_err().contains("add the key metrics-token"));
    namespace
        .run_kubectl(&["patch", "secret/own", "--patch", r#"{"stringData":{"metrics-token":"scrape"}}"#], "")
        .unwrap();
    install_chart().unwrap();

    let monitor = namespace.get_object("podmonitor/weir").unwrap();
    assert_eq!(monitor["metadata"]["labels"]["release"], "metrics");
    let credentials = &monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"];
    let token = namespace.read_secret(credentials["name"].as_str().unwrap(), credentials["key"].as_str().unwrap());
    assert!(namespace.get_object("statefulset/weir-valkey").is_err() && namespace.get_object("secret/weir").is_err());
    run_proxy(&namespace, Some(&Valkey::start("--requirepass hunter2")), |weir| {
        set_quota(weir).unwrap();
        assert_scrape_only_token(weir, &token);
    });

    let tls = "config.admin.tls.cert_file=/etc/weir-secrets/own/tls.crt";
    let upgrade_chart = |extra| namespace.run_helm(&format!("upgrade {CHART} --set {values},{fleet},{tls}{extra}"));
    assert!(upgrade_chart("").unwrap_err().contains("needs podMonitor.tlsConfig"));
    upgrade_chart(",podMonitor.tlsConfig.serverName=weir").unwrap();
    let endpoint = &namespace.get_object("podmonitor/weir").unwrap()["spec"]["podMetricsEndpoints"][0];
    assert_eq!([&endpoint["scheme"], &endpoint["tlsConfig"]["serverName"]], ["https", "weir"]);
    let container = &namespace.get_object("daemonset/weir").unwrap()["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(PROBES.map(|probe| &container[probe]["httpGet"]["scheme"]), ["HTTPS"; 3]);
}

#[test]
fn chart_validates_values_and_supports_per_node_limits() {
    let namespace = Kubernetes::shared().create_namespace("alone");
    for (values, cause) in [
        ("valkey.enabled=false", "limitsArePerNode=true"),
        ("config.upstream.bootstrap=", "config.upstream.bootstrap is required"),
        ("config.admin.listen=127.0.0.1:19090", "listen on 0.0.0.0"),
        ("service.type=LoadBalancer", "cannot connect to the Service's name"),
        ("config.listen.sni.advertised_host=b-{id}.example.com", "needs config.listen.tls"),
        ("config.listen.transparent=true", "needs config.listen.tls"),
        ("image.tag=20270104", "got number"),
        ("config.quota[0].producer_rate=1", "producer_rate"),
        ("config.fleet.url=redis://:hunter2@store:6379", "password_file"),
        ("config.fleet.sentinel_primary=mymaster", "set config.fleet.url"),
        ("replicaCount=0", "set kind=Deployment"),
        ("podDisruptionBudget.minAvailable=1", "set kind=Deployment"),
        ("kind=Deployment,podDisruptionBudget.minAvailable=1,podDisruptionBudget.maxUnavailable=0", "exclusive"),
        ("prometheusRule.enabled=true", "set podMonitor.enabled=true"),
        ("podMonitor.enabled=true,prometheusRule.enabled=true,prometheusRule.disabledAlerts={WeirUp}", "WeirUp"),
    ] {
        let error = namespace.run_helm(&format!("template {CHART} --set {values}")).unwrap_err();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }

    namespace.run_helm(&format!("install {CHART} {QUOTA} --set valkey.enabled=false,limitsArePerNode=true")).unwrap();
    run_proxy(&namespace, None, |weir| assert!(set_quota(weir).unwrap_err().contains("live_changes is false")));

    let mut as_root = namespace.get_object("daemonset/weir").unwrap();
    as_root["spec"]["template"]["spec"]["securityContext"]["runAsUser"] = 0.into();
    assert!(namespace.admit_pod(&as_root).unwrap_err().contains("violates PodSecurity"));
    for (name, policy) in ["kafka", "orders"]
        .iter()
        .zip(read_project_file("deploy/helm/weir/examples/network-policy.yaml").split("\n---"))
    {
        Kubernetes::shared().create_namespace(name).apply_manifests(policy).unwrap();
    }
}

fn create_tls_secret(namespace: &Namespace, authority: &CertificateAuthority, host: &str) {
    let certificate = authority.issue_server_certificate(&[host]);
    let files = [("--cert", certificate.cert_file), ("--key", certificate.key_file)]
        .map(|(flag, file)| format!("{flag}={}", file.display()));
    namespace.run_kubectl(&["create", "secret", "tls", "weir-tls", &files[0], &files[1]], "").unwrap();
}

/// Sets the environment variables that EKS injects for IRSA, for the service account `account`.
fn configure_irsa(builder: WeirBuilder, account: &Value, token_file: &Path) -> WeirBuilder {
    fs::write(token_file, "a-service-account-token").unwrap();
    let role_arn = account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"].as_str().unwrap();
    remove_static_credentials(builder)
        .env("AWS_ROLE_ARN", role_arn)
        .env("AWS_WEB_IDENTITY_TOKEN_FILE", token_file.to_str().unwrap())
}

#[test]
fn documented_msk_values_resolve_arns_without_delegation_tokens() {
    let (msk, dir) = (Msk::shared_without_delegation_tokens(), create_temp_dir());
    let (namespace, values) = (Kubernetes::shared().create_namespace("msk"), dir.path().join("values"));
    create_tls_secret(&namespace, msk.authority(), "localhost");
    let sample =
        crate::config::extract_samples(&read_project_file("docs/how-to/deploy-kubernetes.md"), "yaml").remove(0);
    fs::write(&values, sample.replace("111122223333", Sts::ACCOUNT)).unwrap();
    let overrides = "podMonitor.enabled=false,valkey.enabled=false,limitsArePerNode=true";
    namespace.run_helm(&format!("install {CHART} --values {} --set {overrides}", values.display())).unwrap();

    msk.warm_up_iam();
    let container = namespace.prepare_container(&namespace.get_object("daemonset/weir").unwrap(), "weir");
    let builder = Weir::builder(&[msk.bootstrap(Listener::StrictIam)]).args(&container.args).envs(container.env);
    let builder = builder.envs(msk.sts().env()).env("SSL_CERT_FILE", msk.authority().ca_file().to_str().unwrap());
    let account = namespace.get_object("serviceaccount/weir").unwrap();
    let weir = configure_irsa(builder, &account, &dir.path().join("token")).start();

    let credentials = msk.sts().assume_role(&Role::new("Orders-Write"), "pod-1");
    let (mut client, token) = (msk.connect_to_proxy(&weir), msk.sts().sign_iam_token(&credentials));
    assert_eq!(client.perform_login("OAUTHBEARER", raw::build_oauth_message("", &token)).error_code, 0);
    assert_eq!(produce_and_get_user(&weir, &mut client, &msk.cluster().create_topic(&[1])), credentials.arn);
    assert_eq!(weir.scrape_metrics().label_values("weir_logins_total", "outcome", &[]), ["reauthentication"]);
    let explanation = weir.run_cli(&["explain", "--user", &credentials.arn]).unwrap();
    assert!(explanation.contains("Orders-Write/*"), "{explanation}");
}

#[test]
fn documented_values_install_with_single_sni_port() {
    let (namespace, dir, authority) =
        (Kubernetes::shared().create_namespace("documented"), create_temp_dir(), CertificateAuthority::generate());
    namespace.install_prometheus_operator_crds();
    create_tls_secret(&namespace, &authority, "*.kafka.example.com");
    let (samples, values) = (
        crate::config::extract_samples(&read_project_file("docs/how-to/deploy-kubernetes.md"), "yaml"),
        dir.path().join("values"),
    );
    let container = samples.iter().fold(None, |_, sample| {
        fs::write(&values, sample).unwrap();
        namespace.run_helm(&format!("upgrade --install {CHART} --values {}", values.display())).unwrap();
        let container = namespace.prepare_container(&get_workload(&namespace), "weir");
        let mut check = Weir::build_command();
        Weir::capture_output(check.arg("check").args(&container.args[1..3]).env("SSL_CERT_FILE", authority.ca_file()))
            .unwrap();
        Some(container)
    });

    let service = &namespace.get_object("service/weir").unwrap()["spec"];
    let ports: Vec<_> =
        service["ports"].as_array().unwrap().iter().map(|item| [&item["port"], &item["targetPort"]]).collect();
    assert_eq!(json!([ports, service["externalTrafficPolicy"]]), json!([[[9098, 19092]], "Local"]));
    let (cluster, container) = (Cluster::shared(), container.unwrap());
    let builder = Weir::builder(&cluster.addresses()).with_single_port().args(&container.args).envs(container.env);
    let store = Valkey::start(&format!("--requirepass {}", namespace.read_secret("weir", "valkey-password")));
    let weir = builder.env("WEIR__FLEET__URL", &format!("redis://{}", store.address())).start();
    let mut client = RawClient::try_connect_tls(weir.bootstrap(), "b-2.kafka.example.com", &authority, None).unwrap();
    let topic = cluster.create_topic(&[2]);
    assert_eq!(client.produce_and_get_error_code(&build_produce(&topic, "w", 0..1, 10)), 0);
    let brokers = client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers;
    assert!(
        brokers
            .iter()
            .all(|item| (item.host.to_string(), item.port) == (format!("b-{}.kafka.example.com", item.node_id.0), 9098))
    );

    let transparent_values = "config.listen.sni=null,config.listen.transparent=true,routingDelaySeconds=120";
    namespace.run_helm(&format!("upgrade {CHART} --values {} --set {transparent_values}", values.display())).unwrap();
    assert_eq!(namespace.get_object("daemonset/weir").unwrap()["spec"]["minReadySeconds"], 120);
    assert_eq!(namespace.get_object("service/weir").unwrap()["spec"]["ports"].as_array().unwrap().len(), 1);
}

#[test]
fn sidecar_manifests_authenticate_as_quota_principal() {
    let (msk, dir) = (Msk::shared_without_delegation_tokens(), create_temp_dir());
    let token_file = dir.path().join("token");
    for kind in ["irsa", "pod-identity"] {
        let namespace = Kubernetes::shared().create_namespace(kind);
        namespace.apply_manifests(&read_project_file(&format!("deploy/sidecar/{kind}.yaml"))).unwrap();
        namespace.apply_manifests(&read_project_file("deploy/sidecar/deployment.yaml")).unwrap();
        let deployment = namespace.get_object("deployment/orders").unwrap();
        namespace.admit_pod(&deployment).unwrap();

        let container = namespace.prepare_container(&deployment, "weir");
        let builder = Weir::builder(&[msk.bootstrap(Listener::StrictIam)]).args(&container.args).envs(msk.sts().env());
        let builder = builder.env("SSL_CERT_FILE", msk.authority().ca_file().to_str().unwrap());
        let weir = match kind {
            "irsa" => {
                configure_irsa(builder, &namespace.get_object("serviceaccount/orders").unwrap(), &token_file).start()
            }
            _ => configure_pod_identity(builder, &Role::with_unique_name("pod")).start(),
        };
        let user = produce_and_get_user(
            &weir,
            &mut RawClient::connect(weir.broker_address(1)),
            &msk.cluster().create_topic(&[1]),
        );
        assert_eq!(user, "arn:aws:sts::111122223333:assumed-role/Orders-Write/orders");
        assert!(weir.run_cli(&["explain", "--user", &user]).unwrap().contains("5 MiB/s"));
    }
}

#[test]
fn compose_config_advertises_host_and_container_addresses() {
    let mut compose = toolchain::build_program_command("docker-compose");
    compose.args(["--profile", "*", "config", "--format", "json"]).current_dir(toolchain::get_source_path(".."));
    let project: Value = serde_json::from_str(&Weir::capture_output(&mut compose).unwrap()).unwrap();
    let volumes =
        project["services"].as_object().unwrap().values().filter_map(|item| item["volumes"].as_array()).flatten();
    for volume in volumes.filter(|volume| volume["type"] == "bind") {
        assert!(fs::exists(volume["source"].as_str().unwrap()).unwrap(), "{volume}");
    }

    let metrics_token = &project["services"]["weir"]["environment"]["WEIR_METRICS_TOKEN"];
    assert!(metrics_token.is_string() && *metrics_token == project["configs"]["metrics-token"]["content"]);

    let cluster = Cluster::shared();
    let port_blocks = std::iter::repeat_with(|| (Weir::builder(&cluster.addresses()), PortBlock::reserve()));
    let (builder, mapped) =
        port_blocks.take(5).find(|(candidate, mapped)| candidate.bootstrap() < mapped.address(0)).unwrap();
    let offset = mapped.address(0).port() - builder.bootstrap().port();
    let config = toolchain::get_source_path("../deploy/compose/weir/weir.toml");
    let builder = builder.args(&["run", "--config", config.to_str().unwrap()]);
    let builder = builder.env("WEIR__LISTEN__MAPPED__ADVERTISED_HOST", "the-host");
    let weir = builder.env("WEIR__LISTEN__MAPPED__OFFSET", &offset.to_string()).start();

    let topic = cluster.create_topic(&[1]);
    let broker_address = weir.broker_address(1);
    for (port, host) in [
        (broker_address.port(), "127.0.0.1"),
        (broker_address.port() + offset, "the-host"),
        (mapped.address(0).port(), "the-host"),
    ] {
        let brokers = RawClient::connect((broker_address.ip(), port).into())
            .call_api(&raw::build_metadata_request(&topic), 12)
            .body
            .brokers;
        let broker = brokers.iter().find(|broker| broker.node_id.0 == 1).unwrap();
        assert_eq!((broker.host.as_str(), broker.port), (host, broker_address.port().into()));
    }
    // Large records, so that the producer exceeds the quota even on a busy machine.
    let job = Client::Java.build_produce_job(weir.bootstrap(), &topic, "noisy").record_size(500_000).max_records(8);
    assert!(job.run_client().throttle_max_ms > 0.0);
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = Weir::capture_output(Weir::build_command().args(["completions", "bash"])).unwrap();
    let file = create_temp_dir();
    fs::write(file.path().join("weir"), script).unwrap();
    let complete = r#". ./weir; COMP_WORDS=(weir "$@") COMP_CWORD=$#; _weir weir "${@: -1}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (arguments, expected_output) in [(&["doc"][..], "doctor\n"), (&["quota", "set", "--cl"], "--client-id\n")] {
        let mut bash = Command::new("bash");
        assert_eq!(
            Weir::capture_output(bash.args(["-c", complete, "bash"]).args(arguments).current_dir(&file)).unwrap(),
            expected_output
        );
    }
}
