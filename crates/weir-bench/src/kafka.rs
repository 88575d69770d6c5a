//! Runs Kafka's perf tools against a real broker, directly and through weir, without CPU pinning.

use anyhow::{Context, Result, ensure};
use weir_tests::{Cluster, Weir, toolchain};

use crate::peers::NON_LIMITING_QUOTAS;
use crate::table::{self, compute_median, format_median_range, format_number};

const RECORD_COUNT: usize = 1_000_000;
const RECORD_BYTES: usize = 1000;

pub fn run_benchmark(round_count: u8) -> Result<()> {
    toolchain::check_java()?;
    let cluster = Cluster::start(&[1]);
    let weir = Weir::start(&cluster, NON_LIMITING_QUOTAS);
    let mut rounds = Vec::new();
    // Round 0 warms up the broker and is not reported.
    for _ in 0..=round_count {
        let results = [cluster.bootstrap(), weir.bootstrap()].map(|address| {
            let topic = cluster.create_topic(&[1; 6]).name;
            let run = |class, arguments: String, parse_rate: fn(&str) -> Option<f64>| {
                let cpu_before = weir.process().get_cpu_time();
                let output = Cluster::run_tool(
                    class,
                    address,
                    &format!("--topic {topic} --num-records {RECORD_COUNT} {arguments}"),
                );
                let cpu = (weir.process().get_cpu_time() - cpu_before).as_secs_f64();
                let last_line = output.lines().last().unwrap_or_default();
                ensure!(last_line.contains(&RECORD_COUNT.to_string()), "{class} did not finish: {output}");
                Ok((parse_rate(last_line).with_context(|| format!("no rate in {last_line:?}"))?, cpu))
            };
            let produced =
                run("ProducerPerformance", format!("--record-size {RECORD_BYTES} --throughput -1"), |line| {
                    line.split_once('(')?.1.split(' ').next()?.parse().ok()
                });
            // Column 8 is the fetch rate, which excludes the time to join the group.
            let consumed = run("ConsumerPerformance", String::new(), |line| line.split(", ").nth(8)?.parse().ok());
            anyhow::Ok([produced?, consumed?])
        });
        let [direct, proxied] = results;
        rounds.push([direct?, proxied?]);
    }

    table::print_header(["", "Direct, MiB/s", "Through weir, MiB/s", "Ratio", "weir's CPU seconds for a GB"]);
    for (tool, name) in ["kafka-producer-perf-test", "kafka-consumer-perf-test"].into_iter().enumerate() {
        let runs = || rounds[1..].iter().map(|[direct, proxied]| (direct[tool].0, proxied[tool].0, proxied[tool].1));
        let gigabytes = (RECORD_COUNT * RECORD_BYTES) as f64 / 1e9;
        let cells = [
            format_number(compute_median(runs().map(|(direct, ..)| direct))),
            format_number(compute_median(runs().map(|(_, proxied, _)| proxied))),
            format_median_range(&runs().map(|(direct, proxied, _)| proxied / direct).collect::<Vec<_>>()),
            format_number(compute_median(runs().map(|(.., cpu)| cpu / gigabytes))),
        ];
        table::print_row(name, cells);
    }
    Ok(())
}
