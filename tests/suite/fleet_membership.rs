//! Which proxies may join a fleet, and what its members report about each other.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::messages::ProduceRequest;
use serde_json::{Value, json};
use tempfile::TempDir;
use weir_tests::{
    Cluster, DEFAULT_TIMEOUT, Listener, Msk, PortBlock, RawClient, Topic, Valkey, Weir, create_temp_dir, raw,
    toolchain, wait_for, wait_until,
};

use crate::{build_produce, create_connector, format_client_quota, is_store_up};

/// Longer than a rejected proxy would take to reconnect and to replicate quotas.
const REPLICATION_TIME: Duration = Duration::from_secs(4);

/// A store with the users `weir` and `weir-sidecar`.
pub struct RestrictedStore {
    pub server: Valkey,
    _directory: TempDir,
}

impl RestrictedStore {
    /// The users are those of the released manual.
    pub fn start() -> Self {
        Self::start_with_users(include_str!("../fixtures/released-users.acl"), "")
    }

    pub fn start_with_documented_users() -> Self {
        Self::start_with_users(include_str!("../../docs/how-to/fleet.md"), "--appendonly yes")
    }

    fn start_with_users(text: &str, settings: &str) -> Self {
        let directory = create_temp_dir();
        let acl_file = directory.path().join("users.acl");
        fs::write(&acl_file, Vec::from_iter(text.lines().filter(|line| line.starts_with("user "))).join("\n")).unwrap();
        Self { server: Valkey::start(&format!("--aclfile {} {settings}", acl_file.display())), _directory: directory }
    }

    pub fn to_fleet_config(&self, user: &str) -> String {
        format!("fleet.url = '{}'\n", self.format_url(user))
    }

    pub fn connect_as(&self, user: &str) -> redis::Connection {
        redis::Client::open(self.format_url(user)).unwrap().get_connection().unwrap()
    }

    fn format_url(&self, user: &str) -> String {
        format!("redis://{user}:PASSWORD@{}", self.server.address())
    }
}

pub fn set_client_quota(weir: &Weir, client_id: &str) -> Result<String, String> {
    weir.run_cli(&["quota", "set", "--client-id", client_id, "producer_byte_rate=1000000"])
}

pub fn has_client_quota(weir: &Weir, client_id: &str) -> bool {
    weir.run_cli(&["quota", "list"]).unwrap().contains(&format!("{client_id:?}"))
}

/// Produces one batch, and returns the frame size.
pub fn produce_and_count_bytes(weir: &Weir, client_id: &'static str, topic: &Topic) -> u64 {
    let mut client = create_connector(weir, 1, client_id)().unwrap();
    let bytes = client.send_request(&build_produce(topic, "u", 0..20, 1000), 12);
    assert_eq!(client.receive_response::<ProduceRequest>().body.responses[0].partition_responses[0].error_code, 0);
    4 + bytes as u64
}

/// Returns the produced bytes of each client.id.
pub fn query_usage(weir: &Weir) -> BTreeMap<String, u64> {
    let output_text = weir.run_cli(&["usage", "--format", "json", "--by", "client-id"]).unwrap();
    let report: Value = serde_json::from_str(&output_text).unwrap();
    let parse_row = |row: &Value| Some((row["client_id"].as_str()?.into(), row["produce_bytes"].as_u64()?));
    report["rows"].as_array().unwrap().iter().map(|row| parse_row(row).expect(&output_text)).collect()
}

/// Starts a proxy with no login of its own, for a cluster that requires one and is not [`Cluster::shared`].
fn start_sasl_proxy(config: &str) -> Weir {
    Msk::shared().plaintext_proxy_builder(Listener::SaslPlaintext, config).env("WEIR_LOG", "info").start()
}

