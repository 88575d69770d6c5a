//! The position in the request and response streams, and the queue of responses that are due, in request order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_quota::{FetchPlan, Reservation};
use weir_wire::header::RequestMeta;
use weir_wire::produce::PartitionErrors;
use weir_wire::response::{BatchStats, ResponseEditor, ResponseEvent};
use weir_wire::{ApiKey, WireError};

use super::account::Account;
use super::broker_wait::BrokerWait;
use super::client_probe::ClientProbe;
use super::context::ConnectionInfo;
use super::decision::Step;
use super::internal::{InternalKind, InternalRequest};
use super::latency_sampler::LatencySampler;
use super::throttle::BrokerLease;
use crate::close::CloseReason;

pub(super) struct Pipeline {
    info: Arc<ConnectionInfo>,
    request: RequestState,
    /// The number of client bytes that have been forwarded or discarded.
    request_offset: u64,
    /// One slot is enough, because the client's requests wait for the response to any internal request that is queued.
    queued_request: Option<Box<InternalRequest>>,
    last_broker_request_at: Instant,
    /// Set by an acks=0 write, and cleared by an internal request, whose response will show that the broker has read it.
    has_unconfirmed_writes: bool,

    in_flight: VecDeque<InFlight>,
    /// The total size of the [`InFlight::Local`] entries, and of the errors that await a Produce response.
    local_response_bytes: usize,
    /// Allocated on first use, so an idle connection has none.
    latency_sampler: Option<Box<LatencySampler>>,
    broker_wait: BrokerWait,

    response: ResponseState,
    pub client_probe: ClientProbe,
}

enum RequestState {
    /// The client's next bytes need a decision.
    Undecided,
    Forwarding {
        remaining: usize,
    },
    Discarding {
        remaining: usize,
    },
    Aborted,
}

enum ResponseState {
    AtBoundary,
    Forwarding { remaining: usize },
    Discarding { remaining: usize },
    Editing(ResponseEditor),
}

pub(super) enum InFlight {
    /// The broker responds to the client.
    Client(RequestMeta, Option<ResponseAccounting>),
    /// The proxy responds to the client.
    Local(Vec<u8>),
    /// The broker responds to the proxy.
    Internal(RequestMeta, InternalKind),
}

/// What is needed to charge and meter a response.
pub(super) struct ResponseAccounting {
    pub account: Arc<Account>,
    pub was_held: bool,
    pub charge: Charge,
    pub lease: BrokerLease,
    is_timed: bool,
}

pub(super) enum Charge {
    /// The request was charged in full as it was forwarded. The errors are for partitions that were removed from it.
    Produce(Option<Box<PartitionErrors>>),
    /// `None` if no quota applies, or if the request was reduced to ask for no records.
    Fetch(Option<(Reservation, FetchPlan)>),
    /// `None` if the request was forwarded at its deadline, without a charge.
    Control(Option<Reservation>),
}

impl Pipeline {
    pub fn new(info: Arc<ConnectionInfo>, now: Instant) -> Self {
        Self {
            broker_wait: BrokerWait::new(info.cluster.meter.get_broker_meter(info.route.broker_id).create_tracker()),
            info,
            queued_request: None,
            request: RequestState::Undecided,
            request_offset: 0,
            last_broker_request_at: now,
            has_unconfirmed_writes: false,
            in_flight: VecDeque::new(),
            local_response_bytes: 0,
            latency_sampler: None,
            response: ResponseState::AtBoundary,
            client_probe: ClientProbe::default(),
        }
    }

    /// Applies the last decision to up to `available` bytes. Returns `None` if a new decision is needed.
    pub fn advance_request(&mut self, available: usize) -> Option<Step> {
        let step = match &mut self.request {
            RequestState::Undecided => return None,
            RequestState::Forwarding { remaining } => Step::forward(consume_bytes(remaining, available)),
            RequestState::Discarding { remaining } => Step::discard(consume_bytes(remaining, available)),
            RequestState::Aborted => Step::discard(available),
        };
        if let RequestState::Forwarding { remaining: 0 } | RequestState::Discarding { remaining: 0 } = self.request {
            self.request = RequestState::Undecided;
        }
        self.request_offset += step.consumed_bytes() as u64;
        Some(step)
    }

