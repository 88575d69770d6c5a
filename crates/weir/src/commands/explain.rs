//! `weir explain`: prints the effective and overridden rules for one client.

use std::io::{Write, stdout};

use anyhow::Result;
use weir_admin::api::{ExplainResponse, RuleExplanation};
use weir_quota::Key;

use super::{AdminClient, EntityArgs, describe_entry};

pub fn run_explain(admin_client: &AdminClient, EntityArgs { user, client_id, ip, topic }: EntityArgs) -> Result<()> {
    let names = [("user", &user), ("client_id", &client_id), ("ip", &ip), ("topic", &topic)];
    let query: Vec<_> = names.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?))).collect();
    let ExplainResponse { rules, tenant_quotas, tenancy, disk_limit, overloads, .. } =
        admin_client.get_json("/v1/explain", &query)?;

    let mut output = stdout().lock();
    if let Some(limit) = disk_limit {
        writeln!(output, "The {limit}.\n  All producers share it, until the disk has more space or stops growing.")?;
    } else if rules.is_empty() && tenancy.is_empty() && overloads.is_empty() {
        writeln!(output, "No rule applies, so nothing is throttled.")?;
    }
    for RuleExplanation { winner, shared_by, losers } in rules {
        let note = match winner.quota.key.parse().is_ok_and(Key::is_exemption) {
            true if winner.quota.value == Some(1.0) => "No limit is enforced for this client.",
            true => "Limits are enforced for this client.",
            false => &shared_by,
        };
        writeln!(output, "{}\n  {note}", describe_entry(&winner)?)?;
        for overridden_rule in losers {
            writeln!(output, "  Overrides the {}", describe_entry(&overridden_rule)?)?;
        }
    }
    let tenant_lines = tenant_quotas.iter().map(describe_entry).collect::<Result<Vec<_>>>()?;
    Ok(tenancy.iter().chain(&tenant_lines).chain(&overloads).try_for_each(|line| writeln!(output, "{line}"))?)
}
