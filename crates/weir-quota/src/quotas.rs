//! Resolves the active rules to budgets and connection permits.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::active_rules::ActiveRules;
use crate::bucket::{Bucket, Debt};
use crate::bucket_id::{BucketId, BucketKeyHash, CLUSTER_SCOPE_ID};
use crate::bucket_table::{BucketTable, Creator};
use crate::budget::BucketBinding;
use crate::connection_count::ConnectionPermit;
use crate::connection_limits::ConnectionLimits;
use crate::disk_limit::{DiskLimit, DiskLimits};
use crate::rule_set::{RuleSet, RuleUpdate};
use crate::share_registry::ShareRegistry;
use crate::tenants::TenantTable;
use crate::wait_queue::{ClientKey, FlowKey};
use crate::{
    BucketSample, Budget, Change, Direction, Key, Limit, Mode, Name, QuotaSubject, Rule, Scope, Tenancy, Tenants,
};

#[derive(Debug)]
pub struct Quotas {
    rules: ActiveRules,
    buckets: BucketTable,
    pub(crate) connection_limits: ConnectionLimits,
    pub(crate) shares: ShareRegistry,
}

impl Quotas {
    pub fn new(rules: impl IntoIterator<Item = Rule>, window: Duration) -> Self {
        Self::from_updates(rules.into_iter().map(|rule| Change::from(rule).into()), window)
    }

    pub fn from_updates(updates: impl IntoIterator<Item = RuleUpdate>, window: Duration) -> Self {
        let mut rule_set = RuleSet::default();
        rule_set.window = window;
        updates.into_iter().for_each(|update| rule_set.apply_update(update, None));
        Self {
            rules: ActiveRules::new(rule_set),
            buckets: BucketTable::new(),
            connection_limits: ConnectionLimits::default(),
            shares: ShareRegistry::new(None),
        }
    }

    pub fn with_tenants(self, tenants: Tenants) -> Self {
        let mut rule_set = RuleSet::clone(&self.rules.get_rule_set());
        rule_set.set_tenants(tenants, None);
        Self { rules: ActiveRules::new(rule_set), ..self }
    }

    /// Divides every limit among the fleet's proxies, through [`crate::ShareAllocator`].
    pub fn with_fleet(self, now: Instant) -> Self {
        Self { shares: ShareRegistry::new(Some(now)), ..self }
    }

    /// Calls [`Self::apply_updates`].
    pub fn apply_changes(&self, changes: impl IntoIterator<Item = Change>, now: Instant) {
        self.apply_updates(changes.into_iter().map(RuleUpdate::from), now);
    }

    /// Applies `updates` atomically, and preserves balances and debts. Wakes all waiters, so that they resolve their
    /// budgets again. Readers see the previous rules until the iterator ends, so it may be slow.
    pub fn apply_updates(&self, updates: impl IntoIterator<Item = RuleUpdate>, now: Instant) {
        self.update_rule_set(|rule_set| {
            updates.into_iter().for_each(|update| rule_set.apply_update(update, Some(now)))
        });
    }

    /// Like [`Self::apply_updates`], and also sets `window` and `tenants`.
    pub fn reload_config(
        &self,
        updates: impl IntoIterator<Item = RuleUpdate>,
        window: Duration,
        tenants: Tenants,
        now: Instant,
    ) {
        self.update_rule_set(|rule_set| {
            rule_set.window = window;
            rule_set.set_tenants(tenants, Some(now));
            updates.into_iter().for_each(|update| rule_set.apply_update(update, Some(now)));
        });
    }

    /// Replaces the disk guard's limits. Budgets remain valid if the limits are unchanged.
    pub fn set_disk_limits(&self, limits: Vec<DiskLimit>, now: Instant) {
        let limits = DiskLimits::new(limits, now);
        if !self.rules.get_rule_set().disk_limits.has_same_limits(&limits) {
            self.update_rule_set(|rule_set| rule_set.disk_limits = limits.into());
        }
    }

    /// Returns `None` if `subject` is exempt.
    pub fn find_disk_limit(&self, subject: QuotaSubject) -> Option<Arc<DiskLimit>> {
        let rule_set = self.rules.get_rule_set();
        rule_set.disk_limits.find_limit(subject).filter(|_| !rule_set.is_exempt(subject)).cloned()
    }

    fn update_rule_set(&self, update: impl FnOnce(&mut RuleSet)) {
        self.rules.update_rule_set(update);
        self.buckets.wake_all_waiters();
    }

