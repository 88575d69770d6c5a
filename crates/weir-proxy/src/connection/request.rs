//! Routes each of the client's requests to the component that decides on it. The methods are inlined into their one
//! caller, so that a `Decision` is not copied through each of them.

use std::time::Instant;

use weir_quota::{Direction, Key};
use weir_wire::fetch::{FetchKind, FetchPrefix};
use weir_wire::header::RequestHeader;
use weir_wire::produce::ProducePrefix;
use weir_wire::{ApiKey, WireError, frame, versions};

use super::account::Accounts;
use super::auth::Authenticator;
use super::client_quotas::ClientQuotaHandler;
use super::context::{ConnectionInfo, HandlerContext};
use super::control::{self, ControlHandler};
use super::decision::{Decision, Request};
use super::delay_probe::DelayProbe;
use super::fetch::FetchHandler;
use super::gate::{ConnectionGate, GateContext};
use super::handshake::Handshake;
use super::internal::InternalKind;
use super::lifecycle::Lifecycle;
use super::pipeline::{InFlight, Pipeline};
use super::produce::ProduceHandler;
use super::throttle::{RequestKind, Throttle};
use super::topics::TopicTracker;
use crate::close::CloseReason;

/// The components that a request may use. It changes the lifecycle only through its decision.
pub(super) struct RequestRouter<'a> {
    pub info: &'a ConnectionInfo,
    pub lifecycle: &'a Lifecycle,
    pub pipeline: &'a mut Pipeline,
    pub auth: &'a mut Authenticator,
    pub gate: &'a mut ConnectionGate,
    pub handshake: &'a mut Handshake,
    pub accounts: &'a mut Accounts,
    pub throttle: &'a mut Throttle,
    pub topics: &'a mut TopicTracker,
    pub produce: &'a mut ProduceHandler,
    pub fetch: &'a mut FetchHandler,
    pub control: &'a mut ControlHandler,
    pub client_quotas: &'a mut ClientQuotaHandler,
    pub delay_probe: &'a mut DelayProbe,
}

/// A request that is charged to the client's account.
enum ChargedRequest {
    Produce(ProducePrefix),
    Fetch(FetchPrefix),
    Control,
}