/// Logs in, requests metadata and produces `kilobytes`. Returns the cluster id.
fn run_sasl_client(weir: &Weir, client_id: &str, topic: &Topic, kilobytes: u64) -> String {
    let [mut bootstrap_client, mut client] = [weir.bootstrap(); 2].map(|address| {
        let mut client = RawClient::connect(address).with_client_id(client_id);
        assert_eq!(client.login_plain("alice", &Msk::get_password("alice")).error_code, 0);
        client
    });
    let cluster_id = bootstrap_client.call_api(&raw::build_metadata_request(topic), 12).body.cluster_id.unwrap();
    let request = build_produce(topic, "s", 0..kilobytes, 1000).with_timeout_ms(5000);
    assert_eq!(client.produce_and_get_error_code(&request), 0);
    cluster_id.to_string()
}

#[track_caller]
fn wait_for_rejection(weir: &Weir) {
    wait_until("the proxy to be rejected", || weir.read_log().contains("its own fleet.name") && !is_store_up(weir));
}

/// Waits until `weir doctor` prints every one of `expected`, and returns its result.
#[track_caller]
fn wait_for_doctor(weir: &Weir, expected: &[&str]) -> Result<String, String> {
    wait_for(&format!("doctor to print {expected:?}"), DEFAULT_TIMEOUT, || {
        sleep(Duration::from_millis(300));
        let result = weir.run_doctor();
        let (Ok(text) | Err(text)) = &result;
        expected.iter().all(|part| text.contains(part)).then_some(result)
    })
}

fn run_adopt(weir: &Weir, cluster_id: &str) -> Result<String, String> {
    weir.run_cli(&["fleet", "adopt", "--config", weir.config_file().to_str().unwrap(), cluster_id])
}

#[test]
fn proxy_of_other_cluster_exchanges_nothing_until_adopted() {
    let [topic, other_topic] = [Cluster::shared(), Msk::shared().cluster()].map(|cluster| cluster.create_topic(&[1]));
    let mut store = RestrictedStore::start();
    let config = store.to_fleet_config("weir") + &format_client_quota("debtor", 10_000);
    let member = Weir::start(Cluster::shared(), &config);
    set_client_quota(&member, "of-member").unwrap();
    produce_and_count_bytes(&member, "of-member", &topic);

    // The other cluster's proxy has a live quota from before it had a fleet.
    let mut outsider = start_sasl_proxy("");
    set_client_quota(&outsider, "of-outsider").unwrap();
    outsider.restart_with_config(&config);
    let assert_separate = |outsider: &Weir| {
        sleep(REPLICATION_TIME);
        wait_until("the store connection", || is_store_up(&member));
        assert!(!has_client_quota(&member, "of-outsider") && !has_client_quota(outsider, "of-member"));
        assert!(!is_store_up(outsider) && member.scrape_metrics().sum_samples("weir_fleet_proxies", &[]) <= 1.0);
        assert!(set_client_quota(outsider, "rejected").unwrap_err().contains("its own fleet.name"));
    };
    assert_separate(&outsider);

    let cluster_id = run_sasl_client(&outsider, "debtor", &other_topic, 900);
    let adopt_command = format!("weir fleet adopt --config FILE {cluster_id}");
    wait_for_doctor(&outsider, &["FAIL  The fleet belongs to Kafka cluster", &adopt_command]).unwrap_err();
    member.run_doctor().unwrap();
    // The shutdown would publish the debt and the usage. The restarted proxy has the id without any client.
    outsider.restart_with_binary(weir_tests::get_weir_binary());
    assert!(outsider.run_cli(&["usage"]).unwrap_err().contains(&adopt_command));
    assert_separate(&outsider);
    let request = build_produce(&topic, "w", 0..100, 1000).with_timeout_ms(3000);
    assert_eq!(create_connector(&member, 1, "debtor")().unwrap().produce_and_get_error_code(&request), 0);
    assert!(query_usage(&member)["debtor"] < 200_000);

    store.server.restart_process();
    assert_separate(&outsider);

    run_adopt(&outsider, &cluster_id).unwrap();
    wait_for_rejection(&member);
    wait_until("the adopted cluster's proxy to load the fleet's quotas", || has_client_quota(&outsider, "of-member"));
}