    /// See [`super::Decision::Forward`].
    pub fn forward_request_bytes(
        &mut self,
        length: usize,
        in_flight: Option<InFlight>,
        latency_sample: Option<Duration>,
        now: Instant,
    ) {
        if length > 0 {
            self.request = RequestState::Forwarding { remaining: length };
        }
        if let Some(entry) = in_flight {
            self.local_response_bytes += entry.partition_errors().map_or(0, PartitionErrors::memory_bytes);
            self.in_flight.push_back(entry);
        }
        if let Some(max_wait) = latency_sample {
            self.sample_latency(max_wait, now);
        }
        self.last_broker_request_at = now;
    }

    /// Returns the step that sends `frame` in place of the client's next `length` bytes.
    pub fn replace_request_bytes(&mut self, length: usize, frame: Vec<u8>) -> Step {
        self.request_offset += length as u64;
        Step::Replace { consumed: length, bytes: frame }
    }

    pub fn discard_request_bytes(&mut self, length: usize) {
        if length > 0 {
            self.request = RequestState::Discarding { remaining: length };
        }
    }

    /// Discards `length` bytes, and queues `response` for the client.
    pub fn respond_locally(&mut self, length: usize, response: Vec<u8>) {
        self.discard_request_bytes(length);
        self.local_response_bytes += response.len();
        self.in_flight.push_back(InFlight::Local(response));
    }

    /// Discards `length` bytes, and queues `request` for the broker.
    pub fn queue_internal_request(&mut self, length: usize, request: Box<InternalRequest>) {
        self.discard_request_bytes(length);
        self.queued_request = Some(request);
    }

    /// Call only at a request boundary.
    pub fn send_internal_request(&mut self, now: Instant) -> Option<Step> {
        let request = self.queued_request.take()?;
        self.has_unconfirmed_writes = false;
        self.forward_request_bytes(0, Some(InFlight::Internal(request.meta, request.kind)), None, now);
        Some(Step::insert(request.frame))
    }

    pub fn record_unacknowledged_write(&mut self) {
        self.has_unconfirmed_writes = true;
    }

    /// Call before a Fetch request with this `max_wait` is forwarded.
    pub fn record_fetch(&mut self, max_wait: Duration) {
        self.broker_wait.record_fetch(max_wait, !self.in_flight.is_empty());
    }

    /// Publishes when the next response is due. None is while its request is incomplete or responses are not being read.
    #[inline]
    pub fn publish_broker_wait(&mut self, is_reading_responses: bool, is_reading_produce: bool, now: Instant) {
        let is_complete = self.in_flight.len() > 1 || !(is_reading_produce || self.is_inside_request());
        let is_awaited = is_complete && is_reading_responses && self.is_at_response_boundary();
        self.broker_wait.publish_wait(self.peek_request().filter(|_| is_awaited).and_then(|(meta, _)| meta.api()), now);
    }

    /// Publishes the last response, and a failure of the proxy's own authentication.
    pub fn record_close(&mut self, reason: &CloseReason, now: Instant) {
        self.broker_wait.publish_wait(None, now);
        if matches!(reason, CloseReason::ProxyLoginFailed(_) | CloseReason::BrokerTls(_)) {
            self.info.cluster.meter.get_broker_meter(self.info.route.broker_id).set_failed_at(Some(now));
        }
    }

