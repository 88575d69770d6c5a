//! Admits, holds or rejects a Produce request, and charges its body as it streams. A request whose client may have
//! timed out is never forwarded, because the client retries it.

mod isolation;
mod ordering;
mod producer_ids;
mod rejection;
mod retry_credit;
mod stream;
mod unacknowledged;

use std::sync::Arc;
use std::time::{Duration, Instant};

use isolation::{IsolationPlan, TopicIsolation};
use ordering::{OrderingBarrier, SequenceGapTracker};
use producer_ids::ProducerIdGuard;
use rejection::Rejection;
use stream::ProduceStream;
use unacknowledged::UnacknowledgedWrites;
use weir_quota::{Budget, Limit, Reservation};
use weir_wire::WireError;
use weir_wire::produce::{PartitionErrors, ProducePrefix, ReducedRequest};
use weir_wire::sequences::BatchSequence;

use super::account::Account;
use super::context::HandlerContext;
use super::decision::{Decision, Request};
use super::lifecycle::Lifecycle;
use super::pipeline::{Charge, InFlight, ResponseAccounting};
use super::throttle::{
    Admission, AdmissionRequest, BrokerDeadline, BufferDemand, OnExpiry, ProduceDeadlines, Throttle,
};
use super::topics::TopicGate;
use crate::close::CloseReason;

#[derive(Default)]
pub(super) struct ProduceHandler {
    pub ids: ProducerIdGuard,
    state: ProduceState,
    barrier: OrderingBarrier,
    gaps: SequenceGapTracker,
    isolation: TopicIsolation,
    unacknowledged: UnacknowledgedWrites,
    has_dropped_writes: bool,
}

/// ```text
/// Idle ─▶ (Probing) ─▶ Streaming or Rejecting ─▶ Idle
/// ```
#[derive(Default)]
enum ProduceState {
    #[default]
    Idle,
    /// The request is admitted, and waits until `until` for a closed client's kernel to reset the connection.
    Probing {
        reservation: Option<Reservation>,
        until: Instant,
    },
    Streaming(ProduceStream),
    Rejecting(Box<Rejection>),
}

impl ProduceHandler {
    /// Decides on a request from its first bytes. If that consumes the request, [`Self::handle_body`] gets the frame.
    pub fn handle_request(
        &mut self,
        request: Request,
        prefix: ProducePrefix,
        account: Arc<Account>,
        frame: &mut [u8],
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        let (now, client_account) = (context.now, account);
        match self.ids.admit_first_id(request, prefix, frame, &client_account, context)? {
            Admission::Admitted(()) => {}
            Admission::Wait if prefix.expects_response => return Ok(Decision::Hold),
            Admission::Wait => return Ok(self.hold_unacknowledged_write(context)),
            Admission::Expired => return Ok(self.reject_new_id(request, prefix, client_account, context)),
        }
        let account = match context.topics.gate_produce(request, prefix, Arc::clone(&client_account), frame, now)? {
            TopicGate::Ready(account) => account,
            TopicGate::Deferred(decision) => return Ok(decision),
        };
        if !prefix.expects_response {
            context.record_wait(&account);
            let cost = request.length as u64;
            let Admission::Admitted(reservation) =
                self.unacknowledged.admit_write(account.budget.as_ref(), cost, context)
            else {
                return Ok(self.unacknowledged.hold_write(context));
            };
            let stream = ProduceStream::new(request.length, account, reservation, None, now);
            return Ok(self.start_stream(request, prefix, stream, None, context));
        }

        let timing = context.get_timing();
        let is_behind_barrier = self.barrier.should_reject(timing.sent_at);
        let plan = if is_behind_barrier {
            IsolationPlan::Disabled
        } else {
            self.isolation.plan_request(request, prefix, frame, context)?
        };
        let pausing_account = if plan.is_isolated() { client_account } else { Arc::clone(&account) };
        let account = if plan.admits_each_topic() { Arc::clone(&pausing_account) } else { account };
        context.record_wait(&account);

        let is_after_gap = matches!(plan, IsolationPlan::Reject)
            || (!is_behind_barrier
                && !self.gaps.is_empty()
                && self
                    .gaps
                    .should_reject(BatchSequence::parse_first(request.meta, prefix, frame, request.length)?, now));
        if is_after_gap {
            self.barrier.start_rejecting(request.meta.correlation_id);
        }
        if is_after_gap || (is_behind_barrier && account.budget.is_none()) {
            return Ok(self.start_rejection(request, prefix, account, ORDERING_MESSAGE.into(), context.lifecycle));
        }

        let (reservation, deadline) = match account.budget.as_ref() {
            None if !context.throttle.broker_queue.is_enforced() => {
                (None, timing.compute_unlimited_produce_deadline(prefix.timeout))
            }
            budget => {
                let (deadlines, cost) = (timing.compute_produce_deadlines(prefix.timeout), request.length as u64);
                let can_forward =
                    context.lifecycle.is_open() && !is_behind_barrier && now <= deadlines.forward_deadline;
                let admission =
                    if can_forward { self.admit_request(budget, cost, deadlines, context) } else { Admission::Expired };
                match admission {
                    Admission::Wait => return Ok(Decision::Hold),
                    Admission::Admitted(reservation) if should_probe_client(deadlines, context) => {
                        self.state = ProduceState::Probing { reservation, until: now + ROUND_TRIP_TIME };
                        context.throttle.hold_until(now + ROUND_TRIP_TIME, now);
                        return Ok(Decision::ProbeClient);
                    }
                    Admission::Admitted(reservation) => (reservation, deadlines.forward_deadline),
                    Admission::Expired => {
                        let broker_limit = context.throttle.broker_queue.get_blocking_limit();
                        let limit = broker_limit.or(budget.map(|budget| budget.get_binding_limit(now)));
                        let message = limit.map_or(ORDERING_MESSAGE.into(), |limit| format_quota_message(&**limit));
                        if !is_behind_barrier {
                            self.barrier.start_rejecting(request.meta.correlation_id);
                            tracing::debug!(cause = message, "refusing Produce requests");
                        }
                        return Ok(self.start_rejection(request, prefix, account, message, context.lifecycle));
                    }
                }
            }
        };
        let stream = ProduceStream::new(request.length, account, reservation, Some(deadline), now);
        let accounting = ResponseAccounting::new(pausing_account, context.throttle.is_holding(), Charge::Produce(None));
        if let IsolationPlan::Filter(filter) = plan
            && let Some(removal) = self.isolation.filter_request(filter, frame, &stream.account, context)?
        {
            return self.start_reduced_stream(request, removal, stream, accounting, context);
        }
        Ok(self.start_stream(request, prefix, stream, Some(accounting), context))
    }

