//! Paces Fetch and ShareFetch requests: lowers `max_bytes`, reserves the expected response size, and holds the next
//! request while the bucket is in debt.

mod backfill;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backfill::{BackfillDetector, ReadState};
use weir_quota::{Budget, FetchPlan, FetchResponseStats, FetchSizer, Reservation, TrafficClass};
use weir_wire::fetch::{EmptyPartitions, FetchEditor, FetchKind, FetchPrefix, FetchSession, PartitionRotation};
use weir_wire::header::RequestMeta;
use weir_wire::response::{BatchScan, BatchStats, ResponseEvent};
use weir_wire::{WireError, frame};

use super::account::Account;
use super::context::HandlerContext;
use super::decision::{Decision, Request};
use super::pipeline::{Charge, InFlight, ResponseAccounting};
use super::throttle::{Admission, AdmissionRequest, BrokerDeadline, Priority};
use super::topics::FetchGate;

thread_local! {
    static EDITOR: RefCell<FetchEditor> = RefCell::default();
}

#[derive(Default)]
pub(super) struct FetchHandler {
    sizer: FetchSizer,
    /// Allocated when the first request is reordered.
    rotation: Option<Box<PartitionRotation>>,
    /// The number of requests whose responses are not complete, and how many of them have a reservation.
    in_flight_count: u16,
    reserved_count: u16,
    /// The `member_hash` of the last request, or 0 for a Fetch. `None` unless that request was forwarded.
    session_owner: Option<u64>,
    /// Whether the last request was a Fetch that lists all of its partitions, and was edited.
    was_reordered: bool,
    response: Option<StreamingResponse>,
    /// To be added to the response that is about to stream.
    excluded_partitions: Option<Box<EmptyPartitions>>,
    /// Exists only while a budget applies or the broker is overloaded, because it needs a scan of each response.
    backfill: Option<Box<BackfillDetector>>,
    is_broker_overloaded: bool,
}

/// The response that is streaming to the client, by what its batch statistics are needed for.
enum StreamingResponse {
    /// Its whole length has been charged. The statistics size the next request.
    Reserved { length: u64, max_bytes: u64 },
    /// Its whole length has been charged, and its statistics have been estimated, so its partitions are not scanned.
    Estimated,
    /// Only its records are charged. Charging for empty responses could keep a tiny quota in debt indefinitely.
    Unreserved(Arc<Account>),
}

impl FetchHandler {
    /// Whether the connection's next fetch is far behind the high watermark. False until responses have shown that.
    pub fn is_backfill(&self) -> bool {
        self.backfill.as_ref().is_some_and(|detector| detector.state() == ReadState::Backfill)
    }

    /// While this is true, responses are classified for [`Self::is_backfill`] even if no budget applies.
    pub fn set_broker_overloaded(&mut self, is_overloaded: bool) {
        self.is_broker_overloaded = is_overloaded;
    }

