//! One Kafka broker: its settings and its JVM.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Stdio;

use crate::{KafkaVersion, Process};

pub(crate) struct Broker {
    pub id: i32,
    pub address: SocketAddr,
    /// The name and address of each of [`ClusterOptions::listeners`].
    pub listeners: Vec<(&'static str, SocketAddr)>,
    pub dir: PathBuf,
    pub process: Option<Process>,
}

/// The configuration that all brokers of a cluster share.
pub(crate) struct ClusterConfig {
    pub cluster_id: String,
    pub controller_id: i32,
    pub controller_address: SocketAddr,
    pub options: ClusterOptions,
}

/// Overrides of the default broker configuration.
#[derive(Default)]
pub(crate) struct ClusterOptions {
    pub kafka: KafkaVersion,
    /// Lines of `server.properties`. `{host}` is replaced by the broker's advertised host name.
    pub settings: String,
    /// The names and default ports of listeners other than PLAINTEXT.
    pub listeners: Vec<(&'static str, u16)>,
    /// Maps a broker id to the host name and address of those listeners. If `None`, they use reserved ports on
    /// `localhost`.
    pub resolve_host: Option<fn(i32) -> (String, IpAddr)>,
    /// Maps the name of a listener to the port that it advertises instead of its own.
    pub advertised_ports: HashMap<&'static str, u16>,
    /// If set, the brokers' files are in `/dev/shm`.
    pub is_in_memory: bool,
    pub env: Vec<(String, String)>,
    /// If set, the broker writes an AOT cache to this directory instead of using one.
    pub aot_output_dir: Option<PathBuf>,
}

impl Broker {
    /// Starts the JVM and does not wait for it. Data from an earlier run is kept.
    pub fn launch_process(&mut self, cluster_config: &ClusterConfig) {
        assert!(self.process.is_none(), "broker {} is running", self.id);
        let config = self.dir.join("server.properties");
        fs::create_dir_all(&self.dir).expect("failed to write to the temporary directory");
        fs::write(&config, self.render_properties(cluster_config)).expect("failed to write to the temporary directory");

        let ClusterConfig { cluster_id, options, .. } = cluster_config;
        let mut java = options.kafka.build_broker_command(&config, cluster_id, options.aot_output_dir.as_deref());
        java.stdin(Stdio::null()).stdout(Stdio::null());
        java.envs(options.env.iter().cloned());
        let name = format!("broker {}", self.id);
        self.process = Some(Process::spawn(&name, &mut java, &self.dir.join("stderr")));
    }

    pub fn log_dir(&self) -> PathBuf {
        self.dir.join("data")
    }

    fn render_properties(&self, cluster_config: &ClusterConfig) -> String {
        let Self { id, address, .. } = self;
        let ClusterConfig { controller_id, controller_address, options, .. } = cluster_config;
        let host = options.resolve_host.map_or("localhost".into(), |resolve_host| resolve_host(*id).0);
        let extra_settings = options.settings.replace("{host}", &host);
        let (mut bind_listeners, mut advertised_listeners) = (String::new(), String::new());
        for (name, address) in &self.listeners {
            bind_listeners += &format!(",{name}://{address}");
            let port = options.advertised_ports.get(name).copied().unwrap_or(address.port());
            advertised_listeners += &format!(",{name}://{host}:{port}");
        }
        let (roles, controller_listener) = if id == controller_id {
            ("broker,controller", format!(",CONTROLLER://{controller_address}"))
        } else {
            ("broker", String::new())
        };
        let log_dir = self.log_dir();
        let log_dir = log_dir.display();
        format!(
            "node.id={id}
process.roles={roles}
listeners=PLAINTEXT://{address}{controller_listener}{bind_listeners}
advertised.listeners=PLAINTEXT://{address}{advertised_listeners}
controller.quorum.voters={controller_id}@{controller_address}
log.dirs={log_dir}
{BASE_PROPERTIES}
{extra_settings}
"
        )
    }
}

/// Chosen for low memory use and fast start-up. Quota and timeout settings that clients can observe keep Kafka's
/// defaults. With the default listen backlog of 50, one test's connection burst would delay other tests' connections by
/// a SYN retransmission, which takes a second.
const BASE_PROPERTIES: &str = "\
controller.listener.names=CONTROLLER
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
auto.create.topics.enable=false
auto.leader.rebalance.enable=false
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=3
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=3
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
share.coordinator.state.topic.num.partitions=3
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
log.cleaner.dedupe.buffer.size=2097152
socket.listen.backlog.size=4096
num.network.threads=2
num.io.threads=4
background.threads=2
broker.heartbeat.interval.ms=250
controller.quorum.append.linger.ms=0";
