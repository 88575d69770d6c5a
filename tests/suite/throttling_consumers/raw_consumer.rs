//! A consumer that lists its partitions in a fixed order, and checks each response as strictly as any client does.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;
use weir_tests::{RawClient, Topic, generate_unique_name, raw};

/// Each variant has the Fetch version.
#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Sessionless(i16),
    Session(i16),
}

pub struct RawConsumer {
    client: RawClient,
    protocol: Protocol,
    topics: Vec<(Topic, Vec<PartitionProgress>)>,
    /// The session's id and next epoch.
    session: (i32, i32),
    /// The time between a response and the next request, which stands for a network's round trip.
    pub round_trip_time: Duration,
    pub request_count: u64,
    pub max_throttle_ms: i32,
    pub session_error_count: u64,
}

#[derive(Clone, Default)]
struct PartitionProgress {
    offset: i64,
    /// The size of the complete batches received.
    bytes: u64,
    /// Whether the broker's session has an older offset.
    has_moved: bool,
}

pub const ROUND_TRIP_TIME: Duration = Duration::from_millis(5);
const PARTITION_MAX_BYTES: i32 = 200_000;

impl RawConsumer {
    pub fn connect(address: SocketAddr, protocol: Protocol, topics: &[&Topic]) -> Self {
        let topics = topics.iter().map(|&topic| (topic.clone(), vec![Default::default(); topic.partitions as usize]));
        Self {
            client: RawClient::connect(address).with_client_id(generate_unique_name("raw")),
            protocol,
            topics: topics.collect(),
            session: (0, if matches!(protocol, Protocol::Session(_)) { 0 } else { -1 }),
            round_trip_time: ROUND_TRIP_TIME,
            request_count: 0,
            max_throttle_ms: 0,
            session_error_count: 0,
        }
    }

    /// Reads each partition again from its start after reaching its end.
    pub fn run_while(&mut self, should_continue: impl Fn(&Self) -> bool) {
        while should_continue(self) {
            self.fetch_records();
            sleep(self.round_trip_time);
        }
    }

    pub fn get_bytes(&self, topic_index: usize, partition: usize) -> u64 {
        self.topics[topic_index].1[partition].bytes
    }

    pub fn sum_bytes(&self, topic_index: usize) -> u64 {
        self.topics[topic_index].1.iter().map(|partition| partition.bytes).sum()
    }

    pub fn count_served_partitions(&self) -> usize {
        self.topics.iter().flat_map(|(_, partitions)| partitions).filter(|partition| partition.bytes > 0).count()
    }

    fn fetch_records(&mut self) {
        let (Protocol::Sessionless(version) | Protocol::Session(version)) = self.protocol;
        let is_full = self.session.1 <= 0;
        let request = self.build_request(is_full);
        let response = self.client.call_api(&request, version).body;
        self.request_count += 1;
        self.max_throttle_ms = self.max_throttle_ms.max(response.throttle_time_ms);
        if response.error_code != 0 {
            (self.session.1, self.session_error_count) = (0, self.session_error_count + 1);
            return;
        }
        if matches!(self.protocol, Protocol::Session(_)) {
            self.session = (response.session_id, if response.session_id == 0 { 0 } else { self.session.1 + 1 });
        }
        let mut listed = BTreeSet::new();
        for topic in &response.responses {
            let is_match = |(known, _): &(Topic, _)| known.id == topic.topic_id || known.name == topic.topic.as_str();
            let topic_index = self.topics.iter().position(is_match).expect("the topic was not requested");
            for partition in &topic.partitions {
                assert!(listed.insert((topic_index, partition.partition_index)), "a partition is listed twice");
                self.topics[topic_index].1[partition.partition_index as usize].record_response(partition);
            }
        }
        let is_throttled = listed.is_empty() && response.throttle_time_ms > 0;
        let partition_count: usize = self.topics.iter().map(|(_, partitions)| partitions.len()).sum();
        assert!(!is_full || is_throttled || listed.len() == partition_count, "the response lacks a partition");
    }

    fn build_request(&mut self, is_full: bool) -> FetchRequest {
        let (id, epoch) = self.session;
        let mut request = FetchRequest::default().with_max_wait_ms(500).with_min_bytes(1).with_max_bytes(50 << 20);
        for (topic, partitions) in &mut self.topics {
            let mut entry = raw::build_fetch_request(topic, 0, 0).topics.remove(0);
            let template = entry.partitions.remove(0).with_partition_max_bytes(PARTITION_MAX_BYTES);
            for (index, partition) in (0..).zip(partitions) {
                if std::mem::take(&mut partition.has_moved) || is_full {
                    entry.partitions.push(template.clone().with_partition(index).with_fetch_offset(partition.offset));
                }
            }
            request.topics.extend(Some(entry).filter(|entry| !entry.partitions.is_empty()));
        }
        request.with_session_id(id).with_session_epoch(epoch)
    }
}

impl PartitionProgress {
    fn record_response(&mut self, partition: &PartitionData) {
        assert_eq!(partition.error_code, 0);
        let mut records = partition.records.as_deref().unwrap_or_default();
        let read_i32 = |batch: &[u8], offset: usize| i32::from_be_bytes(batch[offset..offset + 4].try_into().unwrap());
        while records.len() >= 12
            && let Some((batch, rest)) = records.split_at_checked(12 + read_i32(records, 8) as usize)
        {
            assert_eq!(batch[..8], self.offset.to_be_bytes(), "the batch does not start at the requested offset");
            // After last_offset_delta.
            self.offset = (self.offset + i64::from(read_i32(batch, 23)) + 1) % partition.high_watermark;
            (self.bytes, self.has_moved, records) = (self.bytes + batch.len() as u64, true, rest);
        }
    }
}
