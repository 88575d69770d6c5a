//! Blocks every use of the store until this proxy is known to serve the fleet's Kafka cluster.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::ClusterIdentity;
use crate::FleetError;

/// How long a command waits for the first result, which needs a response from a broker and one from the store.
const FIRST_RESULT_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a proxy may not use the store.
#[derive(Debug, Clone, thiserror::Error)]
pub enum AdmissionError {
    #[error("this proxy has not yet verified that the fleet belongs to its Kafka cluster")]
    Pending,
    /// The store failed before the first result.
    #[error(transparent)]
    Store(Arc<FleetError>),
    #[error(
        "the fleet belongs to {owner}, but this proxy serves {proxy}. {}",
        .proxy.describe_mismatch_fix()
    )]
    ClusterMismatch { owner: ClusterIdentity, proxy: ClusterIdentity },
}

/// Shared by all of a proxy's connections to the store.
pub(super) struct AdmissionGate {
    /// `None` until the first result.
    result: Mutex<Option<Result<(), AdmissionError>>>,
    result_changed: Condvar,
}

/// The gate is open, for commands that do not join the fleet.
impl Default for AdmissionGate {
    fn default() -> Self {
        Self { result: Mutex::new(Some(Ok(()))), result_changed: Condvar::new() }
    }
}

impl AdmissionGate {
    pub fn check_admission(&self) -> Result<(), FleetError> {
        let mut result = self.result.lock();
        self.result_changed.wait_while_for(&mut result, |result| result.is_none(), FIRST_RESULT_TIMEOUT);
        result.clone().unwrap_or(Err(AdmissionError::Pending)).map_err(|error| FleetError::NotAdmitted(error.into()))
    }

    pub fn set_admission_result(&self, result: Option<Result<(), AdmissionError>>) {
        *self.result.lock() = result;
        self.result_changed.notify_all();
    }
}
