//! End-to-end tests of the `weir` binary against real brokers and real clients.

mod access;
mod bad_input;
mod budgets;
mod budgets_topics;
mod clients_matrix;
mod compat_clients;
mod compat_newer;
mod compat_tools;
mod config;
mod connection_churn;
mod connection_setup;
mod console;
mod deploy;
mod disk_guard;
mod docs;
mod doctor;
mod faults;
mod findings;
mod fleet;
mod fleet_membership;
mod fleet_status;
mod fleet_stores;
mod fleet_upgrade;
mod guards_block;
mod harness;
mod harness_msk;
mod identity_chain;
mod identity_logins;
mod identity_sessions;
mod identity_tls;
mod live_commands;
mod live_effects;
mod live_kafka;
mod live_reload;
mod live_store;
mod logging;
mod monitoring;
mod msk_example;
mod msk_signing;
mod operations;
mod overload;
mod protocol_limits;
mod quotas_in_git;
mod resources_connections;
mod resources_memory;
mod restart;
mod routing_addresses;
mod routing_balancers;
mod routing_changes;
mod routing_sni;
mod routing_transparent;
mod status_measurements;
mod streaming;
mod throttling_backlog;
mod throttling_consumers;
mod throttling_fairness;
mod throttling_low_rates;
mod throttling_producers;
mod throttling_rates;
mod throttling_requests;
mod throttling_rules;
mod throttling_unacknowledged;
mod tls_compatibility;
mod tls_errors;
mod usage_reports;
mod windows;

use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{ApiVersionsRequest, ProduceRequest};
use weir_tests::{
    Certificate, Cluster, ConsumeJob, LoadGenerator, ProduceJob, RawClient, Topic, Weir, generate_unique_name, raw,
    wait_until_equal,
};

const NOT_LEADER_OR_FOLLOWER: i16 = 6;
const REQUEST_TIMED_OUT: i16 = 7;
const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const CLUSTER_AUTHORIZATION_FAILED: i16 = 31;
const SASL_AUTHENTICATION_FAILED: i16 = 58;

/// weir's default `window`.
const WINDOW_SECONDS: f64 = 1.0;
const OVERDRAFT_BYTES: u64 = 80 << 10;
/// The lowest accepted ratio of a saturating client's rate to its limit. A stall at the end of a 4 s measurement leaves
/// up to one window unused, for 0.75. A limiter that charges twice, or divides a limit wrongly, gives 0.5 or less.
const MIN_RATE_RATIO: f64 = 0.6;

/// Formats a `[[quota]]` rule that sets both byte rates of `client_id` to `rate`.
fn format_client_quota(client_id: &str, rate: u64) -> String {
    format!("[[quota]]\nclient_id = '{client_id}'\nproducer_byte_rate = {rate}\nconsumer_byte_rate = {rate}\n")
}

fn format_user_quota(user: &str, rate: u64) -> String {
    format_client_quota(user, rate).replacen("client_id", "user", 1)
}

/// Starts a proxy with a TLS listener in front of the shared plaintext cluster.
fn start_tls_proxy(server: &Certificate, config: &str) -> Weir {
    Weir::start(Cluster::shared(), &(server.to_listener_config() + config))
}

/// Returns the users that have been charged for Produce requests with `client_id`.
fn get_charged_users(weir: &Weir, client_id: &str) -> Vec<String> {
    weir.scrape_metrics().label_values(
        "weir_bytes_total",
        "user",
        &[("client_id", client_id), ("direction", "produce")],
    )
}

/// Produces one record, and returns the user that was charged for it.
#[track_caller]
fn produce_and_get_user(weir: &Weir, client: &mut RawClient, topic: &Topic) -> String {
    let client_id = generate_unique_name("probe");
    client.set_client_id(Some(client_id.as_bytes()));
    assert_eq!(client.produce_and_get_error_code(&build_produce(topic, "p", 0..1, 10)), 0);
    get_charged_users(weir, &client_id).concat()
}

fn create_connector(
    weir: &Weir,
    broker: i32,
    client_id: &'static str,
) -> impl Fn() -> std::io::Result<RawClient> + use<> {
    let address = weir.broker_address(broker);
    move || Ok(RawClient::try_connect(address)?.with_client_id(client_id))
}

