//! Runs the `weir` binary as an operator would.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{
    Cluster, DEFAULT_TIMEOUT, Metrics, PortBlock, Process, create_temp_dir, get_weir_binary, toolchain, wait_until,
};

/// A running proxy with its own ports and state directory, killed when this is dropped.
pub struct Weir {
    process: Process,
    builder: WeirBuilder,
}

pub struct WeirBuilder {
    upstream: Vec<String>,
    config: Option<String>,
    args: Vec<String>,
    binary: &'static Path,
    wrapper: Vec<String>,
    bootstrap: SocketAddr,
    has_broker_ports: bool,
    env: Vec<(String, String)>,
    ports: PortBlock,
    dir: TempDir,
}

impl Weir {
    /// Starts a proxy for `cluster`, with `config` appended to its config file.
    pub fn start(cluster: &Cluster, config: &str) -> Self {
        Self::builder(&cluster.addresses()).config(config).start()
    }

    /// Starts a proxy for `cluster` with `--upstream` and no config file.
    pub fn without_config(cluster: &Cluster) -> Self {
        Self::builder(&[cluster.bootstrap()]).start()
    }

    /// `upstream` holds socket addresses, or text such as `localhost:9092`.
    pub fn builder(upstream: &[impl ToString]) -> WeirBuilder {
        let ports = PortBlock::reserve();
        WeirBuilder {
            upstream: upstream.iter().map(ToString::to_string).collect(),
            config: None,
            args: vec!["run".into()],
            binary: get_weir_binary(),
            wrapper: Vec::new(),
            bootstrap: ports.address(BOOTSTRAP_PORT_INDEX),
            has_broker_ports: true,
            env: Vec::new(),
            ports,
            dir: create_temp_dir(),
        }
    }

    /// Returns a `weir` command without arguments or inherited `WEIR_` and `AWS_` variables.
    pub fn build_command() -> Command {
        Self::build_isolated_command(get_weir_binary())
    }

    /// Like [`Self::build_command`], for `program`.
    pub fn build_isolated_command(program: &Path) -> Command {
        let mut command = Command::new(program);
        toolchain::remove_env_with_prefix(&mut command, "WEIR_");
        toolchain::isolate_from_aws(&mut command);
        command.stdin(Stdio::null());
        command
    }

    pub fn bootstrap(&self) -> SocketAddr {
        self.builder.bootstrap()
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.builder.ports.address(ADMIN_PORT_INDEX)
    }

    /// Returns the address at which weir serves broker `id`.
    pub fn broker_address(&self, id: i32) -> SocketAddr {
        self.builder.ports.address(FIRST_BROKER_PORT_INDEX + (id % i32::from(BROKER_PORT_COUNT)) as u16)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.builder.state_dir()
    }

    pub fn config_file(&self) -> PathBuf {
        self.builder.config_file()
    }

    /// Returns the contents of this proxy's config file with `text` appended.
    pub fn render_config(&self, text: &str) -> String {
        self.builder.render_config(text)
    }

    /// Runs a `weir` subcommand against this proxy. Returns standard output on success and standard error on failure.
    pub fn run_cli(&self, args: &[&str]) -> Result<String, String> {
        let mut command = Self::build_isolated_command(self.builder.binary);
        command.args(args).env("WEIR_ADMIN", self.admin_address().to_string()).env("WEIR__STATE_DIR", self.state_dir());
        Self::capture_output(command.env("USER", "operator").envs(self.builder.env.iter().cloned()))
    }

