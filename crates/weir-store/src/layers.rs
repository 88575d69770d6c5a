//! Resolves the effective value of each (entity, key) pair from its layers.
//!
//! In descending precedence: the temporary live value, the permanent live value, the lowest config file value with an
//! active schedule, and the config file value without a schedule.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use weir_quota::{Entity, Key, Mode, Name, Rule, RuleUpdate};

use crate::key_layers::{EffectiveRules, KeyedRule, Layers, LiveValue, compare_keys};
use crate::{Attribution, ChangeRecord, FileQuotas, FileRule, Origin, Schedule};

pub(crate) type RuleKey = (Entity, Key);

#[derive(Debug, Clone, PartialEq)]
pub enum RuleSource {
    File { schedule: Option<Arc<Schedule>>, origin: Origin },
    Live { author: Attribution, changed_at: Timestamp, expires_at: Option<Timestamp> },
}

#[derive(Debug, Clone, PartialEq)]
pub struct SourcedRule {
    pub rule: Rule,
    pub source: RuleSource,
    /// False if another layer overrides it, or its schedule is not active.
    pub is_in_force: bool,
}

impl SourcedRule {
    pub(crate) fn is_temporary(&self) -> bool {
        matches!(self.source, RuleSource::Live { expires_at: Some(_), .. })
    }
}

/// A live value, and a different value in a config file that it hides.
#[derive(Debug, Clone, PartialEq)]
pub struct Drift {
    pub live_rule: Arc<Rule>,
    pub file_rule: FileRule,
}

/// Each mutating method returns the updates for the keys that it may have changed. A rule that inherits nothing is in
/// memory once, because the update shares it.
#[derive(Default)]
pub(crate) struct LayeredRules {
    /// Sorted by entity and key, and then in descending precedence, assuming that all schedules are active.
    file: Vec<FileRule>,
    permanent: BTreeMap<KeyedRule, LiveValue>,
    temporary: BTreeMap<KeyedRule, LiveValue>,
    /// The keys whose permanent value is a [`Drift`], and those whose temporary value is one.
    drifted_keys: [BTreeSet<KeyedRule>; 2],
    key_count: usize,
    expiries: BTreeSet<(Timestamp, RuleKey)>,
    scheduled_keys: Vec<RuleKey>,
    /// The time at which schedules are evaluated.
    schedule_time: Timestamp,
    /// Consecutive records with the same author share its text.
    last_author: Option<Attribution>,
}

impl LayeredRules {
    pub fn new(schedule_time: Timestamp) -> Self {
        Self { schedule_time, ..Self::default() }
    }

    /// The number of (entity, key) pairs that have a value.
    pub fn len(&self) -> usize {
        self.key_count
    }

    pub fn count_live_values(&self) -> usize {
        self.permanent.len() + self.temporary.len()
    }

    pub fn get_temporary_record(&self, rule_key: &RuleKey) -> Option<ChangeRecord> {
        let (KeyedRule(rule), value) = self.temporary.get_key_value(&rule_key.into())?;
        Some(value.to_record(rule))
    }

    /// Returns the window that is stored with the temporary or the permanent live value.
    pub fn get_live_window(&self, rule_key: &RuleKey, is_temporary: bool) -> Option<Duration> {
        let layer = if is_temporary { &self.temporary } else { &self.permanent };
        layer.get_key_value(&rule_key.into())?.0.0.window
    }

    /// Returns `None` unless the key has a value in a config file and no live value.
    pub fn find_file_only_origin(&self, rule_key: &RuleKey) -> Option<&Origin> {
        let Layers { live, file } = self.get_layers(&rule_key.into());
        file.first().filter(|_| live.iter().all(Option::is_none)).map(|file_rule| &file_rule.origin)
    }

    /// Sorted by entity and key. It includes the values of tenants.
    pub fn file_rules(&self) -> &[FileRule] {
        &self.file
    }

