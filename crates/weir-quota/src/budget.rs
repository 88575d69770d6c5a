//! Admission control: a request is admitted when every bucket that it is charged to admits it.
//!
//! The rate bound holds for each bucket and any interval:
//! `admitted bytes ≤ rate × (interval + window) + max(one request, MAX_OVERDRAFT_BYTES)`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bucket::{Bucket, BucketSnapshot, MAX_OVERDRAFT_BYTES, OVERDRAFT_REQUEST_COUNT, SharedBucket};
use crate::class_queue::TrafficClass::{self, Normal};
use crate::key::CostModel;
use crate::wait_queue::{ClientKey, FlowKey};
use crate::{Direction, Key, Limit, Waiter};

/// The buckets that one connection's requests in one direction are charged to. Clones count as the same connection in
/// the buckets' fair queues.
#[derive(Debug, Clone)]
pub struct Budget {
    /// Never empty. Buckets are locked in this order, so all budgets must use the same order.
    bindings: Arc<[BucketBinding]>,
}

#[derive(Debug, Clone)]
pub(crate) struct BucketBinding {
    bucket: SharedBucket,
    cost_model: CostModel,
    counts_bytes: bool,
    /// Whether backfills yield in this bucket. Other buckets may also count Produce requests, which have no class.
    has_classes: bool,
    /// The cost of the requests that the overdraft covers, in the bucket's unit.
    overdraft: u64,
    flow: FlowKey,
    limit: Arc<dyn Limit>,
}

/// A new request and its bytes (`requests` is 1), or further bytes of an admitted request (`requests` is 0).
#[derive(Debug, Clone, Copy)]
struct Cost {
    requests: u64,
    bytes: u64,
    class: TrafficClass,
}

impl BucketBinding {
    pub fn new(bucket: SharedBucket, key: Key, direction: Direction, flow: FlowKey, limit: Arc<dyn Limit>) -> Self {
        bucket.lock().enforced_limit = Some((key, Arc::clone(&limit)));
        let cost_model = key.get_cost_model(direction);
        let overdraft = OVERDRAFT_REQUEST_COUNT * cost_model.fixed + cost_model.compute_size_cost(MAX_OVERDRAFT_BYTES);
        let (counts_bytes, has_classes) = (key.counts_bytes(), key == Key::ConsumerByteRate);
        Self { bucket, cost_model, counts_bytes, has_classes, overdraft, flow, limit }
    }

    fn get_flow(&self, class: TrafficClass) -> FlowKey {
        self.flow.with_class(if self.has_classes { class } else { Normal })
    }

    /// Only byte-rate buckets reserve bytes. Other buckets charge the size-dependent cost at settlement.
    fn get_upfront_cost(&self, cost: Cost) -> u64 {
        if self.counts_bytes { cost.bytes } else { cost.requests * self.cost_model.fixed }
    }

    fn read_bucket<T>(&self, now: Instant, read: impl FnOnce(&Bucket) -> T) -> T {
        let mut bucket = self.bucket.lock();
        bucket.accrue_tokens(now);
        read(&bucket)
    }
}

#[derive(Debug)]
pub enum Admit {
    Now(Reservation),
    /// The waiter is first in the queue, or may bypass it. Retry at this time, or when woken.
    At(Instant),
    /// Other waiters are ahead in the queue. Retry when woken.
    WhenWoken,
}

impl Budget {
    pub(crate) fn new(bindings: Arc<[BucketBinding]>) -> Self {
        Self { bindings }
    }

    /// Attributes a topic's budget to `client`. Otherwise all of the topic's connections count as one client.
    pub fn with_client(&self, client: ClientKey) -> Self {
        let flow = FlowKey::new(client);
        Self::new(self.bindings.iter().map(|binding| BucketBinding { flow, ..binding.clone() }).collect())
    }

