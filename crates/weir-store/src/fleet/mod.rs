//! The fleet store: Valkey or Redis. It holds counters and records; all decisions are made by the proxies.

mod admission;
mod cluster_claim;
mod cluster_identity;
mod connection;
mod debt_handoff;
mod demand_counters;
mod disagreement;
mod disk_exchange;
mod endpoint;
#[cfg(test)]
mod failover_tests;
mod members;
mod probe;
mod rule_replica;
mod session;
mod status_exchange;
mod token_replica;
mod topology;
mod usage_pages;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

pub use admission::AdmissionError;
use admission::AdmissionGate;
pub use cluster_claim::ClusterClaim;
pub use cluster_identity::ClusterIdentity;
use connection::ValkeyConnection;
pub(crate) use debt_handoff::DebtHandoff;
pub use demand_counters::DemandCounters;
pub use disagreement::Disagreement;
pub use disk_exchange::DiskExchange;
use endpoint::{Endpoint, format_node};
pub use endpoint::{FleetConfigError, PasswordSource};
pub use members::{MEMBER_ATTRIBUTES, MemberRecord, MemberRegistry};
use parking_lot::Mutex;
pub use probe::{ProbeReport, probe_store};
pub(crate) use rule_replica::{PullResult, RuleReplica};
pub use status_exchange::{MemberReport, PublishedStatus, StatusExchange};
pub(crate) use token_replica::TokenReplica;
use topology::Topology;
pub(crate) use usage_pages::FleetPageStore;

/// Also the connect timeout.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(1);
/// Part of every key. It must change when any stored format does.
const FORMAT_VERSION: &str = "v1";
/// The hash of live quotas. See [`RuleReplica`].
const QUOTAS_KEY: &str = "quotas";

/// Connection settings and the key prefix. It does not implement `Debug`, because it holds a password.
#[derive(Clone)]
pub struct FleetStore {
    endpoint: Endpoint,
    topology: Arc<Mutex<Topology>>,
    key_prefix: String,
    gate: Arc<AdmissionGate>,
}

impl FleetStore {
    pub fn new(
        url: &str,
        name: &str,
        password: Option<PasswordSource>,
        ca_pem: Option<Vec<u8>>,
    ) -> Result<Self, FleetConfigError> {
        let mut endpoint = Endpoint::parse(url, ca_pem)?;
        endpoint.password = password;
        let topology = Arc::new(Topology::new(&endpoint.seeds).into());
        Ok(Self { endpoint, topology, key_prefix: format!("{name}:{FORMAT_VERSION}"), gate: Arc::default() })
    }

    /// Treats the hosts in the URL as Sentinels that monitor a primary named `primary_name`.
    pub fn with_sentinels(mut self, primary_name: String) -> Self {
        self.endpoint.sentinel_primary = Some(primary_name);
        self
    }

    /// Logs in with the tokens that `build_source` provides for the user in the URL.
    pub fn with_iam_login(
        mut self,
        build_source: impl FnOnce(&str) -> PasswordSource,
    ) -> Result<Self, FleetConfigError> {
        self.endpoint.password = Some(build_source(self.endpoint.get_iam_user()?));
        Ok(self)
    }

    /// The hosts and ports in the URL, without credentials.
    pub fn address(&self) -> String {
        self.endpoint.seeds.iter().map(format_node).collect::<Vec<_>>().join(",")
    }

    fn format_key(&self, name: impl Display) -> String {
        format!("{}:{name}", self.key_prefix)
    }
}
