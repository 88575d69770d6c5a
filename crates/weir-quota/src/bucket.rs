//! A token bucket. Its balance accrues up to `rate × window`, and can go negative; that debt persists until it
//! is repaid. The unit is called a byte here, although some buckets count requests or broker thread time.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use enum_map::EnumMap;
use parking_lot::Mutex;

use crate::backfill_debt::BackfillDebt;
use crate::class_queue::ClassQueue;
use crate::class_queue::TrafficClass::{self, Backfill, Normal};
use crate::fair_queue::QueueSequence;
use crate::nano_bytes::{
    NanoBytes, compute_accrual, compute_accrual_time, scale_amount, to_nano_bytes, to_whole_bytes,
};
use crate::wait_queue::FlowKey;
use crate::{BucketId, BucketSample, BytesPerSecond, Key, Limit, RateEstimator, TickSample, is_timed_arrival};

/// The number of requests that the overdraft covers. A Java producer has this many in flight, of 16 KiB each, before it
/// receives a throttle time.
pub(crate) const OVERDRAFT_REQUEST_COUNT: u64 = 5;
/// The maximum debt that a request may create in a byte-rate bucket when it would otherwise time out.
pub const MAX_OVERDRAFT_BYTES: u64 = OVERDRAFT_REQUEST_COUNT * (16 << 10);

pub(crate) type SharedBucket = Arc<Mutex<Bucket>>;

/// The state of a bucket at one instant.
#[derive(Debug, Clone, Copy)]
pub struct BucketSnapshot {
    pub rate: BytesPerSecond,
    /// The balance, or zero if the bucket is in debt.
    pub available: u64,
    pub debt: u64,
    /// The maximum balance.
    pub burst: u64,
    pub waiter_count: usize,
}

impl BucketSnapshot {
    /// The snapshot of a budget that has no byte-rate bucket.
    pub(crate) fn new_unlimited() -> Self {
        const UNLIMITED_BYTES: u64 = 1 << 50;
        Self {
            rate: BytesPerSecond::new(UNLIMITED_BYTES).expect("the constant is nonzero"),
            available: UNLIMITED_BYTES,
            debt: 0,
            burst: UNLIMITED_BYTES,
            waiter_count: 0,
        }
    }
}

/// A bucket's debt and its repayment rate, in units per second.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Debt {
    /// Negative if the bucket has a positive balance that is below its burst size.
    pub amount: i64,
    pub rate: u64,
}

impl Debt {
    pub fn repay_for(self, elapsed: Duration) -> Self {
        Self {
            amount: self.amount.saturating_sub_unsigned(to_whole_bytes(compute_accrual(self.rate, elapsed))),
            ..self
        }
    }

    pub fn get_repayment_seconds(self) -> f64 {
        self.amount as f64 / self.rate as f64
    }
}

#[derive(Debug)]
pub(crate) struct Bucket {
    /// The rate configured by the rule.
    limit: u64,
    window: Duration,
    /// The fraction of `limit` allocated to this bucket. Other tenants or proxies have the remainder.
    share_fraction: f64,
    /// Whether the share allocator sets `share_fraction`.
    pub is_registered: bool,
    /// Whether the bucket has been saturated long enough that `share_fraction` is unlikely to increase.
    pub is_steady: bool,
    spent_since_allocation: u64,
    spent_since_sample: u64,
    /// See [`TickSample::age`].
    spent_at: Instant,
    recent_rate: RateEstimator,
    pub enforced_limit: Option<(Key, Arc<dyn Limit>)>,
    /// `limit × share_fraction`, at least 1.
    rate: u64,
    burst: NanoBytes,
    balance: NanoBytes,
    updated_at: Instant,
    /// The part of the debt that is this bucket's share of a debt from another proxy or process. It is scaled with
    /// `share_fraction`, so that all proxies finish repaying it at the same time.
    imported_debt: NanoBytes,
    /// Set when the overdraft rejects a request, and cleared when the debt is repaid. Otherwise small requests would
    /// keep the bucket in debt and starve a large request.
    is_overdraft_closed: bool,
    /// Bytes admitted on overdraft ahead of queued waiters since the last in-order admission.
    overtaking_bytes: u64,
    backfill_debt: BackfillDebt,
    queues: EnumMap<TrafficClass, ClassQueue>,
}

