//! One client connection and its broker connection, as a state machine without I/O. The caller passes each direction's
//! unprocessed bytes and `now`, and carries out the returned [`Step`].
//!
//! [`Connection`] has `request` or `response` route each frame to a component, and applies that component's [`Decision`]. Each component owns its
//! state. A Produce request passes through `topics`, `produce`, `throttle` and `pipeline`; a Fetch request takes the same
//! path with `fetch` in place of `produce`.

mod account;
mod activity;
mod auth;
mod broker_wait;
mod buffer_lease;
mod client_probe;
mod client_quotas;
mod context;
mod control;
mod decision;
mod delay_probe;
mod fetch;
mod gate;
mod handshake;
mod internal;
mod latency_sampler;
mod lifecycle;
mod pipeline;
mod produce;
mod request;
mod response;
mod throttle;
mod topics;

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use account::Accounts;
use auth::Authenticator;
pub(crate) use auth::predict_principal;
use buffer_lease::{BufferLease, BufferedRequest};
use client_quotas::ClientQuotaHandler;
use context::ConnectionInfo;
pub(crate) use context::ConnectionParams;
use control::ControlHandler;
use decision::Decision;
pub(crate) use decision::{BrokerClose, Step};
use delay_probe::DelayProbe;
use fetch::FetchHandler;
use gate::ConnectionGate;
pub(crate) use gate::{AdmissionTimeout, ClientNames, ConnectionAdmission};
use handshake::Handshake;
pub(crate) use internal::BackgroundTask;
use internal::{InternalKind, TaskResult};
use lifecycle::Lifecycle;
use pipeline::Pipeline;
use produce::ProduceHandler;
use request::RequestRouter;
use response::ResponseRouter;
use throttle::Throttle;
pub(crate) use throttle::{Backlog, BufferGrowth};
use topics::TopicTracker;

use weir_wire::versions;

use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::runtime::holder_table::Holder;

pub(crate) struct Connection {
    info: Arc<ConnectionInfo>,
    lifecycle: Lifecycle,
    pipeline: Pipeline,
    buffer_lease: BufferLease,
    auth: Authenticator,
    gate: ConnectionGate,
    handshake: Handshake,
    accounts: Accounts,
    throttle: Throttle,
    topics: TopicTracker,
    produce: ProduceHandler,
    fetch: FetchHandler,
    control: ControlHandler,
    client_quotas: ClientQuotaHandler,
    delay_probe: DelayProbe,
    queued_task: Option<BackgroundTask>,
}

impl Connection {
    /// `waker` is woken when a held request reaches the head of its bucket's queue.
    pub fn new(cluster: Arc<ClusterContext>, params: ConnectionParams, waker: Waker, now: Instant) -> Self {
        let ConnectionParams { route, advertised_address, peer, proxy_login } = params;
        let info = Arc::new(ConnectionInfo { cluster, route, advertised_address, peer });
        let (auth, decisions) = Authenticator::new(Arc::clone(&info), proxy_login, now);
        let mut connection = Self {
            lifecycle: Lifecycle::Open,
            pipeline: Pipeline::new(Arc::clone(&info), now),
            buffer_lease: BufferLease::new(waker.clone()),
            auth,
            gate: ConnectionGate::new(waker.clone(), &info),
            handshake: Handshake::New,
            accounts: Accounts::new(info.peer.address),
            throttle: Throttle::new(waker),
            topics: TopicTracker::new(Arc::clone(&info.cluster)),
            produce: ProduceHandler::default(),
            fetch: FetchHandler::default(),
            control: ControlHandler::default(),
            client_quotas: ClientQuotaHandler::default(),
            delay_probe: DelayProbe::default(),
            queued_task: None,
            info,
        };
        connection.apply_decisions(decisions, now);
        connection
    }

    /// Call before the first step, if the listener has charged the client's `connection_creation_rate`.
    pub fn set_admitted(&mut self) {
        self.gate.set_admitted();
    }

