//! An index of the entities that match a subject. [`Entity::get_precedence`] orders the matches.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use crate::entity::format_canonical_ip;
use crate::{Entity, Name};

/// The client, address or topic that rules are looked up for.
#[derive(Debug, Clone, Copy)]
pub enum QuotaSubject<'a> {
    Client { user: &'a str, client_id: &'a [u8] },
    Address(IpAddr),
    Topic(&'a [u8]),
}

/// A clone shares its shards with the original, and a modification copies only the entry's shard.
#[derive(Debug, Clone)]
pub(crate) struct EntityIndex<T> {
    /// Selected by the low byte of the literal hash.
    shards: BTreeMap<u8, Arc<Shard<T>>>,
    /// The number of entries of each shape. A lookup searches once for each shape.
    shape_counts: BTreeMap<Shape, usize>,
    /// Its random keys prevent constructed collisions.
    hasher: RandomState,
}

/// Keyed by the hash of the entity's shape and literals, which a lookup can compute from a subject, and then by the hash
/// of the whole entity. The latter distinguishes patterns that have the same prefix.
type Shard<T> = BTreeMap<(u64, u64), T>;

type Shape = (SubjectKind, [NameShape; 2]);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum SubjectKind {
    Client,
    Address,
    Topic,
}

/// Which part of a subject's name must equal the literal of an entity's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum NameShape {
    Whole,
    /// The length is zero for a name that matches everything.
    Prefix(usize),
}

impl<T> Default for EntityIndex<T> {
    fn default() -> Self {
        Self { shards: BTreeMap::new(), shape_counts: BTreeMap::new(), hasher: RandomState::new() }
    }
}

impl<T: Clone> EntityIndex<T> {
    /// Inserts `value`, or removes the entry if `value` is `None`. Returns the previous value.
    pub fn replace_entry(&mut self, entity: &Entity, value: Option<T>) -> Option<T> {
        let (shape, key) = self.compute_key(entity);
        let shard_index = key.0 as u8;
        let Some(value) = value else {
            let shard = self.shards.get_mut(&shard_index).filter(|shard| shard.contains_key(&key))?;
            if let Some(count @ 2..) = self.shape_counts.remove(&shape) {
                self.shape_counts.insert(shape, count - 1);
            }
            return Arc::make_mut(shard).remove(&key);
        };
        let old_value = Arc::make_mut(self.shards.entry(shard_index).or_default()).insert(key, value);
        *self.shape_counts.entry(shape).or_default() += usize::from(old_value.is_none());
        old_value
    }

    pub fn get_entry(&self, entity: &Entity) -> Option<&T> {
        let (_, key) = self.compute_key(entity);
        self.shards.get(&(key.0 as u8))?.get(&key)
    }

    pub fn has_topic_entries(&self) -> bool {
        self.shape_counts.last_key_value().is_some_and(|((kind, _), _)| *kind == SubjectKind::Topic)
    }

    /// Returns the matching values in order of precedence.
    pub fn find_matches(&self, subject: QuotaSubject, get_entity: fn(&T) -> &Entity) -> Vec<&T> {
        if self.shape_counts.is_empty() {
            return Vec::new();
        }
        let (kind, names): (_, [&[u8]; 2]) = match subject {
            QuotaSubject::Client { user, client_id } => (SubjectKind::Client, [user.as_bytes(), client_id]),
            QuotaSubject::Address(ip) => (SubjectKind::Address, [&format_canonical_ip(ip).into_bytes(), &[]]),
            QuotaSubject::Topic(name) => (SubjectKind::Topic, [name, &[]]),
        };
        let find_candidates = |&shape: &Shape| {
            let [first, second] = shape.1;
            let hash = self.hash_literals(shape, [first.select_literal(names[0])?, second.select_literal(names[1])?]);
            Some(self.shards.get(&(hash as u8))?.range((hash, 0)..=(hash, u64::MAX)).map(|(_, value)| value))
        };
        let is_match = |value: &&T| {
            let (entity_kind, [first, second]) = get_indexed_names(get_entity(value));
            entity_kind == kind && is_name_match(first, names[0]) && is_name_match(second, names[1])
        };
        let shapes = self.shape_counts.keys().filter(|(shape_kind, _)| *shape_kind == kind);
        let mut matches: Vec<_> = shapes.filter_map(find_candidates).flatten().filter(is_match).collect();
        matches.sort_by_key(|value| get_entity(value).get_precedence());
        matches
    }

    fn compute_key(&self, entity: &Entity) -> (Shape, (u64, u64)) {
        let (kind, names) = get_indexed_names(entity);
        let parts = names.map(split_name);
        let shape = (kind, parts.map(|(shape, _)| shape));
        (shape, (self.hash_literals(shape, parts.map(|(_, literal)| literal.as_bytes())), self.hasher.hash_one(entity)))
    }

    fn hash_literals(&self, shape: Shape, literals: [&[u8]; 2]) -> u64 {
        self.hasher.hash_one((shape, literals))
    }
}

impl NameShape {
    fn select_literal(self, name: &[u8]) -> Option<&[u8]> {
        match self {
            Self::Whole => Some(name),
            Self::Prefix(length) => name.get(..length),
        }
    }
}

fn get_indexed_names(entity: &Entity) -> (SubjectKind, [&Name; 2]) {
    if entity.is_ip() {
        (SubjectKind::Address, [&entity.ip, &Name::Absent])
    } else if entity.is_topic() {
        (SubjectKind::Topic, [&entity.topic, &Name::Absent])
    } else {
        (SubjectKind::Client, [&entity.user, &entity.client_id])
    }
}

/// Returns the shape and the literal of `name`.
fn split_name(name: &Name) -> (NameShape, &str) {
    match name {
        Name::Exact(name) => (NameShape::Whole, name),
        Name::Pattern(pattern) => (NameShape::Prefix(pattern.prefix().len()), pattern.prefix()),
        Name::Default | Name::Absent => (NameShape::Prefix(0), ""),
    }
}

fn is_name_match(name: &Name, subject_name: &[u8]) -> bool {
    match name {
        Name::Exact(name) => name.as_bytes() == subject_name,
        Name::Pattern(pattern) => pattern.matches(subject_name),
        Name::Default | Name::Absent => true,
    }
}
