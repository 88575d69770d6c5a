//! Coalesces concurrent requests for the same operation.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::clock;

/// Bounds the rate of broker discoveries and DNS refreshes, however many clients connect.
const MIN_RUN_INTERVAL: Duration = Duration::from_millis(250);

/// Runs an operation once for all the callers that are waiting for it.
pub(super) struct SingleFlight<T> {
    /// The start time and result of the last run. The lock is held during a run.
    latest: Mutex<Option<(Instant, T)>>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self { latest: Mutex::new(None) }
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Returns the result of a run that started after this call. `operation` runs only if there is no such result.
    pub async fn run_or_join(&self, operation: impl Future<Output = T>) -> T {
        let requested_at = clock::now();
        let mut latest = self.latest.lock().await;
        if let Some((started_at, result)) = &*latest {
            if *started_at >= requested_at {
                return result.clone();
            }
            tokio::time::sleep_until((*started_at + MIN_RUN_INTERVAL).into()).await;
        }
        let started_at = clock::now();
        latest.insert((started_at, operation.await)).1.clone()
    }
}
