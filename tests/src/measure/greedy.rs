//! Clients that saturate their quota, shared by the tests and the benchmarks.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::protocol::Request;

use crate::{Client, Cluster, ConsumerReport, ProducerReport, RawClient, Timeline, Topic, Weir, raw};

/// The destination and client.id of the load.
#[derive(Clone, Copy)]
pub struct LoadTarget<'a> {
    pub cluster: &'a Cluster,
    /// If `None`, clients connect directly to the cluster.
    pub weir: Option<&'a Weir>,
    pub client_id: &'a str,
}

#[derive(Debug)]
pub struct LoadResult<R> {
    /// Measured in the broker's log for a producer, and in the application for a consumer.
    pub delivered: Timeline,
    /// Frame bytes from weir's metrics. All zero without weir.
    pub wire: Timeline,
    /// Bytes delivered, indexed by partition.
    pub by_partition: Vec<u64>,
    pub report: R,
}

/// Strategies that a client might use to exceed its quota. All ignore `throttle_time_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BypassStrategy {
    Reconnect,
    FiftyConnections,
    Pipeline,
}

impl BypassStrategy {
    pub const ALL: [Self; 3] = [Self::Reconnect, Self::FiftyConnections, Self::Pipeline];

    pub fn connection_count(self) -> u64 {
        if self == Self::FiftyConnections { 50 } else { 1 }
    }
}

impl LoadTarget<'_> {
    pub fn run_producer(
        self,
        client: Client,
        topic: &Topic,
        batch_bytes: u64,
        seconds: u64,
    ) -> LoadResult<ProducerReport> {
        let mut producer = client
            .build_produce_job(self.bootstrap(), topic, self.client_id)
            .with_property("batch.size", batch_bytes)
            .spawn_client();
        let [delivered, wire] =
            Timeline::sample_totals(seconds, || [self.cluster.get_log_bytes(topic), self.read_wire_bytes("produce")]);
        let by_partition = (0..topic.partitions).map(|index| self.cluster.get_partition_bytes(topic, index)).collect();
        LoadResult { delivered, wire, by_partition, report: producer.stop_client() }
    }

    pub fn run_consumer(
        self,
        client: Client,
        topic: &Topic,
        consumers: u32,
        seconds: u64,
    ) -> LoadResult<ConsumerReport> {
        let mut consumer =
            client.build_consume_job(self.bootstrap(), topic, self.client_id).consumer_count(consumers).spawn_client();
        // Samples one extra second, so that the driver reports the last full second.
        let [_, mut wire] =
            Timeline::sample_totals(seconds + 1, || [consumer.byte_count(), self.read_wire_bytes("fetch")]);
        wire.0.pop();
        let report = consumer.stop_client();
        let progress = consumer.progress();
        let sum_partition_bytes =
            |index| progress.iter().filter(|event| event.partition == index).map(|event| event.bytes).sum();
        let by_partition = (0..topic.partitions).map(sum_partition_bytes).collect();
        LoadResult { delivered: Timeline::from_progress(&progress, seconds), wire, by_partition, report }
    }

    /// Sends `request` to `broker` repeatedly for `duration`. Returns the total size of the responses.
    pub fn send_repeatedly<R: Request>(
        self,
        strategy: BypassStrategy,
        broker: i32,
        request: &R,
        duration: Duration,
    ) -> u64 {
        let address = self.weir.map_or_else(|| self.cluster.address(broker), |weir| weir.broker_address(broker));
        let request = raw::EncodedRequest::new(request, 12);
        let (deadline, received_bytes) = (Instant::now() + duration, AtomicU64::new(0));
        // Returns an error at the deadline, because a socket timeout of zero is invalid.
        let run_session = || -> io::Result<()> {
            let mut client = RawClient::try_connect(address)?.with_client_id(self.client_id);
            let pipeline_depth = if strategy == BypassStrategy::Pipeline { 20 } else { 1 };
            for sent_count in 1.. {
                client.stream().set_write_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
                client.try_send_encoded(&request)?;
                if sent_count >= pipeline_depth {
                    client.stream().set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
                    received_bytes.fetch_add(client.try_receive_frame()?.len() as u64 + 4, Relaxed);
                }
                if strategy == BypassStrategy::Reconnect {
                    break;
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            for _ in 0..strategy.connection_count() {
                scope.spawn(|| while run_session().is_ok() {});
            }
        });
        assert!(Instant::now() + Duration::from_millis(50) >= deadline, "every connection failed");
        received_bytes.into_inner()
    }

    fn bootstrap(self) -> SocketAddr {
        self.weir.map_or_else(|| self.cluster.bootstrap(), Weir::bootstrap)
    }

    fn read_wire_bytes(self, direction: &str) -> u64 {
        self.weir.map_or(0, |weir| weir.scrape_metrics().sum_bytes(direction, self.client_id))
    }
}

/// Creates a topic with `bytes` in each partition. Records have 1000 bytes, and batch sizes cycle through
/// `records_per_batch`.
pub fn create_filled_topic(cluster: &Cluster, leaders: &[i32], bytes: u64, records_per_batch: &[u64]) -> Topic {
    let topic = cluster.create_topic(leaders);
    for (partition, leader) in (0..).zip(leaders) {
        let mut client = RawClient::connect(cluster.address(*leader)).with_client_id("filler");
        let mut sequence = 0;
        for count in records_per_batch.iter().cycle() {
            let batch = raw::build_batch(&format!("p{partition}"), sequence..sequence + count, 1000);
            assert_eq!(client.produce_and_get_error_code(&raw::build_produce_request(&topic, partition, batch)), 0);
            sequence += count;
            if sequence * 1000 >= bytes {
                break;
            }
        }
    }
    topic
}