    /// A budget is valid until this value changes. Read it before calling [`Self::resolve_budget`].
    pub fn generation(&self) -> u64 {
        self.rules.generation()
    }

    /// Calls [`Self::resolve_budget_for_keys`] with the keys that apply to all requests of `subject` in `direction`.
    pub fn resolve_budget(
        &self,
        mode: Mode,
        direction: Direction,
        subject: QuotaSubject,
        brokers: &[i32],
        now: Instant,
    ) -> Option<Budget> {
        let keys = match subject {
            QuotaSubject::Client { .. } => {
                [direction.get_byte_rate_key(), Some(Key::RequestPercentage), Some(Key::RequestRate)]
            }
            QuotaSubject::Topic(_) => [direction.get_byte_rate_key(), None, None],
            QuotaSubject::Address(_) => [Some(Key::ConnectionCreationRate), None, None],
        };
        self.resolve_budget_for_keys(keys.into_iter().flatten(), mode, direction, subject, brokers, now)
    }

    /// Returns the buckets of `subject` for `keys` on each of `brokers`, or `None` if no rule applies. `keys` must be
    /// rates. `keys` and `brokers` must be sorted, because buckets are locked in their order, and `brokers` must be
    /// non-empty. For an address subject, `brokers` holds the listener port.
    pub fn resolve_budget_for_keys(
        &self,
        keys: impl Iterator<Item = Key> + Clone,
        mode: Mode,
        direction: Direction,
        subject: QuotaSubject,
        brokers: &[i32],
        now: Instant,
    ) -> Option<Budget> {
        debug_assert!(keys.clone().is_sorted() && keys.clone().all(Key::is_rate));
        let rule_set = self.rules.get_rule_set();
        if rule_set.is_exempt(subject) {
            return None;
        }
        let get_bucket =
            |id, (limit, own_window): (u64, Option<Duration>), since: Option<Instant>, is_per_name: bool, share| {
                let window = own_window.unwrap_or(rule_set.window);
                // A rule's own window is available at once, as on a broker, so that setting it delays no burst that fits.
                let accrual_start = since.filter(|_| own_window.is_none()).max(self.shares.fleet_joined_at());
                let create_bucket = || Bucket::new(limit, window, accrual_start, now);
                let bucket = self.buckets.get_or_insert(
                    id,
                    is_per_name.then(|| Creator::from_subject(subject)),
                    create_bucket,
                    now,
                )?;
                bucket.lock().set_limit(limit, window, since.unwrap_or(now));
                self.shares.register_bucket(id, &bucket, share, now);
                Some(bucket)
            };
        let flow = LazyCell::new(|| match subject {
            QuotaSubject::Client { user, client_id } => FlowKey::new(ClientKey::new(user, client_id)),
            _ => FlowKey::new(ClientKey::default()),
        });
        let mut bindings = Vec::new();
        for (rule, since) in keys.clone().filter_map(|key| rule_set.find_effective_rule(key, mode, subject)) {
            let Rule { entity, key, value, scope, window, .. } = &**rule;
            let (limit, key_hash) =
                ((key.to_bucket_units(*value), *window), BucketKeyHash::from_entity(entity, *key, mode, subject));
            let is_per_name = entity.get_names().iter().any(|(_, name)| **name == Name::Default);
            let compute_overflow_key =
                || BucketKeyHash::from_parts(&[key.name(), mode.name(), &entity.to_string()].map(str::as_bytes));
            for &broker in if *scope == Scope::Cluster { &[CLUSTER_SCOPE_ID] } else { brokers } {
                let bucket = get_bucket(key_hash.to_bucket_id(broker), limit, since, is_per_name, None)
                    .or_else(|| get_bucket(compute_overflow_key().to_bucket_id(broker), limit, since, false, None))?;
                bindings.push(BucketBinding::new(bucket, *key, direction, *flow, rule.clone()));
            }
        }
        if let Some(limit) = rule_set.disk_limits.find_limit(subject).filter(|limit| limit.mode == mode)
            && let Some(key) = keys.clone().find(|key| *key == Key::ProducerByteRate)
        {
            let (rate, since) = (limit.rate.get(), rule_set.disk_limits.changed_at);
            let bucket = get_bucket(limit.compute_bucket_id(), (rate, None), since, false, None)?;
            bindings.push(BucketBinding::new(bucket, key, direction, *flow, limit.clone()));
        }
        if let Some(key) = { keys }.find(|key| key.counts_bytes())
            && rule_set.tenant_table.tenants.mode == mode
            && let Some(share) = rule_set.tenant_table.find_share(key, subject)
        {
            let bucket = get_bucket(
                share.id,
                (share.request.ceiling as u64, None),
                rule_set.tenants_changed_at,
                false,
                Some(share),
            )?;
            bindings.push(BucketBinding::new(bucket, key, direction, *flow, share.label.clone()));
        }
        (!bindings.is_empty()).then(|| Budget::new(bindings.into()))
    }

