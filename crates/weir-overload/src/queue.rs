//! One broker's requests in flight, and the fair queue of the requests that wait for them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroU64;
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use weir_quota::{FairQueue, QueueSequence};

use crate::controller::QueueStats;

/// From this size a limit is rounded, so that no timer is needed to pace its fraction.
const MIN_ROUNDED_LIMIT: f64 = 4.0;
/// Light clients may exceed the limit by this many requests, or by the limit if that is more.
const MIN_HEADROOM: f64 = 8.0;
/// How many seconds of a fractional limit may be owed, and saved.
const PACING_CREDIT_RANGE: (f64, f64) = (-2.0, 0.02);
/// How many seconds of a guarantee may be saved.
const GUARANTEE_WINDOW: f64 = 0.25;

/// Identifies a request, first while it waits and then while it is in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RequestId(NonZeroU64);

/// The top level of the queue. Each class gets [`Self::WEIGHT_RATIO`] times the service of the next, so none starves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestClass {
    Guaranteed,
    Normal,
    Backfill,
}

impl RequestClass {
    pub const WEIGHT_RATIO: u64 = 9;
}

#[derive(Debug)]
pub(crate) struct QueuedRequest {
    /// The keys of the class, tenant, principal, client.id and connection, and what each of them is charged.
    pub path: [u64; 5],
    pub costs: [u64; 5],
    /// The request stops counting as in flight after this time, even without a response.
    pub lease: Duration,
    pub predecessor: Option<RequestId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum QueueStatus {
    Admitted,
    /// Poll again when woken, and at this time if there is one.
    Waiting(Option<Instant>),
}

#[derive(Debug)]
pub(crate) struct RequestQueue {
    limit: f64,
    order: FairQueue,
    waiters: BTreeMap<QueueSequence, (QueuedRequest, Waker)>,
    /// When each request in flight was admitted, and when its lease ends.
    leases: HashMap<QueueSequence, Range<Instant>>,
    leases_by_expiry: BTreeSet<(Instant, QueueSequence)>,
    last_sequence: NonZeroU64,
    /// In request-seconds. The fractional part of the limit admits a request while this is not negative.
    pacing_credit: f64,
    /// One waiter sets a timer for the whole queue.
    timer: Option<(QueueSequence, Instant)>,
    /// The balance in bytes of each guarantee, and when it was computed.
    guarantees: HashMap<u64, (f64, Instant)>,
    updated_at: Instant,
    totals: QueueTotals,
}

#[derive(Debug, Default)]
struct QueueTotals {
    seconds: f64,
    in_flight_seconds: f64,
    backlog_seconds: f64,
    admitted_count: u32,
    finished_count: u32,
    wake_up_seconds: f64,
    wake_up_count: u32,
}

impl RequestQueue {
    pub fn new(now: Instant) -> Self {
        Self {
            limit: f64::INFINITY,
            order: FairQueue::default(),
            waiters: BTreeMap::new(),
            leases: HashMap::new(),
            leases_by_expiry: BTreeSet::new(),
            last_sequence: NonZeroU64::MIN,
            pacing_credit: 0.0,
            timer: None,
            guarantees: HashMap::new(),
            updated_at: now,
            totals: QueueTotals::default(),
        }
    }

    /// `None` admits every request.
    pub fn set_limit(&mut self, limit: Option<f64>, now: Instant) {
        self.advance_time(now);
        let limit = limit.unwrap_or(f64::INFINITY);
        self.limit = if limit < MIN_ROUNDED_LIMIT { limit } else { limit.round() };
        self.dispatch_requests(None);
    }

    /// Deducts `bytes` from the guarantee `key` of `rate` bytes per second, and returns true, unless it is in debt.
    pub fn try_spend_guarantee(&mut self, key: u64, rate: f64, bytes: u64, now: Instant) -> bool {
        let (balance, updated_at) = self.guarantees.entry(key).or_insert((0.0, now));
        *balance = (*balance + rate * (now - *updated_at).as_secs_f64()).min(rate * GUARANTEE_WINDOW);
        *updated_at = now.max(*updated_at);
        let is_covered = *balance >= 0.0;
        *balance -= if is_covered { bytes as f64 } else { 0.0 };
        is_covered
    }

    /// A request that `is_light` belongs to a client well below its fair share, and need not wait for a response to
    /// another client.
    pub fn submit_request(
        &mut self,
        request: QueuedRequest,
        is_light: bool,
        waker: &Waker,
        now: Instant,
    ) -> (RequestId, QueueStatus) {
        self.advance_time(now);
        self.last_sequence = self.last_sequence.saturating_add(1);
        let inherits_lease = request.predecessor.is_some_and(|RequestId(sequence)| self.end_lease(sequence.get()));
        let (id, sequence) = (RequestId(self.last_sequence), self.last_sequence.get());
        let has_headroom = (self.leases.len() as f64) < self.limit + self.limit.max(MIN_HEADROOM);
        if inherits_lease || (is_light && has_headroom) || (self.waiters.is_empty() && self.has_capacity()) {
            self.start_lease(sequence, &request);
        } else {
            self.order.insert(&request.path, sequence);
            self.waiters.insert(sequence, (request, waker.clone()));
        }
        (id, self.get_status(sequence))
    }

    pub fn poll_request(&mut self, RequestId(sequence): RequestId, now: Instant) -> QueueStatus {
        if let Some(lease) = self.leases.get(&sequence.get()) {
            self.totals.wake_up_seconds += (now - lease.start).as_secs_f64();
            self.totals.wake_up_count += 1;
        }
        self.advance_time(now);
        self.get_status(sequence.get())
    }

