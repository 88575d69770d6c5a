//! The one admission path: admits a request against a budget, holds it, or reports that its deadline has passed.

mod broker_queue;
mod deadlines;
mod send_time;

use std::task::Waker;
use std::time::{Duration, Instant};

pub(super) use broker_queue::{BrokerLease, BrokerQueue, RequestKind};
pub(super) use deadlines::{JoinHold, ProduceDeadlines, RequestTiming, is_heartbeat_api};
pub(super) use send_time::BufferDemand;
use send_time::SendTimeEstimator;
pub(crate) use send_time::{Backlog, BufferGrowth};
use weir_meter::UsageRecorder;
use weir_overload::{MIN_REPORTED_WAIT, QueueStatus};
use weir_quota::{Admit, Budget, Mode, Reservation, TrafficClass, Waiter};
use weir_wire::ApiKey;
use weir_wire::header::RequestHeader;
use weir_wire::produce::RetryPolicy;

use super::account::Account;
use super::auth::SaslSession;

pub(super) struct Throttle {
    waiter: Waiter,
    pub broker_queue: BrokerQueue,
    hold: Option<Hold>,
    was_last_request_held: bool,
    /// Some clients send heartbeats and records on one connection, where holds must be short.
    carries_heartbeats: bool,
    retry_policy: RetryPolicy,
    send_times: SendTimeEstimator,
    /// The end of the throttled time that has been metered. Holds and client pauses overlap, and count once.
    throttled_until: Option<Instant>,
    /// The same for shadow rules: requests that find the same debt would have waited for it together.
    shadow_throttled_until: Option<Instant>,
}

/// The wait of the request, or the part of a Produce body, at the start of the client's unprocessed bytes.
struct Hold {
    started_at: Instant,
    metered_until: Instant,
    /// `None` if only a wake-up ends the wait.
    retry_at: Option<Instant>,
    blocking_budget: Option<Budget>,
    buffer_demand: Option<BufferDemand>,
}

pub(super) struct AdmissionRequest<'a> {
    pub budget: &'a Budget,
    /// The number of bytes to reserve.
    pub cost: u64,
    /// `None` waits indefinitely.
    pub deadline: Option<Instant>,
    pub priority: Priority,
    pub on_expiry: OnExpiry,
}

#[derive(Clone, Copy)]
pub(super) enum Priority {
    /// Waits in the fair queue of each bucket.
    Normal,
    /// More bytes of an admitted request. They bypass the queue, and the debt from `charged_bytes` does not delay them.
    Continuation { charged_bytes: u64 },
    /// Not eligible at present, so it waits outside the queue.
    Deferred,
}

/// What happens to a request that the budget has not admitted by its deadline.
#[derive(Clone, Copy)]
pub(super) enum OnExpiry {
    Expire,
    /// Admit it if the resulting debt is within the overdraft, and otherwise expire.
    Overdraft,
    /// Admit it whatever the debt.
    Force,
}

pub(super) enum Admission<T = Reservation> {
    Admitted(T),
    /// The throttle is holding the request. Try again at [`Throttle::next_deadline`], or when woken.
    Wait,
    Expired,
}

/// How long a request may wait in its broker's queue.
#[derive(Clone, Copy)]
pub(super) struct BrokerDeadline {
    /// `None` waits indefinitely.
    pub deadline: Option<Instant>,
    /// Whether it is then admitted. Otherwise it expires.
    pub is_forced: bool,
}

/// How long part of a Produce body may wait for quota.
#[derive(Clone, Copy)]
pub(super) enum BodyDeadline {
    /// `None` waits indefinitely.
    WaitUntil(Option<Instant>),
    /// The bytes would be lost by waiting, so they are charged whatever the debt.
    Immediate,
}

impl<'a> AdmissionRequest<'a> {
    pub fn new(budget: &'a Budget, cost: u64, deadline: Option<Instant>) -> Self {
        Self { budget, cost, deadline, priority: Priority::Normal, on_expiry: OnExpiry::Expire }
    }
}