    /// Combines a client's budget with a topic's. A request waits for both and reserves from both. The topic's
    /// reservation is refunded in full, because the topic is charged separately for its own bytes of the request.
    pub fn with_topic_gate(client: Option<&Self>, topic: &Self) -> Self {
        let topic_bindings = topic
            .bindings
            .iter()
            .map(|binding| BucketBinding { cost_model: CostModel { fixed: 0, per_kib: 0 }, ..binding.clone() });
        Self::new(client.iter().flat_map(|client| client.bindings.iter().cloned()).chain(topic_bindings).collect())
    }

    /// For a budget of one counting key: returns the same buckets, and the amount to admit and spend for one request.
    /// That amount stays reserved, so [`Reservation::refund_cost`] can return it.
    pub fn with_refundable_cost(&self) -> (Self, u64) {
        let cost_model = CostModel { fixed: 0, per_kib: 1024 };
        let to_refundable =
            |binding: &BucketBinding| BucketBinding { cost_model, counts_bytes: true, ..binding.clone() };
        (Self::new(self.bindings.iter().map(to_refundable).collect()), self.bindings[0].cost_model.fixed)
    }

    /// Equal for budgets that start with the same bucket, while either exists.
    pub fn bucket_key(&self) -> usize {
        Arc::as_ptr(&self.bindings[0].bucket).addr()
    }

    pub fn has_same_buckets(&self, other: &Self) -> bool {
        let [first, second] =
            [self, other].map(|budget| budget.bindings.iter().map(|binding| Arc::as_ptr(&binding.bucket)));
        first.eq(second)
    }

    /// Returns the limit with the longest throttle time.
    pub fn get_binding_limit(&self, now: Instant) -> &Arc<dyn Limit> {
        let most_throttled =
            self.bindings.iter().rev().max_by_key(|binding| binding.read_bucket(now, Bucket::compute_throttle_time));
        &most_throttled.expect("a budget has at least one binding").limit
    }

    /// Admits requests in queue order whenever no bucket is in debt. Requiring a balance of `bytes` would starve a
    /// request larger than the burst size. A client below its fair share need not wait for another client's debt.
    pub fn admit_request(&self, bytes: u64, waiter: &mut Waiter, now: Instant) -> Admit {
        let cost = Cost { requests: 1, bytes, class: waiter.class };
        let (sequence, mut queued_bucket) = (waiter.get_sequence(), None);
        let check = &mut |binding: &BucketBinding, bucket: &mut Bucket| {
            let (flow, upfront_cost) = (binding.get_flow(cost.class), binding.get_upfront_cost(cost));
            let admit = match bucket.compute_admission_delay(flow, sequence, upfront_cost) {
                Some(Duration::ZERO) => return None,
                Some(delay) => Admit::At(now + delay),
                None => Admit::WhenWoken,
            };
            // Enqueue under the same lock as the decision, so that no wake-up is lost.
            waiter.join_queue(bucket, flow, upfront_cost);
            queued_bucket = Some(Arc::clone(&binding.bucket));
            Some(admit)
        };
        let on_admit = &|bucket: &mut Bucket, flow, cost| bucket.record_admission(flow, sequence, cost);
        let blocked = reserve_all_with(&self.bindings, cost, now, check, on_admit);
        waiter.set_queue(queued_bucket);
        blocked.unwrap_or_else(|| {
            waiter.reset_position();
            waiter.is_overdue = false;
            Admit::Now(self.create_reservation(cost))
        })
    }

    /// Admits a request that is about to time out, ahead of the queue, if the debt stays within the overdraft.
    pub fn admit_on_overdraft(&self, bytes: u64, waiter: &mut Waiter, now: Instant) -> Option<Reservation> {
        let cost = Cost { requests: 1, bytes, class: Normal };
        let sequence = waiter.get_sequence();
        waiter.is_overdue = true;
        let rejection = reserve_all(&self.bindings, cost, now, &mut |binding, bucket| {
            (!bucket.try_overdraft(binding.flow, sequence, binding.get_upfront_cost(cost), binding.overdraft))
                .then_some(())
        });
        rejection.is_none().then(|| {
            waiter.reset_position();
            self.create_reservation(cost)
        })
    }

