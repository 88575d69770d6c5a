//! Sizes a connection's kernel buffers, and reports what they hold to [`SocketMemory`].
//!
//! Buffers start small. They expand for a direction that moves data without waiting, where they stay empty. They fill
//! only while the connection waits, so only then are they measured.

use std::time::{Duration, Instant};

use tokio::net::TcpStream;

use crate::close::CloseReason;
use crate::connection::BufferGrowth;
use crate::net::socket::{self, BufferUsage, INITIAL_BUFFER_BYTES};
use crate::runtime::holder_table::Holder;
use crate::runtime::socket_memory::{Allocation, SocketMemory, SocketUsage};

/// The bytes that a direction moves between its attempts to expand.
const EXPANSION_INTERVAL_BYTES: u32 = 4 << 20;
/// A direction with a distant peer makes an earlier attempt, because each [`INITIAL_BUFFER_BYTES`] cost it a round trip.
const DISTANT_EXPANSION_BYTES: u32 = 256 << 10;
const MIN_DISTANT_ROUND_TRIP: Duration = Duration::from_millis(5);
/// It allows a window of at least 1 MiB.
const EXPANDED_BUFFER_BYTES: usize = 2 << 20;
/// The receive buffer for a distant peer is sized for 10 Gbit/s, with as much again for the kernel's overhead.
const BUFFER_BYTES_PER_ROUND_TRIP_MICROSECOND: usize = 2500;
const MAX_BUFFER_BYTES: usize = 32 << 20;
/// A connection that holds less is not recorded.
const MIN_RECORDED_BYTES: usize = 32 << 10;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// How long a grown receive buffer counts as full after the last wait, because a hold would fill it again.
const GROWTH_RESERVATION_TIME: Duration = Duration::from_secs(30);
/// How long a client may read nothing before it can be evicted.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct SocketBuffers<'a> {
    memory: &'a SocketMemory,
    requests: Expansion,
    responses: Expansion,
    wait: Option<Box<Wait>>,
}

#[derive(Default)]
struct Expansion {
    moved_bytes: u32,
    is_expanded: bool,
}

/// The state of a connection that has waited recently.
struct Wait {
    id: u64,
    holder: Holder,
    next_sample_at: Instant,
    growth: Option<BufferGrowth>,
    /// Set once the client's receive buffer has grown.
    reserved_until: Option<Instant>,
    /// The first sample after the last read from the broker.
    stalled_since: Option<Instant>,
}

impl<'a> SocketBuffers<'a> {
    pub fn new(memory: &'a SocketMemory) -> Self {
        Self { memory, requests: Expansion::default(), responses: Expansion::default(), wait: None }
    }

    pub fn record_request_bytes(&mut self, bytes: usize, is_held: bool, client: &TcpStream, holder: Holder) {
        if is_held {
            self.requests.moved_bytes = 0;
        } else if self.requests.try_expand(bytes, || is_distant(client), || self.memory.allows_expansion(holder)) {
            expand_receive_buffer(client);
        }
    }

    pub fn record_response_bytes(&mut self, bytes: usize, [client, broker]: [&TcpStream; 2], holder: Holder) {
        self.wait.iter_mut().for_each(|wait| wait.stalled_since = None);
        if self.responses.try_expand(
            bytes,
            || is_distant(broker) || is_distant(client),
            || self.memory.allows_expansion(holder),
        ) {
            expand_receive_buffer(broker);
            socket::set_send_buffer_limited(client, false);
        }
    }

    /// The first optional growth, and any required one, is decided immediately. Others wait for the next sample.
    pub fn request_growth(&mut self, growth: BufferGrowth, holder: Holder, now: Instant) {
        let wait = self.ensure_wait(holder, now);
        if wait.reserved_until.is_none() || matches!(growth, BufferGrowth::Required { .. }) {
            wait.next_sample_at = now;
        }
        wait.growth = Some(growth);
        wait.reserved_until = Some(now + GROWTH_RESERVATION_TIME);
    }

    fn ensure_wait(&mut self, holder: Holder, now: Instant) -> &mut Wait {
        self.wait.get_or_insert_with(|| {
            let (id, next_sample_at) = (self.memory.allocate_id(), now + SAMPLE_INTERVAL);
            Box::new(Wait { id, holder, next_sample_at, growth: None, reserved_until: None, stalled_since: None })
        })
    }