    pub fn handle_request(
        &mut self,
        request: Request,
        prefix: FetchPrefix,
        mut account: Arc<Account>,
        frame: &mut [u8],
        context: &mut HandlerContext,
    ) -> Result<Decision, WireError> {
        let now = context.now;
        let has_topic_gate = context.topics.set_fetch_account(&account, context.throttle, now);
        let owner = if let FetchKind::Share { member_hash, .. } = prefix.kind { member_hash } else { 0 };
        // Another connection's session may have limited topics, or lack partitions that were left out on that
        // connection under rules that no longer exist. A broker ends a share session with its connection.
        if matches!(prefix.session, FetchSession::Existing(_))
            && self.session_owner != Some(owner)
            && (has_topic_gate || !prefix.is_share())
        {
            return self.respond_without_records(request, prefix, frame, Duration::ZERO);
        }
        if has_topic_gate {
            // Each response changes the tracked topics. The broker also serves one request at a time.
            if self.in_flight_count > 0 {
                context.throttle.leave_queue();
                return Ok(Decision::Hold);
            }
            if let Some(lookup) = context.topics.resolve_fetch_topics(request, prefix, &account, frame, now)? {
                return Ok(lookup);
            }
            match context.topics.gate_fetch(request, prefix, Arc::clone(&account), frame, context.throttle, now)? {
                FetchGate::Ready(gated_account) => account = gated_account,
                FetchGate::UnknownSession => {
                    return self.respond_without_records(request, prefix, frame, Duration::ZERO);
                }
                FetchGate::Blocked { has_other_topics } => {
                    let deadline = context.get_timing().compute_blocked_fetch_deadline(
                        prefix,
                        context.is_blocking_next_request(request),
                        has_other_topics,
                    );
                    if now < deadline {
                        context.throttle.leave_queue();
                        context.throttle.hold_until(deadline, now);
                        return Ok(Decision::Hold);
                    }
                    if !prefix.is_share() {
                        account.usage.add_refusal();
                        return self.respond_without_records(request, prefix, frame, MIN_THROTTLE_TIME);
                    }
                }
            }
        }

        let (mut limits, mut reserved) = (prefix, None);
        // The client's timeout allows for one `max_wait_ms`, whether the proxy or the broker uses it.
        limits.max_wait = prefix.max_wait.saturating_sub(now - context.throttle.held_since(now));
        if account.budget.is_some() || context.throttle.broker_queue.is_enforced() {
            // Nothing is reserved for a request that the client may never complete.
            frame::get_complete_prefix(frame, request.length)?;
            context.record_wait(&account);
            match self.admit_request(account.budget.as_ref(), request, prefix, context) {
                Admission::Admitted(None) => {}
                Admission::Admitted(Some((reservation, plan))) => {
                    limits.max_bytes = plan.max_bytes.min(prefix.max_bytes);
                    limits.max_wait =
                        limits.max_wait.min(if plan.may_long_poll { Duration::MAX } else { CONTENDED_MAX_WAIT });
                    reserved = Some((reservation, plan));
                }
                Admission::Wait => return Ok(Decision::Hold),
                // A ShareFetch carries acknowledgements, so it must reach the broker.
                Admission::Expired if prefix.is_share() => {
                    account.budget.iter().for_each(|budget| budget.record_uncharged(0));
                    account.usage.add_refusal();
                    (limits.max_wait, limits.max_bytes) = (Duration::ZERO, 0);
                }
                Admission::Expired => {
                    account.usage.add_refusal();
                    let throttle_time = context.issue_throttle_time(&account, true).max(MIN_THROTTLE_TIME);
                    return self.respond_without_records(request, prefix, frame, throttle_time);
                }
            }
        }
        let replacement = self.edit_request(request.meta, prefix, limits, frame, context)?;
        if account.budget.is_some() || self.is_broker_overloaded {
            self.backfill.get_or_insert_default().record_request(prefix.is_read_committed);
        } else {
            self.backfill = None;
        }
        self.in_flight_count += 1;
        self.reserved_count += u16::from(reserved.is_some());
        self.session_owner = Some(owner);

        let accounting = ResponseAccounting::new(account, context.throttle.is_holding(), Charge::Fetch(reserved));
        let (length, in_flight) = (request.length, Some(InFlight::Client(request.meta, Some(accounting))));
        // The latency of a request behind another would depend on how fast the client reads.
        let latency_sample = (!context.pipeline.has_requests_in_flight()).then_some(prefix.max_wait);
        Ok(match replacement {
            Some(frame) => Decision::Replace { length, frame, in_flight, latency_sample },
            None => Decision::Forward { length, in_flight, latency_sample },
        })
    }

    fn respond_without_records(
        &mut self,
        request: Request,
        prefix: FetchPrefix,
        frame: &[u8],
        throttle_time: Duration,
    ) -> Result<Decision, WireError> {
        // The broker does not receive this request's changes to its session, so that session cannot be continued.
        self.session_owner = None;
        let response = prefix.encode_empty_response(request.meta, frame, throttle_time)?;
        Ok(Decision::Respond { length: request.length, response })
    }

