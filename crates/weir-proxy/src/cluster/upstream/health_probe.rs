//! Sends ApiVersions to brokers that have been silent, so that the status can tell an idle broker from a frozen one.
//!
//! It does so only while this proxy's status is being requested. A fleet of idle sidecars would otherwise use up a
//! broker's connection rate.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use weir_meter::BrokerState;

use super::connect::{Result, connect_broker, race_attempts, request_api_versions, run_broker_operation};
use super::login::wait_for_connect_slot;
use crate::clock;
use crate::cluster::ClusterContext;
use crate::settings::HostPort;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
const MIN_SILENCE: Duration = Duration::from_secs(2);
const MAX_PROBES_PER_ROUND: usize = 8;
/// Allows for a TLS handshake, and for skipping a bootstrap address.
const CONNECT_TIME: Duration = Duration::from_millis(500);

/// Never returns.
pub(crate) async fn run_health_probes(context: Arc<ClusterContext>) {
    let (mut probes, mut probed_ids) = (JoinSet::new(), HashSet::new());
    loop {
        sleep(ROUND_INTERVAL).await;
        while let Some(Ok(broker_id)) = probes.try_join_next() {
            probed_ids.remove(&broker_id);
        }
        if !context.meter.take_probe_round() {
            continue;
        }
        let broker_ids = select_inactive_brokers(context.meter.list_broker_states()).into_iter();
        for broker_id in broker_ids.filter(|broker_id| probed_ids.insert(*broker_id)).take(MAX_PROBES_PER_ROUND) {
            let context = Arc::clone(&context);
            probes.spawn(async move {
                let addresses = list_addresses(&context, broker_id);
                if !addresses.is_empty() {
                    let attempts = addresses.into_iter().map(|address| probe_address(Arc::clone(&context), address));
                    _ = observe_attempt(&context, broker_id, true, race_attempts(attempts)).await;
                }
                broker_id
            });
        }
    }
}

/// Reports the wait for `attempt`, and its result, as the state of the broker. `has_response` is true if success implies
/// a response: the kernel accepts connections for a frozen broker.
pub(super) async fn observe_attempt<T>(
    context: &ClusterContext,
    broker_id: Option<i32>,
    has_response: bool,
    attempt: impl Future<Output = Result<T>>,
) -> Result<T> {
    let broker = context.meter.get_broker_meter(broker_id);
    let tracker = broker.create_tracker();
    // With IAM, an attempt also waits for credentials and for MSK's connection rate limit.
    tracker.publish_times(context.aws_identity.is_none().then(|| clock::now() + CONNECT_TIME), None);
    let (result, now) = (attempt.await, clock::now());
    tracker.publish_times(None, (has_response && result.is_ok()).then_some(now));
    broker.set_failed_at(result.is_err().then_some(now));
    result
}

/// Returns the silent brokers that have connections, with the longest silence first. Without any connection, it returns
/// the bootstrap addresses. The registry's other brokers may have left the cluster.
fn select_inactive_brokers(mut states: Vec<BrokerState>) -> Vec<Option<i32>> {
    let is_silent = |state: &BrokerState| state.response_age.is_none_or(|age| age >= MIN_SILENCE);
    if states.iter().all(|state| state.connection_count == 0 && is_silent(state)) {
        return vec![None];
    }
    states.retain(|state| state.connection_count > 0 && is_silent(state));
    states.sort_by_key(|state| std::cmp::Reverse(state.response_age.unwrap_or(Duration::MAX)));
    states.into_iter().map(|state| state.broker_id).collect()
}

fn list_addresses(context: &ClusterContext, broker_id: Option<i32>) -> Vec<HostPort> {
    let brokers =
        context.registry.list_brokers().into_iter().filter(|(id, _)| broker_id.is_none_or(|other| other == *id));
    let bootstrap_addresses = context.settings.bootstrap_addresses.iter().filter(|_| broker_id.is_none());
    bootstrap_addresses.cloned().chain(brokers.map(|(_, address)| address)).collect()
}

/// A broker responds to ApiVersions before a login.
async fn probe_address(context: Arc<ClusterContext>, address: HostPort) -> Result<()> {
    if context.aws_identity.is_some() {
        wait_for_connect_slot(&context, &address).await?;
    }
    let mut stream = connect_broker(&context, &address, None).await?;
    run_broker_operation(&address, request_api_versions(&mut stream)).await.map(drop)
}
