//! Topic quotas on Fetch and ShareFetch. While a connection has named only one topic, its whole request waits for that
//! topic's budget. After that, [`TopicIsolation`] limits each topic separately.

use std::sync::Arc;
use std::time::Instant;

use weir_quota::TrafficClass;
use weir_wire::fetch::{self, FetchPrefix, FetchRequestEvent, FetchSession, PartitionRequest};
use weir_wire::header::RequestMeta;
use weir_wire::response::ResponseEvent;
use weir_wire::topics::TopicRef;
use weir_wire::{ApiKey, WireError};

use super::isolation::TopicIsolation;
use super::table::{TopicBudgets, TopicTable};
use crate::cluster::ClusterContext;
use crate::connection::account::Account;
use crate::connection::throttle::Throttle;

pub(super) struct FetchTopicQuotas {
    pub table: TopicTable,
    pub isolation: TopicIsolation,
    subscription: Subscription,
    session: Session,
    /// The last request. The tracked state is valid only for its API and version.
    last_request: Option<RequestMeta>,
    response: ResponsePosition,
}

/// The topics that the connection has named.
#[derive(Default)]
enum Subscription {
    #[default]
    Empty,
    /// The topic's name or id.
    Single(Box<[u8]>),
    Multiple {
        /// Whether the request or its session has a partition without a limit. Those are not tracked, so after the
        /// client has forgotten one this is a guess.
        has_unlimited_partition: bool,
        has_named_unlimited_topic: bool,
    },
}

/// The session that the tracked state describes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Session {
    Unknown,
    Fetch {
        id: i32,
    },
    /// A share session that was opened under this generation of the rules.
    Share {
        generation: u64,
    },
}

/// The topic and partition that are streaming in a response.
#[derive(Default)]
struct ResponsePosition {
    topic: Vec<u8>,
    budgets: Option<TopicBudgets>,
    partition_index: i32,
}

pub(in crate::connection) enum FetchGate {
    /// The account that must admit the request. It includes the topic's budget if the connection has only one topic.
    Ready(Arc<Account>),
    /// Every partition of the request belongs to a topic that is waiting for its grant.
    Blocked {
        /// Whether the client may have other topics, which it cannot request until it has a response.
        has_other_topics: bool,
    },
    /// The request continues a session whose topics are not known.
    UnknownSession,
}

impl FetchTopicQuotas {
    pub fn new(cluster: &Arc<ClusterContext>, account: &Arc<Account>) -> Self {
        let (isolation, subscription, last_request, response) = Default::default();
        let table = TopicTable::new(cluster, account);
        Self { table, isolation, subscription, session: Session::Unknown, last_request, response }
    }

    /// Applies changed rules. Returns false if requests need no inspection, because only shadow rules can apply.
    pub fn set_account(&mut self, account: &Arc<Account>, throttle: &Throttle, now: Instant) -> bool {
        if !std::ptr::eq(self.table.account(), &**account) {
            self.table.set_account(account);
            self.isolation.update_budgets(|name| self.table.resolve_name(name, now), throttle);
        }
        // Topics whose rules were removed must first be restored in the broker's session.
        let needs_inspection = self.table.is_enforcing() || (self.is_isolating() && !self.isolation.is_empty());
        if !needs_inspection {
            self.reset_subscription();
        }
        needs_inspection
    }

    /// Marks the topics of the complete request in `frame` as needing names.
    pub fn mark_topics(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        account: &Arc<Account>,
        frame: &[u8],
        now: Instant,
    ) -> Result<(), WireError> {
        self.table.start_request(account, true);
        let mut last_topic = None;
        fetch::scan_partitions(meta, prefix, frame, |topic, event| {
            if matches!(event, FetchRequestEvent::Requested(..))
                && last_topic.replace(topic) != Some(topic)
                && let Some(index) = self.table.find_or_insert(topic, now)
            {
                self.table.entries[index].is_gated = true;
            }
        })?;
        self.table.check_size()
    }

