//! Unmodified clients behave the same through weir as when connected directly.

use kafka_protocol::records::Compression;
use weir_tests::{Client, Cluster, ConsumerReport, SequenceSet, Weir, generate_unique_name};

const RECORD_COUNT: u64 = 900;
/// Total size of the record values, at the drivers' default record size.
const VALUE_BYTES: u64 = RECORD_COUNT * 1000;

#[test]
fn java_reaches_every_broker_with_default_config() {
    assert_reaches_every_broker(Client::Java);
}

#[test]
fn librdkafka_reaches_every_broker_with_default_config() {
    assert_reaches_every_broker(Client::Librdkafka);
}

fn assert_reaches_every_broker(client: Client) {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);
    let weir = Weir::without_config(cluster);

    let job = client.build_produce_job(weir.bootstrap(), &topic, "writer");
    let produced = job.partitions(0..3).max_records(RECORD_COUNT).run_client();
    let job = client.build_consume_job(weir.bootstrap(), &topic, "reader");
    let consumed = job.with_property("check.crcs", true).max_records(RECORD_COUNT).run_client();

    assert_eq!(produced.acked, SequenceSet::from(0..RECORD_COUNT), "{produced:?}");
    assert!(produced.errors.is_empty(), "{produced:?}");
    let logged = cluster.open_log(&topic).read_records().into_iter();
    let logged: Vec<_> = logged.map(|record| (record.partition as u64, record.sequence)).collect();
    let mut expected: Vec<_> = (0..RECORD_COUNT).map(|sequence| (sequence % 3, sequence)).collect();
    expected.sort_unstable();
    assert_eq!(logged, expected);
    assert_consumed_once(&consumed);
    assert_eq!(consumed.gaps, 0);
    assert_eq!((produced.throttle_max_ms, consumed.throttle_max_ms), (0.0, 0.0));

    // If the client bypassed the proxy for one broker, a third of the bytes would be unmetered.
    let (metrics, log_bytes) = (weir.scrape_metrics(), cluster.get_log_bytes(&topic));
    for metered_bytes in [metrics.sum_bytes("produce", "writer"), metrics.sum_bytes("fetch", "reader")] {
        assert!((log_bytes..log_bytes * 5 / 4).contains(&metered_bytes), "counted {metered_bytes} of {log_bytes}");
    }
}

#[test]
fn classic_group_resumes_from_committed_offsets() {
    for client in Client::ALL {
        assert_group_resumes(client, "classic");
    }
}

#[test]
fn consumer_protocol_group_resumes_from_committed_offsets() {
    for client in Client::ALL {
        assert_group_resumes(client, "consumer");
    }
}

fn assert_group_resumes(client: Client, protocol: &str) {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);
    let weir = Weir::start(cluster, "");
    let produce_records = |tag| {
        let job = Client::Librdkafka.build_produce_job(cluster.bootstrap(), &topic, tag);
        job.partitions(0..3).max_records(RECORD_COUNT).run_client()
    };
    let member = client.build_consume_job(weir.bootstrap(), &topic, "member");
    let member = member
        .group(&generate_unique_name("group"))
        .with_property("group.protocol", protocol)
        .max_records(RECORD_COUNT);

    produce_records("earlier");
    let first = member.clone().run_client();
    produce_records("writer");
    let second = member.consumer_count(2).run_client();

    assert_eq!(first.sequences["earlier"], SequenceSet::from(0..RECORD_COUNT), "{client:?}: {first:?}");
    assert!(first.assigned >= 1 && first.revoked + first.lost == 0, "{client:?}: {first:?}");
    assert_consumed_once(&second);
    assert!(weir.scrape_metrics().sum_bytes("fetch", "member") > 2 * VALUE_BYTES, "{client:?}");
}

#[test]
fn read_committed_consumer_skips_aborted_transactions() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);
    let weir = Weir::start(cluster, "");

    let job = Client::Java.build_produce_job(weir.bootstrap(), &topic, "writer").partitions(0..3);
    let produced =
        job.transactions(&generate_unique_name("txn"), 100).abort_every(2).max_records(RECORD_COUNT).run_client();

    assert_eq!((produced.acked.len(), produced.aborted.len()), (500, 400), "{produced:?}");
    assert_eq!(cluster.open_log(&topic).read_sequences("writer"), Vec::from_iter(0..RECORD_COUNT));
    assert!(weir.scrape_metrics().sum_bytes("produce", "writer") > VALUE_BYTES);
    for client in Client::ALL {
        let job = client.build_consume_job(weir.bootstrap(), &topic, "reader");
        let consumed = job.with_property("isolation.level", "read_committed").max_records(500).run_client();
        assert_eq!(consumed.sequences["writer"], produced.acked, "{client:?}");
    }
}