    pub fn drifted_keys(&self, is_temporary: bool) -> &BTreeSet<KeyedRule> {
        &self.drifted_keys[usize::from(is_temporary)]
    }

    pub fn find_drift(&self, key: &KeyedRule, is_temporary: bool) -> Option<Drift> {
        self.get_layers(key).find_drifts()[usize::from(is_temporary)].take()
    }

    /// Returns enforced values before shadow values, each in descending precedence.
    pub fn list_layers(&self, rule_key: &RuleKey) -> Vec<SourcedRule> {
        self.get_layers(&rule_key.into()).list_rules(self.schedule_time).collect()
    }

    /// Returns a copy that has only `rule_keys`, with `records` applied.
    pub fn preview_records(&self, rule_keys: impl IntoIterator<Item = RuleKey>, records: &[ChangeRecord]) -> Self {
        let mut copy = Self::new(self.schedule_time);
        for rule_key in BTreeSet::from_iter(rule_keys.into_iter().chain(records.iter().map(ChangeRecord::to_rule_key)))
        {
            let layers = self.get_layers(&(&rule_key).into());
            copy.key_count += usize::from(!layers.is_empty());
            copy.file.extend_from_slice(layers.file);
            for (KeyedRule(rule), value) in layers.live.into_iter().flatten() {
                copy.insert_live_value(KeyedRule(Arc::clone(rule)), value.clone());
            }
        }
        records.iter().for_each(|record| copy.load_record(record.clone()));
        copy
    }

    /// Entities with a tenant sort first, because their other fields are absent.
    pub fn iter_tenant_keys(&self) -> impl Iterator<Item = RuleKey> {
        let is_unnamed = |entity: &Entity| entity.get_names().iter().all(|(_, name)| **name == Name::Absent);
        let rules = self.list_distinct_keys(is_unnamed, |entity| entity.tenant.is_some());
        rules.into_iter().map(|KeyedRule(rule)| (rule.entity.clone(), rule.key))
    }

    pub fn list_tenant_rules(&self) -> Vec<SourcedRule> {
        self.iter_tenant_keys().flat_map(|rule_key| self.list_layers(&rule_key)).collect()
    }

    /// Omits the values of tenants.
    pub fn list_rules(&self, filter: impl Fn(&Entity) -> bool) -> Vec<SourcedRule> {
        let keys = self.list_distinct_keys(|_| true, |entity| entity.tenant.is_none() && filter(entity));
        keys.iter().flat_map(|key| self.get_layers(key).list_rules(self.schedule_time)).collect()
    }

    /// Returns the rules that are in force. Omits the values of tenants.
    pub fn iter_effective_rules(&self) -> impl Iterator<Item = Arc<Rule>> {
        let keys = self.list_distinct_keys(|_| true, |entity| entity.tenant.is_none());
        keys.into_iter().flat_map(|key| self.resolve_key(&key)).flatten()
    }

    pub fn apply_record(&mut self, record: ChangeRecord) -> impl Iterator<Item = RuleUpdate> + use<> {
        let key = KeyedRule::from(&record.to_rule_key());
        let previous = self.resolve_key(&key);
        self.load_record(record);
        build_updates(previous, self.resolve_key(&key))
    }

    /// Like [`Self::apply_record`], without the updates.
    pub fn load_record(&mut self, record: ChangeRecord) {
        let ChangeRecord { change, expires_at, changed_at, author, version, .. } = record;
        let rule_key = (change.entity.clone(), change.key);
        let key = KeyedRule::from(&rule_key);
        self.key_count -= usize::from(!self.get_layers(&key).is_empty());
        let layer = if expires_at.is_some() { &mut self.temporary } else { &mut self.permanent };
        if let Some(expiry) = layer.remove(&key).and_then(|old| old.expires_at) {
            self.expiries.remove(&(expiry, rule_key));
        }
        if let Some(rule) = change.to_rule() {
            let author = self.last_author.take().filter(|last| *last == author).unwrap_or(author);
            self.last_author = Some(author.clone());
            let value = LiveValue { scope: change.scope, expires_at, changed_at, author, version };
            self.insert_live_value(KeyedRule(Rule { mode: Mode::Enforce, ..rule }.into()), value);
        }
        let layers = self.get_layers(&key);
        let (has_value, drifts) = (!layers.is_empty(), layers.find_drifts());
        self.key_count += usize::from(has_value);
        self.index_drifts(&key, drifts);
    }

