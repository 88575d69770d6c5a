//! Waits in a topic's fair queue on behalf of rejected batches, and reserves quota for their retry. Otherwise a retry
//! would never be admitted beside a held producer, which takes each token as soon as it accrues.

use std::time::{Duration, Instant};

use weir_quota::{Admit, Budget, Reservation, Waiter};

pub(super) struct RetryCredit {
    budget: Budget,
    waiter: Waiter,
    state: CreditState,
    /// The time of the last rejection.
    rejected_at: Option<Instant>,
}

/// ```text
/// Idle ─▶ Queued ─▶ Reserved ─▶ Idle
/// ```
enum CreditState {
    Idle,
    /// `retry_at` is `None` if only a wake-up ends the wait.
    Queued {
        rejected_bytes: u64,
        retry_at: Option<Instant>,
    },
    /// The reservation is refunded in full, because a topic is charged as its bytes are forwarded.
    Reserved {
        _reservation: Reservation,
        remaining_bytes: u64,
        is_unused: bool,
    },
}

impl RetryCredit {
    pub fn new(budget: Budget, waiter: Waiter) -> Self {
        Self { budget, waiter, state: CreditState::Idle, rejected_at: None }
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Returns true if `bytes` of the topic may be forwarded now. Otherwise the caller must reject them.
    pub fn admit_bytes(&mut self, bytes: u64, now: Instant) -> bool {
        if let CreditState::Reserved { remaining_bytes, is_unused, .. } = &mut self.state
            && (std::mem::take(is_unused) || bytes <= *remaining_bytes)
        {
            *remaining_bytes = remaining_bytes.saturating_sub(bytes);
            return true;
        }
        // Refunds the reservation first, or it would count as debt.
        self.state = CreditState::Idle;
        if let Admit::Now(reservation) = self.budget.admit_request(bytes, &mut self.waiter, now) {
            self.state = CreditState::Reserved { _reservation: reservation, remaining_bytes: 0, is_unused: false };
            return true;
        }
        (self.state, self.rejected_at) = (CreditState::Queued { rejected_bytes: bytes, retry_at: None }, Some(now));
        false
    }

    /// Advances the wait. Call once the admitted bytes have been charged. Returns false if the credit has expired.
    pub fn poll_queue(&mut self, now: Instant) -> bool {
        if self.get_expiry().is_none_or(|expires_at| now >= expires_at) {
            return false;
        }
        match &mut self.state {
            CreditState::Reserved { remaining_bytes: 0, is_unused: false, .. } => self.state = CreditState::Idle,
            CreditState::Queued { rejected_bytes, retry_at } => {
                let bucket = self.budget.get_snapshot(now);
                let share_bytes = bucket.rate.compute_bytes_in(RETRY_BACKOFF) / bucket.waiter_count.max(1) as u64;
                let remaining_bytes = share_bytes.max(*rejected_bytes);
                match self.budget.admit_request(remaining_bytes, &mut self.waiter, now) {
                    Admit::Now(_reservation) => {
                        self.state = CreditState::Reserved { _reservation, remaining_bytes, is_unused: true };
                    }
                    Admit::At(time) => *retry_at = Some(time),
                    Admit::WhenWoken => *retry_at = None,
                }
            }
            CreditState::Idle | CreditState::Reserved { .. } => {}
        }
        true
    }

    /// When to call [`Self::poll_queue`] again.
    pub fn next_deadline(&self) -> Option<Instant> {
        let retry_at = if let CreditState::Queued { retry_at, .. } = self.state { retry_at } else { None };
        retry_at.into_iter().chain(self.get_expiry()).min()
    }

    /// The time of the last rejection, if no bytes have been admitted since then.
    pub fn get_waiting_since(&self) -> Option<Instant> {
        let is_waiting =
            matches!(self.state, CreditState::Queued { .. } | CreditState::Reserved { is_unused: true, .. });
        self.rejected_at.filter(|_| is_waiting)
    }

    fn get_expiry(&self) -> Option<Instant> {
        self.rejected_at.map(|rejected_at| rejected_at + CREDIT_TIMEOUT)
    }
}

/// Clients' default wait before their first retry. A credit covers it, so that retrying costs little of a fair share.
pub(super) const RETRY_BACKOFF: Duration = Duration::from_millis(100);
/// Longer than clients' default maximum backoff, which is 1.2 s with jitter.
const CREDIT_TIMEOUT: Duration = Duration::from_secs(2);
