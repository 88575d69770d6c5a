//! Locates or builds the `weir` binary under test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::toolchain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuildProfile {
    /// Uses the features of the whole workspace, to share compiled dependencies with the tests.
    Dev,
    /// Uses the features of the shipped binary.
    Release,
}

/// Returns the binary that `WEIR_BIN` names. Otherwise builds one, once per process, in the caller's profile.
pub fn get_weir_binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let profile = if cfg!(debug_assertions) { BuildProfile::Dev } else { BuildProfile::Release };
        env::var_os("WEIR_BIN").map_or_else(|| build_weir(profile), PathBuf::from)
    });
    &BINARY
}

/// Runs `cargo build` and returns the path of the binary.
pub fn build_weir(profile: BuildProfile) -> PathBuf {
    let profile_args = match profile {
        BuildProfile::Dev => ["--workspace", "--bin", "weir"],
        BuildProfile::Release => ["--release", "--package", "weir"],
    };
    let output = Command::new(env!("CARGO"))
        .args(["build", "--message-format=json-render-diagnostics"])
        .args(profile_args)
        .current_dir(toolchain::get_source_path(".."))
        .stderr(Stdio::inherit())
        .output()
        .expect("failed to run cargo");
    assert!(output.status.success(), "cargo build {profile_args:?} failed");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .find_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
        .expect("cargo reported no executable")
}
