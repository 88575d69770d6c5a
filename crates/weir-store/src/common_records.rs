//! The records that the fleet store and the local copy have in common. They do not affect a merge, so a pull keeps a
//! hash of each in place of the record.

use std::collections::HashSet;
use std::hash::BuildHasher;

use crate::ChangeRecord;
use crate::local_records::LocalRecords;

/// Has no overrides, because those can change locally between a pull and its merge. Other records change only under the
/// replica's lock.
#[derive(Default)]
pub(crate) struct CommonRecords(HashSet<u64>);

impl CommonRecords {
    /// Moves the records that `local` has with the same rank out of `pulled`.
    pub fn extract_records(&mut self, pulled: &mut Vec<ChangeRecord>, local: &LocalRecords) {
        // After an error all records remain, and the merge repeats the query.
        let mut local_ranks = local.read_ranks(pulled).unwrap_or_default().into_iter();
        pulled.retain(|record| {
            let is_common = local_ranks.next().flatten() == Some(record.get_rank()) && !record.is_override();
            if is_common {
                self.0.insert(self.hash_layer(record));
            }
            !is_common
        });
    }

    pub fn contains_layer(&self, record: &ChangeRecord) -> bool {
        self.0.contains(&self.hash_layer(record))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn hash_layer(&self, record: &ChangeRecord) -> u64 {
        self.0.hasher().hash_one(record.to_layer_key())
    }
}
