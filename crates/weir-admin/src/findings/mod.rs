//! The findings in `/v1/status`: what a client does, the setting that fixes it, and the command that contains it.

mod command;
mod remedy;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weir_meter::{Activity, ClientPattern, Finding, FindingKind, RequestKind, UNIDENTIFIED_USER};
use weir_quota::{Direction, QuotaSubject, Quotas};

use crate::api::Quota;
use crate::status::merge_by_key;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Finding)]
pub struct FindingStatus {
    /// `producer_per_message`, `tiny_batches`, `commit_per_record`, `metadata_storm`, `hot_fetch_loop`,
    /// `reconnect_loop` or `rebalance_loop`.
    pub kind: String,
    pub title: String,
    /// `user` and `client_id` have the syntax of a rule, so `*` stands for the part of a name that varies.
    pub user: String,
    pub client_id: String,
    /// Empty if the client is in no tenant.
    pub tenant: String,
    /// The number of proxies that observe the behaviour. The other fields describe one of them.
    pub proxy_count: u32,
    /// The library and version that the client declares. Null if it declares none.
    pub library: Option<String>,
    /// The address of one connection that shows the behaviour.
    pub address: Option<String>,
    /// What was measured before the behaviour was contained.
    pub behavior: String,
    /// The time for which the behaviour has lasted.
    pub duration_seconds: u64,
    /// The change in the client that ends the behaviour.
    pub remedy: String,
    /// A `weir quota set` command that contains the behaviour, quoted for a POSIX shell.
    pub command: String,
    /// The same rule, for `POST /v1/quotas`.
    pub change: Quota,
    /// Set if `command` is likely to limit other clients too.
    pub warning: Option<String>,
    /// The limit that already contains the behaviour.
    pub contained_by: Option<String>,
}

/// Returns one entry per client and kind, with those that are not contained on every proxy first.
pub(crate) fn merge_findings<'a>(findings: impl Iterator<Item = &'a FindingStatus>) -> Vec<FindingStatus> {
    let add_finding = |merged: &mut FindingStatus, other: &FindingStatus| {
        let proxy_count = merged.proxy_count.saturating_add(other.proxy_count);
        if merged.contained_by.is_some() && other.contained_by.is_none() {
            merged.clone_from(other);
        }
        merged.proxy_count = proxy_count;
    };
    let mut findings =
        merge_by_key(findings, |finding| (&finding.kind, &finding.user, &finding.client_id), add_finding);
    findings.sort_by_key(|finding| finding.contained_by.is_some());
    findings
}

pub(crate) fn build_finding_status(client: ClientPattern, finding: &Finding, quotas: &Quotas) -> FindingStatus {
    let tenant =
        quotas.find_tenant(QuotaSubject::Client { user: &client.user, client_id: client.client_id.as_bytes() });
    let origin = finding.evidence.origins[finding.kind.get_request_kind()].as_deref();
    let library = origin.map(|origin| origin.library.to_string()).filter(|library| !library.is_empty());
    let limit = finding.kind.propose_limit(&finding.evidence);
    let (change, warning) = command::build_change(&client, origin.map(|origin| origin.address), finding.kind, limit);
    let mut remedy = remedy::describe_remedy(finding.kind, library.as_deref().unwrap_or_default());
    if client.user == UNIDENTIFIED_USER {
        remedy.insert_str(0, "These connections end before a login or a first response: check the credentials. ");
    }
    FindingStatus {
        kind: finding.kind.name().into(),
        title: get_title(finding.kind).into(),
        user: client.user,
        client_id: client.client_id,
        tenant: tenant.unwrap_or_default(),
        proxy_count: 1,
        library,
        address: origin.map(|origin| origin.address.to_string()),
        behavior: describe_behavior(finding),
        duration_seconds: finding.duration.as_secs(),
        remedy,
        command: command::format_command(&change),
        change,
        warning: warning.map(String::from),
        contained_by: finding.contained_by.as_ref().map(ToString::to_string),
    }
}

fn get_title(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::ProducerPerMessage => "A producer for each message",
        FindingKind::RebalanceLoop => "A rebalance loop",
        FindingKind::ReconnectLoop => "A reconnect loop",
        FindingKind::MetadataStorm => "A metadata storm",
        FindingKind::CommitPerRecord => "A commit for each record",
        FindingKind::HotFetchLoop => "A hot fetch loop",
        FindingKind::TinyBatches => "Tiny batches",
    }
}

fn describe_behavior(Finding { kind, evidence, interval, .. }: &Finding) -> String {
    let (rates, request_rate) = (&evidence.rates, evidence.get_request_rate(kind.get_request_kind()));
    let bytes_per_request = evidence.byte_rates[Direction::Fetch] / request_rate;
    let connection_rate = rates[Activity::Connections];
    match kind {
        FindingKind::ProducerPerMessage => {
            let id_rate = rates[Activity::ProducerIds];
            let ids = if evidence.has_new_producer_ids() {
                format!("{id_rate:.0} new producer ids/s and ")
            } else {
                String::new()
            };
            format!("{ids}{connection_rate:.0} new connections/s, for {request_rate:.0} Produce requests/s")
        }
        FindingKind::RebalanceLoop if rates[Activity::ShortMemberships] >= 1.5 && interval.as_secs_f32() < 1.5 => {
            format!("starts {:.0} rebalances/s by leaving or rejoining its group", rates[Activity::ShortMemberships])
        }
        FindingKind::RebalanceLoop => {
            format!("starts a rebalance every {:.0} s by leaving or rejoining its group", interval.as_secs_f32())
        }
        FindingKind::ReconnectLoop => format!(
            "{connection_rate:.0} new connections/s, and {:.0}/s closed within seconds",
            rates[Activity::ShortConnections]
        ),
        FindingKind::MetadataStorm => format!("{request_rate:.0} Metadata requests/s"),
        FindingKind::CommitPerRecord => format!(
            "{request_rate:.0} offset commits/s and {:.0} fetches/s",
            evidence.get_request_rate(RequestKind::Fetch)
        ),
        FindingKind::HotFetchLoop => format!(
            "{request_rate:.0} fetches/s that do not wait for records, with {bytes_per_request:.0} bytes per response"
        ),
        FindingKind::TinyBatches => format!(
            "{request_rate:.0} Produce requests/s, with {:.0} bytes per batch",
            evidence.compute_batch_bytes().unwrap_or_default()
        ),
    }
}
