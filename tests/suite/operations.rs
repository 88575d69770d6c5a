//! Health, metrics, logs and signals.

use std::net::TcpListener;
use std::time::Duration;

use kafka_protocol::messages::{ApiVersionsRequest, ProduceRequest};
use weir_tests::{Cluster, PortBlock, RawClient, Weir, create_temp_dir, raw, wait_until};

use crate::{build_produce, format_client_quota, wait_for_no_connections};

#[test]
fn proxy_is_healthy_and_logs_unreachable_broker() {
    let unbound_ports = PortBlock::reserve();
    let mut weir = Weir::builder(&[unbound_ports.address(0)]).env("WEIR_LOG_FORMAT", "json").start();
    assert_eq!(weir.http_get("/healthz").unwrap().0, 200);
    let admin = weir.admin_address().to_string();
    let is_healthy = || Weir::build_command().args(["health", "--admin", &admin]).output().unwrap().status.success();
    assert!(is_healthy());

    assert!(RawClient::connect(weir.bootstrap()).try_call(&ApiVersionsRequest::default(), 0).is_err());
    wait_until("the log line", || weir.read_log().contains("connection closed"));
    let events: Vec<serde_json::Value> =
        weir.read_log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let close_event = events.iter().find(|event| event["message"] == "connection closed").unwrap();
    assert!(close_event["cause"].as_str().unwrap().contains(&unbound_ports.address(0).to_string()), "{close_event}");
    assert_eq!(
        [&close_event["level"], &close_event["reason"], &close_event["span"]["port"]],
        ["WARN", "unreachable", "bootstrap"]
    );

    weir.terminate_process();
    assert!(weir.wait_for_exit(Duration::from_secs(10)).success());
    assert!(!is_healthy());
}

#[test]
fn bind_error_reports_port_and_setting() {
    let ports = PortBlock::reserve();
    let _occupied_listener = TcpListener::bind(ports.address(2)).unwrap();
    let mut command = Weir::build_command();
    command.args(["run", "--upstream", &ports.address(9).to_string()]);
    let state_dir = create_temp_dir();
    command.env("WEIR__STATE_DIR", state_dir.path());
    command.env("WEIR__LISTEN__BOOTSTRAP", ports.address(0).to_string());
    command.env("WEIR__LISTEN__BROKER_PORTS", format!("{}-{}", ports.address(1).port(), ports.address(3).port()));
    let output = command.output().unwrap();

    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && message.contains(&format!("{} (listen.broker_ports)", ports.address(2))),
        "{message}"
    );
}

#[test]
fn metrics_count_exact_wire_bytes() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("raw", 50_000)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1));
    let (mut produced, mut fetched) = (0, 0);
    for _ in 0..2 {
        produced += 4 + client.send_request(&build_produce(&topic, "m", 0..150, 1000), 12);
        client.receive_response::<ProduceRequest>();
    }
    fetched += 4 + client.call_api(&raw::build_fetch_request(&topic, 0, 0), 12).bytes.len();

    let metrics = weir.scrape_metrics();
    assert_eq!(
        [metrics.sum_bytes("produce", "raw"), metrics.sum_bytes("fetch", "raw")],
        [produced as u64, fetched as u64]
    );
    assert_eq!(["Produce", "Fetch"].map(|api| metrics.sum_samples("weir_requests_total", &[("api", api)])), [2.0, 1.0]);
    assert!(
        metrics.sum_samples("weir_throttle_wait_seconds_total", &[("user", "ANONYMOUS"), ("direction", "produce")])
            > 0.0
    );
    assert_eq!(metrics.sum_samples("weir_connections", &[]), 1.0);
    drop(client);
    wait_for_no_connections(&weir);
    assert_eq!(
        weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("by", "client"), ("reason", "closed")]),
        1.0
    );
}
