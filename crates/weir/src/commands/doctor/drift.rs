//! Finds live values that hide a value of the config file.

use anyhow::Result;
use weir_admin::api::RuleListResponse;
use weir_store::FileQuotas;

use super::Report;
use super::quotas::MAX_LISTED_RULES;
use crate::commands::describe_entry;
use crate::commands::differences::{Difference, DifferenceKind, find_differences};

pub(super) fn check_drift(
    report: &Report,
    file: &FileQuotas,
    file_name: &str,
    listing: &RuleListResponse,
) -> Result<()> {
    let mut differences = find_differences(file, file_name, listing)?;
    differences.retain(|difference| difference.kind == DifferenceKind::Hidden);
    let mut pairs = Vec::from_iter(differences.iter().filter_map(|Difference { file, live, .. }| {
        let hidden = file.as_ref()?;
        // A permanent value that equals the file's is not the cause.
        Some((live.iter().rfind(|live| live.quota.value != hidden.quota.value).or(live.last())?, hidden))
    }));
    // Permanent values are listed first, because only they are warnings.
    pairs.sort_by_key(|(live, _)| live.expires_at.is_some());
    for (live, hidden) in pairs.into_iter().take(MAX_LISTED_RULES) {
        let finding = format!("{} hides the {}.", describe_entry(live)?, describe_entry(hidden)?);
        if live.expires_at.is_some() {
            report.record_pass(format!("The temporary {finding}"));
        } else {
            report.record_warning(
                format!("Config drift: the {finding}"),
                "Remove the live value with weir quota remove, or copy it into the file.",
            );
        }
    }
    match differences.len() {
        0 => report.record_pass("No live value hides a value of the config file."),
        count if count > MAX_LISTED_RULES => {
            report.print_line("warn", &format!("In total, {count} values are hidden; weir quota diff lists them."))
        }
        _ => {}
    }
    Ok(())
}