    /// Returns the `blocked = true` rule that applies to `subject`.
    pub fn find_blocking_rule(&self, mode: Mode, subject: QuotaSubject) -> Option<Arc<Rule>> {
        self.rules.get_rule_set().find_blocking_rule(mode, subject).cloned()
    }

    /// Returns a rule that blocks `client_id`, if it is certain to do so for every user.
    pub fn find_blocking_rule_for_all_users(&self, mode: Mode, client_id: &[u8]) -> Option<Arc<Rule>> {
        // Only the rules that match every user match the empty name.
        let (rule_set, subject) = (self.rules.get_rule_set(), QuotaSubject::Client { user: "", client_id });
        rule_set.find_blocking_rule(mode, subject).filter(|_| !rule_set.has_user_exceptions()).cloned()
    }

    /// Changes whenever a client may have become blocked. `None` while no enforced or shadow rule blocks anything.
    #[inline]
    pub fn block_generation(&self) -> Option<NonZeroU64> {
        self.rules.block_generation()
    }

    /// Whether any rule blocks something, or limits a client's rate of new connections.
    pub fn has_connection_rules(&self) -> bool {
        self.rules.get_rule_set().has_connection_rules()
    }

    /// Whether a topic rule could apply to the requests of `subject`.
    pub fn has_topic_limits(&self, direction: Direction, subject: QuotaSubject) -> bool {
        let rule_set = self.rules.get_rule_set();
        Mode::ALL.into_iter().any(|mode| rule_set.has_topic_rules(direction, mode)) && !rule_set.is_exempt(subject)
    }

    pub fn has_enforced_topic_rules(&self, direction: Direction) -> bool {
        self.rules.get_rule_set().has_topic_rules(direction, Mode::Enforce)
    }

    /// Counts a connection, or returns the `max_connections` rule that it would exceed.
    pub fn acquire_connection_permit(&self, subject: QuotaSubject) -> Result<ConnectionPermit, Arc<Rule>> {
        self.connection_limits.acquire_permit(subject, &self.rules.get_rule_set(), self.is_in_fleet())
    }

    /// Has [`Self::sample_buckets`] include a `max_connections` rule that is newer than the connections of `subject`.
    pub fn track_connection_limits(&self, subject: QuotaSubject) {
        self.connection_limits.add_subject(subject, &self.rules.get_rule_set());
    }

    /// Returns the rules for `key` that match `subject`, in order of precedence. Returns no shadow rules if an
    /// enforced rule has higher precedence than all of them.
    pub fn find_matching_rules(&self, key: Key, mode: Mode, subject: QuotaSubject) -> Vec<Rule> {
        let rule_set = self.rules.get_rule_set();
        let has_effective_rule = rule_set.find_effective_rule(key, mode, subject).is_some();
        rule_set
            .find_matching_rules(key, mode, subject)
            .filter(|_| has_effective_rule)
            .map(|rule| (**rule).clone())
            .collect()
    }

    pub fn get_tenants(&self) -> Tenants {
        self.get_tenant_table().tenants.clone()
    }

    pub fn find_tenancy(&self, subject: QuotaSubject) -> Tenancy {
        let rule_set = self.rules.get_rule_set();
        Tenancy { is_exempt: rule_set.is_exempt(subject), ..rule_set.tenant_table.find_tenancy(subject) }
    }

    pub fn find_tenant(&self, subject: QuotaSubject) -> Option<String> {
        self.rules.get_rule_set().tenant_table.find_tenant(subject).map(String::from)
    }

    /// Whether an enforced or shadow limit on `key` applies to `subject`, or a rule exempts `subject`.
    pub fn is_covered(&self, key: Key, subject: QuotaSubject) -> bool {
        let rule_set = self.rules.get_rule_set();
        let has_rule = Mode::ALL.into_iter().any(|mode| rule_set.find_effective_rule(key, mode, subject).is_some());
        has_rule
            || rule_set.is_flag_set(Key::Exempt, subject)
            || rule_set.tenant_table.find_share(key, subject).is_some()
    }

