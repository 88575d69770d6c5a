//! `blocked`, and `connection_creation_rate` for a user or client.id.

mod clients;

use std::io::{ErrorKind, Read};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use kafka_protocol::messages::{
    ApiVersionsRequest, CreateTopicsRequest, ProduceRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use weir_tests::{Cluster, Listener, Msk, RawClient, Valkey, Weir, raw, wait_until};

use crate::{
    REQUEST_TIMED_OUT, build_produce, connect_from_host, count_closes, is_rejected, is_store_up, receive_produce_error,
};

/// A connection closes within a second. Without the block's wake-up and drain, it would stay open for 30 s or more.
const MAX_CLOSE_TIME: Duration = Duration::from_secs(5);

const PRODUCER_QUOTA: &str = "[[quota]]\nclient_id = 'job'\nproducer_byte_rate = 1000";

fn run_cli(weir: &Weir, line: &str) -> String {
    weir.run_cli(&line.split(' ').collect::<Vec<_>>()).unwrap()
}

fn open_connection(weir: &Weir, client_id: &str) -> RawClient {
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(client_id);
    client.call_api(&ApiVersionsRequest::default(), 0);
    client
}

fn try_connect(weir: &Weir, client_id: &str) -> std::io::Result<RawClient> {
    Ok(RawClient::try_connect(weir.broker_address(1))?.with_client_id(client_id))
}

#[track_caller]
fn assert_closes(client: &mut RawClient) {
    client.stream().set_read_timeout(Some(MAX_CLOSE_TIME)).unwrap();
    let result = client.stream().read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(result, Ok(0) | Err(ErrorKind::ConnectionReset)), "expected a close, got {result:?}");
}

fn receive_produce_message(client: &mut RawClient) -> (i16, String) {
    let partition = client.receive_response::<ProduceRequest>().body.responses.remove(0).partition_responses.remove(0);
    (partition.error_code, partition.error_message.unwrap_or_default().to_string())
}

#[test]
fn block_closes_connections_and_reports_rule() {
    let cluster = Cluster::shared();
    let (topic, weir) = (cluster.create_topic(&[1]), Weir::start(cluster, PRODUCER_QUOTA));
    let [mut idle, mut parked, mut held, mut other] =
        ["job", "job", "job", "other"].map(|id| open_connection(&weir, id));
    let empty_topic = cluster.create_topic(&[1]);
    parked.send_request(&raw::build_fetch_request(&empty_topic, 0, 0).with_min_bytes(1).with_max_wait_ms(60_000), 12);
    held.send_request(&build_produce(&topic, "job", 0..100, 1000), 12);
    held.send_request(&build_produce(&topic, "job", 100..200, 1000), 12);
    assert_eq!(receive_produce_error(&mut held), 0);

    run_cli(&weir, "quota set --client-id job blocked=true");
    let (code, message) = receive_produce_message(&mut held);
    assert!(code == REQUEST_TIMED_OUT && message.contains("blocked = true"), "{code} {message}");
    [&mut idle, &mut parked, &mut held].into_iter().for_each(assert_closes);
    assert_eq!(other.produce_and_get_error_code(&build_produce(&topic, "other", 0..1, 10)), 0);

    assert!(is_rejected(try_connect(&weir, "job")));
    assert!(try_connect(&weir, "job").unwrap().try_call(&CreateTopicsRequest::default(), 7).is_err());
    let mut without_handshake = try_connect(&weir, "job").unwrap();
    without_handshake.send_request(&build_produce(&topic, "job", 200..300, 1000), 12);
    assert_eq!(receive_produce_message(&mut without_handshake), (code, message));
    other.set_client_id(Some(b"job"));
    assert!(other.try_call(&CreateTopicsRequest::default(), 7).is_err());
    assert_eq!(cluster.open_log(&topic).read_sequences("job"), Vec::from_iter(0..100));

    wait_until("seven closes", || count_closes(&weir, "blocked") == 7.0);
    assert!(weir.read_log().contains("is blocked by weir's rule blocked = true"));
    assert!(run_cli(&weir, "explain --client-id job").contains("connections are closed and refused"));
    wait_until("top to show the rule", || {
        is_rejected(try_connect(&weir, "job"))
            && run_cli(&weir, "top").lines().any(|line| line.contains("job") && line.contains("blocked = true"))
    });
    run_cli(&weir, "quota remove --client-id job blocked");
    open_connection(&weir, "job");
}

