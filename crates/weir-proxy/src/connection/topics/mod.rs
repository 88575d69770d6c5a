//! Finds the topics of Produce requests and Fetch responses as they stream, for topic quotas and for the meter. Each
//! topic is charged for its own part of a frame.
//!
//! A Produce request first waits for the topics that it is known to contain. A large Produce reveals its later topics only as it
//! streams. If one of those is in debt, the end of the request is held, because a broker writes nothing until it has the
//! whole frame.

mod counters;
mod fetch_quotas;
mod isolation;
mod produce_quotas;
mod resolver;
mod table;

use std::sync::Arc;
use std::time::{Duration, Instant};

use counters::TopicCounters;
pub(super) use fetch_quotas::FetchGate;
use fetch_quotas::FetchTopicQuotas;
pub(super) use isolation::TopicIsolation;
use produce_quotas::ProduceTopicQuotas;
use resolver::TopicResolver;
use table::TopicTable;
use weir_quota::Direction;
use weir_wire::fetch::FetchPrefix;
use weir_wire::header::RequestMeta;
use weir_wire::produce::ProducePrefix;
use weir_wire::response::ResponseEvent;
use weir_wire::topics::ProduceTopicScanner;
use weir_wire::{WireError, frame};

use super::account::Account;
use super::decision::{Decision, Request};
use super::internal::LookupKind;
use super::throttle::{Admission, BodyDeadline, Throttle};
use crate::cluster::ClusterContext;

/// The boxed parts are allocated on first use, so an idle connection has none.
pub(super) struct TopicTracker {
    cluster: Arc<ClusterContext>,
    resolver: TopicResolver,
    counters: Option<Box<TopicCounters>>,
    produce_scan: Option<Box<ProduceScan>>,
    /// These two exist only while a topic rule could apply to the client.
    produce_quotas: Option<Box<ProduceTopicQuotas>>,
    fetch_quotas: Option<Box<FetchTopicQuotas>>,
    response_tracking: ResponseTracking,
}

struct ProduceScan {
    scanner: ProduceTopicScanner,
    /// Bytes that have been scanned and not yet forwarded.
    pending_bytes: usize,
}

/// What is done with the topics of the response that is streaming.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ResponseTracking {
    Ignore,
    Meter,
    MeterAndCharge,
}

pub(super) enum TopicGate {
    /// The account that must admit the request: the client's, combined with its most constrained topic.
    Ready(Arc<Account>),
    /// The request's topics are not known, so it cannot be admitted.
    Deferred(Decision),
}

impl TopicTracker {
    pub fn new(cluster: Arc<ClusterContext>) -> Self {
        Self {
            cluster,
            resolver: TopicResolver::default(),
            counters: None,
            produce_scan: None,
            produce_quotas: None,
            fetch_quotas: None,
            response_tracking: ResponseTracking::Ignore,
        }
    }

    pub fn gate_produce(
        &mut self,
        request: Request,
        prefix: ProducePrefix,
        account: Arc<Account>,
        frame: &mut [u8],
        now: Instant,
    ) -> Result<TopicGate, WireError> {
        if !account.has_topic_limits {
            self.produce_quotas = None;
            return Ok(TopicGate::Ready(account));
        }
        let quotas = self.produce_quotas.get_or_insert_with(|| ProduceTopicQuotas::new(&self.cluster, &account).into());
        if let Some(lookup) =
            self.resolver.start_lookup(LookupKind::Blocking, &quotas.table.select_remaining_ids(now))?
        {
            return Ok(TopicGate::Deferred(lookup));
        }
        quotas.start_request(request, prefix, &account, frame, now)?;
        resolve_gate(&mut quotas.table, &mut self.resolver, now)
    }

    /// Applies changed rules. Returns false if the topics of Fetch requests need no inspection.
    pub fn set_fetch_account(&mut self, account: &Arc<Account>, throttle: &Throttle, now: Instant) -> bool {
        if !account.has_topic_limits && self.fetch_quotas.is_none() {
            return false;
        }
        let quotas = self.fetch_quotas.get_or_insert_with(|| FetchTopicQuotas::new(&self.cluster, account).into());
        let needs_inspection = quotas.set_account(account, throttle, now);
        self.fetch_quotas.take_if(|_| !needs_inspection && !account.has_topic_limits);
        needs_inspection
    }

