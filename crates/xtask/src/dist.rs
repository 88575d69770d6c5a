//! `cargo xtask dist`: builds a static archive for each architecture, the chart's package and their checksums.
//!
//! With equal sources and toolchains, the outputs do not depend on the time, the user or the checkout's path.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, iter};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use weir_tests::{create_temp_dir, toolchain};

use crate::command::{build_cargo_command, build_command, get_project_path, run_step};

#[derive(clap::Args)]
pub struct DistOptions {
    /// Comma-separated architectures to build
    #[arg(long = "arch", value_name = "ARCH", value_delimiter = ',', default_value = "amd64,arm64")]
    architectures: Vec<Architecture>,
    /// Cargo's target directory for the release builds [default: target]
    #[arg(long, value_name = "DIRECTORY")]
    target_dir: Option<PathBuf>,
    /// Also unpack each archive and run throttling tests on its binary, with qemu-user for another architecture
    #[arg(long)]
    test: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Architecture {
    Amd64,
    Arm64,
}

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CHART_DIRECTORY: &str = "deploy/helm/weir";
/// Copied beside the binary, under their file names.
const ARCHIVE_FILES: [&str; 5] = [
    "LICENSE",
    "CHANGELOG.md",
    "deploy/weir.schema.json",
    "deploy/systemd/weir.service",
    "deploy/systemd/weir.sysusers",
];
/// Real clients and brokers: in plaintext, with TLS to clients, and with TLS and IAM to a broker found by host name.
const SMOKE_TESTS: [&str; 4] = [
    "throttling_rates::saturating_producers_are_limited_without_errors",
    "throttling_rates::saturating_consumer_reads_all_partitions_at_quota",
    "identity_tls::mtls_clients_are_throttled_by_certificate_principal",
    "deploy::ecs::sidecar_signs_with_task_role_and_charges_quota",
];

pub fn build_distribution(options: &DistOptions) -> Result<()> {
    check_prerequisites(options)?;
    let timestamp = get_source_timestamp()?;
    let project_target_directory = get_project_path("").canonicalize()?.join("target");
    let output_directory = project_target_directory.join("dist");
    let target_directory = path::absolute(options.target_dir.as_ref().unwrap_or(&project_target_directory))?;
    if output_directory.exists() {
        fs::remove_dir_all(&output_directory)?;
    }
    fs::create_dir_all(&output_directory)?;

    let mut file_names = vec![package_chart(timestamp, &output_directory)?];
    for architecture in &options.architectures {
        let binary = build_static_binary(*architecture, &target_directory)?;
        file_names.push(create_archive(*architecture, &binary, timestamp, &output_directory)?);
    }
    let checksums = capture_stdout(Command::new("sha256sum").args(&file_names).current_dir(&output_directory))?;
    fs::write(output_directory.join("SHA256SUMS"), &checksums)?;
    eprint!("==> {}\n{checksums}", output_directory.display());

    for (architecture, file_name) in iter::zip(&options.architectures, &file_names[1..]).filter(|_| options.test) {
        test_archive(*architecture, &output_directory.join(file_name))?;
    }
    Ok(())
}

impl Architecture {
    /// Returns the name that Debian and container images use, and the one that Rust, GCC and QEMU use.
    fn get_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Amd64 => ("amd64", "x86_64"),
            Self::Arm64 => ("arm64", "aarch64"),
        }
    }

    fn is_native(self) -> bool {
        self.get_names().1 == env::consts::ARCH
    }

    fn get_rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.get_names().1)
    }

    fn get_c_compiler(self) -> String {
        if self.is_native() { "cc".into() } else { format!("{}-linux-gnu-gcc", self.get_names().1) }
    }

    fn get_emulator(self) -> Option<String> {
        (!self.is_native()).then(|| format!("qemu-{}", self.get_names().1))
    }

    fn get_archive_stem(self) -> String {
        format!("weir-{VERSION}-linux-{}", self.get_names().0)
    }
}