    fn admit_request(
        &mut self,
        budget: Option<&Budget>,
        request: Request,
        prefix: FetchPrefix,
        context: &mut HandlerContext,
    ) -> Admission<Option<(Reservation, FetchPlan)>> {
        let (timing, now) = (context.get_timing(), context.now);
        let deadline = timing.compute_fetch_deadline(prefix, context.is_blocking_next_request(request));
        // The broker would close the connection, although the client sent the request within its SASL session.
        let has_outlived_session =
            context.throttle.is_holding() && context.session.is_some_and(|session| now > session.forward_deadline);
        let (quota, plan) = budget
            .map(|budget| {
                let (class, class_changes_at) = self.backfill.get_or_insert_default().get_class(now);
                context.throttle.set_fetch_class(class);
                let bucket = budget.get_class_snapshot(class, now);
                let plan = self.sizer.plan_fetch(bucket, prefix.min_bytes, prefix.max_bytes);
                let (cost, priority) = match self.reserved_count {
                    _ if has_outlived_session => (0, Priority::Deferred),
                    0 => (plan.reserved_bytes, Priority::Normal),
                    _ if bucket.available >= MAX_BATCH_BYTES => {
                        (plan.reserved_bytes.max(MAX_BATCH_BYTES), Priority::Normal)
                    }
                    _ => (0, Priority::Deferred),
                };
                // `class_changes_at` is in the future, so it schedules a retry and never expires the request.
                let deadline = deadline.into_iter().chain(class_changes_at).min();
                (AdmissionRequest { priority, ..AdmissionRequest::new(budget, cost, deadline) }, plan)
            })
            .unzip();
        let admission = context.throttle.admit_to_broker(quota, BrokerDeadline { deadline, is_forced: false }, now);
        admission.map(|reservation| reservation.zip(plan))
    }

    /// Edits the request in `frame` to ask for what `limits` and the topics' grants allow. Returns a replacement if the
    /// edit changes its length.
    fn edit_request(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        mut limits: FetchPrefix,
        frame: &mut [u8],
        context: &mut HandlerContext,
    ) -> Result<Option<Box<[u8]>>, WireError> {
        let mut isolation = context.topics.get_isolation();
        if let Some(isolation) = &mut isolation {
            isolation.plan_request(&mut limits, context.now);
        }
        if limits != prefix {
            limits.clamp_limits(frame, limits.max_wait, limits.max_bytes);
        }
        // The broker rotates the partitions of an existing session.
        let has_client_order = !prefix.is_share() && !matches!(prefix.session, FetchSession::Existing(_));
        self.was_reordered = has_client_order && (isolation.is_some() || limits.max_bytes < prefix.max_bytes);
        if isolation.is_none() && !self.was_reordered {
            return Ok(None);
        }
        EDITOR.with_borrow_mut(|editor| {
            match &mut isolation {
                Some(isolation) => isolation.edit_request(meta, prefix, frame, editor)?,
                None => editor.load_request(meta, prefix, frame, |_, partition| Some(partition))?,
            }
            let first_partition = isolation.and_then(|isolation| isolation.select_first_partition());
            let order = self.rotation.get_or_insert_default().start_request(first_partition);
            let edited = editor.encode_request(meta, order)?;
            if edited.len() != frame.len() {
                return Ok(Some(edited.into()));
            }
            frame.copy_from_slice(edited);
            Ok(None)
        })
    }

    /// Charges for a response as soon as its `length` is known. Returns how much of its records to scan.
    pub fn handle_response(
        &mut self,
        meta: RequestMeta,
        length: usize,
        account: &Arc<Account>,
        reserved: Option<(Reservation, FetchPlan)>,
        context: &mut HandlerContext,
    ) -> BatchScan {
        let isolation = context.topics.get_isolation();
        let is_isolating = isolation.is_some();
        self.excluded_partitions =
            isolation.filter(|_| self.was_reordered).and_then(|isolation| isolation.encode_excluded_partitions(meta));
        let may_skip_scan = !is_isolating && !account.has_topic_limits && !self.is_broker_overloaded;
        let plan = reserved.as_ref().map(|(_, plan)| *plan).filter(|_| may_skip_scan);
        let estimate = plan.and_then(|plan| self.estimate_response(length as u64, plan, context.now));
        let batch_scan = match &reserved {
            _ if estimate.is_some() => BatchScan::TopicsOnly,
            Some((_, plan)) if plan.has_large_surplus => BatchScan::FirstHeader,
            _ if account.budget.is_some() => BatchScan::AllHeaders,
            _ if is_isolating || self.backfill.is_some() => BatchScan::FirstHeader,
            _ if account.has_topic_limits => BatchScan::SizeOnly,
            _ => BatchScan::TopicsOnly,
        };
        self.response = Some(match reserved {
            Some((reservation, plan)) => {
                reservation.settle_bytes(length as u64, context.now);
                if context.throttle.fetch_class() == TrafficClass::Backfill
                    && let Some((detector, budget)) = self.backfill.as_mut().zip(account.budget.as_ref())
                {
                    detector.record_backfill_charge(length as u64, budget.get_snapshot(context.now).rate, context.now);
                }
                estimate
                    .inspect(|stats| self.sizer.record_response(plan.max_bytes, *stats))
                    .map_or(StreamingResponse::Reserved { length: length as u64, max_bytes: plan.max_bytes }, |_| {
                        StreamingResponse::Estimated
                    })
            }
            None => StreamingResponse::Unreserved(Arc::clone(account)),
        });
        account.usage.add_bytes(length);
        context.throttle.charge_shadow(account.shadow_budget.as_ref(), &account.usage, length as u64, context.now);
        context.topics.start_fetch_response(length, account);
        batch_scan
    }

