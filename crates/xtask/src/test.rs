//! `cargo xtask test`: the test tiers, and the schedule of the end-to-end suite.
//!
//! Every Cargo command selects the whole workspace, so that all of them share one build of the dependencies.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Output};
use std::thread;

use anyhow::{Context, Result, ensure};
use weir_tests::{BuildProfile, build_weir, get_weir_binary, toolchain};

use crate::command::{build_cargo_command, build_command, run_step};
use crate::lint::run_lints;
use crate::schema::check_schemas;

#[derive(clap::Args)]
pub struct TestOptions {
    /// Run only the unit tests, which need no broker, JVM or release build
    #[arg(long, conflicts_with = "full")]
    unit: bool,
    /// Test the release binary, and also run the long tests, which are marked #[ignore]. With a filter, run only the
    /// long tests that match
    #[arg(long)]
    full: bool,
    /// Run only the tests whose names contain one of these, and skip the lints.
    /// Flags such as --nocapture are passed to the test harness
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    filters: Vec<String>,
}

/// Suite tests that need the whole machine, and so run with nothing beside them. They saturate a broker on a pinned core,
/// or make 49 TLS connections with IAM logins within weir's connect timeout.
const SATURATING_FILTERS: &[&str] = &["msk_signing::serverless::signing_sidecar_reaches_", "overload::"];

/// Suite tests that mostly sleep, for 20 to 100 s. They start in alphabetical order, and the group's time is that of
/// the longest.
const SLOW_FILTERS: &[&str] = &[
    "clients_matrix::",
    "msk_example::",
    "throttling_backlog::held_request_survives_",
    "throttling_low_rates::",
    "throttling_producers::suspension_",
    "throttling_requests::low_request_quota_",
    "throttling_unacknowledged::writes_survive_",
];

/// Suite modules that assert no rate, delay or throttle time that a lack of CPU time could change. They run at a low
/// priority, in the CPU time that the slow and rate tests leave idle.
const BACKGROUND_FILTERS: &[&str] = &[
    "bad_input::",
    "compat_clients::",
    "compat_newer::",
    "compat_tools::",
    "connection_churn::",
    "identity_chain::",
    "identity_logins::",
    "live_kafka::",
    "protocol_limits::",
    "routing_addresses::",
    "routing_changes::",
    "tls_compatibility::",
    "tls_errors::",
];

/// Suite tests that measure rates or delays.
const RATE_FILTERS: &[&str] = &[
    "budgets::",
    "budgets_topics::",
    "fleet::",
    "fleet_status::any_",
    "fleet_stores::",
    "guards_block::connection_rate",
    "identity_sessions::",
    "identity_tls::",
    "monitoring::top_",
    "status_measurements::",
    "throttling_backlog::",
    "throttling_consumers::",
    "throttling_fairness::",
    "throttling_producers::",
    "throttling_rates::",
    "throttling_requests::",
    "throttling_unacknowledged::",
    "windows::imported_",
    "windows::window_",
];

/// Concurrent tests per suite process. Most tests wait on real time, so the count can exceed the number of cores.
const THREAD_COUNT: usize = 6;
/// With six rate tests at once and one core busy, the shared brokers cannot keep every client at its limit.
const RATE_THREAD_COUNT: usize = 4;
/// Enough for the tests that sleep for about a minute or more to start at once.
const SLOW_THREAD_COUNT: usize = 7;
const BACKGROUND_THREAD_COUNT: usize = 2;
/// A fifth of the normal scheduler weight. With less, a busy foreground could make a broker miss weir's timeouts.
const BACKGROUND_NICENESS: u8 = 7;

/// weir-fuzz is excluded because `--bins` would run its fuzz targets.
const UNIT_TARGETS: &str = "--exclude weir-fuzz --lib --bins";

pub fn run_tests(TestOptions { unit, full, filters }: &TestOptions) -> Result<()> {
    if *unit {
        let mut command = build_cargo_command(&format!("test --workspace --no-fail-fast {UNIT_TARGETS} --"));
        command.args(filters);
        return run_step("unit tests", command);
    }
    toolchain::check_java()?;
    toolchain::check_python()?;
    toolchain::check_go_and_node()?;
    if filters.is_empty() {
        run_lints()?;
    }

    eprintln!("==> weir binary");
    let is_release = *full && env::var_os("WEIR_BIN").is_none();
    let binary = &if is_release { build_weir(BuildProfile::Release) } else { get_weir_binary().into() };
    check_schemas(binary)?;
    // Downloads and builds finish first, so that they do not compete with a measurement.
    toolchain::install_all();
    run_step("test build", build_cargo_command("test --workspace --no-run --quiet"))?;

    let filters: Vec<_> = filters.iter().map(String::as_str).collect();
    let mut results = Vec::new();
    if filters.is_empty() {
        results.extend(run_default_groups(binary));
    } else if !full {
        results.push(TestGroup::new("tests", "--tests", &filters, THREAD_COUNT).run_tests(binary));
    }
    if *full {
        // One at a time, because each may need the whole machine.
        let args = [&["--ignored"], &filters[..]].concat();
        results.push(TestGroup::new("long tests", "--tests", &args, 1).run_tests(binary));
    }
    results.into_iter().collect()
}

