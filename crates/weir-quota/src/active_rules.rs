//! The rule set that is in effect, and the counters that tell readers when it has been replaced.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use crate::rule_set::RuleSet;

/// How often an update checks whether the readers of the previous rule set have finished.
const READER_POLL_INTERVAL: Duration = Duration::from_micros(50);

#[derive(Debug)]
pub(crate) struct ActiveRules {
    /// Readers never wait: an update modifies a clone, and then replaces the pointer.
    rule_set: ArcSwap<RuleSet>,
    /// Serializes updates.
    update_lock: Mutex<()>,
    generation: AtomicU64,
    /// Zero for `None`.
    block_generation: AtomicU64,
}

impl ActiveRules {
    pub fn new(rule_set: RuleSet) -> Self {
        Self {
            block_generation: rule_set.get_block_generation().map_or(0, NonZeroU64::get).into(),
            rule_set: ArcSwap::from_pointee(rule_set),
            update_lock: Mutex::default(),
            generation: AtomicU64::new(0),
        }
    }

    /// An update waits until the result is dropped.
    pub fn get_rule_set(&self) -> Guard<Arc<RuleSet>> {
        self.rule_set.load()
    }

    pub fn update_rule_set(&self, update: impl FnOnce(&mut RuleSet)) {
        let _guard = self.update_lock.lock();
        let mut rule_set = RuleSet::clone(&self.rule_set.load());
        update(&mut rule_set);
        let block_generation = rule_set.get_block_generation().map_or(0, NonZeroU64::get);
        let previous = self.rule_set.swap(rule_set.into());
        // A reader of the previous rules can still set a bucket's limit, so the generation changes after the last one
        // has finished. This thread then holds the last reference, and no worker thread frees the replaced rules.
        while Arc::strong_count(&previous) > 1 {
            thread::sleep(READER_POLL_INTERVAL);
        }
        self.block_generation.store(block_generation, Ordering::Release);
        self.generation.fetch_add(1, Ordering::Release);
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    #[inline]
    pub fn block_generation(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.block_generation.load(Ordering::Acquire))
    }
}
