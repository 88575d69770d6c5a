//! A small client shares a budget with 50 greedy producers.

use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use weir_tests::{Client, Cluster, RawClient, Weir, wait_until};

use crate::{build_produce, format_user_quota};

const PRODUCER_COUNT: usize = 50;
const SMALL_REQUEST_COUNT: u64 = 20;

/// Runs `run_small_client` while the producers, with `id_count` client.ids, send batches that each take `rate` 4 s to
/// repay. One round of them takes 200 s.
fn run_beside_greedy_producers(rate: u64, id_count: usize, run_small_client: impl FnOnce(&Weir)) {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::start(cluster, &format_user_quota("ANONYMOUS", rate)), cluster.create_topic(&[1]));
    let start = Instant::now();
    let request = Arc::new(build_produce(&topic, "g", 0..4, rate as usize).with_timeout_ms(300_000));
    for index in 0..PRODUCER_COUNT {
        let (client_id, request) = (format!("producer-{}", index % id_count), Arc::clone(&request));
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
        // The thread ends when the proxy is killed.
        thread::spawn(move || while client.try_call(&*request, 12).is_ok() {});
    }
    let count_waiters = || weir.scrape_metrics().sum_samples("weir_limit_waiting_requests", &[]);
    wait_until("the producers to queue", || count_waiters() >= PRODUCER_COUNT as f64 - 2.0);
    run_small_client(&weir);
    weir.kill_process();
    let max_bytes = rate as f64 * (start.elapsed().as_secs_f64() + 1.0 + 4.1);
    assert!((4 * rate..=max_bytes as u64).contains(&cluster.get_log_bytes(&topic)));
}

#[test]
fn small_client_neither_waits_nor_pauses_for_greedy_producers() {
    let cluster = Cluster::shared();
    for (rate, id_count) in [(4096, 1), (250_000, PRODUCER_COUNT)] {
        run_beside_greedy_producers(rate, id_count, |weir| {
            let request = build_produce(&cluster.create_topic(&[1]), "s", 0..1, 10).with_timeout_ms(10_000);
            let mut clients = [cluster.address(1), weir.broker_address(1)]
                .map(|address| (RawClient::connect(address).with_client_id("small"), Duration::ZERO));
            for _ in 0..SMALL_REQUEST_COUNT {
                for (client, total_delay) in &mut clients {
                    let start = Instant::now();
                    let response = client.call_api(&request, 12).body;
                    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
                    *total_delay += start.elapsed() + Duration::from_millis(response.throttle_time_ms as u64);
                }
                sleep(Duration::from_millis(250));
            }
            let [(_, direct), (_, proxied)] = clients;
            eprintln!("{id_count} client.ids: total latency and pause {proxied:?}, directly {direct:?}");
            assert!(proxied < direct + Duration::from_secs(3), "{proxied:?}, directly {direct:?}");
        });
    }
}

/// Java obeys `throttle_time_ms`, and this driver waits for each record's acknowledgement.
#[test]
fn small_java_producer_is_not_paused_for_greedy_producers() {
    run_beside_greedy_producers(250_000, PRODUCER_COUNT, |weir| {
        let topic = Cluster::shared().create_topic(&[1]);
        let job =
            Client::Java.build_produce_job(weir.bootstrap(), &topic, "small").record_size(100).with_blocking_sends();
        let report = job.max_records(SMALL_REQUEST_COUNT).duration_seconds(10).run_client();
        assert!(report.acked.len() == SMALL_REQUEST_COUNT && report.errors.is_empty(), "{report:?}");
        assert!(report.throttle_max_ms < 500.0, "{report:?}");
    });
}