    /// Returns the output of `weir top --json` with `args`.
    #[track_caller]
    pub fn get_status(&self, args: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.run_cli(&[&["top", "--json"], args].concat()).unwrap()).unwrap()
    }

    /// Runs `weir doctor` with this proxy's config file and wrapper, and returns its output. `Err` means that a check
    /// failed.
    pub fn run_doctor(&self) -> Result<String, String> {
        let mut doctor = self.builder.build_command();
        let output =
            doctor.args(["doctor", "--config"]).arg(self.config_file()).envs(self.builder.env.iter().cloned()).output();
        let output = output.expect("failed to run the command");
        let output_text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() { Ok(output_text) } else { Err(output_text) }
    }

    /// Waits until a connection has been closed for `reason`.
    #[track_caller]
    pub fn wait_for_close(&self, reason: &str) {
        let count_closed = || self.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", reason)]);
        wait_until(&format!("a connection to be closed for {reason}"), || count_closed() > 0.0);
    }

    pub fn capture_output(command: &mut Command) -> Result<String, String> {
        let output = command.output().expect("failed to run the command");
        let text = |bytes| String::from_utf8(bytes).expect("the output is not UTF-8");
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// Sends a GET request to the admin port and returns the status and body.
    pub fn http_get(&self, path: &str) -> io::Result<(u16, String)> {
        let mut stream = TcpStream::connect(self.admin_address())?;
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let parsed = response
            .split_once("\r\n\r\n")
            .and_then(|(head, body)| Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned())));
        parsed.ok_or_else(|| io::Error::other(format!("not HTTP: {response:?}")))
    }

    pub fn scrape_metrics(&self) -> Metrics {
        let (status, text) = self.http_get("/metrics").expect("GET /metrics failed");
        assert_eq!(status, 200, "{text}");
        Metrics::parse(text)
    }

    /// Returns standard error so far, across restarts, including the lines that are still queued for the log writer.
    pub fn read_log(&self) -> String {
        let is_writer_running = || {
            let threads = fs::read_dir(format!("/proc/{}/task", self.process.id())).into_iter().flatten().flatten();
            let mut statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
            statuses.any(|status| status.contains("(log-writer) R") || status.contains("(log-writer) D"))
        };
        wait_until("the log writer to be idle", || !is_writer_running());
        self.process.read_log()
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Sends SIGSTOP or SIGCONT. The kernel still accepts connections and data for a suspended proxy.
    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.process.send_signal(if is_suspended { Signal::STOP } else { Signal::CONT });
    }

    /// Sends SIGTERM and does not wait.
    pub fn terminate_process(&mut self) {
        self.process.send_sigterm();
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self, timeout: Duration) -> ExitStatus {
        self.process.wait_for_exit(timeout)
    }

    pub fn kill_process(&mut self) {
        self.process.kill();
    }

    /// Kills the proxy if it is running, and starts it with the same settings, ports and state.
    pub fn restart_process(&mut self) {
        self.relaunch_process();
        self.wait_until_ready();
    }

    /// Like [`Self::restart_process`], with a config file that ends with `text`.
    pub fn restart_with_config(&mut self, text: &str) {
        self.builder.config = Some(text.to_owned());
        self.restart_process();
    }

    /// Stops the proxy with SIGTERM, and starts `binary` with the same settings, ports and state.
    pub fn restart_with_binary(&mut self, binary: &'static Path) {
        self.terminate_process();
        assert!(self.wait_for_exit(DEFAULT_TIMEOUT).success(), "{}", self.read_log());
        self.builder.binary = binary;
        self.restart_process();
    }

    /// Like [`Self::restart_process`], without waiting for readiness.
    pub fn relaunch_process(&mut self) {
        self.kill_process();
        self.process = self.builder.spawn_process();
    }

    pub fn is_ready(&mut self) -> bool {
        self.process.assert_running();
        self.http_get("/readyz").is_ok_and(|(status, _)| status == 200)
    }

    /// Inserts `pages`, each with its range of ages in seconds, and restarts the proxy.
    pub fn insert_usage_history(&mut self, pages: impl IntoIterator<Item = (Range<i64>, Vec<u8>)>) {
        self.kill_process();
        let (mut database, now) = (self.open_usage_database(), jiff::Timestamp::now().as_second());
        let transaction = database.transaction().expect("the usage database failed");
        for (id, (age_seconds, page)) in pages.into_iter().enumerate() {
            let name = format!("{}-{}-{id}", now - age_seconds.end, now - age_seconds.start);
            transaction
                .execute("INSERT INTO page (name, content) VALUES (?1, ?2)", (name, page))
                .expect("failed to insert a usage page");
        }
        transaction.commit().expect("the usage database failed");
        self.restart_process();
    }

    pub fn open_usage_database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.state_dir().join("usage.db")).expect("the usage database failed")
    }

    fn wait_until_ready(&mut self) {
        wait_until("weir to be ready", || self.is_ready());
    }
}

impl WeirBuilder {
    /// Uses a config file that ends with `text`. The generated settings are dotted top-level keys, so `text` may start
    /// with further top-level keys (`window`, `listen.advertised_host`) before any table.
    pub fn config(mut self, text: &str) -> Self {
        self.config = Some(text.to_owned());
        self
    }

