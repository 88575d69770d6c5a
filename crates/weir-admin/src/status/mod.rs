//! The `/v1/status` response: rates, limits and throttled clients over the last few seconds, for a fleet or one proxy.
//!
//! ```text
//! meter ─▶ snapshot ─▶ source ─▶ fleet store ─▶ source ─▶ view ─▶ selection ─▶ merged lists ─▶ diagnoses
//!          (each proxy, once a second)          (the proxy that is asked)
//! ```

mod brokers;
mod diagnosis;
mod flows;
mod fuzzing;
mod history;
mod limits;
mod load;
mod members;
mod merge;
pub(crate) mod route;
mod search;
mod selection;
mod snapshot;
mod source;
mod tenants;
mod view;

#[cfg(test)]
mod tests;

pub use brokers::{BrokerStatus, DiskStatus};
pub use diagnosis::{Diagnosis, State};
pub(crate) use diagnosis::{format_count, format_millis};
pub use flows::{FlowStatus, LimitKind, ThrottleCause};
pub use fuzzing::{encode_snapshot, merge_snapshots};
pub use limits::{LimitStatus, LimitTarget};
pub use load::ClientLoad;
pub use members::{MemberStatus, Notice};
pub(crate) use merge::merge_by_key;
use search::Search;
use serde::{Deserialize, Serialize};
use snapshot::Snapshot;
pub use source::StatusSource;
pub use tenants::{TenantRate, TenantStatus};
use utoipa::ToSchema;
use view::FleetView;
use weir_quota::Tenants;

use crate::findings::{self, FindingStatus};
use crate::overload::OverloadedBroker;

/// Each `more_` field counts the matching entries that the `limit` parameter omits from a list.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Status {
    /// One entry each for the quota, the proxy and the broker, in that order.
    pub verdicts: Vec<Diagnosis>,
    /// Conditions that need attention although they may slow no client, and the proxies that the status lacks.
    pub notices: Vec<Notice>,
    /// True if the status is the sum over a fleet, and false if it covers one proxy.
    pub is_fleet: bool,
    /// True if quotas are suspended on any proxy that the status covers.
    pub is_suspended: bool,
    pub connections: i64,
    /// Bytes per second.
    pub produce_rate: f32,
    /// Bytes per second.
    pub fetch_rate: f32,
    /// The number of proxies in the fleet. Null outside a fleet.
    pub proxies: Option<usize>,
    /// Proxies with problems are listed first.
    pub members: Vec<MemberStatus>,
    pub more_members: usize,
    /// Limits that are throttling are listed first, then those with high utilization.
    pub limits: Vec<LimitStatus>,
    pub more_limits: usize,
    pub tenants: Vec<TenantStatus>,
    pub more_tenants: usize,
    /// One entry per client and direction. Throttled ones are listed first.
    pub clients: Vec<FlowStatus>,
    pub more_clients: usize,
    pub topics: Vec<FlowStatus>,
    pub more_topics: usize,
    /// The clients that cost the brokers most time, first.
    pub load: Vec<ClientLoad>,
    pub more_load: usize,
    /// Those that are not contained are listed first. Absent if the proxy's version has no findings.
    pub findings: Option<Vec<FindingStatus>>,
    pub more_findings: usize,
    pub brokers: Vec<BrokerStatus>,
    pub overloaded_brokers: Vec<OverloadedBroker>,
    /// Log directories, as far as the disk guard can read them. Those that are filling are listed first.
    pub disks: Vec<DiskStatus>,
    pub more_disks: usize,
}

/// What a status takes from the proxy that is asked, because it is equal on all of them.
#[derive(Default)]
struct ClusterState {
    tenants: Tenants,
    disks: weir_meter::DiskStatus,
}

/// Each list has at most `max_entries` entries that match `search`. Totals cover all of `view`.
fn build_status(view: &FleetView, cluster: &ClusterState, search: &Search, max_entries: usize) -> Status {
    let snapshots: Vec<&Snapshot> = view.iter_snapshots().map(|(_, snapshot)| snapshot).collect();
    let mut clients = flows::merge_flows(snapshots.iter().flat_map(|snapshot| &snapshot.clients));
    let mut topics = flows::merge_flows(snapshots.iter().flat_map(|snapshot| &snapshot.topics));
    let mut limits = limits::merge_limits(&snapshots, view.is_fleet);
    let mut tenants = tenants::build_tenant_statuses(&cluster.tenants, &clients, &limits);
    let mut load = load::merge_loads(snapshots.iter().flat_map(|snapshot| &snapshot.load));
    let mut findings = findings::merge_findings(snapshots.iter().flat_map(|snapshot| &snapshot.findings));
    let overloaded_brokers = OverloadedBroker::merge_all(snapshots.iter().flat_map(|snapshot| &snapshot.overloads));
    let brokers = brokers::merge_brokers(view, &overloaded_brokers);
    let [produce_rate, fetch_rate] = flows::sum_byte_rates(&clients);

    topics.retain(|topic| search.matches_flow(topic));
    let may_hide_match = |client: &FlowStatus| client.is_throttled_by_quota() && client.has_more_topics;
    let has_hidden_topics = !topics.is_empty() && clients.iter().any(may_hide_match);
    clients.retain(|client| search.matches_flow(client));
    search.retain_limits(&mut limits, &clients);
    search.retain_tenants(&mut tenants, &clients);
    search.retain_load(&mut load, &clients);
    findings.retain(|finding| search.matches_finding(finding));
    let verdicts = vec![
        diagnosis::diagnose_quotas(view, &clients, view.is_selection || !search.is_empty(), has_hidden_topics),
        diagnosis::diagnose_proxies(view),
        diagnosis::diagnose_brokers(view, &brokers, &cluster.disks),
    ];

    let mut members = members::build_member_statuses(view, search);
    let mut disks = Vec::from_iter(cluster.disks.directories.iter().map(DiskStatus::from));
    Status {
        verdicts,
        notices: members::build_notices(view),
        is_fleet: view.is_fleet,
        is_suspended: snapshots.iter().any(|snapshot| snapshot.health.are_quotas_suspended),
        connections: snapshots.iter().map(|snapshot| i64::from(snapshot.connection_count)).sum(),
        produce_rate,
        fetch_rate,
        proxies: view.fleet_size,
        more_members: truncate_list(&mut members, max_entries),
        members,
        more_limits: truncate_list(&mut limits, max_entries),
        limits,
        more_tenants: truncate_list(&mut tenants, max_entries),
        tenants,
        more_clients: truncate_list(&mut clients, max_entries),
        clients,
        more_topics: truncate_list(&mut topics, max_entries),
        topics,
        more_load: truncate_list(&mut load, max_entries),
        load,
        more_findings: truncate_list(&mut findings, max_entries),
        findings: Some(findings),
        brokers,
        overloaded_brokers,
        more_disks: truncate_list(&mut disks, max_entries),
        disks,
    }
}

/// Returns the number of entries removed.
fn truncate_list<T>(list: &mut Vec<T>, max_entries: usize) -> usize {
    list.drain(max_entries.min(list.len())..).count()
}
