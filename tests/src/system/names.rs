//! Unique names, which keep tests that share a server independent.

use std::sync::atomic::{AtomicU32, Ordering};

/// Returns a topic, group or transaction name that is unique in this process.
pub fn generate_unique_name(prefix: &str) -> String {
    static NEXT_SUFFIX: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{:04}", NEXT_SUFFIX.fetch_add(1, Ordering::Relaxed))
}