#[test]
fn transaction_commits_offsets_with_records() {
    let cluster = Cluster::shared();
    let (input, output) = (cluster.create_topic(&[1, 2]), cluster.create_topic(&[1001]));
    let weir = Weir::start(cluster, "");
    let copier = Client::Java.build_consume_job(weir.bootstrap(), &input, "copier");
    let copier = copier.group(&generate_unique_name("group")).copy_to(&output).max_records(RECORD_COUNT);

    // If the first run's offsets were not committed, the second run would copy its records again.
    for tag in ["earlier", "writer"] {
        let job = Client::Librdkafka.build_produce_job(cluster.bootstrap(), &input, tag);
        job.partitions(0..2).max_records(RECORD_COUNT).run_client();
        let copied = copier.clone().run_client();
        assert!(copied.errors.is_empty(), "{copied:?}");
    }

    for tag in ["earlier", "writer"] {
        assert_eq!(cluster.open_log(&output).read_sequences(tag), Vec::from_iter(0..RECORD_COUNT), "{tag}");
    }
    let job = Client::Librdkafka.build_consume_job(cluster.bootstrap(), &output, "reader");
    let committed = job.with_property("isolation.level", "read_committed").max_records(2 * RECORD_COUNT).run_client();
    assert_eq!(committed.bytes, 2 * VALUE_BYTES);
    assert!(weir.scrape_metrics().sum_bytes("produce", "copier") > 2 * VALUE_BYTES);
}

#[test]
fn share_group_consumes_each_record_once() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&Cluster::SHARED_IDS);
    let weir = Weir::start(cluster, "");
    let job = Client::Java.build_consume_job(weir.bootstrap(), &topic, "sharer");
    let job = job.share_group(&cluster.create_share_group()).consumer_count(2).max_records(RECORD_COUNT);

    // Unacknowledged records are released on close, so the second run would receive them.
    for tag in ["earlier", "writer"] {
        let writer = Client::Librdkafka.build_produce_job(cluster.bootstrap(), &topic, tag);
        writer.partitions(0..3).max_records(RECORD_COUNT).run_client();
        let consumed = job.clone().run_client();
        assert_eq!(consumed.sequences[tag], SequenceSet::from(0..RECORD_COUNT), "{consumed:?}");
        assert_eq!(consumed.bytes, VALUE_BYTES, "{consumed:?}");
        assert!(consumed.errors.is_empty(), "{consumed:?}");
    }
    assert!(weir.scrape_metrics().sum_bytes("fetch", "sharer") > 2 * VALUE_BYTES);
}

#[test]
fn compressed_batches_are_metered_at_compressed_size() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    for (name, codec) in [
        ("gzip", Compression::Gzip),
        ("snappy", Compression::Snappy),
        ("lz4", Compression::Lz4),
        ("zstd", Compression::Zstd),
    ] {
        for (writer, reader) in [(Client::Java, Client::Librdkafka), (Client::Librdkafka, Client::Java)] {
            let (topic, id) = (cluster.create_topic(&[2]), format!("{writer:?}-{name}"));
            let job = writer.build_produce_job(weir.bootstrap(), &topic, "writer").client_id(&id);
            job.with_property("compression.type", name)
                .with_compressible_records()
                .max_records(RECORD_COUNT)
                .run_client();
            let job = reader.build_consume_job(weir.bootstrap(), &topic, &id);
            let consumed = job.with_property("check.crcs", true).max_records(RECORD_COUNT).run_client();

            assert_consumed_once(&consumed);
            let codecs = cluster.open_log(&topic).read_codecs();
            assert!(codecs.contains(&codec), "{id}: {codecs:?}");
            let metered_bytes = weir.scrape_metrics().sum_bytes("produce", &id);
            assert!((cluster.get_log_bytes(&topic)..VALUE_BYTES / 2).contains(&metered_bytes), "{id}: {metered_bytes}");
        }
    }
}

/// Asserts that `consumed` holds exactly the records tagged "writer", in order and without errors.
#[track_caller]
fn assert_consumed_once(consumed: &ConsumerReport) {
    assert_eq!(consumed.sequences["writer"], SequenceSet::from(0..RECORD_COUNT), "{consumed:?}");
    assert_eq!((consumed.bytes, consumed.duplicates, consumed.reordered), (VALUE_BYTES, 0, 0), "{consumed:?}");
    assert!(consumed.errors.is_empty(), "{consumed:?}");
}