#[test]
fn block_delivers_unacknowledged_backlog_and_then_fails_writes() {
    let cluster = Cluster::shared();
    let (topic, weir) = (cluster.create_topic(&[1]), Weir::start(cluster, PRODUCER_QUOTA));
    let (mut client, written_count) = (open_connection(&weir, "job"), AtomicU64::new(0));
    let backlog_count = thread::scope(|scope| {
        // The client never reads, so it does not see the half-close.
        let writer = scope.spawn(|| {
            (0..20_000).any(|sequence| {
                let request = build_produce(&topic, "job", sequence..sequence + 1, 20_000).with_acks(0);
                client.try_send(&request, 12).map(|_| written_count.fetch_add(1, Relaxed)).is_err()
            })
        });
        wait_until("the socket to fill", || {
            let count = written_count.load(Relaxed);
            sleep(Duration::from_millis(500));
            count > 2 && written_count.load(Relaxed) == count
        });
        let backlog_count = written_count.load(Relaxed);
        run_cli(&weir, "quota set --client-id job blocked=true");
        assert!(writer.join().unwrap(), "no write failed");
        backlog_count
    });
    let expected = Vec::from_iter(0..backlog_count);
    wait_until("the backlog to be in the log", || {
        cluster.open_log(&topic).read_sequences("job").starts_with(&expected)
    });
}

#[test]
fn blocked_address_is_closed_and_refused_until_expiry() {
    let weir = Weir::start(Cluster::shared(), "");
    let connect = |host| connect_from_host(host, weir.broker_address(1));
    let mut client = connect(2);
    client.call_api(&ApiVersionsRequest::default(), 0);
    run_cli(&weir, "quota set --ip 127.0.0.2 blocked=true");
    assert_closes(&mut client);
    assert!(is_rejected(Ok(connect(2))) && !is_rejected(Ok(connect(3))));
    run_cli(&weir, "quota remove --ip 127.0.0.2");
    run_cli(&weir, "quota set --ip 127.0.0.2 blocked=true --for 1s");
    wait_until("the block to expire", || !is_rejected(Ok(connect(2))));
}

#[test]
fn blocked_client_id_causes_no_login() {
    let msk = Msk::shared();
    let rules = "[[quota]]\nclient_id = 'job'\nblocked = true\n[[quota]]\nuser = 'bob'\nblocked = true";
    let weir = msk.plaintext_proxy_builder(Listener::SaslPlaintext, rules).start();
    let try_log_in = |user: &str, client_id| {
        let client = RawClient::connect(weir.bootstrap()).with_client_id(client_id);
        try_login(client, user).is_ok()
    };
    let count_logins = || weir.scrape_metrics().sum_samples("weir_logins_total", &[]);
    assert_eq!((try_log_in("alice", "job"), count_logins()), (false, 0.0));
    assert_eq!((try_log_in("bob", "app"), try_log_in("alice", "app"), count_logins()), (false, true, 2.0));
}

fn try_login(mut client: RawClient, user: &str) -> std::io::Result<RawClient> {
    client.try_call(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1)?;
    let token = raw::build_plain_message("", user, &Msk::get_password(user));
    let response = client.try_call(&SaslAuthenticateRequest::default().with_auth_bytes(token.into()), 2)?;
    assert_eq!(response.body.error_code, 0, "most clients treat a login error as fatal");
    Ok(client)
}

/// Returns the time from the response to `weir quota set` on one proxy until the last connection has closed.
fn measure_fleet_close_time(proxies: &[Weir; 3], client_id: &str) -> Duration {
    let topic = Cluster::shared().create_topic(&[1]);
    let long_poll = raw::build_fetch_request(&topic, 0, 0).with_min_bytes(1).with_max_wait_ms(60_000);
    let mut clients = proxies.each_ref().map(|weir| [(); 2].map(|()| open_connection(weir, client_id)));
    clients.iter_mut().for_each(|[_, parked]| _ = parked.send_request(&long_poll, 12));
    run_cli(&proxies[0], &format!("quota set --client-id {client_id} blocked=true"));
    let start = Instant::now();
    clients.iter_mut().flatten().for_each(assert_closes);
    start.elapsed()
}

