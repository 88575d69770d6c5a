//! JVM ahead-of-time caches (JEP 483), which halve the CPU time that a broker or a Java client needs to start.
//!
//! Brokers and clients have separate caches, because a JVM loads every class in its cache at start-up.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::broker::ClusterOptions;
use crate::system::cache::get_or_build;
use crate::{Cluster, toolchain};

const BROKER_CACHE_FILE: &str = "broker.aot";
const CLIENT_CACHE_FILE: &str = "client.aot";

/// Returns a `java` command that runs the client driver or Kafka tool `main_class`.
pub(crate) fn build_client_command(main_class: &str) -> Command {
    build_command("AOTCache", &CACHE_DIR.join(CLIENT_CACHE_FILE), main_class)
}

/// Returns a `java` command that runs a broker. With `output_dir`, the JVM writes a cache there when it exits.
pub(super) fn build_broker_command(output_dir: Option<&Path>) -> Command {
    match output_dir {
        Some(dir) => build_command("AOTCacheOutput", &dir.join(BROKER_CACHE_FILE), "weir.Broker"),
        None => build_command("AOTCache", &CACHE_DIR.join(BROKER_CACHE_FILE), "weir.Broker"),
    }
}

fn build_command(option: &str, cache_file: &Path, main_class: &str) -> Command {
    let mut java = toolchain::build_java_command(toolchain::get_class_path());
    java.arg(format!("-XX:{option}={}", cache_file.display())).arg(main_class);
    java
}

/// A cache is valid for one JVM build, class path and set of flags.
static CACHE_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
    let inputs = [
        toolchain::get_class_path().as_encoded_bytes().to_vec(),
        toolchain::query_version("java").unwrap_or_default().into_bytes(),
        toolchain::JVM_FLAGS.concat().into_bytes(),
    ];
    get_or_build("aot", &inputs, run_training)
});

/// Runs `weir.Training` against a new broker. Both JVMs write their caches to `dir` when they exit.
fn run_training(dir: &Path) {
    let options = ClusterOptions { aot_output_dir: Some(dir.to_owned()), ..ClusterOptions::default() };
    let mut cluster = Cluster::start_with_options(&[1], options);
    let mut client = build_command("AOTCacheOutput", &dir.join(CLIENT_CACHE_FILE), "weir.Training");
    // A driver stops at the end of its standard input, so the pipe stays open.
    let (stdin, _stdin_writer) = std::io::pipe().expect("failed to create a pipe");
    toolchain::run_command(client.arg(cluster.bootstrap().to_string()).stdin(stdin));
    cluster.stop_broker(1);
    for name in [BROKER_CACHE_FILE, CLIENT_CACHE_FILE] {
        assert!(dir.join(name).exists(), "the training run did not write {name} in {}", dir.display());
    }
}
