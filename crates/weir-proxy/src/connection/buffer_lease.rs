//! One connection's part of the [`BufferPool`], for a request that must be buffered whole.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use weir_wire::frame;

use super::decision::Step;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::runtime::buffer_pool::{BufferPool, QueuePosition, STALL_TIMEOUT, StalledRequest};
use crate::runtime::holder_table::Holder;

/// A buffer up to this size needs no lease. It fits a sessionless Fetch for about 1000 partitions.
const MAX_UNLEASED_BYTES: usize = 32 << 10;
/// A request that needs more than this to be routed is assumed to be needed whole.
const MAX_PREFIX_BYTES: usize = 8 << 10;
/// The size of a read that may start another large request, so that the rest can wait in the socket.
const UNLEASED_READ_BYTES: usize = 16 << 10;

pub(super) struct BufferLease {
    active: Option<Box<ActiveLease>>,
    has_sent_large_request: bool,
    waker: Waker,
}

struct ActiveLease {
    cluster: Arc<ClusterContext>,
    holder: Holder,
    bytes: usize,
    /// Set while it waits for more bytes from the pool.
    queue_position: Option<QueuePosition>,
    progress: Progress,
}

enum Progress {
    /// The request waits for the proxy and not for the client.
    Held,
    Receiving {
        stalls_at: Instant,
    },
    Stalled(StalledRequest),
}

/// The memory that the current request occupies.
pub(super) struct BufferedRequest<'a> {
    /// The client's unprocessed bytes.
    pub input: &'a [u8],
    pub is_at_frame_start: bool,
    /// The size of its error response so far, and of the requests and responses that the connection keeps.
    pub rejection_bytes: usize,
}

impl BufferLease {
    pub fn new(waker: Waker) -> Self {
        Self { active: None, has_sent_large_request: false, waker }
    }

    /// Accounts for `request` after `step`. Returns true if it must wait for memory, and fails if it has been evicted.
    #[inline(always)]
    pub fn update_size(
        &mut self,
        step: &Step,
        request: BufferedRequest,
        cluster: &Arc<ClusterContext>,
        get_holder: impl FnOnce() -> Holder,
        now: Instant,
    ) -> Result<bool, CloseReason> {
        let bytes = match step {
            Step::NeedMore => request.compute_required_bytes(),
            Step::Hold | Step::Replace { consumed: 0, .. } => {
                self.active.iter_mut().for_each(|lease| lease.mark_held());
                return Ok(false);
            }
            _ if request.rejection_bytes > MAX_UNLEASED_BYTES => return Ok(false),
            _ => 0,
        };
        if bytes <= MAX_UNLEASED_BYTES {
            self.release_memory();
            return Ok(false);
        }
        self.has_sent_large_request = true;
        let lease = self.active.get_or_insert_with(|| {
            let (cluster, holder) = (Arc::clone(cluster), get_holder());
            Box::new(ActiveLease { cluster, holder, bytes: 0, queue_position: None, progress: Progress::Held })
        });
        let is_acquired = lease.poll_size(bytes, &self.waker, now);
        lease.check_progress(&self.waker, now).map(|()| !is_acquired)
    }

    pub fn release_memory(&mut self) {
        self.active = None;
    }

    /// The maximum number of bytes to read from the client now.
    pub fn read_limit(&self) -> usize {
        if self.has_sent_large_request && self.active.is_none() { UNLEASED_READ_BYTES } else { usize::MAX }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        if let Progress::Receiving { stalls_at } = self.active.as_ref()?.progress { Some(stalls_at) } else { None }
    }
}

impl BufferedRequest<'_> {
    /// A frame is leased whole, or partly received frames could fill the pool and wait for each other.
    fn compute_required_bytes(&self) -> usize {
        let is_needed_whole = self.is_at_frame_start && self.input.len() > MAX_PREFIX_BYTES;
        let length = is_needed_whole.then(|| frame::parse_request_length(self.input, usize::MAX).ok()).flatten();
        length.unwrap_or(0).min(frame::MAX_DECODE_BYTES).max(self.input.len()) + self.rejection_bytes
    }
}

impl ActiveLease {
    fn get_pool(&self) -> &BufferPool {
        &self.cluster.limits.buffer_pool
    }

    /// Returns whether the lease covers `bytes`.
    #[cold]
    fn poll_size(&mut self, bytes: usize, waker: &Waker, now: Instant) -> bool {
        let (pool, added_bytes) = (&self.cluster.limits.buffer_pool, bytes.saturating_sub(self.bytes));
        let is_acquired = added_bytes == 0 || (self.queue_position.is_none() && pool.try_acquire(added_bytes)) || {
            let join_queue = || pool.join_queue(self.holder, added_bytes, waker.clone(), now);
            pool.poll_acquire(self.queue_position.get_or_insert_with(join_queue), added_bytes)
        };
        if is_acquired {
            self.bytes += added_bytes;
            self.leave_queue();
        }
        is_acquired
    }

    #[cold]
    fn check_progress(&mut self, waker: &Waker, now: Instant) -> Result<(), CloseReason> {
        match &self.progress {
            Progress::Held if self.bytes > 0 => self.progress = Progress::Receiving { stalls_at: now + STALL_TIMEOUT },
            Progress::Receiving { stalls_at } if now >= *stalls_at => {
                self.progress =
                    Progress::Stalled(self.get_pool().insert_stalled(self.holder, self.bytes, waker.clone()));
            }
            Progress::Stalled(request) if self.get_pool().is_evicted(request) => {
                return Err(CloseReason::StalledRequestEvicted);
            }
            _ => {}
        }
        Ok(())
    }

    fn mark_held(&mut self) {
        self.leave_queue();
        if let Progress::Stalled(request) = std::mem::replace(&mut self.progress, Progress::Held) {
            self.get_pool().remove_stalled(request);
        }
    }

    fn leave_queue(&mut self) {
        if let Some(position) = self.queue_position.take() {
            self.get_pool().leave_queue(position);
        }
    }
}

impl Drop for ActiveLease {
    fn drop(&mut self) {
        self.get_pool().release_bytes(self.bytes);
        self.mark_held();
    }
}