/// No rate is measured while another group of the same priority runs, and no background test runs beside the functional
/// group, which saturates the CPU.
fn run_default_groups(binary: &Path) -> Vec<Result<()>> {
    // A test belongs to the first group that selects it. A group without filters selects all that remain.
    let mut skip_args = Vec::new();
    let [saturating, slow, rate, untimed, functional] = [
        ("saturating tests", SATURATING_FILTERS, 1),
        ("slow tests", SLOW_FILTERS, SLOW_THREAD_COUNT),
        ("rate tests", RATE_FILTERS, RATE_THREAD_COUNT),
        ("background tests", BACKGROUND_FILTERS, BACKGROUND_THREAD_COUNT),
        ("functional tests", &[], THREAD_COUNT),
    ]
    .map(|(name, filters, thread_count)| {
        let group = TestGroup::new(name, "--test suite", &[&skip_args, filters].concat(), thread_count);
        skip_args.extend(filters.iter().flat_map(|filter| ["--skip", filter]));
        group
    });
    // The unit tests use simulated time, so they run while the slow tests saturate the CPU to start their JVMs.
    let background = [
        TestGroup::new("unit tests", UNIT_TARGETS, &[], BACKGROUND_THREAD_COUNT),
        TestGroup::new("doc tests", "--doc", &[], BACKGROUND_THREAD_COUNT),
        untimed,
    ];
    let mut results = Vec::new();
    thread::scope(|scope| {
        let background_run = scope.spawn(|| background.each_ref().map(|group| group.capture_at_low_priority(binary)));
        results.extend([slow, rate].map(|group| group.run_tests(binary)));
        let outputs = background_run.join().expect("the background thread panicked");
        results.extend(background.iter().zip(outputs).map(|(group, output)| group.report_output(output)));
    });
    results.extend([functional, saturating].map(|group| group.run_tests(binary)));
    results
}

/// One `cargo test` command.
struct TestGroup {
    name: &'static str,
    /// Separated by spaces.
    cargo_args: String,
    harness_args: Vec<String>,
    /// `RUST_TEST_THREADS` overrides it.
    thread_count: usize,
}

impl TestGroup {
    fn new(name: &'static str, targets: &str, harness_args: &[&str], thread_count: usize) -> Self {
        let cargo_args = format!("test --workspace --no-fail-fast {targets} --");
        Self { name, cargo_args, harness_args: harness_args.iter().map(ToString::to_string).collect(), thread_count }
    }

    fn run_tests(&self, binary: &Path) -> Result<()> {
        run_step(self.name, self.build_test_command(Command::new(env!("CARGO")), binary))
    }

    fn capture_at_low_priority(&self, binary: &Path) -> io::Result<Output> {
        let mut nice = Command::new("nice");
        nice.args(["-n", &BACKGROUND_NICENESS.to_string(), env!("CARGO")]);
        self.build_test_command(nice, binary).output()
    }

    /// Prints the result of [`Self::capture_at_low_priority`], and fails if the tests did.
    fn report_output(&self, output: io::Result<Output>) -> Result<()> {
        eprintln!("==> {}", self.name);
        let Output { status, stdout, stderr } = output.with_context(|| format!("cannot run {}", self.name))?;
        io::stdout().write_all(&stdout)?;
        io::stderr().write_all(&stderr)?;
        ensure!(status.success(), "{} failed ({status})", self.name);
        Ok(())
    }

    fn build_test_command(&self, cargo: Command, binary: &Path) -> Command {
        let mut command = build_command("", cargo, &self.cargo_args);
        command.args(&self.harness_args).env("WEIR_BIN", binary);
        if env::var_os("RUST_TEST_THREADS").is_none() {
            command.env("RUST_TEST_THREADS", self.thread_count.to_string());
        }
        command
    }
}
