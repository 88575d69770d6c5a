//! Restricts a view to one tenant or client. A tenant's token sees nothing but the result.

use std::collections::HashSet;
use std::sync::Arc;

use weir_meter::shorten_name;
use weir_quota::{BucketId, Mode, QuotaSubject, Quotas};

use super::search::matches_rule_name;
use super::snapshot::Snapshot;
use super::view::{FleetView, Member};
use super::{ClusterState, FlowStatus};
use crate::overload::OverloadedBroker;

/// Literal names. `None` selects every value.
#[derive(Default, Clone, Copy, PartialEq)]
pub(super) struct Selection<'a> {
    pub tenant: Option<&'a str>,
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
}

impl Selection<'_> {
    /// Hides the proxies that carry no selected client, because a sidecar's name identifies its application.
    pub fn restrict_view(self, view: FleetView, quotas: &Quotas) -> FleetView {
        if self == Self::default() {
            return view;
        }
        let budget_ids = self.collect_budget_ids(&view, quotas);
        let restrict_member = |member: &Member| {
            let report = member.report.clone().map(|snapshot| Arc::new(self.restrict_snapshot(&snapshot, &budget_ids)));
            let has_clients = report.as_ref().is_ok_and(|report| !report.clients.is_empty() || !report.load.is_empty());
            Member { report, is_hidden: !has_clients, ..member.clone() }
        };
        let members = view.members.iter().map(restrict_member).collect();
        FleetView { members, is_selection: true, ..view }
    }

    pub fn restrict_cluster_state(self, cluster: &mut ClusterState) {
        if self != Self::default() {
            // One client's traffic is not its tenant's.
            let is_whole_tenant = self.user.is_none() && self.client_id.is_none();
            cluster.tenants.list.retain(|tenant| is_whole_tenant && self.tenant == Some(&tenant.name));
            cluster.disks.limits.clear();
        }
    }

    /// Includes the budgets of a named client that is idle, since other clients may be using them.
    fn collect_budget_ids(self, view: &FleetView, quotas: &Quotas) -> HashSet<BucketId> {
        let flows =
            view.iter_snapshots().flat_map(|(_, snapshot)| &snapshot.clients).filter(|flow| self.has_flow(flow));
        let mut clients: HashSet<_> = flows.clone().map(FlowStatus::get_client_key).collect();
        // A topic's budget includes the traffic of other tenants.
        let topics: HashSet<_> = flows.filter(|_| self.tenant.is_none()).flat_map(|flow| &flow.topics).collect();
        clients.extend(self.user.zip(self.client_id));
        let clients =
            clients.into_iter().map(|(user, client_id)| QuotaSubject::Client { user, client_id: client_id.as_bytes() });
        // A client that has been moved to another tenant is charged to that tenant's share.
        let clients = clients.filter(|client| self.has_tenant(&quotas.find_tenant(*client).unwrap_or_default()));
        let subjects = clients.chain(topics.into_iter().map(|topic| QuotaSubject::Topic(topic.as_bytes())));
        let budgets = subjects.flat_map(|subject| Mode::ALL.map(|mode| quotas.list_budgets(mode, subject)));
        budgets.flatten().map(|(id, _)| id).collect()
    }

    fn restrict_snapshot(self, snapshot: &Snapshot, budget_ids: &HashSet<BucketId>) -> Snapshot {
        let load = clone_matching(&snapshot.load, |load| self.has_client(&load.tenant, &load.user, &load.client_id));
        let matches_pattern = |name: Option<&str>, pattern| name.is_none_or(|name| matches_rule_name(pattern, name));
        let findings = snapshot.findings.iter().filter(|finding| {
            self.has_tenant(&finding.tenant)
                && matches_pattern(self.user, &finding.user)
                && matches_pattern(self.client_id, &finding.client_id)
        });
        let restrict_overload = |broker: &OverloadedBroker| OverloadedBroker {
            broker: broker.broker.clone(),
            clients: clone_matching(&broker.clients, |client| {
                self.has_client(&client.tenant, &client.user, &client.client_id)
            }),
            more_slowed_clients: 0,
            waiting_requests: 0,
            ..*broker
        };
        Snapshot {
            health: snapshot.health.clone(),
            connection_count: load.iter().fold(0, |sum, load| load.connections.saturating_add(sum)),
            clients: clone_matching(&snapshot.clients, |flow| self.has_flow(flow)),
            // A topic's rate includes the traffic of all clients.
            topics: Vec::new(),
            limits: snapshot.limits.iter().filter_map(|limit| limit.select_budgets(budget_ids)).collect(),
            load,
            findings: findings.cloned().collect(),
            brokers: snapshot.brokers.clone(),
            overloads: snapshot.overloads.iter().map(restrict_overload).collect(),
        }
    }

    fn has_flow(self, flow: &FlowStatus) -> bool {
        self.has_client(&flow.tenant, &flow.user, &flow.client_id)
    }

    fn has_client(self, tenant: &str, user: &str, client_id: &str) -> bool {
        self.has_tenant(tenant) && is_selected(self.user, user) && is_selected(self.client_id, client_id)
    }

    fn has_tenant(self, tenant: &str) -> bool {
        is_selected(self.tenant, tenant)
    }
}

/// `name` may be one that the meter has shortened.
fn is_selected(selected_name: Option<&str>, name: &str) -> bool {
    selected_name.is_none_or(|selected_name| selected_name == name || shorten_name(selected_name.as_bytes()) == name)
}

fn clone_matching<T: Clone>(entries: &[T], is_match: impl Fn(&T) -> bool) -> Vec<T> {
    entries.iter().filter(|entry| is_match(entry)).cloned().collect()
}
