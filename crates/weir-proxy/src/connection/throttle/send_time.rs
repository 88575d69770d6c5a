//! Estimates when the client sent each request, which is when its timeout started.
//!
//! Pipelined requests stay unread while an earlier one is held. The socket's queue length is therefore sampled, and each
//! sample maps a stream offset to a time. A full receive buffer hides more bytes in the client's send buffer. They are
//! assumed to exist, because an estimate that is too early causes only a retry, and one that is too late can cause a
//! duplicate write.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weir_quota::MAX_OVERDRAFT_BYTES;

#[derive(Debug, Default)]
pub(in crate::connection) struct SendTimeEstimator {
    samples: VecDeque<Sample>,
    /// The stream offset up to which bytes are known to have arrived.
    received_offset: u64,
    last_received_at: Option<Instant>,
    last_sampled_at: Option<Instant>,
    /// Stops at its maximum.
    sample_count: u8,
    /// `None` once the receive buffer has had free space for [`BUFFER_SETTLE_TIME`].
    last_full_at: Option<Instant>,
}

/// The client may have sent the bytes before `end_offset` by `time`.
#[derive(Debug)]
struct Sample {
    time: Instant,
    end_offset: u64,
}

/// The client's unprocessed bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backlog {
    /// Already read from the socket.
    pub buffered_bytes: u64,
    /// Still in the socket's receive buffer.
    pub queued_bytes: u64,
    /// The size of the receive buffer.
    pub capacity: u64,
}

/// Why a held request may need a larger receive buffer.
#[derive(Debug, Clone, Copy)]
pub(in crate::connection) enum BufferDemand {
    /// The worst-case estimate could reject a backlog that fits in `admissible_bytes`, which is what the producer's
    /// share of the quota admits within its timeout.
    MeasureBacklog { admissible_bytes: u64 },
    /// After a client closes, its kernel drops unsent acks=0 writes if the receive window stays zero for minutes.
    ReopenWindow,
    /// Its kernel also drops them if a response arrives, so they must be received before one is sent.
    ReceiveBacklog,
}

/// A larger receive buffer, which is granted as far as the process's socket memory allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum BufferGrowth {
    Optional {
        capacity: usize,
    },
    /// Without this much more space, acks=0 writes may be lost.
    Required {
        free_bytes: usize,
    },
}

impl SendTimeEstimator {
    pub(super) fn next_sample_at(&self, is_holding: bool, is_client_closed: bool, now: Instant) -> Option<Instant> {
        let interval = match self.sample_count {
            _ if is_client_closed => CLOSED_CLIENT_SAMPLE_INTERVAL,
            // A short-lived client fills the buffer and closes within milliseconds, and others follow it until that is seen.
            count @ ..INITIAL_SAMPLE_COUNT => SAMPLE_INTERVAL / (1 << (INITIAL_SAMPLE_COUNT - count)),
            _ => SAMPLE_INTERVAL,
        };
        (is_holding || self.is_receive_buffer_full() || !self.samples.is_empty())
            .then(|| self.last_sampled_at.map_or(now, |sampled_at| sampled_at + interval))
    }

    /// `offset` is the stream offset at which `backlog` starts.
    pub(super) fn record_sample(&mut self, offset: u64, backlog: Backlog, now: Instant) {
        (self.last_sampled_at, self.sample_count) = (Some(now), self.sample_count.saturating_add(1));
        let mut end_offset = offset + backlog.buffered_bytes + backlog.queued_bytes;
        if std::mem::replace(&mut self.received_offset, end_offset) != end_offset {
            self.last_received_at = Some(now);
        }
        if backlog.queued_bytes * BUFFER_OVERHEAD_FACTOR >= backlog.capacity {
            self.last_full_at = Some(now);
            end_offset += MAX_CLIENT_SEND_BUFFER_BYTES;
        } else if self.last_full_at.is_none_or(|full_at| now >= full_at + BUFFER_SETTLE_TIME) {
            self.last_full_at = None;
            self.samples.iter_mut().for_each(|sample| sample.end_offset = sample.end_offset.min(end_offset));
        }
        self.remove_samples_before(offset);
        let is_at_limit = self.samples.len() == MAX_SAMPLES;
        match self.samples.back_mut() {
            Some(newest) if is_at_limit || end_offset <= newest.end_offset => {
                newest.end_offset = newest.end_offset.max(end_offset);
            }
            _ if end_offset > offset => self.samples.push_back(Sample { time: now, end_offset }),
            _ => {}
        }
    }

