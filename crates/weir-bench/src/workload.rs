//! Builds the requests and responses that benchmarks send repeatedly.

use std::fmt;
use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use bytesize::ByteSize;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    BrokerId, FetchRequest, FetchResponse, MetadataRequest, MetadataResponse, ProduceRequest, ProduceResponse,
    RequestHeader, TopicName,
};
use kafka_protocol::protocol::{Encodable, HeaderVersion, Request};
use weir_tests::raw;

/// The maximum versions that every compared proxy supports.
const PRODUCE_VERSION: i16 = 11;
const FETCH_VERSION: i16 = 15;
pub const METADATA_VERSION: i16 = 12;
/// The size of a batch header plus one record header. `record_bytes` includes it.
const BATCH_OVERHEAD: usize = 70;
const PARTITIONS_PER_TOPIC: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestKind {
    Produce,
    Fetch,
    Metadata,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Workload {
    pub request_kind: RequestKind,
    /// The total size of the record batches in all partitions.
    pub record_bytes: usize,
    pub partition_count: usize,
    /// The number of batches per partition of a Fetch response.
    pub batch_count: usize,
}

/// A frame without its size prefix and correlation id, which are written on each send.
#[derive(Clone)]
pub struct FrameTemplate {
    /// The bytes before the correlation id: a request's API key and version. Empty for a response.
    pub prefix: Vec<u8>,
    pub suffix: Bytes,
}

impl Workload {
    pub fn new(request_kind: RequestKind, record_bytes: usize) -> Self {
        Self { request_kind, record_bytes, partition_count: 1, batch_count: 1 }
    }

    pub fn build_request(self) -> Result<FrameTemplate> {
        let indexes = 0..self.partition_count as i32;
        match self.request_kind {
            RequestKind::Produce => {
                let partition = PartitionProduceData::default().with_records(Some(self.build_records()));
                let partitions = indexes.map(|index| partition.clone().with_index(index)).collect();
                let topic = TopicProduceData::default().with_name(build_topic_name(0)).with_partition_data(partitions);
                let body = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000);
                encode_request(&body.with_topic_data(vec![topic]), PRODUCE_VERSION)
            }
            RequestKind::Fetch => {
                let partition = FetchPartition::default().with_partition_max_bytes(1 << 20);
                let partitions = indexes.map(|index| partition.clone().with_partition(index)).collect();
                let body = FetchRequest::default().with_max_wait_ms(500).with_min_bytes(1).with_max_bytes(50 << 20);
                encode_request(
                    &body.with_topics(vec![FetchTopic::default().with_partitions(partitions)]),
                    FETCH_VERSION,
                )
            }
            RequestKind::Metadata => encode_request(&MetadataRequest::default().with_topics(None), METADATA_VERSION),
        }
    }

    /// `broker` is the address that a Metadata response advertises.
    pub fn build_response(self, broker: SocketAddr) -> Result<FrameTemplate> {
        let indexes = 0..self.partition_count as i32;
        match self.request_kind {
            RequestKind::Produce => {
                let partitions = indexes.map(|index| PartitionProduceResponse::default().with_index(index)).collect();
                let topic =
                    TopicProduceResponse::default().with_name(build_topic_name(0)).with_partition_responses(partitions);
                encode_response(&ProduceResponse::default().with_responses(vec![topic]), PRODUCE_VERSION)
            }
            RequestKind::Fetch => {
                let partition = PartitionData::default().with_records(Some(self.build_records()));
                let partitions = indexes.map(|index| partition.clone().with_partition_index(index)).collect();
                let topic = FetchableTopicResponse::default().with_partitions(partitions);
                encode_response(&FetchResponse::default().with_responses(vec![topic]), FETCH_VERSION)
            }
            RequestKind::Metadata => encode_response(&build_metadata(broker, self.partition_count), METADATA_VERSION),
        }
    }

    fn build_records(self) -> Bytes {
        let batch =
            raw::build_batch("b", 0..1, self.record_bytes / self.partition_count / self.batch_count - BATCH_OVERHEAD);
        batch.repeat(self.batch_count).into()
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "{:?} {}",
            self.request_kind,
            ByteSize(self.record_bytes as u64).to_string().replace(".0", "")
        )?;
        for (count, name) in [(self.partition_count, "partitions"), (self.batch_count, "batches")] {
            if count > 1 {
                write!(formatter, " in {count} {name}")?;
            }
        }
        Ok(())
    }
}

/// Builds a Metadata response that resolves topic id 0, which all benchmark requests use.
pub fn build_minimal_metadata(broker: SocketAddr) -> MetadataResponse {
    build_metadata(broker, 0).with_topics(vec![MetadataResponseTopic::default().with_name(Some(build_topic_name(0)))])
}

fn build_metadata(broker: SocketAddr, partition_count: usize) -> MetadataResponse {
    let node = MetadataResponseBroker::default()
        .with_node_id(BrokerId(1))
        .with_host(broker.ip().to_string().into())
        .with_port(broker.port().into());
    let partition = MetadataResponsePartition::default()
        .with_leader_id(BrokerId(1))
        .with_replica_nodes(vec![BrokerId(1); 3])
        .with_isr_nodes(vec![BrokerId(1); 3]);
    let topics = (0..partition_count / PARTITIONS_PER_TOPIC).map(|topic_index| {
        let partitions = (0..PARTITIONS_PER_TOPIC as i32).map(|index| partition.clone().with_partition_index(index));
        MetadataResponseTopic::default()
            .with_name(Some(build_topic_name(topic_index)))
            .with_partitions(partitions.collect())
    });
    MetadataResponse::default().with_brokers(vec![node]).with_topics(topics.collect())
}

fn build_topic_name(topic_index: usize) -> TopicName {
    TopicName(format!("topic-{topic_index}").into())
}

pub fn encode_request<M: Request>(body: &M, version: i16) -> Result<FrameTemplate> {
    let header = RequestHeader::default().with_request_api_key(M::KEY).with_request_api_version(version);
    let mut bytes = Vec::new();
    header.with_client_id(Some("bench".into())).encode(&mut bytes, M::header_version(version))?;
    body.encode(&mut bytes, version)?;
    Ok(FrameTemplate { prefix: bytes[..4].to_vec(), suffix: Bytes::from(bytes).slice(8..) })
}

pub fn encode_response<M: Encodable + HeaderVersion>(body: &M, version: i16) -> Result<FrameTemplate> {
    // Version 1 of the header adds a count of tagged fields.
    let mut bytes = vec![0; M::header_version(version) as usize];
    body.encode(&mut bytes, version)?;
    Ok(FrameTemplate { prefix: Vec::new(), suffix: bytes.into() })
}
