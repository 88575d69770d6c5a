//! The target of the `cargo xtask` alias: builds `xtask` with `--workspace`, then executes it.
//!
//! `cargo run` resolves features for one package only, so running `xtask` directly would compile AWS-LC, SQLite and
//! kafka-protocol twice: once for `xtask`, and again for `weir` and the tests. This crate has no dependencies, and is
//! unnecessary once Cargo's `resolver.feature-unification` is stable.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::{env, io};

fn main() -> io::Result<ExitCode> {
    if !Command::new(env!("CARGO")).args(["build", "--workspace", "--bin", "xtask"]).status()?.success() {
        return Ok(ExitCode::FAILURE);
    }
    Err(Command::new(env::current_exe()?.with_file_name("xtask")).args(env::args_os().skip(1)).exec())
}
