//! Fault injection into brokers, clients, the host and weir, while background clients produce and consume.

use std::io::Read;
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::{
    ApiVersionsRequest, FindCoordinatorRequest, GroupId, JoinGroupRequest, SyncGroupRequest,
};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{
    Client, Cluster, ConsumerReport, DEFAULT_TIMEOUT, LoadGenerator, ProducerReport, RawClient, RunningClient,
    SequenceSet, Topic, Weir, create_temp_dir, generate_unique_name, raw, wait_for, wait_until,
};

use crate::{
    assert_rate_limited, build_produce, format_client_quota, receive_produce_error, start_producer,
    wait_for_no_connections,
};

const CLIENTS: [Client; 2] = [Client::Java, Client::Librdkafka];

/// One idempotent producer and one consumer for each of `CLIENTS`. The producers send faster than their quota.
struct BackgroundClients {
    topic: Topic,
    producers: [RunningClient<ProducerReport>; 2],
    consumers: [RunningClient<ConsumerReport>; 2],
}

impl BackgroundClients {
    fn format_rules() -> String {
        CLIENTS.map(|client| format_client_quota(&format!("{client:?}"), 100_000)).concat()
    }

    fn start(weir: &Weir, topic: Topic) -> Self {
        let producers = CLIENTS.map(|client| {
            let job = client
                .build_produce_job(weir.bootstrap(), &topic, &format!("{client:?}"))
                .with_property("enable.idempotence", true);
            job.record_size(1000).rate(110).drain_timeout(DEFAULT_TIMEOUT).spawn_client()
        });
        let consumers =
            CLIENTS.map(|client| client.build_consume_job(weir.bootstrap(), &topic, "reader").spawn_client());
        let mut background_clients = Self { topic, producers, consumers };
        background_clients.wait_for_progress();
        background_clients
    }

    fn wait_for_progress(&mut self) {
        self.producers.iter_mut().for_each(|item| item.wait_for_records(item.record_count() + 100));
        self.consumers.iter_mut().for_each(|item| item.wait_for_records(item.record_count() + 100));
    }

    #[track_caller]
    fn assert_no_data_loss(mut self, cluster: &Cluster) {
        self.wait_for_progress();
        let produced = self.producers.map(|mut producer| producer.stop_client());
        let consumed = self.consumers.map(|mut consumer| {
            consumer.wait_for_records(produced.iter().map(|produced| produced.sent).sum());
            consumer.stop_client()
        });
        for (produced, tag) in produced.iter().zip(CLIENTS.map(|client| format!("{client:?}"))) {
            assert_eq!(produced.acked, SequenceSet::from(0..produced.sent), "{tag}: {produced:?}");
            assert_eq!(cluster.open_log(&self.topic).read_sequences(&tag), produced.acked.to_vec(), "{tag}");
            for consumed in &consumed {
                assert_eq!(
                    (&consumed.sequences[&tag], consumed.duplicates, consumed.reordered),
                    (&produced.acked, 0, 0),
                    "{consumed:?}"
                );
            }
        }
    }
}

#[test]
fn broker_kill_move_and_restart_lose_no_records() {
    let mut cluster = Cluster::start_with_settings(&[1, 2, 3], "broker.session.timeout.ms=4000");
    let weir = Weir::start(&cluster, &BackgroundClients::format_rules());
    let mut background_clients = BackgroundClients::start(&weir, cluster.create_replicated_topic(&[&[2, 3]]));
    let faults: [fn(&mut Cluster, i32); 3] = [
        |cluster, id| {
            cluster.kill_broker(id);
            cluster.start_broker(id);
        },
        |cluster, id| {
            cluster.stop_broker(id);
            cluster.start_broker(id);
        },
        Cluster::move_broker,
    ];
    for (inject_fault, id) in [(faults[0], 2), (faults[1], 3), (faults[1], 2), (faults[2], 3)] {
        // Makes broker `id` the leader, with the other replica in sync.
        cluster.reassign_partition(&background_clients.topic, 0, &[5 - id, id]);
        cluster.reassign_partition(&background_clients.topic, 0, &[id, 5 - id]);
        inject_fault(&mut cluster, id);
        background_clients.wait_for_progress();
    }
    background_clients.assert_no_data_loss(&cluster);
}

#[test]
fn proxy_kill_loses_no_records() {
    let cluster = Cluster::shared();
    let mut weir = Weir::start(cluster, &BackgroundClients::format_rules());
    let mut background_clients = BackgroundClients::start(&weir, cluster.create_topic(&[2]));
    for _ in 0..3 {
        weir.restart_process();
        background_clients.wait_for_progress();
    }
    background_clients.assert_no_data_loss(cluster);
}