    /// Starts to time the newest request, unless another is being timed or was timed recently.
    fn sample_latency(&mut self, max_wait: Duration, now: Instant) {
        let sampler = self.latency_sampler.get_or_insert_with(|| {
            Box::new(LatencySampler::new(self.info.cluster.meter.get_broker_meter(self.info.route.broker_id), now))
        });
        if let Some(InFlight::Client(_, Some(accounting))) = self.in_flight.back_mut() {
            accounting.is_timed |= sampler.try_start_timer(accounting.account.usage.direction(), max_wait, now);
        }
    }

    /// Discards all further client bytes. A broker never responds to a truncated request, so that one is dequeued.
    pub fn abort_requests(&mut self, has_truncated_produce: bool) {
        let has_truncated_request = has_truncated_produce || matches!(self.request, RequestState::Forwarding { .. });
        self.request = RequestState::Aborted;
        if has_truncated_request {
            self.in_flight.pop_back();
        }
    }

    pub fn pop_local_response(&mut self) -> Option<Vec<u8>> {
        let InFlight::Local(response) = self.in_flight.front_mut()? else { return None };
        let response = std::mem::take(response);
        self.local_response_bytes -= response.len();
        self.pop_entry();
        Some(response)
    }

    /// The request that the broker's next response belongs to, and its kind if it is internal.
    pub fn peek_request(&self) -> Option<(RequestMeta, Option<InternalKind>)> {
        match *self.in_flight.front()? {
            InFlight::Client(meta, _) => Some((meta, None)),
            InFlight::Internal(meta, kind) => Some((meta, Some(kind))),
            InFlight::Local(_) => None,
        }
    }

    /// The errors to add to the broker's next response.
    pub fn peek_partition_errors(&self) -> Option<&PartitionErrors> {
        self.in_flight.front()?.partition_errors()
    }

    /// Dequeues the request that [`Self::peek_request`] returned, and records its latency if it was timed.
    pub fn pop_request(&mut self, now: Instant) -> Option<InFlight> {
        self.local_response_bytes -= self.peek_partition_errors().map_or(0, PartitionErrors::memory_bytes);
        let entry = self.pop_entry();
        self.broker_wait.record_response();
        if let Some(InFlight::Client(_, Some(ResponseAccounting { account, is_timed: true, .. }))) = &entry
            && let Some(latency) = self.latency_sampler.as_mut().and_then(|sampler| sampler.stop_timer(now))
        {
            account.usage.add_broker_time(latency);
        }
        entry
    }

    fn pop_entry(&mut self) -> Option<InFlight> {
        if self.in_flight.len() == 1 {
            self.in_flight.shrink_to(IDLE_QUEUE_CAPACITY);
        }
        self.in_flight.pop_front()
    }

    /// Streams the broker's next `length` bytes to the client, through `editor` if there is one.
    pub fn forward_response_bytes(&mut self, length: usize, editor: Option<ResponseEditor>) {
        match editor {
            Some(editor) => self.response = ResponseState::Editing(editor),
            None if length > 0 => self.response = ResponseState::Forwarding { remaining: length },
            None => {}
        }
    }

    pub fn discard_response_bytes(&mut self, length: usize) {
        self.response = ResponseState::Discarding { remaining: length };
    }

    /// Streams the current response. Also returns its batch statistics, if an editor has just reached its end.
    pub fn advance_response(
        &mut self,
        input: &mut [u8],
        on_event: impl FnMut(ResponseEvent),
    ) -> Result<(Step, Option<BatchStats>), WireError> {
        let (step, final_stats) = match &mut self.response {
            ResponseState::AtBoundary => (Step::NeedMore, None),
            ResponseState::Forwarding { remaining } => (Step::forward(consume_bytes(remaining, input.len())), None),
            ResponseState::Discarding { remaining } => (Step::discard(consume_bytes(remaining, input.len())), None),
            ResponseState::Editing(editor) => {
                (Step::forward(editor.edit_chunk(input, on_event)?), editor.final_stats())
            }
        };
        if final_stats.is_some()
            || matches!(
                self.response,
                ResponseState::Forwarding { remaining: 0 } | ResponseState::Discarding { remaining: 0 }
            )
        {
            self.response = ResponseState::AtBoundary;
        }
        Ok((step, final_stats))
    }