    /// Processes bytes from the client. An error closes the connection immediately.
    pub fn handle_request_bytes(&mut self, input: &mut [u8], now: Instant) -> Result<Step, CloseReason> {
        self.throttle.clear_retry_time();
        self.topics.poll_grants(now);
        self.control.metadata.remove_expired(now);
        if let Some(reason) = self.auth.check_timeout(now) {
            self.abort_requests(reason);
        }
        if let Some(reason) = self.gate.poll_block(&self.lifecycle, &self.accounts, &self.info, now) {
            self.begin_close(reason);
            self.shut_down();
        }
        let step = loop {
            if let Some(step) = self.pipeline.advance_request(input.len()) {
                if self.lifecycle.is_aborted() {
                    self.produce.record_discarded_input(input);
                }
                break step;
            }
            let decision = if self.produce.is_reading_body() {
                self.borrow_request_router().route_produce_body(input, now)?
            } else if let Some(step) = self.pipeline.send_internal_request(now) {
                break step;
            } else {
                self.borrow_request_router().route_request(input, now)?
            };
            match self.apply_decision(decision, now) {
                // An empty input keeps being read, so that the caller sees the client close.
                Some(Step::Hold) if input.is_empty() => break Step::NeedMore,
                Some(step) => break step,
                None => {}
            }
        };
        if matches!(step, Step::NeedMore | Step::Hold) {
            self.produce.poll_retry_credits(now);
        }
        let rejection_bytes = self.produce.rejection_bytes() + self.control.memory_bytes();
        let request = BufferedRequest { input, is_at_frame_start: !self.produce.is_reading_body(), rejection_bytes };
        let get_holder = || self.accounts.compute_holder(&self.info);
        match self.buffer_lease.update_size(&step, request, &self.info.cluster, get_holder, now) {
            Ok(must_wait) => Ok(if must_wait { Step::Hold } else { step }),
            Err(reason) => {
                self.abort_requests(reason);
                self.handle_request_bytes(input, now)
            }
        }
    }

    /// Returns a step if the decision is to wait, or to replace a request.
    #[inline(always)]
    fn apply_decision(&mut self, decision: Decision, now: Instant) -> Option<Step> {
        match decision {
            Decision::Forward { length, in_flight, latency_sample } => {
                self.pipeline.forward_request_bytes(length, in_flight, latency_sample, now);
            }
            Decision::Replace { length, frame, in_flight, latency_sample } => {
                self.pipeline.forward_request_bytes(0, in_flight, latency_sample, now);
                return Some(self.pipeline.replace_request_bytes(length, frame.into()));
            }
            Decision::Respond { length, response } => self.pipeline.respond_locally(length, response),
            Decision::Discard { length } => self.pipeline.discard_request_bytes(length),
            Decision::SendInternal { length, request } => self.pipeline.queue_internal_request(length, request),
            Decision::Spawn(task) => self.queued_task = Some(task),
            Decision::SetPrincipal(principal) => self.accounts.set_principal(principal),
            Decision::Hold => return Some(Step::Hold),
            Decision::ProbeClient => {
                self.pipeline.client_probe.queue_probe();
                return Some(Step::Hold);
            }
            Decision::NeedMore => return Some(Step::NeedMore),
            Decision::Drain(reason) => self.begin_close(reason),
            Decision::Abort(reason) => self.abort_requests(reason),
        }
        None
    }

    fn apply_decisions(&mut self, decisions: impl IntoIterator<Item = Decision>, now: Instant) {
        for decision in decisions {
            self.apply_decision(decision, now);
        }
    }

