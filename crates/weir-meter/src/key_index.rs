//! A map from encoded subjects that is fast for repeated scans.
//!
//! Consecutive usage pages list mostly the same keys in the same order. Each entry therefore records which entry was
//! looked up after it, and a lookup hashes its key only if that prediction fails.

use std::sync::Arc;

use indexmap::IndexMap;

#[derive(Debug)]
pub(crate) struct KeyIndex<T> {
    entries: IndexMap<Arc<[u8]>, Entry<T>>,
    last_index: usize,
}

#[derive(Debug)]
struct Entry<T> {
    value: T,
    /// A hint: it may be stale or out of bounds.
    next_index: usize,
}

impl<T> Default for KeyIndex<T> {
    fn default() -> Self {
        Self { entries: IndexMap::new(), last_index: 0 }
    }
}

impl<T> KeyIndex<T> {
    #[inline]
    pub fn get_or_insert_with(
        &mut self,
        key: impl AsRef<[u8]> + Into<Arc<[u8]>>,
        create_value: impl FnOnce() -> T,
    ) -> &mut T {
        let predicted_index = self.entries.get_index(self.last_index).map_or(0, |(_, entry)| entry.next_index);
        self.last_index = match self.entries.get_index(predicted_index) {
            Some((predicted_key, _)) if **predicted_key == *key.as_ref() => predicted_index,
            _ => {
                let index = self.entries.get_index_of(key.as_ref()).unwrap_or_else(|| {
                    self.entries.insert_full(key.into(), Entry { value: create_value(), next_index: 0 }).0
                });
                if let Some((_, previous_entry)) = self.entries.get_index_mut(self.last_index) {
                    previous_entry.next_index = index;
                }
                index
            }
        };
        &mut self.entries[self.last_index].value
    }

    pub fn get(&self, key: &[u8]) -> Option<&T> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<[u8]>, &T)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    /// Among the entries for which `get_weight` returns a weight, removes and returns all but the `retained_count`
    /// heaviest. Of equal ones, the oldest are removed.
    pub fn extract_lightest(
        &mut self,
        retained_count: usize,
        get_weight: impl Fn(&[u8], &T) -> Option<u64>,
    ) -> Vec<(Arc<[u8]>, T)> {
        let mut weights = Vec::from_iter(self.iter().filter_map(|(key, value)| get_weight(key, value)));
        let Some(last_index) = weights.len().checked_sub(retained_count + 1) else { return Vec::new() };
        let (lower_weights, &mut cutoff, _) = weights.select_nth_unstable(last_index);
        let mut ties = 0..=lower_weights.iter().filter(|weight| **weight == cutoff).count();
        let extracted = self.entries.extract_if(.., |key, entry| {
            get_weight(key, &entry.value)
                .is_some_and(|weight| weight < cutoff || (weight == cutoff && ties.next().is_some()))
        });
        extracted.map(|(key, entry)| (key, entry.value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::KeyIndex;

    #[test]
    fn counts_match_btree_map_despite_stale_predictions() {
        let (mut index, mut expected) = (KeyIndex::default(), BTreeMap::new());
        for (scan, stride) in [1, 1, 3, 1, 7, 0, 2, 2, 1].into_iter().enumerate() {
            for key in (0..50u32).map(|position| (position * stride % 61).to_le_bytes()) {
                *index.get_or_insert_with(&key[..], || 0) += 1;
                *expected.entry(key.to_vec()).or_insert(0) += 1;
            }
            assert_eq!(BTreeMap::from_iter(index.iter().map(|(key, count)| (key.to_vec(), *count))), expected);
            index.extract_lightest(0, |key, _| (usize::from(key[0]) % 5 == scan).then_some(0));
            expected.retain(|key, _| usize::from(key[0]) % 5 != scan);
        }
    }

    #[test]
    fn extraction_retains_heaviest_and_unweighted_entries() {
        let mut index = KeyIndex::default();
        for (key, weight) in (0u8..).zip([Some(2), None, Some(9), Some(2), Some(1), Some(2)]) {
            index.get_or_insert_with(&[key][..], || weight);
        }
        assert_eq!(index.extract_lightest(5, |_, weight| *weight), []);
        let extracted = index.extract_lightest(2, |_, weight| *weight);
        assert_eq!(Vec::from_iter(extracted.iter().map(|(key, _)| key[0])), [0, 3, 4]);
        assert_eq!(Vec::from_iter(index.iter().map(|(key, _)| key[0])), [1, 2, 5]);
    }
}
