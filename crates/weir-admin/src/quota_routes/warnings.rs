//! Finds what keeps a change from doing what it says: another limit that binds, or a name that matches nobody.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use weir_quota::{ANONYMOUS, Change, Entity, Key, Mode, Name, QuotaSubject, Quotas, Rule, TENANT_KEYS, Tenants};
use weir_store::{ChangePreview, RuleSource, SourcedRule};

use super::known_subjects::{ClientActivity, KnownSubjects};
use crate::api::{EffectsResponse, Warning};
use crate::reports::has_untruncated_names;
use crate::status::{LimitKind, ThrottleCause};

pub(super) const LOOKBACK_DAYS: i64 = 30;
const MAX_WARNINGS: usize = 20;
/// A general rule may be overridden by thousands of others.
const MAX_WARNINGS_PER_KIND: usize = 3;

/// The kind and the text of a warning.
type Finding = (&'static str, String);

/// The state after the changes, as far as it concerns the subjects that they match.
struct ChangedState<'a> {
    changes: &'a [Change],
    quotas: Quotas,
    tenants: Tenants,
    /// The enforced layers of the changed keys, in descending precedence.
    layers: Vec<SourcedRule>,
    known: &'a KnownSubjects,
}

/// `changes` are the first of `change_count`. `current` may have the changes or not.
pub(super) fn describe_effects(
    changes: &[Change],
    change_count: usize,
    preview: ChangePreview,
    current: &Quotas,
    known: &KnownSubjects,
) -> EffectsResponse {
    let state = ChangedState::new(changes, preview, current, known);
    let mut findings = Vec::new();
    if state.quotas.is_suspended() && changes.iter().any(|change| change.key != Key::Suspended) {
        findings.push((
            "suspended",
            "Quotas are suspended, so no limit or block applies until `weir quota resume`.".into(),
        ));
    }
    let entities =
        BTreeSet::from_iter(changes.iter().map(|change| &change.entity).filter(|entity| **entity != Entity::default()));
    let mut more_warnings = 0;
    for entity in &entities {
        let mut count_by_kind = HashMap::new();
        for finding in state.check_entity(entity, findings.len() < MAX_WARNINGS) {
            let count = count_by_kind.entry(finding.0).and_modify(|count| *count += 1).or_insert(1);
            if *count > MAX_WARNINGS_PER_KIND || findings.len() >= MAX_WARNINGS {
                more_warnings += 1;
            } else if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    if !known.has_all_flows && !entities.is_empty() {
        findings.push(("unknown", "It is unknown whether other limits throttle these clients, because this proxy does not see all of the fleet's traffic.".into()));
    }
    if change_count > changes.len() {
        findings.push(("unknown", format!("Only the first {} of {change_count} changes were checked.", changes.len())));
    }
    let has_rate = |entity: &&Entity| {
        entity.tenant.is_none()
            && state.iter_changes(entity).any(|change| change.key.is_rate() && change.value.is_some())
    };
    EffectsResponse {
        warnings: findings.into_iter().map(|(kind, text)| Warning { kind: kind.into(), text }).collect(),
        more_warnings,
        sharing: entities.into_iter().filter(has_rate).map(Entity::describe_sharing).collect(),
    }
}

impl<'a> ChangedState<'a> {
    fn new(changes: &'a [Change], preview: ChangePreview, current: &Quotas, known: &'a KnownSubjects) -> Self {
        let mut rules = HashMap::new();
        for Change { entity, key, .. } in changes {
            let throttled_subjects = known.iter_clients(entity, current).flat_map(|(client, activity)| {
                activity.causes.values().flat_map(move |(_, topics)| iter_flow_subjects(client, topics))
            });
            for subject in list_subjects(entity, known, current).into_iter().chain(throttled_subjects) {
                let keys = [*key, Key::Blocked, Key::Exempt].into_iter();
                let matching = keys.flat_map(|key| current.find_matching_rules(key, Mode::Enforce, subject));
                rules.extend(matching.map(|rule| ((rule.entity.clone(), rule.key), rule)));
            }
        }
        let suspension =
            Change::new(Entity::default(), Key::Suspended, current.is_suspended().then_some(1.0)).to_rule();
        rules.extend(suspension.map(|rule| ((Entity::default(), rule.key), rule)));
        changes.iter().for_each(|change| drop(rules.remove(&(change.entity.clone(), change.key))));

        let ChangePreview { rules: mut layers, tenants: resolved } = preview;
        layers.retain(|layer| layer.rule.mode == Mode::Enforce);
        let changed_rules = layers.iter().filter(|layer| layer.is_in_force).map(|layer| layer.rule.clone());
        let quotas = Quotas::new(rules.into_values().chain(changed_rules), Duration::ZERO)
            .with_tenants(resolved.tenants.clone());
        layers.extend(resolved.rules.into_iter().filter(|rule| rule.conflict.is_none()).map(|rule| rule.sourced));
        Self { changes, quotas, tenants: resolved.tenants, layers, known }
    }

    fn iter_changes(&self, entity: &Entity) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(move |change| change.entity == *entity)
    }

    /// Returns the most important findings first. A suggestion is slow to find, so it is optional.
    fn check_entity(&self, entity: &Entity, suggests_name: bool) -> Vec<Finding> {
        let sets_value = self.iter_changes(entity).any(|change| change.value.is_some());
        let mut findings = Vec::from_iter(self.check_names(entity, suggests_name).filter(|_| sets_value));
        let mut subjects_by_finding = BTreeMap::<_, Vec<_>>::new();
        for subject in list_subjects(entity, self.known, &self.quotas) {
            let subject_findings =
                BTreeSet::from_iter(self.iter_changes(entity).flat_map(|change| self.check_subject(change, subject)));
            subject_findings
                .into_iter()
                .for_each(|finding| subjects_by_finding.entry(finding).or_default().push(subject));
        }
        let has_share_finding = subjects_by_finding.keys().any(|(kind, _)| ["tenant", "capacity"].contains(kind));
        for (subject, activity) in self.known.iter_clients(entity, &self.quotas).filter(|_| !self.quotas.is_suspended())
        {
            for finding in self.check_causes(entity, subject, activity, has_share_finding) {
                subjects_by_finding.entry(finding).or_default().push(subject);
            }
        }
        let is_unseen = self.known.is_unseen(entity, &self.quotas);
        for ((kind, text), subjects) in subjects_by_finding {
            let subjects = if is_unseen { entity.to_string() } else { describe_subjects(&subjects) };
            findings.push((kind, format!("{text} {subjects}.")));
        }
        findings.extend(
            self.iter_changes(entity)
                .flat_map(|change| self.check_tenant(change).into_iter().chain(self.check_layers(change))),
        );
        findings
    }

    fn check_names(&self, entity: &Entity, suggests_name: bool) -> Option<Finding> {
        if matches!(entity.ip, Name::Exact(_)) {
            return Some((
                "unknown",
                format!("It is unknown whether a client has used {entity}, because addresses are not metered."),
            ));
        } else if !self.known.is_unseen(entity, &self.quotas) {
            return None;
        }
        let subject = match entity {
            Entity { tenant: Some(_), .. } => format!("client of {entity}"),
            _ if entity.is_topic() => format!("traffic for {entity}"),
            _ => format!("client with {entity}"),
        };
        let suggestion = suggests_name
            .then(|| self.known.suggest_entity(entity))
            .flatten()
            .map_or_default(|other| format!(" Did you mean {other}?"));
        Some(match self.known.gap.or((!has_untruncated_names(entity)).then_some("long names are shortened")) {
            Some(gap) => {
                ("unknown", format!("It is unknown whether there has been any {subject}, because {gap}.{suggestion}"))
            }
            None => ("unseen", format!("No {subject} has been seen in the last {LOOKBACK_DAYS} days.{suggestion}")),
        })
    }

    /// Each text ends where the subjects that it applies to follow.
    fn check_subject(&self, change: &Change, subject: QuotaSubject) -> Vec<Finding> {
        let find_winner = |key| self.quotas.find_matching_rules(key, Mode::Enforce, subject).into_iter().next();
        let (winner, exemption) = (find_winner(change.key), find_winner(Key::Exempt).filter(|rule| rule.value != 0.0));
        let block = self.quotas.find_blocking_rule(Mode::Enforce, subject);
        let is_blocking = change.key == Key::Blocked && change.value == Some(1.0);
        let mut findings = Vec::new();
        if let Some(block) = block.as_ref().filter(|_| !is_blocking) {
            findings.push(("blocked", format!("The rule {block} still blocks")));
        }
        match (&winner, &exemption) {
            (Some(winner), _)
                if change.value.is_some() && winner.entity != change.entity && change.entity.tenant.is_none() =>
            {
                findings.push(("overridden", format!("The more specific {winner} applies instead to")));
            }
            (_, Some(exemption))
                if change.value.is_some()
                    && (!change.key.is_flag() || (is_blocking && block.is_none()))
                    && !self.quotas.is_suspended() =>
            {
                findings.push(("exempt", format!("Because of {exemption}, this change has no effect on")));
            }
            (Some(winner), None)
                if change.value.is_none() && change.entity.tenant.is_none() && !change.key.is_flag() =>
            {
                findings.push(("fallback", format!("The {winner} now applies to")));
            }
            _ => {}
        }
        let own_limit = winner.filter(|winner| change.value.is_none() || winner.entity == change.entity);
        if exemption.is_none() && change.entity.tenant.is_none() && (own_limit.is_some() || change.value.is_none()) {
            findings.extend(self.check_share(change.key, own_limit.map_or(f64::INFINITY, |rule| rule.value), subject));
        }
        findings
    }

    /// Returns the limits that throttle `client` and remain, and the lower rules that take over from one that is raised.
    fn check_causes(
        &self,
        entity: &Entity,
        client: QuotaSubject,
        activity: &ClientActivity,
        is_share_reported: bool,
    ) -> BTreeSet<Finding> {
        let mut findings = BTreeSet::new();
        for (description, (cause, topics)) in &activity.causes {
            let Some(change) = self.iter_changes(entity).find(|change| replaces_limit(change, cause)) else {
                if !(is_share_reported && cause.kind == LimitKind::TenantShare) {
                    findings.insert(("throttled", format!("The {description} currently throttles")));
                }
                continue;
            };
            let subjects = iter_flow_subjects(client, topics).filter(|_| change.key.counts_bytes());
            let rules = subjects.filter_map(|subject| {
                self.quotas.find_matching_rules(change.key, Mode::Enforce, subject).into_iter().next()
            });
            // A rule for the same kind of entity is an override, which `check_subject` reports.
            let is_lower = |rule: &Rule| {
                (entity.tenant.is_some() || rule.entity.is_topic() != entity.is_topic())
                    && change.value.is_some_and(|value| rule.value < value)
                    && !activity.causes.contains_key(&rule.to_string())
            };
            findings
                .extend(rules.filter(is_lower).map(|rule| ("lower", format!("The {rule} is lower, and still limits"))));
        }
        findings
    }

    /// Reports the client's ceiling or the capacity, if that is below `rate`.
    fn check_share(&self, key: Key, rate: f64, subject: QuotaSubject) -> Option<Finding> {
        if self.tenants.mode == Mode::Shadow || !matches!(subject, QuotaSubject::Client { .. }) {
            return None;
        }
        let tenant_name = self.quotas.find_tenant(subject);
        let tenant = self.tenants.list.iter().find(|tenant| Some(&tenant.name) == tenant_name.as_ref());
        let capacity = self.get_capacity(key).filter(|capacity| *capacity < rate);
        let ceiling = tenant
            .filter(|_| TENANT_KEYS.contains(&key))
            .and_then(|tenant| Some((&tenant.name, tenant.get_value(key)?)));
        let format_limit = |value| format!("{} of {}", key.name(), key.format_value(value));
        match ceiling.filter(|(_, ceiling)| *ceiling < rate && capacity.is_none_or(|capacity| *ceiling <= capacity)) {
            Some((name, ceiling)) => Some((
                "tenant",
                format!(
                    "The ceiling of tenant {name:?}, a {} that `weir quota set --tenant` can raise, still limits",
                    format_limit(ceiling)
                ),
            )),
            None => Some((
                "capacity",
                format!("The capacity, a {} in the config file, still limits", format_limit(capacity?)),
            )),
        }
    }

    fn get_capacity(&self, key: Key) -> Option<f64> {
        self.tenants.capacity[TENANT_KEYS.iter().position(|other| *other == key)?].map(|rate| rate as f64)
    }

    fn check_tenant(&self, Change { entity, key, value, .. }: &Change) -> Option<Finding> {
        let value = value.filter(|_| entity.tenant.is_some())?;
        if self.tenants.mode == Mode::Shadow {
            return Some((
                "shadow",
                "The config file has tenants in shadow mode, so their limits delay nothing.".into(),
            ));
        }
        let capacity = key.format_value(self.get_capacity(*key).filter(|capacity| *capacity < value)?);
        Some((
            "capacity",
            format!("The capacity, a {} of {capacity} in the config file, still limits {entity}.", key.name()),
        ))
    }

    /// Reports the value that a temporary one hides.
    fn check_layers(&self, Change { entity, key, value, .. }: &Change) -> Option<Finding> {
        let mut layers =
            self.layers.iter().filter(|SourcedRule { rule, .. }| rule.entity == *entity && rule.key == *key);
        let RuleSource::Live { expires_at: Some(expiry), .. } = layers.next().filter(|_| value.is_some())?.source
        else {
            return None;
        };
        let hidden: &Rule =
            &layers.find(|layer| !matches!(layer.source, RuleSource::File { schedule: Some(_), .. }))?.rule;
        Some(("hidden", format!("The temporary value hides the {hidden}, which applies again at {expiry:.0}.")))
    }
}

fn iter_flow_subjects<'a>(client: QuotaSubject<'a>, topics: &'a [String]) -> impl Iterator<Item = QuotaSubject<'a>> {
    topics.iter().map(|topic| QuotaSubject::Topic(topic.as_bytes())).chain([client])
}

/// Returns the known subjects that `entity` matches, or else the one that its exact names spell.
fn list_subjects<'a>(entity: &'a Entity, known: &'a KnownSubjects, quotas: &Quotas) -> Vec<QuotaSubject<'a>> {
    let subjects = known.list_subjects(entity, quotas);
    let spell_subject = || match (&entity.user, &entity.client_id, &entity.ip, &entity.topic) {
        (Name::Exact(user), Name::Exact(client_id), ..) => {
            Some(QuotaSubject::Client { user, client_id: client_id.as_bytes() })
        }
        (Name::Exact(user), Name::Absent | Name::Default, ..) => Some(QuotaSubject::Client { user, client_id: &[] }),
        (Name::Absent | Name::Default, Name::Exact(client_id), ..) => {
            Some(QuotaSubject::Client { user: ANONYMOUS, client_id: client_id.as_bytes() })
        }
        (.., Name::Exact(ip), _) => ip.parse().ok().map(QuotaSubject::Address),
        (.., Name::Exact(topic)) => Some(QuotaSubject::Topic(topic.as_bytes())),
        _ => None,
    };
    if subjects.is_empty() { spell_subject().into_iter().collect() } else { subjects }
}

/// Whether `change` replaces or lifts the limit that is `cause`.
fn replaces_limit(change: &Change, cause: &ThrottleCause) -> bool {
    let (has_key, is_topic_change) = (cause.key == change.key.name(), change.entity.is_topic());
    match cause.kind {
        LimitKind::TenantShare if change.entity.tenant.is_some() => has_key || !TENANT_KEYS.contains(&change.key),
        _ if change.entity.tenant.is_some() => false,
        kind if change.key.is_flag() && change.value == Some(1.0) => {
            !is_topic_change || matches!(kind, LimitKind::TopicRule | LimitKind::Other)
        }
        LimitKind::ClientRule => has_key && !is_topic_change,
        LimitKind::TopicRule => has_key && is_topic_change,
        _ => false,
    }
}

fn describe_subjects(subjects: &[QuotaSubject]) -> String {
    let first = match subjects[0] {
        QuotaSubject::Client { user, client_id } => {
            format!("user {user:?} with client.id {:?}", String::from_utf8_lossy(client_id))
        }
        QuotaSubject::Address(ip) => format!("ip {ip}"),
        QuotaSubject::Topic(name) => format!("topic {:?}", String::from_utf8_lossy(name)),
    };
    if subjects.len() > 1 { format!("{first}, and {} more", subjects.len() - 1) } else { first }
}
