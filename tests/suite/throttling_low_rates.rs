//! Rates so low that one default batch is many seconds of quota, with clients on default settings. Each test runs for
//! longer than the clients' request and session timeouts.

use std::thread;
use std::time::Duration;

use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Cluster, Weir, generate_unique_name};

use crate::{OVERDRAFT_BYTES, format_client_quota};

const RATES: [u64; 2] = [1024, 5120];
const DURATION_SECONDS: u64 = 70;
const BATCH_BYTES: u64 = 16 << 10;

#[test]
fn producers_progress_without_duplicates() {
    for_each_rate_and_client(|weir, rate, client| {
        let cluster = Cluster::shared();
        let topic = cluster.create_topic(&[1]);
        // Sends at twice the quota, so that a backlog accumulates.
        let job = client.build_produce_job(weir.bootstrap(), &topic, &format!("{client:?}")).rate(rate * 2 / 1000);
        let mut producer = job.spawn_client();
        producer.wait_for_records(1);
        thread::sleep(Duration::from_secs(DURATION_SECONDS));
        let log_bytes = cluster.get_log_bytes(&topic);
        let produced = producer.stop_client();

        let largest_request = if client == Client::Java { BATCH_BYTES } else { 2 * rate * DURATION_SECONDS };
        let expected =
            rate * DURATION_SECONDS * 8 / 10..=rate * (DURATION_SECONDS + 5) + largest_request.max(OVERDRAFT_BYTES);
        assert!(expected.contains(&log_bytes), "{client:?} at {rate}: {log_bytes} bytes, {produced:?}");
        let logged = cluster.open_log(&topic).read_sequences(&format!("{client:?}"));
        assert!(logged.is_sorted_by(|a, b| a < b), "{client:?} at {rate} wrote a record twice");
        assert!(produced.acked.iter().all(|sequence| logged.contains(&sequence)), "{client:?} at {rate} lost a record");
        assert!(produced.failed.is_empty() && produced.throttle_max_ms > 0.0, "{client:?} at {rate}: {produced:?}");
    });
}

#[test]
fn saturating_java_producer_is_delayed_without_retries() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("flood", 1024)), cluster.create_topic(&[1]));
    // Five full batches are in flight at once, which is 80 s of quota.
    let produced = Client::Java.build_produce_job(weir.bootstrap(), &topic, "flood").max_records(80).run_client();

    assert_eq!((produced.acked.len(), produced.retries), (80, Some(0)), "{produced:?}");
    assert_eq!(cluster.open_log(&topic).read_sequences("flood"), produced.acked.to_vec());
}

#[test]
fn oversized_batches_cause_no_rebalance() {
    let topic = create_filled_topic(Cluster::shared(), &[2, 2], 500_000, &[16]);
    for_each_rate_and_client(|weir, rate, client| {
        let protocol = if rate == RATES[0] { "classic" } else { "consumer" };
        let job = client
            .build_consume_job(weir.bootstrap(), &topic, &format!("{client:?}"))
            .group(&generate_unique_name("tiny"));
        let mut consumer = job.with_property("group.protocol", protocol).spawn_client();
        consumer.wait_for_records(1);
        thread::sleep(Duration::from_secs(DURATION_SECONDS));
        let consumed = consumer.stop_client();

        let case = format!("{client:?} at {rate}: {consumed:?}");
        assert!(
            (rate * DURATION_SECONDS * 9 / 10..=rate * (DURATION_SECONDS + 5) + BATCH_BYTES).contains(&consumed.bytes),
            "{case}"
        );
        assert_eq!(consumed.sequences.len(), 2, "a partition was starved: {case}");
        assert_eq!((consumed.assigned, consumed.revoked, consumed.lost), (1, 0, 0), "{case}");
        assert_eq!((consumed.duplicates, consumed.gaps, consumed.reordered), (0, 0, 0), "{case}");
        assert!(consumed.errors.is_empty() && consumed.throttle_max_ms > 0.0, "{case}");
        let empty_fetch_count =
            weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("client_id", &format!("{client:?}"))]);
        assert!(
            empty_fetch_count < 3.0 * DURATION_SECONDS as f64,
            "{empty_fetch_count} empty fetches is a busy loop: {case}"
        );
    });
}

#[test]
fn share_consumer_is_paced_without_redelivery() {
    const DURATION_SECONDS: u64 = 35;
    let cluster = Cluster::shared();
    let (weir, topic) = (
        Weir::start(cluster, &format_client_quota("sharer", 5120)),
        create_filled_topic(cluster, &[2], 500_000, &[16]),
    );
    let mut consumer = Client::Java
        .build_consume_job(weir.bootstrap(), &topic, "sharer")
        .share_group(&cluster.create_share_group())
        .spawn_client();
    consumer.wait_for_records(1);
    // Longer than the share group's 30 s record lock.
    thread::sleep(Duration::from_secs(DURATION_SECONDS));
    let consumed = consumer.stop_client();

    assert!(
        (5120 * DURATION_SECONDS * 8 / 10..=5120 * (DURATION_SECONDS + 5) + BATCH_BYTES).contains(&consumed.bytes),
        "{consumed:?}"
    );
    assert!(consumed.duplicates == 0 && consumed.errors.is_empty(), "{consumed:?}");
}

fn for_each_rate_and_client(case: impl Fn(&Weir, u64, Client) + Sync) {
    let proxies = RATES.map(|rate| (Weir::start(Cluster::shared(), &format_client_quota("<default>", rate)), rate));
    thread::scope(|scope| {
        for ((weir, rate), client) in proxies.iter().flat_map(|proxy| Client::ALL.map(|client| (proxy, client))) {
            let case = &case;
            scope.spawn(move || case(weir, *rate, client));
        }
    });
}