fn start_fleet(store: &Valkey) -> [Weir; 3] {
    let proxies = [(); 3].map(|()| Weir::start(Cluster::shared(), &store.to_fleet_config()));
    wait_until("the proxies to reach the store", || proxies.iter().all(is_store_up));
    proxies
}

#[test]
fn block_applies_across_fleet() {
    let store = Valkey::start("");
    let proxies = start_fleet(&store);
    measure_fleet_close_time(&proxies, "job");
    assert!(is_rejected(try_connect(&proxies[2], "job")));
}

#[test]
#[ignore = "needs an idle machine"]
fn fleet_closes_connections_within_one_second() {
    let store = Valkey::start("");
    let proxies = start_fleet(&store);
    let times: Vec<_> = (0..10).map(|index| measure_fleet_close_time(&proxies, &format!("job-{index}"))).collect();
    eprintln!("times to close: {times:?}");
    assert!(times.iter().all(|time| *time < Duration::from_secs(1)));
}

/// Runs `connect` in a loop on `thread_count` threads. Returns the rate of its successes, after the first burst.
fn measure_connection_rate(thread_count: usize, duration: Duration, connect: impl Fn() -> bool + Sync) -> f64 {
    let (start, count) = (Instant::now() + Duration::from_secs(1), AtomicU64::new(0));
    let run_loop = || {
        while Instant::now() < start + duration {
            let is_counted = connect() && (start..start + duration).contains(&Instant::now());
            count.fetch_add(is_counted.into(), Relaxed);
        }
    };
    thread::scope(|scope| (0..thread_count).for_each(|_| _ = scope.spawn(run_loop)));
    count.into_inner() as f64 / duration.as_secs_f64()
}

/// Returns the ratios to the limit of loops that start with ApiVersions, Metadata, Produce and a login.
fn measure_loop_ratios(thread_count: usize, duration: Duration) -> [f64; 4] {
    const LIMIT: f64 = 5.0;
    let (cluster, msk) = (Cluster::shared(), Msk::shared());
    let format_rule = |key| format!("[[quota]]\n{key} = '<default>'\nconnection_creation_rate = {LIMIT}");
    let (topic, weir) = (cluster.create_topic(&[1]), Weir::start(cluster, &format_rule("client_id")));
    let sasl_weir = msk.plaintext_proxy_builder(Listener::SaslPlaintext, &format_rule("user")).start();
    let connect = |client_id| try_connect(&weir, client_id).unwrap();
    let loops: [&(dyn Fn() -> bool + Sync); 4] = [
        &|| connect("versions").try_call(&ApiVersionsRequest::default(), 0).is_ok(),
        &|| connect("metadata").try_call(&raw::build_metadata_request(&topic), 12).is_ok(),
        &|| connect("produce").try_call(&build_produce(&topic, "loop", 0..1, 10), 12).is_ok(),
        &|| try_login(RawClient::connect(sasl_weir.bootstrap()), "alice").is_ok(),
    ];
    let ratios = thread::scope(|scope| {
        let threads =
            loops.map(|connect| scope.spawn(move || measure_connection_rate(thread_count, duration, connect)));
        threads.map(|thread| thread.join().unwrap() / LIMIT)
    });
    eprintln!("{thread_count} threads: {ratios:.3?} of the limit");
    ratios
}

#[test]
fn connection_rate_paces_reconnect_loops() {
    // One window of burst is 0.25 of this run. An unlimited loop makes hundreds of connections a second.
    let ratios = measure_loop_ratios(4, Duration::from_secs(4));
    assert!(ratios.iter().all(|ratio| (0.3..1.6).contains(ratio)), "{ratios:?}");
}

#[test]
#[ignore = "takes a minute"]
fn connection_rate_holds_within_ten_percent() {
    for thread_count in [1, 100] {
        let ratios = measure_loop_ratios(thread_count, Duration::from_secs(20));
        assert!(ratios.iter().all(|ratio| (0.9..1.1).contains(ratio)), "{ratios:?}");
    }
}