/// Redis 7.0 replays its append-only file with the permissions of the default user.
#[test]
fn usage_survives_restart_of_store_with_documented_users() {
    let (mut store, topic) = (RestrictedStore::start_with_documented_users(), Cluster::shared().create_topic(&[1]));
    let mut writer = Weir::start(Cluster::shared(), &store.to_fleet_config("weir"));
    let bytes = produce_and_count_bytes(&writer, "app", &topic);
    // The shutdown uploads the usage, and leaves no proxy that could restore it.
    writer.terminate_process();
    assert!(writer.wait_for_exit(DEFAULT_TIMEOUT).success());
    store.server.restart_process();

    let reader = Weir::start(Cluster::shared(), &store.to_fleet_config("weir"));
    wait_until("the store connection", || is_store_up(&reader));
    assert_eq!(query_usage(&reader).get("app"), Some(&bytes));
    let error = store.server.try_query::<String>("PING").unwrap_err();
    assert_eq!(error.code(), Some("NOAUTH"));
}

#[test]
fn proxies_without_cluster_id_join_by_address() {
    let (store, topic) = (RestrictedStore::start(), Msk::shared().cluster().create_topic(&[1]));
    // A proxy with a mistyped address does not claim the fleet.
    let unbound_ports = PortBlock::reserve();
    let mistyped = Weir::builder(&[unbound_ports.address(0)]).config(&store.to_fleet_config("weir")).start();
    wait_until("the store connection", || is_store_up(&mistyped));
    drop(mistyped);

    // A sidecar's claim is enforced, although its user cannot write quotas.
    let sidecar = start_sasl_proxy(&store.to_fleet_config("weir-sidecar"));
    wait_until("the sidecar to join", || is_store_up(&sidecar));
    let outsider = Weir::start(Cluster::shared(), &store.to_fleet_config("weir"));
    wait_for_rejection(&outsider);

    let idle = start_sasl_proxy(&store.to_fleet_config("weir"));
    set_client_quota(&idle, "app").unwrap();
    wait_until("the quota to reach the sidecar", || has_client_quota(&sidecar, "app"));
    let cluster_id = run_sasl_client(&sidecar, "app", &topic, 1);
    assert!(run_adopt(&sidecar, "other").unwrap_err().contains("a user that may write quotas"));
    run_sasl_client(&idle, "app", &topic, 1);
    wait_for_doctor(&sidecar, &[&format!("ok    The fleet belongs to Kafka cluster {cluster_id}")]).unwrap();
    assert!(is_store_up(&sidecar) && !has_client_quota(&outsider, "app"));
}

#[test]
fn config_difference_is_reported_until_resolved() {
    let store = RestrictedStore::start();
    let format_config = |user, rate| {
        store.to_fleet_config(user) + &format!("[[quota]]\nclient_id = 'app'\nproducer_byte_rate = '{rate}'\n")
    };
    let [first, sidecar, mut outlier] =
        [("weir", "900KiB/s"), ("weir-sidecar", "921600"), ("weir-sidecar", "9000KiB/s")]
            .map(|(user, rate)| Weir::start(Cluster::shared(), &format_config(user, rate)));
    let get_metric =
        |weir: &Weir, name, attribute| weir.scrape_metrics().sum_samples(name, &[("attribute", attribute)]);
    let wait_for_differences = |expected: &[(&Weir, f64)]| {
        wait_until("the counts of differing proxies", || {
            expected.iter().all(|(weir, count)| get_metric(weir, "weir_fleet_differing_proxies", "config") == *count)
        })
    };
    wait_for_differences(&[(&first, 1.0), (&sidecar, 1.0), (&outlier, 2.0)]);
    wait_until("the difference to age", || get_metric(&first, "weir_fleet_difference_age_seconds", "config") > 0.0);
    assert_eq!(get_metric(&first, "weir_fleet_differing_proxies", "version"), 0.0);
    let outlier_name_end = format!(":{}. This file", outlier.bootstrap().port());
    wait_for_doctor(&sidecar, &["warn  The fleet's configs differ", &outlier_name_end, "has one version"]).unwrap();

    // After this reload, the sidecar and the outlier have different wrong values. The outlier then crashes.
    fs::write(sidecar.config_file(), sidecar.render_config(&format_config("weir-sidecar", "1KiB/s"))).unwrap();
    wait_for_differences(&[(&first, 2.0)]);
    fs::write(sidecar.config_file(), sidecar.render_config(&format_config("weir-sidecar", "900KiB/s"))).unwrap();
    outlier.kill_process();
    wait_for_differences(&[(&first, 0.0), (&sidecar, 0.0)]);
    assert_eq!(get_metric(&first, "weir_fleet_difference_age_seconds", "config"), 0.0);
    let output_text = wait_for_doctor(&first, &["ok    The fleet has this file's config"]).unwrap();
    assert!(!output_text.contains(&format!(":{}", outlier.bootstrap().port())), "{output_text}");
}

