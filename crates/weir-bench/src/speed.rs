//! Measures CPU per request and latency of weir and other proxies, in alternating rounds.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use weir_tests::Valkey;

use crate::load::{LoadProfile, PIPELINED, SEQUENTIAL};
use crate::machine::{self, Core};
use crate::peers::{NON_LIMITING_QUOTAS, ProxyKind, ProxySpec, Security};
use crate::table::{self, compute_geometric_mean, compute_median, format_median_range, format_number};
use crate::testbed::{Sample, Testbed};
use crate::workload::{RequestKind, Workload};

const RECORD_SIZES: [usize; 3] = [256, 16 << 10, 1 << 20];
const REQUEST_KINDS: [RequestKind; 2] = [RequestKind::Produce, RequestKind::Fetch];
const LIGHT_LOAD: LoadProfile = LoadProfile { max_in_flight: 1, think_time: Some(Duration::from_millis(1)) };
const RANDOM_SIZE_RANGE: [f64; 2] = [200.0, 4e6];
const RANDOM_SIZE_COUNT: u8 = 7;
const RANDOM_SIZE_LOAD: LoadProfile = LoadProfile { max_in_flight: 4, think_time: None };
const WARM_UP_DURATION: Duration = Duration::from_millis(150);
/// Long enough for JIT compilation to finish.
const JVM_WARM_UP_DURATION: Duration = Duration::from_secs(5);

const NON_LIMITING_TEAM_BUDGETS: &str = "
capacity = { producer_byte_rate = '1TB/s', consumer_byte_rate = '1TB/s' }
tenant = [{ name = 'bench', client_ids = ['b*'] }]
quota = [
    { client_id = 'b*', scope = 'cluster', producer_byte_rate = '1TB/s', consumer_byte_rate = '1TB/s' },
    { client_id = 'bench', mode = 'shadow', producer_byte_rate = '1TB/s', consumer_byte_rate = '1TB/s' },
    { topic = 'topic-*', producer_byte_rate = '1TB/s', consumer_byte_rate = '1TB/s' },
]";

#[derive(Args)]
#[group(id = "speed")]
#[command(next_help_heading = "For speed")]
pub struct Options {
    /// Run only the cases whose names contain TEXT. If repeated, a name must contain every value
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Number of alternating rounds per case, also for `kafka` and `round-trip`
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    pub rounds: u8,
    /// Seed of the random sizes [default: a new one for each run]
    #[arg(long, default_value_t = fastrand::u16(..), hide_default_value = true)]
    seed: u16,
    /// Duration of each proxy's run in a round, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 300)]
    round_ms: u64,
    /// Also configure a pattern, a topic quota, a tenant, a shadow rule and a fleet. Does not apply to --other-weir
    #[arg(long)]
    team_budgets: bool,
}

#[derive(Clone, Copy)]
struct Case {
    workload: Workload,
    group: CaseGroup,
}

/// The parameters shared by cases that are summarized in one row.
#[derive(Clone, Copy, PartialEq)]
struct CaseGroup {
    security: Security,
    connection_count: usize,
    load: LoadProfile,
    shapes: Shapes,
}

#[derive(Clone, Copy, PartialEq)]
enum Shapes {
    Standard,
    Other,
    Random,
}

/// `rounds` has one sample per proxy in each round.
struct CaseResult {
    case: Case,
    rounds: Vec<Vec<Sample>>,
}

