//! A real KRaft cluster on loopback, one JVM for each broker.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Stdio;

use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, CreateTopicsRequest, DescribeConfigsRequest, ElectLeadersRequest,
    IncrementalAlterConfigsRequest, MetadataRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use tempfile::TempDir;

use super::aot;
use super::broker::{Broker, ClusterConfig, ClusterOptions};
use super::log::{TopicLog, sum_segment_bytes};
use crate::system::process::create_memory_dir;
use crate::system::shared::SharedServer;
use crate::{
    DEFAULT_TIMEOUT, KafkaVersion, PortBlock, Process, RawClient, Topic, create_temp_dir, generate_unique_name, now_ms,
    raw, wait_until,
};

/// The brokers are killed and their data removed when this is dropped.
pub struct Cluster {
    pub(crate) brokers: Vec<Broker>,
    config: ClusterConfig,
    ports: PortBlock,
    used_port_count: u16,
    dir: TempDir,
}

impl Cluster {
    /// The broker ids of [`Cluster::shared`].
    pub const SHARED_IDS: [i32; 3] = [1, 2, 1001];

    /// Returns the cluster for tests that do not stop, add or reconfigure brokers. It starts on first use.
    pub fn shared() -> &'static Self {
        static SHARED: SharedServer<Cluster> = SharedServer::new();
        SHARED.get_or_start("cluster", || Self::start(&Self::SHARED_IDS))
    }

    /// Starts a private cluster. The first broker is also the only controller, so tests must stop only the others.
    pub fn start(ids: &[i32]) -> Self {
        Self::start_with_settings(ids, "")
    }

    /// Like [`Self::start`]. `settings` are lines of `server.properties` that override the defaults.
    pub fn start_with_settings(ids: &[i32], settings: &str) -> Self {
        Self::start_with_options(ids, ClusterOptions { settings: settings.to_owned(), ..ClusterOptions::default() })
    }

    /// Like [`Self::start`], with another Kafka version.
    pub fn start_release(kafka: KafkaVersion, ids: &[i32]) -> Self {
        Self::start_with_options(ids, ClusterOptions { kafka, ..ClusterOptions::default() })
    }

    pub(crate) fn start_with_options(ids: &[i32], options: ClusterOptions) -> Self {
        let ports = PortBlock::reserve();
        let controller_address = ports.address(0);
        let dir = if options.is_in_memory { create_memory_dir() } else { create_temp_dir() };
        let config = ClusterConfig {
            // A cluster id is any 16 bytes in base64.
            cluster_id: format!("wei{:05}{:013}A", controller_address.port(), now_ms()),
            controller_id: ids[0],
            controller_address,
            options,
        };
        let mut cluster = Self { brokers: Vec::new(), config, ports, used_port_count: 1, dir };
        for &id in ids {
            cluster.launch_new_broker(id);
        }
        cluster.wait_for_metadata_convergence();
        cluster
    }

    /// Returns the ids of the running brokers, in the order in which they were added.
    pub fn broker_ids(&self) -> Vec<i32> {
        let running = self.brokers.iter().filter(|broker| broker.process.is_some());
        running.map(|broker| broker.id).collect()
    }

    /// Returns the direct address of broker `id`, whether or not it is running.
    pub fn address(&self, id: i32) -> SocketAddr {
        self.brokers[self.find_broker_index(id)].address
    }

    /// Returns the direct addresses of the running brokers.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.broker_ids().into_iter().map(|id| self.address(id)).collect()
    }

    /// Returns the direct address of the first running broker.
    pub fn bootstrap(&self) -> SocketAddr {
        *self.addresses().first().expect("the broker is not running")
    }

    pub fn controller_address(&self) -> SocketAddr {
        self.config.controller_address
    }

    pub fn add_broker(&mut self, id: i32) {
        self.launch_new_broker(id);
        self.wait_for_metadata_convergence();
    }

    /// Performs a controlled shutdown of broker `id`, which moves its partition leadership to other replicas.
    pub fn stop_broker(&mut self, id: i32) {
        let mut process = self.take_process(id);
        process.send_sigterm();
        process.wait_for_exit(DEFAULT_TIMEOUT);
        self.wait_for_metadata_convergence();
    }

    /// Sends SIGKILL. The broker stays in the cluster metadata until its session expires.
    pub fn kill_broker(&mut self, id: i32) {
        self.take_process(id).kill();
    }

    /// Starts a stopped or killed broker again, with its data.
    pub fn start_broker(&mut self, id: i32) {
        let index = self.find_broker_index(id);
        self.brokers[index].launch_process(&self.config);
        self.wait_for_metadata_convergence();
    }

    /// Restarts broker `id`, with its data, on a new port.
    pub fn move_broker(&mut self, id: i32) {
        self.stop_broker(id);
        let index = self.find_broker_index(id);
        self.brokers[index].address = self.allocate_address();
        self.start_broker(id);
    }

    /// Runs the Kafka tool `org.apache.kafka.tools.{class}` and returns its standard output. `args` is split at
    /// whitespace. Panics if the tool fails.
    #[track_caller]
    pub fn run_tool(class: &str, bootstrap: SocketAddr, args: &str) -> String {
        let dir = create_temp_dir();
        let stdout = dir.path().join("stdout");
        let bootstrap = format!("--bootstrap-server={bootstrap}");
        let mut args: Vec<_> = args.split_whitespace().collect();
        // ClusterTool takes the address after its subcommand.
        args.insert(usize::from(class == "ClusterTool"), &bootstrap);

        let mut java = aot::build_client_command(&format!("org.apache.kafka.tools.{class}"));
        java.args(&args).stdin(Stdio::null());
        java.stdout(File::create(&stdout).expect("failed to write to the temporary directory"));
        let mut process = Process::spawn(class, &mut java, &dir.path().join("stderr"));
        let status = process.wait_for_exit(DEFAULT_TIMEOUT);
        let output = fs::read_to_string(stdout).expect("failed to read the tool's output");
        assert!(status.success(), "{class} {args:?} failed ({status}):\n{output}");
        output
    }

    pub(crate) fn find_broker_index(&self, id: i32) -> usize {
        let index = self.brokers.iter().position(|broker| broker.id == id);
        index.unwrap_or_else(|| panic!("the cluster has no broker {id}"))
    }

    /// Creates a topic whose partition `n` has one replica, on broker `leaders[n]`.
    pub fn create_topic(&self, leaders: &[i32]) -> Topic {
        self.create_replicated_topic(&leaders.chunks(1).collect::<Vec<_>>())
    }

    /// Creates a topic whose partition `n` has the replicas `replicas[n]`. The first replica is the leader.
    pub fn create_replicated_topic(&self, replicas: &[&[i32]]) -> Topic {
        self.create_topic_with_configs(replicas, &[])
    }

    /// Like [`Self::create_replicated_topic`]. `configs` are the names and values of topic configs.
    pub fn create_topic_with_configs(&self, replicas: &[&[i32]], configs: &[(&'static str, &'static str)]) -> Topic {
        let configs = configs.iter().map(|&(name, value)| {
            CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
        });
        let name = generate_unique_name("topic");
        let assignments = replicas.iter().zip(0..).map(|(broker_ids, index)| {
            CreatableReplicaAssignment::default()
                .with_partition_index(index)
                .with_broker_ids(broker_ids.iter().copied().map(BrokerId).collect())
        });
        let topic = CreatableTopic::default()
            .with_name(TopicName(name.clone().into()))
            .with_num_partitions(-1)
            .with_replication_factor(-1)
            .with_configs(configs.collect())
            .with_assignments(assignments.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(TIMEOUT_MS);
        let result = self.connect_direct().call_api(&request, 7).body.topics.remove(0);
        assert_eq!(result.error_code, 0, "{result:?}");

        let topic = Topic { name, id: result.topic_id, partitions: replicas.len() as i32 };
        for (broker_ids, partition) in replicas.iter().zip(0..) {
            self.wait_for_leader(&topic, partition, broker_ids[0]);
        }
        topic
    }

    /// Returns the broker id of the partition's current leader.
    pub fn get_leader(&self, topic: &Topic, partition: i32) -> i32 {
        query_leader(&mut self.connect_direct(), topic, partition).expect("the partition has no leader")
    }

    /// Reassigns the partition to `replicas` and elects the first replica as leader.
    pub fn reassign_partition(&self, topic: &Topic, partition: i32, replicas: &[i32]) {
        let target = ReassignablePartition::default()
            .with_partition_index(partition)
            .with_replicas(Some(replicas.iter().copied().map(BrokerId).collect()));
        let target = ReassignableTopic::default().with_name(topic.to_wire_name()).with_partitions(vec![target]);
        let request =
            AlterPartitionReassignmentsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(vec![target]);
        let mut client = self.connect_direct();
        let reply = client.call_api(&request, 0).body;
        assert_eq!(reply.responses[0].partitions[0].error_code, 0, "{reply:?}");

        let partitions = TopicPartitions::default().with_topic(topic.to_wire_name()).with_partitions(vec![partition]);
        let election = ElectLeadersRequest::default().with_topic_partitions(Some(vec![partitions]));
        // The election fails until the new leader is in sync.
        wait_until("the preferred replica to be elected", || {
            client.call_api(&election, 2);
            query_leader(&mut client, topic, partition) == Some(replicas[0])
        });
        self.wait_for_leader(topic, partition, replicas[0]);
    }

    /// Configures a new share group with `share.auto.offset.reset=earliest` and returns its name.
    pub fn create_share_group(&self) -> String {
        const GROUP_RESOURCE: i8 = 32;
        let group = generate_unique_name("share");
        let name = StrBytes::from(group.clone());
        let (key, value) = ("share.auto.offset.reset", "earliest");
        let config = AlterableConfig::default().with_name(key.into()).with_value(Some(value.into()));
        let resource = AlterConfigsResource::default()
            .with_resource_type(GROUP_RESOURCE)
            .with_resource_name(name.clone())
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let reply = self.connect_direct().call_api(&request, 1).body;
        assert_eq!(reply.responses[0].error_code, 0, "{reply:?}");

        let resource = DescribeConfigsResource::default()
            .with_resource_type(GROUP_RESOURCE)
            .with_resource_name(name)
            .with_configuration_keys(Some(vec![key.into()]));
        let describe = DescribeConfigsRequest::default().with_resources(vec![resource]);
        for address in self.addresses() {
            let mut client = RawClient::connect(address);
            wait_until("every broker to apply the share group's config", || {
                let configs = client.call_api(&describe, 4).body.results.remove(0).configs;
                configs.iter().any(|config| config.value.as_deref() == Some(value))
            });
        }
        group
    }

    /// Returns the size of the topic's segments on disk, counting one replica of each partition. It sends no request,
    /// so it can be called every few milliseconds.
    pub fn get_log_bytes(&self, topic: &Topic) -> u64 {
        (0..topic.partitions).map(|partition| self.get_partition_bytes(topic, partition)).sum()
    }

    /// Like [`Self::get_log_bytes`], for one partition.
    pub fn get_partition_bytes(&self, topic: &Topic, partition: i32) -> u64 {
        let dir = format!("{}-{partition}", topic.name);
        let replicas = self.brokers.iter().map(|broker| sum_segment_bytes(&broker.log_dir().join(&dir)));
        replicas.max().unwrap_or(0)
    }

    pub fn open_log<'a>(&'a self, topic: &'a Topic) -> TopicLog<'a> {
        TopicLog { cluster: self, topic }
    }

    fn launch_new_broker(&mut self, id: i32) {
        let address = self.allocate_address();
        let dir = self.dir.path().join(id.to_string());
        let names = self.config.options.listeners.clone();
        let broker_ip = self.config.options.resolve_host.map(|host_of| host_of(id).1);
        let assign_address =
            |(name, port)| (name, broker_ip.map_or_else(|| self.allocate_address(), |ip| (ip, port).into()));
        let listeners = names.into_iter().map(assign_address).collect();
        let mut broker = Broker { id, address, listeners, dir, process: None };
        broker.launch_process(&self.config);
        self.brokers.push(broker);
    }

    /// Waits until the metadata of each running broker lists exactly the running brokers, at their current ports.
    fn wait_for_metadata_convergence(&mut self) {
        let ports = self.broker_ids().into_iter().map(|id| (id, i32::from(self.address(id).port())));
        let mut expected: Vec<_> = ports.collect();
        expected.sort_unstable();
        for address in self.addresses() {
            wait_until(&format!("the broker at {address} to list {expected:?}"), || {
                let processes = self.brokers.iter_mut().filter_map(|broker| broker.process.as_mut());
                processes.for_each(Process::assert_running);
                list_brokers(address).is_some_and(|actual| actual == expected)
            });
        }
    }

    fn allocate_address(&mut self) -> SocketAddr {
        self.used_port_count += 1;
        self.ports.address(self.used_port_count - 1)
    }

    fn take_process(&mut self, id: i32) -> Process {
        let index = self.find_broker_index(id);
        self.brokers[index].process.take().expect("the broker is not running")
    }

    /// Waits until every broker reports `leader` in its metadata and `leader` serves the partition.
    fn wait_for_leader(&self, topic: &Topic, partition: i32, leader: i32) {
        let description = format!("broker {leader} to lead {}-{partition}", topic.name);
        for address in self.addresses() {
            let mut client = RawClient::connect(address);
            wait_until(&description, || query_leader(&mut client, topic, partition) == Some(leader));
        }
        let mut client = RawClient::connect(self.address(leader));
        let fetch = raw::build_fetch_request(topic, partition, 0).with_max_bytes(1);
        wait_until(&description, || client.call_api(&fetch, 12).body.responses[0].partitions[0].error_code == 0);
    }

    fn connect_direct(&self) -> RawClient {
        RawClient::connect(self.bootstrap())
    }
}

fn list_brokers(address: SocketAddr) -> Option<Vec<(i32, i32)>> {
    let request = MetadataRequest::default().with_topics(Some(Vec::new()));
    let reply = RawClient::try_connect(address).ok()?.try_call(&request, 12).ok()?;
    let mut actual: Vec<_> = reply.body.brokers.iter().map(|broker| (broker.node_id.0, broker.port)).collect();
    actual.sort_unstable();
    Some(actual)
}

fn query_leader(client: &mut RawClient, topic: &Topic, partition: i32) -> Option<i32> {
    let partitions = client.call_api(&raw::build_metadata_request(topic), 12).body.topics.remove(0).partitions;
    let metadata = partitions.iter().find(|candidate| candidate.partition_index == partition)?;
    (metadata.leader_id.0 >= 0).then_some(metadata.leader_id.0)
}

const TIMEOUT_MS: i32 = DEFAULT_TIMEOUT.as_millis() as i32;