    /// `None` if the byte at `offset` arrived after the last sample.
    pub(super) fn estimate_send_time(&mut self, offset: u64) -> Option<Instant> {
        self.remove_samples_before(offset);
        self.samples.front().map(|sample| sample.time)
    }

    pub fn has_received_offset(&self, offset: u64) -> bool {
        offset < self.received_offset
    }

    /// Whether the client may have data, or a FIN, that it has been unable to deliver.
    pub fn is_receive_buffer_full(&self) -> bool {
        self.last_full_at.is_some()
    }

    pub fn get_hidden_backlog_bytes(&self) -> u64 {
        if self.is_receive_buffer_full() { MAX_CLIENT_SEND_BUFFER_BYTES } else { 0 }
    }

    /// Returns the growth of the receive buffer that would meet `demand`, if it needs any.
    pub(super) fn plan_buffer_growth(
        &mut self,
        backlog: Backlog,
        demand: BufferDemand,
        now: Instant,
    ) -> Option<BufferGrowth> {
        let create_optional = |capacity: u64| {
            (capacity > backlog.capacity).then_some(BufferGrowth::Optional { capacity: capacity as usize })
        };
        match demand {
            _ if !self.is_receive_buffer_full() => None,
            BufferDemand::MeasureBacklog { admissible_bytes }
                if admissible_bytes < backlog.queued_bytes + MAX_CLIENT_SEND_BUFFER_BYTES =>
            {
                let payload_bytes = admissible_bytes.min(MAX_CLIENT_SEND_BUFFER_BYTES) + MAX_OVERDRAFT_BYTES;
                create_optional(BUFFER_OVERHEAD_FACTOR * payload_bytes)
            }
            BufferDemand::MeasureBacklog { .. } => None,
            BufferDemand::ReopenWindow if self.last_received_at.is_some_and(|time| now >= time + REOPEN_INTERVAL) => {
                self.last_received_at = Some(now);
                Some(BufferGrowth::Required { free_bytes: MIN_WINDOW_BYTES.max(backlog.capacity / 8) as usize })
            }
            // A short-lived client's FIN is behind the rest of its send buffer.
            BufferDemand::ReopenWindow => create_optional(CLIENT_BACKLOG_BUFFER_BYTES),
            BufferDemand::ReceiveBacklog => {
                Some(BufferGrowth::Required { free_bytes: CLIENT_BACKLOG_BUFFER_BYTES as usize })
            }
        }
    }

    fn remove_samples_before(&mut self, offset: u64) {
        while self.samples.pop_front_if(|sample| sample.end_offset <= offset).is_some() {}
        if self.samples.is_empty() {
            // Frees the allocation.
            self.samples = VecDeque::new();
        }
    }
}

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Up to this many samples, the interval doubles from under a millisecond.
const INITIAL_SAMPLE_COUNT: u8 = 8;
/// A closed client sends nothing new, and many such connections may be waiting.
const CLOSED_CLIENT_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// At this limit, new bytes take the time of the newest sample.
const MAX_SAMPLES: usize = 512;
/// Linux retries a closed socket's unsent bytes for at least 100 s.
const REOPEN_INTERVAL: Duration = Duration::from_secs(45);
/// Linux advertises no window smaller than one segment or a sixteenth of the buffer.
const MIN_WINDOW_BYTES: u64 = 256 << 10;
/// Linux's default maximum in `net.ipv4.tcp_wmem`.
const MAX_CLIENT_SEND_BUFFER_BYTES: u64 = 4 << 20;
/// The receive buffer that a client's whole send buffer fits in, with the usual kernel overhead.
const CLIENT_BACKLOG_BUFFER_BYTES: u64 = 2 * MAX_CLIENT_SEND_BUFFER_BYTES + MIN_WINDOW_BYTES;
/// A buffer's size includes kernel overhead, so it may be full when its payload is the size divided by this.
const BUFFER_OVERHEAD_FACTOR: u64 = 3;
/// Once the receive buffer has had free space for this long, the client's send buffer is empty.
const BUFFER_SETTLE_TIME: Duration = Duration::from_millis(300);