impl<T> Admission<T> {
    pub fn is_admitted(&self) -> bool {
        matches!(self, Self::Admitted(_))
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Admission<U> {
        match self {
            Self::Admitted(value) => Admission::Admitted(convert(value)),
            Self::Wait => Admission::Wait,
            Self::Expired => Admission::Expired,
        }
    }
}

impl Throttle {
    pub fn new(waker: Waker) -> Self {
        Self {
            waiter: Waiter::new(waker),
            broker_queue: BrokerQueue::default(),
            hold: None,
            was_last_request_held: false,
            carries_heartbeats: false,
            retry_policy: RetryPolicy::Unknown,
            send_times: SendTimeEstimator::default(),
            throttled_until: None,
            shadow_throttled_until: None,
        }
    }

    pub fn admit_request(&mut self, request: AdmissionRequest, now: Instant) -> Admission {
        let AdmissionRequest { budget, cost, deadline, priority, on_expiry } = request;
        let result = match priority {
            Priority::Normal => budget.admit_request(cost, &mut self.waiter, now),
            Priority::Continuation { charged_bytes } => budget.admit_remainder(cost, charged_bytes, now),
            Priority::Deferred => {
                self.waiter.leave_queue();
                Admit::WhenWoken
            }
        };
        let retry_at = match result {
            Admit::Now(reservation) => return Admission::Admitted(reservation),
            Admit::At(retry_at) => Some(retry_at),
            Admit::WhenWoken => None,
        };
        if deadline.is_none_or(|deadline| now < deadline) {
            self.hold_request(retry_at.into_iter().chain(deadline).min(), Some(budget), now);
            self.broker_queue.record_quota_wait();
            return Admission::Wait;
        }
        let reservation = match on_expiry {
            OnExpiry::Expire => None,
            OnExpiry::Overdraft => budget.admit_on_overdraft(cost, &mut self.waiter, now),
            OnExpiry::Force => Some(budget.force_admit(cost, now)),
        };
        reservation.map_or(Admission::Expired, Admission::Admitted)
    }

    /// Admits a Produce or Fetch request: first against its `quota`, if it has one, and then to its broker.
    pub fn admit_to_broker(
        &mut self,
        quota: Option<AdmissionRequest>,
        BrokerDeadline { deadline, is_forced }: BrokerDeadline,
        now: Instant,
    ) -> Admission<Option<Reservation>> {
        let is_brief_wait = self.is_brief_broker_wait(now);
        let reservation = match quota {
            _ if self.broker_queue.waiting_since().is_some() => self.broker_queue.resume_wait(),
            None => None,
            Some(request) => match self.admit_request(request, now) {
                Admission::Admitted(reservation) => Some(reservation),
                admission => return admission.map(Some),
            },
        };
        if !self.broker_queue.is_enforced() {
            return Admission::Admitted(reservation);
        }
        match self.broker_queue.poll_admission(self.waiter.waker(), now) {
            QueueStatus::Admitted if is_brief_wait => self.hold = None,
            QueueStatus::Admitted => {}
            QueueStatus::Waiting(retry_at) if deadline.is_none_or(|deadline| now < deadline) => {
                self.broker_queue.suspend_wait(reservation);
                self.hold_request(retry_at.into_iter().chain(deadline).min(), None, now);
                return Admission::Wait;
            }
            QueueStatus::Waiting(_) if is_forced => self.broker_queue.force_admit(),
            QueueStatus::Waiting(_) => return Admission::Expired,
        }
        Admission::Admitted(reservation)
    }

    /// Such a wait is not throttling, and must not make a client pause.
    fn is_brief_broker_wait(&self, now: Instant) -> bool {
        self.broker_queue.waiting_since().is_some() && now < self.held_since(now) + MIN_REPORTED_WAIT
    }

