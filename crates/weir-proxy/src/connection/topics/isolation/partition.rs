//! The state of one partition of a limited topic, and the division of a grant's bytes among such partitions.

use weir_wire::fetch::PartitionRequest;
use weir_wire::response::LogOffsets;

pub(super) struct LimitedPartition {
    /// What the client last asked for. A request in a session omits it while it is unchanged.
    pub request: PartitionRequest,
    /// False once the client has left it out. It is kept, because clients do that while they have buffered records.
    pub is_requested: bool,
    /// The limit on `partition_max_bytes` in the current request. `None` if the partition is left out.
    pub max_bytes: Option<u32>,
    /// The same in the broker's session.
    pub broker_max_bytes: Option<u32>,
    pub offsets: LogOffsets,
    /// The size of the last batch, or an estimate. It is 0 if there is neither.
    pub batch_bytes: u32,
    /// The size of its records in the response that is streaming.
    pub response_bytes: u32,
    /// The number of the last request that returned its records.
    pub last_served: u64,
}

/// A `max_bytes` that leaves the client's value unchanged.
pub(super) const UNLIMITED: u32 = u32::MAX;
/// The Java producer's default `batch.size`.
pub(super) const DEFAULT_BATCH_BYTES: u32 = 16 << 10;

impl LimitedPartition {
    pub fn new(request: PartitionRequest) -> Self {
        Self {
            request,
            is_requested: true,
            max_bytes: None,
            broker_max_bytes: None,
            offsets: LogOffsets::UNKNOWN,
            batch_bytes: 0,
            response_bytes: 0,
            last_served: 0,
        }
    }

    /// Whether the broker has reported records that the client can read and has not read.
    pub fn has_backlog(&self, is_read_committed: bool) -> bool {
        let end_offset = if is_read_committed { self.offsets.last_stable_offset } else { self.offsets.high_watermark };
        end_offset > self.request.fetch_offset()
    }

    /// Returns the request to send to the broker, unless the partition is left out.
    pub fn get_limited_request(&self) -> Option<PartitionRequest> {
        self.max_bytes.map(|limit| if limit == UNLIMITED { self.request } else { self.request.with_max_bytes(limit) })
    }

    /// Call at the end of a response. Returns whether `max_bytes` kept records out of it.
    pub fn finish_response(&mut self, is_read_committed: bool) -> bool {
        let response_bytes = std::mem::take(&mut self.response_bytes);
        let Some(max_bytes) = self.max_bytes.filter(|max_bytes| *max_bytes != UNLIMITED) else { return false };
        if response_bytes > 0 {
            return response_bytes.saturating_add(self.batch_bytes) > max_bytes;
        }
        let has_backlog = self.has_backlog(is_read_committed);
        if has_backlog && max_bytes >= self.batch_bytes.max(DEFAULT_BATCH_BYTES) {
            // Its next batch did not fit.
            self.batch_bytes = max_bytes.saturating_mul(2);
        }
        has_backlog
    }
}

/// Sets the `max_bytes` of `partitions`, so that their sum is about `total_bytes`. Those with a backlog share at least
/// half of it, and get whole batches in the order in which they were last served.
pub(super) fn divide_bytes(partitions: &mut [&mut LimitedPartition], total_bytes: u64, is_read_committed: bool) {
    partitions.sort_unstable_by_key(|partition| (!partition.has_backlog(is_read_committed), partition.last_served));
    let backlog_count = partitions.partition_point(|partition| partition.has_backlog(is_read_committed));
    let idle_count = (partitions.len() - backlog_count) as u64;
    let idle_share = total_bytes / partitions.len().max(1) as u64 / if backlog_count > 0 { 2 } else { 1 };
    let backlog_share = (total_bytes - idle_share * idle_count) / backlog_count.max(1) as u64;
    let mut remaining_bytes = total_bytes;
    for (index, partition) in partitions.iter_mut().enumerate() {
        let (client_max_bytes, batch_bytes) = (partition.request.max_bytes().into(), partition.batch_bytes.into());
        let share = match batch_bytes {
            _ if index >= backlog_count => idle_share,
            0 => backlog_share.max(DEFAULT_BATCH_BYTES.into()),
            _ => backlog_share.max(batch_bytes),
        };
        let share = share.min(client_max_bytes);
        let granted_bytes = share.min(remaining_bytes);
        remaining_bytes -= granted_bytes;
        partition.max_bytes = Some(if granted_bytes == client_max_bytes {
            UNLIMITED
        } else {
            // The broker truncates the last batch, which wastes quota. With 0, new records would not end a long poll.
            (granted_bytes - granted_bytes.checked_rem(batch_bytes).unwrap_or(0)).max(1) as u32
        });
    }
}
