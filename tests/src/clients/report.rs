//! The events and reports that the client drivers emit.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;

/// Records acknowledged to a producer, or delivered to a consumer, within an interval of about 20 ms.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct ProgressEvent {
    /// The Unix time of the first record, in milliseconds.
    pub at_ms: u64,
    pub partition: i32,
    pub records: u64,
    /// Bytes of record values, without Kafka's framing.
    pub bytes: u64,
}

/// The final report of a producer. A sent record that is in none of the sets was still pending.
#[derive(Clone, Debug, Deserialize)]
pub struct ProducerReport {
    /// The client library's version.
    pub version: String,
    /// The number of records passed to the client. Their sequence numbers start at 0.
    pub sent: u64,
    pub acked: SequenceSet,
    pub failed: SequenceSet,
    /// Records in transactions that the driver aborted.
    pub aborted: SequenceSet,
    /// Counts of record and client errors, by the client library's error name.
    pub errors: BTreeMap<String, u64>,
    /// The number of retried records. Only Java reports it.
    pub retries: Option<u64>,
    #[serde(flatten)]
    pub session: SessionReport,
    /// Java's `produce-throttle-time-avg`, or the mean of librdkafka's `throttle_cb` events. Otherwise 0.
    #[serde(default)]
    pub throttle_avg_ms: f64,
    #[serde(default)]
    pub throttle_max_ms: f64,
}

/// The final report of a run, summed over its consumers.
#[derive(Clone, Debug, Deserialize)]
pub struct ConsumerReport {
    /// The client library's version.
    pub version: String,
    pub records: u64,
    pub bytes: u64,
    /// Delivered sequence numbers, by producer tag.
    pub sequences: BTreeMap<String, SequenceSet>,
    /// Records delivered more than once to the group, or to one consumer without a group.
    pub duplicates: u64,
    /// Forward jumps in a partition's offsets. They are expected with transactions and share groups.
    pub gaps: u64,
    /// Records delivered after a later record of the same producer and partition.
    pub reordered: u64,
    /// Rebalance listener calls before closing. Without a rebalance, `assigned` is 1 and `revoked` and `lost` are 0.
    pub assigned: u64,
    pub revoked: u64,
    pub lost: u64,
    pub errors: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub session: SessionReport,
    /// Java's `fetch-throttle-time-avg`, or the mean of librdkafka's `throttle_cb` events. Otherwise 0.
    #[serde(default)]
    pub throttle_avg_ms: f64,
    #[serde(default)]
    pub throttle_max_ms: f64,
}

/// The logins and connections of a producer or consumer.
#[derive(Clone, Debug, Deserialize)]
pub struct SessionReport {
    /// The client's error message for its first failed login or TLS handshake, including the broker's message.
    pub login_failure: Option<String>,
    /// Java's `successful-reauthentication-total`. `None` for other clients, as are the next two fields.
    pub reauthentications: Option<u64>,
    /// Java's `failed-reauthentication-total`.
    pub failed_reauthentications: Option<u64>,
    /// Java's `connection-close-total`, before the client itself is closed.
    pub connections_closed: Option<u64>,
}

impl ConsumerReport {
    /// Asserts that the consumer kept its first assignment, and received no record twice.
    #[track_caller]
    pub fn assert_no_rebalance(&self) {
        assert_eq!((self.assigned, self.revoked, self.lost, self.duplicates), (1, 0, 0, 0), "{self:?}");
    }
}

/// A set of sequence numbers, stored as sorted, non-adjacent, half-open ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct SequenceSet(Vec<(u64, u64)>);

impl SequenceSet {
    pub fn len(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.0.iter().any(|&(start, end)| (start..end).contains(&sequence))
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|&(start, end)| start..end)
    }

    pub fn to_vec(&self) -> Vec<u64> {
        self.iter().collect()
    }
}

impl From<Range<u64>> for SequenceSet {
    fn from(range: Range<u64>) -> Self {
        if range.is_empty() { Self::default() } else { Self(vec![(range.start, range.end)]) }
    }
}