    /// Admits and charges `bytes` of a Produce body that no reservation covers.
    pub fn charge_body(
        &mut self,
        budget: &Budget,
        bytes: u64,
        priority: Priority,
        deadline: BodyDeadline,
        now: Instant,
    ) -> Admission<()> {
        let BodyDeadline::WaitUntil(deadline) = deadline else {
            budget.charge_bytes(bytes, now);
            return Admission::Admitted(());
        };
        let request = AdmissionRequest { priority, ..AdmissionRequest::new(budget, bytes, deadline) };
        self.admit_request(request, now).map(|reservation| reservation.settle_bytes(bytes, now))
    }

    /// Holds the current request for a reason other than quota.
    pub fn hold_until(&mut self, retry_at: Instant, now: Instant) {
        self.hold_request(Some(retry_at), None, now);
    }

    fn hold_request(&mut self, retry_at: Option<Instant>, budget: Option<&Budget>, now: Instant) {
        let hold = self.hold.get_or_insert(Hold {
            started_at: now,
            metered_until: now,
            retry_at: None,
            blocking_budget: None,
            buffer_demand: None,
        });
        (hold.retry_at, hold.blocking_budget) = (retry_at, budget.cloned());
    }

    /// Call before each attempt to process the client's bytes. An attempt that is held again sets a new time.
    pub fn clear_retry_time(&mut self) {
        if let Some(hold) = &mut self.hold {
            hold.retry_at = None;
        }
    }

    /// Lets other connections pass while this one waits for something other than quota. It keeps its queue position.
    pub fn leave_queue(&mut self) {
        self.waiter.leave_queue();
        self.broker_queue.leave_queue();
    }

    pub fn release_hold(&mut self) {
        self.hold = None;
        self.leave_queue();
    }

    /// Call once the decision on a request is final.
    pub fn finish_request(&mut self) {
        self.was_last_request_held = self.is_holding();
        self.release_hold();
    }

    pub fn is_holding(&self) -> bool {
        self.hold.is_some()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.hold.as_ref()?.retry_at
    }

    /// The budget that is holding the request.
    pub fn blocking_budget(&self) -> Option<&Budget> {
        self.hold.as_ref()?.blocking_budget.as_ref()
    }

    /// How far past the current request to read. A throttled client's backlog stays in the kernel.
    pub fn max_read_ahead(&self) -> usize {
        if self.was_last_request_held { THROTTLED_READ_AHEAD_BYTES } else { usize::MAX }
    }

    /// Learns from a request how the client may be throttled.
    pub fn record_request(&mut self, api: Option<ApiKey>, header: &RequestHeader, frame: &[u8]) {
        self.carries_heartbeats |= api.is_some_and(is_heartbeat_api);
        if api == Some(ApiKey::ApiVersions) {
            self.retry_policy = RetryPolicy::parse(header, frame).unwrap_or(self.retry_policy);
        }
    }

    /// The class of the connection's last fetch.
    pub fn fetch_class(&self) -> TrafficClass {
        self.waiter.class
    }

    pub fn set_fetch_class(&mut self, class: TrafficClass) {
        self.waiter.class = class;
    }

    pub fn retry_policy(&self) -> RetryPolicy {
        self.retry_policy
    }

    /// A further queue position for this connection, for a wait that does not hold its requests.
    pub fn create_waiter(&self) -> Waiter {
        self.waiter.create_sibling()
    }

