//! `/metrics`. Series are filtered by their label names, so a new series that names a client is private by default.

mod exclusive_rules;

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Once;

use axum::Extension;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use exclusive_rules::is_exclusive_rule;
use weir_quota::{Entity, QuotaSubject, Quotas};
use weir_store::RuleStore;
use weir_wire::ApiKey;

use crate::access::get_bearer_token;
use crate::listener::IsLoopback;
use crate::{AdminState, build_internal_error, run_blocking};

const PRIVATE_LABELS: [&str; 5] = ["client_id", "rule", "tenant", "topic", "user"];
const FINDINGS_PREFIX: &str = "weir_findings{";
const FINDINGS_HEADER: &str =
    "# HELP weir_findings Clients that show a harmful behaviour.\n# TYPE weir_findings gauge\n";
const RESTRICTED_HEADER: &str = "\
# HELP weir_metrics_restricted 1 if this scrape omits the series that name clients, because it had no token.
# TYPE weir_metrics_restricted gauge
";

enum Audience {
    Anonymous,
    Tenant(String),
    Unrestricted,
}

/// An invalid token is refused, so that an expired one fails the scrape instead of dropping series.
pub(crate) async fn get_metrics(
    State(admin): AdminState,
    ConnectInfo(peer_address): ConnectInfo<SocketAddr>,
    Extension(IsLoopback(is_loopback)): Extension<IsLoopback>,
    headers: HeaderMap,
) -> axum::response::Result<impl IntoResponse> {
    let audience = match get_bearer_token(&headers) {
        None if is_loopback => Audience::Unrestricted,
        None => {
            static WARNING: Once = Once::new();
            let fix = "send WEIR_METRICS_TOKEN or a viewer token";
            WARNING
                .call_once(|| tracing::warn!(%peer_address, fix, "a scrape without a token gets no per-client series"));
            Audience::Anonymous
        }
        Some(token) if admin.credentials.is_metrics_token(token) => Audience::Unrestricted,
        Some(token) => {
            let caller = admin.credentials.authenticate_token(token, peer_address.ip()).await?;
            caller.tenant.map_or(Audience::Unrestricted, Audience::Tenant)
        }
    };
    let text = run_blocking(admin, move |admin| {
        admin.sources.meter.encode_metrics(get_api_name).map(|text| match audience {
            Audience::Anonymous => remove_private_series(&text) + RESTRICTED_HEADER + "weir_metrics_restricted 1\n",
            Audience::Tenant(tenant) => {
                let rule_store = &admin.sources.rule_store;
                select_tenant_series(&text, &tenant, &list_rule_labels(rule_store, &tenant), rule_store.quotas())
            }
            Audience::Unrestricted => text + RESTRICTED_HEADER + "weir_metrics_restricted 0\n",
        })
    });
    let text = text.await?.map_err(build_internal_error)?;
    Ok((
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8"), (header::CACHE_CONTROL, "no-store")],
        text,
    ))
}

fn get_api_name(key: i16) -> String {
    ApiKey::try_from(key).map_or_else(|_| format!("Unknown{key}"), |api| format!("{api:?}"))
}

