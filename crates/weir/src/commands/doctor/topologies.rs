//! Lists the topologies that will work on an IAM cluster, from logins with the proxy's credentials.

use weir_auth::IamMechanism;
use weir_proxy::{ClusterProbe, LoginOutcome};

use super::Report;
use super::brokers::ClusterReport;

/// Represents the host name of a shared proxy. It is only signed, and never resolved.
const PROXY_HOST: &str = "weir-doctor.invalid";

pub(super) struct IamFindings {
    /// AWS_MSK_IAM, signed for the broker's host name.
    broker_host_login: LoginOutcome,
    /// AWS_MSK_IAM, signed for [`PROXY_HOST`].
    proxy_host_login: LoginOutcome,
    oauth_login: LoginOutcome,
    /// `None` if the cluster could not be described.
    arn_source: Option<ArnSource>,
}

#[derive(Clone, Copy)]
enum ArnSource {
    Broker,
    Reauthentication,
    IdentityMap,
}

pub(super) async fn probe_iam_cluster(probe: &ClusterProbe, cluster: &ClusterReport) -> IamFindings {
    let ClusterReport { address, info, .. } = cluster;
    IamFindings {
        broker_host_login: probe.check_iam_login(address, IamMechanism::AwsMskIam, &address.host).await,
        proxy_host_login: probe.check_iam_login(address, IamMechanism::AwsMskIam, PROXY_HOST).await,
        oauth_login: probe.check_iam_login(address, IamMechanism::OAuthBearer, &address.host).await,
        arn_source: info.as_ref().map(|info| match (&info.principal, info.has_session_expiry) {
            (Some(_), _) => ArnSource::Broker,
            (None, true) => ArnSource::Reauthentication,
            (None, false) => ArnSource::IdentityMap,
        }),
    }
}

/// The result does not affect the exit status, because it also covers topologies that are not configured.
pub(super) fn print_topologies(report: &Report, findings: &IamFindings) {
    report.print_line("", "Topologies on this IAM cluster (docs/how-to/msk.md):");
    for (topology, outcome, evidence) in [
        ("Signing sidecar or shared signing proxy", &findings.broker_host_login, "weir's AWS_MSK_IAM login"),
        ("Shared proxy, OAUTHBEARER", &findings.oauth_login, "an OAUTHBEARER login"),
        ("Shared proxy, AWS_MSK_IAM", &findings.proxy_host_login, "a login signed for another host name"),
        ("Transparent proxy", &findings.broker_host_login, "a login signed for the broker's host name"),
    ] {
        let (status, finding) = match outcome {
            LoginOutcome::Accepted => ("yes", format!("{evidence} was accepted")),
            LoginOutcome::Rejected(cause) => ("no", format!("{evidence} failed: {cause}")),
            LoginOutcome::Unknown(cause) => ("?", format!("not checked: {cause}")),
        };
        report.print_line(status, &format!("{topology}: {finding}."));
    }
    let (status, finding) = match findings.arn_source {
        Some(ArnSource::Broker) => ("yes", "the broker names each principal in its CreateDelegationToken response"),
        Some(ArnSource::Reauthentication) => (
            "?",
            "they need identity.ask_by_reauthentication. Sessions expire, as that requires. Whether the broker's \
             rejection names the client was not checked, because that needs a second principal: see \
             weir_logins_total after a client's login",
        ),
        Some(ArnSource::IdentityMap) => {
            ("no", "the broker names no principal and sessions do not expire, so only identity.map can assign ARNs")
        }
        None => ("?", "not checked, because weir could not describe the cluster"),
    };
    report.print_line(status, &format!("Quotas by ARN, if clients keep their logins: {finding}."));
}
