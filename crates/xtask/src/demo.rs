//! `cargo xtask demo`: two unmodified Java producers with the same quota, one of them far over it.
//!
//! The harness kills its child processes and removes its files when this process exits, so Ctrl-C needs no handler.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use weir_tests::{Client, Cluster, ProducerReport, Weir, get_weir_binary, now_ms, toolchain};

pub fn run_demo() -> Result<()> {
    toolchain::check_java()?;
    println!("Building weir and starting Apache Kafka...");
    let cluster = build_weir_during(|| Cluster::start(&[1]));
    let config = format!("[[quota]]\nclient_id = \"<default>\"\nproducer_byte_rate = \"{QUOTA_KIB}KiB/s\"\n");
    let weir = Weir::start(&cluster, &config);
    println!("Kafka is at {}, and weir at {} with this rule:\n\n{config}", cluster.bootstrap(), weir.bootstrap());
    println!("\"noisy\" writes as fast as it can, and \"quiet\" writes {QUIET_KIB} KiB/s.");

    let topics = [cluster.create_topic(&[1]), cluster.create_topic(&[1])];
    let [noisy, quiet] = [("noisy", &topics[0]), ("quiet", &topics[1])]
        .map(|(name, topic)| Client::Java.build_produce_job(weir.bootstrap(), topic, name).record_size(1024));
    let mut clients = [noisy.spawn_client(), quiet.rate(QUIET_KIB).spawn_client()];
    for client in &mut clients {
        client.wait_for_records(1);
    }

    println!("KiB reaching the broker's log each second:\n");
    println!("second  {:>5} {:BAR_WIDTH$}  {:>5}", "noisy", "", "quiet");
    let get_log_bytes = || topics.each_ref().map(|topic| cluster.get_log_bytes(topic));
    let (start_ms, mut before) = (now_ms(), get_log_bytes());
    for second in 1..=DURATION_SECONDS {
        thread::sleep(Duration::from_millis((start_ms + second * 1000).saturating_sub(now_ms())));
        let after = get_log_bytes();
        let [noisy, quiet] = [0, 1].map(|index| (after[index] - before[index]) / 1024);
        println!("{second:>6}  {noisy:>5} {:BAR_WIDTH$}  {quiet:>5} {}", render_bar(noisy), render_bar(quiet));
        before = after;
    }

    println!("\nClient metrics:");
    let [noisy, quiet] = clients.map(|mut client| client.stop_client());
    print_report("noisy", &noisy);
    print_report("quiet", &quiet);
    ensure!(noisy.throttle_max_ms > 0.0, "the noisy client was not throttled");
    Ok(())
}

/// Builds weir on another thread while `start_kafka` downloads and starts the broker.
pub fn build_weir_during<T>(start_kafka: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(get_weir_binary);
        start_kafka()
    })
}

fn print_report(name: &str, report: &ProducerReport) {
    println!(
        "  {name}: produce-throttle-time-avg {:.0} ms, {} records acknowledged, {} failed",
        report.throttle_avg_ms,
        report.acked.len(),
        report.failed.len()
    );
}

/// Scales `QUOTA_KIB` to two thirds of `BAR_WIDTH`, which leaves room for the initial burst.
fn render_bar(kib: u64) -> String {
    "#".repeat(((kib * 20 + QUOTA_KIB / 2) / QUOTA_KIB).min(BAR_WIDTH as u64) as usize)
}

const QUOTA_KIB: u64 = 1024;
const QUIET_KIB: u64 = 200;
const DURATION_SECONDS: u64 = 15;
const BAR_WIDTH: usize = 30;