impl Bucket {
    /// The bucket starts full, unless its rule has been active `since` less than one `window` ago.
    pub fn new(rate: u64, window: Duration, since: Option<Instant>, now: Instant) -> Self {
        Self {
            limit: rate,
            window,
            share_fraction: 1.0,
            is_registered: false,
            is_steady: false,
            spent_since_allocation: 0,
            spent_since_sample: 0,
            spent_at: now,
            recent_rate: RateEstimator::default(),
            enforced_limit: None,
            rate,
            burst: compute_accrual(rate, window),
            balance: compute_accrual(rate, since.map_or(window, |since| window.min(now - since))),
            updated_at: now,
            imported_debt: 0,
            is_overdraft_closed: false,
            overtaking_bytes: 0,
            backfill_debt: BackfillDebt::default(),
            queues: EnumMap::default(),
        }
    }

    /// Raises the imported debt to at least this bucket's share of `debt`. The operation is idempotent.
    pub fn import_debt(&mut self, debt: Debt, now: Instant) {
        self.accrue_tokens(now);
        let amount = scale_amount(NanoBytes::from(debt.amount) * to_nano_bytes(1), self.share_fraction);
        self.balance = self.balance.min((-amount).max(0));
        self.set_imported_debt(self.imported_debt.max(amount));
    }

    /// Returns the debt that this bucket's own clients have incurred since the last call, and converts it to an
    /// imported debt, because the caller publishes it to the fleet.
    pub fn take_own_debt(&mut self, now: Instant) -> Option<Debt> {
        self.accrue_tokens(now);
        let own_debt = (-self.balance - self.get_reserved_bytes() - self.imported_debt).max(0);
        self.balance += own_debt;
        self.set_imported_debt(self.imported_debt + scale_amount(own_debt, self.share_fraction));
        let amount = to_whole_bytes(own_debt).try_into().unwrap_or(i64::MAX);
        (amount > 0).then_some(Debt { amount, rate: self.limit })
    }

    fn set_imported_debt(&mut self, amount: NanoBytes) {
        self.balance += std::mem::replace(&mut self.imported_debt, amount) - amount;
    }

    /// Returns the part of the fleet's debt that corresponds to `imported_debt` at `share_fraction`.
    fn rescale_imported_debt(&self, imported_debt: NanoBytes, share_fraction: f64) -> NanoBytes {
        let max_debt = to_nano_bytes(i64::MAX.unsigned_abs());
        scale_amount(imported_debt, share_fraction / self.share_fraction).min(max_debt)
    }

    /// Keeps the balance, capped at the new burst size. Tokens accrue at the old rate until `since`.
    pub fn set_limit(&mut self, limit: u64, window: Duration, since: Instant) {
        if limit != self.limit {
            self.reset_queue_history();
        }
        (self.limit, self.window) = (limit, window);
        self.set_share_fraction(self.share_fraction, since);
    }

    pub fn set_share_fraction(&mut self, share_fraction: f64, since: Instant) {
        let share_fraction = share_fraction.min(1.0);
        if self.imported_debt > 0 && share_fraction != self.share_fraction {
            self.accrue_tokens(since);
            self.set_imported_debt(self.rescale_imported_debt(self.imported_debt, share_fraction));
        }
        self.share_fraction = share_fraction;
        let rate = if share_fraction < 1.0 { ((self.limit as f64 * share_fraction) as u64).max(1) } else { self.limit };
        if (self.rate, self.burst) != (rate, compute_accrual(rate, self.window)) {
            self.accrue_tokens(since);
            (self.rate, self.burst) = (rate, compute_accrual(rate, self.window));
            self.add_tokens(Normal, 0);
            self.wake_first_waiters();
        }
    }