/// A column name and a filter. weir is compared with the minimum over the proxies that match the filter.
type Baseline = (&'static str, fn(ProxyKind) -> bool);

const BASELINES: [Baseline; 4] = [
    ("HAProxy", |kind| kind == ProxyKind::HaProxy),
    ("Best at defaults", |kind| kind.is_kafka_peer() && kind != ProxyKind::TunedKafkaProxy),
    ("Best tuned", ProxyKind::is_kafka_peer),
    ("Other weir", |kind| kind == ProxyKind::OtherWeir),
];

pub fn run_benchmark(specs: &[ProxySpec], options: &Options) -> Result<()> {
    let kinds: Vec<_> = specs.iter().map(|spec| spec.kind).collect();
    let baselines: Vec<_> =
        BASELINES.into_iter().filter(|(_, is_baseline)| kinds.iter().copied().any(is_baseline)).collect();
    let ratio_names = || baselines.iter().map(|(name, _)| format!("{name} ÷ weir"));
    let cpu: fn(&Sample) -> f64 = |sample| sample.cpu_micros;

    println!("The seed is {}.", options.seed);
    table::print_header(
        ["CPU µs".into()].into_iter().chain(kinds.iter().map(|kind| kind.name().into())).chain(ratio_names()),
    );
    let mut results = Vec::new();
    for case in build_cases(options.seed)
        .into_iter()
        .filter(|case| options.only.iter().all(|text| case.to_string().contains(text)))
    {
        let result = measure_case(case, specs, options).with_context(|| case.to_string())?;
        let ratios = baselines
            .iter()
            .map(|(_, is_baseline)| format_median_range(&result.compute_ratios(&kinds, *is_baseline, cpu)));
        table::print_row(&case.to_string(), result.format_medians(cpu).chain(ratios));
        results.push(result);
    }

    table::print_header(["CPU, geometric mean".into()].into_iter().chain(ratio_names()));
    for group in results.chunk_by(|previous, next| previous.case.group == next.case.group) {
        let mean = |(_, is_baseline): &Baseline| {
            let ratios: Vec<_> = group.iter().map(|result| result.compute_ratios(&kinds, *is_baseline, cpu)).collect();
            let round_mean = |round| {
                compute_geometric_mean(&ratios.iter().map(|case_ratios| case_ratios[round]).collect::<Vec<_>>())
            };
            format_median_range(&(0..options.rounds.into()).map(|round: usize| round_mean(round)).collect::<Vec<_>>())
        };
        table::print_row(&group[0].case.group.to_string(), baselines.iter().map(mean));
    }

    let latency: fn(&Sample) -> f64 = |sample| sample.median_latency_micros;
    for (title, metric) in [("Median latency, µs", latency), ("Requests a second", |sample| sample.requests_per_second)]
    {
        table::print_header([title].into_iter().chain(kinds.iter().map(|kind| kind.name())).chain(["HAProxy ÷ weir"]));
        for result in &results {
            let ratio = format_median_range(&result.compute_ratios(&kinds, BASELINES[0].1, metric));
            table::print_row(&result.case.to_string(), result.format_medians(metric).chain([ratio]));
        }
    }
    Ok(())
}

fn build_cases(seed: u16) -> Vec<Case> {
    let standard =
        REQUEST_KINDS.into_iter().flat_map(|request_kind| RECORD_SIZES.map(|bytes| Workload::new(request_kind, bytes)));
    let nonstandard = REQUEST_KINDS.into_iter().flat_map(|request_kind| {
        let multi_partition = [(40 << 10, 200), (1 << 20, 200)]
            .map(|(bytes, partition_count)| Workload { partition_count, ..Workload::new(request_kind, bytes) });
        [3000, 100_000, 6_000_000].map(|bytes| Workload::new(request_kind, bytes)).into_iter().chain(multi_partition)
    });
    let nonstandard = nonstandard.chain([Workload { batch_count: 64, ..Workload::new(RequestKind::Fetch, 1 << 20) }]);
    let mut cases = Vec::new();
    for security in Security::ALL {
        for (connection_count, load) in [(1, PIPELINED), (16, PIPELINED), (1000, SEQUENTIAL), (1, LIGHT_LOAD)] {
            let group = CaseGroup { security, connection_count, load, shapes: Shapes::Standard };
            cases.extend(standard.clone().map(|workload| Case { workload, group }));
        }
    }
    for security in [Security::Plaintext, Security::BothTls] {
        let group = CaseGroup { security, connection_count: 16, load: PIPELINED, shapes: Shapes::Other };
        cases.extend(nonstandard.clone().map(|workload| Case { workload, group }));
    }
    for connection_count in [1, 16] {
        let group =
            CaseGroup { security: Security::Plaintext, connection_count, load: SEQUENTIAL, shapes: Shapes::Standard };
        cases.extend(standard.clone().map(|workload| Case { workload, group }));
    }
    for security in [Security::Plaintext, Security::BothTls] {
        let group = CaseGroup { security, connection_count: 20, load: RANDOM_SIZE_LOAD, shapes: Shapes::Random };
        cases.extend(generate_workloads(seed).map(|workload| Case { workload, group }));
    }
    cases
}

/// Draws one size from each of several equal parts of [`RANDOM_SIZE_RANGE`], on a logarithmic scale.
fn generate_workloads(seed: u16) -> impl Iterator<Item = Workload> {
    let (mut random, [min, max]) = (fastrand::Rng::with_seed(seed.into()), RANDOM_SIZE_RANGE);
    REQUEST_KINDS.into_iter().flat_map(|kind| (0..RANDOM_SIZE_COUNT).map(move |index| (kind, index))).map(
        move |(kind, index)| {
            let exponent = (f64::from(index) + random.f64()) / f64::from(RANDOM_SIZE_COUNT);
            Workload::new(kind, (min * (max / min).powf(exponent)) as usize)
        },
    )
}

fn measure_case(case: Case, specs: &[ProxySpec], options: &Options) -> Result<CaseResult> {
    let CaseGroup { security, connection_count, load, .. } = case.group;
    let mut testbed = Testbed::new(case.workload, security)?;
    let store = options.team_budgets.then(|| machine::run_on_core(Core::Load, || Ok(Valkey::start("")))).transpose()?;
    let mut running = Vec::new();
    for spec in specs {
        testbed.quotas = match &store {
            Some(store) if spec.kind == ProxyKind::Weir => store.to_fleet_config() + NON_LIMITING_TEAM_BUDGETS,
            _ => NON_LIMITING_QUOTAS.into(),
        };
        let proxy = testbed.start_proxy(spec)?;
        let mut clients = testbed.connect_clients(&proxy, connection_count).context(spec.kind.name())?;
        let warm_up = if spec.kind == ProxyKind::Kroxylicious { JVM_WARM_UP_DURATION } else { WARM_UP_DURATION };
        testbed
            .measure_load(&proxy, &mut clients, LoadProfile { think_time: None, ..load }, warm_up)
            .context(spec.kind.name())?;
        running.push((proxy, clients));
    }
    let duration = Duration::from_millis(options.round_ms);
    let mut round =
        || running.iter_mut().map(|(proxy, clients)| testbed.measure_load(proxy, clients, load, duration)).collect();
    Ok(CaseResult { case, rounds: (0..options.rounds).map(|_| round()).collect::<Result<_>>()? })
}

impl CaseResult {
    fn format_medians(&self, metric: fn(&Sample) -> f64) -> impl Iterator<Item = String> {
        (0..self.rounds[0].len())
            .map(move |index| format_number(compute_median(self.rounds.iter().map(|round| metric(&round[index])))))
    }

    /// Returns, per round, the minimum `metric` of the proxies that match `is_baseline`, divided by weir's.
    fn compute_ratios(
        &self,
        kinds: &[ProxyKind],
        is_baseline: fn(ProxyKind) -> bool,
        metric: fn(&Sample) -> f64,
    ) -> Vec<f64> {
        let ratio = |round: &Vec<Sample>| {
            let others = round.iter().zip(kinds).filter(|(_, kind)| is_baseline(**kind));
            others.map(|(sample, _)| metric(sample)).fold(f64::NAN, f64::min) / metric(&round[0])
        };
        self.rounds.iter().map(ratio).collect()
    }
}

impl fmt::Display for CaseGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, {}×{}", self.security.name(), self.connection_count, self.load.max_in_flight)?;
        formatter.write_str(if self.load.think_time.is_some() { " light" } else { " saturated" })?;
        formatter.write_str(["", ", other shapes", ", random sizes"][self.shapes as usize])
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.group, self.workload)
    }
}
