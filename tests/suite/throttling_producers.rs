//! A producer's limit affects only the topics that it names, and only while it is in force.

mod producer_ids;

use std::thread;
use std::time::{Duration, Instant};

use weir_tests::{Client, Cluster, LoadGenerator, ProduceJob, Timeline, Topic, Weir, wait_until};

use crate::{assert_rate_limited, build_produce, create_connector, format_client_quota};

const TOPIC_RATE: u64 = 20_000;
const RECORDS_PER_SECOND: u64 = 500;
/// One record in this many goes to the limited topic, which is 20% over [`TOPIC_RATE`].
const LIMITED_RECORD_INTERVAL: u64 = 21;
const WARM_UP_SECONDS: usize = 8;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

fn start_proxy_with_topic_quota(topic: &Topic, rate: u64) -> Weir {
    Weir::start(Cluster::shared(), &format_client_quota(&topic.name, rate).replacen("client_id", "topic", 1))
}

/// Asserts that the topics contain each acknowledged record once, in order within each partition.
#[track_caller]
fn assert_logged_in_order(topics: [&Topic; 2], acked: Vec<u64>) {
    let records = topics.map(|topic| Cluster::shared().open_log(topic).read_records());
    for partition in records.iter().flat_map(|records| records.chunk_by(|a, b| a.partition == b.partition)) {
        assert!(partition.is_sorted_by(|a, b| a.sequence < b.sequence), "records were reordered or duplicated");
    }
    let mut logged: Vec<_> = records.iter().flatten().map(|record| record.sequence).collect();
    logged.sort_unstable();
    assert!(logged == acked, "{} records in the log, {} acknowledged", logged.len(), acked.len());
}

/// Runs `client` through weir and directly at the same time, with the same load on two topics of one broker.
fn assert_unlimited_topic_keeps_rate(
    client: Client,
    partition_count: usize,
    seconds: usize,
    configure: impl Fn(ProduceJob) -> ProduceJob,
) {
    let cluster = Cluster::shared();
    let [unlimited, limited, direct, direct_second] = [(); 4].map(|()| cluster.create_topic(&vec![1; partition_count]));
    let weir = start_proxy_with_topic_quota(&limited, TOPIC_RATE);
    let [mut producer, mut direct_producer] =
        [(weir.bootstrap(), &unlimited, &limited), (cluster.bootstrap(), &direct, &direct_second)].map(
            |(bootstrap, topic, second_topic)| {
                let job = client
                    .build_produce_job(bootstrap, topic, "app")
                    .rate(RECORDS_PER_SECOND)
                    .drain_timeout(DRAIN_TIMEOUT);
                configure(job.second_topic(second_topic, LIMITED_RECORD_INTERVAL)).spawn_client()
            },
        );
    [&mut producer, &mut direct_producer].into_iter().for_each(|producer| producer.wait_for_records(1));
    let timelines = Timeline::sample_totals((WARM_UP_SECONDS + seconds) as _, || {
        [&unlimited, &limited, &direct].map(|topic| cluster.get_log_bytes(topic))
    });
    // The rate bound allows an excess of one request. franz-go's batches grow with its backlog, to several times the quota.
    let max_batch_bytes = *timelines[1].0[WARM_UP_SECONDS..].iter().max().unwrap();
    let [unlimited_rate, limited_rate, direct_rate] =
        timelines.map(|timeline| timeline.0[WARM_UP_SECONDS..].iter().sum::<u64>() as f64 / seconds as f64);
    weir.run_cli(&["quota", "suspend"]).unwrap();
    let (produced, _) = (producer.stop_client(), direct_producer.stop_client());

    // After a stall of the machine, the direct producer catches up at more than the offered rate.
    let offered_rate = 1000 * RECORDS_PER_SECOND * (LIMITED_RECORD_INTERVAL - 1) / LIMITED_RECORD_INTERVAL;
    let ratio = unlimited_rate / direct_rate.min(offered_rate as f64);
    eprintln!("{client:?}: {ratio:.3} of the direct rate, {:?} retries", produced.retries);
    assert!(ratio >= 0.9, "{client:?}: {unlimited_rate} against {direct_rate} B/s");
    let allowed_excess = (limited_rate - TOPIC_RATE as f64).clamp(0.0, max_batch_bytes as f64 / seconds as f64);
    assert_rate_limited(limited_rate - allowed_excess, TOPIC_RATE, seconds as f64);
    assert_eq!((produced.acked.len(), &produced.errors), (produced.sent, &Default::default()), "{client:?}");
    assert_logged_in_order([&unlimited, &limited], produced.acked.to_vec());
}

#[test]
fn java_producer_keeps_rate_on_unlimited_topic() {
    assert_unlimited_topic_keeps_rate(Client::Java, 1, 15, |job| job);
}