    /// Processes bytes from the broker, and inserts the proxy's local responses in order. Only the last response
    /// of a [`Handshake`] is ever delayed.
    pub fn handle_response_bytes(&mut self, input: &mut [u8], now: Instant) -> Result<Step, CloseReason> {
        if let Some(probe) = self.pipeline.client_probe.take_probe() {
            return Ok(probe);
        }
        if self.handshake.is_pending()
            && self.lifecycle.is_open()
            && self.auth.has_final_principal()
            && self.pipeline.is_client_response_ready(input)
            && let Some(step) = self.handshake.hold_response(
                &mut self.accounts,
                &mut self.gate,
                self.auth.client_session(),
                &self.info,
                now,
            )?
        {
            return Ok(step);
        }
        let mut router = ResponseRouter {
            info: &self.info,
            lifecycle: &self.lifecycle,
            handshake: &self.handshake,
            accounts: &mut self.accounts,
            pipeline: &mut self.pipeline,
            auth: &mut self.auth,
            throttle: &mut self.throttle,
            topics: &mut self.topics,
            produce: &mut self.produce,
            fetch: &mut self.fetch,
            control: &mut self.control,
            client_quotas: &mut self.client_quotas,
            delay_probe: &mut self.delay_probe,
            decisions: Vec::new(),
        };
        let (step, decisions) = (router.advance_response(input, now), router.decisions);
        self.apply_decisions(decisions, now);
        step.and_then(|step| self.pipeline.client_probe.strip_probe_byte(step, input)).map_err(CloseReason::BadResponse)
    }

    /// Returns a task for the caller to run and pass to [`Self::handle_task_result`]. At most one runs at a time.
    pub fn take_background_task(&mut self) -> Option<BackgroundTask> {
        self.queued_task.take()
    }

    pub fn handle_task_result(&mut self, result: TaskResult, now: Instant) {
        let decisions = match result {
            TaskResult::TokenReplay(arn) => self.auth.handle_replay_result(arn),
            TaskResult::ClientQuotas(result) => Vec::from_iter(self.client_quotas.handle_store_result(result)),
        };
        self.apply_decisions(decisions, now);
    }

    /// When to call [`Self::handle_request_bytes`] again, even if no bytes have arrived.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.buffer_lease.next_deadline(),
            self.auth.next_deadline(now),
            self.gate.next_deadline(now),
            self.handshake.next_deadline(now),
            self.throttle.next_deadline(),
            self.topics.next_deadline(),
            self.control.metadata.next_deadline(),
            self.produce.next_deadline(now),
            self.next_backlog_sample_at(now),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// When to call [`Self::observe_backlog`] next.
    pub fn next_backlog_sample_at(&self, now: Instant) -> Option<Instant> {
        self.throttle.next_backlog_sample_at(self.lifecycle.is_client_closed(), now)
    }

    /// Returns how to grow the client socket's receive buffer, if it should grow.
    pub fn observe_backlog(&mut self, backlog: Backlog, now: Instant) -> Option<BufferGrowth> {
        self.throttle.observe_backlog(self.pipeline.request_offset(), backlog, now)
    }

    /// The most that the client may have sent beyond the socket's receive queue.
    pub fn get_hidden_backlog_bytes(&self) -> u64 {
        self.throttle.send_times().get_hidden_backlog_bytes()
    }

    /// The maximum number of bytes to read from the client now.
    pub fn read_limit(&self) -> usize {
        self.throttle
            .max_read_ahead()
            .min(self.buffer_lease.read_limit())
            .saturating_add(self.produce.remaining_body_bytes())
    }

    /// How many of the client's next bytes will be forwarded at `now` without being inspected.
    pub fn opaque_request_bytes(&self, now: Instant) -> usize {
        let produce_bytes = if self.throttle.is_holding() { 0 } else { self.produce.prepaid_body_bytes(now) };
        self.pipeline.opaque_request_bytes().max(produce_bytes.min(self.topics.opaque_produce_bytes()))
    }

    /// How many of the broker's next bytes will be forwarded without being inspected.
    pub fn opaque_response_bytes(&self) -> usize {
        self.pipeline.opaque_response_bytes()
    }

    /// Call when no step makes progress. `is_reading_responses` is false while the client or the proxy delays them.
    #[inline]
    pub fn publish_broker_wait(&mut self, is_reading_responses: bool, now: Instant) {
        self.pipeline.publish_broker_wait(is_reading_responses, self.produce.is_reading_body(), now);
    }

    /// Starts to drain the connection. See [`Lifecycle::Draining`].
    pub fn begin_close(&mut self, reason: CloseReason) {
        if reason == CloseReason::ClientClosed {
            self.accounts.release_permit();
        }
        self.lifecycle.begin_close(reason);
    }

