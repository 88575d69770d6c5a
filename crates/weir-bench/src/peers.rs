//! Configures and starts weir, and the proxies that it is compared with, in front of one broker.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::Args;
use tempfile::TempDir;
use weir_tests::{PortBlock, Process, Weir, create_temp_dir, get_weir_binary, wait_until};

use crate::connection::TlsConfig;
use crate::machine::{self, Core};

/// A default quota that applies to every client and is too high to throttle any.
pub const NON_LIMITING_QUOTAS: &str =
    "[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = '1TB/s'\nconsumer_byte_rate = '1TB/s'\n";

#[derive(Args)]
#[command(next_help_heading = "Peers")]
pub struct ProxyPaths {
    /// Path to HAProxy
    #[arg(long, value_name = "PROGRAM", default_value = "haproxy")]
    haproxy: PathBuf,
    /// Path to Shotover
    #[arg(long, value_name = "PROGRAM")]
    shotover: Option<PathBuf>,
    /// Path to grepplabs/kafka-proxy
    #[arg(long, value_name = "PROGRAM")]
    kafka_proxy: Option<PathBuf>,
    /// Path to a script that accepts --config FILE and execs the Kroxylicious JVM
    #[arg(long, value_name = "PROGRAM")]
    kroxylicious: Option<PathBuf>,
    /// Path to another weir binary
    #[arg(long, value_name = "PROGRAM")]
    pub other_weir: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProxyKind {
    Weir,
    OtherWeir,
    HaProxy,
    Shotover,
    KafkaProxy,
    TunedKafkaProxy,
    Kroxylicious,
}

pub struct ProxySpec {
    pub kind: ProxyKind,
    pub program: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Security {
    Plaintext,
    ClientTls,
    BothTls,
}

/// The broker and the settings that a proxy is started with.
pub struct ProxyEnvironment<'a> {
    pub broker: SocketAddr,
    pub security: Security,
    pub tls_config: &'a TlsConfig,
    /// TOML that is appended to weir's config file.
    pub quotas: &'a str,
}

pub struct Proxy {
    pub address: SocketAddr,
    pub process: Process,
    _ports: PortBlock,
    _dir: TempDir,
}

impl ProxyPaths {
    /// Returns the configured proxies. weir is at index 0 and HAProxy at index 1.
    pub fn into_specs(self) -> Result<Vec<ProxySpec>> {
        let version = Command::new(&self.haproxy).arg("-v").output();
        version.context("HAProxy is required and was not found; on Debian or Ubuntu, install the package haproxy")?;
        let programs = [
            (ProxyKind::Weir, Some(get_weir_binary().into())),
            (ProxyKind::HaProxy, Some(self.haproxy)),
            (ProxyKind::Shotover, self.shotover),
            (ProxyKind::KafkaProxy, self.kafka_proxy.clone()),
            (ProxyKind::TunedKafkaProxy, self.kafka_proxy),
            (ProxyKind::Kroxylicious, self.kroxylicious),
            (ProxyKind::OtherWeir, self.other_weir),
        ];
        Ok(programs.into_iter().filter_map(|(kind, program)| Some(ProxySpec { kind, program: program? })).collect())
    }
}

impl ProxyKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Weir => "weir",
            Self::OtherWeir => "other weir",
            Self::HaProxy => "HAProxy",
            Self::Shotover => "Shotover",
            Self::KafkaProxy => "kafka-proxy",
            Self::TunedKafkaProxy => "kafka-proxy, tuned",
            Self::Kroxylicious => "Kroxylicious",
        }
    }

    /// Whether this is a third-party proxy that parses the Kafka protocol.
    pub fn is_kafka_peer(self) -> bool {
        !matches!(self, Self::Weir | Self::OtherWeir | Self::HaProxy)
    }
}

impl Security {
    pub const ALL: [Self; 3] = [Self::Plaintext, Self::ClientTls, Self::BothTls];

    pub fn name(self) -> &'static str {
        ["plaintext", "client TLS", "both TLS"][self as usize]
    }
}

impl ProxySpec {
    /// Starts the proxy pinned to the proxy core, so that it sizes its thread pools for one CPU.
    pub fn start_proxy(&self, environment: &ProxyEnvironment) -> Result<Proxy> {
        let (ports, dir) = (PortBlock::reserve(), create_temp_dir());
        let mut command = Weir::build_isolated_command(&self.program);
        command.current_dir(dir.path()).stdout(Stdio::null());
        let writer = ConfigWriter { environment, ports: &ports, dir: dir.path() };
        command.args(match self.kind {
            ProxyKind::Weir | ProxyKind::OtherWeir => writer.configure_weir()?,
            ProxyKind::HaProxy => writer.configure_haproxy()?,
            ProxyKind::Shotover => writer.configure_shotover()?,
            ProxyKind::KafkaProxy => writer.configure_kafka_proxy(None),
            ProxyKind::TunedKafkaProxy => writer.configure_kafka_proxy(Some(256 << 10)),
            ProxyKind::Kroxylicious => writer.configure_kroxylicious()?,
        });
        let stderr = dir.path().join("stderr");
        let mut process =
            machine::run_on_core(Core::Proxy, || Ok(Process::spawn(self.kind.name(), &mut command, &stderr)))?;
        let address = ports.address(0);
        wait_until("the proxy to listen", || {
            process.assert_running();
            TcpStream::connect(address).is_ok()
        });
        Ok(Proxy { address, process, _ports: ports, _dir: dir })
    }
}

/// Each `configure_*` method writes a proxy's config files and returns its command-line arguments. Only addresses, TLS
/// and connection limits differ from the proxy's defaults.
struct ConfigWriter<'a> {
    environment: &'a ProxyEnvironment<'a>,
    ports: &'a PortBlock,
    dir: &'a Path,
}