    /// Returns the temporary values that expire at or before `now`.
    pub fn iter_expired(&self, now: Timestamp) -> impl Iterator<Item = ChangeRecord> {
        let expired = self.expiries.iter().take_while(move |(expiry, _)| *expiry <= now);
        expired.filter_map(|(_, rule_key)| self.get_temporary_record(rule_key))
    }

    pub fn replace_file_rules(&mut self, file: &FileQuotas) -> Vec<RuleUpdate> {
        let mut new_file: Vec<_> = file.rules.iter().cloned().chain(file.iter_tenant_rules()).collect();
        let get_precedence =
            |FileRule { rule, schedule, .. }: &FileRule| (rule.mode, schedule.is_none(), rule.value.to_bits());
        new_file.sort_by(|first, second| {
            compare_keys(&first.rule, &second.rule).then_with(|| get_precedence(first).cmp(&get_precedence(second)))
        });
        let scheduled = new_file.iter().filter(|file_rule| file_rule.schedule.is_some());
        self.scheduled_keys = scheduled.map(|FileRule { rule, .. }| (rule.entity.clone(), rule.key)).collect();
        self.scheduled_keys.dedup();

        let (old_file, mut updates) = (std::mem::take(&mut self.file), Vec::new());
        let (mut old_rest, mut new_rest) = (&old_file[..], &mut new_file[..]);
        while let Some(next) = old_rest
            .first()
            .into_iter()
            .chain(new_rest.first())
            .min_by(|first, second| compare_keys(&first.rule, &second.rule))
        {
            let key = KeyedRule(Arc::clone(&next.rule));
            let [old_count, new_count] = [old_rest, &*new_rest].map(|rules| count_leading_matches(rules, &key));
            let old_rules = old_rest.split_off(..old_count).unwrap_or_default();
            let new_rules = new_rest.split_off_mut(..new_count).unwrap_or_default();
            let is_unchanged =
                |(old, new): (&FileRule, &FileRule)| old.rule == new.rule && old.schedule == new.schedule;
            if old_count == new_count && old_rules.iter().zip(&*new_rules).all(is_unchanged) {
                // The rule set has the old copies.
                new_rules.iter_mut().zip(old_rules).for_each(|(new, old)| new.rule = Arc::clone(&old.rule));
                continue;
            }
            let live = self.get_layers(&key).live;
            let [old, new] = [old_rules, new_rules].map(|file| Layers { live, file });
            let key_count = self.key_count + usize::from(!new.is_empty()) - usize::from(!old.is_empty());
            updates.extend(build_updates(old.resolve_rules(self.schedule_time), new.resolve_rules(self.schedule_time)));
            self.index_drifts(&key, new.find_drifts());
            self.key_count = key_count;
        }
        self.file = new_file;
        updates
    }

    pub fn advance_schedules(&mut self, now: Timestamp) -> Vec<RuleUpdate> {
        let previous_time = std::mem::replace(&mut self.schedule_time, now);
        if previous_time.as_second() / 60 == now.as_second() / 60 {
            return Vec::new();
        }
        let pairs = self.scheduled_keys.iter().flat_map(|rule_key| {
            let layers = self.get_layers(&rule_key.into());
            layers.resolve_rules(previous_time).into_iter().zip(layers.resolve_rules(now))
        });
        pairs.filter(|(old, new)| old != new).filter_map(|(old, new)| build_update(old, new)).collect()
    }

