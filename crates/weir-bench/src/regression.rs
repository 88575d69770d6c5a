//! Compares this build of weir with `--other-weir`: CPU per request and memory per idle connection.
//!
//! Two kinds of noise are larger than the tolerance on a shared machine. Host speed drifts, so the builds alternate in
//! short samples, in ABBA order. Memory layout and hash seeds differ between processes, so each trial restarts both.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::footprint::measure_idle_connection;
use crate::load::{LoadProfile, PIPELINED, SEQUENTIAL};
use crate::peers::{ProxyKind, ProxySpec, Security};
use crate::table::{self, compute_geometric_mean, compute_median, format_number};
use crate::testbed::Testbed;
use crate::workload::{RequestKind, Workload};

/// The maximum accepted ratio of this build's cost to the other build's.
const MAX_RATIO: f64 = 1.03;
// The counts are odd, so that each median is a measured value.
const CPU_TRIAL_COUNT: usize = 5;
const MEMORY_TRIAL_COUNT: usize = 3;
const ROUNDS_PER_TRIAL: usize = 11;
const SAMPLE_DURATION: Duration = Duration::from_millis(80);
/// Security, connection count, load profile and record sizes. Each is run with Produce and with Fetch.
const CPU_CASES: [(Security, usize, LoadProfile, &[usize]); 3] = [
    (Security::Plaintext, 1, SEQUENTIAL, &[256]),
    (Security::Plaintext, 16, PIPELINED, &[256, 16 << 10, 1 << 20]),
    (Security::BothTls, 16, PIPELINED, &[256, 16 << 10, 1 << 20]),
];

/// The cost in this build and in the other build.
type CostPair = [f64; 2];

/// Fails if the geometric mean of the CPU ratios, or any memory ratio, exceeds [`MAX_RATIO`].
pub fn run_benchmark(specs: &[ProxySpec]) -> Result<()> {
    let other = specs.iter().find(|spec| spec.kind == ProxyKind::OtherWeir).context("--other-weir is required")?;
    let builds = [&specs[0], other];

    print_header("CPU per request, µs");
    let mut cpu_ratios = Vec::new();
    for (security, connection_count, load, sizes) in CPU_CASES {
        for request_kind in [RequestKind::Produce, RequestKind::Fetch] {
            for workload in sizes.iter().map(|size| Workload::new(request_kind, *size)) {
                let name = format!("{}, {connection_count}×{}: {workload}", security.name(), load.max_in_flight);
                let testbed = Testbed::new(workload, security)?;
                let measure = || measure_cpu(&testbed, builds, connection_count, load);
                cpu_ratios.push(run_trials(&name, CPU_TRIAL_COUNT, measure)?);
            }
        }
    }
    let cpu_ratio = compute_geometric_mean(&cpu_ratios);
    table::print_row("Geometric mean", [String::new(), String::new(), format!("{cpu_ratio:.3}"), String::new()]);

    print_header("Memory per idle connection, KiB");
    let mut memory_ratio = 0.0;
    for security in Security::ALL {
        let measure = || Ok([measure_idle_connection(builds[0], security)?, measure_idle_connection(other, security)?]);
        memory_ratio = run_trials(security.name(), MEMORY_TRIAL_COUNT, measure)?.max(memory_ratio);
    }
    ensure!(
        cpu_ratio <= MAX_RATIO && memory_ratio <= MAX_RATIO,
        "CPU ratio {cpu_ratio:.3} or memory ratio {memory_ratio:.3} exceeds {MAX_RATIO}"
    );
    Ok(())
}

/// Starts both builds, and returns the CPU µs per request of the round with the median ratio.
fn measure_cpu(
    testbed: &Testbed,
    builds: [&ProxySpec; 2],
    connection_count: usize,
    load: LoadProfile,
) -> Result<CostPair> {
    let proxies = [testbed.start_proxy(builds[0])?, testbed.start_proxy(builds[1])?];
    let connect = |index: usize| testbed.connect_clients(&proxies[index], connection_count);
    let mut clients = [connect(0)?, connect(1)?];
    let mut measure_round = || {
        let mut costs = [0.0; 2];
        for index in [0, 1, 1, 0] {
            let sample = testbed.measure_load(&proxies[index], &mut clients[index], load, SAMPLE_DURATION)?;
            costs[index] += sample.cpu_micros / 2.0;
        }
        Ok(costs)
    };
    let _warm_up = measure_round()?;
    let mut rounds = (0..ROUNDS_PER_TRIAL).map(|_| measure_round()).collect::<Result<Vec<_>>>()?;
    rounds.sort_by(|left, right| compute_ratio(left).total_cmp(&compute_ratio(right)));
    Ok(rounds[ROUNDS_PER_TRIAL / 2])
}

/// Calls `measure` `trial_count` times, prints a table row, and returns the median ratio.
fn run_trials(name: &str, trial_count: usize, measure: impl Fn() -> Result<CostPair>) -> Result<f64> {
    let trials = (0..trial_count).map(|_| measure()).collect::<Result<Vec<_>>>().context(name.to_owned())?;
    let costs = [0, 1].map(|index| format_number(compute_median(trials.iter().map(|trial| trial[index]))));
    let mut ratios: Vec<_> = trials.iter().map(compute_ratio).collect();
    ratios.sort_by(f64::total_cmp);
    let (median, range) = (ratios[trial_count / 2], format!("{:.3}–{:.3}", ratios[0], ratios[trial_count - 1]));
    table::print_row(name, costs.into_iter().chain([format!("{median:.3}"), range]));
    Ok(median)
}

fn compute_ratio([cost, other_cost]: &CostPair) -> f64 {
    cost / other_cost
}

fn print_header(title: &str) {
    table::print_header([title, "weir", "other weir", "weir ÷ other weir", "Range over trials"]);
}
