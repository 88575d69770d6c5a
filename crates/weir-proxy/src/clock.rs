//! The crate's monotonic time source.

use std::time::Instant;

/// Reads tokio's clock, which timers follow and tests can pause.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
