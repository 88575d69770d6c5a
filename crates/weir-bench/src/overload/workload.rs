//! The greedy loads that saturate the brokers.

use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use weir_tests::{
    Client, LoadConnection, MultiplexedLoad, Pacing, PinnedCluster, ProducerReport, RawClient, RunningClient, Topic,
    raw,
};

use super::proxies::{GREEDY_CLIENT_ID, Proxies};
use super::testbed::Testbed;

/// The number of proxies that carry greedy connections in [`Workload::Fleet`].
pub const FLEET_SIZE: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Small,
    Tiny,
    Large,
    Compressed,
    Unacknowledged,
    Fetch,
    Fleet,
    Replicated,
    RealClient(Client),
}

/// A running workload.
pub enum GreedyLoad {
    Acknowledged(MultiplexedLoad),
    RealClient(RunningClient<ProducerReport>),
    /// Counted in the log, over a direct connection to the leader.
    Unacknowledged {
        _load: MultiplexedLoad,
        leader: RawClient,
        topic: Topic,
    },
}

impl Workload {
    pub fn get_description(self) -> &'static str {
        match self {
            Self::Small => "400 connections, writes of 2 kB",
            Self::Tiny => "600 connections, writes of 200 B",
            Self::Large => "100 connections, writes of 60 kB",
            Self::Compressed => "400 connections, gzip batches of 50 records of 400 B",
            Self::Unacknowledged => "400 connections, writes of 2 kB with acks=0",
            Self::Fetch => "400 connections, fetches of 8 kB",
            Self::Fleet => "400 connections over eight proxies, writes of 2 kB",
            Self::Replicated => "300 connections over three brokers, writes of 2 kB with acks=all",
            Self::RealClient(Client::Java) => "100 Java producers, writes of 8 kB that the broker compresses",
            Self::RealClient(_) => "100 librdkafka producers, writes of 8 kB that the broker compresses",
        }
    }

    pub fn get_acks(self) -> i16 {
        match self {
            Self::Unacknowledged => 0,
            Self::Replicated => -1,
            _ => 1,
        }
    }

    /// Creates the topic that the workload writes to or reads from.
    pub fn prepare_topic(self, testbed: &Testbed) -> Topic {
        match self {
            Self::Fetch => weir_tests::greedy::create_filled_topic(&testbed.cluster, &[1], 8000, &[8]),
            Self::RealClient(_) => testbed.cluster.create_gzip_topic(),
            _ => testbed.greedy_topic.clone(),
        }
    }

    pub fn start_load(self, testbed: &Testbed, proxies: &Proxies, topic: &Topic) -> GreedyLoad {
        if let Self::RealClient(client) = self {
            let job = client.build_produce_job(proxies.members[0].bootstrap(), topic, GREEDY_CLIENT_ID);
            let mut producers = job.producer_count(100).record_size(8000).without_batching().spawn_client();
            producers.wait_for_records(1000);
            return GreedyLoad::RealClient(producers);
        }
        let load = MultiplexedLoad::start(self.open_connections(testbed, proxies, topic), Pacing::Unlimited);
        if self != Self::Unacknowledged {
            return GreedyLoad::Acknowledged(load);
        }
        let leader = RawClient::connect(testbed.cluster.bootstrap());
        GreedyLoad::Unacknowledged { _load: load, leader, topic: topic.clone() }
    }

    /// Opens the connections of a raw workload, spread over the proxies and the topic's partitions.
    pub fn open_connections(self, testbed: &Testbed, proxies: &Proxies, topic: &Topic) -> Vec<LoadConnection> {
        let build_batch = |record_bytes| raw::build_batch("greedy", 0..1, record_bytes);
        let (connection_count, batch) = match self {
            Self::Tiny => (600, build_batch(200)),
            Self::Large => (100, build_batch(60_000)),
            Self::Compressed => (400, build_compressed_batch(&testbed.cluster)),
            Self::Replicated => (300, build_batch(2000)),
            _ => (400, build_batch(2000)),
        };
        let connect = |index: usize| {
            let partition = index as i32 % topic.partitions;
            let client =
                proxies.connect_client(index % proxies.members.len().min(FLEET_SIZE), partition + 1, GREEDY_CLIENT_ID);
            if self == Self::Fetch {
                return LoadConnection::for_fetch(client, &build_long_poll(topic));
            }
            let request = raw::build_produce_request(topic, partition, batch.clone()).with_acks(self.get_acks());
            LoadConnection::for_produce(client, &request)
        };
        (0..connection_count).map(connect).collect()
    }
}

impl GreedyLoad {
    /// Returns the number of requests that the brokers have completed.
    pub fn count_completed(&mut self) -> u64 {
        match self {
            Self::Acknowledged(load) => load.response_count(),
            Self::RealClient(producers) => producers.record_count(),
            Self::Unacknowledged { leader, topic, .. } => PinnedCluster::get_end_offset(leader, topic),
        }
    }
}

/// Builds a Fetch request for offset 0 with the Java consumer's default `fetch.max.wait.ms` and `fetch.min.bytes`.
pub fn build_long_poll(topic: &Topic) -> FetchRequest {
    raw::build_fetch_request(topic, 0, 0).with_max_wait_ms(500).with_min_bytes(1)
}

/// Has the broker compress a batch, and reads it back. The harness has no codec of its own.
fn build_compressed_batch(cluster: &PinnedCluster) -> Bytes {
    let topic = cluster.create_gzip_topic();
    let mut client = RawClient::connect(cluster.bootstrap());
    let request = raw::build_produce_request(&topic, 0, raw::build_batch("greedy", 0..50, 400));
    assert_eq!(client.produce_and_get_error_code(&request), 0);
    let mut response = client.call_api(&build_long_poll(&topic), 12).body;
    response.responses.remove(0).partitions.remove(0).records.expect("the partition has one batch")
}
