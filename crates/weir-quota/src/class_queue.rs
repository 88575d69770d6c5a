//! The requests of one traffic class at one bucket: their queue, and which of them may bypass it.

use std::task::Waker;

use enum_map::Enum;

use crate::fair_queue::QueueSequence;
use crate::nano_bytes::NanoBytes;
use crate::peak_debt::PeakDebt;
use crate::wait_queue::{ClientKey, FlowKey, WaitQueue};

/// A backfill waits for all of a bucket's debt. A normal request waits only for the part that backfills did not cause.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Enum)]
pub enum TrafficClass {
    #[default]
    Normal,
    Backfill,
}

#[derive(Debug, Default)]
pub(crate) struct ClassQueue {
    /// The class's part of the bucket's reservations.
    pub reserved: NanoBytes,
    /// The peak of the debt that the class waits for.
    peak_debt: Option<PeakDebt>,
    /// `None` while there is no contention, so that admission then needs no bookkeeping.
    queue: Option<Box<WaitQueue>>,
}

impl ClassQueue {
    pub fn count_waiters(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.len())
    }

    pub fn is_first(&self, flow: FlowKey, sequence: QueueSequence) -> bool {
        self.queue.as_ref().is_none_or(|queue| queue.is_first(flow, sequence))
    }

    pub fn find_oldest_sequence(&self) -> Option<QueueSequence> {
        self.queue.as_ref()?.find_oldest()
    }

    pub fn has_peak_debt(&self) -> bool {
        self.peak_debt.is_some()
    }

    /// Whether a client other than `client` set the peak of the current debt.
    pub fn is_debt_of_other_client(&self, client: ClientKey) -> bool {
        self.peak_debt.as_ref().is_some_and(|peak| peak.debtor() != client)
    }

    /// Returns the debt at or below which a request of `cost` may bypass the queue, or `None` if it may not.
    pub fn compute_bypass_debt(&self, client: ClientKey, cost: u64) -> Option<u64> {
        self.peak_debt.as_ref()?.compute_bypass_debt(client, cost, self.compute_bypass_size(client, cost))
    }

    /// Returns true if the request was admitted in queue order.
    pub fn record_admission(&mut self, flow: FlowKey, sequence: QueueSequence, cost: u64) -> bool {
        if let Some(peak) = &mut self.peak_debt {
            peak.record_bypass(cost);
            return false;
        }
        let is_first = self.is_first(flow, sequence);
        self.queue.iter_mut().filter(|_| is_first).for_each(|queue| queue.advance_to(flow));
        is_first
    }

    /// `debt` is the settled debt that the class now waits for, if there is any.
    pub fn record_charge(&mut self, flow: FlowKey, cost: u64, debt: Option<u64>) {
        self.queue.iter_mut().for_each(|queue| queue.charge_flow(flow, cost));
        if let Some(debt) = debt {
            self.peak_debt.get_or_insert(PeakDebt::new(flow.client, debt)).record_debt(flow.client, debt);
            self.wake_bypass_candidate();
        }
    }

    pub fn clear_peak_debt(&mut self) {
        self.peak_debt = None;
    }

    pub fn insert_waiter(&mut self, flow: FlowKey, sequence: QueueSequence, cost: u64, waker: &Waker) {
        let bypass_size = self.compute_bypass_size(flow.client, cost);
        self.queue.get_or_insert_default().insert(flow, sequence, waker, bypass_size);
    }

    /// Returns true if `sequence` was in the queue.
    pub fn remove_waiter(&mut self, sequence: QueueSequence) -> bool {
        let was_queued = self.queue.as_mut().is_some_and(|queue| queue.remove(sequence));
        if was_queued {
            self.wake_bypass_candidate();
        }
        was_queued
    }

    pub fn drop_empty_queue(&mut self) {
        self.queue.take_if(|queue| queue.len() == 0);
    }

    pub fn reset_history(&mut self) {
        self.queue.iter_mut().for_each(|queue| queue.reset_history());
    }

    pub fn wake_all(&self) {
        self.queue.iter().for_each(|queue| queue.wake_all());
    }

    pub fn wake_first(&self) {
        self.queue.iter().for_each(|queue| queue.wake_first());
    }

    fn compute_bypass_size(&self, client: ClientKey, cost: u64) -> u64 {
        let debtor = self.peak_debt.as_ref().map_or(client, PeakDebt::debtor);
        cost.saturating_add(self.queue.as_ref().map_or(0, |queue| queue.get_excess_service(client, debtor)))
    }

    fn wake_bypass_candidate(&self) {
        if let Some((queue, peak)) = self.queue.as_ref().zip(self.peak_debt.as_ref()) {
            queue.wake_bypass_candidate(peak.debtor(), peak.get_max_bypass_size());
        }
    }
}
