//! `weir check`: prints a summary of the configuration, and warnings about ineffective or bypassable rules.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufWriter, Write, stdout};

use jiff::SignedDuration;
use weir_proxy::{Routing, Settings};
use weir_quota::{Entity, Key, Mode, Name, Tenant};
use weir_store::{FileQuotas, FileRule, Origin};

use crate::config::{Config, ConfigSource, LoadMode};
use crate::terminal::escape_control_chars;

pub fn run_check(source: &ConfigSource, is_offline: bool) -> anyhow::Result<()> {
    let config = &source.load_config_in_mode(if is_offline { LoadMode::Offline } else { LoadMode::Full })?;
    let settings = &config.proxy;
    if !is_offline {
        weir_proxy::check_tls_files(settings)?;
        config.admin_key_pair.as_ref().map(weir_proxy::AdminTls::from_key_pair).transpose()?;
    }
    let upstream: Vec<_> = settings.bootstrap_addresses.iter().map(ToString::to_string).collect();
    let mut output = BufWriter::new(stdout().lock());
    writeln!(output, "The configuration is valid.\n")?;
    if is_offline {
        writeln!(
            output,
            "Passwords, keys and certificates were not opened. fleet.url and the AWS region may be unset."
        )?;
    }
    for path in &config.included_files.paths {
        writeln!(output, "Included: {}", escape_control_chars(&path.to_string_lossy()))?;
    }
    writeln!(output, "weir listens on {} and bootstraps from {}.", settings.listen, upstream.join(", "))?;
    writeln!(output, "{}", describe_routing(&settings.routing))?;
    if !settings.proxy_protocol_from.is_empty() {
        let networks: Vec<_> = settings.proxy_protocol_from.iter().map(ToString::to_string).collect();
        writeln!(
            output,
            "Connections from {} must begin with a PROXY protocol header, which weir trusts.",
            networks.join(", ")
        )?;
    }
    writeln!(output, "{}\n", describe_principal_source(settings))?;
    let FileQuotas { rules, tenants, window, .. } = &config.quotas;
    if let Some(fleet) = &config.fleet {
        let store = if is_offline { "the fleet's store".into() } else { format!("the store at {}", fleet.address()) };
        writeln!(output, "Every limit applies across all proxies that use {store}.")?;
    }
    let shares = tenants.describe_shares();
    if rules.is_empty() && shares.is_empty() {
        writeln!(output, "No quotas are configured: traffic is metered but not throttled.")?;
    } else {
        let window = SignedDuration::try_from(*window)?;
        writeln!(output, "Rates are per broker unless stated otherwise. The burst window is {window:#}.")?;
    }
    let main_file_name = source.format_file_name();
    let describe_origin = |origin: &Origin| match config.included_files.paths.is_empty() {
        true => String::new(),
        false => format!(" ({})", escape_control_chars(&origin.describe_location(&main_file_name))),
    };
    for FileRule { rule, schedule, origin } in rules {
        let schedule = schedule.as_ref().map(|schedule| format!(", during {schedule}")).unwrap_or_default();
        writeln!(output, "\n{rule}{schedule}{}", describe_origin(origin))?;
        if !rule.key.is_flag() {
            writeln!(output, "  {}", rule.entity.describe_sharing())?;
        }
    }
    for (index, Tenant { name, members, .. }) in tenants.list.iter().enumerate() {
        let origin = describe_origin(&config.quotas.get_tenant_origin(index));
        let members: Vec<_> = members.iter().map(ToString::to_string).collect();
        writeln!(output, "\nMembers of tenant {name:?}{origin}: {}.", members.join("; "))?;
    }
    if !shares.is_empty() {
        writeln!(output, "\nShares are cluster-wide and apply in addition to quotas.\n  {}", shares.join("\n  "))?;
    }
    for warning in collect_warnings(config) {
        writeln!(output, "\nwarning: {warning}")?;
    }
    Ok(output.flush()?)
}

fn describe_routing(routing: &Routing) -> String {
    match routing {
        Routing::Ports { ports, .. } => {
            format!("Brokers are served on ports {}-{}.", ports.range.start(), ports.range.end())
        }
        Routing::Sni { advertised_host, advertised_port } => {
            let port = advertised_port.map(|port| format!(":{port}")).unwrap_or_default();
            format!("Brokers share that port, as {advertised_host}{port}. Other SNI names select bootstrap.")
        }
        Routing::Transparent { .. } => {
            "Clients keep the brokers' own addresses; only traffic routed to weir by a redirect or DNS is limited."
                .into()
        }
    }
}

fn describe_principal_source(settings: &Settings) -> &'static str {
    match (settings.signs_for_clients, settings.requires_client_certificates(), settings.shares_proxy_identity()) {
        (true, true, _) => "weir authenticates on behalf of clients. A client's user is its certificate subject.",
        (true, false, _) => "weir authenticates on behalf of clients. Every client's user is weir's ARN.",
        (false, true, _) => "A client's user is its SASL principal, or else its certificate subject.",
        (false, false, true) => "A client's user is its SASL principal, or else weir's certificate subject.",
        (false, false, false) => "A client's user is its SASL principal, or else ANONYMOUS.",
    }
}

