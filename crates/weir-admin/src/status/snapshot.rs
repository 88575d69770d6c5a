//! One proxy's last few seconds, and the encoding in which it publishes them: JSON, compressed with LZ4.
//!
//! Proxies of different versions read each other's snapshots. A new field needs a default, and none may be removed.

use lz4_flex::block;
use serde::{Deserialize, Serialize};
use weir_meter::{Meter, OVERFLOW_NAME};
use weir_quota::Quotas;

use super::brokers::BrokerSnapshot;
use super::flows::{FlowStatus, merge_flows};
use super::limits::LimitSnapshot;
use super::load::{ClientLoad, build_client_load, merge_loads};
use super::members::ProxyHealth;
use crate::findings::{FindingStatus, build_finding_status};
use crate::overload::OverloadedBroker;

/// The entries that a proxy publishes in each list.
pub(super) const MAX_PUBLISHED_ENTRIES: usize = 5000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub health: ProxyHealth,
    pub connection_count: u32,
    pub clients: Vec<FlowStatus>,
    pub topics: Vec<FlowStatus>,
    pub limits: Vec<LimitSnapshot>,
    pub load: Vec<ClientLoad>,
    pub findings: Vec<FindingStatus>,
    pub brokers: Vec<BrokerSnapshot>,
    pub overloads: Vec<OverloadedBroker>,
}

impl Snapshot {
    pub fn from_meter(meter: &Meter, quotas: &Quotas) -> Self {
        let (overload_mode, overload_reports) = meter.build_overload_reports();
        let overloads = overload_reports.iter().filter(|report| report.is_overloaded);
        let overloads = overloads.map(|report| OverloadedBroker::from_report(report, overload_mode)).collect();
        let (health, brokers) = (meter.health.get_recent_health().into(), BrokerSnapshot::list_brokers(meter));

        let aggregator = meter.lock_aggregator();
        let (topics, clients) =
            aggregator.iter_flows().filter_map(FlowStatus::from_flow).partition(|flow| flow.topic.is_some());
        let limits =
            aggregator.limits.iter().filter(|(name, row)| name.subject != OVERFLOW_NAME && row.budget_count > 0);
        let findings = aggregator.findings.list_findings().into_iter();
        Self {
            health,
            connection_count: meter.health.connections.get().try_into().unwrap_or_default(),
            clients,
            topics,
            limits: limits.filter_map(|(_, row)| LimitSnapshot::from_row(row)).collect(),
            load: aggregator.list_active_clients().into_iter().map(build_client_load).collect(),
            findings: findings.map(|(client, finding)| build_finding_status(client, finding, quotas)).collect(),
            brokers,
            overloads,
        }
    }

    /// Beyond [`MAX_PUBLISHED_ENTRIES`], the smallest flows are summed as `<other>`, so that totals remain exact.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.health.has_unnamed_clients = self.clients.len() > MAX_PUBLISHED_ENTRIES;
        for flows in
            [&mut self.clients, &mut self.topics].into_iter().filter(|flows| flows.len() > MAX_PUBLISHED_ENTRIES)
        {
            *flows = merge_flows(flows.iter());
            flows.iter_mut().skip(MAX_PUBLISHED_ENTRIES).for_each(FlowStatus::remove_names);
            *flows = merge_flows(flows.iter());
            flows.iter_mut().for_each(|flow| flow.proxy_count = 1);
        }
        if self.load.len() > MAX_PUBLISHED_ENTRIES {
            self.load = merge_loads(self.load.iter());
            self.load.truncate(MAX_PUBLISHED_ENTRIES);
        }
        block::compress_prepend_size(&serde_json::to_vec(&self).expect("a snapshot has no map keys"))
    }

    /// Subtracts the uncompressed size from `remaining_bytes`. Returns `None` if it is larger, or `bytes` are invalid.
    pub fn from_bytes(bytes: &[u8], remaining_bytes: &mut usize) -> Option<Self> {
        *remaining_bytes = remaining_bytes.checked_sub(Self::get_decoded_size(bytes))?;
        serde_json::from_slice(&block::decompress_size_prepended(bytes).ok()?).ok()
    }

    pub fn get_decoded_size(bytes: &[u8]) -> usize {
        block::uncompressed_size(bytes).map_or(0, |(size, _)| size)
    }
}