    /// Returns true if the bucket was not yet registered, in which case it starts with `share_fraction`.
    pub fn register_share(&mut self, share_fraction: f64, now: Instant) -> bool {
        if !self.is_registered {
            self.balance =
                self.balance.min((self.balance.max(0) as f64 * share_fraction / self.share_fraction) as NanoBytes);
            self.set_share_fraction(share_fraction, now);
        }
        !std::mem::replace(&mut self.is_registered, true)
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn take_spent(&mut self) -> u64 {
        std::mem::take(&mut self.spent_since_allocation)
    }

    /// Returns the usage during `elapsed`, or `None` if the bucket is idle. `is_in_use` is true if a connection has it.
    pub fn take_sample(
        &mut self,
        id: BucketId,
        is_in_use: bool,
        elapsed: Duration,
        now: Instant,
    ) -> Option<BucketSample> {
        let used = std::mem::take(&mut self.spent_since_sample);
        if used == 0 || self.balance > 0 {
            self.queues.values_mut().for_each(ClassQueue::drop_empty_queue);
        }
        let (key, limit) = self.enforced_limit.as_ref()?;
        let sample = TickSample { amount: used as f32, age: now.saturating_duration_since(self.spent_at) };
        self.recent_rate.advance_tick(sample, elapsed, is_in_use);
        let [used, rate, value, allowed] =
            [used as f64, self.recent_rate.rate().into(), self.limit as f64, self.rate as f64]
                .map(|units| units / key.to_bucket_units(1.0) as f64);
        let (waiter_count, is_in_debt) = (self.count_waiters(), self.get_debt(now).is_some_and(|debt| debt.amount > 0));
        (used > 0.0 || rate > 0.0 || waiter_count > 0 || is_in_debt).then(|| BucketSample {
            id,
            limit: Arc::clone(limit),
            used,
            rate,
            value,
            allowed,
            waiter_count,
        })
    }

    /// Adds `cost` to the measured rate. The balance is unchanged.
    pub fn record_uncharged(&mut self, cost: u64) {
        let previous = self.spent_since_sample;
        self.spent_since_sample = previous.saturating_add(cost);
        if is_timed_arrival(previous, self.spent_since_sample) {
            self.spent_at = self.updated_at;
        }
    }

    pub fn has_unsampled_usage(&self) -> bool {
        self.spent_since_sample > 0
    }

    /// Returns the bucket's own debt plus the whole debt that it imported a share of, or `None` if the bucket is full.
    pub fn get_debt(&self, now: Instant) -> Option<Debt> {
        // The balance is not updated, because a pending rule change may set a different rate for this interval.
        let accrual = compute_accrual(self.rate, now.saturating_duration_since(self.updated_at));
        let (balance, imported_debt) =
            (self.balance + self.get_reserved_bytes() + accrual, (self.imported_debt - accrual).max(0));
        let debt = self.rescale_imported_debt(imported_debt, 1.0) - imported_debt - balance;
        let amount = (debt / to_nano_bytes(1)).clamp((-i64::MAX).into(), i64::MAX.into()) as i64;
        (balance < self.burst).then_some(Debt { amount, rate: self.limit })
    }

    /// Returns true if the bucket was in debt.
    pub fn forgive_debt(&mut self, now: Instant) -> bool {
        self.accrue_tokens(now);
        let debt = (-self.balance).max(0);
        self.imported_debt = 0;
        self.add_tokens(Normal, debt);
        self.reset_queue_history();
        debt > 0
    }

    pub fn accrue_tokens(&mut self, now: Instant) {
        // Threads read the clock before they lock the bucket, so `now` can be earlier than `updated_at`.
        let elapsed = now.saturating_duration_since(self.updated_at);
        self.updated_at += elapsed;
        let accrual = compute_accrual(self.rate, elapsed);
        self.imported_debt = (self.imported_debt - accrual).max(0);
        let max_credit = if self.queues[Backfill].count_waiters() > 0 { self.get_max_credit() } else { 0 };
        self.backfill_debt.apply_floor(accrual, self.balance, max_credit);
        self.add_tokens(Normal, accrual);
    }

    /// `class` is `Backfill` if `amount` is a backfill's charge or refund.
    fn add_tokens(&mut self, class: TrafficClass, amount: NanoBytes) {
        // Reservations count toward the burst size. Otherwise long polls could accumulate unlimited tokens.
        let ceiling = (self.burst - self.get_reserved_bytes()).max(0);
        self.set_balance(class, self.balance.saturating_add(amount).min(ceiling));
        self.is_overdraft_closed &= self.balance < 0;
        for class in [Normal, Backfill] {
            if self.queues[class].has_peak_debt() && self.get_class_debt(class) <= 0 {
                self.queues[class].clear_peak_debt();
            }
        }
    }

    fn set_balance(&mut self, class: TrafficClass, balance: NanoBytes) {
        let old_balance = std::mem::replace(&mut self.balance, balance);
        let was_repaid = self.backfill_debt.is_repaid();
        if class == Backfill {
            self.backfill_debt.record_change(old_balance, balance);
        }
        self.backfill_debt.cap_by_balance(balance);
        if was_repaid && !self.backfill_debt.is_repaid() {
            self.queues[Normal].wake_first();
        }
    }

    /// A full bucket is equivalent to a new one, so evicting it loses no debt.
    pub fn is_full(&self) -> bool {
        self.balance == self.burst
    }

    /// Like [`Self::get_snapshot`], but counts only the waiters that delay `class`.
    pub fn get_class_snapshot(&self, class: TrafficClass) -> BucketSnapshot {
        let waiter_count = if class == Normal { self.queues[Normal].count_waiters() } else { self.count_waiters() };
        BucketSnapshot { waiter_count, ..self.get_snapshot() }
    }

    pub fn get_snapshot(&self) -> BucketSnapshot {
        let rate = BytesPerSecond::new(self.rate).expect("rate is at least 1");
        BucketSnapshot {
            rate,
            available: to_whole_bytes(self.balance),
            debt: to_whole_bytes(-self.balance),
            burst: to_whole_bytes(self.burst),
            waiter_count: self.count_waiters(),
        }
    }

    /// Returns the time until the debt that `class` waits for is at most `max_debt` bytes.
    pub fn compute_time_until_debt(&self, class: TrafficClass, max_debt: u64) -> Duration {
        let excess = -self.balance - to_nano_bytes(max_debt);
        let accrual = match class {
            Normal if excess > 0 => excess.min(BackfillDebt::add_floor(excess - self.backfill_debt.get_amount())),
            _ => excess,
        };
        compute_accrual_time(accrual, self.rate)
    }

    /// Returns the debt excluding reservations.
    pub fn get_settled_debt(&self) -> u64 {
        to_whole_bytes(self.get_class_debt(Backfill))
    }

    /// Returns the time to repay the settled debt. A throttle time cannot be cancelled, so it is computed from the
    /// whole `limit` while `share_fraction` may be about to increase.
    pub fn compute_throttle_time(&self) -> Duration {
        self.compute_repayment_time(Backfill)
    }

    /// Returns the throttle time for the debt that `flow` waits for. It is zero if another client set the peak of that
    /// debt, unless the last request of `flow` reached its deadline, which `is_overdue` indicates.
    pub fn compute_client_pause(&self, flow: FlowKey, is_overdue: bool) -> Duration {
        // A backfill must be in the queue to spend its credit.
        let has_credit = flow.class == Backfill && self.backfill_debt.get_credit() > 0;
        let is_liable = is_overdue || !(has_credit || self.queues[flow.class].is_debt_of_other_client(flow.client));
        if is_liable { self.compute_repayment_time(flow.class) } else { Duration::ZERO }
    }

    fn compute_repayment_time(&self, class: TrafficClass) -> Duration {
        compute_accrual_time(self.get_class_debt(class), if self.is_steady { self.rate } else { self.limit })
    }

    /// Returns the settled debt that `class` waits for. It is negative if there is a balance.
    fn get_class_debt(&self, class: TrafficClass) -> NanoBytes {
        let debt = -self.balance - self.get_reserved_bytes();
        match class {
            Normal => debt - (self.backfill_debt.get_amount() - self.queues[Backfill].reserved).max(0),
            Backfill => debt,
        }
    }

    /// Returns the amount that has been deducted from `balance` and may still be refunded.
    fn get_reserved_bytes(&self) -> NanoBytes {
        self.queues[Normal].reserved + self.queues[Backfill].reserved
    }

    /// Returns the time until a request of `cost` can be admitted, or `None` if it must wait for other waiters.
    pub fn compute_admission_delay(&self, flow: FlowKey, sequence: QueueSequence, cost: u64) -> Option<Duration> {
        // A request that the balance covers does not delay the first waiter, which needs only a balance of zero.
        if self.balance >= to_nano_bytes(cost) {
            return Some(Duration::ZERO);
        }
        let bypass_debt = self.queues[flow.class].compute_bypass_debt(flow.client, cost);
        let max_debt = bypass_debt.or_else(|| self.is_first_waiter(flow, sequence).then_some(0));
        max_debt.map(|max_debt| self.compute_time_until_debt(flow.class, max_debt))
    }

    /// Call when [`Self::compute_admission_delay`] is zero and the request is admitted.
    pub fn record_admission(&mut self, flow: FlowKey, sequence: QueueSequence, cost: u64) {
        if self.queues[flow.class].record_admission(flow, sequence, cost) {
            self.overtaking_bytes = 0;
        }
    }

    /// `overdraft` is the maximum resulting debt, in this bucket's unit.
    pub fn try_overdraft(&mut self, flow: FlowKey, sequence: QueueSequence, cost: u64, overdraft: u64) -> bool {
        if !self.is_first_waiter(flow, sequence) {
            self.overtaking_bytes += cost;
            if self.overtaking_bytes > overdraft {
                return false;
            }
        }
        self.is_overdraft_closed |= self.balance < 0 && self.balance - to_nano_bytes(cost) < -to_nano_bytes(overdraft);
        !self.is_overdraft_closed
    }

    pub fn reserve_tokens(&mut self, class: TrafficClass, cost: u64) {
        self.queues[class].reserved += to_nano_bytes(cost);
        self.set_balance(class, self.balance - to_nano_bytes(cost));
    }

    /// Replaces a reservation of `reserved` with a charge of `spent`, which can be larger or smaller.
    pub fn settle_reservation(&mut self, flow: FlowKey, reserved: u64, spent: u64) {
        self.queues[flow.class].reserved -= to_nano_bytes(reserved);
        self.spent_since_allocation = self.spent_since_allocation.saturating_add(spent);
        self.record_uncharged(spent);
        self.add_tokens(flow.class, to_nano_bytes(reserved) - to_nano_bytes(spent));
        if spent < reserved {
            self.wake_first_waiters();
        }
        if spent > 0 {
            let debt = Some(self.get_class_debt(flow.class)).filter(|debt| *debt > 0);
            self.queues[flow.class].record_charge(flow, spent, debt.map(to_whole_bytes));
        }
    }

    /// Once backfills have repaid their debt, they are ahead of normal requests that arrive later, and with half of the
    /// maximum credit, ahead of all. Otherwise normal requests could keep the bucket in debt indefinitely.
    fn is_first_waiter(&self, flow: FlowKey, sequence: QueueSequence) -> bool {
        let is_backfill_due = self.queues[Backfill].find_oldest_sequence().is_some_and(|oldest| {
            self.backfill_debt.is_repaid()
                && (oldest < sequence || 2 * self.backfill_debt.get_credit() >= self.get_max_credit())
        });
        self.queues[flow.class].is_first(flow, sequence) && !(flow.class == Normal && is_backfill_due)
    }

    /// Normal requests wait while backfills spend a credit, so it is limited to one second of the rate.
    fn get_max_credit(&self) -> NanoBytes {
        to_nano_bytes(self.rate)
    }

    fn count_waiters(&self) -> usize {
        self.queues.values().map(ClassQueue::count_waiters).sum()
    }

    /// A waiter whose class has changed moves to the other queue.
    pub fn enqueue_waiter(&mut self, flow: FlowKey, sequence: QueueSequence, cost: u64, waker: &Waker) {
        self.remove_class_waiter(if flow.class == Normal { Backfill } else { Normal }, sequence);
        self.queues[flow.class].insert_waiter(flow, sequence, cost, waker);
    }

    pub fn remove_waiter(&mut self, sequence: QueueSequence) {
        [Normal, Backfill].into_iter().for_each(|class| self.remove_class_waiter(class, sequence));
    }

    fn remove_class_waiter(&mut self, class: TrafficClass, sequence: QueueSequence) {
        if self.queues[class].remove_waiter(sequence) && class == Backfill {
            self.queues[Normal].wake_first();
        }
    }

    /// Charges from before a `forgive` or under another limit could otherwise delay a client for minutes.
    fn reset_queue_history(&mut self) {
        self.queues.values_mut().for_each(ClassQueue::reset_history);
    }

    pub fn wake_all_waiters(&self) {
        self.queues.values().for_each(ClassQueue::wake_all);
    }

    fn wake_first_waiters(&self) {
        self.queues.values().for_each(ClassQueue::wake_first);
    }
}
