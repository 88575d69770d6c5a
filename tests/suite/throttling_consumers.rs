//! A consumer's quota starves none of its partitions, and a topic's quota slows none of its other topics.

mod backfills;
mod raw_consumer;

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use kafka_protocol::messages::share_fetch_request::FetchTopic;
use kafka_protocol::messages::{GroupId, ShareFetchRequest};
use raw_consumer::{Protocol, ROUND_TRIP_TIME, RawConsumer};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{
    Client, Cluster, ConsumeJob, KafkaVersion, RawClient, RunningClient, Topic, Weir, generate_unique_name, now_ms,
    raw, wait_for, wait_until,
};

use crate::{assert_rate_limited, build_produce, format_client_quota};

const RATE: u64 = 200_000;
const PROTOCOLS: [Protocol; 4] =
    [Protocol::Sessionless(4), Protocol::Sessionless(15), Protocol::Session(11), Protocol::Session(15)];

fn format_topic_quota(topic: &str, rate: u64) -> String {
    format_client_quota(topic, rate).replacen("client_id", "topic", 1)
}

/// Appends batches of `batch_kilobytes` with the tag `tag`, on broker 1.
fn fill_partition(cluster: &Cluster, topic: &Topic, partition: i32, tag: &str, kilobytes: u64, batch_kilobytes: u64) {
    let mut client = RawClient::connect(cluster.address(1));
    for first in (0..kilobytes).step_by(batch_kilobytes as usize) {
        let batch = raw::build_batch(tag, first..first + batch_kilobytes, 1000);
        // Kafka 3.6 supports no later version.
        let response = client.call_api(&raw::build_produce_request(topic, partition, batch), 9).body;
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }
}

/// Creates a topic on broker 1, with 1 MB in each partition.
fn create_backlog(cluster: &Cluster, partition_count: usize) -> Topic {
    let topic = cluster.create_topic(&vec![1; partition_count]);
    (0..topic.partitions).for_each(|partition| fill_partition(cluster, &topic, partition, "fill", 1000, 15));
    topic
}

/// Returns how long a throttled consumer of `topic`, whose partition 0 has a backlog, takes to deliver a new record
/// of each of `partitions`.
fn measure_record_delay(client: Client, topic: &Topic, partitions: &[i32]) -> Duration {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("wide", RATE));
    let mut consumer =
        client.build_consume_job(weir.bootstrap(), topic, "wide").group(&generate_unique_name("wide")).spawn_client();
    // By then the initial burst is spent.
    consumer.wait_for_records(800);
    partitions
        .iter()
        .for_each(|partition| fill_partition(cluster, topic, *partition, &generate_unique_name("new"), 1, 1));
    let written_ms = now_ms();
    let delivered_ms = wait_for("the new records", Duration::from_secs(10), || {
        let events =
            Vec::from_iter(consumer.progress().into_iter().filter(|event| partitions.contains(&event.partition)));
        events.iter().map(|event| event.at_ms).max().filter(|_| events.len() == partitions.len())
    });
    Duration::from_millis(delivered_ms.saturating_sub(written_ms))
}

fn assert_no_starvation(clients: &[Client], partition_count: usize) {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&vec![1; partition_count]);
    fill_partition(cluster, &topic, 0, "backlog", 6000, 15);
    for (&client, first) in clients.iter().zip(1..) {
        let partitions = Vec::from_iter((first..topic.partitions).step_by(partition_count / 10));
        let delay = measure_record_delay(client, &topic, &partitions);
        eprintln!("{client:?}, {partition_count} partitions: {delay:.2?}");
        assert!(delay < Duration::from_secs(3), "{client:?} delivered the last record after {delay:?}");
    }
}

#[test]
fn backlog_starves_no_librdkafka_partition() {
    assert_no_starvation(&[Client::Librdkafka], 400);
}

#[test]
#[ignore = "runs eight clients in turn"]
fn backlog_starves_no_partition_of_any_client() {
    assert_no_starvation(&Client::MATRIX, 400);
}

#[test]
#[ignore = "creates 2000 partitions"]
fn backlog_starves_no_partition_of_wide_consumer() {
    assert_no_starvation(&Client::ALL, 2000);
}

