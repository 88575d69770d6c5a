//! Installs Kafka's jars, the client drivers' dependencies and other programs, each on first use.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs};

use super::cache::get_or_build;
use super::process::get_temp_root;

/// A program that must be installed before the tests can install the rest.
#[derive(Debug, thiserror::Error)]
#[error("{program} {min_version} or later is required but was not found on the PATH; see tests/README.md")]
pub struct MissingPrerequisite {
    program: &'static str,
    min_version: &'static str,
}

/// Checks the prerequisites of brokers and Java clients.
pub fn check_java() -> Result<(), MissingPrerequisite> {
    check_version("java", JAVA_VERSION)?;
    check_version("javac", JAVA_VERSION)?;
    check_version("mvn", "3.10")
}

/// Checks the prerequisites of the Python clients and ruff.
pub fn check_python() -> Result<(), MissingPrerequisite> {
    check_version("python3", include_str!("../../../.python-version").trim())
}

/// Checks the prerequisites of the Go clients and kafkajs.
pub fn check_go_and_node() -> Result<(), MissingPrerequisite> {
    check_version("go", "1.27")?;
    check_version("node", "26")?;
    check_version("npm", "11")
}

/// Returns a `java` command without a main class.
pub(crate) fn build_java_command(class_path: &OsStr) -> Command {
    let mut java = Command::new("java");
    isolate_from_aws(&mut java);
    // Compression codecs extract native libraries here, and a killed JVM does not remove them.
    java.arg(format!("-Djava.io.tmpdir={}", get_temp_root().display()));
    java.args(JVM_FLAGS).arg("-cp").arg(class_path);
    java
}

/// Returns the class path with `java/weir` and the jars of `java/pom.xml`.
pub(crate) fn get_class_path() -> &'static OsStr {
    static CLASS_PATH: LazyLock<OsString> = LazyLock::new(|| {
        let jars = fetch_kafka_jars().join("*");
        env::join_paths([build_driver_jar(&jars), jars]).expect("the cache path contains a colon")
    });
    &CLASS_PATH
}

/// Returns a command for a program in the Python virtual environment: `python` or `ruff`.
pub fn build_python_command(name: &str) -> Command {
    static VENV_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        check_python().unwrap_or_else(|error| panic!("{error}"));
        let requirements = get_source_path("python/requirements.txt");
        let script = "import sys; print(sys.executable, sys.version)";
        let interpreter = capture_stdout(Command::new("python3").args(["-c", script]));
        let inputs = [read_file(&requirements), interpreter.unwrap_or_default().into_bytes()];
        get_or_build("python", &inputs, |dir| {
            run_command(Command::new("python3").args(["-m", "venv"]).arg(dir));
            run_command(Command::new(dir.join("bin/pip")).args(["install", "-r"]).arg(&requirements));
        })
    });
    let mut command = Command::new(VENV_DIR.join("bin").join(name));
    isolate_from_aws(&mut command);
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

pub(crate) fn build_go_driver_command() -> Command {
    static OUTPUT_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        check_go_and_node().unwrap_or_else(|error| panic!("{error}"));
        let inputs: Vec<_> = list_source_files("go").iter().map(|path| read_file(path)).collect();
        get_or_build("go", &inputs, |dir| {
            let mut go = Command::new("go");
            run_command(go.args(["build", "-buildvcs=false", "-o"]).arg(dir).current_dir(get_source_path("go")));
        })
    });
    Command::new(OUTPUT_DIR.join("driver"))
}

/// Returns a command that runs `script` with the packages of `node/package.json`.
pub fn build_node_command(script: &Path) -> Command {
    let mut node = Command::new("node");
    node.arg(script).env("NODE_PATH", install_node_modules());
    node
}

/// Returns the `node_modules` directory.
pub fn install_node_modules() -> &'static Path {
    static MODULES_DIR: LazyLock<PathBuf> = LazyLock::new(|| {
        check_go_and_node().unwrap_or_else(|error| panic!("{error}"));
        let names = ["package.json", "package-lock.json"];
        let inputs = names.map(|name| read_file(&get_source_path("node").join(name)));
        let package_dir = get_or_build("node", &inputs, |dir| {
            for (name, contents) in names.iter().zip(&inputs) {
                fs::write(dir.join(name), contents).expect("failed to write to the cache directory");
            }
            run_command(
                Command::new("npm").args(["ci", "--ignore-scripts", "--no-audit", "--no-fund"]).current_dir(dir),
            );
        });
        package_dir.join("node_modules")
    });
    &MODULES_DIR
}

/// Returns a command for a program of `programs.txt`: from conda-forge if micromamba is installed, and
/// otherwise from the `PATH`.
pub fn build_program_command(name: &str) -> Command {
    static CONDA_DIR: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        query_version("micromamba")?;
        let spec_file = get_source_path("programs.txt");
        Some(get_or_build("programs", &[read_file(&spec_file)], |dir| {
            let mut micromamba = Command::new("micromamba");
            micromamba.args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--file",
            ]);
            run_command(micromamba.arg(&spec_file).arg("--prefix").arg(dir.join("env")));
        }))
    });
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = CONDA_DIR.iter().map(|dir| dir.join("env/bin")).chain(env::split_paths(&path));
    let program = dirs.map(|dir| dir.join(name)).find(|file| file.exists());
    Command::new(program.unwrap_or_else(|| panic!("{name} is required but was not found; see tests/README.md")))
}

