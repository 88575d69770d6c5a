//! Routes each of the broker's responses: to the component that sent an internal request, or to the client after it has
//! been charged and rewritten.

use std::time::{Duration, Instant};

use weir_wire::addresses::{self, RewrittenPrefix};
use weir_wire::header::RequestMeta;
use weir_wire::response::{BatchScan, LeaderHintPolicy, ResponseEditor, ResponseEvent};
use weir_wire::{ApiKey, WireError, frame, versions};

use super::account::Accounts;
use super::auth::Authenticator;
use super::client_quotas::ClientQuotaHandler;
use super::context::{ConnectionInfo, HandlerContext};
use super::control::ControlHandler;
use super::decision::{Decision, Step};
use super::delay_probe::DelayProbe;
use super::fetch::FetchHandler;
use super::handshake::Handshake;
use super::internal::{AuthRequestKind, InternalKind};
use super::lifecycle::Lifecycle;
use super::pipeline::{Charge, InFlight, Pipeline, ResponseAccounting};
use super::produce::ProduceHandler;
use super::throttle::Throttle;
use super::topics::TopicTracker;
use crate::close::CloseReason;

/// The components that a response may use. It changes the lifecycle and the principal only through `decisions`.
pub(super) struct ResponseRouter<'a> {
    pub info: &'a ConnectionInfo,
    pub lifecycle: &'a Lifecycle,
    pub handshake: &'a Handshake,
    pub accounts: &'a mut Accounts,
    pub pipeline: &'a mut Pipeline,
    pub auth: &'a mut Authenticator,
    pub throttle: &'a mut Throttle,
    pub topics: &'a mut TopicTracker,
    pub produce: &'a mut ProduceHandler,
    pub fetch: &'a mut FetchHandler,
    pub control: &'a mut ControlHandler,
    pub client_quotas: &'a mut ClientQuotaHandler,
    pub delay_probe: &'a mut DelayProbe,
    /// For the caller to apply after each step.
    pub decisions: Vec<Decision>,
}

