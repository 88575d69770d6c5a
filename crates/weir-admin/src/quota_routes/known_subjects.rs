//! The clients and topics that weir has seen, and names that resemble a misspelled one.

use std::collections::{BTreeMap, BTreeSet};

use weir_meter::{OVERFLOW_NAME, Subject};
use weir_quota::{Entity, Name, QuotaSubject, Quotas};

use super::{is_specific, matches_name};

use crate::status::{FlowStatus, ThrottleCause};

/// Beyond this edit distance, a name is a different one.
const MAX_EDIT_DISTANCE: usize = 3;

#[derive(Default)]
pub(super) struct KnownSubjects {
    /// By user and client.id.
    clients: BTreeMap<(String, String), ClientActivity>,
    topics: BTreeSet<String>,
    /// Why a client or a topic that is not listed may still exist.
    pub gap: Option<&'static str>,
    /// False if a proxy's current traffic is missing.
    pub has_all_flows: bool,
}

#[derive(Default)]
pub(super) struct ClientActivity {
    /// The limits that throttle the client now, by description, each with the topics of the throttled flow.
    pub causes: BTreeMap<String, (ThrottleCause, Vec<String>)>,
    pub topics: BTreeSet<String>,
}

impl KnownSubjects {
    pub fn with_gap(self, gap: &'static str) -> Self {
        Self { gap: Some(gap), ..self }
    }

    pub fn add_flow(&mut self, FlowStatus { user, client_id, topics, throttled_by, cause, .. }: FlowStatus) {
        self.topics.extend(topics.iter().cloned());
        let activity = self.clients.entry((user, client_id)).or_default();
        activity.topics.extend(topics.iter().cloned());
        activity.causes.extend(throttled_by.zip(cause).map(|(description, cause)| (description, (cause, topics))));
    }

    pub fn add_subject(&mut self, subject: Subject) {
        if matches!(subject, Subject::Topic(OVERFLOW_NAME) | Subject::Client { client_id: OVERFLOW_NAME, .. }) {
            self.gap = Some("some traffic is counted as <other>");
        }
        match subject {
            Subject::Client { user, client_id, .. } => {
                _ = self.clients.entry((user.into(), client_id.into())).or_default()
            }
            Subject::Topic(name) => _ = self.topics.insert(name.into()),
        }
    }

    /// Yields the clients that `entity` matches, that are in its tenant, or that use a topic that it matches.
    pub fn iter_clients<'a>(
        &'a self,
        entity: &Entity,
        quotas: &Quotas,
    ) -> impl Iterator<Item = (QuotaSubject<'a>, &'a ClientActivity)> {
        self.clients.iter().filter_map(move |((user, client_id), activity)| {
            let subject = QuotaSubject::Client { user, client_id: client_id.as_bytes() };
            let is_match = match entity.tenant.as_deref() {
                Some(tenant) => quotas.find_tenant(subject).as_deref() == Some(tenant),
                None if entity.is_topic() => activity.topics.iter().any(|topic| matches_name(&entity.topic, topic)),
                None => {
                    !entity.is_ip() && matches_name(&entity.user, user) && matches_name(&entity.client_id, client_id)
                }
            };
            is_match.then_some((subject, activity))
        })
    }

    /// Returns the clients or the topics that a rule for `entity` would match.
    pub fn list_subjects(&self, entity: &Entity, quotas: &Quotas) -> Vec<QuotaSubject<'_>> {
        if entity.is_topic() {
            let topics = self.topics.iter().filter(|topic| matches_name(&entity.topic, topic));
            return topics.map(|topic| QuotaSubject::Topic(topic.as_bytes())).collect();
        }
        self.iter_clients(entity, quotas).map(|(subject, _)| subject).collect()
    }

    /// Whether `entity` names clients, topics or a tenant, and matches nothing.
    pub fn is_unseen(&self, entity: &Entity, quotas: &Quotas) -> bool {
        let has_names =
            entity.tenant.is_some() || [&entity.user, &entity.client_id, &entity.topic].into_iter().any(is_specific);
        has_names && self.list_subjects(entity, quotas).is_empty()
    }

    /// Returns a known entity that differs from `entity` by a typing error, or by a name in the wrong field.
    pub fn suggest_entity(&self, entity: &Entity) -> Option<Entity> {
        let to_exact = |name: &str| Name::Exact(name.into());
        let users = self
            .clients
            .keys()
            .filter(|(_, client_id)| matches_name(&entity.client_id, client_id))
            .map(|(user, _)| user.as_str());
        let client_ids = self
            .clients
            .keys()
            .filter(|(user, _)| matches_name(&entity.user, user))
            .map(|(_, client_id)| client_id.as_str());
        let find_similar = |name: &Name, known: &mut dyn Iterator<Item = &str>| match name {
            Name::Exact(name) => suggest_name(name, known).map(to_exact),
            _ => None,
        };
        let swapped = Entity { user: entity.client_id.clone(), client_id: entity.user.clone(), ..entity.clone() };
        let is_swapped = |(user, client_id): &(String, String)| {
            matches_name(&swapped.user, user) && matches_name(&swapped.client_id, client_id)
        };
        if entity.is_topic() || entity.tenant.is_some() {
            let topic = find_similar(&entity.topic, &mut self.topics.iter().map(String::as_str))?;
            Some(Entity { topic, ..Entity::default() })
        } else if self.clients.keys().any(is_swapped) {
            Some(swapped)
        } else if let Some(user) = find_similar(&entity.user, &mut { users }) {
            Some(Entity { user, ..entity.clone() })
        } else {
            find_similar(&entity.client_id, &mut { client_ids }).map(|client_id| Entity { client_id, ..entity.clone() })
        }
    }
}

/// Returns the closest of `known_names`, ignoring case, if at most a third of the characters of `name` differ.
pub(super) fn suggest_name<'a>(name: &str, known_names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let max_distance = (name.chars().count() / 3).clamp(1, MAX_EDIT_DISTANCE);
    let characters: Vec<_> = name.to_lowercase().chars().collect();
    let measure_distance = |known: &str| {
        // The cost is quadratic, and ARNs share a long prefix.
        let other: Vec<_> = known.to_lowercase().chars().collect();
        let prefix_length = characters.iter().zip(&other).take_while(|(first, second)| first == second).count();
        let [first, second] = [&characters, &other].map(|text| String::from_iter(&text[prefix_length..]));
        strsim::osa_distance(&first, &second)
    };
    let candidates = known_names.filter(|known| !known.is_empty() && known.len().abs_diff(name.len()) <= max_distance);
    let (distance, known) = candidates.map(|known| (measure_distance(known), known)).min()?;
    (distance <= max_distance).then_some(known)
}
