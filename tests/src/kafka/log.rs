//! Reads a topic's records from the brokers.

use std::fs;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use kafka_protocol::records::{Compression, RecordBatchDecoder};

use crate::{Cluster, RawClient, Topic, raw, wait_until_equal};

/// Each call reads the whole topic from its leaders.
pub struct TopicLog<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) topic: &'a Topic,
}

/// A record in the log, identified by the `tag:sequence:` prefix of its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogRecord {
    pub partition: i32,
    pub offset: i64,
    pub tag: String,
    pub sequence: u64,
}

impl TopicLog<'_> {
    /// Returns every record of an uncompressed topic, including aborted ones, ordered by partition and offset.
    pub fn read_records(&self) -> Vec<LogRecord> {
        let mut log_records = Vec::new();
        self.for_each_batch(|partition, mut batch| {
            let batch = RecordBatchDecoder::decode(&mut batch).expect("failed to decode an uncompressed batch");
            for record in batch.records.iter().filter(|record| !record.control) {
                let (tag, sequence) = parse_label(record.value.as_deref().unwrap_or_default())
                    .expect("the record value has no tag:sequence: prefix");
                log_records.push(LogRecord { partition, offset: record.offset, tag, sequence });
            }
        });
        log_records
    }

    /// Returns the sorted sequence numbers of producer `tag`, including duplicates.
    pub fn read_sequences(&self, tag: &str) -> Vec<u64> {
        let records = self.read_records().into_iter().filter(|record| record.tag == tag);
        let mut sequences: Vec<_> = records.map(|record| record.sequence).collect();
        sequences.sort_unstable();
        sequences
    }

    /// Waits until producer `tag` has each of `expected` in the topic exactly once, and no other record.
    #[track_caller]
    pub fn wait_for_sequences(&self, tag: &str, expected: Range<u64>) {
        let description = format!("the (missing, surplus) sequences of {tag:?} in {}", self.topic.name);
        wait_until_equal(&description, (vec![], vec![]), || {
            let mut surplus = self.read_sequences(tag);
            let is_missing =
                |sequence: &u64| surplus.binary_search(sequence).map(|index| surplus.remove(index)).is_err();
            (Vec::from_iter(expected.clone().filter(is_missing)), surplus)
        });
    }

    /// Returns the compression codec of each batch in the topic.
    pub fn read_codecs(&self) -> Vec<Compression> {
        let mut codecs = Vec::new();
        self.for_each_batch(|_, mut batch| {
            let headers = RecordBatchDecoder::decode_batch_info(&mut batch).expect("failed to decode the batch header");
            codecs.extend(headers.iter().map(|header| header.compression));
        });
        codecs
    }

    /// Returns the size in bytes of each batch in the topic.
    pub fn read_batch_sizes(&self) -> Vec<u64> {
        let mut sizes = Vec::new();
        self.for_each_batch(|_, batch| sizes.push(batch.len() as u64));
        sizes
    }

    fn for_each_batch(&self, mut visit: impl FnMut(i32, Bytes)) {
        let Self { cluster, topic } = self;
        for partition in 0..topic.partitions {
            let mut leader = RawClient::connect(cluster.address(cluster.get_leader(topic, partition)));
            let mut offset = 0;
            let mut end = None;
            while end.is_none_or(|end| offset < end) {
                let mut reply = leader.call_api(&raw::build_fetch_request(topic, partition, offset), 12).body;
                let data = reply.responses.remove(0).partitions.remove(0);
                assert_eq!(data.error_code, 0, "reading {}-{partition}", topic.name);
                end.get_or_insert(data.high_watermark);
                let mut records = data.records.unwrap_or_default();
                while let Some((batch, next_offset)) = split_batch(&mut records) {
                    visit(partition, batch);
                    offset = next_offset;
                }
            }
        }
    }
}

/// Removes the first batch from `records` and returns it with the next offset. Returns `None` for the partial batch
/// that may end a Fetch response.
fn split_batch(records: &mut Bytes) -> Option<(Bytes, i64)> {
    let base_offset = i64::from_be_bytes(records.get(0..8)?.try_into().ok()?);
    let size = 12 + u32::from_be_bytes(records.get(8..12)?.try_into().ok()?) as usize;
    let last_offset_delta = i32::from_be_bytes(records.get(23..27)?.try_into().ok()?);
    let next_offset = base_offset + i64::from(last_offset_delta) + 1;
    (size <= records.len()).then(|| (records.split_to(size), next_offset))
}

fn parse_label(value: &[u8]) -> Option<(String, u64)> {
    let mut fields = value.splitn(3, |&byte| byte == b':').map(str::from_utf8);
    Some((fields.next()?.ok()?.to_owned(), fields.next()?.ok()?.parse().ok()?))
}

pub(super) fn sum_segment_bytes(dir: &Path) -> u64 {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files
        .filter(|file| file.path().extension().is_some_and(|extension| extension == "log"))
        .filter_map(|file| Some(file.metadata().ok()?.len()))
        .sum()
}
