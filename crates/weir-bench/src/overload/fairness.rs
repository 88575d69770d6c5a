//! Measures the shares of two greedy principals, one with ten times the connections of the other.

use std::thread;

use anyhow::Result;
use kafka_protocol::messages::MetadataRequest;
use weir_tests::{LoadConnection, MultiplexedLoad, Pacing, PinnedCluster, RawClient, raw};

use super::proxies::{GREEDY_CLIENT_ID, Proxies};
use super::testbed::{RateMeter, Testbed};
use super::{Protection, SETTLING_TIME, format_target};
use crate::table::{self, format_number};

const CONNECTION_COUNTS: [usize; 2] = [40, 400];
const MAX_SHARE_RATIO: f64 = 1.15;

pub fn run_case(testbed: &Testbed, protections: &[Protection]) -> Result<()> {
    println!("\n**Two SASL principals with the same client.id, writes of 2 kB**");
    table::print_header(["Protection", "Writes/s, 40 connections", "Writes/s, 400 connections", "Larger / smaller"]);
    let fair_byte_rate = run_cell(testbed, "none", "off", "") / 2.0;
    if protections.contains(&Protection::Enforce) {
        run_cell(testbed, "enforce", "enforce", "");
    }
    if protections.contains(&Protection::Static) {
        let rate = fair_byte_rate * 0.85;
        let quotas = format!("window = '20ms'\n[[quota]]\nuser = '<default>'\nproducer_byte_rate = {rate:.0}");
        run_cell(testbed, "weir's user quotas, 85% in total", "off", &quotas);
    }
    if protections.contains(&Protection::Kafka) {
        let users = PinnedCluster::USERS.map(|user| ("user", user));
        testbed.set_kafka_quota(&users, "producer_byte_rate", Some(fair_byte_rate * 0.7))?;
        run_cell(testbed, "Kafka's user quotas, 70% in total", "off", "");
        testbed.set_kafka_quota(&users, "producer_byte_rate", None)?;
    }
    Ok(())
}

/// Prints one row, and returns the total bytes per second.
fn run_cell(testbed: &Testbed, name: &str, mode: &str, quotas: &str) -> f64 {
    let proxies = Proxies::start(testbed, testbed.cluster.sasl_address(), 1, mode, quotas);
    let log_in = |address, user| {
        let mut client = RawClient::connect_and_negotiate(address, GREEDY_CLIENT_ID);
        assert_eq!(client.login_plain(user, user).error_code, 0, "the login of {user} failed");
        client
    };
    // weir has no login of its own here, so it learns the broker's address from a client's Metadata response.
    let weir = &proxies.members[0];
    log_in(weir.bootstrap(), PinnedCluster::USERS[0]).call_api(&MetadataRequest::default(), 12);
    let request =
        raw::build_produce_request(&testbed.greedy_topic, 0, raw::build_batch("greedy", 0..1, 2000)).with_acks(1);
    let connections = [0, 1].map(|index| {
        let connect =
            |_| LoadConnection::for_produce(log_in(weir.broker_address(1), PinnedCluster::USERS[index]), &request);
        (0..CONNECTION_COUNTS[index]).map(connect).collect()
    });
    let loads = connections.map(|connections| MultiplexedLoad::start(connections, Pacing::Unlimited));
    thread::sleep(SETTLING_TIME);

    let mut bytes = RateMeter::start(|| proxies.sum_greedy_bytes("produce"));
    let meters = loads.each_ref().map(|load| RateMeter::start(|| load.response_count()));
    thread::sleep(testbed.cell_duration);
    let [few, many] = meters.map(|mut meter| meter.read_rate());
    let ratio = few.max(many) / few.min(many);
    let mut cells = [few, many, ratio].map(format_number);
    if mode == "enforce" {
        cells[2] = format_target(format_number(ratio), &format!("≤ {MAX_SHARE_RATIO}"), ratio <= MAX_SHARE_RATIO);
    }
    table::print_row(name, cells);
    bytes.read_rate()
}
