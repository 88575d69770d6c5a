//! Throttles saturating clients to a `request_percentage`, and compares it with the broker's request-time metric.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use weir_tests::greedy::{BypassStrategy, LoadTarget, create_filled_topic};
use weir_tests::{Cluster, Weir, create_temp_dir, raw, toolchain};

const REQUEST_PERCENTAGE: f64 = 5.0;
/// The broker's metric covers the last 11 s.
const RUN_DURATION: Duration = Duration::from_secs(14);

type LoadFn<'a> = &'a (dyn Fn(LoadTarget, Duration) -> u64 + Sync);

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let dir = create_temp_dir();
    let metrics_file = dir.path().join("request-times");
    let cluster = &Cluster::start_with_settings(&[1], &format!("weir.metrics.file={}", metrics_file.display()));
    // The broker measures only clients that have a quota.
    let quota_arguments = "--alter --entity-type clients --entity-default --add-config request_percentage=100000";
    Cluster::run_tool("ConfigCommand", cluster.bootstrap(), quota_arguments);
    let weir =
        Weir::start(cluster, &format!("[[quota]]\nclient_id = '<default>'\nrequest_percentage = {REQUEST_PERCENTAGE}"));

    let (produce_topic, fetch_topic) = (cluster.create_topic(&[1]), create_filled_topic(cluster, &[1], 1 << 20, &[1]));
    let produce = |records| raw::build_produce_request(&produce_topic, 0, raw::build_batch("t", 0..records, 1000));
    let fetch = |bytes| raw::build_fetch_request(&fetch_topic, 0, 0).with_max_bytes(bytes);
    let metadata = |partitions| raw::build_metadata_request(&cluster.create_topic(&vec![1; partitions]));
    let (small_metadata, large_metadata) = (metadata(1), metadata(100));
    let cases: [(&str, LoadFn); 6] = [
        ("Produce, 1 kB", &|target, duration| {
            target.send_repeatedly(BypassStrategy::Pipeline, 1, &produce(1), duration)
        }),
        ("Produce, 100 kB", &|target, duration| {
            target.send_repeatedly(BypassStrategy::Pipeline, 1, &produce(100), duration)
        }),
        ("Fetch, 1 kB", &|target, duration| target.send_repeatedly(BypassStrategy::Pipeline, 1, &fetch(1), duration)),
        ("Fetch, 500 kB", &|target, duration| {
            target.send_repeatedly(BypassStrategy::Pipeline, 1, &fetch(500_000), duration)
        }),
        ("Metadata, 1 partition", &|target, duration| {
            target.send_repeatedly(BypassStrategy::Pipeline, 1, &small_metadata, duration)
        }),
        ("Metadata, 100 partitions", &|target, duration| {
            target.send_repeatedly(BypassStrategy::Pipeline, 1, &large_metadata, duration)
        }),
    ];

    println!("| Requests | The broker's `request-time` | Over weir's {REQUEST_PERCENTAGE}% |\n|---|---|---|");
    for (index, (name, case)) in cases.into_iter().enumerate() {
        // Warm up the broker: a code path is many times slower before JIT compilation.
        case(LoadTarget { cluster, weir: None, client_id: "warm-up" }, Duration::from_secs(3));
        let client_id = &format!("case-{index}");
        let text = thread::scope(|scope| {
            scope.spawn(|| {
                case(LoadTarget { cluster, weir: Some(&weir), client_id }, RUN_DURATION + Duration::from_secs(1))
            });
            thread::sleep(RUN_DURATION);
            fs::read_to_string(&metrics_file)
        })?;
        let line = text.lines().find_map(|line| line.strip_prefix(client_id));
        let measured: f64 = line.context("the broker has no metric for the client")?.trim().parse()?;
        println!("| {name} | {measured:.1}% | {:.2} |", measured / REQUEST_PERCENTAGE);
    }
    Ok(())
}
