//! `cargo xtask bench`. Each benchmark prints its tables as Markdown.

mod admission_threads;
mod blocking_client;
mod broker;
mod connection;
mod contention;
mod edges;
mod endurance;
mod features;
mod fleet;
mod footprint;
mod kafka;
mod load;
mod machine;
mod network;
mod overload;
mod peers;
mod rates;
mod regression;
mod reports;
mod request_time;
mod round_trip;
mod routing;
mod rule_latency;
mod rule_memory;
mod rule_testbed;
mod scale;
mod soak;
mod speed;
mod status;
mod table;
mod testbed;
mod workload;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", about = "Measure weir")]
struct Options {
    /// The benchmark to run
    #[arg(value_enum, default_value = "speed")]
    benchmark: Benchmark,
    #[command(flatten)]
    peers: peers::ProxyPaths,
    #[command(flatten)]
    speed: speed::Options,
    /// Run in a new network namespace with this TCP congestion control, such as reno or bbr
    #[arg(long, value_name = "NAME", default_value_if("benchmark", "round-trip", "reno"))]
    congestion_control: Option<String>,
    /// Duration of each case of `rates`, in seconds
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(3..=100))]
    seconds: u64,
    #[command(flatten)]
    overload: overload::Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    /// CPU per request and latency, compared with other proxies
    Speed,
    /// Memory use, and the cost of idle, stalled and throttled connections
    Footprint,
    /// CPU per request and memory per idle connection; fails if either is more than 3% above --other-weir
    Regression,
    /// Startup time, connection setup, SASL logins, a large Metadata response, and each CLI command
    Edges,
    /// Commands, API requests and console views, with 40 teams and with 400
    Features,
    /// Connection setup cost with port, SNI, transparent and PROXY protocol routing
    Routing,
    /// Throughput of Kafka's perf tools against a real broker
    Kafka,
    /// Throughput of one consumer connection at 20 ms of round trip
    RoundTrip,
    /// Rate accuracy of weir's quotas and of the broker's quotas under saturating clients
    Rates,
    /// A quiet client's latency on a saturated broker, with and without overload control
    Overload,
    /// CPU load on a fleet's Valkey store
    Fleet,
    /// Latency of the fleet view, and its load on the store, with up to 500 proxies
    Status,
    /// Request cost and rule update latency with 100,000 rules
    Scale,
    /// Peak memory and time to start with, and to reload, a file of 100,000 and of 600,000 rules
    FileRules,
    /// Peak memory and time to start with 100,000 and 600,000 live rules, alone and in a fleet
    LiveRules,
    /// The worst latency of quiet clients while 300,000 rules are reloaded or imported
    RuleChanges,
    /// Two workers compared with one, on a shared bucket and on new connections
    Contention,
    /// Latency of /metrics, top and reports, with 10,000 active identities and 90 days of history
    Reports,
    /// Peak memory under abusive clients, and latency with a noisy neighbor
    Endurance,
    /// Memory and file descriptors over 20 minutes of connection churn
    Soak,
    /// weir's estimate of broker request time, compared with the broker's metric
    RequestTime,
}

fn main() -> anyhow::Result<()> {
    let Options { benchmark, peers, speed, congestion_control, seconds, overload } = Options::parse();
    weir_tests::get_weir_binary();
    congestion_control.as_deref().map(network::enter_namespace).transpose()?;
    println!("{}\n", machine::describe_host()?);
    match benchmark {
        Benchmark::Speed => speed::run_benchmark(&peers.into_specs()?, &speed),
        Benchmark::Footprint => footprint::run_benchmark(&peers.into_specs()?),
        Benchmark::Regression => regression::run_benchmark(&peers.into_specs()?),
        Benchmark::Edges => edges::run_benchmark(&peers.into_specs()?),
        Benchmark::Features => features::run_benchmark(),
        Benchmark::Routing => routing::run_benchmark(),
        Benchmark::Kafka => kafka::run_benchmark(speed.rounds),
        Benchmark::RoundTrip => round_trip::run_benchmark(speed.rounds),
        Benchmark::Rates => rates::run_benchmark(seconds),
        Benchmark::Overload => overload::run_benchmark(&overload),
        Benchmark::Fleet => fleet::run_benchmark(),
        Benchmark::Status => status::run_benchmark(),
        Benchmark::Scale => scale::run_benchmark(),
        Benchmark::FileRules => rule_memory::run_file_benchmark(&peers.into_specs()?),
        Benchmark::LiveRules => rule_memory::run_live_benchmark(&peers.into_specs()?),
        Benchmark::RuleChanges => rule_latency::run_benchmark(&peers.into_specs()?),
        Benchmark::Contention => contention::run_benchmark(),
        Benchmark::Reports => reports::run_benchmark(peers.other_weir.map(|path| &*Box::leak(path.into_boxed_path()))),
        Benchmark::Endurance => endurance::run_benchmark(),
        Benchmark::Soak => soak::run_benchmark(),
        Benchmark::RequestTime => request_time::run_benchmark(),
    }
}
