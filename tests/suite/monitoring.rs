//! Monitoring of a proxy under load: Prometheus metrics and `weir top`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use weir_tests::greedy::create_filled_topic;
use weir_tests::{
    CertificateAuthority, Cluster, DEFAULT_TIMEOUT, LoadGenerator, Prometheus, RawClient, Valkey, Weir,
    create_temp_dir, raw, toolchain, wait_for, wait_until,
};

use crate::{assert_rate_limited, create_connector, format_client_quota, start_producer, start_tls_proxy};

const RULES: &str = "
tenant = [{ name = 'analytics', client_ids = ['clickstream-*'] }, { name = 'payments', client_ids = ['orders-*'] }]
quota = [
    { client_id = 'clickstream-loader', producer_byte_rate = '1MiB/s' },
    { client_id = 'orders-backfill', consumer_byte_rate = '200KiB/s', mode = 'shadow' },
    { client_id = '<default>', producer_byte_rate = '500KiB/s' },
]";
const LOADER_RULE: &str = "producer_byte_rate of 1 MiB/s for client_id \"clickstream-loader\"";
const INJECTION_CLIENT_ID: &str = "<img src=x onerror=\"window.ran=1\">\u{1b}[2J\u{202e}";

/// Starts three clients: one over its quota, one within its quota, and one over a shadow rule.
fn start_traffic<C: Fn() -> io::Result<RawClient> + Send + 'static>(
    connect: impl Fn(&'static str) -> C,
) -> [LoadGenerator; 3] {
    let cluster = Cluster::shared();
    let (clicks, orders) = (cluster.create_topic(&[1]), create_filled_topic(cluster, &[1], 1 << 20, &[10]));
    let loads = [
        LoadGenerator::start_default_producer(connect("clickstream-loader"), &clicks, 0),
        LoadGenerator::start_default_producer(connect("orders-api"), &orders, 0),
        LoadGenerator::start_fetcher(
            connect("orders-backfill"),
            raw::build_fetch_request(&orders, 0, 0).with_max_bytes(30_000),
            13,
        ),
    ];
    loads[1].set_target_rate(Some(150_000));
    loads[2].set_target_rate(Some(600_000));
    loads
}

fn get_slowdown_causes(status: &Value) -> Vec<&str> {
    let slow_components =
        status["verdicts"].as_array().unwrap().iter().filter(|item| item["is_slowing_clients"] == true);
    // Ignores "proxy", because the test machine may really be CPU-bound.
    slow_components.map(|item| item["part"].as_str().unwrap()).filter(|part| *part != "proxy").collect()
}

#[test]
fn top_reports_enforced_and_shadow_throttling() {
    let weir = Weir::start(Cluster::shared(), RULES);
    let _loads = start_traffic(|client_id| create_connector(&weir, 1, client_id));
    let _injection_load = start_producer(&weir, 1, INJECTION_CLIENT_ID, &Cluster::shared().create_topic(&[1]), 0);
    wait_until("the loader to be throttled", || {
        weir.run_cli(&["top"]).unwrap().contains(&format!("% by the {LOADER_RULE}"))
    });
    thread::sleep(Duration::from_secs(7));

    let status = weir.get_status(&[]);
    let find_row = |list: &str, field: &str, text: &str| {
        status[list].as_array().unwrap().iter().find(|item| item[field] == text).unwrap()
    };
    let [loader, api, backfill] =
        ["clickstream-loader", "orders-api", "orders-backfill"].map(|id| find_row("clients", "client_id", id));
    assert!(get_slowdown_causes(&status).contains(&"quota"));
    assert_rate_limited(loader["byte_rate"].as_f64().unwrap(), 1 << 20, 5.0);
    assert_rate_limited(find_row("limits", "rule", LOADER_RULE)["rate"].as_f64().unwrap(), 1 << 20, 5.0);
    assert_eq!((&loader["throttled_by"], &loader["tenant"]), (&LOADER_RULE.into(), &"analytics".into()));
    assert!(api["throttled_by"].is_null() && api["broker_seconds"].as_f64().unwrap() > 0.0, "{api}");
    assert!(backfill["throttled_by"].is_null() && backfill["shadow_throttled"].as_f64().unwrap() > 0.3, "{backfill}");
    assert_eq!(status["topics"].as_array().unwrap().iter().filter(|item| item["direction"] == "fetch").count(), 1);

    let text = weir.run_cli(&["top"]).unwrap() + &weir.run_cli(&["top", "--json"]).unwrap() + &weir.read_log();
    assert!(text.contains(&format!("% by the {LOADER_RULE}")) && text.contains("\\u001b[2J\\u202e"), "{text}");
    assert!(!text.contains(['\u{1b}', '\u{202e}']));
    let filtered_output = weir.run_cli(&["top", "PAYMENTS"]).unwrap();
    assert!(filtered_output.contains("orders-api") && !filtered_output.contains("clickstream"), "{filtered_output}");
}

/// Starts a TCP relay to `broker`. Returns its address and its adjustable response delay in milliseconds.
fn start_delay_proxy(broker: SocketAddr) -> (SocketAddr, Arc<AtomicU64>) {
    let (listener, delay) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicU64>::default());
    let link = (listener.local_addr().unwrap(), Arc::clone(&delay));
    thread::spawn(move || {
        for mut client_stream in listener.incoming().take(20).flatten() {
            let (mut broker_stream, delay, mut bytes) =
                (TcpStream::connect(broker).unwrap(), Arc::clone(&delay), [0; 4096]);
            let (mut from, mut to) = (client_stream.try_clone().unwrap(), broker_stream.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from, &mut to));
            thread::spawn(move || {
                while let Ok(count @ 1..) = broker_stream.read(&mut bytes) {
                    thread::sleep(Duration::from_millis(delay.load(Relaxed)));
                    let _ = client_stream.write_all(&bytes[..count]);
                }
            });
        }
    });
    link
}

