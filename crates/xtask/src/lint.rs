//! Formatting, lint and licence checks for every language in the repository.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use weir_tests::toolchain;

use crate::command::{build_cargo_command, build_command, run_step};

pub fn run_lints() -> Result<()> {
    for (tool, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        let is_installed = build_cargo_command(tool).arg("--version").output()?.status.success();
        ensure!(is_installed, "{component} is not installed; run `rustup component add {component}`");
    }
    run_step("rustfmt", build_cargo_command("fmt --all --check"))?;
    check_gofmt()?;

    let ruff = || toolchain::build_python_command("ruff");
    let node_tool = |name| toolchain::build_node_command(&toolchain::install_node_modules().join(".bin").join(name));
    let program = toolchain::build_program_command;
    let page = "crates/weir-admin/page";
    for (name, directory, command, args) in [
        ("ruff format", "tests/python", ruff(), "format --check"),
        ("ruff check", "tests/python", ruff(), "check"),
        ("go vet", "tests/go", Command::new("go"), "vet ."),
        ("eslint", "tests/node", node_tool("eslint"), "."),
        ("prettier, console", page, node_tool("prettier"), "--check --log-level warn . !index.html"),
        ("eslint, console", page, node_tool("eslint"), "."),
        ("tsc, console", page, node_tool("tsc"), "--project ."),
        ("shellcheck", "", program("shellcheck"), ".ci/run tests/containers/run tests/containers/kafka"),
        ("cargo deny", "", program("cargo-deny"), "--workspace check licenses bans sources"),
    ] {
        run_step(name, build_command(directory, command, args))?;
    }
    run_step("clippy", build_cargo_command("clippy --workspace --all-targets -- -D warnings"))
}

/// `gofmt -l` exits with 0 even if it lists unformatted files, so this checks its output.
fn check_gofmt() -> Result<()> {
    eprintln!("==> gofmt");
    let output = build_command("tests/go", Command::new("gofmt"), "-l .").output().context("cannot run gofmt")?;
    let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    ensure!(output.status.success() && text.is_empty(), "gofmt failed:\n{text}");
    Ok(())
}
