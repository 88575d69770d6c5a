//! `cargo xtask demo overload`: a quiet client's latency beside a client that saturates the broker.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weir_tests::{
    LoadConnection, LogStorage, MultiplexedLoad, Pacing, PinnedCluster, QuietClient, RawClient, Topic, Weir,
    get_weir_binary, raw, toolchain,
};

const GREEDY_CONNECTION_COUNT: usize = 300;
/// Excluded from each phase's summary.
const SETTLING_SECONDS: u32 = 2;
const SECOND: Duration = Duration::from_secs(1);
const BAR_WIDTH: f64 = 40.0;
const MILLISECONDS_PER_BAR_CHARACTER: f64 = 5.0;

struct Demo {
    cluster: PinnedCluster,
    quiet_topic: Topic,
    greedy_topic: Topic,
}

pub fn run_demo() -> Result<()> {
    toolchain::check_java()?;
    println!("Building weir and starting Apache Kafka, with one I/O thread on one core...");
    // The build must finish first, because starting the cluster pins this thread to one core.
    get_weir_binary();
    let cluster = PinnedCluster::start(&[1], LogStorage::Disk);
    let demo = Demo { quiet_topic: cluster.create_topic(&[1]), greedy_topic: cluster.create_gzip_topic(), cluster };
    println!(
        "\"quiet\" sends 100 writes of 1 kB per second. \"greedy\" writes as fast as it can on \
         {GREEDY_CONNECTION_COUNT} connections,\nto a topic that the broker compresses. weir has no quotas."
    );

    demo.run_phase("The quiet client alone", "shadow", 0, 5);
    let shadow_ms = demo.run_phase("Beside the greedy client", "shadow", GREEDY_CONNECTION_COUNT, 8);
    let enforce_ms = demo.run_phase("Beside the greedy client", "enforce", GREEDY_CONNECTION_COUNT, 10);
    ensure!(enforce_ms < shadow_ms, "enforce mode did not lower the quiet client's median latency");
    println!("\nEnforce mode made the quiet client's median latency {:.0} times lower.", shadow_ms / enforce_ms);
    Ok(())
}

impl Demo {
    /// Prints one line per second through a new proxy. Returns the quiet client's median latency in milliseconds.
    fn run_phase(&self, title: &str, mode: &str, connection_count: usize, seconds: u32) -> f64 {
        println!("\n{title}, with overload.mode = \"{mode}\":\n\nsecond  greedy writes  quiet median, ms");
        let weir = Weir::start(&self.cluster, &format!("overload.mode = '{mode}'"));
        let connect = |client_id| RawClient::connect_and_negotiate(weir.broker_address(1), client_id);
        let mut quiet = QuietClient::start(|| connect("quiet"), &self.quiet_topic, 1);
        let request = raw::build_produce_request(&self.greedy_topic, 0, raw::build_random_batch(8000)).with_acks(1);
        let connections = (0..connection_count).map(|_| LoadConnection::for_produce(connect("greedy"), &request));
        let greedy = MultiplexedLoad::start(connections.collect(), Pacing::Unlimited);

        let (start, mut previous_count) = (Instant::now(), 0);
        for second in 1..=seconds {
            thread::sleep((start + SECOND * second).saturating_duration_since(Instant::now()));
            let median_ms = quiet.get_latencies(start + SECOND * (second - 1)..Instant::now()).median_ms();
            let bar = "#".repeat((median_ms / MILLISECONDS_PER_BAR_CHARACTER).ceil().min(BAR_WIDTH) as usize);
            let count = greedy.response_count();
            println!("{second:>6}  {:>13}  {median_ms:>16.1} {bar}", count - previous_count);
            previous_count = count;
        }
        quiet.stop_requests();
        let latencies = quiet.get_latencies(start + SECOND * SETTLING_SECONDS..Instant::now());
        let (median_ms, p99_ms) = (latencies.median_ms(), latencies.p99_ms());
        println!("\nAfter the first {SETTLING_SECONDS} s: median {median_ms:.1} ms, p99 {p99_ms:.1} ms");
        median_ms
    }
}