impl RequestRouter<'_> {
    /// Decides on the next bytes of the Produce request that is being read.
    #[inline(always)]
    pub fn route_produce_body(&mut self, input: &mut [u8], now: Instant) -> Result<Decision, WireError> {
        // The rules may have changed while the body was held.
        let account =
            self.throttle.is_holding().then(|| self.accounts.resolve_account(self.info, Direction::Produce, now));
        if account.is_some() {
            self.update_producer_id_limits(now);
        }
        let (produce, _, _, mut context) = self.borrow_handlers(now);
        produce.handle_body(input, account, &mut context)
    }

    /// Decides what to do at a request boundary.
    #[inline(always)]
    pub fn route_request(&mut self, input: &mut [u8], now: Instant) -> Result<Decision, WireError> {
        if let Some(probe) = self.delay_probe.poll_request(self.lifecycle.is_open(), self.auth, self.pipeline, now) {
            return Ok(probe);
        }
        if let Some(decision) = self.auth.check_input(input)? {
            self.throttle.leave_queue();
            return Ok(decision);
        }
        if self.control.commits.is_pending() {
            return self.route_merged_commits(input, now);
        }
        if self.client_quotas.is_active() || self.topics.is_blocked_on_lookup() {
            self.throttle.leave_queue();
            return Ok(Decision::Hold);
        }
        if let Some(lookup) = self.topics.poll_lookup(self.auth.allows_internal_request(now), now)? {
            return Ok(lookup);
        }
        let length = match frame::parse_request_length(input, self.info.cluster.settings.max_request_bytes) {
            Err(WireError::Incomplete) => return Ok(Decision::NeedMore),
            length => length?,
        };
        if self.pipeline.is_full() && !self.throttle.is_holding() {
            return Ok(Decision::Hold);
        }
        let available = length.min(input.len());
        let decision = self.route_frame(input, length, now);
        Ok(frame::allow_incomplete(decision, available, length)?.unwrap_or(Decision::NeedMore))
    }

    #[cold]
    fn route_merged_commits(&mut self, input: &[u8], now: Instant) -> Result<Decision, WireError> {
        if self.control.commits.is_in_flight() {
            return Ok(Decision::Hold);
        }
        if let Some(decision) = self.auth.check_request(Some(ApiKey::OffsetCommit), now) {
            self.throttle.leave_queue();
            return Ok(decision);
        }
        let guard = self.accounts.resolve_guard_account(self.info, Key::OffsetCommitRate, now);
        let account = guard.unwrap_or_else(|| self.accounts.resolve_account(self.info, Direction::Other, now));
        let (_, _, control, mut context) = self.borrow_handlers(now);
        control.commits.advance_batch(&account, input, &mut context)
    }

    /// Passes the request of `length` bytes at the start of `input` to its handler. Fails with
    /// [`WireError::Incomplete`] until `input` contains all that the handler must read.
    #[inline(always)]
    fn route_frame(&mut self, input: &mut [u8], length: usize, now: Instant) -> Result<Decision, WireError> {
        use ApiKey::*;
        let available = length.min(input.len());
        let frame = &mut input[..available];
        let header = RequestHeader::parse(frame)?;
        let (request, api) = (Request { meta: header.meta, length }, header.meta.api());
        let is_unsupported_version =
            match versions::check_request(request.meta, self.info.cluster.settings.unknown_apis) {
                Err(_) if api == Some(ApiVersions) => true,
                result => result.map(|()| false)?,
            };
        if let Some(decision) =
            self.auth.check_request(api, now).or_else(|| self.auth.check_access(self.accounts.principal()))
        {
            self.throttle.leave_queue();
            return Ok(decision);
        }
        if self.gate.is_active(self.info) {
            let Self { info, lifecycle, auth, accounts, throttle, .. } = self;
            let context = GateContext { info, lifecycle, auth, accounts, throttle };
            if let Some(decision) = self.gate.check_request((&header, frame, length), context, now)? {
                return Ok(decision);
            }
        }
        self.throttle.record_request(api, &header, frame);
        if api == Some(ApiVersions) {
            self.control.commits.record_library(&header, frame);
        }
        self.handshake.record_request(api, header.client_id, self.accounts.principal(), self.info, now);

        let decision = match api {
            Some(Produce) => match ProducePrefix::parse(&header, frame)? {
                prefix
                    if let Some(reason @ CloseReason::Blocked(_)) = self.lifecycle.close_reason()
                        && prefix.expects_response =>
                {
                    let account = self.accounts.resolve_account(self.info, Direction::Produce, now);
                    self.produce.start_rejection(request, prefix, account, reason.to_produce_message(), self.lifecycle)
                }
                // The client retries a discarded request. One that was held is rejected, so that it sees the cause.
                prefix if prefix.expects_response && !self.lifecycle.is_open() && !self.throttle.is_holding() => {
                    Decision::Discard { length }
                }
                prefix => {
                    let decision = self.route_charged_request(request, ChargedRequest::Produce(prefix), frame, now)?;
                    if !prefix.expects_response && decision.consumes_request() {
                        self.pipeline.record_unacknowledged_write();
                    }
                    decision
                }
            },
            _ if !(self.lifecycle.is_open()
                || (self.lifecycle.is_client_closed() && self.control.survives_close(api))) =>
            {
                Decision::Discard { length }
            }
            _ if is_unsupported_version => {
                Decision::Respond { length, response: versions::encode_unsupported_version_response(request.meta)? }
            }
            Some(Fetch | ShareFetch)
                if let prefix = FetchPrefix::parse(&header, frame)?
                    && prefix.kind != FetchKind::NoRecords =>
            {
                self.accounts.activity.record_fetch_limits(&prefix);
                self.pipeline.record_fetch(prefix.max_wait);
                self.route_charged_request(request, ChargedRequest::Fetch(prefix), frame, now)?
            }
            Some(SaslHandshake | SaslAuthenticate) => self.auth.handle_request(request, &header, frame, now)?,
            // These are never throttled, so that an operator can always correct a quota that is too low.
            Some(AlterClientQuotas | DescribeClientQuotas) => {
                self.client_quotas.handle_request(request, &header, frame, &self.info.cluster.settings)?
            }
            // The principal is not known yet, so there is no account to charge.
            _ if (api == Some(ApiVersions) && self.pipeline.request_offset() == 0) || self.auth.is_login_pending() => {
                Decision::forward(request, None)
            }
            _ if self.produce.hold_for_unacknowledged_backlog(self.throttle, now) => Decision::Hold,
            _ => match self.route_charged_request(request, ChargedRequest::Control, input, now)? {
                // The broker does not receive this request, so it is not counted.
                decision @ Decision::Respond { .. } => {
                    self.throttle.finish_request();
                    return Ok(decision);
                }
                decision => decision,
            },
        };

        if decision.consumes_request() {
            self.info.cluster.meter.health.count_request(request.meta.api_key);
            self.accounts.activity.record_request(api, &mut input[..available], length);
            self.throttle.finish_request();
        } else if matches!(decision, Decision::Hold)
            && self.pipeline.needs_keep_alive(now)
            && self.auth.allows_internal_request(now)
        {
            return Ok(Decision::send_internal(InternalKind::KeepAlive, versions::encode_request()));
        }
        Ok(decision)
    }

    /// For a control request, `frame` includes the bytes that follow it.
    #[inline(always)]
    fn route_charged_request(
        &mut self,
        request: Request,
        kind: ChargedRequest,
        frame: &mut [u8],
        now: Instant,
    ) -> Result<Decision, WireError> {
        if let Err(reason) = self.accounts.set_client_id(self.info, RequestHeader::parse(frame)?.client_id, now) {
            return Ok(Decision::Abort(reason));
        }
        let direction = match kind {
            ChargedRequest::Produce(_) => Direction::Produce,
            ChargedRequest::Fetch(_) => Direction::Fetch,
            ChargedRequest::Control => Direction::Other,
        };
        self.auth.record_charged_request(direction);
        let mut account = self.accounts.resolve_account(self.info, direction, now);
        if direction == Direction::Other {
            let guard = control::resolve_guard_account(request.meta.api(), frame, self.accounts, self.info, now)?;
            account = guard.unwrap_or(account);
        } else {
            self.control.record_data_request();
            let kind = match kind {
                ChargedRequest::Produce(ProducePrefix { expects_response, .. }) => {
                    RequestKind::Produce { length: request.length, expects_response }
                }
                _ => RequestKind::Fetch { is_backfill: self.fetch.is_backfill() },
            };
            self.throttle.broker_queue.select_request(&self.info.cluster, (self.accounts, &account), kind, now);
            self.fetch.set_broker_overloaded(self.throttle.broker_queue.is_broker_suspect());
        }
        let is_init_request = request.meta.api_key == ApiKey::InitProducerId as i16;
        if direction == Direction::Produce || is_init_request {
            self.update_producer_id_limits(now);
        }
        let (produce, fetch, control, mut context) = self.borrow_handlers(now);
        let mut decision = match kind {
            ChargedRequest::Produce(prefix) => produce.handle_request(request, prefix, account, frame, &mut context)?,
            ChargedRequest::Fetch(prefix) => fetch.handle_request(request, prefix, account, frame, &mut context)?,
            ChargedRequest::Control if is_init_request => {
                produce.ids.handle_init_request(request, account, frame, control, &mut context)?
            }
            ChargedRequest::Control => control.handle_request(request, account, frame, &mut context)?,
        };
        if decision.consumes_request()
            && !(direction == Direction::Other && matches!(decision, Decision::Respond { .. }))
        {
            self.accounts.count_request(direction);
        }
        if direction != Direction::Other
            && let Decision::Forward { in_flight, .. } | Decision::Replace { in_flight, .. } = &mut decision
        {
            self.count_broker_request(in_flight, now);
        }
        Ok(decision)
    }

    #[inline(always)]
    fn update_producer_id_limits(&mut self, now: Instant) {
        self.produce.ids.set_limits(self.accounts.resolve_guard_account(self.info, Key::ProducerIdRate, now));
    }

    #[inline(always)]
    fn count_broker_request(&mut self, in_flight: &mut Option<InFlight>, now: Instant) {
        let broker_queue = &mut self.throttle.broker_queue;
        let lease = broker_queue.start_lease(now);
        if let Some(InFlight::Client(_, Some(accounting))) = in_flight {
            accounting.lease = lease;
        }
        broker_queue.broker().inspect(|broker| self.delay_probe.count_request(broker, now));
    }

    fn borrow_handlers(
        &mut self,
        now: Instant,
    ) -> (&mut ProduceHandler, &mut FetchHandler, &mut ControlHandler, HandlerContext<'_>) {
        let context = HandlerContext {
            info: self.info,
            lifecycle: self.lifecycle,
            handshake: self.handshake,
            pipeline: self.pipeline,
            session: self.auth.client_session(),
            throttle: self.throttle,
            topics: self.topics,
            now,
        };
        (self.produce, self.fetch, self.control, context)
    }
}
