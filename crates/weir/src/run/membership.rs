//! The thread that verifies that the fleet belongs to this proxy's Kafka cluster, and publishes its member record.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weir_meter::Meter;
use weir_proxy::ClusterObserver;
use weir_quota::ALLOCATION_INTERVAL;
use weir_store::{
    ClusterClaim, ClusterIdentity, Disagreement, FleetStore, MEMBER_ATTRIBUTES, MemberRecord, MemberRegistry,
};

use super::supervisor::StopSignal;
use crate::config::Config;
use crate::config_digest::compute_config_digest;

/// Short, because every other connection to the store waits for the first admission result.
const DISCOVERY_POLL_INTERVAL: Duration = Duration::from_millis(10);
const VERIFICATION_INTERVAL: Duration = Duration::from_secs(1);

pub struct Membership {
    claim: ClusterClaim,
    registry: MemberRegistry,
    /// The config watcher replaces it after each reload.
    pub config_digest: Arc<Mutex<String>>,
}

impl Membership {
    /// Call it before any other use of `fleet`, which then waits for [`Self::maintain_membership`] to admit this proxy.
    pub fn new(fleet: &FleetStore, record: MemberRecord, config: &Config) -> Self {
        let registry = MemberRegistry::new(fleet, record);
        let config_digest = Arc::new(compute_config_digest(&config.quotas).into());
        Self { claim: ClusterClaim::require_admission(fleet), registry, config_digest }
    }

    pub fn maintain_membership(mut self, cluster: &ClusterObserver, meter: &Meter, stop: &StopSignal) {
        export_disagreements(meter, Default::default());
        while cluster.is_initial_discovery_pending() && !stop.wait_timeout(DISCOVERY_POLL_INTERVAL) {}
        while !stop.is_set() {
            let identity =
                ClusterIdentity { cluster_id: cluster.get_cluster_id(), addresses: cluster.list_addresses() };
            self.claim.verify_claim(&identity, cluster.has_reached_cluster(), Instant::now());
            let config_digest = self.config_digest.lock().clone();
            match self.registry.publish_record(&config_digest, Instant::now()) {
                Ok(Some(disagreements)) => export_disagreements(meter, disagreements),
                Ok(None) => {}
                Err(cause) => tracing::debug!(cause = cause.to_string(), "cannot publish the member record"),
            }
            // While the id is unknown, the first client may reveal it at any time.
            let is_settled = self.claim.has_admission_result() && identity.cluster_id.is_some();
            stop.wait_timeout(if is_settled { VERIFICATION_INTERVAL } else { ALLOCATION_INTERVAL });
        }
    }
}

pub fn build_member_record(config: &Config) -> MemberRecord {
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let name = format!("{}:{}", host_name.trim(), config.proxy.listen.port());
    MemberRecord::new(name, env!("CARGO_PKG_VERSION").into())
}

fn export_disagreements(meter: &Meter, disagreements: [Disagreement; 2]) {
    for (attribute, Disagreement { proxy_count, age }) in MEMBER_ATTRIBUTES.into_iter().zip(disagreements) {
        meter.health.set_fleet_disagreement(attribute, proxy_count, age);
    }
}
