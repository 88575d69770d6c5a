//! A connection's handle on the wait queues of buckets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use crate::TrafficClass;
use crate::bucket::{Bucket, SharedBucket};
use crate::fair_queue::QueueSequence;
use crate::wait_queue::FlowKey;

static NEXT_TICKET: AtomicU64 = AtomicU64::new(0);

/// A connection's position in the wait queue of the one bucket that blocks it.
#[derive(Debug)]
pub struct Waiter {
    waker: Waker,
    sequence: Option<QueueSequence>,
    queue: Option<SharedBucket>,
    /// Whether a request has reached its deadline since the last admission without the overdraft.
    pub(crate) is_overdue: bool,
    /// The class of the connection's fetches. It applies only in `consumer_byte_rate` buckets.
    pub class: TrafficClass,
}

impl Waiter {
    /// `waker` is woken when the waiter becomes first in its queue or may bypass it, or a reservation is refunded.
    pub fn new(waker: Waker) -> Self {
        Self { waker, sequence: None, queue: None, is_overdue: false, class: TrafficClass::Normal }
    }

    /// Returns a waiter of the same connection, for a second queue.
    pub fn create_sibling(&self) -> Self {
        Self::new(self.waker.clone())
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Leaves the queue, but keeps the position for the next admission attempt.
    pub fn leave_queue(&mut self) {
        self.set_queue(None);
    }

    /// A request that has not been queued sorts after every sequence.
    pub(crate) fn get_sequence(&self) -> QueueSequence {
        self.sequence.unwrap_or(QueueSequence::MAX)
    }

    /// Call [`Self::set_queue`] after unlocking all buckets.
    pub(crate) fn join_queue(&mut self, bucket: &mut Bucket, flow: FlowKey, cost: u64) {
        let sequence = *self.sequence.get_or_insert_with(|| NEXT_TICKET.fetch_add(1, Ordering::Relaxed));
        bucket.enqueue_waiter(flow, sequence, cost, &self.waker);
    }

    pub(crate) fn reset_position(&mut self) {
        self.leave_queue();
        self.sequence = None;
    }

    pub(crate) fn set_queue(&mut self, queue: Option<SharedBucket>) {
        let previous_queue = std::mem::replace(&mut self.queue, queue);
        if let Some((previous_queue, sequence)) = previous_queue.zip(self.sequence)
            && !self.queue.as_ref().is_some_and(|queue| Arc::ptr_eq(queue, &previous_queue))
        {
            previous_queue.lock().remove_waiter(sequence);
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.leave_queue();
    }
}
