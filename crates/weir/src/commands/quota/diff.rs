//! `weir quota diff`: prints how a config file differs from what is in force. It needs none of the file's secrets.

use anyhow::{Context, Result, ensure};
use weir_admin::api::{RuleEntry, RuleListResponse};

use super::print_lines;
use crate::commands::differences::{Difference, DifferenceKind, find_differences};
use crate::commands::{AdminClient, describe_entry};
use crate::terminal;

/// Makes the process exit with status 1, without an error message.
#[derive(Debug, thiserror::Error)]
#[error("the config file differs from what is in force")]
pub struct DifferencesFound;

pub(super) fn run_diff(admin_client: &AdminClient, is_json: bool) -> Result<()> {
    let path = admin_client.config.as_ref().context("pass the file to compare as --config FILE")?;
    let (quotas, upstream) = admin_client.to_config_source(Vec::new()).load_quotas()?;
    let listing: RuleListResponse = admin_client.get_json("/v1/quotas", &[])?;
    ensure!(!listing.upstream.is_empty(), "a tenant's token sees only some rules; use a token without a tenant");
    if !upstream.is_empty() && !upstream.iter().any(|address| listing.upstream.contains(address)) {
        let [actual, expected] = [&listing.upstream, &upstream].map(|addresses| addresses.join(", "));
        eprintln!("warning: the proxy bootstraps from {actual:?} and the file from {expected:?}; check --admin");
    }
    let differences = find_differences(&quotas, &path.display().to_string(), &listing)?;
    let lines = if is_json { vec![terminal::to_pretty_json(&differences)?] } else { format_differences(&differences)? };
    let print_result = print_lines(lines);
    // The status must report the differences even if the reader has closed stdout.
    ensure!(differences.is_empty(), DifferencesFound);
    print_result
}

fn format_differences(differences: &[Difference]) -> Result<Vec<String>> {
    use DifferenceKind::*;
    let mut lines = Vec::new();
    for Difference { kind, file, loaded, live } in differences {
        let (marker, live_label) = match kind {
            Add => ("+", "live:"),
            Change => ("~", "live:"),
            Remove => ("-", "live:"),
            Hidden => ("!", "hidden by the"),
            Live => ("?", "hides the"),
        };
        let mut entries = file.iter().chain(loaded).chain(live).map(|entry| {
            // Whether the loaded value is overridden or inactive at this moment is not part of the difference.
            describe_entry(&RuleEntry { in_force: true, ..entry.clone() })
        });
        lines.push(format!("{marker} {}", entries.next().context("a difference has no value")??));
        let labels = file.as_ref().and(loaded.as_ref()).map(|_| "loaded:").into_iter();
        for (label, entry) in labels.chain(std::iter::repeat(live_label)).zip(entries) {
            lines.push(format!("    {label} {}", entry?));
        }
    }
    let [added, changed, removed, hidden, live] =
        [Add, Change, Remove, Hidden, Live].map(|kind| differences.iter().filter(|found| found.kind == kind).count());
    lines.push(match differences {
        [] => "No differences.".into(),
        _ => format!(
            "\n{added} to add (+), {changed} to change (~), {removed} to remove (-), {hidden} hidden by a live value (!), \
             {live} live and not in the file (?)."
        ),
    });
    Ok(lines)
}
