//! One connection's grants at one topic bucket. The connection waits in the bucket's fair queue while its requests go
//! on without the bucket's topics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_quota::{Admit, Budget, FetchPlan, FetchResponseStats, FetchSizer, Reservation, Waiter};

use super::partition::DEFAULT_BATCH_BYTES;
use crate::connection::account::Account;

pub(super) struct BucketGrant {
    pub budget: Budget,
    /// The client's account combined with `budget`, to which waits are attributed.
    pub account: Arc<Account>,
    /// The number of partitions in the current request that are charged to the bucket.
    pub partition_count: usize,
    /// When the last request was sent, if it left those partitions out.
    pub excluded_at: Option<Instant>,
    /// The bucket's part of the response that is streaming.
    pub response: FetchResponseStats,
    /// Whether a limit on `partition_max_bytes` kept records out of that response.
    pub was_size_limited: bool,
    state: GrantState,
    sizer: FetchSizer,
    waiter: Waiter,
}

enum GrantState {
    Idle,
    /// `retry_at` is `None` while other connections are ahead in the queue.
    Waiting {
        retry_at: Option<Instant>,
    },
    Admitted {
        reservation: Option<Reservation>,
        plan: FetchPlan,
        admitted_at: Instant,
        request_count: u8,
    },
}

/// An older grant is refunded, and gets one batch. Otherwise idle connections could collect grants and use them at once.
const GRANT_TIMEOUT: Duration = Duration::from_secs(1);
/// In a session, a batch over `partition_max_bytes` is returned only after the broker has rotated its partition to the
/// front, which takes one request.
const MAX_REQUESTS_PER_GRANT: u8 = 3;
/// The limits on `max_wait_ms` while the connection is first in the queue, and while it is not.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const QUEUED_POLL_INTERVAL: Duration = Duration::from_millis(100);

impl BucketGrant {
    pub fn new(budget: Budget, account: Arc<Account>, waiter: Waiter) -> Self {
        let (partition_count, excluded_at, response, was_size_limited, sizer) = Default::default();
        let state = GrantState::Idle;
        Self { budget, account, partition_count, excluded_at, response, was_size_limited, state, sizer, waiter }
    }

    /// Reserves the bytes of a grant, or joins the queue for one. `min_bytes` is the client's.
    pub fn request_grant(&mut self, min_bytes: u64, now: Instant) {
        if let GrantState::Admitted { reservation, admitted_at, request_count, .. } = &mut self.state {
            reservation.take_if(|_| *request_count == 0 && now >= *admitted_at + GRANT_TIMEOUT);
            return;
        }
        let bucket = self.budget.get_snapshot(now);
        // Leaves room for a batch in each partition, unless idle consumers would then reserve most of the balance.
        let batch_bytes = self.partition_count as u64 * 2 * u64::from(DEFAULT_BATCH_BYTES);
        let plan = self.sizer.plan_fetch(bucket, min_bytes.max(batch_bytes.min(bucket.available / 8)), u64::MAX);
        self.state = match self.budget.admit_request(plan.reserved_bytes, &mut self.waiter, now) {
            Admit::Now(reservation) => {
                GrantState::Admitted { reservation: Some(reservation), plan, admitted_at: now, request_count: 0 }
            }
            Admit::At(retry_at) => GrantState::Waiting { retry_at: Some(retry_at) },
            Admit::WhenWoken => GrantState::Waiting { retry_at: None },
        };
    }

    pub fn cancel_grant(&mut self) {
        (self.state, self.excluded_at) = (GrantState::Idle, None);
        self.waiter.leave_queue();
    }

    pub fn is_admitted(&self) -> bool {
        matches!(self.state, GrantState::Admitted { .. })
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        match self.state {
            GrantState::Waiting { retry_at } => retry_at,
            GrantState::Admitted { reservation: Some(_), admitted_at, request_count: 0, .. } => {
                Some(admitted_at + GRANT_TIMEOUT)
            }
            GrantState::Admitted { .. } | GrantState::Idle => None,
        }
    }

    /// Whether [`Self::request_grant`] must be called when the connection wakes.
    pub fn is_pending(&self) -> bool {
        matches!(self.state, GrantState::Waiting { .. }) || self.next_deadline().is_some()
    }

    /// Returns the bytes that the request being sent may read from the bucket's topics, or `None` to leave them out.
    pub fn start_request(&mut self, now: Instant) -> Option<u64> {
        let GrantState::Admitted { plan, admitted_at, request_count, .. } = &mut self.state else { return None };
        *request_count += 1;
        Some(if now >= *admitted_at + GRANT_TIMEOUT { 1 } else { plan.max_bytes })
    }

    /// Returns the longest `max_wait_ms` that delays neither this connection's grant nor those of others.
    pub fn compute_max_wait(&self, now: Instant) -> Duration {
        match self.state {
            GrantState::Waiting { retry_at: Some(retry_at) } => (retry_at - now).max(MIN_POLL_INTERVAL),
            GrantState::Waiting { retry_at: None } => QUEUED_POLL_INTERVAL,
            GrantState::Admitted { plan: FetchPlan { may_long_poll: false, .. }, .. } => MIN_POLL_INTERVAL,
            GrantState::Admitted { .. } | GrantState::Idle => Duration::MAX,
        }
    }

    /// Whether the last request was sent within a grant.
    pub fn is_in_request(&self) -> bool {
        matches!(self.state, GrantState::Admitted { request_count: 1.., .. })
    }

    /// Ends the grant and refunds its reservation, because the records were charged as they streamed.
    pub fn finish_response(&mut self) {
        let (stats, was_size_limited) =
            (std::mem::take(&mut self.response), std::mem::take(&mut self.was_size_limited));
        if let GrantState::Admitted { request_count: request_count @ 1.., .. } = self.state
            && (stats.length > 0 || !was_size_limited || request_count >= MAX_REQUESTS_PER_GRANT)
        {
            self.sizer.record_response(if was_size_limited { stats.length } else { u64::MAX }, stats);
            self.state = GrantState::Idle;
        }
    }
}