/// Returns the directory with the Prometheus operator's definitions of PodMonitor and PrometheusRule.
pub(crate) fn fetch_prometheus_operator_crds() -> PathBuf {
    get_or_build("crds", &[PROMETHEUS_OPERATOR_MODULE.into()], |dir| {
        let mut go = Command::new("go");
        run_command(go.args(["mod", "download", "-json", PROMETHEUS_OPERATOR_MODULE]).current_dir(dir));
        let module: serde_json::Value =
            serde_json::from_str(&capture_stdout(&mut go).unwrap_or_default()).expect("invalid JSON");
        let source = Path::new(module["Dir"].as_str().expect("go reported no module directory"));
        for name in ["monitoring.coreos.com_podmonitors.yaml", "monitoring.coreos.com_prometheusrules.yaml"] {
            fs::write(dir.join(name), read_file(&source.join("example/prometheus-operator-crd").join(name)))
                .expect("failed to write to the cache directory");
        }
    })
}

/// Hides the developer's AWS credentials and the instance metadata service from `command`.
pub(crate) fn isolate_from_aws(command: &mut Command) {
    remove_env_with_prefix(command, "AWS_");
    command.envs(AWS_ISOLATION_ENV);
}

/// Removes the inherited environment variables whose names start with `prefix`.
pub(crate) fn remove_env_with_prefix(command: &mut Command, prefix: &str) {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
        command.env_remove(name);
    }
}

/// Resolves `path` relative to `tests/`.
pub fn get_source_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns the directory with the jars of `java/pom.xml`.
pub fn fetch_kafka_jars() -> PathBuf {
    fetch_jars("java/pom.xml", KAFKA_VERSION)
}

pub(crate) fn fetch_jars(pom: &str, kafka_version: &str) -> PathBuf {
    let pom = get_source_path(pom);
    get_or_build("kafka", &[read_file(&pom), kafka_version.into()], |dir| {
        check_java().unwrap_or_else(|error| panic!("{error}"));
        run_command(
            Command::new("mvn")
                .args(["--batch-mode", "--quiet", "dependency:copy-dependencies", "--file"])
                .arg(&pom)
                .arg(format!("-Dkafka.version={kafka_version}"))
                .arg(format!("-DoutputDirectory={}", dir.display())),
        );
    })
}

/// Compiles `java/weir` into a jar, because an AOT cache cannot hold classes from a directory.
fn build_driver_jar(class_path: &Path) -> PathBuf {
    let sources = list_source_files("java/weir");
    let mut inputs: Vec<_> = sources.iter().map(|path| read_file(path)).collect();
    inputs.push(class_path.as_os_str().as_encoded_bytes().to_vec());
    let output_dir = get_or_build("classes", &inputs, |dir| {
        let mut javac = Command::new("javac");
        // `-path`: the manifests of some of Kafka's dependencies list jars that are not needed.
        javac.args(["--release", JAVA_VERSION, "-Xlint:all,-path", "-Werror", "-proc:none", "-cp"]);
        run_command(javac.arg(class_path).arg("-d").arg(dir).args(&sources));
        run_command(Command::new("jar").args(["--create", "--file", "weir.jar", "weir"]).current_dir(dir));
    });
    output_dir.join("weir.jar")
}

fn list_source_files(dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(get_source_path(dir)).unwrap_or_else(|error| panic!("cannot list {dir}: {error}"));
    let mut files: Vec<_> = entries.map(|entry| entry.expect("failed to read a directory entry").path()).collect();
    files.sort();
    files
}

fn check_version(program: &'static str, min_version: &'static str) -> Result<(), MissingPrerequisite> {
    let is_supported = query_version(program).is_some_and(|text| parse_version(&text) >= parse_version(min_version));
    is_supported.ok_or(MissingPrerequisite { program, min_version })
}

/// Returns what `program` prints about its version, or `None` if it cannot run.
pub(crate) fn query_version(program: &str) -> Option<String> {
    capture_stdout(Command::new(program).arg(if program == "go" { "version" } else { "--version" }))
}

/// Returns the components of the first dotted number in `text`.
fn parse_version(text: &str) -> Vec<u32> {
    let mut words = text.split(|character: char| !character.is_ascii_digit() && character != '.');
    let version = words.find(|word| !word.is_empty()).unwrap_or_default();
    version.split('.').map_while(|component| component.parse().ok()).collect()
}

fn read_file(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

fn capture_stdout(command: &mut Command) -> Option<String> {
    let output = command.stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Panics with the output of `command` if it fails.
pub(crate) fn run_command(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?} failed:\n{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

/// The version of the default broker, the Java client and Kafka's tools.
pub(crate) const KAFKA_VERSION: &str = "4.4.0";
const JAVA_VERSION: &str = "25";
const PROMETHEUS_OPERATOR_MODULE: &str = "github.com/prometheus-operator/prometheus-operator@v0.96.0";

pub(crate) const AWS_ISOLATION_ENV: [(&str, &str); 3] = [
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_CONFIG_FILE", "/nonexistent/aws/config"),
    ("AWS_SHARED_CREDENTIALS_FILE", "/nonexistent/aws/credentials"),
];

/// Chosen for fast start-up, and for sharing two cores with other JVMs.
pub(crate) const JVM_FLAGS: &[&str] = &[
    "-Xms64m",
    "-Xmx768m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    // A killed JVM would leave its performance counters in the temporary directory.
    "-XX:-UsePerfData",
    // The JVM logs to standard output by default, where drivers write their events.
    "-Xlog:disable",
    "-Xlog:all=warning:stderr",
    // For the compression codecs.
    "--enable-native-access=ALL-UNNAMED",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_version_reads_first_dotted_number() {
        assert_eq!(parse_version("go version go1.27.5 linux/amd64"), [1, 27, 5]);
        assert_eq!(parse_version("openjdk 25-ea 2025-09-16"), [25]);
        assert!(parse_version("Python 3.9.2") < parse_version("3.15"));
    }
}