    /// Takes a sample if one is due. `sockets` are the client's and the broker's. Fails if the connection is evicted.
    pub fn update_usage(
        &mut self,
        sockets: [&TcpStream; 2],
        holder: Holder,
        is_waiting: bool,
        now: Instant,
    ) -> Result<(), CloseReason> {
        if is_waiting {
            self.ensure_wait(holder, now);
        }
        let Some(wait) = self.wait.as_mut().filter(|wait| now >= wait.next_sample_at) else { return Ok(()) };
        let ([client_socket, broker_socket], [client, broker]) = (sockets, sockets.map(socket::measure_buffer_usage));
        let (growth, occupied_bytes) = (wait.growth.take(), client.received.max(client.receive_capacity));
        wait.next_sample_at = now + SAMPLE_INTERVAL;
        wait.reserved_until = wait.reserved_until.and_then(|until| {
            if is_waiting { Some(now + GROWTH_RESERVATION_TIME) } else { (now < until).then_some(until) }
        });
        let response_bytes = broker.received + client.unacknowledged;
        let other_bytes = response_bytes + broker.unacknowledged;
        let bytes = other_bytes + if wait.reserved_until.is_some() { occupied_bytes } else { client.received };
        let is_recorded = bytes >= MIN_RECORDED_BYTES && (is_waiting || wait.reserved_until.is_some());
        if !is_recorded || wait.holder != holder {
            self.memory.remove_usage(std::mem::replace(&mut wait.holder, holder), wait.id);
        }
        if !is_recorded {
            self.wait = None;
            return Ok(());
        }

        let (desired_capacity, is_required) = match growth {
            Some(BufferGrowth::Optional { capacity }) => (capacity, false),
            Some(BufferGrowth::Required { free_bytes }) => (occupied_bytes + free_bytes, true),
            None => (0, false),
        };
        let is_stalled = now >= *wait.stalled_since.get_or_insert(now) + STALL_TIMEOUT && response_bytes > bytes / 2;
        let desired_bytes = other_bytes + desired_capacity.min(MAX_BUFFER_BYTES);
        let usage = SocketUsage { bytes, desired_bytes, is_required, is_stalled };
        let Allocation::Bytes(allowed_bytes) = self.memory.update_usage(holder, wait.id, usage) else {
            // After a normal close, the kernel would keep the unsent bytes for minutes.
            let _ = client_socket.set_zero_linger();
            return Err(CloseReason::SocketMemoryEvicted);
        };
        let capacity = allowed_bytes.saturating_sub(other_bytes).max(INITIAL_BUFFER_BYTES);
        if allowed_bytes > bytes {
            socket::grow_receive_buffer(client_socket, capacity);
        } else if allowed_bytes < bytes {
            if can_shrink(client, capacity) {
                socket::shrink_receive_buffer(client_socket, capacity);
                self.requests = Expansion::default();
            }
            if can_shrink(broker, INITIAL_BUFFER_BYTES) {
                socket::shrink_receive_buffer(broker_socket, INITIAL_BUFFER_BYTES);
                socket::set_send_buffer_limited(client_socket, true);
                self.responses = Expansion::default();
            }
        }
        Ok(())
    }

    pub fn next_sample_at(&self) -> Option<Instant> {
        self.wait.as_ref().map(|wait| wait.next_sample_at)
    }
}

impl Drop for SocketBuffers<'_> {
    fn drop(&mut self) {
        self.wait.iter().for_each(|wait| self.memory.remove_usage(wait.holder, wait.id));
    }
}

impl Expansion {
    /// Returns true if the buffers must expand now.
    fn try_expand(
        &mut self,
        bytes: usize,
        is_distant: impl FnOnce() -> bool,
        is_allowed: impl FnOnce() -> bool,
    ) -> bool {
        if self.is_expanded {
            return false;
        }
        let previous_bytes = self.moved_bytes;
        self.moved_bytes += bytes as u32;
        let is_early_attempt =
            (previous_bytes + 1..=self.moved_bytes).contains(&DISTANT_EXPANSION_BYTES) && is_distant();
        self.is_expanded = (is_early_attempt || self.moved_bytes >= EXPANSION_INTERVAL_BYTES) && is_allowed();
        self.moved_bytes %= EXPANSION_INTERVAL_BYTES;
        self.is_expanded
    }
}

fn is_distant(socket: &TcpStream) -> bool {
    socket::measure_min_round_trip(socket) >= MIN_DISTANT_ROUND_TRIP
}

fn expand_receive_buffer(socket: &TcpStream) {
    let round_trip_micros = socket::measure_min_round_trip(socket).as_micros() as usize;
    let capacity = round_trip_micros.saturating_mul(BUFFER_BYTES_PER_ROUND_TRIP_MICROSECOND);
    socket::grow_receive_buffer(socket, capacity.clamp(EXPANDED_BUFFER_BYTES, MAX_BUFFER_BYTES));
}

/// Whether a receive buffer is clearly larger than `capacity`, and so full that Linux has closed its window.
fn can_shrink(usage: BufferUsage, capacity: usize) -> bool {
    let threshold = usage.receive_capacity / 8 * 7;
    capacity < threshold && usage.received >= threshold
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distant_peer_expands_buffers_earlier_only_if_allowed() {
        let count_reads = |is_distant, is_allowed| {
            let mut expansion = Expansion::default();
            (1..=100).find(|_| expansion.try_expand(64 << 10, || is_distant, || is_allowed))
        };
        assert_eq!(
            [count_reads(true, true), count_reads(false, true), count_reads(true, false)],
            [Some(4), Some(64), None]
        );
    }
}
