//! A real Valkey or Redis server, for a fleet's store.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use redis::{Client, FromRedisValue, RedisResult};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{PortBlock, Process, create_temp_dir, wait_until};

const CONFIG_FILE: &str = "server.conf";

/// Persistence is disabled unless the settings enable it.
pub struct Valkey {
    process: Process,
    settings: Vec<String>,
    ports: PortBlock,
    dir: TempDir,
}

impl Valkey {
    /// `settings` are command-line arguments. `TLS_PORT` in them is replaced by the port of [`Self::tls_address`],
    /// and `BUS_PORT` by the cluster bus port.
    pub fn start(settings: &str) -> Self {
        Self::start_with_config("", settings)
    }

    pub fn start_sentinel(config: &str) -> Self {
        Self::start_with_config(config, "--sentinel")
    }

    fn start_with_config(config: &str, settings: &str) -> Self {
        let (ports, dir) = (PortBlock::reserve(), create_temp_dir());
        fs::write(dir.path().join(CONFIG_FILE), config).expect("failed to write to the temporary directory");
        let [tls_port, bus_port] = [1, 2].map(|index| ports.address(index).port().to_string());
        let settings = settings.replace("TLS_PORT", &tls_port).replace("BUS_PORT", &bus_port);
        let settings: Vec<_> = settings.split_whitespace().map(String::from).collect();
        Self { process: spawn_server(&settings, &ports, &dir), settings, ports, dir }
    }

    pub fn address(&self) -> SocketAddr {
        self.ports.address(0)
    }

    pub fn tls_address(&self) -> SocketAddr {
        self.ports.address(1)
    }

    pub(crate) fn bus_address(&self) -> SocketAddr {
        self.ports.address(2)
    }

    /// Returns the `fleet.url` line of a weir config file.
    pub fn to_fleet_config(&self) -> String {
        format!("fleet.url = 'redis://{}'\n", self.address())
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// Runs an inline command and returns the first line of the reply.
    #[track_caller]
    pub fn run_command(&self, command: &str) -> String {
        let (mut stream, mut line) =
            (TcpStream::connect(self.address()).expect("failed to connect to Valkey"), String::new());
        write!(stream, "{command}\r\n")
            .and_then(|()| BufReader::new(stream).read_line(&mut line))
            .expect("failed to read the response");
        assert!(!line.starts_with('-'), "{command}: {line}");
        line[1..].trim().into()
    }

    /// Runs a command whose arguments are separated by spaces, and converts the whole reply.
    #[track_caller]
    pub fn send_query<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_query(command).unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub fn try_query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut self.try_connect()?)
    }

    pub fn open_connection(&self) -> redis::Connection {
        self.try_connect().expect("failed to connect to Valkey")
    }

    fn try_connect(&self) -> RedisResult<redis::Connection> {
        Client::open(format!("redis://{}", self.address()))?.get_connection()
    }

    pub fn kill_process(&mut self) {
        self.process.kill();
    }

    pub fn restart_process(&mut self) {
        self.kill_process();
        self.process = spawn_server(&self.settings, &self.ports, &self.dir);
    }

    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.process.send_signal(if is_suspended { Signal::STOP } else { Signal::CONT });
    }
}

fn spawn_server(settings: &[String], ports: &PortBlock, dir: &TempDir) -> Process {
    let is_installed = |program: &&str| Command::new(program).arg("--version").output().is_ok();
    let program = ["valkey-server", "redis-server"].into_iter().find(is_installed);
    let program =
        program.expect("valkey-server or redis-server is needed; on Debian, install the package redis-server");
    let address = ports.address(0);
    let mut command = Command::new(program);
    command.args([
        CONFIG_FILE,
        "--bind",
        "127.0.0.1",
        "--port",
        &address.port().to_string(),
        "--save",
        "",
        "--logfile",
        "/dev/stderr",
    ]);
    command.args(settings).current_dir(dir.path()).stdin(Stdio::null()).stdout(Stdio::null());
    let mut process = Process::spawn(program, &mut command, &dir.path().join("stderr"));
    wait_until("Valkey to listen", || {
        process.assert_running();
        TcpStream::connect(address).is_ok()
    });
    process
}