#[test]
fn top_distinguishes_slow_broker_from_quota() {
    let cluster = Cluster::shared();
    let (link, delay) = start_delay_proxy(cluster.address(1));
    let weir = Weir::builder(&[link]).config(&format_client_quota("app", 20_000)).start();
    let address = weir.bootstrap();
    let _load = LoadGenerator::start_default_producer(
        move || Ok(RawClient::try_connect(address)?.with_client_id("app")),
        &cluster.create_topic(&[1]),
        0,
    );
    let wait_for_cause = |expected| {
        wait_for("the slowdown cause", DEFAULT_TIMEOUT, || {
            Some(weir.get_status(&[])).filter(|status| get_slowdown_causes(status) == [expected])
        })
    };
    wait_for_cause("quota");
    assert!(weir.run_cli(&["top", "somebody-else"]).unwrap().contains("No client with recent Produce or Fetch"));

    weir.run_cli(&["quota", "set", "--client-id", "app", "producer_byte_rate=1GB/s"]).unwrap();
    delay.store(400, Relaxed);
    wait_for_cause("broker");
    delay.store(0, Relaxed);
    wait_until("no slowdown to be reported", || get_slowdown_causes(&weir.get_status(&[])).is_empty());
    delay.store(20_000, Relaxed);
    let status = wait_for_cause("broker");
    // The bootstrap broker counts as slow, not stalled, once a probe of another address has had a response.
    let text = status["verdicts"][2]["text"].as_str().unwrap();
    assert!(text.contains("has not responded") || text.contains("is taking"), "{status}");
}

#[test]
fn dashboard_and_alert_queries_return_data() {
    let (authority, mut store) = (Arc::new(CertificateAuthority::generate()), Valkey::start(""));
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), &(store.to_fleet_config() + RULES));
    let _loads = start_traffic(|client_id| {
        let (address, authority) = (weir.broker_address(1), Arc::clone(&authority));
        move || Ok(RawClient::try_connect_tls(address, "localhost", &authority, None)?.with_client_id(client_id))
    });
    let prometheus = Prometheus::start(weir.admin_address());
    let has_data = |query: &str| prometheus.run_query(query).iter().any(|value| value.is_finite());
    wait_until("12 samples", || has_data("count_over_time(weir_limit_utilization_ratio[1m]) > 12"));

    let dashboard: Value = serde_json::from_str(include_str!("../../deploy/grafana/weir.json")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let queries: Vec<_> = targets
        .map(|item| item["expr"].as_str().unwrap().replace("$__rate_interval", "8s").replace("$instance", ".*"))
        .inspect(|query| assert!(query.contains(r#"cluster="$cluster", kafka_cluster="$kafka_cluster""#), "{query}"))
        .map(|query| query.replace("$cluster", "eu").replace("$kafka_cluster", "orders"))
        .collect();
    assert!(queries.len() > 15);
    queries.iter().for_each(|query| assert!(has_data(query), "{query}"));
    let loader = "{rule=~'.*loader.*'}";
    for query in [
        format!("rate(weir_limit_used_total{loader}[8s])"),
        "sum(rate(weir_bytes_total{tenant='analytics'}[8s]))".into(),
    ] {
        // Polls, because concurrent tests can starve the load generators for several seconds.
        wait_until(&query, || (0.8..=1.2).contains(&(prometheus.run_query(&query)[0] / f64::from(1 << 20))));
    }

    for rule in prometheus.fetch_json("rules", &[])["groups"][0]["rules"].as_array().unwrap() {
        let (name, query) = (rule["name"].as_str().unwrap(), rule["query"].as_str().unwrap());
        let expression = [" > ", " < ", " == "].iter().find_map(|comparison| query.rsplit_once(comparison)).unwrap().0;
        // The join is empty if an aggregation drops a cluster label.
        let labelled_series = format!("({expression}) and on (cluster, kafka_cluster) up");
        assert!(rule["health"] == "ok" && has_data(&labelled_series), "{rule}");
        assert!(include_str!("../../docs/reference/runbook.md").contains(&format!("### {name}\n")), "{name}");
    }
    store.kill_process();
    fs::write(weir.config_file(), "nonsense").unwrap();
    wait_until("two alerts", || has_data("count(ALERTS{alertname=~'WeirStoreUnreachable|WeirConfigRefused'}) == 2"));

    let dir = create_temp_dir();
    fs::write(dir.path().join("metrics"), weir.scrape_metrics().text).unwrap();
    let metrics = fs::File::open(dir.path().join("metrics")).unwrap();
    Weir::capture_output(Command::new("promtool").args(["check", "metrics"]).stdin(metrics)).unwrap();
    Weir::capture_output(
        Command::new("promtool")
            .args(["check", "config"])
            .arg(toolchain::get_source_path("../deploy/compose/prometheus.yml"))
            .arg("--syntax-only"),
    )
    .unwrap();
    Weir::capture_output(
        Command::new("promtool").args(["check", "rules"]).arg(toolchain::get_source_path("../deploy/alerts/weir.yml")),
    )
    .unwrap();
}