    /// Records the request in `frame`, and decides whether it can be forwarded. Repeating this has no further effect.
    pub fn gate_request(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        account: Arc<Account>,
        frame: &[u8],
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<FetchGate, WireError> {
        if self
            .last_request
            .replace(meta)
            .is_some_and(|last| (last.api_key, last.version) != (meta.api_key, meta.version))
        {
            self.reset_subscription();
            self.last_request = Some(meta);
            if matches!(prefix.session, FetchSession::Existing(_)) {
                return Ok(FetchGate::UnknownSession);
            }
        }
        match prefix.session {
            FetchSession::New if prefix.is_share() => {
                self.session = Session::Share { generation: self.table.cluster().quotas.generation() }
            }
            FetchSession::Existing(id) if !prefix.is_share() && self.session != (Session::Fetch { id }) => {
                return Ok(FetchGate::UnknownSession);
            }
            FetchSession::Existing(_) => {}
            FetchSession::New | FetchSession::None => self.session = Session::Unknown,
        }
        let single_account = self.update_subscription(meta, prefix, frame, now)?;
        let is_isolating = self.is_isolating();
        // The partitions of a single topic are not tracked, because the client can list them in a new session. A new
        // share session would lose acknowledgements.
        if is_isolating || prefix.is_share() {
            self.record_partitions(meta, prefix, frame, throttle, now)?;
        }
        let Subscription::Multiple { has_unlimited_partition, has_named_unlimited_topic } = self.subscription else {
            return Ok(FetchGate::Ready(single_account.unwrap_or(account)));
        };
        if single_account.is_some() && matches!(self.session, Session::Fetch { .. }) {
            return Ok(FetchGate::UnknownSession);
        }
        let is_any_admitted = self.isolation.request_grants(now);
        self.isolation.record_waits(&self.table.cluster().meter, throttle, now);
        Ok(if is_any_admitted || has_unlimited_partition {
            FetchGate::Ready(account)
        } else {
            FetchGate::Blocked { has_other_topics: has_named_unlimited_topic || self.isolation.has_several_buckets() }
        })
    }

    /// Returns the gated account of the topic that was the only one before this request, or is the only one now.
    fn update_subscription(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        frame: &[u8],
        now: Instant,
    ) -> Result<Option<Arc<Account>>, WireError> {
        if self.is_isolating() {
            return Ok(None);
        }
        let mut has_other_topic = false;
        fetch::scan_partitions(meta, prefix, frame, |topic, _| match &self.subscription {
            Subscription::Single(single) => has_other_topic |= **single != *topic.as_bytes(),
            _ => self.subscription = Subscription::Single(topic.as_bytes().into()),
        })?;
        let Subscription::Single(topic) = &self.subscription else { return Ok(None) };
        let budgets = self.table.get_budgets(TopicRef::new(topic, fetch::has_topic_ids(meta)), now);
        let account = budgets.and_then(|budgets| budgets.gated_account.clone());
        if has_other_topic {
            let is_unlimited = account.is_none();
            self.subscription = Subscription::Multiple {
                has_unlimited_partition: is_unlimited && !prefix.is_share(),
                has_named_unlimited_topic: is_unlimited,
            };
        }
        Ok(account)
    }

    fn record_partitions(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        frame: &[u8],
        throttle: &Throttle,
        now: Instant,
    ) -> Result<(), WireError> {
        let (is_unedited, is_incremental) = (!self.is_isolating(), matches!(prefix.session, FetchSession::Existing(_)));
        let (mut last_topic, mut requests_unlimited, mut forgets_unlimited) = (None, false, false);
        self.isolation.start_request(prefix);
        fetch::scan_partitions(meta, prefix, frame, |topic, event| match event {
            FetchRequestEvent::Requested(partition, _) => {
                if last_topic.replace(topic) != Some(topic)
                    && let Some(budgets) = self.table.get_budgets(topic, now)
                {
                    self.isolation.insert_topic(topic.as_bytes(), budgets, throttle);
                }
                requests_unlimited |= !self.isolation.record_partition(topic.as_bytes(), partition, is_unedited);
            }
            // A broker ignores forgotten partitions outside an existing session.
            FetchRequestEvent::Forgotten(index) if is_incremental => {
                forgets_unlimited |= !self.isolation.forget_partition(topic.as_bytes(), index);
            }
            FetchRequestEvent::Forgotten(_) => {}
        })?;
        if let Subscription::Multiple { has_unlimited_partition, has_named_unlimited_topic } = &mut self.subscription {
            // A broker closes an empty fetch session, which corrects the guess. It answers an empty share session
            // immediately, so that client would poll in a busy loop.
            *has_unlimited_partition = (requests_unlimited || (is_incremental && *has_unlimited_partition))
                && !(forgets_unlimited && prefix.is_share());
            *has_named_unlimited_topic |= requests_unlimited;
        }
        self.isolation.count_partitions()
    }

    pub fn is_isolating(&self) -> bool {
        matches!(self.subscription, Subscription::Multiple { .. })
    }

    fn reset_subscription(&mut self) {
        (self.isolation, self.subscription, self.last_request) = Default::default();
        self.session = Session::Unknown;
    }

    /// Charges a partition's records as soon as their length is known. An error means that they must not be delivered.
    pub fn record_event(
        &mut self,
        event: ResponseEvent,
        throttle: &mut Throttle,
        now: Instant,
    ) -> Result<(), WireError> {
        let ResponsePosition { topic, budgets, partition_index } = &mut self.response;
        match (event, &*budgets) {
            (ResponseEvent::SessionId(id), _) if self.last_request.is_some() => {
                self.session = if id == 0 { Session::Unknown } else { Session::Fetch { id } }
            }
            (ResponseEvent::Topic(next_topic, _), _) => {
                next_topic.as_bytes().clone_into(topic);
                *budgets = self.table.get_budgets(next_topic, now).filter(|budgets| !budgets.is_empty()).cloned();
            }
            (ResponseEvent::Partition(index, offsets), Some(_)) => {
                *partition_index = index;
                self.isolation.record_offsets(topic, index, offsets);
            }
            (ResponseEvent::Batch(bytes), Some(_)) => self.isolation.record_batch(topic, *partition_index, bytes),
            (ResponseEvent::Records(bytes), Some(TopicBudgets { budget, shadow_budget, .. })) => {
                throttle.charge_shadow(shadow_budget.as_ref(), &self.table.account().usage, bytes as u64, now);
                let Some(budget) = budget else { return Ok(()) };
                let was_admitted = match &self.subscription {
                    Subscription::Single(single) => **single == **topic,
                    _ => self.isolation.record_records(topic, *partition_index, bytes),
                };
                let was_in_debt = !was_admitted && !budget.compute_throttle_time(now).is_zero();
                // Grants are admitted as normal requests, because the connection's lag may be in another topic.
                let is_single = matches!(self.subscription, Subscription::Single(_));
                let class = if is_single { throttle.fetch_class() } else { TrafficClass::Normal };
                budget.charge_class(class, bytes as u64, now);
                if !was_admitted {
                    return self.handle_unexpected_records(was_in_debt, throttle);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The session has a limited partition that is not tracked, usually because its rule is newer than the session.
    fn handle_unexpected_records(&mut self, was_in_debt: bool, throttle: &Throttle) -> Result<(), WireError> {
        let generation = self.table.cluster().quotas.generation();
        let ResponsePosition { topic, budgets, partition_index } = &self.response;
        match self.last_request.filter(|meta| meta.api() == Some(ApiKey::ShareFetch)).zip(budgets.as_ref()) {
            None => self.session = Session::Unknown,
            Some(_) if was_in_debt && self.session == (Session::Share { generation }) => {
                return Err(WireError::Malformed("another connection added a throttled topic to the share session"));
            }
            Some((meta, budgets)) => {
                self.isolation.insert_topic(topic, budgets, throttle);
                self.isolation.record_partition(
                    topic,
                    PartitionRequest::from_share_index(meta, *partition_index),
                    true,
                );
                self.subscription = match std::mem::take(&mut self.subscription) {
                    Subscription::Empty => Subscription::Single(topic[..].into()),
                    Subscription::Single(_) => {
                        Subscription::Multiple { has_unlimited_partition: false, has_named_unlimited_topic: true }
                    }
                    multiple => multiple,
                };
            }
        }
        Ok(())
    }
}
