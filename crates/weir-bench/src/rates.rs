//! Compares the rates of saturating clients under weir's quotas and under the broker's quotas.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use weir_tests::greedy::{BypassStrategy, LoadResult, LoadTarget, create_filled_topic};
use weir_tests::{Client, Cluster, Weir, generate_unique_name, raw, toolchain};

const QUOTA: u64 = 1 << 20;
const BYPASS_QUOTA: u64 = 100 << 10;
/// Short, because a strategy that bypasses the quota would otherwise fill the disk.
const BYPASS_DURATION: Duration = Duration::from_secs(10);
const BROKER_ID: i32 = 1;

pub fn run_benchmark(seconds: u64) -> Result<()> {
    toolchain::check_java()?;
    toolchain::check_python()?;
    let cluster = &Cluster::start(&[BROKER_ID]);

    println!("| Case | Limited by | First second | Mean | On the wire | Variation | Lowest second | Least partition |");
    println!("|---|---|---|---|---|---|---|---|");
    let log_bytes = QUOTA * (seconds + 15);
    let backlogs = [("16 kB", &[16][..]), ("100 kB", &[100]), ("1-100 kB", &[3, 100, 16, 1, 60, 35, 8])]
        .map(|(batches, counts)| (batches, create_filled_topic(cluster, &[BROKER_ID; 5], log_bytes / 2, counts)));
    for client in Client::ALL {
        for batch_kb in [16, 100] {
            let produce = |target: LoadTarget| {
                target.run_producer(client, &cluster.create_topic(&[BROKER_ID]), batch_kb * 1000, seconds)
            };
            print_rows(
                &format!("{client:?} producer, {batch_kb} kB batches"),
                run_proxied_and_direct(cluster, QUOTA, produce),
            );
        }
        for (batches, topic) in &backlogs {
            let consume = |target: LoadTarget| target.run_consumer(client, topic, 1, seconds);
            print_rows(
                &format!("{client:?} consumer, {batches} batches"),
                run_proxied_and_direct(cluster, QUOTA, consume),
            );
        }
        for (batches, topic) in &backlogs[..2] {
            let consume = |target: LoadTarget| target.run_consumer(client, topic, 50, seconds);
            print_rows(
                &format!("50 {client:?} consumers, {batches} batches"),
                run_proxied_and_direct(cluster, QUOTA, consume),
            );
        }
    }

    println!("\n| Bypass strategy | Producing, weir | Producing, broker | Fetching, weir | Fetching, broker |");
    println!("|---|---|---|---|---|");
    let allowed = (BYPASS_QUOTA * BYPASS_DURATION.as_secs()) as f64;
    for strategy in BypassStrategy::ALL {
        let produced = run_proxied_and_direct(cluster, BYPASS_QUOTA, |target| {
            let topic = cluster.create_topic(&[BROKER_ID]);
            target.send_repeatedly(
                strategy,
                BROKER_ID,
                &raw::build_produce_request(&topic, 0, raw::build_batch("t", 0..100, 1000)),
                BYPASS_DURATION,
            );
            cluster.get_log_bytes(&topic)
        });
        let fetch = raw::build_fetch_request(&backlogs[0].1, 0, 0);
        let fetched = run_proxied_and_direct(cluster, BYPASS_QUOTA, |target| {
            target.send_repeatedly(strategy, BROKER_ID, &fetch, BYPASS_DURATION)
        });
        let cells: Vec<_> =
            [produced, fetched].concat().iter().map(|bytes| format!("{:.2}", *bytes as f64 / allowed)).collect();
        println!("| {strategy:?} | {} |", cells.join(" | "));
    }
    Ok(())
}

/// Runs `case` concurrently through weir and directly against the broker, each with its own new quota.
fn run_proxied_and_direct<T: Send>(cluster: &Cluster, quota: u64, case: impl Fn(LoadTarget) -> T + Sync) -> [T; 2] {
    let rates = [format!("producer_byte_rate={quota}"), format!("consumer_byte_rate={quota}")];
    let weir = Weir::start(cluster, &format!("[[quota]]\nclient_id = 'proxied'\n{}", rates.join("\n")));
    let direct = generate_unique_name("direct");
    let alter = format!("--alter --entity-type clients --entity-name {direct} --add-config {}", rates.join(","));
    Cluster::run_tool("ConfigCommand", cluster.bootstrap(), &alter);

    let targets =
        [(Some(&weir), "proxied"), (None, &direct)].map(|(weir, client_id)| LoadTarget { cluster, weir, client_id });
    let case = &case;
    thread::scope(|scope| {
        targets
            .map(|target| scope.spawn(move || case(target)))
            .map(|run| run.join().expect("the benchmark thread panicked"))
    })
}

fn print_rows<R>(case: &str, outcomes: [LoadResult<R>; 2]) {
    for ((case, limiter), outcome) in [(case, "weir"), ("", "broker")].into_iter().zip(outcomes) {
        let delivered = outcome.delivered.compare_to_quota(QUOTA);
        let wire =
            if limiter == "weir" { format!("{:.3}", outcome.wire.compare_to_quota(QUOTA).mean) } else { String::new() };
        let partition_bytes = &outcome.by_partition;
        let min_share = partition_bytes.iter().min().map_or(0, |min_bytes| min_bytes * partition_bytes.len() as u64)
            as f64
            / partition_bytes.iter().sum::<u64>() as f64;
        println!(
            "| {case} | {limiter} | {:.2} | {:.3} | {wire} | {:.3} | {:.2} | {min_share:.2} |",
            delivered.first_second, delivered.mean, delivered.coefficient_of_variation, delivered.min_second
        );
    }
}
