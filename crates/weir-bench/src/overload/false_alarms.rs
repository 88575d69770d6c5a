//! Compares enforce mode with no overload control while brokers are slow for reasons other than load.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::{Client, Latencies, LoadConnection, MultiplexedLoad, Pacing, QuietClient, Topic, raw};

use super::delay_relay::DelayRelay;
use super::proxies::{GREEDY_CLIENT_ID, Proxies};
use super::testbed::{RateMeter, Testbed};
use super::workload::{GreedyLoad, build_long_poll};
use super::{SETTLING_TIME, format_target};
use crate::table::{self, format_number};

/// Half of the network delay, so that the delay makes the paced connections latency-bound.
const PACING_INTERVAL: Duration = Duration::from_millis(25);
const NETWORK_DELAY: Duration = Duration::from_millis(50);
const MIN_THROUGHPUT_RATIO: f64 = 0.97;
const SLOW_BROKER_ID: i32 = 3;
/// The number of long polls, or of greedy connections to the slow broker.
const EXTRA_CONNECTION_COUNT: usize = 300;

/// What happens during the measured period.
#[derive(Clone, Copy, PartialEq)]
pub enum Disturbance {
    None,
    Pause,
    LongPolls,
    NetworkDelay,
    SlowFollower,
    SlowBroker,
    RollingRestart,
}

struct Cell {
    writes_per_second: f64,
    latencies: Latencies,
    /// The polled values of `weir_overload_state`.
    states: Vec<(Instant, bool)>,
}

pub fn run_case(testbed: &mut Testbed, disturbance: Disturbance) -> Result<()> {
    let before = disturbance.measure_cell(testbed, "off")?;
    let enforced = disturbance.measure_cell(testbed, "enforce")?;
    let after = disturbance.measure_cell(testbed, "off")?;

    println!("\n**{}**", disturbance.get_description());
    table::print_header([
        "Protection",
        "Quiet median, ms",
        "Quiet p99, ms",
        "Writes/s",
        "Throughput ratio",
        "Reported as overloaded",
    ]);
    let baseline = before.writes_per_second.midpoint(after.writes_per_second);
    for (name, cell) in [("none, before", before), ("none, after", after), ("enforce", enforced)] {
        let ratio = cell.writes_per_second / baseline;
        let mut results = [format!("{ratio:.3}"), String::new()];
        if name == "enforce" {
            let target = format!("≥ {MIN_THROUGHPUT_RATIO}");
            let overloaded_count = cell.states.iter().filter(|(_, is_overloaded)| *is_overloaded).count();
            results = [
                format_target(format!("{ratio:.3}"), &target, ratio >= MIN_THROUGHPUT_RATIO),
                format!("in {overloaded_count} of {} polls", cell.states.len()),
            ];
        }
        let values = [cell.latencies.median_ms(), cell.latencies.p99_ms(), cell.writes_per_second];
        table::print_row(name, values.map(format_number).into_iter().chain(results));
    }
    Ok(())
}

