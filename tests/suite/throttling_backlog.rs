//! A backlog of at most rate × timeout is only delayed. A larger one gets a retriable error, and no request that was
//! rejected or abandoned by its client is written.

use std::time::{Duration, Instant};

use kafka_protocol::messages::ProduceRequest;
use weir_tests::{Client, Cluster, RawClient, SequenceSet, Weir, raw};

use crate::{REQUEST_TIMED_OUT, build_produce, format_client_quota, receive_produce_error, wait_for_no_connections};

#[test]
fn backlog_within_timeout_is_only_delayed() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("<default>", 100_000));
    // The backlog is 23 s of quota and the timeout is 30 s. The batch sizes are small and near each client's maximum.
    let cases = [
        (Client::Java, 16_384),
        (Client::Java, 500_000),
        (Client::Librdkafka, 10_000),
        (Client::Librdkafka, 1_000_000),
    ];
    let runs = cases.map(|(client, batch_bytes)| {
        let (topic, tag) = (cluster.create_topic(&[2]), format!("{client:?}{batch_bytes}"));
        let job = client
            .build_produce_job(weir.bootstrap(), &topic, &tag)
            .with_property("batch.size", batch_bytes)
            .with_property("retries", 1);
        (job.max_records(2300).spawn_client(), topic, tag)
    });
    for (mut producer, topic, tag) in runs {
        let produced = producer.wait_for_report();
        assert_eq!(produced.acked, SequenceSet::from(0..2300), "{tag}: {produced:?}");
        assert_eq!(cluster.open_log(&topic).read_sequences(&tag), produced.acked.to_vec());
        assert_eq!(
            weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("client_id", &tag)]),
            0.0,
            "{tag}"
        );
    }
}

#[test]
fn steady_pipeline_does_not_time_out() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("steady", 200_000)), cluster.create_topic(&[2]));
    let mut client = RawClient::connect(weir.broker_address(2)).with_client_id("steady");
    // The socket stays non-empty for three times the timeout, but no request waits for more than half of the timeout.
    let request = build_produce(&topic, "s", 0..50, 1000).with_timeout_ms(4000);
    for sent in 1..=56 {
        client.send_request(&request, 12);
        if sent >= 6 {
            assert_eq!(receive_produce_error(&mut client), 0);
        }
    }
}

#[test]
fn expired_request_and_successors_are_rejected() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("app", 1000)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
    let start = Instant::now();
    for (sequence, size) in [(0, 200_000), (1, 200_000), (2, 100)] {
        client.send_request(&build_produce(&topic, "app", sequence..sequence + 1, size).with_timeout_ms(3000), 13);
    }

    let replies = [(); 3].map(|()| client.receive_response::<ProduceRequest>().body);
    assert!(start.elapsed() >= Duration::from_millis(2700), "rejected before timeout_ms elapsed");
    let outcomes = replies.each_ref().map(|reply| &reply.responses[0].partition_responses[0]);
    assert_eq!(outcomes.map(|outcome| outcome.error_code), [0, REQUEST_TIMED_OUT, REQUEST_TIMED_OUT]);
    let message = outcomes[1].error_message.as_deref().unwrap();
    assert!(message.contains(r#"producer_byte_rate of 1 kB/s for client_id "app""#), "{message}");
    assert!(replies[1].throttle_time_ms > 0);
    assert_eq!(client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers.len(), 3);
    assert_eq!(cluster.open_log(&topic).read_sequences("app"), [0]);
}

#[test]
fn clients_retry_rejections_without_duplicates() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("<default>", 100_000));
    let cases = [(Client::Java, true), (Client::Librdkafka, true), (Client::Librdkafka, false)];
    let runs = cases.map(|(client, is_idempotent)| {
        let (topic, tag) = (cluster.create_topic(&[1001]), format!("{client:?}-{is_idempotent}"));
        let job =
            client.build_produce_job(weir.bootstrap(), &topic, &tag).with_property("enable.idempotence", is_idempotent);
        (
            job.with_property("request.timeout.ms", 5000)
                .with_property("batch.size", 700_000)
                .max_records(2000)
                .spawn_client(),
            topic,
            tag,
            is_idempotent,
        )
    });
    for (mut producer, topic, tag, is_idempotent) in runs {
        let produced = producer.wait_for_report();
        assert_eq!(produced.acked, SequenceSet::from(0..2000), "{tag}: {produced:?}");
        assert_eq!(cluster.open_log(&topic).read_sequences(&tag), produced.acked.to_vec(), "{tag}");
        assert!(
            !is_idempotent || cluster.open_log(&topic).read_records().is_sorted_by_key(|record| record.sequence),
            "{tag}"
        );
        assert!(
            weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("client_id", &tag)]) > 0.0,
            "{tag}"
        );
    }
}

#[test]
fn disconnected_client_backlog_is_discarded() {
    let cluster = Cluster::shared();
    // The proxy sees the FIN behind a small request. Behind megabytes, it stays in the client's send buffer.
    for (size, count) in [(100, 1), (900_000, 40)] {
        let (weir, topic) = (Weir::start(cluster, &format_client_quota("app", 100_000)), cluster.create_topic(&[1]));
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
        assert_eq!(client.produce_and_get_error_code(&build_produce(&topic, "app", 0..1, 700_000)), 0);
        client.stream().set_write_timeout(Some(Duration::from_millis(300))).unwrap();
        let request = build_produce(&topic, "app", 1..2, size);
        let sent = (0..count).take_while(|_| client.try_send(&request, 12).is_ok()).count();
        assert_eq!(sent == count, count == 1, "only the large backlog fills the socket");
        drop(client);

        wait_for_no_connections(&weir);
        assert_eq!(cluster.open_log(&topic).read_sequences("app"), [0], "behind requests of {size} bytes");
    }
}

#[test]
fn late_response_does_not_discard_acks_0_backlog() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("app", 500_000)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
    for sequence in 0..250 {
        client.send_request(&build_produce(&topic, "app", sequence..sequence + 1, 16_000).with_acks(0), 12);
        if sequence == 150 {
            client.send_request(&raw::build_metadata_request(&topic), 12);
        }
    }
    drop(client);

    wait_for_no_connections(&weir);
    assert_eq!(cluster.open_log(&topic).read_sequences("app"), Vec::from_iter(0..250));
}

#[test]
fn held_request_survives_broker_idle_timeout() {
    let cluster = Cluster::start_with_settings(&[1], "connections.max.idle.ms=13000");
    let (weir, topic) = (Weir::start(&cluster, &format_client_quota("app", 1000)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
    for sequence in 0..2 {
        assert_eq!(client.produce_and_get_error_code(&build_produce(&topic, "app", sequence..sequence + 1, 20_000)), 0);
    }
}