    fn index_drifts(&mut self, key: &KeyedRule, drifts: [Option<Drift>; 2]) {
        for (keys, drift) in self.drifted_keys.iter_mut().zip(drifts) {
            keys.remove(key);
            keys.extend(drift.map(|drift| KeyedRule(drift.live_rule)));
        }
    }

    fn insert_live_value(&mut self, rule: KeyedRule, value: LiveValue) {
        self.expiries.extend(value.expires_at.map(|expiry| (expiry, (rule.0.entity.clone(), rule.0.key))));
        if value.expires_at.is_some() { &mut self.temporary } else { &mut self.permanent }.insert(rule, value);
    }

    fn get_layers(&self, key: &KeyedRule) -> Layers<'_> {
        let rest = &self.file[self.file.partition_point(|file_rule| compare_keys(&file_rule.rule, &key.0).is_lt())..];
        let live = [&self.permanent, &self.temporary].map(|layer| layer.get_key_value(key));
        Layers { live, file: &rest[..count_leading_matches(rest, key)] }
    }

    fn resolve_key(&self, key: &KeyedRule) -> EffectiveRules {
        self.get_layers(key).resolve_rules(self.schedule_time)
    }

    /// Returns the sorted keys that satisfy `filter`, before the first that does not satisfy `is_in_range`.
    fn list_distinct_keys(&self, is_in_range: fn(&Entity) -> bool, filter: impl Fn(&Entity) -> bool) -> Vec<KeyedRule> {
        let [mut permanent, mut temporary] =
            [&self.permanent, &self.temporary].map(|layer| layer.keys().map(|key| &key.0));
        let layers: [&mut dyn Iterator<Item = &Arc<Rule>>; 3] =
            [&mut self.file.iter().map(|file_rule| &file_rule.rule), &mut permanent, &mut temporary];
        let rules = layers.into_iter().flat_map(|rules| rules.take_while(|rule| is_in_range(&rule.entity)));
        let mut keys: Vec<_> = rules.filter(|rule| filter(&rule.entity)).cloned().map(KeyedRule).collect();
        keys.sort();
        keys.dedup();
        keys
    }
}

fn count_leading_matches(rules: &[FileRule], key: &KeyedRule) -> usize {
    rules.iter().take_while(|file_rule| compare_keys(&file_rule.rule, &key.0).is_eq()).count()
}

fn build_updates(old: EffectiveRules, new: EffectiveRules) -> impl Iterator<Item = RuleUpdate> {
    old.into_iter().zip(new).filter_map(|(old, new)| build_update(old, new))
}

fn build_update(old: Option<Arc<Rule>>, new: Option<Arc<Rule>>) -> Option<RuleUpdate> {
    new.map(RuleUpdate::Set).or(old.map(RuleUpdate::Remove))
}

#[cfg(test)]
mod tests {
    use weir_quota::{Change, Scope};

    use super::*;

    fn get_rule(update: &RuleUpdate) -> &Arc<Rule> {
        let RuleUpdate::Set(rule) = update else { panic!("{update:?} is a removal") };
        rule
    }

