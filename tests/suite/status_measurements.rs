//! The figures and diagnoses of the status, compared with traffic whose rate or failure is known.

use std::net::{SocketAddr, TcpListener};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use kafka_protocol::messages::ApiVersionsRequest;
use serde_json::Value;
use weir_tests::{
    Client, Cluster, LoadGenerator, LogStorage, PinnedCluster, PortBlock, RawClient, Topic, Weir, raw, wait_for,
    wait_until,
};

use crate::{connect_from_host, create_connector, is_rejected};

const QUOTA_INDEX: usize = 0;
const BROKER_INDEX: usize = 2;
/// A stall is shown after 2 to 7 s. Without any detection, the first client would time out after 30 s.
const DETECTION_TIMEOUT: Duration = Duration::from_secs(20);

fn is_slowing(status: &Value, diagnosis_index: usize) -> bool {
    status["verdicts"][diagnosis_index]["is_slowing_clients"] == true
}

fn find_entry<'a>(status: &'a Value, list: &str, field: &str, value: &str) -> &'a Value {
    status[list].as_array().unwrap().iter().find(|entry| entry[field] == value).unwrap_or(&Value::Null)
}

#[track_caller]
fn assert_within_10_percent(rates: &[&Value], expected: f64) {
    eprintln!("{rates:?}, expected {expected}");
    let is_accurate = |rate: &&Value| rate.as_f64().is_some_and(|rate| (0.9..1.1).contains(&(rate / expected)));
    assert!(rates.iter().all(is_accurate), "{rates:?}, expected {expected}");
}

/// librdkafka fills its default batch of 1 MB. The rates are sampled for `sample_seconds` after `batch_count` batches.
fn check_large_batch_rates(records_per_second: u64, batch_count: u64, sample_seconds: u64) {
    const RECORD_BYTES: u64 = 10_000;
    let weir = Weir::start(Cluster::shared(), "quota = [{ client_id = 'app', producer_byte_rate = '5MB/s' }]");
    let topic = Cluster::shared().create_topic(&[1]);
    let job = Client::Librdkafka
        .build_produce_job(weir.bootstrap(), &topic, "app")
        .client_id("app")
        .with_property("linger.ms", 60_000);
    let mut producer =
        job.record_size(RECORD_BYTES as usize).rate(records_per_second).duration_seconds(110).spawn_client();
    producer.wait_for_records(batch_count * 99);
    for _ in 0..sample_seconds {
        sleep(Duration::from_secs(1));
        let status = weir.get_status(&[""]);
        let rates = [
            &find_entry(&status, "clients", "direction", "produce")["byte_rate"],
            &find_entry(&status, "topics", "topic", &topic.name)["byte_rate"],
            &status["limits"][0]["rate"],
        ];
        assert_within_10_percent(&rates, (records_per_second * RECORD_BYTES) as f64);
    }
    assert!(Cluster::shared().open_log(&topic).read_batch_sizes().iter().all(|bytes| *bytes > 900_000));
}

#[test]
fn rates_of_large_batches_are_steady() {
    check_large_batch_rates(53, 4, 3);
}

#[test]
#[ignore = "one batch takes 20 s"]
fn rates_of_infrequent_batches_are_steady() {
    check_large_batch_rates(5, 2, 25);
}

#[test]
fn rates_follow_new_limit_and_its_removal() {
    let (weir, topic) = (Weir::start(Cluster::shared(), ""), Cluster::shared().create_topic(&[1]));
    let request = raw::build_produce_request(&topic, 0, raw::build_batch("load", 0..1, 100));
    // Version 13 names the topic by its id.
    let _loads =
        [(); 4].map(|()| LoadGenerator::start_producer(create_connector(&weir, 1, "app"), request.clone(), 13));
    wait_until("a high rate", || weir.get_status(&["app"])["clients"][0]["request_rate"].as_f64() > Some(40.0));

    weir.run_cli(&["quota", "set", "--client-id", "app", "request_rate=5"]).unwrap();
    sleep(Duration::from_secs(8));
    let status = weir.get_status(&["app"]);
    let (client, limit) = (&status["clients"][0], &status["limits"][0]);
    assert_within_10_percent(
        &[&client["request_rate"], &status["load"][0]["produce_request_rate"], &limit["rate"]],
        5.0,
    );
    assert!(client["throttled"].as_f64() > Some(0.7), "{client}");
    assert!(is_slowing(&weir.get_status(&[&topic.name]), QUOTA_INDEX));

    weir.run_cli(&["quota", "remove", "--client-id", "app", "request_rate"]).unwrap();
    wait_for("the limit to disappear", Duration::from_secs(4), || {
        let status = weir.get_status(&[""]);
        (status["limits"][0].is_null() && !is_slowing(&status, QUOTA_INDEX)).then_some(())
    });
}

