//! The clients in `/v1/status`, ranked by the broker time that they are estimated to cost.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{ActiveClient, Activity, RequestKind};

use super::merge::{compute_weighted_mean, merge_by_key};

/// Rates are per second.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct ClientLoad {
    /// Clients that have disconnected, and whose names differ only in generated words, share an entry with a `*`.
    pub user: String,
    pub client_id: String,
    pub tenant: String,
    /// The library and the address of one of its connections.
    pub library: Option<String>,
    pub address: Option<String>,
    /// The estimated percentage of one broker thread's time, summed over all brokers.
    pub broker_percentage: f32,
    pub produce_request_rate: f32,
    pub fetch_request_rate: f32,
    pub metadata_request_rate: f32,
    pub offset_commit_rate: f32,
    pub group_join_rate: f32,
    pub other_request_rate: f32,
    pub producer_id_rate: f32,
    pub connection_creation_rate: f32,
    pub connections: u32,
    /// The mean size of a sample of its record batches.
    pub batch_bytes: Option<f32>,
}

pub(super) fn build_client_load(ActiveClient { user, client_id, tenant, activity }: ActiveClient) -> ClientLoad {
    let origin = activity.origins[RequestKind::Other].as_deref();
    ClientLoad {
        user: user.into(),
        client_id: client_id.into(),
        tenant: tenant.into(),
        library: origin.map(|origin| origin.library.to_string()).filter(|library| !library.is_empty()),
        address: origin.map(|origin| origin.address.to_string()),
        broker_percentage: activity.estimate_broker_percentage(),
        produce_request_rate: activity.get_request_rate(RequestKind::Produce),
        fetch_request_rate: activity.get_request_rate(RequestKind::Fetch),
        metadata_request_rate: activity.get_request_rate(RequestKind::Metadata),
        offset_commit_rate: activity.get_request_rate(RequestKind::OffsetCommit),
        group_join_rate: activity.get_request_rate(RequestKind::GroupJoin),
        other_request_rate: activity.get_request_rate(RequestKind::Other),
        producer_id_rate: activity.rates[Activity::ProducerIds],
        connection_creation_rate: activity.rates[Activity::Connections],
        connections: activity.open_connections[RequestKind::Other],
        batch_bytes: activity.compute_batch_bytes(),
    }
}

/// Returns one entry per client, by descending broker time.
pub(super) fn merge_loads<'a>(loads: impl Iterator<Item = &'a ClientLoad>) -> Vec<ClientLoad> {
    let mut loads = merge_by_key(loads, |load| (&load.user, &load.client_id, &load.tenant), ClientLoad::add_load);
    loads.sort_by(|left, right| right.broker_percentage.total_cmp(&left.broker_percentage));
    loads
}

impl ClientLoad {
    fn add_load(&mut self, other: &Self) {
        self.batch_bytes =
            compute_weighted_mean([&*self, other].map(|load| (load.batch_bytes, load.produce_request_rate)));
        self.broker_percentage += other.broker_percentage;
        self.produce_request_rate += other.produce_request_rate;
        self.fetch_request_rate += other.fetch_request_rate;
        self.metadata_request_rate += other.metadata_request_rate;
        self.offset_commit_rate += other.offset_commit_rate;
        self.group_join_rate += other.group_join_rate;
        self.other_request_rate += other.other_request_rate;
        self.producer_id_rate += other.producer_id_rate;
        self.connection_creation_rate += other.connection_creation_rate;
        self.connections = self.connections.saturating_add(other.connections);
    }
}
