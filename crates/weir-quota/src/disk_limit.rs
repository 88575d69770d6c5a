//! The limits that the disk guard sets on topics. They apply in addition to rules, and are never stored.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use crate::bucket_id::{BucketId, BucketKeyHash, CLUSTER_SCOPE_ID};
use crate::{BytesPerSecond, Key, Limit, LimitName, Mode, QuotaSubject};

/// A limit on the bytes that are produced to a topic, summed over all brokers and proxies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DiskLimit {
    pub topic: String,
    pub rate: BytesPerSecond,
    /// The broker whose log directory determines `rate`.
    pub broker_id: i32,
    pub mode: Mode,
}

#[derive(Debug, Default)]
pub(crate) struct DiskLimits {
    by_topic: HashMap<Box<[u8]>, Arc<DiskLimit>>,
    pub changed_at: Option<Instant>,
}

impl DiskLimits {
    pub fn new(limits: Vec<DiskLimit>, now: Instant) -> Self {
        let by_topic = limits.into_iter().map(|limit| (limit.topic.as_bytes().into(), limit.into())).collect();
        Self { by_topic, changed_at: Some(now) }
    }

    pub fn has_same_limits(&self, other: &Self) -> bool {
        self.by_topic == other.by_topic
    }

    pub fn has_mode(&self, mode: Mode) -> bool {
        self.by_topic.values().any(|limit| limit.mode == mode)
    }

    pub fn find_limit(&self, subject: QuotaSubject) -> Option<&Arc<DiskLimit>> {
        let QuotaSubject::Topic(topic) = subject else { return None };
        self.by_topic.get(topic)
    }
}

impl DiskLimit {
    pub(crate) fn compute_bucket_id(&self) -> BucketId {
        BucketKeyHash::from_parts(&["disk", self.mode.name(), &self.topic].map(str::as_bytes))
            .to_bucket_id(CLUSTER_SCOPE_ID)
    }
}

impl Limit for DiskLimit {
    fn name(&self) -> LimitName {
        let subject = format!("disk guard for topic {:?}", self.topic);
        LimitName { subject, key: Key::ProducerByteRate, mode: self.mode }
    }
}

impl fmt::Display for DiskLimit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { topic, rate, broker_id, mode } = self;
        let shadow = if *mode == Mode::Shadow { "shadow " } else { "" };
        write!(formatter, "{shadow}disk guard limit of {rate} for topic {topic:?}, which is filling broker {broker_id}")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Change, Direction, Entity, Name, Quotas};

    const CLIENT: QuotaSubject = QuotaSubject::Client { user: "alice", client_id: b"app" };

    fn create_limit(rate: u64, mode: Mode) -> DiskLimit {
        DiskLimit { topic: "logs".into(), rate: BytesPerSecond::new(rate).unwrap(), broker_id: 1, mode }
    }

    #[test]
    fn bucket_id_matches_golden_value() {
        assert_eq!(
            create_limit(1, Mode::Enforce).compute_bucket_id().to_string(),
            "9bb5002f89e4879330345d4cec0ae297.80000000"
        );
    }

    #[test]
    #[expect(clippy::disallowed_methods, reason = "simulated time needs an origin")]
    fn disk_limit_applies_beside_rules_to_one_topic_direction_and_mode() {
        let (quotas, now) = (Quotas::new([], Duration::from_secs(1)), Instant::now());
        let resolve_budget = |mode, direction, topic: &str, broker_id| {
            quotas.resolve_budget(mode, direction, QuotaSubject::Topic(topic.as_bytes()), &[broker_id], now)
        };
        let get_budget = |broker_id| resolve_budget(Mode::Enforce, Direction::Produce, "logs", broker_id);
        quotas.set_disk_limits(vec![create_limit(1000, Mode::Shadow)], now);
        assert!(get_budget(1).is_none() && !quotas.has_enforced_topic_rules(Direction::Produce));
        assert!(resolve_budget(Mode::Shadow, Direction::Produce, "logs", 1).is_some());

        quotas.set_disk_limits(vec![create_limit(1000, Mode::Enforce)], now);
        assert!(resolve_budget(Mode::Enforce, Direction::Produce, "orders", 1).is_none());
        assert!(resolve_budget(Mode::Enforce, Direction::Fetch, "logs", 1).is_none());
        assert!(
            quotas.has_topic_limits(Direction::Produce, CLIENT) && !quotas.has_topic_limits(Direction::Fetch, CLIENT)
        );
        get_budget(1).unwrap().charge_bytes(2000, now);
        assert_eq!(get_budget(2).unwrap().compute_throttle_time(now), Duration::from_secs(2));

        let generation = quotas.generation();
        quotas.set_disk_limits(vec![create_limit(1000, Mode::Enforce)], now);
        assert_eq!(quotas.generation(), generation);

        let topic = Entity { topic: Name::Exact("logs".into()), ..Entity::default() };
        quotas.apply_changes([Change::new(topic.clone(), Key::ProducerByteRate, Some(1e9))], now);
        assert_eq!(get_budget(1).unwrap().get_binding_limit(now).name(), create_limit(1, Mode::Enforce).name());
        for (entity, flag) in [(topic, Key::Exempt), (Entity::default(), Key::Suspended)] {
            quotas.apply_changes([Change::new(entity.clone(), flag, Some(1.0))], now);
            assert!(get_budget(1).is_none() && quotas.find_disk_limit(QuotaSubject::Topic(b"logs")).is_none());
            quotas.apply_changes([Change::new(entity, flag, None)], now);
        }
        quotas.set_disk_limits(Vec::new(), now);
        assert_eq!(get_budget(1).unwrap().compute_throttle_time(now), Duration::ZERO);
    }
}