    /// The inputs to the deadlines of the request at stream offset `offset`.
    pub fn get_timing<'a>(&mut self, offset: u64, session: Option<&'a SaslSession>, now: Instant) -> RequestTiming<'a> {
        let held_since = self.held_since(now);
        let sent_at = self.send_times.estimate_send_time(offset).unwrap_or(now).min(held_since);
        RequestTiming { sent_at, held_since, carries_heartbeats: self.carries_heartbeats, session, now }
    }

    pub fn held_since(&self, now: Instant) -> Instant {
        self.hold.as_ref().map_or(now, |hold| hold.started_at)
    }

    pub fn send_times(&self) -> &SendTimeEstimator {
        &self.send_times
    }

    pub fn next_backlog_sample_at(&self, is_client_closed: bool, now: Instant) -> Option<Instant> {
        self.send_times.next_sample_at(self.is_holding(), is_client_closed, now)
    }

    /// Returns how to grow the receive buffer, if the held request needs a larger one.
    pub fn observe_backlog(&mut self, offset: u64, backlog: Backlog, now: Instant) -> Option<BufferGrowth> {
        self.send_times.record_sample(offset, backlog, now);
        self.send_times.plan_buffer_growth(backlog, self.hold.as_mut()?.buffer_demand.take()?, now)
    }

    /// Has the next backlog sample consider a larger receive buffer for the held request.
    pub fn request_buffer_growth(&mut self, demand: BufferDemand) {
        if let Some(hold) = &mut self.hold {
            hold.buffer_demand = Some(demand);
        }
    }

    /// Meters the hold since the last call, because one hold can last minutes. Returns the throttled time added.
    pub fn record_wait(&mut self, account: &Account, now: Instant) -> Duration {
        let is_brief_wait = self.is_brief_broker_wait(now);
        let Some(hold) = self.hold.as_mut().filter(|_| !is_brief_wait) else { return Duration::ZERO };
        let start = std::mem::replace(&mut hold.metered_until, now);
        account.usage.add_wait(now - start);
        self.record_throttled_time(account, start, now, now)
    }

    /// Returns the `throttle_time_ms` for a response, and the throttled time that it adds. The value is the remaining
    /// debt, so that a client which obeys it is not held as well.
    pub fn issue_throttle_time(&mut self, account: &Account, was_held: bool, now: Instant) -> (Duration, Duration) {
        let debt = account.budget.as_ref().map(|budget| budget.compute_client_pause(&self.waiter, now));
        let debt = debt.or(self.broker_queue.get_blocking_limit().map(|_| Duration::ZERO));
        let throttle_time = debt.map_or(Duration::ZERO, |debt| {
            deadlines::clamp_throttle_time(
                debt,
                account.usage.direction(),
                was_held,
                self.carries_heartbeats,
                self.retry_policy,
            )
        });
        if throttle_time.is_zero() {
            return (Duration::ZERO, Duration::ZERO);
        }
        account.usage.add_pause(throttle_time);
        (throttle_time, self.record_throttled_time(account, now, now + throttle_time, now))
    }

    /// Meters `start..end` as throttled, and returns the part of it that had not been metered.
    pub fn record_throttled_time(&mut self, account: &Account, start: Instant, end: Instant, now: Instant) -> Duration {
        match self.broker_queue.get_blocking_limit() {
            Some(limit) => _ = account.usage.record_throttle_cause(Mode::Enforce, limit, end),
            None => account.record_throttle_cause(end, now),
        }
        let added_time = extend_interval(&mut self.throttled_until, start, end);
        account.usage.add_throttled_interval(end - added_time..end);
        added_time
    }

    /// Charges `bytes` to a shadow budget, or meters the wait that it would have caused.
    pub fn charge_shadow(&mut self, budget: Option<&Budget>, usage: &UsageRecorder, bytes: u64, now: Instant) {
        if let Some(budget) = budget
            && let Some(wait) = budget.charge_shadow(bytes, now)
        {
            let limit = budget.get_binding_limit(now);
            if usage.record_throttle_cause(Mode::Shadow, limit, now + wait) {
                tracing::info!(limit = limit.to_string(), "a client would have been throttled");
            }
            usage.add_shadow_wait(extend_interval(&mut self.shadow_throttled_until, now, now + wait));
        }
    }
}

/// Advances `covered_until` to `end`, and returns the part of `start..end` that it did not cover before.
fn extend_interval(covered_until: &mut Option<Instant>, start: Instant, end: Instant) -> Duration {
    let start = covered_until.map_or(start, |covered_until| covered_until.max(start));
    *covered_until = Some(start.max(end));
    end.saturating_duration_since(start)
}

const THROTTLED_READ_AHEAD_BYTES: usize = 16 << 10;
