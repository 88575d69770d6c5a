//! The layers of one (entity, key) pair, and the rules that they put in force.

use std::cmp::Ordering;
use std::sync::Arc;

use jiff::Timestamp;
use weir_quota::{Change, Mode, Rule, Scope};

use crate::layers::RuleKey;
use crate::{Attribution, ChangeRecord, Drift, FileRule, RuleSource, SourcedRule};

/// The rule in force in each mode.
pub(crate) type EffectiveRules = [Option<Arc<Rule>>; 2];

/// Compares by entity and key, so that a map needs no copy of them.
#[derive(Clone)]
pub(crate) struct KeyedRule(pub Arc<Rule>);

/// The fields of a [`ChangeRecord`] that its rule does not have.
#[derive(Clone)]
pub(crate) struct LiveValue {
    /// `None` inherits the scope.
    pub scope: Option<Scope>,
    pub expires_at: Option<Timestamp>,
    pub changed_at: Timestamp,
    pub author: Attribution,
    pub version: i64,
}

pub(crate) struct Layers<'a> {
    /// The permanent and the temporary value.
    pub live: [Option<(&'a KeyedRule, &'a LiveValue)>; 2],
    /// In descending precedence, assuming that all schedules are active.
    pub file: &'a [FileRule],
}

impl Layers<'_> {
    pub fn is_empty(&self) -> bool {
        self.file.is_empty() && self.live.iter().all(Option::is_none)
    }

    /// Returns enforced values before shadow values, each in descending precedence.
    pub fn list_rules(&self, time: Timestamp) -> impl Iterator<Item = SourcedRule> + use<> {
        let mut has_effective_rule = [false; 2];
        self.list_candidates(time).into_iter().map(move |(rule, source, is_active)| SourcedRule {
            is_in_force: is_active && !std::mem::replace(&mut has_effective_rule[rule.mode as usize], true),
            rule: Arc::unwrap_or_clone(rule),
            source,
        })
    }

    pub fn resolve_rules(&self, time: Timestamp) -> EffectiveRules {
        let candidates = self.list_candidates(time);
        Mode::ALL.map(|mode| {
            let effective = candidates.iter().find(|(rule, _, is_active)| *is_active && rule.mode == mode);
            effective.map(|(rule, ..)| Arc::clone(rule))
        })
    }

    /// Returns the drift of the permanent and of the temporary value. A live value does not hide a shadow rule.
    pub fn find_drifts(&self) -> [Option<Drift>; 2] {
        self.resolve_live_rules().map(|live| {
            let (live_rule, _) = live?;
            let file_rule = self.file.iter().find(|file| file.rule.mode == Mode::Enforce && file.rule != live_rule)?;
            Some(Drift { live_rule, file_rule: file_rule.clone() })
        })
    }

    /// Returns the permanent and the temporary value, with the scope and the window that each inherits.
    fn resolve_live_rules(&self) -> [Option<(Arc<Rule>, &LiveValue)>; 2] {
        let base = self.file.iter().find(|file_rule| file_rule.schedule.is_none()).or(self.file.first());
        let (mut scope, mut window) = base.map_or_default(|base| (base.rule.scope, base.rule.window));
        self.live.map(|live| {
            let (KeyedRule(own_rule), value) = live?;
            scope = value.scope.unwrap_or(scope).to_effective_scope(own_rule.key);
            window = own_rule.window.or(window);
            let rule = if (scope, window) == (own_rule.scope, own_rule.window) {
                Arc::clone(own_rule)
            } else {
                Rule { scope, window, ..Rule::clone(own_rule) }.into()
            };
            Some((rule, value))
        })
    }

    /// Returns each value in descending precedence, and whether it is active at `time`.
    fn list_candidates(&self, time: Timestamp) -> Vec<(Arc<Rule>, RuleSource, bool)> {
        let mut candidates = Vec::new();
        for (rule, value) in self.resolve_live_rules().into_iter().flatten().rev() {
            let LiveValue { author, changed_at, expires_at, .. } = value.clone();
            candidates.push((rule, RuleSource::Live { author, changed_at, expires_at }, true));
        }
        candidates.extend(self.file.iter().cloned().map(|FileRule { rule, schedule, origin }| {
            let is_active = schedule.as_ref().is_none_or(|schedule| schedule.is_active_at(time));
            (rule, RuleSource::File { schedule, origin }, is_active)
        }));
        candidates
    }
}

impl LiveValue {
    pub fn to_record(&self, rule: &Rule) -> ChangeRecord {
        let Self { scope, expires_at, changed_at, author, version } = self.clone();
        let change = Change { scope, ..rule.clone().into() };
        ChangeRecord { change, expires_at, changed_at, author, version, context: None }
    }
}

pub(crate) fn compare_keys(first: &Rule, second: &Rule) -> Ordering {
    (&first.entity, first.key).cmp(&(&second.entity, second.key))
}

/// Returns a key for lookups.
impl From<&RuleKey> for KeyedRule {
    fn from((entity, key): &RuleKey) -> Self {
        let (scope, mode) = Default::default();
        Self(Rule { entity: entity.clone(), key: *key, value: 0.0, scope, window: None, mode }.into())
    }
}

impl Ord for KeyedRule {
    fn cmp(&self, other: &Self) -> Ordering {
        compare_keys(&self.0, &other.0)
    }
}

impl PartialOrd for KeyedRule {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for KeyedRule {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for KeyedRule {}