#[test]
fn rotation_serves_large_batch_between_backlogs() {
    let cluster = Cluster::shared();
    let [wide, other] = [40, 1].map(|count| cluster.create_topic(&vec![1; count]));
    for (topic, partition, batch_kilobytes) in [(&wide, 0, 2), (&wide, 30, 150), (&wide, 39, 2), (&other, 0, 2)] {
        fill_partition(cluster, topic, partition, "fill", 600, batch_kilobytes);
    }
    let weir = Weir::start(cluster, &format_client_quota("<default>", 2 * RATE));
    for protocol in PROTOCOLS {
        let mut consumer = RawConsumer::connect(weir.broker_address(1), protocol, &[&wide, &other]);
        consumer.run_while(|consumer| consumer.request_count < 12);
        assert_eq!(consumer.count_served_partitions(), 4, "{protocol:?}");
    }
}

/// Reads `limited` and an unlimited topic on one connection for each of `protocols`. At the same time, reads only the
/// unlimited topic, directly and through the proxy. Returns the rate of `limited`.
fn assert_unlimited_topic_keeps_rate(
    cluster: &Cluster,
    limited: &Topic,
    protocols: &[Protocol],
    round_trip_time: Duration,
) -> f64 {
    const SECONDS: u64 = 4;
    let unlimited = &create_backlog(cluster, 1);
    let weir = Weir::start(cluster, &format_topic_quota(&limited.name, RATE));
    let ([direct, unmixed], proxied) = thread::scope(|scope| {
        let spawn_consumer = |address, protocol, topics: &[&Topic]| {
            let (mut consumer, start) = (RawConsumer::connect(address, protocol, topics), Instant::now());
            consumer.round_trip_time = round_trip_time;
            scope.spawn(move || {
                consumer.run_while(|_| start.elapsed().as_secs() < SECONDS);
                consumer
            })
        };
        let address = weir.broker_address(1);
        let baselines =
            [cluster.address(1), address].map(|address| spawn_consumer(address, protocols[0], &[unlimited]));
        let threads =
            Vec::from_iter(protocols.iter().map(|protocol| spawn_consumer(address, *protocol, &[unlimited, limited])));
        (
            baselines.map(|thread| thread.join().unwrap()),
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap())),
        )
    });
    let get_response_bytes = |consumer: &RawConsumer| consumer.sum_bytes(0) as f64 / consumer.request_count as f64;
    for (consumer, protocol) in proxied.iter().zip(protocols) {
        let size_ratio = get_response_bytes(consumer) / get_response_bytes(&direct);
        let [direct_ratio, rate_ratio] =
            [&direct, &unmixed].map(|other| consumer.sum_bytes(0) as f64 / other.sum_bytes(0) as f64);
        let summary = format!(
            "{protocol:?}: {size_ratio:.2} of the direct bytes per response, {direct_ratio:.2} of the direct rate, and \
             {rate_ratio:.2} of the rate without the limited topic"
        );
        eprintln!("{summary}");
        // The request rate depends on the machine's load, so it has the wider margin.
        assert!(size_ratio > 0.9 && rate_ratio > 0.5, "{summary}");
        assert_eq!((consumer.max_throttle_ms, consumer.session_error_count), (0, 0), "{protocol:?}");
    }
    let total_bytes: u64 = proxied.iter().map(|consumer| consumer.sum_bytes(1)).sum();
    let min_bytes = total_bytes / protocols.len() as u64 / 4;
    assert!(proxied.iter().all(|consumer| consumer.sum_bytes(1) >= min_bytes), "a consumer got too few turns");
    total_bytes as f64 / SECONDS as f64
}

#[test]
fn empty_limited_topic_slows_no_other_topic() {
    let cluster = Cluster::shared();
    assert_unlimited_topic_keeps_rate(cluster, &cluster.create_topic(&[1]), &PROTOCOLS[1..3], ROUND_TRIP_TIME);
}

#[test]
fn saturated_limited_topic_slows_no_other_topic() {
    let cluster = Cluster::shared();
    let limited = create_backlog(cluster, 3);
    assert_rate_limited(assert_unlimited_topic_keeps_rate(cluster, &limited, &PROTOCOLS, ROUND_TRIP_TIME), RATE, 4.0);
}

#[test]
#[ignore = "saturates the CPU"]
fn limited_topic_slows_no_other_topic_on_loopback() {
    let cluster = Cluster::shared();
    for limited in [cluster.create_topic(&[1]), create_backlog(cluster, 1)] {
        assert_unlimited_topic_keeps_rate(cluster, &limited, &PROTOCOLS[1..3], Duration::ZERO);
    }
}