    pub fn is_suspended(&self) -> bool {
        self.rules.get_rule_set().is_suspended()
    }

    /// Resets the usage counters, so only one caller may use it, about once per second. `elapsed` is the time since
    /// the previous call.
    pub fn sample_buckets(&self, elapsed: Duration, now: Instant, mut visit: impl FnMut(BucketSample)) {
        // A rule can have many buckets, so it is looked up once. The key's reference keeps its address unique.
        let mut current_limits = HashMap::new();
        let mut visit_if_current = |sample: BucketSample| {
            let (_, current) = current_limits.entry(Arc::as_ptr(&sample.limit).addr()).or_insert_with(|| {
                (Arc::clone(&sample.limit), self.rules.get_rule_set().find_current_limit(&*sample.limit))
            });
            if let Some(current) = current {
                visit(sample.with_limit(current.clone()));
            }
        };
        self.buckets.for_each(|id, bucket| {
            let sample = bucket.lock().take_sample(id, Arc::strong_count(bucket) > 1, elapsed, now);
            sample.into_iter().for_each(&mut visit_if_current);
        });
        self.connection_limits.take_samples().into_iter().for_each(visit_if_current);
    }

    /// Returns the version of `limit` that is in effect, or `None` if it has been removed.
    pub fn find_current_limit(&self, limit: &Arc<dyn Limit>) -> Option<Arc<dyn Limit>> {
        match limit.is_quota() {
            true => Some(self.rules.get_rule_set().find_current_limit(&**limit)?.0),
            false => Some(Arc::clone(limit)),
        }
    }

    /// Returns sentences that describe the tenant and the shares of `subject`.
    pub fn describe_tenancy(&self, subject: QuotaSubject) -> Vec<String> {
        self.get_tenant_table().describe_tenancy(subject)
    }

    /// Returns the [`BucketId::to_budget_id`] and the description of each limit of `subject` in `mode`.
    pub fn list_budgets(&self, mode: Mode, subject: QuotaSubject) -> Vec<(BucketId, String)> {
        let rule_set = self.rules.get_rule_set();
        let mut limits = Vec::new();
        for key in Key::ALL {
            let rule = rule_set.find_effective_rule(key, mode, subject);
            limits.extend(
                rule.map(|(rule, _)| (BucketKeyHash::from_entity(&rule.entity, key, mode, subject), rule.to_string())),
            );
            limits.extend(
                rule_set
                    .tenant_table
                    .find_share(key, subject)
                    .filter(|_| rule_set.tenant_table.tenants.mode == mode)
                    .map(|share| (share.id.key_hash, share.label.to_string())),
            );
        }
        let disk_limit = rule_set.disk_limits.find_limit(subject).filter(|limit| limit.mode == mode);
        limits.extend(disk_limit.map(|limit| (limit.compute_bucket_id().key_hash, limit.to_string())));
        limits.into_iter().map(|(key_hash, name)| (key_hash.to_bucket_id(CLUSTER_SCOPE_ID), name)).collect()
    }

    /// Restores a debt that was saved before a restart, or published by a proxy that left the fleet.
    pub fn import_debt(&self, id: BucketId, debt: Debt, now: Instant) {
        // The bucket's rule is unknown until a client uses it, and a shorter window would discard part of its balance.
        let window = {
            let rule_set = self.rules.get_rule_set();
            rule_set.window.max(rule_set.max_rule_window)
        };
        self.buckets.import_debt(id, debt, window, now);
    }

    /// Returns whether any enforced limit names an ARN, and whether any names a user that is not an ARN.
    pub fn get_named_user_kinds(&self) -> [bool; 2] {
        self.rules.get_rule_set().user_rule_counts.as_array().map(|count| count > 0)
    }

    pub fn buckets(&self) -> &BucketTable {
        &self.buckets
    }

    pub fn is_in_fleet(&self) -> bool {
        self.shares.fleet_joined_at().is_some()
    }

    /// Whether any limit is divided among proxies or tenants by [`crate::ShareAllocator`].
    pub fn is_shared(&self) -> bool {
        self.is_in_fleet() || self.get_tenant_table().pools.iter().any(|pool| !pool.shares.is_empty())
    }

    pub(crate) fn get_tenant_table(&self) -> Arc<TenantTable> {
        Arc::clone(&self.rules.get_rule_set().tenant_table)
    }
}
