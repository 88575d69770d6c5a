//! The record of which Kafka cluster a fleet belongs to. The first proxy writes it, and every proxy verifies it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::{AdmissionError, AdmissionGate};
use super::{COMMAND_TIMEOUT, ClusterIdentity, FleetStore, ValkeyConnection};
use crate::FleetError;

/// The name matches the ACL pattern `quota*`, so a sidecar's user can read the claim but not replace it.
const CLAIM_KEY: &str = "quota-cluster";
/// Applies while [`CLAIM_KEY`] is absent. Every user can write it, so it also separates clusters that have only
/// sidecars.
const INITIAL_CLAIM_KEY: &str = "demand:cluster";
/// A store that returns empty is left unclaimed for this long, so that the fleet's members restore their claim first.
const RECLAIM_PERIOD: Duration = Duration::from_secs(3);

/// Decides whether this proxy may use the store.
pub struct ClusterClaim {
    connection: ValkeyConnection,
    gate: Arc<AdmissionGate>,
    state: AdmissionState,
    /// False once the store has denied a write to [`CLAIM_KEY`].
    can_write_claim: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum AdmissionState {
    Unverified { last_failure_at: Option<Instant> },
    Admitted,
    Rejected,
}

impl ClusterClaim {
    /// From now on, `fleet` and its clones send no command unless [`Self::verify_claim`] has admitted this proxy.
    pub fn require_admission(fleet: &FleetStore) -> Self {
        let (connection, gate) = (create_ungated_connection(fleet), Arc::clone(&fleet.gate));
        gate.set_admission_result(None);
        Self { connection, gate, state: AdmissionState::Unverified { last_failure_at: None }, can_write_claim: true }
    }

    /// Returns the cluster that `fleet` belongs to, if any proxy has claimed it.
    pub fn read_owner(fleet: &FleetStore) -> Result<Option<ClusterIdentity>, FleetError> {
        Ok(read_claim(&mut create_ungated_connection(fleet))?.map(|(owner, _)| owner))
    }

    /// Assigns `fleet`, with its live quotas and usage, to `cluster`.
    pub fn replace_owner(fleet: &FleetStore, cluster: &ClusterIdentity) -> Result<(), FleetError> {
        let (mut connection, claim) =
            (create_ungated_connection(fleet), ClusterIdentity::default().merge_member(cluster));
        [CLAIM_KEY, INITIAL_CLAIM_KEY].into_iter().try_for_each(|key| write_claim(&mut connection, key, &claim, None))
    }

    pub fn has_admission_result(&self) -> bool {
        !matches!(self.state, AdmissionState::Unverified { .. })
    }

    /// Admits or rejects this proxy, which serves `proxy`. If the store fails, the previous result remains.
    ///
    /// Unless `has_reached_cluster`, the proxy uses an unclaimed fleet without claiming it, so that a mistyped address
    /// does not become the fleet's owner.
    pub fn verify_claim(&mut self, proxy: &ClusterIdentity, has_reached_cluster: bool, now: Instant) {
        let can_use_unclaimed = self.state.can_use_unclaimed_fleet(now);
        let claim = match read_claim(&mut self.connection) {
            Ok(None) if can_use_unclaimed && has_reached_cluster => self.create_claim(proxy),
            claim => claim,
        };
        let (state, result) = match (claim, self.state) {
            (Ok(None), _) if can_use_unclaimed => (AdmissionState::Admitted, Ok(())),
            (Ok(Some((owner, key))), _) if owner.matches_cluster(proxy) => {
                if let Err(cause) = self.extend_claim(&owner, key, proxy) {
                    tracing::debug!(cause = cause.to_string(), "cannot update the fleet's cluster claim");
                }
                (AdmissionState::Admitted, Ok(()))
            }
            (Ok(Some((owner, _))), previous) => {
                let error = AdmissionError::ClusterMismatch { owner, proxy: proxy.clone() };
                if previous != AdmissionState::Rejected {
                    tracing::warn!(cause = error.to_string(), "not joining the fleet");
                }
                (AdmissionState::Rejected, Err(error))
            }
            (Err(cause), AdmissionState::Unverified { .. }) => {
                (AdmissionState::Unverified { last_failure_at: Some(now) }, Err(AdmissionError::Store(cause.into())))
            }
            (Ok(None) | Err(_), _) => return,
        };
        self.state = state;
        self.gate.set_admission_result(Some(result));
    }