    /// Runs `binary`, for the proxy and its commands, instead of the binary under test.
    pub fn with_binary(mut self, binary: &'static Path) -> Self {
        self.binary = binary;
        self
    }

    /// Sets resource limits. `limits` are arguments of `prlimit`.
    pub fn with_resource_limits(self, limits: &str) -> Self {
        self.with_wrapper(["prlimit"].into_iter().chain(limits.split(' ')).map(String::from).collect())
    }

    /// Runs weir through `wrapper`, a command that executes its arguments, such as one from
    /// [`NetworkNamespace`](crate::NetworkNamespace).
    pub fn with_wrapper(mut self, wrapper: Vec<String>) -> Self {
        self.wrapper = wrapper;
        self
    }

    /// Sets the bootstrap address, which defaults to a reserved port on 127.0.0.1.
    pub fn listen_at(mut self, bootstrap: &str) -> Self {
        self.bootstrap = bootstrap.parse().expect("bootstrap is not a socket address");
        self
    }

    /// Leaves `listen.broker_ports` unset.
    pub fn with_single_port(mut self) -> Self {
        self.has_broker_ports = false;
        self
    }

    /// Replaces the `run` argument. Environment variables override the file's ports and state directory, and a flag
    /// overrides its upstream.
    pub fn args(mut self, args: &[impl ToString]) -> Self {
        self.args = args.iter().map(ToString::to_string).collect();
        self
    }

    pub fn bootstrap(&self) -> SocketAddr {
        self.bootstrap
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Adds environment variables, such as [`Sts::env`](crate::Sts::env). The last value given wins.
    pub fn envs(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.env.extend(variables);
        self
    }

    /// Starts the proxy and waits for `/readyz`.
    pub fn start(self) -> Weir {
        let mut weir = Weir { process: self.spawn_process(), builder: self };
        weir.wait_until_ready();
        weir
    }

    fn build_command(&self) -> Command {
        let Some((program, args)) = self.wrapper.split_first() else {
            return Weir::build_isolated_command(self.binary);
        };
        let mut command = Weir::build_isolated_command(Path::new(program));
        command.args(args).arg(self.binary);
        command
    }

    fn spawn_process(&self) -> Process {
        let mut command = self.build_command();
        command.args(&self.args);
        if let Some(text) = &self.config {
            fs::write(self.config_file(), self.render_config(text))
                .expect("failed to write to the temporary directory");
            command.arg("--config").arg(self.config_file());
        } else {
            command.arg("--upstream").arg(self.upstream.join(","));
            for (key, value) in self.settings() {
                command.env(format!("WEIR__{}", key.replace('.', "__").to_uppercase()), value);
            }
        }
        command.envs(self.env.iter().cloned());
        Process::spawn("weir", &mut command, &self.dir.path().join("stderr"))
    }

    fn settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        let port = |index| self.ports.address(index).port();
        let broker_ports =
            ("listen.broker_ports", format!("{}-{}", port(FIRST_BROKER_PORT_INDEX), port(PortBlock::COUNT - 1)));
        let settings = [
            ("state_dir", self.state_dir().display().to_string()),
            ("listen.bootstrap", self.bootstrap.to_string()),
            ("admin.listen", self.ports.address(ADMIN_PORT_INDEX).to_string()),
        ];
        settings.into_iter().chain(self.has_broker_ports.then_some(broker_ports))
    }

    fn render_config(&self, text: &str) -> String {
        let settings: String = self.settings().map(|(key, value)| format!("{key} = {value:?}\n")).collect();
        format!("{settings}upstream.bootstrap = {:?}\n{text}\n", self.upstream)
    }

    fn config_file(&self) -> PathBuf {
        self.dir.path().join("weir.toml")
    }

    fn state_dir(&self) -> PathBuf {
        self.dir.path().join("state")
    }
}

// Indexes into the proxy's port block. The broker port range has the default length.
const BOOTSTRAP_PORT_INDEX: u16 = 0;
const ADMIN_PORT_INDEX: u16 = 1;
const FIRST_BROKER_PORT_INDEX: u16 = 2;
const BROKER_PORT_COUNT: u16 = PortBlock::COUNT - FIRST_BROKER_PORT_INDEX;
