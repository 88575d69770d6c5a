//! The harmful behaviours, what shows each in one tick's rates, and the limit that contains it.
//!
//! A request threshold is a base plus what a healthy connection can send, for each connection that sends such requests.
//! So a large service with one client.id stays below it. The base is low, because a loop that waits for each response
//! slows down with the broker.

use enum_map::Enum;
use strum::{IntoStaticStr, VariantArray};
use weir_quota::{Direction, Key};

use crate::activity::{Activity, RequestKind};
use crate::activity_rates::ActivityRates;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Enum, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    ProducerPerMessage,
    RebalanceLoop,
    ReconnectLoop,
    MetadataStorm,
    CommitPerRecord,
    HotFetchLoop,
    TinyBatches,
}

/// A batch of one record of 1000 bytes is larger.
const MAX_TINY_BATCH_BYTES: f32 = 1024.0;
/// A commit after each poll of 500 records covers more.
const MAX_BYTES_PER_COMMIT: f32 = 16_384.0;
/// A consumer with larger responses is reading a backlog. An empty response has about 40 bytes per partition.
const MAX_HOT_FETCH_BYTES: f32 = 16_384.0;
/// The requests of one kind that a new connection or a group join explains.
const REQUESTS_PER_START: f32 = 3.0;

impl FindingKind {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The kind of request whose origin is the finding's.
    pub fn get_request_kind(self) -> RequestKind {
        match self {
            Self::ProducerPerMessage | Self::TinyBatches => RequestKind::Produce,
            Self::RebalanceLoop => RequestKind::GroupJoin,
            Self::ReconnectLoop => RequestKind::Other,
            Self::MetadataStorm => RequestKind::Metadata,
            Self::CommitPerRecord => RequestKind::OffsetCommit,
            Self::HotFetchLoop => RequestKind::Fetch,
        }
    }

    /// For a rebalance loop this is only its first half: a membership has ended early.
    pub(super) fn is_shown_by(self, sample: &ActivityRates) -> bool {
        let (rates, request_kind) = (&sample.rates, self.get_request_kind());
        let request_rate = sample.get_request_rate(request_kind);
        let exceeds_rate = |rate: f32, base: f32, per_connection: f32| {
            let start_rate = rates[Activity::Connections] + rates[Activity::UnpromptedJoins];
            rate - REQUESTS_PER_START * start_rate >= base + per_connection * count_connections(sample, request_kind)
        };
        // A client that starts closes at most its bootstrap connection, and keeps another.
        let closes_most_connections = rates[Activity::ShortConnections] >= 0.6 * rates[Activity::Connections].max(1.0);
        let fetch_byte_rate = sample.byte_rates[Direction::Fetch];
        match self {
            Self::ProducerPerMessage => {
                let id_rate = rates[Activity::ProducerIds];
                let address_count = sample.address_bits.count_ones().max(1) as f32;
                let is_leaking = id_rate >= 10.0 * address_count && request_rate <= REQUESTS_PER_START * id_rate;
                rates[Activity::ShortProducers] > 0.5 || (id_rate > 1.5 && closes_most_connections) || is_leaking
            }
            Self::RebalanceLoop => rates[Activity::ShortMemberships] > 0.0,
            Self::ReconnectLoop => {
                closes_most_connections
                    && rates[Activity::ShortConnections] >= 3.5 + 0.05 * count_connections(sample, request_kind)
            }
            Self::MetadataStorm => exceeds_rate(request_rate, 12.0, 2.0),
            Self::CommitPerRecord => {
                // A commit for each fetch is a common default. kafkajs, which declares no library, commits for each
                // partition of each fetch.
                let has_library =
                    sample.origins[request_kind].as_ref().is_some_and(|origin| !origin.library.is_empty());
                let max_commits_per_fetch = if has_library { 2.0 } else { 16.0 };
                // Kafka Streams with exactly-once commits every 100 ms.
                exceeds_rate(request_rate, 8.0, 12.0)
                    && request_rate > max_commits_per_fetch * sample.get_request_rate(RequestKind::Fetch)
                    && fetch_byte_rate < MAX_BYTES_PER_COMMIT * request_rate
            }
            Self::HotFetchLoop => {
                exceeds_rate(rates[Activity::ShortPolls], 15.0, 5.0)
                    && fetch_byte_rate < MAX_HOT_FETCH_BYTES * request_rate
            }
            // The default `linger.ms` of 5 allows 200 requests per second.
            Self::TinyBatches => {
                exceeds_rate(request_rate, 50.0, 200.0)
                    && sample.compute_batch_bytes().is_some_and(|bytes| bytes < MAX_TINY_BATCH_BYTES)
            }
        }
    }

    /// Whether a client with the finding `cause` also shows this behaviour as a side effect.
    pub(super) fn is_side_effect_of(self, cause: Self) -> bool {
        matches!(self, Self::ReconnectLoop | Self::MetadataStorm) && cause < self && cause <= Self::ReconnectLoop
    }

    /// Whether throttling by `key` slows this behaviour.
    pub(super) fn is_limited_by(self, key: Key) -> bool {
        let own_keys: &[Key] = match self {
            Self::ProducerPerMessage => &[Key::ProducerIdRate, Key::ConnectionCreationRate],
            Self::RebalanceLoop => &[Key::GroupJoinRate, Key::ConnectionCreationRate],
            Self::ReconnectLoop => &[Key::ConnectionCreationRate],
            Self::MetadataStorm => &[Key::MetadataRequestRate],
            Self::CommitPerRecord => &[Key::OffsetCommitRate],
            Self::HotFetchLoop => &[Key::ConsumerByteRate],
            Self::TinyBatches => &[Key::ProducerByteRate],
        };
        own_keys.contains(&key) || matches!(key, Key::RequestRate | Key::RequestPercentage | Key::Blocked)
    }

    /// Returns a rate for the whole cluster that is well below the threshold, and that leaves each of the client's
    /// connections what a healthy one needs.
    pub fn propose_limit(self, evidence: &ActivityRates) -> (Key, f32) {
        let request_kind = self.get_request_kind();
        let connection_count = count_connections(evidence, request_kind);
        // `request_rate` also counts the client's other requests.
        let other_rate =
            10.0 * ((evidence.sum_request_rates() - evidence.get_request_rate(request_kind)) / 10.0).round();
        match self {
            Self::ProducerPerMessage if evidence.has_new_producer_ids() => (Key::ProducerIdRate, 0.5),
            Self::ProducerPerMessage | Self::ReconnectLoop => {
                (Key::ConnectionCreationRate, (count_connections(evidence, RequestKind::Other) / 50.0).ceil())
            }
            Self::RebalanceLoop => (Key::GroupJoinRate, 0.1),
            Self::MetadataStorm => (Key::MetadataRequestRate, connection_count.max(5.0)),
            Self::CommitPerRecord => (Key::OffsetCommitRate, 10.0 * connection_count),
            Self::HotFetchLoop => (Key::RequestRate, 8.0 + 2.0 * connection_count + other_rate),
            Self::TinyBatches => (Key::RequestRate, 50.0 * connection_count + other_rate),
        }
    }
}

fn count_connections(rates: &ActivityRates, kind: RequestKind) -> f32 {
    rates.open_connections[kind].max(1) as f32
}