/// Returns the latency of one Produce request of `kilobytes` to broker 1, on a new connection.
fn measure_produce_latency(weir: &Weir, client_id: &str, topic: &Topic, kilobytes: u64) -> Duration {
    let (mut client, start) = (RawClient::connect(weir.broker_address(1)).with_client_id(client_id), Instant::now());
    assert_eq!(client.produce_and_get_error_code(&build_produce(topic, "w", 0..kilobytes, 1000)), 0);
    start.elapsed()
}

/// Produces 300 kB round-robin to the empty `topic`, and asserts that it was throttled and is consumed intact.
#[track_caller]
fn assert_throttled_round_trip(topic: &Topic, produce: ProduceJob, consume: ConsumeJob) {
    let produced = produce.partitions(0..topic.partitions).max_records(300).run_client();
    assert!(produced.acked.len() == 300 && produced.throttle_max_ms > 0.0, "{produced:?}");
    let consumed = consume.max_records(300).run_client();
    assert!(consumed.sequences.values().eq([&produced.acked]) && consumed.duplicates == 0, "{consumed:?}");
}

/// Connects from 127.0.0.`host`.
fn connect_from_host(host: u8, address: SocketAddr) -> RawClient {
    RawClient::try_connect_from(Some([127, 0, 0, host].into()), address).expect("failed to connect")
}

/// Returns the number of connections that have been closed for `reason`.
fn count_closes(weir: &Weir, reason: &str) -> f64 {
    weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", reason)])
}

/// Returns whether the proxy closes the connection without responding to ApiVersions.
fn is_rejected(client: std::io::Result<RawClient>) -> bool {
    let response = client.and_then(|mut client| client.try_call(&ApiVersionsRequest::default(), 0));
    response.is_err_and(|error| matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe))
}

/// Builds a Produce request for partition 0 of `topic`, with one record of `record_bytes` for each of `sequences`.
fn build_produce(topic: &Topic, tag: &str, sequences: Range<u64>, record_bytes: usize) -> ProduceRequest {
    raw::build_produce_request(topic, 0, raw::build_batch(tag, sequences, record_bytes))
}

/// Reads a Produce response, and returns the error code of its first partition.
#[track_caller]
fn receive_produce_error(client: &mut RawClient) -> i16 {
    client.receive_response::<ProduceRequest>().body.responses[0].partition_responses[0].error_code
}

/// Produces 25 kB batches, so that a busy machine needs few requests per second to reach a limit.
fn start_producer(weir: &Weir, broker: i32, client_id: &'static str, topic: &Topic, partition: i32) -> LoadGenerator {
    let request = raw::build_produce_request(topic, partition, raw::build_batch("load", 0..25, 1000));
    LoadGenerator::start_producer(create_connector(weir, broker, client_id), request, 12)
}

/// Returns whether both of the proxy's connections to the fleet store are up.
fn is_store_up(weir: &Weir) -> bool {
    weir.scrape_metrics().sum_samples("weir_fleet_store_up", &[]) == 2.0
}

#[track_caller]
fn wait_for_no_connections(weir: &Weir) {
    wait_until_equal("all connections to close", 0.0, || weir.scrape_metrics().sum_samples("weir_connections", &[]));
}

/// Asserts that `rate`, averaged over `seconds`, is between `MIN_RATE_RATIO` × `limit` and the rate bound of
/// docs/reference/guarantees.md. Prints the ratio, which docs/reference/benchmarks.md reports.
#[track_caller]
fn assert_rate_limited(rate: f64, limit: u64, seconds: f64) {
    let ratio = rate / limit as f64;
    let max_ratio = 1.0 + (WINDOW_SECONDS + OVERDRAFT_BYTES as f64 / limit as f64) / seconds;
    eprintln!("{}: {ratio:.3} of {limit}", std::panic::Location::caller());
    assert!(
        (MIN_RATE_RATIO..=max_ratio).contains(&ratio),
        "{rate:.0} B/s is {ratio:.3} of the limit {limit}; expected {MIN_RATE_RATIO} to {max_ratio:.3}"
    );
}
