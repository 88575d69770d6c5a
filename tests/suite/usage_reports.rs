//! `weir usage` and the reports derived from it: suggested quotas, unused rules and uncovered traffic.

mod billing;
mod suggestions;

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;
use weir_meter::{Subject, UsageTable, UsageTotals};
use weir_tests::{Client, Cluster, DEFAULT_TIMEOUT, RawClient, Topic, Valkey, Weir, create_temp_dir, wait_until};

use crate::{build_produce, format_client_quota, format_user_quota, wait_for_no_connections};

const DAY_SECONDS: i64 = 24 * 3600;

/// Returns the rows of `weir usage`, keyed by the `group_by` column.
fn query_usage(weir: &Weir, group_by: &str, extra_args: &[&str]) -> BTreeMap<String, Value> {
    let output_text = weir.run_cli(&[&["usage", "--format", "json", "--by", group_by], extra_args].concat()).unwrap();
    let rows = serde_json::from_str::<Value>(&output_text).unwrap()["rows"].as_array().unwrap().clone();
    rows.into_iter().map(|row| (row[group_by].as_str().unwrap().into(), row)).collect()
}

fn query_produce_bytes(weir: &Weir, extra_args: &[&str]) -> u64 {
    query_usage(weir, "user", extra_args).values().map(|row| row["produce_bytes"].as_u64().unwrap()).sum()
}

/// Produces one 20 kB batch, and returns the frame size.
fn produce_batch(weir: &Weir, client_id: &str, topic: &Topic) -> u64 {
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
    let bytes = client.send_request(&build_produce(topic, "u", 0..20, 1000), 12);
    client.receive_response::<kafka_protocol::messages::ProduceRequest>();
    4 + bytes as u64
}

fn encode_page(rows: &[(&str, &str, u64)]) -> Vec<u8> {
    let mut table = UsageTable::default();
    for (user, client_id, produce_bytes) in rows.iter().copied() {
        table.add_usage(
            Subject::from_client(user, client_id, ""),
            UsageTotals { produce_bytes, requests: 1, ..UsageTotals::default() },
        );
    }
    table.into_page()
}

#[test]
fn usage_totals_match_broker_metrics() {
    let dir = create_temp_dir();
    let metrics = dir.path().join("metrics");
    let cluster = Cluster::start_with_settings(&[1], &format!("weir.metrics.file={}", metrics.display()));
    let weir = Weir::start(&cluster, "[[tenant]]\nname = 'team'\nclient_ids = ['java*']");
    for (client, tag) in [(Client::Java, "java"), (Client::Librdkafka, "librdkafka")] {
        let topic = cluster.create_topic(&[1, 1]);
        client
            .build_produce_job(weir.bootstrap(), &topic, tag)
            .partitions(0..2)
            .record_size(2000)
            .max_records(10_000)
            .run_client();
        client.build_consume_job(weir.bootstrap(), &topic, tag).partitions(0..2).max_records(10_000).run_client();
        thread::sleep(Duration::from_millis(1500));

        let (by_topic, by_client) =
            (&query_usage(&weir, "topic", &[])[&topic.name], &query_usage(&weir, "client_id", &[])[tag]);
        for (column, metric) in [("produce_bytes", "BytesInPerSec"), ("fetch_bytes", "BytesOutPerSec")] {
            let text = fs::read_to_string(&metrics).unwrap();
            let line = text.lines().find_map(|line| line.strip_prefix(&format!("{metric}:{} ", topic.name)));
            let broker_bytes: f64 = line.unwrap().parse().unwrap();
            let ratios = [by_topic, by_client].map(|row| row[column].as_f64().unwrap() / broker_bytes);
            eprintln!("{tag}, {metric}: {ratios:.4?}");
            assert!(ratios.iter().all(|ratio| (1.0..1.01).contains(ratio)), "{tag}, {metric}: {ratios:?}");
        }
    }
    let by_tenant = query_usage(&weir, "tenant", &[]);
    assert_eq!(by_tenant["team"]["fetch_bytes"], query_usage(&weir, "client_id", &[])["java"]["fetch_bytes"]);
    assert_eq!(Vec::from_iter(by_tenant.keys()), ["", "team"]);
}

#[test]
fn multi_topic_request_splits_bytes_and_throttle_time() {
    let cluster = Cluster::shared();
    let (weir, topics) =
        (Weir::start(cluster, &format_client_quota("app", 100_000)), [(); 2].map(|()| cluster.create_topic(&[1])));
    let mut request = build_produce(&topics[0], "u", 0..150, 1000);
    request.topic_data.extend(build_produce(&topics[1], "u", 0..50, 1000).topic_data);
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
    let sent_bytes: usize = [12, 13].map(|version| 4 + client.send_request(&request, version)).iter().sum();
    (0..2).for_each(|_| drop(client.receive_response::<kafka_protocol::messages::ProduceRequest>()));
    drop(client);
    wait_for_no_connections(&weir);

    let (by_topic, client_row) = (query_usage(&weir, "topic", &[]), &query_usage(&weir, "client_id", &[])["app"]);
    let get_column = |name: &str| topics.each_ref().map(|topic| by_topic[&topic.name][name].as_f64().unwrap());
    let ([larger, smaller], throttled) =
        (get_column("produce_bytes"), client_row["throttled_seconds"].as_f64().unwrap());
    assert_eq!(
        (larger + smaller, &client_row["produce_bytes"], &client_row["requests"]),
        (sent_bytes as f64, &sent_bytes.into(), &2.into())
    );
    assert!((2.95..3.05).contains(&(larger / smaller)) && get_column("requests") == [2.0; 2], "{by_topic:?}");
    // The hold and both throttle times overlap, and end once 400 kB minus one window of quota has accrued.
    assert!((2.5..3.2).contains(&throttled), "{client_row}");
    assert!((get_column("throttled_seconds").iter().sum::<f64>() - throttled).abs() < 0.01, "{by_topic:?}");
}

