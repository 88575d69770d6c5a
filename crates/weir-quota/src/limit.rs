//! The limit that a bucket enforces, and samples of its usage.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{BucketId, Entity, Key, Mode, Rule};

/// A rule or a tenant's share. Its `Display` output is a noun phrase without an article.
pub trait Limit: Any + fmt::Display + fmt::Debug + Send + Sync {
    fn name(&self) -> LimitName;

    /// `Some` for a rule.
    fn entity(&self) -> Option<&Entity> {
        None
    }

    /// `Some` for a share of the capacity. The name is empty for the share of the clients in no tenant.
    fn tenant(&self) -> Option<&str> {
        None
    }

    /// False for the limit of an overloaded broker, which no bucket enforces.
    fn is_quota(&self) -> bool {
        true
    }
}

/// Identifies a limit independently of its value.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LimitName {
    pub subject: String,
    pub key: Key,
    pub mode: Mode,
}

/// The usage of one bucket, in the units of its rule.
#[derive(Debug, Clone)]
pub struct BucketSample {
    pub id: BucketId,
    pub limit: Arc<dyn Limit>,
    /// The usage since the previous sample.
    pub used: f64,
    /// The recent usage per second. For `max_connections`, the number of open connections.
    pub rate: f64,
    pub value: f64,
    /// The portion of `value` allocated to this bucket. Other tenants or proxies have the remainder.
    pub allowed: f64,
    pub waiter_count: usize,
}

impl BucketSample {
    /// Replaces the limit with a newer version, which the bucket itself adopts only at its next request.
    pub(crate) fn with_limit(self, (limit, value): (Arc<dyn Limit>, f64)) -> Self {
        if Arc::ptr_eq(&limit, &self.limit) {
            return self;
        }
        Self { limit, value, allowed: self.allowed / self.value * value, ..self }
    }
}

impl Limit for Rule {
    fn name(&self) -> LimitName {
        LimitName { subject: self.entity.to_string(), key: self.key, mode: self.mode }
    }

    fn entity(&self) -> Option<&Entity> {
        Some(&self.entity)
    }
}
