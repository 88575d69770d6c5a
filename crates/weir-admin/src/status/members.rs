//! The health of each proxy, and notices of the problems that any of them has.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::RecentHealth;

use super::flows::{count_clients, sum_byte_rates};
use super::search::Search;
use super::view::{Absence, FleetView, Member};
use super::{State, format_count};

const WORKER_LAG_THRESHOLD_SECONDS: f64 = 0.025;

/// A proxy. Its traffic is zero if its state is `unknown`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MemberStatus {
    /// The value for the `proxy` parameter. It changes when the proxy restarts.
    pub id: String,
    /// The host name and the bootstrap port.
    pub name: String,
    pub version: String,
    /// True for the proxy that was asked.
    pub is_self: bool,
    pub state: State,
    /// Sentences that explain `state`.
    pub problems: Vec<String>,
    pub connections: u32,
    pub produce_rate: f32,
    pub fetch_rate: f32,
    pub clients: usize,
    pub throttled_clients: usize,
    pub worker_lag_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Notice {
    pub state: State,
    pub text: String,
    /// True for the notice that quotas are suspended.
    pub is_suspension: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ProxyHealth {
    pub are_quotas_suspended: bool,
    pub is_at_connection_limit: bool,
    pub is_store_unavailable: bool,
    pub is_config_refused: bool,
    pub is_usage_unsaved: bool,
    /// Some clients are published as `<other>`.
    pub has_unnamed_clients: bool,
    pub worker_lag_seconds: Option<f64>,
}

/// A test of a proxy's health, the resulting state, and a clause that describes it.
pub(super) type Problem = (fn(&ProxyHealth) -> bool, State, &'static str);

pub(super) const SUSPENSION: Problem = (|health| health.are_quotas_suspended, State::Warning, "Quotas are suspended");
pub(super) const PROBLEMS: [Problem; 6] = [
    (|health| health.is_at_connection_limit, State::Slowing, "Connections are being rejected at the connection limit"),
    (ProxyHealth::is_cpu_saturated, State::Slowing, "Worker threads are CPU-saturated"),
    (|health| health.is_store_unavailable, State::Warning, "The fleet store is unavailable, so limits apply per proxy"),
    (|health| health.is_config_refused, State::Warning, "The config file was refused, so the previous one is in use"),
    (|health| health.is_usage_unsaved, State::Warning, "Usage cannot be saved"),
    (|health| health.has_unnamed_clients, State::Warning, "The smallest of over 5000 clients are shown as <other>"),
];

impl ProxyHealth {
    pub fn is_cpu_saturated(&self) -> bool {
        self.worker_lag_seconds.is_some_and(|lag| lag >= WORKER_LAG_THRESHOLD_SECONDS)
    }
}

impl From<RecentHealth> for ProxyHealth {
    fn from(health: RecentHealth) -> Self {
        Self {
            are_quotas_suspended: health.are_quotas_suspended,
            is_at_connection_limit: health.is_at_connection_limit,
            is_store_unavailable: health.is_store_unavailable,
            is_config_refused: health.is_config_refused,
            is_usage_unsaved: health.is_usage_unsaved,
            has_unnamed_clients: false,
            worker_lag_seconds: health.worker_lag_seconds,
        }
    }
}

/// Returns the proxies whose name or clients match `search`, with the worst state first.
pub(super) fn build_member_statuses(view: &FleetView, search: &Search) -> Vec<MemberStatus> {
    let is_match = |member: &&Member| match &member.report {
        Ok(snapshot) if view.is_fleet && !search.matches_text(&member.record.name) => {
            snapshot.clients.iter().any(|client| search.matches_flow(client))
        }
        _ => true,
    };
    let members = view.members.iter().filter(|member| !member.is_hidden).filter(is_match);
    let mut statuses = Vec::from_iter(members.map(build_member_status));
    statuses.sort_by(|left, right| (right.state, &left.name).cmp(&(left.state, &right.name)));
    statuses
}

fn build_member_status(Member { record, is_self, report, .. }: &Member) -> MemberStatus {
    let problems: Vec<_> = match report {
        Ok(snapshot) => {
            let problems =
                PROBLEMS.into_iter().chain([SUSPENSION]).filter(|(has_problem, ..)| has_problem(&snapshot.health));
            problems.map(|(_, state, clause)| (state, format!("{clause}."))).collect()
        }
        Err(absence) => vec![(State::Unknown, describe_absence(*absence))],
    };
    let snapshot = report.as_deref().ok();
    let clients = snapshot.map_or(&[][..], |snapshot| &snapshot.clients);
    let [produce_rate, fetch_rate] = sum_byte_rates(clients);
    MemberStatus {
        id: record.id.clone(),
        name: record.name.clone(),
        version: record.version.clone(),
        is_self: *is_self,
        state: problems.iter().map(|(state, _)| *state).max().unwrap_or(State::Ok),
        problems: problems.into_iter().map(|(_, text)| text).collect(),
        connections: snapshot.map_or(0, |snapshot| snapshot.connection_count),
        produce_rate,
        fetch_rate,
        clients: count_clients(clients),
        throttled_clients: count_clients(clients.iter().filter(|client| client.is_throttled_by_quota())),
        worker_lag_seconds: snapshot.and_then(|snapshot| snapshot.health.worker_lag_seconds),
    }
}

fn describe_absence(absence: Absence) -> String {
    match absence {
        Absence::Stale(age) => {
            format!("It last reported {} s ago. It was killed, or cannot reach the fleet store.", age.as_secs())
        }
        Absence::Unpublished => "It publishes no status. Run weir doctor there, to check its store user.".into(),
        Absence::Unreadable => "Its status is invalid or too large.".into(),
    }
}

/// Omits the problems that slow clients, because the proxy diagnosis states them.
pub(super) fn build_notices(view: &FleetView) -> Vec<Notice> {
    let warnings = PROBLEMS.into_iter().filter(|(_, state, _)| *state == State::Warning);
    let warnings = warnings.filter_map(|problem| describe_problem(view, problem, view.iter_snapshots()));
    let mut digests =
        view.members.iter().map(|member| &member.record.config_digest).filter(|digest| !digest.is_empty());
    let first_digest = digests.next();
    let config_warning = digests.any(|digest| Some(digest) != first_digest);
    let config_warning = config_warning.then(|| "The proxies have different config files. Run weir doctor.".into());
    let unlisted_notice = (view.unlisted_count > 0).then(|| {
        let subject = format_count(view.unlisted_count, "proxy shares", "proxies share");
        format!("{subject} limits without being listed. Upgrade any that run an older release.")
    });
    let unknowns = view.describe_missing_proxies().into_iter().chain(unlisted_notice);
    let build_notice = |state, is_suspension| move |text| Notice { state, text, is_suspension };
    let suspension = describe_problem(view, SUSPENSION, view.iter_snapshots()).map(build_notice(State::Warning, true));
    let warnings = warnings.chain(config_warning).map(build_notice(State::Warning, false));
    suspension.into_iter().chain(warnings).chain(unknowns.map(build_notice(State::Unknown, false))).collect()
}

/// Returns a sentence on `problem` and the proxies among `snapshots` that have it, if any does.
pub(super) fn describe_problem<'a>(
    view: &FleetView,
    (has_problem, _, clause): Problem,
    snapshots: impl Iterator<Item = (&'a Member, &'a super::Snapshot)>,
) -> Option<String> {
    let members =
        Vec::from_iter(snapshots.filter(|(_, snapshot)| has_problem(&snapshot.health)).map(|(member, _)| member));
    (!members.is_empty()).then(|| format!("{clause}{}.", view.describe_location(&members)))
}
