//! Topic quotas: by name and by id, in multi-topic requests, and against bypass attempts.

use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::messages::{FetchResponse, ProduceRequest};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Cluster, LoadGenerator, RawClient, Timeline, Topic, Weir, generate_unique_name, raw};

use crate::{assert_rate_limited, build_produce, create_connector, format_client_quota};

const RATE: u64 = 500_000;
const INVALID_FETCH_SESSION_EPOCH: i16 = 71;

fn start_proxy_with_topic_quotas(topics: &[&Topic]) -> Weir {
    let format_rule = |topic: &&Topic| {
        format_client_quota(&topic.name, RATE).replacen("client_id", "topic", 1) + "scope = 'cluster'\n"
    };
    Weir::start(Cluster::shared(), &topics.iter().map(format_rule).collect::<String>())
}

fn build_multi_topic_produce(topics: [(&Topic, u64); 2]) -> ProduceRequest {
    let [mut first, second] = topics.map(|(topic, records)| build_produce(topic, "t", 0..records, 1000));
    first.topic_data.extend(second.topic_data);
    first
}

#[test]
fn multi_topic_produce_charges_each_topic_separately() {
    let cluster = Cluster::shared();
    let [by_name, by_id, unlimited] = [(); 3].map(|()| cluster.create_topic(&[1]));
    let weir = start_proxy_with_topic_quotas(&[&by_name, &by_id]);
    let loads = [(&by_name, 12), (&by_id, 13)].map(|(topic, version)| {
        LoadGenerator::start_producer(
            create_connector(&weir, 1, "app"),
            build_multi_topic_produce([(&unlimited, 60), (topic, 20)]),
            version,
        )
    });
    let unlimited_load = LoadGenerator::start_producer(
        create_connector(&weir, 1, "app"),
        build_produce(&unlimited, "t", 0..100, 1000),
        12,
    );
    unlimited_load.set_target_rate(Some(3 * RATE));
    sleep(Duration::from_secs(2));
    let [rate_by_name, rate_by_id, unlimited_rate] =
        LoadGenerator::measure_rates([&loads[0], &loads[1], &unlimited_load], 5.0);
    [rate_by_name, rate_by_id].into_iter().for_each(|rate| assert_rate_limited(rate / 4.0, RATE, 5.0));
    assert!(unlimited_rate > 2.0 * RATE as f64, "{unlimited_rate}");
}

#[test]
fn topic_quota_applies_to_second_topic_across_reconnects() {
    let cluster = Cluster::shared();
    let [limited, unlimited] = [(); 2].map(|()| cluster.create_topic(&[1]));
    let weir = start_proxy_with_topic_quotas(&[&limited]);
    let (request, address) = (build_multi_topic_produce([(&unlimited, 400), (&limited, 100)]), weir.broker_address(1));
    let _bypass_load = LoadGenerator::start(create_connector(&weir, 1, "unused"), move |_| {
        RawClient::try_connect(address)?.with_client_id(generate_unique_name("id")).try_call(&request, 13).map(|_| 0)
    });
    let [log_timeline] = Timeline::sample_totals(9, || [cluster.get_log_bytes(&limited)]);
    assert_rate_limited(log_timeline.0[1..].iter().sum::<u64>() as f64 / 8.0, RATE, 8.0);
}

#[test]
fn topic_quota_limits_real_producers_and_consumers() {
    let cluster = Cluster::shared();
    for client in Client::ALL {
        let (produce_topic, fetch_topic) =
            (cluster.create_topic(&[1, 2]), create_filled_topic(cluster, &[1, 2], 6_000_000, &[15]));
        let weir = start_proxy_with_topic_quotas(&[&produce_topic, &fetch_topic]);
        let mut producer = client
            .build_produce_job(weir.bootstrap(), &produce_topic, "writer")
            .with_property("batch.size", 16_000)
            .spawn_client();
        let mut consumer = client.build_consume_job(weir.bootstrap(), &fetch_topic, "reader").spawn_client();
        let timelines = Timeline::sample_totals(12, || {
            [cluster.get_log_bytes(&produce_topic), weir.scrape_metrics().sum_bytes("fetch", "reader")]
        });
        timelines
            .iter()
            .for_each(|timeline| assert_rate_limited(timeline.0[2..9].iter().sum::<u64>() as f64 / 7.0, RATE, 7.0));
        assert!(producer.stop_client().throttle_max_ms > 0.0 && consumer.byte_count() > 6 * RATE);
        consumer.stop_client();
    }
}

#[test]
fn fetch_session_is_rejected_on_another_connection() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1], 100_000, &[10]);
    let weir = start_proxy_with_topic_quotas(&[&topic]);
    let mut session_owner = RawClient::connect(weir.broker_address(1));
    let session =
        session_owner.call_api(&raw::build_fetch_request(&topic, 0, 0).with_session_epoch(0), 15).body.session_id;
    let next =
        raw::build_fetch_request(&topic, 0, 0).with_topics(Vec::new()).with_session_id(session).with_session_epoch(1);
    let summarize_response = |response: FetchResponse| (response.error_code, response.responses.len());
    assert_eq!(
        summarize_response(RawClient::connect(weir.broker_address(1)).call_api(&next, 15).body),
        (INVALID_FETCH_SESSION_EPOCH, 0)
    );
    assert_eq!(summarize_response(session_owner.call_api(&next, 15).body), (0, 1));
}