#[test]
fn stalled_and_half_closed_clients_are_isolated() {
    let cluster = Cluster::shared();
    let weir = Weir::builder(&cluster.addresses())
        .config(&format!("workers = 1\n{}", BackgroundClients::format_rules()))
        .start();
    let (mut background_clients, other_topic) = (
        BackgroundClients::start(&weir, cluster.create_topic(&[1])),
        create_filled_topic(cluster, &[1], 2 << 20, &[900]),
    );
    // These share the Java producer's budget.
    let connect = || RawClient::connect(weir.broker_address(1)).with_client_id("Java");
    let build_request = |tag, records| build_produce(&other_topic, tag, 0..records, 1000);
    let _stalled = [3, 20, 70, 5000].map(|length| {
        let mut client = connect();
        let frame = client.encode_frame(&build_request("stalled", 900), 12);
        client.try_write(&frame[..length]).map(|()| client).unwrap()
    });
    let mut non_reading_client = RawClient::connect(weir.broker_address(1));
    (0..50).for_each(|_| _ = non_reading_client.send_request(&raw::build_fetch_request(&other_topic, 0, 0), 12));
    background_clients.wait_for_progress();

    let mut half_closed_client = RawClient::connect(weir.broker_address(1));
    half_closed_client.send_request(&build_request("parting", 3), 12);
    half_closed_client.stream().shutdown(Shutdown::Write).unwrap();
    assert_eq!(receive_produce_error(&mut half_closed_client), 0);
    assert_eq!(half_closed_client.stream().read(&mut [0]).unwrap(), 0);

    background_clients.assert_no_data_loss(cluster);
    assert_eq!(["stalled", "parting"].map(|tag| cluster.open_log(&other_topic).read_sequences(tag).len()), [0, 3]);
}

#[test]
fn broker_idle_timeout_closes_client_connection() {
    let cluster = Cluster::start_with_settings(&[1], "connections.max.idle.ms=1500");
    let (weir, topic) = (Weir::start(&cluster, &BackgroundClients::format_rules()), cluster.create_topic(&[1]));
    let (background_clients, mut idle) =
        (BackgroundClients::start(&weir, cluster.create_topic(&[1])), RawClient::connect(weir.broker_address(1)));
    idle.call_api(&raw::build_metadata_request(&topic), 12);
    assert_eq!(idle.stream().read(&mut [0]).unwrap(), 0);
    background_clients.assert_no_data_loss(&cluster);
    drop(idle);
    wait_for_no_connections(&weir);
}

#[test]
fn descriptor_limit_rejects_only_new_connections() {
    let cluster = Cluster::shared();
    let weir = Weir::builder(&cluster.addresses())
        .config(&BackgroundClients::format_rules())
        .with_resource_limits("--nofile=320:320")
        .start();
    let mut background_clients = BackgroundClients::start(&weir, cluster.create_topic(&[1001]));
    let is_served = |client: &mut RawClient| client.try_call(&ApiVersionsRequest::default(), 0).is_ok();
    let mut connections: Vec<_> = (0..100).map(|_| RawClient::connect(weir.broker_address(1))).collect();
    connections.retain_mut(is_served);
    assert!(
        (10..50).contains(&connections.len())
            && weir.read_log().contains("connections is reached; raise the limit on open files")
    );

    // The admin port accepts unauthenticated connections, which must not exhaust the file descriptors that clients and
    // state files need.
    connections.truncate(5);
    let admin_connections: Vec<_> = (0..200).map(|_| TcpStream::connect(weir.admin_address()).unwrap()).collect();
    wait_until("a free connection slot", || is_served(&mut RawClient::connect(weir.broker_address(1))));
    background_clients.wait_for_progress();
    assert!(weir.http_get("/healthz").is_ok_and(|(status, _)| status == 200));
    drop((connections, admin_connections));
    background_clients.assert_no_data_loss(cluster);
    assert!(!weir.read_log().contains("Too many open files"), "{}", weir.read_log());
}

#[test]
fn quota_deletion_releases_waiting_clients() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    let mut background_clients = BackgroundClients::start(&weir, cluster.create_topic(&[1]));
    let run_quota_command =
        |args: &[&str]| weir.run_cli(&[&["quota"], args, &["--client-id", "<default>"]].concat()).unwrap();
    run_quota_command(&["set", "producer_byte_rate=20000", "consumer_byte_rate=1000"]);
    wait_until("a Produce and a Fetch to be held", || {
        let is_waiting = |key| weir.scrape_metrics().sum_samples("weir_limit_waiting_requests", &[("key", key)]) > 0.0;
        is_waiting("producer_byte_rate") && is_waiting("consumer_byte_rate")
    });
    run_quota_command(&["remove"]);
    background_clients.wait_for_progress();
    background_clients.assert_no_data_loss(cluster);
}