impl Disturbance {
    fn get_description(self) -> &'static str {
        match self {
            Self::None => "Half load",
            Self::Pause => "Half load, with the broker stopped for 500 ms",
            Self::LongPolls => "Half load, beside 300 idle long polls",
            Self::NetworkDelay => "Half load, after a userspace relay adds 50 ms between weir and the broker",
            Self::SlowFollower => "Half load with acks=all, with one follower stopped for 80 ms of every 100 ms",
            Self::SlowBroker => {
                "Half load on broker 1, while the same client.id saturates broker 3, which is stopped for 80 ms of every 100 ms"
            }
            Self::RollingRestart => "20 Java producers with acks=all, while brokers 2 and 3 restart in turn",
        }
    }

    fn measure_cell(self, testbed: &mut Testbed, mode: &str) -> Result<Cell> {
        let (mut upstream, mut relay) = (testbed.cluster.bootstrap(), None);
        if self == Self::NetworkDelay {
            let (relay_address, broker_address) = testbed.cluster.relay_addresses();
            (upstream, relay) = (relay_address, Some(DelayRelay::start(relay_address, broker_address)?));
        }
        let proxies = Proxies::start(testbed, upstream, 1, mode, "");
        let acks = if self == Self::SlowFollower { -1 } else { 1 };
        let mut quiet_client = QuietClient::start(|| proxies.connect_client(0, 1, "quiet"), &testbed.quiet_topic, acks);
        let extra_connections = self.open_extra_connections(testbed, &proxies);
        let mut load = self.start_load(testbed, &proxies, acks);

        let labels: &[_] = if self == Self::SlowBroker { &[("broker", "1")] } else { &[] };
        let ((writes_per_second, period), states) = proxies.record_states(labels, || {
            thread::sleep(SETTLING_TIME);
            let _extra_load = MultiplexedLoad::start(extra_connections, Pacing::Unlimited);
            let (mut meter, start) = (RateMeter::start(|| load.count_completed()), Instant::now());
            relay.iter().for_each(|relay| relay.set_round_trip_delay(NETWORK_DELAY));
            self.inject_fault(testbed);
            thread::sleep(testbed.cell_duration.saturating_sub(start.elapsed()));
            (meter.read_rate(), start..Instant::now())
        });
        quiet_client.stop_requests();
        drop(load);
        Ok(Cell { writes_per_second, latencies: quiet_client.get_latencies(period), states })
    }

    /// Starts the load whose throughput is compared.
    fn start_load(self, testbed: &Testbed, proxies: &Proxies, acks: i16) -> GreedyLoad {
        if self == Self::RollingRestart {
            // Unlike the raw load, a real client follows leader changes.
            let job =
                Client::Java.build_produce_job(proxies.members[0].bootstrap(), &testbed.greedy_topic, GREEDY_CLIENT_ID);
            let mut producers = job.producer_count(20).without_batching().rate(500).spawn_client();
            producers.wait_for_records(500);
            return GreedyLoad::RealClient(producers);
        }
        let topic = if self == Self::SlowBroker { &testbed.cluster.create_topic(&[1]) } else { &testbed.greedy_topic };
        let connection_count = (testbed.capacity / 2.0 * PACING_INTERVAL.as_secs_f64()) as usize;
        let connections = open_producers(proxies, 1, topic, acks, connection_count);
        GreedyLoad::Acknowledged(MultiplexedLoad::start(connections, Pacing::Interval(PACING_INTERVAL)))
    }

    fn open_extra_connections(self, testbed: &Testbed, proxies: &Proxies) -> Vec<LoadConnection> {
        match self {
            Self::LongPolls => {
                let request = build_long_poll(&testbed.cluster.create_topic(&[1]));
                let connect = |_| LoadConnection::for_fetch(proxies.connect_client(0, 1, "idle"), &request);
                (0..EXTRA_CONNECTION_COUNT).map(connect).collect()
            }
            Self::SlowBroker => {
                let topic = testbed.cluster.create_topic(&[SLOW_BROKER_ID]);
                open_producers(proxies, SLOW_BROKER_ID, &topic, 1, EXTRA_CONNECTION_COUNT)
            }
            _ => Vec::new(),
        }
    }

    fn inject_fault(self, testbed: &mut Testbed) {
        let (cluster, start) = (&mut testbed.cluster, Instant::now());
        match self {
            Self::Pause => cluster.pause_broker(1, Duration::from_millis(500)),
            Self::SlowFollower | Self::SlowBroker => {
                while start.elapsed() < testbed.cell_duration {
                    cluster.pause_broker(SLOW_BROKER_ID, Duration::from_millis(80));
                    thread::sleep(Duration::from_millis(20));
                }
            }
            // Broker 1 is the only controller, so it keeps running.
            Self::RollingRestart => {
                for (partition, replicas) in [(1, [2, 3, 1]), (2, [3, 1, 2])] {
                    cluster.restart_broker(replicas[0]);
                    // A reassignment moves the leadership back only if it removes the current leader.
                    for replica_count in [1, replicas.len()] {
                        cluster.reassign_partition(&testbed.greedy_topic, partition, &replicas[..replica_count]);
                    }
                }
            }
            Self::None | Self::LongPolls | Self::NetworkDelay => {}
        }
    }
}

/// Opens `count` connections that write 2 kB to partition 0 of `topic`.
fn open_producers(proxies: &Proxies, broker_id: i32, topic: &Topic, acks: i16, count: usize) -> Vec<LoadConnection> {
    let request = raw::build_produce_request(topic, 0, raw::build_batch("paced", 0..1, 2000)).with_acks(acks);
    (0..count)
        .map(|_| LoadConnection::for_produce(proxies.connect_client(0, broker_id, GREEDY_CLIENT_ID), &request))
        .collect()
}
