//! Development tasks. Each task downloads and builds its own dependencies.

mod command;
mod demo;
mod demo_msk;
mod demo_overload;
mod dist;
#[cfg(test)]
mod imports;
mod lint;
mod schema;
mod test;

use std::process::Command;

use clap::{Parser, ValueEnum};
use weir_tests::toolchain;

use crate::command::{build_cargo_command, run_step};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Test, demonstrate, benchmark or package weir")]
enum Task {
    /// Check formatting and lints, then run the tests
    Test(test::TestOptions),
    /// Start Kafka and weir, and show one producer over its quota and one within it
    Demo {
        /// Run another scenario instead
        scenario: Option<Scenario>,
    },
    /// Build the image and run the Compose file with podman, using local substitutes for the base images. Needs root
    Containers,
    /// Fuzz each parser in turn. Needs cargo-fuzz
    Fuzz {
        /// Fuzzing time per target
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Build static archives, the Helm chart's package and their checksums in target/dist
    Dist(dist::DistOptions),
    /// Write the generated files in deploy/: the JSON schemas, and the chart's copy of the alert rules
    Schema,
    /// Run a benchmark; `cargo xtask bench --help` lists them
    #[command(disable_help_flag = true)]
    Bench {
        /// Passed to weir-bench
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

#[derive(Clone, ValueEnum)]
enum Scenario {
    /// AWS's multi-tenant example, on a mock Amazon MSK cluster
    Msk,
    /// A quiet client's latency on a saturated broker, with and without overload control
    Overload,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test(options) => test::run_tests(&options),
        Task::Demo { scenario: None } => demo::run_demo(),
        Task::Demo { scenario: Some(Scenario::Msk) } => demo_msk::run_demo(),
        Task::Demo { scenario: Some(Scenario::Overload) } => demo_overload::run_demo(),
        Task::Containers => {
            let mut script = Command::new("unshare");
            script.arg("--net").arg(toolchain::get_source_path("containers/run")).arg(toolchain::fetch_kafka_jars());
            script.arg(toolchain::build_program_command("docker-compose").get_program());
            run_step("containers", script)
        }
        Task::Fuzz { seconds } => {
            ["requests", "responses", "logins", "text", "pages", "config", "state"].into_iter().try_for_each(|target| {
                // Sanitizers need a nightly compiler, and the workspace has no unsafe code for them to check.
                let options = format!("-max_total_time={seconds} -timeout=5 -max_len=4096 -malloc_limit_mb=64");
                let run = format!("fuzz run --sanitizer none --dev --fuzz-dir crates/weir-fuzz {target} -- {options}");
                let mut fuzz = build_cargo_command(&run);
                fuzz.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1");
                run_step(target, fuzz)
            })
        }
        Task::Dist(options) => dist::build_distribution(&options),
        Task::Schema => schema::write_schemas(),
        Task::Bench { arguments } => {
            let mut bench = build_cargo_command("run --release --package weir-bench --");
            bench.args(arguments);
            run_step("benchmark", bench)
        }
    }
}
