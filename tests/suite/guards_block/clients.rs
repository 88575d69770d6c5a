//! Real clients under a timed block, and under a connection rate.

use std::collections::BTreeSet;

use weir_tests::{Client, ClientJob, generate_unique_name};

use super::*;

const BLOCK_SECONDS: u64 = 5;

/// Runs `case` for each client, four at a time, and reports every failure.
fn run_for_each_client(case: impl Fn(Client) + Sync) {
    let mut failed = Vec::new();
    for clients in Client::MATRIX.chunks(4) {
        let case = &case;
        thread::scope(|scope| {
            let threads: Vec<_> = clients.iter().map(|&client| (client, scope.spawn(move || case(client)))).collect();
            failed.extend(threads.into_iter().filter_map(|(client, thread)| thread.join().err().map(|_| client)));
        });
    }
    assert_eq!(failed, []);
}

fn add_login<R: serde::de::DeserializeOwned>(job: ClientJob<R>, user: Option<&str>) -> ClientJob<R> {
    let Some(user) = user else { return job };
    job.with_sasl_plain(user, &Msk::get_password(user))
}

/// Blocks `user`, or else the client.id, while it produces and consumes.
fn assert_recovers(client: Client, cluster: &Cluster, weir: &Weir, user: Option<&str>) {
    let (topic, name) = (cluster.create_topic(&[1, 1]), generate_unique_name("job"));
    let produce = client.build_produce_job(weir.bootstrap(), &topic, "job").rate(20);
    let mut producer = add_login(produce.drain_timeout(Duration::from_secs(20)), user).spawn_client();
    producer.wait_for_records(1);
    let mut consumer =
        add_login(client.build_consume_job(weir.bootstrap(), &topic, "job").group(&name), user).spawn_client();
    consumer.wait_for_records(20);

    let entity = user.map_or("--client-id job".into(), |user| format!("--user {user}"));
    run_cli(weir, &format!("quota set {entity} blocked=true --for {BLOCK_SECONDS}s"));
    let block_end = Instant::now() + Duration::from_secs(BLOCK_SECONDS);
    sleep(Duration::from_secs(1));
    // The log can still grow, if the broker is slow to append the writes that were forwarded earlier.
    let get_forwarded_bytes = || weir.scrape_metrics().sum_samples("weir_bytes_total", &[("direction", "produce")]);
    let forwarded_bytes = get_forwarded_bytes();
    sleep(Duration::from_secs(BLOCK_SECONDS - 3));
    assert_eq!(get_forwarded_bytes(), forwarded_bytes, "{client:?} wrote during the block");
    let (acked_count, delivered_count) = (producer.record_count(), consumer.record_count());
    producer.wait_for_records(acked_count + 1);
    let producer_delay = block_end.elapsed();
    consumer.wait_for_records(delivered_count + 1);
    let consumer_delay = block_end.elapsed();

    sleep(Duration::from_secs(2));
    let producer_log = producer.read_log();
    let produced = producer.stop_client();
    let written = cluster.open_log(&topic).read_sequences("job");
    let distinct = BTreeSet::from_iter(written.iter().copied());
    let count_delivered = || consumer.record_count();
    wait_until("the consumer to catch up", || count_delivered() >= written.len() as u64);
    // A consumer that rejoined reads again from its last commit.
    wait_until("the consumer to be idle", || {
        let count = count_delivered();
        sleep(Duration::from_secs(2));
        count == count_delivered()
    });
    let consumed = consumer.stop_client();
    eprintln!(
        "{}: resumed after {producer_delay:.1?} and {consumer_delay:.1?}; {} acknowledged, {} failed, {} written twice, {} \
         delivered twice, {} assignments; errors {:?} {:?}",
        client.name(),
        produced.acked.len(),
        produced.failed.len(),
        written.len() - distinct.len(),
        consumed.duplicates,
        consumed.assigned,
        produced.errors.keys(),
        consumed.errors.keys(),
    );
    // kafka-go's default is acks=0, so it loses the batch that it writes to the closed connection.
    let lost_count = produced.acked.iter().filter(|sequence| !distinct.contains(sequence)).count();
    eprintln!("{}: {lost_count} lost", client.name());
    assert!(lost_count <= if client == Client::KafkaGo { 40 } else { 0 }, "{client:?} lost {lost_count} records");
    assert_eq!(written.len(), distinct.len(), "{client:?} wrote a record twice");
    assert!(consumed.sequences["job"].iter().eq(distinct), "{client:?} did not receive every record");
    if client == Client::Java && user.is_some() {
        assert!(producer_log.contains("is blocked by weir's rule"), "{producer_log}");
    }
}