/// Returns a warning for each rule or tenant that never applies or that a client can bypass.
pub fn collect_warnings(config: &Config) -> Vec<String> {
    let Config { quotas: FileQuotas { rules, tenants, .. }, proxy, included_files, .. } = config;
    let always_enforced: HashSet<_> = rules
        .iter()
        .filter(|FileRule { rule, schedule, .. }| schedule.is_none() && rule.mode == Mode::Enforce)
        .map(|FileRule { rule, .. }| (rule.key, &rule.entity))
        .collect();
    let (mut warnings, mapping_rules) = (Vec::new(), proxy.mapping_rules.clone().unwrap_or_default());
    for path in &included_files.unmatched_paths {
        warnings.push(format!("{path:?} is ignored, because no include pattern has its extension"));
    }
    let members = tenants.list.iter().flat_map(|tenant| &tenant.members);
    let entities = rules.iter().map(|file_rule| &file_rule.rule.entity).chain(members);
    for entity in
        entities.clone().filter(|entity| [&entity.user, &entity.client_id].into_iter().any(has_combining_accent))
    {
        warnings.push(format!("{entity} has a separate combining accent, and names are compared by their bytes"));
    }
    let users = entities.filter_map(|entity| entity.user.to_config_string());
    let misspelled =
        users.filter_map(|user| weir_auth::suggest_spelling(&user, &mapping_rules).map(|spelling| (user, spelling)));
    for (user, spelling) in BTreeMap::from_iter(misspelled) {
        warnings.push(format!("no principal is written as {user:?}, so it never matches; write {spelling:?}"));
    }
    let (mut depends_on_client_id, mut depends_on_session_name) = (false, false);
    for FileRule { rule, .. } in rules.iter().filter(|file_rule| !file_rule.rule.entity.is_ip()) {
        for (key, name) in rule.entity.get_names() {
            if rule.key != Key::Blocked && matches!(name, Name::Pattern(pattern) if pattern.count_literal_chars() == 0)
            {
                warnings.push(format!(
                    "all matches of the {rule} share one budget; {key} = \"<default>\" creates one per name"
                ));
            }
        }
        if rule.entity.is_topic() {
            continue;
        }
        let Entity { user, client_id, .. } = &rule.entity;
        if rule.key == Key::Exempt || (rule.key == Key::Blocked && rule.value == 0.0) {
            if (rule.key == Key::Blocked || rule.value != 0.0) && rule.entity.get_user_kind().is_none() {
                warnings.push(format!("any client can claim {rule}; restrict it to an authenticated user"));
            }
            continue;
        }
        let default_user_entity = [client_id, &Name::Default, &Name::Absent]
            .map(|client_id| Entity { user: Name::Default, client_id: client_id.clone(), ..Entity::default() })
            .into_iter()
            .find(|entity| always_enforced.contains(&(rule.key, entity)));
        let user_name = user.to_config_string().unwrap_or_default();
        match (user, default_user_entity) {
            (Name::Absent, Some(overriding_entity)) => {
                warnings.push(format!("the {rule} never applies: the rule for {overriding_entity} takes precedence"));
                continue;
            }
            _ if user_name.starts_with("arn:") && proxy.signs_for_clients && proxy.requires_client_certificates() => {
                warnings.push(format!("the {rule} never applies: each client's user is its certificate subject"));
            }
            (_, None) => depends_on_session_name |= has_session_name(&user_name) && !proxy.signs_for_clients,
            _ => {}
        }
        let has_user_limit = [user, &Name::Default]
            .into_iter()
            .any(|user| always_enforced.contains(&(rule.key, &Entity { user: user.clone(), ..Entity::default() })));
        depends_on_client_id |= *client_id == Name::Default || (*client_id != Name::Absent && !has_user_limit);
    }
    for Tenant { name, members, .. } in &tenants.list {
        if members.iter().any(|member| member.client_id != Name::Absent) {
            warnings
                .push(format!("clients choose their own client.id, so any client can join or leave tenant {name:?}"));
        }
        depends_on_session_name |=
            members.iter().filter_map(|member| member.user.to_config_string()).any(|user| has_session_name(&user));
    }
    if depends_on_client_id {
        warnings.push("clients choose their own client.id, so changing it bypasses a client_id rule".into());
    }
    if depends_on_session_name {
        warnings.push(
            "clients choose their role session name, so changing it bypasses a rule on the session's ARN; \
             end the ARN with /* to cover the whole role"
                .into(),
        );
    }
    warnings
}

/// Text in Unicode's decomposed form looks like the usual composed form, but does not match it.
fn has_combining_accent(name: &Name) -> bool {
    name.to_config_string().is_some_and(|text| text.contains(|character| matches!(character, '\u{300}'..='\u{36f}')))
}

/// Returns true if `user` is an assumed-role ARN whose session name is not `*`.
fn has_session_name(user: &str) -> bool {
    let session = user.split_once(":assumed-role/").and_then(|(_, role)| role.split_once('/'));
    session.is_some_and(|(_, session)| session != "*")
}