#[test]
fn usage_is_flushed_periodically_and_at_shutdown() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1]));
    let mut sent_bytes = produce_batch(&weir, "app", &topic);
    weir.terminate_process();
    assert!(weir.wait_for_exit(DEFAULT_TIMEOUT).success());
    weir.restart_process();
    sent_bytes += produce_batch(&weir, "app", &topic);
    thread::sleep(Duration::from_secs(10));
    weir.restart_process();
    assert_eq!(query_produce_bytes(&weir, &[]), sent_bytes);
}

#[test]
fn fleet_usage_counts_stopped_proxies_once() {
    let (cluster, mut store) = (Cluster::shared(), Valkey::start(""));
    let [mut stopped, mut running] = [(); 2].map(|()| Weir::start(cluster, &store.to_fleet_config()));
    let topic = cluster.create_topic(&[1]);
    let mut sent_bytes = produce_batch(&stopped, "app", &topic);
    stopped.terminate_process();
    assert!(stopped.wait_for_exit(DEFAULT_TIMEOUT).success());
    drop(stopped);

    store.set_suspended(true);
    sent_bytes += produce_batch(&running, "app", &topic);
    assert!(running.run_cli(&["usage"]).unwrap_err().contains("cannot read usage"));
    // Simulates a crash after the store accepted the page but before the proxy received the acknowledgement.
    let unsent = fs::read(running.state_dir().join("usage.db")).unwrap();
    store.set_suspended(false);
    assert_eq!(query_produce_bytes(&running, &[]), sent_bytes);
    running.kill_process();
    fs::write(running.state_dir().join("usage.db"), unsent).unwrap();
    assert_eq!(running.open_usage_database().query_row("SELECT count(*) FROM page", [], |row| row.get(0)), Ok(1));
    running.restart_process();
    assert_eq!(query_produce_bytes(&running, &[]), sent_bytes);
}

#[test]
fn old_usage_is_rolled_up_and_expired() {
    let store = Valkey::start("");
    let config = "usage.keep_days = 3\n";
    let mut proxies =
        [config.into(), store.to_fleet_config() + config].map(|config| Weir::start(Cluster::shared(), &config));
    let noon = jiff::Timestamp::now().as_second() % DAY_SECONDS - DAY_SECONDS / 2;
    let list_slots = |day: i64| (0..5).map(move |slot| day * DAY_SECONDS + noon + 600 * slot);
    for weir in &mut proxies {
        let pages = [5, 6, 7, 8]
            .into_iter()
            .flat_map(list_slots)
            .map(|age_seconds| (age_seconds..age_seconds + 5, encode_page(&[("alice", "app", 100)])));
        weir.insert_usage_history(
            pages.chain([(5 * DAY_SECONDS + noon..5 * DAY_SECONDS + noon + 5, b"damaged".to_vec())]),
        );
    }
    let count_stored_pages =
        || proxies[0].open_usage_database().query_row("SELECT count(*) FROM page", [], |row| row.get(0));
    wait_until("three daily pages and the corrupt page", || {
        count_stored_pages() == Ok(4) && store.run_command("HLEN weir:v1:usage") == "4"
    });
    for weir in &proxies {
        let boundary = format!("{}s", 5 * DAY_SECONDS + noon + 3600);
        let spans =
            [&["--since", "2020-01-01"][..], &["--since", &boundary], &["--since", "30d", "--until", &boundary], &[]];
        assert_eq!(spans.map(|span| query_produce_bytes(weir, span)), [1500, 500, 1000, 0]);
    }
}

#[test]
fn cost_report_escapes_client_ids() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1]));
    let names = ["=HYPERLINK(\"x\",1)", "'); DROP TABLE page; --", "a\nb\u{1b}[2J\u{9b}"];
    let sizes = names.map(|name| produce_batch(&weir, name, &topic));
    assert_eq!(Vec::from_iter(query_usage(&weir, "client_id", &[]).into_keys()), [names[1], names[0], names[2]]);

    let render_report =
        |format| weir.run_cli(&["usage", "--by", "client-id", "--bill", "$100", "--format", format]).unwrap();
    let csv = render_report("csv");
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(lines[0], "client_id,produce_bytes,fetch_bytes,requests,throttled_seconds,share,cost");
    assert!(
        lines.len() == 4 && lines[2].starts_with(&format!("\"'=HYPERLINK(\"\"x\"\",1)\",{},0,1,0,0.33", sizes[0])),
        "{csv}"
    );
    let cents =
        lines[1..].iter().map(|line| (line.rsplit(',').next().unwrap().parse::<f64>().unwrap() * 100.0).round());
    assert_eq!(cents.sum::<f64>(), 10_000.0);
    assert!(![csv, render_report("table"), render_report("json")].concat().contains(['\u{1b}', '\u{9b}']));
}