    #[test]
    fn reload_updates_only_changed_keys_and_shares_rules() {
        let build_change = |name: &str, value| {
            Change::new(Entity { client_id: Name::Exact(name.into()), ..Entity::default() }, Key::RequestRate, value)
        };
        let build_file = |values: &[(&str, f64)]| {
            let rules = values.iter().filter_map(|(name, value)| build_change(name, Some(*value)).to_rule());
            FileQuotas { rules: rules.map(FileRule::new).collect(), ..FileQuotas::default() }
        };
        let build_record = |name, value| ChangeRecord {
            change: build_change(name, value),
            expires_at: None,
            changed_at: Timestamp::UNIX_EPOCH,
            author: "me".into(),
            version: 1,
            context: None,
        };
        let mut rules = LayeredRules::default();
        let old = build_file(&[("d", 1.0), ("c", 1.0), ("b", 1.0), ("a", 1.0)]);
        rules.replace_file_rules(&old);
        ["d", "f"].into_iter().for_each(|name| rules.load_record(build_record(name, Some(9.0))));
        assert_eq!((rules.len(), rules.drifted_keys(false).len()), (5, 1));

        let new = build_file(&[("a", 1.0), ("e", 1.0), ("b", 2.0)]);
        let [_, added, changed] = [0, 1, 2].map(|index| RuleUpdate::Set(Arc::clone(&new.rules[index].rule)));
        let (removed, live) = (RuleUpdate::Remove(Arc::clone(&old.rules[1].rule)), build_change("d", Some(9.0)).into());
        assert_eq!(rules.replace_file_rules(&new), [changed, removed, live, added]);
        let effective = Vec::from_iter(rules.iter_effective_rules());
        assert!(Arc::ptr_eq(&effective[0], &old.rules[3].rule) && Arc::ptr_eq(&effective[1], &new.rules[2].rule));
        assert_eq!((effective.len(), rules.len(), rules.drifted_keys(false).len()), (5, 5, 0));
        assert!(matches!(Vec::from_iter(rules.apply_record(build_record("f", None)))[..], [RuleUpdate::Remove(_)]));
        assert_eq!(rules.len(), 4);
    }

    #[test]
    fn live_value_overrides_schedules_and_inherits_scope_and_window() {
        let build_change =
            |value| Change::new(Entity { client_id: Name::Default, ..Entity::default() }, Key::RequestRate, value);
        let build_file_rule = |value, mode, schedule: &str| FileRule {
            rule: Rule {
                scope: Scope::Cluster,
                window: Some(Duration::from_secs(value as u64)),
                mode,
                ..build_change(Some(value)).to_rule().unwrap()
            }
            .into(),
            schedule: schedule.parse().ok().map(Arc::new),
            origin: Origin::default(),
        };
        let parse_time = |time: &str| format!("2027-01-04T{time}Z").parse().unwrap();
        let collect_values =
            |updates: &[RuleUpdate]| Vec::from_iter(updates.iter().map(|update| Some(get_rule(update).value)));
        let mut rules = LayeredRules::new(parse_time("21:59"));
        let effective = rules.replace_file_rules(&FileQuotas {
            rules: vec![
                build_file_rule(10.0, Mode::Enforce, ""),
                build_file_rule(50.0, Mode::Enforce, "22:00-06:00 UTC"),
                build_file_rule(30.0, Mode::Enforce, "23:00-23:30 UTC"),
                build_file_rule(5.0, Mode::Shadow, ""),
            ],
            ..FileQuotas::default()
        });
        assert_eq!(collect_values(&effective), [Some(10.0), Some(5.0)]);
        let changes =
            ["22:00", "22:30", "23:00", "23:30"].map(|time| collect_values(&rules.advance_schedules(parse_time(time))));
        assert_eq!(changes, [vec![Some(50.0)], vec![], vec![Some(30.0)], vec![Some(50.0)]]);

        let live = ChangeRecord {
            change: build_change(Some(7.0)),
            expires_at: None,
            changed_at: parse_time("23:40"),
            author: "me".into(),
            version: 1,
            context: None,
        };
        let effective = Vec::from_iter(rules.apply_record(live));
        assert_eq!(
            (collect_values(&effective), get_rule(&effective[0]).scope),
            (vec![Some(7.0), Some(5.0)], Scope::Cluster)
        );
        assert_eq!(
            [0, 1].map(|mode| get_rule(&effective[mode]).window),
            [10, 5].map(|seconds| Some(Duration::from_secs(seconds)))
        );
        assert_eq!(rules.advance_schedules(parse_time("12:00")), []);
    }
}