/// Reports everything that is missing at once, before a build that takes minutes.
fn check_prerequisites(options: &DistOptions) -> Result<()> {
    let is_installed = |program: &str| capture_stdout(Command::new(program).arg("--version")).is_ok();
    let prints_existing_path = |program: &str, args: &[&str]| {
        let output = capture_stdout(Command::new(program).args(args).current_dir(get_project_path("")));
        output.is_ok_and(|path| Path::new(path.trim()).is_absolute() && Path::new(path.trim()).exists())
    };
    let mut missing = Vec::new();
    for (program, package) in [("tar", "tar"), ("gzip", "gzip"), ("sha256sum", "coreutils"), ("readelf", "binutils")] {
        if !is_installed(program) {
            missing.push(format!("{program}: apt-get install {package}"));
        }
    }
    if !is_installed("micromamba") && capture_stdout(Command::new("helm").arg("version")).is_err() {
        missing.push("helm: install Helm 4, or micromamba".into());
    }
    for architecture in &options.architectures {
        let (target, compiler) = (architecture.get_rust_target(), architecture.get_c_compiler());
        if !prints_existing_path("rustc", &["--print", "target-libdir", "--target", &target]) {
            missing.push(format!("Rust's standard library for {target}: rustup target add {target}"));
        }
        if !prints_existing_path(&compiler, &["-print-file-name=libc.a"]) {
            let (debian_name, gnu_name) = architecture.get_names();
            let packages = match architecture.is_native() {
                true => "gcc libc6-dev".into(),
                false => format!("gcc-{}-linux-gnu libc6-dev-{debian_name}-cross", gnu_name.replace('_', "-")),
            };
            missing.push(format!("{compiler} with a static C library: apt-get install {packages}"));
        }
        if let Some(emulator) = architecture.get_emulator().filter(|emulator| options.test && !is_installed(emulator)) {
            missing.push(format!("{emulator}: apt-get install qemu-user"));
        }
    }
    ensure!(missing.is_empty(), "missing prerequisites, with the commands for Debian:\n  {}", missing.join("\n  "));
    Ok(())
}

/// Returns the modification time of archived files, in Unix seconds: `SOURCE_DATE_EPOCH`, or the last commit's time.
fn get_source_timestamp() -> Result<u64> {
    let text = env::var("SOURCE_DATE_EPOCH").or_else(|_| {
        capture_stdout(&mut build_command("", Command::new("git"), "log -1 --format=%ct"))
            .context("cannot read the last commit's time; outside a git checkout, set SOURCE_DATE_EPOCH")
    })?;
    text.trim().parse().with_context(|| format!("SOURCE_DATE_EPOCH must be a number of seconds, not {text:?}"))
}

/// Links and strips as `deploy/Dockerfile` does.
fn build_static_binary(architecture: Architecture, target_directory: &Path) -> Result<PathBuf> {
    let target = architecture.get_rust_target();
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let flags = [
        "-Ctarget-feature=+crt-static".into(),
        format!("--remap-path-prefix={}=/cargo", cargo_home.context("neither CARGO_HOME nor HOME is set")?.display()),
        format!("--remap-path-prefix={}=/target", target_directory.display()),
    ];
    let mut cargo = build_cargo_command(&format!("build --locked --release --bin weir --target {target} --target-dir"));
    cargo.arg(target_directory).env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo.env("CARGO_PROFILE_RELEASE_STRIP", "symbols");
    // Setting the host's linker would also rebuild the build scripts, which the architectures share.
    if !architecture.is_native() {
        let variable = format!("CARGO_TARGET_{}_LINKER", target.replace('-', "_").to_uppercase());
        cargo.env(variable, architecture.get_c_compiler());
    }
    run_step(&target, cargo)?;

    let binary = target_directory.join(target).join("release/weir");
    let headers = capture_stdout(Command::new("readelf").args(["--program-headers", "--dynamic"]).arg(&binary))?;
    if headers.contains("INTERP") || headers.contains("NEEDED") {
        bail!("{} is not statically linked:\n{headers}", binary.display());
    }
    Ok(binary)
}

