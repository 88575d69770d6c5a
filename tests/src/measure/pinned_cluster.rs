//! Brokers with so little CPU that clients on one other core can saturate them.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use rustix::process::Signal;

use crate::clients::security::{PLAIN_MODULE, render_jaas_config};
use crate::kafka::broker::ClusterOptions;
use crate::{AffinityGuard, Cluster, PortBlock, RawClient, Topic, pin_thread, raise_fd_limit};

/// Brokers with one network thread for each listener and one I/O thread, all pinned to the first core. Until it is
/// dropped, the thread that started it is pinned to the second core, as are the proxies and clients that it starts.
pub struct PinnedCluster {
    cluster: Cluster,
    relay_ports: PortBlock,
    _affinity: AffinityGuard,
}

/// Where brokers keep their logs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogStorage {
    Disk,
    /// `/dev/shm`, which keeps writeback out of a measurement.
    Memory,
}

impl PinnedCluster {
    /// The users of [`Self::sasl_address`]. Each password equals the user name.
    pub const USERS: [&str; 2] = ["few", "many"];

    pub fn start(ids: &[i32], storage: LogStorage) -> Self {
        raise_fd_limit();
        // Any AOT training run finishes before the affinity is narrowed.
        crate::kafka::aot::build_client_command("weir.Driver");
        let relay_ports = PortBlock::reserve();
        let users = Self::USERS.map(|user| format!("user_{user}"));
        let passwords: Vec<_> = users.iter().map(String::as_str).zip(Self::USERS).collect();
        let options = ClusterOptions {
            settings: format!("{SETTINGS}{}", render_jaas_config(PLAIN_MODULE, &passwords)),
            listeners: if ids.len() == 1 { vec![("SASL", 0), ("RELAYED", 0)] } else { Vec::new() },
            advertised_ports: [("RELAYED", relay_ports.address(0).port())].into(),
            is_in_memory: storage == LogStorage::Memory,
            ..ClusterOptions::default()
        };
        let cluster = {
            let _affinity = pin_thread(BROKER_CORE);
            Cluster::start_with_options(ids, options)
        };
        Self { cluster, relay_ports, _affinity: pin_thread(CLIENT_CORE) }
    }

    /// Returns the SASL PLAIN listener of a single-broker cluster.
    pub fn sasl_address(&self) -> SocketAddr {
        self.cluster.brokers[0].listeners[0].1
    }

    /// Returns the advertised address and the bound address of a listener of a single-broker cluster. The caller
    /// relays from the first to the second.
    pub fn relay_addresses(&self) -> (SocketAddr, SocketAddr) {
        (self.relay_ports.address(0), self.cluster.brokers[0].listeners[1].1)
    }

    /// Performs a controlled shutdown of broker `id`, and starts it again on the brokers' core.
    pub fn restart_broker(&mut self, id: i32) {
        self.cluster.stop_broker(id);
        let _affinity = pin_thread(BROKER_CORE);
        self.cluster.start_broker(id);
    }

    /// Creates a topic on broker 1 whose uncompressed writes the broker compresses with gzip. A write then costs the
    /// broker more CPU than it costs a real client or an unoptimized weir.
    pub fn create_gzip_topic(&self) -> Topic {
        self.create_topic_with_configs(&[&[1]], &[("compression.type", "gzip")])
    }

    /// Stops broker `id` with SIGSTOP for `duration`.
    pub fn pause_broker(&mut self, id: i32, duration: Duration) {
        let index = self.find_broker_index(id);
        let process = self.cluster.brokers[index].process.as_mut().expect("the broker is not running");
        process.send_signal(Signal::STOP);
        std::thread::sleep(duration);
        process.send_signal(Signal::CONT);
    }

    /// Returns the CPU time of all running brokers.
    pub fn get_cpu_time(&self) -> Duration {
        self.cluster.brokers.iter().flat_map(|broker| &broker.process).map(|process| process.get_cpu_time()).sum()
    }

    /// Returns the high watermark of partition 0 of `topic`, read over `leader`.
    pub fn get_end_offset(leader: &mut RawClient, topic: &Topic) -> u64 {
        let partition = ListOffsetsPartition::default().with_timestamp(-1);
        let topic = ListOffsetsTopic::default().with_name(topic.to_wire_name()).with_partitions(vec![partition]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let result = leader.call_api(&request, 6).body.topics.remove(0).partitions.remove(0);
        assert_eq!(result.error_code, 0, "{result:?}");
        result.offset as u64
    }
}

impl Deref for PinnedCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for PinnedCluster {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

const BROKER_CORE: usize = 0;
const CLIENT_CORE: usize = 1;

/// Retention bounds each partition at about 200 MB. With the default `quota.window.num` of 11, Kafka's quota would
/// allow a burst that lasts longer than a measurement.
const SETTINGS: &str = "\
num.network.threads=1
num.io.threads=1
log.segment.bytes=67108864
log.retention.bytes=134217728
log.retention.check.interval.ms=200
log.initial.task.delay.ms=0
log.segment.delete.delay.ms=0
quota.window.num=2
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL:SASL_PLAINTEXT,RELAYED:PLAINTEXT
listener.name.sasl.sasl.enabled.mechanisms=PLAIN
listener.name.sasl.plain.sasl.jaas.config=";