    /// Returns `None` if the response must be scanned. Otherwise its last topic can be spliced whole, however many
    /// partitions it has.
    fn estimate_response(&self, length: u64, plan: FetchPlan, now: Instant) -> Option<FetchResponseStats> {
        if !plan.has_large_surplus || self.backfill.as_ref()?.needs_scan(now) {
            return None;
        }
        // The rotation must pass the partitions that were served, if others did not fit.
        let is_size_limited = |stats: &FetchResponseStats| length + stats.max_batch_bytes > plan.max_bytes;
        self.sizer.estimate_response(length).filter(|stats| !(self.was_reordered && is_size_limited(stats)))
    }

    /// The partitions to add to the response that is about to stream, until they are taken.
    pub fn excluded_partitions(&self) -> Option<&EmptyPartitions> {
        self.excluded_partitions.as_deref()
    }

    pub fn take_excluded_partitions(&mut self) -> Option<Box<EmptyPartitions>> {
        self.excluded_partitions.take()
    }

    pub fn record_event(&mut self, event: ResponseEvent) {
        if !self.is_scanning() {
            return;
        }
        if let Some(rotation) = self.rotation.as_mut().filter(|_| self.was_reordered) {
            rotation.record_event(event);
        }
        if let Some(detector) = &mut self.backfill {
            detector.record_event(event);
        }
    }

    fn is_scanning(&self) -> bool {
        !matches!(self.response, None | Some(StreamingResponse::Estimated))
    }

    /// Call at the end of any edited response.
    pub fn finish_response(&mut self, stats: BatchStats, now: Instant) {
        let (complete_batch_bytes, truncated_bytes) = (stats.complete_bytes as u64, stats.truncated_bytes as u64);
        self.in_flight_count -= u16::from(self.response.is_some());
        if self.is_scanning()
            && let Some(detector) = &mut self.backfill
        {
            detector.finish_response(now);
        }
        match &self.response.take() {
            &Some(StreamingResponse::Reserved { length, max_bytes }) => {
                self.reserved_count -= 1;
                let (batch_count, max_batch_bytes) = (stats.batch_count as u64, stats.max_batch_size as u64);
                let stats =
                    FetchResponseStats { length, batch_count, complete_batch_bytes, max_batch_bytes, truncated_bytes };
                self.sizer.record_response(max_bytes, stats);
            }
            Some(StreamingResponse::Estimated) => self.reserved_count -= 1,
            Some(StreamingResponse::Unreserved(account)) if let Some(budget) = &account.budget => {
                budget.charge_bytes(complete_batch_bytes + truncated_bytes, now);
            }
            _ => {}
        }
    }
}

/// Clients accept a response without topics only if it has a throttle time.
const MIN_THROTTLE_TIME: Duration = Duration::from_millis(1);
/// The `max_wait_ms` of a request whose reservation delays other consumers, so that an idle log releases it quickly.
const CONTENDED_MAX_WAIT: Duration = Duration::from_millis(10);
/// The broker's default `message.max.bytes`. Any fetch may return one such batch, so a second fetch is admitted while one
/// is in flight only if the balance covers it.
const MAX_BATCH_BYTES: u64 = 1 << 20;
