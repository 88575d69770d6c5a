//! The state of each broker, as the proxies observe it, and of its log directories.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{BrokerState, Meter};
use weir_overload::disk::DirectoryReport;
use weir_quota::Mode;

use super::view::{FleetView, Member};
use super::{State, format_millis};
use crate::overload::OverloadedBroker;

const LATENCY_THRESHOLD_SECONDS: f64 = 0.25;
/// A response that is overdue for less time is left to the latency.
const MIN_STALL_TIME: Duration = Duration::from_secs(1);
/// It exceeds the silence after which a broker is probed.
const MAX_RESPONSE_AGE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BrokerStatus {
    /// The broker's id, or `bootstrap` for connections whose broker is not known.
    pub name: String,
    pub state: State,
    pub text: String,
    /// The highest recent latency that any proxy measures. It excludes throttling and a fetch's `max_wait_ms`.
    pub latency_seconds: Option<f64>,
    /// If true, `overloaded_brokers` has the details.
    pub is_overloaded: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DiskStatus {
    pub broker: String,
    pub path: String,
    pub total_bytes: u64,
    pub usable_bytes: u64,
    /// Null if the directory is not growing.
    pub seconds_until_full: Option<u64>,
    pub is_filling: bool,
}

/// One proxy's observation of a broker.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct BrokerSnapshot {
    pub name: String,
    pub latency_seconds: Option<f64>,
    /// How long requests have been overdue without any response.
    pub stall_seconds: Option<f64>,
    /// Whether connecting or logging in fails.
    pub is_failing: bool,
    /// Whether it has responded recently.
    pub is_responding: bool,
}

impl BrokerSnapshot {
    pub fn list_brokers(meter: &Meter) -> Vec<Self> {
        let to_snapshot = |BrokerState { name, latency_seconds, overdue_time, is_failing, response_age, .. }| {
            let overdue_seconds = (overdue_time >= MIN_STALL_TIME).then_some(overdue_time.as_secs_f64());
            // A broker that responds to other requests is slow, not stalled.
            let stall_seconds = overdue_seconds.filter(|_| response_age.is_none_or(|age| age >= MIN_STALL_TIME));
            let latency_seconds = latency_seconds.into_iter().chain(overdue_seconds).reduce(f64::max);
            let is_responding = response_age.is_some_and(|age| age <= MAX_RESPONSE_AGE);
            Self { name, latency_seconds, stall_seconds, is_failing, is_responding }
        };
        meter.list_broker_states().into_iter().map(to_snapshot).collect()
    }
}

impl From<&DirectoryReport> for DiskStatus {
    fn from(directory: &DirectoryReport) -> Self {
        let DirectoryReport { total_bytes, usable_bytes, seconds_until_full, is_filling, .. } = *directory;
        let (broker, path) = (directory.broker_id.to_string(), directory.path.clone());
        Self { broker, path, total_bytes, usable_bytes, seconds_until_full, is_filling }
    }
}

/// Returns one entry per broker: the slow ones first, with overloaded ones before others, and then by latency.
pub(super) fn merge_brokers(view: &FleetView, overloads: &[OverloadedBroker]) -> Vec<BrokerStatus> {
    let mut observations: BTreeMap<_, _> = overloads.iter().map(|overload| (&overload.broker, Vec::new())).collect();
    for (member, snapshot) in view.iter_snapshots() {
        snapshot.brokers.iter().for_each(|broker| observations.entry(&broker.name).or_default().push((member, broker)));
    }
    let mut brokers = Vec::from_iter(observations.into_iter().map(|(name, observations)| {
        build_broker_status(view, name, &observations, overloads.iter().find(|overload| overload.broker == *name))
    }));
    let get_rank = |broker: &BrokerStatus| (broker.state == State::Slowing, broker.is_overloaded);
    let get_latency = |broker: &BrokerStatus| broker.latency_seconds.unwrap_or(0.0);
    brokers.sort_by(|left, right| {
        get_rank(right).cmp(&get_rank(left)).then(get_latency(right).total_cmp(&get_latency(left)))
    });
    brokers
}

fn build_broker_status(
    view: &FleetView,
    name: &str,
    observations: &[(&Member, &BrokerSnapshot)],
    overload: Option<&OverloadedBroker>,
) -> BrokerStatus {
    let find_max = |get_seconds: fn(&BrokerSnapshot) -> Option<f64>| {
        observations.iter().filter_map(|(_, broker)| get_seconds(broker)).reduce(f64::max)
    };
    let locate = |is_affected: fn(&BrokerSnapshot) -> bool| {
        let members =
            Vec::from_iter(observations.iter().filter(|(_, broker)| is_affected(broker)).map(|(member, _)| *member));
        (!members.is_empty()).then(|| view.describe_location(&members))
    };
    let subject = if name == "bootstrap" { "The bootstrap broker".into() } else { format!("Broker {name}") };
    let latency_seconds = find_max(|broker| broker.latency_seconds);
    let is_slow = |broker: &BrokerSnapshot| broker.latency_seconds >= Some(LATENCY_THRESHOLD_SECONDS);
    let (state, text) = if let Some(location) = locate(|broker| broker.stall_seconds.is_some()) {
        let seconds = find_max(|broker| broker.stall_seconds).unwrap_or_default();
        (State::Slowing, format!("{subject} has not responded for {seconds:.0} s{location}."))
    } else if let Some(location) = locate(|broker| broker.is_failing) {
        (State::Slowing, format!("{subject} is unreachable, or refuses weir's login{location}. Run weir doctor."))
    } else if let Some(overload) = overload {
        (State::Slowing, overload.describe_overload())
    } else if let Some((location, latency)) = locate(is_slow).zip(latency_seconds) {
        (State::Slowing, format!("{subject} is taking {} to respond{location}.", format_millis(latency)))
    } else if observations.iter().any(|(_, broker)| broker.is_responding) {
        (State::Ok, format!("{subject} is responding."))
    } else {
        (State::Unknown, format!("{subject} has not been sent a request recently."))
    };
    BrokerStatus { name: name.into(), state, text, latency_seconds, is_overloaded: overload.is_some() }
}

/// Describes the log directory with the least time until full, if it is filling.
pub(super) fn describe_filling_disk(status: &weir_meter::DiskStatus, hides_topics: bool) -> Option<String> {
    let directory = status.directories.first().filter(|directory| directory.is_filling)?;
    let percentage = 100.0 * directory.usable_bytes as f64 / directory.total_bytes.max(1) as f64;
    let time = match directory.seconds_until_full {
        Some(seconds @ ..120) => format!(", and will be full in {seconds} s"),
        Some(seconds) => format!(", and will be full in {} min", seconds / 60),
        None => String::new(),
    };
    let effect = match &status.limits[..] {
        _ if hides_topics => String::new(),
        [] => " The disk guard limits no topic.".into(),
        [first, others @ ..] => {
            let verb = if first.mode == Mode::Shadow { "would limit" } else { "limits" };
            let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
            format!(" The disk guard {verb} topic {:?}{others}.", first.topic)
        }
    };
    Some(format!("The disk of broker {} is {percentage:.0}% free{time}.{effect}", directory.broker_id))
}