/// libfaketime steps the wall clock of the proxy process only.
#[test]
fn wall_clock_step_does_not_affect_rate() {
    let library = Weir::capture_output(Command::new("faketime").args(["+0 days", "printenv", "LD_PRELOAD"])).unwrap();
    let (cluster, dir) = (Cluster::shared(), create_temp_dir());
    let file = dir.path().join("offset");
    let set_clock_offset =
        |offset| fs::write(dir.path().join("draft"), offset).and_then(|()| fs::rename(dir.path().join("draft"), &file));
    set_clock_offset("+0").unwrap();
    let faketime_env = [
        ("LD_PRELOAD", library.trim()),
        ("FAKETIME_TIMESTAMP_FILE", file.to_str().unwrap()),
        ("FAKETIME_CACHE_DURATION", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    let builder = Weir::builder(&cluster.addresses()).config(&format_client_quota("app", 500_000));
    let weir = builder.envs(faketime_env.map(|(name, value)| (name.into(), value.into()))).start();
    let load = start_producer(&weir, 1, "app", &cluster.create_topic(&[1]), 0);
    thread::sleep(Duration::from_secs(1));
    for (offset, years) in [("+730d", 2), ("-730d", -2)] {
        set_clock_offset(offset).unwrap();
        assert_rate_limited(LoadGenerator::measure_rates([&load], 6.0)[0], 500_000, 6.0);
        weir.run_cli(&["quota", "set", "--client-id", "logged", "request_rate=1"]).unwrap();
        let parse_year = |log: &str| log.lines().last().unwrap()[..4].parse::<i16>().unwrap();
        assert!(
            (parse_year(&weir.read_log()) - parse_year(&jiff::Timestamp::now().to_string()) - years).abs() <= 1,
            "the clock was not stepped"
        );
    }
    drop(load);
    wait_for_no_connections(&weir);
    let report = weir.run_cli(&["usage", "--since", "2000-01-01", "--format", "csv"]).unwrap();
    assert!(report.contains(&format!("ANONYMOUS,{},", weir.scrape_metrics().sum_bytes("produce", "app"))), "{report}");
}

#[test]
#[ignore = "waits 200 s for a rebalance"]
fn pending_join_group_is_not_idle() {
    const REBALANCE_TIMEOUT: Duration = Duration::from_secs(200);
    let cluster = Cluster::shared();
    let (weir, group) = (Weir::start(cluster, &format_client_quota("<default>", 1000)), generate_unique_name("group"));
    let find_coordinator = FindCoordinatorRequest::default().with_key(group.clone().into());
    let protocol = JoinGroupRequestProtocol::default().with_name("any".into());
    let join = JoinGroupRequest::default().with_group_id(GroupId(group.into())).with_protocol_type("test".into());
    let join = join
        .with_protocols(vec![protocol])
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32);
    let (mut first, joined, coordinator) = wait_for("a coordinator", DEFAULT_TIMEOUT, || {
        let coordinator_response = Some(RawClient::connect(weir.bootstrap()).call_api(&find_coordinator, 2).body)
            .filter(|item| item.error_code == 0)?;
        let mut first = RawClient::connect(weir.broker_address(coordinator_response.node_id.0));
        let joined = Some(first.call_api(&join, 3).body).filter(|item| item.error_code == 0)?;
        Some((first, joined, weir.broker_address(coordinator_response.node_id.0)))
    });
    let sync = SyncGroupRequest::default().with_group_id(join.group_id.clone()).with_member_id(joined.member_id);
    assert_eq!(first.call_api(&sync.with_generation_id(joined.generation_id), 2).body.error_code, 0);

    // The first member never rejoins, so the second JoinGroup stays pending for the whole rebalance timeout.
    let (mut second, start) = (RawClient::connect(coordinator), Instant::now());
    second.stream().set_read_timeout(Some(2 * REBALANCE_TIMEOUT)).unwrap();
    assert_eq!(second.call_api(&join, 3).body.error_code, 0);
    assert!(start.elapsed() >= REBALANCE_TIMEOUT - Duration::from_secs(1));
}

#[test]
#[ignore = "sends two million requests"]
fn acks_0_requests_use_bounded_memory() {
    const WRITE_COUNT: usize = 2_000_000;
    let cluster = Cluster::start(&[1]);
    let (weir, topic) =
        (Weir::start(&cluster, &format_client_quota("<default>", 10 << 20)), cluster.create_topic(&[1]));
    let mut client = RawClient::connect(weir.broker_address(1));
    client.call_api(&raw::build_metadata_request(&topic), 12);
    let frame = client.encode_frame(&build_produce(&topic, "z", 0..1, 10).with_acks(0), 12);
    client.expect_no_response();
    let (frame_batch, before) = (frame.repeat(1000), weir.process().get_resident_bytes());
    (0..WRITE_COUNT / 1000).for_each(|_| client.try_write(&frame_batch).unwrap());

    assert_eq!(
        client.call_api(&raw::build_metadata_request(&topic), 12).body.brokers[0].port,
        i32::from(weir.broker_address(1).port())
    );
    let high_watermark =
        client.call_api(&raw::build_fetch_request(&topic, 0, 0).with_max_bytes(1), 12).body.responses[0].partitions[0]
            .high_watermark;
    assert_eq!(high_watermark, WRITE_COUNT as i64);
    assert!(weir.process().get_peak_resident_bytes() < before + (8 << 20));
}