#[test]
fn suggest_groups_sessions_and_emits_valid_config() {
    let mut weir = Weir::without_config(Cluster::shared());
    assert!(weir.run_cli(&["suggest"]).unwrap_err().contains("--record-size"));
    let [one, two] =
        ["pod-1", "pod-2"].map(|session| format!("arn:aws:sts::111122223333:assumed-role/Orders/{session}"));
    let special_client_id = "odd*\"\n# \u{9b}";
    let build_rows = |spike: u64| {
        [
            (&*one, "a", 5 << 20),
            (&*two, "b", (5 << 20) * spike),
            ("ANONYMOUS", special_client_id, 1),
            ("ANONYMOUS", "", 1),
            ("ANONYMOUS", "\u{fffd}", 1),
        ]
    };
    weir.insert_usage_history(
        (100..120).map(|slot| (5 * slot..5 * slot + 5, encode_page(&build_rows(if slot == 110 { 9 } else { 1 })))),
    );

    let file = weir.run_cli(&["suggest", "--percentile", "90", "--headroom", "2"]).unwrap();
    let role = "user = \"arn:aws:sts::111122223333:assumed-role/Orders/*\"\nscope = \"cluster\"\n\
                window = \"25s\"\n\
                producer_byte_rate = \"4100 KiB/s\"  # peak 10.0 MiB/s; would have been exceeded in 1 of 20 intervals (5.0%)";
    assert!(file.contains(role) && file.matches("[[quota]]").count() == 2 && !file.contains('\u{9b}'), "{file}");
    assert!(
        weir.run_cli(&["suggest"])
            .unwrap()
            .contains("\"15 MiB/s\"  # peak 10.0 MiB/s; would have been exceeded in 0 of")
    );

    let sizing_args =
        ["suggest", "--record-size", "1KiB", "--records-per-second", "1000", "--readers", "3", "--user", "bob"];
    let sizing_output = Weir::capture_output(Weir::build_command().args(sizing_args)).unwrap();
    assert!(
        sizing_output.contains("producer_byte_rate = \"1600 KiB/s\"")
            && sizing_output.contains("consumer_byte_rate = \"4600 KiB/s\""),
        "{sizing_output}"
    );
    fs::write(weir.config_file(), file + &sizing_output).unwrap();
    let check_output = weir.run_cli(&["check", "--config", weir.config_file().to_str().unwrap()]).unwrap();
    assert!(
        check_output.contains(&format!(
            "shadow producer_byte_rate of 10 KiB/s over the cluster for client_id {special_client_id:?}"
        )),
        "{check_output}"
    );
}

#[test]
fn unused_rules_and_uncovered_traffic_are_listed() {
    let cluster = Cluster::shared();
    let by_ip = "[[quota]]\nip = '10.0.0.1'\nmax_connections = 5\n";
    let rules = [
        format_client_quota("writer", 1 << 20),
        format_client_quota("writ*", 1 << 20),
        format_user_quota("alice", 1 << 20),
        by_ip.into(),
    ];
    let (mut weir, topic) = (Weir::start(cluster, &rules.concat()), cluster.create_topic(&[1]));
    // A one-day page that overlaps the last 40 days.
    weir.insert_usage_history([(40 * DAY_SECONDS - 600..41 * DAY_SECONDS - 600, encode_page(&[("alice", "app", 1)]))]);
    let [_, uncovered_bytes] = ["writer", "stray"].map(|client_id| produce_batch(&weir, client_id, &topic));

    let list_unused = |time| {
        let output_text = weir.run_cli(&["quota", "list", "--unused", time]).unwrap();
        Vec::from_iter(
            output_text
                .lines()
                .map(|line| line.replace("_byte_rate of 1 MiB/s for", "").split(" (").next().unwrap().to_owned()),
        )
    };
    let always_unused =
        ["consumer client_id \"writer\"", "producer client_id like \"writ*\"", "consumer client_id like \"writ*\""];
    assert_eq!(list_unused("40d"), [&always_unused[..], &["consumer user \"alice\""]].concat());
    assert_eq!(
        list_unused("30d"),
        [&always_unused[..], &["producer user \"alice\"", "consumer user \"alice\""]].concat()
    );

    assert!(weir.run_cli(&["quota", "list", "--unused", "2999-01-01"]).unwrap_err().contains("in the future"));

    let uncovered = query_usage(&weir, "client_id", &["--uncovered"]);
    assert_eq!(
        Vec::from_iter(uncovered.iter().map(|(name, row)| (&**name, row["produce_bytes"].as_u64()))),
        [("stray", Some(uncovered_bytes))]
    );
}