impl ResponseRouter<'_> {
    /// Processes the start of `input`, which is from the broker.
    pub fn advance_response(&mut self, input: &mut [u8], now: Instant) -> Result<Step, WireError> {
        if self.pipeline.is_at_response_boundary()
            && let Some(step) = self.route_response(input, now)?
        {
            return Ok(step);
        }
        let Some(excluded) = self.fetch.excluded_partitions() else { return self.stream_response(input, now) };
        let Some(length) = frame::allow_incomplete(excluded.parse_prefix_length(input), input.len(), usize::MAX)?
        else {
            return Ok(Step::NeedMore);
        };
        let excluded = self.fetch.take_excluded_partitions().expect("checked above");
        self.stream_response(&mut input[..length], now)?;
        Ok(Step::Replace { consumed: length, bytes: excluded.extend_response(&input[..length])? })
    }

    fn stream_response(&mut self, input: &mut [u8], now: Instant) -> Result<Step, WireError> {
        let mut topics_result = Ok(());
        let on_event = |event: ResponseEvent| {
            if event == ResponseEvent::BrokerThrottled {
                return self.delay_probe.record_broker_throttling();
            }
            self.fetch.record_event(event);
            if let Err(error) = self.topics.record_fetch_event(event, self.throttle, now) {
                topics_result = Err(error);
            }
        };
        let (step, final_stats) = self.pipeline.advance_response(input, on_event)?;
        topics_result?;
        if let Some(stats) = final_stats {
            self.topics.finish_fetch_response();
            self.fetch.finish_response(stats, now);
        }
        Ok(step)
    }

    /// Handles the start of a response. Returns `None` if the pipeline is to stream it.
    fn route_response(&mut self, input: &[u8], now: Instant) -> Result<Option<Step>, WireError> {
        if let Some(response) = self.pipeline.pop_local_response() {
            self.produce.record_local_response(&response, now);
            return Ok(Some(Step::insert(response)));
        }
        let (meta, internal_kind) = match self.pipeline.peek_request() {
            Some(request) => request,
            None if input.is_empty() => return Ok(Some(Step::NeedMore)),
            None if self.auth.is_awaiting_raw_token() => {
                let (length, decision) = match self.auth.handle_raw_token(input, now) {
                    Err(WireError::Incomplete) => return Ok(Some(Step::NeedMore)),
                    result => result?,
                };
                self.decisions.push(decision);
                return Ok(Some(Step::discard(length)));
            }
            None => return Err(WireError::Malformed("received a response with no pending request")),
        };
        if internal_kind == Some(InternalKind::DelayProbe) {
            self.delay_probe.start_timer(now);
        }
        let length = match frame::parse_response_length(input, meta.correlation_id) {
            Err(WireError::Incomplete) => return Ok(Some(Step::NeedMore)),
            length => length?,
        };
        let replacement = match internal_kind {
            Some(kind) => self.route_internal_response(kind, meta, input, length, now).map(|()| None),
            None => self.rewrite_response(meta, input, length, now),
        };
        let Some(replacement) = frame::allow_incomplete(replacement, input.len(), length)? else {
            return Ok(Some(Step::NeedMore));
        };

        let Some(InFlight::Client(_, accounting)) = self.pipeline.pop_request(now) else {
            self.pipeline.discard_response_bytes(length);
            return Ok(None);
        };
        self.accounts.activity.record_response(meta, input, length);
        let Self { info, lifecycle, handshake, pipeline, auth, throttle, topics, fetch, .. } = self;
        let session = auth.client_session();
        let mut context = HandlerContext { info, lifecycle, handshake, pipeline, session, throttle, topics, now };
        let (mut throttle_time, mut batch_scan) = (None, BatchScan::SizeOnly);
        if let Some(ResponseAccounting { account, was_held, charge, lease, .. }) = accounting {
            context.throttle.broker_queue.finish_request(lease, account.usage.direction(), length, now);
            match charge {
                Charge::Produce(_) => {
                    let time = context.issue_throttle_time(&account, was_held);
                    throttle_time = (!time.is_zero()).then_some(time);
                }
                Charge::Fetch(reserved) => {
                    batch_scan = fetch.handle_response(meta, length, &account, reserved, &mut context);
                    throttle_time = Some(context.issue_throttle_time(&account, was_held));
                }
                Charge::Control(Some(reservation)) => reservation.settle_bytes(length as u64, now),
                Charge::Control(None) => {
                    account.budget.iter().for_each(|budget| budget.record_uncharged(length as u64))
                }
            }
        }
        // Only an editor reports the broker's throttle time.
        let throttle_time = throttle_time.or(self.delay_probe.is_pending().then_some(Duration::ZERO));
        let hint_policy = self.get_hint_policy();
        let create_editor = |length| ResponseEditor::new(meta, length, throttle_time, batch_scan, hint_policy);
        if let Some(RewrittenPrefix { consumed, mut bytes }) = replacement {
            // Of the responses that have an editor, only Produce is replaced, and it is replaced whole.
            if let Some(mut editor) = create_editor(bytes.len()) {
                editor.edit_chunk(&mut bytes, |_| {})?;
            }
            self.pipeline.forward_response_bytes(length - consumed, None);
            return Ok(Some(Step::Replace { consumed, bytes }));
        }
        self.pipeline.forward_response_bytes(length, create_editor(length));
        Ok(None)
    }

    /// Returns the replacement for the start of a response to the client, or `None` if the response streams.
    fn rewrite_response(
        &mut self,
        meta: RequestMeta,
        input: &[u8],
        length: usize,
        now: Instant,
    ) -> Result<Option<RewrittenPrefix>, WireError> {
        let bytes = match meta.api() {
            Some(ApiKey::Produce) if let Some(errors) = self.pipeline.peek_partition_errors() => {
                errors.merge_into_response(meta, frame::get_complete_prefix(input, length)?)?
            }
            Some(ApiKey::InitProducerId) => {
                let frame = frame::get_complete_prefix(input, length)?;
                self.produce.ids.handle_init_response(meta, frame, &self.info.cluster, self.throttle, now);
                return Ok(None);
            }
            Some(ApiKey::ApiVersions) => versions::filter_response(
                meta,
                frame::get_complete_prefix(input, length)?,
                self.info.cluster.settings.unknown_apis,
                self.get_hint_policy(),
            )?,
            Some(ApiKey::SaslHandshake | ApiKey::SaslAuthenticate) => {
                let decision = self.auth.handle_response(meta, frame::get_complete_prefix(input, length)?, now)?;
                self.decisions.push(decision);
                Vec::new()
            }
            Some(api) if addresses::has_broker_addresses(api) => {
                let is_cached = api == ApiKey::Metadata && self.control.metadata.needs_response(meta, length);
                let cached_frame = is_cached.then(|| frame::get_complete_prefix(input, length)).transpose()?;
                let rewritten = self.rewrite_broker_addresses(meta, input, length, now)?;
                let rewritten = (!self.info.cluster.settings.routing.is_transparent()).then_some(rewritten);
                if let Some(frame) = cached_frame {
                    self.control.metadata.store_response(frame, rewritten.as_ref(), self.throttle.retry_policy(), now);
                }
                return Ok(rewritten);
            }
            _ => return Ok(None),
        };
        Ok(Some(RewrittenPrefix { consumed: length, bytes }))
    }

    fn get_hint_policy(&self) -> LeaderHintPolicy {
        let is_transparent = self.info.cluster.settings.routing.is_transparent();
        if is_transparent { LeaderHintPolicy::Keep } else { LeaderHintPolicy::Remove }
    }

    fn rewrite_broker_addresses(
        &mut self,
        meta: RequestMeta,
        input: &[u8],
        length: usize,
        now: Instant,
    ) -> Result<RewrittenPrefix, WireError> {
        self.auth.record_served_request();
        addresses::rewrite_response(meta, input, length, |nodes, listing| {
            // Another broker may now have the address that this connection was made to.
            if self.info.route.is_outdated_by(nodes) {
                self.decisions.push(Decision::Drain(CloseReason::BrokerMoved));
            }
            self.info.cluster.registry.rewrite_addresses(nodes, listing, &self.info.advertised_address, now);
        })
    }

    /// Passes the response to an internal request to the component that sent it.
    fn route_internal_response(
        &mut self,
        kind: InternalKind,
        meta: RequestMeta,
        input: &[u8],
        length: usize,
        now: Instant,
    ) -> Result<(), WireError> {
        let frame = frame::get_complete_prefix(input, length);
        let decisions = match kind {
            InternalKind::KeepAlive => return frame.map(drop),
            InternalKind::DelayProbe => return frame.map(|_| self.delay_probe.handle_response(now)),
            InternalKind::MemberHeartbeat => {
                return frame.map(|frame| self.control.joins.handle_heartbeat_response(meta, frame));
            }
            InternalKind::MergedCommit => Vec::from_iter(self.control.commits.handle_response(frame?, now)?),
            InternalKind::TopicLookup(kind) => {
                return self.topics.handle_lookup_response(kind, meta, frame, self.throttle, now);
            }
            InternalKind::Auth(kind) => {
                if kind == AuthRequestKind::BrokerList {
                    self.rewrite_broker_addresses(meta, frame.clone()?, length, now)?;
                }
                self.auth.handle_internal_response(kind, meta, frame?, now)?
            }
            InternalKind::ClientQuotas => Vec::from_iter(self.client_quotas.handle_response(
                meta,
                frame?,
                self.accounts.principal(),
                self.auth.get_login_kind(),
                self.info,
            )?),
        };
        self.decisions.extend(decisions);
        Ok(())
    }
}