    fn admit_request(
        &mut self,
        budget: Option<&Budget>,
        cost: u64,
        deadlines: ProduceDeadlines,
        context: &mut HandlerContext,
    ) -> Admission<Option<Reservation>> {
        let HandlerContext { throttle, now, .. } = context;
        if let ProduceState::Probing { until, .. } = self.state
            && *now < until
        {
            throttle.hold_until(until, *now);
            return Admission::Wait;
        }
        if let ProduceState::Probing { reservation, .. } = std::mem::take(&mut self.state) {
            return Admission::Admitted(reservation);
        }
        let deadline = Some(deadlines.hold_deadline);
        let quota = budget.map(|budget| AdmissionRequest {
            on_expiry: OnExpiry::Overdraft,
            ..AdmissionRequest::new(budget, cost, deadline)
        });
        let is_forced = deadlines.hold_timeout >= MIN_HOLD_BEFORE_FORCING;
        let admission = throttle.admit_to_broker(quota, BrokerDeadline { deadline, is_forced }, *now);
        if matches!(admission, Admission::Wait)
            && throttle.send_times().is_receive_buffer_full()
            && let Some(budget) = budget.filter(|_| throttle.blocking_budget().is_some())
        {
            let bucket = budget.get_snapshot(*now);
            let admissible_bytes =
                bucket.rate.compute_bytes_in(deadlines.hold_timeout) / bucket.waiter_count.max(1) as u64;
            throttle.request_buffer_growth(BufferDemand::MeasureBacklog { admissible_bytes });
        }
        admission
    }

    /// `accounting` is `None` for acks=0.
    fn start_stream(
        &mut self,
        request: Request,
        prefix: ProducePrefix,
        stream: ProduceStream,
        accounting: Option<ResponseAccounting>,
        context: &mut HandlerContext,
    ) -> Decision {
        let (HandlerContext { throttle, topics, now, .. }, account) = (context, &stream.account);
        throttle.charge_shadow(account.shadow_budget.as_ref(), &account.usage, request.length as u64, *now);
        topics.start_produce_scan(request, prefix, account);
        self.ids.start_body(request, prefix);
        self.state = ProduceState::Streaming(stream);
        let in_flight = accounting.map(|accounting| InFlight::Client(request.meta, Some(accounting)));
        Decision::Forward { length: 0, in_flight, latency_sample: None }
    }