#[test]
#[ignore = "starts two older brokers"]
fn saturated_limited_topic_slows_no_other_topic_on_older_brokers() {
    for kafka in &KafkaVersion::ALL[1..] {
        let cluster = Cluster::start_release(*kafka, &[1]);
        let limited = create_backlog(&cluster, 3);
        assert_rate_limited(
            assert_unlimited_topic_keeps_rate(&cluster, &limited, &PROTOCOLS, ROUND_TRIP_TIME),
            RATE,
            4.0,
        );
    }
}

#[test]
fn limited_topic_serves_batches_over_its_turn() {
    let cluster = Cluster::shared();
    let (limited, unlimited) = (cluster.create_topic(&[1; 20]), create_backlog(cluster, 1));
    for (partition, batch_kilobytes) in [(0, 1), (7, 120), (19, 4)] {
        fill_partition(cluster, &limited, partition, "fill", 360, batch_kilobytes);
    }
    for protocol in [Protocol::Sessionless(15), Protocol::Session(15)] {
        let weir = Weir::start(cluster, &format_topic_quota(&limited.name, RATE));
        let (mut consumer, start) =
            (RawConsumer::connect(weir.broker_address(1), protocol, &[&unlimited, &limited]), Instant::now());
        consumer.run_while(|consumer| consumer.get_bytes(1, 7) < 360_000 && start.elapsed().as_secs() < 10);
        assert!(consumer.get_bytes(1, 7) >= 360_000 && consumer.count_served_partitions() == 4, "{protocol:?}");
    }
}

/// A real consumer reads 8 MB of an unlimited topic, which is 40 s of its other topic's quota.
fn assert_topics_are_isolated(client: Client, configure: impl FnOnce(ConsumeJob) -> ConsumeJob) {
    const SECONDS: u64 = 5;
    let cluster = Cluster::shared();
    // Progress events identify only the partition, so the topics use different ones.
    let [unlimited, limited] = [1, 2].map(|count| cluster.create_topic(&vec![1; count]));
    fill_partition(cluster, &unlimited, 0, "unlimited", 8000, 100);
    fill_partition(cluster, &limited, 1, "limited", 6000, 15);
    let weir = Weir::start(cluster, &format_topic_quota(&limited.name, RATE));
    let both = Topic { name: format!("{},{}", unlimited.name, limited.name), ..unlimited };
    let job = client.build_consume_job(weir.bootstrap(), &both, "mixed").group(&generate_unique_name("mixed"));
    let mut consumer = configure(job).spawn_client();
    let sum_bytes = |consumer: &RunningClient<_>, partition| -> u64 {
        consumer.progress().iter().filter(|event| event.partition == partition).map(|event| event.bytes).sum()
    };
    consumer.wait_for_records(1);
    let start = Instant::now();
    wait_for("the unlimited topic", Duration::from_secs(15), || (sum_bytes(&consumer, 0) >= 8_000_000).then_some(()));
    let drain_time = start.elapsed();
    // The client may have buffered records.
    sleep(Duration::from_secs(1));
    let start_bytes = sum_bytes(&consumer, 1);
    // The unlimited topic is idle now, so the broker parks each request.
    sleep(Duration::from_secs(SECONDS));
    let rate = (sum_bytes(&consumer, 1) - start_bytes) as f64 / SECONDS as f64;
    let report = consumer.stop_client();
    eprintln!("{client:?}: 8 MB in {drain_time:.2?}, then {:.2} of the limit", rate / RATE as f64);
    assert!(report.errors.is_empty() && report.duplicates == 0 && report.reordered == 0, "{client:?}: {report:?}");
    assert_eq!(report.sequences["limited"], (0..report.sequences["limited"].len()).into(), "{client:?}");
    assert_rate_limited(rate, RATE, SECONDS as f64);
}

#[test]
fn java_and_librdkafka_topics_are_isolated() {
    Client::ALL.into_iter().for_each(|client| assert_topics_are_isolated(client, |job| job));
}

#[test]
#[ignore = "runs six clients in turn"]
fn other_clients_topics_are_isolated() {
    // kafka-go reads each partition on its own connection.
    for client in
        Client::MATRIX.into_iter().filter(|client| !Client::ALL.contains(client) && *client != Client::KafkaGo)
    {
        assert_topics_are_isolated(client, |job| job);
    }
    // A share consumer's turn is one response, so its rate is smooth only with few records in each.
    let group = Cluster::shared().create_share_group();
    assert_topics_are_isolated(Client::Java, |job| job.share_group(&group).with_property("max.poll.records", 50));
}