#[test]
#[ignore = "runs eight clients"]
fn clients_recover_from_timed_block() {
    // An allow-list shows that each library sends its client.id in every request.
    let rules = "[[quota]]\nclient_id = '<default>'\nblocked = true\n[[quota]]\nclient_id = 'job'\nblocked = false";
    run_for_each_client(|client| {
        assert_recovers(client, Cluster::shared(), &Weir::start(Cluster::shared(), rules), None);
    });
}

#[test]
#[ignore = "runs eight clients"]
fn clients_with_login_recover_from_timed_block() {
    let msk = Msk::shared();
    run_for_each_client(|client| {
        let weir = msk.plaintext_proxy_builder(Listener::SaslPlaintext, "").env("WEIR_LOG", "info").start();
        assert_recovers(client, msk.cluster(), &weir, Some("alice"));
    });
}

#[test]
#[ignore = "runs eight clients"]
fn clients_start_without_errors_under_connection_rate() {
    let cluster = Cluster::shared();
    run_for_each_client(|client| {
        let weir = Weir::start(cluster, "[[quota]]\nclient_id = '<default>'\nconnection_creation_rate = 1");
        let (topic, group) = (cluster.create_topic(&cluster.broker_ids()), generate_unique_name("group"));
        let produced = client.build_produce_job(weir.bootstrap(), &topic, "job").max_records(20).run_client();
        assert!(produced.errors.is_empty() && produced.acked.len() == 20, "{client:?}: {produced:?}");
        let consumed =
            client.build_consume_job(weir.bootstrap(), &topic, "job").group(&group).max_records(20).run_client();
        assert!(consumed.errors.is_empty() && consumed.records == 20, "{client:?}: {consumed:?}");
        assert_eq!(count_closes(&weir, "connection_quota"), 0.0, "{client:?}");
    });
}

#[test]
#[ignore = "waits for the default session timeout of 45 s"]
fn partitions_move_to_other_member() {
    let cluster = Cluster::shared();
    let measure_move = |protocol| {
        let (topic, weir) = (cluster.create_topic(&[1, 1]), Weir::start(cluster, ""));
        let _producer = Client::Librdkafka
            .build_produce_job(cluster.bootstrap(), &topic, "p")
            .partitions(0..2)
            .rate(10)
            .spawn_client();
        let group = generate_unique_name("group");
        let [blocked, other] = ["job", "other"].map(|client_id| {
            Client::Java
                .build_consume_job(weir.bootstrap(), &topic, client_id)
                .group(&group)
                .with_property("group.protocol", protocol)
                .spawn_client()
        });
        let count_recent_partitions = |consumer: &weir_tests::RunningClient<_>| {
            let recent = consumer.progress().into_iter().filter(|event| event.at_ms + 1000 > weir_tests::now_ms());
            BTreeSet::from_iter(recent.map(|event| event.partition)).len()
        };
        wait_until("a partition for each member", || [&blocked, &other].map(count_recent_partitions) == [1, 1]);
        run_cli(&weir, "quota set --client-id job blocked=true");
        let start = Instant::now();
        let has_moved = || (count_recent_partitions(&other) == 2).then_some(());
        weir_tests::wait_for("the partition to move", Duration::from_secs(70), has_moved);
        eprintln!("{protocol}: the partition moved after {:.1?}", start.elapsed());
    };
    thread::scope(|scope| ["classic", "consumer"].map(|protocol| _ = scope.spawn(move || measure_move(protocol))));
}