/// Findings are summed into the series with empty names, which would otherwise report that there are none.
fn remove_private_series(text: &str) -> String {
    let mut finding_counts = BTreeMap::<_, f64>::new();
    let mut output = retain_series(text, |line, labels| {
        if line.starts_with(FINDINGS_PREFIX) {
            let key = ["kind", "state"].map(|name| find_label(labels, name).unwrap_or_default().to_owned());
            let count = line.rsplit_once(' ').and_then(|(_, value)| value.parse().ok()).unwrap_or(0.0);
            *finding_counts.entry(key).or_default() += count;
        }
        !labels.iter().any(|(name, _)| PRIVATE_LABELS.contains(name))
    });
    output += FINDINGS_HEADER;
    for ([kind, state], count) in finding_counts {
        _ = writeln!(output, r#"{FINDINGS_PREFIX}client_id="",kind="{kind}",state="{state}",user=""}} {count}"#);
    }
    output
}

/// Returns the `rule` label of each limit that applies only to `tenant`.
fn list_rule_labels(rule_store: &RuleStore, tenant: &str) -> HashSet<String> {
    let [mut own_members, mut other_members] = [Vec::new(), Vec::new()];
    for defined in rule_store.quotas().get_tenants().list {
        if defined.name == tenant { &mut own_members } else { &mut other_members }.extend(defined.members);
    }
    let rules = rule_store.list_rules(|entity| is_exclusive_rule(entity, &own_members, &other_members));
    let entities = rules.into_iter().map(|sourced| sourced.rule.entity).chain([Entity::from_tenant(tenant)]);
    entities.map(|entity| entity.to_string()).collect()
}

fn select_tenant_series(text: &str, tenant: &str, rule_labels: &HashSet<String>, quotas: &Quotas) -> String {
    retain_series(text, |_, labels| {
        match ["tenant", "rule", "user", "client_id"].map(|name| find_label(labels, name)) {
            [Some(name), ..] => name == tenant,
            [_, Some(rule), ..] => rule_labels.contains(rule),
            // Findings have no tenant label. Those with an empty user are sums over all clients.
            [_, _, Some(user), Some(client_id)] if !user.is_empty() => {
                quotas.find_tenant(QuotaSubject::Client { user, client_id: client_id.as_bytes() }).as_deref()
                    == Some(tenant)
            }
            _ => false,
        }
    })
}

/// Returns the series for which `is_retained` returns true, and the comments of their families.
fn retain_series(text: &str, mut is_retained: impl FnMut(&str, &[(&str, String)]) -> bool) -> String {
    let (mut output, mut pending_comments) = (String::new(), String::new());
    for line in text.split_terminator('\n') {
        if line.starts_with("# HELP") {
            pending_comments.clear();
        }
        if line.starts_with('#') {
            pending_comments.extend([line, "\n"]);
        } else if parse_labels(line).is_some_and(|labels| is_retained(line, &labels)) {
            output.extend([&std::mem::take(&mut pending_comments), line, "\n"]);
        }
    }
    output
}

fn find_label<'a>(labels: &'a [(&str, String)], name: &str) -> Option<&'a str> {
    labels.iter().find(|(label_name, _)| *label_name == name).map(|(_, value)| value.as_str())
}

/// Returns the labels of a line in the Prometheus text format, with unescaped values.
fn parse_labels(line: &str) -> Option<Vec<(&str, String)>> {
    let (mut labels, mut rest) = (Vec::new(), line.split_once('{').map_or("", |(_, rest)| rest));
    while let Some((name, quoted)) = rest.trim_start_matches(',').split_once("=\"") {
        let (mut value, mut characters) = (String::new(), quoted.chars());
        loop {
            value.push(match characters.next()? {
                '"' => break,
                '\\' => characters.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                character => character,
            });
        }
        labels.push((name, value));
        rest = characters.as_str();
    }
    Some(labels)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use weir_meter::Meter;
    use weir_quota::Direction;

    use super::*;

    #[test]
    fn anonymous_scrape_counts_findings_without_names() {
        let text = r#"# HELP weir_findings Findings.
# TYPE weir_findings gauge
weir_findings{client_id="",kind="churn",state="contained",user=""} 1
weir_findings{client_id="a",kind="churn",state="contained",user="alice"} 1
# HELP up Up.
up{broker="1"} 1
"#;
        let sum = r#"weir_findings{client_id="",kind="churn",state="contained",user=""} 2"#;
        assert_eq!(
            remove_private_series(text),
            format!("# HELP up Up.\nup{{broker=\"1\"}} 1\n{FINDINGS_HEADER}{sum}\n")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn label_syntax_in_names_does_not_change_filtering(name in r#"("|\\|\n|\r|,|n|\}|#|tenant="|own){0,8}"#) {
            let (meter, own_tenant) = (Meter::default(), format!("own{name}"));
            for (user, tenant) in [("alice", &*own_tenant), ("mallory", "other")] {
                meter.get_client_recorder(Direction::Produce, user, name.as_bytes(), tenant).add_bytes(1);
            }
            let quotas = Quotas::new([], std::time::Duration::ZERO);
            let text = meter.encode_metrics(get_api_name).unwrap();
            let (public, own) = (remove_private_series(&text), select_tenant_series(&text, &own_tenant, &HashSet::new(), &quotas));
            prop_assert!(public.contains("weir_connections ") && !public.contains("weir_bytes_total"));
            prop_assert!(own.contains("alice") && !own.contains("mallory") && !own.contains("weir_connections"));
        }
    }
}
