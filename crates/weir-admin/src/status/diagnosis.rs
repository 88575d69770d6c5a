//! Whether quotas, a proxy or a broker is slowing clients. The answer is no only if every proxy has shown that.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::DiskStatus;

use super::brokers::{BrokerStatus, describe_filling_disk};
use super::flows::{FlowStatus, count_clients};
use super::members::{PROBLEMS, SUSPENSION, describe_problem};
use super::view::FleetView;

/// In ascending order of severity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// weir has checked, and has found no problem.
    Ok,
    /// weir lacks the data for an answer.
    #[default]
    Unknown,
    /// No client is slowed, but something needs attention.
    Warning,
    Slowing,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Verdict)]
pub struct Diagnosis {
    /// `quota`, `proxy` or `broker`.
    pub part: String,
    #[serde(default)]
    pub state: State,
    /// True if `state` is `slowing`. False does not imply `ok`.
    pub is_slowing_clients: bool,
    pub text: String,
}

impl Diagnosis {
    /// If `view` lacks proxies, `Ok` becomes `Unknown`, and the text states why.
    fn new(part: &str, view: &FleetView, state: State, text: String) -> Self {
        let (state, text) = match view.describe_missing_proxies() {
            Some(cause) if state <= State::Unknown => (State::Unknown, format!("{cause} {text}")),
            _ => (state, text),
        };
        Self { part: part.into(), state, is_slowing_clients: state == State::Slowing, text }
    }
}

/// If `is_filtered`, `clients` has only those that match a search or a selection. `has_hidden_topics` means that a
/// throttled client may use a matching topic that its list omits.
pub(super) fn diagnose_quotas(
    view: &FleetView,
    clients: &[FlowStatus],
    is_filtered: bool,
    has_hidden_topics: bool,
) -> Diagnosis {
    let format_clients = |count| format_count(count, "client", "clients");
    let shadow_text = match count_clients(clients.iter().filter(|client| client.shadow_throttled_by.is_some())) {
        0 => String::new(),
        count => format!(" Shadow rules would throttle {}.", format_clients(count)),
    };
    let healths = || view.iter_snapshots().map(|(_, snapshot)| &snapshot.health);
    let suspension = describe_problem(view, SUSPENSION, view.iter_snapshots());
    let is_all_suspended = healths().all(|health| health.are_quotas_suspended);
    let may_hide_matches = has_hidden_topics || healths().any(|health| health.has_unnamed_clients);
    let (state, text) = match count_clients(clients.iter().filter(|client| client.is_throttled_by_quota())) {
        count if count > 0 && !is_all_suspended => {
            (State::Slowing, format!("Quotas are throttling {}.{shadow_text}", format_clients(count)))
        }
        _ if let Some(text) = suspension => (State::Warning, text),
        _ if !is_filtered => (State::Ok, format!("No client is throttled.{shadow_text}")),
        _ if clients.is_empty() => (State::Unknown, "No client with recent Produce or Fetch traffic matches.".into()),
        _ if may_hide_matches => {
            (State::Unknown, "No listed match is throttled, but some clients or their topics are not listed.".into())
        }
        _ => (State::Ok, format!("No matching client is throttled.{shadow_text}")),
    };
    Diagnosis::new("quota", view, state, text)
}

pub(super) fn diagnose_proxies(view: &FleetView) -> Diagnosis {
    let snapshots = view.iter_visible_snapshots();
    let problems = PROBLEMS.into_iter().filter(|(_, state, _)| *state == State::Slowing);
    let mut sentences =
        Vec::from_iter(problems.filter_map(|problem| describe_problem(view, problem, snapshots.clone())));
    let max_lag = snapshots.clone().filter_map(|(_, snapshot)| snapshot.health.worker_lag_seconds).reduce(f64::max);
    let state = match snapshots.count() {
        _ if !sentences.is_empty() => State::Slowing,
        0 => State::Unknown,
        _ => State::Ok,
    };
    sentences.extend(match max_lag {
        Some(lag) if view.is_fleet => Some(format!("Worker lag is at most {}.", format_millis(lag))),
        Some(lag) => Some(format!("Worker lag is {}.", format_millis(lag))),
        None if state == State::Unknown => Some("No proxy has reported on these clients.".into()),
        None => (state == State::Ok).then(|| "Worker threads are idle.".into()),
    });
    Diagnosis::new("proxy", view, state, sentences.join(" "))
}

/// `brokers` has the worst state first, and the highest latency first among equal states.
pub(super) fn diagnose_brokers(view: &FleetView, brokers: &[BrokerStatus], disks: &DiskStatus) -> Diagnosis {
    let slow_count = brokers.iter().filter(|broker| broker.state == State::Slowing).count();
    // A broker that no client is using has an unknown state, and slows no client.
    let (mut state, mut text) = match brokers.iter().find(|broker| broker.state != State::Unknown) {
        Some(broker) if slow_count > 1 => {
            (broker.state, format!("{} Other affected brokers: {}.", broker.text, slow_count - 1))
        }
        Some(BrokerStatus { state: State::Ok, name, latency_seconds: Some(latency), .. }) => {
            (State::Ok, format!("Broker {name} has the highest latency: {}.", format_millis(*latency)))
        }
        Some(broker) => (broker.state, broker.text.clone()),
        None => (State::Unknown, "No broker has been sent a request recently.".into()),
    };
    if let Some(disk_text) = describe_filling_disk(disks, view.is_selection) {
        (state, text) = (state.max(State::Warning), format!("{text} {disk_text}"));
    }
    Diagnosis::new("broker", view, state, text)
}

pub(crate) fn format_count(count: usize, singular: &str, plural: &str) -> String {
    format!("{count} {}", if count == 1 { singular } else { plural })
}

pub(crate) fn format_millis(seconds: f64) -> String {
    format!("{:.*} ms", usize::from(seconds < 0.01), seconds * 1000.0)
}
