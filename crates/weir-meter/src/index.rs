//! Bounded map from a client or topic to its counters.

use std::collections::HashMap;
use std::sync::Arc;

use enum_map::EnumMap;
use parking_lot::RwLock;

use crate::counters::Counters;
use crate::subject::{Subject, SubjectKind, new_key_buffer};

/// Per [`SubjectKind`]. Further subjects are counted under their [fallback](Subject::get_fallback_subject).
pub(crate) const MAX_SUBJECTS: usize = 14_000;
/// Capacity beyond [`MAX_SUBJECTS`] for each fallback level: users, then roles.
const FALLBACK_RESERVE: usize = 1000;

#[derive(Debug, Default)]
pub(crate) struct CounterIndex(RwLock<IndexState>);

#[derive(Debug, Default)]
struct IndexState {
    by_key: HashMap<Arc<[u8]>, Arc<Counters>>,
    /// Counters for which the aggregator has no row yet.
    new_counters: Vec<Arc<Counters>>,
    subject_counts: EnumMap<SubjectKind, usize>,
}

impl CounterIndex {
    pub fn get_or_create(&self, subject: Subject) -> Arc<Counters> {
        let buffer = &mut new_key_buffer();
        let key = subject.encode_key(buffer);
        if let Some(counters) = self.0.read().by_key.get(key) {
            return Arc::clone(counters);
        }
        let mut state = self.0.write();
        let capacity = MAX_SUBJECTS + subject.get_fallback_level() * FALLBACK_RESERVE;
        if state.subject_counts[subject.kind()] >= capacity
            && let Some(fallback) = subject.get_fallback_subject()
        {
            drop(state);
            return self.get_or_create(fallback);
        }
        let IndexState { by_key, new_counters, subject_counts } = &mut *state;
        Arc::clone(by_key.entry(key.into()).or_insert_with_key(|key| {
            subject_counts[subject.kind()] += 1;
            Arc::clone(new_counters.push_mut(Arc::new(Counters::new(Arc::clone(key)))))
        }))
    }

    pub fn take_new_counters(&self) -> Vec<Arc<Counters>> {
        std::mem::take(&mut self.0.write().new_counters)
    }

    pub fn is_near_capacity(&self) -> EnumMap<SubjectKind, bool> {
        self.0.read().subject_counts.map(|_, count| count > MAX_SUBJECTS / 8 * 7)
    }

    /// Removes `counters` unless a connection still references them. Returns true if they were removed.
    pub fn remove_if_unused(&self, counters: &Arc<Counters>) -> bool {
        // The caller and this index hold one reference each.
        let is_unused = || Arc::strong_count(counters) == 2;
        is_unused() && {
            let mut state = self.0.write();
            let is_removed = is_unused() && state.by_key.remove(&counters.key).is_some();
            state.subject_counts[counters.decode_subject().kind()] -= usize::from(is_removed);
            is_removed
        }
    }
}
