//! A rule's own burst window: its effect beside the broker's quota, the commands, and fleets with an earlier release.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use weir_tests::quota_api::{ANSWER_CONFIG, describe_quotas, set_quota};
use weir_tests::{Cluster, RawClient, Topic, Valkey, Weir, generate_unique_name, wait_until};

use crate::{build_produce, format_client_quota, is_store_up};

const RATE: u64 = 1 << 20;

#[track_caller]
fn run_cli(weir: &Weir, line: &str) -> String {
    weir.run_cli(&line.split(' ').collect::<Vec<_>>()).unwrap()
}

/// Returns the window of each line that `command` prints, or "" if it has none.
fn list_windows(weir: &Weir, command: &str) -> Vec<String> {
    let get_window = |line: &str| Some(line.split_once("with a window of ")?.1.split([' ', ',']).next()?.to_owned());
    run_cli(weir, command).lines().map(|line| get_window(line).unwrap_or_default()).collect()
}

/// Sends batches of 500 kB until one is throttled. Returns the number that were not, up to `batch_count`.
fn count_unthrottled_batches(address: SocketAddr, client_id: &str, topic: &Topic, batch_count: usize) -> usize {
    let (mut client, start) = (RawClient::connect(address).with_client_id(client_id), Instant::now());
    let request = build_produce(topic, "b", 0..5, 100_000);
    let count = (0..batch_count).take_while(|_| client.call_api(&request, 12).body.throttle_time_ms == 0).count();
    eprintln!("{address}: {count} of {batch_count} batches unthrottled, in {:?}", start.elapsed());
    count
}

#[test]
fn imported_quota_admits_bursts_that_broker_admits() {
    let (cluster, client_id) = (Cluster::shared(), generate_unique_name("batch"));
    let (topic, mut admin) = (cluster.create_topic(&[1]), RawClient::connect(cluster.address(1)));
    let weir = Weir::start(cluster, "");
    // Only the direct client has a broker quota, so every throttle time through weir is weir's.
    assert_eq!(set_quota(&mut admin, &client_id, "producer_byte_rate", Some(RATE as f64)).0, 0);
    let filter = [("client-id", 0, Some(client_id.as_str()))];
    wait_until("the broker to store the quota", || !describe_quotas(&mut admin, &filter, true).unwrap().is_empty());
    let file = weir.state_dir().join("described.txt");
    fs::write(&file, format!("Quota configs for client-id 'batch' are producer_byte_rate={RATE}.0")).unwrap();
    run_cli(&weir, &format!("quota import {}", file.display()));

    let count_batches = |batch_count| {
        [(cluster.address(1), client_id.as_str()), (weir.broker_address(1), "batch")]
            .map(|(address, client_id)| count_unthrottled_batches(address, client_id, &topic, batch_count))
    };
    assert_eq!(count_batches(16), [16, 16]);
    sleep(Duration::from_secs(12));
    let [direct, proxied] = count_batches(60);
    set_quota(&mut admin, &client_id, "producer_byte_rate", None);
    assert!(direct >= 16 && (direct..60).contains(&proxied), "{proxied} batches, and {direct} directly");
}

#[test]
fn window_applies_to_its_own_entry() {
    let cluster = Cluster::shared();
    let (limited_topic, topic) = (cluster.create_topic(&[1]), cluster.create_topic(&[1]));
    let rate = "producer_byte_rate = '200kB/s'";
    let config = format!(
        "[[quota]]\nclient_id = '<default>'\n{rate}\nwindow = '1m'\n\
         [[quota]]\nclient_id = 'strict'\n{rate}\n\
         [[quota]]\nclient_id = 'scheduled'\n{rate}\n\
         [[quota]]\nclient_id = 'scheduled'\n{rate}\nwindow = '1m'\nschedule = 'Mon-Sun 00:00-24:00 UTC'\n\
         [[quota]]\nclient_id = 'long-shadow'\n{rate}\nwindow = '1m'\nmode = 'shadow'\n\
         [[quota]]\nclient_id = 'short-shadow'\n{rate}\nmode = 'shadow'\n\
         [[quota]]\ntopic = '{}'\n{rate}\nwindow = '1m'\n",
        limited_topic.name
    );
    let weir = Weir::start(cluster, &config);
    let count_batches = |client_id, topic| count_unthrottled_batches(weir.broker_address(1), client_id, topic, 4);
    let counts = ["any", "strict", "scheduled", "long-shadow", "short-shadow"].map(|id| count_batches(id, &topic));
    assert_eq!((counts, count_batches("other", &limited_topic)), ([4, 0, 4, 4, 4], 4));
    let metrics = weir.scrape_metrics();
    let has_shadow_wait = |id| metrics.sum_samples("weir_shadow_requests_total", &[("client_id", id)]) > 0.0;
    assert_eq!(["long-shadow", "short-shadow"].map(has_shadow_wait), [false, true]);
}