    /// Returns the claim in effect, which is another proxy's if that was written first.
    fn create_claim(&mut self, proxy: &ClusterIdentity) -> Result<StoredClaim, FleetError> {
        let claim = ClusterIdentity::default().merge_member(proxy);
        write_claim(&mut self.connection, INITIAL_CLAIM_KEY, &claim, Some("NX"))?;
        read_claim(&mut self.connection)
    }

    /// Adds the id and addresses of `proxy` to `owner`, which was read from `key`, and stores it as [`CLAIM_KEY`].
    fn extend_claim(&mut self, owner: &ClusterIdentity, key: &str, proxy: &ClusterIdentity) -> Result<(), FleetError> {
        let merged = if proxy.cluster_id.is_some() { owner.merge_member(proxy) } else { owner.clone() };
        if key == INITIAL_CLAIM_KEY && merged != *owner {
            write_claim(&mut self.connection, INITIAL_CLAIM_KEY, &merged, None)?;
        }
        if self.can_write_claim && (key == INITIAL_CLAIM_KEY || merged != *owner) {
            let result = write_claim(&mut self.connection, CLAIM_KEY, &merged, None);
            self.can_write_claim = !result.as_ref().is_err_and(FleetError::is_permission_denied);
            result?;
        }
        Ok(())
    }
}

impl AdmissionState {
    /// The store may have lost the claim of another cluster, whose proxies are about to restore their quotas.
    fn can_use_unclaimed_fleet(self, now: Instant) -> bool {
        match self {
            Self::Unverified { last_failure_at } => last_failure_at.is_none_or(|at| now >= at + RECLAIM_PERIOD),
            Self::Admitted => true,
            Self::Rejected => false,
        }
    }
}

/// The fleet's owner, and the key that it was read from.
type StoredClaim = Option<(ClusterIdentity, &'static str)>;

fn create_ungated_connection(fleet: &FleetStore) -> ValkeyConnection {
    ValkeyConnection::new(&FleetStore { gate: Arc::default(), ..fleet.clone() })
}

/// An invalid claim matches no cluster.
fn read_claim(connection: &mut ValkeyConnection) -> Result<StoredClaim, FleetError> {
    for key in [CLAIM_KEY, INITIAL_CLAIM_KEY] {
        let mut commands = redis::pipe();
        commands.cmd("GET").arg(connection.format_key(key));
        if let Some(json) = connection.send_query::<Option<Vec<u8>>>(&commands, COMMAND_TIMEOUT)? {
            return Ok(Some((serde_json::from_slice(&json).unwrap_or_default(), key)));
        }
    }
    Ok(None)
}

fn write_claim(
    connection: &mut ValkeyConnection,
    key: &str,
    claim: &ClusterIdentity,
    condition: Option<&str>,
) -> Result<(), FleetError> {
    let arguments = (connection.format_key(key), serde_json::json!(claim).to_string(), condition);
    connection.send_pipeline(redis::pipe().cmd("SET").arg(arguments), COMMAND_TIMEOUT).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_reclaim_emptied_store_before_new_proxies() {
        let failed_at = Instant::now();
        let states = [
            AdmissionState::Admitted,
            AdmissionState::Unverified { last_failure_at: None },
            AdmissionState::Unverified { last_failure_at: Some(failed_at) },
            AdmissionState::Rejected,
        ];
        let evaluate_states = |elapsed| states.map(|state| state.can_use_unclaimed_fleet(failed_at + elapsed));
        assert_eq!(evaluate_states(RECLAIM_PERIOD / 2), [true, true, false, false]);
        assert_eq!(evaluate_states(RECLAIM_PERIOD), [true, true, true, false]);
    }
}