#[test]
#[ignore = "takes over two minutes"]
fn producers_keep_rate_on_unlimited_topic_with_deep_backlog() {
    thread::scope(|scope| {
        scope.spawn(|| assert_unlimited_topic_keeps_rate(Client::Java, 8, 120, |job| job.partitions(0..8)));
        scope.spawn(|| assert_unlimited_topic_keeps_rate(Client::FranzGo, 1, 120, |job| job));
        assert_unlimited_topic_keeps_rate(Client::Librdkafka, 1, 120, |job| {
            job.with_property("enable.idempotence", true)
        });
    });
}

#[test]
fn franz_go_and_librdkafka_keep_rate_on_unlimited_topic() {
    thread::scope(|scope| {
        scope.spawn(|| assert_unlimited_topic_keeps_rate(Client::FranzGo, 1, 15, |job| job));
        assert_unlimited_topic_keeps_rate(Client::Librdkafka, 1, 15, |job| {
            job.with_property("enable.idempotence", true)
        });
    });
}

/// The topic is in debt before the producer's first batch, so the broker has no sequence number to check against.
#[test]
fn retrying_producer_shares_topic_with_held_producer_in_order() {
    let cluster = Cluster::shared();
    let [unlimited, limited] = [(); 2].map(|()| cluster.create_topic(&[1]));
    let weir = start_proxy_with_topic_quota(&limited, 200_000);
    let request = build_produce(&limited, "held", 0..25, 1000);
    let _held_load = LoadGenerator::start_producer(create_connector(&weir, 1, "held"), request, 12);
    let job = Client::Java.build_produce_job(weir.bootstrap(), &unlimited, "app").second_topic(&limited, 2);
    let produced = job.max_records(1200).run_client();

    assert!(produced.acked.len() == 1200 && produced.retries > Some(0), "{produced:?}");
    let records = cluster.open_log(&limited).read_records();
    let indices: Vec<_> = (0..records.len()).filter(|index| records[*index].tag == "app").collect();
    assert!(indices.iter().map(|index| records[*index].sequence).eq((1..1200).step_by(2)));
    let share = indices.len() as f64 / (indices[indices.len() - 1] - indices[0]) as f64;
    eprintln!("the retrying producer had {share:.2} of the topic");
    assert!((0.1..0.9).contains(&share), "{share}");
}

#[test]
#[ignore = "a simulated-time test covers the same decisions"]
fn transactional_and_non_idempotent_producers_are_held_without_retries() {
    let cluster = Cluster::shared();
    for is_transactional in [true, false] {
        let [unlimited, limited] = [(); 2].map(|()| cluster.create_topic(&[1]));
        let weir = start_proxy_with_topic_quota(&limited, TOPIC_RATE);
        let job = Client::Java
            .build_produce_job(weir.bootstrap(), &unlimited, "app")
            .second_topic(&limited, 2)
            .max_records(200);
        let job = if is_transactional { job.transactions(&limited.name, 50) } else { job.with_property("acks", 1) };
        let produced = job.run_client();
        assert!(produced.acked.len() == 200 && produced.throttle_max_ms > 0.0, "{produced:?}");
        assert_eq!(weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[]), 0.0);
        assert_logged_in_order([&unlimited, &limited], produced.acked.to_vec());
    }
}

#[test]
#[ignore = "a simulated-time test covers the same decisions"]
fn java_producer_with_few_retries_is_held_after_its_first_failure() {
    let [unlimited, limited] = [(); 2].map(|()| Cluster::shared().create_topic(&[1]));
    let weir = start_proxy_with_topic_quota(&limited, 10_000);
    let job = Client::Java
        .build_produce_job(weir.bootstrap(), &unlimited, "app")
        .second_topic(&limited, 2)
        .with_property("retries", 3);
    let produced = job.max_records(600).run_client();
    eprintln!("{} of 300 records failed", produced.failed.len());
    // Five batches of 15 records can be in flight.
    assert!(produced.failed.len() <= 75 && produced.throttle_max_ms > 0.0, "{produced:?}");
    assert_logged_in_order([&unlimited, &limited], produced.acked.to_vec());
}

#[test]
fn suspension_reaches_paused_java_producer_within_30_seconds() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("app", 10)), cluster.create_topic(&[1]));
    // The first record creates 200 s of debt.
    let job = Client::Java.build_produce_job(weir.bootstrap(), &topic, "app").record_size(2000).with_blocking_sends();
    let mut producer = job.max_records(10).spawn_client();
    producer.wait_for_records(1);
    weir.run_cli(&["quota", "suspend"]).unwrap();
    let suspended_at = Instant::now();
    wait_until("the producer to resume", || producer.record_count() > 1);
    let (delay, produced) = (suspended_at.elapsed(), producer.wait_for_report());

    eprintln!("the producer resumed after {delay:?}");
    assert!(delay < Duration::from_secs(30) && produced.throttle_max_ms > 10_000.0, "{delay:?}: {produced:?}");
    assert!(produced.acked.len() == 10 && produced.errors.is_empty(), "{produced:?}");
}
