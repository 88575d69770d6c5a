//! Which brokers are overloaded, who causes it and who is slowed, for the status response and `explain`.

use std::ops::Add;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_overload::{BrokerReport, ClientReport, OverloadMode};

use crate::status::{format_count, format_millis, merge_by_key};

const MAX_LISTED_CLIENTS: usize = 50;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct OverloadedBroker {
    pub broker: String,
    /// False in shadow mode.
    pub is_enforced: bool,
    /// True if slowing clients did not help, so that it has stopped for a while.
    pub is_backing_off: bool,
    /// The time for which a request waits inside the broker.
    pub queueing_seconds: Option<f64>,
    /// The sum of the proxies' limits on requests in flight.
    pub in_flight_limit: Option<f64>,
    pub waiting_requests: usize,
    /// The heaviest clients and those that waited longest, by descending load.
    pub clients: Vec<OverloadClient>,
    /// The number of slowed clients that `clients` omits.
    pub more_slowed_clients: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct OverloadClient {
    pub user: String,
    pub client_id: String,
    pub tenant: String,
    /// The client's fraction, from 0 to 1, of the estimated broker time of all requests through the fleet.
    pub load: f64,
    pub request_rate: f64,
    /// The mean time for which a request waited in the proxy.
    pub wait_seconds: f64,
    /// Whether its requests wait or, in shadow mode, would.
    pub is_slowed: bool,
}

impl OverloadedBroker {
    pub(crate) fn from_report(report: &BrokerReport, mode: OverloadMode) -> Self {
        let convert_client = |client: &ClientReport| OverloadClient {
            user: client.user.clone(),
            client_id: client.client_id.clone(),
            tenant: client.tenant.clone(),
            load: client.load_fraction,
            request_rate: client.request_rate,
            wait_seconds: client.mean_wait.as_secs_f64(),
            is_slowed: client.is_slowed,
        };
        let listed_count = report.clients.iter().filter(|client| client.is_slowed).count();
        Self {
            broker: report.name.clone(),
            is_enforced: mode == OverloadMode::Enforce,
            is_backing_off: report.is_backing_off,
            queueing_seconds: report.queueing_delay.map(|delay| delay.as_secs_f64()),
            in_flight_limit: report.max_in_flight,
            waiting_requests: report.waiting_requests,
            clients: report.clients.iter().map(convert_client).collect(),
            more_slowed_clients: report.slowed_client_count.saturating_sub(listed_count),
        }
    }

    /// Returns one entry per broker.
    pub(crate) fn merge_all<'a>(brokers: impl Iterator<Item = &'a Self>) -> Vec<Self> {
        let mut brokers = merge_by_key(brokers, |broker| &broker.broker, Self::add_broker);
        for broker in &mut brokers {
            broker.clients = merge_by_key(
                broker.clients.iter(),
                |client| (&client.user, &client.client_id),
                OverloadClient::add_client,
            );
            broker.clients.sort_by(|left, right| right.load.total_cmp(&left.load));
            let omitted_clients = broker.clients.drain(MAX_LISTED_CLIENTS.min(broker.clients.len())..);
            broker.more_slowed_clients += omitted_clients.filter(|client| client.is_slowed).count();
        }
        brokers
    }

    fn add_broker(&mut self, other: &Self) {
        self.is_enforced |= other.is_enforced;
        self.is_backing_off &= other.is_backing_off;
        self.queueing_seconds = self.queueing_seconds.into_iter().chain(other.queueing_seconds).reduce(f64::max);
        self.in_flight_limit = self.in_flight_limit.into_iter().chain(other.in_flight_limit).reduce(Add::add);
        self.waiting_requests += other.waiting_requests;
        self.clients.extend_from_slice(&other.clients);
        self.more_slowed_clients += other.more_slowed_clients;
    }

    /// Returns sentences on the broker's delay, its heaviest client and what overload control does.
    pub(crate) fn describe_overload(&self) -> String {
        let delay = self
            .queueing_seconds
            .map_or_default(|delay| format!("; requests queue in it for {}", format_millis(delay)));
        let cause = self.clients.first().map_or_default(|OverloadClient { user, client_id, load, .. }| {
            format!(" User {user:?} with client.id {client_id:?} causes {:.0}% of its load.", 100.0 * load)
        });
        let slowed_count = self.clients.iter().filter(|client| client.is_slowed).count() + self.more_slowed_clients;
        let clients = format_count(slowed_count, "client", "clients");
        let action = match self.is_enforced {
            _ if self.is_backing_off => "Slowing clients did not help, so other traffic is the likely cause.".into(),
            true => format!("Overload control is slowing {clients}."),
            false => format!("With overload.mode = \"enforce\", it would slow {clients}."),
        };
        format!("Broker {} is overloaded{delay}.{cause} {action}", self.broker)
    }
}

impl OverloadClient {
    fn add_client(&mut self, other: &Self) {
        self.load += other.load;
        self.request_rate += other.request_rate;
        self.wait_seconds = self.wait_seconds.max(other.wait_seconds);
        self.is_slowed |= other.is_slowed;
    }
}

/// Returns a sentence on how an overloaded broker affects the heaviest matching client, or else on the broker.
pub(crate) fn describe_client(
    report: &BrokerReport,
    mode: OverloadMode,
    user: &str,
    client_id: Option<&str>,
) -> String {
    let Some(client) = report
        .clients
        .iter()
        .find(|client| client.user == user && client_id.is_none_or(|name| name == client.client_id))
    else {
        return OverloadedBroker::from_report(report, mode).describe_overload();
    };
    let effect = match mode {
        _ if client.is_exempt => "is exempt".into(),
        _ if !client.is_slowed => "is not slowed".into(),
        OverloadMode::Enforce => format!("waits {} per request", format_millis(client.mean_wait.as_secs_f64())),
        _ => "would be slowed to its fair share in enforce mode".into(),
    };
    let (name, client_id, percentage) = (&report.name, &client.client_id, 100.0 * client.load_fraction);
    format!(
        "Broker {name} is overloaded. The client with client.id {client_id:?} causes {percentage:.0}% of its load, and {effect}."
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn sentences_name_the_broker_the_cause_and_the_effect() {
        let (user, client_id, mean_wait) = ("etl".into(), "job\n".into(), Duration::from_millis(60));
        let client =
            ClientReport { user, client_id, mean_wait, load_fraction: 0.98, is_slowed: true, ..Default::default() };
        let report = BrokerReport {
            name: "2".into(),
            queueing_delay: Some(Duration::from_millis(66)),
            clients: vec![client],
            slowed_client_count: 1,
            ..Default::default()
        };
        assert_eq!(
            describe_client(&report, OverloadMode::Shadow, "other", None),
            "Broker 2 is overloaded; requests queue in it for 66 ms. User \"etl\" with client.id \"job\\n\" causes 98% of \
             its load. With overload.mode = \"enforce\", it would slow 1 client."
        );
        assert_eq!(
            describe_client(&report, OverloadMode::Enforce, "etl", Some("job\n")),
            "Broker 2 is overloaded. The client with client.id \"job\\n\" causes 98% of its load, and waits 60 ms per request."
        );
    }
}
