//! Builds and runs the external commands of a task.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use weir_tests::toolchain;

/// Resolves `path` relative to the workspace root.
pub fn get_project_path(path: &str) -> PathBuf {
    toolchain::get_source_path("..").join(path)
}

/// Adds the space-separated `args` to `command`, and runs it in `directory`, relative to the workspace root.
pub fn build_command(directory: &str, mut command: Command, args: &str) -> Command {
    command.args(args.split(' ')).current_dir(get_project_path(directory));
    command
}

pub fn build_cargo_command(args: &str) -> Command {
    build_command("", Command::new(env!("CARGO")), args)
}

pub fn run_step(name: &str, mut command: Command) -> Result<()> {
    eprintln!("==> {name}");
    let status = command.status().with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}