    pub fn can_probe_client(&self) -> bool {
        !self.client_probe.is_active() && self.in_flight.is_empty() && self.is_at_response_boundary()
    }

    pub fn request_offset(&self) -> u64 {
        self.request_offset
    }

    pub fn opaque_request_bytes(&self) -> usize {
        if let RequestState::Forwarding { remaining } = self.request { remaining } else { 0 }
    }

    pub fn opaque_response_bytes(&self) -> usize {
        match &self.response {
            _ if self.client_probe.is_active() => 0,
            ResponseState::AtBoundary | ResponseState::Discarding { .. } => 0,
            ResponseState::Forwarding { remaining } => *remaining,
            ResponseState::Editing(editor) => editor.opaque_bytes(),
        }
    }

    pub fn is_at_response_boundary(&self) -> bool {
        matches!(self.response, ResponseState::AtBoundary)
    }

    /// Whether a response to the client can start, given `input` from the broker.
    pub fn is_client_response_ready(&self, input: &[u8]) -> bool {
        self.is_at_response_boundary()
            && match self.in_flight.front() {
                Some(InFlight::Local(_)) => true,
                Some(InFlight::Client(..)) => !input.is_empty(),
                Some(InFlight::Internal(..)) | None => false,
            }
    }

    pub fn is_inside_request(&self) -> bool {
        matches!(self.request, RequestState::Forwarding { .. } | RequestState::Discarding { .. })
    }

    pub fn has_unconfirmed_writes(&self) -> bool {
        self.has_unconfirmed_writes
    }

    pub fn has_queued_request(&self) -> bool {
        self.queued_request.is_some()
    }

    pub fn has_writes_in_flight(&self) -> bool {
        self.in_flight
            .iter()
            .any(|entry| matches!(entry, InFlight::Client(meta, _) if meta.api() == Some(ApiKey::Produce)))
    }

    pub fn has_requests_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether the client's next request must stay unread until a response has been sent.
    pub fn is_full(&self) -> bool {
        self.in_flight.len() >= MAX_IN_FLIGHT_REQUESTS || self.local_response_bytes >= MAX_LOCAL_RESPONSE_BYTES
    }

    /// Whether no response is due. After an abort, responses to internal requests are not awaited.
    pub fn is_drained(&self) -> bool {
        let is_aborted = matches!(self.request, RequestState::Aborted);
        self.is_at_response_boundary()
            && self.in_flight.iter().all(|entry| is_aborted && matches!(entry, InFlight::Internal(..)))
    }

    pub fn needs_keep_alive(&self, now: Instant) -> bool {
        self.in_flight.is_empty() && now >= self.last_broker_request_at + KEEP_ALIVE_INTERVAL
    }
}

impl InFlight {
    fn partition_errors(&self) -> Option<&PartitionErrors> {
        let Self::Client(_, Some(ResponseAccounting { charge: Charge::Produce(errors), .. })) = self else {
            return None;
        };
        errors.as_deref()
    }
}

impl ResponseAccounting {
    pub fn new(account: Arc<Account>, was_held: bool, charge: Charge) -> Self {
        Self { account, was_held, charge, lease: None, is_timed: false }
    }
}

/// Subtracts up to `available` from `remaining`, and returns the amount.
fn consume_bytes(remaining: &mut usize, available: usize) -> usize {
    let count = available.min(*remaining);
    *remaining -= count;
    count
}

const MAX_IN_FLIGHT_REQUESTS: usize = 1024;
const MAX_LOCAL_RESPONSE_BYTES: usize = 64 << 10;
const IDLE_QUEUE_CAPACITY: usize = 8;
/// A broker, or a load balancer in front of it, closes a connection that is idle for too long.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);