    /// Forwards what remains of a request from which partitions were removed, or responds if nothing does.
    #[cold]
    fn start_reduced_stream(
        &mut self,
        request: Request,
        (reduced, errors): (Option<ReducedRequest>, PartitionErrors),
        mut stream: ProduceStream,
        mut accounting: ResponseAccounting,
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        let Some(ReducedRequest { offset, prefix }) = reduced else {
            self.state = ProduceState::Idle;
            let throttle_time = context.issue_throttle_time(&accounting.account, accounting.was_held);
            let response = errors.into_response(request.meta, throttle_time)?;
            return Ok(Decision::Respond { length: request.length, response });
        };
        (stream.removed_bytes, stream.remaining) = (offset, request.length - offset);
        accounting.charge = Charge::Produce(Some(Box::new(errors)));
        Ok(self.start_stream(
            Request { length: stream.remaining, ..request },
            prefix,
            stream,
            Some(accounting),
            context,
        ))
    }

    #[cold]
    fn reject_new_id(
        &mut self,
        request: Request,
        prefix: ProducePrefix,
        account: Arc<Account>,
        context: &mut HandlerContext,
    ) -> Decision {
        if !self.barrier.should_reject(context.get_timing().sent_at) {
            self.barrier.start_rejecting(request.meta.correlation_id);
        }
        // Without a budget the response has no pause, which would also stop the connection's other producers.
        let mut limits = self.ids.get_blocking_limits().unwrap_or(&account).clone();
        let message = limits.budget.take().map(|budget| format_quota_message(&**budget.get_binding_limit(context.now)));
        self.start_rejection(request, prefix, limits.into(), message.unwrap_or_default(), context.lifecycle)
    }

    /// A closed client's writes are not flushed past a producer id that is waiting.
    fn hold_unacknowledged_write(&mut self, context: &mut HandlerContext) -> Decision {
        if context.lifecycle.is_client_closed() && self.ids.get_blocking_limits().is_some() {
            return Decision::Hold;
        }
        self.unacknowledged.hold_write(context)
    }

    pub fn start_rejection(
        &mut self,
        request: Request,
        prefix: ProducePrefix,
        account: Arc<Account>,
        message: String,
        lifecycle: &Lifecycle,
    ) -> Decision {
        if !lifecycle.is_client_closed() {
            account.usage.add_refusal();
        }
        self.isolation.clear_gaps();
        self.state = ProduceState::Rejecting(Box::new(Rejection::new(request, prefix, account, message)));
        Decision::Discard { length: 0 }
    }

    /// Decides on the next bytes of the current request. If they were held, `current_account` is the client's account
    /// under the current rules.
    pub fn handle_body(
        &mut self,
        input: &mut [u8],
        current_account: Option<Arc<Account>>,
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        let stream = match &mut self.state {
            ProduceState::Streaming(ProduceStream { removed_bytes: length @ 1.., .. }) => {
                return Ok(Decision::Discard { length: std::mem::take(length) });
            }
            ProduceState::Streaming(stream) => stream,
            ProduceState::Rejecting(rejection) if !rejection.is_complete() => return rejection.consume_input(input),
            _ => {
                let ProduceState::Rejecting(rejection) = std::mem::take(&mut self.state) else {
                    return Ok(Decision::NeedMore);
                };
                return Ok(rejection.into_response(&mut self.gaps, context));
            }
        };
        match stream.admit_bytes(input, current_account, &mut self.ids, self.unacknowledged.is_flushing(), context)? {
            Admission::Admitted(0) => Ok(Decision::NeedMore),
            Admission::Admitted(length) => {
                let latency_sample = (stream.remaining == 0 && stream.deadline.is_some()).then_some(Duration::ZERO);
                if stream.remaining == 0 {
                    self.state = ProduceState::Idle;
                    self.unacknowledged.finish_write(context);
                }
                Ok(Decision::Forward { length, in_flight: None, latency_sample })
            }
            Admission::Wait if stream.deadline.is_none() => Ok(self.hold_unacknowledged_write(context)),
            Admission::Wait => Ok(Decision::Hold),
            // Part of the request has been forwarded, so it cannot be rejected. A broker ignores a truncated frame.
            Admission::Expired => {
                // The meter attributes a refusal to the last cause, and bytes that arrive late were never held.
                stream.account.record_throttle_cause(context.now, context.now);
                stream.account.usage.add_refusal();
                Ok(Decision::Abort(CloseReason::ProduceExpired))
            }
        }
    }

    /// Returns true if the current control request must be held. See [`UnacknowledgedWrites::hold_for_backlog`].
    pub fn hold_for_unacknowledged_backlog(&self, throttle: &mut Throttle, now: Instant) -> bool {
        self.unacknowledged.hold_for_backlog(throttle, now)
    }

