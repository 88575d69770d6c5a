//! Measures the worst latency of quiet clients while 300,000 rules are imported or reloaded.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use weir_tests::Weir;

use crate::blocking_client::{BlockingClient, start_produce_broker};
use crate::peers::{NON_LIMITING_QUOTAS, ProxySpec};
use crate::rule_testbed::{Format, RuleTestbed, list_builds};
use crate::table::{self, format_number, to_micros};
use crate::workload::FrameTemplate;

const RULE_COUNT: usize = 300_000;
const PROBE_INTERVAL: Duration = Duration::from_millis(4);
/// The probes continue after the operation, while its memory is freed and the history is written.
const SETTLE_TIME: Duration = Duration::from_secs(1);

pub fn run_benchmark(specs: &[ProxySpec]) -> Result<()> {
    let (broker, request) = start_produce_broker()?;
    let columns = ["An open connection", "A new connection", "`/healthz`", "Seconds"];
    table::print_header(["Worst ms during the change, and without it"].into_iter().chain(columns));
    let configs =
        [1000, 2000].map(|rate| NON_LIMITING_QUOTAS.to_owned() + &Format::Toml.format_rules(RULE_COUNT, rate));
    for (build_name, program) in list_builds(specs) {
        let testbed = RuleTestbed::start(program, broker.address, Format::Toml, NON_LIMITING_QUOTAS)?;
        let operations: [(_, &dyn Fn() -> Result<()>); 4] = [
            ("a reload that adds 300,000", &|| testbed.reload_config(&configs[0]).map(drop)),
            ("a reload that changes them", &|| testbed.reload_config(&configs[1]).map(drop)),
            ("a reload that removes them", &|| testbed.reload_config(NON_LIMITING_QUOTAS).map(drop)),
            ("an import of 300,000", &|| testbed.import_rules(0..RULE_COUNT)),
        ];
        for (name, operation) in operations {
            let (during, elapsed) = measure_worst_latencies(&testbed.weir, &request, operation)?;
            testbed.wait_until_idle();
            let (without, _) = measure_worst_latencies(&testbed.weir, &request, || {
                thread::sleep(elapsed);
                Ok(())
            })?;
            let cells = during.into_iter().zip(without).map(|pair| <[_; 2]>::from(pair).map(format_number).join(", "));
            table::print_row(&format!("{build_name}: {name}"), cells.chain([format_number(elapsed.as_secs_f64())]));
        }
    }
    Ok(())
}

/// Returns the worst milliseconds of each probe, and the duration of `operation`.
fn measure_worst_latencies(
    weir: &Weir,
    request: &FrameTemplate,
    operation: impl FnOnce() -> Result<()>,
) -> Result<(Vec<f64>, Duration)> {
    let (mut client, is_finished) = (BlockingClient::connect(weir.bootstrap())?, &AtomicBool::new(false));
    client.call_pipelined(request, 1)?;
    let probes: [&mut (dyn FnMut() -> Result<()> + Send); 3] = [
        &mut || client.call_pipelined(request, 1),
        &mut || BlockingClient::connect(weir.bootstrap())?.call_pipelined(request, 1),
        &mut || {
            ensure!(weir.http_get("/healthz")?.0 == 200, "the health check failed");
            Ok(())
        },
    ];
    thread::scope(|scope| {
        let threads = probes.map(|probe| {
            scope.spawn(move || {
                let mut worst_latency = Duration::ZERO;
                while !is_finished.load(Ordering::Relaxed) {
                    let start = Instant::now();
                    probe()?;
                    worst_latency = worst_latency.max(start.elapsed());
                    thread::sleep(PROBE_INTERVAL);
                }
                Ok(to_micros(worst_latency) / 1000.0)
            })
        });
        let start = Instant::now();
        let elapsed = operation().map(|()| start.elapsed());
        thread::sleep(SETTLE_TIME);
        is_finished.store(true, Ordering::Relaxed);
        let latencies = threads.into_iter().map(|thread| thread.join().expect("a probe panicked"));
        Ok((latencies.collect::<Result<_>>()?, elapsed?))
    })
}
