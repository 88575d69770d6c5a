//! Decides how many bytes a flow takes from its source next, and whether it copies or splices them.

use std::task::{Context, Poll};

use tokio::net::TcpStream;

use super::MIN_READ_BYTES;
use crate::net::socket;
use crate::net::stream::MAX_READ_BYTES;

/// Fewer bytes are cheaper to copy than to splice.
const MIN_SPLICE_BYTES: usize = 48 << 10;
/// The size of the read after a spliced body, where the header of another large frame is likely.
const FRAME_HEAD_BYTES: usize = 2 << 10;

/// Limits reads to what the sink can accept, so that the bytes for a slow peer stay in the kernel.
#[derive(Debug, Default)]
pub(super) struct SendWindow {
    /// The sink's capacity when it was last measured.
    available_bytes: usize,
    /// Bytes read since that measurement.
    used_bytes: usize,
    /// While this is set, nothing is read.
    is_full: bool,
    was_spliced: bool,
}

impl SendWindow {
    /// Measures `open_sink` again if enough bytes have been read. Returns whether the window has stopped being full.
    pub fn update_capacity(&mut self, cx: &mut Context, open_sink: Option<&TcpStream>) -> bool {
        let was_full = std::mem::take(&mut self.is_full);
        if self.used_bytes >= MIN_READ_BYTES
            && let Some(sink) = open_sink
        {
            match socket::poll_send_capacity(cx, sink) {
                Poll::Ready(available_bytes) => (self.available_bytes, self.used_bytes) = (available_bytes, 0),
                Poll::Pending => self.is_full = true,
            }
        }
        was_full && !self.is_full
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    pub fn should_splice(&self, opaque_bytes: usize) -> bool {
        opaque_bytes >= if self.was_spliced { FRAME_HEAD_BYTES } else { MIN_SPLICE_BYTES }
    }

    pub fn compute_splice_limit(&self, opaque_bytes: usize) -> usize {
        self.compute_remaining_bytes().min(opaque_bytes)
    }

    pub fn compute_copy_limit(&self, opaque_bytes: usize) -> usize {
        let max_bytes = if self.was_spliced { opaque_bytes + FRAME_HEAD_BYTES } else { MAX_READ_BYTES };
        self.compute_remaining_bytes().min(max_bytes)
    }

    pub fn record_splice(&mut self, bytes: usize) {
        self.used_bytes += bytes;
        self.was_spliced = bytes > 0;
    }

    pub fn record_copy(&mut self, bytes: usize, limit: usize) {
        self.used_bytes += bytes;
        self.was_spliced &= bytes < limit;
    }

    fn compute_remaining_bytes(&self) -> usize {
        self.available_bytes.saturating_sub(self.used_bytes).max(MIN_READ_BYTES)
    }
}
