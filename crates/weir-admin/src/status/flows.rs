//! The traffic of clients and topics.

use std::cmp::Ordering;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{ActiveFlow, CounterKind, OVERFLOW_NAME, Subject};
use weir_quota::{Direction, Limit, Mode};

use super::merge::{compute_weighted_mean, merge_by_key};

const MAX_TOPICS_PER_FLOW: usize = 100;
/// Every client sends a few requests that are neither Produce nor Fetch. Below this rate they have no entry.
const MIN_OTHER_REQUEST_RATE: f32 = 10.0;

/// The traffic of one client or topic in one direction.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Flow)]
pub struct FlowStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    pub user: String,
    pub client_id: String,
    pub tenant: String,
    pub direction: String,
    pub byte_rate: f32,
    pub request_rate: f32,
    pub refusal_rate: f32,
    /// The fraction of time, from 0 to 1, for which the limit in `throttled_by` throttled the flow. In a fleet, both
    /// are those of the proxy with the highest fraction.
    pub throttled: f32,
    pub throttled_by: Option<String>,
    /// The fraction of time for which the shadow limit in `shadow_throttled_by` would have throttled the flow.
    pub shadow_throttled: f32,
    pub shadow_throttled_by: Option<String>,
    pub broker_seconds: Option<f32>,
    /// What `throttled_by` describes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<ThrottleCause>,
    /// The topics that the client has used recently.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topics: Vec<String>,
    /// Present and true if `topics` is incomplete.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_more_topics: bool,
    /// The number of proxies that carry the flow.
    #[serde(default)]
    pub proxy_count: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ThrottleCause {
    pub kind: LimitKind,
    /// A quota key.
    pub key: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitKind {
    /// A rule for a user, a client.id or an address.
    ClientRule,
    TopicRule,
    TenantShare,
    /// Overload control, which is not a quota.
    Overload,
    /// The disk guard, or a limit of a later version.
    #[serde(other)]
    Other,
}

impl ThrottleCause {
    fn from_limit(limit: &dyn Limit) -> Self {
        let kind = match limit.entity() {
            Some(entity) if entity.is_topic() => LimitKind::TopicRule,
            Some(_) => LimitKind::ClientRule,
            None if limit.tenant().is_some() => LimitKind::TenantShare,
            None if limit.is_quota() => LimitKind::Other,
            None => LimitKind::Overload,
        };
        Self { kind, key: limit.name().key.name().into() }
    }
}

impl FlowStatus {
    /// Returns `None` for a flow that is too small to list.
    pub(super) fn from_flow(flow: ActiveFlow) -> Option<Self> {
        let (topic, names) = match flow.decode_subject() {
            Subject::Topic(topic) => (Some(topic.into()), [""; 3]),
            Subject::Client { user, client_id, tenant } => (None, [user, client_id, tenant]),
        };
        let [user, client_id, tenant] = names.map(String::from);
        let [limit, shadow_limit] = Mode::ALL.map(|mode| flow.get_throttling_limit(mode));
        let (topics, has_more_topics) = flow.list_topics();
        let status = Self {
            topic,
            user,
            client_id,
            tenant,
            direction: flow.direction.name().into(),
            byte_rate: flow.rates.get_rate(CounterKind::Bytes),
            request_rate: flow.rates.get_rate(CounterKind::Requests),
            refusal_rate: flow.rates.get_rate(CounterKind::Refusals),
            throttled: flow.rates.get_throttled_fraction(Mode::Enforce),
            throttled_by: limit.as_ref().map(ToString::to_string),
            shadow_throttled: flow.rates.get_throttled_fraction(Mode::Shadow),
            shadow_throttled_by: shadow_limit.as_ref().map(ToString::to_string),
            broker_seconds: flow.rates.get_broker_latency(),
            cause: limit.as_deref().map(ThrottleCause::from_limit),
            topics,
            has_more_topics,
            proxy_count: 1,
        };
        let is_listed = flow.direction != Direction::Other
            || limit.or(shadow_limit).is_some()
            || status.refusal_rate > 0.0
            || status.request_rate >= MIN_OTHER_REQUEST_RATE;
        is_listed.then_some(status)
    }

    pub(crate) fn is_throttled_by_quota(&self) -> bool {
        self.cause.as_ref().is_some_and(|cause| cause.kind != LimitKind::Overload)
    }

    /// Yields the enforced and the shadow limit that throttle the flow.
    pub(super) fn iter_causes(&self) -> impl Iterator<Item = &str> {
        [&self.throttled_by, &self.shadow_throttled_by].into_iter().filter_map(Option::as_deref)
    }

    pub(super) fn get_client_key(&self) -> (&str, &str) {
        (&self.user, &self.client_id)
    }

    /// Replaces all names except the tenant's with `<other>`.
    pub(super) fn remove_names(&mut self) {
        match &mut self.topic {
            Some(topic) => *topic = OVERFLOW_NAME.into(),
            None => [self.user, self.client_id] = [OVERFLOW_NAME; 2].map(String::from),
        }
    }

    fn add_flow(&mut self, other: &Self) {
        self.broker_seconds =
            compute_weighted_mean([&*self, other].map(|flow| (flow.broker_seconds, flow.request_rate)));
        self.byte_rate += other.byte_rate;
        self.request_rate += other.request_rate;
        self.refusal_rate += other.refusal_rate;
        if (other.is_throttled_by_quota(), other.throttled) > (self.is_throttled_by_quota(), self.throttled) {
            (self.throttled, self.cause) = (other.throttled, other.cause.clone());
            self.throttled_by.clone_from(&other.throttled_by);
        }
        if other.shadow_throttled > self.shadow_throttled {
            self.shadow_throttled = other.shadow_throttled;
            self.shadow_throttled_by.clone_from(&other.shadow_throttled_by);
        }
        self.topics.extend_from_slice(&other.topics);
        self.topics.sort();
        self.topics.dedup();
        self.has_more_topics |= other.has_more_topics || self.topics.len() > MAX_TOPICS_PER_FLOW;
        self.topics.truncate(MAX_TOPICS_PER_FLOW);
        self.proxy_count = self.proxy_count.saturating_add(other.proxy_count);
    }
}

/// Returns one entry per subject and direction: first those that are throttled, and then by descending byte rate.
pub(super) fn merge_flows<'a>(flows: impl Iterator<Item = &'a FlowStatus>) -> Vec<FlowStatus> {
    let get_key = |flow: &'a FlowStatus| (&flow.topic, flow.get_client_key(), &flow.tenant, &flow.direction);
    let mut flows = merge_by_key(flows, get_key, FlowStatus::add_flow);
    let get_rank = |flow: &FlowStatus| (flow.throttled_by.is_some(), flow.shadow_throttled_by.is_some());
    let compare_flows = |left: &FlowStatus, right: &FlowStatus| -> Ordering {
        get_rank(right).cmp(&get_rank(left)).then(right.byte_rate.total_cmp(&left.byte_rate))
    };
    flows.sort_by(compare_flows);
    flows
}

/// Returns the produce and the fetch rate.
pub(super) fn sum_byte_rates<'a>(flows: impl IntoIterator<Item = &'a FlowStatus, IntoIter: Clone>) -> [f32; 2] {
    let flows = flows.into_iter();
    [Direction::Produce, Direction::Fetch].map(|direction| {
        flows.clone().filter(|flow| flow.direction == direction.name()).fold(0.0, |sum, flow| sum + flow.byte_rate)
    })
}

/// A client counts once, in however many directions it has flows.
pub(super) fn count_clients<'a>(flows: impl IntoIterator<Item = &'a FlowStatus>) -> usize {
    flows.into_iter().map(FlowStatus::get_client_key).collect::<HashSet<_>>().len()
}