    /// Call when a local response, such as a rejection, is sent to the client.
    pub fn record_local_response(&mut self, response: &[u8], now: Instant) {
        self.barrier.schedule_release(response, now + ROUND_TRIP_TIME);
    }

    /// Call whenever the connection has processed all the input that it can.
    #[inline]
    pub fn poll_retry_credits(&mut self, now: Instant) {
        self.isolation.poll_credits(now);
        self.ids.poll_claim(now);
    }

    /// Drops the current request. Returns true if it was partly forwarded and expects a response.
    pub fn abort_request(&mut self, reason: &CloseReason, is_holding: bool) -> bool {
        let was_held = !matches!(self.unacknowledged, UnacknowledgedWrites::NeverHeld);
        let deadline = self.get_stream().map(|stream| stream.deadline);
        // A client that truncates a write which was never held has lost it by itself.
        let is_truncated = deadline == Some(None) && (was_held || *reason != CloseReason::ClientClosed);
        self.has_dropped_writes |= is_truncated || (is_holding && was_held);
        self.state = ProduceState::Idle;
        deadline.flatten().is_some()
    }

    /// Call with the client's bytes that are discarded after an abort.
    #[cold]
    pub fn record_discarded_input(&mut self, input: &[u8]) {
        self.has_dropped_writes |= self.unacknowledged.may_be_in(input);
    }

    /// Whether an acks=0 write was received and not forwarded.
    pub fn has_dropped_writes(&self) -> bool {
        self.has_dropped_writes
    }

    /// When the reservation of the current request expires, or a retry credit or a claim must be polled.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let expiry = self.get_stream().and_then(ProduceStream::get_reservation_expiry);
        expiry
            .filter(|expires_at| now < *expires_at)
            .into_iter()
            .chain(self.isolation.next_deadline())
            .chain(self.ids.next_deadline())
            .min()
    }

    pub fn is_reading_body(&self) -> bool {
        matches!(self.state, ProduceState::Streaming(_) | ProduceState::Rejecting(_))
    }

    pub fn is_rejecting(&self) -> bool {
        matches!(self.state, ProduceState::Rejecting(_))
    }

    pub fn rejection_bytes(&self) -> usize {
        match &self.state {
            ProduceState::Rejecting(rejection) if !rejection.is_complete() => rejection.memory_bytes(),
            _ => 0,
        }
    }

    pub fn remaining_body_bytes(&self) -> usize {
        self.get_stream().map_or(0, |stream| stream.remaining)
    }

    /// How many of the client's next bytes need no further admission by the client's budgets.
    pub fn prepaid_body_bytes(&self, now: Instant) -> usize {
        let is_prepaid = |stream: &&ProduceStream| stream.get_reservation_expiry().is_none_or(|expiry| now < expiry);
        self.get_stream().filter(is_prepaid).map_or(0, |stream| stream.remaining.min(self.ids.opaque_bytes()))
    }

    fn get_stream(&self) -> Option<&ProduceStream> {
        if let ProduceState::Streaming(stream) = &self.state { Some(stream) } else { None }
    }
}

/// A closed client's FIN queues behind the data that it could not deliver, so a full receive buffer hides it. Any byte
/// sent to that client makes its kernel reset the connection.
fn should_probe_client(deadlines: ProduceDeadlines, context: &HandlerContext) -> bool {
    let HandlerContext { throttle, pipeline, now, .. } = context;
    throttle.send_times().is_receive_buffer_full()
        && *now >= throttle.held_since(*now) + MIN_HOLD_BEFORE_PROBE
        && *now + ROUND_TRIP_TIME < deadlines.forward_deadline
        && pipeline.can_probe_client()
}

fn format_quota_message(limit: &dyn Limit) -> String {
    format!("not written: throttled by weir, over the {limit}")
}

/// An overloaded broker fails no write: at its deadline the write is forwarded. A shorter `timeout_ms` would bypass the
/// broker's queue that way, so it is rejected.
const MIN_HOLD_BEFORE_FORCING: Duration = Duration::from_millis(900);
const ORDERING_MESSAGE: &str = "not written: it was sent behind a request that weir refused";
/// The assumed maximum for a packet to reach the client and for its reaction to return.
const ROUND_TRIP_TIME: Duration = Duration::from_millis(50);
/// A probe takes [`ROUND_TRIP_TIME`], so probing after shorter holds would lower the client's rate.
const MIN_HOLD_BEFORE_PROBE: Duration = Duration::from_millis(250);
