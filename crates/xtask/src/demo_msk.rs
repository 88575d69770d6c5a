//! `cargo xtask demo msk`: AWS's multi-tenant example through weir, on a mock MSK cluster.

use std::time::Duration;

use anyhow::{Result, ensure};
use weir_tests::msk_example::{EXAMPLE_APPS, MskExample, Topology, render_quota_config};
use weir_tests::{Msk, toolchain};

use crate::demo::build_weir_during;

const STEP_SECONDS: u64 = 10;
const STEP_COUNT: u64 = 6;

pub fn run_demo() -> Result<()> {
    toolchain::check_java()?;
    toolchain::check_python()?;

    println!("Starting Apache Kafka with IAM logins, and a local STS. Nothing connects to AWS.");
    let msk = build_weir_during(|| Msk::builder().hide_delegation_tokens().start_cluster());
    println!(
        "Three Java clients log in with OAUTHBEARER through weir, which has these rules:\n\n{}",
        render_quota_config()
    );
    let example = MskExample::start(&msk, Topology::PassThrough);

    println!("Bytes per second on the wire:\n");
    print_row("seconds", EXAMPLE_APPS.each_ref().map(|app| app.name.to_owned()));
    let mut means = [0.0; 3];
    for step in 1..=STEP_COUNT {
        let rates = example.measure_rates(Duration::from_secs(STEP_SECONDS));
        print_row(&(step * STEP_SECONDS).to_string(), rates.map(|rate| format!("{rate:.0}")));
        means.iter_mut().zip(rates).for_each(|(mean, rate)| *mean += rate / STEP_COUNT as f64);
    }
    print_row("mean", means.map(|mean| format!("{mean:.0}")));
    print_row("quota", EXAMPLE_APPS.each_ref().map(|app| app.quota.to_string()));

    let (produced, consumed) = example.stop_clients();
    let throttle_times_ms = [produced.throttle_avg_ms, consumed[0].throttle_avg_ms, consumed[1].throttle_avg_ms];
    println!("\nThe clients' own produce-throttle-time-avg and fetch-throttle-time-avg:\n");
    print_row("ms", throttle_times_ms.map(|millis| format!("{millis:.0}")));
    ensure!(throttle_times_ms.iter().all(|millis| *millis > 0.0), "a client was not throttled");
    Ok(())
}

fn print_row(label: &str, [first, second, third]: [String; 3]) {
    println!("{label:>8} {first:>14} {second:>14} {third:>14}");
}