#[test]
fn live_window_is_set_kept_exported_and_removed() {
    let cluster = Cluster::shared();
    let mut weir =
        Weir::start(cluster, &(ANSWER_CONFIG.to_owned() + &format_client_quota("filed", RATE) + "window = '5s'"));
    let set = "quota set --client-id app producer_byte_rate=1MiB/s max_connections=9 window=1500ms";
    assert_eq!(list_windows(&weir, set), ["1.5s", ""]);
    assert_eq!(list_windows(&weir, "quota set --client-id app window=10s"), ["10s"]);
    let mut admin = RawClient::connect(weir.bootstrap());
    for client_id in ["app", "filed", "new"] {
        assert_eq!(set_quota(&mut admin, client_id, "producer_byte_rate", Some(2048.0)).0, 0);
    }
    let described = describe_quotas(&mut admin, &[("client-id", 0, Some("app"))], true).unwrap();
    assert_eq!(Vec::from_iter(described.into_values()), [[("producer_byte_rate".into(), 2048.0)].into()]);
    run_cli(&weir, "quota set --client-id app window=1h --for 1h");
    weir.restart_process();
    assert_eq!(list_windows(&weir, "quota list"), ["3600s", "10s", "", "5s", "5s", "5s", ""]);
    assert_eq!(list_windows(&weir, "quota history"), ["3600s", "", "5s", "10s", "10s", "", "1.5s"]);
    assert_eq!(list_windows(&weir, "explain --client-id app")[..3], ["3600s", "", "10s"]);

    for (line, cause) in [
        ("quota set --client-id app window=2s", "temporary or scheduled"),
        ("quota set --client-id other max_connections=1 window=2s", "no enforced rate"),
        ("quota set --client-id app request_rate=1 window=10", "with a unit"),
        ("quota set --client-id app request_rate=1 window=2h", "from 10ms to 1h"),
        ("quota remove --client-id new window", "no live window"),
    ] {
        let error = weir.run_cli(&line.split(' ').collect::<Vec<_>>()).unwrap_err();
        assert!(error.contains(cause), "{line}: {error}");
    }
    assert_eq!(list_windows(&weir, "quota remove --client-id app producer_byte_rate"), ["10s"]);
    let exported = run_cli(&weir, "quota export");
    let copy = Weir::start(cluster, &exported[exported.find("[[quota]]").unwrap()..]);
    assert_eq!(list_windows(&copy, "quota list"), ["10s", "", "5s", "5s", ""]);
    assert_eq!(list_windows(&weir, "quota remove --client-id app window"), [""]);
}

#[test]
fn admin_api_accepts_window_as_field_or_key() {
    let weir = Weir::start(Cluster::shared(), "");
    let token = fs::read_to_string(weir.state_dir().join("admin-token")).unwrap();
    let post_change = |fields: &str| {
        let body = format!(r#"{{"changes":[{{"topic":"orders",{fields}}}]}}"#);
        let (mut stream, mut response) = (TcpStream::connect(weir.admin_address()).unwrap(), String::new());
        let headers = format!("Authorization: Bearer {}\r\nContent-Type: application/json", token.trim());
        write!(stream, "POST /v1/quotas HTTP/1.0\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        stream.read_to_string(&mut response).unwrap();
        format!("{} {}", &response[9..12], list_windows(&weir, "quota list").concat())
    };
    for (fields, expected) in [
        (r#""key":"window","value":10"#, "400 "),
        (r#""key":"consumer_byte_rate","value":1024,"window_seconds":0.25"#, "200 250ms"),
        (r#""key":"consumer_byte_rate","value":1024,"window_seconds":3601"#, "400 250ms"),
        (r#""key":"exempt","value":1,"window_seconds":1"#, "400 250ms"),
        (r#""key":"window","value":-1e300"#, "400 250ms"),
        (r#""key":"window","value":10"#, "200 10s"),
        (r#""key":"window","value":null"#, "200 "),
    ] {
        assert_eq!(post_change(fields), expected, "{fields}");
    }
}

#[test]
fn fleet_replicates_window() {
    let store = Valkey::start("");
    let proxies = [(); 2].map(|()| Weir::start(Cluster::shared(), &store.to_fleet_config()));
    wait_until("the proxies to join the fleet", || proxies.iter().all(is_store_up));
    run_cli(&proxies[0], "quota set --client-id app producer_byte_rate=1MiB/s window=10s");
    wait_until("the window to replicate", || list_windows(&proxies[1], "quota list") == ["10s"]);
}

#[test]
#[ignore = "builds the released version"]
fn released_proxy_keeps_rule_with_window() {
    let released_binary = weir_tests::get_released_binary().to_str().unwrap();
    let store = Valkey::start("");
    // The wrapper receives the current binary as its first argument, and runs it unless the marker file exists.
    let script = r#"if [ -e "$MARKER" ]; then shift; exec "$RELEASED" "$@"; else exec "$@"; fi"#;
    let dir = weir_tests::create_temp_dir();
    let markers = ["first", "second"].map(|name| dir.path().join(name));
    fs::write(&markers[1], "").unwrap();
    let [mut first, mut second] = markers.each_ref().map(|marker| {
        let builder = Weir::builder(&Cluster::shared().addresses()).config(&store.to_fleet_config());
        let builder = builder.env("MARKER", marker.to_str().unwrap()).env("RELEASED", released_binary);
        builder.with_wrapper(["sh", "-c", script, "sh"].map(String::from).into()).start()
    });
    wait_until("the proxies to join the fleet", || is_store_up(&first) && is_store_up(&second));
    run_cli(&first, "quota set --client-id app producer_byte_rate=1MiB/s window=10s");
    wait_until("the released proxy to get the rule", || list_windows(&second, "quota list") == [""]);

    // After a rollback and a flush, only released proxies restore the rule, without its window.
    fs::write(&markers[0], "").unwrap();
    first.restart_process();
    assert_eq!(list_windows(&first, "quota list"), [""]);
    assert!(run_cli(&first, "quota history").contains("producer_byte_rate of 1 MiB/s"));
    store.run_command("FLUSHALL");
    wait_until("the rule to be restored", || store.run_command("HLEN weir:v1:quotas") != "0");
    run_cli(&first, "quota set --client-id other request_rate=5");
    assert!(!second.read_log().contains("invalid quota"));

    for (marker, weir) in markers.iter().zip([&mut first, &mut second]) {
        fs::remove_file(marker).unwrap();
        weir.restart_process();
        wait_until("the upgraded proxy to have the window", || list_windows(weir, "quota list") == ["10s", ""]);
    }
}