    /// Admits further `bytes` of a request whose reservation has expired. A debt of up to `charged_bytes`, which the
    /// request itself caused, does not block it, so a large request on a slow link completes.
    pub fn admit_remainder(&self, bytes: u64, charged_bytes: u64, now: Instant) -> Admit {
        let cost = Cost { requests: 0, bytes, class: Normal };
        reserve_all(&self.bindings, cost, now, &mut |binding, bucket| {
            let wait = bucket.compute_time_until_debt(Normal, charged_bytes);
            (binding.counts_bytes && !wait.is_zero()).then(|| Admit::At(now + wait))
        })
        .unwrap_or_else(|| Admit::Now(self.create_reservation(cost)))
    }

    /// Admits a request that cannot be held, regardless of debt.
    pub fn force_admit(&self, bytes: u64, now: Instant) -> Reservation {
        self.force_reserve(Cost { requests: 1, bytes, class: Normal }, now)
    }

    /// Charges a request to a shadow budget, or returns the time that it would have waited. In that case it is not
    /// charged, because a throttled client would have sent less, but it is still measured.
    pub fn charge_shadow(&self, bytes: u64, now: Instant) -> Option<Duration> {
        let cost = Cost { requests: 1, bytes, class: Normal };
        let wait = reserve_all(&self.bindings, cost, now, &mut |_, bucket| {
            Some(bucket.compute_time_until_debt(Normal, 0)).filter(|wait| !wait.is_zero())
        });
        match wait {
            None => self.create_reservation(cost).spend_bytes(bytes),
            Some(_) => self.record_uncharged(bytes),
        }
        wait
    }

    /// Charges further `bytes` of a request, regardless of debt.
    pub fn charge_bytes(&self, bytes: u64, now: Instant) {
        self.charge_class(Normal, bytes, now);
    }

    pub fn charge_class(&self, class: TrafficClass, bytes: u64, now: Instant) {
        self.force_reserve(Cost { requests: 0, bytes, class }, now).spend_bytes(bytes);
    }

    /// Adds a request of `bytes` that passed without a charge to the measured rates. The balances are unchanged.
    pub fn record_uncharged(&self, bytes: u64) {
        for BucketBinding { bucket, cost_model, .. } in &*self.bindings {
            bucket.lock().record_uncharged(cost_model.fixed + cost_model.compute_size_cost(bytes));
        }
    }

    /// Returns the time to repay the debt. Reservations are excluded, because they may be refunded.
    pub fn compute_throttle_time(&self, now: Instant) -> Duration {
        self.bindings
            .iter()
            .map(|binding| binding.read_bucket(now, Bucket::compute_throttle_time))
            .max()
            .unwrap_or_default()
    }

    /// Like [`Self::compute_throttle_time`], but excludes debts that other clients caused, unless the last request of
    /// `waiter` reached its deadline behind them.
    pub fn compute_client_pause(&self, waiter: &Waiter, now: Instant) -> Duration {
        let pauses = self.bindings.iter().map(|binding| {
            let flow = binding.get_flow(waiter.class);
            binding.read_bucket(now, |bucket| bucket.compute_client_pause(flow, waiter.is_overdue))
        });
        pauses.max().unwrap_or_default()
    }

    /// Returns a snapshot of the byte-rate bucket with the lowest balance.
    pub fn get_snapshot(&self, now: Instant) -> BucketSnapshot {
        self.get_class_snapshot(Normal, now)
    }

