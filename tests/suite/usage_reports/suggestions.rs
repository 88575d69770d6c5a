//! `weir suggest` on traffic that a proxy has really recorded.

use std::fs;

use kafka_protocol::messages::InitProducerIdRequest;
use weir_tests::{Client, Cluster, RawClient, Topic, Weir, get_released_binary, get_weir_binary, raw, wait_until};

use crate::fleet_membership::query_usage;
use crate::{build_produce, format_client_quota, measure_produce_latency};

/// Starts five producers of the client.id `healthy` at once.
fn start_producers(weir: &Weir, topic: &Topic) {
    for _ in 0..5 {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("healthy");
        client.call_api(&raw::build_metadata_request(topic), 12);
        let init = InitProducerIdRequest::default().with_transactional_id(None);
        wait_until("a producer id", || client.call_api(&init, 4).body.error_code == 0);
        assert_eq!(client.produce_and_get_error_code(&build_produce(topic, "s", 0..1, 100)), 0);
    }
}

/// Restarts `weir` with the rules in `suggestions` enforced.
fn enforce_suggestions(weir: &mut Weir, suggestions: &str) {
    fs::write(weir.config_file(), suggestions).unwrap();
    weir.run_cli(&["check", "--config", weir.config_file().to_str().unwrap()]).unwrap();
    weir.restart_with_config(&suggestions[suggestions.find("[[quota]]").unwrap()..]);
}

#[track_caller]
fn assert_not_throttled(weir: &Weir) {
    let metrics = weir.scrape_metrics();
    for direction in ["produce", "fetch", "other"] {
        assert_eq!(
            metrics.sum_samples("weir_throttled_seconds_total", &[("direction", direction)]),
            0.0,
            "{direction}"
        );
    }
}

#[test]
fn suggest_covers_startup_and_omits_throttled_client() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::start(cluster, &format_client_quota("capped", 10_000)), cluster.create_topic(&[1]));
    start_producers(&weir, &topic);
    measure_produce_latency(&weir, "capped", &topic, 500);

    let suggestions = weir.run_cli(&["suggest"]).unwrap();
    for key in ["producer_byte_rate", "producer_id_rate", "metadata_request_rate", "connection_creation_rate"] {
        let lines = Vec::from_iter(suggestions.lines().filter(|line| line.starts_with(key)));
        assert!(lines.len() == 1 && lines[0].contains("thin evidence"), "{key}: {suggestions}");
    }
    let omission = "# Not suggested for client_id \"capped\": producer_byte_rate";
    assert!(suggestions.contains(omission) && !suggestions.contains("= \"capped\""), "{suggestions}");

    enforce_suggestions(&mut weir, &suggestions);
    start_producers(&weir, &topic);
    assert_not_throttled(&weir);
}

#[test]
#[ignore = "runs every client twice"]
fn suggested_limits_throttle_no_healthy_client_and_omit_storm() {
    let cluster = Cluster::shared();
    let mut weir = Weir::without_config(cluster);
    let run_clients = |weir: &Weir| {
        for client in Client::MATRIX {
            let topic = cluster.create_topic(&[1, 2]);
            client.build_produce_job(weir.bootstrap(), &topic, client.name()).max_records(100).run_client();
            client
                .build_consume_job(weir.bootstrap(), &topic, client.name())
                .group(&topic.name)
                .max_records(100)
                .run_client();
        }
    };
    let topic = cluster.create_topic(&[1]);
    Client::Librdkafka
        .build_misuse_job(weir.bootstrap(), &topic, "metadata-storm", "storm")
        .client_id("storm")
        .duration_seconds(12)
        .run_client();
    run_clients(&weir);
    let suggestions = weir.run_cli(&["suggest"]).unwrap();
    eprintln!("{suggestions}");
    assert!(suggestions.contains("# Not suggested for client_id \"storm\": metadata_request_rate"));
    assert_eq!(suggestions.matches("\ngroup_join_rate").count(), Client::MATRIX.len());

    enforce_suggestions(&mut weir, &suggestions);
    run_clients(&weir);
    assert_not_throttled(&weir);
}

#[test]
#[ignore = "builds the released version"]
fn released_version_reads_and_rolls_up_new_pages() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::without_config(cluster), cluster.create_topic(&[1]));
    start_producers(&weir, &topic);
    let bytes = query_usage(&weir)["healthy"];
    let pages: Vec<Vec<u8>> = {
        let database = weir.open_usage_database();
        let mut statement = database.prepare("SELECT content FROM page").unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let count_pages = |weir: &Weir| -> usize {
        weir.open_usage_database().query_row("SELECT count(*) FROM page", [], |row| row.get::<_, u32>(0)).unwrap()
            as usize
    };
    weir.restart_with_binary(get_released_binary());
    // Ten copies, an hour old, which the released version merges.
    weir.insert_usage_history((0..10).flat_map(|_| pages.iter().map(|page| (3600..3605, page.clone()))));
    wait_until("the rollup", || count_pages(&weir) <= pages.len() + 1);
    assert_eq!(query_usage(&weir)["healthy"], 11 * bytes);
    assert!(weir.run_cli(&["suggest"]).unwrap().contains("producer_byte_rate"));

    weir.restart_with_binary(get_weir_binary());
    assert_eq!(query_usage(&weir)["healthy"], 11 * bytes);
    assert!(weir.run_cli(&["suggest"]).unwrap().contains("producer_id_rate"));
}
