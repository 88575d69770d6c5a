//! Applies `max_connections` rules, and tracks the budgets that are in use so that they can be sampled like buckets.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::bucket_id::{BucketId, BucketKeyHash, CLUSTER_SCOPE_ID};
use crate::connection_count::{ConnectionCounter, ConnectionPermit};
use crate::rule_set::RuleSet;
use crate::{BucketSample, Entity, Key, Mode, Name, QuotaSubject, Rule};

/// Further budgets are enforced but not sampled.
const MAX_BUDGETS: usize = 1 << 16;

#[derive(Debug, Default)]
pub(crate) struct ConnectionLimits {
    pub counter: ConnectionCounter,
    /// Maps a budget to the key that counts its connections, and to its rule.
    budgets: Mutex<HashMap<BucketId, (BucketKeyHash, Arc<Rule>)>>,
}

impl ConnectionLimits {
    /// Counts the connection under every grouping that a rule without patterns can have, so a rule that is added later
    /// includes it.
    pub fn acquire_permit(
        &self,
        subject: QuotaSubject,
        rule_set: &RuleSet,
        is_in_fleet: bool,
    ) -> Result<ConnectionPermit, Arc<Rule>> {
        let compute_key_hash =
            |entity: &Entity| BucketKeyHash::from_entity(entity, Key::MaxConnections, Mode::Enforce, subject);
        let limits = Mode::ALL.map(|mode| {
            let (rule, _) = rule_set.find_effective_rule(Key::MaxConnections, mode, subject)?;
            (!rule_set.is_exempt(subject)).then(|| (compute_key_hash(&rule.entity), rule))
        });
        let hash_grouping = |user, client_id| compute_key_hash(&Entity { user, client_id, ..Entity::default() });
        let key_hashes: &[_] = match subject {
            QuotaSubject::Client { .. } => &[
                hash_grouping(Name::Default, Name::Default),
                hash_grouping(Name::Default, Name::Absent),
                hash_grouping(Name::Absent, Name::Default),
            ],
            _ => &[hash_grouping(Name::Absent, Name::Absent)],
        };
        let result = self.counter.acquire_permit(key_hashes, limits, is_in_fleet);
        if limits.iter().any(Option::is_some) {
            self.add_subject(subject, rule_set);
        }
        result
    }

    /// Takes no lock unless a rule applies to `subject`.
    pub fn add_subject(&self, subject: QuotaSubject, rule_set: &RuleSet) {
        for mode in Mode::ALL {
            if let Some((rule, _)) = rule_set.find_effective_rule(Key::MaxConnections, mode, subject)
                && !rule_set.is_exempt(subject)
            {
                let [count_key, budget_key] = [Mode::Enforce, mode]
                    .map(|mode| BucketKeyHash::from_entity(&rule.entity, Key::MaxConnections, mode, subject));
                let mut budgets = self.budgets.lock();
                if budgets.len() < MAX_BUDGETS {
                    budgets.insert(budget_key.to_bucket_id(CLUSTER_SCOPE_ID), (count_key, Arc::clone(rule)));
                }
            }
        }
    }

    /// The rate of a sample is the number of connections on this proxy. A budget without any is sampled a last time.
    pub fn take_samples(&self) -> Vec<BucketSample> {
        let budgets = std::mem::take(&mut *self.budgets.lock());
        let mut samples = Vec::with_capacity(budgets.len());
        for (id, (count_key, rule)) in budgets {
            let (rate, value) = (self.counter.count_local_connections(count_key) as f64, rule.value);
            if rate > 0.0 {
                self.budgets.lock().entry(id).or_insert_with(|| (count_key, Arc::clone(&rule)));
            }
            samples.push(BucketSample { id, limit: rule, used: 0.0, rate, value, allowed: value, waiter_count: 0 });
        }
        samples
    }
}