    /// Starts to drain the connection, and stops holding acks=0 writes.
    pub fn shut_down(&mut self) {
        self.lifecycle.shut_down();
    }

    /// Stops sending to the broker. Responses to requests in flight are still delivered.
    pub fn abort_requests(&mut self, reason: CloseReason) {
        self.auth.abort_login(self.lifecycle.is_open());
        self.client_quotas.abort_request();
        self.control.commits.abort_batch();
        let has_truncated_request = self.produce.abort_request(&reason, self.throttle.is_holding());
        self.lifecycle.abort_requests(reason);
        self.pipeline.abort_requests(has_truncated_request);
        self.buffer_lease.release_memory();
        self.throttle.finish_request();
    }

    /// Call after each step once the client's stream has ended and all of it has been processed.
    pub fn advance_broker_close(&mut self, now: Instant) -> BrokerClose {
        if self.pipeline.is_inside_request() || self.produce.is_reading_body() {
            self.abort_requests(CloseReason::ClientClosed);
        }
        if self.control.commits.end_input() {
            return BrokerClose::ConfirmWrites;
        }
        if !self.pipeline.has_unconfirmed_writes() {
            let is_done = self.can_reset_broker() && !self.client_quotas.is_active();
            return if is_done { BrokerClose::Reset } else { BrokerClose::AwaitResponses };
        }
        if self.is_aborted() || !self.auth.allows_internal_request(now) {
            return BrokerClose::HalfClose;
        }
        if !self.pipeline.has_queued_request() {
            self.apply_decision(Decision::send_internal(InternalKind::KeepAlive, versions::encode_request()), now);
        }
        BrokerClose::ConfirmWrites
    }

    /// Whether the broker has read every complete request, and its responses have been received.
    pub fn can_reset_broker(&self) -> bool {
        let Self { pipeline, .. } = self;
        !pipeline.has_unconfirmed_writes() && !pipeline.has_requests_in_flight() && pipeline.is_at_response_boundary()
    }

    /// Call when the sockets are about to be closed for `reason`. Returns the reason to report.
    pub fn finish_close(&mut self, reason: CloseReason, now: Instant) -> CloseReason {
        self.accounts.record_close(&self.info);
        self.pipeline.record_close(&reason, now);
        self.produce.abort_request(&reason, self.throttle.is_holding());
        if self.produce.has_dropped_writes() { CloseReason::DroppedWrites(reason.into()) } else { reason }
    }

    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.lifecycle.close_reason()
    }

    pub fn is_identified(&self) -> bool {
        self.accounts.is_identified()
    }

    pub fn compute_holder(&self) -> Holder {
        self.accounts.compute_holder(&self.info)
    }

    pub fn has_requests_in_flight(&self) -> bool {
        self.pipeline.has_requests_in_flight() || self.throttle.is_holding()
    }

    /// Whether closing now could make the client repeat a write.
    pub fn has_writes_in_flight(&self) -> bool {
        self.pipeline.has_writes_in_flight()
    }

    pub fn is_aborted(&self) -> bool {
        self.lifecycle.is_aborted()
    }

    /// Whether the connection is closing and no further response is due to the client.
    pub fn has_sent_all_responses(&self) -> bool {
        !self.lifecycle.is_open()
            && self.pipeline.is_drained()
            && !self.auth.has_pending_response()
            && !self.client_quotas.is_active()
            && !self.produce.is_rejecting()
            && !self.control.commits.is_pending()
    }

    #[inline(always)]
    fn borrow_request_router(&mut self) -> RequestRouter<'_> {
        RequestRouter {
            info: &self.info,
            lifecycle: &self.lifecycle,
            pipeline: &mut self.pipeline,
            auth: &mut self.auth,
            gate: &mut self.gate,
            handshake: &mut self.handshake,
            accounts: &mut self.accounts,
            throttle: &mut self.throttle,
            topics: &mut self.topics,
            produce: &mut self.produce,
            fetch: &mut self.fetch,
            control: &mut self.control,
            client_quotas: &mut self.client_quotas,
            delay_probe: &mut self.delay_probe,
        }
    }
}