    fn get_status(&mut self, sequence: QueueSequence) -> QueueStatus {
        self.dispatch_requests(Some(sequence));
        if !self.waiters.contains_key(&sequence) {
            return QueueStatus::Admitted;
        }
        QueueStatus::Waiting(self.timer.filter(|(owner, _)| *owner == sequence).map(|(_, time)| time))
    }

    /// Removes a request that has been answered or abandoned. Without `now`, no time passes.
    pub fn finish_request(&mut self, RequestId(sequence): RequestId, now: Option<Instant>) {
        self.advance_time(now.unwrap_or(self.updated_at));
        if !self.end_lease(sequence.get())
            && let Some((request, _)) = self.waiters.remove(&sequence.get())
        {
            self.order.remove(&request.path, sequence.get());
        }
        self.dispatch_requests(None);
    }

    pub fn waiter_count(&self) -> usize {
        self.waiters.len()
    }

    /// Returns the statistics since the previous call.
    pub fn take_stats(&mut self, now: Instant) -> QueueStats {
        self.advance_time(now);
        let totals = std::mem::take(&mut self.totals);
        let seconds = totals.seconds.max(f64::EPSILON);
        QueueStats {
            mean_in_flight: totals.in_flight_seconds / seconds,
            mean_latency: totals.in_flight_seconds / f64::from(totals.admitted_count.max(totals.finished_count).max(1)),
            mean_wake_up_time: totals.wake_up_seconds / f64::from(totals.wake_up_count.max(1)),
            backlog_fraction: totals.backlog_seconds / seconds,
        }
    }

    /// Admits every waiter and frees all memory. The ids of earlier requests stay unique.
    pub fn reset_state(&mut self, now: Instant) {
        self.waiters.values().for_each(|(_, waker)| waker.wake_by_ref());
        *self = Self { last_sequence: self.last_sequence, ..Self::new(now) };
    }

    fn has_capacity(&self) -> bool {
        let in_flight = self.leases.len() as f64;
        in_flight + 1.0 <= self.limit || (in_flight < self.limit && self.pacing_credit >= 0.0)
    }

    fn start_lease(&mut self, sequence: QueueSequence, request: &QueuedRequest) {
        if self.limit.is_finite() {
            self.order.charge_flow(&request.path, &request.costs);
        }
        let expires_at = self.updated_at + request.lease;
        self.leases.insert(sequence, self.updated_at..expires_at);
        self.leases_by_expiry.insert((expires_at, sequence));
        self.totals.admitted_count += 1;
    }

    /// Returns false if the request has no lease.
    fn end_lease(&mut self, sequence: QueueSequence) -> bool {
        let Some(lease) = self.leases.remove(&sequence) else { return false };
        self.leases_by_expiry.remove(&(lease.end, sequence));
        self.totals.finished_count += 1;
        true
    }

    fn advance_time(&mut self, now: Instant) {
        while let Some(&(expires_at, sequence)) = self.leases_by_expiry.first().filter(|(time, _)| *time <= now) {
            self.accumulate_totals(expires_at);
            self.end_lease(sequence);
        }
        self.accumulate_totals(now);
    }

    /// Workers read the clock before they take the lock, so `until` may be in the past.
    fn accumulate_totals(&mut self, until: Instant) {
        let (seconds, in_flight) = ((until - self.updated_at).as_secs_f64(), self.leases.len() as f64);
        self.updated_at = self.updated_at.max(until);
        self.totals.seconds += seconds;
        self.totals.in_flight_seconds += in_flight * seconds;
        self.totals.backlog_seconds += if self.waiters.is_empty() { 0.0 } else { seconds };
        if self.limit < MIN_ROUNDED_LIMIT {
            let credit = self.pacing_credit + (self.limit - in_flight.min(self.limit.ceil())) * seconds;
            self.pacing_credit = credit.clamp(PACING_CREDIT_RANGE.0 * self.limit, PACING_CREDIT_RANGE.1 * self.limit);
        }
    }

    /// Admits waiters while there is capacity, and assigns the timer. `caller` is running, and needs no wake-up.
    fn dispatch_requests(&mut self, caller: Option<QueueSequence>) {
        while self.has_capacity()
            && let Some((sequence, (request, waker))) =
                self.order.find_first().and_then(|sequence| self.waiters.remove_entry(&sequence))
        {
            self.order.advance_to(&request.path);
            self.order.remove(&request.path, sequence);
            self.start_lease(sequence, &request);
            if caller != Some(sequence) {
                waker.wake();
            }
        }
        let Some(((&newest, (_, waker)), due_at)) = self.waiters.last_key_value().zip(self.compute_next_event()) else {
            return;
        };
        let is_timer_valid = self
            .timer
            .is_some_and(|(owner, time)| self.updated_at < time && time <= due_at && self.waiters.contains_key(&owner));
        if !is_timer_valid {
            // The newest waiter is likely to wait longest.
            self.timer = Some((newest, due_at));
            if caller != Some(newest) {
                waker.wake_by_ref();
            }
        }
    }

    /// When capacity becomes free without a response.
    fn compute_next_event(&self) -> Option<Instant> {
        let credit_rate = self.limit - self.leases.len() as f64;
        let repayment_time = Duration::try_from_secs_f64(-self.pacing_credit / credit_rate).ok();
        let repaid_at = repayment_time
            .filter(|_| credit_rate > 0.0)
            .and_then(|time| self.updated_at.checked_add(time + Duration::from_micros(1)));
        repaid_at.into_iter().chain(self.leases_by_expiry.first().map(|(expires_at, _)| *expires_at)).min()
    }
}
