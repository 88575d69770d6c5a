//! The active rules and tenants.

use std::any::Any;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use enum_map::{Enum, EnumMap};

use crate::disk_limit::DiskLimits;
use crate::precedence::EntityIndex;
use crate::tenants::TenantTable;
use crate::{Change, Direction, DiskLimit, Entity, Key, Limit, Mode, Name, QuotaSubject, Rule, Tenants, UserKind};

const ANY_CLIENT: QuotaSubject = QuotaSubject::Client { user: "", client_id: &[] };

/// The new state of one (entity, key, mode).
#[derive(Debug, Clone, PartialEq)]
pub enum RuleUpdate {
    /// The caller can keep a reference, so that a rule is in memory once.
    Set(Arc<Rule>),
    /// Only the rule's entity, key and mode are used.
    Remove(Arc<Rule>),
}

impl From<Change> for RuleUpdate {
    fn from(change: Change) -> Self {
        let build_update = if change.value.is_some() { Self::Set } else { Self::Remove };
        let change = Change { value: change.value.or(Some(0.0)), ..change };
        build_update(change.to_rule().expect("the change has a value").into())
    }
}

impl RuleUpdate {
    pub fn rule(&self) -> &Arc<Rule> {
        let (Self::Set(rule) | Self::Remove(rule)) = self;
        rule
    }
}

/// A clone shares the rules with the original.
#[derive(Debug, Default, Clone)]
pub(crate) struct RuleSet {
    rules: EnumMap<Mode, EnumMap<Key, EntityIndex<ActiveRule>>>,
    /// The window of tenants, and of rules that have none.
    pub window: Duration,
    /// The longest window that any rule has had.
    pub max_rule_window: Duration,
    pub tenant_table: Arc<TenantTable>,
    /// When a rule for each key was last removed. A removal can move clients to an older rule.
    removed_at: EnumMap<Key, Option<Instant>>,
    pub tenants_changed_at: Option<Instant>,
    pub disk_limits: Arc<DiskLimits>,
    /// The number of enforced rules and tenant members that name each kind of user.
    pub user_rule_counts: EnumMap<UserKind, usize>,
    class_counts: EnumMap<RuleClass, usize>,
    /// The number of changes to `blocked`, `exempt` and `suspended`.
    flag_change_count: u64,
}

/// The rules that decide whether a client may connect.
#[derive(Debug, Clone, Copy, Enum)]
enum RuleClass {
    Block,
    /// Can override a block for some users only.
    UserException,
    ClientConnectionRate,
}

impl RuleClass {
    fn from_rule(Rule { key, value, entity, .. }: &Rule) -> Option<Self> {
        match (key, *value != 0.0) {
            (Key::Blocked, true) => Some(Self::Block),
            (Key::Blocked, false) | (Key::Exempt, true) => (entity.user != Name::Absent).then_some(Self::UserException),
            (Key::ConnectionCreationRate, _) => (!entity.is_ip()).then_some(Self::ClientConnectionRate),
            _ => None,
        }
    }
}

#[derive(Debug, Clone)]
struct ActiveRule {
    rule: Arc<Rule>,
    /// Tokens accrue only from this time, so a rule change grants no new burst. `None` for rules loaded at startup.
    active_since: Option<Instant>,
}

impl RuleSet {
    pub fn apply_update(&mut self, update: RuleUpdate, since: Option<Instant>) {
        let Rule { ref entity, key, mode, .. } = **update.rule();
        let new_rule = matches!(update, RuleUpdate::Set(_)).then(|| update.rule());
        if let Some(rule) = new_rule {
            self.max_rule_window = self.max_rule_window.max(rule.window.unwrap_or_default());
            self.adjust_counts(rule, 1);
        }
        self.flag_change_count += u64::from(key.is_flag());
        let entry = new_rule.map(|rule| ActiveRule { rule: Arc::clone(rule), active_since: since });
        if let Some(old) = self.rules[mode][key].replace_entry(entity, entry) {
            self.adjust_counts(&old.rule, -1);
            if new_rule.is_none() {
                self.removed_at[key] = since;
            }
        }
    }

    fn adjust_counts(&mut self, rule: &Rule, delta: isize) {
        let user_count = rule.get_limited_user_kind().map(|kind| &mut self.user_rule_counts[kind]);
        let class_count = RuleClass::from_rule(rule).map(|class| &mut self.class_counts[class]);
        user_count.into_iter().chain(class_count).for_each(|count| *count = count.strict_add_signed(delta));
    }

    pub fn set_tenants(&mut self, tenants: Tenants, since: Option<Instant>) {
        let get_user_kinds = |tenants: &Tenants| -> Vec<_> {
            let members = tenants.list.iter().flat_map(|tenant| &tenant.members);
            members.filter(|_| tenants.mode == Mode::Enforce).filter_map(Entity::get_user_kind).collect()
        };
        if tenants != self.tenant_table.tenants {
            get_user_kinds(&self.tenant_table.tenants).into_iter().for_each(|kind| self.user_rule_counts[kind] -= 1);
            get_user_kinds(&tenants).into_iter().for_each(|kind| self.user_rule_counts[kind] += 1);
            (self.tenant_table, self.tenants_changed_at) = (TenantTable::new(tenants).into(), since);
        }
    }