#[test]
fn unrelated_topic_rule_allows_9000_topics() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1], 10_000, &[10]);
    let (mut fetch, mut produce) = (raw::build_fetch_request(&topic, 0, 0), build_produce(&topic, "wide", 0..1, 20));
    for index in 1..9000 {
        let absent = Topic { name: format!("absent-{index}"), id: uuid::Uuid::from_u128(1000 + index), partitions: 1 };
        fetch.topics.extend(raw::build_fetch_request(&absent, 0, 0).topics);
        produce.topic_data.extend(build_produce(&absent, "wide", 0..1, 20).topic_data);
    }
    let summarize_responses = |address| {
        let mut client = RawClient::connect(address);
        [12, 13].map(|version| {
            let (fetched, produced) = (client.call_api(&fetch, version).body, client.call_api(&produce, version).body);
            let fetched = fetched.responses.iter().flat_map(|topic| &topic.partitions).map(|item| item.error_code);
            let produced = produced.responses.iter().flat_map(|topic| &topic.partition_responses);
            let error_codes = Vec::from_iter(fetched.chain(produced.map(|item| item.error_code)));
            (error_codes.len(), error_codes.iter().filter(|code| **code == 0).count())
        })
    };
    let expected = summarize_responses(cluster.address(1));
    assert_eq!(expected, [(18_000, 2); 2]);
    for mode in ["shadow", "enforce"] {
        let weir = Weir::start(cluster, &format!("{}mode = '{mode}'", format_topic_quota("unrelated", 1000)));
        assert_eq!(summarize_responses(weir.broker_address(1)), expected, "{mode}");
    }
}

#[test]
fn share_session_cannot_escape_topic_quota() {
    const SHARE_SESSION_NOT_FOUND: i16 = 122;
    let cluster = Cluster::shared();
    let (topic, group) = (create_filled_topic(cluster, &[1], 2_000_000, &[100]), cluster.create_share_group());
    // A member's subscription creates the group's state for the topic.
    Client::Java
        .build_consume_job(cluster.bootstrap(), &topic, "join")
        .share_group(&group)
        .with_property("max.poll.records", 1)
        .max_records(1)
        .run_client();
    let weir = Weir::start(cluster, &format_topic_quota(&topic.name, 1000));
    let next = ShareFetchRequest::default()
        .with_group_id(Some(GroupId(group.into())))
        .with_member_id(Some("AAAAAAAAAAAAAAAAAAAAZA".into()))
        .with_max_wait_ms(500)
        .with_min_bytes(1)
        .with_max_bytes(1 << 20)
        .with_max_records(100)
        .with_batch_size(100);
    let fetch_topic = FetchTopic::default().with_topic_id(topic.id).with_partitions(vec![Default::default()]);
    let mut owner = RawClient::connect(weir.broker_address(1));
    // The first response with records puts the topic in debt for over a minute. The broker returns none while it loads
    // the share partition, or while the other member's records are locked.
    let open_session = next.clone().with_topics(vec![fetch_topic]);
    wait_until("a response with records", || owner.call_api(&open_session, 2).bytes.len() > 50_000);

    let next = next.with_share_session_epoch(1);
    let stolen = RawClient::connect(weir.broker_address(1)).call_api(&next, 2);
    assert!(stolen.bytes.len() < 1000, "another connection received {} bytes", stolen.bytes.len());
    assert_eq!(stolen.body.error_code, SHARE_SESSION_NOT_FOUND);
    assert_eq!(owner.call_api(&next, 2).body.error_code, 0);
}

#[test]
#[ignore = "outlasts kafka-go's long poll of 9 s twice"]
fn kafka_go_logs_no_error_deep_in_debt() {
    let cluster = Cluster::shared();
    let topic = create_filled_topic(cluster, &[1], 500_000, &[250]);
    let weir = Weir::start(cluster, &format_client_quota("reader", 10_000));
    let mut consumer = Client::KafkaGo
        .build_consume_job(weir.bootstrap(), &topic, "reader")
        .group(&generate_unique_name("go"))
        .spawn_client();
    consumer.wait_for_records(500);
    assert!(weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("client_id", "reader")]) >= 2.0);
    assert_eq!(consumer.read_log(), "");
}