/// 500 records stand in for proxies of a later release, one of which has reported a difference for an hour.
#[test]
fn doctor_fails_on_lasting_difference_in_large_fleet() {
    let store = Valkey::start("");
    let weir = Weir::start(Cluster::shared(), &store.to_fleet_config());
    let script = "local period = math.floor(redis.call('TIME')[1] / 5) \
        for offset = 0, 24 do for member = 1, 500 do \
          local prefix = 'weir:v1:demand:members:' .. (period + offset) .. ':' \
          local index = redis.call('BITFIELD', prefix .. 'count', 'INCRBY', 'i64', 0, 1)[1] \
          redis.call('SET', prefix .. index, cjson.encode({id = 'id' .. member, name = 'node' .. member, version = '9.0', \
            config_digest = 'abc', config_disagreement_seconds = member == 77 and 3600 or 0, health = {lag = 1}})) \
        end end return 1";
    store.run_command(&format!("EVAL \"{script}\" 0"));
    let expected = ["FAIL  The fleet's configs differ: abc on node1,", "497 more", "60 min", "versions differ: 9.0"];
    wait_for_doctor(&weir, &expected).unwrap_err();
    wait_until("the proxy to count the other versions", || {
        weir.scrape_metrics().sum_samples("weir_fleet_differing_proxies", &[("attribute", "version")]) == 500.0
    });
}

#[test]
fn difference_alerts_fire_only_after_threshold() {
    let build_series = |attribute: &str, instance: &str, values: &str| {
        let labels = format!("attribute='{attribute}', job='weir', instance='{instance}'");
        json!({ "series": format!("weir_fleet_difference_age_seconds{{{labels}}}"), "values": values })
    };
    let expect_alerts = |time: &str, names: &[&str]| {
        let samples = names.iter().map(|name| json!({ "labels": format!("{{alertname='{name}'}}"), "value": 1 }));
        json!({ "expr": "count by (alertname) (ALERTS)", "eval_time": time, "exp_samples": Vec::from_iter(samples) })
    };
    // Ten minutes of a rollout, then a difference that lasts.
    let ages = "0+60x4 0+60x4 0+60x1500";
    let test = json!({
        "interval": "1m",
        "input_series": [build_series("config", "a", ages), build_series("config", "b", ages), build_series("version", "a", ages)],
        "promql_expr_test": [
            expect_alerts("24m", &[]),
            expect_alerts("27m", &["WeirFleetConfigDiffers"]),
            expect_alerts("25h", &["WeirFleetConfigDiffers", "WeirFleetVersionsDiffer"]),
        ],
    });
    let (directory, rule_file) = (create_temp_dir(), toolchain::get_source_path("../deploy/alerts/weir.yml"));
    let test_file = directory.path().join("test.json");
    fs::write(&test_file, json!({ "rule_files": [rule_file], "tests": [test] }).to_string()).unwrap();
    Weir::capture_output(Command::new("promtool").args(["test", "rules"]).arg(test_file)).unwrap();
}