#[test]
fn refused_clients_are_throttled() {
    let weir = Weir::start(
        Cluster::shared(),
        "quota = [{ client_id = 'pool', max_connections = 1 }, { client_id = 'banned', blocked = true },
            { client_id = 'churn', connection_creation_rate = 1 }, { ip = '127.0.0.2', max_connections = 1 },
            { ip = '127.0.0.3', connection_creation_rate = 1 }]",
    );
    let connect = |host, client_id: &str| connect_from_host(host, weir.broker_address(1)).with_client_id(client_id);
    let _open_clients = [(1, "pool"), (2, "app")].map(|(host, client_id)| {
        let mut client = connect(host, client_id);
        client.call_api(&ApiVersionsRequest::default(), 0);
        client
    });
    for (host, client_id) in [(1, "pool"), (2, "app"), (1, "banned")] {
        assert!(is_rejected(Ok(connect(host, client_id))), "{client_id}");
    }
    let _queued_clients = [(1, "churn"), (3, "app")]
        .repeat(8)
        .into_iter()
        .map(|(host, client_id)| {
            let mut client = connect(host, client_id);
            client.send_request(&ApiVersionsRequest::default(), 0);
            client
        })
        .collect::<Vec<_>>();

    // Each of these clients is in its backoff, or is being delayed.
    sleep(Duration::from_secs(3));
    let status = weir.get_status(&[""]);
    for (client_id, key) in [
        ("pool", "max_connections"),
        ("127.0.0.2", "max_connections"),
        ("banned", "blocked"),
        ("churn", "connection_creation_rate"),
        ("127.0.0.3", "connection_creation_rate"),
    ] {
        let cause = &find_entry(&status, "clients", "client_id", client_id)["throttled_by"];
        assert!(cause.as_str().is_some_and(|cause| cause.contains(key)), "{client_id}: {status}");
    }
    let limit = find_entry(&status, "limits", "key", "max_connections");
    assert!(limit["rate"] == 1.0 && is_slowing(&status, QUOTA_INDEX), "{status}");
}

/// Starts one proxy each for a consumer, an idle client, a client in its handshake and no client. `freeze_upstream` must
/// make `upstream` unresponsive for as long as the function that it is given runs.
fn check_frozen_upstream(upstream: SocketAddr, topic: &Topic, freeze_upstream: impl FnOnce(&(dyn Fn() + Sync))) {
    let proxies = [(); 4].map(|()| Weir::builder(&[upstream]).start());
    let [consumer_proxy, idle_proxy, handshake_proxy, _] = &proxies;
    let mut idle_client = RawClient::connect_and_negotiate(idle_proxy.broker_address(1), "idle");
    idle_client.call_api(&raw::build_metadata_request(topic), 12);
    let long_poll = raw::build_fetch_request(topic, 0, 0).with_min_bytes(1).with_max_wait_ms(500);
    let _consumer = LoadGenerator::start_fetcher(create_connector(consumer_proxy, 1, "consumer"), long_poll, 12);
    wait_until("every proxy to show a healthy broker", || {
        proxies.each_ref().map(|weir| weir.get_status(&[""])["verdicts"][BROKER_INDEX]["state"] == "ok") == [true; 4]
    });

    freeze_upstream(&|| {
        let (mut client, start) = (RawClient::connect(handshake_proxy.broker_address(1)), Instant::now());
        client.send_request(&ApiVersionsRequest::default(), 0);
        let mut pending = Vec::from_iter(proxies.iter().enumerate());
        wait_for("every proxy to show the stall", DETECTION_TIMEOUT, || {
            pending.retain(|(index, weir)| {
                let status = weir.get_status(&[""]);
                let is_shown = is_slowing(&status, BROKER_INDEX);
                is_shown.then(|| eprintln!("proxy {index} after {:?}: {}", start.elapsed(), status["verdicts"][2]));
                !is_shown
            });
            sleep(Duration::from_millis(250));
            pending.is_empty().then_some(())
        });
    });
}

/// The upstream is another proxy, so that the shared broker keeps running.
#[test]
fn frozen_upstream_is_shown_for_any_kind_of_client() {
    let (mut upstream, topic) = (Weir::start(Cluster::shared(), ""), Cluster::shared().create_topic(&[1]));
    check_frozen_upstream(upstream.bootstrap(), &topic, |check| {
        upstream.set_suspended(true);
        check();
    });
}

#[test]
#[ignore = "starts a broker"]
fn frozen_broker_is_shown_for_any_kind_of_client() {
    let mut cluster = PinnedCluster::start(&[1], LogStorage::Disk);
    check_frozen_upstream(cluster.bootstrap(), &cluster.create_topic(&[1]), |check| {
        thread::scope(|scope| {
            scope.spawn(check);
            cluster.pause_broker(1, DETECTION_TIMEOUT);
        })
    });
}

#[test]
fn unreachable_upstream_is_shown_without_clients() {
    let (ports, silent_listener) = (PortBlock::reserve(), TcpListener::bind("127.0.0.1:0").unwrap());
    for upstream in [ports.address(1), silent_listener.local_addr().unwrap()] {
        let weir = Weir::builder(&[upstream]).start();
        wait_for("the failure to be shown", DETECTION_TIMEOUT, || {
            let status = weir.get_status(&[""]);
            assert_ne!(status["verdicts"][BROKER_INDEX]["state"], "ok");
            is_slowing(&status, BROKER_INDEX).then_some(())
        });
    }
}
