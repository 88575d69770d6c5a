//! Formats a status for the terminal.

use weir_admin::findings::FindingStatus;
use weir_admin::overload::OverloadedBroker;
use weir_admin::status::{
    ClientLoad, Diagnosis, FlowStatus, LimitStatus, MemberStatus, State, Status, TenantRate, TenantStatus,
};

use crate::terminal::{self, format_bytes, format_table};

pub(super) fn render_status(status: &Status) -> String {
    let notices = status.notices.iter().map(|notice| format!("{}: {}", format_state(notice.state), notice.text));
    let mut sections = vec![
        join_lines([format_totals(status)].into_iter().chain(notices)),
        join_lines(status.verdicts.iter().map(format_diagnosis)),
    ];
    let mut add_table = |noun: &str, headings: &[&str], rows: Vec<Vec<String>>, omitted_count: usize| {
        let table = (!rows.is_empty()).then(|| format_table(headings, rows.into_iter()));
        let lines = Vec::from_iter(table.into_iter().chain(describe_omitted(omitted_count, noun)));
        sections.extend((!lines.is_empty()).then(|| lines.join("\n")));
    };
    if status.is_fleet {
        let headings = ["PROXY", "STATE", " PRODUCED", " FETCHED", " CONNECTIONS", " THROTTLED", "PROBLEMS"];
        add_table("proxies", &headings, map_rows(&status.members, format_member_row), status.more_members);
    }
    let headings = ["OVERLOADED BROKER", "CLIENT.ID", "USER", "TENANT", " LOAD", " REQ/S", "SLOWED"];
    add_table("brokers", &headings, status.overloaded_brokers.iter().flat_map(format_overload_rows).collect(), 0);
    let headings = [" RATE", " ALLOWED", " BUDGETS", " THROTTLING", "LIMIT"];
    add_table("limits", &headings, map_rows(&status.limits, format_limit_row), status.more_limits);
    let headings = ["TENANT", " PRODUCED", " ALLOWED", " FETCHED", " ALLOWED", " CLIENTS", " THROTTLED"];
    add_table("tenants", &headings, map_rows(&status.tenants, format_tenant_row), status.more_tenants);
    let headings = ["CLIENT.ID", "USER", "TENANT", "DIRECTION", " RATE", " REQ/S", " BROKER", "THROTTLED"];
    add_table("clients", &headings, map_rows(&status.clients, format_client_row), status.more_clients);
    add_table(
        "topics",
        &["TOPIC", "DIRECTION", " RATE"],
        map_rows(&status.topics, format_topic_row),
        status.more_topics,
    );
    add_table("clients", &LOAD_HEADINGS, map_rows(&status.load, format_load_row), status.more_load);

    sections.extend(status.findings.iter().flatten().map(format_finding));
    sections.extend(match &status.findings {
        Some(findings) if findings.is_empty() && status.more_findings == 0 => {
            let is_incomplete = status.notices.iter().any(|notice| notice.state == State::Unknown);
            Some(if is_incomplete { "No findings on the proxies that are shown." } else { "No findings." }.into())
        }
        _ => describe_omitted(status.more_findings, "findings"),
    });
    sections.join("\n\n")
}

fn map_rows<T>(entries: &[T], format_row: fn(&T) -> Vec<String>) -> Vec<Vec<String>> {
    entries.iter().map(format_row).collect()
}

fn join_lines(lines: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(lines.into_iter().map(|line| terminal::escape_control_chars(&line))).join("\n")
}

fn describe_omitted(count: usize, noun: &str) -> Option<String> {
    (count > 0).then(|| format!("{count} more {noun}; use a search or increase --limit"))
}

fn format_totals(status: &Status) -> String {
    let scope = match (status.proxies, status.members.first()) {
        (Some(count), _) if status.is_fleet => format!("; proxies: {count}"),
        (Some(count), Some(member)) => format!("; only proxy {}, 1 of {count}", member.name),
        (Some(count), None) => format!("; this proxy is 1 of {count}"),
        (None, _) => String::new(),
    };
    let [produced, fetched] = [status.produce_rate, status.fetch_rate].map(format_rate);
    format!("{produced} produced, {fetched} fetched, connections: {}{scope}", status.connections)
}

fn format_diagnosis(Diagnosis { part, state, is_slowing_clients, text }: &Diagnosis) -> String {
    let answer = match state {
        _ if *is_slowing_clients => "YES",
        State::Ok => "no",
        _ => format_state(*state),
    };
    format!("{:12} {answer:7}  {text}", format!("The {part}?"))
}

fn format_state(state: State) -> &'static str {
    match state {
        State::Ok => "ok",
        State::Unknown => "unknown",
        State::Warning => "WARNING",
        State::Slowing => "SLOWING",
    }
}

fn format_member_row(member: &MemberStatus) -> Vec<String> {
    let [produced, fetched] = [member.produce_rate, member.fetch_rate].map(format_rate);
    let traffic = [produced, fetched, member.connections.to_string(), member.throttled_clients.to_string()];
    let traffic = traffic.map(|text| if member.state == State::Unknown { "-".into() } else { text });
    [&[member.name.clone(), format_state(member.state).into()], &traffic[..], &[member.problems.join(" ")]].concat()
}