/// Returns the archive's file name.
fn create_archive(
    architecture: Architecture,
    binary: &Path,
    timestamp: u64,
    output_directory: &Path,
) -> Result<String> {
    let (staging_directory, stem) = (create_temp_dir(), architecture.get_archive_stem());
    for file in ARCHIVE_FILES.map(get_project_path).into_iter().chain([binary.into()]) {
        let name = file.file_name().context("an archived path has no file name")?;
        stage_path(&file, &staging_directory.path().join(&stem).join(name), timestamp)?;
    }
    let file_name = format!("{stem}.tar.gz");
    let mut tar = Command::new("tar");
    tar.args("--create --format=ustar --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX".split(' '));
    tar.args([&format!("--mtime=@{timestamp}"), "--use-compress-program=gzip --best --no-name", "--file"]);
    tar.arg(output_directory.join(&file_name)).arg(&stem).current_dir(&staging_directory);
    run_step(&file_name, tar)?;
    Ok(file_name)
}

/// Returns the package's file name.
fn package_chart(timestamp: u64, output_directory: &Path) -> Result<String> {
    let (staging_directory, file_name) = (create_temp_dir(), format!("weir-{VERSION}.tgz"));
    stage_path(&get_project_path(CHART_DIRECTORY), staging_directory.path(), timestamp)?;
    let mut helm = toolchain::build_program_command("helm");
    helm.args(["package", "--version", VERSION, "--app-version", VERSION, "--destination"]);
    helm.arg(output_directory).arg(staging_directory.path());
    run_step(&file_name, helm)?;
    Ok(file_name)
}

/// Copies a file or a directory, and sets each file's modification time, which Helm stores in a package.
fn stage_path(source: &Path, destination: &Path, timestamp: u64) -> Result<()> {
    if source.is_dir() {
        return fs::read_dir(source)?.try_for_each(|entry| {
            let name = entry?.file_name();
            stage_path(&source.join(&name), &destination.join(&name), timestamp)
        });
    }
    destination.parent().map(fs::create_dir_all).transpose()?;
    fs::copy(source, destination).with_context(|| format!("cannot copy {}", source.display()))?;
    Ok(File::open(destination)?.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(timestamp))?)
}

fn test_archive(architecture: Architecture, archive: &Path) -> Result<()> {
    let directory = create_temp_dir();
    capture_stdout(
        Command::new("tar").args(["--extract", "--strip-components=1", "--file"]).arg(archive).current_dir(&directory),
    )?;
    let mut binary = directory.path().join("weir");
    if let Some(emulator) = architecture.get_emulator() {
        binary.set_file_name("emulated-weir");
        fs::write(&binary, format!("#!/bin/sh\nexec {emulator} \"${{0%/*}}/weir\" \"$@\"\n"))?;
        fs::set_permissions(&binary, Permissions::from_mode(0o755))?;
    }
    let mut cargo = build_cargo_command("test --workspace --test suite -- --exact --test-threads=1");
    cargo.args(SMOKE_TESTS).env("WEIR_BIN", binary);
    run_step(&format!("tests of {}", architecture.get_archive_stem()), cargo)
}

fn capture_stdout(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn archive_is_reproducible_and_keeps_binary_executable() {
        let archives = [0o700, 0o775].map(|mode| {
            let directory = create_temp_dir();
            let binary = directory.path().join("weir");
            fs::write(&binary, "binary").unwrap();
            fs::set_permissions(&binary, Permissions::from_mode(mode)).unwrap();
            let file_name = create_archive(Architecture::Arm64, &binary, 86_400, directory.path()).unwrap();
            let mut tar = Command::new("tar");
            let listing = capture_stdout(tar.args(["--utc", "-tvf", &file_name]).current_dir(&directory)).unwrap();
            let entry = listing.lines().find(|line| line.ends_with("-linux-arm64/weir")).unwrap();
            assert!(entry.starts_with("-rwxr-xr-x 0/0") && entry.contains("1970-01-02"), "{listing}");
            fs::read(directory.path().join(file_name)).unwrap()
        });
        assert!(archives[0] == archives[1]);
    }

    /// The test harness succeeds if a filter matches no test.
    #[test]
    fn smoke_tests_exist() {
        for (module, function) in SMOKE_TESTS.iter().filter_map(|name| name.rsplit_once("::")) {
            let path = get_project_path(&format!("tests/suite/{}.rs", module.replace("::", "/")));
            assert!(fs::read_to_string(path).unwrap().contains(&format!("#[test]\nfn {function}()")), "{function}");
        }
    }
}