    /// Returns a lookup to send first, if the Fetch request in `frame` has topic ids that need names.
    pub fn resolve_fetch_topics(
        &mut self,
        request: Request,
        prefix: FetchPrefix,
        account: &Arc<Account>,
        frame: &[u8],
        now: Instant,
    ) -> Result<Option<Decision>, WireError> {
        let Some(quotas) = &mut self.fetch_quotas else { return Ok(None) };
        let mut ids = quotas.table.select_remaining_ids(now);
        if ids.is_empty() {
            quotas.mark_topics(
                request.meta,
                prefix,
                account,
                frame::get_complete_prefix(frame, request.length)?,
                now,
            )?;
            ids = quotas.table.select_lookup_ids(now);
        }
        self.resolver.start_lookup(LookupKind::Blocking, &ids)
    }

    /// Call after [`Self::resolve_fetch_topics`] has returned `None`.
    pub fn gate_fetch(
        &mut self,
        request: Request,
        prefix: FetchPrefix,
        account: Arc<Account>,
        frame: &[u8],
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<FetchGate, WireError> {
        match &mut self.fetch_quotas {
            Some(quotas) => quotas.gate_request(request.meta, prefix, account, frame, throttle, now),
            None => Ok(FetchGate::Ready(account)),
        }
    }

    /// Returns `None` unless the consumer has several topics, and some are limited.
    pub fn get_isolation(&mut self) -> Option<&mut TopicIsolation> {
        let quotas = self.fetch_quotas.as_mut().filter(|quotas| quotas.is_isolating())?;
        Some(&mut quotas.isolation).filter(|isolation| !isolation.is_empty())
    }

    /// Call whenever the connection wakes.
    pub fn poll_grants(&mut self, now: Instant) {
        self.fetch_quotas.iter_mut().for_each(|quotas| quotas.isolation.poll_grants(now));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.fetch_quotas.as_ref()?.isolation.next_deadline()
    }

    pub fn start_produce_scan(&mut self, request: Request, prefix: ProducePrefix, account: &Account) {
        let scan =
            ProduceScan { scanner: ProduceTopicScanner::new(request.meta, prefix, request.length), pending_bytes: 0 };
        match &mut self.produce_scan {
            Some(allocation) => **allocation = scan,
            None => self.produce_scan = Some(Box::new(scan)),
        }
        self.get_counters().start_frame(&account.usage, Direction::Produce, request.length);
    }

    /// Scans the next bytes of a Produce request, and returns how many may be forwarded. At the end of the request it
    /// charges the topics. Until [`Self::mark_produce_forwarded`], `input` must start at the same byte.
    pub fn scan_produce(
        &mut self,
        input: &mut [u8],
        deadline: BodyDeadline,
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<Admission<usize>, WireError> {
        let (Some(scan), Some(counters)) = (&mut self.produce_scan, &mut self.counters) else {
            return Ok(Admission::Admitted(input.len()));
        };
        let was_complete = scan.scanner.is_complete();
        scan.pending_bytes += scan.scanner.scan_chunk(&mut input[scan.pending_bytes..], |topic, remaining| {
            let previous_topic_bytes = counters.start_topic(Direction::Produce, topic, remaining);
            if let Some(quotas) = &mut self.produce_quotas {
                quotas.start_topic(topic, previous_topic_bytes, now);
            }
        })?;
        let is_complete = scan.scanner.is_complete();
        let last_topic_bytes = (is_complete && !was_complete).then(|| counters.finish_frame(Direction::Produce));
        if let Some(quotas) = &mut self.produce_quotas {
            quotas.table.check_size()?;
            if let Some(last_topic_bytes) = last_topic_bytes {
                quotas.finish_request(last_topic_bytes);
                self.resolver.schedule_blocking_lookup();
            }
            if is_complete {
                return Ok(quotas.charge_topics(deadline, throttle, now).map(|()| scan.pending_bytes));
            }
        }
        Ok(Admission::Admitted(scan.pending_bytes))
    }

    pub fn mark_produce_forwarded(&mut self) {
        if let Some(scan) = &mut self.produce_scan {
            scan.pending_bytes = 0;
        }
    }

    /// Applies changed rules to a Produce request whose body is held.
    pub fn set_produce_account(&mut self, account: &Arc<Account>) {
        if let Some(quotas) = &mut self.produce_quotas {
            quotas.table.set_account(account);
        }
    }

    /// `None` if no topic rule applied to the last Produce request.
    pub fn produce_quotas_mut(&mut self) -> Option<&mut ProduceTopicQuotas> {
        self.produce_quotas.as_deref_mut()
    }

    /// How many of a Produce request's next bytes need no scan and will not be held.
    pub fn opaque_produce_bytes(&self) -> usize {
        let may_hold = self.produce_quotas.as_ref().is_some_and(|quotas| quotas.has_ungated_topic());
        self.produce_scan.as_ref().filter(|_| !may_hold).map_or(0, |scan| scan.scanner.opaque_bytes())
    }

    pub fn start_fetch_response(&mut self, length: usize, account: &Account) {
        self.get_counters().start_frame(&account.usage, Direction::Fetch, length);
        self.response_tracking =
            if account.has_topic_limits { ResponseTracking::MeterAndCharge } else { ResponseTracking::Meter };
    }

    pub fn record_fetch_event(
        &mut self,
        event: ResponseEvent,
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<(), WireError> {
        if self.response_tracking == ResponseTracking::Ignore {
            return Ok(());
        }
        if let ResponseEvent::Topic(topic, remaining) = event {
            self.get_counters().start_topic(Direction::Fetch, topic, remaining);
        }
        match &mut self.fetch_quotas {
            Some(quotas) if self.response_tracking == ResponseTracking::MeterAndCharge => {
                quotas.record_event(event, throttle, now)
            }
            _ => Ok(()),
        }
    }

    /// Call at the end of any edited response.
    pub fn finish_fetch_response(&mut self) {
        if std::mem::replace(&mut self.response_tracking, ResponseTracking::Ignore) != ResponseTracking::Ignore {
            self.get_counters().finish_frame(Direction::Fetch);
            self.get_isolation().into_iter().for_each(TopicIsolation::finish_response);
        }
    }

    /// Records throttled time, to be divided among the topics of the next frame in `direction`.
    pub fn add_throttled_time(&mut self, direction: Direction, time: Duration) {
        if !time.is_zero() && direction != Direction::Other {
            self.get_counters().add_throttled_time(direction, time);
        }
    }

    /// Returns a lookup to send at a request boundary, if topic ids that have already been forwarded need names.
    pub fn poll_lookup(&mut self, allows_background: bool, now: Instant) -> Result<Option<Decision>, WireError> {
        if self.resolver.take_scheduled_lookup()
            && let Some(quotas) = &mut self.produce_quotas
            && let Some(lookup) =
                self.resolver.start_lookup(LookupKind::Blocking, &quotas.table.select_lookup_ids(now))?
        {
            return Ok(Some(lookup));
        }
        let Some(counters) = self.counters.as_ref().filter(|counters| counters.has_unresolved_ids()) else {
            return Ok(None);
        };
        if !allows_background || !self.resolver.can_start_background_lookup(now) {
            return Ok(None);
        }
        // Under enforced topic quotas, the blocking lookups resolve the ids of every Produce request.
        let is_produce_enforced = self.produce_quotas.as_ref().is_some_and(|quotas| quotas.table.is_enforcing());
        let ids = counters.select_lookup_ids(|direction| direction != Direction::Produce || !is_produce_enforced);
        self.resolver.start_lookup(LookupKind::Background, &ids)
    }

    pub fn is_blocked_on_lookup(&self) -> bool {
        self.resolver.is_blocking()
    }

    /// `frame` is an error if the response is incomplete or too large to decode.
    pub fn handle_lookup_response(
        &mut self,
        kind: LookupKind,
        meta: RequestMeta,
        frame: Result<&[u8], WireError>,
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<(), WireError> {
        let has_names = self.resolver.handle_response(kind, meta, frame, &self.cluster, now)?;
        self.get_counters().flush_unresolved(kind == LookupKind::Background && !has_names);
        if kind == LookupKind::Blocking {
            if let Some(quotas) = &mut self.produce_quotas {
                // These bytes were forwarded before their topic's name was known, so they can no longer be held.
                quotas.charge_topics(BodyDeadline::Immediate, throttle, now);
                quotas.table.finish_lookup(now);
            }
            if let Some(quotas) = &mut self.fetch_quotas {
                quotas.table.finish_lookup(now);
            }
        }
        Ok(())
    }

    fn get_counters(&mut self) -> &mut TopicCounters {
        self.counters.get_or_insert_with(|| Box::new(TopicCounters::new(Arc::clone(&self.cluster))))
    }
}

fn resolve_gate(table: &mut TopicTable, resolver: &mut TopicResolver, now: Instant) -> Result<TopicGate, WireError> {
    table.check_size()?;
    Ok(match resolver.start_lookup(LookupKind::Blocking, &table.select_lookup_ids(now))? {
        Some(lookup) => TopicGate::Deferred(lookup),
        None => TopicGate::Ready(table.select_gated_account(now)),
    })
}

/// The most limited topics or partitions that a connection tracks in one direction: four times the usual maximum of
/// partitions on a broker.
const MAX_TOPICS: usize = 16_384;
