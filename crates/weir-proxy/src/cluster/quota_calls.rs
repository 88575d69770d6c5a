//! The channel that carries client-quota API requests out of the data path, and the conversion between Kafka's quota
//! entities and weir's.

use tokio::sync::{mpsc, oneshot};
use weir_quota::{Change, Entity, Name, Rule};
use weir_wire::client_quotas::{QuotaEntity, QuotaFilter};

/// A request that has passed the broker's ACL checks and validation.
pub enum QuotaApiRequest {
    Describe {
        filter: EntityMatcher,
        reply: oneshot::Sender<Vec<Rule>>,
    },
    Alter {
        /// The changes for each entity. Each group is applied atomically.
        groups: Vec<Vec<Change>>,
        author: String,
        is_dry_run: bool,
        /// The result for each group, or the error if nothing could be stored. Each error is the message for the
        /// client.
        reply: oneshot::Sender<Result<Vec<Result<(), String>>, String>>,
    },
}

pub type QuotaApiSender = mpsc::Sender<QuotaApiRequest>;

pub struct EntityMatcher(pub(crate) QuotaFilter);

impl EntityMatcher {
    pub fn matches_entity(&self, entity: &Entity) -> bool {
        let parts = encode_entity(entity);
        !entity.is_topic()
            && self.0.matches(parts.iter().map(|(entity_type, name)| (entity_type.as_str(), name.as_deref())))
    }
}

const ENTITY_TYPES: [&str; 3] = ["user", "client-id", "ip"];

/// `*` is a wildcard, so a literal `*` is escaped with a backslash.
pub(crate) fn encode_entity(entity: &Entity) -> QuotaEntity {
    let encode_part = |(entity_type, (_, name)): (&str, (_, &Name))| match name {
        Name::Absent => None,
        Name::Default => Some((entity_type.into(), None)),
        Name::Exact(name) => Some((entity_type.into(), Some(name.replace('*', "\\*")))),
        Name::Pattern(pattern) => Some((entity_type.into(), Some(pattern.to_string()))),
    };
    ENTITY_TYPES.into_iter().zip(entity.get_names()).filter_map(encode_part).collect()
}

/// Returns `None` for an entity type that weir does not support.
pub fn decode_entity(parts: &QuotaEntity, parse_name: fn(&str) -> Name) -> Option<Entity> {
    let [user, client_id, ip] = ENTITY_TYPES.map(|entity_type| match parts.get(entity_type) {
        None => Name::Absent,
        Some(None) => Name::Default,
        Some(Some(name)) => parse_name(name),
    });
    let is_known = parts.keys().all(|entity_type| ENTITY_TYPES.contains(&entity_type.as_str()));
    is_known.then_some(Entity { user, client_id, ip, ..Entity::default() })
}