fn format_tenant_row(tenant: &TenantStatus) -> Vec<String> {
    let format_rates = |TenantRate { rate, allowed, .. }: &TenantRate| {
        [format_rate(*rate), allowed.map_or("-".into(), |allowed| format_rate(allowed as f32))]
    };
    let name = if tenant.name.is_empty() { "<none>".into() } else { tenant.name.clone() };
    let counts = [tenant.clients, tenant.throttled_clients].map(|count| count.to_string());
    [&[name][..], &format_rates(&tenant.produce), &format_rates(&tenant.fetch), &counts].concat()
}

fn format_topic_row(flow: &FlowStatus) -> Vec<String> {
    vec![flow.topic.clone().unwrap_or_default(), flow.direction.clone(), format_rate(flow.byte_rate)]
}

const LOAD_HEADINGS: [&str; 12] = [
    "CLIENT.ID",
    "USER",
    " BROKER TIME",
    " PRODUCE/S",
    " BATCH",
    " FETCH/S",
    " METADATA/S",
    " COMMIT/S",
    " JOIN/S",
    " OTHER/S",
    " NEW IDS/S",
    " CONNECT/S",
];

fn format_load_row(load: &ClientLoad) -> Vec<String> {
    let format_count =
        |rate: f32| if rate < 0.05 { "-".into() } else { format!("{rate:.*}", usize::from(rate < 10.0)) };
    let mut row = vec![load.client_id.clone(), load.user.clone(), format!("{:.1}%", load.broker_percentage)];
    row.extend([
        format_count(load.produce_request_rate),
        load.batch_bytes.map_or("-".into(), |bytes| format_bytes(bytes.into())),
    ]);
    let rates = [
        load.fetch_request_rate,
        load.metadata_request_rate,
        load.offset_commit_rate,
        load.group_join_rate,
        load.other_request_rate,
        load.producer_id_rate,
        load.connection_creation_rate,
    ];
    [row, rates.map(format_count).into()].concat()
}

fn format_finding(finding: &FindingStatus) -> String {
    let FindingStatus { title, user, client_id, behavior, remedy, duration_seconds, .. } = finding;
    let library = finding.library.as_deref().unwrap_or("a library that declares no name");
    let address = finding.address.as_ref().map_or_default(|address| format!(" at {address}"));
    let proxies = if finding.proxy_count > 1 { format!(", on {} proxies", finding.proxy_count) } else { String::new() };
    let mut lines = vec![
        format!("Finding: {title}, for {duration_seconds} s{proxies}"),
        format!("  Client:     client.id \"{client_id}\" of user \"{user}\", {library}{address}"),
        format!("  Measured:   {behavior}"),
        format!("  Remedy:     {remedy}"),
    ];
    match &finding.contained_by {
        Some(limit) => lines.push(format!("  Contained:  by the {limit}")),
        None => {
            lines.push(format!("  Contain it: {}", finding.command));
            lines.extend(finding.warning.as_ref().map(|warning| format!("  Warning:    {warning}")));
        }
    }
    join_lines(lines)
}

fn format_overload_rows(broker: &OverloadedBroker) -> impl Iterator<Item = Vec<String>> {
    broker.clients.iter().map(|client| {
        let slowed = match client.is_slowed {
            false => "no".into(),
            true if broker.is_enforced => format!("by {:.0} ms", 1000.0 * client.wait_seconds),
            true => "would be".into(),
        };
        let names = [&broker.broker, &client.client_id, &client.user, &client.tenant].map(String::clone);
        [&names[..], &[format!("{:.0}%", 100.0 * client.load), format!("{:.1}", client.request_rate), slowed]].concat()
    })
}

fn format_limit_row(limit: &LimitStatus) -> Vec<String> {
    let [rate, allowed] = [limit.rate, limit.allowed]
        .map(|value| if limit.key.ends_with("byte_rate") { format_rate(value as f32) } else { format!("{value:.1}") });
    vec![rate, allowed, limit.budgets.to_string(), limit.clients.to_string(), limit.rule.clone()]
}

fn format_client_row(client: &FlowStatus) -> Vec<String> {
    let causes = [
        ("", client.throttled, &client.throttled_by),
        ("would be ", client.shadow_throttled, &client.shadow_throttled_by),
    ];
    let causes = causes.iter().filter_map(|(prefix, fraction, rule)| {
        Some(format!("{prefix}{:.0}% by the {}", 100.0 * fraction, rule.as_ref()?))
    });
    let names = [&client.client_id, &client.user, &client.tenant, &client.direction].map(String::clone);
    let broker_latency = client.broker_seconds.map_or_default(|seconds| format!("{:.1} ms", 1000.0 * seconds));
    let measurements = [
        format_rate(client.byte_rate),
        format!("{:.1}", client.request_rate),
        broker_latency,
        causes.collect::<Vec<_>>().join("; "),
    ];
    [names, measurements].concat()
}

fn format_rate(rate: f32) -> String {
    format_bytes(rate.into()) + "/s"
}