impl ConfigWriter<'_> {
    fn configure_weir(&self) -> Result<Vec<String>> {
        let ProxyEnvironment { broker, quotas, .. } = self.environment;
        let [listen, admin, first_port, last_port] =
            [0, 1, 2, PortBlock::COUNT - 1].map(|index| self.ports.address(index));
        let (first_port, last_port) = (first_port.port(), last_port.port());
        let (listener_tls, upstream_tls) = self.format_tls_settings(
            |cert, key| format!("listen.tls = {{ cert_file = {cert:?}, key_file = {key:?} }}"),
            |ca| format!("upstream.tls.ca_file = {ca:?}"),
        );
        let config = format!(
            "state_dir = 'state'\nadmin.listen = '{admin}'\nlisten.bootstrap = '{listen}'\n\
             listen.broker_ports = '{first_port}-{last_port}'\nupstream.bootstrap = '{broker}'\n{listener_tls}\n{upstream_tls}\n{quotas}"
        );
        self.write_files(&[("weir.toml", config)], "run --config weir.toml")
    }

    fn configure_haproxy(&self) -> Result<Vec<String>> {
        let (listener_tls, upstream_tls) = self.format_tls_settings(
            |_, _| format!("ssl crt {}", self.environment.tls_config.server.keystore_file.display()),
            |ca| format!("ssl verify required ca-file {}", ca.display()),
        );
        // Each connection needs two file descriptors for sockets and, on average, one for pipes.
        let max_connections = weir_tests::raise_fd_limit().min(30_000) / 3;
        let config = format!(
            "global\n maxconn {max_connections}\nlisten kafka\n mode tcp\n timeout connect 10s\n timeout client 10m\n \
             timeout server 10m\n option splice-request\n option splice-response\n bind {} {listener_tls}\n \
             server broker {} {upstream_tls}\n",
            self.ports.address(0),
            self.environment.broker
        );
        self.write_files(&[("haproxy.cfg", config)], "-db -f haproxy.cfg")
    }

    fn configure_shotover(&self) -> Result<Vec<String>> {
        let (listener_tls, upstream_tls) = self.format_tls_settings(
            |cert, key| format!("tls: {{ certificate_path: {cert:?}, private_key_path: {key:?} }}"),
            |ca| format!("tls: {{ certificate_authority_path: {ca:?}, verify_hostname: true }}"),
        );
        let topology = format!(
            "sources: [Kafka: {{ name: kafka, listen_addr: '{}', connection_limit: 20000, chain: [\
             KafkaSinkSingle: {{ destination_port: {}, connect_timeout_ms: 10000, {upstream_tls} }}], {listener_tls} }}]",
            self.ports.address(0),
            self.environment.broker.port()
        );
        let files = [("topology.yaml", topology), ("config.yaml", "main_log_level: info".into())];
        self.write_files(&files, "--topology-file topology.yaml --config-file config.yaml")
    }

    fn configure_kafka_proxy(&self, buffer_bytes: Option<usize>) -> Vec<String> {
        let (listener_tls, upstream_tls) = self.format_tls_settings(
            |cert, key| {
                let (cert, key) = (cert.display(), key.display());
                format!("--proxy-listener-tls-enable --proxy-listener-cert-file {cert} --proxy-listener-key-file {key}")
            },
            |ca| format!("--tls-enable --tls-ca-chain-cert-file {}", ca.display()),
        );
        let buffers = buffer_bytes
            .map(|bytes| format!("--proxy-request-buffer-size {bytes} --proxy-response-buffer-size {bytes}"));
        split_arguments(&format!(
            "server --http-disable --bootstrap-server-mapping {},{} {listener_tls} {upstream_tls} {}",
            self.environment.broker,
            self.ports.address(0),
            buffers.unwrap_or_default()
        ))
    }

    fn configure_kroxylicious(&self) -> Result<Vec<String>> {
        let (listener_tls, upstream_tls) = self.format_tls_settings(
            |cert, key| format!("tls: {{ key: {{ certificateFile: {cert:?}, privateKeyFile: {key:?} }} }}"),
            |ca| format!("tls: {{ trust: {{ storeFile: {ca:?}, storeType: PEM }} }}"),
        );
        let config = format!(
            "virtualClusters: [{{ name: kafka, targetCluster: {{ bootstrapServers: '{}', {upstream_tls} }}, \
             gateways: [{{ name: all, portIdentifiesNode: {{ bootstrapAddress: '{}' }}, {listener_tls} }}] }}]",
            self.environment.broker,
            self.ports.address(0)
        );
        self.write_files(&[("config.yaml", config)], "--config config.yaml")
    }

    /// Returns the listener and upstream TLS settings. The string is empty for a side without TLS.
    fn format_tls_settings(
        &self,
        listener_tls: impl Fn(&Path, &Path) -> String,
        upstream_tls: impl Fn(&Path) -> String,
    ) -> (String, String) {
        let ProxyEnvironment { tls_config, security, .. } = self.environment;
        let listener_tls = (*security != Security::Plaintext)
            .then(|| listener_tls(&tls_config.server.cert_file, &tls_config.server.key_file));
        let upstream_tls = (*security == Security::BothTls).then(|| upstream_tls(&tls_config.ca.ca_file()));
        (listener_tls.unwrap_or_default(), upstream_tls.unwrap_or_default())
    }

    fn write_files(&self, write_files: &[(&str, String)], arguments: &str) -> Result<Vec<String>> {
        write_files.iter().try_for_each(|(name, text)| fs::write(self.dir.join(name), text))?;
        Ok(split_arguments(arguments))
    }
}

fn split_arguments(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}