    /// Returns the matching rules in order of precedence.
    pub fn find_matching_rules(&self, key: Key, mode: Mode, subject: QuotaSubject) -> impl Iterator<Item = &Arc<Rule>> {
        self.find_active_rules(key, mode, subject).into_iter().map(|active| &active.rule)
    }

    /// Returns the rule that applies and the time from which its tokens accrue. A shadow rule applies in addition to
    /// the enforced rule, unless the enforced rule has higher precedence.
    pub fn find_effective_rule(
        &self,
        key: Key,
        mode: Mode,
        subject: QuotaSubject,
    ) -> Option<(&Arc<Rule>, Option<Instant>)> {
        let ActiveRule { rule, active_since: since } = *self.find_active_rules(key, mode, subject).first()?;
        let has_precedence = |enforced: &Arc<Rule>| enforced.entity.get_precedence() < rule.entity.get_precedence();
        let is_overridden = mode == Mode::Shadow
            && self.find_matching_rules(key, Mode::Enforce, subject).next().is_some_and(has_precedence);
        (!is_overridden).then(|| (rule, (*since).max(self.removed_at[key])))
    }

    /// Returns the version of `limit` that is in effect and its value, or `None` if it has been removed. A rule with
    /// another scope has other buckets, so it is not a version of the same limit.
    pub fn find_current_limit(&self, limit: &dyn Limit) -> Option<(Arc<dyn Limit>, f64)> {
        if let Some(Rule { entity, key, mode, scope, .. }) = (limit as &dyn Any).downcast_ref() {
            let rule = &self.rules[*mode][*key].get_entry(entity)?.rule;
            return (rule.scope == *scope && rule.value != 0.0).then(|| (Arc::clone(rule) as _, rule.value));
        }
        if let Some(DiskLimit { topic, mode, .. }) = (limit as &dyn Any).downcast_ref() {
            let current = self.disk_limits.find_limit(QuotaSubject::Topic(topic.as_bytes()))?;
            return (current.mode == *mode).then(|| (Arc::clone(current) as _, current.rate.get() as f64));
        }
        let (name, mut shares) = (limit.name(), self.tenant_table.pools.iter().flat_map(|pool| &pool.shares));
        let share = shares.find(|share| share.label.tenant() == limit.tenant() && share.label.name() == name)?;
        Some((Arc::clone(&share.label) as _, share.request.ceiling))
    }

    /// An exemption lifts a block only if its entity has higher precedence. Suspension lifts every block.
    pub fn find_blocking_rule(&self, mode: Mode, subject: QuotaSubject) -> Option<&Arc<Rule>> {
        let (rule, _) = self.find_effective_rule(Key::Blocked, mode, subject)?;
        let is_lifted = self.find_matching_rules(Key::Exempt, Mode::Enforce, subject).next().is_some_and(|exemption| {
            exemption.value != 0.0 && exemption.entity.get_precedence() < rule.entity.get_precedence()
        });
        (rule.value != 0.0 && !is_lifted && !self.is_suspended()).then_some(rule)
    }

    /// `None` if no rule blocks anything.
    pub fn get_block_generation(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.flag_change_count).filter(|_| self.class_counts[RuleClass::Block] > 0)
    }

    pub fn has_user_exceptions(&self) -> bool {
        self.class_counts[RuleClass::UserException] > 0
    }

    pub fn has_connection_rules(&self) -> bool {
        self.class_counts[RuleClass::Block] + self.class_counts[RuleClass::ClientConnectionRate] > 0
    }

    pub fn is_exempt(&self, subject: QuotaSubject) -> bool {
        self.is_suspended() || self.is_flag_set(Key::Exempt, subject)
    }

    pub fn is_suspended(&self) -> bool {
        self.is_flag_set(Key::Suspended, ANY_CLIENT)
    }

    pub fn is_flag_set(&self, flag: Key, subject: QuotaSubject) -> bool {
        self.find_matching_rules(flag, Mode::Enforce, subject).next().is_some_and(|rule| rule.value != 0.0)
    }

    pub fn has_topic_rules(&self, direction: Direction, mode: Mode) -> bool {
        direction.get_byte_rate_key().is_some_and(|key| self.rules[mode][key].has_topic_entries())
            || (direction == Direction::Produce && self.disk_limits.has_mode(mode))
    }

    fn find_active_rules(&self, key: Key, mode: Mode, subject: QuotaSubject) -> Vec<&ActiveRule> {
        let subject = if key == Key::Suspended { ANY_CLIENT } else { subject };
        self.rules[mode][key].find_matches(subject, |active| &active.rule.entity)
    }
}
