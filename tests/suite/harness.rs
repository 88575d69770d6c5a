//! Tests of the harness itself, without a proxy. The other tests rely on it to detect errors.

use weir_tests::{Client, Cluster, RawClient, SequenceSet, generate_unique_name, raw, wait_until};

#[test]
fn drivers_detect_duplicated_and_reordered_records() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1001]);
    let mut client = RawClient::connect(cluster.address(1001));
    let mut produced = 0;
    for sequences in [0..3, 2..3, 6..8, 4..5] {
        let batch = raw::build_batch("raw", sequences, 100);
        produced += batch.len() as u64;
        client.call_api(&raw::build_produce_request(&topic, 0, batch), 13);
    }

    assert_eq!(cluster.get_log_bytes(&topic), produced);
    assert_eq!(cluster.open_log(&topic).read_sequences("raw"), [0, 1, 2, 2, 4, 6, 7]);
    for client in Client::ALL {
        let consumed = client.build_consume_job(cluster.bootstrap(), &topic, "reader").max_records(6).run_client();
        assert_eq!(consumed.sequences["raw"].to_vec(), [0, 1, 2, 4, 6, 7], "{client:?}");
        assert_eq!((consumed.bytes, consumed.duplicates, consumed.reordered), (700, 1, 1), "{client:?}");
    }
}

#[test]
fn drivers_report_broker_throttling_and_stop_with_backlog() {
    let cluster = Cluster::shared();
    for client in Client::ALL {
        let (topic, id) = (cluster.create_topic(&[2]), generate_unique_name("broker-throttled"));
        let quota = "producer_byte_rate=100000,consumer_byte_rate=10000";
        let alter = format!("--alter --entity-type clients --entity-name {id} --add-config {quota}");
        Cluster::run_tool("ConfigCommand", cluster.address(2), &alter);

        let mut producer = client.build_produce_job(cluster.bootstrap(), &topic, &id).spawn_client();
        // The broker allows a burst of 11 s of quota before it throttles.
        producer.wait_for_records(1200);
        let produced = producer.stop_client();
        assert!(produced.throttle_max_ms > 0.0, "{client:?}: {produced:?}");
        assert!(produced.acked.len() < produced.sent, "{client:?}: {produced:?}");

        let consumed = client.build_consume_job(cluster.bootstrap(), &topic, &id).duration_seconds(5).run_client();
        assert!(consumed.throttle_max_ms > 0.0, "{client:?}: {consumed:?}");
    }
}

#[test]
fn producers_report_rejected_records() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1]);
    for (client, limit, error) in [
        (Client::Java, "max.request.size", "RecordTooLargeException"),
        (Client::Librdkafka, "message.max.bytes", "MSG_SIZE_TOO_LARGE"),
    ] {
        let job = client.build_produce_job(cluster.bootstrap(), &topic, "large").with_property(limit, 3_000_000);
        let produced = job.record_size(2_000_000).max_records(2).run_client();
        assert_eq!(produced.failed, SequenceSet::from(0..2), "{produced:?}");
        assert_eq!(produced.errors[error], 2);
    }
}

#[test]
fn fifty_consumers_read_acks_0_records() {
    let cluster = Cluster::shared();
    for client in Client::ALL {
        let topic = cluster.create_topic(&[1]);
        client.build_produce_job(cluster.bootstrap(), &topic, "hasty").write_and_close(20).run_client();
        wait_until("the records to be logged", || cluster.open_log(&topic).read_records().len() == 20);

        let job = client.build_consume_job(cluster.bootstrap(), &topic, "crowd");
        let consumed = job.consumer_count(50).max_records(1000).run_client();
        assert_eq!((consumed.records, consumed.duplicates), (1000, 0), "{client:?}");
    }
}