    /// Like [`Self::get_snapshot`], with the number of waiters that delay `class`.
    pub fn get_class_snapshot(&self, class: TrafficClass, now: Instant) -> BucketSnapshot {
        let snapshots = self
            .bindings
            .iter()
            .filter(|binding| binding.counts_bytes)
            .map(|binding| binding.read_bucket(now, |bucket| bucket.get_class_snapshot(class)));
        snapshots.min_by_key(|snapshot| snapshot.available).unwrap_or_else(BucketSnapshot::new_unlimited)
    }

    pub fn shares_bucket_with(&self, other: &Self) -> bool {
        let is_in_other = |bucket| other.bindings.iter().any(|binding| Arc::ptr_eq(bucket, &binding.bucket));
        self.bindings.iter().any(|binding| is_in_other(&binding.bucket))
    }

    fn force_reserve(&self, cost: Cost, now: Instant) -> Reservation {
        reserve_all(&self.bindings, cost, now, &mut |_, _| None::<()>);
        self.create_reservation(cost)
    }

    fn create_reservation(&self, reserved: Cost) -> Reservation {
        Reservation { bindings: Arc::clone(&self.bindings), reserved, spent: 0, settled_at: None }
    }
}

/// Deducts `cost` from all buckets atomically. If `check` returns `Some` for a bucket, deducts nothing and returns
/// that value.
fn reserve_all<T>(
    bindings: &[BucketBinding],
    cost: Cost,
    now: Instant,
    check: &mut impl FnMut(&BucketBinding, &mut Bucket) -> Option<T>,
) -> Option<T> {
    reserve_all_with(bindings, cost, now, check, &|_, _, _| {})
}

/// Like [`reserve_all`], and calls `on_admit` for each bucket before `cost` is deducted from it.
fn reserve_all_with<T>(
    bindings: &[BucketBinding],
    cost: Cost,
    now: Instant,
    check: &mut impl FnMut(&BucketBinding, &mut Bucket) -> Option<T>,
    on_admit: &impl Fn(&mut Bucket, FlowKey, u64),
) -> Option<T> {
    let (binding, rest) = bindings.split_first()?;
    let mut bucket = binding.bucket.lock();
    bucket.accrue_tokens(now);
    let rejection = check(binding, &mut bucket).or_else(|| reserve_all_with(rest, cost, now, check, on_admit));
    if rejection.is_none() {
        let (flow, upfront_cost) = (binding.get_flow(cost.class), binding.get_upfront_cost(cost));
        on_admit(&mut bucket, flow, upfront_cost);
        if binding.counts_bytes {
            bucket.reserve_tokens(flow.class, upfront_cost);
        } else {
            // A request's fixed cost is charged at admission, regardless of when its response arrives.
            bucket.settle_reservation(flow, 0, upfront_cost);
        }
    }
    rejection
}

/// Bytes deducted in advance. On drop, the reserved amount is refunded and the spent amount is charged.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    bindings: Arc<[BucketBinding]>,
    reserved: Cost,
    spent: u64,
    settled_at: Option<Instant>,
}

impl Reservation {
    pub fn spend_bytes(&mut self, bytes: u64) {
        self.spent += bytes;
    }

    /// Returns the reserved amount, whatever has been spent.
    pub fn refund_cost(mut self) {
        self.spent = 0;
    }

    /// Spends `bytes`, which may exceed the reserved amount, and settles the reservation.
    pub fn settle_bytes(mut self, bytes: u64, now: Instant) {
        self.settled_at = Some(now);
        self.spend_bytes(bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for binding in self.bindings.iter().filter(|binding| binding.counts_bytes || binding.cost_model.per_kib > 0) {
            let mut bucket = binding.bucket.lock();
            // Accrue first, so that the charge is deducted after the balance has been capped at the burst size.
            if let Some(now) = self.settled_at {
                bucket.accrue_tokens(now);
            }
            let reserved = if binding.counts_bytes { self.reserved.bytes } else { 0 };
            let flow = binding.get_flow(self.reserved.class);
            bucket.settle_reservation(flow, reserved, binding.cost_model.compute_size_cost(self.spent));
        }
    }
}
